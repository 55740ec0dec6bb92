"""The findings and methods text of the test from the logged probabilities."""

import numpy as np

from jitaikit.analysis.audit.logged_probabilities import LoggedTestResult
from jitaikit.analysis.effects.signals import MIN_DECISION_COUNT
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.study.questions import OVERALL_QUESTION, PARTICIPANT_QUESTION

VERDICT_CONFIRMED, VERDICT_NOT_FOLLOWED, VERDICT_INCONCLUSIVE = (
    "borne out",
    "real, but not followed",
    "not shown",
)

VERDICTS_DESCRIPTION = (
    "These verdicts rest on the trial's randomisation alone, and on no model of the algorithm. "
    "“Borne out” means that treating did better in the way that the logged probabilities leaned. "
    "“Real, but not followed” means that the effect is there, but that they did not lean its way. "
    "“Not shown” means that the trial cannot tell. No verdict says how much participants gained."
)
STATISTIC_DESCRIPTION = (
    "The shift is the evidence for an effect that participants share, in either direction. The "
    "lean is the evidence that treating did better where the algorithm had come to favour it. Each "
    "is in standard errors, and the departure is the larger of the lean and the size of the shift."
)


def describe_verdict(
    question: str,
    condition: str,
    result: LoggedTestResult,
    p_clause: str,
    p_adjusted: float,
    test_count: int,
) -> tuple[str | None, str]:
    """Describe the verdict on one question.

    Parameters
    ----------
    question : str
        Question name, without an arm suffix.
    condition : str
        Text of the condition under which a feature question's indicator z is 1.
    result : LoggedTestResult
        The question's test statistics.
    p_clause : str
        Formatted adjusted p-value.
    p_adjusted : float
        Holm-adjusted p-value; NaN if the question was not tested.
    test_count : int
        Number of questions in the adjustment.

    Returns
    -------
    verdict : str or None
        One of the `VERDICT_` constants; None if the question was not tested.
    detail : str
        Explanation of the verdict.
    """
    if np.isnan(p_adjusted):
        return None, _explain_missing_test(question, result)
    contrast_text = _describe_probability_contrast(question, condition, result)
    if p_adjusted > SIGNIFICANCE_LEVEL:
        return VERDICT_INCONCLUSIVE, (
            f"Chance can explain the outcomes ({p_clause}), which rules nothing out. "
            f"{contrast_text}"
        )
    if not result.is_shift_sufficient(SIGNIFICANCE_LEVEL / test_count):
        pattern = {
            OVERALL_QUESTION: "where the algorithm gave it a higher probability",
            PARTICIPANT_QUESTION: "for the people to whom the algorithm gave it more often",
        }.get(question, f"as each participant's probabilities had come to depend on {question}")
        return (VERDICT_CONFIRMED, f"Treating did better {pattern} ({p_clause}). {contrast_text}")
    is_positive = result.shift > 0
    effect = f"Treating {'raised' if is_positive else 'lowered'} the outcome ({p_clause})."
    if question != OVERALL_QUESTION:
        effect = (
            f"Treating did {'better' if is_positive else 'worse'} when {condition} ({p_clause})."
        )
    if result.contrast_alignment > 0:
        return VERDICT_CONFIRMED, f"{effect} The algorithm leaned that way. {contrast_text}"
    alignment = (
        "leaned the other way" if result.contrast_alignment < 0 else "hardly leaned either way"
    )
    return VERDICT_NOT_FOLLOWED, f"{effect} The algorithm {alignment}. {contrast_text}"


def _describe_probability_contrast(question: str, condition: str, result: LoggedTestResult) -> str:
    contrast = result.probability_contrast
    if question == PARTICIPANT_QUESTION:
        return f"In like states, people's probabilities had standard deviation {contrast:.2f}."
    difference = f"{abs(contrast):.2f} {'higher' if contrast >= 0 else 'lower'}"
    if question == OVERALL_QUESTION:
        return (
            f"In the later half, its probability was on average {difference} than "
            f"{result.reference_probability:.2g}."
        )
    return f"Other features being equal, its probability was {difference} when {condition}."


def _explain_missing_test(question: str, result: LoggedTestResult) -> str:
    if result.decision_count:
        return "The probabilities did not differ in this way, so there is no leaning to test."
    requirement = {
        OVERALL_QUESTION: "",
        PARTICIPANT_QUESTION: ", from more than one participant",
    }.get(question, ", at both values of a feature that varies within people and by itself")
    return (
        f"It needs outcomes at {MIN_DECISION_COUNT} randomised decisions with each "
        f"action{requirement}."
    )


def describe_method(questions: list[str], terms_clause: str) -> str:
    """Write the methods paragraph for `questions`, which have no arm suffixes.

    `terms_clause` lists the regression's terms, with a leading space, or is empty.
    """
    features = [name for name in questions if name not in (OVERALL_QUESTION, PARTICIPANT_QUESTION)]
    sentences = [
        "We tested whether the way in which the algorithm leaned was borne out, at the available "
        "decisions with an outcome and a logged probability p between 0 and 1. With action A and "
        "outcome Y, each gave the signal (A - p)(Y - m - (1 - p)t) / (p(1 - p)), whose mean given "
        "the past is the proximal effect (Boruvka et al., 2018). The forecasts m and t, of the "
        "untreated outcome and the effect, came from a partly pooled regression on earlier days"
        f"{terms_clause}. Signals were summed with weights set before each action was drawn.",
    ]
    if OVERALL_QUESTION in questions:
        sentences.append(
            "For the overall question the shift had weights of the root of p(1 - p), and the lean "
            "had these times p less the trial's recent mean."
        )
    if features:
        sentences.append(
            f"For a feature ({', '.join(features)}), those weights were multiplied by its "
            "departure from a forecast by the other advantage terms, and for the lean also by its "
            "coefficient in the participant's earlier probabilities. They were balanced within "
            "each participant, so that the other terms' effects cancelled."
        )
    if PARTICIPANT_QUESTION in questions:
        sentences.append(
            "For differences between participants, the lean weighted each by how far their recent "
            "probabilities lay above other people's in like states."
        )
    sentences.append(
        "Each sum was divided by a standard error that allows for skew. The larger of the absolute "
        "shift and the lean was referred to the normal distribution, allowing for the choice "
        "between them. P-values were adjusted across questions (Holm, 1979), at level "
        f"{SIGNIFICANCE_LEVEL}. Outcomes were assumed to be missing regardless of the action just "
        "drawn."
    )
    return " ".join(sentences)

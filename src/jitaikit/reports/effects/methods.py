"""The methods section of a causal excursion effect analysis, for a manuscript."""

from jitaikit.reports.effects.benefit_text import METHOD_TEXT
from jitaikit.reports.effects.text import (
    EffectsView,
    describe_exclusions,
    describe_weights,
    format_sample_size,
)
from jitaikit.reports.formatting import format_count, format_data_origin, join_names
from jitaikit.stats.families import BINARY
from jitaikit.version import __version__

ESTIMAND_NOTE = (
    "It is the effect as this trial was run, with all other decisions following the probabilities "
    "that the trial used. It is not what an algorithm would achieve if it learned afresh."
)


def describe_methods(view: EffectsView) -> list[str]:
    """Return paragraphs on the estimation, the data and any benefit of adapting."""
    data_text = (
        f"The {format_data_origin(view.study.origin)} analysed cover {format_sample_size(view)}. "
        f"{describe_weights(view)} {' '.join(describe_exclusions(view))}"
    )
    if any(view.analysis.selection.missing_outcome_counts):
        data_text += (
            " Decisions without an outcome were dropped, which assumes that whether it is missing "
            "is unrelated to the action and to its value."
        )
    estimand_note = ESTIMAND_NOTE if view.benefit else ""
    paragraphs = [
        [
            _describe_estimator(view),
            _describe_terms(view),
            estimand_note,
            _describe_inference(view),
        ],
        [data_text, *view.log_warnings],
    ]
    if view.benefit:
        paragraphs.append([METHOD_TEXT])
    return [" ".join(filter(None, sentences)) for sentences in paragraphs]


def _describe_estimator(view: EffectsView) -> str:
    settings = view.analysis.settings
    reference, *active_arms = view.log.arms
    contrast, numerator = "treating", f"{settings.numerator} as the numerator probability"
    if view.log.is_multi_arm:
        contrast = f"each of {join_names(active_arms)} against {reference}"
        numerators = ", ".join(f"{value:.3g}" for value in view.analysis.decisions.numerator[0])
        numerator = f"{numerators} as the arms' numerator probabilities"
    effect = f"causal excursion effect of {contrast} on {view.outcome_text} {view.outcome_timing}"
    if settings.distal:
        first_stage = "linear"
        if view.analysis.estimate.is_cross_fitted:
            first_stage += ", and fitted without the participant that it forecast"
        return (
            f"We estimated the {effect}, averaged over all decision points, by the two-stage "
            f"method of Qian (2025), using jitaikit {__version__}. The first stage was "
            f"{first_stage}."
        )
    estimator = "as a difference, by weighted and centred least squares (Boruvka et al. 2018)"
    if view.is_ratio:
        count_citation = "" if view.analysis.family == BINARY else "; Liu et al. 2024"
        estimator = (
            "as a ratio of means, by the estimator of the marginal excursion effect "
            f"(Qian et al. 2021{count_citation})"
        )
    return (
        f"We estimated the {effect}, among available decisions, {estimator}, using jitaikit "
        f"{__version__}. Decisions were weighted by their logged probabilities, with {numerator}."
    )


def _describe_terms(view: EffectsView) -> str:
    decisions, sentences = view.analysis.decisions, []
    controls = [*decisions.controls]
    if decisions.moderators:
        scale = ", on the log scale," if view.is_ratio else ""
        sentences.append(
            f"The effect{scale} was modelled as linear in {join_names([*decisions.moderators])}. "
            "The average effect comes from a separate fit in which moderators were controls, as do "
            "the effects within subgroups."
        )
        # WCLS includes the moderators among the controls.
        if not (view.is_ratio or view.analysis.settings.distal):
            controls = [*decisions.controls | decisions.moderators]
    sentences.append(
        f"We controlled for {join_names(controls)}." if controls else "There were no controls."
    )
    if "day" in {*decisions.controls, *decisions.moderators} - view.study.variables.by_name.keys():
        sentences.append("Each participant's days were numbered from 1.")
    return " ".join(sentences)


def _describe_inference(view: EffectsView) -> str:
    analysis, sentences = view.analysis, []
    if view.log.is_multi_arm:
        sentences.append("P-values, but not intervals, are adjusted across arms (Holm, 1979).")
    se_text = "Standard errors are sandwich estimates clustered by participant"
    if not analysis.settings.distal:
        se_text += ", with the correction of Mancl and DeRouen (2001)"
        if "observed" in (
            analysis.estimate.leverage_source,
            analysis.marginal_estimate.leverage_source,
        ):
            se_text += (
                ", with leverage from observed outcomes where that mattered, since a few "
                "participants had much of the outcome"
            )
    sentences.append(
        f"{se_text}. Intervals and two-sided tests use Student's t with "
        f"{format_count(analysis.estimate.df, 'degree')} of freedom."
    )
    if analysis.decisions.moderators:
        sentences.append("Joint tests are those of Liao et al. (2016).")
        if not view.log.is_multi_arm:
            sentences.append("No p-value is adjusted for the others.")
    return " ".join(sentences)

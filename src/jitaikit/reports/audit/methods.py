"""The methods section for a manuscript, generated from an audit's record."""

from jitaikit.algorithms.thompson.algorithm import Thompson
from jitaikit.analysis.audit.record import AuditRecord
from jitaikit.reports.algorithm_text import describe_algorithm
from jitaikit.reports.audit import logged_text
from jitaikit.reports.audit.text import format_min_good_day_percent
from jitaikit.reports.effects import benefit_text
from jitaikit.reports.formatting import format_count, format_data_origin, format_percent, join_names
from jitaikit.reports.replay_text import describe_replay
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.study.questions import OVERALL_QUESTION, PARTICIPANT_QUESTION, strip_arm_suffix
from jitaikit.version import __version__

_ACTION_CENTRED = "by an action-centred regression"
_NULL_FIT_DESCRIPTIONS = {
    "flat": f"without the effect under test, {_ACTION_CENTRED} with no shrinkage",
    "pooled": f"without the effect under test, {_ACTION_CENTRED} with the remaining effects, "
    "and those of derived features on the baseline, shrunk towards their mean across participants "
    "by empirical Bayes",
    "paper": "under the algorithm's own prior, and the coefficients under test were then set to "
    "zero, as in the original paper (this can raise false alarms when features are correlated)",
}


def describe_methods(record: AuditRecord) -> list[str]:
    """Write the paragraphs of the methods section."""
    paragraphs = [
        [
            _describe_data(record),
            _describe_outcome(record),
            _describe_arms(record),
            _describe_audited_algorithm(record),
            _describe_replay_check(record),
            _describe_incidents(record),
        ]
    ]
    if record.logged_test_results:
        terms = record.study.get_outcome_terms()
        terms_clause = f" {_format_terms(*terms)}" if terms else ""
        paragraphs.append([logged_text.describe_method(_list_base_questions(record), terms_clause)])
    if record.questions:
        disclaimer = (
            "As a description only, we also applied the resampling method of Ghosh et al. (2024) "
            "to the algorithm as intended."
        )
        paragraphs.append(
            ["" if record.is_resampling_test else disclaimer, _describe_scoring(record)]
        )
        paragraphs.append([_describe_null_models(record), _describe_probe_test(record)])
    if record.is_resampling_test:
        paragraphs.append([_describe_inference(record)])
    if record.benefit:
        paragraphs.append([benefit_text.METHOD_TEXT])
    return [" ".join(filter(None, sentences)) for sentences in paragraphs]


def _format_terms(baseline: list[str], advantage: list[str]) -> str:
    return f"(baseline terms: {', '.join(baseline)}; advantage terms: {', '.join(advantage)})"


def _describe_data(record: AuditRecord) -> str:
    study, min_days, max_days = record.study, record.day_counts.min(), record.day_counts.max()
    days_text = (
        format_count(max_days, "day")
        if min_days == max_days
        else f"{min_days:,} to {max_days:,} days"
    )
    version = record.versions["jitaikit"] if record.versions else __version__
    dropped = [
        f"{row_count:,} ({reason})"
        for reason, row_count in record.excluded_row_counts.items()
        if row_count
    ]
    method_text = (
        "from the logged probabilities"
        if record.logged_test_results
        else "by the resampling method of Ghosh et al. (2024)"
    )
    return (
        f"We assessed personalisation {method_text}, using "
        f"jitaikit {version}. The {format_data_origin(study.origin)} cover "
        f"{format_count(len(record.participants), 'participant')} for {days_text}, with "
        f"{format_count(study.slots, 'decision time')} a day."
        + (f" Rows dropped from the log numbered {join_names(dropped)}." if dropped else "")
    )


def _describe_outcome(record: AuditRecord) -> str:
    study = record.study
    if (outcome := study.outcome) is None:
        graph = study.causal_graph
        return f"The reward was {graph.reward}." if graph else ""
    value_by_template = {
        "missing values set to {:g}": outcome.if_missing,
        "a floor of {:g}": outcome.minimum,
        "a cap of {:g}": outcome.maximum,
    }
    transforms = [
        template.format(value) for template, value in value_by_template.items() if value is not None
    ]
    text = f"The outcome was {outcome.description}"
    if outcome.seen == "night":
        text += ", once a day"
    text += f", with {join_names(transforms)}." if transforms else "."
    if outcome.costs:
        text += " The algorithm's reward was that less the study's costs of treating."
    return text


def _describe_audited_algorithm(record: AuditRecord) -> str:
    algorithm = record.study.algorithm
    subject = f"The {'' if record.is_resampling_test else 'intended '}algorithm was"
    if record.replay_check.status == "no algorithm":
        return ""
    if record.options.custom_algorithm or algorithm is None:
        return f"{subject} our own implementation, {record.options.custom_algorithm}."
    return f"{subject} {describe_algorithm(algorithm, record.study.updates)}"


def _describe_replay_check(record: AuditRecord) -> str:
    check = record.replay_check
    text = describe_replay(check) if check.status != "no algorithm" else ""
    if check.checked:
        qualifier = (
            " with its derived features recomputed" if check.has_derived_feature_mismatch else ""
        )
        text = (
            f"Replayed on the log{qualifier}, it reproduced {check.checked - check.departures:,} "
            f"of {check.checked:,} logged probabilities to within {check.tolerance} (mean "
            f"absolute error {check.mean_error:.2g}, largest {check.largest_error:.2g})."
        )
        if check.unchecked_count:
            text += f" {format_count(check.unchecked_count, 'decision')} could not be checked."
    if check.status == "no seed" and record.questions:
        text += " Its forecasts were read from the log."
    return text


def _describe_incidents(record: AuditRecord) -> str:
    if not (log_summary := record.log_summary):
        return ""
    sentences = []
    if log_summary.missing_outcome_counts:
        missing_percent = format_percent(
            sum(log_summary.missing_outcome_counts), log_summary.decision_count
        )
        total = log_summary.decision_count
        sentences.append(f"Of {total:,} available decisions, {missing_percent} had no outcome.")
    mismatch_count = record.replay_check.departures if record.is_resampling_test else 0
    incident_counts = {
        "at a fallback probability": log_summary.fallback_count,
        "that departed from the algorithm": mismatch_count,
        "by another policy than the schedule's": log_summary.off_schedule_count,
        "that were not learned from": log_summary.unlearned_count,
    }
    if incidents := [
        f"{count:,} {description}" for description, count in incident_counts.items() if count
    ]:
        sentences.append(f"Among them were {join_names(incidents)}.")
    if changes := [change.start_label for change in record.study.changes]:
        sentences.append(f"The algorithm's settings changed from {join_names(changes)}.")
    if (incidents or changes) and record.questions:
        sentences.append("Every re-run kept these incidents as they were.")
    return " ".join(sentences)


def describe_scores(record: AuditRecord) -> list[str]:
    """Define a participant's score, in one sentence per kind of question in the audit."""
    if record.options.custom_score:
        return [f"Each participant was scored by our own function, {record.options.custom_score}."]
    overall_text = "good days on which the mean forecast favoured treating"
    feature_text = (
        "good days on which the mean forecast, over that day and its two neighbours, was higher "
        "with the feature at 1 (or above its cut) than without"
    )
    if record.study.audit.score == "plain":
        overall_text = "available decisions at which the forecast favoured treating"
        feature_text = (
            "available decisions at which the forecast was higher with the feature set to 1 than "
            "to 0 (for a cut feature, to its mean on each side; for two, their interaction)"
        )
    return _select_texts(
        record,
        f"For the overall question, a participant's score was the share of {overall_text}.",
        f"For a feature, the score was the share of {feature_text}.",
        "For differences between participants, it was the share of "
        f"{overall_text.replace('favoured treating', 'was above')} everybody's mean for that day.",
    )


def describe_good_days(record: AuditRecord) -> list[str]:
    """Define a good day, in one sentence per kind of question in the audit."""
    minimum_text = format_count(min(2, record.study.slots), "available decision")
    return _select_texts(
        record,
        f"For the overall question, a day was good if it had at least {minimum_text} and the last "
        "scheduled update had taken in data.",
        f"For a feature, a day was good if it and its two neighbours held at least {minimum_text} "
        "on each side of the feature, and one of the three followed an update that took in data.",
        f"For differences between participants, a good day had {minimum_text}, followed an update "
        "that took in data, and had somebody else to compare with.",
    )


def _list_base_questions(record: AuditRecord) -> list[str]:
    """List the distinct question names without their arm suffixes."""
    return list(dict.fromkeys(map(strip_arm_suffix, record.question_names)))


def _describe_arms(record: AuditRecord) -> str:
    reference, *active = record.study.columns.arms
    if len(active) == 1:
        return ""
    text = (
        f"Each question was asked of {join_names(active)} in turn, against {reference}, with "
        "adjustment across all questions and arms."
    )
    if record.questions:
        text += " In a null world the other arms kept their fitted effects."
    if record.logged_test_results:
        text += " The logged probabilities were taken given that one of the two was drawn."
    return text


def _list_feature_questions(record: AuditRecord) -> list[str]:
    return [
        name
        for name in _list_base_questions(record)
        if name not in (OVERALL_QUESTION, PARTICIPANT_QUESTION)
    ]


def _select_texts(
    record: AuditRecord, overall_text: str, feature_text: str, participant_text: str
) -> list[str]:
    """Select the texts for the kinds of question that the audit includes."""
    texts = []
    if OVERALL_QUESTION in _list_base_questions(record):
        texts.append(overall_text)
    if _list_feature_questions(record):
        texts.append(feature_text)
    if PARTICIPANT_QUESTION in _list_base_questions(record):
        texts.append(participant_text)
    return texts


def _describe_scoring(record: AuditRecord) -> str:
    settings = record.study.audit
    question_texts = _select_texts(
        record,
        "favoured one action throughout (the overall question)",
        f"treated differently by {join_names(_list_feature_questions(record) or [''])}",
        "treated participants differently",
    )
    threshold_notes = []
    if original := record.original_thresholds:
        threshold_notes.append(
            f"We chose these after a first analysis with delta = {original[0]:g} and gamma = "
            f"{original[1]:g}."
        )
    return " ".join(
        [
            f"We asked whether the algorithm {', and whether it '.join(question_texts)}.",
            *describe_scores(record),
            *describe_good_days(record),
            f"Participants with at least {format_min_good_day_percent(settings.gamma)} good days "
            f"were eligible (gamma = {settings.gamma:g}), and were called interesting if their "
            f"score was at least delta = {settings.delta:g} from 0.5.",
            *threshold_notes,
        ]
    )


def _describe_null_models(record: AuditRecord) -> str:
    options, study = record.options, record.study
    sentences = [
        f"For each question we re-ran the algorithm {format_count(options.resamples, 'time')} from "
        f"its prior (seed {options.seed}) in a world without the effect under test."
    ]
    if record.testbed:
        sentences.append(
            "That world was a testbed with the effect cut from its equations, run on the logged "
            f"availability. The testbed is described as: {record.testbed.rstrip('.')}."
        )
    else:
        sentences.append(
            "Availability, missing outcomes and outside features stayed as logged; actions, and "
            "all that derives from them, were drawn afresh."
        )
        keeps_outcomes = options.null_fit == "sharp" or not (
            study.get_outcome_terms() or options.block
        )
        has_overall = OVERALL_QUESTION in _list_base_questions(record)
        is_sharp_null = keeps_outcomes and len(study.columns.arms) == 2 and has_overall
        if is_sharp_null:
            sentences.append("For the overall question, outcomes stayed exactly as logged.")
        if _list_feature_questions(record) or (has_overall and not is_sharp_null):
            null_fit = "pooled" if options.null_fit == "sharp" else options.null_fit
            sentences.append(_describe_outcome_model(record, null_fit, options.block))
    if record.log_summary and (record.testbed or options.block):
        log_based_questions = [
            name for name, draws in record.questions.items() if draws.is_log_based_null
        ]
        sentences.append(
            "We also re-ran it on the logged features, with the residuals in their logged order, "
            "and report for each question the world with the larger p-value. That was the log's "
            f"own for {join_names(log_based_questions or ['none'])}."
        )
    if PARTICIPANT_QUESTION in _list_base_questions(record):
        sentences.append(
            "For differences between participants, everybody had one advantage function, fitted to "
            "the whole log, with their own baseline, contexts and residuals."
        )
    if record.replay_check.status == "departs" and not record.log_summary:
        sentences.append("The re-runs' actions were drawn with the logged probabilities.")
    if record.replay_check.status == "no seed":
        sentences.append(
            "The scale of the logged forecasts could not be checked, so each participant's score "
            "took the place of their mean forecast in the verdict."
        )
    if options.bootstrap:
        sentences.append("Each re-run trial drew its participants with replacement.")
    return " ".join(sentences)


def _describe_outcome_model(record: AuditRecord, null_fit: str, block_length: int | None) -> str:
    options, algorithm = record.options, record.study.algorithm
    terms = record.study.get_outcome_terms()
    if null_fit == "paper" and isinstance(algorithm, Thompson) and algorithm.baseline:
        terms = list(algorithm.baseline), list(algorithm.advantage or ())
    models = []
    if terms:
        models.append(f"outcome model {_format_terms(*terms)}")
    if record.graph_equations:
        models.append(
            f"model of {join_names(list(record.graph_equations))}, on their parents in the graph,"
        )
    drift_text = ""
    if options.drift and null_fit != "paper":
        drift_text = (
            " The baseline had a cubic trend over time, and each advantage term a linear one."
        )
    residuals_text = "in their logged order"
    if block_length:
        residuals_text = f"resampled in circular blocks of {format_count(block_length, 'decision')}"
    return (
        f"Each participant's linear {' and '.join(models)} was fitted "
        f"{_NULL_FIT_DESCRIPTIONS[null_fit]}.{drift_text} Values were the model's mean plus the "
        f"participant's own residuals, {residuals_text}; whole numbers were kept whole by moving "
        "each logged value with its mean and rounding it at random."
    )


def _describe_probe_test(record: AuditRecord) -> str:
    if record.probes is None:
        return ""
    options = record.options
    model_text = ""
    if record.testbed or options.block or options.null_fit in ("paper", "sharp"):
        null_fit = "flat" if options.null_fit == "flat" else "pooled"
        # Release 0.1, which saved no log summary, also block-resampled the probes' residuals.
        block_length = None if record.log_summary else options.block
        outcome_model = _describe_outcome_model(record, null_fit, block_length)
        model_text = f" These had a world of their own. {outcome_model}"
    test_text = ""
    if record.is_resampling_test:
        test_text = " Each state's mean forecast was tested on both sides, with Holm's adjustment."
    return (
        "We also followed the forecast in "
        f"{format_count(len(record.probes.states), 'fixed state')} over the trial's calendar, "
        f"against re-runs in which treating had no advantage in that state.{model_text}{test_text}"
    )


def describe_statistic(record: AuditRecord) -> str:
    """Describe the test statistic behind the resampling test's verdicts."""
    if record.options.verdict == "count":
        return (
            "Each question's verdict rests on the smallest of the three counts' p-values, referred "
            "to its own distribution over the re-runs."
        )
    forecast_text = (
        "mean forecast (for a feature, the mean difference that it makes), with each day weighted "
        "by the square of its number,"
    )
    measure = "score" if record.options.custom_score else forecast_text
    text = (
        "Each question's verdict rests on the forecast departure, a statistic that is not in the "
        f"original paper. Each eligible participant's {measure} was standardised against their "
        "own re-runs. The shift is the sum of these z-scores and the spread is the cube root of "
        "their sum of squares, each standardised over the observed and re-run trials; the "
        "departure is the larger of the absolute shift and the spread."
    )
    if PARTICIPANT_QUESTION in _list_base_questions(record):
        text += " For differences between participants it is the spread alone."
    if record.log_summary and _list_feature_questions(record):
        text += (
            " For a feature, the part that luck in the remaining effects explained was first "
            "regressed out, wherever the null world and the number of re-runs allowed."
        )
    return text


def _describe_inference(record: AuditRecord) -> str:
    return (
        "We compared the number of interesting participants (on either side, and on each) with "
        f"its distribution over the re-run trials. {describe_statistic(record)} Where k of B "
        "re-runs were at least as extreme as the trial, p = (k + 1) / (B + 1) (Phipson and Smyth, "
        "2010). P-values were adjusted across questions (Holm, 1979), and a verdict with adjusted "
        f"p at most {SIGNIFICANCE_LEVEL} was called beyond chance. Each participant's distance of "
        "score from 0.5 was compared with their own re-runs, controlling the false discovery rate "
        "within each question (Benjamini and Hochberg, 1995)."
    )

"""The text of an audit's findings, for the terminal and the report."""

import numpy as np
import pandas as pd

from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.record import AuditRecord
from jitaikit.analysis.audit.tables import build_resampling_results
from jitaikit.reports import replay_text
from jitaikit.reports.audit import logged_text
from jitaikit.reports.effects.benefit_text import build_benefit_card
from jitaikit.reports.formatting import (
    DIFFERENTIAL_MISSINGNESS_WARNING,
    Card,
    describe_origin,
    format_count,
    format_origin_label,
    format_p_value,
    format_p_value_clause,
    join_names,
)
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.study.questions import (
    ARM_SEPARATOR,
    OVERALL_QUESTION,
    PARTICIPANT_QUESTION,
    parse_arm_index,
    parse_question,
    strip_arm_suffix,
)
from jitaikit.trial.log_checks import describe_mismatch_override

_AS_INTENDED_WARNING = (
    "AS INTENDED: scores, counts and re-runs are of the algorithm as the study file declares it, "
    "which is not shown to be the one that ran. They are a description, and have no p-values."
)
_VERDICT_SIGNIFICANT = "beyond chance"
_VERDICT_NOT_SIGNIFICANT = "chance can explain this"
_NO_VERDICT = "no verdict"
_RESAMPLING_OPTIONS = "null_fit", "verdict", "drift", "block", "bootstrap", "custom_score"


def format_p_value_pair(row: pd.Series) -> str:
    """Format the unadjusted and adjusted p-values of a result table's row."""
    if np.isnan(row["p_value"]):
        return "not tested"
    return f"{format_p_value_clause(row['p_value'])}, adj. {format_p_value(row['p_adjusted'])}"


def describe_condition(question: str) -> str:
    """Describe when the question's indicator z is 1; empty if it has no feature."""
    return " and ".join(
        f"{name} is 1" if cut is None else f"{name} is above {cut:.12g}"
        for name, cut in parse_question(question).factors
    )


def format_side(side: str, delta: float) -> str:
    """Format the label of `side` ("both", "high" or "low") for cut-offs at 0.5 ± `delta`."""
    high, low = f"Score ≥ {0.5 + delta:.6g}", f"Score ≤ {round(0.5 - delta, 9):.6g}"
    return {"both": "Either side", "high": high, "low": low}[side]


def format_min_good_day_percent(gamma: float) -> str:
    """Format 1 - `gamma`, the fraction of good days that eligibility needs, as a percentage."""
    return f"{100 * (1 - gamma):.4g}%"


def _describe_pattern(question: str, side: str, record: AuditRecord) -> str:
    if question == PARTICIPANT_QUESTION:
        return "Participants' forecasts lay further apart than they would with one shared effect"
    if side == "both":
        return "Participants' forecasts strayed further than chance would take them"
    if record.options.custom_score:
        return f"Participants' scores were {side}er than chance would make them"
    if question == OVERALL_QUESTION:
        action = "treating" if side == "high" else "not treating"
        return f"On balance it favoured {action} more than chance would"
    return (
        f"On balance it leaned {'towards' if side == 'high' else 'away from'} treating when "
        f"{describe_condition(question)}, more than chance would"
    )


def _format_question(question: str, record: AuditRecord) -> str:
    if ARM_SEPARATOR in question:
        arms, text = record.study.columns.arms, _format_question(strip_arm_suffix(question), record)
        arm = arms[parse_arm_index(question, arms)]
        return f"For {arm} against {arms[0]}: {text[0].lower()}{text[1:]}"
    return {
        OVERALL_QUESTION: "Did it favour one action throughout?",
        PARTICIPANT_QUESTION: "Did it treat people differently?",
    }.get(question, f"Did it treat differently by {question}?")


def _format_adjusted_p_value(p_adjusted: float, test_count: int) -> str:
    if np.isnan(p_adjusted):
        return ""
    if test_count > 1:
        return f"{format_p_value_clause(p_adjusted)} after adjusting for {test_count} questions"
    return format_p_value_clause(p_adjusted)


def _build_logged_finding(
    question: str, rows: pd.DataFrame, record: AuditRecord, test_count: int
) -> Card:
    assert record.logged_test_results
    p_adjusted = rows.loc["any", "p_adjusted"]
    verdict, detail = logged_text.describe_verdict(
        strip_arm_suffix(question),
        describe_condition(question),
        record.logged_test_results[question],
        _format_adjusted_p_value(p_adjusted, test_count),
        p_adjusted,
        test_count,
    )
    if record.questions and (count_row := rows.loc["both"])["eligible"]:
        detail += (
            f" As intended, {count_row['observed']:,.0f} of "
            f"{format_count(count_row['eligible'], 'participant')} would look personalised, and in "
            f"re-runs {count_row['null_mean']:,.1f} on average."
        )
    is_highlighted = verdict in (logged_text.VERDICT_CONFIRMED, logged_text.VERDICT_NOT_FOLLOWED)
    return Card(_format_question(question, record), verdict or _NO_VERDICT, detail, is_highlighted)


def _build_resampling_finding(
    question: str, rows: pd.DataFrame, record: AuditRecord, test_count: int
) -> Card:
    count_row, verdict_row = rows.loc["both"], rows.loc["any"]
    resample_count = record.options.resamples
    heading = _format_question(question, record)
    if not count_row["eligible"]:
        has_no_peers = (
            strip_arm_suffix(question) == PARTICIPANT_QUESTION and len(record.participants) == 1
        )
        reason = (
            "There is nobody to compare with." if has_no_peers else "Nobody has enough good days."
        )
        return Card(heading, _NO_VERDICT, reason)
    if record.no_verdict_reason:
        return Card(heading, _NO_VERDICT, "No valid test applies.")
    p_adjusted = verdict_row["p_adjusted"]
    p_clause = _format_adjusted_p_value(p_adjusted, test_count)
    count_text = (
        f"{count_row['observed']:,.0f} of "
        f"{format_count(count_row['eligible'], 'eligible participant')} "
        f"look{'s' if count_row['observed'] == 1 else ''} personalised; chance alone gives "
        f"{count_row['null_mean']:,.1f} on average."
    )
    if p_adjusted > SIGNIFICANCE_LEVEL and test_count > (resample_count + 1) * SIGNIFICANCE_LEVEL:
        detail = (
            f"With {format_count(resample_count, 'resample')}, p cannot reach {SIGNIFICANCE_LEVEL} "
            f"({p_clause}). {count_text}"
        )
        return Card(heading, _NO_VERDICT, detail)
    is_significant = p_adjusted <= SIGNIFICANCE_LEVEL
    is_count_significant = count_row["p_adjusted"] <= SIGNIFICANCE_LEVEL
    if record.options.verdict != "count" and is_significant != is_count_significant:
        count_text += (
            " The verdict does not rest on that count, which misses leans that are less steady."
            if is_significant
            else " That count is unusual, but it is not the test on which the verdict rests."
        )
    # Two Monte Carlo standard errors, on the scale of the adjusted p-value.
    margin = 2 * verdict_row["mc_error"] * p_adjusted / verdict_row["p_value"]
    if abs(p_adjusted - SIGNIFICANCE_LEVEL) < margin:
        count_text += (
            f" The p-value is within simulation error of {SIGNIFICANCE_LEVEL}: use more resamples."
        )
    if is_significant:
        side = build_resampling_results(record)[question].find_dominant_side(
            record.options.verdict, SIGNIFICANCE_LEVEL / test_count
        )
        pattern = _describe_pattern(strip_arm_suffix(question), side, record)
        detail = f"{pattern} ({p_clause}). {count_text}"
        return Card(heading, _VERDICT_SIGNIFICANT, detail, is_highlighted=True)
    detail = (
        f"Chance can produce forecasts like these ({p_clause}), which does not rule out an effect."
    )
    return Card(heading, _VERDICT_NOT_SIGNIFICANT, f"{detail} {count_text}")


def build_findings(record: AuditRecord, trial: pd.DataFrame) -> list[Card]:
    """Build one verdict card per question from the audit's `trial` table."""
    test_count = int(trial.loc[trial["side"] == "any", "p_value"].count())
    build_finding = (
        _build_logged_finding if record.logged_test_results else _build_resampling_finding
    )
    return [
        build_finding(
            question, trial[trial["question"] == question].set_index("side"), record, test_count
        )
        for question in record.question_names
    ]


def describe_probes(record: AuditRecord, probes: pd.DataFrame) -> str:
    """Define a probe state, and summarise the tests in the `probes` table."""
    features = join_names(list(record.study.audit.probes))
    return (
        f"A probe state is an imagined decision with fixed values of {features}, at which the "
        f"shared model is asked for its forecast. {_describe_probe_verdict(record, probes)}"
    )


def _describe_probe_verdict(record: AuditRecord, probes: pd.DataFrame) -> str:
    resample_count, states_text = record.options.resamples, format_count(len(probes), "probe state")
    if not record.is_resampling_test:
        return f"The forecast in {states_text} is described, and not tested."
    if len(probes) > (resample_count + 1) * SIGNIFICANCE_LEVEL:
        return (
            f"There is no verdict on the {states_text}: with "
            f"{format_count(resample_count, 'resample')}, an adjusted p cannot reach "
            f"{SIGNIFICANCE_LEVEL}."
        )
    significant_count = (probes["p_adjusted"] <= SIGNIFICANCE_LEVEL).sum()
    return f"The forecast is beyond chance in {significant_count} of {states_text}."


def list_alerts(record: AuditRecord) -> list[str]:
    """List the alerts that precede all other output: a failed replay or a withheld verdict."""
    check = record.replay_check
    no_verdict_alerts = (
        [f"NO VERDICT: {record.no_verdict_reason}"] if record.no_verdict_reason else []
    )
    if check.status != "departs":
        return no_verdict_alerts
    heading, consequence = "REPLAY FAILED.", ""
    if record.logged_test_results:
        consequence = " The verdicts therefore rest on the logged probabilities alone."
    elif record.is_resampling_test:
        heading = "REPLAY FAILED IN PART."
        consequence = " These few decisions were set aside as fallbacks."
    failure = f"{heading} {replay_text.describe_replay(check)}{consequence}"
    return [f"{failure} The replay command looks for the cause.", *no_verdict_alerts]


def describe_test(record: AuditRecord) -> str:
    """Name the test on which the verdicts are based."""
    if record.is_resampling_test:
        return f"Test: resampling, with {format_count(record.options.resamples, 'resample')}."
    purpose = (
        " It asks whether the algorithm's leanings were borne out."
        if record.logged_test_results
        else ""
    )
    return f"Test: {record.test_name}.{purpose}"


def list_warnings(record: AuditRecord) -> list[str]:
    """List the caveats, other than alerts, that a reader needs before quoting the findings."""
    options, warnings = record.options, []
    if record.questions and not record.is_resampling_test:
        warnings.append(_AS_INTENDED_WARNING)
    elif record.logged_test_results and any(
        getattr(options, name) != getattr(AuditOptions(), name) for name in _RESAMPLING_OPTIONS
    ):
        warnings.append(
            "Nothing was re-run, so the options for scores and null worlds were not used."
        )
    if record.logged_test_results and record.replay_check.status == "matches":
        warnings.append(
            "Too many probabilities were not the declared algorithm's, nor fixed, for re-runs to "
            "stand for this trial."
        )
    log_summary = record.log_summary
    if (
        log_summary
        and log_summary.missing_outcome_counts
        and sum(log_summary.missing_outcome_counts) > log_summary.decision_count / 2
    ):
        warnings.append("Most outcomes are missing, so the algorithm had little to learn from.")
    warnings += describe_mismatch_override(log_summary.action_mismatch if log_summary else None)
    if log_summary and log_summary.has_differential_missingness:
        warnings.append(
            f"{DIFFERENTIAL_MISSINGNESS_WARNING}, and no test here can tell. The verdicts are "
            "about the outcome where it was seen."
        )
    if len(arms := record.study.columns.arms) > 2:
        warnings.append(
            f"Each question sets one arm against the reference, {arms[0]}, and is written as in "
            f"“overall{ARM_SEPARATOR}{arms[1]}”. There, “treating” means that arm, “not treating” "
            "the reference, and a probability is that arm's share of the two."
        )
    warnings += describe_origin(record.study.origin)
    if options.null_fit == "paper" and not record.testbed and record.questions:
        warnings.append("The paper's null fit raises false alarms when features are correlated.")
    warnings += [
        f"No advantage term holds {name}, so its null world removes nothing, and the algorithm "
        "could have used it only by way of other features."
        for name in record.questions_without_effect_term
    ]
    if record.original_thresholds:
        warnings.append(
            "The thresholds were changed after the audit was first run, from delta = {:g} and "
            "gamma = {:g}.".format(*record.original_thresholds)
        )
    return warnings


def format_figure_label(record: AuditRecord, uses_reruns: bool = True) -> str:
    """Format a figure's corner label: the test, or that it only describes, and the data origin."""
    test = f"Test: {record.test_name}."
    if uses_reruns and not record.is_resampling_test:
        test = "As intended: a description of the declared algorithm, not a test."
    return f"{test} {format_origin_label(record.study.origin)}." if record.study.origin else test


def list_log_notes(record: AuditRecord) -> list[str]:
    """List notes on the log's missing outcomes, deterministic decisions and incidents."""
    if not (log_summary := record.log_summary):
        return []
    notes = [replay_text.describe_missing_outcomes(log_summary)]
    if record.logged_test_results and log_summary.deterministic_count:
        count_text = format_count(log_summary.deterministic_count, "decision")
        notes.append(f"Not tested: {count_text} with a probability of 0 or 1.")
    return notes + replay_text.describe_incidents(log_summary, record.study)


def format_summary(record: AuditRecord, trial: pd.DataFrame, probes: pd.DataFrame | None) -> str:
    """Format the plain-text summary of an audit."""
    alerts = list_alerts(record)
    lines = [
        *alerts,
        f"{record.study.name}: {format_count(len(record.participants), 'participant')}.",
        describe_test(record),
        *list_warnings(record),
    ]
    if not alerts:
        lines.append(replay_text.describe_replay(record.replay_check))
    lines += [
        *list_log_notes(record),
        *(
            f"Rows left out ({reason}): {row_count}."
            for reason, row_count in record.excluded_row_counts.items()
            if row_count
        ),
    ]
    lines += [line for card in build_findings(record, trial) for line in card.format_lines()]
    if probes is not None:
        lines += ["", describe_probes(record, probes)]
    if record.benefit:
        lines += build_benefit_card(record.benefit).format_lines()
    return "\n".join(lines)

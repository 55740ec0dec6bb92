"""Text on the audit's simulated type I error rates and power."""

from typing import Any

import pandas as pd

from jitaikit.analysis.audit.calibration.error_rates import ErrorRates
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.record import RESAMPLING
from jitaikit.reports.formatting import format_count
from jitaikit.reports.replay_text import (
    describe_action_mismatch,
    describe_missing_outcomes,
    describe_replay,
)
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.trial.log_checks import summarise_log
from jitaikit.trial.trial import Trial

TITLE = "False alarms and power"
EFFECT_DEFINITIONS = (
    "For a feature, the effect is how much more treating helps where it is 1, or above its cut. "
    "For `participant`, it is the standard deviation of people's effects."
)


def _format_rate(row: Any) -> str:
    if row.no_verdict == row.trials:
        return "unknown (no trial got a verdict)"
    suffix = f"; {row.no_verdict} of {row.trials} trials got no verdict" if row.no_verdict else ""
    return f"{row.rate:.1%} (95% interval {row.low:.1%} to {row.high:.1%}{suffix})"


def _describe_setup(participant_count: int, day_count: int, trial_count: int) -> str:
    return (
        f"Each rate is from {format_count(trial_count, 'simulated trial')} of "
        f"{format_count(participant_count, 'participant')}, for up to "
        f"{format_count(day_count, 'day')} each. An alarm is an audit that finds personalisation "
        f"(p ≤ {SIGNIFICANCE_LEVEL}). It is false if there is no effect, and power is how often it "
        "comes when there is one."
    )


def _describe_calibration(rates: pd.DataFrame) -> list[str]:
    findings = []
    for question, rows in rates.groupby("question", sort=False):
        sentences = []
        for row in rows.itertuples():
            rate = _format_rate(row)
            if row.effect:
                sentences.append(f"Power at an effect of {row.effect:g} is {rate}.")
                continue
            sentences.append(f"With no effect, the share of trials with a false alarm is {rate}.")
            if row.low > SIGNIFICANCE_LEVEL:
                sentences.append(
                    f"That is more than {SIGNIFICANCE_LEVEL:.0%}: do not trust this verdict here."
                )
        findings.append(f"{question}: {' '.join(sentences)}")
    return findings


def describe_effect_units(affected_variable: str, outcome: str | None) -> list[str]:
    """Return a note on the units if the simulated effect is on a mediator, not on the outcome."""
    if affected_variable == outcome:
        return []
    return [
        f"In the graph, treating reaches {outcome} only through other variables. So an effect is "
        f"what a message adds to {affected_variable}, in its units, and goes on through the graph."
    ]


def describe_method(options: AuditOptions, test: str) -> str:
    """Describe how the trials were simulated, and how each was audited by `test`."""
    test_text, stopping_note = "by the test from its logged probabilities", ""
    if test == RESAMPLING:
        test_text = (
            f"with {options.resamples} resamples, the {options.null_fit} null fit and the "
            f"{options.verdict} verdict"
        )
        stopping_note = (
            " In a large simulation, a trial's resampling may stop once three times as many "
            "re-runs are as extreme as an alarm allows. One trial in four then runs to the end "
            "regardless, and the participants' rates are from those."
        )
    return (
        "Each simulated trial keeps the log's contexts, availability and missing outcomes, and "
        "runs the study's algorithm afresh. Outcomes come from a linear model fitted to the log "
        "without the tested term, plus the stated effect for everybody, plus the participant's own "
        f"residuals drawn in blocks of about three days. {EFFECT_DEFINITIONS} Each is audited "
        f"{test_text} (seed {options.seed}). An alarm is p ≤ {SIGNIFICANCE_LEVEL}, before any "
        f"adjustment across questions.{stopping_note} Rates leave out trials without a verdict, "
        "and their intervals (Clopper and Pearson) cover the simulation's error only, not the "
        "model's."
    )


def describe_error_rates(rates: ErrorRates, trial: Trial, trial_count: int) -> list[str]:
    """Describe each question's type I error rate and power in `trial_count` simulated trials."""
    findings = [
        _describe_setup(len(trial.log.participants), trial.log.day_count, trial_count),
        *_describe_calibration(rates.table),
        *describe_effect_units(rates.affected_variable, trial.variables.outcome),
    ]
    log_summary = summarise_log(trial)
    findings += [describe_missing_outcomes(log_summary), *describe_action_mismatch(log_summary)]
    if not rates.is_resampled:
        findings.insert(
            0,
            f"{describe_replay(rates.replay_check)} So its audit would test the logged "
            "probabilities, and these rates are of that test, in trials of the algorithm as "
            "declared.",
        )
    return findings

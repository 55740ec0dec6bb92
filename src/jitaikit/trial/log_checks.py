"""Summary counts of a log, and checks that it can be analysed, whatever the algorithm."""

from dataclasses import dataclass

import numpy as np

from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.study.study import Study
from jitaikit.trial.randomisation import (
    compute_randomised_mask,
    find_action_mismatch,
    is_associated_with_action,
)
from jitaikit.trial.trial import Trial

_MIN_OUTCOME_COUNT = 3


@dataclass(frozen=True)
class LogSummary:
    """Counts and diagnostics over the available decisions of a log."""

    decision_count: int
    treated_count: int
    # Missing outcomes among (untreated, treated) decisions. None if the outcome is unobserved.
    missing_outcome_counts: tuple[int, int] | None
    fallback_count: int = 0
    # Decisions that the algorithm never learned from.
    unlearned_count: int = 0
    # Decisions made by a policy other than the scheduled one.
    off_schedule_count: int = 0
    # Description of where the actions do not follow the probabilities.
    action_mismatch: str | None = None
    # Decisions with a probability of 0 or 1.
    deterministic_count: int = 0
    # Whether treatment changed the probability that the outcome is missing.
    has_differential_missingness: bool = False


def summarise_log(trial: Trial) -> LogSummary:
    """Count a trial's available decisions by treatment, missingness and incident."""
    log, outcome = trial.log, trial.variables.outcome or ""
    is_treated, is_randomised = log.available & (log.action > 0), compute_randomised_mask(log)
    is_missing, missing_counts = np.zeros_like(log.available), None
    if outcome in log.values:
        is_daily = trial.variables.has_daily_outcome
        values = log.get_daily_values(outcome) if is_daily else log.values[outcome]
        is_missing = log.available & np.isnan(values)
        missing_counts = int((is_missing & ~is_treated).sum()), int((is_missing & is_treated).sum())
    is_off_schedule = log.available & ~log.fallback_mask & trial.compute_off_schedule_mask()
    is_deterministic = log.available & ~is_randomised
    return LogSummary(
        int(log.available.sum()),
        int(is_treated.sum()),
        missing_counts,
        fallback_count=int((log.available & log.fallback_mask).sum()),
        unlearned_count=int((log.available & ~trial.learned_from_mask).sum()),
        off_schedule_count=int(is_off_schedule.sum()),
        action_mismatch=find_action_mismatch(log, trial.variables),
        deterministic_count=0 if log.probability is None else int(is_deterministic.sum()),
        has_differential_missingness=is_associated_with_action(is_missing, log, is_randomised),
    )


def check_outcome_varies(log: TrialLog, name: str) -> None:
    """Raise `InputError` if the observed values of the outcome `name` are all equal."""
    observed = (values := log.values[name])[~np.isnan(values)]
    if len(observed) and not np.ptp(observed):
        raise InputError(
            f"{name} is always {observed[0]:g}, so nothing can be learned. Check its column."
        )


def check_repeated_outcomes(log: TrialLog, name: str) -> None:
    """Check that a pilot's outcomes can separate within- from between-participant variance."""
    check_outcome_varies(log, name)
    counts = (log.available & ~np.isnan(log.values[name])).sum(axis=(0, 1))
    if counts.any() and np.quantile(counts, 0.9, method="higher") < _MIN_OUTCOME_COUNT:
        raise InputError(
            "This needs repeated decisions, to separate noise from between-participant variance, "
            f"but at least 90% of participants have fewer than {_MIN_OUTCOME_COUNT} with an "
            "outcome. To estimate the treatment effect, use `jitaikit effects`."
        )


def check_action_probabilities(log: TrialLog, study: Study) -> list[str]:
    """Raise `InputError` if the actions do not follow the logged probabilities.

    If the study sets `actions_as_drawn`, return a warning instead.
    """
    mismatch = find_action_mismatch(log, study.variables)
    if mismatch and not study.columns.actions_as_drawn:
        raise InputError(describe_mismatch_error(mismatch))
    return describe_mismatch_override(mismatch)


def describe_mismatch_override(mismatch: str | None) -> list[str]:
    """List the warning for an action mismatch that `actions_as_drawn` overrides, if any."""
    if not mismatch:
        return []
    return [
        f"The study file says that the actions are as drawn, although {mismatch}. If they are not, "
        "these results may be wrong."
    ]


def describe_mismatch_error(mismatch: str) -> str:
    """Describe an action mismatch and its remedies. An audit without a verdict saves this text."""
    return (
        f"The actions do not follow the logged probabilities: {mismatch}. If the log holds the "
        "action delivered, messages that fail at bad moments would pass for an effect. Name the "
        "column of the action that was drawn, mark as unavailable whatever was ruled out before "
        "the draw, check `probability_of`, and use no feature that was measured after the action. "
        "One sound log in 500 is as far off by chance: if you know that this is one, add "
        "actions_as_drawn = true to [columns]."
    )

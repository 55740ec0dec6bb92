"""Checks that decisions came from the study's algorithm, with an up-to-date policy."""

from collections.abc import Iterator

import numpy as np

from jitaikit.analysis.monitoring.calendar_log import CalendarLog
from jitaikit.analysis.monitoring.findings import Finding, find_violation_intervals
from jitaikit.core.trial_log import align_to_participant_days
from jitaikit.trial.mismatch_causes import diagnose_mismatches, has_learning_stopped
from jitaikit.trial.replay import Replay, compute_checked_mask, compute_max_probability_error

# If the errors of a log's first decisions have a median below _EXACT_MEDIAN_ERROR and are all
# below _STRICT_TOLERANCE, the latter applies to the whole log as well as the replay's tolerance.
_EXACT_MEDIAN_ERROR, _STRICT_TOLERANCE = 1e-7, 1e-5
_INITIAL_DECISION_COUNT = 20


def detect_replay_mismatches(calendar: CalendarLog, replay_result: Replay) -> Iterator[Finding]:
    """Yield findings where the logged probabilities differ from the replayed ones.

    A mismatch is a "stale policy" if missed updates explain it, and otherwise a "departure".
    """
    trial, log = calendar.trial, calendar.log
    if not replay_result.check.checked:
        return
    assert log.probability is not None and replay_result.log.probability is not None
    is_checked = compute_checked_mask(log, replay_result.log)
    is_mismatch = replay_result.mismatch_mask
    errors = compute_max_probability_error(log.probability, replay_result.log.probability)
    # Round values, such as clipping bounds, match in any log, so do not indicate its precision.
    is_unrounded = is_checked & (
        compute_max_probability_error(log.probability, log.probability.round(6)) > 1e-9
    )
    unrounded_errors = calendar.align_to_calendar(errors)[calendar.align_to_calendar(is_unrounded)]
    initial_errors = unrounded_errors[:_INITIAL_DECISION_COUNT]
    if (
        len(initial_errors) == _INITIAL_DECISION_COUNT
        and np.median(initial_errors) < _EXACT_MEDIAN_ERROR
        and initial_errors.max() < _STRICT_TOLERANCE
    ):
        is_mismatch = is_mismatch | (is_checked & (errors > _STRICT_TOLERANCE))
    if not is_mismatch.any():
        return
    is_stale = np.zeros_like(is_mismatch)
    for cause in diagnose_mismatches(trial, replay_result._replace(mismatch_mask=is_mismatch)):
        if cause.kind == "missed update":
            is_stale |= cause.decision_mask
    is_eligible, is_unexplained = calendar.get_day_mask(is_checked), is_mismatch & ~is_stale
    detail = "The probabilities are those of an earlier policy"
    yield from find_violation_intervals(
        "stale policy", detail, calendar.get_day_mask(is_stale), is_eligible, "red"
    )
    check, detail = "departure", "The algorithm does not give the logged probabilities"
    # The first days after learning stops resemble missed updates, so try those as the onset too.
    onset_masks = (is_unexplained, is_mismatch) if is_stale.any() else (is_unexplained,)
    if any(has_learning_stopped(trial, is_unexplained, errors, mask) for mask in onset_masks):
        check, detail = "stale policy", "The probabilities are as if learning had stopped"
    yield from find_violation_intervals(
        check, detail, calendar.get_day_mask(is_unexplained), is_eligible, "red"
    )


def detect_late_updates(calendar: CalendarLog) -> Iterator[Finding]:
    """Yield findings where the log's `policy` or `nights_behind` column lags the schedule."""
    trial, log, settings = calendar.trial, calendar.log, calendar.settings
    batch, is_eligible = trial.build_batch(range(1)), calendar.any_available
    if batch.policy_nights is None:
        return
    is_late = trial.compute_off_schedule_mask() & ~log.fallback_mask
    if batch.is_lag_only:
        expected_nights = np.arange(batch.days)
    else:
        expected_nights = trial.compute_scheduled_nights()
        algorithm_settings = trial.study.algorithm
        warm_up_days = algorithm_settings.get_warm_up().days if algorithm_settings else 0
        is_late &= np.arange(log.day_count)[:, None, None] > warm_up_days
    policy_lag = align_to_participant_days(
        expected_nights[:, None, None] - batch.policy_nights, batch, 0, log.day_count
    )
    is_stale = calendar.get_day_mask(is_late & (policy_lag > settings.nights_behind))
    detail = "Updates that were due had not reached the policy"
    yield from find_violation_intervals("stale policy", detail, is_stale, is_eligible, "red")
    detail = "Some decisions came before the latest update"
    is_tolerated = calendar.get_day_mask(is_late) & ~is_stale
    yield from find_violation_intervals(
        "late update", detail, is_tolerated, is_eligible, "green", settings.days
    )


def detect_fallbacks(calendar: CalendarLog) -> Iterator[Finding]:
    """Yield findings for days on which at least half of the decisions fell back, and a total."""
    counts, available = calendar.fallback_counts, calendar.available
    is_frequent = 2 * counts >= available.sum(axis=1)
    detail = "At least half of the day's decisions fell back"
    yield from find_violation_intervals(
        "fallback", detail, is_frequent, calendar.any_available, "yellow", calendar.settings.days
    )
    if len(days := np.flatnonzero(counts.any(axis=1))):
        detail = f"In all, {counts.sum():,} of {available.sum():,} decisions fell back."
        yield Finding("green", "fallback", None, days[0], days[-1], detail)


def detect_unlearned_decisions(calendar: CalendarLog) -> Iterator[Finding]:
    """Yield findings for days with an available decision whose `learned_from` is 0."""
    is_unlearned = calendar.get_day_mask(~calendar.trial.learned_from_mask)
    detail, is_eligible = "Decisions were not learned from", calendar.any_available
    yield from find_violation_intervals(
        "not learned from", detail, is_unlearned, is_eligible, "yellow", calendar.settings.days
    )

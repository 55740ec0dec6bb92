"""Checks that participants were randomised on schedule and treated at the logged probabilities."""

from collections.abc import Iterator

import numpy as np
from scipy.special import bdtr, bdtrc

from jitaikit.analysis.monitoring.calendar_log import CalendarLog
from jitaikit.analysis.monitoring.findings import (
    Finding,
    SeverityLevel,
    find_anomalous_intervals,
    find_violation_intervals,
    iter_participant_intervals,
)
from jitaikit.core.model.arms import select_active_arms
from jitaikit.core.schedule import WEEKDAYS
from jitaikit.trial.randomisation import compute_randomised_mask, find_undersampled_arm
from jitaikit.trial.replay import Replay, compute_max_probability_error
from jitaikit.utils.arrays import Array

NOT_RANDOMISED, _ACTION_MISMATCH = "not randomised", "actions do not follow probabilities"
_WEEK_DAYS = 7
# Fraction of a week's slots that is the limit if `most_messages_a_week` is unset.
_DEFAULT_MAX_MESSAGE_FRACTION = 0.9
# Type I error rates of the action tests: family-wise per log (red), per window and tail (yellow).
_RED_ALPHA, _YELLOW_ALPHA = 1e-4, 2e-5


def detect_decision_gaps(calendar: CalendarLog) -> Iterator[Finding]:
    """Yield findings for days with no available decision, and for slots with no row."""
    log, batch, min_days = calendar.log, calendar.batch, calendar.settings.days
    is_day_off = np.zeros(batch.days, bool)
    for weekday in calendar.settings.days_off if log.first_date else ():
        first_day = (WEEKDAYS.index(weekday) - (batch.first_weekday or 0)) % _WEEK_DAYS
        is_day_off[first_day::_WEEK_DAYS] = True
    is_due = calendar.is_under_intervention & ~is_day_off[:, None]
    yield from find_anomalous_intervals(
        NOT_RANDOMISED, "No decision was available", ~calendar.any_available, is_due, min_days
    )
    if log.slot_count == 1:
        return
    # A participant's first and last days may be partial.
    is_full_day = (
        calendar.any_present
        & (calendar.participant_day < log.day_counts)
        & (calendar.participant_day > 1)
    )
    for slot in range(log.slot_count):
        detail, is_gap = f"Slot {slot + 1} has no row", ~calendar.present[:, slot]
        yield from find_anomalous_intervals("missing slot", detail, is_gap, is_full_day, min_days)


def detect_early_dropout(calendar: CalendarLog) -> Iterator[Finding]:
    """Yield a finding for each participant whose rows end before both the log and their study."""
    log, batch = calendar.log, calendar.batch
    entry_days, planned_days = batch.days_before_entry[:, 0], calendar.trial.study.days or np.inf
    end_days = entry_days + log.day_counts
    is_dropout = (end_days <= batch.days - calendar.settings.days) & (log.day_counts < planned_days)
    for index in np.flatnonzero(is_dropout).tolist():
        last_day = int(min(batch.days, entry_days[index] + planned_days)) - 1
        detail = f"Their rows end on their day {log.day_counts[index]}."
        yield Finding("yellow", NOT_RANDOMISED, index, end_days[index], last_day, detail)


def detect_baseline_randomisation(calendar: CalendarLog) -> Iterator[Finding]:
    """Yield findings for randomised decisions within a participant's `baseline_days`."""
    is_early = calendar.is_randomised.any(axis=1) & ~calendar.is_past_baseline
    detail = "They were randomised during their baseline"
    yield from find_violation_intervals(
        "randomised too early", detail, is_early, calendar.any_present, "red"
    )


def detect_deterministic_decisions(
    calendar: CalendarLog, replay_result: Replay
) -> Iterator[Finding]:
    """Yield findings for probabilities of 0 or 1 that the algorithm is not known to produce."""
    log, is_eligible = calendar.log, calendar.any_available
    if log.probability is None:
        return
    is_deterministic = log.available & ~compute_randomised_mask(log)
    if (replayed_probability := replay_result.log.probability) is not None:
        errors = compute_max_probability_error(log.probability, replayed_probability)
        is_deterministic &= ~(errors < replay_result.check.tolerance)
    elif calendar.trial.algorithm.draws_own and not log.has_randomisation_probabilities:
        return
    is_flagged = calendar.get_day_mask(is_deterministic) & calendar.is_past_baseline
    is_all_day = is_flagged & ~calendar.is_randomised.any(axis=1)
    detail = "They were available, but every probability was 0 or 1"
    yield from find_violation_intervals(
        NOT_RANDOMISED, detail, is_all_day, is_eligible, "red", calendar.settings.days
    )
    detail = "Some available decisions had a probability of 0 or 1"
    yield from find_violation_intervals(
        NOT_RANDOMISED, detail, is_flagged & ~is_all_day, is_eligible, "yellow"
    )


def detect_message_limit_violations(calendar: CalendarLog) -> Iterator[Finding]:
    """Yield findings where a participant's seven-day treatment count is outside its limits."""
    log, settings, is_eligible = calendar.log, calendar.settings, calendar.is_under_intervention
    daily_counts = calendar.align_to_calendar(log.action > 0).sum(axis=1)
    weekly_counts = _compute_rolling_sum(daily_counts, _WEEK_DAYS)
    max_count, min_count = settings.most_messages_a_week, settings.fewest_messages_a_week
    level: SeverityLevel = "red"
    if max_count is None:
        max_count = int(_DEFAULT_MAX_MESSAGE_FRACTION * _WEEK_DAYS * log.slot_count)
        level = "yellow"
    detail = f"Over {max_count} messages in seven days"
    yield from find_violation_intervals(
        "too many messages", detail, weekly_counts > max_count, is_eligible, level
    )
    is_full_week = _compute_rolling_sum(is_eligible, _WEEK_DAYS) == _WEEK_DAYS
    quantity = f"Fewer than {min_count} messages" if min_count > 1 else "No message"
    detail = f"{quantity} in seven days"
    yield from find_violation_intervals(
        "too few messages", detail, weekly_counts < min_count, is_full_week, "yellow"
    )


def detect_action_rate_anomalies(calendar: CalendarLog) -> Iterator[Finding]:
    """Test each active arm's frequency against its probabilities, overall and per participant."""
    log, arm_count = calendar.log, len(calendar.log.arms)
    if log.probability is None:
        return
    if log.is_multi_arm and np.isnan(log.probability[:, log.available]).any():
        # Only the taken arm's probability is logged, so only the whole log can be tested.
        if label := find_undersampled_arm(log):
            detail = f"{label} was given less often than the probabilities say."
            yield Finding("red", _ACTION_MISMATCH, None, 0, calendar.batch.days - 1, detail)
        return
    for arm, probability in enumerate(select_active_arms(log.probability, arm_count), 1):
        if np.isnan(probability[log.available]).any():
            continue
        counts = np.array(
            [
                np.where(calendar.is_randomised, calendar.align_to_calendar(values), 0).sum(axis=1)
                for values in (np.ones(1), log.action == arm, probability)
            ]
        )
        action_text = f"given {log.arms[arm]}" if arm_count > 2 else "treated"
        # Split alpha across the active arms, and between trial-wide and participant-level tests.
        alpha = _RED_ALPHA / (2 * (arm_count - 1))
        for finding in _run_binomial_tests(counts.sum(axis=2, keepdims=True), action_text, alpha):
            yield finding._replace(participant_index=None)
        yield from _run_binomial_tests(counts, action_text, alpha)


def _run_binomial_tests(counts: Array, action_text: str, alpha: float) -> Iterator[Finding]:
    """Run two-sided binomial tests over trailing windows of 1, 2, 7 and all days.

    In a window of n decisions, the null distribution of the treated count is
    Binomial(n, expected / n).

    Parameters
    ----------
    counts : ndarray, shape (3, days, participants)
        Daily numbers of randomised decisions, treated decisions and expected treated decisions.
    action_text : str
        Words for the action in a finding's detail, such as "treated".
    alpha : float
        Family-wise error rate of red findings, controlled by the Bonferroni correction.
    """
    has_decisions = counts[0] > 0
    windows = 1, 2, _WEEK_DAYS, len(has_decisions)
    n, treated, expected = (
        np.array([_compute_rolling_sum(daily_counts, window) for window in windows])
        for daily_counts in counts
    )
    null_rate = (expected / n.clip(1)).clip(0, 1)
    n, treated = n.round().astype(int), treated.round()
    # The smaller tail probability, shape (windows, days, participants).
    tails = np.minimum(bdtr(treated, n, null_rate), bdtrc(treated - 1, n, null_rate))
    min_tail = np.where(has_decisions, tails.min(axis=0), 1)
    is_significant, red_threshold = min_tail < _YELLOW_ALPHA, alpha / (2 * tails.size)
    for index, days in iter_participant_intervals(is_significant, has_decisions):
        day = days[min_tail[days, index].argmin()]
        min_index = tails[:, day, index].argmin(), day, index
        yield Finding(
            "red" if min_tail[day, index] < red_threshold else "yellow",
            _ACTION_MISMATCH,
            index,
            days[0],
            days[-1],
            f"Of {n[min_index]:,} decisions, {treated[min_index]:,.0f} were {action_text}, "
            f"where the probabilities give {expected[min_index]:,.0f}.",
        )


def _compute_rolling_sum(daily_values: Array, window: int) -> Array:
    """Sum `daily_values`, shape (days, participants), over the `window` days up to each day."""
    cumulative = daily_values.cumsum(axis=0)
    return cumulative - np.pad(cumulative, ((window, 0), (0, 0)))[: len(cumulative)]

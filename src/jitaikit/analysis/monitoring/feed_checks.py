"""Checks for logged variables that have become missing or constant."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jitaikit.analysis.monitoring.calendar_log import CalendarLog
from jitaikit.analysis.monitoring.findings import Finding, find_anomalous_intervals
from jitaikit.core.model.variables import Phase
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.utils.arrays import Array, Mask
from jitaikit.utils.limits import MAX_DAYS


def detect_feed_failures(calendar: CalendarLog) -> Iterator[Finding]:
    """Yield "dead feed" and "constant feed" findings for each logged, non-derived variable."""
    log = calendar.log
    for name, variable in calendar.trial.variables.by_name.items():
        if name not in log.values or variable.derivation or not variable.column_transform:
            continue
        column = variable.column_transform.column
        values = calendar.align_to_calendar(log.values[name], np.nan)
        is_due = calendar.any_available.copy()
        if variable.phase > Phase.ACTION:
            is_due[-_count_pending_days(calendar) :] = False
        due_days = np.flatnonzero(is_due.any(axis=1)).tolist()
        is_never_observed = not (is_due & ~np.isnan(values).all(axis=1)).any()
        if is_never_observed and len(due_days) >= calendar.settings.days:
            detail = f"{column} has never come."
            yield Finding("red", "dead feed", None, due_days[0], due_days[-1], detail)
        else:
            is_per_slot = variable.phase.is_per_slot
            yield from _detect_missing_values(calendar, column, values, is_due, is_per_slot)
            yield from _detect_constant_values(calendar, column, values, is_per_slot)


def _count_pending_days(calendar: CalendarLog) -> int:
    """Count the log's final days whose outcomes may not have arrived yet."""
    row_counts = calendar.present.sum(axis=(1, 2))
    delays = calendar.log.values.get(REWARD_DELAY, np.zeros(1))
    typical_delay = int(np.quantile(np.append(delays[delays < MAX_DAYS], 0), 0.75))
    is_last_day_partial = len(row_counts) > 1 and row_counts[-1] < row_counts[-2] / 2
    return typical_delay + (2 if is_last_day_partial else 1)


def _detect_missing_values(
    calendar: CalendarLog, column: str, values: Array, is_due: Mask, is_per_slot: bool
) -> Iterator[Finding]:
    """Yield findings for a variable that is missing all day, or trial-wide at one slot.

    `values` has shape (days, slots, participants), and `is_due` has shape (days, participants).
    """
    is_missing = np.isnan(values)
    is_missing_all_day: Mask = is_missing.min(axis=1)
    detail = f"{column} is missing all day"
    yield from find_anomalous_intervals(
        "dead feed", detail, is_missing_all_day, is_due, calendar.settings.days
    )
    if not is_per_slot:
        return
    for slot in range(calendar.log.slot_count):
        detail = f"{column} is missing at slot {slot + 1}"
        is_eligible = is_due & ~is_missing_all_day & calendar.available[:, slot]
        findings = find_anomalous_intervals(
            "dead feed", detail, is_missing[:, slot], is_eligible, 1
        )
        yield from (finding for finding in findings if finding.participant_index is None)


def _detect_constant_values(
    calendar: CalendarLog, column: str, values: Array, is_per_slot: bool
) -> Iterator[Finding]:
    """Yield findings where `values`, shape (days, slots, participants), stop changing."""
    daily_min, daily_max = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    is_observed, is_constant = ~np.isnan(daily_max), daily_min == daily_max
    # An indicator common to all participants, such as the weekend, is expected to stay constant.
    is_common = not (np.fmax.reduce(daily_max, axis=1) > np.fmin.reduce(daily_min, axis=1)).any()
    if is_common and len(np.unique(daily_max[is_observed])) <= 2:
        return
    lagged_values = pd.DataFrame(values.reshape(-1, values.shape[2])).ffill().shift().to_numpy()
    # The last value observed before each day.
    previous_value = lagged_values[:: calendar.log.slot_count]
    is_unchanged = is_constant & (daily_min == previous_value)
    is_eligible = is_observed & ~np.isnan(previous_value)
    # If values normally vary within a day, a feed frozen at a new value shows on its first day.
    has_multiple_values = (~np.isnan(values)).sum(axis=1) > 1
    if is_per_slot and is_constant[has_multiple_values].sum() < has_multiple_values.sum() / 4:
        is_unchanged |= has_multiple_values & is_constant
    detail = f"{column} does not change"
    yield from find_anomalous_intervals(
        "constant feed", detail, is_unchanged, is_eligible, calendar.settings.days
    )

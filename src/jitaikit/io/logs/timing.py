"""Assignment of each row to a participant day and slot, and of participants to entry dates.

Unless stated otherwise, every array has shape (row_count,).
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jitaikit.errors import InputError
from jitaikit.io.column_settings import Columns
from jitaikit.io.dates import SECONDS_PER_DAY, Timestamps, has_time_of_day
from jitaikit.io.tables import Table
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array, Mask

# A day's last decision may come after midnight, but rarely after this time of day.
_NIGHT_END_SECONDS = 4 * 3600
# A first date that precedes every other date by more than this is an outlier.
_MAX_START_GAP_DAYS = 21
_MIDNIGHT_MARGIN_HOURS = 2
# A larger fraction of out-of-order rows suggests wrong settings rather than errors in the data.
_MAX_OUT_OF_ORDER_FRACTION = 0.05
_TIMEZONE_HINT = 'Set `timezone` under [columns] to the participants\' own, like "America/Detroit"'


class Timing(NamedTuple):
    """The time of each row of a log.

    Attributes
    ----------
    day, slot : ndarray of int
        Participant day and slot, counted from 0.
    entry_day : ndarray of int or None
        Calendar day of the participant's first day; None if the log has no dates.
    is_epoch_based : bool
        Whether calendar days count from 1970-01-01.
    invalid_date_mask : ndarray of bool
        Rows whose date or time is inconsistent with their day or slot.
    invalid_date_reason : str
        Description of that inconsistency.
    """

    day: Array
    slot: Array
    entry_day: Array | None
    is_epoch_based: bool
    invalid_date_mask: Mask
    invalid_date_reason: str = ""


def compute_row_timing(
    table: Table, columns: Columns, participant_indices: Array, slot_count: int
) -> Timing:
    """Compute each row's day, slot and entry day from the time columns that `columns` names."""
    if not columns.has_time_column:
        day = np.zeros(len(participant_indices), np.int64)
        return _build_undated_timing(day, _read_slots(table, columns, slot_count))
    if columns.counter:
        counter = _parse_integers(table, columns.counter)
        origin = _resolve_origin(
            table, columns.counter, counter, participant_indices, columns.first_counter, "counter"
        )
        day, slot = np.divmod(counter - origin, slot_count)
    else:
        column = str(columns.day or columns.timestamp or columns.date)
        times = table.parse_timestamps(column)
        if times.is_epoch_based or not columns.day:
            return _compute_calendar_timing(
                table, columns, column, times, participant_indices, slot_count
            )
        day = _parse_integers(table, column)
        day -= _resolve_origin(table, column, day, participant_indices, columns.first_day, "day")
        slot = _read_slots(table, columns, slot_count)
    if not columns.date:
        return _build_undated_timing(day, slot)
    times = table.parse_timestamps(columns.date)
    if columns.counter:
        table.check_cells(
            detect_misaligned_days(times.seconds, participant_indices, day),
            columns.date,
            f"shows that days of {slot_count} decisions, as {columns.counter!r} counts them, run "
            "across the night. The count may not begin at a day's first slot. Under [columns], "
            "name this column as `timestamp` in place of `date` and `counter`, and give "
            "`slot_starts`; or, if only the order of decisions matters, remove `date`"
            + (f". It is also in UTC: {_TIMEZONE_HINT}" if times.is_utc else ""),
        )
    else:
        is_out_of_order = _detect_out_of_order_rows(times.seconds, participant_indices, day, slot)
        if is_out_of_order.mean() > _MAX_OUT_OF_ORDER_FRACTION:
            table.check_cells(
                is_out_of_order,
                columns.date,
                "comes before the time of an earlier slot of that day, so slots run against the "
                "clock. Check the order of the slots, and of any `slot_labels`",
            )
    return _build_dated_timing(table, columns.date, times, participant_indices, day, slot)


def _build_undated_timing(day: Array, slot: Array) -> Timing:
    return Timing(
        day, slot, entry_day=None, is_epoch_based=False, invalid_date_mask=np.zeros(len(day), bool)
    )


def detect_misaligned_days(seconds: Array, participant_indices: Array, day: Array) -> Mask:
    """Flag all rows of the participants for whom `day` does not align with calendar dates.

    A day is misaligned if its timestamps, `seconds`, span two dates whether the date changes at
    midnight or at 04:00. A participant is flagged if at least two, and over half, of their days
    with several timestamps are misaligned.
    """
    daily_times = pd.Series(seconds).groupby([participant_indices, day])
    ranges = daily_times.agg(["min", "max", "count"]).query("count > 1")
    is_misaligned = pd.Series(True, ranges.index)
    for offset in 0, _NIGHT_END_SECONDS:
        first, last = ((ranges[end] - offset) // SECONDS_PER_DAY for end in ("min", "max"))
        is_misaligned &= first != last
    totals = is_misaligned.groupby(level=0).agg(["mean", "sum"])
    return np.isin(participant_indices, totals.index[(totals["mean"] > 0.5) & (totals["sum"] > 1)])


def _parse_integers(table: Table, column: str) -> Array:
    numbers = table.parse_numbers(column, is_counter=True)
    is_integer = (np.abs(numbers) < 2**53) & (numbers == np.floor(numbers))
    table.check_cells(~is_integer, column, "is not a whole number. Every decision needs its time")
    return numbers.astype(np.int64)


def _resolve_origin(
    table: Table,
    column: str,
    numbers: Array,
    participant_indices: Array,
    origin: int | None,
    unit: str,
) -> int:
    """Return the number of a participant's first day or decision.

    If `origin` is None, it is inferred as 0 or 1, provided that `numbers` are unambiguous.
    """
    if origin is None:
        starts = pd.Series(numbers).groupby(participant_indices).min()
        zero_count, one_count = (starts == 0).sum(), (starts == 1).sum()
        if starts.min() > 1 or 0 < zero_count < one_count:
            raise InputError(
                f"{table.name}: it is unclear where column {column!r} counts from, as {zero_count} "
                f"participants start at 0, {one_count} at 1 and {(starts > 1).sum()} later. Set "
                f"`first_{unit}` under [columns]"
                + ("; or, if it is a calendar, name it as `date`." if unit == "day" else ".")
            )
        origin = 0 if zero_count else 1
    table.check_cells(
        numbers < origin,
        column,
        f"comes before the first {unit}, {origin}. Correct it, or set `first_{unit}` "
        "under [columns]",
    )
    return origin


def _read_slots(table: Table, columns: Columns, slot_count: int) -> Array:
    """Read each row's slot, counted from 0."""
    if not columns.slot:
        if slot_count > 1:
            raise InputError(
                f"With {slot_count} slots a day, [columns] must name the `slot` column."
            )
        return np.zeros(len(table), np.int64)
    if columns.slot_labels:
        _check_slot_count("slot_labels", len(columns.slot_labels), slot_count)
        slot = table.encode_labels(columns.slot, columns.slot_labels)
        table.check_cells(
            ~(slot >= 0), columns.slot, "is not among `slot_labels`. Correct one of them"
        )
        return slot.astype(np.int64)
    table.check_cells(
        table.try_parse_numbers(columns.slot)[1],
        columns.slot,
        "is not a slot's number. If slots have names, list them as `slot_labels` under [columns]",
    )
    slot = _parse_integers(table, columns.slot)
    origin = columns.first_slot
    if origin is None:
        origin = 0 if (slot == 0).sum() > (slot == slot_count).sum() else 1
    table.check_cells(
        (slot < origin) | (slot >= origin + slot_count),
        columns.slot,
        f"is outside the slots {origin} to {origin + slot_count - 1}. Correct it, or the study's "
        "`slots`",
    )
    return slot - origin


def _check_slot_count(setting: str, entry_count: int, slot_count: int) -> None:
    if entry_count != slot_count:
        raise InputError(
            f"`{setting}` lists {entry_count} slots, but the study has {slot_count} a day."
        )


def _compute_calendar_timing(
    table: Table,
    columns: Columns,
    column: str,
    times: Timestamps,
    participant_indices: Array,
    slot_count: int,
) -> Timing:
    """Compute the timing from dates or timestamps. A participant enters on their earliest date."""
    table.check_cells(np.isnan(times.seconds), column, "is no date. Every decision needs its time")
    date, is_out_of_order = times.days.astype(np.int64), np.zeros(len(participant_indices), bool)
    _check_date_range(table, column, date)
    _check_entry_dates(table, column, participant_indices, date)
    if columns.slot_starts:
        _check_slot_count("slot_starts", len(columns.slot_starts), slot_count)
        starts = [3600 * time.hour + 60 * time.minute + time.second for time in columns.slot_starts]
        slot = np.searchsorted(starts, times.seconds % SECONDS_PER_DAY, side="right") - 1
        # A time before the first slot's start belongs to the last slot of the previous day.
        date, slot = date - (slot < 0), slot % slot_count
        if times.is_utc and _is_clock_shifted(times.seconds, participant_indices, date, slot):
            raise InputError(
                f"{table.name}: column {column!r} is in UTC, and does not fit `slot_starts`. "
                f'{_TIMEZONE_HINT}, or to "UTC" if that is the clock of `slot_starts`.'
            )
    elif columns.timestamp and not columns.slot and slot_count > 1:
        daily_times = pd.Series(times.seconds).groupby([participant_indices, date])
        table.check_cells(
            daily_times.transform("nunique").to_numpy() != slot_count,
            column,
            f"is on a day without exactly {slot_count} decision times, so its slot is unknown. "
            "Under [columns], name a `slot` column or give `slot_starts`, such as "
            '["04:00", "16:00"]' + (f". It is in UTC: {_TIMEZONE_HINT}" if times.is_utc else ""),
        )
        slot = daily_times.rank(method="dense").to_numpy(np.int64) - 1
    else:
        slot = _read_slots(table, columns, slot_count)
        is_out_of_order = _detect_out_of_order_rows(times.seconds, participant_indices, date, slot)
    reason = "is earlier in the day than a slot before it, so slots run against the clock"
    if times.is_utc:
        table.check_cells(
            is_out_of_order, column, f"{reason}. These times are in UTC. {_TIMEZONE_HINT}"
        )
    if times.is_utc and not columns.slot_starts:
        table.check_cells(
            _detect_midnight_crossings(times.seconds, participant_indices, slot),
            column,
            f"is in UTC, where one slot falls on either side of midnight. {_TIMEZONE_HINT}",
        )
    reason += (
        ". If these times are in UTC, write them with a Z and set `timezone`. If a day's decisions "
        "run past midnight, give `slot_starts` in place of `slot`, or name the participant's `day`"
    )
    if is_out_of_order.mean() > _MAX_OUT_OF_ORDER_FRACTION:
        table.check_cells(is_out_of_order, column, reason)
    entry_day = _find_first_dates(date, participant_indices)
    reason = f"{column!r} {reason}"
    return Timing(date - entry_day, slot, entry_day, times.is_epoch_based, is_out_of_order, reason)


def _find_first_dates(date: Array, participant_indices: Array) -> Array:
    """Return, for each row, its participant's minimum `date`. NaN is ignored."""
    return pd.Series(date).groupby(participant_indices).transform("min").to_numpy()


def _detect_out_of_order_rows(
    seconds: Array, participant_indices: Array, day: Array, slot: Array
) -> Mask:
    """Flag the rows whose time precedes that of an earlier slot of the same participant and day."""
    is_out_of_order = np.zeros(len(participant_indices), bool)
    if has_time_of_day(seconds):
        order = np.lexsort((seconds, slot, day, participant_indices))
        keys = [participant_indices[order], day[order]]
        running_max = pd.Series(seconds[order]).groupby(keys, sort=False).cummax()
        is_out_of_order[order] = seconds[order] < running_max.to_numpy()
    return is_out_of_order


def _is_clock_shifted(seconds: Array, participant_indices: Array, date: Array, slot: Array) -> bool:
    """Return whether the slots appear to have been assigned in the wrong time zone.

    In that case distinct times share a slot, or most participants start after a day's first slot.
    """
    times = pd.DataFrame(
        {"participant": participant_indices, "date": date, "slot": slot, "seconds": seconds}
    )
    times = times.drop_duplicates().sort_values("seconds")
    collision_rate = times.duplicated(["participant", "date", "slot"]).mean()
    return bool(
        collision_rate > 0.01 or (times.groupby("participant")["slot"].first() > 0).mean() > 0.5
    )


def _check_entry_dates(table: Table, column: str, participant_indices: Array, date: Array) -> None:
    """Reject an outlying first date, such as a mistyped year, which would become the entry date."""
    is_first = date == _find_first_dates(date, participant_indices)
    later_dates = np.where(is_first, np.nan, date)
    second_date = _find_first_dates(later_dates, participant_indices)
    is_isolated = is_first & (second_date - date > _MAX_START_GAP_DAYS)
    table.check_cells(
        is_isolated & (date[~is_isolated].min() - date > _MAX_START_GAP_DAYS),
        column,
        "is long before every other date, and would be its participant's first day. Correct it",
    )


def _detect_midnight_crossings(seconds: Array, participant_indices: Array, slot: Array) -> Mask:
    """Flag the rows just after midnight whose participant and slot also occur just before it."""
    hour = seconds % SECONDS_PER_DAY / 3600
    slot_keys = participant_indices * (slot.max() + 1) + slot
    late_keys = slot_keys[hour > 24 - _MIDNIGHT_MARGIN_HOURS]
    return (hour < _MIDNIGHT_MARGIN_HOURS) & np.isin(slot_keys, late_keys)


def _build_dated_timing(
    table: Table,
    column: str,
    times: Timestamps,
    participant_indices: Array,
    day: Array,
    slot: Array,
) -> Timing:
    """Add entry days to known days and slots.

    A participant's entry day is the median of ``date - day`` over their earliest dated slot.
    """
    implied_entry = pd.Series(times.days - day)
    has_date = implied_entry.notna().to_numpy()
    first_slots = np.full(participant_indices.max() + 1, slot.max())
    np.minimum.at(first_slots, participant_indices[has_date], slot[has_date])
    is_first_slot = slot == first_slots[participant_indices]
    medians = implied_entry[is_first_slot].groupby(participant_indices[is_first_slot]).median()
    entry_day = medians.reindex(range(len(first_slots))).to_numpy()[participant_indices]
    table.check_cells(
        np.isnan(entry_day), column, "leaves its participant with no date at all. Fill one in"
    )
    entry_day = np.floor(entry_day).astype(np.int64)
    _check_date_range(table, column, entry_day)
    # A timestamp may be one day off: after a late evening, or when it is stored in UTC.
    tolerance_days = 1 if has_time_of_day(times.seconds) else 0
    is_invalid = np.abs(implied_entry.to_numpy() - entry_day) > tolerance_days
    reason = (
        f"{column!r} does not advance with the participant's days, as happens when the count "
        "pauses during a gap or `slots` is wrong"
    )
    return Timing(day, slot, entry_day, times.is_epoch_based, is_invalid, reason)


def _check_date_range(table: Table, column: str, date: Array) -> None:
    """If the dates span over `MAX_DAYS`, reject the one that is furthest from the median."""
    if np.ptp(date) >= limits.MAX_DAYS:
        distance = np.abs(date - np.median(date))
        table.check_cells(
            distance == distance.max(),
            column,
            f"makes the trial last over the limit of {limits.MAX_DAYS:,} days. Correct it",
        )

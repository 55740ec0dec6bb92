"""Conversion of a table of decision points to a validated `TrialLog`."""

import datetime
import hashlib
import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.io.column_settings import Columns
from jitaikit.io.dates import EPOCH
from jitaikit.io.logs.missing_codes import check_missing_codes
from jitaikit.io.logs.padding import check_zero_padding, get_non_padding_mask
from jitaikit.io.logs.participants import check_id_variants, check_total_rows, read_participants
from jitaikit.io.logs.row_validation import (
    InvalidRowMask,
    check_row_errors,
    find_content_errors,
    find_duplicate_rows,
    find_timing_errors,
)
from jitaikit.io.logs.rows import RowValues
from jitaikit.io.logs.timing import Timing, compute_row_timing
from jitaikit.io.tables import Table, TableSource, read_table
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array, Mask


class InvalidRows(NamedTuple):
    """The rows of a log that have one kind of error.

    Attributes
    ----------
    error_kind : str
        A `RowErrorKind`.
    explanation : str
        Description of the error, for the monitor's findings.
    rows : DataFrame
        Columns `participant` (the id) and `day`. Days count from 0, on the trial's calendar if the
        log has one, and otherwise from the participant's first day.
    """

    error_kind: str
    explanation: str
    rows: pd.DataFrame


def read_log(
    source: TableSource,
    columns: Columns,
    slot_count: int,
    transforms: Mapping[str, ColumnTransform],
    day_count: int | None = None,
    outcome: str | None = None,
    invalid_rows: list[InvalidRows] | None = None,
) -> TrialLog:
    """Read and validate a trial's log. The result does not depend on the order of the rows.

    Parameters
    ----------
    source : str, Path or DataFrame
        Table with one row per decision point.
    columns : Columns
        The study's ``[columns]`` settings.
    slot_count : int
        Number of decision slots per day.
    transforms : mapping of str to ColumnTransform
        Source column and transform of each variable, by variable name.
    day_count : int, optional
        The study's declared number of days per participant.
    outcome : str, optional
        Name of the outcome in `transforms`, used to detect zero padding.
    invalid_rows : list of InvalidRows, optional
        If given, invalid rows are dropped and appended to this list instead of raising an error.

    Returns
    -------
    TrialLog
        The log without padding and excluded rows.

    Raises
    ------
    InputError
        If the table does not match `columns`, exceeds a limit, or has invalid rows of a kind that
        is not in `columns.exclude`. `init` copies the message into its draft.
    """
    limits.check_count("The number of slots a day", slot_count, limits.MAX_SLOTS)
    required = columns.get_required_columns()
    requested = [*required, *(transform.column for transform in transforms.values())]
    table = read_table(source, [*requested, *columns.get_probability_columns()], columns)
    required += [transform.column for transform in transforms.values() if not transform.optional]
    table.check_columns_exist(required)
    transforms = {
        name: transform for name, transform in transforms.items() if transform.column in table
    }

    if columns.participant:
        check_total_rows(table, columns.participant, columns.action)
    padding_count = 0
    if isinstance(columns.in_study, str):
        in_study = table.parse_flags(columns.in_study)
        table.check_cells(
            np.isnan(in_study), columns.in_study, "is neither in nor out. Write 1 or 0"
        )
        padding_count += _filter_table(table, in_study == 1)
    rows = RowValues.read(table, columns, transforms)
    has_data = ~(rows.get_empty_decision_mask() & rows.get_empty_values_mask())
    padding_count += _filter_table(table, has_data)
    if not has_data.all():
        rows.filter_rows(has_data)

    ids, participant_indices = read_participants(table, columns.participant)
    timing = compute_row_timing(table, columns, participant_indices, slot_count)
    date = timing.day if timing.entry_day is None else timing.entry_day + timing.day
    if columns.participant:
        check_id_variants(
            table, columns.participant, ids, participant_indices, date * slot_count + timing.slot
        )
    # Every row of a served trial's export was a request, so none is padding.
    keep_mask = (
        np.ones(len(participant_indices), bool)
        if columns.is_served
        else get_non_padding_mask(rows, participant_indices, timing.day)
    )
    excluded_counts = {"padding": padding_count + int((~keep_mask).sum())}
    if columns.missing is None:
        check_missing_codes(table, rows, transforms, participant_indices, keep_mask)
    if columns.in_study is None and transforms:
        check_zero_padding(table, rows, outcome, participant_indices, timing.day, keep_mask)
    for name, transform in transforms.items():
        if transform.transform_settings:
            rows.values[name] = transform.transform(rows.values[name])
    if columns.reward_arrives:
        rows.values[REWARD_DELAY] = _read_reward_delay(table, columns.reward_arrives, timing)

    errors = {
        **find_content_errors(rows, columns, transforms),
        **find_timing_errors(columns, timing, participant_indices, slot_count, day_count),
    }
    errors = {kind: error._replace(mask=error.mask & keep_mask) for kind, error in errors.items()}
    decision_keys = (participant_indices * limits.MAX_DAYS + timing.day) * slot_count + timing.slot
    duplicate_mask, duplicate_drop_mask = find_duplicate_rows(
        decision_keys, rows.get_all_columns(), keep_mask & (timing.day < limits.MAX_DAYS)
    )
    explanation = "the same participant, day and slot more than once"
    if not columns.has_time_column:
        explanation += "; say when each decision was, as by `day` and `slot`"
    errors["duplicate"] = InvalidRowMask(duplicate_mask, explanation)
    if invalid_rows is None:
        check_row_errors(table, errors, columns.exclude)
    for kind, error in errors.items():
        drop_mask = keep_mask & (duplicate_drop_mask if kind == "duplicate" else error.mask)
        excluded_counts[kind] = int(drop_mask.sum())
        keep_mask &= ~drop_mask
    table_name = table.name
    if not keep_mask.any():
        raise InputError(
            f"{table_name} has no decisions left once padding and exclusions are dropped."
        )
    if invalid_rows is not None:
        if columns.date and timing.is_epoch_based:
            # Prefer the logged date: it is still correct where the day counter failed to advance.
            logged_date = table.parse_timestamps(columns.date).days
            date = np.where(np.isnan(logged_date), date, logged_date).astype(int)
        day = date - _find_first_calendar_day(timing, keep_mask, columns)
        keys = pd.DataFrame({"participant": np.array(ids, object)[participant_indices], "day": day})
        invalid_rows += [
            InvalidRows(kind, error.explanation, keys[error.mask])
            for kind, error in errors.items()
            if error.mask.any()
        ]
    del table  # Free a large file's text before allocating the arrays.
    return _build_trial_log(
        table_name,
        rows,
        ids,
        participant_indices,
        timing,
        keep_mask,
        slot_count,
        excluded_counts,
        columns,
    )


def compute_log_hash(log: TrialLog) -> str:
    """Compute a SHA-256 of the log that is independent of its file format and row order."""
    entry_days = None if log.entry_days is None else log.entry_days.tolist()
    values = {**log.values, **{f"*{name}": array for name, array in log.incidents.items()}}
    names = sorted(values)
    metadata = [log.participants, log.present.shape, entry_days, str(log.first_date), names]
    digest = hashlib.sha256(json.dumps(metadata).encode())
    decision_arrays = (log.present, log.available, log.action, log.probability)
    for array in (*decision_arrays, *(values[name] for name in names)):
        if array is not None:
            # Normalise signed zeros and NaN payloads, which have several bit patterns.
            digest.update(np.where(np.isnan(array), np.nan, array + 0.0).astype("<f8").tobytes())
    return digest.hexdigest()


def _filter_table(table: Table, keep_mask: Mask) -> int:
    """Drop the rows outside `keep_mask` in place, and return their number."""
    if not keep_mask.any():
        raise InputError(f"{table.name} holds no decisions: every row is empty or out of study.")
    if not keep_mask.all():
        table.filter_rows(keep_mask)
    return int((~keep_mask).sum())


def _read_reward_delay(table: Table, column: str, timing: Timing) -> Array:
    """Read the days from each decision to the arrival of its reward, shape (row_count,)."""
    arrival = table.parse_timestamps(column)
    if not arrival.is_epoch_based:
        delay = table.parse_numbers(column)
        table.check_cells(delay % 1 > 0, column, "is not a whole number of days. Round it up")
    elif timing.entry_day is None or not timing.is_epoch_based:
        raise InputError(
            f"{table.name}: column {column!r} holds dates, so the decisions need dates too. "
            "Name their column as `date` under [columns]."
        )
    else:
        delay = arrival.days - (timing.entry_day + timing.day)
    table.check_cells(
        delay < 0, column, "has the reward arrive before its decision's day. Correct it"
    )
    return delay


def _find_first_calendar_day(timing: Timing, keep_mask: Mask, columns: Columns) -> int:
    """Return the trial's first day on the scale of `timing.entry_day`, or 0 without a calendar."""
    if timing.entry_day is None:
        return 0
    first_entry = int(timing.entry_day[keep_mask].min())
    if not (timing.is_epoch_based and columns.first_date):
        return first_entry
    first_day = min(first_entry, (columns.first_date - EPOCH).days)
    limits.check_count("The days since `first_date`", first_entry - first_day + 1, limits.MAX_DAYS)
    return first_day


def _build_trial_log(
    table_name: str,
    rows: RowValues,
    ids: list[str],
    participant_indices: Array,
    timing: Timing,
    keep_mask: Mask,
    slot_count: int,
    excluded_counts: Mapping[str, int],
    columns: Columns,
) -> TrialLog:
    """Scatter the rows in `keep_mask` into arrays of shape (days, slots, participants).

    Participants with no such row are dropped. `rows.values` is emptied to limit peak memory.
    """
    arms = columns.arms
    selection = slice(None) if keep_mask.all() else keep_mask
    participant, id_indices = pd.factorize(participant_indices[selection], sort=True)
    day, slot = timing.day[selection], timing.slot[selection]
    shape = (int(day.max()) + 1, slot_count, len(id_indices))
    description = f"Days times slots times participants in {table_name}"
    limits.check_count(description, int(np.prod(shape)), limits.MAX_DECISION_POINTS)

    flat_indices = np.ravel_multi_index((day, slot, participant), shape)

    def build_grid(row_values: Array, fill_value: float) -> Array:
        grid = np.full(shape, fill_value, dtype=row_values.dtype)
        grid.ravel()[flat_indices] = row_values[selection]
        return grid

    is_available = rows.get_availability() == 1
    probability = rows.probability
    if isinstance(probability, float | tuple):
        probability = np.multiply.outer(probability, is_available)
    if probability is not None:
        arm_grids = [build_grid(arm_values, np.nan) for arm_values in np.atleast_2d(probability)]
        probability = np.array(arm_grids) if len(arms) > 2 else arm_grids[0]
    entry_days = first_date = None
    if timing.entry_day is not None:
        entry_dates = np.empty(len(id_indices), int)
        entry_dates[participant] = timing.entry_day[selection]
        first_day = _find_first_calendar_day(timing, keep_mask, columns)
        entry_days = entry_dates - first_day
        first_date = EPOCH + datetime.timedelta(first_day) if timing.is_epoch_based else None
    return TrialLog(
        participants=tuple(ids[index] for index in id_indices),
        day_counts=pd.Series(day).groupby(participant).max().to_numpy() + 1,
        present=build_grid(keep_mask, False),
        available=build_grid(is_available, False),
        action=build_grid(np.nan_to_num(rows.action), 0),
        probability=probability,
        values={name: build_grid(rows.values.pop(name), np.nan) for name in list(rows.values)},
        entry_days=entry_days,
        first_date=first_date,
        excluded_row_counts={reason: count for reason, count in excluded_counts.items() if count},
        incidents={name: build_grid(values, np.nan) for name, values in rows.incidents.items()},
        arms=arms,
    )

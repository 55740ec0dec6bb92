"""Detection of invalid rows in a log. Rows are reported or excluded, never repaired."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.errors import InputError
from jitaikit.io.column_settings import Columns, RowErrorKind
from jitaikit.io.logs.rows import RowValues
from jitaikit.io.logs.timing import Timing
from jitaikit.io.tables import Table
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array, Mask

# A few rows that follow all other rows by more than this are outliers.
_MAX_GAP_DAYS = 14
# Tolerance on the sum of the arms' probabilities, which may have been rounded.
_PROBABILITY_SUM_TOLERANCE = 0.021
# A larger fraction of invalid rows suggests a wrong study file rather than errors in the data.
_MAX_INVALID_FRACTION = 1 / 4


class InvalidRowMask(NamedTuple):
    """A mask of shape (row_count,) of the rows with one kind of error, and its description."""

    mask: Mask
    explanation: str


def find_content_errors(
    rows: RowValues, columns: Columns, transforms: Mapping[str, ColumnTransform]
) -> dict[RowErrorKind, InvalidRowMask]:
    """Find the rows with an invalid or missing action, availability or probability.

    Rows with an infinite value, after `transforms` have been applied, are also invalid.
    """
    action, available = rows.action, rows.get_availability()
    probabilities, is_arm = rows.get_arm_probabilities(), np.isin(action, range(len(columns.arms)))
    arm_count = len(probabilities)
    probability_names = " or ".join(map(repr, columns.get_probability_columns()))
    taken_arm = np.where(is_arm, action, 0).astype(int).clip(max=arm_count - 1)
    row_probabilities = np.broadcast_to(probabilities, (arm_count, len(action)))
    taken_probability = np.take_along_axis(row_probabilities, taken_arm[None], 0)[0]
    is_missing = np.isnan(
        taken_probability[None] if columns.probability_of == "action taken" else probabilities
    ).any(axis=0)
    is_out_of_range = (
        np.isfinite(probabilities) & ((probabilities < 0) | (probabilities > 1))
    ).any(axis=0)
    hint = "(see `probability_of`)"
    if arm_count > 2:
        sum_error = np.abs(probabilities.clip(0, 1).sum(axis=0) - 1)
        has_wrong_sum = sum_error > _PROBABILITY_SUM_TOLERANCE
        is_out_of_range = is_out_of_range | ((available == 1) & has_wrong_sum)
        hint = "or the arms' do not add up to 1"
    infinite_masks = {probability_names.strip("'"): np.isinf(probabilities).any(axis=0)}
    for name, transform in transforms.items():
        is_infinite = np.isinf(rows.values[name])
        infinite_masks[transform.column] = infinite_masks.get(transform.column, False) | is_infinite
    infinite_names = ", ".join(repr(name) for name, mask in infinite_masks.items() if mask.any())
    is_impossible_action = (available == 1) & is_arm & (taken_probability == 0)
    return {
        "other action": InvalidRowMask(
            ~(np.isnan(action) | is_arm),
            f"column {columns.action!r} must hold 0 and 1, or else the `action_labels`; list "
            "every arm there, the reference first",
        ),
        "treated while unavailable": InvalidRowMask(
            is_arm & (action > 0) & (available == 0),
            f"{columns.action!r} says treated but {columns.available!r} says unavailable",
        ),
        "non-finite": InvalidRowMask(
            np.any(np.broadcast_arrays(*infinite_masks.values()), axis=0),
            f"{infinite_names} is infinite, or has no logarithm",
        ),
        "missing availability": InvalidRowMask(
            np.isnan(available), f"{columns.available!r} is empty"
        ),
        "missing action": InvalidRowMask(
            np.isnan(action) & (available == 1), f"{columns.action!r} is empty although available"
        ),
        "missing probability": InvalidRowMask(
            is_missing & (available == 1) & (is_arm | (arm_count == 2)),
            f"{probability_names} is empty although available",
        ),
        "impossible probability": InvalidRowMask(
            is_out_of_range | is_impossible_action,
            f"{probability_names} is outside 0 to 1, or gives the action taken no chance {hint}",
        ),
    }


def find_timing_errors(
    columns: Columns,
    timing: Timing,
    participant_indices: Array,
    slot_count: int,
    day_count: int | None,
) -> dict[RowErrorKind, InvalidRowMask]:
    """Find the rows with an inconsistent date, or after the last day of the study.

    If `day_count` is None, a row is after the last day if it exceeds `MAX_DAYS` or is an outlier.
    `participant_indices` has shape (row_count,).
    """
    is_late = timing.day >= (day_count or limits.MAX_DAYS)
    explanation = (
        f"past the study's {day_count} days"
        if day_count
        else f"past the limit of {limits.MAX_DAYS:,} days"
    )
    if (
        not day_count
        and not is_late.all()
        and (is_outlier := _detect_outlying_days(timing.day[~is_late], slot_count)).any()
    ):
        is_late[~is_late] = is_outlier
        explanation = (
            "long after anybody else's last day; if that is right, declare the study's `days`"
        )
    days = pd.Series(timing.day).groupby(participant_indices)
    if day_count and columns.day and is_late.any() and (days.max() - days.min()).max() < day_count:
        explanation += (
            f"; if {columns.day!r} is a calendar that all share, name it as `date`, not `day`"
        )
    return {
        "wrong date": InvalidRowMask(timing.invalid_date_mask, timing.invalid_date_reason),
        "after the last day": InvalidRowMask(is_late, explanation),
    }


def _detect_outlying_days(day: Array, slot_count: int) -> Mask:
    """Flag the few rows, if any, that follow a long gap in `day`, shape (row_count,)."""
    row_counts = np.bincount(day)
    observed_days = np.flatnonzero(row_counts)
    later_row_counts = len(day) - np.cumsum(row_counts[observed_days])[:-1]
    has_few_later_rows = later_row_counts <= min(max(slot_count, len(day) / 100), len(day) / 4)
    gaps = np.flatnonzero((np.diff(observed_days) > _MAX_GAP_DAYS) & has_few_later_rows)
    return day > observed_days[gaps[0] if len(gaps) else -1]


def find_duplicate_rows(
    decision_keys: Array, column_values: Sequence[Array], row_mask: Mask
) -> tuple[Mask, Mask]:
    """Find the rows that share a decision point.

    Parameters
    ----------
    decision_keys : ndarray of int, shape (row_count,)
        Key that identifies each row's participant, day and slot.
    column_values : sequence of ndarray, shape (row_count,)
        Columns on which duplicates are compared.
    row_mask : ndarray of bool, shape (row_count,)
        Rows to consider.

    Returns
    -------
    duplicate_mask : ndarray of bool, shape (row_count,)
        Rows whose key is not unique.
    drop_mask : ndarray of bool, shape (row_count,)
        Rows that an exclusion drops. One of a set of identical rows is kept. Conflicting rows are
        all dropped, since keeping the first would make the result depend on the row order.
    """
    duplicate_mask, drop_mask = np.zeros_like(row_mask), np.zeros_like(row_mask)
    # A stable sort is fast on nearly sorted input, which is the common case.
    sorted_keys = np.sort(decision_keys[row_mask], kind="stable")
    repeated_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    duplicate_mask[row_mask] = np.isin(decision_keys[row_mask], repeated_keys)
    if duplicate_mask.any():
        arrays = (decision_keys, *column_values)
        rows = pd.DataFrame(dict(enumerate(array[duplicate_mask] for array in arrays)))
        is_copy = rows.duplicated()
        drop_mask[duplicate_mask] = is_copy | ((~is_copy).groupby(rows[0]).transform("sum") > 1)
    return duplicate_mask, drop_mask


def check_row_errors(
    table: Table, errors: Mapping[RowErrorKind, InvalidRowMask], exclude: Collection[RowErrorKind]
) -> None:
    """Raise one `InputError` that lists the invalid rows of every kind not in `exclude`."""
    fatal_errors = {
        kind: error for kind, error in errors.items() if kind not in exclude and error.mask.any()
    }
    if fatal_errors:
        lines = [
            f"  {kind}, {table.format_row_numbers(row_mask)}: {explanation}."
            for kind, (row_mask, explanation) in fatal_errors.items()
        ]
        remedy = (
            "Correct them; or, to leave them out and have them counted, write under [columns] in "
            f"the study file:\n  exclude = {json.dumps([*exclude, *fatal_errors])}"
        )
        is_invalid = np.any([error.mask for error in fatal_errors.values()], axis=0)
        if is_invalid.sum() > max(_MAX_INVALID_FRACTION * len(is_invalid), 4):
            remedy = (
                f"That is {is_invalid.mean():.0%} of the log, so the study file probably "
                "misdescribes it. Check `slots` and the settings under [columns]."
            )
        raise InputError(
            "\n".join([f"{table.name} has rows that cannot be used as they are:", *lines, remedy])
        )

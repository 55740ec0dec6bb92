"""Detection of padding: rows for days outside a participant's time in the study."""

import numpy as np
import pandas as pd

from jitaikit.errors import InputError
from jitaikit.io.logs.rows import RowValues
from jitaikit.io.tables import Table
from jitaikit.utils.arrays import Array, Mask

# Significance level per log of the test for zero padding, Bonferroni-corrected over participants.
_SIGNIFICANCE_LEVEL = 1e-3


def get_non_padding_mask(rows: RowValues, participant_indices: Array, day: Array) -> Mask:
    """Return a mask that is False on each participant's trailing days of empty rows.

    A row is empty if it has no decision, or is unavailable and untreated and has no values. The
    arrays and the result have shape (row_count,).
    """
    is_untreated = np.isnan(rows.action) | (rows.action == 0)
    is_empty = rows.get_empty_decision_mask() | (
        (rows.get_availability() != 1) & is_untreated & rows.get_empty_values_mask()
    )
    nonempty_day = pd.Series(np.where(is_empty, -1, day))
    return day <= nonempty_day.groupby(participant_indices).transform("max").to_numpy()


def check_zero_padding(
    table: Table,
    rows: RowValues,
    outcome: str | None,
    participant_indices: Array,
    day: Array,
    keep_mask: Mask,
) -> None:
    """Raise `InputError` if participants' first or final days appear to be padded with zeros.

    The arrays have shape (row_count,). Only rows in `keep_mask` count.
    """
    # Reversing the days turns leading padding into trailing padding.
    for end, directed_day in ("final", day), ("first", day.max() - day):
        is_padding = _detect_trailing_zeros(
            rows, outcome, participant_indices, directed_day, keep_mask
        )
        if is_padding.any():
            raise InputError(
                f"{table.name}, {table.format_row_numbers(is_padding)}: the {end} days of "
                f"{len(set(participant_indices[is_padding])):,} of "
                f"{participant_indices.max() + 1:,} participants hold only zeros, "
                "like padding from outside their study. Delete those rows, or under [columns] name "
                "an `in_study` column that is 0 on them. If they are real days, write "
                "in_study = true."
            )


def _detect_trailing_zeros(
    rows: RowValues, outcome: str | None, participant_indices: Array, day: Array, keep_mask: Mask
) -> Mask:
    """Flag trailing runs of zero days that are too long and too improbable to be data.

    A zero row is untreated and has an outcome of 0 or, without an outcome, only values that are 0
    or missing. The arrays and the result have shape (row_count,).
    """
    participant_count = int(participant_indices.max()) + 1

    def find_last_days(row_mask: Mask) -> Array:
        last_days = np.full(participant_count, -1)
        np.maximum.at(last_days, participant_indices[row_mask], day[row_mask])
        return last_days

    def count_rows(row_mask: Mask) -> Array:
        return np.bincount(participant_indices[row_mask], minlength=participant_count)

    last_day = find_last_days(keep_mask)
    # For each participant, the index of one row on their last day.
    final_rows = np.zeros(participant_count, int)
    last_day_rows = np.flatnonzero(keep_mask & (day == last_day[participant_indices]))
    final_rows[participant_indices[last_day_rows]] = last_day_rows
    is_zero = keep_mask & (np.nan_to_num(rows.action) == 0)
    if outcome and outcome in rows.values:
        is_zero &= rows.values[outcome] == 0
    else:
        is_zero &= np.all([np.nan_to_num(value) == 0 for value in rows.values.values()], axis=0)
    if not is_zero[final_rows].any():
        return np.zeros_like(keep_mask)
    is_nonzero = keep_mask & ~is_zero
    last_nonzero_day = find_last_days(is_nonzero)
    is_trailing = keep_mask & (day > last_nonzero_day[participant_indices])
    if (last_day - last_nonzero_day).max() < 2:
        return np.zeros_like(keep_mask)
    # Zero days also occur mid-study, so padding must be longer than any interior run.
    nonzero_days = pd.DataFrame(
        {"participant": participant_indices[is_nonzero], "day": day[is_nonzero]}
    ).drop_duplicates()
    max_run = nonzero_days.sort_values("day").groupby("participant")["day"].diff().max() - 1
    is_long = last_day - last_nonzero_day > np.fmax(max_run, 1)
    # P(zero row) is the larger of the pooled rate and the participant's smoothed rate.
    row_counts = count_rows(keep_mask & ~is_trailing)
    zero_counts = count_rows(is_zero & ~is_trailing)
    zero_rates = np.fmax(zero_counts.sum() / row_counts.sum(), (zero_counts + 2) / (row_counts + 3))
    zero_probability = zero_rates[participant_indices]
    if isinstance(rows.probability, np.ndarray):
        # An algorithm may have almost stopped treating, which makes zero rows more probable.
        reference_probability = rows.get_arm_probabilities()[0]
        is_randomised = (rows.get_availability() == 1) & (reference_probability < 1)
        zero_probability = np.where(
            is_randomised, np.fmax(reference_probability, zero_probability), zero_probability
        )
    negative_log_likelihood = np.bincount(
        participant_indices[is_trailing], -np.log(zero_probability[is_trailing]), participant_count
    )
    is_significant = negative_log_likelihood > np.log(participant_count / _SIGNIFICANCE_LEVEL)
    return is_trailing & (is_long & is_significant)[participant_indices]

"""Detection of numbers, such as -999, that look like undeclared missing-value codes."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.errors import InputError
from jitaikit.io.logs.rows import RowValues
from jitaikit.io.tables import Table
from jitaikit.utils.arrays import Array, Mask

# -1, and numbers such as 999, 999.9, 999.99, 998, 997, 888 and 777 with either sign.
_CONVENTIONAL_CODES = np.array(
    [
        -1,
        *(
            sign * float(digits)
            for sign in (1, -1)
            for length in range(1, 9)
            for digits in ("9" * length, "9" * length + ".9", "9" * length + ".99")
        ),
        *(
            sign * float(leading_digit * length + last_digit)
            for sign in (1, -1)
            for length in range(1, 6)
            for leading_digit, last_digit in ("98", "97", "88", "77")
        ),
    ]
)
# Maximum number of distinct codes at either end of a column's range.
_MAX_CODE_COUNT = 4
# An integer is a candidate code if it occurs in this many rows, and for as many participants.
_MIN_REPEAT_COUNT = 3
# A candidate's frequency is compared with that of this many nearest distinct values.
_NEIGHBOUR_COUNT = 20


def check_missing_codes(
    table: Table,
    rows: RowValues,
    transforms: Mapping[str, ColumnTransform],
    participant_indices: Array,
    keep_mask: Mask,
) -> None:
    """Raise `InputError` if a column in `transforms` appears to hold missing-value codes.

    `participant_indices` and `keep_mask` have shape (row_count,). Only rows in `keep_mask` count.
    """
    selection = slice(None) if keep_mask.all() else keep_mask
    matches = {
        transform.column: (codes, keep_mask & np.isin(rows.values[name], codes))
        for name, transform in transforms.items()
        if (codes := _detect_codes(rows.values[name][selection], participant_indices[selection]))
    }
    if matches:
        all_codes = sorted({code for codes, _ in matches.values() for code in codes})
        lines = [
            f"  column {column!r}, {table.format_row_numbers(row_mask)}: {_format_codes(codes)}"
            for column, (codes, row_mask) in matches.items()
        ]
        raise InputError(
            f"{table.name} has outlying numbers that look like codes for a missing value:\n"
            + "\n".join(lines)
            + "\nIf they are, write under [columns] in the study file:\n"
            f"  missing = [{_format_codes(all_codes)}]\n"
            "If they are real, write missing = []."
        )


def _format_codes(codes: list[float]) -> str:
    return ", ".join(f"{code:.12g}" for code in codes)


def _detect_codes(numbers: Array, participant_indices: Array) -> list[float]:
    """Return the candidate codes that are outliers or far more frequent than their neighbours.

    Both arrays have shape (row_count,).
    """
    # Skip the sort for the many columns that have no candidate with at most two decimals.
    candidates = numbers[(numbers <= -1) | (numbers >= 9)]
    if not (np.rint(candidates * 100) / 100 == candidates).any():
        return []
    values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
    is_conventional = np.isin(values, _CONVENTIONAL_CODES)
    is_repeated = (values == np.rint(values)) & (counts >= _MIN_REPEAT_COUNT)
    interior = slice(_MAX_CODE_COUNT, -_MAX_CODE_COUNT)
    is_repeated[interior] &= is_conventional[interior]
    # Count participants too, since a participant-level variable repeats on all of their rows.
    for i in np.flatnonzero(is_repeated & (np.abs(values) >= 9)):
        participant_count = len(pd.unique(participant_indices[numbers == values[i]]))
        is_repeated[i] = participant_count >= min(_MIN_REPEAT_COUNT, participant_indices.max() + 1)
    is_code = _detect_negative_codes(values, is_conventional, is_repeated)
    for i in np.flatnonzero((is_conventional | is_repeated) & (np.abs(values) >= 9) & ~is_code):
        magnitude, count = abs(values[i]), counts[i]
        is_other = ~(is_conventional | is_code) & (values != values[i])
        if is_other.sum() < (2 if is_conventional[i] else 3):
            continue
        # The more plausible a code is a priori, the smaller the ratio to other values may be.
        if not is_conventional[i]:
            min_ratio = 10.0
        elif not is_repeated[i]:
            min_ratio = 5.0
        else:
            min_ratio = 1.25 if count > len(participant_indices) / 100 else 1.7
        is_large = np.abs(values) > magnitude / min_ratio
        is_outlier = counts[is_other & is_large].sum() <= count // 10
        neighbours = np.argsort(np.abs(values[is_other] - values[i]))[:_NEIGHBOUR_COUNT]
        neighbour_counts = counts[is_other][neighbours]
        is_spike = len(neighbours) == _NEIGHBOUR_COUNT and count >= 5 + 10 * neighbour_counts.mean()
        is_code[i] = is_outlier or (
            is_spike and is_conventional[i] and is_repeated[i] and magnitude > 77
        )
    return values[is_code].tolist()


def _detect_negative_codes(values: Array, is_conventional: Mask, is_repeated: Mask) -> Mask:
    """Flag a few negative codes, unless the column resembles a bipolar scale or a temperature.

    `values` holds the column's sorted distinct values, and all masks have its shape.
    """
    is_negative, maximum = values < 0, values.max(initial=0)
    is_candidate = (is_conventional & (values < -1)) | is_repeated
    if not 0 < is_negative.sum() <= _MAX_CODE_COUNT or (values >= 0).sum() < 2:
        return np.zeros(len(values), bool)
    is_scale = maximum == -values[0] or (
        0 in values and values[0] == -is_negative.sum() >= -maximum >= 2 * values[0]
    )
    is_temperature = 0 in values and values[0] > -9 and 10 < maximum <= 60
    return is_negative & (is_candidate[is_negative].all() and not (is_scale or is_temperature))

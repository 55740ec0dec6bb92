"""The format-independent record of a file's unparsed cells, and header detection."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jitaikit.io.cells import DECIMAL_NUMBER_PATTERN, unescape_formula
from jitaikit.utils.arrays import Array

# Number of leading rows used to detect the header, the delimiter and the column types.
SAMPLE_ROW_COUNT = 200
_NAME_PATTERN = re.compile(r"\s*[^\W\d][^;\t]*")


class Sheet(NamedTuple):
    """A header and the unparsed columns below it.

    Attributes
    ----------
    header : sequence of str
        Column names.
    get_column : callable
        Returns the column at a header index. It is lazy, so unused columns cause no errors.
    row_numbers : ndarray, shape (row_count,)
        Each row's number as an editor or spreadsheet displays it.
    is_point_decimal : bool
        Whether the point in 1.234 is a decimal mark when the file gives no other evidence.
    decimal_marks : str
        Decimal mark of any text columns that the reader has already converted to numbers.
    """

    header: Sequence[str]
    get_column: Callable[[int], pd.Series]
    row_numbers: Array
    is_point_decimal: bool = True
    decimal_marks: str = ""


def normalise_column_name(name: str) -> str:
    """Return a comparison key that equates "User ID", "user.id" and "user_id"."""
    folded_name = unicodedata.normalize("NFKC", unescape_formula(name)).casefold()
    return re.sub(r"[\s._-]+", "_", folded_name.strip())


def find_column_indices(header: Sequence[str], requested_columns: Collection[str]) -> list[int]:
    """Return the header indices of `requested_columns`, or all indices if it is empty."""
    keys = set(map(normalise_column_name, requested_columns))
    return [i for i, name in enumerate(header) if not keys or normalise_column_name(name) in keys]


def build_sheet_from_frame(frame: pd.DataFrame) -> Sheet:
    """Build a sheet from the columns and named index levels of `frame`."""
    if levels := [name for name in frame.index.names if name and name not in frame.columns]:
        frame = frame.reset_index(levels)
    header = list(map(str, frame.columns))
    return build_numbered_sheet(header, lambda index: frame.iloc[:, index], len(frame))


def build_numbered_sheet(
    header: Sequence[str], get_column: Callable[[int], pd.Series], row_count: int
) -> Sheet:
    """Build a sheet with rows numbered from 1, for a format without line numbers."""
    return Sheet(header, get_column, np.arange(1, row_count + 1))


class HeaderCandidate(NamedTuple):
    """A row's index and its scores as a header, in order of priority."""

    row_index: int
    matched_name_count: int
    has_typical_width: bool
    text_score: int


def count_numeric_cells(row: Sequence[Any]) -> int:
    """Count the cells in `row` that are integers or decimal numbers."""
    return sum(bool(DECIMAL_NUMBER_PATTERN.fullmatch(str(cell))) for cell in row)


def find_header(
    rows: Sequence[Sequence[Any]], requested_columns: Collection[str]
) -> HeaderCandidate:
    """Return the most likely header among the leading `rows` of a file."""
    keys = {normalise_column_name(name) for name in requested_columns}
    width_counts = Counter(len(row) for row in rows if row)
    modal_width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)

    def score_row(index: int) -> HeaderCandidate:
        texts = {cell for cell in rows[index] if isinstance(cell, str)}
        return HeaderCandidate(
            index,
            matched_name_count=len(keys & set(map(normalise_column_name, texts))),
            has_typical_width=modal_width > 1 and abs(len(rows[index]) - modal_width) <= 1,
            # A data row may have more text cells than the header, so penalise its numbers.
            text_score=sum(bool(_NAME_PATTERN.fullmatch(text)) for text in texts)
            - 2 * count_numeric_cells(rows[index]),
        )

    return max(
        (score_row(index) for index, row in enumerate(rows) if any(row)),
        key=lambda header: (header.matched_name_count, header.has_typical_width, header.text_score),
        default=HeaderCandidate(0, 0, False, 0),
    )

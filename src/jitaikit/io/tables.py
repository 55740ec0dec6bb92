"""Tables from files and data frames, with columns parsed as labels, numbers or timestamps."""

import difflib
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jitaikit.errors import InputError
from jitaikit.io import cells, dates
from jitaikit.io.column_settings import FileSettings
from jitaikit.io.formats.dispatch import open_sheet
from jitaikit.io.formats.sheets import Sheet, build_sheet_from_frame, normalise_column_name
from jitaikit.utils.arrays import Array, Mask

type TableSource = str | Path | pd.DataFrame
_MAX_LISTED_ROWS = 8
# A Unix time further in the future than this probably has a different epoch.
_MAX_FUTURE_SECONDS = 2 * 365.25 * dates.SECONDS_PER_DAY
_SAMPLE_CELL_COUNT = 1_000
_REPLACEMENT_CHARACTER = "\ufffd"
_ENCODING_HINT = 'Set `encoding` under [columns]; Excel on Windows usually writes "cp1252"'


class CellError(InputError):
    """An invalid cell in a table.

    Attributes
    ----------
    redacted_message : str
        The message without the cell's text, which may identify a participant.
    """

    redacted_message = ""


def read_table(
    source: TableSource,
    requested_columns: Collection[str] = (),
    settings: FileSettings | None = None,
) -> Table:
    """Read a file or a data frame as a table.

    Parameters
    ----------
    source : str, Path or DataFrame
        Path of a file in a supported format, or a data frame.
    requested_columns : collection of str, optional
        Columns to load; all by default. They also help to locate the header. The caller must
        not access any other column.
    settings : FileSettings, optional
        Sheet, encoding and other parsing options.

    Raises
    ------
    InputError
        If `source` cannot be read or has no data rows.
    """
    settings = settings or FileSettings()
    if isinstance(source, pd.DataFrame):
        table = Table("The data frame", build_sheet_from_frame(source), settings, requested_columns)
    elif isinstance(source, str | Path):
        sheet = open_sheet(Path(source).expanduser(), requested_columns, settings)
        table = Table(str(source), sheet, settings, requested_columns)
    else:
        raise InputError(f"Give a file's path or a pandas data frame, not {type(source).__name__}.")
    if not len(table):
        raise InputError(f"{table.name} has no rows of data.")
    return table


class Table:
    """A sheet whose columns are parsed on demand.

    All arrays and masks have shape (row_count,). A missing number or timestamp is NaN.

    Attributes
    ----------
    name : str
        Name of the source, for error messages.
    header : list of str
        Column names as spelt in the source.
    """

    def __init__(
        self, name: str, sheet: Sheet, settings: FileSettings, requested_columns: Collection[str]
    ) -> None:
        self.name = name
        self.header = list(sheet.header)
        self._sheet = sheet
        self._settings = settings
        self._requested_columns = requested_columns or self.header
        self._parser = cells.CellParser(settings.missing)
        self._row_indices: Array | slice = slice(None)

    def __len__(self) -> int:
        return len(self._sheet.row_numbers[self._row_indices])

    def __contains__(self, column: str) -> bool:
        return bool(self._find_indices(column))

    def filter_rows(self, keep_mask: Mask) -> None:
        """Drop the rows outside `keep_mask`, so that their cells are not parsed or validated."""
        self._row_indices = np.arange(len(self._sheet.row_numbers))[self._row_indices][keep_mask]

    def check_columns_exist(self, columns: Collection[str]) -> None:
        missing_columns = [column for column in dict.fromkeys(columns) if column not in self]
        if missing_columns:
            matches = difflib.get_close_matches(missing_columns[0], self.header, n=1)
            header_text = format_truncated_list([repr(name[:40]) for name in self.header], 40)
            has_decoding_error = any(_REPLACEMENT_CHARACTER in name for name in self.header)
            raise InputError(
                f"{self.name} has no column {', '.join(map(repr, missing_columns))}. "
                + (f"Did you mean {matches[0]!r}? " if matches else "")
                + f"Its columns are {header_text}. Correct the name in the study file."
                + (f" {_ENCODING_HINT}." if has_decoding_error else "")
            )

    def format_row_numbers(self, row_mask: Mask) -> str:
        """Format the selected rows' numbers in the file, as in "rows 4, 9 and 2 more"."""
        numbers = self._sheet.row_numbers[self._row_indices][row_mask]
        listing = format_truncated_list(numbers, _MAX_LISTED_ROWS)
        return f"row{'s' if len(numbers) > 1 else ''} {listing}"

    def check_cells(self, invalid_mask: Mask, column: str, reason: str) -> None:
        """Raise a `CellError` that quotes the first invalid cell of `column`, if there is one."""
        if invalid_mask.any():
            texts, codes = _factorise_texts(self._get_series(column).iloc[[invalid_mask.argmax()]])
            text = texts[codes[0]]
            location = f"{self.name}, column {column!r}, {self.format_row_numbers(invalid_mask)}"
            quoted_cell = repr(text[:60]) if text else "an empty cell"
            error = CellError(f"{location}: {quoted_cell} {reason}.")
            error.redacted_message = f"{location}: a cell {reason}."
            raise error

    def factorise_column(self, column: str) -> tuple[list[str], Array]:
        """Return the distinct texts and each row's index into them. An empty cell gives ""."""
        texts, codes = _factorise_texts(self._get_series(column))
        if any(is_undecodable := [_REPLACEMENT_CHARACTER in text for text in texts]):
            reason = f"has letters that cannot be decoded. {_ENCODING_HINT}"
            self.check_cells(np.array(is_undecodable)[codes], column, reason)
        return texts, codes

    def detect_precision_loss(self, column: str) -> Mask:
        """Mark integers that are too large for their floating-point type to represent exactly."""
        series = self._get_series(column)
        if series.dtype == object:
            # Spreadsheets store 15 significant digits.
            return np.array([isinstance(cell, float) and abs(cell) >= 1e15 for cell in series])
        if series.dtype.kind != "f":
            return np.zeros(len(series), bool)
        return np.abs(series.to_numpy(float, na_value=0)) > 2 ** (24 if _is_float32(series) else 53)

    def encode_labels(self, column: str, labels: Sequence[str]) -> Array:
        """Return each cell's index in `labels`, else NaN if it is missing, else -1."""
        label_indices = {
            cells.normalise_label(cells.as_text(label)): index for index, label in enumerate(labels)
        }
        texts, codes = self.factorise_column(column)
        indices = [
            label_indices.get(cells.normalise_label(text), np.nan if self.is_missing(text) else -1)
            for text in texts
        ]
        return np.array(indices, dtype=float)[codes]

    def parse_numbers(self, column: str, is_counter: bool = False) -> Array:
        """Parse `column` as `try_parse_numbers` does, but raise `CellError` for an invalid cell."""
        numbers, invalid_mask = self.try_parse_numbers(column, is_counter)
        if invalid_mask.any():
            texts, codes = self.factorise_column(column)
            reason = "is not a number. Correct it, or list it as `missing` under [columns]"
            if any(cells.is_number(texts[codes[invalid_mask.argmax()]], mark) for mark in ".,"):
                reason = (
                    "is ambiguous: its mark could be for decimals or thousands. "
                    'Use one style throughout, and set `decimal` to "." or "," under [columns]'
                )
            self.check_cells(invalid_mask, column, reason)
        return numbers

    def try_parse_numbers(self, column: str, is_counter: bool = False) -> tuple[Array, Mask]:
        """Return the numbers in `column`, and a mask of cells that are neither numeric nor missing.

        TRUE and yes are 1; FALSE and no are 0. The caller must check for infinities. Set
        `is_counter` for a count of days or decisions, where a numeric missing-value code such as
        99 is a valid value.
        """
        numbers, invalid_mask = self._parse_series(self._get_series(column))
        missing_codes = [code for code in self._parser.missing_codes if isinstance(code, float)]
        if missing_codes and not is_counter:
            numbers = np.where(np.isin(numbers, missing_codes), np.nan, numbers)
        return numbers, invalid_mask

    def parse_flags(self, column: str) -> Array:
        """Parse a binary column as 0, 1 or NaN, raising `CellError` for any other value."""
        numbers, non_numeric_mask = self.try_parse_numbers(column)
        invalid_mask = non_numeric_mask | ~(np.isnan(numbers) | (numbers == 0) | (numbers == 1))
        self.check_cells(invalid_mask, column, "is not 1 or 0, TRUE or FALSE, yes or no. Recode it")
        return numbers

    def parse_timestamps(self, column: str) -> dates.Timestamps:
        """Parse a column of dates, timestamps, Unix times or calendar day numbers."""
        series = self._get_series(column)
        date_format, timezone = self._settings.date_format, self._settings.timezone
        if series.dtype.kind == "M":
            return dates.convert_datetime_series(series, timezone)
        with suppress(pa.ArrowException):
            if (date_format or "%F").startswith(("%F", "%Y-%m-%d")):
                return dates.parse_iso_timestamps(_to_arrow_strings(series), timezone)
        texts, codes = self.factorise_column(column)
        observed_codes = [code for code, text in enumerate(texts) if not self.is_missing(text)]
        observed_texts = [texts[code] for code in observed_codes]
        parsed = dates.parse_formatted_timestamps(observed_texts, date_format, timezone)
        sample = observed_texts[:_SAMPLE_CELL_COUNT]
        if not parsed and all(any(cells.is_number(text, mark) for mark in ".,") for text in sample):
            numbers = self.parse_numbers(column, is_counter=True)
            reason = "is too large to be a time. Correct it"
            self.check_cells(np.abs(numbers) > 1e13, column, reason)
            if timestamps := dates.parse_numeric_timestamps(numbers, timezone):
                self.check_cells(
                    timestamps.is_epoch_based
                    & (numbers > 6e8)
                    & (timestamps.seconds > time.time() + _MAX_FUTURE_SECONDS),
                    column,
                    "is years ahead as Unix time. SAS counts from 1960: export it as a date",
                )
                return timestamps
        try:
            parsed = parsed or dates.parse_text_timestamps(observed_texts, date_format, timezone)
        except dates.DateError as error:
            self.check_cells(codes == observed_codes[error.index], column, str(error))
            raise
        seconds = np.full(len(texts), np.nan)
        seconds[observed_codes] = parsed.seconds
        return parsed._replace(seconds=seconds[codes])

    def is_missing(self, text: str) -> bool:
        return self._parser.is_missing(text)

    def _find_indices(self, column: str) -> list[int]:
        """Return the header indices that match `column` exactly, or else after normalisation."""
        exact_indices = [index for index, name in enumerate(self.header) if name == column]
        key = normalise_column_name(column)
        return exact_indices or [
            index for index, name in enumerate(self.header) if normalise_column_name(name) == key
        ]

    def _get_series(self, column: str) -> pd.Series:
        self.check_columns_exist([column])
        index, *duplicates = self._find_indices(column)
        if duplicates:
            raise InputError(
                f"{self.name} has several columns named {column!r}. Rename or drop one."
            )
        return self._sheet.get_column(index).iloc[self._row_indices]

    def _parse_series(self, series: pd.Series) -> tuple[Array, Mask]:
        """Return the numbers in `series` and a mask of its invalid cells."""
        empty_mask = np.zeros(len(series), bool)
        if isinstance(series.dtype, pd.CategoricalDtype):
            # A missing cell has code -1, which selects the appended "".
            codes, uniques = series.cat.codes.to_numpy(), [*series.cat.categories, ""]
            numbers, invalid_mask = self._parse_series(pd.Series(uniques, dtype=object))
            return numbers[codes], invalid_mask[codes] if invalid_mask.any() else empty_mask
        if _is_float32(series):
            return _convert_float32(series), empty_mask
        if series.dtype.kind in "biuf":
            numbers = series.to_numpy(float, na_value=np.nan)
            # R's NA is a signalling NaN, which triggers warnings in arithmetic.
            return np.where(np.isnan(numbers), np.nan, numbers), empty_mask
        decimal_mark = self._infer_decimal_mark(series)
        with suppress(pa.ArrowException):
            if decimal_mark:
                return _cast_to_float(_to_arrow_strings(series), decimal_mark), empty_mask
        codes, uniques = _factorise_values(series)
        numbers, invalid_mask = np.full(len(uniques), np.nan), np.zeros(len(uniques), bool)
        for code, cell in enumerate(uniques):
            try:
                if isinstance(cell, float):
                    numbers[code] = cell
                else:
                    numbers[code] = cells.parse_number(cells.as_text(cell), decimal_mark)
            except ValueError:
                invalid_mask[code] = not self.is_missing(cells.as_text(cell))
        return numbers[codes], invalid_mask[codes]

    def _infer_decimal_mark(self, series: pd.Series) -> str | None:
        """Take the mark from the settings, else `series`, else other columns; None if ambiguous."""
        if self._settings.decimal:
            return self._settings.decimal
        marks = _sample_decimal_marks(series)
        if not marks:
            uniques = _factorise_values(series)[1]
            text = "".join(cell for cell in uniques if isinstance(cell, str) and cell != ".")
            if "," not in text and "." not in text:
                return "."
            marks = _sample_decimal_marks(pd.Series(uniques, dtype=object)) or self._decimal_marks
            if not marks and "," not in text and self._sheet.is_point_decimal:
                return "."
        return next(iter(marks)) if len(marks) == 1 else None

    @cached_property
    def _decimal_marks(self) -> set[str]:
        """The decimal marks detected in any requested column."""
        marks = set(self._sheet.decimal_marks)
        indices = {index for name in self._requested_columns for index in self._find_indices(name)}
        for index in indices:
            with suppress(InputError):
                marks |= _sample_decimal_marks(self._sheet.get_column(index))
        return marks


def _sample_decimal_marks(series: pd.Series) -> set[str]:
    # Sample contiguous blocks, because random access to single cells is slow in Arrow.
    block_size = _SAMPLE_CELL_COUNT // 10
    starts = range(0, len(series), max(len(series) // 10, block_size))
    sample = [cell for start in starts for cell in series.iloc[start : start + block_size].tolist()]
    return cells.detect_decimal_marks({cell.strip() for cell in sample if isinstance(cell, str)})


def _is_float32(series: pd.Series) -> bool:
    return series.dtype.kind == "f" and series.dtype.itemsize == 4


def _convert_float32(series: pd.Series) -> Array:
    """Convert to float64 through decimal text, which gives 0.6 rather than 0.60000002."""
    return _cast_to_float(pa.array(series).cast(pa.string()), ".")


def _to_arrow_strings(series: pd.Series) -> Any:
    """Convert to Arrow strings, with common missing-value tokens as nulls.

    Raises `pyarrow.ArrowException` unless the cells are text.
    """
    texts = pa.array(series, from_pandas=True)
    if texts.type not in (pa.string(), pa.large_string()):
        raise pa.ArrowTypeError
    missing_mask = pc.is_in(texts, pa.array(cells.COMMON_MISSING_TOKENS))
    return pc.if_else(missing_mask, None, texts) if pc.any(missing_mask).as_py() else texts


def _cast_to_float(texts: Any, decimal_mark: str) -> Array:
    """Cast Arrow strings to float64. This fast path handles most long columns.

    Raises `pyarrow.ArrowException` unless all are numbers without thousands separators.
    """
    if decimal_mark == ",":
        # A point is then a thousands separator. Replacing it by a space makes the cast fail.
        texts = pc.replace_substring(pc.replace_substring(texts, ".", " "), ",", ".")
    return texts.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _factorise_values(series: pd.Series) -> tuple[Array, list[Any]]:
    """Return each cell's code, with shape (len(series),), and the distinct values."""
    try:
        codes, uniques = pd.factorize(series)
    except TypeError, pa.ArrowException:  # Unhashable cells, such as lists.
        codes, uniques = pd.factorize(series.map(str))
    # A missing cell has code -1, which selects the appended "".
    return codes, [*uniques.tolist(), ""] if (codes < 0).any() else uniques.tolist()


def _factorise_texts(series: pd.Series) -> tuple[list[str], Array]:
    """Return the distinct texts in order of first occurrence, and each cell's index into them."""
    if _is_float32(series):
        series = pd.Series(_convert_float32(series))
    codes, uniques = _factorise_values(series)
    text_indices: dict[str, int] = {}
    indices = [text_indices.setdefault(cells.as_text(cell), len(text_indices)) for cell in uniques]
    return list(text_indices), np.array(indices, int)[codes]


def format_truncated_list(items: Sequence[object] | Array, max_count: int) -> str:
    """Join up to `max_count` items with commas and count the rest, as in "a, b and 3 more"."""
    text = ", ".join(map(str, items[:max_count]))
    return text if len(items) <= max_count else f"{text} and {len(items) - max_count:,} more"

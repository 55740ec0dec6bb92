"""Arrow-based reader for CSV and other delimited text. Every row must match the header's width."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jitaikit.errors import InputError
from jitaikit.io.cells import COMMON_MISSING_TOKENS
from jitaikit.io.formats.sheets import SAMPLE_ROW_COUNT, Sheet, find_column_indices, find_header
from jitaikit.utils.arrays import Array, Mask

_DELIMITERS = ",;\t| "
# Small blocks are fastest, but a row must fit in one block.
_BLOCK_BYTES, _MAX_ROW_BYTES = 1 << 20, 1 << 26
# Does not match ids such as #12 or #P01.
_COMMENT_PATTERN = r"^\s*#+(\s+\D|\s*$)"
# A number with this many decimals is a measurement, not an id.
_MEASUREMENT_PATTERN = re.compile(r"-?\d+\.\d{7,}")
_JSON_PATTERN = re.compile(r'\s*(\[\s*)?\{\s*"')


class _Layout(NamedTuple):
    """The structure of a file, inferred from its first lines."""

    delimiter: str
    header: list[str]
    # Line number of the header, from 1.
    header_line: int
    # Cells per row. It exceeds `len(header)` if rows have a trailing delimiter.
    width: int
    has_quoted_header: bool
    arrow_types: list[Any]


class _Body(NamedTuple):
    """The parsed rows below the header."""

    # An Arrow table whose column names are the column indices, as text.
    table: Any
    # As in a spreadsheet, a row with a multi-line cell counts once.
    row_numbers: Array
    # Arrow's `InvalidRow` records for the rows with too many or too few cells.
    invalid_rows: list[Any]


def read_delimited_file(
    path: Path, source_name: str, requested_columns: Collection[str], encoding: str
) -> Sheet:
    """Read `requested_columns`, or all if it is empty, from a delimited text file.

    Blank rows, comments and repeated headers are skipped. Raises `InputError` if any other row
    has the wrong number of cells.
    """
    # An undecodable byte is an error only if its cell is used; see `Table.factorise_column`.
    with path.open(encoding=encoding, errors="replace") as file:
        lines = [file.readline(_MAX_ROW_BYTES) for _ in range(SAMPLE_ROW_COUNT)]
        lines[0] = lines[0].removeprefix("\ufeff")
        layout = _detect_layout(source_name, lines, requested_columns)
        text = bytearray("".join(lines[layout.header_line :]).encode())
        while chunk := file.read(_BLOCK_BYTES // 4):
            text += chunk.encode()
    indices = find_column_indices(layout.header, requested_columns)
    extra_indices = range(len(layout.header), layout.width)
    body = _read_body(
        source_name, _clean_text(text, layout, lines), layout, sorted({0, *indices, *extra_indices})
    )
    columns = {int(name): _to_series(body.table[name]) for name in body.table.column_names}
    comment_mask = _detect_comment_rows(columns, indices)
    overflow_mask = np.zeros(len(body.row_numbers), bool)
    for index in extra_indices:
        overflow_mask |= ~_match_rows(columns, {index: ""})
    ragged_rows = [
        (row.number + layout.header_line, row.actual_columns)
        for row in _find_ragged_rows(body, layout)
    ]
    overflow_numbers = body.row_numbers[overflow_mask & ~comment_mask]
    ragged_rows += [(row_number, layout.width) for row_number in overflow_numbers[:1]]
    if ragged_rows:
        row_number, cell_count = min(ragged_rows)
        raise InputError(
            f"{source_name}, row {row_number}: {cell_count} cell{'' if cell_count == 1 else 's'}, "
            f"but the header names {len(layout.header)} columns. Look for a cut-off row, a note, "
            f"row names without a heading, or a {layout.delimiter!r} outside quotes."
        )
    skip_mask = comment_mask | _match_rows(columns, dict.fromkeys(indices or [0], ""))
    # Concatenated files repeat their header.
    skip_mask |= _match_rows(columns, {index: layout.header[index] for index in indices} or {0: ""})
    selection = ~skip_mask if skip_mask.any() else slice(None)
    return Sheet(
        layout.header,
        lambda index: columns[index].iloc[selection],
        body.row_numbers[selection],
        is_point_decimal=layout.delimiter != ";",
        decimal_marks="." if any(column.dtype.kind == "f" for column in columns.values()) else "",
    )


def _detect_comment_rows(columns: Mapping[int, pd.Series], requested_indices: list[int]) -> Mask:
    """Return a mask of the comment rows, with shape (row_count,)."""
    first_column = columns[0]
    if first_column.dtype.kind == "f":
        return np.zeros(len(first_column), bool)
    comment_mask = np.array(first_column.str.startswith("#"), bool)
    comment_mask[comment_mask] = first_column[comment_mask].astype(str).str.match(_COMMENT_PATTERN)
    # Free text in an unused first column may also start with #, but its row contains numbers.
    if 0 not in requested_indices and comment_mask.any():
        for index in requested_indices:
            cells = columns[index][comment_mask].astype(str)
            comment_mask[comment_mask] = ~cells.str.fullmatch(r"-?[\d.,]+", na=False)
    return comment_mask


def _to_series(column: Any) -> pd.Series:
    if pa.types.is_dictionary(column.type):
        # The first rows can understate cardinality: a probability is constant during warm-up.
        distinct_count = sum(len(chunk.dictionary) for chunk in column.chunks)
        if distinct_count > max(len(column) // 8, SAMPLE_ROW_COUNT):
            column = column.cast(pa.string())
    return column.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get)


def _match_rows(columns: Mapping[int, pd.Series], expected_cells: Mapping[int, str]) -> Mask:
    """Return a mask, with shape (row_count,), of rows that have all `expected_cells` by index."""
    mask = np.ones(len(columns[0]), bool)
    for index, expected in expected_cells.items():
        cells = columns[index] if mask.all() else columns[index][mask]
        is_numeric = cells.dtype.kind == "f"
        mask[mask] = (cells.isna() & (not expected)) if is_numeric else cells == expected
        if not mask.any():
            break
    return mask


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line[: csv.field_size_limit()].strip("\n " if delimiter == " " else "\n")
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _detect_layout(
    source_name: str, lines: list[str], requested_columns: Collection[str]
) -> _Layout:
    if "\0" in lines[0]:
        raise InputError(
            f'{source_name} is not UTF-8 text. If it is "Unicode text", set encoding = "utf-16" '
            "under [columns]. If it is not a text file, give it its format's usual extension."
        )
    if _JSON_PATTERN.match("".join(lines[:3])):
        raise InputError(
            f"{source_name} is JSON, not a table. Save it as CSV, with a row per decision."
        )
    rows = {
        delimiter: [_split_line(line, delimiter) for line in lines] for delimiter in _DELIMITERS
    }
    candidates = {delimiter: find_header(rows[delimiter], requested_columns) for delimiter in rows}

    def score_delimiter(delimiter: str) -> tuple[int, ...]:
        # Any title line splits into words at spaces, so prefer the other delimiters.
        header = candidates[delimiter]
        return (
            header.matched_name_count,
            header.has_typical_width,
            delimiter != " ",
            header.text_score,
        )

    delimiter = max(candidates, key=score_delimiter)
    header_index = candidates[delimiter].row_index
    header, *data_rows = rows[delimiter][header_index:]
    width_counts = Counter(len(row) for row in data_rows if any(row))
    while header and not header[-1].strip() and not width_counts[len(header)]:
        header.pop()
    width = max(len(header), 1, *(modal_width for modal_width, _ in width_counts.most_common(1)))
    columns = zip(*(row for row in data_rows if len(row) == width), strict=True)
    types = list(map(_infer_arrow_type, columns)) or [pa.string()] * width
    return _Layout(delimiter, header, header_index + 1, width, '"' in lines[header_index], types)


def _infer_arrow_type(cells: tuple[str, ...]) -> Any:
    """Choose the fastest string type to parse, or float64 if the cells cannot be ids."""
    if len(set(cells)) <= len(cells) / 2:
        return pa.dictionary(pa.int32(), pa.string())
    return pa.float64() if any(map(_MEASUREMENT_PATTERN.fullmatch, cells)) else pa.string()


def _clean_text(text: bytearray, layout: _Layout, lines: list[str]) -> bytes | bytearray:
    """Remove padding and control bytes that Arrow would parse as cells or parts of cells."""
    if text.endswith(b"\x1a"):  # DOS end-of-file marker.
        text.pop()
    if not text.endswith(b"\n"):  # Arrow rejects empty input.
        text += b"\n"
    cleaned: bytes | bytearray = text.replace(b"\0", b" ") if b"\0" in text else text
    # Each of several concatenated files may have a byte order mark.
    cleaned = cleaned.replace(codecs.BOM_UTF8, b"") if b"\xef" in cleaned else cleaned
    if layout.delimiter == " ":
        return re.sub(rb"(?m)^ | $", b"", re.sub(rb"  +", b" ", cleaned))
    if lines[layout.header_line - 1].count(f"{layout.delimiter} ") == len(layout.header) - 1 > 0:
        delimiter = layout.delimiter.encode()
        return re.sub(re.escape(delimiter) + rb' +"', delimiter + b'"', cleaned)
    return cleaned


def _parse_body(
    text: bytes | bytearray, layout: _Layout, indices: list[int], is_quoted: bool
) -> _Body:
    """Parse the columns at `indices`. Quotation marks are literal unless `is_quoted`."""
    invalid_rows: list[Any] = []

    def record_invalid_row(row: Any) -> str:
        invalid_rows.append(row)
        return "skip"

    step = _BLOCK_BYTES // 2
    has_short_rows = all(text.find(b"\n", i, i + step) >= 0 for i in range(0, len(text), step))
    block_size = _BLOCK_BYTES if has_short_rows and not is_quoted else _MAX_ROW_BYTES
    types = {str(index): layout.arrow_types[index] for index in indices}
    names = list(map(str, range(layout.width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(text)),
        # Arrow reports row numbers only when single-threaded.
        pyarrow.csv.ReadOptions(use_threads=False, block_size=block_size, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char='"' if is_quoted else False,
            newlines_in_values=is_quoted,
            ignore_empty_lines=False,
            invalid_row_handler=record_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=types,
            include_columns=list(types),
            null_values=COMMON_MISSING_TOKENS,
        ),
    )
    row_numbers = np.arange(len(table) + len(invalid_rows)) + layout.header_line + 1
    invalid_indices = [row.number - 1 for row in invalid_rows]
    return _Body(table, np.delete(row_numbers, invalid_indices), invalid_rows)


def _find_ragged_rows(body: _Body, layout: _Layout) -> list[Any]:
    """Return the rows of the wrong width, except blank rows and comments."""

    def is_blank_or_comment(row: Any) -> bool:
        is_short_note = row.text.lstrip().startswith("#") and 2 * row.actual_columns <= layout.width
        is_blank = not row.text.strip(f' \t"{layout.delimiter}')
        return is_blank or is_short_note or bool(re.match(_COMMENT_PATTERN, row.text))

    return [row for row in body.invalid_rows if not is_blank_or_comment(row)]


def _read_body(
    source_name: str, text: bytes | bytearray, layout: _Layout, indices: list[int]
) -> _Body:
    """Parse the rows, with quoting disabled if an unmatched quotation mark would merge rows.

    An unmatched quotation mark raises `InputError` if the file also has quoted cells.
    """
    has_quotes = b'"' in text
    with suppress(pa.ArrowInvalid):  # Text in a column that was inferred to be numeric.
        body = _parse_body(text, layout, indices, has_quotes)
        if not has_quotes or len(body.row_numbers) + len(body.invalid_rows) == text.count(b"\n"):
            return body
    layout = layout._replace(arrow_types=[pa.string()] * layout.width)
    try:
        retry_indices = list(range(layout.width)) if has_quotes else indices
        body = _parse_body(text, layout, retry_indices, has_quotes)
        if (row_number := _find_unmatched_quote(body, layout)) is None:
            return body
        location = f"{source_name}, row {row_number}"
    except pa.ArrowInvalid:  # A quoted cell that is longer than a block.
        location = source_name
    body = _parse_body(text, layout, indices, is_quoted=False)
    columns = (body.table[str(index)] for index in indices)
    quote_flags = (pc.any(pc.match_substring_regex(column, '^".*"$')).as_py() for column in columns)
    if layout.has_quoted_header or _find_ragged_rows(body, layout) or any(quote_flags):
        raise InputError(
            f"{location}: a stray quotation mark joins the rows below it into one cell. Remove it."
        )
    return body


def _find_unmatched_quote(body: _Body, layout: _Layout) -> int | None:
    """Return the number of the first row that appears to have merged with later rows, if any.

    Such a row spans lines and has the wrong width, or has a cell whose lines would be rows of the
    correct width. If the text has quotation marks, `body` must include all columns.
    """
    delimiter, last_index = layout.delimiter, layout.width - 1
    row_numbers = [
        row.number + layout.header_line for row in body.invalid_rows if "\n" in row.text.strip()
    ]
    for index, column in enumerate(body.table.columns):
        multiline_mask = pc.match_substring(column, "\n")
        multiline_numbers = body.row_numbers[multiline_mask.to_numpy()]
        for row_number, cell in zip(multiline_numbers, column.filter(multiline_mask), strict=True):
            row_text = f"{delimiter * index}{cell.as_py()}{delimiter * (last_index - index)}"
            lines = row_text.split("\n")
            if sum(line.count(delimiter) == last_index for line in lines) >= max(2, len(lines) / 2):
                row_numbers.append(row_number)
                break
    return min(row_numbers, default=None)

"""Reader for Excel and OpenDocument workbooks."""

import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pandas as pd
lazy from python_calamine import CalamineWorkbook

from jitaikit.errors import InputError
from jitaikit.io.formats.sheets import SAMPLE_ROW_COUNT, Sheet, find_header
from jitaikit.utils import limits

_WORKBOOK_ENTRY = "xl/workbook.xml"
# Groups: column letters, row number, other attributes, and the formula's cached value.
_FORMULA_CELL_PATTERN = re.compile(
    rb'<c r="([A-Z]+)(\d+)"([^>]*)>\s*<f\b(?:[^>]*/>|[^>]*>[^<]*</f>)\s*(?:<v>([^<]*))?'
)


def read_workbook(
    path: Path, source_name: str, requested_columns: Collection[str]
) -> dict[str, Sheet]:
    """Return the non-empty sheets of a workbook, by name."""
    uncached_rows: Mapping[str, Mapping[int, int]] = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(entry.file_size for entry in archive.infolist())
            limits.check_file_size(source_name, byte_count, limits.MAX_WORKBOOK_BYTES)
            if _WORKBOOK_ENTRY in archive.namelist():
                uncached_rows = _find_uncached_formulas(archive)
    with CalamineWorkbook.from_path(str(path)) as workbook:
        grids = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for name in workbook.sheet_names
        }
    return {
        name: _build_sheet(source_name, grid, requested_columns, uncached_rows.get(name, {}))
        for name, grid in grids.items()
        if grid
    }


def _build_sheet(
    source_name: str,
    grid: list[list[Any]],
    requested_columns: Collection[str],
    uncached_rows: Mapping[int, int],
) -> Sheet:
    header_index = find_header(grid[:SAMPLE_ROW_COUNT], requested_columns).row_index
    header = [str(cell) for cell in grid[header_index]]
    row_indices = [
        i for i in range(header_index + 1, len(grid)) if any(cell != "" for cell in grid[i])
    ]

    def get_column(index: int) -> pd.Series:
        if uncached_rows.get(index, 0) > header_index + 1:
            raise InputError(
                f"{source_name}, column {header[index]!r}, row {uncached_rows[index]}: a formula "
                "has no saved value, as when a script wrote the workbook. Open it in a "
                "spreadsheet, let it calculate, and save it."
            )
        return pd.Series([grid[row_index][index] for row_index in row_indices], dtype=object)

    return Sheet(header, get_column, np.array(row_indices, dtype=int) + 1)


def _find_uncached_formulas(archive: zipfile.ZipFile) -> dict[str, dict[int, int]]:
    """Locate formulas without a cached value, which Calamine reads as empty or as 0.

    Returns the number of the last such row, by sheet name and column index.
    """
    workbook = ElementTree.fromstring(archive.read(_WORKBOOK_ENTRY))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    entries = {link.get("Id"): str(PurePosixPath("/xl", link.get("Target", ""))) for link in links}
    should_recalculate = workbook.find("{*}calcPr[@fullCalcOnLoad]") is not None
    uncached_rows = {}
    for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
        link_id = next(value for key, value in sheet.items() if key.endswith("}id"))
        formulas = _FORMULA_CELL_PATTERN.findall(archive.read(entries[link_id].lstrip("/")))
        # Some writers cache 0 as a placeholder for every value.
        has_placeholders = should_recalculate and all(value == b"0" for *_, value in formulas)
        uncached_rows[sheet.get("name", "")] = {
            _to_column_index(letters): int(row_number)
            for letters, row_number, attributes, value in formulas
            if has_placeholders or not (value or b't="str"' in attributes)
        }
    return uncached_rows


def _to_column_index(letters: bytes) -> int:
    """Convert column letters to an index: A is 0 and AA is 26."""
    return sum(26**i * (letter - ord("A") + 1) for i, letter in enumerate(letters[::-1])) - 1

"""Selection of a reader by file extension, and extraction of compressed files."""

import bz2
import gzip
import lzma
import re
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

lazy import pyarrow.parquet

from jitaikit.errors import InputError
from jitaikit.io.column_settings import FileSettings
from jitaikit.io.formats.delimited_text import read_delimited_file
from jitaikit.io.formats.r_data import read_r_data
from jitaikit.io.formats.readstat import READSTAT_FORMATS, read_statistical_file
from jitaikit.io.formats.sheets import Sheet, build_numbered_sheet, find_column_indices
from jitaikit.io.formats.workbooks import read_workbook
from jitaikit.utils import limits
from jitaikit.utils.extras import require_extras
from jitaikit.utils.input_tracking import register_input_file

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_COMPRESSION_MODULES: Mapping[str, Any] = frozendict({".gz": gzip, ".bz2": bz2, ".xz": lzma})
_DOCUMENT_PATTERN = re.compile(r"(?i)(read.?me|licen[cs]e)[^/]*$|\.(md|pdf|docx?|html|json)$")


def open_sheet(path: Path, requested_columns: Collection[str], settings: FileSettings) -> Sheet:
    """Read the sheet that contains the log from a file in any supported format.

    Raises `InputError` if the file is missing, too large or corrupt, or the sheet is ambiguous.
    """
    if not path.is_file():
        state = "is not a file" if path.exists() else "does not exist"
        raise InputError(f"{path} {state}. Give the path of the log.")
    limits.check_file_size(path, path.stat().st_size, limits.MAX_LOG_BYTES)
    register_input_file(path)
    try:
        with require_extras(), _extract_file(path, settings.sheet) as (data_path, sheet_name):
            sheets = _read_sheets(data_path, str(path), requested_columns, settings)
            return _select_sheet(path, sheets, requested_columns, sheet_name)
    except InputError, MemoryError:
        raise
    except Exception as error:  # The libraries raise different exceptions for a corrupt file.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(
            f"{path} cannot be read as a {path.suffix.lower() or 'text'} file ({reason[:200]}). "
            "Open it in the program that wrote it, and save the log alone in a new file."
        ) from error


def _read_sheets(
    path: Path, source_name: str, requested_columns: Collection[str], settings: FileSettings
) -> Mapping[str, Sheet]:
    """Return the file's sheets by name. A single-table format uses the name ""."""
    suffix = path.suffix.lower()
    if suffix in _WORKBOOK_SUFFIXES:
        return read_workbook(path, source_name, requested_columns)
    if suffix in (".rds", ".rda", ".rdata"):
        return read_r_data(path, source_name, settings.encoding)
    if suffix in (".parquet", ".pq"):
        return {"": _read_parquet(path, source_name, requested_columns)}
    if suffix in READSTAT_FORMATS:
        return {"": read_statistical_file(path, requested_columns, settings.encoding)}
    if suffix in (".zst", ".7z", ".rar", ".tar", ".tgz", ".zip", *_COMPRESSION_MODULES):
        raise InputError(f"{source_name} is an archive that jitaikit cannot open. Unpack it first.")
    encoding = settings.encoding or "utf-8"
    return {"": read_delimited_file(path, source_name, requested_columns, encoding)}


@contextmanager
def _extract_file(path: Path, sheet_name: str | None) -> Iterator[tuple[Path, str | None]]:
    """Yield the path of the uncompressed data and the name of the sheet still to be selected.

    An archive is extracted into a private temporary directory. If `sheet_name` selects the
    archive entry, None is yielded instead.
    """
    suffix = path.suffix.lower()
    if suffix != ".zip" and suffix not in _COMPRESSION_MODULES:
        yield path, sheet_name
        return
    with ExitStack() as stack:
        if suffix == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(path))
            entry = _select_archive_entry(path, archive.namelist(), sheet_name)
            limits.check_file_size(path, archive.getinfo(entry).file_size, limits.MAX_LOG_BYTES)
            source = stack.enter_context(archive.open(entry))
        else:
            entry, source = path.stem, stack.enter_context(_COMPRESSION_MODULES[suffix].open(path))
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        data_path = Path(directory, "log" + PurePosixPath(entry).suffix)
        with data_path.open("wb") as target:
            while chunk := source.read(1 << 24):
                limits.check_file_size(path, target.tell() + len(chunk), limits.MAX_LOG_BYTES)
                target.write(chunk)
        yield data_path, None if sheet_name == entry else sheet_name


def _select_archive_entry(path: Path, entries: list[str], sheet_name: str | None) -> str:
    """Return the entry called `sheet_name`, or else the only one that could be a table."""
    files = [
        entry
        for entry in entries
        if not entry.endswith("/") and not PurePosixPath(entry).name.startswith(".")
    ]
    tables = [entry for entry in files if not _DOCUMENT_PATTERN.search(entry)]
    candidates = [entry for entry in files if entry == sheet_name] or tables or files
    if len(candidates) != 1:
        raise _make_selection_error(path, candidates)
    return candidates[0]


def _read_parquet(path: Path, source_name: str, requested_columns: Collection[str]) -> Sheet:
    with pyarrow.parquet.ParquetFile(path) as parquet:
        row_count, header = parquet.metadata.num_rows, parquet.schema_arrow.names
        subject = f"The number of rows in {source_name}"
        limits.check_count(subject, row_count, limits.MAX_DECISION_POINTS, 0)
        table = parquet.read([header[i] for i in find_column_indices(header, requested_columns)])
    return build_numbered_sheet(
        header, lambda index: table[header[index]].to_pandas(integer_object_nulls=True), row_count
    )


def _select_sheet(
    path: Path,
    sheets: Mapping[str, Sheet],
    requested_columns: Collection[str],
    sheet_name: str | None,
) -> Sheet:
    """Return the sheet called `sheet_name`, or else the one with the most requested columns.

    If no columns are requested, the default is the first sheet with the most rows.
    """
    if "" in sheets:
        return sheets[""]

    def score_sheet(sheet: Sheet) -> int:
        if requested_columns:
            return len(find_column_indices(sheet.header, requested_columns))
        return len(sheet.row_numbers)

    best_score = max(map(score_sheet, sheets.values()), default=0)
    best_names = [name for name, sheet in sheets.items() if score_sheet(sheet) == best_score]
    is_decidable = len(best_names) == 1 or not requested_columns or best_score == 0
    if sheet_name is None and best_names and is_decidable:
        sheet_name = best_names[0]
    if sheet_name is None or sheet_name not in sheets:
        raise _make_selection_error(path, sheets)
    return sheets[sheet_name]


def _make_selection_error(path: Path, table_names: Collection[str]) -> InputError:
    if not table_names:
        return InputError(f"{path} holds no table.")
    return InputError(
        f"{path} holds the tables {', '.join(map(repr, table_names))}. "
        "Name the log's with `sheet` under [columns] in the study file."
    )

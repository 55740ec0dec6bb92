"""Reader for SAS, Stata and SPSS files, which converts columns by type and display format."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy import pyreadstat

from jitaikit.io.formats.sheets import Sheet, build_numbered_sheet, find_column_indices


class _TimeFormat(NamedTuple):
    """A family of display formats, matched by `prefix_pattern`, that count `unit` since `epoch`."""

    prefix_pattern: str
    unit: str
    epoch: str = "1960-01-01"


_STATA_TIME_FORMATS = _TimeFormat(r"%-?t[cC]", "ms"), _TimeFormat(r"%-?t?d", "D")
_SPSS_TIME_FORMATS = (_TimeFormat(r"[AEJS]?DATE|YMDHMS", "s", "1582-10-14"),)
_SAS_TIME_FORMATS = (
    _TimeFormat(r"DATETIME|DATEAMPM|MDYAMPM|NLDATM|DT[A-Z]|(B|E|IS)8601D[NTXZ]", "s"),
    _TimeFormat(
        r"DATE|DDMMYY|MMDDYY|YYMMDD|NLDATE|WEEKDAT|WORDDAT|MONYY|JULIAN|(B|E|IS)8601DA", "D"
    ),
)
# Extension -> (name of the pyreadstat function, time formats).
READSTAT_FORMATS = {
    ".sas7bdat": ("read_sas7bdat", _SAS_TIME_FORMATS),
    ".xpt": ("read_xport", _SAS_TIME_FORMATS),
    ".dta": ("read_dta", _STATA_TIME_FORMATS),
    ".sav": ("read_sav", _SPSS_TIME_FORMATS),
    ".zsav": ("read_sav", _SPSS_TIME_FORMATS),
    ".por": ("read_por", _SPSS_TIME_FORMATS),
}


def read_statistical_file(
    path: Path, requested_columns: Collection[str], encoding: str | None
) -> Sheet:
    """Read `requested_columns`, or all if it is empty, from a SAS, Stata or SPSS file."""
    reader_name, time_formats = READSTAT_FORMATS[path.suffix.lower()]
    reader = getattr(pyreadstat, reader_name)
    # A SAS transport file declares no encoding. Latin-1 preserves its bytes for later decoding.
    is_xport = reader_name == "read_xport"
    options = {"encoding": "latin1" if is_xport else encoding} if reader_name != "read_por" else {}
    header = reader(str(path), metadataonly=True, **options)[1].column_names
    names = [header[i] for i in find_column_indices(header, requested_columns)] or header[:1]
    frame, metadata = reader(str(path), usecols=names, disable_datetime_conversion=True, **options)

    def get_column(index: int) -> pd.Series:
        name = header[index]
        series, storage_type = frame[name], metadata.readstat_variable_types[name]
        if storage_type == "string":
            if not is_xport:
                return series
            return series.str.encode("latin1").str.decode(encoding or "utf-8", "replace")
        for prefix_pattern, unit, epoch in time_formats:
            if re.match(prefix_pattern, metadata.original_variable_types.get(name) or ""):
                offset = (np.datetime64(epoch) - np.datetime64(0, unit)).astype(int)  # type: ignore
                return pd.to_datetime(series.astype(float) + offset, unit=unit, errors="coerce")
        return series.astype(np.float32) if storage_type == "float" else series

    return build_numbered_sheet(header, get_column, len(frame))

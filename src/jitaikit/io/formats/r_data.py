"""Reader for R data frames, which converts columns by their R class."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy import rdata

from jitaikit.errors import InputError
from jitaikit.io.formats.sheets import Sheet, build_numbered_sheet

_R_CLASSES = "data.frame", "factor", "Date", "POSIXct", "integer64", "haven_labelled_spss"


class _RObject(NamedTuple):
    """An unconverted R object. A column is converted only when it is accessed."""

    values: Any
    attributes: Mapping[str, Any]

    def has_class(self, class_name: str) -> bool:
        return class_name in self.attributes.get("class", ())


def read_r_data(path: Path, source_name: str, encoding: str | None) -> dict[str, Sheet]:
    """Return the data frames in an RDS or RData file, by name."""
    with warnings.catch_warnings():
        # rdata warns whenever it reads an unknown class, such as a tibble, as its base class.
        warnings.simplefilter("ignore")
        parsed = rdata.parser.parse_file(path)
        content = rdata.conversion.convert(
            parsed,
            dict.fromkeys(_R_CLASSES, _RObject),
            default_encoding=encoding or parsed.extra.encoding or "utf-8",
        )
    objects = content if isinstance(content, dict) else {Path(source_name).stem: content}
    return {
        str(name): _build_sheet(source_name, value)
        for name, value in objects.items()
        if isinstance(value, _RObject) and value.has_class("data.frame")
    }


def _build_sheet(source_name: str, frame: _RObject) -> Sheet:
    header, row_names = list(frame.values), frame.attributes["row.names"]
    # R stores automatic row names compactly, as NA and the signed row count.
    row_count = abs(int(row_names[1])) if np.ma.is_masked(row_names) else len(row_names)

    def get_column(index: int) -> pd.Series:
        value = frame.values[header[index]]
        column = value if isinstance(value, _RObject) else _RObject(value, {})
        if getattr(column.values, "size", None) != row_count:
            raise InputError(
                f"{source_name}: column {str(header[index])!r} holds a list or a matrix. "
                "Make it a plain vector."
            )
        return _to_series(column)

    return build_numbered_sheet(list(map(str, header)), get_column, row_count)


def _to_series(column: _RObject) -> pd.Series:
    # Flatten, because R's `scale` returns a matrix with one column.
    values, attributes = np.ma.asarray(column.values).ravel(), column.attributes
    if values.dtype.kind not in "bif":
        series = pd.Series(values.data, dtype=object)
    elif column.has_class("integer64"):
        integers = values.data.astype(float).view(np.int64)
        return pd.Series(pd.arrays.IntegerArray(integers, integers == np.iinfo(np.int64).min))
    elif column.has_class("factor"):
        levels = np.array([None, *attributes["levels"]], dtype=object)
        return pd.Series(levels[np.ma.filled(values, 0)])
    else:
        series = pd.Series(np.ma.filled(values.astype(float), np.nan))
    if column.has_class("Date"):
        return pd.to_datetime(series, unit="D", errors="coerce")
    if column.has_class("POSIXct"):
        # Without `tzone`, R uses the system time zone, which the file does not record.
        timezone = str(next(iter(attributes.get("tzone", [""])))) or "UTC"
        return pd.to_datetime(series, unit="s", utc=True, errors="coerce").dt.tz_convert(timezone)
    if "na_range" in attributes:
        series = series.mask(series.between(*attributes["na_range"]))
    return series.mask(series.isin(list(attributes.get("na_values", ()))))

"""Coercion of the public functions' arguments, including those that R passes through reticulate."""

import inspect
from collections.abc import Callable, Container, Mapping
from functools import wraps
from itertools import chain, repeat
from typing import Any

import numpy as np
import pandas as pd

from jitaikit.api import IS_INSIDE_R
from jitaikit.errors import InputError
from jitaikit.utils.settings import as_list, drop_none_values

# reticulate converts an R vector of length one to a scalar, and R's literal 99 is a double.
_LIST_PARAMETERS = {"algorithms", "effects", "questions", "variants"}
_INTEGER_PARAMETERS = {"jobs", "participants", "seed", "trials"}
_R_MISSING_INTEGER = np.iinfo(np.int32).min


def coerce_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` to accept a scalar for a list, 2.0 for 2, and an R data frame.

    The coercion depends on the parameter's name. An unknown keyword raises `InputError`.
    """
    # `inspect.signature` would evaluate the annotations, and so load their lazy imports.
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]

    @wraps(function)
    def call_with_coercion(*args: Any, **kwargs: Any) -> R:
        if unknown_names := kwargs.keys() - names:
            raise InputError(
                f"{function.__name__}() has no parameter `{min(unknown_names)}`. "
                f"Its parameters are `{'`, `'.join(names)}`."
            )
        positional: Any = [*map(_coerce_value, chain(names, repeat("")), args, strict=False)]
        keywords = {name: _coerce_value(name, value) for name, value in kwargs.items()}
        return function(*positional, **keywords)

    return call_with_coercion


def select_arguments(arguments: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    """Return the entries of `arguments` that are in `names` and are not None."""
    return drop_none_values({name: value for name, value in arguments.items() if name in names})


def _coerce_value(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray) and name in _LIST_PARAMETERS | _INTEGER_PARAMETERS:
        value = value.tolist()
    if name in _LIST_PARAMETERS:
        return as_list(value)
    if name in _INTEGER_PARAMETERS:
        return list(map(_to_int, value)) if isinstance(value, list | tuple) else _to_int(value)
    if IS_INSIDE_R and isinstance(value, pd.DataFrame):
        return value.apply(_restore_r_column) if len(value) else value
    return value


def _to_int(value: Any) -> Any:
    """Convert an integer-valued float to int, and return any other value unchanged."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _restore_r_column(column: pd.Series) -> pd.Series:
    """Restore the missing values and time zone that reticulate's conversion obscures.

    A plain boolean column raises `InputError`, because its missing values cannot be recovered.
    """
    if column.dtype == np.dtype(bool):
        raise InputError(
            f"Column {column.name!r} is logical, and reticulate has turned any NA in it into "
            "FALSE. Run options(reticulate.pandas_use_nullable_dtypes = TRUE), and call again."
        )
    if column.dtype == np.dtype(np.int32):
        return column.astype("Int32").mask(column == _R_MISSING_INTEGER)
    if pd.api.types.is_datetime64_dtype(column):
        # A POSIXct arrives as a naive timestamp in UTC.
        return column.dt.tz_localize("UTC")
    return column

"""Formatting of inferred settings as a draft study file."""

import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from pydantic import ValidationError

from jitaikit.errors import InputError
from jitaikit.io.column_settings import Columns, FileSettings
from jitaikit.io.drafts.column_inference import InferredSetting, get_common_labels, infer_settings
from jitaikit.io.formats.sheets import count_numeric_cells
from jitaikit.io.logs.reader import read_log
from jitaikit.io.tables import CellError, Table, TableSource, format_truncated_list, read_table
from jitaikit.utils import limits
from jitaikit.utils.settings import validate_settings

_PREAMBLE = """\
# A draft of a study file. CHECK marks a guess from the log's names and contents.
# TODO marks what a log cannot tell: fill in the lines below it and remove their leading #.
"""
_ALGORITHM_TEMPLATE = """\
# TODO: the algorithm as it was deployed. These numbers only show the form.
# Without it, the audit tests the logged probabilities alone.
# For complete examples, run `jitaikit preset heartsteps` or `jitaikit preset oralytics`.
# [algorithm]
# name = "thompson"
# pooled = false
# action_centring = true
# noise_sd = 1.0
# allocation = { kind = "clipped", low = 0.1, high = 0.9 }
# [algorithm.baseline]
# intercept = { mean = 0.0, sd = 1.0 }
# [algorithm.advantage]
# intercept = { mean = 0.0, sd = 1.0 }

[audit]
# TODO: add each 0/1 feature by which the algorithm may have learnt to treat differently.
questions = ["overall", "participant"]
"""


def draft_study(source: TableSource, sheet: str | None = None, encoding: str | None = None) -> str:
    """Draft a study file from the column names and values of a log.

    Parameters
    ----------
    source : str, Path or DataFrame
        The log.
    sheet : str, optional
        Sheet, R data frame or archive entry that contains the log.
    encoding : str, optional
        Text encoding of the file.

    Returns
    -------
    str
        TOML text. CHECK comments mark inferred settings, and TODO comments those that the user
        must supply.

    Raises
    ------
    InputError
        If `encoding` is unknown, or the log cannot be read or has no header.
    """
    file_settings = validate_settings(
        {"sheet": sheet, "encoding": encoding}, FileSettings, "The command"
    )
    table = read_table(source, settings=file_settings)
    settings = infer_settings(table)
    assigned = [setting.value for setting in settings.values()]
    if isinstance(probability_columns := settings["probability"].value, list):
        assigned += probability_columns
    features = [name for name in table.header if name.strip() and name not in assigned]
    slots, outcome = settings.pop("slots"), settings.pop("outcome")
    if sheet is not None:
        settings["sheet"] = InferredSetting(sheet, "the sheet or data frame that holds the log")
    if encoding is not None:
        settings["encoding"] = InferredSetting(encoding, "how the file's text is stored")
    id_column = settings["participant"].value
    if id_column is None and 4 * count_numeric_cells(table.header) >= len(table.header):
        raise InputError(f"{table.name} seems to have no header. Add a row of column names.")
    name = Path(source).stem if isinstance(source, str | Path) else "The trial"
    days = InferredSetting(None, "the planned number of days per participant, if there was one", 90)
    sections = [
        _PREAMBLE + _format_setting("name", name),
        _format_inferred_settings({"slots": slots, "days": days}),
        "[columns]\n"
        + _format_inferred_settings(settings)
        + _describe_read_attempt(source, table.name, settings, slots),
        "[outcome]\n" + _format_inferred_settings({"column": outcome}),
        "[features]\n"
        + _format_comment("TODO: the features that the algorithm saw before each decision.")
        + "".join(
            _format_feature(table, column, id_column) for column in features[: limits.MAX_FEATURES]
        ),
        _ALGORITHM_TEMPLATE,
    ]
    return "\n".join(sections)


def _format_setting(key: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{key} = [{', '.join(map(_format_value, value))}]"
    return f"{key} = {_format_value(value)}"


def _format_value(value: Any) -> str:
    return tomli_w.dumps({"x": value}).removeprefix("x = ").removesuffix("\n")


def _format_comment(text: str) -> str:
    """Format `text` as TOML comment lines that no character from a log can terminate."""
    lines = [
        "".join(char if char.isprintable() else " " for char in line) for line in text.split("\n")
    ]
    return "".join(
        f"# {part}\n" for line in lines for part in textwrap.wrap(line, 98, subsequent_indent="  ")
    )


def _format_inferred_settings(settings: Mapping[str, InferredSetting]) -> str:
    return "".join(
        _format_comment(f"TODO: {description}.") + f"# {_format_setting(key, example)}\n"
        if value is None
        else _format_comment(f"CHECK: {description}.") + f"{_format_setting(key, value)}\n"
        for key, (value, description, example) in settings.items()
    )


def _describe_read_attempt(
    source: TableSource,
    source_name: str,
    settings: Mapping[str, InferredSetting],
    slots: InferredSetting,
) -> str:
    """Read the log with `settings`, and return its size or the error as a comment.

    Returns "" if the settings are incomplete. The reader's error messages thus appear in drafts.
    """
    try:
        values = {key: item.value for key, item in settings.items() if item.value is not None}
        columns = Columns.model_validate(values)
        if slots.value is None:
            return ""
        log = read_log(source, columns, slots.value, {})
    except ValidationError:
        return ""
    except InputError as error:
        return _format_comment(f"TODO: {_redact_error(error, source_name)}")
    return _format_comment(
        f"Read like this, the log has {log.present.sum():,} decisions of "
        f"{len(log.participants):,} participants, over up to {log.day_count} days each."
    )


def _redact_error(error: InputError, source_name: str) -> str:
    """Return the message of `error` without the log's path or a `CellError`'s cell text."""
    text = error.redacted_message if isinstance(error, CellError) else str(error)
    return text.replace(source_name, "the log", 1)


def _format_feature(table: Table, column: str, id_column: str | None) -> str:
    """Format a commented-out feature definition with a summary of `column`.

    Drafts are shared, so the summary has only common labels and a rounded range.
    """
    try:
        numbers, text_mask = table.try_parse_numbers(column)
        labels = get_common_labels(table, column, id_column) if text_mask.any() else []
    except InputError as error:
        return _format_comment(f"Not usable: {_redact_error(error, table.name)}")
    name = re.sub(r"[^a-z0-9]+", "_", column.lower()).strip("_") or "feature"
    settings = _format_setting("column", column)
    finite = numbers[np.isfinite(numbers)]
    if text_mask.any():
        settings += ", " + _format_setting("equals", labels[:1] or ["VALUE"])
        summary = f"text: {format_truncated_list(list(map(repr, labels)), 3)}" if labels else "text"
    elif not len(finite):
        summary = "empty"
    else:
        low, high = (f"{float(f'{bound:.2g}'):g}" for bound in (finite.min(), finite.max()))
        summary = "0 or 1" if np.isin(finite, (0, 1)).all() else f"about {low} to {high}"
        if len(finite) < len(numbers):
            summary += f", missing in {len(numbers) - len(finite):,} rows"
    return f"# {name} = {{ {settings} }}  # {summary}\n"

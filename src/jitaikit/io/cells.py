"""Parsing of single cells as labels, numbers and missing values, and escaping of formulas."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array

_MISSING_TOKENS = frozenset({"", ".", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n"})
COMMON_MISSING_TOKENS = "", ".", "NA", "NULL"
DECIMAL_NUMBER_PATTERN = re.compile(r"[-+]?\d+(\.\d+)?")
_FORMULA_PATTERN = r"'*\s*[-=+@]"
_TOKEN_VALUES = (
    frozendict.fromkeys(("true", "t", "yes", "y"), 1.0)
    | frozendict.fromkeys(("false", "f", "no", "n"), 0.0)
    | frozendict.fromkeys((*_MISSING_TOKENS, "none"), math.nan)
)
# In 1.234 and 1,234 the separator is a decimal mark or a thousands separator, by locale.
_AMBIGUOUS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# Numbers with thousands separators, by decimal mark.
_GROUPED_PATTERNS = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([, '\u2019]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([. '\u2019]\d{3})+(,\d*)?"),
}


def as_text(cell: Any) -> str:
    """Convert `cell` to normalised text, so that "7", 7 and 7.0 all give "7"."""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    text = cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)
    return unescape_formula(unicodedata.normalize("NFC", text).strip())


def parse_number(text: str, decimal_mark: str | None) -> float:
    """Parse a number, a Boolean token (as 0 or 1) or a missing-value token (as NaN).

    If `decimal_mark` is None, it is inferred from `text`. Raises `ValueError` if `text` is
    ambiguous or is not a number.
    """
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").casefold()
    if text in _TOKEN_VALUES:
        return _TOKEN_VALUES[text]
    if decimal_mark is None:
        if _AMBIGUOUS_PATTERN.fullmatch(text):
            raise ValueError(text)
        decimal_mark = next(iter(detect_decimal_marks([text])), ".")
    if _GROUPED_PATTERNS[decimal_mark].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal_mark}]", "", text)
    if "_" in text or (decimal_mark == "," and "." in text):
        raise ValueError(text)
    return float(text.replace(decimal_mark, "."))


def detect_decimal_marks(texts: Iterable[str]) -> set[str]:
    """Return each decimal mark that is the only one with which some text parses."""
    marks: set[str] = set()
    for text in texts:
        if "." in text or "," in text:
            valid_marks = [mark for mark in ".," if is_number(text, mark)]
            marks.update(valid_marks if len(valid_marks) == 1 else ())
    return marks


def normalise_label(text: str) -> str | float:
    """Return a comparison key that equates "Home" with "home", and "1" with "1.0" and "TRUE"."""
    number = parse_number(text, ".") if is_number(text, ".") else math.nan
    if not math.isnan(number):
        return number
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".")


def is_number(text: str, decimal_mark: str) -> bool:
    """Return whether `parse_number` accepts `text` with `decimal_mark`."""
    try:
        parse_number(text, decimal_mark)
    except ValueError:
        return False
    return True


class CellParser:
    """Parser of single cells that recognises a study's missing-value codes."""

    def __init__(self, missing_codes: Iterable[str] | None) -> None:
        self.missing_codes = frozenset(map(normalise_label, missing_codes or ()))

    def is_missing_code(self, text: str) -> bool:
        return bool(self.missing_codes) and normalise_label(text) in self.missing_codes

    def is_missing(self, text: str) -> bool:
        """Return whether `text` is one of the study's codes or a standard token such as NA."""
        return text.casefold() in _MISSING_TOKENS or self.is_missing_code(text)

    def normalise(self, cell: Any) -> float | str | None:
        """Return None if `cell` is missing, else its number if it has one, else its text."""
        if cell is None or self.is_missing(text := as_text(cell)):
            return None
        return number if isinstance(number := normalise_label(text), float) else text


def parse_cell(column: str, cell: Any, transform: ColumnTransform | None = None) -> Array:
    """Convert one cell of `column` to a variable's value, with shape (1, 1)."""
    if isinstance(cell, str) and transform and transform.equals:
        is_match = normalise_label(as_text(cell)) in map(normalise_label, transform.equals)
        return transform.transform(np.full((1, 1), float(is_match)))
    try:
        value = np.full((1, 1), np.nan if cell is None else float(cell))
    except TypeError, ValueError:
        raise InputError(f"{column} must be a number or None, not {cell!r}.") from None
    value = apply_column_transform(transform, value) if transform else value
    if np.isinf(value).any():
        raise InputError(f"{column} is {cell!r}, which does not give a finite value.")
    return value


def apply_column_transform(transform: ColumnTransform, values: Array) -> Array:
    """Transform raw numeric `values`, of any shape, as the log reader does, including `equals`."""
    if transform.equals:
        labels = [normalise_label(as_text(label)) for label in transform.equals]
        numeric_labels = [label for label in labels if isinstance(label, float)]
        values = np.where(np.isnan(values), np.nan, np.isin(values, numeric_labels))
    return transform.transform(values)


def escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    is_formula = re.match(_FORMULA_PATTERN, text) and not DECIMAL_NUMBER_PATTERN.fullmatch(text)
    return f"'{text}" if is_formula else text


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` adds."""
    return text[1:] if text.startswith("'") and re.match(_FORMULA_PATTERN, text) else text

"""Formatting of numbers, intervals and lists, shared by all reports."""

from collections.abc import Sequence
from math import ceil, floor, isfinite, log10
from typing import NamedTuple

from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL

# Neither the approximations nor resampling can resolve a smaller p-value.
_MIN_P_VALUE = 1e-6
PRIVACY_NOTICE = "This result holds participants' data. Protect it as you do the log."
DIFFERENTIAL_MISSINGNESS_WARNING = (
    "Treating changed how often the outcome is missing. If the outcomes lost differ from those "
    "seen, that alone can pass for an effect"
)


class Card(NamedTuple):
    """A report's finding: a question, its verdict and the supporting detail."""

    question: str
    verdict: str
    detail: str
    is_highlighted: bool = False

    def format_lines(self) -> list[str]:
        return ["", f"{self.question} {self.verdict.capitalize()}.", f"  {self.detail}"]


def format_p_value(p_value: float) -> str:
    """Format a p-value, with enough digits to keep it on its side of `SIGNIFICANCE_LEVEL`."""
    if p_value < _MIN_P_VALUE:
        return f"< {_MIN_P_VALUE:g}"
    is_significant = p_value <= SIGNIFICANCE_LEVEL
    texts = (f"{p_value:.{digit_count}g}" for digit_count in range(2, 18))
    return next(text for text in texts if (float(text) <= SIGNIFICANCE_LEVEL) == is_significant)


def format_p_value_clause(p_value: float) -> str:
    """Format a p-value as "p = 0.012" or "p < 1e-06"."""
    text = format_p_value(p_value)
    return f"p = {text}" if p_value >= _MIN_P_VALUE else f"p {text}"


def format_count(count: float, noun: str) -> str:
    """Format a count and its noun, as in "1 day" or "1,200 days"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def format_percent(count: float, total: float) -> str:
    """Format `count` / `total` as a percentage that is 0% or 100% only if that is exact."""
    texts = (f"{100 * count / max(total, 1):.{decimals}f}" for decimals in range(9))
    return next(text for text in texts if count in (0, total) or 0 < float(text) < 100) + "%"


def format_percent_floor(fraction: float) -> str:
    """Format a percentage rounded down to 0.1, so that rounding cannot make it reach a target."""
    return f"{floor(fraction * 1000 + 1e-9) / 10:g}%"


def format_percent_ceil(fraction: float) -> str:
    """Format a percentage rounded up to 0.1, for the upper limit of a confidence interval."""
    return f"{ceil(fraction * 1000 - 1e-9) / 10:g}%"


def join_names(names: Sequence[str]) -> str:
    """Join one or more names as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def format_range(first: object, last: object) -> str:
    """Format a range as "1 to 3", or as "1" if both limits have the same text."""
    return str(first) if str(first) == str(last) else f"{first} to {last}"


def format_to_precision(value: float, interval_width: float, null_value: float = 0.0) -> str:
    """Format `value` to the precision that a confidence interval of `interval_width` supports.

    Decimals are added, up to 11, if `value` would otherwise be rounded to `null_value`.
    """
    if not (1e-7 < interval_width < 1e12 and isfinite(value)):
        return f"{value:.3g}"
    min_decimals = max(1 - floor(log10(interval_width / 10)), 0)
    sufficient_decimals = (
        decimals
        for decimals in range(min_decimals, 12)
        if round(value, decimals) != null_value or value == null_value
    )
    return f"{value:,.{next(sufficient_decimals, min_decimals)}f}"


def format_with_interval(
    estimate: float, low: float, high: float, null_value: float = 0.0, note: str = ""
) -> str:
    """Format an estimate as "0.28 (95% interval 0.06 to 0.50)", with `note` in the parentheses.

    `null_value` is 0 for a difference and 1 for a ratio.
    """
    width = min(high - low, 4 * low) if null_value else high - low
    estimate_text, low_text, high_text = (
        format_to_precision(value, width, null_value) for value in (estimate, low, high)
    )
    suffix = f"; {note}" if note else ""
    return f"{estimate_text} (95% interval {low_text} to {high_text}{suffix})"


def format_origin_label(origin: str) -> str:
    """Format a figure's corner label, such as "Synthetic data". It is empty for real data."""
    return f"{origin.capitalize()} data" if origin else ""


def describe_origin(origin: str) -> list[str]:
    """Return a notice if the data are synthetic or simulated. `origin` is empty for real data."""
    source = " from real participants' data" if origin == "simulated" else ""
    return [f"The data are {origin}{source}."] if origin else []


def format_data_origin(origin: str) -> str:
    """Format a noun phrase such as "synthetic data", or "data" if `origin` is empty."""
    return f"{origin} data".strip()

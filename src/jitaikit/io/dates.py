"""Parsers for dates and timestamps, which reject a column whose format is ambiguous."""

import datetime
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jitaikit.utils.arrays import Array

SECONDS_PER_DAY = 86_400
EPOCH = datetime.date(1970, 1, 1)
# Excel's serial day number for `EPOCH`.
_EXCEL_EPOCH_OFFSET = 25_569

# A space stands for any separator; see `_normalise_separators`.
_DATE_FORMATS = (
    *("%Y %m %d", "%Y%m%d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d%b%Y", "%d %b %y", "%d%b%y"),
)
# Groups: date, hour, minute, second, A or P, and time zone.
_TIMESTAMP_PATTERN = re.compile(
    r"(.{6,}?)[\sT:,]+(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*(?:([AP])\.?M\.?)?"
    r"\s*(Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
_ISO_OFFSET_PATTERN = r"(:\d\d|\.\d+)(Z|[-+]\d\d(:?\d\d)?)$"
# Format directives of C and R, and their equivalents for Python's `strptime`.
_DIRECTIVE_ALIASES = {
    **{"%F": "%Y-%m-%d", "%D": "%m/%d/%y", "%T": "%H:%M:%S", "%R": "%H:%M", "%r": "%I:%M:%S %p"},
    **{"%e": "%d", "%k": "%H", "%l": "%I", "%h": "%b", "%P": "%p", "%:z": "%z", "%n": " "},
    **{"%t": " ", "%OS": "%S"},
}


class Timestamps(NamedTuple):
    """A parsed column of local times.

    Attributes
    ----------
    seconds : ndarray, shape (row_count,)
        Local time in seconds, NaN where missing.
    is_epoch_based : bool
        True if `seconds` count from `EPOCH`; false for day numbers with an unknown origin.
    is_utc : bool
        Whether the times are in UTC, which is seldom the participants' time zone.
    """

    seconds: Array
    is_epoch_based: bool
    is_utc: bool = False

    @property
    def days(self) -> Array:
        return np.floor(self.seconds / SECONDS_PER_DAY)


class DateError(ValueError):
    """An invalid or ambiguous date, at position `index` in the parser's input."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(reason)
        self.index = index


def has_time_of_day(seconds: Array) -> bool:
    """Return whether any of the local times `seconds` is not midnight. NaN is ignored."""
    return bool((seconds % SECONDS_PER_DAY > 0).any())


def convert_datetime_series(series: pd.Series, timezone: str | None) -> Timestamps:
    """Convert pandas datetimes. Those with a time zone are converted to `timezone`, if given."""
    is_utc = False
    if str(series.dtype).startswith("date") and isinstance(series.dtype, pd.ArrowDtype):
        series = series.astype("datetime64[s]")
    if series.dt.tz is not None:
        is_utc = not timezone and str(series.dt.tz) in ("UTC", "GMT", "Etc/UTC", "+00:00")
        series = (series.dt.tz_convert(timezone) if timezone else series).dt.tz_localize(None)
    seconds = (series - pd.Timestamp(EPOCH)).dt.total_seconds().to_numpy(float, na_value=np.nan)
    return Timestamps(seconds, is_epoch_based=True, is_utc=is_utc)


def parse_iso_timestamps(texts: Any, timezone: str | None) -> Timestamps:
    """Parse an Arrow array of ISO 8601 strings, either all with a UTC offset or all without.

    Raises `pyarrow.ArrowException` for any other text, or for a year outside 1900 to 2200.
    """
    first_text = pc.first(texts).as_py() or ""
    offset = re.search(_ISO_OFFSET_PATTERN, first_text)
    if offset and not timezone:
        texts = pc.replace_substring_regex(texts, _ISO_OFFSET_PATTERN, r"\1")
    series = texts.cast(pa.timestamp("ns", "UTC" if offset and timezone else None)).to_pandas()
    if series.min().year < 1900 or series.max().year > 2200:
        raise pa.ArrowInvalid
    is_utc = bool(offset and not timezone and not _parse_offset_seconds(offset[2]))
    return convert_datetime_series(series, timezone)._replace(is_utc=is_utc)


def parse_formatted_timestamps(
    texts: Sequence[str], date_format: str | None, timezone: str | None
) -> Timestamps | None:
    """Parse `texts` with a `strftime` format. Return None unless it fully matches every text."""
    if not date_format or not texts:
        return None
    pattern = _to_strptime_format(date_format)
    datetimes = []
    try:
        # Spreadsheets drop the leading zero of 01032024, so digit strings are padded to this width.
        width = len(datetime.datetime(2000, 1, 1).strftime(pattern))
        for text in texts:
            zones = re.findall(r"\b[A-Z]{2,5}\b", text)[-1:] if "%Z" in pattern else []
            padded_text = text.zfill(width) if text.isdigit() else text
            value = datetime.datetime.strptime(padded_text, pattern.replace("%Z", "".join(zones)))
            if not 1900 < value.year <= 2200:
                return None
            is_utc = zones in (["UTC"], ["GMT"])
            datetimes.append(value.replace(tzinfo=datetime.UTC) if is_utc else value)
    except ValueError, re.error:
        return None
    clock_seconds = [value.replace(tzinfo=datetime.UTC).timestamp() for value in datetimes]
    deltas = (value.utcoffset() for value in datetimes)
    offsets = [np.nan if delta is None else delta.total_seconds() for delta in deltas]
    return _to_local_time(np.array(clock_seconds), np.array(offsets), timezone)


def _to_strptime_format(date_format: str) -> str:
    unflagged = re.sub(r"%[-_#0^]", "%", date_format)
    return re.sub(
        r"%(?:OS|:z|.)", lambda match: _DIRECTIVE_ALIASES.get(match[0], match[0]), unflagged
    )


def _to_local_time(clock_seconds: Array, offsets: Array, timezone: str | None) -> Timestamps:
    """Convert the times that have a UTC offset to `timezone`, if given; keep the rest unchanged.

    Both arrays are in seconds, with shape (row_count,). An absent offset is NaN.
    """
    if not timezone:
        return Timestamps(clock_seconds, is_epoch_based=True, is_utc=bool((offsets == 0).all()))
    converted = _from_unix_time(clock_seconds - offsets, timezone).seconds
    return Timestamps(np.where(np.isnan(offsets), clock_seconds, converted), is_epoch_based=True)


def parse_numeric_timestamps(numbers: Array, timezone: str | None) -> Timestamps | None:
    """Interpret `numbers`, with shape (row_count,), by their magnitude.

    They are Unix times (seconds or milliseconds) or Excel serial dates if that puts them all
    between about 1990 and 2099, and otherwise day numbers. Returns None if they are too large for
    day numbers, as is the date 20240131.
    """
    observed = numbers[~np.isnan(numbers)]
    for scale in (1, 1_000):
        if len(observed) and ((observed >= 6e8 * scale) & (observed < 4e9 * scale)).all():
            return _from_unix_time(numbers / scale, timezone)
    if len(observed) and ((observed >= 32_874) & (observed < 73_051)).all():
        seconds = np.round((numbers - _EXCEL_EPOCH_OFFSET) * SECONDS_PER_DAY)
        return Timestamps(seconds, is_epoch_based=True)
    if len(observed) and np.median(observed) >= 100_000:
        return None
    return Timestamps(np.round(numbers * SECONDS_PER_DAY), is_epoch_based=False)


def parse_text_timestamps(
    texts: Sequence[str], date_format: str | None, timezone: str | None
) -> Timestamps:
    """Parse dates that share a common format, each with an optional time of day.

    Raises `DateError` if a text is invalid or the format is ambiguous.
    """
    date_codes: dict[str, int] = {}
    codes = np.empty(len(texts), int)
    seconds = np.zeros(len(texts))
    offsets = np.full(len(texts), np.nan)
    for index, text in enumerate(texts):
        if match := _TIMESTAMP_PATTERN.fullmatch(text):
            text, hour_text, minute_text, second_text, meridiem, zone = match.groups()
            hour, second = int(hour_text), float((second_text or "0").replace(",", "."))
            if hour > (12 if meridiem else 23) or int(minute_text) > 59 or second >= 61:
                raise DateError(index, "is not a time of day. Correct it")
            if meridiem:
                hour = hour % 12 + (12 if meridiem in "Pp" else 0)
            seconds[index] = 3600 * hour + 60 * int(minute_text) + second
            if zone:
                offsets[index] = _parse_offset_seconds(zone)
        codes[index] = date_codes.setdefault(text, len(date_codes))
    try:
        seconds += SECONDS_PER_DAY * _parse_epoch_days(list(date_codes), date_format)[codes]
    except DateError as error:
        error.index = int(np.argmax(codes == error.index))
        raise
    return _to_local_time(seconds, offsets, timezone)


def _from_unix_time(utc_seconds: Array, timezone: str | None) -> Timestamps:
    series = pd.Series(pd.to_datetime(utc_seconds, unit="s", utc=True))
    return convert_datetime_series(series, timezone)


def _parse_offset_seconds(zone: str) -> int:
    digits = zone[1:].replace(":", "") if zone[0] in "+-" else "00"
    return (3600 * int(digits[:2]) + 60 * int(digits[2:] or 0)) * (-1 if zone[0] == "-" else 1)


def _normalise_separators(text: str) -> str:
    return re.sub(r"[-/.,:\s]+", " ", text).strip()


def _parse_epoch_days(texts: list[str], date_format: str | None) -> Array:
    """Return days since `EPOCH`, with shape (len(texts),).

    Raises `DateError` unless some format parses all `texts`, and all such formats agree.
    """
    patterns: Sequence[str] = _DATE_FORMATS
    if date_format:
        date_part = re.split(r"T?%[HI]", _to_strptime_format(date_format))[0]
        patterns = [_normalise_separators(date_part), _DATE_FORMATS[0]]
    attempts = {pattern: _parse_until_failure(texts, pattern) for pattern in patterns}
    candidates = [days for days in attempts.values() if len(days) == len(texts)]
    if not candidates:
        raise DateError(
            max(map(len, attempts.values())),
            "is not a date, or is not written like those above it. Write dates as 2024-01-31, "
            'or set `date_format` under [columns], such as "%d/%m/%Y"',
        )
    for candidate in candidates[1:]:
        if candidate != candidates[0]:
            raise DateError(
                int(np.argmax(np.not_equal(candidate, candidates[0]))),
                "is ambiguous: the day or the month could come first. Set `date_format` under "
                '[columns], such as "%d/%m/%Y" or "%m/%d/%Y"',
            )
    return np.array(candidates[0], dtype=float)


def _parse_until_failure(texts: list[str], pattern: str) -> list[int]:
    """Return days since `EPOCH` for the leading `texts` that match `pattern`."""
    days = []
    for text in texts:
        try:
            date = datetime.datetime.strptime(_normalise_separators(text), pattern).date()
        except ValueError, re.error:
            break
        if not 1900 <= date.year <= 2200 or (pattern == "%Y%m%d" and len(text) != 8):
            break
        days.append((date - EPOCH).days)
    return days

"""The start and end of days in participants' time zones."""

import datetime
from collections.abc import Callable, Iterable
from typing import NamedTuple
from zoneinfo import ZoneInfo

# Defaults for an unknown time zone: a day begins first in UTC+14 and ends last in UTC-12.
_EARLIEST_ZONE, _LATEST_ZONE = "Etc/GMT-14", "Etc/GMT+12"


def get_utc_now() -> datetime.datetime:
    """Return the current time in UTC."""
    return datetime.datetime.now(datetime.UTC)


class Clock(NamedTuple):
    """A source of the current time, and the local time at which the previous day closes."""

    get_now: Callable[[], datetime.datetime]
    closes_at: datetime.time

    def get_local_date(self, zone: str | None) -> datetime.date:
        return self.get_now().astimezone(ZoneInfo(zone or _EARLIEST_ZONE)).date()

    def get_last_ended_ordinal(self, zones: Iterable[str | None]) -> int:
        """Return the ordinal of the last date whose closing time has passed in all `zones`."""
        now, closes_at = self.get_now(), self.closes_at.replace(tzinfo=None)
        times = (now.astimezone(ZoneInfo(zone or _LATEST_ZONE)) for zone in {*zones} or {None})
        return min(local.toordinal() - (2 if local.time() < closes_at else 1) for local in times)

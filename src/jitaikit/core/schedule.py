"""The schedule of policy updates: the study file's `[updates]` table."""

from typing import Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import Settings

# Name of an optional value that accompanies an outcome: the number of days until it arrives.
REWARD_DELAY = "reward_delay"
WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class Schedule(Settings):
    """When an algorithm updates its policy, and when each reward is due for learning.

    Updates happen at night. The parameters are keyword-only, and are the settings of a study file's
    `[updates]` table.

    Parameters
    ----------
    every : int, default 1
        Number of days between updates, from 1 to 100,000.
    weekday : str or int, optional
        Update weekly instead, so that this is the first day of each new policy. A name such as
        "Sunday", or a number with Monday as 0.
    delay : int, default 0
        Number of further decisions before a reward is due for learning, up to 100,000. With 1, the
        reward of a day's last decision is due on the following night.
    with_next_request : bool, default False
        If True, a reward is discarded if the participant has no decision on the day that it is due.
    wait_for_participants : int, default 0
        Keep the prior until this many participants have entered.

    Raises
    ------
    pydantic.ValidationError
        If a setting is unknown or invalid, or `weekday` is set and `every` is neither 1 nor 7.
    """

    every: int = Field(default=1, ge=1, le=100_000)
    weekday: str | None = None
    delay: int = Field(default=0, ge=0, le=100_000)
    with_next_request: bool = False
    wait_for_participants: int = Field(default=0, ge=0)

    @field_validator("weekday", mode="before")
    @classmethod
    def _normalise_weekday(cls, weekday: Any) -> str | None:
        name = WEEKDAYS[int(weekday)] if weekday in range(7) else str(weekday).capitalize()
        if weekday is not None and name not in WEEKDAYS:
            raise ValueError(f'weekday must be a name such as "Sunday"; got {weekday!r}')
        return None if weekday is None else name

    @model_validator(mode="after")
    def _validate_interval(self) -> Self:
        if self.weekday and self.every not in (1, 7):
            raise ValueError(
                "give either every or weekday; "
                f'got every = {self.every} and weekday = "{self.weekday}"'
            )
        return self

    @property
    def is_calendar_based(self) -> bool:
        """Whether the schedule counts calendar days instead of participant days."""
        return bool(self.weekday or self.wait_for_participants)

    def should_update_after(self, day: int, entry: Array, first_weekday: int | None) -> bool:
        """Return whether an update follows a clock day.

        Parameters
        ----------
        day : int
            Clock day, starting at 1.
        entry : ndarray of int, shape (participants, 1)
            Number of clock days before each participant's first day.
        first_weekday : int or None
            Weekday of clock day 1, with Monday as 0. None, for no dates, is taken as Monday.

        Returns
        -------
        bool
            True if an update is due and at least `wait_for_participants` have entered.
        """
        is_due = day % self.every == 0
        if self.weekday:
            is_due = WEEKDAYS[((first_weekday or 0) + day) % 7] == self.weekday
        min_count = self.wait_for_participants
        return is_due and (not min_count or bool((entry < day).sum() >= min_count))

    def compute_learning_delays(self, slot_count: int, has_daily_outcome: bool) -> Array:
        """Compute the number of days by which `delay` postpones the learning from each slot.

        Parameters
        ----------
        slot_count : int
            Number of decision slots per day.
        has_daily_outcome : bool
            If True, every slot's reward is timed as that of the last slot.

        Returns
        -------
        ndarray of int, shape (slot_count,)
            Delays in days; 0 is the night of the decision's day.
        """
        indices = (
            np.full(slot_count, slot_count - 1) if has_daily_outcome else np.arange(slot_count)
        )
        return (self.delay + indices) // slot_count

"""Recruitment, dropout and availability settings, which apply to any testbed."""

from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from jitaikit.causal.testbed import Testbed
from jitaikit.errors import InputError
from jitaikit.utils import limits
from jitaikit.utils.settings import Probability, Settings


class ParticipationSettings(Settings):
    """Overrides of a testbed's participation. A setting of None keeps the testbed's value.

    Attributes
    ----------
    recruitment : float or None
        Participants recruited per week.
    dropout : float or None
        Probability of dropping out within a week.
    availability : tuple of float or None
        Probability of being available: one value for all slots, or one per slot.
    """

    recruitment: float | None = Field(default=None, gt=0)
    dropout: float | None = Field(default=None, ge=0, lt=1)
    availability: tuple[Probability, ...] | None = None

    @field_validator("availability", mode="before")
    @classmethod
    def _parse_availability(cls, value: Any) -> Any:
        # The base class has already wrapped a single number or string in a list.
        match value:
            case [str(text)]:
                return text.split(",")
        return value

    def apply_to(self, testbed: Testbed) -> Testbed:
        """Return `testbed` with these overrides, and with its entry days recomputed."""
        participant_count, slot_count = len(testbed.participants), testbed.graph.slots
        if self.availability:
            if len(self.availability) not in (1, slot_count):
                raise InputError(
                    f"`availability` needs one number, or one for each of {slot_count} slots; "
                    f"got {len(self.availability)}."
                )
            probabilities = np.broadcast_to(
                np.array(self.availability)[:, None], (slot_count, participant_count)
            )
            testbed = replace(testbed, available_fraction=probabilities.copy())
        recruitment = self.recruitment or testbed.recruitment
        if recruitment and 7 * participant_count / recruitment > limits.MAX_DAYS:
            raise InputError(
                f"With a `recruitment` of {recruitment:g} participants per week, recruiting "
                f"{participant_count:,} would take over {limits.MAX_DAYS:,} days. Increase it."
            )
        dropout = testbed.dropout if self.dropout is None else self.dropout
        return replace(testbed, recruitment=recruitment, dropout=dropout).with_entry_days()

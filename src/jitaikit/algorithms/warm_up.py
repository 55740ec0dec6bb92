"""The warm-up period, in which actions are randomised with a fixed probability."""

from functools import cache
from typing import Any

import numpy as np
from pydantic import Field

from jitaikit.core.contracts import Decision
from jitaikit.core.model.arms import build_arm_probabilities
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import Probability, Settings


class WarmUp(Settings):
    """Fixed randomisation during each participant's first `days` days."""

    days: int = Field(default=0, ge=0, le=100_000)
    # The probability of treating. By default all arms are equally likely.
    probability: Probability | None = None

    @classmethod
    @cache
    def from_day_count(cls, day_count: int) -> WarmUp:
        """Return the warm-up of a family whose only setting for it is `warm_up_days`."""
        return cls.model_construct(days=day_count)

    def is_active(self, participant_day: Any) -> Any:
        """Return whether each `participant_day`, which starts at 1, is in the warm-up."""
        return participant_day <= self.days

    def build_decision(self) -> Decision:
        """Return the two-arm decision of a learner that has not been fitted yet."""
        return Decision(build_arm_probabilities(self.probability, 2), np.zeros((1, 1)))

    def apply(self, probability: Array, participant_day: Array, arm_count: int) -> Array:
        """Replace `probability` with the fixed one for the participants in their warm-up.

        `participant_day` has shape (participant_count, 1). `probability` and the result broadcast
        to (participant_count, run_count), with a leading arm axis if `arm_count` exceeds 2.
        """
        fixed_probability = build_arm_probabilities(self.probability, arm_count)
        return np.where(self.is_active(participant_day), fixed_probability, probability)

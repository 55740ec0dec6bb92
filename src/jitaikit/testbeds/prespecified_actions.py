"""An algorithm whose actions are fixed in advance."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jitaikit.core.contracts import Algorithm, Batch, Day, Decision, Situation
from jitaikit.core.model.variables import Variables
from jitaikit.core.streams import Stream
from jitaikit.utils.arrays import Array


@dataclass(frozen=True)
class PrespecifiedActions(Algorithm):
    """An algorithm that takes prespecified actions with probability 1 when available.

    Parameters
    ----------
    actions : ndarray, shape (days, slots, participants or 1)
        Arm index at each decision point.
    arm_labels : tuple of str
        Label of each arm, the reference first.
    """

    actions: Array
    arm_labels: tuple[str, ...]

    @property
    def variables(self) -> Variables:  # type: ignore[override]
        return replace(Variables.from_slot_count(self.actions.shape[1]), arms=self.arm_labels)

    def start(self, batch: Batch, stream: Stream) -> Self:
        return self

    def decide(self, situation: Situation) -> Decision:
        action = self.actions[situation.day - 1, situation.slot - 1, :, None]
        probabilities = 1.0 * (action == np.arange(len(self.arm_labels))[:, None, None])
        probabilities = probabilities if len(self.arm_labels) > 2 else probabilities[1]
        return Decision(probabilities, 0 * probabilities)

    def end_day(self, day: Day) -> None:
        pass

"""Masking of outcomes until the day on which they arrive."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jitaikit.core.contracts import Step, Values, compute_any_present_mask
from jitaikit.core.model.variables import NET_REWARD, Variables
from jitaikit.core.schedule import REWARD_DELAY, Schedule
from jitaikit.utils.arrays import Array


class DelayedOutcomeBuffer:
    """A queue of the steps whose outcomes have not arrived, or are not yet due for learning.

    A late outcome affects no feature before the night of its arrival. `Schedule.delay` postpones
    only the learning from an outcome.
    """

    def __init__(self, variables: Variables, schedule: Schedule) -> None:
        self.variables, self.with_next_request = variables, schedule.with_next_request
        self.learning_delays = schedule.compute_learning_delays(
            variables.slot_count, variables.has_daily_outcome
        ).tolist()
        self.late_steps_by_day: dict[int, list[Step]] = defaultdict(list)
        self.due_steps_by_day: dict[int, list[Step]] = defaultdict(list)

    def mask_delayed_outcomes(self, values: Values) -> Values:
        """Replace late outcomes and rewards by NaN. Return `values` itself if none is late."""
        if (delays := _get_reward_delays(values)) is None:
            return values
        names = (name for name in (self.variables.outcome, NET_REWARD) if name in values)
        masked = {name: np.where(delays > 0, np.nan, values[name]) for name in names if name}
        return self.variables.with_aliases({**values, **masked})

    def end_day(self, day: int, steps: Sequence[Step]) -> tuple[list[Step], list[Step]]:
        """Queue today's unmasked `steps`, and release those of tonight.

        Returns
        -------
        late_steps : list of Step
            Earlier days' steps whose outcomes arrive tonight.
        due_steps : list of Step
            Steps that are due for learning tonight.
        """
        for step, learning_delay in zip(steps, self.learning_delays, strict=True):
            if (delays := _get_reward_delays(step.values)) is None:
                self.due_steps_by_day[day + learning_delay].append(step)
                continue
            for delay in map(int, np.unique(delays)):
                subset = step.with_mask(delays == delay)
                self.due_steps_by_day[day + max(delay, learning_delay)].append(subset)
                if delay:
                    self.late_steps_by_day[day + delay].append(subset)
        due_steps = self.due_steps_by_day.pop(day, [])
        if self.with_next_request:
            present_mask = compute_any_present_mask(steps)
            due_steps = [step.with_mask(present_mask) for step in due_steps]
        return self.late_steps_by_day.pop(day, []), due_steps


def _get_reward_delays(values: Values) -> Array | None:
    """Return each outcome's delay in days, or None if no outcome is late."""
    if REWARD_DELAY not in values or not (values[REWARD_DELAY] > 0).any():
        return None
    return np.nan_to_num(values[REWARD_DELAY])

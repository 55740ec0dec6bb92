"""An environment that replays a trial's log."""

from dataclasses import dataclass

import numpy as np

from jitaikit.core.contracts import Batch, Observation, Situation, Values
from jitaikit.core.model.variables import Phase, Variables
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.core.streams import Stream
from jitaikit.core.trial_log import TrialLog, align_to_clock_days
from jitaikit.utils.arrays import Array


@dataclass(frozen=True)
class LoggedEnvironment:
    """An environment that returns the logged values, for a batch from `log.build_batch`.

    With `should_impose_actions`, it imposes the logged actions and their probabilities. Otherwise
    it imposes only the probabilities of fallback decisions.
    """

    log: TrialLog
    variables: Variables
    should_impose_actions: bool = True

    def start(self, batch: Batch, stream: Stream) -> LoggedEpisode:
        return LoggedEpisode(self, batch)


class LoggedEpisode:
    """An episode that holds a log in arrays of shape (clock days, slots, batch rows, 1)."""

    def __init__(self, environment: LoggedEnvironment, batch: Batch) -> None:
        log, variables, self.batch = environment.log, environment.variables, batch
        self.should_impose_actions = environment.should_impose_actions
        self.before_names, self.after_names, self.night_names = (
            [name for name in variables.get_names_in_phases(*phases) if name in log.values]
            for phases in ((Phase.MORNING, Phase.BEFORE), (Phase.AFTER,), (Phase.NIGHT,))
        )
        if REWARD_DELAY in log.values:
            outcome_names = self.night_names if variables.has_daily_outcome else self.after_names
            outcome_names.append(REWARD_DELAY)
        self.values = {name: self.align(values) for name, values in log.values.items()}
        morning_names = log.values.keys() & variables.get_names_in_phases(Phase.MORNING)
        for name in (*self.night_names, *morning_names):
            self.values[name] = self.align(
                log.get_daily_values(name).repeat(log.slot_count, axis=1)
            )
        self.present = self.align(log.present, False)
        self.available = self.align(log.available, False)
        self.action = self.align(log.action, 0.0)
        self.probability = (
            None if log.probability is None else self._align_probability(log.probability)
        )
        has_fallbacks = log.fallback_mask.any()
        self.fallback_mask = self.align(log.fallback_mask, False) if has_fallbacks else None
        self.imposed_probability = self.probability if self.should_impose_actions else None
        if self.imposed_probability is None and log.probability is not None and has_fallbacks:
            self.imposed_probability = self._align_probability(
                np.where(log.fallback_mask, log.probability, np.nan)
            )

    def align(self, values: Array, fill_value: float = np.nan) -> Array:
        """Convert (participant days, slots, participants) to (clock days, slots, batch rows, 1)."""
        return np.ascontiguousarray(align_to_clock_days(values, self.batch, fill_value))[..., None]

    def _align_probability(self, probability: Array) -> Array:
        """Apply `align`, and move any arm axis to after the day and slot axes."""
        if self.batch.arms == 2:
            return self.align(probability)
        return np.stack([*map(self.align, probability)], axis=2)

    def get_values(self, names: list[str], day: int, slot: int) -> dict[str, Array]:
        return {name: self.values[name][day - 1, slot - 1] for name in names}

    def observe(self, day: int, slot: int) -> Observation:
        index, imposed = (day - 1, slot - 1), self.imposed_probability
        return Observation(
            self.get_values(self.before_names, day, slot),
            self.available[index],
            self.present[index],
            action=self.action[index] if self.should_impose_actions else None,
            probability=None if imposed is None else imposed[index],
            fallback_probability=None if self.probability is None else self.probability[index],
            fallback_mask=None if self.fallback_mask is None else self.fallback_mask[index],
        )

    def respond(self, situation: Situation, action: Array) -> Values:
        return self.get_values(self.after_names, situation.day, situation.slot)

    def end_day(self, day: int) -> Values:
        return self.get_values(self.night_names, day, 1)

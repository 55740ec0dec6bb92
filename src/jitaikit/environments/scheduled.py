"""A simulated environment that follows a log's decision points and missing values."""

from dataclasses import dataclass

import numpy as np

from jitaikit.core.contracts import Batch, Environment, Observation, Situation, Values
from jitaikit.core.streams import Stream
from jitaikit.environments.logged import LoggedEnvironment, LoggedEpisode
from jitaikit.utils.arrays import Array


@dataclass(frozen=True)
class ScheduledEnvironment:
    """A logged environment whose values are replaced by those of `simulated`.

    Presence, availability, missingness and the variables that are not simulated stay as logged.
    """

    simulated: Environment
    logged: LoggedEnvironment

    def start(self, batch: Batch, stream: Stream) -> _Episode:
        return _Episode(self, batch, stream)


class _Episode(LoggedEpisode):
    def __init__(self, environment: ScheduledEnvironment, batch: Batch, stream: Stream) -> None:
        super().__init__(environment.logged, batch)
        self.simulated = environment.simulated.start(batch, stream)

    def observe(self, day: int, slot: int) -> Observation:
        logged = super().observe(day, slot)
        simulated = self.simulated.observe(day, slot).values
        return logged._replace(values=_merge_values(logged.values, simulated))

    def respond(self, situation: Situation, action: Array) -> Values:
        logged = super().respond(situation, action)
        return _merge_values(logged, self.simulated.respond(situation, action))

    def end_day(self, day: int) -> Values:
        return _merge_values(super().end_day(day), self.simulated.end_day(day))


def _merge_values(logged: Values, simulated: Values) -> Values:
    """Replace logged values by simulated ones, except where the logged value is NaN."""
    names = logged.keys() & simulated.keys()
    replaced = {name: np.where(np.isnan(logged[name]), np.nan, simulated[name]) for name in names}
    return {**logged, **replaced}

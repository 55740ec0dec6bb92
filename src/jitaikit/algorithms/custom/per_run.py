"""An adapter from a single-run Python class to the batched `Algorithm` interface."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np

from jitaikit.core.contracts import Algorithm, Batch, Day, Decision, Situation, Step, Values
from jitaikit.core.model.arms import add_reference_arm
from jitaikit.core.model.variables import is_internal_name
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.core.streams import Stream

Row = Mapping[str, Any]


class SingleRunLearner(Protocol):
    """A user's learner for one run.

    Its constructor receives its settings, and a NumPy generator if it has a parameter `rng`.
    """

    def decide(self, state: Row) -> tuple[float, float]:
        """Return the treatment probability and forecast advantage, or a list of each by arm."""

    def update(self, rows: Sequence[Row]) -> None:
        """Learn from the available, complete decisions with rewards new since the last update."""


@dataclass(frozen=True)
class PerRunAlgorithm(Algorithm):
    """An algorithm with one `SingleRunLearner` per participant and run, or per run if pooled."""

    factory: Callable[..., SingleRunLearner]
    pooled: bool = False
    arms: int | None = 2
    follows_schedule = True

    def start(self, batch: Batch, stream: Stream) -> _PerRunLearner:
        return _PerRunLearner(self, batch, stream)


class _PerRunLearner:
    """The single-run learners of a batch, keyed by (participant index, run index).

    The participant index of a pooled learner is 0. All learners share one generator, which is
    reseeded before every call so that `decide` has no effect on later draws.
    """

    def __init__(self, algorithm: PerRunAlgorithm, batch: Batch, stream: Stream) -> None:
        self.batch, self.is_pooled = batch, algorithm.pooled
        self.entry_days = batch.days_before_entry[:, 0].tolist()
        self.decision_keys = stream.keys.tolist()
        self.learner_stream = stream.with_run_keys() if self.is_pooled else stream
        factory = algorithm.factory
        has_rng = "rng" in inspect.signature(factory).parameters
        self.rng = np.random.default_rng(0) if has_rng else None
        self.learners = {}
        for learner_index, key in np.ndenumerate(self.learner_stream.keys):
            self._seed_generator(key, 0, 0)
            self.learners[learner_index] = factory(rng=self.rng) if has_rng else factory()
        self.night_values_by_day: dict[int, Values] = {}
        # By learner index, the rows that await the next scheduled update.
        self.pending_rows: dict[tuple[int, int], list[Row]] = defaultdict(list)

    def _seed_generator(self, key: int, day: int, slot: int) -> None:
        if self.rng:
            self.rng.bit_generator.state = np.random.PCG64([int(key), day, slot]).state

    def _build_rows(self, step: Situation | Step, values: Values) -> list[tuple[int, int, Row]]:
        """Return (participant index, run index, row) for each available decision without NaN."""
        names = [name for name in values if name != REWARD_DELAY and not is_internal_name(name)]
        table = np.empty((*self.batch.shape, len(names)))
        for column, name in enumerate(names):
            table[..., column] = values[name]
        participant_indices, run_indices = np.nonzero(
            step.available & ~np.isnan(table).any(axis=-1)
        )
        identifiers = [
            {"participant": name, "day": step.day - entry_day, "slot": step.slot}
            for name, entry_day in zip(self.batch.participants, self.entry_days, strict=True)
        ]
        rows = table[participant_indices, run_indices].tolist()
        return [
            (
                participant_index,
                run_index,
                MappingProxyType(
                    dict(zip(names, row, strict=True), **identifiers[participant_index])
                ),
            )
            for participant_index, run_index, row in zip(
                participant_indices.tolist(), run_indices.tolist(), rows, strict=True
            )
        ]

    def decide(self, situation: Situation) -> Decision:
        arm_count = self.batch.arms
        shape = (arm_count, *self.batch.shape) if arm_count > 2 else self.batch.shape
        # The first axis is (probability, advantage).
        decisions = np.full((2, *shape), np.nan)
        for participant_index, run_index, state in self._build_rows(situation, situation.values):
            key = self.decision_keys[participant_index][run_index]
            self._seed_generator(key, state["day"], situation.slot)
            learner = self.learners[0 if self.is_pooled else participant_index, run_index]
            decision = learner.decide(state)
            decisions[..., participant_index, run_index] = (
                add_reference_arm(*decision, arm_count) if arm_count > 2 else decision
            )
        return Decision(*decisions)

    def end_day(self, day: Day) -> None:
        self.night_values_by_day[day.number] = day.night
        for step in day.arrived:
            values = {**self.night_values_by_day[step.day], **step.values, "action": step.action}
            probabilities = np.broadcast_to(
                step.probability, (*step.probability.shape[:-2], *self.batch.shape)
            )
            for participant_index, run_index, row in self._build_rows(step, values):
                action_fields = {
                    "action": int(row["action"]),
                    "probability": probabilities[..., participant_index, run_index].tolist(),
                }
                row = MappingProxyType({**row, **action_fields})
                self.pending_rows[0 if self.is_pooled else participant_index, run_index].append(row)
        if day.updates:
            for learner_index, rows in self.pending_rows.items():
                self._seed_generator(self.learner_stream.keys[learner_index], day.number, 0)
                self.learners[learner_index].update(rows)
            self.pending_rows.clear()

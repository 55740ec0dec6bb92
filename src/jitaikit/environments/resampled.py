"""A log in which some variables are simulated from equations (Ghosh et al. 2024, algorithm 2)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from jitaikit.core.contracts import Batch, Observation, Situation, Values
from jitaikit.core.model.arms import build_arm_indicators
from jitaikit.core.model.equations import VariableModel
from jitaikit.core.model.terms import Node
from jitaikit.core.model.variables import Phase
from jitaikit.core.streams import Stream
from jitaikit.environments.logged import LoggedEnvironment, LoggedEpisode
from jitaikit.utils.arrays import Array, Mask

# Name of the value that accompanies a simulated outcome: its residual from its equation.
RESIDUAL = "*residual"


@dataclass(frozen=True)
class LogEquations:
    """Equations for some of a log's variables, with the log's residuals.

    `models` is in order of evaluation within the day. Every term is in an equation's `base`. A lag
    is treated as one of today's variables, named by its label.
    """

    models: Mapping[str, VariableModel]
    # The value imputed for each input that is sometimes missing.
    fill_values: Mapping[str, float] = field(default_factory=dict)
    # Bounds on the inputs that feed back into an equation, which prevent extrapolation.
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def select_participants(self, participant_indices: Sequence[int], day_count: int) -> Self:
        """Return the equations of a subset of participants, with `day_count` days of residuals."""
        models = {
            name: model.select_participants(participant_indices).map_arrays(
                lambda array: array[:day_count], "residuals", "fitted_means"
            )
            for name, model in self.models.items()
        }
        return replace(self, models=models)


@dataclass(frozen=True)
class ResampledEnvironment:
    """A logged environment whose variables in `equations` respond to the sampled actions.

    Missing values stay missing. Residuals keep their logged order, unless `block_length` is set:
    each run then resamples each participant's residuals by a circular block bootstrap, with blocks
    of that many decisions.
    """

    logged: LoggedEnvironment
    equations: LogEquations
    block_length: int | None = None

    def start(self, batch: Batch, stream: Stream) -> _Episode:
        return _Episode(self, batch, stream)


class _Episode(LoggedEpisode):
    def __init__(self, environment: ResampledEnvironment, batch: Batch, stream: Stream) -> None:
        super().__init__(environment.logged, batch)
        self.equations, self.variables = environment.equations, environment.logged.variables
        models, block_length = environment.equations.models, environment.block_length
        fixed_names = self.values.keys() - models.keys() - self.variables.derivations.keys()
        self.names_by_phase = {
            phase: [name for name in models if self.variables[name].phase is phase]
            for phase in Phase
        }
        arguments = (
            fixed_names,
            self._get_logged_value,
            batch.to_batch_rows,
            self.action[:, 0].shape,
        )
        self.predictors = {
            name: [equation.base.precompute(*arguments) for equation in model.equations]
            for name, model in models.items()
        }
        self.input_names = {
            node.name
            for by_slot in self.predictors.values()
            for predictor in by_slot
            for term in predictor.weights
            for node in term
        }
        # With residuals in logged order, all runs share the rounding draws, so that a decision has
        # one potential outcome per action.
        rounding_stream = stream if block_length else stream.with_participant_keys()
        self.rounding_streams = {name: rounding_stream.child("rounding", name) for name in models}
        self.noise = {name: self._build_noise(name, block_length, stream) for name in models}
        self.input_values: dict[Node, Array] = {}
        self.morning_values: Values = {}

    def _get_logged_value(self, node: Node) -> Array:
        """Return a node's logged values with NaN imputed, shape (clock days, batch rows, 1)."""
        values = self.values[node.name][:, max(node.slot - 1, 0)]
        return np.where(np.isnan(values), self.equations.fill_values.get(node.name, 0), values)

    def _build_noise(self, name: str, block_length: int | None, stream: Stream) -> _LoggedNoise:
        model, is_per_slot = self.equations.models[name], self.variables[name].phase.is_per_slot
        assert model.noise is not None
        noise = np.stack([self.align(component) for component in model.noise])
        if not block_length:
            return _LoggedNoise(noise)
        resample_mask = ~np.isnan(noise[0]) & (self.available if is_per_slot else True)
        length = block_length if is_per_slot else max(block_length // self.batch.slots, 1)
        return _BlockNoise(noise, resample_mask, length, stream.child("blocks", name))

    def observe(self, day: int, slot: int) -> Observation:
        return super().observe(day, slot)._replace(compute_dependent_values=self._simulate_features)

    def _simulate_features(self, situation: Situation) -> Values:
        """Simulate the variables that precede the decision, given the loop's derived features."""
        day, slot, values = situation.day, situation.slot, situation.values
        for name in self.input_names & values.keys():
            self._store_input(name, day, slot, values[name])
            if slot == 1:
                self._store_input(name, day, 0, values[name])
        if slot == 1:
            self.morning_values = self._simulate_phase(Phase.MORNING, day, 0)
        return {**self.morning_values, **self._simulate_phase(Phase.BEFORE, day, slot)}

    def respond(self, situation: Situation, action: Array) -> Values:
        indicators = build_arm_indicators(self.variables.action, action, self.batch.arms)
        for name, indicator in indicators.items():
            self.input_values[Node(name, situation.slot)] = indicator
        simulated = self._simulate_phase(Phase.AFTER, situation.day, situation.slot)
        return {**super().respond(situation, action), **simulated}

    def end_day(self, day: int) -> Values:
        return {**super().end_day(day), **self._simulate_phase(Phase.NIGHT, day, 0)}

    def _simulate_phase(self, phase: Phase, day: int, slot: int) -> dict[str, Array]:
        values, slot_index = {}, max(slot - 1, 0)
        for name in self.names_by_phase[phase]:
            mean = self.predictors[name][slot_index].evaluate(
                day - 1, self.input_values.__getitem__
            )
            draw_uniform = partial(self.rounding_streams[name].draw_uniform, day, slot)
            noise = self.noise[name].sample(day - 1, slot_index)
            model = self.equations.models[name]
            values[name] = model.sample_value(mean, noise, draw_uniform)
            if name == self.variables.outcome:
                values[RESIDUAL] = values[name] - mean if model.family.is_integer else noise[0]
            if name in self.input_names:
                self._store_input(name, day, slot, values[name])
        return values

    def _store_input(self, name: str, day: int, slot: int, value: Array) -> None:
        if name in self.equations.limits:
            value = value.clip(*self.equations.limits[name])
        if name in self.equations.fill_values:
            is_missing = np.isnan(value) | (~self.present[day - 1, slot - 1] if slot else False)
            value = np.where(is_missing, self.equations.fill_values[name], value)
        self.input_values[Node(name, slot)] = value


class _LoggedNoise:
    """`VariableModel.noise` in logged order, shape (1 or 2, days, slots or 1, batch rows, 1)."""

    def __init__(self, noise: Array) -> None:
        self.noise = noise

    def sample(self, day_index: int, slot_index: int) -> Array:
        return self.noise[:, day_index, slot_index]


class _BlockNoise(_LoggedNoise):
    """A circular block bootstrap of each participant's noise entries within `resample_mask`.

    Other entries stay as logged. `sample` advances the position in the block, so call it once per
    decision, in order.
    """

    def __init__(self, noise: Array, resample_mask: Mask, length: int, stream: Stream) -> None:
        super().__init__(noise)
        self.resample_mask, self.block_length, self.stream = resample_mask, length, stream
        row_count = resample_mask.shape[2]
        # The stable sort moves the entries to resample to the front, in time order.
        order = (~resample_mask).reshape(-1, row_count).T.argsort(axis=1, kind="stable")
        by_row = noise.reshape(len(noise), -1, row_count).swapaxes(1, 2)
        self.pool = np.take_along_axis(by_row, order[None], axis=2)
        self.pool_sizes = np.maximum(resample_mask.sum(axis=(0, 1)), 1)
        self.draw_counts = np.zeros_like(self.pool_sizes)
        self.indices = np.zeros(stream.keys.shape, dtype=np.intp)

    def sample(self, day_index: int, slot_index: int) -> Array:
        mask, sizes = self.resample_mask[day_index, slot_index], self.pool_sizes
        block_starts = (self.stream.draw_uniform(day_index, slot_index) * sizes).astype(np.intp)
        next_indices = np.where(
            self.draw_counts % self.block_length, (self.indices + 1) % sizes, block_starts
        )
        self.indices = np.where(mask, next_indices, self.indices)
        self.draw_counts = self.draw_counts + mask
        resampled = np.take_along_axis(self.pool, self.indices[None], axis=2)
        return np.where(mask, resampled, super().sample(day_index, slot_index))

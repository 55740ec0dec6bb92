"""An environment that simulates a testbed's equations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from jitaikit.causal.testbed import Testbed
from jitaikit.core.contracts import Batch, Observation, Situation, Values
from jitaikit.core.model.arms import build_arm_indicators
from jitaikit.core.model.equations import VariableModel
from jitaikit.core.model.terms import Node
from jitaikit.core.model.variables import Phase
from jitaikit.core.streams import Stream
from jitaikit.utils.arrays import Array, Mask

# Name of the night's value that holds the day's total reward, whether or not it was observed.
TRUE_REWARD = "*true reward"


class ValueSource(NamedTuple):
    """The testbed node that supplies an observed value, with an optional conversion."""

    node: Node
    convert: Callable[[Array], Array] | None = None
    # For a lag that the loop derives: supply it only while it refers to a day before day 1.
    is_initial_only: bool = False


@dataclass(frozen=True)
class TestbedEnvironment:
    """A testbed whose participants enter at `batch.entry`, and leave at dropout or `day_count`."""

    testbed: Testbed
    # Keyed by the name that the algorithm sees. Defaults to the observed variables and their lags.
    sources: Mapping[str, ValueSource] | None = None
    # Number of days per participant, if staggered entry makes the batch longer.
    day_count: int | None = None

    def start(self, batch: Batch, stream: Stream) -> _Episode:
        graph = self.testbed.graph
        nodes = [*(Node(name) for name in self.testbed.models), *graph.list_lagged_nodes()]
        sources = {
            node.label: ValueSource(node)
            for node in nodes
            if graph.variables[node.name].is_observed
        }
        sources = sources if self.sources is None else dict(self.sources)
        participation = _Participation(batch, self.day_count, self.testbed.dropout, stream)
        return _Episode(
            self.testbed.select_participants(batch.participants), sources, stream, participation
        )


class _Participation:
    """Each participant's entry and last day, for a weekly `dropout` probability."""

    def __init__(self, batch: Batch, day_count: int | None, dropout: float, stream: Stream) -> None:
        self.entry_days = batch.days_before_entry
        day_counts = np.full((1, 1), day_count or batch.days)
        if dropout:
            # Exponential time to dropout, with P(weeks > w) = (1 - dropout) ** w.
            weeks = np.log(stream.child("dropout").draw_uniform(0)) / np.log1p(-dropout)
            day_counts = np.minimum(day_counts, np.ceil(7 * weeks))
        self.last_days = self.entry_days + day_counts
        self.is_always_present = not (dropout or self.entry_days.any())

    def compute_present_mask(self, day: int) -> Mask:
        if self.is_always_present:
            return np.ones((1, 1), bool)
        return (self.entry_days < day) & (day <= self.last_days)


class _NoiseSampler:
    """A sampler of one variable's `VariableModel.noise`, within each participant.

    Sequential noise cycles through the recorded order and resamples only the missing entries.
    Otherwise every entry is resampled with replacement.
    """

    def __init__(
        self, model: VariableModel, testbed: Testbed, stream: Stream, entry_days: Array
    ) -> None:
        self.entry_days = entry_days[:, 0]
        assert model.noise is not None
        self.noise, self.is_by_slot, self.stream = model.noise, model.should_sample_by_slot, stream
        self.recorded_day_counts = testbed.recorded_day_counts
        self.is_sequential = testbed.noise == "sequential"
        self.rows = np.arange(len(testbed.participants))
        component_count, row_count = len(self.noise), len(self.rows)
        pools = (
            self.noise if self.is_by_slot else self.noise.reshape(component_count, -1, 1, row_count)
        )
        # argsort puts NaN last.
        ordered = np.nan_to_num(np.take_along_axis(pools, pools[:1].argsort(axis=1), axis=1))
        # Shape (pools, components, participants * entries); each participant's are contiguous.
        self.pools = ordered.transpose(2, 0, 3, 1).reshape(pools.shape[2], component_count, -1)
        self.offsets = self.rows[:, None] * pools.shape[1]
        self.pool_sizes = (~np.isnan(pools[0])).sum(axis=0)

    def sample(self, day: int, slot: int) -> Array:
        """Sample the noise at a clock day and slot, shape (1 or 2, participants, runs or 1)."""
        slot_index = max(slot - 1, 0)
        if not self.is_sequential:
            return self._resample(day, slot, slot_index)
        day_indices = (day - 1 - self.entry_days) % self.recorded_day_counts
        recorded = self.noise[:, day_indices, slot_index, self.rows, None]
        is_missing = np.isnan(recorded[0])
        if not is_missing.any():
            return recorded
        return np.where(is_missing, self._resample(day, slot, slot_index), recorded)

    def _resample(self, day: int, slot: int, slot_index: int) -> Array:
        pool_index = slot_index if self.is_by_slot else 0
        sizes = self.pool_sizes[pool_index][:, None]
        indices = (self.stream.draw_uniform(day, slot) * sizes).astype(np.intp)
        return self.pools[pool_index].take(indices + self.offsets, axis=1)


class _Episode:
    def __init__(
        self,
        testbed: Testbed,
        sources: dict[str, ValueSource],
        stream: Stream,
        participation: _Participation,
    ) -> None:
        self.testbed, self.graph = testbed, (graph := testbed.graph)
        self.participation, self.entry_days = participation, participation.entry_days

        def derive_stream(*purpose: str) -> Stream:
            """Key draws by participant day, so that they do not depend on the entry day."""
            return stream.child(*purpose).align_to_participant_days(self.entry_days)

        self.noise_streams = {name: derive_stream("noise", name) for name in testbed.models}
        self.rounding_streams = {name: derive_stream("rounding", name) for name in testbed.models}
        self.missing_streams = {name: derive_stream("missing", name) for name in testbed.models}
        self.availability_stream = derive_stream("availability")
        self.samplers = {
            name: _NoiseSampler(model, testbed, self.noise_streams[name], self.entry_days)
            for name, model in testbed.models.items()
            if model.residuals is not None
        }
        self.nodes_by_phase_slot: dict[tuple[Phase, int], list[Node]] = {}
        for node in graph.nodes:
            self.nodes_by_phase_slot.setdefault((graph.get_phase(node), node.slot), []).append(node)
        self.sources: dict[Phase, dict[str, ValueSource]] = {phase: {} for phase in Phase}
        self.lags = set(graph.list_lagged_nodes())
        for name, source in sources.items():
            node = source.node
            is_before = node.lag or graph.get_phase(node) is Phase.MORNING
            self.sources[Phase.BEFORE if is_before else graph.get_phase(node)][name] = source
            for lag in range(1, node.lag + 1):
                self.lags.update(today._replace(lag=lag) for today in graph.get_nodes(node.name))
        initial = {
            name: model.initial_values[:, None]
            for name, model in testbed.models.items()
            if model.initial_values is not None
        }
        # Equations read the true values. The algorithm sees the recorded ones, NaN where missing.
        self.true_values = {node: initial.get(node.name, np.zeros((1, 1))) for node in self.lags}
        self.recorded_values, self.initial_values = dict(self.true_values), dict(self.true_values)

    def observe(self, day: int, slot: int) -> Observation:
        if slot == 1:
            self.present = self.participation.compute_present_mask(day)
            self._simulate_phase(Phase.MORNING, day, 0)
        self._simulate_phase(Phase.BEFORE, day, slot)
        available = self.present
        if self.testbed.available_fraction is not None:
            probability = self.testbed.availability[slot - 1, :, None]
            available = available & (self.availability_stream.draw_uniform(day, slot) < probability)
        return Observation(self._observe_phase(Phase.BEFORE, day, slot), available, self.present)

    def respond(self, situation: Situation, action: Array) -> Values:
        indicators = build_arm_indicators(self.graph.action, action, len(self.graph.arms))
        for name, indicator in indicators.items():
            node = Node(name, situation.slot)
            self.true_values[node] = self.recorded_values[node] = indicator
        self._simulate_phase(Phase.AFTER, situation.day, situation.slot)
        return self._observe_phase(Phase.AFTER, situation.day, situation.slot)

    def end_day(self, day: int) -> Values:
        self._simulate_phase(Phase.NIGHT, day, 0)
        rewards = [self.true_values[node] for node in self.graph.get_nodes(self.graph.reward)]
        night = {
            **self._observe_phase(Phase.NIGHT, day, 0),
            TRUE_REWARD: sum(rewards[1:], rewards[0]) * self.present,
        }
        self.true_values, self.recorded_values = (
            {node: values[Node(node.name, node.slot, node.lag - 1)] for node in self.lags}
            for values in (self.true_values, self.recorded_values)
        )
        if (is_before_entry := day <= self.entry_days).any():
            for values in self.true_values, self.recorded_values:
                values |= {
                    node: np.where(is_before_entry, initial, values[node])
                    for node, initial in self.initial_values.items()
                }
        return night

    def _simulate_phase(self, phase: Phase, day: int, slot: int) -> None:
        for node in self.nodes_by_phase_slot.get((phase, slot), ()):
            name = node.name
            model, action = self.testbed.models[name], Node(self.graph.action, slot)
            equation = self.testbed.get_equation(node)
            mean = equation.evaluate_mean(self.true_values.__getitem__, action)
            noise = self.samplers[name].sample(day, slot) if name in self.samplers else None
            streams = self.noise_streams if noise is None else self.rounding_streams
            value = model.sample_value(mean, noise, partial(streams[name].draw_uniform, day, slot))
            self.true_values[node] = self.recorded_values[node] = value
            if model.missing_fraction is not None:
                uniform = self.missing_streams[name].draw_uniform(day, slot)
                is_missing = uniform < model.missing_fraction[:, None]
                self.recorded_values[node] = np.where(is_missing, np.nan, value)

    def _observe_phase(self, phase: Phase, day: int, slot: int) -> dict[str, Array]:
        """Return the recorded values of a phase's sources, NaN where a participant is absent."""
        observed, recorded = {}, self.recorded_values
        for name, (node, convert, is_initial_only) in self.sources[phase].items():
            mask = self.present
            if is_initial_only:
                mask = mask & (day - self.entry_days <= node.lag)
            if not is_initial_only or mask.any():
                key = node if node in recorded else Node(node.name, slot, node.lag)
                value = convert(recorded[key]) if convert else recorded[key]
                observed[name] = value if mask.all() else np.where(mask, value, np.nan)
        return observed

"""The policy shared by the graph learner and the planner.

It treats according to a first-order forecast of the advantage::

    advantage = sum over the action's children of effect(child) * gradient(child) - costs

Here gradient(child) is the derivative of the total reward over the horizon with respect to the
child. Arrays broadcast to (participants, runs).
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Annotated

import numpy as np
from pydantic import Field

from jitaikit.algorithms.base import Design, GraphRewardSettings
from jitaikit.algorithms.planning.budget import Budget
from jitaikit.algorithms.planning.model import (
    SMOOTHING_FACTOR,
    UNAVAILABLE,
    Effect,
    PlanningModel,
    compute_reward_gradients,
)
from jitaikit.core.contracts import Batch, Day, Decision, Situation, Step
from jitaikit.core.model.terms import Node, NodeLookup
from jitaikit.core.streams import Stream
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import ProbabilityBounds

_MISSING = np.full((1, 1), np.nan)
HorizonDays = Annotated[int, Field(ge=1, le=365)]


class PlanningAlgorithm(GraphRewardSettings):
    """Base class for the settings of algorithms that plan with a `PlanningModel`."""

    clip: ProbabilityBounds = (0.0, 1.0)
    # Maximum number of treatments in a day. It overrides the lower bound of `clip`.
    daily_cap: int | None = Field(None, ge=1)
    # The graph's maximum lag is added, so that the horizon covers every edge.
    horizon_days: HorizonDays

    @abstractmethod
    def build_model(self, design: Design, batch: Batch) -> PlanningModel: ...

    @abstractmethod
    def compute_probability(
        self, advantage: Effect, treated_yesterday: Array, participant_day: Array
    ) -> Array:
        """Compute the treatment probability, before `clip` and `daily_cap` apply.

        `treated_yesterday` is the fraction of yesterday's allowed treatments that were given.
        """

    def get_next_horizon(self, day: int, horizon: int, batch: Batch) -> int | None:
        """Return the horizon of the gradients to compute after `day`, or None not to replan."""
        return horizon

    def start(self, design: Design, batch: Batch, stream: Stream) -> _Policy:
        return _Policy(self, design, batch)


class _Imputer:
    """A cached `NodeLookup` for one day, which forecasts missing and unobserved values.

    A node for which `is_past` is false takes its moving average.
    """

    def __init__(
        self, policy: _Policy, get_recorded: NodeLookup, is_past: Callable[[Node], bool]
    ) -> None:
        self.policy, self.get_recorded, self.is_past = policy, get_recorded, is_past
        self.cache: dict[Node, Array] = {}
        self.next_index = 0

    def __call__(self, node: Node) -> Array:
        if node not in self.cache:
            value = self.get_recorded(node) if self.is_past(node) else self.policy.averages[node]
            if (is_missing := np.isnan(value)).any():
                value = np.where(is_missing, self._impute(node), value)
            self.cache[node] = value
        return self.cache[node]

    def _impute(self, node: Node) -> Array:
        policy = self.policy
        if node.lag:
            return policy.lagged_values[node]
        # Caching earlier nodes first bounds the recursion depth on a chain of missing values.
        while self.next_index < policy.node_indices[node]:
            self(policy.nodes[self.next_index])
            self.next_index += 1
        return policy.model.forecast(node, self)


class _Policy:
    """The `Learner` of a `PlanningAlgorithm`."""

    def __init__(self, settings: PlanningAlgorithm, design: Design, batch: Batch) -> None:
        self.model = model = settings.build_model(design, batch)
        self.settings, self.batch, self.graph = settings, batch, model.graph
        self.variables = design.variables
        self.required_variables = {node.name for node in model.parents}
        self.nodes = list(model.parents)
        self.node_indices = {node: index for index, node in enumerate(self.nodes)}
        # Slot -> (action, child) edges. The action's lag is relative to the child's day.
        self.action_edges: dict[int, list[tuple[Node, Node]]] = {}
        self.lagged_values: dict[Node, Array] = {}
        for child, parents in model.parents.items():
            for parent in parents:
                if parent.name == self.graph.action:
                    self.action_edges.setdefault(parent.slot, []).append((parent, child))
                for lag in range(1, parent.lag + 1):
                    self.lagged_values[parent._replace(lag=lag)] = self._get_initial_value(parent)
        # Each node's exponential moving average over days.
        self.averages: dict[Node, Array] = {}
        for node in self.nodes:
            self.averages[node] = (
                np.full((1, 1), 0.5)
                if node.name == self.graph.action
                else model.forecast(node, self._get_average)
            )
        cap = settings.daily_cap
        self.budget = Budget(cap, batch.slots, batch.shape) if cap and cap < batch.slots else None
        self.treated_yesterday = np.full((1, 1), 0.5)
        self.reward_gradients: list[Mapping[Node, Array]] = []
        self._plan(0)

    def decide(self, situation: Situation) -> Decision:
        settings, graph, slot = self.settings, self.graph, situation.slot
        now = graph.get_time_key(Node(graph.action, slot))
        get_value = _Imputer(
            self,
            lambda node: self._get_recorded(situation, node),
            lambda node: (
                node.slot <= slot if node.name == UNAVAILABLE else graph.get_time_key(node) < now
            ),
        )
        advantage, variance, variance_reduction = np.zeros((3, *self.batch.shape))
        for action, child in self.action_edges.get(slot, ()):
            if action.lag < len(self.reward_gradients):
                gradient = self.reward_gradients[action.lag][child]
                effect = self.model.compute_effect(action, child, get_value)
                advantage += gradient * effect.mean
                variance += gradient**2 * effect.variance
                variance_reduction += gradient**2 * effect.variance_reduction
        advantage -= self.variables.compute_cost(situation.values)
        if self.budget:
            treated_count = sum((step.action for step in situation.earlier), np.zeros((1, 1)))
            advantage -= self.budget.get_cost(slot, treated_count)
        probability = settings.compute_probability(
            Effect(advantage, variance, variance_reduction),
            self.treated_yesterday,
            self.batch.get_participant_day(situation.day),
        ).clip(*settings.clip)
        if self.budget:
            probability *= treated_count < self.budget.cap
        return Decision(probability, advantage)

    def end_day(self, day: Day) -> None:
        imputer = _Imputer(self, lambda node: self._get_recorded(day, node), lambda node: True)
        values = {node: imputer(node) for node in self.nodes}
        shifted = {node: imputer(node._replace(lag=node.lag - 1)) for node in self.lagged_values}
        self.model.update(day, imputer.get_recorded, imputer)
        self.lagged_values = shifted
        weight = SMOOTHING_FACTOR * _compute_present_mask(day)
        for node, value in values.items():
            self.averages[node] = self.averages[node] + weight * (value - self.averages[node])
        allowed_count = sum((step.available for step in day.steps), np.zeros((1, 1)))
        if self.budget:
            self.budget.end_day(day.steps)
            allowed_count = np.minimum(allowed_count, self.budget.cap)
        treated_count = sum(step.action for step in day.steps)
        self.treated_yesterday = np.where(
            allowed_count > 0, treated_count / np.maximum(allowed_count, 1), self.treated_yesterday
        )
        if day.updates:
            self._plan(day.number)

    def _plan(self, day: int) -> None:
        max_horizon = self.settings.horizon_days + self.graph.max_lag
        if horizon := self.settings.get_next_horizon(day, max_horizon, self.batch):
            self.reward_gradients = compute_reward_gradients(
                self.model.compute_slopes(self._get_average), self.graph.reward, horizon
            )

    def _get_initial_value(self, node: Node) -> Array:
        if node.name == self.graph.action:
            return np.zeros((1, 1))
        return self.model.get_initial_value(node)

    def _get_average(self, node: Node) -> Array:
        """Return the moving average of `node` or, if it has a lag, its actual value."""
        return self.lagged_values[node] if node.lag else self.averages.get(node, np.zeros((1, 1)))

    def _get_recorded(self, source: Situation | Day, node: Node) -> Array:
        """Return the value of `node`, with NaN if it is unobserved or the participant absent."""
        steps = _get_steps(source)
        if node.name == UNAVAILABLE:
            return 1.0 - steps[node.slot - 1].available
        if not self.graph.variables[node.name].is_observed:
            return _MISSING
        value = source.get_value(node)
        if node.name == self.graph.action:
            return value
        is_present = (
            steps[node.slot - 1].present
            if node.slot and not node.lag
            else _compute_present_mask(source)
        )
        return value if is_present.all() else np.where(is_present, value, np.nan)


def _get_steps(source: Situation | Day) -> Sequence[Step | Situation]:
    """Return the day's decision points, up to and including the current one."""
    return source.steps if isinstance(source, Day) else [*source.earlier, source]


def _compute_present_mask(source: Situation | Day) -> Array:
    return reduce(np.logical_or, (step.present for step in _get_steps(source)))

"""An oracle that plans with a testbed's true equations, as a benchmark for learners."""

from typing import NamedTuple

import numpy as np

from jitaikit.algorithms.base import Design
from jitaikit.algorithms.planning.model import (
    SMOOTHING_FACTOR,
    Effect,
    PlanningModel,
    Slopes,
    get_ancestor_subgraph,
)
from jitaikit.algorithms.planning.policy import HorizonDays, PlanningAlgorithm
from jitaikit.causal.testbed import Testbed
from jitaikit.core.contracts import Batch, Day
from jitaikit.core.model.equations import LinearPredictor
from jitaikit.core.model.terms import Node, NodeLookup
from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array

# The true slopes drift only with the policy, so reward gradients stay accurate for several days.
_REPLAN_INTERVAL_DAYS = 4


class Planner(PlanningAlgorithm):
    """Settings of the `planner` algorithm, which treats when the advantage is positive.

    It knows the true equations and the trial's length, but not the values of unobserved variables
    or future noise.
    """

    horizon_days: HorizonDays = 60

    def build_model(self, design: Design, batch: Batch) -> PlanningModel:
        if design.testbed is None:
            raise InputError("It needs a testbed's true equations, so it runs only on testbeds.")
        return _TrueEquations(design.testbed.select_participants(batch.participants))

    def compute_probability(
        self, advantage: Effect, treated_yesterday: Array, participant_day: Array
    ) -> Array:
        return (advantage.mean > 0).astype(float)

    def get_next_horizon(self, day: int, horizon: int, batch: Batch) -> int | None:
        remaining_days = batch.days - day
        if day % _REPLAN_INTERVAL_DAYS and remaining_days > horizon // 4:
            return None
        return min(remaining_days, horizon)


def _compute_derivative(predictor: LinearPredictor, node: Node) -> LinearPredictor:
    """Differentiate `predictor` with respect to `node`, by the product rule."""
    cofactors = [
        (term[:index] + term[index + 1 :], row)
        for row, term in enumerate(predictor.terms)
        for index, factor in enumerate(term)
        if factor == node
    ]
    return LinearPredictor(
        tuple(term for term, _ in cofactors), predictor.coefficients[[row for _, row in cofactors]]
    )


class _Derivative(NamedTuple):
    """The partial derivatives of an equation's two predictors with respect to one parent."""

    base: LinearPredictor
    effect: LinearPredictor


class _TrueEquations(PlanningModel):
    def __init__(self, testbed: Testbed) -> None:
        self.testbed, self.graph, self.action = testbed, testbed.graph, testbed.graph.action
        self.derivatives = {node: self._build_derivatives(node) for node in testbed.graph.nodes}
        self.parents = get_ancestor_subgraph(testbed.graph.reward, self.derivatives)
        # Exponential moving averages of the derivatives at the realised values.
        self.average_slopes: dict[Node, dict[Node, Array]] = {}

    def get_initial_value(self, node: Node) -> Array:
        values = self.testbed.models[node.name].initial_values
        return np.zeros((1, 1)) if values is None else values[:, None]

    def forecast(self, node: Node, get_value: NodeLookup) -> Array:
        equation = self.testbed.get_equation(node)
        mean = equation.evaluate_mean(get_value, Node(self.action, node.slot))
        return mean.clip(*self.testbed.models[node.name].bounds)

    def compute_effect(self, action: Node, child: Node, get_value: NodeLookup) -> Effect:
        if action.lag:
            return Effect(self.average_slopes[child][action])
        return Effect(self._evaluate_slope(action, child, get_value))

    def compute_slopes(self, get_average: NodeLookup) -> Slopes:
        self.average_slopes = self.average_slopes or self._evaluate_slopes(get_average)
        return {
            child: {parent: slope for parent, slope in slopes.items() if parent.name != self.action}
            for child, slopes in self.average_slopes.items()
        }

    def update(self, day: Day, get_recorded: NodeLookup, get_imputed: NodeLookup) -> None:
        for child, slopes in self._evaluate_slopes(get_imputed).items():
            averages = self.average_slopes[child]
            for parent, slope in slopes.items():
                averages[parent] = averages[parent] + SMOOTHING_FACTOR * (slope - averages[parent])

    def _build_derivatives(self, node: Node) -> dict[Node, _Derivative]:
        if node.name == self.action:
            return {}
        equation = self.testbed.get_equation(node)
        base, effect = equation.base, equation.effect
        parents = [factor for term in base.terms + effect.terms for factor in term]
        parents += [Node(self.action, node.slot)] * bool(effect.terms)
        return {
            parent: _Derivative(
                _compute_derivative(base, parent), _compute_derivative(effect, parent)
            )
            for parent in dict.fromkeys(parents)
        }

    def _evaluate_slope(self, parent: Node, child: Node, get_value: NodeLookup) -> Array:
        """Evaluate d(child) / d(parent), ignoring the child's bounds."""
        action, equation = Node(self.action, child.slot), self.testbed.get_equation(child)
        base, effect = self.derivatives[child][parent]
        slope = base.evaluate(get_value)
        if parent == action:
            return slope + equation.evaluate_effect(get_value)
        if effect.terms:
            is_unclipped = (
                equation.effect.evaluate(get_value) > 0 if equation.should_clip_effect else 1
            )
            return slope + get_value(action) * is_unclipped * effect.evaluate(get_value)
        return slope

    def _evaluate_slopes(self, get_value: NodeLookup) -> dict[Node, dict[Node, Array]]:
        """Evaluate the slope of every edge, except those from same-day actions."""
        slopes = {}
        for child, all_parents in self.parents.items():
            parents = [parent for parent in all_parents if parent.lag or parent.name != self.action]
            # The derivative is 0 where the child is clipped to a bound.
            is_interior = self._is_interior(child, get_value) if parents else 1
            slopes[child] = {
                parent: is_interior * self._evaluate_slope(parent, child, get_value)
                for parent in parents
            }
        return slopes

    def _is_interior(self, node: Node, get_value: NodeLookup) -> Array:
        model = self.testbed.models[node.name]
        value = self.forecast(node, get_value) if model.family.is_integer else get_value(node)
        low, high = model.bounds
        return (low < value) & (value < high)

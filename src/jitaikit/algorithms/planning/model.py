"""The interface between planning and a set of structural equations, and the reward gradients."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from jitaikit.causal.graph import Graph
from jitaikit.core.contracts import Day
from jitaikit.core.model.terms import Node, NodeLookup
from jitaikit.utils.arrays import Array

# Each node of a day, in time order -> its parents.
Parents = Mapping[Node, Collection[Node]]
# Each node of a day, in time order -> each parent other than the action -> partial derivative.
Slopes = Mapping[Node, Mapping[Node, Array]]

# Weight of the latest day in the exponential moving averages that track the current policy.
SMOOTHING_FACTOR = 0.1
# Name of the indicator that is 1 at unavailable slots. It is not a valid name in a graph.
UNAVAILABLE = "*unavailable"


class Effect(NamedTuple):
    """The effect of treatment on a variable or on the total reward, with its uncertainty."""

    mean: Array
    variance: Array | float = 0.0
    # Expected decrease in `variance` from one decision that differs from yesterday's.
    variance_reduction: Array | float = 0.0


class PlanningModel(ABC):
    """Structural equations for every run of a batch. Arrays broadcast to (participants, runs)."""

    graph: Graph
    # Restricted to the reward and its ancestors.
    parents: Parents

    @abstractmethod
    def get_initial_value(self, node: Node) -> Array:
        """Return the value of `node` before the first day, or NaN if it is unknown."""

    @abstractmethod
    def forecast(self, node: Node, get_value: NodeLookup) -> Array:
        """Compute the conditional mean of `node` given its parents."""

    @abstractmethod
    def compute_effect(self, action: Node, child: Node, get_value: NodeLookup) -> Effect:
        """Compute the direct effect of `action` on one of its children."""

    @abstractmethod
    def compute_slopes(self, get_average: NodeLookup) -> Slopes:
        """Compute the partial derivatives, given each node's average under the current policy."""

    @abstractmethod
    def update(self, day: Day, get_recorded: NodeLookup, get_imputed: NodeLookup) -> None:
        """Learn from `day`. Values that are NaN in `get_recorded` are imputed in `get_imputed`."""


def get_ancestor_subgraph(name: str, parents: Parents) -> Parents:
    """Restrict `parents` to the nodes of variable `name` and their ancestors at any lag."""
    ancestors = {node for node in parents if node.name == name}
    stack = list(ancestors)
    while stack:
        unvisited = {parent._replace(lag=0) for parent in parents[stack.pop()]} - ancestors
        ancestors |= unvisited
        stack += unvisited
    return {node: node_parents for node, node_parents in parents.items() if node in ancestors}


def compute_reward_gradients(
    slopes: Slopes, reward: str, horizon: int
) -> list[Mapping[Node, Array]]:
    """Compute the derivative of the total reward over `horizon` days with respect to each node.

    The manual calls this derivative the node's price. In reverse time order::

        gradient(node) = [node is the reward] + sum over children of slope * gradient(child)

    The result has one mapping per day, today first. Its arrays broadcast to (participants, runs).
    """
    children: dict[Node, list[tuple[Node, int, Array]]] = {node: [] for node in reversed([*slopes])}
    for child, parent_slopes in slopes.items():
        for parent, slope in parent_slopes.items():
            children[parent._replace(lag=0)].append((child, parent.lag, slope))
    gradients: list[Mapping[Node, Array]] = []
    indicator = np.zeros((1, 1)), np.ones((1, 1))
    for _ in range(horizon):
        today: dict[Node, Array] = {}
        gradients.insert(0, today)
        for node, edges in children.items():
            gradient = indicator[node.name == reward]
            for child, lag, slope in edges:
                if lag < len(gradients):
                    gradient = gradient + slope * gradients[lag][child]
            today[node] = gradient
    return gradients

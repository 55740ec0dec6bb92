"""The total effect of treatment through all paths of a fitted graph, with its uncertainty."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jitaikit.causal.testbed import Testbed
from jitaikit.core.contracts import Batch
from jitaikit.core.loop import simulate_days
from jitaikit.core.model.equations import Equation, VariableModel
from jitaikit.core.model.terms import Node
from jitaikit.environments.testbed import TRUE_REWARD, TestbedEnvironment
from jitaikit.testbeds.fitting.rescaling import rescale_testbed
from jitaikit.testbeds.graph_equations import build_equation, get_modelled_nodes
from jitaikit.testbeds.prespecified_actions import PrespecifiedActions
from jitaikit.utils.arrays import Array


class TotalEffect(NamedTuple):
    """The gain in reward per day from treating whenever available rather than never.

    It applies to a participant with the population's mean coefficients and availability, and is
    averaged over the length of the log.

    Attributes
    ----------
    estimate : float
        Median over the draws of the population coefficients.
    low, high : float
        Bounds of the 95% interval: the 2.5% and 97.5% quantiles over the draws.
    """

    estimate: float
    low: float
    high: float


def estimate_total_effect(
    testbed: Testbed, draws: Mapping[Node, Array], day_count: int, arm: int
) -> TotalEffect:
    """Estimate an arm's total effect by noise-free simulation, with one participant per draw.

    Parameters
    ----------
    testbed : Testbed
        Fitted testbed, in the log's units.
    draws : mapping of Node to ndarray, shape (terms, draws)
        Draws of the population's standardised mean coefficients.
    day_count : int
        Number of days to average over.
    arm : int
        Index of the arm to compare with the reference.

    Returns
    -------
    TotalEffect
        The effect, in the reward's units.
    """
    standardised = rescale_testbed(testbed, testbed.scales)
    draw_count = next(iter(draws.values())).shape[1]
    graph, models, availability = testbed.graph, {}, testbed.availability.mean(axis=1)

    def build_mean_equation(node: Node) -> Equation:
        # Each action term is weighted by the probability that its slot is available.
        action_slot_indices = (
            [factor.slot - 1 for factor in term if graph.is_action(factor)]
            for term in graph.build_terms(node)
        )
        weights = [[availability[indices].prod()] for indices in action_slot_indices]
        return build_equation(graph, node, draws[node] * weights)

    for name, nodes in get_modelled_nodes(graph).items():
        model = standardised.models[name]
        assert model.initial_values is not None
        # With no family and no residuals, an integer variable is propagated as its mean.
        models[name] = VariableModel(
            tuple(map(build_mean_equation, nodes)),
            limits=model.bounds,
            initial_values=np.full(draw_count, model.initial_values.mean()),
        )
    batch = Batch(tuple(map(str, range(draw_count))), range(1), day_count, graph.slots)
    mean_testbed = Testbed(graph, batch.participants, models, np.ones(draw_count))
    environment = TestbedEnvironment(mean_testbed)

    def simulate_mean_reward(action: int) -> Array:
        algorithm = PrespecifiedActions(np.full((day_count, graph.slots, 1), action), graph.arms)
        days = simulate_days(environment, algorithm, batch, [0])
        return np.mean([day.night[TRUE_REWARD] for day in days], axis=0)

    _, reward_scale = testbed.scales.get(graph.reward, (0.0, 1.0))
    gains = (simulate_mean_reward(arm) - simulate_mean_reward(0)) * reward_scale
    return TotalEffect(*np.quantile(gains, [0.5, 0.025, 0.975]).tolist())

"""Generation of a synthetic testbed from a causal graph alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from math import prod

import numpy as np

from jitaikit.causal.graph import Graph
from jitaikit.causal.testbed import Testbed
from jitaikit.core.model.equations import VariableModel
from jitaikit.core.model.terms import Node
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError
from jitaikit.stats.families import BINARY, NORMAL
from jitaikit.testbeds.feedback import Coefficients, compute_persistence, stabilise_coefficients
from jitaikit.testbeds.graph_equations import build_equation, get_modelled_nodes
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array

# For edges without a `beta`: the action's effect, and the sum of a variable's other coefficients.
DEFAULT_ACTION_EFFECT, DEFAULT_COEFFICIENT_SUM = 0.5, 0.6
# Standard deviations of a coefficient between participants, and of moderation, relative to the
# effect size.
RELATIVE_BETWEEN_SD, RELATIVE_MODERATION_SD = 0.3, 0.5
# Residual SD of a variable that has parents, and the bound on a normal variable's absolute value.
NOISE_SD, MAX_ABSOLUTE_VALUE = 0.5, 10.0
# Days of residuals per participant.
RECORDED_DAY_COUNT = 200
# Untreated mean of a count variable.
DEFAULT_COUNT_MEAN = 3.0
# A graph is rejected if its mean coefficients have a higher persistence.
MAX_SYNTHETIC_PERSISTENCE = 0.995


def check_population_size(graph: Graph, participant_count: int) -> None:
    """Raise `InputError` unless `participant_count` is positive and its residuals fit the limit."""
    max_count = limits.MAX_DECISION_POINTS // (RECORDED_DAY_COUNT * len(graph.nodes))
    limits.check_count("The participants", participant_count, max_count)


def generate_residuals(stream: Stream, equation_count: int, sd: float) -> Array:
    """Generate normal residuals of shape (`RECORDED_DAY_COUNT`, equations, participants).

    Each participant's residuals have a sample mean of exactly 0 and an SD of exactly `sd`.
    """
    draws = stream.normals(RECORDED_DAY_COUNT * equation_count, 0)[..., 0]
    residuals = sd * (draws - draws.mean(axis=0)) / draws.std(axis=0)
    return residuals.reshape(RECORDED_DAY_COUNT, equation_count, -1)


def build_synthetic_testbed(
    graph: Graph, participants: tuple[str, ...], models: Mapping[str, VariableModel], origin: str
) -> Testbed:
    """Build the testbed of generated `models`. Its description includes the phrase `origin`."""
    return Testbed(
        graph,
        participants,
        models,
        np.full(len(participants), RECORDED_DAY_COUNT),
        noise="random",
        description=f"A synthetic population of {len(participants)}, {origin}. "
        "Its effects are assumed, not measured.",
    )


def synthetic_testbed(graph: Graph, participants: int = 40, seed: int = 0) -> Testbed:
    """Generate a testbed of synthetic participants from a causal graph.

    Each participant's coefficients are drawn around the `beta` of each edge, or around a default
    with the edge's `sign` (see "Synthetic testbeds" in ``docs/graphs.md``). If a participant's
    feedback between days would persist much longer than that of the mean coefficients, their
    slopes are shrunk towards the mean.

    Parameters
    ----------
    graph : Graph
        Causal graph from `read_graph` or `parse_graph`.
    participants : int, default 40
        Number of participants. They are named "1", "2" and so on.
    seed : int, default 0
        Seed for the coefficients and residuals.

    Returns
    -------
    Testbed
        The testbed, with random noise. Its effects are assumed, not measured.

    Raises
    ------
    InputError
        If `participants` is not a positive integer or is too large for the graph, or if the
        graph's `beta` values make the feedback between days unstable.
    """
    check_population_size(graph, participants)
    participant_ids = tuple(str(number) for number in range(1, participants + 1))
    stream = Stream.from_labels([seed, "synthetic testbed"], participant_ids, range(1))
    nodes_by_name = get_modelled_nodes(graph)
    means, draws = {}, {}
    for node in chain(*nodes_by_name.values()):
        mean, sd = _compute_term_moments(graph, node)
        # The labels omit slots, so that a participant has the same draw at every slot.
        term_streams = (
            stream.child(node.name, *(factor.name for factor in term))
            for term in graph.build_terms(node)
        )
        z = np.array([term_stream.normals(1, 0).ravel() for term_stream in term_streams])
        means[node], draws[node] = mean, mean + sd * z.clip(-2, 2)
    if (persistence := compute_persistence(graph, means).item()) > MAX_SYNTHETIC_PERSISTENCE:
        raise InputError(
            f"With the graph's `beta`s, a disturbance is multiplied by {persistence:.3g} each day; "
            f"the maximum for stable feedback is {MAX_SYNTHETIC_PERSISTENCE}. Reduce the `beta`s "
            "on the feedback loop."
        )
    coefficients, _ = stabilise_coefficients(graph, draws, means, (1 + persistence) / 2)
    models = {
        name: _build_model(graph, nodes, coefficients, stream.child("noise of", name))
        for name, nodes in nodes_by_name.items()
    }
    return build_synthetic_testbed(graph, participant_ids, models, "drawn from the graph alone")


def _build_model(
    graph: Graph, nodes: Sequence[Node], coefficients: Coefficients, stream: Stream
) -> VariableModel:
    equations, family = [], graph.variables[nodes[0].name].family or NORMAL
    for node in nodes:
        terms, rows = graph.build_terms(node), coefficients[node].copy()
        for index, (first_factor, *moderator) in enumerate(terms[1:], 1):
            # Centre a count or bounded moderator, so that `beta` is the effect at its mean.
            if moderator and graph.variables[moderator[0].name].family != BINARY:
                main_effect_index = terms.index((first_factor,))
                rows[main_effect_index] -= rows[index] * _get_baseline_mean(graph, *moderator)
        if family.is_integer:
            # The intercept cancels the parents' mean contribution, to preserve the baseline mean.
            term_means = [
                prod(_get_baseline_mean(graph, factor) for factor in term) for term in terms[1:]
            ]
            rows[0] = _get_baseline_mean(graph, node) - term_means @ rows[1:]
        action_edge = graph.edges[node].get(Node(graph.action, node.slot))
        should_clip_effect = action_edge is not None and action_edge.sign > 0
        equations.append(build_equation(graph, node, rows, should_clip_effect))
    if family.is_integer:
        initial_values = np.full(len(stream.keys), np.floor(_get_baseline_mean(graph, nodes[0])))
        return VariableModel(tuple(equations), initial_values=initial_values, family=family)
    residuals = generate_residuals(
        stream, len(nodes), NOISE_SD if any(map(graph.get_parents, nodes)) else 1.0
    )
    return VariableModel(
        tuple(equations), residuals, limits=(-MAX_ABSOLUTE_VALUE, MAX_ABSOLUTE_VALUE)
    )


def _get_baseline_mean(graph: Graph, node: Node) -> float:
    """Return a node's mean without treatment, which is 0 unless it is an integer variable."""
    family = graph.variables[graph.as_action(node).name].family or NORMAL
    if graph.is_action(node) or not family.is_integer:
        return 0.0
    if (base_rate := graph.variables[node.name].base_rate) is not None:
        return base_rate
    return DEFAULT_COUNT_MEAN if family.high == np.inf else (family.low + family.high) / 2


def _compute_parent_moments(graph: Graph, node: Node) -> dict[Node, tuple[float, float]]:
    """Compute the mean and the between-participant SD of each parent's coefficient."""
    node_counts = Counter(parent.name for parent in graph.get_parents(node))
    covariate_count = len(node_counts.keys() - {graph.action})
    is_binary = graph.variables[node.name].family == BINARY
    moments = {}
    for parent, (sign, beta) in graph.edges[node].items():
        if beta is None:
            is_action = parent.name == graph.action
            size = DEFAULT_ACTION_EFFECT if is_action else DEFAULT_COEFFICIENT_SUM / covariate_count
            size /= node_counts[parent.name] * (4 if is_binary else 1)
            is_autoregressive = parent.name == node.name
            beta = size * (sign or (1 if is_autoregressive else 0))
            moments[parent] = beta, size * (RELATIVE_BETWEEN_SD if beta else 0.8)
        else:
            moments[parent] = beta, RELATIVE_BETWEEN_SD * abs(beta)
    return moments


def _compute_term_moments(graph: Graph, node: Node) -> tuple[Array, Array]:
    """Compute the mean and the SD of each term's coefficient, both of shape (terms, 1)."""
    parent_moments, rows = _compute_parent_moments(graph, node), [(0.0, 0.0)]
    for first_factor, *moderator in graph.build_terms(node)[1:]:
        parent = graph.as_action(first_factor)
        mean, sd = parent_moments[parent]
        if moderator:
            # Moderation could reverse a declared sign, unless the effect is clipped at 0.
            sign = graph.get_edge_sign(parent, node)
            is_moderated = not sign or (sign > 0 and parent.slot == node.slot)
            moderator_count = len(graph.get_moderators(parent, node))
            moderation_sd = RELATIVE_MODERATION_SD * max(abs(mean), sd) / moderator_count**0.5
            mean, sd = 0.0, moderation_sd if is_moderated else 0.0
        rows.append((mean, sd))
    moments = np.array(rows)
    return moments[:, :1], moments[:, 1:]

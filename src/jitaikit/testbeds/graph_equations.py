"""The equations that a graph implies, shared by synthetic and fitted testbeds."""

import numpy as np

from jitaikit.causal.graph import Graph
from jitaikit.core.model.equations import Equation, LinearPredictor
from jitaikit.core.model.terms import Node
from jitaikit.utils.arrays import Array


def get_modelled_nodes(graph: Graph) -> dict[str, list[Node]]:
    """Return the nodes of every variable except the action, keyed by variable name."""
    names = dict.fromkeys(node.name for node in graph.nodes if node.name != graph.action)
    return {name: graph.get_nodes(name) for name in names}


def build_equation(
    graph: Graph, node: Node, coefficients: Array, should_clip_effect: bool = False
) -> Equation:
    """Build a node's equation, in which terms with its own slot's action form the effect.

    `coefficients` has shape (terms, participants), in the order of `graph.build_terms(node)`.
    """
    terms, action = graph.build_terms(node), Node(graph.action, node.slot)
    effect_mask = np.array([action in term for term in terms])
    base = LinearPredictor(
        tuple(term for term in terms if action not in term), coefficients[~effect_mask]
    )
    if not effect_mask.any():
        return Equation(base)
    effect = LinearPredictor(
        tuple(term[1:] for term in terms if action in term), coefficients[effect_mask]
    )
    return Equation(base, effect, should_clip_effect)

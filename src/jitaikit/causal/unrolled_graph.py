"""A graph unrolled over a finite range of days, for NetworkX and dagitty."""

from collections.abc import Mapping
from itertools import groupby

import networkx as nx

from jitaikit.causal.graph import Graph
from jitaikit.causal.paths import GraphPath, Timeline
from jitaikit.causal.states import States, find_witness_paths
from jitaikit.core.model.terms import Node

# A sink node that represents all future rewards and states.
_FUTURE = "future"


def _build_unrolled_network(timeline: Timeline, days: range) -> nx.DiGraph:
    """Build the subgraph induced by `days` (today is 0), with timeline indices as its nodes."""
    indices = range(days.start * timeline.day_node_count, days.stop * timeline.day_node_count)
    network = nx.DiGraph()
    network.add_nodes_from(indices)
    network.add_edges_from(
        (parent, child)
        for child in indices
        for parent in timeline.get_parents(child)
        if parent in indices
    )
    return network


def find_unseparated_slots(graph: Graph, states: States) -> list[int]:
    """Find the slots whose state fails the d-separation test of NetworkX.

    A slot passes if its state and action d-separate the rest of the observed history from all
    future rewards and states.
    """
    timeline = Timeline(graph)
    period = timeline.day_node_count
    max_lag = max([graph.max_lag, *(node.lag for state in states for node in state)])
    network = _build_unrolled_network(timeline, range(-max_lag - 1, graph.max_lag + 2))
    targets = {
        *timeline.get_reward_indices(),
        *(timeline.get_index(node) % period for state in states for node in state),
    }
    network.add_edges_from([(index, _FUTURE) for index in network if index % period in targets])
    ancestors = nx.ancestors(network, _FUTURE)
    past, first_index, unseparated_slots = nx.DiGraph(), (-max_lag - 1) * period, []
    for slot, state in enumerate(states, 1):
        decision_index = timeline.get_decision_index(slot)
        past.remove_nodes_from([_FUTURE])
        new_indices = range(first_index + len(past), decision_index + 1)
        past.add_nodes_from([*new_indices, _FUTURE])
        past.add_edges_from(network.in_edges(new_indices))
        # No future node is conditioned on, so all can be merged into one, which is much faster.
        future_parents = {
            parent
            for index in ancestors
            if index > decision_index
            for parent in network.pred[index]
        }
        past.add_edges_from(
            (parent, _FUTURE) for parent in future_parents if parent <= decision_index
        )
        conditioning_set = {decision_index, *map(timeline.get_index, state)}
        history = set(filter(timeline.is_observed, range(first_index, decision_index)))
        if not nx.is_d_separator(past, {_FUTURE}, history - conditioning_set, conditioning_set):
            unseparated_slots.append(slot)
    return unseparated_slots


def compute_node_positions(graph: Graph, nodes: list[Node]) -> dict[Node, tuple[int, int]]:
    """Compute the (column, row) of time-ordered `nodes`: a column per time, a row per variable."""
    names = dict.fromkeys(node.name for node in graph.nodes)
    rows = {name: row for row, name in enumerate(names)}
    return {
        node: (column, rows[node.name])
        for column, (_, simultaneous_nodes) in enumerate(groupby(nodes, graph.get_time_key))
        for node in simultaneous_nodes
    }


def format_dagitty_graph(graph: Graph) -> str:
    """Format the graph for dagitty, unrolled over today and the previous `max_lag` days."""
    timeline = Timeline(graph)
    network = _build_unrolled_network(timeline, range(-graph.max_lag, 1))
    nodes = [timeline.get_node(index) for index in network]
    lines = []
    for node, (column, row) in compute_node_positions(graph, nodes).items():
        attributes = {
            "exposure": node.name == graph.action and not node.lag,
            "outcome": node.name == graph.reward and not node.lag,
            "latent": not graph.variables[node.name].is_observed,
            f'pos="{column},{row}"': True,
        }
        lines.append(f'"{node.label}" [{",".join(key for key in attributes if attributes[key])}]')
    for edge in network.edges:
        lines.append(" -> ".join(f'"{timeline.get_node(index).label}"' for index in edge))
    return "\n".join(["dag {", *lines, "}", ""])


def find_verified_states(graph: Graph) -> tuple[Mapping[Node, GraphPath], ...]:
    """Find each slot's minimal state with its witness paths, and verify it with NetworkX."""
    paths_by_slot = tuple(find_witness_paths(graph))
    if slots := find_unseparated_slots(graph, tuple(map(tuple, paths_by_slot))):
        raise RuntimeError(
            f"The state of slot {slots[0]} fails the d-separation test of NetworkX. "
            "This is a bug in jitaikit."
        )
    return paths_by_slot

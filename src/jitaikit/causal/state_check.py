"""Check of a proposed state against the lemma of Gao, Lai, Klasnja and Murphy (2025).

Condition 1, that states are constructed identically every day, holds for every proposal that can
be written, so only conditions 2 to 4 are tested.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jitaikit.causal.graph import Graph
from jitaikit.causal.parser import resolve_node_reference
from jitaikit.causal.paths import GraphPath, Timeline
from jitaikit.causal.states import NoFiniteStateError, RelevantNodes, States, find_state_nodes
from jitaikit.core.model.terms import Node
from jitaikit.errors import InputError

_BREACH_DESCRIPTIONS = frozendict(
    {
        2: "the next state depends on earlier states or actions",
        3: "today's reward depends on earlier states or actions",
        4: "an earlier day bears on today's coming states or reward",
    }
)

# Node references that apply to all slots, or a mapping from slot number to references.
StateProposal = str | Sequence[str] | Mapping[str, Sequence[str]] | Mapping[int, Sequence[str]]


class Breach(NamedTuple):
    """A violation of one of the conditions for a periodic MDP.

    Attributes
    ----------
    slot : int
        Decision slot, starting at 1.
    condition : int
        The condition that fails. Conditional on the slot's state and action, condition 2 requires
        the next state, and condition 3 today's remaining reward, to be independent of earlier
        states and actions. Condition 4 requires the observations of earlier days to be independent
        of that reward and of the states up to tomorrow's first.
    path : GraphPath
        A counterexample: a path that is open conditional on the slot's state and action.
    """

    slot: int
    condition: int
    path: GraphPath


@dataclass(frozen=True)
class StateCheck:
    """The result of `check_state`.

    Attributes
    ----------
    states : tuple of tuple of Node
        The proposed state of each slot.
    breaches : tuple of Breach
        Violations of the conditions for a periodic MDP, each with a `slot`, a `condition` and a
        `path`.
    omissions : mapping of int to GraphPath
        For each slot whose state is not sufficient, an open path from a node that it omits.
    redundant_nodes : mapping of int to tuple of Node
        For each slot that has any, the proposed nodes that are not in the minimal state. Empty if
        the graph has no finite minimal state.
    valid, sufficient, minimal : bool
        Whether the state makes the problem a periodic MDP, is sufficient, and is minimal.
    """

    states: States
    breaches: tuple[Breach, ...]
    omissions: Mapping[int, GraphPath]
    redundant_nodes: Mapping[int, tuple[Node, ...]]

    @property
    def valid(self) -> bool:
        """Whether the state makes the problem a periodic MDP. It need not be sufficient."""
        return not self.breaches

    @property
    def sufficient(self) -> bool:
        """Whether the state and action d-separate the rest of the history from future rewards."""
        return not self.omissions

    @property
    def minimal(self) -> bool:
        """Whether the state is sufficient and has no redundant node."""
        return self.sufficient and not self.redundant_nodes

    def summary(self) -> str:
        """Format the conclusions, with the open paths or redundant nodes that support them.

        Returns
        -------
        str
            The text that `print` shows.
        """
        lines = [
            "Valid: this state makes the problem a periodic MDP."
            if self.valid
            else "Rejected: this state does not make the problem a periodic MDP."
        ]
        lines += [
            f"  slot {slot}, condition {condition} ({_BREACH_DESCRIPTIONS[condition]}): {path}"
            for slot, condition, path in self.breaches
        ]
        if self.omissions:
            lines.append("Not sufficient: it omits the first node of each of these open paths.")
            lines += [f"  slot {slot}: {path}" for slot, path in self.omissions.items()]
        elif self.redundant_nodes:
            lines.append("Sufficient, but not minimal: these members can go.")
            for slot, nodes in self.redundant_nodes.items():
                lines.append(f"  slot {slot}: {', '.join(node.label for node in nodes)}")
        else:
            lines.append("Sufficient and minimal.")
        return "\n".join(lines)

    __str__ = summary


def parse_state_proposal(graph: Graph, proposal: StateProposal) -> States:
    """Resolve references such as `E_lag1 M_earlier C` to the nodes of each slot's state.

    In a proposal for all slots, `M[2]` is included only at the slots at which it has been observed.
    """
    slots = range(1, graph.slots + 1)
    if not isinstance(proposal, Mapping):
        return tuple(_parse_state(graph, proposal, slot, graph.slots) for slot in slots)
    names_by_slot = {str(slot): names for slot, names in proposal.items()}
    if names_by_slot.keys() != set(map(str, slots)):
        raise InputError(f"A state given by slot needs each of the slots 1 to {graph.slots}.")
    return tuple(_parse_state(graph, names_by_slot[str(slot)], slot, slot) for slot in slots)


def _parse_state(
    graph: Graph, names: str | Sequence[str], slot: int, last_slot: int
) -> tuple[Node, ...]:
    """Resolve `names` at `slot`.

    A node that is not yet observed is an error, except that it is skipped if its reference has a
    slot number and it is observed by `last_slot`.
    """
    if isinstance(names, str):
        names = re.findall(r"[^\s,;(){}]+", names)
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise InputError(f"A state is a list of variables' names, not {names!r}.")
    nodes = []
    for name in names:
        for node in resolve_node_reference(graph, name, slot):
            if not graph.variables[node.name].is_observed:
                raise InputError(f"{node.name} is unobserved, so no state can hold it.")
            if graph.is_observed_at(node, slot):
                nodes.append(node)
            elif "[" not in name or not graph.is_observed_at(node, last_slot):
                remedy = f"{node.name}_lag1 for yesterday's"
                if node.slot:
                    remedy += f", or {node.name}_earlier for today's earlier slots"
                raise InputError(
                    f"{name} is not yet known at the decision of slot {slot}. Write {remedy}."
                )
    return tuple(dict.fromkeys(nodes))


def check_states(graph: Graph, states: States) -> StateCheck:
    """Check whether `states` are valid, sufficient and minimal for `graph`."""
    relevant_nodes = RelevantNodes(timeline := Timeline(graph))
    state_indices = [[timeline.get_index(node) for node in state] for state in states]
    try:
        minimal_states = find_state_nodes(relevant_nodes)
    except NoFiniteStateError:
        minimal_states = None
    breaches: list[Breach] = []
    omissions, redundant_nodes = {}, {}
    for slot, state in enumerate(state_indices, 1):
        decision_index = timeline.get_decision_index(slot)
        conditioning_set = {*state, decision_index}
        breaches += _iter_breaches(timeline, state_indices, slot)
        for visit in relevant_nodes.iter_open_trails(decision_index, conditioning_set.__contains__):
            if timeline.is_observed(visit.node_index) and visit.node_index not in conditioning_set:
                omissions[slot] = relevant_nodes.build_path(visit)
                break
        if minimal_states and (
            redundant_indices := [index for index in state if index not in minimal_states[slot - 1]]
        ):
            redundant_nodes[slot] = tuple(map(timeline.get_node, redundant_indices))
    return StateCheck(states, tuple(breaches), omissions, redundant_nodes)


def _iter_breaches(
    timeline: Timeline, states: Sequence[Sequence[int]], slot: int
) -> Iterator[Breach]:
    """Yield the violations of conditions 2 to 4 at `slot`. `states` contains timeline indices."""
    period, decision_index = timeline.day_node_count, timeline.get_decision_index(slot)
    conditioning_set = {*states[slot - 1], decision_index}
    later_states = [*states[slot:], [index + period for index in states[0]]]
    rewards = [index for index in timeline.get_reward_indices() if index > decision_index]
    # By a node's index within the day, its latest copy in an earlier state or action.
    latest_indices: dict[int, int] = {}
    for other_slot, state in enumerate(states, 1):
        for index in (*state, timeline.get_decision_index(other_slot)):
            past_index = index - period * (other_slot >= slot)
            key = index % period
            latest_indices[key] = max(past_index, latest_indices.get(key, past_index))
    min_visited_index = min(conditioning_set)

    def find_open_path(
        is_source: Callable[[int], bool], targets: Sequence[int], min_index: float
    ) -> GraphPath | None:
        nonlocal min_visited_index
        is_conditioned = conditioning_set.__contains__
        for visit in timeline.iter_open_trails(targets, decision_index, is_conditioned, min_index):
            min_visited_index = min(min_visited_index, visit.node_index)
            if visit.node_index not in conditioning_set and is_source(visit.node_index):
                return timeline.build_path([step.node_index for step in visit.iter_trail()])
        return None

    def is_earlier_state_or_action(index: int) -> bool:
        return index <= latest_indices.get(index % period, index - 1)

    # The search for condition 4 terminates without a bound. If it finds no path, it has visited
    # the lowest index that the other two searches can reach.
    future_indices = rewards + [index for state in later_states for index in state]
    cross_day_path = find_open_path(
        lambda index: index < 0 and timeline.is_observed(index), future_indices, -math.inf
    )
    min_index = min_visited_index - period * (timeline.graph.max_lag + 1)
    paths = {
        2: find_open_path(is_earlier_state_or_action, later_states[0], min_index),
        3: find_open_path(is_earlier_state_or_action, rewards, min_index),
        4: cross_day_path,
    }
    yield from (Breach(slot, condition, path) for condition, path in paths.items() if path)

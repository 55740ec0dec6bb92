"""The minimal sufficient state (D-BaSS; Gao, Lai, Klasnja and Murphy 2025) of each slot.

A past node is in the state if, conditional on the rest of the history, it is d-connected to a
future reward, or to a future node that belongs to a later state. The second case arises only with
unobserved variables, and makes the states a Markov chain.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from jitaikit.causal.graph import Graph
from jitaikit.causal.paths import GraphPath, Timeline, Visit
from jitaikit.core.model.terms import Node
from jitaikit.errors import InputError

# The nodes of each slot's state, oldest first.
States = tuple[tuple[Node, ...], ...]


class NoFiniteStateError(InputError):
    """No finite state is sufficient, because unobserved `variables` link consecutive days."""

    def __init__(self, variables: tuple[str, ...], path: GraphPath) -> None:
        super().__init__(
            f"No finite state suffices: what is unobserved in {' and '.join(variables)} carries "
            f"over from day to day along {path}, and so on, so every earlier day still says "
            "something about coming rewards. Measure it, or remove an edge of that path if its "
            "effect is negligible."
        )
        self.variables = variables


class RelevantNodes:
    """The target nodes of a day and their ancestors, each with a shortest path to a target.

    The initial targets are the rewards. The paths are directed.
    """

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        # By a node's index within the day, the offsets from it to the other nodes of its path.
        self._path_offsets: dict[int, tuple[int, ...]] = {}
        self.add_targets(timeline.get_reward_indices())

    def add_targets(self, targets: Iterable[int]) -> bool:
        """Add `targets` and their ancestors, and return whether any of them was new."""
        period = self.timeline.day_node_count
        queue = deque(sorted({target % period for target in targets} - self._path_offsets.keys()))
        self._path_offsets.update(dict.fromkeys(queue, ()))
        has_new_nodes = bool(queue)
        while queue:
            child = queue.popleft()
            for parent in self.timeline.get_parents(child):
                if parent % period not in self._path_offsets:
                    child_offsets = (0, *self._path_offsets[child])
                    self._path_offsets[parent % period] = tuple(
                        child - parent + offset for offset in child_offsets
                    )
                    queue.append(parent % period)
        return has_new_nodes

    def iter_open_trails(
        self, decision_index: int, is_conditioned: Callable[[int], bool]
    ) -> Iterator[Visit]:
        """Yield the open trails from relevant nodes after the decision to nodes before it."""
        period, days = self.timeline.day_node_count, range(self.timeline.graph.max_lag + 1)
        indices = (day * period + index for index in self._path_offsets for day in days)
        future_indices = (index for index in indices if index > decision_index)
        visits = self.timeline.iter_open_trails(future_indices, decision_index, is_conditioned)
        return (visit for visit in visits if visit.node_index < decision_index)

    def build_path(self, visit: Visit) -> GraphPath:
        """Build the path from the visited node, back along its trail and on to a target."""
        trail = [step.node_index for step in visit.iter_trail()]
        offsets = self._path_offsets[trail[-1] % self.timeline.day_node_count]
        return self.timeline.build_path(trail + [trail[-1] + offset for offset in offsets])


def find_minimal_states(graph: Graph) -> States:
    """Find the minimal state of each slot, or raise `NoFiniteStateError` if there is none."""
    timeline = Timeline(graph)
    return tuple(
        tuple(map(timeline.get_node, state)) for state in find_state_nodes(RelevantNodes(timeline))
    )


def find_witness_paths(graph: Graph) -> list[dict[Node, GraphPath]]:
    """Map each node of each slot's minimal state to an open path that makes it necessary."""
    relevant_nodes = RelevantNodes(timeline := Timeline(graph))
    return [
        {
            timeline.get_node(index): relevant_nodes.build_path(visit)
            for index, visit in state.items()
        }
        for state in find_state_nodes(relevant_nodes)
    ]


def find_state_nodes(relevant_nodes: RelevantNodes) -> list[dict[int, Visit]]:
    """Find each slot's minimal state, as a map from node index to the trail that reaches it.

    The states' nodes are added to the targets of `relevant_nodes`, in place, until a fixed point.
    """
    timeline = relevant_nodes.timeline
    slots = range(1, timeline.graph.slots + 1)
    while True:
        states = [_find_state(relevant_nodes, timeline.get_decision_index(slot)) for slot in slots]
        if not relevant_nodes.add_targets(index for state in states for index in state):
            return states


def _find_state(relevant_nodes: RelevantNodes, decision_index: int) -> dict[int, Visit]:
    timeline = relevant_nodes.timeline
    state: dict[int, Visit] = {}
    for visit in relevant_nodes.iter_open_trails(
        decision_index, lambda index: index <= decision_index and timeline.is_observed(index)
    ):
        if timeline.is_observed(visit.node_index):
            state.setdefault(visit.node_index, visit)
        elif visit.is_from_child and visit.node_index < 0:
            _check_trail_is_finite(timeline, visit, decision_index)
    return dict(sorted(state.items()))


def _check_trail_is_finite(timeline: Timeline, visit: Visit, decision_index: int) -> None:
    """Raise `NoFiniteStateError` if the trail ascends from a past node to its copy days earlier.

    The graph is periodic, so such a segment can be repeated indefinitely.
    """
    period = timeline.day_node_count
    trail = []
    for step in visit.iter_trail():
        if step.node_index >= decision_index:
            return
        trail.append(step.node_index)
        day_count, remainder = divmod(step.node_index - visit.node_index, period)
        if day_count > 0 and not remainder and step.is_from_child:
            shift = max(trail) // period * period
            unobserved_names = (
                timeline.get_node(index).name for index in trail if not timeline.is_observed(index)
            )
            path = timeline.build_path([index - shift for index in trail])
            raise NoFiniteStateError(tuple(dict.fromkeys(unobserved_names)), path)

"""Open (d-connecting) paths in the graph unrolled over all past and future days.

NetworkX tests d-separation on a finite graph and returns no path. The Bayes-ball search here
(Shachter, UAI 1998) returns the path, and needs no bound on the number of days to unroll.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from jitaikit.causal.graph import Graph
from jitaikit.core.model.terms import Node


class GraphPath(NamedTuple):
    """A path in the unrolled graph, which `str` formats as in "A[1] -> E -> R".

    Attributes
    ----------
    nodes : tuple of Node
        Nodes in path order. A negative lag denotes a future day.
    arrows : tuple of str
        Direction of the edge between each node and the next: "->" or "<-".
    """

    nodes: tuple[Node, ...]
    arrows: tuple[str, ...]

    def __str__(self) -> str:
        steps = zip(self.arrows, self.nodes[1:], strict=True)
        return self.nodes[0].label + "".join(f" {arrow} {node.label}" for arrow, node in steps)


class Visit(NamedTuple):
    """The last node of an open trail that starts at a target, linked to the previous visit."""

    node_index: int
    is_from_child: bool
    previous: Visit | None

    def iter_trail(self) -> Iterator[Visit]:
        """Yield the visits from this one back to the target."""
        visit: Visit | None = self
        while visit:
            yield visit
            visit = visit.previous


class Timeline:
    """An integer index over the nodes of all days, in time order. Today's first node is 0."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.day_nodes = graph.nodes
        self.day_node_count = len(self.day_nodes)
        self._indices = {(node.name, node.slot): index for index, node in enumerate(self.day_nodes)}
        self._observed_mask = [graph.variables[node.name].is_observed for node in self.day_nodes]
        # The offsets from a node's index to its parents' and children's are the same every day.
        self._parent_offsets = [
            [self.get_index(parent) - index for parent in graph.get_parents(node)]
            for index, node in enumerate(self.day_nodes)
        ]
        self._child_offsets: list[list[int]] = [[] for _ in self.day_nodes]
        for index, offsets in enumerate(self._parent_offsets):
            for offset in offsets:
                self._child_offsets[(index + offset) % self.day_node_count].append(-offset)

    def get_index(self, node: Node) -> int:
        return self._indices[node.name, node.slot] - node.lag * self.day_node_count

    def get_node(self, index: int) -> Node:
        day, index_in_day = divmod(index, self.day_node_count)
        name, slot, _ = self.day_nodes[index_in_day]
        return Node(name, slot, -day)

    def get_decision_index(self, slot: int) -> int:
        """Return the index of today's action node at `slot`."""
        return self.get_index(Node(self.graph.action, slot))

    def is_observed(self, index: int) -> bool:
        return self._observed_mask[index % self.day_node_count]

    def get_parents(self, index: int) -> list[int]:
        return [index + offset for offset in self._parent_offsets[index % self.day_node_count]]

    def get_children(self, index: int) -> list[int]:
        return [index + offset for offset in self._child_offsets[index % self.day_node_count]]

    def get_reward_indices(self) -> list[int]:
        """Return the indices of today's reward nodes."""
        return [self.get_index(node) for node in self.graph.get_nodes(self.graph.reward)]

    def iter_open_trails(
        self,
        targets: Iterable[int],
        decision_index: int,
        is_conditioned: Callable[[int], bool],
        min_index: float = -math.inf,
    ) -> Iterator[Visit]:
        """Search breadth first for the nodes that open trails from `targets` reach.

        Parameters
        ----------
        targets : iterable of int
            Indices of the nodes from which the trails start.
        decision_index : int
            Index of the current action. No trail descends to it or to a later node, because no
            later node is conditioned on, so none can open a collider.
        is_conditioned : callable
            Whether the node with a given index is in the conditioning set.
        min_index : float, default -inf
            No trail ascends to a parent with a lower index.

        Yields
        ------
        Visit
            Each node reached, nearest first, at most once from a child and once from a parent.
        """
        starts = [target for target in targets if not is_conditioned(target)]
        queue = deque(Visit(start, True, None) for start in starts)
        visited = {True: set(starts), False: set()}  # Keyed by `is_from_child`.
        while queue:
            yield (visit := queue.popleft())
            index, is_blocked = visit.node_index, is_conditioned(visit.node_index)
            moves = []
            # A trail ascends through an unconditioned non-collider or a conditioned collider.
            if visit.is_from_child != is_blocked:
                parents = [parent for parent in self.get_parents(index) if parent >= min_index]
                moves.append((True, parents))
            if not is_blocked and index < decision_index:
                children = [child for child in self.get_children(index) if child < decision_index]
                moves.append((False, children))
            for is_from_child, neighbours in moves:
                for neighbour in neighbours:
                    if neighbour not in visited[is_from_child]:
                        visited[is_from_child].add(neighbour)
                        queue.append(Visit(neighbour, is_from_child, visit))

    def build_path(self, trail: Sequence[int]) -> GraphPath:
        """Convert a trail to a path by removing its loops to colliders' conditioned descendants."""
        path: list[int] = []
        for index in trail:
            if index in path:
                del path[path.index(index) :]
            path.append(index)
        arrows = tuple("->" if left < right else "<-" for left, right in pairwise(path))
        return GraphPath(tuple(map(self.get_node, path)), arrows)

"""A causal graph that repeats every day."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from jitaikit.core.model.arms import DEFAULT_ARM_LABELS, get_arm_indicator_names
from jitaikit.core.model.terms import Node, Term
from jitaikit.core.model.variables import Phase, Variable

# For each node of a variable, the terms whose sum is the regressor's value at that node.
Regressor = tuple[tuple[Term, ...], ...]


class Edge(NamedTuple):
    """The declared attributes of a direct effect."""

    # +1 if the effect is non-negative, -1 if it is non-positive, and 0 if it is unconstrained.
    sign: int = 0
    # The typical coefficient in a synthetic testbed.
    beta: float | None = None


@dataclass(frozen=True)
class Graph:
    """A causal graph of one day, with lagged edges from earlier days.

    Create one with `read_graph` or `parse_graph`. The action is an intervention by the algorithm,
    so its nodes have no parents.

    Attributes
    ----------
    slots : int
        Number of decision slots per day.
    variables : mapping of str to Variable
        Variables by name, each with its `phase`, `column`, `is_observed`, `family` and
        `base_rate`.
    action : str
        Name of the action.
    reward : str
        Name of the reward. It occurs at night, or after each action, in which case the daily
        reward is the sum over slots.
    edges : mapping of Node to mapping of Node to Edge
        `edges[child][parent]` for every node of a day. The children are in time order, and each
        follows its parents.
    text : str
        Self-contained text that parses to this graph, with any extended preset included.
    arms : tuple of str
        Label of each arm, with the reference first.
    """

    slots: int
    variables: Mapping[str, Variable]
    action: str
    reward: str
    edges: Mapping[Node, Mapping[Node, Edge]]
    text: str
    arms: tuple[str, ...] = DEFAULT_ARM_LABELS

    def as_action(self, node: Node) -> Node:
        """Map an arm indicator to its action node, and return any other node unchanged."""
        is_arm = node.name in get_arm_indicator_names(self.action, len(self.arms))
        return node._replace(name=self.action) if is_arm else node

    def is_action(self, node: Node) -> bool:
        """Return whether `node` is an action node or an arm indicator."""
        return self.as_action(node).name == self.action

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes of one day, in time order."""
        return tuple(self.edges)

    def get_nodes(self, name: str) -> list[Node]:
        """Return the nodes of the variable `name` within one day."""
        return [node for node in self.edges if node.name == name]

    @property
    def max_lag(self) -> int:
        """The longest lag of any edge, in days."""
        return max((node.lag for parents in self.edges.values() for node in parents), default=0)

    def get_parents(self, node: Node) -> tuple[Node, ...]:
        """Return the parents of `node`, oldest first."""
        return tuple(self.edges[node])

    def get_edge_sign(self, parent: Node, child: Node) -> int:
        return self.edges[child][parent].sign

    def get_phase(self, node: Node) -> Phase:
        return self.variables[node.name].phase

    def get_time_key(self, node: Node) -> tuple[int, int, Phase]:
        """Return the key (day, slot, phase), which sorts nodes in time order."""
        phase = self.get_phase(node)
        return -node.lag, self.slots + 1 if phase is Phase.NIGHT else node.slot, phase

    def is_observed_at(self, node: Node, slot: int) -> bool:
        """Return whether `node` is observed before today's decision at `slot`."""
        decision_time = self.get_time_key(Node(self.action, slot))
        return self.variables[node.name].is_observed and self.get_time_key(node) < decision_time

    def is_current_at(self, node: Node, slot: int) -> bool:
        """Return whether `node` is observed at `slot` and is not from an earlier slot of today."""
        return self.is_observed_at(node, slot) and bool(node.lag or node.slot in (0, slot))

    def get_moderators(self, action: Node, child: Node) -> tuple[Node, ...]:
        """Return the parents of `child` that may moderate the effect of today's `action` on it.

        A moderator precedes the action and is not itself an action. A night variable aggregates
        all slots, so its moderators come only from the action's slot, the morning and earlier days.
        """
        return tuple(
            parent
            for parent in self.edges[child]
            if parent.name != self.action
            and self.get_time_key(parent) < self.get_time_key(action)
            and (child.slot or parent.lag or parent.slot in (0, action.slot))
        )

    def build_terms(self, node: Node) -> tuple[Term, ...]:
        """Build the terms of the equation of `node`.

        They are the intercept, the main effect of each parent and, for each of today's actions,
        each arm indicator and its interactions with the moderators.
        """
        parents = self.edges[node]
        actions = [parent for parent in parents if parent.name == self.action and not parent.lag]
        terms: list[Term] = [(), *((parent,) for parent in parents if parent not in actions)]
        for action, name in product(actions, get_arm_indicator_names(self.action, len(self.arms))):
            arm, moderators = action._replace(name=name), self.get_moderators(action, node)
            terms += [(arm,), *((arm, moderator) for moderator in moderators)]
        return tuple(terms)

    def build_regressors(
        self, name: str, get_terms: Callable[[Node], tuple[Term, ...]] | None = None
    ) -> list[Regressor]:
        """Group the terms of the variable `name` into regressors, each with one coefficient.

        Slots share their coefficients, and a daily variable depends on the sum of a parent over
        the slots. `get_terms` returns a node's terms, and defaults to `build_terms`.
        """
        nodes = self.get_nodes(name)
        groups: dict[Hashable, list[list[Term]]] = {}
        for index, node in enumerate(nodes):
            for term in (get_terms or self.build_terms)(node):
                key = tuple(self._get_role_key(factor, node) for factor in term)
                groups.setdefault(key, [[] for _ in nodes])[index].append(term)
        return [tuple(map(tuple, group)) for group in groups.values()]

    def _get_role_key(self, parent: Node, child: Node) -> Hashable:
        """Return a key that is equal for the factors that share a coefficient."""
        sign = self.edges[child].get(parent, Edge()).sign
        if parent.slot and child.slot:
            slot_lag = parent.lag * self.slots + child.slot - parent.slot
            if slot_lag <= 1 or parent.slot == child.slot:
                return parent.name, sign, "slots back", slot_lag
        return parent.name, sign, "days back", parent.lag

    def list_lagged_nodes(self) -> list[Node]:
        """List the nodes of earlier days whose values must be stored.

        They are last night's nodes, and each lagged parent at every lag from 1 to its own.
        """
        nodes = {node._replace(lag=1) for node in self.edges if self.get_phase(node) is Phase.NIGHT}
        for parent in {parent for parents in self.edges.values() for parent in parents}:
            nodes.update(parent._replace(lag=lag) for lag in range(1, parent.lag + 1))
        return sorted(nodes)

    def find_related_variables(
        self, names: Iterable[str], *, should_find_ancestors: bool
    ) -> set[str]:
        """Return `names` with all their ancestors, or all their descendants, at any slot or lag."""
        pairs = {(parent.name, child.name) for child in self.edges for parent in self.edges[child]}
        pairs = {pair[::-1] for pair in pairs} if should_find_ancestors else pairs
        related = set(names)
        while frontier := {target for source, target in pairs if source in related} - related:
            related |= frontier
        return related

    def find_proximal_outcome(self) -> str | None:
        """Find the observed `after` variable that best reflects each action's effect, if any.

        The reward is preferred, then a child of the action, then a parent of the reward.
        """
        reward_parents = {
            parent.name for node in self.get_nodes(self.reward) for parent in self.edges[node]
        }
        action_children = {
            node.name for node in self.edges if Node(self.action, node.slot) in self.edges[node]
        }
        candidates = [
            variable.name
            for variable in self.variables.values()
            if variable.phase is Phase.AFTER and variable.is_observed
        ]
        return max(
            candidates,
            key=lambda name: (name == self.reward, name in action_children, name in reward_parents),
            default=None,
        )

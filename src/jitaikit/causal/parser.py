"""Construction and validation of a causal graph from its text."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from jitaikit.causal.graph import Edge, Graph
from jitaikit.causal.syntax import Attributes, Statements, Token, parse_statements
from jitaikit.core.model.arms import DEFAULT_ARM_LABELS
from jitaikit.core.model.terms import Node
from jitaikit.core.model.variables import Phase, Variable
from jitaikit.errors import InputError
from jitaikit.stats.families import BINARY, COUNT, NORMAL, Family
from jitaikit.utils.limits import MAX_ARMS

MAX_GRAPH_SLOTS = 96
MAX_LAG = 28
# Both limits apply to the graph unrolled over max_lag + 1 days, which a state may have to span.
MAX_NODES = 5_000
MAX_EDGES = 100_000

_REFERENCE = re.compile(
    r"(?P<name>[^\W\d][\w.]*?)(?:\[(?P<slot>\d{1,9})\])?"
    r"(?:_lag(?P<lag>\d{1,9})|_(?P<relative>earlier|previous))?"
)
_PHASES = frozendict({phase.name.lower(): phase for phase in Phase})
_FAMILIES = frozendict({family.graph_attribute: family for family in (NORMAL, BINARY, COUNT)})
_FLAGS = (*_PHASES, "reward", "unobserved", *_FAMILIES)
_DAGITTY_ALIASES = frozendict({"exposure": "action", "outcome": "reward", "latent": "unobserved"})
_SIGNS = frozendict({"+": 1, "-": -1})

# By variable name, the token of its first declaration and the attributes of all its declarations.
type _Declarations = dict[str, tuple[Token, Attributes]]


def parse_graph(
    text: str, source: str = "The graph", presets: Callable[[str], str | None] = lambda _: None
) -> Graph:
    """Parse and validate the text of a causal graph.

    Parameters
    ----------
    text : str
        Graph in dagitty's syntax, as described in `docs/graphs.md`. It must set `slots`, give
        each variable one phase (`morning`, `before`, `action`, `after` or `night`), and mark
        exactly one variable `action` and one `reward`.
    source : str, default "The graph"
        Name of the text in error messages.
    presets : callable, optional
        Function that maps the name in `extends = NAME` to the text of that graph, or to None if
        there is no such graph. By default no graph can be extended.

    Returns
    -------
    Graph
        The graph, with attributes `slots`, `variables`, `action`, `reward`, `arms` and `text`.

    Raises
    ------
    InputError
        If the syntax, a setting or an attribute is invalid; if the graph has a cycle or an edge
        that runs backwards in time; if the reward is unobserved and has no observed descendant;
        or if the graph exceeds 96 slots, a lag of 28 days, or 5,000 nodes or 100,000 edges when
        unrolled over one day more than its longest lag.

    See Also
    --------
    read_graph : Read a graph from a file or preset, or from text that extends a bundled preset.

    Examples
    --------
    >>> graph = parse_graph("slots = 2; A [action]; R [night, reward]; {A R_lag1} -> R")
    >>> graph.slots, graph.action, graph.reward
    (2, 'A', 'R')
    """
    statements = parse_statements(text, source, presets)
    declarations = _merge_declarations(statements)
    variables = {name: _build_variable(*declaration) for name, declaration in declarations.items()}
    action, reward = (_find_role(role, declarations, source) for role in ("action", "reward"))
    if variables[reward].phase not in (Phase.AFTER, Phase.NIGHT):
        raise declarations[reward][0].make_error(f"the reward {reward} must be `after` or `night`.")
    if not variables[action].is_observed:
        raise declarations[action][0].make_error(f"the action {action} cannot be `unobserved`.")
    graph = Graph(
        slots=_parse_slot_count(statements, source),
        variables=variables,
        action=action,
        reward=reward,
        edges={},
        text=statements.text,
        arms=_parse_arm_labels(statements),
    )
    edges = _build_edges(graph, statements, source)
    graph = replace(graph, edges=_sort_edges(graph, edges, source))
    if not _is_reward_learnable(graph):
        raise declarations[reward][0].make_error(
            f"the reward {reward} is unobserved and has no observed effect, so no algorithm could "
            "learn it. Add an edge from it to the variable that measures it."
        )
    return graph


def resolve_node_reference(graph: Graph, reference: str, slot: int = 0) -> list[Node]:
    """Return the nodes that `M`, `M[2]`, `M_lag1`, `M_earlier` or `M_previous` denotes at `slot`.

    At slot 0, which is that of a daily variable, a per-slot variable resolves to all its slots.
    """
    match = _REFERENCE.fullmatch(reference)
    if not match or match["name"] not in graph.variables:
        raise InputError(
            f"{reference} is not a declared variable ({', '.join(graph.variables)}). Check its "
            "spelling, or declare it with its moment, as in `X [before]`."
        )
    name, lag = match["name"], int(match["lag"] or 0)
    if match["lag"] and not 1 <= lag <= MAX_LAG:
        raise InputError(f"the lag in {reference} must be from 1 to {MAX_LAG} days.")
    if not graph.variables[name].phase.is_per_slot:
        if match["slot"] or match["relative"]:
            raise InputError(f"{name} has one value a day. Write {name} or {name}_lag1.")
        return [Node(name, 0, lag)]
    if match["relative"]:
        if match["slot"] or not slot:
            raise InputError(
                f"{reference} counts back from the slot of the variable that it points to, so "
                "that one must be per slot, and this one cannot have a slot number."
            )
        if match["relative"] == "earlier":
            return [Node(name, earlier_slot) for earlier_slot in range(1, slot)]
        return [Node(name, slot - 1) if slot > 1 else Node(name, graph.slots, 1)]
    if match["slot"]:
        slot = int(match["slot"])
        if not 1 <= slot <= graph.slots:
            raise InputError(f"the slot in {reference} must be from 1 to {graph.slots}.")
    node_slots = [slot] if slot else range(1, graph.slots + 1)
    return [Node(name, node_slot, lag) for node_slot in node_slots]


def _parse_slot_count(statements: Statements, source: str) -> int:
    """Return the `slots` setting, and reject unknown settings."""
    slot_counts = set()
    for name, value in statements.settings:
        if name.text == "slots":
            if not re.fullmatch(r"[0-9]{1,9}", value) or not 1 <= int(value) <= MAX_GRAPH_SLOTS:
                raise name.make_error(
                    f"`slots` must be an integer from 1 to {MAX_GRAPH_SLOTS}; got {value[:40]!r}."
                )
            slot_counts.add(int(value))
        elif name.text not in ("arms", "bb"):  # `bb` is dagitty's bounding box.
            raise name.make_error(
                f"there is no setting `{name.text}`, only `slots`, `arms` and `extends`."
            )
    if len(slot_counts) != 1:
        raise InputError(
            f"{source} must set `slots`, the number of decisions a day, to exactly one value, as "
            f"in `slots = 2`; got {sorted(slot_counts) or 'none'}."
        )
    return slot_counts.pop()


def _parse_arm_labels(statements: Statements) -> tuple[str, ...]:
    """Return the labels of the last `arms` setting. Two arms always have the default labels."""
    labels = DEFAULT_ARM_LABELS
    for name, value in (setting for setting in statements.settings if setting[0].text == "arms"):
        numeric_labels = map(str, range(int(value))) if re.fullmatch(r"\d\d?", value) else None
        labels = tuple(label.strip() for label in numeric_labels or value.split(","))
        if not 2 <= len(set(labels)) == len(labels) <= MAX_ARMS:
            raise name.make_error(
                f"`arms` must be a number from 2 to {MAX_ARMS}, or that many distinct labels with "
                f'the reference first, as in "none, text, call"; got {value[:80]!r}.'
            )
    return labels if len(labels) > 2 else DEFAULT_ARM_LABELS


def format_arms_setting(labels: Sequence[str]) -> str:
    """Format the `arms` line of a graph, as a count if a label has special characters."""
    is_quotable = all(re.fullmatch(r"[\w.+-]+( [\w.+-]+)*", label) for label in labels)
    return f'arms = "{", ".join(labels)}"\n' if is_quotable else f"arms = {len(labels)}\n"


def _merge_declarations(statements: Statements) -> _Declarations:
    declarations: _Declarations = {}
    for token, attributes in statements.declarations:
        match = _REFERENCE.fullmatch(token.text)
        if not match or match["name"] != token.text:
            raise token.make_error(
                f"declare the variable's name only, without the slot or lag in {token.text}."
            )
        merged = declarations.setdefault(token.text, (token, {}))[1]
        for key, value in attributes.items():
            # dagitty's adjustment set is a choice of analysis, not part of the causal model.
            if key == "adjusted":
                continue
            key = _DAGITTY_ALIASES.get(key, key)
            if key not in (("column", "bounded", "base_rate", "pos") if value else _FLAGS):
                attribute_text = f"{key}={value}" if value else key
                raise token.make_error(
                    f"{token.text} cannot be `{attribute_text}`. A variable's "
                    f'attributes are {", ".join(_FLAGS)}, bounded="0..5", base_rate=0.3 and '
                    'column="NAME".'
                )
            if merged.setdefault(key, value) != value:
                raise token.make_error(
                    f"{token.text} is given two values of `{key}`, {merged[key]!r} and {value!r}. "
                    "Keep one."
                )
    for name in declarations.keys() & statements.columns.keys():
        declarations[name][1].setdefault("column", statements.columns[name])
    return declarations


def _build_variable(token: Token, attributes: Attributes) -> Variable:
    phases = [phase for name, phase in _PHASES.items() if name in attributes]
    if len(phases) != 1:
        raise token.make_error(
            f"{token.text} needs exactly one moment: {', '.join(_PHASES)}, "
            f"as in `{token.text} [night]`."
        )
    families = [family for name, family in _FAMILIES.items() if name in attributes]
    if "bounded" in attributes:
        bounds = re.fullmatch(r"(-?\d{1,9})\.\.(-?\d{1,9})", attributes["bounded"])
        if not bounds or int(bounds[1]) >= int(bounds[2]):
            raise token.make_error(
                f'{token.text} needs integer bounds, lowest first, as in bounded="0..5"; '
                f"got {attributes['bounded']!r}."
            )
        families.append(Family(int(bounds[1]), int(bounds[2])))
    if len(families) > 1:
        raise token.make_error(
            f"{token.text} can be only one of normal, binary, count and bounded."
        )
    return Variable(
        token.text,
        phases[0],
        attributes.get("column", token.text),
        is_observed="unobserved" not in attributes,
        family=BINARY if phases[0] is Phase.ACTION else next(iter(families), None),
        base_rate=_parse_base_rate(token, attributes, families),
    )


def _parse_base_rate(token: Token, attributes: Attributes, families: list[Family]) -> float | None:
    if "base_rate" not in attributes:
        return None
    with suppress(ValueError):
        rate = float(attributes["base_rate"])
        if any(family.is_integer and family.low < rate < family.high for family in families):
            return rate
    raise token.make_error(
        f"{token.text} can have a base_rate only if it is binary, count or bounded, and only "
        f"strictly within its range; got {attributes['base_rate']!r}."
    )


def _find_role(role: str, declarations: _Declarations, source: str) -> str:
    """Return the name of the only variable that has the attribute `role`."""
    names = [name for name, (_, attributes) in declarations.items() if role in attributes]
    if len(names) != 1:
        actual = " and ".join(names) or "none"
        raise InputError(f"{source} must mark exactly one variable `[{role}]`, but marks {actual}.")
    return names[0]


def _build_edges(graph: Graph, statements: Statements, source: str) -> dict[Node, dict[Node, Edge]]:
    """Expand the arrows into `edges[child][parent]`, and enforce the size limits."""
    edges: dict[Node, dict[Node, Edge]] = {
        node: {} for name in graph.variables for node in resolve_node_reference(graph, name)
    }
    day_count, edge_count = 1, 0
    for parent_token, child_token, attributes in statements.arrows:
        try:
            edge = _parse_edge(attributes)
            for parent, child in _iter_node_pairs(graph, parent_token.text, child_token.text):
                edges[child][parent] = _merge_edges(edges[child].get(parent, edge), edge)
                day_count, edge_count = max(day_count, parent.lag + 1), edge_count + 1
        except InputError as error:
            raise child_token.make_error(
                f"in {parent_token.text} -> {child_token.text}, {error}"
            ) from None
        if edge_count * day_count > MAX_EDGES:
            break
    if len(edges) * day_count > MAX_NODES or edge_count * day_count > MAX_EDGES:
        raise InputError(
            f"{source} is too large: unrolled over its {day_count} day(s) it may have at most "
            f"{MAX_NODES:,} nodes and {MAX_EDGES:,} edges. Use fewer slots or variables, or "
            "shorter lags."
        )
    return edges


def _parse_edge(attributes: Attributes) -> Edge:
    if unknown_keys := attributes.keys() - {"sign", "beta", "pos"}:
        raise InputError(
            f"`{min(unknown_keys)}` is not an edge's attribute, as `sign` and `beta` are. "
            "Declare a variable in a separate statement."
        )
    if attributes.get("sign", "+") not in _SIGNS:
        raise InputError(f'`sign` must be "+" or "-"; got {attributes["sign"]!r}.')
    try:
        beta = float(attributes["beta"]) if "beta" in attributes else None
    except ValueError:
        beta = math.nan
    if not math.isfinite(beta or 0):
        raise InputError(f"`beta` must be a number, and finite; got {attributes['beta']!r}.")
    return Edge(_SIGNS.get(attributes.get("sign", ""), 0), beta)


def _merge_edges(old: Edge, new: Edge) -> Edge:
    """Merge two statements of one edge. `new` may add an attribute, but not change one."""
    edge = Edge(new.sign or old.sign, old.beta if new.beta is None else new.beta)
    if old.sign not in (0, edge.sign) or old.beta not in (None, edge.beta):
        raise InputError("`sign` or `beta` differs from an earlier statement of this edge.")
    if edge.sign * (edge.beta or 0) < 0:
        raise InputError(f"`beta` = {edge.beta:g} contradicts `sign`. Change one of them.")
    return edge


def _iter_node_pairs(
    graph: Graph, parent_text: str, child_text: str
) -> Iterator[tuple[Node, Node]]:
    """Yield the (parent, child) pairs of one arrow, omitting edges into the action."""
    if (
        child_text.endswith(("_earlier", "_previous"))
        or resolve_node_reference(graph, child_text)[0].lag
    ):
        raise InputError(
            "the arrow points into the past. Point it at today's variable, and put any lag "
            "on the cause."
        )
    for child in resolve_node_reference(graph, child_text):
        for parent in resolve_node_reference(graph, parent_text, child.slot):
            if graph.get_time_key(parent) > graph.get_time_key(child):
                remedy = f"{parent.name}_lag1 for yesterday's value"
                if parent.slot and child.slot:
                    remedy = f"{parent.name}_previous, {parent.name}_earlier or a pair of slots"
                raise InputError(
                    f"the edge runs backwards in time: {parent.label} comes after {child.label}. "
                    f"Write {remedy}, or change when they happen."
                )
            if child.name != graph.action:
                yield parent, child
            elif not graph.variables[parent.name].is_observed:
                raise InputError(
                    f"{parent.name} is unobserved, and the algorithm sets the action from observed "
                    "variables only."
                )


def _sort_edges(
    graph: Graph, edges: Mapping[Node, Mapping[Node, Edge]], source: str
) -> dict[Node, dict[Node, Edge]]:
    """Sort the nodes, and the parents of each, in time order.

    Simultaneous nodes are sorted by topological depth, then in order of declaration.
    """
    depths: dict[Node, int] = {}
    simultaneous_parents = {
        child: [
            parent for parent in parents if graph.get_time_key(parent) == graph.get_time_key(child)
        ]
        for child, parents in edges.items()
    }
    try:
        for node in TopologicalSorter(simultaneous_parents).static_order():
            parents = simultaneous_parents[node]
            depths[node] = max((depths[parent] + 1 for parent in parents), default=0)
    except CycleError as error:
        cycle = " -> ".join(node.label for node in error.args[1])
        raise InputError(
            f"{source} has a cycle: {cycle}. Remove one of these edges, or give it a lag."
        ) from None
    nodes = sorted(edges, key=lambda node: (graph.get_time_key(node), depths[node]))
    node_indices = {node: index for index, node in enumerate(nodes)}

    def get_sort_key(parent: Node) -> tuple[int, int]:
        return -parent.lag, node_indices[parent._replace(lag=0)]

    return {
        child: {parent: edges[child][parent] for parent in sorted(edges[child], key=get_sort_key)}
        for child in nodes
    }


def _is_reward_learnable(graph: Graph) -> bool:
    """Return whether every reward node is observed, or is an ancestor of an observed node."""
    stack = [node for node in graph.nodes if graph.variables[node.name].is_observed]
    visited = set(stack)
    while stack:
        parents = {parent._replace(lag=0) for parent in graph.edges[stack.pop()]} - visited
        visited |= parents
        stack += parents
    return visited.issuperset(graph.get_nodes(graph.reward))

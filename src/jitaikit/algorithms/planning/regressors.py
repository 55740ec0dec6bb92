"""Each variable's regressors and coefficient priors, derived from a causal graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jitaikit.algorithms.planning.model import UNAVAILABLE, get_ancestor_subgraph
from jitaikit.causal.graph import Edge, Graph, Regressor
from jitaikit.core.model.terms import Node, Term, format_study_term


@dataclass(frozen=True)
class PriorScales:
    """Prior hyperparameters of coefficients, with every variable but the action standardised."""

    # Default standard deviations: of a coefficient's population mean, and between participants.
    population_sd: float
    between_sd: float
    # Multiplies both, for the action's direct effect on a daily variable with a mediated path too.
    direct_factor: float
    # Multiply each, for the action's effects and for edges with a declared sign.
    key_effect_population_factor: float = 2.0
    key_effect_between_factor: float = 1.5
    # Multiplies `between_sd` for interactions with a moderator.
    moderation_between_factor: float = 0.33
    # The prior mean of an autoregressive coefficient, and the multiplier of its `between_sd`.
    autoregressive_mean: float = 0.4
    autoregressive_between_factor: float = 2.0
    # For coefficients that may be large: intercept, autoregression and unavailability indicator.
    wide_sd: float = 0.5


class RegressorColumn(NamedTuple):
    """A regressor shared by all nodes of a variable, and the prior of its coefficient."""

    terms: Regressor
    mean: float = 0.0
    population_sd: float = 0.0
    between_sd: float = 0.0
    # The variable whose units the column has, if any. Centring that variable subtracts
    # centre * `multiplier` * (the column at `base_index`).
    variable: str | None = None
    base_index: int = 0
    multiplier: int = 1

    @property
    def name(self) -> str:
        """The terms at the last slot that has any, less that slot's number if all slots do."""
        terms = next(filter(None, reversed(self.terms)))
        if (last_slot := len(self.terms)) > 1 and all(self.terms):
            terms = tuple(
                tuple(node._replace(slot=0) if node.slot == last_slot else node for node in term)
                for term in terms
            )
        return " + ".join(map(format_study_term, terms))


def build_observed_graph(graph: Graph) -> Graph:
    """Reduce `graph` to the reward and its observed ancestors.

    Each unobserved parent is replaced by its parents, recursively. Where that would exceed
    `graph.max_lag`, the node's value on the previous day is a proxy for the truncated ancestors.
    """
    max_lag = graph.max_lag
    # Unobserved node at each lag -> the result of `find_observed_parents`.
    substitutions: dict[Node, tuple[dict[Node, int], bool]] = {}

    def find_observed_parents(node: Node) -> tuple[dict[Node, int], bool]:
        """Return each observed parent's sign, and whether any path was truncated at `max_lag`."""
        signs: dict[Node, int] = {}
        is_truncated = False
        for parent, edge in graph.edges[node._replace(lag=0)].items():
            parent = parent._replace(lag=parent.lag + node.lag)
            source_signs, is_parent_truncated = (
                ({}, True)
                if parent.lag > max_lag
                else substitutions.get(parent, ({parent: 1}, False))
            )
            is_truncated |= is_parent_truncated
            for source, sign in source_signs.items():
                sign *= edge.sign
                signs[source] = sign if signs.get(source, sign) == sign else 0
        return signs, is_truncated

    unobserved = [node for node in graph.nodes if not graph.variables[node.name].is_observed]
    for lag in range(max_lag, -1, -1):
        for node in unobserved:
            substitutions[node._replace(lag=lag)] = find_observed_parents(node._replace(lag=lag))
    edges = {}
    for node in graph.nodes:
        if graph.variables[node.name].is_observed:
            signs, is_truncated = find_observed_parents(node)
            if is_truncated:
                signs.setdefault(node._replace(lag=1), 0)
            edges[node] = {
                parent: Edge(signs[parent]) for parent in sorted(signs, key=graph.get_time_key)
            }
    return replace(
        graph, edges={node: edges[node] for node in get_ancestor_subgraph(graph.reward, edges)}
    )


def build_regressor_columns(graph: Graph, name: str, scales: PriorScales) -> list[RegressorColumn]:
    """Build the regressors of variable `name` with their priors, the intercept first."""

    def build_terms(node: Node) -> tuple[Term, ...]:
        # Without the indicator, a different mean at unavailable slots would confound the effect.
        slots = [
            parent.slot
            for parent in graph.get_parents(node)
            if parent.name == graph.action and not parent.lag
        ]
        return *graph.build_terms(node), *((Node(UNAVAILABLE, slot),) for slot in slots)

    nodes, regressors = graph.get_nodes(name), graph.build_regressors(name, build_terms)
    columns = [_build_column(terms, nodes, graph, scales) for terms in regressors]
    lag_indices = [i for i, terms in enumerate(regressors) if _is_autoregressive(terms, nodes)]
    # Autoregression amplifies the intercept, which must then vary less between participants.
    intercept_between_sd = scales.between_sd if lag_indices else scales.wide_sd
    columns[0] = RegressorColumn(regressors[0], 0.0, scales.wide_sd, intercept_between_sd)
    if lag_indices:
        term_count = max(map(len, regressors[lag_indices[-1]]))
        columns[lag_indices[-1]] = columns[lag_indices[-1]]._replace(
            mean=scales.autoregressive_mean / term_count,
            population_sd=scales.wide_sd / term_count,
            between_sd=scales.autoregressive_between_factor * scales.between_sd / term_count,
        )
    for index, column in enumerate(columns[:]):
        if column.variable:
            base = tuple(tuple(term[:-1] for term in slot_terms) for slot_terms in column.terms)
            multiplier = 1
            if len(set(base)) == 1 and not base[0][0]:
                base, multiplier = regressors[0], len(base[0])
            if base not in regressors:
                regressors.append(base)
                columns.append(RegressorColumn(base, 0.0, column.population_sd, column.between_sd))
            base_index = regressors.index(base)
            columns[index] = column._replace(base_index=base_index, multiplier=multiplier)
    return columns


def _build_column(
    terms: Regressor, nodes: Sequence[Node], graph: Graph, scales: PriorScales
) -> RegressorColumn:
    """Assign a zero-mean prior to a regressor, according to the role of its first term."""
    node, term = next(
        (node, slot_terms[0]) for node, slot_terms in zip(nodes, terms, strict=True) if slot_terms
    )
    # A sum of parents has the prior scale of a single parent in total.
    factor = 1 / max(map(len, terms))
    if not term or term[0].name == UNAVAILABLE:
        return RegressorColumn(terms, 0.0, factor * scales.wide_sd, factor * scales.between_sd)
    population_sd = scales.population_sd
    between_sd = scales.between_sd * (scales.moderation_between_factor if len(term) > 1 else 1)
    if term[0].name == graph.action or graph.get_edge_sign(term[0], node):
        population_sd *= scales.key_effect_population_factor
        between_sd *= scales.key_effect_between_factor
    if term[0].name == graph.action and not node.slot and _is_mediated(term[0], node, graph):
        factor *= scales.direct_factor
    variable = None if term[-1].name == graph.action else term[-1].name
    return RegressorColumn(terms, 0.0, factor * population_sd, factor * between_sd, variable)


def _is_mediated(action: Node, child: Node, graph: Graph) -> bool:
    descendants = {action}
    for node in graph.nodes:
        if not descendants.isdisjoint(graph.edges[node]):
            descendants.add(node)
    return not (descendants - {action}).isdisjoint(graph.edges[child])


def _is_autoregressive(terms: Regressor, nodes: Sequence[Node]) -> bool:
    """Return whether the regressor is the variable itself, at an earlier slot or a day earlier."""
    return all(
        len(term) == 1 and term[0].name == node.name and term[0].lag <= 1
        for node, slot_terms in zip(nodes, terms, strict=True)
        for term in slot_terms
    )

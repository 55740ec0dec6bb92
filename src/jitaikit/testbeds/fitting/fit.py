"""Assembly of the node regressions into a testbed in the log's units, and coefficient tables."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from jitaikit.causal.graph import Graph
from jitaikit.causal.parser import parse_graph
from jitaikit.causal.testbed import Testbed
from jitaikit.core.model.equations import VariableModel
from jitaikit.core.model.terms import Node, format_testbed_term
from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.stats.families import BINARY, NORMAL, Family, infer_family
from jitaikit.testbeds.feedback import Coefficients, compute_persistence, stabilise_coefficients
from jitaikit.testbeds.fitting.regressions import NodeFit, fit_nodes
from jitaikit.testbeds.fitting.rescaling import rescale_testbed
from jitaikit.testbeds.fitting.total_effect import TotalEffect, estimate_total_effect
from jitaikit.testbeds.graph_equations import build_equation, get_modelled_nodes
from jitaikit.utils.arrays import Array, Mask

# A participant with fewer residuals for any variable is excluded: there are too few to resample.
MIN_RESIDUAL_COUNT = 5
# Above this persistence, one participant's extrapolated feedback would dominate a comparison.
MAX_FITTED_PERSISTENCE = 0.98


@dataclass(frozen=True)
class GraphFit:
    """A fitted testbed, with its population estimates and diagnostics.

    Attributes
    ----------
    testbed : Testbed
        The testbed, in the log's units.
    log : TrialLog
        The log, restricted to the testbed's participants.
    population : DataFrame
        Standardised population estimates, with the columns `variable`, `slot`, `term`, `mean`,
        `se` and `sd_between`.
    excluded_participants : dict of str to str
        For each excluded participant, a variable of which they have too few values.
    total_effects : list of TotalEffect
        Total effect of each active arm.
    is_stable : bool
        Whether the persistence of the population means is below `MAX_FITTED_PERSISTENCE`.
    stabilised_participants : list of str
        Participants whose slopes were shrunk towards the population means to limit persistence.
    """

    testbed: Testbed
    log: TrialLog
    population: pd.DataFrame
    excluded_participants: dict[str, str]
    total_effects: list[TotalEffect]
    is_stable: bool
    stabilised_participants: list[str]

    @property
    def total_effect(self) -> TotalEffect:
        """The total effect of the first active arm."""
        return self.total_effects[0]


def fit_graph(graph: Graph, log: TrialLog, seed: int) -> GraphFit:
    """Fit a testbed with the structure of `graph` to a log.

    `log.values` must have an array of shape (days, slots, participants) for every variable except
    the action, with a single slot for a daily variable.
    """
    graph = _resolve_families(graph, log)
    if len(np.unique(log.action[log.available])) < len(log.arms):
        raise InputError(
            "To fit the action's effects, the log needs available decisions both with and "
            "without treatment, and with every arm."
        )
    scales = {
        name: (float(np.nanmean(values)), _compute_scale(values))
        for name, values in log.values.items()
        if graph.variables[name].family != BINARY
    }
    fits, enrolled_mask = fit_nodes(graph, log, scales, seed), _compute_enrolled_mask(log)
    coefficients: Coefficients = {node: fit.coefficients for node, fit in fits.items()}
    means = {node: fit.mean[:, None] for node, fit in fits.items()}
    shrunk_mask = np.zeros(len(log.participants), bool)
    if is_stable := bool(compute_persistence(graph, means).item() < MAX_FITTED_PERSISTENCE):
        coefficients, shrunk_mask = stabilise_coefficients(
            graph, coefficients, means, MAX_FITTED_PERSISTENCE
        )
    models = {}
    excluded: dict[str, str] = {}
    for name, nodes in get_modelled_nodes(graph).items():
        residuals = np.stack([fits[node].residuals.T for node in nodes], axis=1)
        counts = (~np.isnan(residuals)).sum(axis=(0, 1))
        excluded |= {log.participants[i]: name for i in np.flatnonzero(counts < MIN_RESIDUAL_COUNT)}
        # Uncentred residuals would undo the shrinkage of the intercept.
        residuals -= np.nansum(residuals, axis=(0, 1)) / np.maximum(counts, 1)
        equations = tuple(build_equation(graph, node, coefficients[node]) for node in nodes)
        models[name] = VariableModel(equations, residuals if name in scales else None)
    included_indices = [i for i, name in enumerate(log.participants) if name not in excluded]
    if not included_indices:
        raise InputError(
            f"No participant has {MIN_RESIDUAL_COUNT} usable values of every variable; most often "
            f"{pd.Series(excluded).mode()[0]} has too few. Fit a longer log, or a smaller graph."
        )
    testbed = rescale_testbed(
        Testbed(graph, log.participants, models, log.day_counts, noise="random"),
        {name: (-centre / scale, 1 / scale) for name, (centre, scale) in scales.items()},
    )
    unavailable_counts = (~log.available & enrolled_mask).sum(axis=0)
    unavailable_fraction = unavailable_counts / np.maximum(enrolled_mask.sum(axis=0), 1)
    testbed = replace(
        testbed,
        models={
            name: _update_model_from_log(
                model, graph.variables[name].family or NORMAL, log.values[name], enrolled_mask
            )
            for name, model in testbed.models.items()
        },
        available_fraction=1 - unavailable_fraction if unavailable_fraction.any() else None,
        scales=scales,
    )
    stabilised_participants = [log.participants[i] for i in included_indices if shrunk_mask[i]]
    log = log.select_participants(included_indices)
    testbed = testbed.select_participants(log.participants)
    draws = {node: fit.draws for node, fit in fits.items()}
    effects = [
        estimate_total_effect(testbed, draws, log.day_count, arm) for arm in range(1, len(log.arms))
    ]
    return GraphFit(
        testbed,
        log,
        population=_build_population_table(graph, fits),
        excluded_participants=excluded,
        total_effects=effects,
        is_stable=is_stable,
        stabilised_participants=stabilised_participants,
    )


def _resolve_families(graph: Graph, log: TrialLog) -> Graph:
    """Check declared families against the log, and declare those inferred to be integer."""
    declarations = []
    for name, values in log.values.items():
        family = graph.variables[name].family
        if np.isnan(values).all():
            raise InputError(f"The log has no value of {name}.")
        if family and not family.contains(values):
            conflict = "more than 0 and 1" if family == BINARY else "other values"
            raise InputError(
                f"The graph says that {name} is {family.graph_attribute}, but the log has "
                f"{conflict}."
            )
        if family is None and (inferred_family := infer_family(values)).is_integer:
            declarations.append(f"{name} [{inferred_family.graph_attribute}]\n")
    return parse_graph("".join([graph.text, "\n", *declarations])) if declarations else graph


def build_coefficient_table(testbed: Testbed) -> pd.DataFrame:
    """Tabulate each participant's coefficients, in the testbed's units and standardised.

    The columns are `variable`, `slot` (0 if daily), `term`, `participant`, `coefficient` and
    `standardised`.
    """
    standardised = rescale_testbed(testbed, testbed.scales)
    columns = [_stack_coefficients(testbed), _stack_coefficients(standardised)]
    table = pd.concat(columns, axis=1, keys=["coefficient", "standardised"])
    return table.reset_index(names=["variable", "slot", "term", "participant"])


def find_sign_violations(graph: Graph, population: pd.DataFrame) -> list[str]:
    """List edges whose mean coefficient contradicts their sign by over two standard errors."""
    estimates = {(row.variable, row.slot, row.term): row for row in population.itertuples()}
    edges = []
    for node in graph.nodes:
        for (parent,) in (term for term in graph.build_terms(node) if len(term) == 1):
            estimate: Any = estimates[node.name, node.slot, parent.label]
            sign = graph.get_edge_sign(graph.as_action(parent), node)
            if sign * estimate.mean < -2 * estimate.se:
                edges.append(f"{parent.label} -> {node.label}")
    return edges


def _stack_coefficients(testbed: Testbed) -> pd.Series:
    """Stack all coefficients, indexed by variable, slot, term and participant."""
    rows = {}
    for node in chain(*get_modelled_nodes(testbed.graph).values()):
        for predictor, multiplier in testbed.get_equation_components(node):
            for term, row in predictor.list_terms():
                rows[node.name, node.slot, format_testbed_term(multiplier + term)] = row
    return pd.DataFrame(rows, index=list(testbed.participants)).unstack()


def _build_population_table(graph: Graph, fits: dict[Node, NodeFit]) -> pd.DataFrame:
    rows = [
        (node.name, node.slot, format_testbed_term(term), *estimates)
        for node, fit in fits.items()
        for term, *estimates in zip(
            graph.build_terms(node), fit.mean, fit.se, fit.sd_between, strict=True
        )
    ]
    return pd.DataFrame(rows, columns=["variable", "slot", "term", "mean", "se", "sd_between"])


def _compute_scale(values: Array) -> float:
    return float(np.nanstd(values)) if np.nanmax(values) > np.nanmin(values) else 1.0


def _compute_enrolled_mask(log: TrialLog) -> Mask:
    """Mark each participant's first to last decision point, in the shape of `log.present`."""
    present = log.present.reshape(-1, len(log.participants))
    from_first_mask = np.logical_or.accumulate(present)
    until_last_mask = np.logical_or.accumulate(present[::-1])[::-1]
    return (from_first_mask & until_last_mask).reshape(log.present.shape)


def _compute_missing_fraction(values: Array, enrolled_mask: Mask) -> Array:
    """Compute the fraction of each participant's values that are missing during enrolment."""
    if values.shape != enrolled_mask.shape:  # A daily variable has a single slot.
        enrolled_mask = enrolled_mask.max(axis=1, keepdims=True)
    missing_counts = (np.isnan(values) & enrolled_mask).sum(axis=(0, 1))
    return missing_counts / np.maximum(enrolled_mask.sum(axis=(0, 1)), 1)


def _update_model_from_log(
    model: VariableModel, family: Family, values: Array, enrolled_mask: Mask
) -> VariableModel:
    """Set a model's family, limits, initial values, fitted means and missingness from the log.

    `values` has shape (days, slots or 1, participants), and `enrolled_mask` has shape
    (days, slots, participants).
    """
    # Least squares has already averaged over any floor or ceiling, so clipping to the log's range
    # would attenuate the effects a second time. The limits only stop feedback from diverging.
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    missing_fraction = _compute_missing_fraction(values, enrolled_mask)
    series = values.reshape(-1, values.shape[2])
    first_values = series[(~np.isnan(series)).argmax(axis=0), np.arange(values.shape[2])]
    return replace(
        model,
        limits=(low - (high - low), high + (high - low)),
        initial_values=first_values,
        family=family,
        fitted_means=values - model.residuals
        if family.is_integer and model.residuals is not None
        else None,
        missing_fraction=missing_fraction if missing_fraction.any() else None,
    )

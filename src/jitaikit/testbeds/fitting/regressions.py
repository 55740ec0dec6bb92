"""Linear mixed models of each variable on its parents, with multiple imputation of the parents.

Only observed values are used as responses. A missing parent is drawn from its distribution given
its own parents and its children under the current fit, and the fits are repeated and pooled
(substantive-model-compatible imputation; Bartlett, Seaman, White and Carpenter 2015).
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from jitaikit.causal.graph import Graph
from jitaikit.core.model.arms import build_arm_indicators, get_arm_indicator_names
from jitaikit.core.model.equations import LinearPredictor
from jitaikit.core.model.terms import Node, Term, evaluate_term, increment_node
from jitaikit.core.model.variables import Phase
from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.stats.mixed_effects import MixedFit, fit_mixed_model
from jitaikit.stats.regression import BatchedRegression
from jitaikit.testbeds.graph_equations import get_modelled_nodes
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array, Mask
from jitaikit.utils.settings import Scales

BURN_IN_ITERATIONS, IMPUTATION_COUNT, POSTERIOR_DRAW_COUNT = 25, 40, 2_000
# Variable names cannot contain a space, so these cannot collide with one.
_UNAVAILABLE, _CENTRED_PREFIX = "not available", "centred "
# Fits needed for the offset in `_MixedRegression.refit` to converge.
_CENTRING_ITERATIONS = 3


class NodeFit(NamedTuple):
    """One node's standardised estimates, with terms in the order of `graph.build_terms(node)`.

    Attributes
    ----------
    coefficients : ndarray, shape (terms, participants)
        Each participant's posterior mean.
    mean, se : ndarray, shape (terms,)
        Population mean and its standard error.
    sd_between : ndarray, shape (terms,)
        Standard deviation between participants.
    draws : ndarray, shape (terms, draws)
        Posterior draws of the population mean.
    residuals : ndarray, shape (participants, days)
        Residuals, NaN on days that were not used in the fit.
    """

    coefficients: Array
    mean: Array
    se: Array
    sd_between: Array
    draws: Array
    residuals: Array


class _Panel:
    """Each node's standardised values. Values and masks have shape (participants, days).

    Missing values are 0 until they are imputed, and values before the first day are 0.
    """

    def __init__(self, graph: Graph, log: TrialLog, scales: Scales) -> None:
        self.graph, self.day_count, self.max_lag = graph, log.day_count, graph.max_lag
        # Nothing is assumed about a day without decisions, not even that it was untreated.
        self.logged_mask: Mask = np.asarray(log.present.any(axis=1)).T
        self.observed_masks: dict[Node, Mask] = {}
        self._values: dict[Node, Array] = {}
        actions = build_arm_indicators(graph.action, log.action, len(graph.arms))
        self.indicator_names = get_arm_indicator_names(graph.action, len(graph.arms))
        centred_actions = {
            _CENTRED_PREFIX + name: log.compute_centred_action(arm)
            for arm, name in enumerate(self.indicator_names, 1)
        }
        self.has_varying_probability = any(
            (centred_actions[_CENTRED_PREFIX + name] != actions[name]).any()
            for name in self.indicator_names
        )
        variables = {**log.values, **actions, **centred_actions, _UNAVAILABLE: ~log.available}
        for name, values in variables.items():
            centre, scale = scales.get(name, (0.0, 1.0))
            is_per_slot = name not in graph.variables or graph.variables[name].phase.is_per_slot
            standardised = (values.transpose(1, 2, 0) - centre) / scale
            for slot, slot_values in enumerate(standardised, start=1 if is_per_slot else 0):
                self.observed_masks[Node(name, slot)] = ~np.isnan(slot_values)
                self._values[Node(name, slot)] = np.pad(
                    np.nan_to_num(slot_values), [(0, 0), (self.max_lag, 0)]
                )

    def get_value(self, node: Node) -> Array:
        """Return a view of a node's values, which imputation updates in place."""
        start = self.max_lag - node.lag
        return self._values[node._replace(lag=0)][:, start : start + self.day_count]

    def get_centred_value(self, node: Node) -> Array:
        """Return a node's values, with an arm indicator centred on its logged probability."""
        if node.name in self.indicator_names:
            node = node._replace(name=_CENTRED_PREFIX + node.name)
        return self.get_value(node)

    def compute_coverage_mask(self, node: Node) -> Mask:
        """Mark the days on which the log covers the day of a node and of all its parents."""
        mask = self.logged_mask.copy()
        for lag in {parent.lag for parent in self.graph.get_parents(node)}:
            mask &= np.pad(self.logged_mask, [(0, 0), (lag, 0)])[:, : self.day_count]
        return mask

    def compute_applicable_mask(self, node: Node) -> Mask:
        """Mark the days on which a node's equation applies.

        If its own slot's action is a parent, the participant must also be available, because
        only then can treatment be compared with no treatment.
        """
        mask = self.compute_coverage_mask(node)
        if Node(self.graph.action, node.slot) in self.graph.get_parents(node):
            return mask & (self.get_value(Node(_UNAVAILABLE, node.slot)) == 0)
        return mask


class _MixedRegression:
    """One variable's linear mixed model, with the history of its fits.

    Slots share their coefficients, except for the intercept and the action's main effect.
    """

    def __init__(self, nodes: list[Node], panel: _Panel) -> None:
        self.panel, graph = panel, panel.graph
        self.row_masks = {
            node: panel.compute_applicable_mask(node) & panel.observed_masks[node] for node in nodes
        }
        self.terms = {
            node: graph.build_terms(node) + self._build_adjustment_terms(node) for node in nodes
        }
        self.row_count = sum(int(mask.sum()) for mask in self.row_masks.values())
        keys_by_node = {
            node: [self._list_column_keys(node, term) for term in terms]
            for node, terms in self.terms.items()
        }
        columns = dict.fromkeys(
            key for term_keys in keys_by_node.values() for keys in term_keys for key in keys
        )
        self.column_count, name = len(columns), nodes[0].name
        limits.check_count(
            f"The number of terms that explain {name}", self.column_count, limits.MAX_FEATURES
        )
        if self.row_count < 2 * self.column_count:
            raise InputError(
                f"{name} has {self.column_count} coefficients, but only {self.row_count} usable "
                "values in the log. Give it fewer parents or shorter lags in the graph."
            )
        # Of shape (terms, columns): each maps the regression's coefficients to a node's.
        self.term_matrices = {
            node: np.array([[key in keys for key in columns] for keys in term_keys], dtype=float)
            for node, term_keys in keys_by_node.items()
        }
        self.fits: list[MixedFit] = []

    def _build_adjustment_terms(self, node: Node) -> tuple[Term, ...]:
        """Build unavailability indicators for the other slots whose action or outcome is a parent.

        Unavailability forces no treatment, so its direct effect would confound the action's.
        """
        graph, get_value = self.panel.graph, self.panel.get_value
        slot_lags = {
            (parent.slot, parent.lag)
            for parent in graph.get_parents(node)
            if graph.get_phase(parent) in (Phase.ACTION, Phase.AFTER)
        }
        indicators = (
            Node(_UNAVAILABLE, slot, lag)
            for slot, lag in sorted(slot_lags - {(node.slot, node.lag)})
        )
        row_mask = self.row_masks[node]
        return tuple(
            (indicator,) for indicator in indicators if get_value(indicator)[row_mask].any()
        )

    def _list_column_keys(self, node: Node, term: Term) -> list[Hashable]:
        """List the design matrix columns whose coefficients sum to the coefficient of `term`."""
        graph = self.panel.graph
        if not node.slot:
            # A parent at several slots also has a common coefficient; otherwise shrinkage would
            # attenuate its total effect.
            common_key = _strip_slots(term)
            match_count = sum(_strip_slots(other) == common_key for other in self.terms[node])
            return [term, common_key] if match_count > 1 else [term]
        if graph.slots == 1:
            return [term]
        # Factors are identified by their distance from `node`, so that slots share the column.
        common_key = tuple(
            (name, lag * graph.slots + node.slot - slot if slot else lag)
            for name, slot, lag in term
        )
        slot_specific_terms = (), (Node(graph.action, node.slot),)
        is_slot_specific = tuple(map(graph.as_action, term)) in slot_specific_terms
        return [common_key, (common_key, node.slot)] if is_slot_specific else [common_key]

    def refit(self) -> MixedFit:
        """Fit the model to the panel's current values, and append the result to `fits`.

        The regressors use the centred action. With f the previous fit's linear predictor, the
        offset f(action) - f(centred action) is subtracted from the response, so that the other
        coefficients are those of the model in the uncentred action.
        """
        panel = self.panel
        regression = BatchedRegression(self.column_count, len(panel.logged_mask))
        previous = self.build_predictors(self.fits[-1].coefficients) if self.fits else {}
        for node, terms in self.terms.items():
            response = panel.get_value(node).T
            if previous and panel.has_varying_probability:
                evaluate = previous[node].evaluate
                offset = evaluate(panel.get_value) - evaluate(panel.get_centred_value)
                response = response - offset.T
            # Axes are (day, column, participant). The last column is the response.
            rows = np.zeros((len(response), self.column_count + 1, response.shape[1]))
            rows[:, -1] = response
            for term, column_weights in zip(terms, self.term_matrices[node], strict=True):
                regressor = evaluate_term(term, panel.get_centred_value)
                rows[:, np.flatnonzero(column_weights)] += regressor.T[:, None]
            regression.add_rows(rows, self.row_masks[node].T)
        self.fits.append(
            fit_mixed_model(
                regression.get_gram_matrices(), self.row_count, self.fits[-1] if self.fits else None
            )
        )
        return self.fits[-1]

    def build_predictors(self, coefficients: Array) -> dict[Node, LinearPredictor]:
        """Build each node's predictor from coefficients of shape (columns, participants)."""
        return {
            node: LinearPredictor(terms, self.term_matrices[node] @ coefficients)
            for node, terms in self.terms.items()
        }

    def combine_fits(self, fit_count: int, rng: np.random.Generator) -> dict[Node, NodeFit]:
        """Pool the last `fit_count` fits by Rubin's rules.

        For m fits, the covariance of the population mean is W + (1 + 1 / m) B, where W is the
        mean within-imputation covariance and B is the between-imputation covariance.
        """
        fits, node_fits, get_value = self.fits[-fit_count:], {}, self.panel.get_value
        means = np.array([fit.mean for fit in fits])
        deviations = means - means.mean(axis=0)
        between_covariance = deviations.T @ deviations / max(len(fits) - 1, 1)
        within_covariance = np.mean([fit.covariance for fit in fits], axis=0)
        covariance = within_covariance + between_covariance * (1 + 1 / len(fits))
        random_effect_variance = np.mean([fit.between_variance for fit in fits], axis=0)
        errors = rng.multivariate_normal(
            np.zeros(self.column_count), covariance, POSTERIOR_DRAW_COUNT, method="eigh"
        ).T
        # Student's t, because the random-effect variances are estimated from the same participants.
        df = max(len(self.panel.logged_mask) - 1, 2)
        errors /= np.sqrt(rng.chisquare(df, POSTERIOR_DRAW_COUNT) / df)
        predictors = self.build_predictors(np.mean([fit.coefficients for fit in fits], axis=0))
        for node, predictor in predictors.items():
            term_count, row_mask = len(self.panel.graph.build_terms(node)), self.row_masks[node]
            term_matrix = self.term_matrices[node][:term_count]
            coefficients = predictor.coefficients[:term_count].copy()
            fitted = LinearPredictor(predictor.terms[:term_count], coefficients).evaluate(get_value)
            # A testbed has no adjustment terms, so their mean is added to the intercept.
            adjustment_sum = ((predictor.evaluate(get_value) - fitted) * row_mask).sum(1)
            adjustment = adjustment_sum / np.maximum(row_mask.sum(1), 1)
            coefficients[0] += adjustment
            mean = term_matrix @ means.mean(axis=0)
            mean[0] += adjustment.mean()
            residuals = get_value(node) - fitted - adjustment[:, None]
            node_fits[node] = NodeFit(
                coefficients=coefficients,
                mean=mean,
                se=np.sqrt(np.diag(term_matrix @ covariance @ term_matrix.T)),
                sd_between=np.sqrt(term_matrix @ random_effect_variance),
                draws=mean[:, None] + term_matrix @ errors,
                residuals=np.where(row_mask, residuals, np.nan),
            )
        return node_fits


def _strip_slots(term: Term) -> Hashable:
    return tuple((node.name, node.lag) for node in term)


def fit_nodes(graph: Graph, log: TrialLog, scales: Scales, seed: int) -> dict[Node, NodeFit]:
    """Fit the equation of every node except the actions, on values standardised by `scales`.

    `seed` always affects the posterior draws, but affects the estimates only if a parent has
    missing values.
    """
    panel, rng = _Panel(graph, log, scales), np.random.default_rng(seed)
    regressions = {
        name: _MixedRegression(nodes, panel) for name, nodes in get_modelled_nodes(graph).items()
    }
    # For each parent with missing values, its children and the lag of each edge.
    incomplete_parents: dict[Node, list[tuple[Node, int]]] = {}
    for child in graph.nodes:
        for parent in graph.get_parents(child):
            if (panel.logged_mask & ~panel.observed_masks[node := parent._replace(lag=0)]).any():
                incomplete_parents.setdefault(node, []).append((child, parent.lag))
    for _ in range(_CENTRING_ITERATIONS if panel.has_varying_probability else 1):
        fits = {name: regression.refit() for name, regression in regressions.items()}
    for _ in range(BURN_IN_ITERATIONS + IMPUTATION_COUNT if incomplete_parents else 0):
        predictors: dict[Node, LinearPredictor] = {}
        for name, regression in regressions.items():
            predictors |= regression.build_predictors(fits[name].draw(rng))
        noise_variances = {name: fit.noise_variance for name, fit in fits.items()}
        for node, children in incomplete_parents.items():
            _impute_node(node, children, predictors, noise_variances, panel, rng)
        fits = {name: regression.refit() for name, regression in regressions.items()}
    fit_count = IMPUTATION_COUNT if incomplete_parents else 1
    node_fits: dict[Node, NodeFit] = {}
    for regression in regressions.values():
        node_fits |= regression.combine_fits(fit_count, rng)
    return node_fits


def _impute_node(
    node: Node,
    children: list[tuple[Node, int]],
    predictors: Mapping[Node, LinearPredictor],
    noise_variances: Mapping[str, float],
    panel: _Panel,
    rng: np.random.Generator,
) -> None:
    """Redraw a node's missing values in `panel` by one Gibbs sweep.

    The full conditional of a value x is normal, with mean x + gradient / precision, where the
    gradient is that of the log density at x. Days that share no equation are drawn together.
    """
    get_value = panel.get_value
    values, missing_mask = get_value(node), panel.logged_mask & ~panel.observed_masks[node]
    stride = max(lag for _, lag in children) + 1
    coverage_mask = panel.compute_coverage_mask(node)
    for offset in range(stride):
        # Where the parents' days are not logged, the standardised value has a N(0, 1) prior.
        precision = np.where(coverage_mask, 1 / noise_variances[node.name], 1.0)
        gradient = precision * (coverage_mask * predictors[node].evaluate(get_value) - values)
        for child, lag in children:
            # Actions are never missing, so a child's equation is linear in each missing parent,
            # and a unit difference gives the exact slope.
            parent, mean = node._replace(lag=lag), predictors[child].evaluate(get_value)
            incremented_mean = predictors[child].evaluate(increment_node(get_value, parent))
            slope = (incremented_mean - mean) * panel.compute_applicable_mask(child)
            variance = noise_variances[child.name]
            parent_days = np.s_[:, : max(panel.day_count - lag, 0)]
            precision[parent_days] += (slope**2 / variance)[:, lag:]
            gradient[parent_days] += (slope * (get_value(child) - mean) / variance)[:, lag:]
        step = gradient / precision + rng.standard_normal(values.shape) / np.sqrt(precision)
        values += step * (missing_mask & (np.arange(panel.day_count) % stride == offset))

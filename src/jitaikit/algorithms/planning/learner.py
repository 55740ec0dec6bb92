"""The graph learner, which refits a causal graph's equations at each update and plans with them."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from jitaikit.algorithms.base import (
    Design,
    Pilot,
    PilotFit,
    Standardiser,
    round_scale,
    round_significant_digits,
)
from jitaikit.algorithms.planning.equation_fit import EquationFit
from jitaikit.algorithms.planning.model import Effect, PlanningModel, Slopes
from jitaikit.algorithms.planning.policy import HorizonDays, PlanningAlgorithm
from jitaikit.algorithms.planning.regressors import (
    PriorScales,
    RegressorColumn,
    build_observed_graph,
    build_regressor_columns,
)
from jitaikit.algorithms.planning.sufficient_statistics import PoolingGroups, RunningScale
from jitaikit.algorithms.warm_up import WarmUp
from jitaikit.causal.graph import Graph
from jitaikit.core.contracts import Algorithm, Batch, Day
from jitaikit.core.derivations import fill_missing
from jitaikit.core.model.terms import Node, NodeLookup, Term, sum_terms
from jitaikit.errors import InputError
from jitaikit.kernels.normal_cdf import compute_normal_cdf
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import PositiveFloat, Scales, Settings

# Added to denominators, so that 0 / 0 evaluates to 0.
_EPSILON = 1e-150
# Scales the exploration bonus of a non-negative effect, whose rectified mean already increases
# with its uncertainty.
_NON_NEGATIVE_BONUS_FACTOR = 0.4


class CoefficientPrior(Settings):
    """The prior of one standardised coefficient, as an entry of `GraphLearner.priors`."""

    mean: float
    population_sd: PositiveFloat
    between_sd: PositiveFloat


class GraphLearner(PlanningAlgorithm):
    """Settings of the `graph` algorithm, whose method is in docs/graph-learner.md.

    The defaults were tuned on the HeartSteps testbed's even-numbered participants.
    """

    pooled: bool = True
    horizon_days: HorizonDays = 12
    warm_up_days: int = Field(3, ge=1)
    # Scales the advantage's standard deviation: 1 is like Thompson sampling, and 0 is greedy.
    exploration: float = Field(0.05, ge=0, le=100)
    # Weight of the exploration bonus: the days over which a decision's information is exploited.
    curiosity_days: float = Field(100, ge=0, le=limits.MAX_DAYS)
    # The first three fields of `PriorScales`.
    effect_size: float = Field(0.1, ge=1e-3, le=10)
    person_spread: float = Field(0.09, ge=1e-3, le=10)
    direct_share: float = Field(0.1, ge=1e-3, le=1)
    # A variable without an entry is standardised by its running mean and standard deviation.
    scales: Scales = Field(default_factory=dict)
    # Variable -> regressor -> a prior that overrides the default from `PriorScales`.
    priors: dict[str, dict[str, CoefficientPrior]] = Field(default_factory=dict)

    def get_warm_up(self) -> WarmUp:
        return WarmUp.from_day_count(self.warm_up_days)

    def configure(self, algorithm: Algorithm) -> None:
        algorithm.pooled = self.pooled

    def build_model(self, design: Design, batch: Batch) -> PlanningModel:
        return _FittedEquations(self, design, PoolingGroups(batch.shape, self.pooled))

    def build_columns(self, graph: Graph) -> dict[str, list[RegressorColumn]]:
        """Build each variable's regressors, for a `graph` from `build_observed_graph`."""
        prior_scales = PriorScales(self.effect_size, self.person_spread, self.direct_share)
        overrides = {
            (name, term): prior
            for name, term_priors in self.priors.items()
            for term, prior in term_priors.items()
        }
        columns = {}
        for name in dict.fromkeys(node.name for node in graph.nodes if node.name != graph.action):
            defaults = build_regressor_columns(graph, name, prior_scales)
            limits.check_count(
                f"The number of {name}'s regressors", len(defaults), limits.MAX_FEATURES
            )
            columns[name] = [
                column._replace(**dict(overrides.pop((name, column.name), ())))
                for column in defaults
            ]
        if overrides:
            name, term = min(overrides)
            raise InputError(
                f"`priors` gives {name} the regressor {term!r}, which it does not have in this "
                "graph. After a change of graph, run `priors` again."
            )
        return columns

    def compute_probability(
        self, advantage: Effect, treated_yesterday: Array, participant_day: Array
    ) -> Array:
        """Compute Phi((m + bonus) / (`exploration` s)), for an advantage with mean m and sd s.

        Repeating yesterday's actions gives no information on their effect, so the bonus favours a
        change. It approximates the value of information: the expected gain of a choice between 0
        and N(m, s^2) is phi(m / s) / (2 s) per unit of the variance reduction v. Therefore::

            bonus = curiosity_days * v * phi(m / s) / (2 s) * (1 - 2 treated_yesterday)
        """
        sd = np.sqrt(advantage.variance) + _EPSILON
        density = _compute_normal_pdf(advantage.mean / sd)
        information_value = advantage.variance_reduction * density / (2 * sd)
        bonus = self.curiosity_days * information_value * (1 - 2 * treated_yesterday)
        z = (advantage.mean + bonus) / (self.exploration * sd + _EPSILON)
        return self.get_warm_up().apply(compute_normal_cdf(z), participant_day, 2)

    def estimate_priors(self, pilot: Pilot) -> PilotFit:
        """Estimate priors as the population posterior of a pooled learner trained on `pilot`."""
        settings = self.model_copy(update={"pooled": True, "scales": {}, "priors": {}})
        model: _FittedEquations = pilot.train_learner(settings).model
        if unscaled := [name for name, scale in model.scales.items() if scale.count.item() < 2]:
            raise InputError(f"The log has fewer than two values of {unscaled[0]}.")
        rows: list[tuple[Any, ...]] = [
            (name, column.name, *map(round_significant_digits, (mean, variance**0.5, between**0.5)))
            for name, fit in model.fits.items()
            for column, mean, variance, between in zip(
                fit.columns,
                *map(np.ravel, (fit.mean, fit.variance, fit.between_variance)),
                strict=True,
            )
        ]
        priors: dict[str, dict[str, dict[str, float]]] = {name: {} for name in model.fits}
        for name, term, *parameters in rows:
            priors[name][term] = dict(zip(CoefficientPrior.model_fields, parameters, strict=True))
        scales = {
            name: round_scale(scale.centre.item(), scale.sd.item())
            for name, scale in model.scales.items()
        }
        table = pd.DataFrame(rows, columns=["part", "term", "mean", "se", "sd_between"])
        table.insert(3, "sd", np.hypot(table["se"], table["sd_between"]))
        table["spread"] = "estimated"
        return PilotFit({"scales": scales, "priors": priors}, table)


def _compute_normal_pdf(z: Array) -> Array:
    return np.exp(-0.5 * z.clip(-30, 30) ** 2) / np.sqrt(2 * np.pi)


def compute_rectified_moments(mean: Array, sd: Array, sign: int) -> tuple[Array, Array]:
    """Compute the mean and variance of X ~ N(`mean`, `sd`^2), rectified to have `sign`.

    The rectified variable is max(X, 0) if `sign` is 1, min(X, 0) if it is -1, and X if it is 0.
    The computation is elementwise. For max(X, 0), with z = mean / sd::

        m = mean Phi(z) + sd phi(z),    variance = mean m + sd^2 Phi(z) - m^2
    """
    if not sign:
        return mean, sd**2
    mean = sign * mean
    z = mean / (sd + _EPSILON)
    cdf = compute_normal_cdf(z)
    m = np.maximum(mean * cdf + sd * _compute_normal_pdf(z), 0)
    return sign * m, np.maximum(mean * m + sd**2 * cdf - m**2, 0)


def _get_slot_index(node: Node) -> int:
    """Return the index of `node` among its variable's nodes; 0 for a daily variable."""
    return max(node.slot - 1, 0)


class _PendingRewards(NamedTuple):
    """A day's rows of the reward's regression, held until every decision's reward has arrived."""

    rows: Array
    pending_count: Array


class _FittedEquations(PlanningModel):
    def __init__(self, settings: GraphLearner, design: Design, groups: PoolingGroups) -> None:
        self.graph, self.shape = build_observed_graph(design.get_validated_graph()), groups.shape
        self.parents, columns = self.graph.edges, settings.build_columns(self.graph)
        self.nodes = {name: self.graph.get_nodes(name) for name in columns}
        fixed_scales = Standardiser(settings.scales, design.variables).scales
        self.scales = {name: RunningScale(groups, fixed_scales.get(name)) for name in columns}
        self.fits = {
            name: EquationFit(name, columns[name], len(nodes), groups, is_daily=not nodes[0].slot)
            for name, nodes in self.nodes.items()
        }
        self.pending_rewards: dict[int, _PendingRewards] = {}
        # Node -> the terms that are summed in each column.
        self.terms = {
            node: [column.terms[slot_index] for column in columns[name]]
            for name, nodes in self.nodes.items()
            for slot_index, node in enumerate(nodes)
        }
        # (parent, child) -> column index -> the terms that multiply the parent in that column.
        self.cofactors: dict[tuple[Node, Node], dict[int, list[Term]]] = {}
        for node, column_terms in self.terms.items():
            for index, terms in enumerate(column_terms):
                for term in terms:
                    for parent in term:
                        cofactor = tuple(factor for factor in term if factor != parent)
                        by_column = self.cofactors.setdefault((parent, node), {})
                        by_column.setdefault(index, []).append(cofactor)
        self._refit()

    def get_initial_value(self, node: Node) -> Array:
        return np.full((1, 1), np.nan)

    def forecast(self, node: Node, get_value: NodeLookup) -> Array:
        scale, fit = self.scales[node.name], self.fits[node.name]
        mean = np.zeros(self.shape)
        coefficients = fit.coefficients[:, _get_slot_index(node)]
        for terms, coefficient in zip(self.terms[node], coefficients, strict=True):
            mean += coefficient * sum_terms(terms, get_value)
        # Before a variable's first observation its scale is unknown, so the forecast is NaN.
        return np.where(scale.count > 0, np.where(np.isnan(mean), scale.centre, mean), np.nan)

    def compute_effect(self, action: Node, child: Node, get_value: NodeLookup) -> Effect:
        def get_value_or_centre(node: Node) -> Array:
            return fill_missing(get_value(node), self.scales[node.name].centre)

        mean, contrast = self._evaluate_slope(action, child, get_value_or_centre)
        sign = self.graph.get_edge_sign(action, child)
        mean, variance = compute_rectified_moments(mean, self._compute_sd(contrast, child), sign)
        # Actions that are summed in one regressor vary it jointly, which is more informative.
        action_count = len(self.terms[child][min(self.cofactors[action, child])])
        reduction = action_count * variance**2 / self.fits[child.name].noise_variance
        return Effect(mean, variance, reduction * (_NON_NEGATIVE_BONUS_FACTOR if sign > 0 else 1))

    def compute_slopes(self, get_average: NodeLookup) -> Slopes:
        return {
            child: {
                parent: self._compute_constrained_slope(parent, child, get_average)
                for parent in parents
                if parent.name != self.graph.action
            }
            for child, parents in self.parents.items()
        }

    def update(self, day: Day, get_recorded: NodeLookup, get_imputed: NodeLookup) -> None:
        for name, nodes in self.nodes.items():
            rows = np.empty((len(self.terms[nodes[0]]) + 1, len(nodes), *self.shape))
            for row, node in zip(rows.swapaxes(0, 1), nodes, strict=True):
                for index, terms in enumerate(self.terms[node]):
                    row[index] = sum_terms(terms, get_imputed)
                row[-1] = get_recorded(node)
            if name == self.graph.reward:
                decision_count = sum((step.present for step in day.steps), np.zeros(self.shape))
                self.pending_rewards[day.number] = _PendingRewards(rows, decision_count)
            else:
                self._add_rows(name, rows, day.number)
        for day_number in sorted({step.day for step in day.arrived} & self.pending_rewards.keys()):
            rows, pending_count = self.pending_rewards[day_number]
            # Only the rewards that arrived tonight are set, so that no row is added twice.
            rows[-1] = np.nan
            for step in (step for step in day.arrived if step.day == day_number):
                row = rows[:, min(step.slot, rows.shape[1]) - 1]
                np.copyto(row[-1], step.values[self.graph.reward], where=step.present)
                pending_count -= step.present
            self._add_rows(self.graph.reward, rows, day_number)
            if not pending_count.any():
                del self.pending_rewards[day_number]
        if day.updates:
            self._refit()

    def _add_rows(self, name: str, rows: Array, day: int) -> None:
        """Add `rows`, shaped (columns, slots, participants, runs), with the response last."""
        self.fits[name].row_sums.add(rows, day)
        self.scales[name].add(rows[-1])

    def _refit(self) -> None:
        for fit in self.fits.values():
            fit.fit(self.scales)

    def _compute_constrained_slope(self, parent: Node, child: Node, get_value: NodeLookup) -> Array:
        slope, contrast = self._evaluate_slope(parent, child, get_value)
        if sign := self.graph.get_edge_sign(parent, child):
            slope, _ = compute_rectified_moments(slope, self._compute_sd(contrast, child), sign)
        # An explosive autoregressive estimate would dominate every reward gradient.
        return slope.clip(-1, 1) if parent.name == child.name else slope

    def _evaluate_slope(
        self, parent: Node, child: Node, get_value: NodeLookup
    ) -> tuple[Array, dict[int, Array]]:
        """Return the posterior mean of d(child) / d(parent), and d(column) / d(parent) by index."""
        contrast = {
            j: sum_terms(terms, get_value) for j, terms in self.cofactors[parent, child].items()
        }
        coefficients = self.fits[child.name].coefficients[:, _get_slot_index(child)]
        return reduce(np.add, (coefficients[j] * x for j, x in contrast.items())), contrast

    def _compute_sd(self, contrast: dict[int, Array], child: Node) -> Array:
        """Compute the posterior standard deviation of a slope from its sparse `contrast`."""
        fit = self.fits[child.name]
        dense_contrast = np.zeros((len(fit.columns), *self.shape))
        for j, x in contrast.items():
            dense_contrast[j] = x
        return fit.compute_contrast_sd(dense_contrast, _get_slot_index(child))

"""The delayed-effect threshold (Liao et al. 2020), which a message's advantage must exceed.

It is the cost of the message's dosage to later rewards; `dosage_mdp` has the equations.
"""

from collections.abc import Callable, Sequence

import numpy as np

from jitaikit.algorithms.base import Design
from jitaikit.algorithms.thompson.dosage_mdp import DosageMdp
from jitaikit.algorithms.thompson.model import Coefficient, build_coefficients, build_prior
from jitaikit.algorithms.thompson.settings import ThompsonSettings
from jitaikit.core.contracts import Batch
from jitaikit.core.derivations import Dosage
from jitaikit.core.model.terms import Node, Term
from jitaikit.errors import InputError
from jitaikit.stats.lane_table import LaneTable
from jitaikit.stats.regression import BatchedRegression
from jitaikit.utils.arrays import Array


class ThresholdLearner:
    """The running estimates that parametrise the dosage MDP, and its current solution.

    These are the availability rate, the mean context, and two baseline regressions: on available
    but untreated decisions, and on unavailable ones. `register_term` returns a term's column in
    the Thompson learner's table, and assigns one if necessary.
    """

    def __init__(
        self,
        sampler: ThompsonSettings,
        design: Design,
        register_term: Callable[[Term], int],
        reward_column: int,
        batch: Batch,
    ) -> None:
        assert sampler.threshold
        self.settings = settings = sampler.threshold
        variables = design.variables
        self.dosage_name = variables.resolve(settings.dosage)
        self.is_pooled, self.get_participant_day = sampler.pooled, batch.get_participant_day
        self.shape = 1 if self.is_pooled else batch.shape[0], batch.shape[1]
        # Broadcasts masks over participants, so that a pooled model counts every participant's row.
        self.participant_mask = np.ones((batch.shape[0], 1), bool)
        self.lane_count = self.shape[0] * self.shape[1]
        self.last_prior_only_day = max(batch.entry, default=0) + settings.prior_only_days
        dosage, dosage_node = variables.derivations.get(self.dosage_name), Node(self.dosage_name)
        if not isinstance(dosage, Dosage) or dosage.decay > 0.995 or sampler.scales:
            raise InputError(
                f'The threshold needs a feature {settings.dosage!r} of kind "dosage" whose decay '
                "is at most 0.995, and a sampler without `scales`."
            )
        baseline, advantage = sampler.build_model(design)
        unavailable = build_coefficients(settings.unavailable or {}, variables) or baseline
        if any(term.count(dosage_node) > 1 for term, *_ in (*baseline, *advantage, *unavailable)):
            raise InputError(
                f"The threshold needs terms that are linear in the dosage {settings.dosage!r}."
            )
        self.dosage = dosage
        self.mdp = DosageMdp(dosage.decay, settings.discount, settings.other_message_chance)
        self.prior_curve = np.interp(self.mdp.grid, settings.prior_dosages, settings.prior_values)
        self.untreated_fit, self.unavailable_fit = (
            _BaselineFit(model, dosage_node, register_term, reward_column, self.lane_count)
            for model in (baseline, unavailable)
        )
        term_lists = (
            [coefficient.term for coefficient in advantage],
            self.untreated_fit.dosage_terms,
            self.unavailable_fit.dosage_terms,
        )
        all_contexts = (_drop_factor(term, dosage_node) for terms in term_lists for term in terms)
        # The first context is the intercept, whose total is the row count.
        contexts = list(dict.fromkeys([(), *all_contexts]))
        self.effect_line, self.untreated_line, self.unavailable_line = (
            _DosageLine(terms, dosage_node, dosage, contexts) for terms in term_lists
        )
        self.context_columns = np.array([register_term(term) for term in contexts])
        self.context_totals = np.zeros((len(contexts), 1, 1))
        self.available_counts = np.zeros((1, 1))
        self.costs = self.mdp.solve(*np.full((4, self.lane_count), np.nan))

    def add_rows(
        self, table: LaneTable, present_mask: Array, available_mask: Array, actions: Array
    ) -> None:
        """Add the rows of `table`. The other arguments broadcast to (rows, participants, runs)."""
        row_mask = present_mask & table.find_complete_rows() & self.participant_mask
        available_row_mask = row_mask & available_mask
        self.untreated_fit.add_rows(table, available_row_mask & (actions == 0))
        self.unavailable_fit.add_rows(table, row_mask & ~available_mask)
        self.available_counts = self.available_counts + self._sum_rows(available_row_mask)
        contexts = np.where(row_mask, table.get_columns(self.context_columns), 0.0)
        self.context_totals = self.context_totals + self._sum_rows(contexts)

    def _sum_rows(self, values: Array) -> Array:
        """Sum (..., rows, participants, runs or 1) over rows and, if pooled, over participants."""
        total = values.sum(axis=-3)
        return total.sum(axis=-2, keepdims=True) if self.is_pooled else total

    def update(self, advantage_mean: Array, noise_variance: float) -> None:
        """Solve the MDP at the current estimates. `advantage_mean` is shaped (terms, lanes)."""
        # A lane without rows has NaN means, for which the threshold is the prior curve.
        row_counts = np.where(self.context_totals[0] > 0, self.context_totals[0], np.nan)
        context_means, availability = self.context_totals / row_counts, np.empty(self.shape)
        availability[...] = self.available_counts / row_counts
        _, untreated_slope = self.untreated_line.evaluate(
            context_means, self.untreated_fit.compute_mean(noise_variance), self.shape
        )
        _, unavailable_slope = self.unavailable_line.evaluate(
            context_means, self.unavailable_fit.compute_mean(noise_variance), self.shape
        )
        slope = unavailable_slope + availability * (untreated_slope - unavailable_slope)
        effect = self.effect_line.evaluate(context_means, advantage_mean, self.shape)
        self.costs = self.mdp.solve(availability, slope, *effect)

    def evaluate(self, standardised_dosage: Array, day: int) -> Array:
        """Evaluate the threshold at values of the dosage feature, shaped (participants, runs)."""
        dosage = self.dosage.unstandardise(standardised_dosage)
        threshold = self.costs.evaluate(
            dosage.reshape(-1, self.lane_count), self.settings.weight, self.prior_curve
        ).reshape(dosage.shape)
        if day <= self.last_prior_only_day:
            is_prior_only = self.get_participant_day(day) <= self.settings.prior_only_days
            prior = np.interp(dosage, self.mdp.grid, self.prior_curve)
            return np.where(is_prior_only, prior, threshold)
        return threshold


def _drop_factor(term: Term, factor: Node) -> Term:
    return tuple(node for node in term if node != factor)


class _DosageLine:
    """A linear model at the mean context, as a line in the unstandardised dosage.

    A term's context is the product of its factors other than the dosage.
    """

    def __init__(
        self, terms: Sequence[Term], dosage_node: Node, dosage: Dosage, contexts: list[Term]
    ) -> None:
        self.context_indices = np.array(
            [contexts.index(_drop_factor(term, dosage_node)) for term in terms], int
        )
        has_dosage = np.array([dosage_node in term for term in terms], bool)
        intercept = np.where(has_dosage, -dosage.centre / dosage.scale, 1.0)
        self.multipliers = np.array([intercept, has_dosage / dosage.scale])[..., None, None]

    def evaluate(self, context_means: Array, coefficients: Array, shape: tuple[int, int]) -> Array:
        """Compute the intercept and the slope, stacked as (2, *shape).

        `context_means` broadcasts to (contexts, *shape), and `coefficients` is (terms, lanes).
        """
        weights = self.multipliers * context_means[self.context_indices]
        return np.einsum("ltpr,tpr->lpr", weights, coefficients.reshape(-1, *shape))


class _BaselineFit:
    """A baseline regression, with the dosage terms last so that their marginal is cheap."""

    def __init__(
        self,
        model: Sequence[Coefficient],
        dosage_node: Node,
        register_term: Callable[[Term], int],
        reward_column: int,
        lane_count: int,
    ) -> None:
        sorted_model = sorted(model, key=lambda coefficient: dosage_node in coefficient.term)
        terms = [coefficient.term for coefficient in sorted_model]
        self.dosage_terms = [term for term in terms if dosage_node in term]
        columns = *map(register_term, terms), reward_column
        self.products = np.array([(column, -1) for column in columns])
        self.prior = build_prior(sorted_model)
        self.sums = BatchedRegression(len(terms), lane_count)

    def add_rows(self, table: LaneTable, row_mask: Array) -> None:
        self.sums.add_rows(table, row_mask, self.products)

    def compute_mean(self, noise_variance: float) -> Array:
        """Compute the posterior mean of the dosage terms' coefficients, shaped (terms, lanes)."""
        return self.sums.compute_posterior(self.prior, noise_variance, len(self.dosage_terms)).mean

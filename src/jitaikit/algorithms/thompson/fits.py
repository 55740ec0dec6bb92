"""Posteriors of a Thompson sampler: linear or logistic, with or without random effects."""

import numpy as np
from scipy.special import expit

from jitaikit.algorithms.thompson.model import Coefficient, build_prior
from jitaikit.algorithms.thompson.settings import ThompsonSettings
from jitaikit.errors import InputError
from jitaikit.stats.lane_table import LaneTable
from jitaikit.stats.mixed_effects import TwoLevelPosterior, VarianceComponents, estimate_variances
from jitaikit.stats.regression import BatchedRegression, Posterior
from jitaikit.utils.arrays import Array

_MAX_SCORING_STEPS, _MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 12, 200, 1e-6
# Rows are stored in blocks of about this many elements, so that a block fits the CPU cache.
_BLOCK_SIZE = 250_000


def check_binary_rewards(rewards: Array) -> None:
    """Raise `InputError` unless every reward is 0, 1 or NaN."""
    if (invalid := rewards[(rewards * (1 - rewards) != 0) & ~np.isnan(rewards)]).size:
        raise InputError(
            f"This sampler needs rewards of 0 or 1, and got {invalid[0]:g}. Recode the outcome "
            "with `equals`, and leave out any costs; or use the linear sampler."
        )


class LinearFit:
    """A Bayesian linear regression or linear mixed model, fitted in every run of a batch.

    `model` has the prior of each regressor, and `shape` is (participants, runs).
    """

    def __init__(
        self, settings: ThompsonSettings, model: list[Coefficient], shape: tuple[int, int]
    ) -> None:
        self.prior, self.shape, self.coefficient_count = build_prior(model), shape, len(model)
        self.prior_mean, self.prior_variance, between_variance = np.array(
            [coefficient[1:] for coefficient in model]
        ).T
        self.initial_noise_variance = settings.effective_noise_variance
        self.variances = VarianceComponents(
            between_variance[:, None], np.array([self.initial_noise_variance])
        )
        self.has_random_effect = between_variance > 0
        self.is_mixed = bool(self.has_random_effect.any())
        self.lane_count = shape[1] * (1 if settings.pooled and not self.is_mixed else shape[0])
        self.sums, self.row_counts = BatchedRegression(len(model), self.lane_count), np.zeros(shape)
        self.variance_update_interval = settings.estimate_variances_every
        self.last_variance_update_day = 0

    def add(self, table: LaneTable, row_mask: Array, products: Array) -> None:
        """Add rows, with arguments as for `BatchedRegression.add_rows`."""
        self.sums.add_rows(table, row_mask, products)
        if self.variance_update_interval:
            self.row_counts += (row_mask & table.find_complete_rows()).sum(axis=0)

    def compute_posterior(self, day: int, trailing_count: int) -> Posterior | TwoLevelPosterior:
        """Compute the marginal posterior of the last `trailing_count` coefficients after `day`."""
        if self._should_estimate_variances(day):
            self._estimate_variances(day, self.row_counts.sum(axis=0))
        return self._compute_conditional_posterior(trailing_count)

    def _should_estimate_variances(self, day: int) -> bool:
        if not (interval := self.variance_update_interval):
            return False
        return day // interval != self.last_variance_update_day // interval

    def _compute_conditional_posterior(
        self, trailing_count: int | None
    ) -> Posterior | TwoLevelPosterior:
        """Compute the posterior given the current variance components."""
        if self.is_mixed:
            run_count = self.shape[1]
            return TwoLevelPosterior(
                self.sums, run_count, self.prior, self.variances, trailing_count
            )
        return self.sums.compute_posterior(self.prior, self.initial_noise_variance, trailing_count)

    def _estimate_variances(self, day: int, rows_per_run: Array | None) -> None:
        """Update the variance components by Fisher scoring.

        Scoring runs in units of the prior variances and the initial noise variance. The noise
        variance is fixed if `rows_per_run` is None. A run keeps its variances until it has two
        participants with data and two rows per coefficient.
        """
        self.last_variance_update_day = day
        between_unit, noise_unit = self.prior_variance[:, None], self.initial_noise_variance
        column_scales = np.sqrt(np.append(self.prior_variance, 1) / noise_unit)
        gram = self.sums.get_gram_matrices() * np.outer(column_scales, column_scales)[..., None]
        (between, noise), ones = self.variances, np.ones(self.shape[1])
        estimate = estimate_variances(
            BatchedRegression.from_gram_matrices(gram),
            (self.prior_mean / np.sqrt(self.prior_variance), np.ones(self.coefficient_count)),
            VarianceComponents(between / between_unit * ones, noise / noise_unit * ones),
            self.has_random_effect,
            rows_per_run,
            _MAX_SCORING_STEPS,
        ).variances
        has_enough_data = (self.row_counts > 0).sum(axis=0) > 1
        has_enough_data &= self.row_counts.sum(axis=0) >= 2 * self.coefficient_count
        self.variances = VarianceComponents(
            np.where(has_enough_data, estimate.between * between_unit, between),
            np.where(has_enough_data, estimate.noise * noise_unit, noise),
        )


class LogisticFit(LinearFit):
    """The Laplace approximation to the posterior of a logistic regression.

    The mode is found by iteratively reweighted least squares. Each Newton step is the linear fit
    of sqrt(w) (eta + (y - p) / w) on sqrt(w) x, where eta = x'coefficients, p = expit(eta) and
    w = p (1 - p).
    """

    def __init__(
        self, settings: ThompsonSettings, model: list[Coefficient], shape: tuple[int, int]
    ) -> None:
        super().__init__(settings, model, shape)
        self.mode = np.repeat(self.prior_mean[:, None], self.lane_count, axis=1)
        # Each block is (rows, columns, participants, runs). The columns are the regressors (0 in
        # an excluded row), the reward, and scratch space for sqrt(w) and the working response.
        self.blocks: list[Array] = []
        weight_column, response_column = len(model) + 1, len(model) + 2
        self.weighted_products = np.array(
            [*((column, weight_column) for column in range(len(model))), (response_column, -1)]
        )
        self.max_abs_regressors = np.zeros((len(model), self.lane_count))

    def add(self, table: LaneTable, row_mask: Array, products: Array) -> None:
        """Store the rows themselves, because each Newton step reweights them."""
        row_mask, cells = row_mask & table.find_complete_rows(), table.to_dense()
        rows = np.zeros((len(row_mask), len(products) + 2, *self.shape))
        for column, (first, second) in enumerate(products):
            values = cells[:, first] * (cells[:, second] if second >= 0 else 1)
            np.copyto(rows[:, column], values, where=row_mask)
        check_binary_rewards(rows[:, -3])
        self.row_counts += row_mask.sum(axis=0)
        max_abs = np.abs(rows[:, :-3]).max(axis=0)
        max_abs = max_abs.reshape(self.coefficient_count, -1, self.lane_count).max(axis=1)
        self.max_abs_regressors = np.maximum(self.max_abs_regressors, max_abs)
        if self.lane_count == self.shape[1]:
            # With one model per run, merge the participant axis and drop rows that no run includes.
            keep_mask = np.broadcast_to(row_mask.any(axis=2), rows[:, 0, :, 0].shape)
            rows = rows.swapaxes(1, 2)[keep_mask][:, :, None]
        if self.blocks and self.blocks[-1].size < _BLOCK_SIZE:
            rows = np.concatenate([self.blocks.pop(), rows])
        self.blocks.append(rows)

    def compute_posterior(self, day: int, trailing_count: int) -> Posterior | TwoLevelPosterior:
        self._find_mode()
        if self._should_estimate_variances(day):
            self._estimate_variances(day, None)
            self._find_mode()
        return self._compute_conditional_posterior(trailing_count)

    def _find_mode(self) -> None:
        """Update `mode` and `sums` by damped Newton steps.

        All lanes iterate until the slowest has converged. Convergence is quadratic, so one extra
        step makes a lane's result independent, up to rounding, of the other lanes in the batch.
        """
        max_change = np.inf
        for _ in range(_MAX_NEWTON_STEPS):
            self.sums = BatchedRegression(self.coefficient_count, self.lane_count)
            mode = self.mode.reshape(self.coefficient_count, -1, self.shape[1])
            for rows in self.blocks:
                eta = np.einsum("ncpr,cpr->npr", rows[:, :-3], mode)
                p = expit(eta)
                rows[:, -2] = sqrt_weight = np.sqrt(np.maximum(p * (1 - p), 1e-12))
                rows[:, -1] = sqrt_weight * eta + (rows[:, -3] - p) / sqrt_weight
                self.sums.add_rows(rows, None, self.weighted_products)
            step = self._compute_conditional_posterior(None).mean - self.mode
            # An upper bound on the change in any row's eta. Above 1, a full step could overshoot.
            change = (np.abs(step) * self.max_abs_regressors).sum(axis=0)
            if self.is_mixed:
                change = np.tile(change.reshape(self.shape).max(axis=0), self.shape[0])
            self.mode += step * np.where(change > 1, np.log1p(change) / change.clip(1), 1)
            had_converged, max_change = max_change < _NEWTON_TOLERANCE, change.max()
            if had_converged or max_change < _NEWTON_TOLERANCE**2:
                return

"""A hierarchical Bayesian linear regression of one variable, by participant and slot.

With the variable y and its regressors x standardised, participant i at slot k has::

    y = x'b_ik + noise,    b_ik ~ N(b_i, within_variance),    b_i ~ N(b, between_variance),
    b ~ N(prior_mean, population_sd^2).

Gram matrices are accumulated in the original units and standardised at each fit, because the
centres and scales are estimated during the trial.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from jitaikit.algorithms.planning.random_effects import (
    PARTICIPANT_AXIS,
    SLOT_AXIS,
    RandomEffectVariance,
    SlotRandomEffects,
)
from jitaikit.algorithms.planning.regressors import RegressorColumn
from jitaikit.algorithms.planning.sufficient_statistics import PoolingGroups, RowSums, RunningScale
from jitaikit.stats.mixed_effects import TwoLevelPosterior, VarianceComponents
from jitaikit.stats.regression import BatchedRegression, Prior
from jitaikit.utils.arrays import Array

# Prior estimate of the noise variance as a fraction of var(y), and its weight in rows.
_PRIOR_NOISE_FRACTION, _PRIOR_NOISE_ROW_COUNT = 0.25, 5
# A prior is inflated if the estimate is over this many standard errors from its mean, so that a
# large effect is not shrunk to it.
_INFLATION_Z_SCORE = 3.0
# The inflation also enters the between-participant variance, times the square of this ratio.
_INFLATION_BETWEEN_SD_RATIO = 0.3
# With fewer rows in a group, even the scales are too uncertain to justify inflation.
_INFLATION_MIN_ROW_COUNT = 20
# Weights of the prior estimates of the random-effect variances, in participants and in slots.
_PRIOR_PARTICIPANT_COUNT, _PRIOR_SLOT_COUNT = 30, 2
# Prior estimate of the standard deviation between slots, relative to that between participants.
_SLOT_SD_RATIO = 0.5


class EquationFit:
    """The regression of variable `name` on `columns`.

    Arrays broadcast to (columns, slots, participants, runs). `fit` sets the attributes below.

    Attributes
    ----------
    coefficients : ndarray
        Posterior means of the b_ik, in the original units.
    noise_variance : ndarray, shape (participants, runs)
        Residual variance, in the original units.
    mean, variance : ndarray
        Posterior moments of the standardised b or, without pooling, of each b_i.
    between_variance : ndarray
        Variance of the standardised coefficients between participants.
    """

    def __init__(
        self,
        name: str,
        columns: Sequence[RegressorColumn],
        slot_count: int,
        groups: PoolingGroups,
        is_daily: bool,
    ) -> None:
        self.name, self.columns, self.groups = name, columns, groups
        self.shape = slot_count, *groups.shape
        self.row_sums = RowSums(len(columns) + 1, slot_count, groups, is_daily)
        self.prior_mean, self.population_sd, self.between_sd = np.array(
            [(column.mean, column.population_sd, column.between_sd) for column in columns]
        ).T[:, :, None, None, None]
        self.between_estimator = RandomEffectVariance(
            PARTICIPANT_AXIS, _PRIOR_PARTICIPANT_COUNT, groups
        )
        self.within_estimator = RandomEffectVariance(SLOT_AXIS, _PRIOR_SLOT_COUNT, groups)
        self.slot_effects: SlotRandomEffects | None = None
        # Added to each coefficient's prior variance.
        self.inflation = groups.sum_by_group(np.zeros((len(columns), 1, *groups.shape)))
        self.residual_count, self.residual_squares = np.zeros((2, *groups.shape))

    def fit(self, scales: Mapping[str, RunningScale]) -> None:
        """Recompute the posterior, and take one step in the estimation of each hyperparameter."""
        y_scale, sums = scales[self.name], self.row_sums.compute_differenced_sums()
        self.noise_variance = (
            _PRIOR_NOISE_ROW_COUNT * _PRIOR_NOISE_FRACTION * y_scale.sd**2 + self.residual_squares
        ) / (_PRIOR_NOISE_ROW_COUNT + self.residual_count)
        self.scaler = scaler = _ColumnScaler(
            [*self.columns, RegressorColumn((), variable=self.name)], scales
        )
        likelihood = scaler.standardise_sums(sums, self.noise_variance, self.shape)
        fit_lowest_level = self._fit_slots if self.shape[0] > 1 else self._fit_participants
        weights = scaler.compute_residual_weights(fit_lowest_level(likelihood))
        self.coefficients = weights[:-1]

        # Residuals for the next fit, from groups with at least two values of every variable.
        names = [column.variable or self.name for column in self.columns]
        has_scales = np.all([scales[name].count > 1 for name in names], axis=0)
        weights = has_scales * weights
        self.residual_squares = np.maximum(
            sums.compute_bilinear_form(weights, weights).sum(axis=0), 0
        )
        self.residual_count = has_scales * self.row_sums.row_count
        self.row_sums.update_correlation(weights, self.noise_variance)

    def compute_contrast_sd(self, contrast: Array, slot_index: int) -> Array:
        """Compute the posterior standard deviation of contrast'b_ik, in the original units.

        `contrast` is a change in the regressors, shaped (columns, participants, runs). With
        pooling, the result is conditional on b being equal to its posterior mean.
        """
        x, variance = self.scaler.standardise(contrast), np.zeros((1, 1))
        if self.slot_effects:
            x, variance = self.slot_effects.decompose_variance(x, slot_index)
        return np.sqrt(variance + self.posterior.project(x)[1] ** 2) * self.scaler.sd[-1]

    def _fit_slots(self, likelihood: BatchedRegression) -> Array:
        """Fit all three levels, and return the posterior means of the b_ik."""
        variance = self.within_estimator.compute_variance((_SLOT_SD_RATIO * self.between_sd) ** 2)
        self.slot_effects = effects = SlotRandomEffects(likelihood, variance, self.shape)
        participant_means = self._fit_participants(effects.compute_participant_likelihood())
        effect_means = effects.compute_means(participant_means)
        self.within_estimator.update(
            effect_means, variance, effects.marginal_information, self.between_variance
        )
        return participant_means + effect_means

    def _fit_participants(self, likelihood: BatchedRegression) -> Array:
        """Fit the upper two levels, and return the posterior means of the b_i."""
        groups, shape = self.groups, (len(self.columns), 1, *self.groups.shape)
        prior_variance = self.population_sd**2 + self.inflation
        prior_estimate = self.between_sd**2 + _INFLATION_BETWEEN_SD_RATIO**2 * self.inflation
        self.between_variance = between = self.between_estimator.compute_variance(prior_estimate)

        def fit_with_prior(mean: Array, variance: Array) -> Array:
            moments = np.broadcast_to(mean, shape), np.broadcast_to(variance, shape)
            self.posterior = likelihood.compute_posterior(Prior.from_variances(*moments), 1.0)
            return self.posterior.mean.reshape(shape)

        if groups.is_pooled:
            run_count = groups.shape[1]
            joint = TwoLevelPosterior(
                likelihood,
                run_count,
                Prior.from_variances(self.prior_mean, prior_variance),
                VarianceComponents(between[:, 0, 0], np.ones(run_count)),
                trailing_count=1,
            )
            self.mean = joint.population.mean[:, None, None]
            self.variance = joint.covariance.diagonal(axis1=1, axis2=2).T[:, None, None]
            means = fit_with_prior(self.mean, between)
            self.between_estimator.update(
                means - self.mean, between, joint.marginal_information[:, None], prior_variance
            )
        else:
            prior_variance = prior_variance + between
            means = self.mean = fit_with_prior(self.prior_mean, prior_variance)
            self.variance = self.posterior.compute_covariance().diagonal().T.reshape(shape)
        has_min_rows = groups.sum_by_group(self.row_sums.row_count) >= _INFLATION_MIN_ROW_COUNT
        shift = self.mean - self.prior_mean
        estimate = _estimate_prior_variance(shift, self.variance, prior_variance)
        self.inflation = has_min_rows * np.maximum(estimate - self.population_sd**2, 0)
        return means


def _estimate_prior_variance(shift: Array, variance: Array, prior_variance: Array) -> Array:
    """Estimate a prior variance from the likelihood alone, as d^2 - (`_INFLATION_Z_SCORE` se)^2.

    The unshrunk estimate lies d = `shift` / w from the prior mean, with se^2 = `variance` / w.
    Here `shift` is the posterior mean less the prior mean, and w = 1 - `variance` /
    `prior_variance` is the weight of the data in the posterior.
    """
    data_weight = np.maximum(1 - variance / prior_variance, 1e-6)
    return (shift / data_weight) ** 2 - _INFLATION_Z_SCORE**2 * variance / data_weight


class _ColumnScaler:
    """The map from column x_j to (x_j - centre_j x_base(j)) / sd_j. The last column is y."""

    def __init__(
        self, columns: Sequence[RegressorColumn], scales: Mapping[str, RunningScale]
    ) -> None:
        self.base_indices = np.array(
            [column.base_index if column.variable else j for j, column in enumerate(columns)]
        )
        shape = len(columns), *next(iter(scales.values())).sd.shape
        self.centre, self.sd = np.zeros(shape), np.ones(shape)
        for j, column in enumerate(columns):
            if column.variable:
                self.centre[j] = column.multiplier * scales[column.variable].centre
                self.sd[j] = scales[column.variable].sd

    def standardise(self, x: Array) -> Array:
        """Standardise regressors of shape (columns, participants, runs), which exclude y."""
        return (x - self.centre[:-1] * x[self.base_indices[:-1]]) / self.sd[:-1]

    def standardise_sums(
        self, sums: BatchedRegression, noise_variance: Array, shape: tuple[int, ...]
    ) -> BatchedRegression:
        """Compute the standardised Gram matrices, divided by the standardised noise variance."""
        scale = self.sd[-1] / self.sd / np.sqrt(noise_variance)
        weights = (
            np.broadcast_to(weight[:, None], (len(weight), *shape))
            for weight in (scale, -self.centre * scale)
        )
        return sums.transform_columns(self.base_indices, *weights)

    def compute_residual_weights(self, coefficients: Array) -> Array:
        """Convert standardised `coefficients` to the original units, and append -1 for y."""
        weights = np.concatenate([coefficients, np.full_like(coefficients[:1], -1)])
        weights *= (self.sd[-1] / self.sd)[:, None]
        for j, base_index in enumerate(self.base_indices):
            weights[base_index] -= self.centre[j] * weights[j]
        return weights

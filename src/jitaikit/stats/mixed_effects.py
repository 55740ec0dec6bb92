"""The linear mixed-effects model, and the estimator of its variance components.

Participant i's outcomes are x'b_i plus noise. Their coefficients are b_i = b + S u_i, where u_i is
standard normal and the diagonal S^2 holds the between-participant variances. The population mean b
has a normal prior. Lanes are (participant, run) pairs, and `size` is the number of coefficients.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jitaikit.stats.lane_table import LaneTable
from jitaikit.stats.regression import (
    BatchedRegression,
    Posterior,
    Prior,
    compute_posterior_from_information,
    unpack_symmetric_matrices,
)
from jitaikit.utils.arrays import Array, Mask

_INITIAL_VARIANCE, _MIN_VARIANCE = 0.01, 1e-6
_MAX_ITERATIONS, _WARM_START_ITERATIONS, _TOLERANCE = 200, 4, 1e-5


def compute_participant_posteriors(
    information: Array, prior_mean: Array | float, prior_variance: Array
) -> Posterior:
    """Compute each participant's posterior under independent normal priors.

    `information` is [X y]'[X y] / noise variance, with shape (size + 1, size + 1,
    participant_count, run_count). The prior broadcasts to (size, participant_count, run_count).
    """
    size = len(information) - 1
    indices, packed = np.arange(size), information[np.tril_indices(size + 1)]
    packed[indices * (indices + 3) // 2] += 1 / prior_variance
    packed[-size - 1 : -1] += prior_mean / prior_variance
    return compute_posterior_from_information(packed.reshape(len(packed), -1))


class VarianceComponents(NamedTuple):
    """The variances of a mixed-effects model.

    Attributes
    ----------
    between : ndarray, shape (size, run_count) or (size, 1)
        Between-participant variance of each coefficient.
    noise : ndarray, shape (run_count,) or (1,)
        Noise variance.
    """

    between: Array
    noise: Array


class TwoLevelPosterior:
    """The exact posterior of the population's and the participants' coefficients.

    Each u_i is integrated out of its participant's Gram matrix, and the sum of the resulting
    marginal information updates the prior of b. Given b, u_i has precision L L' and mean
    L'^-1 G (-b, 1), with L and G as in `packed_linalg.eliminate_random_effects`. The cost is linear
    in the number of participants, and a participant without data does not change the result.

    Parameters
    ----------
    regression : BatchedRegression
        Gram matrices, with participant_count * run_count lanes.
    run_count : int
        Number of runs.
    prior : Prior
        Prior of b.
    variances : VarianceComponents
        Between-participant and noise variances.
    trailing_count : int, optional
        If given, `mean` and `project` cover only this many trailing coefficients.
    """

    def __init__(
        self,
        regression: BatchedRegression,
        run_count: int,
        prior: Prior,
        variances: VarianceComponents,
        trailing_count: int | None = None,
    ) -> None:
        trailing_count = trailing_count or regression.coefficient_count
        self.shape = regression.lane_count // run_count, run_count
        between_sd, noise = (
            np.broadcast_to(array[..., None, :], (*array.shape[:-1], *self.shape))
            for array in (np.sqrt(variances.between), variances.noise)
        )
        between_sd = between_sd.reshape(regression.coefficient_count, -1)
        factor, cross_factor, marginal = regression.eliminate_random_effects(
            between_sd, noise.ravel(), trailing_count
        )
        self.marginal_information = marginal.reshape(-1, *self.shape)
        self.between_sd = between_sd[-trailing_count:]
        self.population = compute_posterior_from_information(
            prior.information + self.marginal_information.sum(axis=1)
        )
        self.cross_factor = cross_factor[:, :-1]
        self.random_effects = Posterior(factor, cross_factor[:, -1].copy())

    @cached_property
    def covariance(self) -> Array:
        """The posterior covariance of b, with shape (run_count, size, size)."""
        return self.population.compute_covariance().T

    @cached_property
    def mean(self) -> Array:
        """The posterior mean of each b_i, with shape (trailing_count, lane_count)."""
        b = np.tile(self.population.mean, self.shape[0])
        whitened = self.random_effects.whitened_mean - np.einsum("kjl,jl->kl", self.cross_factor, b)
        u = Posterior(self.random_effects.cholesky_factor, whitened).mean
        return b[-len(u) :] + self.between_sd * u

    def project(self, table: LaneTable, columns: Array) -> Array:
        """Compute the mean and standard deviation of x'b_i, for x in a one-row table's `columns`.

        With t = L^-1 S x, x'b_i is (x - G't)'b plus an independent term of variance t't. The result
        has shape (2, participant_count, run_count).
        """
        x = table.to_dense()[0, columns].reshape(len(columns), -1)
        t = self.random_effects.with_moments(self.between_sd * x).whitened_mean
        population_weights = -np.einsum("kjl,kl->jl", self.cross_factor, t)
        population_weights[-len(x) :] += x
        mean, sd = self.population.project(population_weights.reshape(-1, *self.shape))
        mean += np.einsum("kl,kl->l", t, self.random_effects.whitened_mean).reshape(self.shape)
        return np.array([mean, np.sqrt(sd**2 + np.einsum("kl,kl->l", t, t).reshape(self.shape))])


class VarianceEstimate(NamedTuple):
    """Estimated variance components, and the posterior given them."""

    variances: VarianceComponents
    # Standard errors of the between-participant variances, shape (size, run_count).
    standard_errors: Array
    posterior: TwoLevelPosterior


def estimate_variances(
    regression: BatchedRegression,
    prior: tuple[Array, Array],
    initial_variances: VarianceComponents,
    estimated_mask: Mask,
    row_counts: Array | None,
    max_iterations: int,
) -> VarianceEstimate:
    """Maximise the marginal likelihood by Fisher scoring, separately in each run.

    Parameters
    ----------
    regression : BatchedRegression
        Gram matrices, scaled so that the coefficients are of order 1.
    prior : tuple of ndarray, each of shape (size,)
        Prior means and variances of b.
    initial_variances : VarianceComponents
        Starting values, with a run axis of length run_count.
    estimated_mask : ndarray of bool, shape (size,)
        Between-participant variances to estimate. The others keep their starting values.
    row_counts : ndarray, shape (run_count,), or None
        Number of rows in each run. If None, the noise variance keeps its starting value.
    max_iterations : int
        Maximum number of iterations.

    Returns
    -------
    VarianceEstimate
        The last iterate at which the posterior was evaluated.
    """
    between, noise = initial_variances
    run_count, size = len(noise), regression.coefficient_count
    if row_counts is not None:
        gram = regression.get_gram_matrices().reshape(size + 1, size + 1, -1, run_count)
    step, step_size = np.zeros((size, run_count)), np.ones(run_count)
    is_active = np.ones(run_count, bool)
    for _ in range(max_iterations):
        variances = VarianceComponents(between, noise)
        posterior = TwoLevelPosterior(
            regression, run_count, Prior.from_variances(*prior), variances
        )
        marginal = unpack_symmetric_matrices(posterior.marginal_information)
        covariance, population_mean = posterior.covariance, posterior.population.mean
        precisions = np.ascontiguousarray(marginal[:-1, :-1].T)
        information = np.einsum("rpij,rpij->rij", precisions, precisions) / 2
        se = np.maximum(np.einsum("rii->ir", information), 1e-100) ** -0.5
        estimate = VarianceEstimate(variances, se, posterior)

        # The score compares the participants' squared gradients with respect to b, at its posterior
        # mean, with their expectation.
        gradients = marginal[-1, :-1] - np.einsum("rpij,jr->ipr", precisions, population_mean)
        correction = np.einsum("rpij,rpij->ir", precisions @ covariance[:, None], precisions)
        expected = np.einsum("rpii->ir", precisions) - correction
        score = ((gradients**2).sum(axis=1) - expected) / 2
        is_free = estimated_mask[:, None] & ((between > _MIN_VARIANCE) | (score > 0))
        scales = (se * is_free).T
        inverse = np.linalg.pinv(information * scales[:, None] * scales[..., None], 1e-6, True)
        last_step, step = step, np.einsum("rij,jr->ir", inverse, score * scales.T)
        # Fisher scoring can overshoot and oscillate indefinitely.
        is_reversed = (step * last_step).sum(axis=0) < -0.5 * (last_step**2).sum(axis=0)
        step_size = np.where(is_reversed, step_size / 2, step_size)
        proposal = np.maximum(between + step_size * se * step, _MIN_VARIANCE)
        new_between, new_noise = np.where(is_free, proposal, between), noise
        if row_counts is not None:
            contrast = np.vstack([posterior.mean, -np.ones(regression.lane_count)])
            contrast = contrast.reshape(size + 1, -1, run_count)
            rss = np.einsum("ipr,ipr->r", contrast, np.einsum("ijpr,jpr->ipr", gram, contrast))
            population_df = size - np.einsum("rii,i->r", covariance, 1 / prior[1])
            residual_df = row_counts - (between * expected).sum(axis=0) - population_df
            new_noise = np.maximum(rss / np.maximum(residual_df, 1), _MIN_VARIANCE)
        sd_change = np.sqrt([*new_between, new_noise]) - np.sqrt([*between, noise])
        is_active = is_active & (np.abs(sd_change).max(axis=0) >= _TOLERANCE)
        if not is_active.any():
            break
        between = np.where(is_active, new_between, between)
        noise = np.where(is_active, new_noise, noise)
    return estimate


@dataclass(frozen=True)
class MixedFit:
    """A mixed-effects model fitted to one trial log.

    Attributes
    ----------
    mean : ndarray, shape (size,)
        Posterior mean of the population coefficients b.
    covariance : ndarray, shape (size, size)
        Posterior covariance of b.
    between_variance, between_variance_se : ndarray, shape (size,)
        Between-participant variance of each coefficient, and its standard error.
    noise_variance : float
        Noise variance.
    coefficients : ndarray, shape (size, participant_count)
        Posterior mean of each b_i.
    gram_matrices : ndarray, shape (size + 1, size + 1, participant_count)
        [X y]'[X y] of each participant.
    """

    mean: Array
    covariance: Array
    between_variance: Array
    between_variance_se: Array
    noise_variance: float
    coefficients: Array
    gram_matrices: Array

    def draw(self, rng: np.random.Generator) -> Array:
        """Draw all b_i from their joint posterior, with shape (size, participant_count)."""
        mean = rng.multivariate_normal(self.mean, self.covariance, method="eigh")[:, None, None]
        information = self.gram_matrices[..., None] / self.noise_variance
        posterior = compute_participant_posteriors(
            information, mean, self.between_variance[:, None, None]
        )
        return posterior.draw(rng.standard_normal(self.coefficients.shape))


def fit_mixed_model(
    gram_matrices: Array,
    row_count: int | None,
    warm_start: MixedFit | None = None,
    prior_variance: float = 4.0,
    fixed_variances: Array | None = None,
) -> MixedFit:
    """Fit a mixed-effects model to one trial log by restricted maximum likelihood.

    Parameters
    ----------
    gram_matrices : ndarray, shape (size + 1, size + 1, participant_count)
        [X y]'[X y] of standardised variables.
    row_count : int or None
        Total number of rows. None fixes the noise variance at 1, or at that of `warm_start`.
    warm_start : MixedFit, optional
        Fit to nearly the same data, from which at most `_WARM_START_ITERATIONS` iterations are run.
    prior_variance : float, default 4.0
        Prior variance of b. It only resolves what the data cannot, such as collinear terms.
    fixed_variances : ndarray, shape (size,), optional
        Between-participant variances to hold fixed, with NaN for those to estimate.

    Returns
    -------
    MixedFit
        The fitted model.
    """
    size = len(gram_matrices) - 1
    fixed_variances = np.full(size, np.nan) if fixed_variances is None else fixed_variances
    estimated_mask = np.isnan(fixed_variances)
    initial_between = warm_start.between_variance if warm_start else _INITIAL_VARIANCE
    between = np.where(estimated_mask, initial_between, fixed_variances)
    noise = np.array([warm_start.noise_variance if warm_start else 1.0])
    (between, noise), se, posterior = estimate_variances(
        BatchedRegression.from_gram_matrices(gram_matrices),
        (np.zeros(size), np.full(size, prior_variance)),
        VarianceComponents(between[:, None], noise),
        estimated_mask,
        None if row_count is None else np.array([row_count]),
        _WARM_START_ITERATIONS if warm_start else _MAX_ITERATIONS,
    )
    covariance = (posterior.covariance[0] + posterior.covariance[0].T) / 2
    mean = posterior.population.mean[:, 0]
    return MixedFit(
        mean, covariance, between[:, 0], se[:, 0], noise.item(), posterior.mean, gram_matrices
    )

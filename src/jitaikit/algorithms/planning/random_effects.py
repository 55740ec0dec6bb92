"""Random effects of slots within participants, and of participants within the population.

Unless stated otherwise, arrays broadcast to (columns, slots, participants, runs).
"""

import numpy as np

from jitaikit.algorithms.planning.sufficient_statistics import PoolingGroups
from jitaikit.stats.regression import BatchedRegression, Posterior
from jitaikit.utils.arrays import Array

SLOT_AXIS, PARTICIPANT_AXIS = 1, 2


class RandomEffectVariance:
    """An empirical Bayes estimate of each coefficient's random-effect variance along `axis`.

    Each fit takes one step of MacKay's fixed-point iteration in each group, regularised by a prior
    estimate that counts as `prior_weight` random effects::

        variance = (prior_weight * prior_estimate + sum of u^2) / (prior_weight + sum of g)

    Here u is a random effect's posterior mean, and g is its effective degrees of freedom: the
    fraction of its prior variance that the data remove. Both are 0 for a participant without data.
    """

    def __init__(self, axis: int, prior_weight: float, groups: PoolingGroups) -> None:
        self.axis, self.prior_weight, self.groups = axis, prior_weight, groups
        self.sum_of_squares, self.effective_df = np.zeros((2, 1, 1))

    def compute_variance(self, prior_estimate: Array) -> Array:
        total_weight = self.prior_weight + self.effective_df
        return (self.prior_weight * prior_estimate + self.sum_of_squares) / total_weight

    def update(
        self, means: Array, variance: Array, information: Array, parent_variance: Array
    ) -> None:
        """Recompute the sums of u^2 and g from a fit.

        With P the diagonal of `information`::

            g = variance * P * (1 - P / (sum of P + 1 / parent_variance))

        The last factor removes the degrees of freedom used to estimate the parent level.

        Parameters
        ----------
        means : ndarray, shape (columns, slots, participants, runs)
            Posterior means u of the random effects.
        variance : ndarray
            Random-effect variance used in the fit. Broadcasts to `means`.
        information : ndarray, shape (triangle entries, slots, participants, runs)
            Packed lower triangle of each unit's marginal information on the parent level.
        parent_variance : ndarray
            Prior variance of the parent level's coefficients. Broadcasts to `means`.
        """
        index = np.arange(len(means))
        precision = information[index * (index + 3) // 2]
        parent_precision = precision.sum(axis=self.axis, keepdims=True) + 1 / parent_variance
        effective_df = variance * precision * (1 - precision / parent_precision)
        self.sum_of_squares, self.effective_df = (
            self.groups.sum_by_group(values.sum(axis=SLOT_AXIS, keepdims=True))
            for values in (means**2, effective_df)
        )


class SlotRandomEffects:
    """The posterior of the slot-level random effects, given the participant's coefficients b.

    A slot's coefficients are b + S u, with u standard normal and S^2 = diag(`variance`). As in
    `TwoLevelPosterior`, u given b has precision L L' and mean L'^-1 G (-b, 1). L is
    `cholesky_factor` and G is `cross_factor`. `shape` is (slots, participants, runs).
    """

    def __init__(
        self, likelihood: BatchedRegression, variance: Array, shape: tuple[int, ...]
    ) -> None:
        column_count, self.sd = likelihood.coefficient_count, np.sqrt(variance)
        sd = np.broadcast_to(self.sd, (column_count, *shape)).reshape(column_count, -1)
        factor, cross_factor, information = likelihood.eliminate_random_effects(
            sd, 1.0, column_count
        )
        self.cholesky_factor = factor
        self.cross_factor = cross_factor.reshape(column_count, -1, *shape)
        self.marginal_information = information.reshape(-1, *shape)
        self.factor_by_slot = factor.reshape(len(factor), shape[0], -1).swapaxes(0, 1)

    def compute_participant_likelihood(self) -> BatchedRegression:
        """Compute the marginal likelihood of b, with every slot's u integrated out."""
        return BatchedRegression.from_lower_triangles(self.marginal_information.sum(axis=1))

    def compute_means(self, participant_means: Array) -> Array:
        """Compute the posterior means of S u from those of b, whose slot axis has length 1."""
        whitened = self.cross_factor[:, -1] - np.einsum(
            "ijkpr,jpr->ikpr", self.cross_factor[:, :-1], participant_means[:, 0]
        )
        mean = Posterior(self.cholesky_factor, whitened.reshape(len(participant_means), -1)).mean
        return self.sd * mean.reshape(whitened.shape)

    def decompose_variance(self, x: Array, slot_index: int) -> tuple[Array, Array]:
        """Decompose a slot's contrast x'(b + S u) into a contrast of b and independent noise.

        With t = L^-1 S x, it is (x - G't)'b plus a constant and noise of variance t't. `x` has the
        shape (columns, participants, runs). Returns x - G't, of that shape, and t't.
        """
        scaled = (self.sd[:, 0] * x).reshape(len(x), -1)
        conditional = Posterior(self.factor_by_slot[slot_index].copy(), scaled)
        t = conditional.with_moments(scaled).whitened_mean.reshape(x.shape)
        contrast = x - np.einsum("ijpr,ipr->jpr", self.cross_factor[:, :-1, slot_index], t)
        return contrast, (t**2).sum(axis=0)

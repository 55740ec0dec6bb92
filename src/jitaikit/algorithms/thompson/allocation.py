"""Allocation rules, which map the posterior of the advantage to action probabilities.

With two arms, a rule is called with the posterior mean, the standard deviation and their ratio z,
each shaped (participants, runs), and returns the treatment probability.

A rule that supports more arms has `compute_arm_probabilities`. It takes the joint posterior of the
active arms' advantages, a mean (active arms, participants, runs) and a covariance (active arms,
active arms, participants, runs), and returns probabilities (arms, participants, runs).
"""

from functools import cache
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.special import expit, softmax

from jitaikit.core.model.arms import add_zero_reference
from jitaikit.errors import InputError
from jitaikit.kernels.normal_cdf import compute_mixture_cdf, compute_normal_cdf
from jitaikit.stats.best_arm import compute_normal_argmax_probabilities
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import PositiveFloat, Probability, Settings


class _UnboundedRule(Settings):
    low: ClassVar[float] = 0.0
    high: ClassVar[float] = 1.0


class _BoundedRule(Settings):
    low: Probability
    high: Probability

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low > self.high:
            raise ValueError(
                f"low ({self.low:g}) is above high ({self.high:g}); give the lower bound first"
            )
        return self


class ProbabilityMatching(_UnboundedRule):
    """The posterior probability that an arm is the best; with two arms, Phi(z)."""

    kind: Literal["plain"] = "plain"

    def __call__(self, mean: Array, sd: Array, z: Array) -> Array:
        return compute_normal_cdf(z)

    def compute_arm_probabilities(self, mean: Array, covariance: Array) -> Array:
        return compute_normal_argmax_probabilities(mean, covariance)


class ClippedProbabilityMatching(_BoundedRule):
    """Probability matching, clipped to [low, high].

    The "heartsteps" rule is min(high, low + 2 (1 - low) max(Phi(z) - 0.5, 0)).
    """

    kind: Literal["clipped", "heartsteps"]

    def __call__(self, mean: Array, sd: Array, z: Array) -> Array:
        probability = compute_normal_cdf(z)
        if self.kind == "heartsteps":
            probability *= 2 * (1 - self.low)
            probability += 2 * self.low - 1
        return probability.clip(self.low, self.high, out=probability)

    def compute_arm_probabilities(self, mean: Array, covariance: Array) -> Array:
        probabilities = compute_normal_argmax_probabilities(mean, covariance)
        return apply_probability_floors(probabilities, self.low, self.high)


def apply_probability_floors(probabilities: Array, low: float, high: float) -> Array:
    """Raise each active arm's probability to at least `low`, and the reference's to 1 - `high`.

    Arms above their floors are scaled down proportionally. With two arms, this is clipping.
    `probabilities` and the result are shaped (arms, ...), with the reference first.
    """
    floors = np.array([1 - high, *[low] * (len(probabilities) - 1)])
    floors = floors.reshape(-1, *[1] * (probabilities.ndim - 1))
    is_floored, scale = np.zeros(probabilities.shape, bool), np.ones(1)
    # Rescaling can push another arm below its floor, so make one pass per arm.
    for _ in probabilities:
        is_floored |= scale * probabilities < floors
        free_mass = (probabilities * ~is_floored).sum(axis=0).clip(1e-300)
        scale = (1 - (floors * is_floored).sum(axis=0)) / free_mass
    return np.where(is_floored, floors, scale * probabilities)


def check_probability_floors(low: float, high: float, arm_count: int) -> None:
    """Raise `InputError` if the floors of `apply_probability_floors` sum to more than 1."""
    if (arm_count - 1) * low > high + 1e-12:
        raise InputError(
            f"{arm_count - 1} active arms cannot each have probability {low:g} when the reference "
            f"has {1 - high:g}. Lower the floor."
        )


class SmoothLogistic(_BoundedRule):
    """The Oralytics rule (Trella et al. 2025).

    It is the posterior mean of low + (high - low) / (1 + shift exp(-steepness x)), for advantage x.
    """

    kind: Literal["smooth-logistic"]
    shift: PositiveFloat = 1.0
    steepness: PositiveFloat

    def __call__(self, mean: Array, sd: Array, z: Array) -> Array:
        variances, weights = _compute_logistic_mixture()
        shifted_mean = mean - np.log(self.shift) / self.steepness
        fraction = compute_mixture_cdf(shifted_mean, sd, variances / self.steepness**2, weights)
        return self.low + (self.high - self.low) * fraction


@cache
def _compute_logistic_mixture() -> tuple[Array, Array]:
    """Approximate the logistic, to about 1e-9, by a normal mixture: its variances and weights.

    A logistic variable is a standard normal times 2 k, where k has the Kolmogorov distribution
    (Andrews and Mallows 1974). Each component integrates against the posterior in closed form at
    any steepness, whereas Gauss-Hermite quadrature fails on steep curves. The mixing distribution
    is discretised by the trapezoidal rule in log k.
    """
    k = np.exp(np.arange(-1.3, 1.2, 0.18))
    n = np.arange(1, 60)[:, None]
    weights = k**2 * ((-1.0) ** (n - 1) * n**2 * np.exp(-2 * (n * k) ** 2)).sum(axis=0)
    return 4 * k**2, weights / weights.sum()


class EpsilonGreedy(_UnboundedRule):
    """The arm with the highest posterior mean or, with probability `epsilon`, a uniform draw.

    Ties are broken uniformly.
    """

    kind: Literal["epsilon-greedy"]
    epsilon: Probability

    def __call__(self, mean: Array, sd: Array, z: Array) -> Array:
        return 0.5 + np.sign(mean) * ((1 - self.epsilon) / 2)

    def compute_arm_probabilities(self, mean: Array, covariance: Array) -> Array:
        values = add_zero_reference(mean)
        is_best = np.heaviside(values - values.max(axis=0), 1)
        return self.epsilon / len(values) + (1 - self.epsilon) * is_best / is_best.sum(axis=0)


class Boltzmann(_UnboundedRule):
    """A softmax of the arms' expected rewards, with `temperature` in the reward's units."""

    kind: Literal["boltzmann"]
    temperature: PositiveFloat

    def __call__(self, mean: Array, sd: Array, z: Array) -> Array:
        return expit(mean / self.temperature)

    def compute_arm_probabilities(self, mean: Array, covariance: Array) -> Array:
        return softmax(add_zero_reference(mean) / self.temperature, axis=0)


Allocation = Annotated[
    ProbabilityMatching | ClippedProbabilityMatching | SmoothLogistic | EpsilonGreedy | Boltzmann,
    Field(discriminator="kind"),
]

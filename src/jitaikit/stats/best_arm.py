"""The probability that each arm is best under a joint normal posterior, by a fixed lattice rule."""

from functools import cache

import numpy as np

from jitaikit.kernels.normal_cdf import compute_normal_cdf
from jitaikit.kernels.normal_quantile import compute_normal_quantile
from jitaikit.utils.arrays import Array

# Prime lattice sizes, by the dimension of the integral, which is arm_count - 2.
_POINT_COUNTS, _MAX_POINT_COUNT = frozendict({1: 23, 2: 233, 3: 2039, 4: 4093}), 8191
_MAX_CHUNK_ELEMENTS, _MIN_PROBABILITY = 200_000, 1e-15


def compute_normal_argmax_probabilities(mean: Array, covariance: Array) -> Array:
    """Compute the probability that each arm has the largest value, without random draws.

    Parameters
    ----------
    mean : ndarray, shape (arm_count - 1, ...)
        Mean advantage of each active arm over the reference arm.
    covariance : ndarray, shape (arm_count - 1, arm_count - 1, ...)
        Covariance of the advantages.

    Returns
    -------
    ndarray, shape (arm_count, ...)
        Probabilities, reference arm first. NaN in lanes where `mean` has a NaN.
    """
    size, shape = len(mean), mean.shape[1:]
    mean, covariance = mean.reshape(size, -1).T, covariance.reshape(size, size, -1).T
    valid_lanes = np.flatnonzero(~np.isnan(mean.sum(axis=1)))
    design = np.vstack([np.zeros(size), np.eye(size)])
    # contrasts[arm] maps the advantages to the differences between that arm and each other arm.
    contrasts = np.array([row - np.delete(design, arm, 0) for arm, row in enumerate(design)])
    probabilities = np.full((len(mean), size + 1), np.nan)
    chunk_size = max(_MAX_CHUNK_ELEMENTS // (len(design) * len(_build_lattice(size - 1)[1])), 1)
    for start in range(0, len(valid_lanes), chunk_size):
        lanes = valid_lanes[start : start + chunk_size]
        means = np.einsum("aij,lj->lai", contrasts, mean[lanes]).reshape(-1, size)
        covariances = contrasts @ covariance[lanes, None] @ contrasts.swapaxes(1, 2)
        masses = _compute_orthant_probabilities(means, covariances.reshape(-1, size, size))
        masses = masses.reshape(len(lanes), -1)
        probabilities[lanes] = masses / masses.sum(axis=1, keepdims=True)
    return probabilities.T.reshape(-1, *shape)


def _compute_orthant_probabilities(mean: Array, covariance: Array) -> Array:
    """Compute P(X > 0) for multivariate normal X, by sequential conditioning (Genz 1992).

    Variables are ordered by increasing marginal probability. `mean` has shape (lane_count, size),
    `covariance` has shape (lane_count, size, size), and the result has shape (lane_count,).
    """
    sd = np.sqrt(np.einsum("lii->li", covariance).clip(1e-200))
    lanes, order = np.arange(len(mean))[:, None], (mean / sd).argsort(axis=1)
    limits, size = (mean / sd)[lanes, order], mean.shape[1]
    correlation = covariance / sd[:, None] / sd[..., None]
    correlation = correlation[lanes[..., None], order[..., None], order[:, None]].clip(-1, 1)
    factor = np.linalg.cholesky(np.where(np.eye(size, dtype=bool), 1 + 1e-9, correlation))
    points, weights = _build_lattice(size - 1)
    conditional = joint = compute_normal_cdf(limits[:, :1])
    quantiles: list[Array] = []
    for i in range(1, size):
        uniforms = (points[i - 1] * conditional).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        quantiles.append(compute_normal_quantile(uniforms))
        shift = sum(factor[:, i, j, None] * quantile for j, quantile in enumerate(quantiles))
        conditional = compute_normal_cdf((limits[:, i, None] - shift) / factor[:, i, i, None])
        joint = joint * conditional
    return (joint * weights).sum(axis=1).clip(0)


@cache
def _build_lattice(dimension: int) -> tuple[Array, Array]:
    """Build a rank-1 lattice rule on the unit cube, component by component.

    The points have shape (dimension, point_count), and the weights (point_count,).
    """
    point_count = _POINT_COUNTS.get(dimension, _MAX_POINT_COUNT)
    indices = np.arange(point_count)
    error_kernel = 2 * np.pi**2 * ((indices / point_count) ** 2 - indices / point_count + 1 / 6)
    product, coordinates = np.ones(point_count), []
    candidates = range(1, point_count // 2 + 1, point_count // 2048 + 1)
    for axis in range(dimension):
        errors = [error_kernel[indices * z % point_count] @ product for z in candidates]
        # Rounding makes every machine break near-ties between candidates in the same way.
        generator = candidates[int(np.argmin(np.round(errors, 6)))]
        product = product * (1 + error_kernel[indices * generator % point_count] / (axis + 1) ** 2)
        coordinates.append((indices * generator % point_count + 0.5) / point_count)
    t = np.array(coordinates)
    # A lattice rule needs a periodic integrand. The cubic transform, which concentrates points near
    # 0 and 1, is more accurate than the tent transform in low dimensions.
    if dimension > 2:
        return 1 - np.abs(2 * t - 1), np.full(point_count, 1 / point_count)
    weights = (6 * t * (1 - t)).prod(axis=0)
    return t * t * (3 - 2 * t), weights / weights.sum()

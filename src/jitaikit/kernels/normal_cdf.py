"""A SIMD standard normal CDF, many times faster than one scalar call per element."""

import numpy as np
from numpy.polynomial.chebyshev import Chebyshev, chebpts1
from scipy.special import log_ndtr

from jitaikit.kernels.jit import compile_in_place_kernel
from jitaikit.kernels.simd import (
    SIMD_WIDTH,
    Pack,
    broadcast_scalar,
    compute_sqrt,
    load_masked_pack,
    select_if_positive,
    store_masked_pack,
)
from jitaikit.utils.arrays import Array

# Beyond _CUTOFF standard deviations the tail probability is below 1e-17, and is set to 0.
_CUTOFF, _DEGREE = 8.5, 20


def _fit_tail_polynomial() -> tuple[float, ...]:
    """Fit a polynomial q with 2 P(Z > x) = (1 + x q(x))^16 to within 1e-14, highest power first.

    The 16th root varies far more slowly than the tail probability, and four squarings invert it
    without an exponential.
    """
    x = (chebpts1(200) + 1) * _CUTOFF / 2
    root = np.exp((np.log(2) + log_ndtr(-x)) / 16)
    weights = x * (root**15 + 1e-9)
    fit = Chebyshev.fit(x, (root - 1) / x, _DEGREE - 1, domain=(0, _CUTOFF), w=weights)
    return tuple(fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())


_TAIL_COEFFICIENTS = _fit_tail_polynomial()


@compile_in_place_kernel
def _evaluate_cdf(x: Pack) -> Pack:
    magnitude = select_if_positive(x, x, 0.0 - x)
    root = broadcast_scalar(0.0)
    for coefficient in _TAIL_COEFFICIENTS:
        root = root * magnitude + coefficient
    root = root * magnitude + 1.0
    for _ in range(4):
        root *= root
    tail = select_if_positive(magnitude - _CUTOFF, 0.0, 0.5 * root)
    return select_if_positive(x, 1.0 - tail, tail)


@compile_in_place_kernel
def fill_cdf(x: Array, result: Array) -> None:
    """Write Phi(x) to `result`. Both arrays have shape (lane_count,)."""
    for first_lane in range(0, len(x), SIMD_WIDTH):
        remaining = len(x) - first_lane
        store_masked_pack(
            result, first_lane, remaining, _evaluate_cdf(load_masked_pack(x, first_lane, remaining))
        )


def compute_normal_cdf(x: Array) -> Array:
    """Compute the standard normal CDF Phi(x) elementwise, for `x` of any shape."""
    result = np.empty(x.shape)
    fill_cdf(np.asarray(x, float).ravel(), result.ravel())
    return result


@compile_in_place_kernel
def fill_mixture_cdf(
    mean: Array, sd: Array, variances: Array, weights: Array, result: Array
) -> None:
    """Write the mixture CDF to `result`. `mean`, `sd` and `result` have shape (lane_count,)."""
    for first_lane in range(0, len(mean), SIMD_WIDTH):
        remaining = len(mean) - first_lane
        m, s, total = (
            load_masked_pack(mean, first_lane, remaining),
            load_masked_pack(sd, first_lane, remaining),
            broadcast_scalar(0.0),
        )
        for k in range(len(weights)):
            total += weights[k] * _evaluate_cdf(m / compute_sqrt(s * s + variances[k]))
        store_masked_pack(result, first_lane, remaining, total)


def compute_mixture_cdf(mean: Array, sd: Array, variances: Array, weights: Array) -> Array:
    """Compute the sum over k of weights[k] Phi(mean / sqrt(sd^2 + variances[k])).

    `variances` and `weights` have shape (component_count,). The result has the broadcast shape of
    `mean` and `sd`.
    """
    mean, sd = np.array(np.broadcast_arrays(mean, sd), float)
    result = np.empty(mean.shape)
    fill_mixture_cdf(mean.ravel(), sd.ravel(), variances, weights, result.ravel())
    return result

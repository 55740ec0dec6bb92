"""The standard normal quantile, several times faster than SciPy's and within 1e-11 of it."""

from math import factorial

import numpy as np
from numpy.polynomial import Polynomial
from scipy.special import ndtri

from jitaikit.kernels.jit import compile_kernel
from jitaikit.utils.arrays import Array

# A cell holds the doubles that share their exponent and first five mantissa bits. The cells cover
# 2^-54 to 1/2.
_SHIFT = 47
_MIN_CELL, _MAX_CELL = (int(bits) for bits in np.array([2.0**-54, 0.5]).view(np.int64) >> _SHIFT)


def _build_taylor_table() -> Array:
    """Tabulate each cell's midpoint and the quantile's Taylor coefficients of order 0 to 5 there.

    The result has shape (cell_count, 7).
    """
    midpoint_bits = (np.arange(_MIN_CELL, _MAX_CELL + 1) << _SHIFT) + (1 << _SHIFT - 1)
    midpoint = midpoint_bits.view(np.float64)
    quantile = ndtri(midpoint)
    slope = np.sqrt(2 * np.pi) * np.exp(quantile**2 / 2)
    columns, factor = [midpoint, quantile], Polynomial([1])
    for order in range(1, 6):
        columns.append(factor(quantile) * slope**order / factorial(order))
        factor = factor.deriv() + Polynomial([0, order]) * factor
    return np.column_stack(columns)


_TAYLOR_TABLE = _build_taylor_table()


@compile_kernel
def _evaluate_quantile(probabilities: Array, table: Array) -> Array:
    result = np.minimum(probabilities, 1 - probabilities)
    bits = result.view(np.int64)
    for lane in range(len(result)):
        cell = np.uint64(min(max(bits[lane] >> _SHIFT, _MIN_CELL), _MAX_CELL) - _MIN_CELL)
        delta, value = result[lane] - table[cell, 0], table[cell, 6]
        for column in range(5, 0, -1):
            value = value * delta + table[cell, column]
        result[lane] = np.copysign(value, probabilities[lane] - 0.5)
    return result


def compute_normal_quantile(probabilities: Array) -> Array:
    """Compute the standard normal quantile elementwise, for `probabilities` of any shape.

    Each probability must be at least 2^-54 from 0 and 1, as those of `generate_uniforms` are.
    """
    return _evaluate_quantile(probabilities.ravel(), _TAYLOR_TABLE).reshape(probabilities.shape)

"""The probability that each of several independent Beta variables is the largest."""

import numpy as np

from jitaikit.kernels.jit import compile_kernel
from jitaikit.utils.arrays import Array

# Each CDF is tabulated on _CELL_COUNT cells, up to _GRID_RADIUS scale units from the mode.
_CELL_COUNT, _GRID_RADIUS = 48, 6.5


@compile_kernel
def compute_beta_argmax_probabilities(alphas: Array, betas: Array) -> Array:
    """Compute the probability that each arm's Beta variable is the largest, by quadrature.

    For arm k with CDF F_k, this is the integral of the product of F_j over j != k with respect to
    F_k, evaluated on the union of all arms' grids. The grids are on the logit scale, where the
    density is smooth and unimodal for any shape parameters.

    Parameters
    ----------
    alphas, betas : ndarray, shape (arm_count, lane_count)
        Shape parameters: the success and failure counts, including the prior's.

    Returns
    -------
    ndarray, shape (arm_count, lane_count)
        Probabilities that sum to 1 in each lane.
    """
    arm_count, lane_count = alphas.shape
    result, grids, cdfs = (
        np.zeros((arm_count, lane_count)),
        np.empty((arm_count, _CELL_COUNT + 1)),
        np.zeros((arm_count, _CELL_COUNT + 1)),
    )
    last_cdf, cdf, cursors = np.empty(arm_count), np.empty(arm_count), np.empty(arm_count, np.int64)
    unit_grid = np.sinh(np.linspace(-2, 2, _CELL_COUNT + 1)) / np.sinh(2) * _GRID_RADIUS
    for lane in range(lane_count):
        for arm in range(arm_count):
            a, b = alphas[arm, lane], betas[arm, lane]
            mode, scale = np.log(a / b), np.sqrt(1 / a + 1 / b)
            # A small a gives a heavy left tail, and a small b a heavy right tail.
            left_scale, right_scale = scale + 0.8 / a, scale + 0.8 / b
            for i in range(_CELL_COUNT + 1):
                grids[arm, i] = mode + unit_grid[i] * (
                    left_scale if 2 * i < _CELL_COUNT else right_scale
                )
            for i in range(_CELL_COUNT):
                x = (grids[arm, i] + grids[arm, i + 1]) / 2 - mode
                log_density = a * x - (a + b) * np.log1p(a / (a + b) * np.expm1(x))
                mass = np.exp(log_density) * (grids[arm, i + 1] - grids[arm, i])
                cdfs[arm, i + 1] = cdfs[arm, i] + mass
            cdfs[arm] /= cdfs[arm, _CELL_COUNT]
        # Merge the sorted grids; cursors[arm] is the index of that arm's next grid point.
        last_cdf[:], cursors[:] = 0.0, 0
        for _ in range(arm_count * (_CELL_COUNT + 1)):
            x, next_arm = np.inf, 0
            for arm in range(arm_count):
                if cursors[arm] <= _CELL_COUNT and grids[arm, cursors[arm]] < x:
                    x, next_arm = grids[arm, cursors[arm]], arm
            cursors[next_arm] += 1
            for arm in range(arm_count):
                i = cursors[arm]
                cdf[arm] = 0.0 if i == 0 else 1.0
                if 0 < i <= _CELL_COUNT:
                    fraction = (x - grids[arm, i - 1]) / (grids[arm, i] - grids[arm, i - 1])
                    cdf[arm] = cdfs[arm, i - 1] + fraction * (cdfs[arm, i] - cdfs[arm, i - 1])
            for arm in range(arm_count):
                increment = cdf[arm] - last_cdf[arm]
                for other_arm in range(arm_count):
                    increment *= (
                        (cdf[other_arm] + last_cdf[other_arm]) / 2 if other_arm != arm else 1.0
                    )
                result[arm, lane] += increment
            last_cdf[:] = cdf
    return result / result.sum(axis=0)

"""The dosage MDP of HeartSteps V2 (Liao et al. 2020), which gives the delayed cost of a message.

With availability p, baseline slope b and treatment effect d(x) = d0 + d1 x at dosage x,

    H(x)    = b x + wait(x) + p max(0, d(x) - cost(x))
    wait(x) = discount [q H(decay x + 1) + (1 - q) H(decay x)]
    cost(x) = discount (1 - q) [H(decay x) - H(decay x + 1)],

where q is the probability of another kind of message.

Let k = discount (1 - q) / (1 - discount decay). The slope b only adds -k b to the cost and k b to
d, and the remainder scales with |d1|. The problem therefore reduces to three parameters: p, the
sign of d1, and the level of d, normalised to be 0 where never sending becomes optimal and 1 where
always sending does. Outside [0, 1], the cost is that at the nearer bound. The reduced problems are
solved once on a grid, by value iteration, and each policy update interpolates in that table.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from jitaikit.kernels.jit import compile_in_place_kernel, compile_kernel
from jitaikit.kernels.simd import prefetch_cache_line
from jitaikit.utils.arrays import Array

# Numbers of grid points for the availability and for the normalised level of the effect.
_AVAILABILITY_COUNT, _LEVEL_COUNT = 17, 257
_TOLERANCE = 1e-5
# In lanes. The cost table exceeds the CPU cache, so its entries are prefetched.
_PREFETCH_DISTANCE = 16


@dataclass(frozen=True)
class DosageMdp:
    """The parameters of the dosage MDP that are fixed throughout a trial."""

    decay: float
    discount: float
    other_message_probability: float

    @property
    def max_dosage(self) -> float:
        """The limit of the dosage when a message is sent at every decision."""
        return 1 / (1 - self.decay)

    @property
    def grid(self) -> Array:
        """Dosages from 0 to `max_dosage`, in 200 to 1,000 steps of 0.1 or as near as possible."""
        step_count = min(max(round(10 * self.max_dosage), 200), 1000)
        return np.linspace(0, self.max_dosage, 1 + step_count)

    @property
    def effective_horizon(self) -> float:
        """The constant k: the discounted sum of a message's contributions to later dosages."""
        return (
            self.discount * (1 - self.other_message_probability) / (1 - self.discount * self.decay)
        )

    def solve(
        self, availability: Array, slope: Array, effect: Array, effect_slope: Array
    ) -> CostCurves:
        """Compute each lane's cost curve from its p, b, d0 and d1, which all have one shape."""
        table = _tabulate_unit_costs(self)
        parameters = (array.ravel() for array in (availability, slope, effect, effect_slope))
        offsets, weights = _compute_bilinear_weights(
            *parameters, self.max_dosage, self.effective_horizon, table.shape
        )
        return CostCurves(table, offsets, weights, self.max_dosage)


@dataclass(frozen=True)
class CostCurves:
    """Each lane's cost as a function of the dosage, interpolated between four tabulated curves.

    Attributes
    ----------
    table : ndarray, shape (2, availabilities, levels, dosages)
        Costs of the reduced problems.
    offsets : ndarray of uint32, shape (lanes,)
        Flat index in `table` at which the first of the four curves starts.
    weights : ndarray, shape (5, lanes)
        The bilinear weights of the four curves times |d1|, and then the constant -k b.
    max_dosage : float
        Dosage at the last grid point.
    """

    table: Array
    offsets: Array
    weights: Array
    max_dosage: float

    def evaluate(self, dosage: Array, cost_weight: float, prior_curve: Array) -> Array:
        """Evaluate cost_weight * cost + (1 - cost_weight) * prior, or the prior if cost is NaN.

        `dosage` and the result are shaped (groups, lanes). `prior_curve` is on the dosage grid.
        """
        return interpolate_costs(
            self.table,
            self.offsets,
            self.weights,
            dosage,
            self.max_dosage,
            cost_weight,
            prior_curve,
        )


@cache
def _tabulate_unit_costs(mdp: DosageMdp) -> Array:
    """Tabulate the costs for b = 0 and |d1| = 1, shaped (sign, availability, level, dosage)."""
    grid, q = mdp.grid, mdp.other_message_probability
    table = np.empty((2, _AVAILABILITY_COUNT, _LEVEL_COUNT, len(grid)), np.float32)
    for is_increasing, sign in enumerate((-1, 1)):
        value = np.zeros((len(grid), _LEVEL_COUNT))
        shortfall = grid[-1] - grid if is_increasing else grid
        for row, p in enumerate(np.linspace(0, 1, _AVAILABILITY_COUNT)):
            max_effect = np.linspace(0, grid[-1] - sign * mdp.effective_horizon * p, _LEVEL_COUNT)
            cost = np.zeros_like(value)
            change = np.inf
            while change > _TOLERANCE:
                previous_cost = cost
                for _ in range(8):
                    value, cost = _apply_bellman_update(
                        value, max_effect, shortfall, mdp.decay, 1 / grid[1], mdp.discount, q, p
                    )
                change = np.abs(cost - previous_cost).max() / 8
            table[is_increasing, row] = cost.T
    return table


@compile_kernel
def _apply_bellman_update(
    value: Array,
    max_effect: Array,
    shortfall: Array,
    decay: float,
    increment: float,
    discount: float,
    q: float,
    p: float,
) -> tuple[Array, Array]:
    """Apply one Bellman update to H, and return the new H and the costs.

    `value` is H, shaped (dosages, levels) and linear between grid points. The treatment effect is
    max_effect[level] - shortfall[dosage]. `increment` is the dosage of one message in grid steps.
    """
    point_count, level_count = value.shape
    new_value, costs = np.empty_like(value), np.empty_like(value)
    for point in range(point_count):
        i, u = _locate_on_grid(decay * point, point_count)
        j, v = _locate_on_grid(decay * point + increment, point_count)
        for level in range(level_count):
            untreated = value[i, level] + u * (value[i + 1, level] - value[i, level])
            treated = value[j, level] + v * (value[j + 1, level] - value[j, level])
            cost = discount * (1 - q) * (untreated - treated)
            gain = max(max_effect[level] - shortfall[point] - cost, 0.0)
            new_value[point, level] = discount * (q * treated + (1 - q) * untreated) + p * gain
            costs[point, level] = cost
    return new_value, costs


@compile_in_place_kernel
def _locate_on_grid(position: float, point_count: int) -> tuple[int, float]:
    """Split a position, clipped to the grid, into an interval index and a fraction. NaN is 0."""
    position = position if position > 0 else 0.0
    position = position if position < point_count - 1.0 else point_count - 1.0
    index = min(int(position), point_count - 2)
    return index, position - index


@compile_kernel
def _compute_bilinear_weights(
    availability: Array,
    slope: Array,
    effect: Array,
    effect_slope: Array,
    max_dosage: float,
    k: float,
    table_shape: tuple[int, int, int, int],
) -> tuple[Array, Array]:
    """Compute `CostCurves.offsets` and `weights` from p, b, d0 and d1, each shaped (lanes,)."""
    (_, row_count, level_count, point_count), lane_count = table_shape, len(availability)
    offsets, weights = np.empty(lane_count, np.uint32), np.empty((5, lane_count))
    for lane in range(lane_count):
        p, b, d0, d1 = availability[lane], slope[lane], effect[lane], effect_slope[lane]
        scale, is_increasing = abs(d1), int(d1 > 0)
        max_effect = d0 + k * b + is_increasing * d1 * max_dosage
        span = scale * max_dosage - d1 * k * p
        row, u = _locate_on_grid(p * (row_count - 1), row_count)
        level, v = _locate_on_grid(max_effect / max(span, 1e-100) * (level_count - 1), level_count)
        offsets[lane] = ((is_increasing * row_count + row) * level_count + level) * point_count
        weights[0, lane], weights[1, lane] = scale * (1 - u) * (1 - v), scale * (1 - u) * v
        weights[2, lane], weights[3, lane] = scale * u * (1 - v), scale * u * v
        weights[4, lane] = -k * b
    return offsets, weights


@compile_kernel
def interpolate_costs(
    table: Array,
    offsets: Array,
    weights: Array,
    dosage: Array,
    max_dosage: float,
    cost_weight: float,
    prior_curve: Array,
) -> Array:
    """Interpolate the cost table at each dosage; the kernel of `CostCurves.evaluate`."""
    (_, _, level_count, point_count), flat_table = table.shape, table.reshape(-1)
    # Unsigned indices avoid Numba's check for a negative index at every access.
    corner_offsets = np.array(
        [0, point_count, level_count * point_count, (level_count + 1) * point_count], np.uint64
    )
    steps_per_unit = (point_count - 1) / max_dosage
    lane_count, one, result = len(offsets), np.uint64(1), np.empty(dosage.shape)
    points, fractions = np.empty(lane_count, np.uint32), np.empty(lane_count)
    for group in range(len(dosage)):
        for lane in range(lane_count):
            position = dosage[group, lane] * steps_per_unit
            points[lane], fractions[lane] = _locate_on_grid(position, point_count)
        for lane in range(lane_count):
            prefetch_lane = np.uint64(min(lane + _PREFETCH_DISTANCE, lane_count - 1))
            point, fraction, low, high = points[lane], fractions[lane], 0.0, 0.0
            for corner in range(4):
                prefetch_cache_line(
                    flat_table,
                    offsets[prefetch_lane] + points[prefetch_lane] + corner_offsets[corner],
                )
                index = offsets[lane] + point + corner_offsets[corner]
                low += weights[corner, lane] * flat_table[index]
                high += weights[corner, lane] * flat_table[index + one]
            cost = weights[4, lane] + low + fraction * (high - low)
            prior = prior_curve[point] + fraction * (prior_curve[point + one] - prior_curve[point])
            result[group, lane] = (
                cost_weight * cost + (1 - cost_weight) * prior if cost == cost else prior
            )
    return result

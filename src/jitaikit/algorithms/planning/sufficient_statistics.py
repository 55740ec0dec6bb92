"""The graph learner's sufficient statistics: each variable's running moments and Gram matrices."""

import numpy as np

from jitaikit.stats.regression import BatchedRegression
from jitaikit.utils.arrays import Array

# Prior mean of the lag-1 autocorrelation of a daily variable's noise, and its weight in rows.
_PRIOR_CORRELATION, _PRIOR_ROW_COUNT = 0.4, 100
_MAX_CORRELATION = 0.8


class PoolingGroups:
    """The groups that share data: all participants of a run if pooled, else single participants.

    `shape` is (participants, runs).
    """

    def __init__(self, shape: tuple[int, int], is_pooled: bool) -> None:
        self.shape, self.is_pooled = shape, is_pooled

    def sum_by_group(self, values: Array) -> Array:
        """Sum `values`, shaped (..., participants, runs), to the shape (..., groups, runs)."""
        return values.sum(axis=-2, keepdims=True) if self.is_pooled else values


class RunningScale:
    """A variable's running mean and standard deviation in each group, shaped (groups, runs).

    If `fixed_scale` is set, it is a (centre, sd) pair that is never updated.
    """

    def __init__(
        self, groups: PoolingGroups, fixed_scale: tuple[float, float] | None = None
    ) -> None:
        self.groups, self.fixed_scale = groups, fixed_scale
        zeros = np.zeros((3, *groups.shape))
        self.count, self.centre, self.sum_of_squares = groups.sum_by_group(zeros)
        self.sd = np.ones_like(self.centre)
        if fixed_scale:
            self.count[:], self.centre[:], self.sd[:] = np.inf, *fixed_scale

    def add(self, values: Array) -> None:
        """Update the moments with `values`, shaped (rows, participants, runs), ignoring NaN."""
        if self.fixed_scale:
            return
        sum_by_group, is_observed = self.groups.sum_by_group, ~np.isnan(values)
        count = sum_by_group(is_observed.sum(axis=0))
        mean = sum_by_group(np.where(is_observed, values, 0).sum(axis=0)) / np.maximum(count, 1)
        squares = sum_by_group(np.where(is_observed, (values - mean) ** 2, 0).sum(axis=0))
        weight = count / np.maximum(self.count + count, 1)
        self.sum_of_squares = (
            self.sum_of_squares + squares + self.count * weight * (mean - self.centre) ** 2
        )
        self.centre = self.centre + weight * (mean - self.centre)
        self.count = self.count + count
        sd = np.sqrt(self.sum_of_squares / np.maximum(self.count - 1, 1))
        magnitude = abs(self.centre)
        # A variable that is constant up to rounding error is scaled by its magnitude.
        self.sd = np.where(sd > 1e-6 * magnitude, sd, np.where(magnitude > 0, magnitude, 1))


class RowSums:
    """The Gram matrices [X y]'[X y] of one variable y, for each slot, participant and run.

    Autocorrelated noise in a daily variable would be mistaken for an effect of its own lag. Its
    rows are therefore quasi-differenced, as row(t) - correlation * row(t - 1). The correlation is
    estimated within each group, by one Cochrane-Orcutt iteration per update.
    """

    def __init__(
        self, column_count: int, slot_count: int, groups: PoolingGroups, is_daily: bool
    ) -> None:
        self.column_count, self.groups, self.is_daily = column_count, groups, is_daily
        lane_count = slot_count * groups.shape[0] * groups.shape[1]
        self.regressions = BatchedRegression(column_count * (1 + is_daily) - 1, lane_count)
        self.row_count = np.zeros(groups.shape)
        self.last_row = np.zeros((column_count, 1, *groups.shape))
        self.last_day = np.zeros(groups.shape)
        self.correlation = np.full((1, 1), _PRIOR_CORRELATION * is_daily)

    def add(self, rows: Array, day: int) -> None:
        """Add `rows`, shaped (columns, slots, participants, runs), skipping any with a NaN."""
        is_complete = ~np.isnan(rows.sum(axis=0))
        self.row_count = self.row_count + is_complete.sum(axis=0)
        if self.is_daily:
            lagged_rows = self.last_row * (self.last_day == day - 1)
            self.last_row = np.where(is_complete, rows, self.last_row)
            self.last_day = np.where(is_complete[0], day, self.last_day)
            rows = np.concatenate([rows, lagged_rows])
        self.regressions.add_rows(rows[None])

    def compute_differenced_sums(self) -> BatchedRegression:
        """Compute the Gram matrices of the rows, quasi-differenced if the variable is daily."""
        if not self.is_daily:
            return self.regressions
        ones = np.ones(self.last_row.shape)
        lagged_indices = self.column_count + np.arange(self.column_count)
        return self.regressions.transform_columns(lagged_indices, ones, -self.correlation * ones)

    def update_correlation(self, weights: Array, noise_variance: Array) -> None:
        """Re-estimate the lag-1 autocorrelation of the residuals, shrunk towards its prior mean.

        A row's residual is its inner product with `weights`, shaped (columns, 1, participants,
        runs). `noise_variance` broadcasts to (participants, runs).
        """
        if self.is_daily:
            current = np.concatenate([weights, np.zeros_like(weights)])
            lagged = np.roll(current, self.column_count, axis=0)
            sum_products = self.regressions.compute_bilinear_form
            cross_products, squares = (
                self.groups.sum_by_group(sum_products(left, lagged)[0] / noise_variance)
                for left in (current, lagged)
            )
            numerator = cross_products + _PRIOR_ROW_COUNT * _PRIOR_CORRELATION
            self.correlation = (numerator / (squares + _PRIOR_ROW_COUNT)).clip(0, _MAX_CORRELATION)

"""Bayesian linear regression, fitted in many lanes at once.

The lane axis is last, and `size` is the number of coefficients. A packed matrix is its lower
triangle, row by row. Shapes are validated here, because the kernels do not check bounds.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Self

import numpy as np

from jitaikit.kernels import gram_matrices, packed_linalg
from jitaikit.kernels.simd import SIMD_WIDTH
from jitaikit.stats.lane_table import LaneTable, as_contiguous_array
from jitaikit.utils.arrays import Array, Mask


@dataclass(frozen=True)
class Prior:
    """A Gaussian prior with mean m and precision P, in information form.

    Attributes
    ----------
    information : ndarray, shape (entry_count, lane_count) or (entry_count, 1)
        Packed P, followed by P m and a zero, so entry_count = (size + 1) (size + 2) / 2.
    """

    information: Array

    @classmethod
    def from_variances(cls, mean: Array, variance: Array) -> Self:
        """Build an independent prior from arrays of shape (size,) or (size, lane_count)."""
        mean, variance = (np.reshape(array, (len(array), -1)) for array in (mean, variance))
        size, moments = len(mean), mean / variance
        information = np.zeros(((size + 1) * (size + 2) // 2, moments.shape[1]))
        indices = np.arange(size)
        information[indices * (indices + 3) // 2] = 1 / variance
        information[-size - 1 : -1] = moments
        return cls(information)

    @classmethod
    def from_precision(cls, mean: Array, precision: Array) -> Self:
        """Build a prior from arrays of shape (size,) and (size, size), or with a lane axis."""
        size = len(mean)
        precision = precision.reshape(size, size, -1)
        moments = (precision * mean.reshape(size, -1)).sum(axis=1)
        packed = np.broadcast_to(
            precision[np.tril_indices(size)], (size * (size + 1) // 2, moments.shape[1])
        )
        return cls(np.concatenate([packed, moments, np.zeros_like(moments[:1])]))


@cache
def _build_standard_normal_prior(size: int) -> Prior:
    return Prior.from_variances(np.zeros(size), np.ones(size))


@dataclass(frozen=True)
class Posterior:
    """A Gaussian in each lane, with precision L L' and mean L'^-1 `whitened_mean`.

    Attributes
    ----------
    cholesky_factor : ndarray, shape (size * (size + 1) // 2, lane_count)
        Packed L, with the reciprocals of its diagonal entries.
    whitened_mean : ndarray, shape (size, lane_count)
        L' times the mean.
    """

    cholesky_factor: Array
    whitened_mean: Array

    @cached_property
    def mean(self) -> Array:
        """The mean, with shape (size, lane_count)."""
        return self._solve(self.whitened_mean, is_transposed=True)

    def draw(self, normals: Array) -> Array:
        """Draw one sample per lane, from standard `normals` of shape (size, lane_count)."""
        return self._solve(self.whitened_mean + normals, is_transposed=True)

    def with_moments(self, moments: Array) -> Self:
        """Return the Gaussian with this precision whose precision times mean is `moments`.

        `moments` has shape (size, lane_count), such as X'y / noise variance.
        """
        return type(self)(self.cholesky_factor, self._solve(moments, is_transposed=False))

    def compute_covariance(self) -> Array:
        """Compute the covariance, with shape (size, size, lane_count)."""
        size, lane_count = self.whitened_mean.shape
        identity = np.repeat(np.eye(size)[:, :, None], lane_count, axis=2)
        return np.stack([self.with_moments(unit_vector).mean for unit_vector in identity])

    def project(self, table: Array | LaneTable, columns: Array | None = None) -> Array:
        """Compute the mean and standard deviation of x'b, for the coefficients b.

        Parameters
        ----------
        table : ndarray of shape (column_count, ...), or LaneTable with one row
            Regressors. The trailing axes hold the lanes, once for each group that shares them.
        columns : ndarray of int, shape (size,), optional
            Indices of the columns that hold x. The default is the first `size` columns.

        Returns
        -------
        ndarray, shape (2, ...)
            The means stacked on the standard deviations.
        """
        size, lane_count = self.whitened_mean.shape
        columns = np.arange(size) if columns is None else columns
        values, *shared_cells = (
            table if isinstance(table, LaneTable) else LaneTable.from_array(table[None])
        )
        if not len(columns) == size <= values.shape[1]:
            raise ValueError(
                f"`columns` must select {size} columns of `table`; "
                f"got {len(columns)} of {values.shape[1]}."
            )
        result, scratch = np.empty((2, *values.shape[2:])), np.empty(size * SIMD_WIDTH)
        grouped = values.reshape(1, values.shape[1], -1, lane_count)
        packed_linalg.project_posterior(
            self.cholesky_factor,
            self.whitened_mean,
            grouped,
            *shared_cells,
            columns,
            result.ravel(),
            scratch,
        )
        return result

    def _solve(self, b: Array, is_transposed: bool) -> Array:
        """Solve L x = b, or L'x = b if `is_transposed`, for `b` of shape (size, lane_count)."""
        if b.shape != self.whitened_mean.shape:
            raise ValueError(
                f"The right-hand side must have shape {self.whitened_mean.shape}; got {b.shape}."
            )
        result = np.empty(b.shape)
        packed_linalg.solve_triangular(
            self.cholesky_factor, as_contiguous_array(b), is_transposed, result
        )
        return result


def compute_posterior_from_information(information: Array) -> Posterior:
    """Compute the posterior from the sum of the prior's and the data's information.

    `information` has shape (entry_count, lane_count), in the layout of `Prior.information`.
    """
    size = int(np.sqrt(2 * len(information))) - 1
    return BatchedRegression(size, information.shape[1]).compute_posterior(Prior(information), 1.0)


class BatchedRegression:
    """The running Gram matrix [X y]'[X y] of one regression in each lane."""

    def __init__(self, coefficient_count: int, lane_count: int) -> None:
        self.coefficient_count, self.lane_count = coefficient_count, lane_count
        entry_count = (coefficient_count + 1) * (coefficient_count + 2) // 2
        shape = -(-lane_count // SIMD_WIDTH), entry_count, SIMD_WIDTH
        self._sums = packed_linalg.allocate_aligned_zeros(int(np.prod(shape))).reshape(shape)
        self._scratch = packed_linalg.allocate_scratch(coefficient_count + 1)
        self._default_products = np.array([(column, -1) for column in range(coefficient_count + 1)])

    @classmethod
    def from_gram_matrices(cls, matrices: Array) -> Self:
        """Build from `matrices` of shape (size + 1, size + 1, ...), with the lanes last."""
        return cls.from_lower_triangles(matrices[np.tril_indices(len(matrices))])

    @classmethod
    def from_lower_triangles(cls, packed: Array) -> Self:
        """Build from packed Gram matrices of shape (entry_count, ...), with the lanes last."""
        packed = packed.reshape(len(packed), -1)
        regression = cls(int(np.sqrt(2 * len(packed))) - 1, packed.shape[1])
        padded = np.pad(packed, [(0, 0), (0, -regression.lane_count % SIMD_WIDTH)])
        regression._sums[:] = padded.reshape(len(packed), -1, SIMD_WIDTH).swapaxes(0, 1)
        return regression

    def add_rows(
        self,
        table: Array | LaneTable,
        included_mask: Array | None = None,
        products: Array | None = None,
    ) -> None:
        """Add rows to the Gram matrices. A row is skipped in each lane where it has a NaN.

        Parameters
        ----------
        table : ndarray of shape (row_count, column_count, ...), or LaneTable
            Rows to add. The trailing axes hold the lanes, once for each group that is pooled.
        included_mask : ndarray, broadcastable to (row_count, ...), optional
            0 where a row is skipped. The default includes all rows.
        products : ndarray of int, shape (size + 1, 2), optional
            For each regressor and then the target, the indices of two columns to multiply; the
            second is -1 for a single column. The default takes the columns in order.
        """
        products = self._default_products if products is None else products
        values, *shared_cells = LaneTable.from_array(table)
        if len(products) != self.coefficient_count + 1 or products.max() >= values.shape[1]:
            raise ValueError(
                f"`products` must be {self.coefficient_count + 1} pairs of indices into the "
                f"{values.shape[1]} columns of `table`; got {products.tolist()}."
            )
        if not len(values):
            return
        row_mask = np.empty((len(values), *values.shape[2:]))
        row_mask[...] = 1 if included_mask is None else included_mask
        packed_linalg.add_rows(
            self._sums,
            values.reshape(*values.shape[:2], -1, self.lane_count),
            *shared_cells,
            products,
            row_mask.reshape(len(values), -1, self.lane_count),
            self._scratch,
        )

    def compute_posterior(
        self, prior: Prior, noise_variance: float | Array, trailing_count: int | None = None
    ) -> Posterior:
        """Compute the posterior, for a `noise_variance` that is scalar or has shape (lane_count,).

        With `trailing_count`, return the marginal posterior of that many trailing coefficients,
        which is cheaper to use.
        """
        size = self.coefficient_count if trailing_count is None else trailing_count
        entry_count, prior_lane_count = prior.information.shape
        if entry_count != self._sums.shape[1] or prior_lane_count not in (1, self.lane_count):
            raise ValueError(
                f"`prior.information` must have shape ({self._sums.shape[1]}, 1 or "
                f"{self.lane_count}); got {prior.information.shape}."
            )
        self._check_trailing_count(size)
        factor = np.empty((size * (size + 1) // 2, self.lane_count))
        whitened = np.empty((size, self.lane_count))
        weight = np.full(self.lane_count, 1 / noise_variance)
        information = as_contiguous_array(prior.information)
        packed_linalg.compute_cholesky(
            self._sums, weight, information, factor, whitened, self._scratch
        )
        return Posterior(factor, whitened)

    def eliminate_random_effects(
        self, between_sd: Array, noise_variance: float | Array, trailing_count: int
    ) -> tuple[Array, Array, Array]:
        """Integrate out random effects with standard deviations of shape (size, lane_count).

        Return `factor`, `cross_factor` and `marginal` of `packed_linalg.eliminate_random_effects`.
        """
        size, lane_count = self.coefficient_count, self.lane_count
        if between_sd.shape != (size, lane_count):
            raise ValueError(
                f"`between_sd` must have shape {(size, lane_count)}; got {between_sd.shape}."
            )
        self._check_trailing_count(trailing_count)
        factor = np.empty((trailing_count * (trailing_count + 1) // 2, lane_count))
        cross_factor = np.empty((trailing_count, size + 1, lane_count))
        marginal = np.empty((self._sums.shape[1], lane_count))
        packed_linalg.eliminate_random_effects(
            self._sums,
            np.full(lane_count, 1 / noise_variance),
            as_contiguous_array(between_sd),
            factor,
            cross_factor,
            marginal,
            _build_standard_normal_prior(2 * size).information,
            packed_linalg.allocate_scratch(2 * size + 1).reshape(1, -1, SIMD_WIDTH),
        )
        return factor, cross_factor, marginal

    def transform_columns(self, pair_indices: Array, weights: Array, pair_weights: Array) -> Self:
        """Return the regression with columns weights[j] x_j + pair_weights[j] x_(pair_indices[j]).

        x is [X y]. Both weights have shape (len(pair_indices), ...), with the lanes last.
        """
        column_count = self.coefficient_count + 1
        weights, pair_weights = (
            as_contiguous_array(array).reshape(len(pair_indices), self.lane_count)
            for array in (weights, pair_weights)
        )
        if len(pair_indices) > column_count or pair_indices.max() >= column_count:
            raise ValueError(
                f"`pair_indices` must be at most {column_count} indices below {column_count}; "
                f"got {pair_indices.tolist()}."
            )
        result = type(self)(len(pair_indices) - 1, self.lane_count)
        gram_matrices.transform_gram_matrices(
            self._sums, pair_indices, weights, pair_weights, result._sums
        )
        return result

    def compute_bilinear_form(self, u: Array, v: Array) -> Array:
        """Compute u'[X y]'[X y] v, for `u` and `v` of shape (size + 1, ...) with the lanes last."""
        result = np.empty(u.shape[1:])
        vectors = (
            as_contiguous_array(vector).reshape(self.coefficient_count + 1, self.lane_count)
            for vector in (u, v)
        )
        gram_matrices.compute_bilinear_form(self._sums, *vectors, result.ravel())
        return result

    def get_gram_matrices(self) -> Array:
        """Return [X y]'[X y], with shape (size + 1, size + 1, lane_count)."""
        padded = self._sums.transpose(1, 0, 2).reshape(self._sums.shape[1], -1)
        return unpack_symmetric_matrices(padded[:, : self.lane_count])

    def _check_trailing_count(self, trailing_count: int) -> None:
        if trailing_count > self.coefficient_count:
            raise ValueError(
                f"`trailing_count` must be at most {self.coefficient_count}; got {trailing_count}."
            )


def unpack_symmetric_matrices(packed: Array) -> Array:
    """Unpack lower triangles of shape (n (n + 1) / 2, ...) to matrices of shape (n, n, ...)."""
    indices = np.arange(int(np.sqrt(2 * len(packed))))
    row, column = np.maximum.outer(indices, indices), np.minimum.outer(indices, indices)
    return packed[row * (row + 1) // 2 + column]


def find_independent_columns(design: Array) -> tuple[Mask, Array]:
    """Find the columns of 2-D `design` that are linearly independent of the preceding columns.

    Return their mask, with shape (column_count,), and the R factor of their QR decomposition.
    """
    keep_mask = np.ones(design.shape[1], bool)
    full_r: Any = np.linalg.qr(design, mode="r")
    r = full_r
    while True:
        diagonal = np.pad(np.abs(np.diag(r)), (0, max(keep_mask.sum() - len(r), 0)))
        if (is_independent := diagonal > 1e-8 * np.linalg.norm(r, axis=0)).all():
            return keep_mask, r
        keep_mask[np.flatnonzero(keep_mask)[is_independent.argmin()]] = False
        r = np.linalg.qr(full_r[:, keep_mask], mode="r")

"""A table of regressors in many lanes, which stores values common to all runs only once."""

from typing import NamedTuple, Self

import numpy as np

from jitaikit.kernels.packed_linalg import allocate_aligned_zeros, sum_columns
from jitaikit.kernels.simd import SIMD_WIDTH
from jitaikit.utils.arrays import Array, Mask

_NO_SHARED_CELLS = np.zeros((0, 0, 2))


def as_contiguous_array(array: Array) -> Array:
    """Convert to a writeable C-contiguous float64 array, the type that kernels are compiled for."""
    if array.dtype == np.float64 and array.flags.c_contiguous and array.flags.writeable:
        return array
    return np.array(array, dtype=np.float64, order="C")


class LaneTable(NamedTuple):
    """A table whose cells hold one value per lane, or if shared one value per participant.

    Most regressors in an audit keep their logged values, and copying them to every run would take
    longer than the arithmetic.

    Attributes
    ----------
    by_lane : ndarray, shape (row_count, column_count, participant_count, run_count)
        Values of the unshared cells. Shared cells are stale until `to_dense` is called.
    by_participant : ndarray, shape (row_count, column_count, participant_count + 1)
        Values of the shared cells. The last entry is padding, which the last pack of lanes reads.
    is_shared : ndarray of bool, shape (row_count, column_count)
        Whether each cell is shared.
    """

    by_lane: Array
    by_participant: Array
    is_shared: Mask

    @classmethod
    def allocate(cls, row_count: int, column_count: int, shape: tuple[int, int]) -> Self:
        """Allocate a table of zeros, for lanes of `shape` (participant_count, run_count)."""
        by_lane = allocate_aligned_zeros(row_count * column_count * shape[0] * shape[1])
        return cls(
            by_lane.reshape(row_count, column_count, *shape),
            np.zeros((row_count, column_count, shape[0] + 1)),
            np.zeros((row_count, column_count), bool),
        )

    @classmethod
    def from_array(cls, values: Array | Self) -> Self:
        """Wrap an array of shape (row_count, column_count, ...), or return a table unchanged."""
        if isinstance(values, np.ndarray):
            is_shared = np.zeros(values.shape[:2], bool)
            return cls(as_contiguous_array(values), _NO_SHARED_CELLS, is_shared)
        return values

    def slice_rows(self, start: int, stop: int) -> Self:
        """Return a view of the rows from `start` up to `stop`."""
        return type(self)(*(array[start:stop] for array in self))  # type: ignore[arg-type]

    def write(self, row: int, column: int, value: Array) -> None:
        """Set one cell to `value`, which broadcasts to (participant_count, run_count)."""
        # With at least SIMD_WIDTH runs, a pack spans at most two participants.
        is_shared = value.shape[-1] == 1 and self.by_lane.shape[-1] >= SIMD_WIDTH
        self.is_shared[row, column] = is_shared
        if is_shared:
            self.by_participant[row, column, :-1, None] = value
        else:
            self.by_lane[row, column] = value

    def get_columns(self, columns: Array) -> Array:
        """Return `columns` with shape (len(columns), row_count, participant_count, run_count).

        The run axis has length 1 if all the cells are shared.
        """
        is_shared = self.is_shared[:, columns].all()
        cells = self.by_participant[..., :-1, None] if is_shared else self.to_dense()
        return cells[:, columns].swapaxes(0, 1)

    def to_dense(self) -> Array:
        """Copy the shared cells into `by_lane`, and return it."""
        if self.is_shared.any():
            self.by_lane[self.is_shared] = self.by_participant[self.is_shared, :-1, None]
        return self.by_lane

    def find_complete_rows(self) -> Mask:
        """Return a mask of rows without NaN, shape (row_count, participant_count, run_count).

        The run axis has length 1 if all runs agree.
        """
        row_count, column_count, *shape = self.by_lane.shape
        totals = np.empty((row_count, *shape))
        sum_columns(self.by_lane.reshape(row_count, column_count, 1, -1), *self[1:], totals)
        has_nan = np.isnan(totals)
        return ~(has_nan[..., :1] if (has_nan == has_nan[..., :1]).all() else has_nan)

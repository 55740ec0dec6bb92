"""Storage of a learner's past days, in the SIMD layout of the Bellman backup kernels."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from jitaikit.kernels.packed_linalg import allocate_aligned_zeros
from jitaikit.kernels.simd import SIMD_WIDTH
from jitaikit.utils.arrays import Array

# The key of the column of ones, which is also the intercept term.
_ONES_KEY = ()
_MAX_INITIAL_CAPACITY = 260


class RowStore:
    """A table with one row per day and one column per key, in every lane (participant and run).

    Parameters
    ----------
    keys : iterable of hashable
        Keys of real-valued columns.
    flag_keys : iterable of hashable
        Keys of binary columns. Until a 0 is written to any of them, all are aliases of the column
        of ones, which saves much of the memory traffic of a pass.
    shape : tuple of int
        (participants, runs).
    day_count : int
        A capacity hint; `reserve` grows the store.

    Attributes
    ----------
    packed : ndarray, shape (packs, columns, capacity, SIMD_WIDTH)
        The data. Day d is in row d - 1.
    constant_flags : set
        `flag_keys` while they are aliases, and empty afterwards.
    """

    def __init__(
        self,
        keys: Iterable[Hashable],
        flag_keys: Iterable[Hashable],
        shape: tuple[int, int],
        day_count: int,
    ) -> None:
        self.shape, self.lane_count = shape, shape[0] * shape[1]
        self.constant_flags = set(flag_keys)
        unique_keys = dict.fromkeys([_ONES_KEY, *keys, *flag_keys])
        self._key_to_column = {key: column for column, key in enumerate(unique_keys)}
        self._index_cache: dict[tuple[Hashable, ...], Array] = {}
        self._pack_count = -(-self.lane_count // SIMD_WIDTH)
        self._write_buffer = np.zeros((len(unique_keys), self._pack_count * SIMD_WIDTH))
        self.packed = self._allocate(min(day_count + 1, _MAX_INITIAL_CAPACITY))

    def _allocate(self, capacity: int) -> Array:
        shape = self._pack_count, len(self._key_to_column), capacity, SIMD_WIDTH
        packed = allocate_aligned_zeros(math.prod(shape)).reshape(shape)
        packed[:, 0] = 1.0
        return packed

    def reserve(self, row_count: int) -> None:
        """Ensure a capacity of at least `row_count` rows, which may reallocate `packed`."""
        if row_count > (capacity := self.packed.shape[2]):
            previous, self.packed = self.packed, self._allocate(2 * row_count)
            self.packed[:, :, :capacity] = previous

    def get_column_indices(self, keys: Iterable[Hashable]) -> Array:
        """Return the keys' columns in `packed`. A later `write` can change those of flags."""
        keys = tuple(keys)
        if keys not in self._index_cache:
            resolved_keys = (_ONES_KEY if key in self.constant_flags else key for key in keys)
            columns = [self._key_to_column[key] for key in resolved_keys]
            self._index_cache[keys] = np.array(columns, dtype=np.intp)
        return self._index_cache[keys]

    def write(self, day: int, values: Mapping[Any, Array]) -> None:
        """Write one day's values by key; each broadcasts to (participants, runs)."""
        if not all(values[flag].all() for flag in self.constant_flags & values.keys()):
            self.packed[:, [self._key_to_column[flag] for flag in self.constant_flags]] = 1.0
            self.constant_flags, self._index_cache = set(), {}
        keys = [key for key in values if key not in self.constant_flags]
        buffer = self._write_buffer[: len(keys)]
        views = buffer[:, : self.lane_count].reshape(-1, *self.shape)
        for view, key in zip(views, keys, strict=True):
            view[...] = values[key]
        packed = buffer.reshape(len(keys), self._pack_count, SIMD_WIDTH)
        self.packed[:, self.get_column_indices(keys), day - 1] = packed.swapaxes(0, 1)

    def read(self, day: int, keys: Iterable[Hashable]) -> Array:
        """Return a copy of one day's values, shaped (keys, lanes)."""
        columns = self.get_column_indices(keys)
        values = self.packed[:, :, day - 1].swapaxes(0, 1)[columns]
        return values.reshape(len(columns), -1)[:, : self.lane_count]

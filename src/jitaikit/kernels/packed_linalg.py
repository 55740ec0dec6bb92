"""Gram matrices, Cholesky factors and triangular solves for many small matrices at once.

A symmetric or lower-triangular matrix is in packed storage: its lower triangle, row by row. A
Cholesky factor holds the reciprocals of its diagonal entries. Arrays have the lane axis last,
except `sums`, which has shape (pack_count, entry_count, SIMD_WIDTH) so that each pack's matrix is
contiguous. `by_lane`, `by_participant` and `is_shared` are the fields of a `LaneTable`, with
`by_lane` reshaped to (row_count, column_count, group_count, lane_count).
"""

import numpy as np

from jitaikit.kernels.jit import compile_in_place_kernel
from jitaikit.kernels.simd import (
    SIMD_WIDTH,
    Pack,
    broadcast_scalar,
    broadcast_scalar_pair,
    compute_sqrt,
    has_positive_lane,
    load_masked_pack,
    load_pack,
    prefetch_cache_line,
    select_if_positive,
    store_masked_pack,
    store_pack,
)
from jitaikit.utils.arrays import Array, Mask

# Standard deviation of the projection of x = 0, so that its standardised value is not NaN.
MIN_PROJECTION_SD = 1e-50
# Number of rows that are buffered, so that they share one load and store of the sums.
_BUFFER_ROWS = 5
# A pack's offset within a table cell, the number of remaining lanes, the index of the pack's first
# participant, and the number of that participant's lanes from the offset onwards.
_PackLocation = tuple[int, int, int, int]
# One pack of weight * sums + addend: (sums, offset in sums, weight, addend, first lane).
_Matrix = tuple[Array, int, Pack, Array, int]
# A 2 x 2 block in row-major order.
_Tile = tuple[Pack, Pack, Pack, Pack]


def allocate_aligned_zeros(size: int) -> Array:
    """Allocate `size` zeros aligned to a cache line, so that no SIMD load is split across lines."""
    buffer = np.zeros(size + 8)
    start = -buffer.ctypes.data % 64 // 8
    return buffer[start : start + size]


@compile_in_place_kernel
def _locate_row(row: int) -> int:
    """Return the offset of `row` in one pack's lower triangle."""
    return (row * (row + 1) >> 1) * SIMD_WIDTH


@compile_in_place_kernel
def _load_sum(sums: Array, offset: int) -> Pack:
    """Load one entry and prefetch that of the next pack, since `sums` exceeds the cache size."""
    for line_offset in range(0, SIMD_WIDTH, 8):
        prefetch_cache_line(sums, offset + sums.shape[1] * SIMD_WIDTH + line_offset)
    return load_pack(sums, offset)


@compile_in_place_kernel
def _load_cell(
    by_lane: Array,
    by_participant: Array,
    is_shared: Mask,
    row: int,
    column: int,
    location: _PackLocation,
) -> Pack:
    """Load one pack of a `LaneTable` cell."""
    lane_offset, remaining, participant_index, leading_count = location
    _, column_count, group_count, lane_count = by_lane.shape
    cell = row * column_count + column
    if is_shared.flat[cell]:
        index = cell * by_participant.shape[2] + participant_index
        return broadcast_scalar_pair(
            leading_count, by_participant.flat[index], by_participant.flat[index + 1]
        )
    return load_masked_pack(by_lane, cell * group_count * lane_count + lane_offset, remaining)


@compile_in_place_kernel
def _locate_pack(
    by_lane: Array, by_participant: Array, group: int, first_lane: int
) -> _PackLocation:
    _, _, group_count, lane_count = by_lane.shape
    offset, run_count = (
        group * lane_count + first_lane,
        group_count * lane_count // (by_participant.shape[2] - 1),
    )
    return offset, lane_count - first_lane, offset // run_count, run_count - offset % run_count


@compile_in_place_kernel
def sum_columns(by_lane: Array, by_participant: Array, is_shared: Mask, result: Array) -> None:
    """Sum the columns of a table with one group into `result`, shape (row_count, lane_count)."""
    row_count, column_count, _, lane_count = by_lane.shape
    for first_lane in range(0, lane_count, SIMD_WIDTH):
        location = _locate_pack(by_lane, by_participant, 0, first_lane)
        for row in range(row_count):
            total = broadcast_scalar(0.0)
            for column in range(column_count):
                total += _load_cell(by_lane, by_participant, is_shared, row, column, location)
            store_masked_pack(result, row * lane_count + first_lane, lane_count - first_lane, total)


@compile_in_place_kernel
def add_rows(
    sums: Array,
    by_lane: Array,
    by_participant: Array,
    is_shared: Mask,
    products: Array,
    included_mask: Array,
    scratch: Array,
) -> None:
    """Add x x' to `sums` for each included row whose x has no NaN, summing over groups.

    Parameters
    ----------
    sums : ndarray, shape (pack_count, size * (size + 1) // 2, SIMD_WIDTH)
        Gram matrices, updated in place.
    by_lane, by_participant, is_shared : ndarray
        Table of rows; see the module docstring.
    products : ndarray of int, shape (size, 2)
        Indices of the two columns whose product is x[i]. The second is -1 for a single column.
    included_mask : ndarray of float, shape (row_count, group_count, lane_count)
        Positive where the row is included.
    scratch : ndarray
        Workspace from ``allocate_scratch(size)``.
    """
    row_count, _, group_count, lane_count = by_lane.shape
    size, stride = len(products), _BUFFER_ROWS * SIMD_WIDTH
    for pack in range(len(sums)):
        first_lane, length = pack * SIMD_WIDTH, 0
        for group in range(group_count):
            location = _locate_pack(by_lane, by_participant, group, first_lane)
            for row in range(row_count):
                mask = load_masked_pack(
                    included_mask, row * group_count * lane_count + location[0], location[1]
                )
                if not has_positive_lane(mask):
                    continue
                if length == stride:
                    _add_outer_products(sums, pack * _locate_row(size), scratch, size, length)
                    length = 0
                for i in range(size):
                    left, right = products.flat[2 * i], products.flat[2 * i + 1]
                    x = _load_cell(by_lane, by_participant, is_shared, row, left, location)
                    if right >= 0:
                        x *= _load_cell(by_lane, by_participant, is_shared, row, right, location)
                    store_pack(scratch, i * stride + length, x)
                    mask += x * 0.0  # Propagates NaN to the mask, which excludes the lane.
                if has_positive_lane(select_if_positive(mask, 0.0, 1.0)):
                    for offset in range(length, size * stride, stride):
                        store_pack(
                            scratch,
                            offset,
                            select_if_positive(mask, load_pack(scratch, offset), 0.0),
                        )
                length += SIMD_WIDTH
        if length:
            _add_outer_products(sums, pack * _locate_row(size), scratch, size, length)


@compile_in_place_kernel
def _load_buffered_column(buffer: Array, column: int) -> tuple[Pack, ...]:
    """Load the `_BUFFER_ROWS` values of `column` as a tuple, which stays in registers."""
    offset = column * _BUFFER_ROWS * SIMD_WIDTH
    return (
        load_pack(buffer, offset),
        load_pack(buffer, offset + SIMD_WIDTH),
        load_pack(buffer, offset + 2 * SIMD_WIDTH),
        load_pack(buffer, offset + 3 * SIMD_WIDTH),
        load_pack(buffer, offset + 4 * SIMD_WIDTH),
    )


@compile_in_place_kernel
def _add_outer_products(sums: Array, start: int, buffer: Array, size: int, length: int) -> None:
    """Add x x' for the first ``length // SIMD_WIDTH`` buffered rows to the matrix at `start`.

    Two rows of the matrix are updated per iteration. An odd last row is paired with itself.
    """
    for i in range(0, size, 2):
        next_i = min(i + 1, size - 1)
        x_upper, x_lower = _load_buffered_column(buffer, i), _load_buffered_column(buffer, next_i)
        for j in range(next_i + 1):
            upper_offset, lower_offset = (
                start + _locate_row(i) + j * SIMD_WIDTH,
                start + _locate_row(next_i) + j * SIMD_WIDTH,
            )
            upper_sum, lower_sum = _load_sum(sums, upper_offset), _load_sum(sums, lower_offset)
            for k in range(_BUFFER_ROWS):
                if k * SIMD_WIDTH < length:
                    x = load_pack(buffer, (j * _BUFFER_ROWS + k) * SIMD_WIDTH)
                    upper_sum += x_upper[k] * x
                    lower_sum += x_lower[k] * x
            if j <= i:
                store_pack(sums, upper_offset, upper_sum)
            store_pack(sums, lower_offset, lower_sum)


@compile_in_place_kernel
def compute_cholesky(
    sums: Array, weight: Array, addend: Array, factor: Array, whitened: Array, scratch: Array
) -> None:
    """Factor A = L L' and compute L^-1 b, where [A b; b' q] = weight * sums + addend.

    Only the trailing block of each result is stored.

    Parameters
    ----------
    sums : ndarray, shape (pack_count, entry_count, SIMD_WIDTH)
        Gram matrices of order size + 1.
    weight : ndarray, shape (lane_count,)
        Multiplier of `sums`.
    addend : ndarray, shape (entry_count, lane_count) or (entry_count, 1)
        Packed matrix for each lane, or one for all lanes.
    factor : ndarray, shape (trailing_count * (trailing_count + 1) // 2, lane_count)
        Output: trailing block of L.
    whitened : ndarray, shape (trailing_count, lane_count)
        Output: trailing entries of L^-1 b.
    scratch : ndarray
        Workspace from ``allocate_scratch(size + 1)``.
    """
    trailing_count, lane_count = whitened.shape
    size = int(np.sqrt(2.0 * sums.shape[1])) - 1
    for pack in range(len(sums)):
        first_lane = pack * SIMD_WIDTH
        remaining = lane_count - first_lane
        matrix = (
            sums,
            pack * _locate_row(size + 1),
            load_masked_pack(weight, first_lane, remaining),
            addend,
            first_lane,
        )
        _factor_columns(matrix, size, size, scratch)
        first_row, entry = size - trailing_count, 0
        for i in range(first_row, size):
            value = load_pack(scratch, _locate_row(size) + i * SIMD_WIDTH)
            store_masked_pack(whitened, (i - first_row) * lane_count + first_lane, remaining, value)
            for j in range(first_row, i + 1):
                store_masked_pack(
                    factor,
                    entry * lane_count + first_lane,
                    remaining,
                    load_pack(scratch, _locate_row(i) + j * SIMD_WIDTH),
                )
                entry += 1


@compile_in_place_kernel
def _load_entry(matrix: _Matrix, offset: int) -> Pack:
    sums, start, weight, addend, first_lane = matrix
    entry, lane_count = np.uint64(offset) // np.uint64(SIMD_WIDTH), addend.shape[1]
    if lane_count == 1:
        return weight * _load_sum(sums, start + offset) + addend[entry, 0]
    return weight * _load_sum(sums, start + offset) + load_masked_pack(
        addend, np.int64(entry) * lane_count + first_lane, lane_count - first_lane
    )


@compile_in_place_kernel
def _compute_schur_tile(
    matrix: _Matrix, factor: Array, rows: tuple[int, int], columns: tuple[int, int], offset: int
) -> _Tile:
    """Compute a 2 x 2 tile of the Schur complement, A[i, j] - sum over k < n of L[i, k] L[j, k].

    n = ``offset // SIMD_WIDTH`` is the tile's first column. `rows` and `columns` hold the offsets
    of rows i and rows j of L. The four entries share their loads.
    """
    a, b = _load_entry(matrix, rows[0] + offset), _load_entry(matrix, rows[0] + offset + SIMD_WIDTH)
    c, d = _load_entry(matrix, rows[1] + offset), _load_entry(matrix, rows[1] + offset + SIMD_WIDTH)
    k = 0
    while k < offset:
        upper, lower = load_pack(factor, rows[0] + k), load_pack(factor, rows[1] + k)
        left, right = load_pack(factor, columns[0] + k), load_pack(factor, columns[1] + k)
        a, b, c, d = a - upper * left, b - upper * right, c - lower * left, d - lower * right
        k += SIMD_WIDTH
    return a, b, c, d


@compile_in_place_kernel
def _factor_columns(matrix: _Matrix, size: int, pivot_count: int, factor: Array) -> None:
    """Compute the first `pivot_count` columns of the Cholesky factor of order `size` + 1.

    L[i, j] is the Schur complement's entry divided by L[j, j]. Each iteration computes two rows of
    two columns. An odd last row is paired with itself.
    """
    for j in range(0, pivot_count, 2):
        columns, offset, is_pair = (
            (_locate_row(j), _locate_row(j + 1)),
            j * SIMD_WIDTH,
            j + 1 < pivot_count,
        )
        a, _, c, d = _compute_schur_tile(matrix, factor, columns, columns, offset)
        inverse_0 = 1.0 / compute_sqrt(a)
        subdiagonal = c * inverse_0
        inverse_1 = 1.0 / compute_sqrt(d - subdiagonal * subdiagonal)
        store_pack(factor, columns[0] + offset, inverse_0)
        store_pack(factor, columns[1] + offset, subdiagonal)
        if is_pair:
            store_pack(factor, columns[1] + offset + SIMD_WIDTH, inverse_1)
        for i in range(j + 2, size + 1, 2):
            upper, lower = _locate_row(i), _locate_row(min(i + 1, size))
            a, b, c, d = _compute_schur_tile(matrix, factor, (upper, lower), columns, offset)
            a, c = a * inverse_0, c * inverse_0
            store_pack(factor, upper + offset, a)
            store_pack(factor, lower + offset, c)
            if is_pair:
                store_pack(factor, upper + offset + SIMD_WIDTH, (b - a * subdiagonal) * inverse_1)
                store_pack(factor, lower + offset + SIMD_WIDTH, (d - c * subdiagonal) * inverse_1)


@compile_in_place_kernel
def eliminate_random_effects(
    sums: Array,
    weight: Array,
    between_sd: Array,
    factor: Array,
    cross_factor: Array,
    marginal: Array,
    identity: Array,
    scratch: Array,
) -> None:
    """Integrate the random effects S u out of each regression, for standard normal u.

    With [A c; c' q] = weight * sums and S = diag(between_sd), compute L L' = I + S A S,
    G = L^-1 S [A c], and the marginal information [A c; c' q] - G'G.

    Parameters
    ----------
    sums : ndarray, shape (pack_count, entry_count, SIMD_WIDTH)
        Gram matrices of order size + 1.
    weight : ndarray, shape (lane_count,)
        Multiplier of `sums`.
    between_sd : ndarray, shape (size, lane_count)
        Standard deviations of the random effects, which may be 0.
    factor : ndarray, shape (trailing_count * (trailing_count + 1) // 2, lane_count)
        Output: trailing block of L.
    cross_factor : ndarray, shape (trailing_count, size + 1, lane_count)
        Output: trailing rows of G.
    marginal : ndarray, shape (entry_count, lane_count)
        Output: marginal information.
    identity : ndarray, shape ((2 * size + 1) * (size + 1), 1)
        Packed identity matrix of order 2 * size, followed by a row of zeros.
    scratch : ndarray
        Workspace from ``allocate_scratch(2 * size + 1)``, reshaped to (1, -1, SIMD_WIDTH).
    """
    trailing_count, column_count, lane_count = cross_factor.shape
    size, entry_count = column_count - 1, sums.shape[1]
    first_row = size - trailing_count
    for pack in range(len(sums)):
        first_lane, first_entry = pack * SIMD_WIDTH, pack * entry_count
        remaining = lane_count - first_lane
        scale = load_masked_pack(weight, first_lane, remaining)
        # The first `size` rows of scratch hold S A S, and the rows below them hold (S [A c])'.
        for j in range(size):
            s = load_masked_pack(between_sd, j * lane_count + first_lane, remaining) * scale
            for i in range(size + 1):
                entry = i * (i + 1) // 2 + j if i >= j else j * (j + 1) // 2 + i
                value = s * load_pack(sums, (first_entry + entry) * SIMD_WIDTH)
                store_pack(scratch, ((size + i) * (size + i + 1) // 2 + j) * SIMD_WIDTH, value)
                if j <= i < size:
                    value *= load_masked_pack(between_sd, i * lane_count + first_lane, remaining)
                    store_pack(scratch, entry * SIMD_WIDTH, value)
        _factor_columns((scratch, 0, broadcast_scalar(1.0), identity, 0), 2 * size, size, scratch)
        entry = 0
        for i in range(first_row, size):
            for j in range(first_row, i + 1):
                value = load_pack(scratch, (i * (i + 1) // 2 + j) * SIMD_WIDTH)
                store_masked_pack(factor, entry * lane_count + first_lane, remaining, value)
                entry += 1
        for i in range(size + 1):
            offset_i = (size + i) * (size + i + 1) // 2 * SIMD_WIDTH
            for k in range(trailing_count):
                value = load_pack(scratch, offset_i + (first_row + k) * SIMD_WIDTH)
                store_masked_pack(
                    cross_factor, (k * column_count + i) * lane_count + first_lane, remaining, value
                )
            for j in range(i + 1):
                entry, offset_j = (
                    i * (i + 1) // 2 + j,
                    (size + j) * (size + j + 1) // 2 * SIMD_WIDTH,
                )
                value, k = scale * load_pack(sums, (first_entry + entry) * SIMD_WIDTH), 0
                while k < size * SIMD_WIDTH:
                    value -= load_pack(scratch, offset_i + k) * load_pack(scratch, offset_j + k)
                    k += SIMD_WIDTH
                store_masked_pack(marginal, entry * lane_count + first_lane, remaining, value)


@compile_in_place_kernel
def solve_triangular(factor: Array, b: Array, is_transposed: bool, result: Array) -> None:
    """Solve L x = b, or L'x = b if `is_transposed`, and write x to `result`.

    `factor` is the packed L. `b` and `result` have shape (size, lane_count).
    """
    size, lane_count = b.shape
    for first_lane in range(0, lane_count, SIMD_WIDTH):
        remaining = lane_count - first_lane
        for step in range(size):
            i = size - 1 - step if is_transposed else step
            total = load_masked_pack(b, i * lane_count + first_lane, remaining)
            for k in range(step):
                j = size - 1 - k if is_transposed else k
                entry = j * (j + 1) // 2 + i if is_transposed else i * (i + 1) // 2 + j
                total -= load_masked_pack(
                    factor, entry * lane_count + first_lane, remaining
                ) * load_masked_pack(result, j * lane_count + first_lane, remaining)
            total *= load_masked_pack(
                factor, (i * (i + 3) // 2) * lane_count + first_lane, remaining
            )
            store_masked_pack(result, i * lane_count + first_lane, remaining, total)


@compile_in_place_kernel
def project_posterior(
    factor: Array,
    whitened: Array,
    by_lane: Array,
    by_participant: Array,
    is_shared: Mask,
    columns: Array,
    result: Array,
    scratch: Array,
) -> None:
    """Compute the mean u'whitened and standard deviation |u| of a projection, for u = L^-1 x.

    Parameters
    ----------
    factor : ndarray, shape (size * (size + 1) // 2, lane_count)
        Cholesky factor L of the posterior precision.
    whitened : ndarray, shape (size, lane_count)
        L' times the posterior mean.
    by_lane, by_participant, is_shared : ndarray
        Table with one row; see the module docstring.
    columns : ndarray of int, shape (size,)
        Indices of the table columns that hold x.
    result : ndarray, shape (2 * group_count * lane_count,)
        Output: the means, followed by the standard deviations.
    scratch : ndarray, shape (size * SIMD_WIDTH,)
        Workspace.
    """
    _, _, group_count, lane_count = by_lane.shape
    for group in range(group_count):
        for first_lane in range(0, lane_count, SIMD_WIDTH):
            remaining, offset, location = (
                lane_count - first_lane,
                first_lane,
                _locate_pack(by_lane, by_participant, group, first_lane),
            )
            mean, variance = broadcast_scalar(0.0), broadcast_scalar(MIN_PROJECTION_SD**2)
            for i in range(len(columns)):
                u = _load_cell(by_lane, by_participant, is_shared, 0, columns[i], location)
                for j in range(i):
                    u -= load_masked_pack(factor, offset, remaining) * load_pack(
                        scratch, j * SIMD_WIDTH
                    )
                    offset += lane_count
                u *= load_masked_pack(factor, offset, remaining)
                offset += lane_count
                store_pack(scratch, i * SIMD_WIDTH, u)
                mean += u * load_masked_pack(whitened, i * lane_count + first_lane, remaining)
                variance += u * u
            store_masked_pack(result, group * lane_count + first_lane, remaining, mean)
            store_masked_pack(
                result,
                (group_count + group) * lane_count + first_lane,
                remaining,
                compute_sqrt(variance),
            )


def allocate_scratch(size: int) -> Array:
    """Allocate a flat workspace for any kernel of this module on `size` columns."""
    return allocate_aligned_zeros(max(_BUFFER_ROWS * size, size * (size + 1) // 2) * SIMD_WIDTH)

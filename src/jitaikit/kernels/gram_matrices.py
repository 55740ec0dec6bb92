"""Linear transforms and bilinear forms of Gram matrices, stored as in `packed_linalg`."""

from jitaikit.kernels.jit import compile_in_place_kernel
from jitaikit.kernels.simd import (
    SIMD_WIDTH,
    broadcast_scalar,
    load_masked_pack,
    load_pack,
    store_masked_pack,
    store_pack,
)
from jitaikit.utils.arrays import Array


@compile_in_place_kernel
def _locate_entry(i: int, j: int) -> int:
    """Return the offset of entry (i, j) in one pack's symmetric matrix."""
    return (i * (i + 1) // 2 + j if i >= j else j * (j + 1) // 2 + i) * SIMD_WIDTH


@compile_in_place_kernel
def transform_gram_matrices(
    sums: Array, pair_indices: Array, weights: Array, pair_weights: Array, result: Array
) -> None:
    """Compute the Gram matrices of z_i = weights[i] x_i + pair_weights[i] x_(pair_indices[i]).

    Parameters
    ----------
    sums : ndarray, shape (pack_count, entry_count, SIMD_WIDTH)
        Gram matrices of the columns x.
    pair_indices : ndarray of int, shape (size,)
        Index of the second column of x in each z_i.
    weights, pair_weights : ndarray, shape (size, lane_count)
        Weights of the first and second column.
    result : ndarray, shape (pack_count, size * (size + 1) // 2, SIMD_WIDTH)
        Output: Gram matrices of the columns z.
    """
    size, lane_count = weights.shape
    for pack in range(len(sums)):
        first_lane, start = pack * SIMD_WIDTH, pack * sums.shape[1] * SIMD_WIDTH
        remaining, result_start = lane_count - first_lane, pack * result.shape[1] * SIMD_WIDTH
        for i in range(size):
            p = pair_indices[i]
            a = load_masked_pack(weights, i * lane_count + first_lane, remaining)
            b = load_masked_pack(pair_weights, i * lane_count + first_lane, remaining)
            for j in range(i + 1):
                q = pair_indices[j]
                # Inner products of z_i with x_j and with x_q.
                dot_j = a * load_pack(sums, start + _locate_entry(i, j)) + b * load_pack(
                    sums, start + _locate_entry(p, j)
                )
                dot_q = a * load_pack(sums, start + _locate_entry(i, q)) + b * load_pack(
                    sums, start + _locate_entry(p, q)
                )
                total = dot_j * load_masked_pack(weights, j * lane_count + first_lane, remaining)
                total += dot_q * load_masked_pack(
                    pair_weights, j * lane_count + first_lane, remaining
                )
                store_pack(result, result_start + _locate_entry(i, j), total)


@compile_in_place_kernel
def compute_bilinear_form(sums: Array, u: Array, v: Array, result: Array) -> None:
    """Compute u'G v in each lane.

    Parameters
    ----------
    sums : ndarray, shape (pack_count, entry_count, SIMD_WIDTH)
        Gram matrices G.
    u, v : ndarray, shape (size, lane_count)
        Left and right vectors.
    result : ndarray, shape (lane_count,)
        Output.
    """
    size, lane_count = u.shape
    for pack in range(len(sums)):
        first_lane, start = pack * SIMD_WIDTH, pack * sums.shape[1] * SIMD_WIDTH
        remaining, total = lane_count - first_lane, broadcast_scalar(0.0)
        for i in range(size):
            row_total = broadcast_scalar(0.0)
            for j in range(size):
                row_total += load_pack(sums, start + _locate_entry(i, j)) * load_masked_pack(
                    v, j * lane_count + first_lane, remaining
                )
            total += row_total * load_masked_pack(u, i * lane_count + first_lane, remaining)
        store_masked_pack(result, first_lane, remaining, total)

"""Kernels that compute X'y over stored rows, for a Bellman target y that changes between calls.

`rows` has shape (pack_count, column_count, capacity, SIMD_WIDTH), so each column of a pack is
contiguous. Other arrays have the lane axis last. No kernel checks bounds.
"""

import numpy as np

from jitaikit.kernels.jit import compile_kernel
from jitaikit.kernels.simd import (
    SIMD_WIDTH,
    broadcast_scalar,
    load_masked_pack,
    load_pack,
    select_if_positive,
    store_masked_pack,
    store_pack,
)
from jitaikit.utils.arrays import Array


@compile_kernel
def _gather_pack(source: Array, first_lane: int, buffer: Array) -> None:
    """Copy one pack from each row of `source`, shape (row_count, lane_count), to flat `buffer`."""
    row_count, lane_count = source.shape
    for row in range(row_count):
        store_pack(
            buffer,
            row * SIMD_WIDTH,
            load_masked_pack(source, row * lane_count + first_lane, lane_count - first_lane),
        )


@compile_kernel
def compute_binary_backup_sums(
    rows: Array,
    row_count: int,
    current_columns: tuple[Array, Array, int, int, int],
    next_columns: tuple[Array, Array, int, int],
    weights: Array,
) -> Array:
    """Compute X'y over the included rows, for a binary action a.

    X = [x, a f] and y = reward + g'u + available max(h'v, 0), where x and f are the baseline and
    advantage terms of the current state, and g and h are those of the next state.

    Parameters
    ----------
    rows : ndarray, shape (pack_count, column_count, capacity, SIMD_WIDTH)
        Stored rows.
    row_count : int
        Number of leading rows to sum over.
    current_columns : tuple
        Column indices of x, f, a, the reward and the 0/1 inclusion indicator.
    next_columns : tuple
        Column indices of g, h and the next state's availability, followed by the number of rows
        from the current state to the next.
    weights : ndarray, shape (len(g) + len(h), lane_count)
        u stacked on v.

    Returns
    -------
    ndarray, shape (len(x) + len(f), lane_count)
        X'y in each lane.
    """
    pack_count, column_count, capacity, _ = rows.shape
    x, f, a, reward, included = current_columns
    g, h, available, row_shift = next_columns
    lane_count, stride = weights.shape[1], capacity * SIMD_WIDTH
    result = np.empty((len(x) + len(f), lane_count))
    pack_weights, y = np.empty(len(weights) * SIMD_WIDTH), np.empty(row_count * SIMD_WIDTH)
    for pack in range(pack_count):
        first_lane, start = pack * SIMD_WIDTH, pack * column_count * stride
        _gather_pack(weights, first_lane, pack_weights)
        for row_offset in range(0, row_count * SIMD_WIDTH, SIMD_WIDTH):
            offset = start + row_offset
            next_offset = offset + row_shift * SIMD_WIDTH
            value, advantage = load_pack(rows, offset + reward * stride), broadcast_scalar(0.0)
            for i in range(len(g)):
                value += load_pack(pack_weights, i * SIMD_WIDTH) * load_pack(
                    rows, next_offset + g[i] * stride
                )
            for i in range(len(h)):
                advantage += load_pack(pack_weights, (len(g) + i) * SIMD_WIDTH) * load_pack(
                    rows, next_offset + h[i] * stride
                )
            value += select_if_positive(advantage, advantage, 0.0) * load_pack(
                rows, next_offset + available * stride
            )
            store_pack(y, row_offset, value * load_pack(rows, offset + included * stride))
        for i in range(len(result)):
            if i == len(x):
                # The remaining regressors are a f, so y is multiplied by a once for all of them.
                for row_offset in range(0, row_count * SIMD_WIDTH, SIMD_WIDTH):
                    store_pack(
                        y,
                        row_offset,
                        load_pack(y, row_offset) * load_pack(rows, start + a * stride + row_offset),
                    )
            column_offset = start + (x[i] if i < len(x) else f[i - len(x)]) * stride
            total = broadcast_scalar(0.0)
            for row_offset in range(0, row_count * SIMD_WIDTH, SIMD_WIDTH):
                total += load_pack(y, row_offset) * load_pack(rows, column_offset + row_offset)
            store_masked_pack(result, i * lane_count + first_lane, lane_count - first_lane, total)
    return result


@compile_kernel
def compute_multi_action_backup_sums(
    rows: Array, row_count: int, x: Array, action: int, reward: int, included: int, weights: Array
) -> Array:
    """Compute, for each action, the sum of x y over the included rows with that action.

    y = reward + max over actions a of x_next'w_a, where x_next is x in the next row.

    Parameters
    ----------
    rows : ndarray, shape (pack_count, column_count, capacity, SIMD_WIDTH)
        Stored rows.
    row_count : int
        Number of leading rows to sum over.
    x : ndarray of int, shape (size,)
        Column indices of the regressors.
    action, reward, included : int
        Column indices of the integer-valued action, the reward and the 0/1 inclusion indicator.
    weights : ndarray, shape (size, action_count, lane_count)
        Coefficients w_a of each action.

    Returns
    -------
    ndarray, shape (size, action_count, lane_count)
        Sums by action.
    """
    pack_count, column_count, capacity, _ = rows.shape
    size, action_count, lane_count = weights.shape
    stride = capacity * SIMD_WIDTH
    result = np.empty(weights.shape)
    w, sums = np.empty(size * action_count * SIMD_WIDTH), np.empty((size, action_count, SIMD_WIDTH))
    y = np.empty(SIMD_WIDTH)
    for pack in range(pack_count):
        first_lane, start = pack * SIMD_WIDTH, pack * column_count * stride
        _gather_pack(weights.reshape(-1, lane_count), first_lane, w)
        sums[:] = 0.0
        for row in range(row_count):
            offset, max_value = start + row * SIMD_WIDTH, broadcast_scalar(-np.inf)
            # Two actions per iteration share the loads of x_next.
            for a in range(0, action_count, 2):
                b = min(a + 1, action_count - 1)
                value_a, value_b = broadcast_scalar(0.0), broadcast_scalar(0.0)
                for i in range(size):
                    x_next = load_pack(rows, offset + SIMD_WIDTH + x[i] * stride)
                    value_a += x_next * load_pack(w, (i * action_count + a) * SIMD_WIDTH)
                    value_b += x_next * load_pack(w, (i * action_count + b) * SIMD_WIDTH)
                value_a = select_if_positive(value_a - value_b, value_a, value_b)
                max_value = select_if_positive(value_a - max_value, value_a, max_value)
            max_value += load_pack(rows, offset + reward * stride)
            store_pack(y, 0, max_value * load_pack(rows, offset + included * stride))
            for lane in range(SIMD_WIDTH):
                action_index = np.uint64(np.int64(rows[pack, action, row, lane]))
                for i in range(size):
                    sums[i, action_index, lane] += y[lane] * rows[pack, np.uint64(x[i]), row, lane]
        for entry in range(size * action_count):
            store_masked_pack(
                result,
                entry * lane_count + first_lane,
                lane_count - first_lane,
                load_pack(sums, entry * SIMD_WIDTH),
            )
    return result


@compile_kernel
def resample_rows(
    rows: Array, row_count: int, sources: Array, targets: Array, uniforms: Array
) -> None:
    """Fill the columns `targets` by sampling stored values with replacement, in each lane.

    Each draw selects one of the first `row_count` rows and one list of columns in `sources`.

    Parameters
    ----------
    rows : ndarray, shape (pack_count, column_count, capacity, SIMD_WIDTH)
        Stored rows, modified in place.
    row_count : int
        Number of leading rows to sample from. The draws are written to consecutive rows, of which
        the last has index `row_count`.
    sources : ndarray of int, shape (source_count, target_count)
        Indices of the columns to read.
    targets : ndarray of int, shape (target_count,)
        Indices of the columns to write.
    uniforms : ndarray, shape (draw_count, lane_count)
        One uniform variate per draw and lane.
    """
    pack_count, column_count, capacity, _ = rows.shape
    draw_count, lane_count = uniforms.shape
    choice_count = len(sources) * row_count
    # Sampling from a copy that was read sequentially avoids a cache miss on each draw.
    choices = np.empty((choice_count, SIMD_WIDTH))
    for pack in range(pack_count):
        first_lane = pack * SIMD_WIDTH
        for i in range(len(targets)):
            for source in range(len(sources)):
                start = (pack * column_count + sources[source, i]) * capacity
                for row in range(row_count):
                    store_pack(
                        choices,
                        (source * row_count + row) * SIMD_WIDTH,
                        load_pack(rows, (start + row) * SIMD_WIDTH),
                    )
            samples = rows[pack, targets[i], row_count + 1 - draw_count :]
            for draw in range(draw_count):
                for lane in range(min(SIMD_WIDTH, lane_count - first_lane)):
                    choice_index = min(
                        int(uniforms[draw, np.uint64(first_lane + lane)] * choice_count),
                        choice_count - 1,
                    )
                    samples[draw, lane] = choices[np.uint64(choice_index), lane]

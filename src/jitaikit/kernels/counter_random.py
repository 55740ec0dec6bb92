"""Counter-based random numbers: SplitMix64 (Steele, Lea and Flood 2014), one sequence per key."""

import numpy as np

from jitaikit.kernels.jit import compile_kernel
from jitaikit.utils.arrays import Array

INCREMENT = np.uint64(0x9E3779B97F4A7C15)


@compile_kernel
def _mix_bits(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compile_kernel
def mix_keys(keys: Array) -> Array:
    """Hash uint64 `keys` of shape (key_count,), so that similar keys give unrelated sequences."""
    mixed_keys = np.empty_like(keys)
    for key_index in range(keys.size):
        mixed_keys[key_index] = _mix_bits(keys[key_index] + INCREMENT)
    return mixed_keys


@compile_kernel
def generate_uniforms(keys: Array, start_index: int, draw_count: int) -> Array:
    """Generate uniform variates from one SplitMix64 sequence per key.

    Parameters
    ----------
    keys : ndarray of uint64, shape (key_count,)
        Seed of each sequence.
    start_index : int
        Sequence index of the first variate.
    draw_count : int
        Number of variates per key.

    Returns
    -------
    ndarray, shape (draw_count, key_count)
        Variates in the open interval (0, 1).
    """
    variates = np.empty((draw_count, keys.size))
    for draw_index in range(draw_count):
        offset = np.uint64(start_index + draw_index) * INCREMENT
        for key_index in range(keys.size):
            bits = np.int64(_mix_bits(keys[key_index] + offset) >> np.uint64(12))
            # Adding 0.5 to the top 52 bits excludes both 0 and 1.
            variates[draw_index, key_index] = (bits + 0.5) * 2.0**-52
    return variates

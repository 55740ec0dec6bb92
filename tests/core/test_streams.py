import numpy as np
from numpy.testing import assert_array_equal
from scipy import stats

from jitaikit.core.streams import Stream
from jitaikit.kernels.counter_random import generate_uniforms


def test_generate_uniforms_matches_splitmix64():
    # The reference implementation's first outputs from seed 1234567.
    expected = np.array([6457827717110365317, 3203168211198807973, 9817491932198370423], float)
    actual = generate_uniforms(np.array([1234567], dtype=np.uint64), 1, 3)[:, 0]
    np.testing.assert_allclose(actual, expected / 2**64, atol=1e-15)


def test_normals_are_invariant_to_batch_subset():
    full_stream = Stream.from_labels([3, "q"], ["a", "b", "c"], range(40))
    subset_stream = Stream.from_labels([3, "q"], ["c", "a"], range(30, 35))
    # Axes are (draw, participant, run). "c" and "a" have indices 2 and 0.
    expected = full_stream.normals(2, day=5, slot=2)[:, [2, 0], 30:35]
    actual = subset_stream.normals(2, day=5, slot=2)
    assert_array_equal(actual, expected)


def test_uniforms_are_uncorrelated_across_key_components():
    def draw_uniforms(seed=0, participant="a", first_run=0, purpose="x", day=1, slot=1, index=0):
        runs = range(first_run, first_run + 20_000)
        stream = Stream.from_labels([seed], [participant], runs).child(purpose)
        return stream.uniforms(2, day, slot)[index, 0]

    overrides = {
        "seed": 1,
        "participant": "b",
        "first_run": 1,
        "purpose": "y",
        "day": 2,
        "slot": 2,
        "index": 1,
    }
    series = [draw_uniforms()]
    series += [draw_uniforms(**{name: value}) for name, value in overrides.items()]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.03
    assert stats.kstest(series[0], "uniform").pvalue > 0.01

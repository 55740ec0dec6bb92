import numpy as np
from scipy.special import ndtri

from jitaikit.kernels.normal_quantile import compute_normal_quantile


def test_normal_quantile_matches_scipy_including_tails():
    tail, centre = np.geomspace(2.0**-53, 0.5, 50_000), np.linspace(0.001, 0.999, 50_000)
    probabilities = np.concatenate([tail, 1 - tail, centre]).reshape(3, -1)
    actual = compute_normal_quantile(probabilities)
    np.testing.assert_allclose(actual, ndtri(probabilities), rtol=0, atol=1e-11)

"""Probabilities that each arm is best, against Monte Carlo estimates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jitaikit.kernels.beta_argmax import compute_beta_argmax_probabilities
from jitaikit.stats.best_arm import compute_normal_argmax_probabilities


def compute_argmax_frequencies(draws):
    return np.bincount(draws.argmax(axis=1), minlength=draws.shape[1]) / len(draws)


@pytest.mark.parametrize("arm_count", [3, 4, 5, 8, 12])
def test_normal_argmax_probabilities_match_monte_carlo(arm_count):
    rng = np.random.default_rng(arm_count)
    uniforms = stats.qmc.Sobol(arm_count, seed=0).random(2**19)
    for _ in range(3):
        factor = rng.normal(size=(arm_count - 1, arm_count))
        factor *= np.exp(rng.normal(size=(arm_count - 1, 1)))
        mean = rng.normal(size=arm_count - 1) * np.linalg.norm(factor, axis=1) / 2
        draws = np.pad(mean + special.ndtri(uniforms.clip(1e-12)) @ factor.T, ((0, 0), (1, 0)))
        actual = compute_normal_argmax_probabilities(mean[:, None], (factor @ factor.T)[..., None])
        assert_allclose(actual[:, 0], compute_argmax_frequencies(draws), atol=1e-3)


@pytest.mark.parametrize(("arm_count", "max_trial_count"), [(2, 3), (3, 50), (6, 1e5)])
def test_beta_argmax_probabilities_match_monte_carlo(arm_count, max_trial_count):
    rng = np.random.default_rng(arm_count)
    a, b = 0.3 + np.outer([0.3, 0.7], max_trial_count ** rng.random(arm_count))
    actual = compute_beta_argmax_probabilities(a[:, None].copy(), b[:, None].copy())
    expected = compute_argmax_frequencies(rng.beta(a, b, (3_000_000, arm_count)))
    assert_allclose(actual[:, 0], expected, atol=1e-3)

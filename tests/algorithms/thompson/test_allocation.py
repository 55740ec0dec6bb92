import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import norm

from jitaikit.algorithms.thompson import allocation


def compute_probability(rule, mean, sd=1.0):
    mean = np.array(mean, dtype=float)
    return rule(mean, np.full(mean.shape, sd), mean / sd)


def test_allocation_rules_match_closed_forms():
    z = norm.ppf([0.01, 0.5, 0.75, 0.875, 0.99])
    rule = allocation.ProbabilityMatching()
    assert_allclose(compute_probability(rule, z), [0.01, 0.5, 0.75, 0.875, 0.99])
    rule = allocation.ClippedProbabilityMatching(kind="clipped", low=0.1, high=0.8)
    assert_allclose(compute_probability(rule, z), [0.1, 0.5, 0.75, 0.8, 0.8])
    rule = allocation.ClippedProbabilityMatching(kind="heartsteps", low=0.2, high=0.8)
    assert_allclose(compute_probability(rule, z), [0.2, 0.2, 0.6, 0.8, 0.8])
    rule = allocation.EpsilonGreedy(kind="epsilon-greedy", epsilon=0.2)
    assert_allclose(compute_probability(rule, [-3, 0, 0.1]), [0.1, 0.5, 0.9])
    rule = allocation.Boltzmann(kind="boltzmann", temperature=2)
    assert_allclose(compute_probability(rule, [0, 2 * np.log(3)]), [0.5, 0.75])


@pytest.mark.parametrize("sd", [1e-6, 0.3, 3.0, 60.0])
def test_smooth_logistic_matches_grid_quadrature(sd):
    means, grid = np.linspace(-40, 40, 33), np.linspace(-9, 9, 20001)
    curve = 0.2 + 0.6 * expit(0.515 * (means[:, None] + sd * grid) - np.log(3))
    expected = np.average(curve, axis=1, weights=norm.pdf(grid))
    rule = allocation.SmoothLogistic(
        kind="smooth-logistic", low=0.2, high=0.8, shift=3, steepness=0.515
    )
    assert_allclose(compute_probability(rule, means, sd), expected, atol=1e-8, rtol=0)


def test_probability_floors_hold_and_preserve_ratios_of_other_arms():
    probabilities = np.random.default_rng(0).dirichlet([0.3] * 5, 500).T
    actual = allocation.apply_probability_floors(probabilities, 0.08, 0.7)
    assert_allclose(actual.sum(axis=0), 1)
    assert actual[0].min() == pytest.approx(0.3)
    assert actual[1:].min() == pytest.approx(0.08)

    actual = allocation.apply_probability_floors(np.array([[0.6], [0.39], [0.01]]), 0.1, 0.9)
    assert_allclose(actual[:2, 0], [6 / 11, 3.9 / 11])

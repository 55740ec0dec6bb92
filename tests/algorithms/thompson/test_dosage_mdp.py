"""The dosage MDP. The symbols p, b, d0, d1, q and k are defined in the module under test."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jitaikit.algorithms.thompson.dosage_mdp import DosageMdp


def compute_costs(mdp, dosages, *parameters):
    curves = mdp.solve(*np.array(parameters, dtype=float)[:, None])
    dosages = np.asarray(dosages, dtype=float)[:, None]
    return curves.evaluate(dosages, 1.0, np.zeros(len(mdp.grid)))[:, 0]


def solve_by_value_iteration(mdp, p, b, d0, d1):
    """Solve the unreduced MDP, and return dosages and their costs."""
    x, q = np.linspace(0, 1 / (1 - mdp.decay), 2001), mdp.other_message_probability
    value = np.zeros_like(x)
    for _ in range(200):
        treated = mdp.discount * np.interp(mdp.decay * x + 1, x, value)
        untreated = q * treated + (1 - q) * mdp.discount * np.interp(mdp.decay * x, x, value)
        available_value = b * x + np.maximum(untreated, d0 + d1 * x + treated)
        value = p * available_value + (1 - p) * (b * x + untreated)
    return x[::20], (untreated - treated)[::20]


@pytest.mark.parametrize("mdp", [DosageMdp(0.95, 0.9, 0.2), DosageMdp(0.7, 0.8, 0.0)])
def test_costs_match_value_iteration_on_random_parameters(mdp):
    rng = np.random.default_rng(0)
    for _ in range(30):
        p, b, d1 = rng.uniform(0, 1), rng.normal(0, 0.05), rng.normal(0, 0.15)
        d0 = -d1 * rng.uniform(-0.2, 1.2) / (1 - mdp.decay) - mdp.effective_horizon * b
        dosages, expected = solve_by_value_iteration(mdp, p, b, d0, d1)
        assert_allclose(compute_costs(mdp, dosages, p, b, d0, d1), expected, atol=0.01, rtol=0)


def test_costs_match_closed_forms():
    mdp, k, dosages = DosageMdp(0.95, 0.9, 0.2), 0.72 / 0.145, [0, 7, 20]
    assert_allclose(compute_costs(mdp, dosages, 0.8, -0.03, -5, 0.02), 0.03 * k)
    assert_allclose(
        compute_costs(mdp, dosages, 0.8, -0.03, 5, -0.02), k * (0.03 + 0.016), atol=1e-5
    )
    assert_allclose(compute_costs(mdp, dosages, 0.8, -0.03, 5, 0.0), 0.03 * k)


def test_costs_match_published_pilot_curve():
    actual = compute_costs(
        DosageMdp(0.95, 0.9, 0.2), [0, 5, 7.5, 10, 20], 0.7137, -0.031558, 0.389029, -0.025330
    )
    assert_allclose(actual, [0.2388, 0.2230, 0.1963, 0.1682, 0.1575], atol=1e-3)

import numpy as np
import pytest
from support.fixed_policies import FixedPolicy

import jitaikit
from jitaikit import Batch, InputError, parse_graph, synthetic_testbed
from jitaikit.core.loop import simulate_days
from jitaikit.core.model.terms import Node
from jitaikit.environments.testbed import TestbedEnvironment
from jitaikit.testbeds.feedback import compute_persistence
from jitaikit.testbeds.fitting.rescaling import rescale_testbed

BASE_TEXT = "slots = 3  A [action]  M [after]  R [night, reward]  "
COMPLEX_TEXT = """slots = 3
    W [morning]  U [morning, unobserved]  {B C} [before]  B [binary]  A [action]  {M N} [after]
    E [night]  R [night, reward]
    {U W B C A E_lag1} -> M -> N  {M_previous W_lag2} -> C  A -> N [sign=+]  A -> E [sign=-]
    E_lag1 -> E  {N E} -> R [sign=+]"""


def simulate_rewards(testbed, probability, day_count=20):
    batch = Batch(testbed.participants, range(2), day_count, testbed.graph.slots)
    environment = TestbedEnvironment(testbed)
    return np.array(
        [day.night["R"] for day in simulate_days(environment, FixedPolicy(probability), batch, [0])]
    )


def simulate_gains(text, participant_count=300):
    testbed = synthetic_testbed(parse_graph(text), participant_count)
    return (simulate_rewards(testbed, 1) - simulate_rewards(testbed, 0)).mean(axis=(0, 2))


def test_betas_determine_mean_effect():
    gains = simulate_gains(BASE_TEXT + "A -> M [beta=0.4]  M -> R [beta=-0.5]")
    assert gains.mean() == pytest.approx(3 * 0.4 * -0.5, rel=0.06)
    assert gains.std() > 0.1


def test_effect_signs_follow_edge_sign_or_are_balanced():
    moderated_text = BASE_TEXT + "C [before]  C -> M  M -> R [sign=+]  "
    assert (simulate_gains(moderated_text + "A -> M [sign=+]") > 0).all()
    assert (simulate_gains(moderated_text + "A -> M [sign=-]") < 0).all()
    assert 0.4 < (simulate_gains(moderated_text + "A -> M") > 0).mean() < 0.6


def test_synthetic_testbed_rejects_unstable_betas():
    with pytest.raises(InputError, match=r"`beta`.*1\.01\b"):
        synthetic_testbed(parse_graph(BASE_TEXT + "R_lag1 -> R [beta=1.01]"))


def test_persistence_is_maximum_spectral_radius_over_actions():
    graph = parse_graph("slots = 1  A [action]  R [night, reward]  {R_lag2 R_lag1 A} -> R")
    # Terms: 1, R_lag2, R_lag1, A, and A times each lag.
    coefficients = np.array([[9, 0.2, 0.5, 9, 0, 0.4], [9, -0.6, 0.3, 9, 0.5, 0], [0] * 6]).T
    expected = [abs(np.roots(polynomial)).max() for polynomial in ([1, -0.9, -0.2], [1, -0.3, 0.6])]
    np.testing.assert_allclose(
        compute_persistence(graph, {Node("R"): coefficients}), [*expected, 0], atol=0.005
    )


def test_feedback_is_stable_for_all_participants():
    testbed = synthetic_testbed(jitaikit.read_graph("heartsteps"), 100)
    assert abs(simulate_rewards(testbed, 1, day_count=100)).max() < 8


def test_rewards_are_equivariant_under_rescale_testbed():
    testbed = synthetic_testbed(parse_graph(COMPLEX_TEXT), 3)
    scales = {name: (index - 2.5, index + 0.5) for index, name in enumerate("WUCMNER")}
    centre, scale = scales["R"]
    rescaled_rewards = simulate_rewards(rescale_testbed(testbed, scales), 0.5)
    np.testing.assert_allclose(
        centre + scale * rescaled_rewards, simulate_rewards(testbed, 0.5), atol=1e-10
    )


def test_compare_accepts_graph_file_as_testbed(tmp_path):
    (path := tmp_path / "rich.graph").write_text(COMPLEX_TEXT)
    result = jitaikit.compare(testbed=path, days=12, repeats=2, jobs=1)
    assert "synthetic" in str(result)
    assert {"brlsvi", "thompson", "always"} <= set(result.gains["algorithm"])
    assert np.isfinite(result.gains["gain"]).all()

from dataclasses import replace

import numpy as np
import pytest
from support.fixed_policies import FixedPolicy
from support.small_testbeds import build_predictor, build_two_slot_testbed

from jitaikit.causal.parser import parse_graph
from jitaikit.causal.testbed import Testbed
from jitaikit.core.contracts import Batch
from jitaikit.core.loop import simulate_days
from jitaikit.core.model.equations import Equation, VariableModel
from jitaikit.environments.testbed import TRUE_REWARD, TestbedEnvironment
from jitaikit.stats.families import BINARY
from jitaikit.testbeds.heartsteps import get_variant_names
from jitaikit.testbeds.loader import load_testbed
from jitaikit.testbeds.storage import read_testbed, write_testbed


def simulate_testbed(testbed, probability, day_count=6, runs=range(3), participants=None):
    batch = Batch(participants or testbed.participants, runs, day_count, testbed.graph.slots)
    return list(simulate_days(TestbedEnvironment(testbed), FixedPolicy(probability), batch, [0]))


def simulate_rewards(*arguments, **options):
    return np.array([day.night[TRUE_REWARD] for day in simulate_testbed(*arguments, **options)])


def replace_model_fields(testbed, name, **changes):
    return replace(
        testbed, models={**testbed.models, name: replace(testbed.models[name], **changes)}
    )


def test_environment_simulates_lags_latent_variables_and_per_slot_rewards():
    graph = parse_graph(
        "slots = 2\nU [morning, unobserved]\nA [action]\nY [after, reward]\n"
        "U_lag2 -> U -> Y\nA -> Y\nA[2]_lag1 -> Y"
    )
    equation = Equation(
        build_predictor(1, {"U": 1, "A[2]_lag1": 100}), build_predictor(1, {"1": 10})
    )
    models = {
        "U": VariableModel(
            (Equation(build_predictor(1, {"U_lag2": 2})),), initial_values=np.array([1.0])
        ),
        "Y": VariableModel((equation, equation)),
    }
    days = simulate_testbed(
        Testbed(graph, ("a",), models, np.array([1])), 1, day_count=3, runs=range(1)
    )
    assert [day.night[TRUE_REWARD].item() for day in days] == [24, 224, 228]
    assert set(days[2].steps[0].values) == {"Y", "A[2]_lag1", "action"}


def test_sequential_noise_cycles_and_imputes_from_participant_residuals():
    residuals = np.full((50, 2, 3), np.nan)
    residuals[:2, :, 0], residuals[:3, :, 1:] = [[1, 2], [np.nan, 4]], 9
    base_testbed = replace(
        build_two_slot_testbed(), noise="sequential", recorded_day_counts=np.array([2, 3, 3])
    )
    for should_sample_by_slot, expected in (False, {1, 2, 4}), (True, {1}):
        testbed = replace_model_fields(
            base_testbed, "C", residuals=residuals, should_sample_by_slot=should_sample_by_slot
        )
        actual = [
            set(day.steps[0].values["C"][0]) for day in simulate_testbed(testbed, 0, 4, range(100))
        ]
        assert actual == [{1}, expected, {1}, expected]


def test_availability_missingness_and_binary_rates_match_parameters():
    graph = parse_graph("slots = 1\nA [action]\nY [night, reward, binary]\nA -> Y")
    model = VariableModel(
        (Equation(build_predictor(1, {"1": 0.2, "A[1]": 0.5})),),
        missing_fraction=np.array([0.3]),
        family=BINARY,
    )
    testbed = Testbed(
        graph, ("a",), {"Y": model}, np.array([1]), available_fraction=np.array([0.6])
    )
    first_day, second_day = simulate_testbed(testbed, 1, day_count=2, runs=range(20_000))
    assert first_day.steps[0].action.mean() == pytest.approx(0.6, abs=0.015)
    assert first_day.night[TRUE_REWARD].mean() == pytest.approx(0.2 + 0.6 * 0.5, abs=0.015)
    assert np.isnan(first_day.night["Y"]).mean() == pytest.approx(0.3, abs=0.015)
    np.testing.assert_array_equal(second_day.steps[0].values["Y_lag1"], first_day.night["Y"])


@pytest.mark.parametrize("variant", get_variant_names())
def test_remove_effects_makes_treated_rewards_equal_untreated(variant):
    testbed = load_testbed(None, variant)
    assert (simulate_rewards(testbed, 1) != simulate_rewards(testbed, 0)).any()
    np.testing.assert_allclose(
        simulate_rewards(testbed.remove_effects(), 1), simulate_rewards(testbed, 0)
    )


def test_remove_effects_fixes_moderator_at_moderator_value():
    testbed = build_two_slot_testbed()
    equations = [
        replace(equation, effect=build_predictor(3, {"1": 1, f"C[{slot}]": 3}))
        for slot, equation in enumerate(testbed.models["M"].equations, 1)
    ]
    unmoderated = replace_model_fields(testbed, "M", equations=tuple(equations)).remove_effects(
        "C", moderator_value=np.array([0, 1, 2])
    )
    gain = simulate_rewards(unmoderated, 1) - simulate_rewards(unmoderated, 0)
    np.testing.assert_allclose(gain, np.broadcast_to([[2], [8], [14]], gain.shape))


def test_rewards_are_invariant_to_batch_subset():
    testbed = load_testbed(None)
    subset_rewards = simulate_rewards(testbed, 0.5, runs=range(2, 3), participants=("7",))
    np.testing.assert_array_equal(subset_rewards[:, 0, 0], simulate_rewards(testbed, 0.5)[:, 7, 2])


@pytest.mark.parametrize("variant", ["MA", "RC"])
def test_rewards_are_invariant_to_storage_round_trip(tmp_path, variant):
    testbed = (
        load_testbed(None, variant)
        .select_participants(["4", "2"])
        .remove_effects("E_lag1", moderator_value=0.5)
    )
    testbed = replace(testbed, available_fraction=np.array([0.5, 0.9]), scales={"R": (1.0, 2.0)})
    write_testbed(testbed, tmp_path)
    restored = read_testbed(tmp_path)
    np.testing.assert_allclose(
        simulate_rewards(restored, 0.5), simulate_rewards(testbed, 0.5), atol=1e-12
    )
    assert (restored.scales, restored.description) == (testbed.scales, testbed.description)

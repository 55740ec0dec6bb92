import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support.graph_testbeds import (
    build_testbed,
    run_algorithm,
    stack_actions,
    stack_advantages,
    stack_probabilities,
    sum_true_rewards,
)

import jitaikit
from jitaikit.algorithms.planning.budget import compute_opportunity_costs
from jitaikit.errors import InputError
from jitaikit.io.graphs import read_graph
from jitaikit.testbeds.heartsteps import load_heartsteps_testbed
from jitaikit.testbeds.synthetic import synthetic_testbed

BURDEN_GRAPH = """slots = 2
A [action]; Y [after, reward]; B [night, unobserved]
{A B_lag1 A_lag2} -> Y; {A B_lag1} -> B"""


def build_burden_testbed(gain, cost, persistence, lag2_effect):
    reward_terms = [
        {f"A[{k}]": gain[k - 1], "B_lag1": -1, f"A[{k}]_lag2": lag2_effect} for k in (1, 2)
    ]
    burden_terms = {"A[1]": cost, "A[2]": cost, "B_lag1": persistence}
    equations = {"Y": reward_terms, "B": [burden_terms]}
    return build_testbed(BURDEN_GRAPH, equations, participant_count=np.size(cost))


def test_advantage_equals_gain_minus_geometric_series_of_costs():
    days = run_algorithm(build_burden_testbed((1.0, 0.5), 0.1, 0.6, 0.2), "planner", 100)
    delayed_effect = 0.2 - 2 * 0.1 / (1 - 0.6)
    expected = [1.0 + delayed_effect, 0.5 + delayed_effect]
    assert stack_advantages(days)[0].ravel() == pytest.approx(expected)


def test_planner_matches_exhaustive_search_on_linear_equations():
    rng, participant_count, day_count = np.random.default_rng(1), 40, 5
    gain = rng.random((2, participant_count))
    cost, persistence, lag2_effect = rng.uniform(-0.3, 0.7, (3, participant_count))
    max_reward = np.full(participant_count, -np.inf)
    for plan in product((0, 1), repeat=2 * day_count):
        plan, burden, reward = np.reshape(plan, (day_count, 2)), 0, 0
        for day, actions in enumerate(plan):
            reward += actions @ gain - 2 * burden + (day >= 2) * lag2_effect * plan[day - 2].sum()
            burden = persistence * burden + cost * actions.sum()
        max_reward = np.maximum(max_reward, reward)
    testbed = build_burden_testbed(gain, cost, persistence, lag2_effect)
    actual = sum_true_rewards(run_algorithm(testbed, "planner", day_count))
    assert actual.ravel() == pytest.approx(max_reward)


def test_saturated_variable_has_zero_marginal_cost():
    testbed = build_burden_testbed((0.3, 0.3), 0.1, 0.9, 0.0)
    assert not stack_actions(run_algorithm(testbed, "planner", 150))[60:100].any()
    bounded_model = replace(testbed.models["B"], limits=(0.01, 0.02))
    testbed = replace(testbed, models={**testbed.models, "B": bounded_model})
    assert stack_actions(run_algorithm(testbed, "planner", 150))[60:100].all()


@pytest.mark.parametrize("variant", ["vanilla", "pos", "neg", "both", "RE", "AR"])
def test_planner_gain_is_within_reference_bounds(shared_directory, variant):
    golden = json.loads((shared_directory / "golden/bagged_returns.json").read_text())
    reference = golden["returns"][variant]
    testbed = load_heartsteps_testbed(shared_directory / "data/bagged-testbed", variant)
    total_reward = sum_true_rewards(run_algorithm(testbed, "planner", 252, range(4)))
    gain = total_reward - sum_true_rewards(run_algorithm(testbed, "never", 252, range(4)))
    assert reference["known_parameter_planner"]["mean"] - 0.05 < gain.mean()
    assert gain.mean() < reference["hindsight_search"]["mean"]


def test_planner_requires_testbed():
    with pytest.raises(InputError, match="true equations"):
        jitaikit.algorithm("planner", "heartsteps")


def test_opportunity_costs_match_decision_tree_search():
    gains, cap = np.random.default_rng(2).normal(size=(3, 4)), 2

    def compute_value(slot, treated_count):
        if slot == 4 or treated_count == cap:
            return 0
        untreated_value = compute_value(slot + 1, treated_count)
        treated_value = compute_value(slot + 1, treated_count + 1)
        return np.mean([max(untreated_value, gain + treated_value) for gain in gains[:, slot]])

    expected = [
        [compute_value(k + 1, n) - compute_value(k + 1, n + 1) for n in range(cap)]
        for k in range(4)
    ]
    assert compute_opportunity_costs(gains, cap) == pytest.approx(np.array(expected))


def test_daily_cap_reserves_treatment_for_best_slot():
    days = run_algorithm(build_burden_testbed((0.5, 1.0), 0.0, 0.0, 0.0), "planner", 5, daily_cap=1)
    assert stack_actions(days)[1:, :, 0, 0].tolist() == [[0, 1]] * 4


@pytest.mark.parametrize("algorithm_name", ["planner", "graph"])
def test_actions_satisfy_daily_cap_clip_and_availability(algorithm_name):
    testbed = synthetic_testbed(read_graph("heartsteps"), 6)
    testbed = replace(testbed, available_fraction=np.full(6, 0.7))
    days = run_algorithm(testbed, algorithm_name, 20, range(8), daily_cap=2, clip=(0.2, 0.8))
    actions, probabilities = stack_actions(days), stack_probabilities(days)
    available = np.array([[step.available for step in day.steps] for day in days])
    is_at_cap = actions.cumsum(axis=1) - actions == 2
    assert actions.sum(axis=1).max() == 2
    assert not actions[~available].any()
    assert not probabilities[is_at_cap].any()
    assert (probabilities[~is_at_cap].min(), probabilities[~is_at_cap].max()) == (0.2, 0.8)
    assert actions[available].mean() == pytest.approx(probabilities[available].mean(), abs=0.025)

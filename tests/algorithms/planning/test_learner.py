from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from support.graph_testbeds import (
    build_testbed,
    run_algorithm,
    stack_actions,
    stack_advantages,
    stack_probabilities,
    sum_true_rewards,
)

import jitaikit
from jitaikit.algorithms.planning.learner import compute_rectified_moments
from jitaikit.algorithms.planning.regressors import build_observed_graph
from jitaikit.causal.parser import parse_graph
from jitaikit.core.contracts import Batch
from jitaikit.core.loop import simulate_days
from jitaikit.core.model.terms import Node
from jitaikit.environments.testbed import TestbedEnvironment
from jitaikit.errors import InputError
from jitaikit.io.graphs import read_graph
from jitaikit.testbeds.fitting.rescaling import rescale_testbed
from jitaikit.testbeds.heartsteps import load_heartsteps_testbed
from jitaikit.testbeds.synthetic import synthetic_testbed
from jitaikit.trial.single_participant import Person


@pytest.mark.parametrize(("mean", "sign"), [(-1.0, 1), (0.3, 1), (0.3, -1)])
def test_rectified_moments_match_numerical_integration(mean, sign):
    bounds = {"lb": 0} if sign > 0 else {"ub": 0}
    first_moment, second_moment = (
        stats.norm(mean, 0.7).expect(lambda x, n=n: x**n, **bounds) for n in (1, 2)
    )
    actual = compute_rectified_moments(np.array([mean]), np.array([0.7]), sign)
    assert np.ravel(actual) == pytest.approx([first_moment, second_moment - first_moment**2])


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.parametrize("graph", ["heartsteps-MA", "oralytics-pilot"])
def test_probabilities_are_invariant_to_rescaling(graph, pooled):
    testbed = synthetic_testbed(read_graph(graph), 4)
    scales = {
        name: (3.0 - index, 0.001 * 10**index)
        for index, name in enumerate(testbed.models)
        if not testbed.models[name].family.is_integer
    }
    original_days, rescaled_days = (
        run_algorithm(variant, "graph", 15, pooled=pooled, exploration=1)
        for variant in (testbed, rescale_testbed(testbed, scales))
    )
    assert stack_probabilities(rescaled_days) == pytest.approx(
        stack_probabilities(original_days), abs=1e-4
    )
    reward_scale = scales[testbed.graph.reward][1]
    assert reward_scale * stack_advantages(rescaled_days)[3:] == pytest.approx(
        stack_advantages(original_days)[3:], abs=1e-4
    )


def build_burden_testbed(cost, participant_count=20):
    """Build a testbed with immediate effect 0.3 and delayed effect -2 * 0.5 * cost / (1 - 0.6)."""
    graph = "slots = 2\nA [action]; Y [after, reward]; B [night]\n{A B_lag1} -> {Y B}"
    reward_terms = [{f"A[{k}]": 0.3, "B_lag1": -0.5} for k in (1, 2)]
    burden_terms = {"A[1]": cost, "A[2]": cost, "B_lag1": 0.6}
    equations = {"Y": reward_terms, "B": [burden_terms]}
    return build_testbed(graph, equations, participant_count, noise_sd=0.4)


@pytest.mark.parametrize("cost", [0.0, 0.3])
@pytest.mark.parametrize("missing_fraction", [0.0, 0.2])
def test_forecast_converges_to_true_long_run_advantage(cost, missing_fraction):
    testbed = build_burden_testbed(cost)
    models = {
        name: replace(model, missing_fraction=np.full(20, missing_fraction))
        for name, model in testbed.models.items()
    }
    days = run_algorithm(replace(testbed, models=models), "graph", 200, clip=(0.3, 0.7))
    assert stack_advantages(days)[-20:].mean() == pytest.approx(0.3 - 2.5 * cost, abs=0.08)


def test_learner_stops_treating_participants_with_high_delayed_cost():
    testbed = build_burden_testbed(np.repeat([0.0, 0.3], 10))
    actions = stack_actions(run_algorithm(testbed, "graph", 120))[-30:]
    assert actions[:, :, :10].mean() > 0.8
    assert actions[:, :, 10:].mean() < 0.1


@pytest.mark.parametrize("pooled", [True, False])
def test_learner_estimates_effect_per_participant_and_slot(pooled):
    effect = np.tile([0.4, -0.4], 6)
    reward_terms = [{"A[1]": effect}, {"A[2]": -effect}]
    testbed = build_testbed(
        "slots = 2\nA [action]; Y [after, reward]\nA -> Y", {"Y": reward_terms}, 12, 0.4
    )
    days = run_algorithm(testbed, "graph", 150, clip=(0.3, 0.7), pooled=pooled)
    assert stack_advantages(days)[-1, :, :, 0] == pytest.approx(
        np.array([effect, -effect]), abs=0.22
    )


def test_learner_detects_large_direct_effect_despite_narrow_prior():
    graph = "slots = 1\nA [action]; M [after]; R [night, reward]\nA -> M -> R; A -> R"
    equations = {"M": [{"A[1]": 0.5}], "R": [{"M[1]": 0.3, "A[1]": -0.5}]}
    days = run_algorithm(build_testbed(graph, equations, 20, 0.5), "graph", 40)
    assert stack_actions(days)[-10:].mean() < 0.1


def test_learner_detects_effect_beyond_default_horizon():
    graph = "slots = 1\nA [action]; R [night, reward]\n{A A_lag20} -> R"
    testbed = build_testbed(graph, {"R": [{"A[1]": -0.2, "A[1]_lag20": 0.6}]}, 20, 0.3)
    assert stack_actions(run_algorithm(testbed, "graph", 80, clip=(0.1, 0.9)))[-10:].mean() > 0.8


def test_edge_sign_constrains_forecast():
    graph_text = "slots = 1\nA [action]; Y [after, reward]\nA -> Y"
    unconstrained, constrained = (
        stack_advantages(
            run_algorithm(build_testbed(graph, {"Y": [{"A[1]": -0.5}]}, 5, 0.5), "graph", 20)
        )
        for graph in (graph_text, graph_text + ' [sign="+"]')
    )
    assert unconstrained[-1].max() < 0 <= constrained.min()


def test_observed_graph_replaces_unobserved_variable_with_parents():
    graph = parse_graph(
        """slots = 1
        A [action]; Y [after, reward]; H [night, unobserved]; O [night]
        A -> H [sign="+"]; H_lag1 -> Y [sign="-"]; H_lag1 -> H -> O"""
    )
    observed_graph, reward = build_observed_graph(graph), Node("Y", 1)
    assert [node.label for node in observed_graph.nodes] == ["A[1]", "Y[1]"]
    signs = {
        parent.label: observed_graph.get_edge_sign(parent, reward)
        for parent in observed_graph.get_parents(reward)
    }
    assert signs == {"A[1]_lag1": -1, "Y[1]_lag1": 0}


class MappedEnvironment:
    """A testbed environment that applies a function to every observation and response."""

    def __init__(self, testbed, map_observation, map_response=lambda values, situation: values):
        self.environment = TestbedEnvironment(testbed)
        self.map_observation, self.map_response = map_observation, map_response

    def start(self, batch, stream):
        self.episode = self.environment.start(batch, stream)
        self.end_day = self.episode.end_day
        return self

    def observe(self, day, slot):
        return self.map_observation(self.episode.observe(day, slot), day)

    def respond(self, situation, action):
        return self.map_response(self.episode.respond(situation, action), situation)


def test_participant_is_excluded_before_entry_and_warms_up_after():
    testbed, entry_days = build_burden_testbed(0.1, 4), (0, 0, 0, 10)

    def mask_before_entry(observation, day):
        present = day > np.array(entry_days)[:, None]
        return observation._replace(present=present, available=present)

    batch = Batch(testbed.participants, range(2), 15, 2, entry_days)
    algorithm = jitaikit.algorithm("graph", testbed.graph)
    environment = MappedEnvironment(testbed, mask_before_entry)
    days = list(simulate_days(environment, algorithm, batch, [0]))
    subset_days = run_algorithm(
        testbed.select_participants(testbed.participants[:3]), "graph", 10, range(2)
    )
    assert stack_advantages(days)[:10, :, :3] == pytest.approx(stack_advantages(subset_days))
    assert (stack_probabilities(days)[10:13, :, 3] == 0.5).all()
    assert (stack_probabilities(days)[13:, :, 3] != 0.5).all()


def test_advantage_is_not_confounded_by_availability():
    testbed = build_testbed(
        "slots = 3\nA [action]; Y [after, reward]\nA -> Y", {"Y": [{}] * 3}, 20, 0.5
    )
    environment = MappedEnvironment(
        replace(testbed, available_fraction=np.full(20, 0.6)),
        lambda observation, day: observation,
        lambda values, situation: {"Y": values["Y"] + ~situation.available},
    )
    algorithm = jitaikit.algorithm("graph", testbed.graph, clip=(0.3, 0.7))
    batch = Batch(testbed.participants, range(1), 80, 3)
    days = list(simulate_days(environment, algorithm, batch, [0]))
    assert stack_advantages(days)[-1].mean() == pytest.approx(0, abs=0.06)


def test_advantages_are_invariant_to_other_runs_and_unpooled_participants():
    testbed = synthetic_testbed(read_graph("heartsteps"), 3)
    expected = stack_advantages(run_algorithm(testbed, "graph", 10, range(3)))[..., 2:]
    actual = stack_advantages(run_algorithm(testbed, "graph", 10, range(2, 3)))
    assert actual == pytest.approx(expected)

    subset_testbed = testbed.select_participants(testbed.participants[1:2])
    expected = stack_advantages(run_algorithm(testbed, "graph", 10, pooled=False))[:, :, 1:2]
    actual = stack_advantages(run_algorithm(subset_testbed, "graph", 10, pooled=False))
    assert actual == pytest.approx(expected)


def test_single_participant_learns_from_unscaled_data_with_missing_values():
    rng = np.random.default_rng(0)
    graph = parse_graph("slots = 1\nC [before]; A [action]; Y [after, reward]\n{C A Y_lag1} -> Y")
    participant = Person(jitaikit.algorithm("graph", graph, pooled=False), slots=1, days=61)
    for day in range(60):
        participant.observe(C=None if day % 4 == 0 else rng.normal(20, 5))
        decision = participant.decide()
        step_count = 6000 + 3000 * decision.action + rng.normal(0, 500)
        participant.record(Y=None if day % 5 == 0 else step_count)
        participant.end_day()
    assert decision.probability > 0.99
    assert decision.advantage == pytest.approx(3000, rel=0.4)
    with pytest.raises(InputError, match=r"\bC\b"):
        participant.observe()


def test_learner_rejects_unobserved_reward():
    graph = parse_graph(
        "slots = 1\nA [action]; R [night, reward, unobserved]; O [night]\nA -> R -> O"
    )
    with pytest.raises(InputError, match=r"\bR\b.*unobserved"):
        jitaikit.algorithm("graph", graph)


@pytest.mark.parametrize(
    ("variant", "published_gain"), [("vanilla", 8.60), ("neg", 0.37), ("MA", 2.38)]
)
def test_learner_gain_exceeds_published_brlsvi_gain(shared_directory, variant, published_gain):
    testbed = load_heartsteps_testbed(shared_directory / "data/bagged-testbed", variant)
    total_reward = sum_true_rewards(run_algorithm(testbed, "graph", 252, range(8)))
    gain = total_reward - sum_true_rewards(run_algorithm(testbed, "never", 252, range(8)))
    assert gain.mean() > published_gain + 1.5


@pytest.mark.parametrize("variant", ["vanilla", "RE", "AR", "MA"])
def test_preset_edge_sign_matches_testbed_effect_clipping(variant):
    testbed, mediator = load_heartsteps_testbed(None, variant), Node("M", 2)
    assert (
        testbed.graph.get_edge_sign(Node("A", 2), mediator)
        == testbed.get_equation(mediator).should_clip_effect
    )

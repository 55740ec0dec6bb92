"""Small testbeds built from graph text, and helpers that simulate an algorithm on them."""

import numpy as np
from support.small_testbeds import build_predictor

from jitaikit.causal.parser import parse_graph
from jitaikit.causal.testbed import Testbed
from jitaikit.core.contracts import Batch
from jitaikit.core.loop import simulate_days
from jitaikit.core.model.equations import Equation, VariableModel
from jitaikit.design.candidates import build_candidate
from jitaikit.environments.testbed import TRUE_REWARD, TestbedEnvironment


def build_testbed(graph_text, equations, participant_count=1, noise_sd=0.0):
    """Build a testbed. `equations` maps each variable to one {term: coefficient} per node."""
    rng = np.random.default_rng(0)
    models = {
        name: VariableModel(
            tuple(Equation(build_predictor(participant_count, terms)) for terms in node_terms),
            noise_sd * rng.normal(size=(400, len(node_terms), participant_count))
            if noise_sd
            else None,
        )
        for name, node_terms in equations.items()
    }
    participants = tuple(map(str, range(participant_count)))
    day_counts = np.full(participant_count, 400)
    return Testbed(parse_graph(graph_text), participants, models, day_counts, noise="random")


def run_algorithm(testbed, algorithm_name, day_count, runs=range(1), **settings):
    """Simulate the named algorithm on `testbed`, and return the completed days."""
    algorithm = build_candidate(testbed, algorithm_name, settings).algorithm
    batch = Batch(testbed.participants, runs, day_count, testbed.graph.slots)
    return list(simulate_days(TestbedEnvironment(testbed), algorithm, batch, [0]))


def sum_true_rewards(days):
    """Sum the true reward over `days`, for each participant and run."""
    return sum(day.night[TRUE_REWARD] for day in days)


def _stack_steps(days, get_value):
    """Stack `get_value(step)` into an array of shape (days, slots, participants, runs)."""
    shape = days[0].steps[0].action.shape
    return np.array(
        [[np.broadcast_to(get_value(step), shape) for step in day.steps] for day in days]
    )


def stack_actions(days):
    """Stack the actions, shape (days, slots, participants, runs)."""
    return _stack_steps(days, lambda step: step.action)


def stack_probabilities(days):
    """Stack the treatment probabilities, shape (days, slots, participants, runs)."""
    return _stack_steps(days, lambda step: step.probability)


def stack_advantages(days):
    """Stack the forecast advantages, shape (days, slots, participants, runs)."""
    return _stack_steps(days, lambda step: step.decision.advantage)

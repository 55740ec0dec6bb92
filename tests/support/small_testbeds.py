"""Testbeds small enough to have closed-form results."""

import numpy as np

from jitaikit.causal.parser import parse_graph
from jitaikit.causal.testbed import Testbed
from jitaikit.core.model.equations import Equation, LinearPredictor, VariableModel
from jitaikit.core.model.terms import parse_term


def build_predictor(participant_count, terms):
    """Build a linear predictor from {term: coefficient}, each a scalar or one per participant."""
    if not terms:
        return LinearPredictor()
    rows = [np.broadcast_to(np.array(row, float), participant_count) for row in terms.values()]
    return LinearPredictor(tuple(map(parse_term, terms)), np.array(rows))


def build_two_slot_testbed(effects=(1.0, -0.5, 2.0), noise_sd=1.0, **testbed_fields):
    """Build a two-slot testbed with one participant per entry of `effects`.

    M = C + effect * A + noise and R = M[1] + M[2], so always treating gains 2 * effect per day.
    """
    graph = parse_graph(
        "slots = 2\nC [before]\nA [action]\nM [after]\nR [night, reward]\n{C A} -> M -> R"
    )
    participant_count, rng = len(effects), np.random.default_rng(0)
    shape = 50, 2, participant_count
    mediator_equations = tuple(
        Equation(
            build_predictor(participant_count, {f"C[{slot}]": 1}),
            build_predictor(participant_count, {"1": effects}),
        )
        for slot in (1, 2)
    )
    models = {
        "C": VariableModel((Equation(LinearPredictor()),) * 2, rng.normal(size=shape)),
        "M": VariableModel(mediator_equations, noise_sd * rng.normal(size=shape)),
        "R": VariableModel((Equation(build_predictor(participant_count, {"M[1]": 1, "M[2]": 1})),)),
    }
    participants = tuple(f"p{index}" for index in range(participant_count))
    day_counts = np.full(participant_count, 50)
    return Testbed(graph, participants, models, day_counts, noise="random", **testbed_fields)

"""Correction of the bias that clipping to the outcome's range causes in its mean and effects."""

from dataclasses import replace
from itertools import product

import numpy as np
lazy from scipy.optimize import brentq

from jitaikit.causal.testbed import Testbed
from jitaikit.core.contracts import Batch
from jitaikit.core.loop import simulate_days
from jitaikit.core.model.arms import get_arm_indicator_names
from jitaikit.core.model.terms import Node, NodeLookup, Term, increment_node
from jitaikit.core.trial_log import record_trial_logs
from jitaikit.environments.testbed import TestbedEnvironment
from jitaikit.errors import InputError
from jitaikit.testbeds.prespecified_actions import PrespecifiedActions
from jitaikit.utils.arrays import Array

# Size of the untreated simulation that estimates the means: a target number of participant-days,
# and bounds on the number of days per participant.
_TARGET_PARTICIPANT_DAYS, _MIN_DAYS, _MAX_DAYS = 2_000, 5, 50
# Bias below this fraction of the effect size, or of the outcome's SD, is not corrected.
_RELATIVE_TOLERANCE = 0.01


def correct_clipping_bias(testbed: Testbed) -> Testbed:
    """Shift the reward's intercept and each arm's effect so that clipping preserves their means.

    All participants receive the same shifts.
    """
    graph = testbed.graph
    model = testbed.models[graph.reward]
    if np.isinf(model.bounds).all():
        return testbed
    get_value, equations = _simulate_untreated_days(testbed), []
    arm_labels = dict(
        zip(get_arm_indicator_names(graph.action, len(graph.arms)), graph.arms[1:], strict=True)
    )
    for index, (node, equation) in enumerate(
        zip(graph.get_nodes(graph.reward), model.equations, strict=True)
    ):
        mean = equation.base.evaluate(get_value)
        # A normal outcome is clipped after noise is added; for an integer outcome, the mean is.
        noise = 0 if model.residuals is None else model.residuals[: mean.shape[1], index].T
        baseline = mean + noise
        shifts: dict[Term, float] = {
            (): _solve_shift(baseline, baseline.mean(), baseline.std(), model.bounds, graph.arms[0])
        }
        slots = [node.slot] if node.slot else range(1, graph.slots + 1)
        for slot, name in product(slots, arm_labels):
            effect = equation.base.evaluate(increment_node(get_value, Node(name, slot))) - mean
            shifts[(Node(name, slot),)] = _solve_shift(
                baseline + shifts[()] + effect,
                (baseline + shifts[()]).clip(*model.bounds).mean() + effect.mean(),
                np.abs(effect).mean(),
                model.bounds,
                arm_labels[name],
            )
        corrections = [(term, np.full(len(mean), shift)) for term, shift in shifts.items() if shift]
        equations.append(replace(equation, base=equation.base.add_terms(corrections)))
    corrected_model = replace(model, equations=tuple(equations))
    return replace(testbed, models={**testbed.models, graph.reward: corrected_model})


def _simulate_untreated_days(testbed: Testbed) -> NodeLookup:
    """Simulate without treatment, and return a lookup of arrays of shape (participants, days)."""
    graph, max_lag = testbed.graph, testbed.graph.max_lag
    target_day_count = _TARGET_PARTICIPANT_DAYS // len(testbed.participants)
    day_count = min(max(target_day_count, _MIN_DAYS), _MAX_DAYS)
    batch = Batch(testbed.participants, range(1), max_lag + day_count, graph.slots)
    never_treat = PrespecifiedActions(np.zeros((batch.days, graph.slots, 1)), graph.arms)
    days = simulate_days(TestbedEnvironment(testbed), never_treat, batch, [0])
    (log,) = record_trial_logs(days, batch, list(testbed.models), graph.arms)

    def get_value(node: Node) -> Array:
        values, start = log.values.get(node.name, log.action), max_lag - node.lag
        return values[start : start + day_count, max(node.slot - 1, 0)].T

    return get_value


def _solve_shift(
    values: Array, target_mean: float, scale: float, bounds: tuple[float, float], arm_label: str
) -> float:
    """Solve mean(clip(values + shift, *bounds)) = target_mean for the shift.

    Returns 0 if the bias without a shift is negligible relative to `scale`.
    """

    def compute_bias(shift: float) -> float:
        return float((values + shift).clip(*bounds).mean() - target_mean)

    if abs(compute_bias(0)) <= _RELATIVE_TOLERANCE * scale + 1e-12:
        return 0.0
    if not bounds[0] < target_mean < bounds[1]:
        raise InputError(
            f"With arm {arm_label}, the outcome's mean would be {target_mean:.3g}, which is "
            f"outside its range of {bounds[0]:g} to {bounds[1]:g}. State a smaller effect."
        )
    bracket = target_mean - values.max() - scale, target_mean - values.min() + scale
    return float(brentq(compute_bias, *bracket))

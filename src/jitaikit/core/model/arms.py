"""Arm indicators, probabilities and sampling. An action is an arm index; 0 is the reference.

With two arms, a decision has one probability, that of treatment, and one forecast. With more, both
have a leading axis with one entry per arm, and the reference's forecast is 0. Every arm but the
reference is an active arm.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitaikit.utils.arrays import Array

DEFAULT_ARM_LABELS: tuple[str, ...] = ("0", "1")


def get_arm_indicator_names(action: str, arm_count: int) -> list[str]:
    """Return the name that each active arm's 0/1 indicator has in an equation."""
    return [action] if arm_count == 2 else [f"{action}={arm}" for arm in range(1, arm_count)]


def build_arm_indicators(name: str, action: Array, arm_count: int) -> dict[str, Array]:
    """Build each active arm's indicator, and under `name` the indicator of any treatment.

    Each has the shape of `action`.
    """
    if arm_count == 2:
        return {name: action}
    indicators = {
        indicator_name: 1.0 * (action == arm)
        for arm, indicator_name in enumerate(get_arm_indicator_names(name, arm_count), 1)
    }
    return {name: compute_treatment_indicator(action), **indicators}


def compute_treatment_indicator(action: Array) -> Array:
    """Map the reference to 0 and every active arm to 1, element-wise."""
    return np.minimum(action, 1)


def compute_arm_contrast(action: Array, arm: int, arm_count: int) -> Array:
    """Code `arm` as 1, the reference as -1 and other arms as 0; with two arms, return `action`."""
    return action if arm_count == 2 else 1.0 * (action == arm) - (action == 0)


def select_active_arms(values: Array, arm_count: int) -> Array:
    """Return probabilities or forecasts with a leading axis of length ``arm_count - 1``."""
    return values[None] if arm_count == 2 else values[1:]


def add_zero_reference(advantages: Array) -> Array:
    """Prepend the reference's advantage of 0 to `advantages`, shape (active arms, ...)."""
    return np.concatenate([0 * advantages[:1], advantages])


def build_arm_probabilities(probability: float | Sequence[float] | None, arm_count: int) -> Array:
    """Convert a constant to a decision's probability, shape (1, 1) or (arm_count, 1, 1).

    `probability` is a probability of treatment that the active arms share equally, one probability
    per arm, or None for equal probabilities.
    """
    if probability is None:
        probability = 1 - 1 / arm_count
    if isinstance(probability, int | float):
        probability = [1 - probability, *[probability / (arm_count - 1)] * (arm_count - 1)]
    by_arm = np.array(probability, float)[:, None, None]
    return by_arm[1] if arm_count == 2 else by_arm


def sample_action(probability: Array, uniform: Array, arm_count: int) -> Array:
    """Sample an arm index as the number of active arms k with `uniform` < P(arm >= k).

    `uniform` and the result have shape (participants, runs). With two arms the result is boolean.
    """
    if arm_count == 2:
        return uniform < probability
    return (uniform < probability[:0:-1].cumsum(axis=0)).sum(axis=0)


def add_reference_arm(probability: Any, advantage: Any, arm_count: int) -> tuple[Array, Array]:
    """Complete a custom algorithm's output, in which either part may omit the reference.

    Both results have shape (arm_count, ...), and the advantages are relative to the reference.
    """
    probability, advantage = (
        np.array(np.broadcast_arrays(*by_arm), float) for by_arm in (probability, advantage)
    )
    if len(probability) == arm_count - 1:
        probability = np.concatenate([(1 - probability.sum(axis=0))[None].clip(0), probability])
    if len(advantage) == arm_count - 1:
        advantage = add_zero_reference(advantage)
    if not len(probability) == len(advantage) == arm_count:
        raise ValueError(
            f"`probability` and `advantage` each need an entry for every one of the {arm_count} "
            f"arms, or {arm_count - 1} entries without the reference"
        )
    return probability, advantage - advantage[0]

"""A finite K-periodic MDP and its Bellman equations (Gao, Lai, Klasnja and Murphy 2025)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array

_SUM_TOLERANCE = 1e-9


class Solution(NamedTuple):
    """A policy of a `PeriodicMDP` and its exact values. Each list has one array per slot.

    Attributes
    ----------
    policy : list of ndarray, shape (state_count, action_count)
        Probability of each action in each state.
    values : list of ndarray, shape (state_count,)
        State values: the expected discounted return from each state.
    q : list of ndarray, shape (state_count, action_count)
        Action values: the expected discounted return from each state and action.
    value : float
        Expected discounted return from the initial state distribution.
    """

    policy: list[Array]
    values: list[Array]
    q: list[Array]
    value: float


class PeriodicMDP:
    """A finite Markov decision process whose states, actions, rewards and discount vary by slot.

    Slot k leads to slot k + 1, and the last slot to the first slot of the next day. A bagged
    problem has rewards of 0 and discounts of 1 at every slot but the last.

    Parameters
    ----------
    transitions : sequence of array_like, shape (state_count, action_count, next_state_count)
        For each slot, the probability of each state of the next slot. The last axis sums to 1.
    rewards : sequence of array_like, shape (state_count, action_count)
        For each slot, the expected reward.
    discounts : sequence of float
        For each slot, the discount factor, from 0 to 1. At least one must be below 1.
    start : array_like, shape (state_count,)
        Initial distribution over the states of the first slot.

    Attributes
    ----------
    slots : int
        Number of slots per day, K.
    transitions, rewards : list of ndarray
        Copies of the arguments, with probabilities normalised to sum to 1.
    discounts, start : ndarray
        Copies of the arguments, with `start` normalised to sum to 1.

    Raises
    ------
    InputError
        If lengths or shapes are inconsistent, a value is not finite, a distribution has a negative
        entry or does not sum to 1 within 1e-9, or `discounts` is out of range.

    Notes
    -----
    With transitions P, rewards r, discounts gamma and policy pi, the Bellman equations are::

        Q_k(s, a) = r_k(s, a) + gamma_k * sum_t P_k(s, a, t) * V_{k+1}(t)
        V_k(s) = sum_a pi_k(s, a) * Q_k(s, a)

    for k = 1, ..., K, where V_{K+1} = V_1 (Gao, Lai, Klasnja and Murphy 2025).
    """

    def __init__(
        self,
        transitions: Sequence[ArrayLike],
        rewards: Sequence[ArrayLike],
        discounts: Sequence[float],
        start: ArrayLike,
    ) -> None:
        if not 0 < len(transitions) == len(rewards) == len(discounts):
            raise InputError(
                "`transitions`, `rewards` and `discounts` each need one entry a slot, for at least "
                f"one slot; got {len(transitions)}, {len(rewards)} and {len(discounts)} entries."
            )
        self.slots = len(rewards)
        self.rewards = [
            _validate_array(reward, f"rewards[{k}]") for k, reward in enumerate(rewards)
        ]
        if any(reward.ndim != 2 or not reward.size for reward in self.rewards):
            raise InputError(
                "Each entry of `rewards` must be shaped (states, actions), and not be empty; "
                f"got the shapes {[reward.shape for reward in self.rewards]}."
            )
        self.transitions = [
            _validate_distribution(
                transition, (*reward.shape, len(next_reward)), f"transitions[{k}]"
            )
            for k, (transition, reward, next_reward) in enumerate(
                zip(transitions, self.rewards, self.rewards[1:] + self.rewards[:1], strict=True)
            )
        ]
        self.start = _validate_distribution(start, self.rewards[0].shape[:1], "start")
        self.discounts = _validate_array(discounts, "discounts")
        if (self.discounts < 0).any() or (self.discounts > 1).any() or self.discounts.prod() == 1:
            raise InputError(
                "`discounts` must be from 0 to 1, and at least one must be below 1; "
                f"got {self.discounts.tolist()}."
            )

    def evaluate(self, policy: Sequence[ArrayLike]) -> Solution:
        """Compute the exact values of a policy by solving the Bellman equations.

        Parameters
        ----------
        policy : sequence of array_like, shape (state_count, action_count)
            For each slot, the probability of each action in each state.

        Returns
        -------
        Solution
            The `policy`, state `values` and action values `q` of each slot, and the `value` of
            the initial distribution.

        Raises
        ------
        InputError
            If `policy` does not have one entry per slot, an entry has the wrong shape, or a row
            is not a probability distribution.
        """
        if len(policy) != self.slots:
            raise InputError(
                f"`policy` needs one entry for each of the {self.slots} slots; got {len(policy)}."
            )
        probabilities = [
            _validate_distribution(slot_policy, self.rewards[k].shape, f"policy[{k}]")
            for k, slot_policy in enumerate(policy)
        ]
        # Compose the slots into one discounted step: V_1 = day_reward + day_transition @ V_1.
        identity = np.eye(len(self.start))
        day_reward, day_transition = np.zeros(len(self.start)), identity
        for k, probability in enumerate(probabilities):
            day_reward += day_transition @ (probability * self.rewards[k]).sum(axis=1)
            slot_transition = np.einsum("sa,sat->st", probability, self.transitions[k])
            day_transition = self.discounts[k] * day_transition @ slot_transition
        next_values = np.linalg.solve(identity - day_transition, day_reward)
        values: list[Array] = []
        q: list[Array] = []
        for k in reversed(range(self.slots)):
            q.insert(0, self.rewards[k] + self.discounts[k] * self.transitions[k] @ next_values)
            values.insert(0, next_values := (probabilities[k] * q[0]).sum(axis=1))
        return Solution(probabilities, values, q, float(self.start @ values[0]))

    def solve(self) -> Solution:
        """Find an optimal policy by policy iteration.

        Returns
        -------
        Solution
            A deterministic optimal `policy` with the state `values` and action values `q` of each
            slot, and the `value` of the initial distribution.
        """
        policy = [_build_greedy_policy(reward) for reward in self.rewards]
        while True:
            solution = self.evaluate(policy)
            # Without a tolerance, rounding error could swap tied actions indefinitely.
            tolerance = 1e-12 * max(np.abs(q).max() for q in solution.q)
            improvement_masks = [
                q.max(axis=1, keepdims=True) > values[:, None] + tolerance
                for q, values in zip(solution.q, solution.values, strict=True)
            ]
            if not any(mask.any() for mask in improvement_masks):
                return solution
            policy = [
                np.where(mask, _build_greedy_policy(q), slot_policy)
                for mask, q, slot_policy in zip(improvement_masks, solution.q, policy, strict=True)
            ]


def _build_greedy_policy(q: Array) -> Array:
    """Return the one-hot argmax of each row of `q`, which has shape (state_count, action_count)."""
    return np.eye(q.shape[1])[q.argmax(axis=1)]


def _validate_array(values: ArrayLike, name: str) -> Array:
    """Return the argument `name` as a new array of finite floats."""
    try:
        array = np.array(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be a rectangular array of numbers.") from error
    if not np.isfinite(array).all():
        raise InputError(f"`{name}` must contain finite numbers only, not NaN or infinity.")
    return array


def _validate_distribution(values: ArrayLike, shape: tuple[int, ...], name: str) -> Array:
    """Return the argument `name` as probabilities of `shape`, normalised along the last axis."""
    array = _validate_array(values, name)
    if array.shape != shape:
        raise InputError(f"`{name}` must be shaped {shape}, not {array.shape}.")
    totals = array.sum(axis=-1, keepdims=True)
    if (array < 0).any() or (np.abs(totals - 1) > _SUM_TOLERANCE).any():
        raise InputError(f"`{name}` must contain probabilities that sum to 1 along its last axis.")
    return array / totals

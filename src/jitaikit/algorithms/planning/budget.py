"""A daily cap on treatments, which reserves them for the slots with the largest advantages."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from jitaikit.core.contracts import Step
from jitaikit.utils.arrays import Array

# Number of past days in the empirical distribution of each slot's advantage.
_HISTORY_DAY_COUNT = 14


def compute_opportunity_costs(advantages: Array, cap: int) -> Array:
    """Compute the expected loss at later slots from having one treatment fewer.

    This is optimal stopping by backward induction, with independent slots. With V(k, n) the
    expected total advantage from slot k onwards, after n treatments::

        cost(k, n) = V(k + 1, n) - V(k + 1, n + 1)
        V(k, n) = V(k + 1, n) + E[max(advantage(k) - cost(k, n), 0)]

    Parameters
    ----------
    advantages : ndarray, shape (days, slots, ...)
        Equally likely advantages at each slot; 0 where the participant was unavailable.
    cap : int
        Maximum number of treatments in a day.

    Returns
    -------
    ndarray, shape (slots, cap, ...)
        Cost at each slot, for each number of earlier treatments that day.
    """
    slot_count = advantages.shape[1]
    costs = np.empty((slot_count, cap, *advantages.shape[2:]))
    values = np.zeros((cap + 1, *advantages.shape[2:]))
    for index in reversed(range(slot_count)):
        costs[index] = values[:-1] - values[1:]
        total = sum(np.maximum(advantage - costs[index], 0) for advantage in advantages[:, index])
        values[:-1] += total / len(advantages)
    return costs


class Budget:
    """Opportunity costs under a daily `cap`, for a batch of `shape` (participants, runs)."""

    def __init__(self, cap: int, slot_count: int, shape: tuple[int, int]) -> None:
        self.cap = cap
        self.advantage_history: deque[Array] = deque(maxlen=_HISTORY_DAY_COUNT)
        self.costs = np.zeros((slot_count, cap, *shape))

    def get_cost(self, slot: int, treated_count: Array) -> Array:
        """Return the cost of treating at `slot`, shaped (participants, runs); 0 at the cap."""
        costs = self.costs[slot - 1]
        index = np.broadcast_to(np.minimum(treated_count, self.cap - 1), costs.shape[1:])
        cost = np.take_along_axis(costs, index.astype(int)[None], axis=0)[0]
        return cost * (treated_count < self.cap)

    def end_day(self, steps: Sequence[Step]) -> None:
        """Record the day's advantages and recompute the costs."""
        advantages, treated_count = np.empty(self.costs[:, 0].shape), np.zeros((1, 1))
        for advantage, step in zip(advantages, steps, strict=True):
            # The decision's advantage is net of the opportunity cost, so add that back.
            cost = self.get_cost(step.slot, treated_count)
            advantage[:] = (step.decision.advantage + cost) * step.available
            treated_count = treated_count + step.action
        self.advantage_history.append(advantages)
        self.costs = compute_opportunity_costs(np.array(self.advantage_history), self.cap)

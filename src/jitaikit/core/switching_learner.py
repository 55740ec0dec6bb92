"""Switching between learners, for settings that change mid-trial and for stale policies."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from jitaikit.core.contracts import Day, Decision, Learner, Situation
from jitaikit.utils.arrays import Array


class SwitchingLearner:
    """A learner that passes every day to several learners, and each decision to one of them.

    Parameters
    ----------
    learners : sequence of Learner
        The learners to switch between.
    get_learner_indices : callable
        Maps a day and slot to the index of each batch row's learner, shape (rows,).
    deferred_nights : sequence of collection of int, optional
        For each learner, the nights on which it keeps its policy. It receives those days on its
        next night that is not deferred.
    """

    def __init__(
        self,
        learners: Sequence[Learner],
        get_learner_indices: Callable[[int, int], Array],
        deferred_nights: Sequence[Collection[int]] = (),
    ) -> None:
        self.learners, self.get_learner_indices = learners, get_learner_indices
        self.deferred_nights = deferred_nights or [()] * len(learners)
        self.required_variables = {
            name for learner in learners for name in getattr(learner, "required_variables", ())
        }
        self.pending_days: list[list[Day]] = [[] for _ in learners]

    def decide(self, situation: Situation) -> Decision:
        indices = self.get_learner_indices(situation.day, situation.slot)[:, None]
        first_index, *other_indices = np.unique(indices)
        decision = self.learners[first_index].decide(situation)
        for index in other_indices:
            pairs = zip(self.learners[index].decide(situation), decision, strict=True)
            decision = Decision(*(np.where(indices == index, new, old) for new, old in pairs))
        return decision

    def end_day(self, day: Day) -> None:
        for learner, nights, days in zip(
            self.learners, self.deferred_nights, self.pending_days, strict=True
        ):
            days.append(day)
            while days and day.number not in nights:
                learner.end_day(days.pop(0))


def infer_policy_nights(versions: Array, scheduled_nights: Array, is_pooled: bool) -> Array:
    """Infer from logged policy versions the night on which each decision's policy was computed.

    That is the night before the version's first use. If no version at all was logged between the
    last scheduled update and that use, it is the night of that update instead.

    Parameters
    ----------
    versions : ndarray, shape (clock days, slots, participants)
        Policy version of each decision. At NaN, the participant's previous version continues.
    scheduled_nights : ndarray of int, shape (clock days,)
        Night of the last scheduled update before each day.
    is_pooled : bool
        If True, participants share the versions, so use by any participant counts.

    Returns
    -------
    ndarray of int, shape (clock days, slots, participants)
        Night numbers, with 0 for the prior.
    """
    is_logged, participant_count = ~np.isnan(versions), versions.shape[2]
    days, slots, participants = np.nonzero(is_logged)
    policy_ids = versions[is_logged].astype(np.int64) * participant_count
    policy_ids += 0 if is_pooled else participants
    _, first_uses, inverse = np.unique(policy_ids, return_index=True, return_inverse=True)
    use_counts = is_logged.sum(axis=(1, 2) if is_pooled else 1, keepdims=True)[:, 0]
    cumulative_uses = np.pad(use_counts.cumsum(axis=0), ((1, 0), (0, 0)))
    # The 0-based index of a day equals the number of the night before it.
    night_before, column = days[first_uses], 0 if is_pooled else participants[first_uses]
    last_update = scheduled_nights[night_before]
    has_no_use = cumulative_uses[night_before, column] == cumulative_uses[last_update, column]
    nights = np.zeros(versions.shape, int)
    nights[days, slots, participants] = np.where(has_no_use, last_update, night_before)[inverse]
    # Carry each participant's last logged entry forward.
    flat_mask = is_logged.reshape(-1, participant_count)
    latest = np.maximum.accumulate(flat_mask * np.arange(len(flat_mask))[:, None])
    return np.take_along_axis(nights.reshape(latest.shape), latest, axis=0).reshape(versions.shape)


def start_logged_policy_learner(
    start_learner: Callable[[], Learner], policy_nights: Array, is_lag_only: bool
) -> Learner:
    """Create a learner that makes each decision with the policy that a log records for it.

    Learner 0 takes every update. A stale policy, which is one still in use after the next update,
    is kept by a further learner. That learner can be reused after the policy's last use.

    Parameters
    ----------
    start_learner : callable
        Creates a learner in its initial state.
    policy_nights : ndarray of int, shape (days, slots, rows)
        As in `Batch`.
    is_lag_only : bool
        True if `policy_nights` gives the last night processed, not the nights of the updates.
    """
    day_count = len(policy_nights)
    days = np.arange(1, day_count + 1)[:, None, None]
    update_nights = (
        np.arange(day_count) if is_lag_only else np.unique(np.append(policy_nights, 0).clip(0))
    )
    last_update = update_nights[np.searchsorted(update_nights, days) - 1]
    is_stale = (policy_nights >= 0) & (policy_nights < last_update)
    learner_indices, deferred = np.zeros(policy_nights.shape, int), [set[int]()]
    for night in np.unique(policy_nights[is_stale]):
        use_mask = is_stale & (policy_nights == night)
        free_indices = (i for i, nights in enumerate(deferred) if i and max(nights) < night)
        if (index := next(free_indices, len(deferred))) == len(deferred):
            deferred.append(set())
        deferred[index].update(range(night + 1, np.nonzero(use_mask)[0].max() + 1))
        learner_indices[use_mask] = index
    if is_lag_only:
        # Skip the updates after the last one that a decision used, since they may have failed.
        deferred = [
            nights | {*range(policy_nights.max() + 1, day_count + 1)} for nights in deferred
        ]
    elif len(deferred) == 1:
        return start_learner()
    learners = [start_learner() for _ in deferred]
    return SwitchingLearner(
        learners, lambda day, slot: learner_indices[day - 1, slot - 1], deferred
    )

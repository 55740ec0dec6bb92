"""Rollouts of algorithms on testbeds, run as parallel tasks and reduced to totals."""

from collections.abc import Hashable, Iterator, Mapping
from math import ceil
from typing import NamedTuple

import numpy as np

from jitaikit.core.loop import simulate_days
from jitaikit.core.model.arms import compute_treatment_indicator
from jitaikit.core.model.variables import is_internal_name
from jitaikit.core.streams import StreamLabels
from jitaikit.design.candidates import Candidate
from jitaikit.environments.testbed import TRUE_REWARD
from jitaikit.errors import InputError
from jitaikit.parallel.execution import Execution, TaskResult, run_tasks
from jitaikit.utils.arrays import Array

# Maximum lanes (participants times runs) and bytes per task. Many lanes amortise Python's overhead.
_MAX_LANE_COUNT, _MAX_TASK_BYTES = 1_400, 200_000_000
# Maximum number of reward totals that a comparison holds in memory.
MAX_TOTALS = 100_000_000


class Rollout(NamedTuple):
    """Repeated runs of a candidate. Rollouts with equal `labels` share the environment's noise."""

    candidate: Candidate
    day_count: int
    repeat_count: int
    labels: StreamLabels
    # The participants whose totals are returned; None for all. The others still take part.
    scored_participants: tuple[str, ...] | None = None

    def drop_unscored_participants(self) -> Rollout:
        """Drop the unscored participants, unless the runs of the scored ones depend on them."""
        if self.scored_participants is None or self.candidate.algorithm.has_coupled_participants:
            return self
        return self._replace(
            candidate=self.candidate.select_participants(self.scored_participants),
            scored_participants=None,
        )

    @property
    def scored_indices(self) -> list[int]:
        participants = self.candidate.testbed.participants
        indices = {participant: index for index, participant in enumerate(participants)}
        return [indices[participant] for participant in self.scored_participants or participants]


class RolloutTotals(NamedTuple):
    """The totals of a rollout's scored participants.

    Attributes
    ----------
    reward : ndarray, shape (participants, repeats)
        Reward summed over all days, whether or not it was observed.
    daily_reward : ndarray, shape (days, repeats)
        Mean reward over participants, by participant day.
    treatment_counts, available_counts, fallback_counts : ndarray, shape (participants,)
        Over all repeats, the numbers of treatments, of available decisions, and of available
        decisions at which the algorithm fell back because a value was missing.
    """

    reward: Array
    daily_reward: Array
    treatment_counts: Array
    available_counts: Array
    fallback_counts: Array


class _Task(NamedTuple):
    rollout: Rollout
    participant_slice: slice
    runs: range


def run_rollouts[Key: Hashable](
    rollouts: Mapping[Key, Rollout], execution: Execution, label: str
) -> dict[Key, RolloutTotals]:
    """Run the rollouts and return their totals by key. `label` is shown with the progress."""
    rollouts = {key: rollout.drop_unscored_participants() for key, rollout in rollouts.items()}
    total_count = sum(
        (len(rollout.candidate.testbed.participants) + rollout.day_count) * rollout.repeat_count
        for rollout in rollouts.values()
    )
    if total_count > MAX_TOTALS:
        raise InputError(
            f"This comparison is too large: it would store {total_count:,} totals, and the maximum "
            f"is {MAX_TOTALS:,}. Ask for fewer repeats or variants."
        )
    tasks = {key: list(_split_rollout(rollout)) for key, rollout in rollouts.items()}
    all_tasks = [task for group in tasks.values() for task in group]
    results = iter(run_tasks(_run_task, all_tasks, execution, label))
    totals = {}
    for key, rollout in rollouts.items():
        participant_count = len(rollout.scored_indices)
        reward = np.empty((participant_count, rollout.repeat_count))
        daily_reward = np.zeros((rollout.day_count, rollout.repeat_count))
        counts = np.zeros((3, participant_count))
        for task in tasks[key]:
            result, runs = next(results), slice(task.runs.start, task.runs.stop)
            reward[task.participant_slice, runs] = result["reward"]
            daily_reward[:, runs] += result["by_day"] / participant_count
            counts[:, task.participant_slice] += result["counts"]
        totals[key] = RolloutTotals(reward, daily_reward, *counts)
    return totals


def _split_rollout(rollout: Rollout) -> Iterator[_Task]:
    testbed = rollout.candidate.testbed
    participant_count, node_count = len(testbed.participants), len(testbed.graph.nodes)
    # A learner stores a few floats per node and day, and one matrix per slot.
    lane_bytes = 8 * node_count * (2 * rollout.day_count + testbed.graph.slots * node_count)
    lane_count = min(_MAX_LANE_COUNT, max(1, _MAX_TASK_BYTES // lane_bytes))
    if rollout.candidate.algorithm.has_coupled_participants:
        max_runs, max_participants = max(1, lane_count // participant_count), participant_count
    else:
        max_runs = min(lane_count, rollout.repeat_count)
        max_participants = lane_count // max_runs
    for indices in _split_range(participant_count, max_participants):
        participant_slice = slice(indices.start, indices.stop)
        candidate = rollout.candidate.select_participants(testbed.participants[participant_slice])
        # Selection replaces ids by aliases, so the scored participants need aliases too.
        scored = rollout.scored_participants and tuple(
            candidate.testbed.participants[index] for index in rollout.scored_indices
        )
        subset = rollout._replace(candidate=candidate, scored_participants=scored)
        yield from (
            _Task(subset, participant_slice, runs)
            for runs in _split_range(rollout.repeat_count, max_runs)
        )


def _split_range(length: int, max_length: int) -> list[range]:
    """Split ``range(length)`` evenly into the fewest parts that are at most `max_length` long."""
    part_count = ceil(length / max_length)
    return [
        range(length * i // part_count, length * (i + 1) // part_count) for i in range(part_count)
    ]


@np.errstate(over="ignore", invalid="ignore")
def _run_task(task: _Task) -> TaskResult:
    candidate, day_count, labels = (
        task.rollout.candidate,
        task.rollout.day_count,
        task.rollout.labels,
    )
    batch = candidate.build_batch(day_count, task.runs)
    scored_indices = np.array(task.rollout.scored_indices)
    entry_days = batch.days_before_entry[scored_indices, 0]
    total_reward, treatment_counts, fallback_counts = np.zeros((3, *batch.shape))
    available_counts: Array = np.zeros((1, 1))
    daily_reward = np.zeros((day_count, len(task.runs)))
    environment = candidate.build_environment(day_count)
    for day in simulate_days(environment, candidate.algorithm, batch, labels):
        reward = np.broadcast_to(day.night[TRUE_REWARD], batch.shape)
        if not np.isfinite(reward).all():
            raise InputError("The testbed's reward grows without bound. Give its variables limits.")
        total_reward += reward
        active_mask = (entry_days < day.number) & (day.number <= entry_days + day_count)
        for entry_day in np.unique(entry_days[active_mask]):
            cohort = scored_indices[entry_days == entry_day]
            daily_reward[day.number - 1 - entry_day] += reward[cohort].sum(axis=0)
        for step in day.steps:
            treatment_counts += compute_treatment_indicator(step.action)
            available_counts = available_counts + step.available
            if (nan_mask := np.isnan(step.decision.probability + step.decision.advantage)).any():
                is_fallback = np.isnan(step.decision.probability)
                fallback_counts += (
                    is_fallback[0] if is_fallback.ndim > 2 else is_fallback
                ) & step.available
                # NaN despite complete inputs is a numerical failure, which the fallback would hide.
                values = (
                    value for name, value in step.values.items() if not is_internal_name(name)
                )
                if (nan_mask & step.available & ~np.isnan(sum(values))).any():
                    raise InputError(
                        f"{candidate.algorithm.settings.name} gave a probability or forecast that "
                        "is not a number. Check its settings."
                    )
    counts = np.stack(np.broadcast_arrays(treatment_counts, available_counts, fallback_counts)).sum(
        axis=2
    )
    return {
        "reward": total_reward[scored_indices],
        "by_day": daily_reward,
        "counts": counts[:, scored_indices],
    }

"""The active policies of a live trial.

A policy is an agent that has processed the closed days of `TrialState`, exactly as in a replay.
Policies are double-buffered: the next is built while the active one serves decisions, and replaces
it only if the update succeeds. An ordinal is a date's `datetime.date.toordinal`.
"""

import datetime
import logging
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import RLock
from typing import NamedTuple

import numpy as np

from jitaikit.core.contracts import Batch, Decision, Observation
from jitaikit.core.loop import Agent
from jitaikit.core.model.variables import NET_REWARD, Phase
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.io.logs.participants import get_natural_sort_key
from jitaikit.service.columns import (
    ACTION_FIELD,
    AVAILABLE_FIELD,
    DELAY_FIELD,
    PRESENT_FIELD,
    ServedColumns,
)
from jitaikit.service.trial_state import ParticipantState, TrialState
from jitaikit.study.algorithm import StudyAlgorithm
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array

LOGGER = logging.getLogger("jitaikit")
# Key of the group of all participants. Any other group's key is its start date's ordinal.
_SHARED_GROUP = 0


def log_failure(description: str, error: BaseException) -> None:
    """Log the root cause's type and location, but not its message, which can quote private data."""
    while error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    location = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    LOGGER.error("%s: %s at %s", description, type(error).__name__, location)


class Policy(NamedTuple):
    """A group's agent, and the inputs from which it was built.

    Attributes
    ----------
    agent : Agent
        The learner and the state of its derived features.
    index_by_id : dict of str to int
        Each participant's index in the agent's batch.
    revision_counts : list of int
        Each participant's `revision_count` when the agent was created, in batch order.
    first_ordinal : int
        Ordinal of clock day 1.
    last_update_ordinal : int
        Ordinal of the last day that was followed by a scheduled update, or 0 for the prior.
    """

    agent: Agent
    index_by_id: dict[str, int]
    revision_counts: list[int]
    first_ordinal: int
    last_update_ordinal: int = 0

    @property
    def last_ordinal(self) -> int:
        """The ordinal of the last date that the agent has processed."""
        return self.first_ordinal + self.agent.day - 2


class PolicyManager:
    """One policy per group of participants who share a clock.

    `on_failure` is called with a group's key when its update fails.
    """

    def __init__(
        self,
        algorithm: StudyAlgorithm,
        seed: int,
        state: TrialState,
        columns: ServedColumns,
        on_failure: Callable[[int], None],
    ) -> None:
        self.algorithm, self.seed, self.state = algorithm, seed, state
        self.on_failure, schedule = on_failure, algorithm.schedule
        # If the clock does not affect the result, one batch is much faster than one per start date.
        self.has_shared_clock = algorithm.is_calendar_based or (
            algorithm.is_bandit and schedule.every == 1
        )
        self.before_fields, self.after_fields, self.morning_fields, self.night_fields = map(
            columns.get_phase_fields, (Phase.BEFORE, Phase.AFTER, Phase.MORNING, Phase.NIGHT)
        )
        variables = algorithm.variables
        outcome_fields = self.night_fields if variables.has_daily_outcome else self.after_fields
        outcome_fields[REWARD_DELAY] = DELAY_FIELD
        self.probability_fields = columns.probability_fields
        dependencies = set().union(*map(variables.find_dependencies, variables.derivations))
        self.has_outcome_features = bool(dependencies & {variables.outcome, NET_REWARD})
        self.active_policies: dict[int, Policy] = {}
        # Each group's previous policy, which the next update reuses unless its inputs have changed.
        self.previous_policies: dict[int, Policy] = {}
        # The participant ids of each group whose latest update failed, as of that update.
        self.failed_groups: dict[int, set[str]] = {}
        self.update_lock = RLock()
        # Held during a decision and a policy swap, so that a previous policy is never in use.
        self.decision_lock = RLock()

    def _get_group(self, participant: ParticipantState) -> int:
        return _SHARED_GROUP if self.has_shared_clock else participant.start_ordinal

    def _get_first_ordinal(self, group: int) -> int:
        return self.state.first_start_ordinal if group == _SHARED_GROUP else group

    def has_participant(self, participant: ParticipantState) -> bool:
        """Return whether their group's active policy, or its failed update, includes them."""
        policy = self.active_policies.get(group := self._get_group(participant))
        participant_id = participant.participant_id
        return participant_id in self.failed_groups.get(group, ()) or bool(
            policy and participant_id in policy.index_by_id
        )

    def is_update_due(self, participants: Sequence[ParticipantState]) -> bool:
        """Return whether any of `participants` needs an update that has not been attempted."""
        min_count = self.algorithm.schedule.wait_for_participants
        groups = set(map(self._get_group, participants)) - self.failed_groups.keys()
        is_stale = any(
            policy.last_ordinal < self.state.last_closed_ordinal
            for group in groups
            if (policy := self.active_policies.get(group))
        )
        return is_stale or not (min_count or all(map(self.has_participant, participants)))

    def add_participant(self, participant: ParticipantState) -> None:
        """Rebuild the group's policy if `participant` is not yet in its batch."""
        if not self.has_participant(participant):
            with self.update_lock:
                if not self.has_participant(participant):
                    self._update_group(self._get_group(participant), participant)

    def update(self, participants: Sequence[ParticipantState]) -> None:
        """Advance the policies of `participants` to the last closed day."""
        with self.update_lock:
            groups = set(map(self._get_group, participants))
            for group in sorted(groups):
                self._update_group(group)
            self.failed_groups = {
                group: ids for group, ids in self.failed_groups.items() if group in groups
            }
            self.previous_policies = {
                group: policy for group, policy in self.previous_policies.items() if group in groups
            }

    def _update_group(self, group: int, new_participant: ParticipantState | None = None) -> None:
        participants = [
            participant
            for participant in self.state.participants[:]
            if self._get_group(participant) == group
        ]
        if self.algorithm.schedule.wait_for_participants:
            # As in the exported log, a participant counts as entered only after a decision.
            participants = [
                participant
                for participant in participants
                if participant.last_decision.day or participant is new_participant
            ]
        participants.sort(key=lambda participant: get_natural_sort_key(participant.participant_id))
        ids = {participant.participant_id for participant in participants}
        closed_ordinal = self.state.last_closed_ordinal
        policy = self.active_policies.get(group)
        is_complete = policy and ids <= policy.index_by_id.keys()
        if not participants or (policy and is_complete and policy.last_ordinal >= closed_ordinal):
            return
        try:
            self._build_policy(group, participants, closed_ordinal)
            self.failed_groups.pop(group, None)
        except Exception as error:
            log_failure("An update failed, so the last policy stays", error)
            if not is_complete:
                # Rebuild the last successful policy, with the participants that it lacks.
                learned_ordinal = max(map(ParticipantState.get_last_learned_ordinal, participants))
                with suppress(Exception):
                    last_ordinal = policy.last_ordinal if policy else learned_ordinal
                    self._build_policy(group, participants, last_ordinal)
            self.failed_groups[group] = ids
            self.on_failure(group)

    def _build_policy(
        self, group: int, participants: list[ParticipantState], last_ordinal: int
    ) -> None:
        """Build a policy from the days up to and including `last_ordinal`, and activate it."""
        first_ordinal = self._get_first_ordinal(group)
        revision_counts = [participant.revision_count for participant in participants]
        index_by_id = {
            participant.participant_id: index for index, participant in enumerate(participants)
        }
        inputs = index_by_id, revision_counts, first_ordinal
        policy = self.previous_policies.pop(group, None)
        if (
            not policy
            or (policy.index_by_id, policy.revision_counts, policy.first_ordinal) != inputs
            or policy.last_ordinal > last_ordinal
        ):
            policy = Policy(self._create_agent(participants, first_ordinal), *inputs)
        agent, update_ordinal = policy.agent, policy.last_update_ordinal
        start_ordinals = [participant.start_ordinal for participant in participants]
        for ordinal in range(policy.last_ordinal + 1, last_ordinal + 1):
            day_rows = [
                self.state.get_day_rows(participant, ordinal - start_ordinal + 1)
                for participant, start_ordinal in zip(participants, start_ordinals, strict=True)
            ]
            if agent.batch.should_update_after(agent.day, self.algorithm.schedule):
                update_ordinal = ordinal
            self._replay_day(agent, np.array(day_rows).transpose(1, 2, 0)[..., None].copy())
        with self.decision_lock:
            if group in self.active_policies:
                self.previous_policies[group] = self.active_policies[group]
            self.active_policies[group] = policy._replace(last_update_ordinal=update_ordinal)

    def _create_agent(self, participants: Sequence[ParticipantState], first_ordinal: int) -> Agent:
        entry = tuple(participant.start_ordinal - first_ordinal for participant in participants)
        first_weekday = datetime.date.fromordinal(first_ordinal).weekday()
        batch = Batch(
            participants=tuple(participant.participant_id for participant in participants),
            runs=range(1),
            days=limits.MAX_DAYS,
            slots=self.algorithm.study.slots,
            entry=entry if self.has_shared_clock else (),
            first_weekday=first_weekday if self.has_shared_clock else None,
            start_dates=tuple(participant.enrolment.start for participant in participants),
        )
        return Agent(self.algorithm, batch, [self.seed])

    def _read_observation(self, day_rows: Array, slot: int) -> Observation:
        """Read a slot from `day_rows`, shape (1 + slots, fields, participants, 1)."""
        row = day_rows[slot]
        values = {name: day_rows[0, field] for name, field in self.morning_fields.items()}
        values |= {name: row[field] for name, field in self.before_fields.items()}
        return Observation(
            values,
            available=row[AVAILABLE_FIELD] == 1,
            present=row[PRESENT_FIELD] == 1,
            action=np.fmax(row[ACTION_FIELD], 0),
            probability=row[self.probability_fields],
        )

    def _replay_day(self, agent: Agent, day_rows: Array, stop_slot: int | None = None) -> None:
        """Pass a day, or only its slots before `stop_slot`, to `agent` without querying it.

        `day_rows` has shape (1 + slots, fields, participants, 1).
        """
        for slot in range(1, stop_slot or len(day_rows)):
            response = {name: day_rows[slot, field] for name, field in self.after_fields.items()}
            agent.feed_step(self._read_observation(day_rows, slot), response)
        if not stop_slot:
            agent.end_day({name: day_rows[0, field] for name, field in self.night_fields.items()})

    def get_last_update_ordinal(self, participant: ParticipantState) -> int:
        """Return the ordinal of the last update of the participant's policy, or 0 for the prior."""
        policy = self.active_policies.get(self._get_group(participant))
        return policy.last_update_ordinal if policy else 0

    def get_policy_lag(self, participant: ParticipantState, day: int) -> int:
        """Count the nights before participant `day` that their policy has not processed."""
        policy = self.active_policies.get(group := self._get_group(participant))
        if policy and (
            policy.last_update_ordinal or not self.algorithm.schedule.wait_for_participants
        ):
            last_ordinal = policy.last_ordinal
        else:
            # No night counts as processed without a policy, or while it waits for participants.
            last_ordinal = self._get_first_ordinal(group) - 1
        return max(participant.get_ordinal(day - 1) - last_ordinal, 0)

    def forecast(
        self, participant: ParticipantState, day: int, slot: int, day_rows: Array
    ) -> Decision:
        """Query the active policy with up-to-date features. The caller must hold `decision_lock`.

        `day_rows`, shape (1 + slots, fields), are the rows of participant `day`, including that of
        `slot`. The result's values are scalars or, with more than two arms, have shape (arms,).
        """
        policy = self.active_policies[self._get_group(participant)]
        index = policy.index_by_id[participant.participant_id]
        entry = participant.start_ordinal - policy.first_ordinal
        # This copy only derives features, so it can advance past the policy's last day.
        agent = policy.agent.copy_for_participant(index)
        if self.has_outcome_features and self._has_late_outcome(
            participant, agent.day - 1 - entry, day
        ):
            agent = self._create_agent([participant], policy.first_ordinal).copy_for_participant(0)
        while agent.day < day + entry:
            earlier_rows = self.state.get_day_rows(participant, agent.day - entry)
            self._replay_day(agent, earlier_rows[..., None, None])
        self._replay_day(agent, day_rows[..., None, None], stop_slot=slot)
        situation = agent.observe(self._read_observation(day_rows[..., None, None], slot))
        mask = np.zeros((len(policy.index_by_id), 1), bool)
        mask[index] = True
        decision = policy.agent.learner.decide(situation._replace(available=mask, present=mask))
        return Decision(*(array[..., index if array.shape[-2] > 1 else 0, 0] for array in decision))

    def _has_late_outcome(self, participant: ParticipantState, last_day: int, day: int) -> bool:
        """Return whether an outcome of days 1 to `last_day` arrived after it and before `day`."""
        if last_day <= 0 or day <= last_day + 1:
            return False
        delays = participant.rows[:last_day, :, DELAY_FIELD]
        arrival_nights = np.arange(1, len(delays) + 1)[:, None] + delays
        return bool(((arrival_nights > last_day) & (arrival_nights < day)).any())

"""The in-memory state of a trial, as the algorithm observed it. Only stored events change it."""

import datetime
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from jitaikit.io.logs.participants import normalise_participant_id
from jitaikit.service.columns import POLICY_LAG_FIELD, PRESENT_FIELD
from jitaikit.service.schemas import Participant
from jitaikit.utils.arrays import Array
lazy from jitaikit.service.event_log import Event

# A stored row begins with its key: participant index, participant day and slot.
ROW_KEY_FIELD_COUNT = 3
ROW_DTYPE = np.dtype("<f8")
_PREALLOCATED_DAY_COUNT = 15


class DecisionPoint(NamedTuple):
    """A participant day and slot. Instances compare in time order."""

    day: int
    slot: int


_NO_DECISION = DecisionPoint(0, 0)


@dataclass
class ParticipantState:
    """An enrolled participant and their data.

    Attributes
    ----------
    enrolment : Participant
        Id, start date, time zone and status.
    index : int
        Index in order of enrolment.
    rows : ndarray, shape (participant days, 1 + slots, fields)
        NaN where nothing is stored. Slot 0 has the morning and night values.
    last_decision : DecisionPoint
        The latest decision that the algorithm observed, or (0, 0).
    revision_count : int
        A counter that increases when earlier rows may have changed, as after a late outcome.
    """

    enrolment: Participant
    index: int
    rows: Array
    last_decision: DecisionPoint = _NO_DECISION
    revision_count: int = 0

    @property
    def participant_id(self) -> str:
        return self.enrolment.participant

    @property
    def start_ordinal(self) -> int:
        return self.enrolment.start.toordinal()

    def get_day(self, ordinal: int) -> int:
        """Convert a date ordinal to a participant day, which is 1 on the start date."""
        return ordinal - self.start_ordinal + 1

    def get_ordinal(self, day: int) -> int:
        """Convert a participant day to a date ordinal."""
        return self.start_ordinal + day - 1

    def get_last_learned_ordinal(self) -> int:
        """Return the ordinal of the last date processed by any policy that they used, or 0."""
        day_indices, _ = np.nonzero(present_mask := self.rows[:, 1:, PRESENT_FIELD] == 1)
        nights = day_indices - self.rows[:, 1:, POLICY_LAG_FIELD][present_mask]
        return self.get_ordinal(int(nights.max())) if len(nights) else 0


class TrialState:
    """All participants' states, and the trial's start and closing dates as date ordinals."""

    def __init__(self, slot_count: int, field_count: int) -> None:
        self.empty_day = np.full((1 + slot_count, field_count), np.nan)
        self.participants_by_id: dict[str, ParticipantState] = {}
        self.participants: list[ParticipantState] = []
        self.normalised_ids: set[str | float] = set()
        self.first_start_ordinal = datetime.date.max.toordinal()
        self.last_start_ordinal = 0
        self.last_closed_ordinal = 0

    def apply_event(self, event: Event) -> None:
        """Apply an enrolment, a status change or the closing of a day, and ignore other events."""
        if event.kind == "participant":
            enrolment = Participant.model_validate(event.body)
            if participant := self.participants_by_id.get(enrolment.participant):
                participant.enrolment = enrolment
                return
            participant = ParticipantState(
                enrolment, len(self.participants), np.empty((0, *self.empty_day.shape))
            )
            self.participants.append(participant)
            self.participants_by_id[enrolment.participant] = participant
            self.normalised_ids.add(normalise_participant_id(enrolment.participant))
            self.first_start_ordinal = min(self.first_start_ordinal, participant.start_ordinal)
            self.last_start_ordinal = max(self.last_start_ordinal, participant.start_ordinal)
        elif event.kind == "closed":
            self.last_closed_ordinal = datetime.date.fromisoformat(event.date or "").toordinal()

    def get_trial_day(self, ordinal: int) -> int:
        """Convert a date ordinal to a trial day, which is 1 on the earliest start date."""
        return ordinal - self.first_start_ordinal + 1

    def get_day_rows(self, participant: ParticipantState, day: int) -> Array:
        """Return a participant day's rows, shape (1 + slots, fields), without copying them."""
        rows = participant.rows
        return rows[day - 1] if 0 < day <= len(rows) else self.empty_day

    def write_row(self, participant: ParticipantState, day: int, slot: int, row: Array) -> None:
        """Write `row`, shape (field_count,), at a participant day and slot."""
        self._ensure_capacity(participant, day)
        participant.rows[day - 1, slot] = row
        if slot and row[PRESENT_FIELD] == 1:
            participant.last_decision = max(participant.last_decision, DecisionPoint(day, slot))

    def load_rows(self, buffer: bytes) -> None:
        """Load stored rows in bulk. They are in event order, so the last with each key is kept."""
        row_width = ROW_KEY_FIELD_COUNT + self.empty_day.shape[1]
        table = np.frombuffer(buffer, ROW_DTYPE).reshape(-1, row_width)
        keys = pd.DataFrame(table[:, :ROW_KEY_FIELD_COUNT].astype(int)).drop_duplicates(keep="last")
        row_indices, (participant_indices, days, slots) = keys.index.to_numpy(), keys.to_numpy().T
        for group in pd.Series(participant_indices).groupby(participant_indices).indices.values():
            participant = self.participants[participant_indices[group[0]]]
            self._ensure_capacity(participant, days[group].max())
            new_rows = table[row_indices[group], ROW_KEY_FIELD_COUNT:]
            participant.rows[days[group] - 1, slots[group]] = new_rows
            participant.revision_count += 1
            if len(decision_indices := np.argwhere(participant.rows[:, 1:, PRESENT_FIELD] == 1)):
                participant.last_decision = DecisionPoint(*(decision_indices[-1] + 1).tolist())

    def _ensure_capacity(self, participant: ParticipantState, day_count: int) -> None:
        if (missing_count := day_count - len(participant.rows)) > 0:
            padding = np.tile(self.empty_day, (missing_count + _PREALLOCATED_DAY_COUNT, 1, 1))
            participant.rows = np.concatenate([participant.rows, padding])

"""A live trial, which validates requests, stores them as events and serves decisions."""

import datetime
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from jitaikit.core.model.arms import build_arm_probabilities, sample_action, select_active_arms
from jitaikit.errors import InputError
from jitaikit.io.logs.participants import (
    check_total_rows,
    normalise_participant_id,
    read_participants,
)
from jitaikit.io.tables import read_table
from jitaikit.service.clock import Clock, get_utc_now
from jitaikit.service.columns import (
    ACTION_FIELD,
    DELAY_FIELD,
    POLICY_LAG_FIELD,
    STORED_FIELD,
    ServedColumns,
)
from jitaikit.service.policies import PolicyManager, log_failure
from jitaikit.service.row_builder import RowBuilder
from jitaikit.service.schemas import (
    Answer,
    ConflictError,
    DatabaseUnavailableError,
    DecisionRequest,
    DeliveryReport,
    Enrolment,
    NotFoundError,
    OutcomeReport,
    OwnDecision,
    Participant,
    StatusChange,
    Update,
    UpdateRequest,
    coerce_cells,
)
from jitaikit.service.store import Store
from jitaikit.service.study_protocol import (
    HMAC_BIT_COUNT,
    derive_algorithm_seed,
    derive_hmac_bits,
    is_amendment,
    serialise_study,
)
from jitaikit.service.trial_state import ParticipantState, TrialState
from jitaikit.study.algorithm import resolve_algorithm
from jitaikit.study.study import StudySource, read_study
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import Settings, validate_settings
lazy from jitaikit.service.event_log import Event

Date = datetime.date | str


def _validate_request[Request: Settings](model: type[Request], **fields: Any) -> Request:
    return validate_settings(fields, model, "The request")


class LiveTrial:
    """A running trial, which serves a study's algorithm and stores every request in a database.

    Its methods are the requests of ``jitaikit serve``, without HTTP, and are thread-safe. Use it in
    a ``with`` block, or call `close`. It requires the ``service`` extra.

    A date is a `datetime.date` or a string such as "2027-03-01". Any request may be repeated. If
    the database is unreachable, a request raises `InputError` and should be repeated.

    Parameters
    ----------
    study : str, Path or mapping
        Study file, preset name or settings. If `db` already has a trial, the study may differ from
        the stored one only in ``[[changes]]`` that are dated after the last decision.
    db : str or Path
        SQLite file, which is created if necessary, or PostgreSQL URL. A database holds one trial,
        and only one `LiveTrial` may have it open.
    algorithm : str, class or object, optional
        Replaces the study's algorithm: any name that the commands accept, a custom class or object,
        or the result of `jitaikit.algorithm`.
    manual_updates : bool, default False
        If True, the current time is ignored: any date is accepted, and only `update` closes a day.
        If False, call `catch_up` about once a minute.
    now : callable, optional
        Returns the current time as a timezone-aware datetime. By default, the system clock.

    Attributes
    ----------
    study : Study
        The validated study.
    algorithm : Algorithm
        The algorithm that is served.
    clock : Clock or None
        The time source and the closing time of a day. None if `manual_updates` is True.

    Raises
    ------
    InputError
        If the study is invalid or conflicts with the stored one, the algorithm cannot be served, or
        the database cannot be opened or is in use.
    """

    def __init__(
        self,
        study: StudySource,
        db: str | Path,
        *,
        algorithm: Any = None,
        manual_updates: bool = False,
        now: Callable[[], datetime.datetime] = get_utc_now,
    ) -> None:
        self.algorithm = resolve_algorithm(algorithm, read_study(study))
        self.study = self.algorithm.study
        self.clock = None if manual_updates else Clock(now, self.study.service.closes_at)
        settings, self._columns = serialise_study(self.algorithm), ServedColumns(self.study)
        self._last_day = self.study.days or limits.MAX_DAYS
        self._arm_count = len(self.study.variables.arms)
        fallback = build_arm_probabilities(self.algorithm.fallback_probability, self._arm_count)
        self._fallback_probability = fallback[..., 0, 0]
        self._state = TrialState(self.study.slots, self._columns.field_count)
        self._row_builder = RowBuilder(self._columns, self._state, self.algorithm)
        self._store = Store(db, self._state)
        try:
            self._load_state(settings)
            seed = derive_algorithm_seed(self._secret)
            self._policies = PolicyManager(
                self.algorithm, seed, self._state, self._columns, self._record_failure
            )
            self._policies.update(self._list_current_participants())
        except BaseException:
            self.close()
            raise

    def _load_state(self, settings: dict[str, Any]) -> None:
        """Load the stored events, and store the study's `settings` if they are new or amended."""
        studies = [event.body for event in self._store.read_events() if event.kind == "study"]
        self._secret = studies[0]["secret"] if studies else secrets.token_hex(32)
        if studies:
            # The stored study sets the row width, so reject a different one before reading rows.
            is_amendment(studies[-1]["study"], settings, self._state)
        self._store.read_rows()
        if not studies or is_amendment(studies[-1]["study"], settings, self._state):
            self._store.append(Event("study", {"study": settings, "secret": self._secret}))

    def close(self) -> None:
        """Close the database connection and release its lock."""
        self._store.event_log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _lock_state(self) -> Iterator[None]:
        """Exclude other requests, and synchronise the state with the database after an outage."""
        with self._policies.decision_lock, self._store.ensure_synchronised():
            yield

    def _get_participant(self, participant_id: str) -> ParticipantState:
        if participant := self._state.participants_by_id.get(participant_id):
            return participant
        raise NotFoundError("No participant has this id. Enrol them first.")

    def _list_current_participants(self) -> list[ParticipantState]:
        """List the participants who have not withdrawn and whose last day is not closed."""
        closed_ordinal = self._state.last_closed_ordinal
        return [
            participant
            for participant in self._state.participants[:]
            if participant.enrolment.status != "withdrawn"
            and participant.get_ordinal(self._last_day) > closed_ordinal
        ]

    def _resolve_day(
        self, participant: ParticipantState, date: datetime.date, slot: int | None
    ) -> int:
        """Convert `date` to a participant day, and check that it and `slot` are in the study."""
        day, last_day = participant.get_day(date.toordinal()), self._last_day
        if (slot or 1) > self.study.slots:
            raise InputError(
                f"`slot` must be from 1 to {self.study.slots}, the study's number of slots per "
                f"day; got {slot}."
            )
        if (
            not 1 <= day <= last_day
            or self._state.get_trial_day(date.toordinal()) > limits.MAX_DAYS
        ):
            raise ConflictError(
                f"`date` is the participant's day {day}, and the study has days 1 to {last_day}."
            )
        return day

    def _get_timezone(self, participant: ParticipantState) -> str | None:
        return participant.enrolment.timezone or self.study.columns.timezone

    def enrol(self, participant: str, start: Date, timezone: str | None = None) -> Participant:
        """Enrol a participant. Repeating the request returns the stored record.

        Parameters
        ----------
        participant : str
            Id of at most 100 characters. It should not identify the participant.
        start : datetime.date or str
            Date of the participant's day 1.
        timezone : str, optional
            IANA name, such as "America/Detroit". By default, the study's ``[columns] timezone``.

        Returns
        -------
        Participant
            The record, with the attributes `participant`, `start`, `timezone` and `status`.

        Raises
        ------
        InputError
            If an argument is invalid; the id would not read back from a log, is another spelling of
            an enrolled id, or is enrolled with another start or time zone; `start` is before the
            trial's first day and that day is closed; or the trial would exceed a size limit.
        """
        request = _validate_request(
            Enrolment, participant=participant, start=start, timezone=timezone
        )
        enrolment = Participant(**dict(request))
        participant_id, state = enrolment.participant, self._state
        table = read_table(pd.DataFrame({"participant": [participant_id, "p1"], "action": 0}))
        check_total_rows(table, "participant", "action")
        if participant_id not in read_participants(table, "participant")[0]:
            raise InputError(
                "The id in `participant` would not read back unchanged from a log. "
                "Use an id such as p1."
            )
        with self._lock_state():
            if existing := state.participants_by_id.get(participant_id):
                is_same_zone = timezone in (None, self._get_timezone(existing))
                if existing.enrolment.start != enrolment.start or not is_same_zone:
                    raise ConflictError(
                        "The participant is already enrolled, with another start or time zone."
                    )
                return existing.enrolment
            if normalise_participant_id(participant_id) in state.normalised_ids:
                raise ConflictError("This id looks like another spelling of one that is enrolled.")
            ordinal = enrolment.start.toordinal()
            if ordinal < state.first_start_ordinal <= state.last_closed_ordinal:
                raise ConflictError("`start` is before the trial's first day, which is closed.")
            span = max(ordinal, state.last_start_ordinal) - min(ordinal, state.first_start_ordinal)
            limits.check_count(
                "The number of days that `start` dates span", span + 1, limits.MAX_DAYS
            )
            participant_count = len(state.participants_by_id) + 1
            limits.check_count(
                "The number of participants", participant_count, limits.MAX_PARTICIPANTS
            )
            body = enrolment.model_dump(mode="json")
            self._store.append(Event("participant", body, participant_id))
        return enrolment

    def set_status(
        self, participant: str, status: str | None = None, timezone: str | None = None
    ) -> Participant:
        """Pause, resume or withdraw a participant, or change their time zone.

        Parameters
        ----------
        participant : str
            Id of an enrolled participant.
        status : {"active", "paused", "withdrawn"}, optional
            New status. While paused, the participant is unavailable at every decision. Withdrawal
            is final.
        timezone : str, optional
            IANA name of the new time zone.

        Returns
        -------
        Participant
            The updated record, as from `enrol`.

        Raises
        ------
        InputError
            If an argument is invalid, the participant is not enrolled, or the request would change
            the record of a withdrawn participant.
        """
        request = _validate_request(
            StatusChange, participant=participant, status=status, timezone=timezone
        )
        with self._lock_state():
            current = self._get_participant(request.participant).enrolment
            updated = current.model_copy(update=request.model_dump(exclude_none=True))
            if updated != current:
                if current.status == "withdrawn":
                    raise ConflictError("The participant has withdrawn.")
                body = updated.model_dump(mode="json")
                self._store.append(Event("participant", body, updated.participant))
        return updated

    def is_ready_for(self, participant: str) -> bool:
        """Return whether a participant's next decision can be made without rebuilding a policy.

        Parameters
        ----------
        participant : str
            Participant id.

        Returns
        -------
        bool
            False if `decide` must first wait for a policy that includes the participant. True for
            an id that is not enrolled.
        """
        participant_state = self._state.participants_by_id.get(participant)
        return not participant_state or self._policies.has_participant(participant_state)

    def decide(
        self,
        participant: str,
        date: Date,
        slot: int,
        available: bool = True,
        values: Mapping[str, Any] | None = None,
    ) -> Answer:
        """Sample an action, and store the decision before returning it.

        Repeating the request returns the stored decision. If the algorithm fails, or lacks a
        feature that it cannot impute, the study's `fallback_probability` is used.

        Parameters
        ----------
        participant : str
            Id of an enrolled participant.
        date : datetime.date or str
            Date of the decision, in the participant's time zone.
        slot : int
            Decision slot, starting at 1. Slots may be skipped, but must be requested in order.
        available : bool, default True
            Whether treatment is allowed. If not, the action is 0.
        values : mapping or pandas.Series, optional
            Values observed before the decision, by log column; None or NaN if missing. Columns that
            the study does not read are stored for the export.

        Returns
        -------
        Answer
            The decision, with these attributes:

            - `action` (int): index of the sampled arm; 0 is the reference.
            - `probability` (float or list): of treatment or, with more than two arms, of each arm.
            - `policy` (int): the trial day after which the policy was updated; 0 is the prior.
            - `fallback` (bool): whether the probability did not come from the algorithm.

        Raises
        ------
        InputError
            If an argument is invalid; the participant is not enrolled or has withdrawn; the day is
            outside their study, has not begun or is closed; a later slot has a decision; or this
            slot was decided on a different request.
        """
        request = _validate_request(
            DecisionRequest,
            participant=participant,
            date=date,
            slot=slot,
            available=available,
            values=coerce_cells(values),
        )
        with suppress(NotFoundError):
            self._policies.add_participant(self._get_participant(request.participant))
        return self._process_decision(request, {})

    def report_decision(
        self,
        participant: str,
        date: Date,
        slot: int,
        available: bool = True,
        values: Mapping[str, Any] | None = None,
        *,
        action: int,
        probability: float | list[float],
    ) -> Answer:
        """Record a decision that the app made itself, as during an outage.

        The algorithm treats it as a fallback decision, unless its day is closed or a later slot has
        a decision. In those cases only the export has it.

        Parameters
        ----------
        participant, date, slot, available, values
            As for `decide`.
        action : int
            Index of the arm that the app sampled; 0 is the reference.
        probability : float or list of float
            Probability of treatment or, with more than two arms, of each arm.

        Returns
        -------
        Answer
            The stored decision, as from `decide`, with `fallback` True.

        Raises
        ------
        InputError
            If an argument is invalid; `action` is impossible given `available` and `probability`;
            the participant is not enrolled; the day is outside their study or has not begun; or
            this slot was decided on a different request.
        """
        request = _validate_request(
            OwnDecision,
            participant=participant,
            date=date,
            slot=slot,
            available=available,
            values=coerce_cells(values),
            action=action,
            probability=probability,
        )
        action, probability, arm_count = request.action, request.probability, self._arm_count
        arm_probabilities = np.array(
            probability if isinstance(probability, list) else [1 - probability, probability]
        )
        if len(arm_probabilities) != arm_count or abs(arm_probabilities.sum() - 1) > 1e-6:
            raise InputError(f"`probability` must have {arm_count} numbers that sum to 1.")
        if action >= arm_count or (action and not request.available):
            raise InputError(
                f"`action` must be an arm index from 0 to {arm_count - 1}, and 0 if `available` "
                "is false."
            )
        if request.available and not arm_probabilities[action]:
            raise InputError("`probability` must be greater than 0 for the arm in `action`.")
        probability = arm_probabilities.tolist() if arm_count > 2 else float(arm_probabilities[1])
        return self._process_decision(request, {"action": action, "probability": probability})

    def _process_decision(self, request: DecisionRequest, reported: dict[str, Any]) -> Answer:
        """Return the stored decision for `request`, or else make and store one.

        `reported` has the action and probability if the app chose them, and is otherwise empty.
        """
        values = self._columns.normalise_values(request.values, is_before_decision=True)
        request_body = {"available": request.available, "values": values, "own": reported}
        slot = request.slot
        decision_key = request.participant, request.date.isoformat(), slot
        with self._lock_state():
            participant = self._get_participant(request.participant)
            day = self._resolve_day(participant, request.date, slot)
            if self._has_decision(participant, day, slot):
                stored_body = self._store.event_log.get_decision_body(*decision_key)
                if any(stored_body[name] != value for name, value in request_body.items()):
                    raise ConflictError("This slot was decided already, on a request that differs.")
                return Answer(**stored_body["answer"])
            is_in_time = self._check_timing(
                participant, request.date, (day, slot), is_reported=bool(reported)
            )
            is_paused = participant.enrolment.status == "paused" and not reported
            is_available = request.available and not is_paused
            day_rows, changed_slots = self._row_builder.build_decision_rows(
                participant, day, slot, values, is_available
            )
            response, metadata = self._build_response(
                participant, day, decision_key, day_rows, is_available, reported
            )
            day_rows[slot, ACTION_FIELD] = response.action
            day_rows[slot, POLICY_LAG_FIELD] = metadata["nights_behind"]
            day_rows[slot, self._columns.probability_fields] = response.probability
            if not is_in_time:
                # Mark the slot as decided, but hide the decision from the algorithm.
                day_rows[slot, STORED_FIELD + 1 :], changed_slots = np.nan, [slot]
            timezone = self._get_timezone(participant)
            metadata |= {"paused": is_paused, "known_in_time": is_in_time, "timezone": timezone}
            body = {**request_body, "answer": dict(response), **metadata}
            changed_rows = {row_slot: day_rows[row_slot] for row_slot in changed_slots}
            self._store.append(Event("decision", body, *decision_key), day, changed_rows)
        return response

    def _check_timing(
        self,
        participant: ParticipantState,
        date: datetime.date,
        decision_point: tuple[int, int],
        is_reported: bool,
    ) -> bool:
        """Return whether `date` is open and `decision_point` follows the last decision.

        Raise `ConflictError` if `date` has not begun or, unless `is_reported`, if the decision is
        late or the participant has withdrawn.
        """
        if self.clock and date > self.clock.get_local_date(self._get_timezone(participant)):
            raise ConflictError("`date` has not yet begun in the participant's time zone.")
        is_closed = date.toordinal() <= self._state.last_closed_ordinal
        is_out_of_order = decision_point < participant.last_decision
        if not is_reported:
            if participant.enrolment.status == "withdrawn":
                raise ConflictError("The participant has withdrawn.")
            if is_closed:
                raise ConflictError("The day of `date` is closed.")
            if is_out_of_order:
                raise ConflictError("A later slot is already decided.")
        return not (is_closed or is_out_of_order)

    def _build_response(
        self,
        participant: ParticipantState,
        day: int,
        decision_key: tuple[str, str, int],
        day_rows: Array,
        is_available: bool,
        reported: dict[str, Any],
    ) -> tuple[Answer, dict[str, Any]]:
        """Sample the action unless it is `reported`, and return the response and event metadata.

        `decision_key` is (id, ISO date, slot), and `day_rows` has shape (1 + slots, fields).
        """
        metadata: dict[str, Any] = {
            "nights_behind": self._policies.get_policy_lag(participant, day),
            "reason": "reported" if reported else None,
        }
        probability = build_arm_probabilities(0.0, self._arm_count)[..., 0, 0]
        if is_available and not reported:
            try:
                slot = decision_key[2]
                probability, advantage = self._policies.forecast(participant, day, slot, day_rows)
                metadata["advantage"] = select_active_arms(advantage, self._arm_count).tolist()
                metadata["reason"] = "missing value" if np.isnan(probability).any() else None
            except Exception as error:
                log_failure("The algorithm failed, so a decision fell back", error)
                metadata["reason"] = "algorithm failed"
            if metadata["reason"]:
                probability, metadata["advantage"] = self._fallback_probability, []
        uniform = (derive_hmac_bits(self._secret, *decision_key) + 0.5) / 2**HMAC_BIT_COUNT
        action = int(sample_action(probability, np.array(uniform), self._arm_count))
        decision = reported or {"action": action, "probability": probability.tolist()}
        version = self._get_policy_version(self._policies.get_last_update_ordinal(participant))
        return Answer(**decision, policy=version, fallback=bool(metadata["reason"])), metadata

    def _get_policy_version(self, update_ordinal: int) -> int:
        """Convert the date ordinal of an update to a trial day, or to 0 for the prior."""
        return max(self._state.get_trial_day(update_ordinal), 0)

    def report_outcome(
        self,
        participant: str,
        date: Date,
        slot: int | None = None,
        values: Mapping[str, Any] | None = None,
    ) -> None:
        """Record the values observed after a decision, or at the end of a day.

        Report a value again to correct it. The export has the latest value, but the algorithm keeps
        any that it may already have used. It learns from a late outcome on the first open day.

        Parameters
        ----------
        participant : str
            Id of an enrolled participant.
        date : datetime.date or str
            Date to which the values belong, in the participant's time zone.
        slot : int, optional
            Decision slot, starting at 1. Omit it for values that are observed once a day.
        values : mapping or pandas.Series, optional
            Values by log column; None or NaN if missing. With a `slot`, they must include one of
            the study's outcomes. Other columns are stored for the export.

        Raises
        ------
        InputError
            If an argument is invalid, the participant is not enrolled, the day is outside their
            study, or `slot` has no stored decision.
        """
        request = _validate_request(
            OutcomeReport,
            participant=participant,
            date=date,
            slot=slot,
            values=coerce_cells(values),
        )
        cells = self._columns.normalise_values(request.values, is_before_decision=False)
        slot = request.slot
        self._row_builder.check_outcome(cells, slot)
        with self._lock_state():
            participant_state, day = self._resolve_report(request)
            outcome = self._row_builder.build_outcome_rows(participant_state, day, slot, cells)
            delays = {str(row_slot): row[DELAY_FIELD] for row_slot, row in outcome.rows.items()}
            body = {"values": cells, "known": outcome.accepted_columns, "delays": delays}
            event = Event("outcome", body, request.participant, str(request.date), slot)
            self._store.append(event, day, outcome.rows)
            if outcome.is_late:
                participant_state.revision_count += 1

    def _resolve_report(
        self, request: OutcomeReport | DeliveryReport
    ) -> tuple[ParticipantState, int]:
        """Return the participant and day of `request`, and check that any slot has a decision."""
        participant, slot = self._get_participant(request.participant), request.slot
        day = self._resolve_day(participant, request.date, slot)
        if slot and not self._has_decision(participant, day, slot):
            raise NotFoundError(f"Slot {slot} of that date has no decision.")
        return participant, day

    def _has_decision(self, participant: ParticipantState, day: int, slot: int) -> bool:
        return self._state.get_day_rows(participant, day)[slot, STORED_FIELD] == 1

    def report_delivery(self, participant: str, date: Date, slot: int, delivered: int = 0) -> None:
        """Record the delivered action. Learning and analysis still use the sampled action.

        Parameters
        ----------
        participant : str
            Id of an enrolled participant.
        date : datetime.date or str
            Date of the decision, in the participant's time zone.
        slot : int
            Decision slot, starting at 1.
        delivered : int, default 0
            Index of the delivered arm; 0 is the reference.

        Raises
        ------
        InputError
            If an argument is invalid, the participant is not enrolled, or `slot` has no stored
            decision.
        """
        request = _validate_request(
            DeliveryReport, participant=participant, date=date, slot=slot, delivered=delivered
        )
        if request.delivered >= self._arm_count:
            raise InputError(
                f"`delivered` must be an arm index from 0 to {self._arm_count - 1}; "
                f"got {request.delivered}."
            )
        with self._lock_state():
            self._resolve_report(request)  # Raises InputError unless the decision is stored.
            decision_key = request.participant, str(request.date), request.slot
            self._store.append(Event("delivery", {"delivered": request.delivered}, *decision_key))

    def update(self, date: Date) -> Update:
        """Close all days up to and including `date`, and learn from them.

        Other threads' decisions use the previous policy until the update finishes.

        Parameters
        ----------
        date : datetime.date or str
            Last date to close.

        Returns
        -------
        Update
            The result, with these attributes:

            - `policy` (int): the trial day after which the newest policy was updated; 0 is the
              prior.
            - `failed` (bool): whether the algorithm failed, so that the previous policy is active.

        Raises
        ------
        InputError
            If `date` is invalid or beyond the maximum trial length or, unless `manual_updates` is
            True, its closing time has not passed for every current participant.
        """
        date = _validate_request(UpdateRequest, date=date).date
        state = self._state
        with self._lock_state():
            if date.toordinal() > state.last_closed_ordinal:
                if self.clock and date.toordinal() > self._get_last_ended_ordinal():
                    raise ConflictError(f"`date` {date} is not yet over for every participant.")
                if (day_count := state.get_trial_day(date.toordinal())) > 0:
                    limits.check_count("The number of trial days", day_count, limits.MAX_DAYS)
                    self._store.append(Event("closed", {}, date=str(date)))
        self._policies.update(self._list_current_participants())
        # Copy the values, because another thread may add a policy.
        policies = [*self._policies.active_policies.values()]
        update_ordinal = max((policy.last_update_ordinal for policy in policies), default=0)
        version = self._get_policy_version(update_ordinal)
        return Update(policy=version, failed=bool(self._policies.failed_groups))

    def _get_last_ended_ordinal(self) -> int:
        assert self.clock
        zones = map(self._get_timezone, self._list_current_participants())
        return self.clock.get_last_ended_ordinal(zones)

    def catch_up(self) -> None:
        """Close every day whose closing time has passed, and add new participants to the policies.

        If `manual_updates` is True, no day is closed.

        Raises
        ------
        InputError
            If a day must be closed and the database is unreachable.
        """
        state = self._state
        if self.clock and (ended_ordinal := self._get_last_ended_ordinal()) > max(
            state.last_closed_ordinal, state.first_start_ordinal - 1
        ):
            max_ordinal = state.first_start_ordinal + limits.MAX_DAYS - 1
            self.update(datetime.date.fromordinal(min(ended_ordinal, max_ordinal)))
        elif self._policies.is_update_due(participants := self._list_current_participants()):
            self._policies.update(participants)

    def _record_failure(self, group: int) -> None:
        with suppress(DatabaseUnavailableError), self._lock_state():
            closed_date = datetime.date.fromordinal(max(self._state.last_closed_ordinal, 1))
            self._store.append(Event("failed update", {"start": group}, date=str(closed_date)))

    def is_healthy(self) -> bool:
        """Check the database connection and the latest update.

        Returns
        -------
        bool
            False if the latest update failed.

        Raises
        ------
        InputError
            If the database is unreachable.
        """
        with self._lock_state():
            self._store.event_log.get_last_event_number()
        return not self._policies.failed_groups

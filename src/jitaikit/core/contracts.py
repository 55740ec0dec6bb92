"""The algorithm and environment interfaces, and the records that they exchange.

Many participants and runs advance at once. Every array broadcasts to (participants, runs), so a
value that all runs share has shape (participants, 1). An array must not be modified after it has
been passed or returned. Days and slots start at 1. A missing value is NaN.

A clock day is counted on the batch's shared time axis; a participant day is counted from that
participant's entry. Night n is the end of clock day n.
"""

import datetime
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from jitaikit.core.model.terms import Node
from jitaikit.core.model.variables import Variables
from jitaikit.core.schedule import Schedule
from jitaikit.core.streams import Stream
from jitaikit.utils.arrays import Array, Mask

Values = Mapping[str, Array]


@dataclass(frozen=True)
class Batch:
    """The participants and runs that are simulated together, and their time axis.

    `Algorithm.start` receives one. Days are clock days, which all participants share.

    Parameters
    ----------
    participants : tuple of str
        Participant ids.
    runs : range
        Indices of the independent runs.
    days : int
        Upper bound on the number of days, for sizing arrays. No decision may depend on it, because
        a live trial has no known end.
    slots : int
        Number of decision slots per day.
    entry : tuple of int, default ()
        Number of clock days before each participant's first day. Empty if all enter on day 1.
    first_weekday : int, optional
        Weekday of clock day 1, with Monday as 0. None if the days have no dates.
    start_dates : tuple of datetime.date, default ()
        Date of each participant's first day. Empty if there are no dates.
    policy_nights : ndarray of int, shape (days, slots, participants), optional
        According to a log, the day whose nightly update produced each decision's policy: 0 for the
        prior, and -1 where there was no decision.
    learned_from : ndarray of bool, shape (days, slots, participants), optional
        According to a log, whether the algorithm learned from each decision.
    arms : int, default 2
        Number of arms, including the reference. With more than two, a decision's probability and
        advantage have a leading arm axis.
    is_lag_only : bool, default False
        If True, updates followed the schedule, and `policy_nights` is only the last night that the
        learner had processed at each decision.
    row_to_participant : ndarray of int, shape (days, rows), optional
        Index of the participant in each array row on each day, if rows are reused. Set only for
        built-in learners without per-participant state.

    Attributes
    ----------
    shape : tuple of int
        (participants, runs), to which every array broadcasts.
    days_before_entry : ndarray of int, shape (participants, 1)
        `entry` as an array, with zeros if it is empty.
    """

    participants: tuple[str, ...]
    runs: range
    days: int
    slots: int
    entry: tuple[int, ...] = ()
    first_weekday: int | None = None
    start_dates: tuple[datetime.date, ...] = ()
    policy_nights: Array | None = field(default=None, compare=False)
    learned_from: Mask | None = field(default=None, compare=False)
    arms: int = 2
    is_lag_only: bool = False
    row_to_participant: Array | None = field(default=None, compare=False)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and runs. There is one row per participant unless rows are reused."""
        if self.row_to_participant is None:
            return len(self.participants), len(self.runs)
        return self.row_to_participant.shape[1], len(self.runs)

    @cached_property
    def days_before_entry(self) -> Array:
        """The number of clock days before each participant's first, shape (participants, 1)."""
        return np.array(self.entry or [0] * len(self.participants))[:, None]

    def get_participant_indices(self, day: int) -> Array | slice:
        """Return an index into `participants` that selects each row's participant on `day`."""
        return slice(None) if self.row_to_participant is None else self.row_to_participant[day - 1]

    def get_participant_day(self, day: int) -> Array:
        """Convert a clock day to participant days, shape (rows, 1), which are 1 at entry."""
        return day - self._entry_by_row[0 if self.row_to_participant is None else day - 1]

    @cached_property
    def _entry_by_row(self) -> Array:
        """`days_before_entry` of each row's participant, shape (days or 1, rows, 1)."""
        return self.to_batch_rows(self.days_before_entry.T[None]).swapaxes(1, 2)

    def to_batch_rows(self, by_participant: Array) -> Array:
        """Reindex the last axis of a (days or 1, slots or 1, participants) array by batch row."""
        if self.row_to_participant is None:
            return by_participant
        return np.take_along_axis(by_participant, self.row_to_participant[:, None], axis=2)

    def should_update_after(self, day: int, schedule: Schedule) -> bool:
        """Return whether an update follows `day`. Logged policy nights override `schedule`."""
        if self.policy_nights is not None and not self.is_lag_only:
            return day in self._update_nights
        return schedule.should_update_after(day, self.days_before_entry, self.first_weekday)

    @cached_property
    def _update_nights(self) -> set[int]:
        return set() if self.policy_nights is None else set(np.unique(self.policy_nights).tolist())


class Observation(NamedTuple):
    """An environment's output before a decision.

    The environment may impose the action, its probability or a derived value. NaN entries are left
    to the algorithm and the loop.

    Attributes
    ----------
    values : mapping of str to ndarray
        The variables of this slot and this morning.
    available : ndarray of bool
        True where a decision point took place and treatment was allowed.
    present : ndarray of bool
        False where no decision point took place: a gap, or out of study.
    action, probability : ndarray or None
        Imposed action and probability.
    fallback_probability : ndarray or None
        Probability to use where the algorithm returns NaN because a feature is missing.
    compute_dependent_values : callable or None
        Returns the values that depend on the loop's derived features.
    fallback_mask : ndarray of bool or None
        True where the trial used a fallback, possibly because the algorithm failed.
    """

    values: Values
    available: Mask
    present: Mask
    action: Array | None = None
    probability: Array | None = None
    fallback_probability: Array | None = None
    compute_dependent_values: Callable[[Situation], Values] | None = None
    fallback_mask: Mask | None = None


class Decision(NamedTuple):
    """The result of `Learner.decide`.

    Both arrays broadcast to (participants, runs). With more than two arms, each has a leading axis
    with one entry per arm, the reference first.

    Parameters
    ----------
    probability : ndarray
        Probability of treatment if the participant is available, or of each arm.
    advantage : ndarray
        Forecast advantage of treatment, or of each arm, over the reference.
    """

    probability: Array
    advantage: Array


class Step(NamedTuple):
    """A completed decision point. Its arrays broadcast to (participants, runs).

    Attributes
    ----------
    day, slot : int
        Clock day and slot, starting at 1.
    values : mapping of str to ndarray
        The action, and the variables observed before and after it, with the outcome and reward.
    available : ndarray of bool
        True where a decision point took place and treatment was allowed.
    present : ndarray of bool
        False where no decision point took place: a gap, or out of study.
    decision : Decision
        The learner's output.
    action : ndarray of float
        Index of the arm taken; 0 is the reference.
    probability : ndarray
        Probability with which the action was sampled, shaped as in `Decision`. In a replay it is
        the logged probability.
    counterfactual_decisions : sequence of Decision
        The learner's output in each counterfactual situation that the loop's caller requested.
    """

    day: int
    slot: int
    values: Values
    available: Mask
    present: Mask
    decision: Decision
    action: Array
    probability: Array
    counterfactual_decisions: Sequence[Decision] = ()

    def with_mask(self, keep_mask: Mask) -> Step:
        """Return a copy that is neither present nor available where `keep_mask` is False."""
        return self._replace(available=self.available & keep_mask, present=self.present & keep_mask)


def compute_any_present_mask(steps: Sequence[Step]) -> Array:
    """Compute the element-wise union of the steps' `present` masks."""
    return np.any(np.broadcast_arrays(*(step.present for step in steps)), axis=0)


class Situation(NamedTuple):
    """The input of `Learner.decide`: the information available at a decision point.

    Its arrays broadcast to (participants, runs) and must not be modified.

    Attributes
    ----------
    day, slot : int
        Clock day and slot, starting at 1.
    values : mapping of str to ndarray
        Features by name, NaN where missing.
    available : ndarray of bool
        True where a decision point takes place and treatment is allowed.
    present : ndarray of bool
        False where no decision point takes place: a gap, or out of study.
    earlier : sequence of Step
        Today's earlier steps, in slot order. See `Day` for their attributes.
    """

    day: int
    slot: int
    values: Values
    available: Mask
    present: Mask
    earlier: Sequence[Step]

    def get_value(self, node: Node) -> Array:
        """Return the value of `node`, from the current values or from an earlier step of today."""
        if node.lag or node.slot in (0, self.slot):
            return self.values[node.key]
        return self.earlier[node.slot - 1].values[node.name]


class Day(NamedTuple):
    """The input of `Learner.end_day`: a completed day.

    An outcome that has not arrived yet is NaN in `steps` and `night`. Arrays broadcast to
    (participants, runs) and must not be modified.

    Attributes
    ----------
    number : int
        Clock day, starting at 1.
    steps : sequence of Step
        One step per slot. Each has `day`, `slot`, `values` (with the outcome and reward), the masks
        `available` and `present`, the `action` (0 for the reference) and its sampling
        `probability`.
    night : mapping of str to ndarray
        The variables observed at the end of the day.
    arrived : sequence of Step
        The steps, of this day or earlier, whose rewards are due for learning tonight. Each is
        `present` and `available` only where its reward is due. With a daily outcome, each has the
        day's total reward.
    updates : bool
        Whether a policy update is scheduled tonight.
    """

    number: int
    steps: Sequence[Step]
    night: Values
    arrived: Sequence[Step]
    updates: bool

    def get_value(self, node: Node) -> Array:
        """Return the value of `node`, from `night` or else from its slot (the first for slot 0)."""
        if node.key in self.night:
            return self.night[node.key]
        return self.steps[max(node.slot - 1, 0)].values[node.key]


class Learner(Protocol):
    """The protocol of an algorithm's state in all runs of a batch.

    The state must be a function of the completed days alone, so that it can be rebuilt from a
    trial's log. No decision may depend on the trial's length, or on participants who have not yet
    entered.
    """

    def decide(self, situation: Situation) -> Decision:
        """Compute the treatment probability and the forecast advantage, without side effects.

        It may be called several times per decision point, for counterfactual situations, or not
        at all.

        Parameters
        ----------
        situation : Situation
            Features and availability at the decision point.

        Returns
        -------
        Decision
            Probability and advantage for each participant and run. The caller samples the action.
        """

    def end_day(self, day: Day) -> None:
        """Update the state from a completed day.

        Parameters
        ----------
        day : Day
            The day's steps, and the rewards that are due for learning.
        """


class Algorithm(ABC):
    """The base class of a batched algorithm, which holds its settings and creates its learner.

    A subclass implements `start`, and may override the attributes below.

    Attributes
    ----------
    pooled : bool, default False
        True if it learns across participants, who must then be in one batch.
    draws_own : bool, default False
        True if its forecasts depend on its own random draws, as RLSVI's do.
    follows_schedule : bool, default False
        True if it learns only from `day.arrived`, and changes its policy only if `day.updates`.
    arms : int or None, default 2
        Number of arms that it supports, including the reference; None for any number.
    schedule : Schedule, default Schedule()
        Update schedule, which a study sets. A learner that implements a schedule itself declares
        it here.
    """

    pooled: bool = False
    draws_own: bool = False
    follows_schedule: bool = False
    arms: int | None = 2
    # Only built-in algorithms set the next five.
    # True if it decides from the current state alone, makes no random draws, and accepts any clock.
    is_bandit: bool = False
    # True if a decision may depend on the outcomes of today's earlier slots.
    reads_earlier_slots: bool = True
    # True if it has no state per participant, so that participants can share a batch row.
    is_fully_pooled: bool = False
    requires_binary_rewards: bool = False
    # True if it learns from the actions that it planned for slots that had no decision.
    uses_intended_actions: bool = False
    # A study sets the rest.
    schedule: Schedule = Schedule()
    variables: Variables | None = None
    fallback_probability: float | None = None

    @abstractmethod
    def start(self, batch: Batch, stream: Stream) -> Learner:
        """Create a learner in its initial state.

        Parameters
        ----------
        batch : Batch
            The participants and runs for which the learner decides.
        stream : Stream
            The only permitted source of randomness. It has ``uniforms(count, day, slot)``,
            ``normals(count, day, slot)`` and ``child(purpose)``.

        Returns
        -------
        Learner
            An object with the methods `decide` and `end_day`.
        """


class Episode(Protocol):
    """The protocol of an environment's state in all runs of a batch."""

    def observe(self, day: int, slot: int) -> Observation:
        """Return the observation that precedes the decision at `day` and `slot`."""

    def respond(self, situation: Situation, action: Array) -> Values:
        """Return the variables that follow `action`: an outcome or mediators."""

    def end_day(self, day: int) -> Values:
        """Return the variables observed at the end of `day`."""


class Environment(Protocol):
    """The protocol of a logged or simulated process that responds to an algorithm's actions."""

    def start(self, batch: Batch, stream: Stream) -> Episode:
        """Start an episode for the participants and runs of `batch`."""

"""Variables that are derived from the history, and so are recomputed in every run.

In a derivation, the action is the treatment indicator: 1 for any arm but the reference.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from jitaikit.core.contracts import Batch, Day, Step, Values, compute_any_present_mask
from jitaikit.core.model.arms import compute_treatment_indicator
from jitaikit.core.model.terms import Node
from jitaikit.core.model.variables import ACTION, NET_REWARD, Phase, Variables
from jitaikit.utils.arrays import Array, Mask
from jitaikit.utils.settings import Settings

_MISSING = np.full((1, 1), np.nan)


class Tracker:
    """The state of a derived variable in all runs of a batch."""

    def compute_value(self, day: int, slot: int, values: Values) -> Array:
        """Compute the value at a decision. It may be called more than once per decision."""
        raise NotImplementedError

    def record(self, step: Step) -> None:
        """Update the state from a completed step."""

    def end_day(self, day: Day, late_steps: Sequence[Step]) -> None:
        """Update the state from a completed day.

        `late_steps` are earlier days' steps, present only where their outcomes arrived tonight.
        """

    def reset_rows(self, row_mask: Mask) -> None:
        """Clear the batch rows in `row_mask`, shape (rows,), which pass to other participants.

        State that expires within `Derivation.get_max_delay_days` need not be cleared.
        """

    def copy_for_participant(self, participant_index: int) -> Tracker:
        """Return an independent copy that holds one participant's state."""
        tracker = object.__new__(type(self))
        vars(tracker).update(
            {name: _copy_row(state, participant_index) for name, state in vars(self).items()}
        )
        return tracker


def _copy_row(state: Any, row: int) -> Any:
    """Copy one row of each (..., rows or 1, runs) array in `state`, recursing into sequences."""
    if isinstance(state, np.ndarray) and state.ndim > 1:
        return state[..., [row if state.shape[-2] > 1 else 0], :]
    if type(state) in (list, tuple, deque):
        items = [_copy_row(item, row) for item in state]
        return deque(items, state.maxlen) if isinstance(state, deque) else type(state)(items)
    return state


class Derivation(Settings):
    """The settings of a derived variable, which the algorithm sees as (value - centre) / scale."""

    centre: float = 0.0
    scale: float = Field(default=1.0, gt=0)
    # Column in which the trial logged the feature, already scaled. Re-runs always recompute it.
    column: str | None = None

    @property
    def sources(self) -> list[str]:
        """The names of the variables from which this one is directly derived."""
        return []

    def get_max_delay_days(self, slot_count: int) -> int:
        """Return the maximum number of days before a source value affects this variable."""
        return 0

    @abstractmethod
    def start(self, batch: Batch, variables: Variables) -> Tracker: ...

    def standardise(self, value: Array) -> Array:
        return (value - self.centre if self.centre else value) * (1 / self.scale)

    def unstandardise(self, value: Array) -> Array:
        return value * self.scale + self.centre if self.centre else value * self.scale


class Clock(Derivation):
    """The slot or the participant day, starting at 1."""

    kind: Literal["slot", "day"]

    def start(self, batch: Batch, variables: Variables) -> Tracker:
        return _ClockTracker(self, batch)


class _ClockTracker(Tracker):
    def __init__(self, clock: Clock, batch: Batch) -> None:
        self.clock, self.batch = clock, batch

    def compute_value(self, day: int, slot: int, values: Values) -> Array:
        is_slot = self.clock.kind == "slot"
        value = np.full((1, 1), slot) if is_slot else self.batch.get_participant_day(day)
        return self.clock.standardise(value)


class Dosage(Derivation):
    """A discounted count of messages: x = decay * x + max(previous action, other message)."""

    kind: Literal["dosage"]
    decay: float = Field(gt=0, lt=1)
    other_message: str | None = None
    initial: float = Field(default=0.0, ge=0)

    @property
    def sources(self) -> list[str]:
        return [ACTION, self.other_message] if self.other_message else [ACTION]

    def start(self, batch: Batch, variables: Variables) -> Tracker:
        return _DosageTracker(self, batch, variables)


class _DosageTracker(Tracker):
    def __init__(self, dosage: Dosage, batch: Batch, variables: Variables) -> None:
        self.dosage, self.batch = dosage, batch
        self.other_message = dosage.other_message and variables.resolve(dosage.other_message)
        self.last_entry_day, self.is_multi_arm = max(batch.entry, default=0), batch.arms > 2
        self.level = self.previous_level = np.full((1, 1), dosage.initial)
        self.previous_action: Array = np.zeros((1, 1))

    def compute_value(self, day: int, slot: int, values: Values) -> Array:
        message = self.previous_action
        if self.other_message:
            message = np.fmax(message, values[self.other_message])
        self.level = self.dosage.decay * self.previous_level + message
        if day <= self.last_entry_day:
            is_before_entry = self.batch.get_participant_day(day) < 1
            self.level = np.where(is_before_entry, self.dosage.initial, self.level)
        return self.dosage.standardise(self.level)

    def record(self, step: Step) -> None:
        self.previous_level = self.level
        self.previous_action = (
            compute_treatment_indicator(step.action) if self.is_multi_arm else step.action
        )


class RunningMean(Derivation):
    """The discounted mean of the last `window` observed values of the variable `of`.

    The value of age k, with k = 0 for the newest, has a weight proportional to ``discount ** k``.
    Until the window is full the mean is unweighted, and with no values it is 0. The last `delay`
    decisions are excluded. With `daily`, the mean at the first slot holds all day. A daily variable
    counts once per day, at the last slot.
    """

    kind: Literal["running-mean"]
    of: str
    window: int = Field(ge=1, le=1000)
    discount: float = Field(default=1.0, gt=0, le=1)
    delay: int = Field(default=0, ge=0, le=1000)
    daily: bool = False

    @property
    def sources(self) -> list[str]:
        return [self.of]

    def get_max_delay_days(self, slot_count: int) -> int:
        return 1 + self.delay // slot_count

    def start(self, batch: Batch, variables: Variables) -> Tracker:
        return _RunningMeanTracker(self, batch, variables)


class _RunningMeanTracker(Tracker):
    def __init__(self, mean: RunningMean, batch: Batch, variables: Variables) -> None:
        self.mean, self.slot_count, self.source = mean, batch.slots, variables.resolve(mean.of)
        self.is_per_slot = variables[mean.of].phase.is_per_slot
        self.is_action = self.source == variables.action
        self.can_be_late = self.source in (variables.outcome, NET_REWARD)
        # A time is a decision's 1-based number across days; 0 marks an empty window entry.
        self.pending: list[tuple[int, Array]] = []
        self.window = np.zeros((mean.window, *batch.shape))
        self.times = np.zeros((mean.window, batch.shape[0], 1), np.int32)
        weights = mean.discount ** np.arange(mean.window)
        self.weights_by_age = weights / weights.sum()

    def compute_value(self, day: int, slot: int, values: Values) -> Array:
        if slot == 1 or not self.mean.daily:
            max_time = (day - 1) * self.slot_count + slot - 1 - self.mean.delay
            for time, value in self.pending:
                if time <= max_time:
                    self._insert_value(time, value)
            self.pending = [item for item in self.pending if item[0] > max_time]
            ages, filled_mask = (-self.times).argsort(axis=0).argsort(axis=0), self.times > 0
            equal_weight = 1 / np.maximum(filled_mask.sum(axis=0), 1)
            weights = np.where(filled_mask.all(axis=0), self.weights_by_age[ages], equal_weight)
            self.value = self.mean.standardise(np.einsum("wpr,wpr->pr", weights, self.window))
        return self.value

    def record(self, step: Step) -> None:
        if self.is_per_slot:
            value = (
                compute_treatment_indicator(step.action)
                if self.is_action
                else step.values[self.source]
            )
            self._add_pending(step.day, step.slot, value, step.present)

    def end_day(self, day: Day, late_steps: Sequence[Step]) -> None:
        if not self.is_per_slot:
            value, present = day.get_value(Node(self.source)), compute_any_present_mask(day.steps)
            self._add_pending(day.number, self.slot_count, value, present)
        for late_day in sorted({step.day for step in late_steps}) if self.can_be_late else ():
            steps = [step for step in late_steps if step.day == late_day]
            for step in steps if self.is_per_slot else steps[-1:]:
                present = step.present if self.is_per_slot else compute_any_present_mask(steps)
                self._add_pending(late_day, step.slot, step.values[self.source], present)

    def reset_rows(self, row_mask: Mask) -> None:
        self.window[:, row_mask], self.times[:, row_mask] = 0, 0

    def _add_pending(self, day: int, slot: int, value: Array, present: Array) -> None:
        observed = value if present.all() else np.where(present, value, np.nan)
        self.pending.append(((day - 1) * self.slot_count + slot, observed))

    def _insert_value(self, time: int, value: Array) -> None:
        """Replace the window's oldest entry by `value`, except where `value` is NaN or older."""
        value = np.broadcast_to(value, self.window.shape[1:])
        is_observed = ~np.isnan(value)
        # A participant's runs share one column of times until their missing values differ.
        if self.times.shape[2] == 1 and (is_observed != is_observed[:, :1]).any():
            self.times = self.times.repeat(is_observed.shape[1], axis=2)
        times = self.times.reshape(len(self.times), -1)
        columns = np.flatnonzero(
            is_observed[:, : self.times.shape[2]].ravel() & (times.min(axis=0) < time)
        )
        oldest = times.argmin(axis=0)[columns]
        times[oldest, columns] = time
        window = self.window.reshape(*times.shape, -1)
        window[oldest, columns] = value.reshape(window.shape[1:])[columns]


class Lag(Derivation):
    """A variable's value on an earlier day. Before day 1 it is missing, or 0 for the action."""

    node: Node

    @property
    def sources(self) -> list[str]:
        return [self.node.name]

    def get_max_delay_days(self, slot_count: int) -> int:
        return self.node.lag

    def start(self, batch: Batch, variables: Variables) -> Tracker:
        return _LagTracker(self.node, variables)


class _LagTracker(Tracker):
    def __init__(self, node: Node, variables: Variables) -> None:
        self.node, self.phase = node, variables[node.name].phase
        self.can_be_late = node.name in (variables.outcome, NET_REWARD)
        initial = np.zeros((1, 1)) if self.phase is Phase.ACTION else _MISSING
        # One list per day, yesterday first, with a value for each slot.
        self.history = deque([[initial] * variables.slot_count for _ in range(node.lag)], node.lag)

    def compute_value(self, day: int, slot: int, values: Values) -> Array:
        return self.history[-1][(self.node.slot or slot) - 1]

    def end_day(self, day: Day, late_steps: Sequence[Step]) -> None:
        name, is_night = self.node.name, self.phase is Phase.NIGHT
        today = [(day.night if is_night else step.values).get(name, _MISSING) for step in day.steps]
        self.history.appendleft(
            [*map(compute_treatment_indicator, today)] if self.phase is Phase.ACTION else today
        )
        for step in late_steps if self.can_be_late else ():
            if day.number - step.day < self.node.lag:
                values = self.history[day.number - step.day]
                for index in range(len(values)) if is_night else [step.slot - 1]:
                    values[index] = np.where(step.present, step.values[name], values[index])


class LastObserved(Derivation):
    """A variable's last observed value before this decision, for carry-forward imputation."""

    variable_name: str

    def start(self, batch: Batch, variables: Variables) -> Tracker:
        return _LastObservedTracker(self.variable_name)


class _LastObservedTracker(Tracker):
    def __init__(self, name: str) -> None:
        self.name, self.value = name, _MISSING

    def compute_value(self, day: int, slot: int, values: Values) -> Array:
        return self.value

    def record(self, step: Step) -> None:
        self.value = fill_missing(step.values[self.name], self.value)

    def reset_rows(self, row_mask: Mask) -> None:
        self.value = np.where(row_mask[:, None], np.nan, self.value)


def fill_missing(value: Array | None, default: Array | float) -> Array:
    """Return `value` with NaN replaced by the broadcast `default`, or `default` if it is None."""
    if value is None:
        return np.asarray(default)
    is_missing = np.isnan(value)
    return np.where(is_missing, default, value) if np.count_nonzero(is_missing) else value

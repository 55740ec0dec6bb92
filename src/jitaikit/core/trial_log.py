"""A trial's log as arrays, read from a table or recorded from a simulation."""

import datetime
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from jitaikit.core.contracts import Batch, Day
from jitaikit.core.model.arms import DEFAULT_ARM_LABELS, add_zero_reference, select_active_arms
from jitaikit.utils.arrays import Array, Mask

# Key of the algorithm's logged forecasts in `TrialLog.values`.
FORECAST = "*forecast"
# Keys of `TrialLog.incidents`, which are also settings of a study file's `[columns]`.
FALLBACK, POLICY, LEARNED_FROM = "fallback", "policy", "learned_from"
POLICY_LAG = "nights_behind"


@dataclass(frozen=True)
class TrialLog:
    """A trial's decision points, in arrays of shape (participant days, slots, participants).

    A day after a participant's `day_counts` is out of study. A gap is a slot in study that is not
    `present`. An unavailable slot is present but not `available`. A missing value is NaN in a
    present slot. Where a slot is not present, the action is 0 and the probability and values are
    NaN.

    Attributes
    ----------
    participants : tuple of str
        Participant ids.
    day_counts : ndarray of int, shape (participants,)
        Number of days that each participant is in the study.
    present, available : ndarray of bool
        Whether a decision point took place, and whether treatment was also allowed.
    action : ndarray
        Index of the arm taken; 0 is the reference.
    probability : ndarray or None
        Probability of treatment; None if the log has none. With more than two arms it has a leading
        arm axis, and is NaN for the arms not taken if the log omits them.
    values : mapping of str to ndarray
        The other variables, by name.
    entry_days : ndarray of int, shape (participants,), or None
        Calendar days from the trial's first day to each participant's; None without dates.
    first_date : datetime.date or None
        Date of the trial's first day.
    excluded_row_counts : mapping of str to int
        Number of rows excluded while reading, by reason.
    incidents : mapping of str to ndarray
        Those of the incident columns that the log has: the flags `FALLBACK` and `LEARNED_FROM`, the
        version number `POLICY`, and `POLICY_LAG` in nights.
    arms : tuple of str
        Arm labels, the reference first.
    """

    participants: tuple[str, ...]
    day_counts: Array
    present: Mask
    available: Mask
    action: Array
    probability: Array | None
    values: Mapping[str, Array]
    entry_days: Array | None = None
    first_date: datetime.date | None = None
    excluded_row_counts: Mapping[str, int] = field(default_factory=dict)
    incidents: Mapping[str, Array] = field(default_factory=dict)
    arms: tuple[str, ...] = DEFAULT_ARM_LABELS

    @property
    def is_multi_arm(self) -> bool:
        return len(self.arms) > 2

    @property
    def taken_action_probability(self) -> Array:
        """The probability of the arm that was taken, shaped as `action`."""
        assert self.probability is not None
        if not self.is_multi_arm:
            return np.where(self.action == 1, self.probability, 1 - self.probability)
        return np.take_along_axis(self.probability, self.action.astype(int)[None], 0)[0]

    def to_two_arm_log(self, arm: int) -> Self:
        """Restrict the log to `arm` and the reference.

        Decisions that took another arm become unavailable, and the probability is conditional on
        the two arms: p[arm] / (p[arm] + p[0]).
        """
        if not self.is_multi_arm:
            return self
        probability, action = self.probability, 1.0 * (self.action == arm)
        if probability is not None:
            probability = probability[arm] / np.maximum(probability[arm] + probability[0], 1e-300)
        available = self.available & (action + (self.action == 0) > 0)
        arms = self.arms[0], self.arms[arm]
        return replace(self, available=available, action=action, probability=probability, arms=arms)

    def to_two_arm_logs(self) -> list[Self]:
        return [self.to_two_arm_log(arm) for arm in range(1, len(self.arms))]

    @property
    def forecast(self) -> Array:
        """The algorithm's logged forecasts, shaped as `probability`, and NaN if not logged."""
        names, missing = get_forecast_names(len(self.arms)), np.full(self.action.shape, np.nan)
        forecasts = [self.values.get(name, missing) for name in names]
        return add_zero_reference(np.array(forecasts)) if self.is_multi_arm else forecasts[0]

    @property
    def day_count(self) -> int:
        return self.present.shape[0]

    @property
    def slot_count(self) -> int:
        return self.present.shape[1]

    @property
    def fallback_mask(self) -> Mask:
        return np.broadcast_to(self.incidents.get(FALLBACK, 0) == 1, self.present.shape)

    @property
    def has_randomisation_probabilities(self) -> bool:
        """Whether at least half of the available decisions have a probability inside (0, 1).

        A learner whose own random draw determines the action logs only 0 and 1.
        """
        probability = (
            np.zeros(1)
            if self.probability is None
            else self.taken_action_probability[self.available]
        )
        return bool(((probability > 0) & (probability < 1)).mean() >= 0.5)

    def compute_centred_action(self, arm: int = 1) -> Array:
        """Compute A - p + mean(p), shaped as `action`, or A itself if p is unknown.

        A is the indicator of `arm`, p is its probability, and the mean is over each slot's
        available decisions. A regression on the result is not confounded by variables that affect
        both p and the outcome.
        """
        action = 1.0 * (self.action == arm)
        if self.probability is None or not self.has_randomisation_probabilities:
            return action
        probability = np.where(
            self.available, select_active_arms(self.probability, len(self.arms))[arm - 1], 0
        )
        if np.isnan(probability).any():
            return action
        available_count = np.maximum(self.available.sum(axis=(0, 2), keepdims=True), 1)
        mean = probability.sum(axis=(0, 2), keepdims=True) / available_count
        return action - (probability - mean).round(12) * self.available

    def format_date(self, day_index: int) -> str:
        """Format a 0-based day of the trial as a date or, without dates, as a day number."""
        if self.first_date:
            return str(self.first_date + datetime.timedelta(int(day_index)))
        return f"day {day_index + 1}" + " of the trial" * (self.entry_days is not None)

    def get_daily_values(self, name: str) -> Array:
        """Return a daily variable, which may be logged at any slot, as (days, 1, participants)."""
        return np.fmax.reduce(self.values[name], axis=1, keepdims=True)

    def select_participants(self, participant_indices: Sequence[int]) -> Self:
        """Return the log of a subset of participants, truncated to their largest day count."""
        indices = list(participant_indices)
        subset = np.s_[: self.day_counts[indices].max(), :, indices]
        return replace(
            self,
            participants=tuple(self.participants[index] for index in indices),
            day_counts=self.day_counts[indices],
            present=self.present[subset],
            available=self.available[subset],
            action=self.action[subset],
            probability=None if self.probability is None else self.probability[..., *subset],
            values={name: values[subset] for name, values in self.values.items()},
            entry_days=None if self.entry_days is None else self.entry_days[indices],
            incidents={name: values[subset] for name, values in self.incidents.items()},
        )

    def build_batch(self, runs: range, use_calendar: bool) -> Batch:
        """Build a batch of all participants, on the trial's calendar or all entering on day 1."""
        batch = Batch(
            self.participants, runs, self.day_count, self.slot_count, start_dates=self.start_dates
        )
        if use_calendar and self.entry_days is not None:
            batch = replace(
                batch,
                days=int((self.entry_days + self.day_counts).max()),
                entry=tuple(self.entry_days.tolist()),
                first_weekday=self.first_date.weekday() if self.first_date else None,
            )
        if LEARNED_FROM in self.incidents:
            learned_mask = align_to_clock_days(self.incidents[LEARNED_FROM] != 0, batch, True)
            batch = replace(batch, learned_from=learned_mask)
        return batch

    @property
    def start_dates(self) -> tuple[datetime.date, ...]:
        if self.first_date is None or self.entry_days is None:
            return ()
        return tuple(
            self.first_date + datetime.timedelta(days) for days in self.entry_days.tolist()
        )


def get_forecast_names(arm_count: int, prefix: str = FORECAST) -> list[str]:
    """Return the name of each active arm's forecast."""
    return [prefix] if arm_count == 2 else [f"{prefix}_{arm}" for arm in range(1, arm_count)]


def record_trial_logs(
    days: Iterable[Day],
    batch: Batch,
    names: Collection[str],
    arms: tuple[str, ...] = DEFAULT_ARM_LABELS,
) -> list[TrialLog]:
    """Record one log per run of a simulation.

    Each log holds the variables in `names` and the algorithm's forecasts. A night's values are
    repeated at every slot of their day.
    """
    columns: dict[str, Array] = {}
    for day in days:
        for slot_index, step in enumerate(day.steps):
            observed = {**step.values, **day.night}
            row = {name: observed[name] for name in names if name in observed}
            forecasts = select_active_arms(step.decision.advantage, len(arms))
            row |= zip(get_forecast_names(len(arms)), forecasts, strict=True)
            for name in ("present", "available", "action"):
                row[f"step {name}"] = getattr(step, name)
            probabilities = step.probability if len(arms) > 2 else [step.probability]
            for arm, probability in enumerate(probabilities):
                row[f"step probability {arm}"] = probability
            for name, value in row.items():
                if name not in columns:
                    columns[name] = np.full((batch.days, batch.slots, *batch.shape), np.nan)
                columns[name][day.number - 1, slot_index] = value
    present = align_to_participant_days(columns["step present"] == 1, batch, False)
    day_count = int(np.flatnonzero(present.any(axis=(1, 2, 3))).max(initial=0)) + 1
    columns = {
        name: align_to_participant_days(values, batch, np.nan, day_count)
        for name, values in columns.items()
    }
    return [
        _build_run_log({name: values[..., run] for name, values in columns.items()}, batch, arms)
        for run in range(len(batch.runs))
    ]


def _build_run_log(columns: dict[str, Array], batch: Batch, arms: tuple[str, ...]) -> TrialLog:
    """Build a log from one run's `columns`, each of shape (days, slots, participants)."""
    present = columns.pop("step present") == 1
    day_counts = (present.any(axis=1) * np.arange(1, len(present) + 1)[:, None]).max(axis=0)
    present = present[: day_counts.max()]
    values = {
        name: np.where(present, column[: day_counts.max()], np.nan)
        for name, column in columns.items()
    }
    by_arm = [values.pop(name) for name in list(values) if name.startswith("step probability")]
    return TrialLog(
        batch.participants,
        day_counts,
        present,
        available=values.pop("step available") == 1,
        action=np.nan_to_num(values.pop("step action")),
        probability=np.array(by_arm) if len(arms) > 2 else by_arm[0],
        values=values,
        entry_days=np.array(batch.entry) if batch.entry else None,
        arms=arms,
    )


def align_to_participant_days(
    values: Array, batch: Batch, fill_value: float, day_count: int | None = None
) -> Array:
    """Shift `values` so that index 0 of the first axis is each participant's day 1.

    `values` has shape (clock days, slots, participants, ...). The result has at most `day_count`
    days, and is padded with `fill_value`.
    """
    if not any(batch.entry):
        return values[:day_count]
    aligned = np.full_like(values[:day_count], fill_value)
    for index, entry_day in enumerate(batch.entry):
        since_entry = values[entry_day:, :, index][: len(aligned)]
        aligned[: len(since_entry), :, index] = since_entry
    return aligned


def align_to_clock_days(values: Array, batch: Batch, fill_value: float) -> Array:
    """Invert `align_to_participant_days`, giving shape (clock days, slots, batch rows)."""
    if not any(batch.entry):
        return values
    aligned = np.full((batch.days, *values.shape[1:]), fill_value, dtype=values.dtype)
    for index, entry_day in enumerate(batch.entry):
        day_count = min(len(values), batch.days - entry_day)
        aligned[entry_day : entry_day + day_count, :, index] = values[:day_count, :, index]
    return batch.to_batch_rows(aligned)

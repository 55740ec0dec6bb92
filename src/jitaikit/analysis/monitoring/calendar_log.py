"""A trial's log aligned to its calendar, shared by the monitor's checks."""

import numpy as np

from jitaikit.core.trial_log import align_to_clock_days
from jitaikit.trial.randomisation import compute_randomised_mask
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array, Mask


class CalendarLog:
    """Arrays of a log indexed by calendar day or, if the log has no dates, by participant day.

    Attributes
    ----------
    present, available : ndarray of bool, shape (days, slots, participants)
        The log's masks.
    is_randomised : ndarray of bool, shape (days, slots, participants)
        Available decisions at which every arm was possible; all available ones if the log has no
        probabilities.
    any_present, any_available : ndarray of bool, shape (days, participants)
        Whether any slot of the day is present, or available.
    fallback_counts : ndarray of int, shape (days, participants)
        Number of available decisions that used the fallback probability.
    participant_day : ndarray of int, shape (days, participants)
        Day number, with 1 on the participant's entry day.
    is_past_baseline : ndarray of bool, shape (days, participants)
        Days after the participant's first `baseline_days`.
    is_under_intervention : ndarray of bool, shape (days, participants)
        Days after the baseline, up to the participant's last day.
    """

    def __init__(self, trial: Trial) -> None:
        log = trial.log
        self.trial, self.log, self.settings = trial, log, trial.study.monitor
        self.batch = log.build_batch(range(1), use_calendar=True)
        self.present = self.align_to_calendar(log.present)
        self.available = self.align_to_calendar(log.available)
        self.is_randomised = self.align_to_calendar(
            log.available if log.probability is None else compute_randomised_mask(log)
        )
        self.any_present: Mask = self.present.max(axis=1)
        self.any_available: Mask = self.available.max(axis=1)
        self.fallback_counts = self.align_to_calendar(log.fallback_mask & log.available).sum(axis=1)
        self.participant_day = (
            np.arange(1, self.batch.days + 1)[:, None] - self.batch.days_before_entry.T
        )
        self.is_past_baseline = self.participant_day > self.settings.baseline_days
        self.is_under_intervention = self.is_past_baseline & (
            self.participant_day <= log.day_counts
        )

    def align_to_calendar(self, values: Array, fill_value: float = 0) -> Array:
        """Shift `values`, broadcast to (participant days, slots, participants), to the calendar."""
        return align_to_clock_days(
            np.broadcast_to(values, self.log.present.shape), self.batch, fill_value
        )

    def get_day_mask(self, decision_mask: Mask) -> Mask:
        """Return the calendar days that have an available decision in `decision_mask`.

        The input has shape (participant days, slots, participants), and the result has shape
        (days, participants).
        """
        return self.align_to_calendar(decision_mask & self.log.available).max(axis=1)

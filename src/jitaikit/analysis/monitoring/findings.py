"""Aggregation of flagged participant days into findings."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import numpy as np
from scipy.special import bdtrc

from jitaikit.utils.arrays import Array, Mask

SeverityLevel = Literal["red", "yellow", "green"]
SEVERITY_LEVELS = get_args(SeverityLevel)
# A trial-wide finding needs this many flagged participants, and this fraction of those eligible.
_MIN_PARTICIPANT_COUNT, _MIN_VIOLATION_FRACTION, _MIN_ANOMALY_FRACTION = 3, 0.5, 0.9
# An event with a higher base rate is normal for the trial, and is not reported as an anomaly.
_MAX_BASE_RATE = 0.5
# Thresholds on the p-value of an anomaly at the base rate.
_TRIAL_RED_ALPHA, _TRIAL_YELLOW_ALPHA, _PARTICIPANT_YELLOW_ALPHA = 1e-8, 1e-4, 3e-3
_HISTORY_DAYS = 14


class Finding(NamedTuple):
    """A problem that a check detected over an interval of days.

    Attributes
    ----------
    level : {"red", "yellow", "green"}
        Severity, after Trella et al. (2024).
    check : str
        Name of the check.
    participant_index : int or None
        Index into the log's participants; None for a trial-wide finding.
    first_day, last_day : int
        Inclusive bounds of the interval, as calendar days counted from 0.
    detail : str
        Description for the report.
    """

    level: SeverityLevel
    check: str
    participant_index: int | None
    first_day: int
    last_day: int
    detail: str


def _iter_intervals(day_mask: Mask, skip_mask: Mask) -> Iterator[Array]:
    """Yield the day indices of each run of True in `day_mask`.

    Both masks have shape (days,). A day in `skip_mask` neither ends a run nor belongs to it.
    """
    days = np.flatnonzero(~skip_mask)
    for start, stop in np.flatnonzero(np.diff(day_mask[days], prepend=0, append=0)).reshape(-1, 2):
        yield days[start:stop]


def iter_participant_intervals(
    is_flagged: Mask, is_eligible: Mask, min_days: int = 1
) -> Iterator[tuple[int, Array]]:
    """Yield the participant index and day indices of each run of at least `min_days` flagged days.

    Both masks have shape (days, participants). Ineligible days are skipped.
    """
    for index in np.flatnonzero(is_flagged.sum(axis=0) >= min_days).tolist():
        for days in _iter_intervals(is_flagged[:, index], ~is_eligible[:, index]):
            if len(days) >= min_days:
                yield index, days


def find_violation_intervals(
    check: str,
    detail: str,
    is_flagged: Mask,
    is_eligible: Mask,
    level: SeverityLevel,
    min_days: int = 1,
) -> Iterator[Finding]:
    """Yield a finding for each interval of an event that should never occur.

    An interval is trial-wide if it affects at least three, and at least half, of the eligible
    participants. A participant's interval is omitted if it lies within trial-wide ones.

    Parameters
    ----------
    check : str
        Name of the check.
    detail : str
        Description of the event, without a full stop.
    is_flagged : ndarray of bool, shape (days, participants)
        Where the event occurred.
    is_eligible : ndarray of bool, shape (days, participants)
        Where the check applies. Other days are skipped.
    level : {"red", "yellow", "green"}
        Severity of the findings.
    min_days : int, default 1
        Minimum length of an interval for a single participant.
    """
    is_flagged = is_flagged & is_eligible
    is_trial_wide = is_flagged.sum(axis=1) >= np.maximum(
        _MIN_PARTICIPANT_COUNT, _MIN_VIOLATION_FRACTION * is_eligible.sum(axis=1)
    )
    for days in _iter_intervals(is_trial_wide, ~is_eligible.max(axis=1)):
        participant_count = is_flagged[days].any(axis=0).sum()
        text = f"{detail}, for {participant_count:,} participants."
        yield Finding(level, check, None, days[0], days[-1], text)
    for index, days in iter_participant_intervals(is_flagged, is_eligible, min_days):
        if not is_trial_wide[days].all():
            yield Finding(level, check, index, days[0], days[-1], f"{detail}.")


def find_anomalous_intervals(
    check: str, detail: str, is_flagged: Mask, is_eligible: Mask, min_days: int
) -> Iterator[Finding]:
    """Yield a finding for each improbable interval of an occasional event, such as a missing value.

    An interval that affects at least three, and at least 90%, of the eligible participants gets a
    one-sided binomial test against the smoothed base rate of the previous 14 eligible days. On the
    remaining days, a participant's interval of n days has the p-value ``r ** n``, where r is the
    smoothed rate of all other participant days.

    Parameters
    ----------
    check : str
        Name of the check.
    detail : str
        Description of the event, without a full stop.
    is_flagged : ndarray of bool, shape (days, participants)
        Where the event occurred.
    is_eligible : ndarray of bool, shape (days, participants)
        Where the check applies. Other days are skipped.
    min_days : int
        Minimum length of an interval for a single participant.
    """
    is_flagged, is_trial_wide = is_flagged & is_eligible, np.zeros(len(is_flagged), bool)
    counts, totals = is_flagged.sum(axis=1), is_eligible.sum(axis=1)
    min_counts = np.maximum(_MIN_PARTICIPANT_COUNT, _MIN_ANOMALY_FRACTION * totals)
    for days in _iter_intervals(counts >= min_counts, totals == 0):
        history = np.flatnonzero(totals[: days[0]])[-_HISTORY_DAYS:]
        base_rate = (counts[history].sum() + 2) / (totals[history].sum() + 4)
        if len(history) and base_rate <= _MAX_BASE_RATE:
            p_value = bdtrc(counts[days].sum() - 1, totals[days].sum(), base_rate)
            if p_value < _TRIAL_YELLOW_ALPHA:
                is_trial_wide[days] = True
                level: SeverityLevel = "red" if p_value < _TRIAL_RED_ALPHA else "yellow"
                text = f"{detail}, for nearly everybody. Before, it was {base_rate:.0%} of days."
                yield Finding(level, check, None, days[0], days[-1], text)
    is_flagged = is_flagged & ~is_trial_wide[:, None]
    is_eligible = is_eligible & ~is_trial_wide[:, None]
    flagged_count, eligible_count = is_flagged.sum(), is_eligible.sum()
    for index, days in iter_participant_intervals(is_flagged, is_eligible, min_days):
        rate = (flagged_count - len(days) + 1) / (eligible_count - len(days) + 2)
        if rate <= _MAX_BASE_RATE and rate ** len(days) < _PARTICIPANT_YELLOW_ALPHA:
            yield Finding("yellow", check, index, days[0], days[-1], f"{detail}.")

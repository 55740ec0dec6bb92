"""Diagnosis of mismatches between a replay and its log.

Where possible, a hypothesis is tested by replaying under it. Masks and errors have the log's shape,
(days, slots, participants).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import xlogy

from jitaikit.algorithms.thompson.algorithm import Thompson
from jitaikit.core.contracts import Batch
from jitaikit.core.trial_log import align_to_clock_days, align_to_participant_days
from jitaikit.errors import InputError
from jitaikit.study.algorithm import resolve_algorithm
from jitaikit.study.sections import Change
from jitaikit.trial.replay import (
    Replay,
    compute_checked_mask,
    compute_max_probability_error,
    compute_replay_errors,
)
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array, Mask

# A cause must account for this fraction of the mismatches that are still unexplained.
_MIN_EXPLAINED_FRACTION = 0.3
_MAX_MISSED_UPDATES = 7
# Mismatches that begin within this fraction of the decisions count as present from the start. It
# also bounds the mismatches before an onset, and the new mismatches that a hypothesis may cause.
_NEGLIGIBLE_FRACTION = 0.1


class MismatchCause(NamedTuple):
    """A likely cause of replay mismatches, and the decisions that it explains."""

    kind: Literal["fallback", "missed update", "changed setting", "wrong setting"]
    decision_mask: Mask
    # The fallback probability.
    probability: float | None = None
    # When a setting changed, as the `day` or `date` of a [[changes]] entry.
    onset: dict[str, Any] | None = None
    # Algorithm settings with which the replay reproduces the decisions, if any were found.
    settings: dict[str, Any] | None = None


def diagnose_mismatches(trial: Trial, replay: Replay) -> list[MismatchCause]:
    """Attribute a replay's mismatches to likely causes, each mismatch to at most one."""
    search, causes = _CauseSearch(trial, replay), []
    finders: Sequence[Callable[[], MismatchCause | None]]
    # Probabilities of 0 and 1 would agree with any hypothesis half of the time.
    if (
        trial.algorithm.draws_own
        and np.isin(search.logged[..., replay.mismatch_mask], (0, 1)).mean() > 0.5
    ):
        finders = [search.find_other_setting]
    elif trial.log.is_multi_arm:
        finders = search.find_missed_updates, search.find_other_setting
    else:
        finders = (
            search.find_other_bounds,
            search.find_fallback,
            search.find_missed_updates,
            search.find_other_setting,
        )
    for find_cause in finders:
        if search.is_unexplained.any() and (cause := find_cause()):
            is_explained = cause.decision_mask & search.is_unexplained
            if is_explained.sum() >= _MIN_EXPLAINED_FRACTION * search.is_unexplained.sum():
                causes.append(cause._replace(decision_mask=is_explained))
                search.is_unexplained = search.is_unexplained & ~is_explained
    return causes


def has_learning_stopped(
    trial: Trial, mismatch_mask: Mask, errors: Array, onset_mask: Mask
) -> bool:
    """Test whether freezing the policy removes most of the replay `errors` in `mismatch_mask`.

    Learning is stopped from the first day in `onset_mask`: each participant's own first day, or
    else the earliest in the trial.
    """
    if not mismatch_mask.any():
        return False
    log, batch = trial.log, trial.build_batch(range(1))
    calendar = log.build_batch(range(1), use_calendar=True)
    calendar_mask = align_to_clock_days(onset_mask, calendar, False)
    day_mask = calendar_mask.any(axis=1)
    first_days = np.where(day_mask.any(axis=0), day_mask.argmax(axis=0), calendar.days)
    day_indices = np.arange(calendar.days)[:, None, None]
    for onset in first_days, first_days.min():
        is_early = np.broadcast_to(day_indices < onset - 1, calendar_mask.shape)
        is_learned = (
            align_to_participant_days(is_early, calendar, False, log.day_count)
            & trial.learned_from_mask
        )
        frozen_batch = replace(batch, learned_from=align_to_clock_days(is_learned, batch, True))
        try:
            frozen_errors = compute_replay_errors(trial, frozen_batch)
        except InputError:
            return False
        if (frozen_errors < errors / 10)[mismatch_mask].mean() > 0.8:
            return True
    return False


class _ChangePoint(NamedTuple):
    # Each decision's 0-based participant day or calendar day, and the first after the change.
    clock: Array
    first_day: int
    # Of a binomial model with one mismatch rate before the change and another after it.
    log_likelihood: float
    # Fraction of the mismatches that precede the change.
    earlier_fraction: float


class _CauseSearch:
    """The hypotheses about a replay's mismatches, and the mismatches that remain unexplained."""

    def __init__(self, trial: Trial, replay: Replay) -> None:
        log, self.trial, self.replay = trial.log, trial, replay
        assert log.probability is not None and replay.log.probability is not None
        self.logged = log.probability
        errors = compute_max_probability_error(log.probability, replay.log.probability)
        self.is_checked = compute_checked_mask(log, replay.log)
        self.is_unexplained = (
            np.zeros_like(self.is_checked)
            if replay.check.has_derived_feature_mismatch
            else replay.mismatch_mask
        )
        # A hypothesis must fit as closely as the matching decisions do, to exclude a spurious fit.
        matching_errors = errors[self.is_checked & ~replay.mismatch_mask]
        median_error = np.quantile(np.append(matching_errors, 0), 0.5)
        probabilities = self.logged[..., self.is_checked]
        is_rounded = np.allclose(probabilities, probabilities.round(2), equal_nan=True)
        rounding_error = 0.005 if is_rounded else 0
        self.tolerance = min(max(5 * median_error, rounding_error) + 1e-4, replay.check.tolerance)
        self.day_index = np.broadcast_to(np.arange(log.day_count)[:, None, None], log.present.shape)

    def _compute_match_mask(self, trial: Trial, batch: Batch | None = None) -> Mask:
        return compute_replay_errors(trial, batch) <= self.tolerance

    def _find_onset(self) -> tuple[dict[str, Any] | None, Mask]:
        """Find when the mismatches begin (None if at the start), and the decisions from then on."""
        log, batch = self.trial.log, self.trial.build_batch(range(1))
        clocks = [self.day_index]
        if log.first_date and log.entry_days is not None:
            clocks.insert(0, self.day_index + log.entry_days)
        best = max(map(self._fit_change_point, clocks), key=lambda point: point.log_likelihood)
        onset_mask = best.clock >= best.first_day
        # Most settings have no effect before the first update.
        is_updated = np.broadcast_to(
            self.trial.compute_scheduled_nights()[:, None, None] > 0,
            (batch.days, *log.present.shape[1:]),
        )
        is_updated = align_to_participant_days(is_updated, batch, False, log.day_count)
        earlier_count = (self.is_checked & ~onset_mask & is_updated).sum()
        if (
            earlier_count < _NEGLIGIBLE_FRACTION * self.is_checked.sum()
            or best.earlier_fraction > _NEGLIGIBLE_FRACTION
        ):
            return None, self.is_checked
        if best.clock is self.day_index:
            return {"day": best.first_day + 1}, onset_mask
        return {"date": log.format_date(best.first_day)}, onset_mask

    def _fit_change_point(self, clock: Array) -> _ChangePoint:
        """Find the maximum-likelihood day on `clock` at which the mismatch rate increases."""
        mismatch_counts, checked_counts = (
            np.bincount(clock[self.is_checked], mask[self.is_checked])
            for mask in (self.is_unexplained, self.is_checked)
        )
        mismatches_after, checked_after = (
            np.cumsum(counts[::-1])[::-1] for counts in (mismatch_counts, checked_counts)
        )
        mismatches_before = mismatches_after[0] - mismatches_after
        checked_before = checked_after[0] - checked_after
        log_likelihood = _compute_log_likelihood(mismatches_before, checked_before)
        log_likelihood += _compute_log_likelihood(mismatches_after, checked_after)
        is_increase = mismatches_after * checked_before >= mismatches_before * checked_after
        day = int(np.where(is_increase & (mismatch_counts > 0), log_likelihood, -np.inf).argmax())
        earlier_fraction = mismatches_before[day] / mismatches_after[0]
        return _ChangePoint(clock, day, log_likelihood[day], earlier_fraction)

    def find_other_bounds(self) -> MismatchCause | None:
        """Replay with the clipping bounds or epsilon that the logged probabilities imply."""
        study = self.trial.study
        if not isinstance(sampler := self.trial.algorithm.settings_by_period[-1], Thompson):
            return None
        detected_onset, onset_mask = self._find_onset()
        is_after_warm_up = self.day_index >= sampler.warm_up.days
        probabilities = self.logged[self.is_checked & onset_mask & is_after_warm_up].round(4)
        if not len(probabilities) or not np.ptp(probabilities):
            return None
        low, high = float(probabilities.min()), float(probabilities.max())
        settings: dict[str, Any] = {"clip": [low, high]}
        if sampler.allocation.kind == "epsilon-greedy":
            settings = {"epsilon": round(2 * min(low, 1 - high), 4)}
        elif sampler.allocation.kind != "plain":
            # The log does not identify a bound that was never reached.
            is_reached = [(probabilities == bound).sum() > 1 for bound in (low, high)]
            bounds = np.where(is_reached, (low, high), sampler.probability_bounds)
            settings = {"clip": bounds.tolist()}
        for onset in (None, detected_onset) if detected_onset else (None,):
            try:
                if onset:
                    changes = (*study.changes, Change(**onset, algorithm=settings))
                    candidate = resolve_algorithm(None, study.replace_settings(changes=changes))
                else:
                    candidate = resolve_algorithm(None, study, settings)
            except InputError:
                continue
            is_match = self._compute_match_mask(replace(self.trial, algorithm=candidate))
            new_mismatch_count = (self.is_checked & ~self.replay.mismatch_mask & ~is_match).sum()
            if new_mismatch_count < _NEGLIGIBLE_FRACTION * (is_match & self.is_unexplained).sum():
                return MismatchCause(
                    "changed setting" if onset else "wrong setting",
                    is_match,
                    onset=onset,
                    settings=settings,
                )
        return None

    def find_missed_updates(self) -> MismatchCause | None:
        """Replay with successively older policies, until one explains no further mismatch."""
        # An algorithm that ignores the schedule cannot be replayed with an older policy.
        if not self.trial.algorithm.follows_schedule:
            return None
        is_stale, batch = np.zeros_like(self.is_unexplained), self.trial.build_batch(range(1))
        for missed_count in range(1, _MAX_MISSED_UPDATES + 1):
            nights = self.trial.compute_scheduled_nights(missed_count)[:, None, None]
            nights = np.broadcast_to(nights, (len(nights), *self.is_unexplained.shape[1:]))
            is_match = self._compute_match_mask(self.trial, replace(batch, policy_nights=nights))
            if not (is_match & self.is_unexplained & ~is_stale).any():
                break
            is_stale |= is_match
        return MismatchCause("missed update", is_stale)

    def find_fallback(self) -> MismatchCause | None:
        """Test whether the most frequent unexplained probability is a fallback value."""
        values, counts = np.unique(self.logged[self.is_unexplained].round(6), return_counts=True)
        mode = float(values[counts.argmax()])
        # A bound, or a value with more than three decimals, more likely comes from the algorithm.
        bounds = self.trial.algorithm.settings_by_period[-1].probability_bounds
        if (np.isclose(mode, bounds).any() and 0 < mode < 1) or mode != round(mode, 3):
            return None
        is_mode = self.logged.round(6) == mode
        # On the first two days it may be the prior's probability, if the first update was missed.
        if not (self.is_unexplained & is_mode)[2:].any():
            return None
        return MismatchCause("fallback", is_mode, mode)

    def find_other_setting(self) -> MismatchCause | None:
        """Attribute mismatches that persist after their onset to an unidentified setting."""
        onset, onset_mask = self._find_onset()
        days = np.unique(self.day_index[self.is_checked & onset_mask])
        if self.replay.mismatch_mask[days[len(days) // 2 :]].any(axis=(1, 2)).mean() < 0.5:
            return None
        return MismatchCause(
            "changed setting" if onset else "wrong setting", onset_mask, onset=onset
        )


def _compute_log_likelihood(k: Array, n: Array) -> Array:
    """Compute k log(p) + (n - k) log(1 - p) elementwise, for k events in n trials and p = k / n."""
    p = k / np.maximum(n, 1)
    return xlogy(k, p) + xlogy(n - k, 1 - p)

"""Trial-level and participant-level resampling tests, from observed and null scores."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from jitaikit.analysis.audit.options import StatisticName
from jitaikit.analysis.audit.record import QuestionDraws
from jitaikit.analysis.audit.scores import Scores
from jitaikit.stats.p_values import (
    TIE_TOLERANCE,
    TailProbability,
    compute_rank_p_values,
    compute_upper_tail,
    is_component_sufficient,
)
from jitaikit.study.study import Study
from jitaikit.utils.arrays import Array, Mask

SIDES = ("both", "high", "low")


def is_interesting(score: Array, delta: float, side: str = "both") -> Mask:
    """Return where `score` is at least `delta` from 0.5 in the direction of `side`."""
    distance = {"both": np.abs, "high": np.positive, "low": np.negative}[side](score - 0.5)
    return distance >= delta - TIE_TOLERANCE


def _standardise_values(values: Array) -> Array:
    """Standardise along the last axis. Constant values give 0."""
    centred = values - values.mean(axis=-1, keepdims=True)
    return centred / np.maximum(values.std(axis=-1, keepdims=True), TIE_TOLERANCE)


def _stack_scores(observed: Scores, null: Scores) -> Scores:
    return Scores(*map(np.column_stack, zip(observed, null, strict=True)))


@dataclass(frozen=True)
class ResamplingTestResult:
    """The resampling test of one question at given thresholds.

    On an axis of runs or trials, index 0 is the observed trial and the rest are the resamples.
    The two differ only with a bootstrap, whose null trials draw participants with replacement.

    Attributes
    ----------
    draws : QuestionDraws
        Observed and null scores.
    day_counts : ndarray, shape (participants,)
        Each participant's number of days in the study.
    delta : float
        A participant is interesting if their score is at least `delta` from 0.5.
    gamma : float
        A participant is eligible if at least ``1 - gamma`` of their days are good days.
    """

    draws: QuestionDraws
    day_counts: Array
    delta: float
    gamma: float

    @classmethod
    def from_study(cls, draws: QuestionDraws, day_counts: Array, study: Study) -> Self:
        """Build the test at the thresholds in the [audit] section of `study`."""
        return cls(draws, day_counts, study.audit.delta, study.audit.gamma)

    @cached_property
    def good_day_fraction(self) -> Array:
        return self.draws.observed.good_day_counts / np.maximum(self.day_counts, 1)

    @cached_property
    def is_eligible(self) -> Mask:
        return self._has_enough_good_days(self.draws.observed, self.day_counts)

    def _has_enough_good_days(self, scores: Scores, day_counts: Array) -> Mask:
        fraction = scores.good_day_counts / np.maximum(day_counts, 1)
        return (fraction >= 1 - self.gamma - TIE_TOLERANCE) & (scores.good_day_counts > 0)

    @cached_property
    def _participant_indices(self) -> Array:
        """The participant in each row of each trial, shape (participants, trials or 1)."""
        observed = np.arange(len(self.day_counts))[:, None]
        bootstrapped = self.draws.bootstrap_indices
        return observed if bootstrapped is None else np.hstack([observed, bootstrapped])

    @cached_property
    def _run_scores(self) -> Scores:
        """Each participant's observed and resampled scores, shape (participants, runs)."""
        return _stack_scores(self.draws.observed, self.draws.null)

    @cached_property
    def _trial_scores(self) -> Scores:
        """The scores of `_participant_indices`, shape (participants, trials)."""
        if self.draws.bootstrapped is None:
            return self._run_scores
        return _stack_scores(self.draws.observed, self.draws.bootstrapped)

    @cached_property
    def _is_eligible_by_trial(self) -> Mask:
        """Eligibility in each trial, which varies for a feature such as dosage."""
        day_counts = self.day_counts[self._participant_indices]
        return self._has_enough_good_days(self._trial_scores, day_counts)

    @cached_property
    def is_eligible_by_run(self) -> Mask:
        """Each participant's eligibility in each run, shape (participants, runs)."""
        return self._has_enough_good_days(self._run_scores, self.day_counts[:, None])

    def count_interesting(self, side: str) -> Array:
        """Count the eligible participants who are interesting on `side`, in each trial."""
        interesting_mask = is_interesting(self._trial_scores.score, self.delta, side)
        return (interesting_mask & self._is_eligible_by_trial).sum(axis=0)

    @cached_property
    def shift_and_spread(self) -> tuple[Array, Array]:
        """The shift and spread statistics, each of shape (trials,).

        Let z_i be eligible participant i's mean forecast, standardised over their runs, and let
        std standardise over trials. Then shift = std(sum_i z_i) detects a pattern that
        participants share, and spread = std(cbrt(sum_i z_i^2)) detects patterns that differ
        between them. The observed trial is standardised with the null trials, so that all are
        treated symmetrically. The shift is NaN for a between-participant question.
        """
        forecasts = np.ma.array(self._run_scores.mean_forecast, mask=~self.is_eligible_by_run)
        mean = forecasts.mean(axis=1).filled(0)[self._participant_indices]
        sd = forecasts.std(axis=1).filled(0)[self._participant_indices]
        mask = self._is_eligible_by_trial & (sd > TIE_TOLERANCE)
        z = np.where(mask, self._trial_scores.mean_forecast - mean, 0) / (sd + TIE_TOLERANCE)
        # A sum of squares is skewed, and its cube root is nearly normal (Wilson and Hilferty 1931).
        spread_z = _standardise_values(np.cbrt((z**2).sum(axis=0)))
        if self.draws.is_between_participants:
            return np.nan * spread_z, spread_z
        return _standardise_values(z.sum(axis=0)), spread_z

    def compute_statistic(self, statistic_name: StatisticName) -> Array:
        """Compute each trial's test statistic. Large values are evidence against the null.

        "forecast" is max(|shift|, spread). "count" is -log10 of the smallest p-value of the
        three sides' counts of interesting participants.
        """
        if statistic_name == "count":
            p_values = [compute_rank_p_values(self.count_interesting(side)) for side in SIDES]
            return -np.log10(np.min(p_values, axis=0))
        shift_z, spread_z = self.shift_and_spread
        return np.fmax(np.abs(shift_z), spread_z)

    def run_trial_test(self, statistic_name: StatisticName) -> TailProbability:
        """Compare the observed trial's statistic with those of the null trials."""
        statistic = self.compute_statistic(statistic_name)
        return compute_upper_tail(statistic[0], statistic[1:])

    def find_dominant_side(self, statistic_name: StatisticName, level: float) -> str:
        """Return the side that explains a rejection at `level`, or "both" if neither does alone."""
        if self.draws.is_between_participants:
            return "both"
        if statistic_name == "count":

            def compute_p_value(side: str) -> float:
                counts = self.count_interesting(side)
                return float(compute_upper_tail(counts[0], counts[1:]).p_value)

            return min(SIDES, key=compute_p_value)
        # A large shift also inflates the spread, so test whether the shift alone is sufficient.
        shift, null = self.shift_and_spread[0][0], self.compute_statistic(statistic_name)[1:]
        shift_p_value = float(compute_upper_tail(abs(shift), null).p_value)
        trial_p_value = float(self.run_trial_test(statistic_name).p_value)
        if not is_component_sufficient(shift_p_value, trial_p_value, level):
            return "both"
        return "high" if shift > 0 else "low"

    def run_participant_tests(self) -> TailProbability:
        """Test each participant's |score - 0.5| against the resamples in which they are eligible.

        The results are NaN for participants who are ineligible in the observed trial.
        """
        distance = np.where(self.is_eligible_by_run, np.abs(self._run_scores.score - 0.5), np.nan)
        tail = compute_upper_tail(distance[:, 0], distance[:, 1:])
        return TailProbability(*(np.where(self.is_eligible, values, np.nan) for values in tail))

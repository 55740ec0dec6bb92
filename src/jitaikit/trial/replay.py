"""Replay of an algorithm on its log, to check that it reproduces the logged probabilities.

Masks and errors have the log's shape, (days, slots, participants).
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from jitaikit.core.contracts import Batch
from jitaikit.core.derivations import fill_missing
from jitaikit.core.model.arms import build_arm_probabilities
from jitaikit.core.streams import StreamLabels
from jitaikit.core.trial_log import FALLBACK, TrialLog, get_forecast_names
from jitaikit.study.algorithm import UNKNOWN_ALGORITHM_NAME, StudyAlgorithm
from jitaikit.trial.trial import Trial, with_derived_values
from jitaikit.utils.arrays import Array, Mask

# Absolute tolerance on a probability. It allows for a different numerical solver (0.005) and for
# rounded features and rewards.
TOLERANCE = 0.015
# If a log's probabilities are rounded to two decimals, its other columns probably are too.
COARSE_TOLERANCE = 0.03
# With fewer distinct probabilities than this, they are the algorithm's exact levels, not rounded.
_MIN_ROUNDED_LEVEL_COUNT = 10
# Minimum number of decisions at a fixed level for comparing it with the logged value.
_MIN_LEVEL_DECISION_COUNT = 10


class ReplayMismatch(NamedTuple):
    """A decision whose logged probability the replay does not reproduce.

    Attributes
    ----------
    participant : str
        Participant id.
    day, slot : int
        Participant day and decision slot, both starting at 1.
    logged, replayed : float
        The two probabilities. With more than two arms, those of the arm with the largest error.
    """

    participant: str
    day: int
    slot: int
    logged: float
    replayed: float


@dataclass(frozen=True)
class ReplayCheck:
    """The agreement between logged and replayed probabilities.

    Only available decisions that are not declared as fallbacks are compared.

    Attributes
    ----------
    status : {"matches", "departs", "no probabilities", "no seed", "no algorithm"}
        Whether every compared probability was reproduced. The last three mean that none was
        compared: no decision has both probabilities, the algorithm makes random draws whose seed
        is unknown, or the study has no algorithm.
    checked : int
        Number of decisions with both a logged and a replayed probability.
    unchecked_count : int
        Number of decisions that lack either; 0 if none was compared.
    departures : int
        Number of decisions whose error exceeds `tolerance`, or at which a level that the settings
        fix, such as a clipping bound, differs from the log by more than rounding.
    mean_error, largest_error : float
        Mean and maximum absolute error in probability over the checked decisions. With more than
        two arms, a decision's error is the maximum over the arms.
    first_mismatch : ReplayMismatch or None
        The earliest departure, by date if the log has dates.
    has_derived_feature_mismatch : bool
        Whether the replay departs only when derived features are recomputed instead of read from
        the log.
    tolerance : float
        Absolute tolerance: 0.015, or 0.03 if the probabilities are rounded to two decimals.
    """

    status: Literal["matches", "departs", "no probabilities", "no seed", "no algorithm"]
    checked: int = 0
    unchecked_count: int = 0
    departures: int = 0
    mean_error: float = 0.0
    largest_error: float = 0.0
    first_mismatch: ReplayMismatch | None = None
    has_derived_feature_mismatch: bool = False
    tolerance: float = TOLERANCE


class Replay(NamedTuple):
    """A replayed log and its comparison with the original."""

    # Holds the algorithm's probabilities and forecasts, and the derived features.
    log: TrialLog
    check: ReplayCheck
    # The stream labels and the run that determined any random draws of the algorithm.
    seed_labels: StreamLabels = (0,)
    runs: range = range(1)
    mismatch_mask: Mask = np.False_  # type: ignore[assignment]

    @property
    def advantage(self) -> Array:
        return self.log.forecast


def should_use_logged_forecasts(algorithm: StudyAlgorithm) -> bool:
    """Test whether the forecasts depend on draws with an unknown seed, so cannot be replayed."""
    return algorithm.draws_own and algorithm.study.audit.algorithm_seed is None


def replay_trial(trial: Trial) -> Replay:
    """Replay the algorithm on the log, and compare its probabilities with the logged ones."""
    log = trial.log
    is_unknown = trial.algorithm.settings.name == UNKNOWN_ALGORITHM_NAME
    if is_unknown or should_use_logged_forecasts(trial.algorithm):
        missing = np.full(log.action.shape, np.nan)
        forecasts = {
            name: log.values.get(name, missing) for name in get_forecast_names(len(log.arms))
        }
        values = {**with_derived_values(log, trial.study).values, **forecasts}
        check = ReplayCheck("no algorithm" if is_unknown else "no seed")
        return Replay(replace(log, probability=None, values=values), check)
    replayed_log = _replay_log(trial)
    check, mismatch_mask = _compare_logs(log, replayed_log)
    if check.checked and log.values.keys() & trial.variables.derivations.keys():
        # Resampling recomputes the derived features, so their declarations must be checked too.
        recomputed_log = _replay_log(trial.drop_derived_values())
        combined_check, combined_mask = _compare_logs(log, recomputed_log, mismatch_mask)
        if combined_check.departures > check.departures:
            check = replace(combined_check, has_derived_feature_mismatch=not check.departures)
            mismatch_mask = combined_mask
    return Replay(replayed_log, check, _get_seed_labels(trial), mismatch_mask=mismatch_mask)


def _get_seed_labels(trial: Trial) -> tuple[int]:
    return (trial.study.audit.algorithm_seed or 0,)


def _replay_log(trial: Trial, batch: Batch | None = None) -> TrialLog:
    """Record a replay. Where an input is missing, the probability is the fallback's, or NaN."""
    probability = trial.study.fallback_probability
    fallback = (
        np.nan if probability is None else build_arm_probabilities(probability, len(trial.log.arms))
    )
    _, days = trial.start_replay(_get_seed_labels(trial), batch)
    replayed_days = (
        day._replace(
            steps=[
                step._replace(probability=fill_missing(step.decision.probability, fallback))
                for step in day.steps
            ]
        )
        for day in days
    )
    return trial.record_logs(replayed_days)[0]


def compute_replay_errors(trial: Trial, batch: Batch | None = None) -> Array:
    """Compute each decision's absolute error in probability, for a replay on `batch`."""
    logged, replayed = trial.log.probability, _replay_log(trial, batch).probability
    assert logged is not None and replayed is not None
    return compute_max_probability_error(logged, replayed)


def mark_mismatches_as_fallbacks(trial: Trial, replay: Replay) -> Trial:
    """Return the trial with the replay's mismatches added to the log's fallbacks."""
    if not replay.mismatch_mask.any():
        return trial
    is_fallback = trial.log.fallback_mask | replay.mismatch_mask
    incidents = {**trial.log.incidents, FALLBACK: 1.0 * is_fallback}
    return replace(trial, log=replace(trial.log, incidents=incidents))


def _is_rounded(values: Array, decimals: int) -> Mask:
    return np.abs(values - values.round(decimals)) < 1e-6


def _find_mismatches(logged: Array, replayed: Array) -> tuple[Mask, float]:
    """Compare two 1-D arrays of probabilities, and return the mismatch mask and the tolerance.

    Rounded features cannot move a level that the settings fix, such as a bound or epsilon / 2, so
    such a level must match to the log's last decimal.
    """
    has_two_decimals = _is_rounded(logged, 2).all()
    is_coarse = has_two_decimals and len(np.unique(logged.round(2))) >= _MIN_ROUNDED_LEVEL_COUNT
    tolerance = COARSE_TOLERANCE if is_coarse else TOLERANCE
    is_mismatch = np.abs(logged - replayed) > tolerance
    rounding_error = 0.00501 if has_two_decimals else 0.00051
    is_fixed = _is_rounded(replayed, 4) & (np.abs(replayed - 0.5) > 1e-6)
    levels, level_counts = np.unique(replayed[is_fixed].round(4), return_counts=True)
    for level in levels[level_counts >= max(_MIN_LEVEL_DECISION_COUNT, len(logged) / 100)]:
        level_mask = is_fixed & (replayed.round(4) == level)
        values, counts = np.unique(logged[level_mask].round(6), return_counts=True)
        for value in values[counts >= max(_MIN_LEVEL_DECISION_COUNT, level_mask.sum() / 4)]:
            if abs(value - level) > rounding_error and _is_rounded(value, 3):
                is_mismatch |= level_mask & (logged.round(6) == value)
    return is_mismatch, tolerance


def compute_max_probability_error(logged: Array, replayed: Array) -> Array:
    """Compute each decision's largest absolute error over the arms whose probability is not NaN.

    The inputs have shape ([arms,] days, slots, participants).
    """
    errors = np.abs(logged - replayed)
    return np.fmax.reduce(errors, axis=0) if errors.ndim > 3 else errors


def fill_arm_probabilities(log: TrialLog, replay: Replay) -> TrialLog:
    """Impute the probabilities of the arms not taken, where a multi-arm log omits them.

    They divide the remaining probability in proportion to the replay's, or equally without one.
    """
    if not log.is_multi_arm or log.probability is None:
        return log
    replayed = np.ones(1) if replay.log.probability is None else replay.log.probability
    weights = np.isnan(log.probability) * np.nan_to_num(replayed, nan=1).clip(1e-12)
    scale = (1 - np.nansum(log.probability, axis=0)).clip(0) / weights.sum(axis=0).clip(1e-300)
    return replace(log, probability=fill_missing(log.probability, weights * scale))


def compute_checked_mask(log: TrialLog, replayed_log: TrialLog) -> Mask:
    """Mark the available, non-fallback decisions with a logged and a replayed probability."""
    if log.probability is None or replayed_log.probability is None:
        return np.zeros_like(log.available)
    errors = compute_max_probability_error(log.probability, replayed_log.probability)
    return log.available & ~log.fallback_mask & ~np.isnan(errors)


def _compare_logs(
    log: TrialLog, replayed_log: TrialLog, initial_mask: Mask | bool = False
) -> tuple[ReplayCheck, Mask]:
    """Return the check and the mismatch mask. Decisions in `initial_mask` count as mismatches."""
    mismatch_mask = np.zeros_like(log.available) | initial_mask
    if not (is_checked := compute_checked_mask(log, replayed_log)).any():
        return ReplayCheck("no probabilities"), mismatch_mask
    assert log.probability is not None and replayed_log.probability is not None
    errors = compute_max_probability_error(log.probability, replayed_log.probability)
    # A leading arm axis, of length 1 with two arms.
    logged, replayed = (
        p.reshape(-1, *is_checked.shape) for p in (log.probability, replayed_log.probability)
    )
    is_mismatch, is_compared = np.zeros(logged.shape, bool), is_checked & ~np.isnan(logged)
    is_mismatch[is_compared], tolerance = _find_mismatches(
        logged[is_compared], replayed[is_compared]
    )
    mismatch_mask |= is_mismatch.any(axis=0)
    day, slot, participant_index = np.nonzero(mismatch_mask)
    first_mismatch = None
    if len(day):
        date = day if log.entry_days is None else day + log.entry_days[participant_index]
        earliest = np.lexsort((participant_index, slot, date))[0]
        index = day[earliest], slot[earliest], participant_index[earliest]
        arm_index = np.nan_to_num(np.abs(logged - replayed)[:, *index]).argmax()
        first_mismatch = ReplayMismatch(
            participant=log.participants[participant_index[earliest]],
            day=int(day[earliest]) + 1,
            slot=int(slot[earliest]) + 1,
            logged=float(logged[arm_index, *index]),
            replayed=float(replayed[arm_index, *index]),
        )
    check = ReplayCheck(
        "departs" if first_mismatch else "matches",
        checked=int(is_checked.sum()),
        unchecked_count=int((log.available & ~log.fallback_mask & ~is_checked).sum()),
        departures=len(day),
        mean_error=float(errors[is_checked].mean()),
        largest_error=float(errors[is_checked].max()),
        first_mismatch=first_mismatch,
        tolerance=tolerance,
    )
    return check, mismatch_mask

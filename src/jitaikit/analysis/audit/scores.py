"""Scores of personalisation in participants' forecasts (Ghosh et al. 2024: 1, 3, appendix B)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jitaikit.algorithms.custom.user_errors import wrap_user_errors
from jitaikit.analysis.audit.forecasts import Forecasts
from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array, Mask

# Smaller differences between forecasts are rounding error, and count as ties.
_FORECAST_TOLERANCE = 1e-10


class Trajectory(NamedTuple):
    """One participant's available decisions in one run: the argument of a custom score function.

    The decisions are in time order, and those without a forecast are omitted. A function passed as
    `score` to `audit` is called for each participant who has such decisions, in the observed trial
    and in each resample. It must return a finite number, preferably between 0 and 1, with 0.5 for
    no pattern.

    Attributes
    ----------
    day : ndarray of int, shape (decisions,)
        The participant's day in the study, starting at 1.
    forecast : ndarray, shape (decisions,)
        The algorithm's forecast of the advantage of the question's arm over the reference. For the
        question "participant", the mean of all participants on that day is subtracted.
    group : ndarray of shape (decisions,), or None
        The question's 0/1 indicator, NaN where a feature is missing. None for the questions
        "overall" and "participant".
    """

    day: Array
    forecast: Array
    group: Array | None


ScoreFunction = Callable[[Trajectory], float]


class Scores(NamedTuple):
    """Participants' scores for one question.

    Each array has the shape (participants, runs), or (participants,) for the observed trial.

    Attributes
    ----------
    score : ndarray
        Fraction of comparisons that favour treatment, or z = 1. It is 0.5 if all are ties.
    mean_forecast : ndarray
        Mean of the same comparisons, in the forecast's units. Each is weighted by the square of
        its day number, because later forecasts reflect more learning.
    good_day_counts : ndarray of int
        Number of days with enough available decisions, after an update that used new data.
    """

    score: Array
    mean_forecast: Array
    good_day_counts: Array


def compute_scores(
    forecasts: Forecasts, update_mask: Mask, method: str | ScoreFunction = "smoothed"
) -> Scores:
    """Score each participant's forecasts in each run.

    From comparisons c_j on days d_j, score = mean(c_j > 0) and
    mean_forecast = sum(d_j^2 c_j) / sum(d_j^2).

    Parameters
    ----------
    forecasts : Forecasts
        Arrays of shape (days, slots, participants, runs or 1).
    update_mask : ndarray of bool, shape (days, participants)
        Whether the last scheduled update used new data, which a good day requires.
    method : {"smoothed", "plain"} or callable, default "smoothed"
        "smoothed" makes one comparison per good day: the day's mean forecast or, for a feature,
        the difference between the groups' means in a three-day window. "plain" makes one per
        decision. A callable's value is both the score and the mean forecast.

    Returns
    -------
    Scores
        Arrays of shape (participants, runs or 1).
    """
    advantage, mask, group = forecasts.advantage, forecasts.available, forecasts.group
    if (is_missing := np.isnan(advantage)).any():
        advantage, mask = np.where(is_missing, 0.0, advantage), mask & ~is_missing
    # The paper requires two decisions (per group), which is impossible with one slot a day.
    min_count = min(2, advantage.shape[1])
    if group is None:
        total, count = _sum_by_day(advantage, mask)
        comparisons = total / np.maximum(count, 1)
        is_good_day = (count >= min_count) & update_mask[..., None]
    else:
        high_sum, high_count = map(_sum_over_window, _sum_by_day(advantage, mask & (group == 1)))
        low_sum, low_count = map(_sum_over_window, _sum_by_day(advantage, mask & (group == 0)))
        comparisons = high_sum / np.maximum(high_count, 1) - low_sum / np.maximum(low_count, 1)
        has_update = _sum_over_window(update_mask[..., None])
        is_good_day = (high_count >= min_count) & (low_count >= min_count) & has_update
    good_day_counts = np.broadcast_to(is_good_day.sum(axis=0), advantage.shape[2:])
    if callable(method):
        scores = _compute_custom_scores(method, advantage, mask, group)
        return Scores(scores, scores, good_day_counts)
    if method == "smoothed":
        comparisons, mask = comparisons[:, None], is_good_day[:, None]
    else:
        comparisons = advantage if forecasts.contrast is None else np.nan_to_num(forecasts.contrast)
    return Scores(*_summarise_comparisons(comparisons, mask), good_day_counts)


def _sum_by_day(advantage: Array, mask: Mask) -> tuple[Array, Array]:
    """Return the sum and count of the forecasts in `mask`, shape (days, participants, runs)."""
    return np.einsum("dspr,dspr->dpr", advantage, mask.astype(float)), mask.sum(axis=1)


def _sum_over_window(daily_values: Array) -> Array:
    """Sum over a centred three-day window on the first axis. For booleans this is logical OR."""
    sums = daily_values.copy()
    sums[1:] += daily_values[:-1]
    sums[:-1] += daily_values[1:]
    return sums


def _summarise_comparisons(comparisons: Array, mask: Mask) -> tuple[Array, Array]:
    """Reduce (days, slots, participants, runs) comparisons to scores and weighted means."""
    positive_count = ((comparisons > _FORECAST_TOLERANCE) & mask).sum(axis=(0, 1))
    fraction = positive_count / np.maximum(mask.sum(axis=(0, 1)), 1)
    weights = mask * np.arange(1.0, len(mask) + 1)[:, None, None, None] ** 2
    weighted_sum = np.einsum("dspr,dspr->pr", comparisons, weights)
    mean = weighted_sum / np.maximum(weights.sum(axis=(0, 1)), 1)
    has_non_tie = ((np.abs(comparisons) > _FORECAST_TOLERANCE) & mask).any(axis=(0, 1))
    return np.where(has_non_tie, fraction, 0.5), mean


def _compute_custom_scores(
    score_function: ScoreFunction, advantage: Array, mask: Mask, group: Array | None
) -> Array:
    """Score each trajectory, shape (participants, runs). An empty trajectory scores 0.5."""
    mask = np.broadcast_to(mask, advantage.shape)
    group = None if group is None else np.broadcast_to(group, advantage.shape)
    scores = np.full(advantage.shape[2:], 0.5)
    for participant_index, run_index in np.ndindex(scores.shape):
        index = (*np.nonzero(mask[..., participant_index, run_index]), participant_index, run_index)
        if len(index[0]):
            trajectory = Trajectory(
                index[0] + 1, advantage[index], None if group is None else group[index]
            )
            with wrap_user_errors("Your score"):
                scores[participant_index, run_index] = score_function(trajectory)
    if not np.isfinite(scores).all():
        raise InputError(
            "Your `score` function returned NaN or infinity. Return 0.5 where it is undefined."
        )
    return scores

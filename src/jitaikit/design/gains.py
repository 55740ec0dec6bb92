"""Gains over never treating, from the totals of rollouts with common random numbers."""

from collections.abc import Mapping, Sequence, Set
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import gammaln, stdtrit

from jitaikit.design.rollouts import RolloutTotals
from jitaikit.utils.arrays import Array

# Sums of the same rewards in a different order can differ by this much.
_TOLERANCE = 1e-9


def compute_standard_error(values: Array) -> float:
    """Compute the standard error of the mean of a 1-D array; NaN for a single value."""
    return float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else np.nan


def _compute_participant_se(gains: Array, is_pooled: bool) -> float:
    """Compute the standard error of the mean gain, with participants as the sample.

    `gains` has shape (participants, repeats). Under a pooled algorithm, all participants share a
    random effect of the repeat, which the variance between them omits. Its variance component is
    estimated by two-way analysis of variance, truncated at 0 and added.
    """
    se, (participant_count, repeat_count) = compute_standard_error(gains.mean(axis=1)), gains.shape
    if not is_pooled or min(participant_count, repeat_count) < 2:
        return se
    residuals = gains - gains.mean(axis=0) - gains.mean(axis=1, keepdims=True) + gains.mean()
    df = (participant_count - 1) * (repeat_count - 1)
    residual_variance = (residuals**2).sum() / (df * gains.size)
    repeat_variance = max(compute_standard_error(gains.mean(axis=0)) ** 2 - residual_variance, 0)
    return float(np.sqrt(se**2 + repeat_variance))


class _Intervals(NamedTuple):
    # The field names are table columns.
    low_repeats: float
    high_repeats: float
    low_participants: float
    high_participants: float


def _compute_intervals(gains: Array, is_pooled: bool) -> _Intervals:
    """Compute 95% t intervals for the mean, with each axis of `gains` in turn as the sample."""
    mean, (participant_count, repeat_count) = gains.mean(), gains.shape
    repeat_margin = stdtrit(repeat_count - 1, 0.975) * compute_standard_error(gains.mean(axis=0))
    participant_margin = stdtrit(participant_count - 1, 0.975) * _compute_participant_se(
        gains, is_pooled
    )
    return _Intervals(
        low_repeats=mean - repeat_margin,
        high_repeats=mean + repeat_margin,
        low_participants=mean - participant_margin,
        high_participants=mean + participant_margin,
    )


def compute_standardised_effect(reward: Array, baseline_reward: Array) -> float:
    """Compute the mean over participants of ``mean(reward - baseline) / sd(baseline)``.

    Hedges' correction removes the upward bias of the reciprocal of a sample standard deviation.
    Participants whose baseline does not vary are excluded; the result is NaN if none remains.

    Parameters
    ----------
    reward, baseline_reward : ndarray, shape (participants, repeats)
        Total reward under the best policy, and without treatment.
    """
    sd, df = baseline_reward.std(axis=1, ddof=1), baseline_reward.shape[1] - 1
    hedges_factor = np.exp(gammaln(df / 2) - gammaln((df - 1) / 2)) / np.sqrt(df / 2)
    is_varying = sd > _TOLERANCE
    gains = (reward - baseline_reward).mean(axis=1)
    return (
        float(hedges_factor * (gains[is_varying] / sd[is_varying]).mean())
        if is_varying.any()
        else np.nan
    )


def build_gain_tables(
    totals_by_name: Mapping[str, RolloutTotals],
    baseline: RolloutTotals,
    participants: Sequence[str],
    pooled_names: Set[str] = frozenset(),
) -> dict[str, pd.DataFrame]:
    """Build one variant's tables of each algorithm's gain over `baseline`, which never treats."""
    gains = {name: totals.reward - baseline.reward for name, totals in totals_by_name.items()}
    summary: list[dict[str, Any]] = []
    by_day, by_participant = [], []
    for name, totals in totals_by_name.items():
        gain, participant_means = gains[name], gains[name].mean(axis=1)
        summary.append(
            {
                "algorithm": name,
                "gain": gain.mean(),
                "se": compute_standard_error(gain.mean(axis=0)),
                "se_participants": _compute_participant_se(gain, name in pooled_names),
                **_compute_intervals(gain, name in pooled_names)._asdict(),
                "send_rate": totals.treatment_counts.sum() / max(totals.available_counts.sum(), 1),
                "harmed_share": (participant_means < -_TOLERANCE).mean(),
                "participants": len(participants),
                "repeats": gain.shape[1],
            }
        )
        cumulative = (totals.daily_reward - baseline.daily_reward).cumsum(axis=0)
        low, high = np.quantile(cumulative, [0.025, 0.975], axis=1)
        days = np.arange(1, len(cumulative) + 1)
        by_day.append(
            {
                "algorithm": name,
                "day": days,
                "gain": cumulative.mean(axis=1),
                "low": low,
                "high": high,
            }
        )
        by_participant.append(
            {
                "algorithm": name,
                "participant": participants,
                "gain": participant_means,
                "se": [compute_standard_error(row) for row in gain],
                "send_rate": totals.treatment_counts / np.maximum(totals.available_counts, 1),
            }
        )
    return {
        "gains": pd.DataFrame(summary),
        "by_day": pd.concat(map(pd.DataFrame, by_day)),
        "participants": pd.concat(map(pd.DataFrame, by_participant)),
        "differences": _tabulate_differences(gains, pooled_names),
    }


def _tabulate_differences(gains: Mapping[str, Array], pooled_names: Set[str]) -> pd.DataFrame:
    """Tabulate the paired difference in gain for each ordered pair of algorithms."""
    rows = []
    for name, other in permutations(gains, 2):
        differences = gains[name] - gains[other]
        positive_fraction = (differences.mean(axis=1) > _TOLERANCE).mean()
        intervals = _compute_intervals(differences, name in pooled_names or other in pooled_names)
        rows.append([name, other, differences.mean(), *intervals, positive_fraction])
    columns = ["algorithm", "versus", "difference", *_Intervals._fields, "ahead_share"]
    return pd.DataFrame(rows, columns=columns)

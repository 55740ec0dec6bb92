"""Monte Carlo p-values, and their adjustment for multiplicity."""

from typing import NamedTuple

import numpy as np

from jitaikit.utils.arrays import Array

# Scores are fractions and often tie, so 0.9 - 0.5 must compare as at least 0.4 despite rounding.
TIE_TOLERANCE = 1e-9
# A verdict is "beyond chance" at or below this p-value.
SIGNIFICANCE_LEVEL = 0.05


class TailProbability(NamedTuple):
    """A Monte Carlo tail probability, where k of B resamples are at least the observed value.

    Attributes
    ----------
    fraction : ndarray
        k / B, or NaN if B = 0.
    p_value : ndarray
        (k + 1) / (B + 1), which is never 0 (Phipson and Smyth 2010).
    mc_error : ndarray
        Monte Carlo standard error of `p_value`, or NaN if B = 0.
    """

    fraction: Array
    p_value: Array
    mc_error: Array


def compute_upper_tail(observed: Array, null_draws: Array) -> TailProbability:
    """Compute the upper tail probability of `observed` under the null distribution.

    `null_draws` has shape (*observed.shape, resample_count). Its NaN entries are excluded.
    """
    resample_count = (~np.isnan(null_draws)).sum(axis=-1)
    tail_count = (null_draws >= np.asarray(observed)[..., None] - TIE_TOLERANCE).sum(axis=-1)
    p_value = (tail_count + 1) / (resample_count + 1)
    resample_count = np.where(resample_count, resample_count, np.nan)
    return TailProbability(
        tail_count / resample_count, p_value, np.sqrt(p_value * (1 - p_value) / resample_count)
    )


def compute_rank_p_values(values: Array) -> Array:
    """Compute, for each entry of 1-D `values`, the fraction of entries at least as large."""
    return 1 - np.searchsorted(np.sort(values), values - TIE_TOLERANCE) / len(values)


def adjust_p_values_holm(p_values: Array) -> Array:
    """Adjust p-values to control the family-wise error rate (Holm 1979).

    Of m sorted p-values, the i-th becomes the maximum of (m - j + 1) p_(j) over j <= i, capped at
    1. `p_values` and the result are 1-D. NaN entries do not count as tests, and stay NaN.
    """
    order = np.argsort(p_values)[: (~np.isnan(p_values)).sum()]  # argsort puts NaN last.
    adjusted = np.full(len(p_values), np.nan)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)


def adjust_p_values_benjamini_hochberg(p_values: Array) -> Array:
    """Adjust p-values to control the false discovery rate (Benjamini and Hochberg 1995).

    Of m sorted p-values, the i-th becomes the minimum of m p_(j) / j over j >= i. `p_values` and
    the result are 1-D. NaN entries do not count as tests, and stay NaN.
    """
    order = np.argsort(p_values)[: (~np.isnan(p_values)).sum()][::-1]
    adjusted = np.full(len(p_values), np.nan)
    scaled = p_values[order] * (len(order) / np.arange(len(order), 0, -1))
    adjusted[order] = np.minimum.accumulate(scaled)
    return adjusted


def is_component_sufficient(
    component_p_value: float, combined_p_value: float, significance_level: float
) -> bool:
    """Return whether one component of a statistic alone supports the combined test's conclusion."""
    return bool(component_p_value <= max(combined_p_value, significance_level))

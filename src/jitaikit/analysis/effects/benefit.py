"""The benefit of adapting, and its between-participant and within-participant components.

The benefit is the mean over decisions of (p - mean p) * effect, where p is the treatment
probability. With several arms it is summed over the active arms. Under an adaptive algorithm, both
the trial's and a participant's mean p depend on the noise in earlier outcomes, which would bias a
plug-in estimate. Each is corrected for here; docs/methods.md has the equations.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from jitaikit.analysis.effects.positivity import compute_positivity_mask
from jitaikit.analysis.effects.signals import (
    EffectSignals,
    compute_group_means,
    find_informative_decisions,
)
from jitaikit.core.model.arms import select_active_arms
from jitaikit.core.trial_log import TrialLog
from jitaikit.stats.martingales import compute_wls_residuals
from jitaikit.stats.sequential_regression import compute_discounted_past_sums
from jitaikit.study.study import Study
from jitaikit.trial.term_tables import build_term_table
from jitaikit.utils.arrays import Array, Mask

# "who" is the between-participant component, and "when" is the remainder.
BENEFIT_COMPONENTS = "total", "who", "when"
# For a participant's recent mean p: the daily discount, and the weight of the trial's mean in it.
_DISCOUNT, _PRIOR_DECISION_COUNT = 0.9, 3
_WINDOW_DAYS, _TREND_DEGREE, _TOLERANCE = 7, 3, 1e-9


class Benefit(NamedTuple):
    """The estimated benefit of adapting, per decision and in the outcome's units.

    Attributes
    ----------
    estimates, standard_errors : list of float
        One entry for each of `BENEFIT_COMPONENTS`.
    decision_count : int
        Number of decisions analysed.
    mean_probability : float
        Mean probability of any active arm at those decisions.
    outcome : str
        Description of the outcome.
    """

    estimates: list[float]
    standard_errors: list[float]
    decision_count: int
    mean_probability: float
    outcome: str

    def to_frame(self) -> pd.DataFrame:
        """Tabulate the components with their normal 95% confidence intervals."""
        table = pd.DataFrame(
            {"part": BENEFIT_COMPONENTS, "estimate": self.estimates, "se": self.standard_errors}
        )
        margin = ndtri(0.975) * table["se"]
        return table.assign(low=table["estimate"] - margin, high=table["estimate"] + margin)


def estimate_adaptation_benefit(log: TrialLog, study: Study) -> Benefit | None:
    """Estimate the benefit of adapting from a `log` that includes every derived variable.

    Returns None if the probabilities are absent or constant, or the log has too little data.
    """
    arm_logs, probabilities = log.to_two_arm_logs(), log.probability
    outcome = log.values.get(study.variables.outcome or "", np.nan)
    mask = compute_positivity_mask(log) & ~np.isnan(outcome)
    arm_masks = [
        find_informative_decisions(replace(arm_log, available=arm_log.available & mask), study)
        for arm_log in arm_logs
    ]
    if probabilities is None or any(arm_mask is None for arm_mask in arm_masks):
        return None
    # With one decision each, participants have no time order and the components are confounded.
    if log.present[..., 0].size == 1:
        return None
    probabilities = select_active_arms(probabilities, len(log.arms))
    if not np.ptp(probabilities[:, mask], axis=1).max() >= _TOLERANCE:
        return None
    arm_results = []
    for arm_log, arm_mask, probability in zip(arm_logs, arm_masks, probabilities, strict=True):
        assert arm_mask is not None and log.probability is not None
        pair_probability = probability + log.probability[0] if log.is_multi_arm else 1.0
        effects = EffectSignals(arm_log, study, arm_mask)
        arm_results.append(compute_arm_benefit_sums(effects, mask, probability, pair_probability))
    sums, daily_noise = (np.sum(arrays, axis=0) for arrays in zip(*arm_results, strict=True))
    se, decision_count = np.linalg.norm(daily_noise, axis=(1, 2)), int(mask.sum())
    # A component whose weights vary only by rounding error is reported as exactly 0.
    has_variation = se > _TOLERANCE * se[0]
    estimates, se = (np.where(has_variation, x / decision_count, 0.0) for x in (sums, se))
    mean_probability = float(probabilities[:, mask].sum(axis=0).mean())
    description = study.variables.outcome_description
    return Benefit(estimates.tolist(), se.tolist(), decision_count, mean_probability, description)


def compute_arm_benefit_sums(
    effects: EffectSignals, decision_mask: Mask, probability: Array, pair_probability: Array | float
) -> tuple[Array, Array]:
    """Compute one active arm's contribution to each of `BENEFIT_COMPONENTS`.

    Parameters
    ----------
    effects : EffectSignals
        Signals of the decisions that were assigned to this arm or to the reference.
    decision_mask : ndarray of bool, shape (days, slots, participants)
        The decisions analysed, in all arms.
    probability : ndarray, shape (days, slots, participants)
        Probability of this arm.
    pair_probability : ndarray or float
        Probability of this arm or the reference, for the inverse-probability weights.

    Returns
    -------
    sums : ndarray, shape (3,)
        Each component, summed over decisions.
    daily_noise : ndarray, shape (3, clock days, participants)
        Weighted residuals, summed over each day's slots because they may share one outcome.
    """
    log, align = effects.log, effects.align_to_calendar
    mask = align(decision_mask)
    signals = effects.signals * align(1 / np.where(decision_mask, pair_probability, 1))
    centred = align(np.where(decision_mask, probability - probability[decision_mask].mean(), 0))
    time = 2 * effects.participant_day / log.day_count - 1
    trend = [time**power for power in range(1, _TREND_DEGREE + 1)]
    all_arms_log = replace(log, available=log.available | decision_mask)
    table = build_term_table(all_arms_log, effects.advantage_terms)
    terms = np.concatenate([[*map(align, table.columns)], trend])
    residuals = compute_wls_residuals(signals, terms, mask) * mask
    total = (centred * signals).sum() + _compute_bias_correction(centred, residuals, mask)

    # A participant's mean p multiplies only the pooled fit, which barely depends on their noise.
    participant_index = np.broadcast_to(np.arange(mask.shape[2]), mask.shape)
    decision_index = effects.participant_day * log.slot_count + np.arange(log.slot_count)[:, None]
    mean_trajectory = compute_group_means(centred, mask, decision_index) * mask
    weights = _forecast_participant_means(centred - mean_trajectory, mask)
    weights += compute_group_means(mean_trajectory, mask, participant_index) * mask
    between = (
        compute_group_means(centred, mask, participant_index) * (signals - residuals)
        + weights * residuals
    ).sum()
    daily_noise = [(h * residuals).sum(axis=1) for h in (centred, weights, centred - weights)]
    return np.array([total, between, total - between]), np.array(daily_noise)


def _forecast_participant_means(values: Array, mask: Mask) -> Array:
    """Compute daily weights whose sum over a participant's decisions approximates that of `values`.

    A day's weight is the discounted mean of earlier days, plus the accumulated forecast error
    divided among the remaining decisions. The day itself enters with its weight in the
    participant's overall mean. All arrays have the shape (days, slots, participants).
    """
    totals, counts = values.sum(axis=1), mask.sum(axis=1)
    recent_means = compute_discounted_past_sums(totals, _DISCOUNT) / (
        compute_discounted_past_sums(counts, _DISCOUNT) + _PRIOR_DECISION_COUNT
    )
    remaining_counts = counts[::-1].cumsum(axis=0)[::-1].clip(1)
    weights = recent_means + (totals - counts * recent_means) / remaining_counts[0]
    cumulative_error = np.zeros(mask.shape[2])
    for day_index, weight in enumerate(weights):
        weight += cumulative_error / remaining_counts[day_index]
        cumulative_error += totals[day_index] - counts[day_index] * weight
    return weights[:, None] * mask


def _compute_bias_correction(centred: Array, residuals: Array, mask: Mask) -> float:
    """Estimate the covariance of mean p with the summed noise, which centring p subtracts.

    A day's noise changes a pooled learner's mean p from the week before to the week after. It
    therefore changes the trial's mean p by that difference times the fraction of decisions that
    remain. `centred` is p - mean p. All arrays have the shape (days, slots, participants).
    """
    totals, counts = (np.pad(x.sum(axis=(1, 2)).cumsum(), (1, 0)) for x in (centred, mask))
    days = np.arange(1, len(totals))
    # The sum and the count of the earlier window are both negated, which cancels in their ratio.
    (sum_after, count_after), (sum_before, count_before) = (
        (totals[edge] - totals[days], counts[edge] - counts[days])
        for edge in ((days + _WINDOW_DAYS).clip(max=len(mask)), (days - _WINDOW_DAYS).clip(0))
    )
    has_both = (count_after != 0) & (count_before != 0)
    mean_after = sum_after[has_both] / count_after[has_both]
    mean_before = sum_before[has_both] / count_before[has_both]
    weighted_noise = (1 - counts[1:] / counts[-1]) * residuals.sum(axis=(1, 2))
    return float((mean_after - mean_before) @ weighted_noise[has_both])

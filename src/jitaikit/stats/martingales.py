"""Martingale statistics that rely only on randomisation: weighted sums of effect signals.

Each weight is fixed before its action is drawn. Arrays have shape (day_count, slot_count,
participant_count) on the trial's clock, after a leading axis of terms where one is stated.
"""

import numpy as np

from jitaikit.stats.sequential_regression import fit_sequential_regression
from jitaikit.utils.arrays import Array, Mask

# For the outcome forecast: the daily discount, and the weights of pooled coefficients in decisions.
_DISCOUNT, _INTERCEPT_PRIOR_WEIGHT, _SLOPE_PRIOR_WEIGHT = 0.98, 2.0, 60.0


def build_forecast_prior_weights(columns: Array) -> Array:
    """Build the prior weights of `fit_sequential_regression`, with shape (len(columns),).

    The first column is the intercept, which varies far more between participants than the slopes.
    """
    return np.r_[_INTERCEPT_PRIOR_WEIGHT, np.full(len(columns) - 1, _SLOPE_PRIOR_WEIGHT)]


def compute_effect_signals(
    outcome: Array,
    action: Array,
    probability: Array,
    included_mask: Mask,
    baseline: Array,
    advantage: Array,
) -> Array:
    """Compute e = (A - p) (Y - m - (1 - p) t) / (p (1 - p)) for each decision.

    The mean of e given the history is the proximal effect. m and t forecast the untreated outcome
    and the effect from earlier days, and serve only to reduce the variance.

    Parameters
    ----------
    outcome, action, probability : ndarray, shape (day_count, slot_count, participant_count)
        Y, A and the treatment probability p.
    included_mask : ndarray of bool, shape (day_count, slot_count, participant_count)
        Decisions to include.
    baseline, advantage : ndarray, shape (term_count, day_count, slot_count, participant_count)
        Terms that forecast m, with the intercept first, and terms that forecast t.

    Returns
    -------
    ndarray, shape (day_count, slot_count, participant_count)
        Effect signals, 0 at excluded decisions.
    """
    p, centred = np.where(included_mask, probability, 0.5), outcome - outcome[included_mask].mean()
    columns = np.concatenate([baseline, (action - 0.5) * advantage])
    coefficients = fit_sequential_regression(
        columns, centred, included_mask, _DISCOUNT, build_forecast_prior_weights(columns)
    )
    # The action is centred at 0.5, so the baseline terms forecast m + t / 2.
    midpoint = (coefficients[: len(baseline)] * baseline).sum(axis=0)
    effect = (coefficients[len(baseline) :] * advantage).sum(axis=0)
    residual = centred - midpoint - (0.5 - p) * effect
    return np.where(included_mask, (action - p) * residual / (p * (1 - p)), 0)


def compute_wls_residuals(values: Array, terms: Array, weights: Array) -> Array:
    """Compute the residuals of one weighted least-squares fit of `values` on `terms`.

    The fit pools all participants, so a single action has negligible influence on it. `weights`
    and the result have the shape of `values`, and `terms` has an additional leading axis.
    """
    design = terms.reshape(len(terms), -1)
    weighted = design * weights.ravel()
    coefficients = np.linalg.lstsq(weighted @ design.T, weighted @ values.ravel(), rcond=1e-10)[0]
    return values - np.tensordot(coefficients, terms, 1)


def balance_weights(target_weights: Array, terms: Array, included_mask: Mask) -> Array:
    """Adjust weights so that each participant's weighted sum of each term is close to 0.

    The effects of the terms then cancel, whatever they are for each participant. Regression
    residuals would also cancel them, but depend on future states that the current action may
    change. Instead, each weight removes a fraction of the imbalance so far::

        w = a - f'(f f' + m G)^-1 (C + a f)

    C is the participant's sum of w f so far, G is their mean of f f', and m is their number of
    remaining decisions.

    Parameters
    ----------
    target_weights : ndarray, shape (set_count, day_count, slot_count, participant_count)
        Sets of weights a, which are balanced separately.
    terms : ndarray, shape (term_count, day_count, slot_count, participant_count)
        Terms f.
    included_mask : ndarray of bool, shape (day_count, slot_count, participant_count)
        Decisions to include.

    Returns
    -------
    ndarray, shape (set_count, day_count, slot_count, participant_count)
        Balanced weights w, 0 at excluded decisions.
    """
    set_count, participant_count = len(target_weights), included_mask.shape[-1]
    rows = np.where(included_mask, terms, 0).reshape(len(terms), -1, participant_count).T
    step_mask = included_mask.reshape(-1, participant_count)
    decision_counts = step_mask.sum(axis=0)
    eigenvalues, eigenvectors = np.linalg.eigh(
        rows.swapaxes(1, 2) @ rows / np.maximum(decision_counts, 1)[:, None, None]
    )
    scales = np.where(eigenvalues > 1e-8, eigenvalues, np.inf) ** -0.5
    whitened = rows @ (eigenvectors * scales[:, None])
    remaining_counts = decision_counts - step_mask.cumsum(axis=0)
    gains = 1 / np.maximum((whitened**2).sum(axis=2).T + remaining_counts, 1e-12)
    weights = np.where(included_mask, target_weights, 0).reshape(set_count, -1, participant_count)
    imbalance = np.zeros((set_count, participant_count, len(terms)))
    for step in np.flatnonzero(step_mask.any(axis=1)):
        row, weight = whitened[:, step], weights[:, step]
        weight -= gains[step] * ((imbalance + weight[..., None] * row) * row).sum(axis=2)
        imbalance += weight[..., None] * row
    return weights.reshape(target_weights.shape)


def compute_sum_standard_error(weighted_signals: Array, action: Array, probability: Array) -> float:
    """Compute the standard error sqrt(max(V, (V + 2 W) / 3)) of the sum of weighted signals w e.

    V is the sum of the squared totals of participant-days, since a day may have a single outcome.
    W is the sum of (w e)^2 (p / (1 - p))^(2 A - 1), which averages the squares over the action A.
    With a skewed outcome V is too small exactly when the sum is large, and the mixture cancels
    that to first order. W assumes that treatment does not change the noise, so it may only
    increase the result. All arrays have shape (day_count, slot_count, participant_count).
    """
    realised_variance = (weighted_signals.sum(axis=1) ** 2).sum()
    action_probability = np.where(action == 1, probability, 1 - probability)
    odds = action_probability / np.where(action == 1, 1 - probability, probability).clip(1e-12)
    expected_variance = (weighted_signals**2 * odds).sum()
    return float(np.sqrt(max(realised_variance, (realised_variance + 2 * expected_variance) / 3)))

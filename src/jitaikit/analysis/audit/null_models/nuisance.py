"""Regression adjustment of a feature's test statistic for the nuisance effects.

The effects that are not under test are fitted to the log. So the observed trial agrees with them
more closely than a re-run does, and their estimation error shifts every re-run. Both act through
the scores of those terms, the sums of action * term * residual. Subtracting the statistic's
regression on the scores removes both, to first order.
"""

import numpy as np

from jitaikit.utils.arrays import Array, Mask

# With fewer runs per regression coefficient, the adjustment adds more variance than it removes.
_MIN_RUNS_PER_COEFFICIENT = 4


def compute_min_stable_run_count(score_count: int) -> int:
    """Compute the run count below which further runs could reorder the adjusted statistics."""
    return 2 * _MIN_RUNS_PER_COEFFICIENT * (score_count + 1)


def compute_score_weights(terms: Array, group: Array, included_mask: Mask) -> Array:
    """Stack the nuisance terms and the residual of z from each participant's regression on them.

    Without the score of that residual, the other scores would act as proxies for it wherever the
    noise depends on z.

    Parameters
    ----------
    terms : ndarray, shape (terms, days, slots, participants)
        The advantage terms that are not under test.
    group : ndarray, shape (days, slots, participants)
        The tested feature, z.
    included_mask : ndarray of bool, shape (days, slots, participants)
        The decisions that contribute. All others get weight 0.

    Returns
    -------
    ndarray of float16, shape (terms + 1, days, slots, participants)
        The weights of each score, with those of z last.
    """
    rows = (
        np.where(included_mask, [*terms, group], 0)
        .reshape(len(terms) + 1, -1, included_mask.shape[2])
        .T
    )
    x, z = rows[..., :-1], rows[..., -1:]
    inverse = np.linalg.pinv(x.swapaxes(1, 2) @ x, 1e-10, hermitian=True)
    z -= x @ (inverse @ (x.swapaxes(1, 2) @ z))
    # Any weights are valid, so half precision suffices, and it saves memory in a large trial.
    return rows.T.reshape(-1, *included_mask.shape).astype(np.float16)


def compute_nuisance_scores(weights: Array, signed_residuals: Array) -> Array:
    """Sum weight * action * residual over decisions, with shape (scores, participants, runs).

    Parameters
    ----------
    weights : ndarray, shape (scores, days, slots, participants)
        The result of `compute_score_weights`.
    signed_residuals : ndarray, shape (days, slots, participants, runs)
        Action times residual.
    """
    participant_count = weights.shape[-1]
    matrices = (
        weights.reshape(len(weights), -1, participant_count)
        .transpose(2, 0, 1)
        .astype(np.float32, "C")
    )
    residuals = signed_residuals.reshape(-1, *signed_residuals.shape[2:]).swapaxes(0, 1)
    return (matrices @ residuals).swapaxes(0, 1)


def adjust_for_nuisance(statistic: Array, scores: Array, is_pooled: bool) -> Array:
    """Regress each participant's statistic on the scores, and remove all but the last one's part.

    With too few runs for the regression, `statistic` is returned unchanged.

    Parameters
    ----------
    statistic : ndarray, shape (participants, runs)
        The statistic, with the observed trial among the runs.
    scores : ndarray, shape (scores, participants, runs)
        The nuisance scores, followed by the score of the tested feature.
    is_pooled : bool
        Whether the algorithm is pooled, in which case the scores are summed over participants.
    """
    run_count = statistic.shape[1]
    if run_count < _MIN_RUNS_PER_COEFFICIENT * (len(scores) + 1):
        return statistic
    scores = scores.sum(axis=1, keepdims=True) if is_pooled else scores
    centred = (scores - scores.mean(axis=2, keepdims=True)).transpose(1, 2, 0).astype(float)
    inverse = np.linalg.pinv(centred, 1e-5)
    mean = statistic.mean(axis=1, keepdims=True)
    slopes = inverse @ (statistic - mean)[..., None]
    residual = statistic - mean - (centred @ slopes)[..., 0]
    # The observed trial has low leverage, so its raw residual would have the largest variance.
    leverage = np.minimum((centred * inverse.swapaxes(1, 2)).sum(axis=2) + 1 / run_count, 0.99)
    return mean + slopes[:, -1] * centred[..., -1] + residual / np.sqrt(1 - leverage)

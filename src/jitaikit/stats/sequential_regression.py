"""Regressions that are refitted each day on the preceding days only."""

import numpy as np

from jitaikit.stats.mixed_effects import compute_participant_posteriors
from jitaikit.utils.arrays import Array, Mask

# Days are processed in chunks whose Gram matrices have at most this many elements, to limit memory.
_MAX_CHUNK_ELEMENTS = 2_000_000


def compute_discounted_past_sums(
    daily_values: Array, discount: float, initial_sum: Array | float = 0.0
) -> Array:
    """Compute, for each day on the first axis, the discounted sum over the preceding days.

    s[0] = initial_sum and s[d + 1] = discount * s[d] + daily_values[d]. The result has the shape of
    `daily_values`.
    """
    sums, total = np.empty_like(daily_values, dtype=float), initial_sum
    for day_index, value in enumerate(daily_values):
        sums[day_index] = total
        total = discount * total + value
    return sums


def fit_sequential_regression(
    columns: Array, target: Array, included_mask: Mask, discount: float, prior_weights: Array
) -> Array:
    """Fit each day a pooled regression, and each participant's regression shrunk towards it.

    Parameters
    ----------
    columns : ndarray, shape (size, day_count, slot_count, participant_count)
        Standardised regressors.
    target : ndarray, shape (day_count, slot_count, participant_count)
        Response.
    included_mask : ndarray of bool, shape (day_count, slot_count, participant_count)
        Decisions to include.
    discount : float
        Daily discount factor of past data.
    prior_weights : ndarray, shape (size,)
        Weight of each pooled coefficient, as an equivalent number of a participant's decisions.

    Returns
    -------
    ndarray, shape (size, day_count, 1, participant_count)
        Each participant's coefficients, fitted to the preceding days.
    """
    size, (day_count, _, participant_count) = len(columns), included_mask.shape
    coefficients = np.empty((size, day_count, 1, participant_count))
    chunk_size = max(1, _MAX_CHUNK_ELEMENTS // (participant_count * (size + 1) ** 2))
    initial_sum = np.zeros(1)
    for start in range(0, day_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        rows = np.concatenate([columns[:, chunk], target[None, chunk]])
        rows = np.where(included_mask[chunk], rows, 0)
        daily_sums = rows.transpose(1, 3, 0, 2) @ rows.transpose(1, 3, 2, 0)
        sums = compute_discounted_past_sums(daily_sums, discount, initial_sum)
        initial_sum, pooled_sums = discount * sums[-1] + daily_sums[-1], sums.sum(axis=1)
        pooled_coefficients = np.linalg.solve(
            pooled_sums[:, :-1, :-1] + np.diag(prior_weights) / 4, pooled_sums[:, :-1, -1:]
        ).swapaxes(0, 1)
        posterior = compute_participant_posteriors(
            sums.transpose(2, 3, 0, 1), pooled_coefficients, 1 / prior_weights[:, None, None]
        )
        coefficients[:, chunk] = posterior.mean.reshape(size, -1, 1, participant_count)
    return coefficients

"""The positivity condition: the decisions at which a log can compare the actions."""

import numpy as np

from jitaikit.core.trial_log import TrialLog
from jitaikit.trial.randomisation import compute_randomised_mask
from jitaikit.utils.arrays import Mask

# A set of decisions is near-deterministic if each gives some action less than RARE_PROBABILITY,
# and the expected count of those actions in the set is below _MIN_EXPECTED_COUNT. It is excluded
# only if it is over _NEGLIGIBLE_FRACTION of the randomised decisions.
RARE_PROBABILITY, _MIN_EXPECTED_COUNT, _NEGLIGIBLE_FRACTION = 0.01, 10, 0.01


def compute_positivity_mask(log: TrialLog) -> Mask:
    """Compute the mask of randomised decisions, excluding near-deterministic ones.

    At those, the rarer action carries half of the expected inverse-probability weight but is almost
    never observed, so neither an estimate nor its standard error would reflect its absence. The
    mask has the shape (days, slots, participants).
    """
    mask = compute_randomised_mask(log)
    if log.probability is None:
        return mask
    probabilities = log.probability if log.is_multi_arm else [log.probability, 1 - log.probability]
    # Where only the sampled arm's probability is logged, exclusion would depend on the action.
    min_probability = np.nan_to_num(np.min(probabilities, axis=0), nan=1)
    is_rare = mask & (min_probability < RARE_PROBABILITY)
    levels, counts = np.unique(min_probability[is_rare], return_counts=True)
    is_unsupported = (levels * counts).cumsum() < _MIN_EXPECTED_COUNT
    if counts[is_unsupported].sum() <= _NEGLIGIBLE_FRACTION * mask.sum():
        return mask
    return mask & (min_probability > levels[is_unsupported][-1])

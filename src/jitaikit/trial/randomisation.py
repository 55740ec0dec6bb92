"""Diagnostics of a log's randomisation: whether actions follow probabilities, and those adapt.

Masks have the log's shape, (days, slots, participants).
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import ndtri, xlogy

from jitaikit.core.model.variables import Phase, Variables, is_internal_name
from jitaikit.core.trial_log import TrialLog
from jitaikit.utils.arrays import Array, Mask

# Type I error rate, spent once on the entire log and once on all of its subgroups together.
_SIGNIFICANCE_LEVEL = 0.001
# A feature with at most this many distinct values may stratify a fixed design.
_MAX_STRATUM_COUNT = 12


def compute_randomised_mask(log: TrialLog) -> Mask:
    """Mark the available decisions at which every arm had a probability strictly inside (0, 1)."""
    if log.probability is None:
        return np.zeros_like(log.available)
    if log.is_multi_arm:
        return (
            log.available & (log.taken_action_probability < 1) & ~(log.probability == 0).any(axis=0)
        )
    return log.available & (log.probability > 0) & (log.probability < 1)


def is_associated_with_action(indicator: Mask, log: TrialLog, row_mask: Mask) -> bool:
    """Test whether `indicator` is associated with the action among the decisions in `row_mask`.

    With c the centred indicator, the score sum((A - p) c) has null variance sum(p (1 - p) c^2).
    """
    if log.is_multi_arm:
        return any(
            is_associated_with_action(indicator, pair, row_mask & compute_randomised_mask(pair))
            for pair in log.to_two_arm_logs()
        )
    if log.probability is None or not row_mask.any():
        return False
    p, centred = log.probability[row_mask], indicator[row_mask] - indicator[row_mask].mean()
    score, variance = (log.action[row_mask] - p) @ centred, (p * (1 - p)) @ centred**2
    return bool(_is_significant(score, variance, test_count=1))


def _is_significant(score: Array, variance: Array, test_count: int) -> Mask:
    """Test each score against 0, two-sided and with a Bonferroni correction for `test_count`.

    Small counts are far from normal, so the squared z-score s^2 / v is replaced by twice the
    exponent of Bennett's inequality, 2 ((v + |s|) log(1 + |s| / v) - |s|).
    """
    score, variance = np.abs(score), np.maximum(variance, 1e-9)
    statistic = 2 * (xlogy(variance + score, 1 + score / variance) - score)
    return statistic > ndtri(_SIGNIFICANCE_LEVEL / 2 / test_count) ** 2


def _get_state_features(log: TrialLog, variables: Variables) -> dict[str, Array]:
    """Get the logged variables that are observed before a decision, shaped as `log.action`."""
    names = variables.get_names_in_phases(Phase.MORNING, Phase.BEFORE)
    return {
        name: np.broadcast_to(log.get_daily_values(name), log.action.shape)
        if variables[name].phase is Phase.MORNING
        else log.values[name]
        for name in names
        if name in log.values and not is_internal_name(name)
    }


def find_action_mismatch(log: TrialLog, variables: Variables) -> str | None:
    """Describe where the actions do not follow the logged probabilities; None if they do."""
    if label := find_undersampled_arm(log):
        return (
            f"they allow {label} less often than every decision, as if it was added or dropped "
            "part-way; give a probability for each arm, or keep only the days that had them all"
        )
    for pair in log.to_two_arm_logs():
        if mismatch := _find_two_arm_mismatch(pair, variables, len(log.arms) - 1):
            suffix = f", for {pair.arms[1]} against {pair.arms[0]}" if log.is_multi_arm else ""
            return mismatch + suffix
    return None


def find_undersampled_arm(log: TrialLog) -> str | None:
    """Find the label of an arm that was not possible at every decision of a multi-arm log.

    This applies where only the probability p of the arm taken is logged. The mean of the
    inverse-probability weight 1{A = a} / p estimates the fraction of decisions at which arm a was
    possible, and is tested against 1.
    """
    if not log.is_multi_arm or log.probability is None:
        return None
    row_mask = compute_randomised_mask(log) & np.isnan(log.probability).any(axis=0)
    weights, action = 1 / log.taken_action_probability[row_mask], log.action[row_mask]
    for arm_index, label in enumerate(log.arms if row_mask.any() else ()):
        is_taken = action == arm_index
        errors = weights * is_taken - 1
        variance = max(errors @ errors, len(errors) * (1 / max(is_taken.mean(), 0.01) - 1))
        if errors.sum() < ndtri(_SIGNIFICANCE_LEVEL / 10 / len(log.arms)) * np.sqrt(variance):
            return label
    return None


def _find_two_arm_mismatch(log: TrialLog, variables: Variables, pair_count: int) -> str | None:
    """Describe the first subgroup whose treated count differs significantly from its mean."""
    if not (row_mask := compute_randomised_mask(log)).any():
        return None
    assert log.probability is not None
    p, action = log.probability[row_mask], log.action[row_mask]
    partitions = list(_iter_partitions(log, row_mask, _get_state_features(log, variables)))
    for partition_index, (groups, labels) in enumerate(partitions):
        treated, expected, variance = (
            np.bincount(groups, weights) for weights in (action, p, p * (1 - p))
        )
        test_count = pair_count * len(labels) * (len(partitions) - 1 if partition_index else 1)
        if (is_significant := _is_significant(treated - expected, variance, test_count)).any():
            group = is_significant.argmax()
            return (
                f"{treated[group]:,.0f} were treated{labels[group]} where the probabilities give "
                f"{expected[group]:,.0f}, give or take {np.sqrt(variance[group]):,.0f}"
            )
    return None


def _iter_partitions(
    log: TrialLog, row_mask: Mask, features: dict[str, Array]
) -> Iterator[tuple[Array, list[str]]]:
    """Yield each partition as group indices of shape (rows,) and group labels.

    The first partition has a single group.
    """
    assert log.probability is not None
    day, slot, participant_index = np.nonzero(row_mask)
    yield np.zeros_like(day), [""]
    for name, values in {"probabilities": log.probability, **features}.items():
        is_high = values[row_mask] > np.nan_to_num(values[row_mask]).mean()
        yield is_high.astype(int), [f" at low {name}", f" at high {name}"]
    yield slot, [f" at slot {index + 1}" for index in range(log.slot_count)]
    yield participant_index, [f" for participant {participant}" for participant in log.participants]
    date = day if log.entry_days is None else day + log.entry_days[participant_index]
    yield date, [f" on {log.format_date(index)}" for index in range(date.max() + 1)]


def has_adaptive_probabilities(log: TrialLog, variables: Variables) -> bool:
    """Test whether the probabilities adapted to the data.

    They did not if they appear to be fixed in advance by participant, slot, stratum or timetable.
    """
    if log.is_multi_arm:
        return any(has_adaptive_probabilities(pair, variables) for pair in log.to_two_arm_logs())
    row_mask = compute_randomised_mask(log) & ~log.fallback_mask
    if log.probability is None or not row_mask.any():
        return False
    p = pd.Series(log.probability[row_mask].round(6))
    day, slot, participant_index = np.nonzero(row_mask)
    # An algorithm whose own draws determine the action is randomised here only in its warm-up.
    if row_mask.sum() < log.available.sum() / 2 and p.value_counts().max() > len(p) / 2:
        return False

    def is_determined_by(*keys: Array) -> bool:
        groups = p.groupby(list(keys), dropna=False)
        return groups.nunique().max() == 1 and groups.ngroups <= max(0.75 * len(p), 1)

    def is_timetabled(clock: Array) -> bool:
        if not is_determined_by(clock, slot, *strata):
            return False
        # A pooled learner also gives all participants the same probability, but is rarely monotone.
        path = p.groupby([slot, *strata, clock], dropna=False).first()
        steps = path.groupby(level=list(range(1 + len(strata))), dropna=False).diff()
        return (steps < 0).any() != (steps > 0).any() or p.nunique() == 2

    features = (values[row_mask] for values in _get_state_features(log, variables).values())
    # Exclude functions of the day, such as the week, which would make any learner appear fixed.
    strata = [
        values
        for values in features
        if len(np.unique(values)) <= _MAX_STRATUM_COUNT
        and pd.Series(values).groupby(day).nunique().max() > 1
    ]
    groupings = [np.zeros_like(slot)], [slot, *strata], [participant_index, slot, *strata]
    if any(is_determined_by(*keys) for keys in groupings):
        return False
    clocks = [day] if log.entry_days is None else [day, day + log.entry_days[participant_index]]
    return not any(map(is_timetabled, clocks))

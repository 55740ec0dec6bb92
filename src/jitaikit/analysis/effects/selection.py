"""Selection of the decisions that an analysis includes, with counts of those that it excludes."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logit

from jitaikit.analysis.effects.estimators import Decisions, EstimationError
from jitaikit.analysis.effects.positivity import compute_positivity_mask
from jitaikit.core.model.terms import Node, evaluate_term
from jitaikit.core.model.variables import Phase, Variables
from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.study.sections import PROBABILITY_NUMERATOR, TIME_TERMS, EffectsSettings
from jitaikit.trial.randomisation import is_associated_with_action
from jitaikit.trial.trial import is_beyond_rounding_error
from jitaikit.utils.arrays import Array, Mask

# Key of the end-of-trial outcome in `TrialLog.values`.
DISTAL_OUTCOME_KEY = "*distal"


class SelectionCounts(NamedTuple):
    """Counts of decisions, in the order in which the exclusion criteria apply."""

    available_count: int
    # The probability is 0 or 1, or too close to either for `compute_positivity_mask`.
    deterministic_count: int
    # The lagged outcome falls after the participant's last day.
    censored_count: int
    missing_moderator_count: int
    # By arm: the remaining decisions, and those of them whose outcome is missing.
    arm_decision_counts: tuple[int, ...]
    missing_outcome_counts: tuple[int, ...]
    is_missing_by_action: bool
    # For each control with missing values, the number that were imputed by its mean.
    imputed_counts: dict[str, int]


def select_decisions(
    log: TrialLog, variables: Variables, settings: EffectsSettings
) -> tuple[Decisions, SelectionCounts]:
    """Select the decisions to analyse, from a `log` with every variable that `settings` names."""
    assert log.probability is not None
    outcome, is_uncensored = _align_outcome(log, variables, settings)
    moderators, controls = (
        {
            term: _evaluate_log_term(term, log, variables)
            for term in terms
            if variables.resolve_term(term)
        }
        for terms in (settings.moderators, settings.controls)
    )
    has_moderators = ~np.isnan(sum(moderators.values(), np.zeros(log.action.shape)))
    is_randomised, is_missing = compute_positivity_mask(log), np.isnan(outcome)
    is_eligible = is_randomised & is_uncensored & has_moderators
    if not is_randomised.any():
        raise _make_positivity_error(log)
    is_included = is_eligible & ~is_missing
    if settings.distal:
        is_unavailable = log.present & ~log.available & ~is_missing
        if (is_unavailable & ~has_moderators).any():
            raise InputError(
                "A distal effect averages over unavailable decisions too, and a moderator is "
                "missing at some of those. Fill it in, or give the feature `if_missing`."
            )
        is_included |= is_unavailable
    if not is_included.any():
        raise EstimationError(
            "No randomised decision has an outcome and every moderator. Check their columns"
            + (", and the lag." if settings.lag else ".")
        )
    participant_index, day_index, slot_index = np.nonzero(is_included.transpose(2, 0, 1))
    indices = np.ravel_multi_index((day_index, slot_index, participant_index), is_included.shape)
    controls = {name: values.take(indices) for name, values in controls.items()}
    nan_masks = {name: np.isnan(values) for name, values in controls.items()}
    if empty_controls := [name for name, mask in nan_masks.items() if mask.all()]:
        raise InputError(f"The control {empty_controls[0]} has no value at any decision analysed.")
    decisions = Decisions(
        log.participants,
        participant_index=participant_index,
        day=day_index + 1,
        slot=slot_index + 1,
        action=log.action.take(indices),
        action_probability=np.where(log.available, log.taken_action_probability, 0).take(indices),
        numerator=_build_numerators(log, variables, settings, indices),
        outcome=outcome.take(indices),
        moderators={name: values.take(indices) for name, values in moderators.items()},
        controls={
            name: np.where(nan_masks[name], np.nanmean(values), values)
            for name, values in controls.items()
        },
    )
    if isinstance(settings.numerator, str):
        _check_numerator(decisions, settings.numerator)

    def count_by_arm(mask: Mask) -> tuple[int, ...]:
        return tuple(int((mask & (log.action == arm)).sum()) for arm in range(len(log.arms)))

    return decisions, SelectionCounts(
        available_count=int(log.available.sum()),
        deterministic_count=int((log.available & ~is_randomised).sum()),
        censored_count=int((is_randomised & ~is_uncensored).sum()),
        missing_moderator_count=int((is_randomised & is_uncensored & ~has_moderators).sum()),
        arm_decision_counts=count_by_arm(is_eligible),
        missing_outcome_counts=count_by_arm(is_eligible & is_missing),
        is_missing_by_action=is_associated_with_action(is_missing, log, is_eligible),
        imputed_counts={name: int(mask.sum()) for name, mask in nan_masks.items() if mask.any()},
    )


def _make_positivity_error(log: TrialLog) -> EstimationError:
    if log.is_multi_arm and log.probability is not None and log.available.any():
        for label, probability in zip(log.arms, log.probability, strict=True):
            if (probability[log.available] == 0).all():
                return EstimationError(
                    f"The arm {label!r} has probability 0 at every available decision. Leave it "
                    "out of the study."
                )
    return EstimationError(
        "No decision in the log was randomised: each is unavailable, or has a probability at or "
        "very near 0 or 1. An effect needs the probability of treating before any random draw, so "
        "an algorithm that makes its own draws, as RLSVI does, must be run with `clip`."
    )


def _evaluate_log_term(term: str, log: TrialLog, variables: Variables) -> Array:
    """Evaluate `term` at every decision, in the shape (days, slots, participants)."""
    shape = log.action.shape

    def get_value(node: Node) -> Array:
        if node.key not in variables.by_name:
            return np.indices(shape, sparse=True)[TIME_TERMS.index(node.key)] + np.ones(1)
        is_daily = variables[node.key].phase is Phase.MORNING
        return log.get_daily_values(node.key) if is_daily else log.values[node.key]

    return np.broadcast_to(evaluate_term(variables.resolve_term(term), get_value), shape)


def _align_outcome(
    log: TrialLog, variables: Variables, settings: EffectsSettings
) -> tuple[Array, Mask]:
    """Return each decision's lagged or distal outcome, and whether it is within follow-up.

    Both arrays have the shape (days, slots, participants).
    """
    shape, name = log.action.shape, variables.outcome
    if settings.distal:
        return np.broadcast_to(_extract_distal_outcome(log, settings.distal), shape), log.present
    if name is None:
        raise InputError("The graph's reward is unobserved. Name an [outcome] in the study.")
    values = log.get_daily_values(name) if variables.has_daily_outcome else log.values[name]
    series, outcomes_per_day = values.reshape(-1, shape[2]), values.shape[1]
    outcome_indices = np.arange(len(series))[:, None] + settings.lag
    shifted = series[outcome_indices[:, 0].clip(max=len(series) - 1)]
    is_uncensored = outcome_indices < outcomes_per_day * log.day_counts
    return (
        np.broadcast_to(shifted.reshape(values.shape), shape),
        np.broadcast_to(is_uncensored.reshape(values.shape), shape),
    )


def _extract_distal_outcome(log: TrialLog, column: str) -> Array:
    """Return each participant's single distal outcome, in the shape (participants,)."""
    values = log.values[DISTAL_OUTCOME_KEY]
    low, high = np.fmin.reduce(values, axis=(0, 1)), np.fmax.reduce(values, axis=(0, 1))
    if (is_inconsistent := is_beyond_rounding_error(low, high)).any():
        index = is_inconsistent.argmax()
        raise InputError(
            f"A distal outcome has one value for each participant, but {column!r} has "
            f"{low[index]:g} and {high[index]:g} for participant {log.participants[index]}. Put "
            "the final value on any or all of their rows."
        )
    return high


def _build_numerators(
    log: TrialLog, variables: Variables, settings: EffectsSettings, indices: Array
) -> Array:
    """Build the numerator probabilities at the log's flat `indices`, shaped (decisions, arms)."""
    numerator, arm_count = settings.numerator, len(log.arms)
    if arm_count > 2 and numerator == EffectsSettings().numerator:
        numerator = (1 / arm_count,) * arm_count
    if isinstance(numerator, tuple) or arm_count > 2:
        if not isinstance(numerator, tuple) or len(numerator) != arm_count or min(numerator) < 1e-3:
            raise InputError(
                f"`numerator` needs a probability of at least 0.001 for each of the {arm_count} "
                f"arms; got {numerator!r}."
            )
        return np.broadcast_to(numerator, (len(indices), arm_count))
    if isinstance(numerator, str):
        values = (
            log.probability
            if numerator == PROBABILITY_NUMERATOR
            else _evaluate_log_term(numerator, log, variables)
        )
        assert values is not None
        probability = values.take(indices)
    else:
        probability = np.full(len(indices), numerator)
    return np.column_stack([1 - probability, probability])


def _check_numerator(decisions: Decisions, name: str) -> None:
    """Require a numerator c in (0, 1) that is a function of the moderators f alone.

    Any other numerator changes the estimand. It must be constant within repeated values of f, or
    approximately linear in f on the probability or logit scale.
    """
    c = decisions.numerator[:, 1]
    f = np.array([np.ones(len(decisions.action)), *decisions.moderators.values()]).T
    if not ((c > 0) & (c < 1)).all():
        raise InputError(f"The numerator {name!r} must be between 0 and 1 at every decision.")
    strata = pd.Series(c.round(6)).groupby(list(f.T))
    is_stratified = strata.nunique().max() == 1 and strata.ngroups <= len(c) / 2
    is_linear = (np.abs(y - f @ np.linalg.lstsq(f, y)[0]).max() < 0.01 for y in (c, logit(c)))
    if not (is_stratified or any(is_linear)):
        raise InputError(
            f"The numerator may depend on the moderators and nothing else, but {name!r} is not "
            "determined by them. Give a constant, such as the mean probability."
        )

"""Choice of test for a log, and checks for logs to which neither test applies."""

from collections.abc import Iterable

import numpy as np

from jitaikit.algorithms.fixed import FixedPolicy
from jitaikit.analysis.audit.inference import ResamplingTestResult
from jitaikit.analysis.audit.record import AuditRecord, QuestionDraws
from jitaikit.analysis.effects.signals import MIN_DECISION_COUNT
from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.trial.log_checks import LogSummary, describe_mismatch_error
from jitaikit.trial.randomisation import compute_randomised_mask, has_adaptive_probabilities
from jitaikit.trial.replay import Replay, compute_max_probability_error
from jitaikit.trial.trial import Trial

# Resampling imposes the logged probability wherever the declared algorithm did not produce it.
# Imposed probabilities that adapted to the outcomes inflate the type I error in proportion to their
# frequency. These limits are on the fraction of decisions with a replay mismatch, and on the
# fraction with a mismatch or fallback whose probability is not fixed.
MAX_MISMATCH_FRACTION, _MAX_ADAPTIVE_FRACTION = 0.05, 0.03
# This many of the most frequent imposed probabilities count as fixed.
_MAX_FIXED_LEVELS = 3
# Minimum for the 90th percentile of participants' numbers of days with an available decision.
_MIN_DECISION_DAYS = 5


class NoVerdict(InputError):
    """The error raised when neither of the audit's tests applies to a log.

    It is a subclass of `InputError`, and its message gives the reason. The usual reasons are:

    - the log has no treatment probabilities, or its actions do not follow them;
    - nine in ten participants have decisions on fewer than five days;
    - the probabilities did not adapt, or the decisions were deterministic;
    - no participant is eligible for any question, or there are too few decisions to test.
    """


def can_resample(trial: Trial, replay: Replay) -> bool:
    """Return whether resampling the declared algorithm gives a valid test of the trial."""
    log, check = trial.log, replay.check
    if check.status == "no seed":
        return not has_adaptive_probabilities(log, trial.variables)
    if not check.checked or check.departures > MAX_MISMATCH_FRACTION * check.checked:
        return False
    assert log.probability is not None and replay.log.probability is not None
    is_unchecked = np.isnan(compute_max_probability_error(log.probability, replay.log.probability))
    fallback_mask = log.available & (log.fallback_mask | is_unchecked)
    probability = (log.taken_action_probability if log.is_multi_arm else log.probability).round(6)
    matched = probability[log.available & ~fallback_mask & ~replay.mismatch_mask]
    # Fallbacks that all have one probability are fixed.
    has_varying_fallbacks = len(np.unique(probability[fallback_mask])) > 1
    imposed_mask = replay.mismatch_mask | fallback_mask & has_varying_fallbacks
    levels, counts = np.unique(probability[imposed_mask], return_counts=True)
    # So are the most frequent levels, unless they could be an adaptive algorithm's clipping bounds.
    is_interior = (levels > matched.min()) & (levels < matched.max())
    adaptive_count = counts.sum() - np.sort(counts[is_interior])[-_MAX_FIXED_LEVELS:].sum()
    return bool(adaptive_count <= _MAX_ADAPTIVE_FRACTION * log.available.sum())


def check_repeated_decisions(trial: Trial) -> None:
    """Raise `NoVerdict` if participants have available decisions on too few days."""
    day_counts = trial.log.available.any(axis=1).sum(axis=0)
    if not day_counts.any():
        raise NoVerdict("No verdict: nobody is eligible, as no decision in the log is available.")
    upper_decile = np.quantile(day_counts[day_counts > 0], 0.9, method="higher")
    if upper_decile < _MIN_DECISION_DAYS:
        raise NoVerdict(
            "No verdict: there are too few decisions for each person. The audit needs a "
            f"participant's decisions on at least {_MIN_DECISION_DAYS} days, and nine in ten "
            f"participants have decisions on no more than {upper_decile}. To learn whether "
            "treating worked, and for whom, use `jitaikit effects`."
        )


def check_randomised_trial(trial: Trial, log_summary: LogSummary) -> None:
    """Raise `NoVerdict` unless the log has probabilities, actions drawn from them, and outcomes."""
    log = trial.log
    if log.probability is None or np.isnan(log.probability[..., log.available]).all():
        raise NoVerdict(
            "No verdict: the log has no probabilities of treating at available decisions, and "
            "both of the audit's tests need them. Name their column as `probability` in [columns]."
        )
    if log_summary.action_mismatch and not trial.study.columns.actions_as_drawn:
        reason = describe_mismatch_error(log_summary.action_mismatch)
        raise NoVerdict(f"No verdict: {reason[0].lower()}{reason[1:]}")
    if (
        log_summary.missing_outcome_counts
        and sum(log_summary.missing_outcome_counts) == log_summary.decision_count
    ):
        raise NoVerdict("No verdict: nobody is eligible, as every outcome is missing.")


def check_arm_probabilities(log: TrialLog) -> None:
    """Raise `NoVerdict` if a multi-arm log lacks an arm's probability at an available decision."""
    assert log.probability is not None
    if log.is_multi_arm and np.isnan(log.probability[:, log.available]).any():
        raise NoVerdict(
            "No verdict: the log gives only the probability of the arm taken, and no declared "
            "algorithm reproduces it. Name a `probability` column for each arm, or declare the "
            "algorithm. To learn whether each arm worked, `jitaikit effects` needs neither."
        )


def describe_missing_adaptation(trial: Trial, replay: Replay, should_resample: bool) -> str | None:
    """Return the reason why the log has no randomised adaptation to audit, or None if it has."""
    log, algorithm = trial.log, trial.algorithm
    assert log.probability is not None
    if has_adaptive_probabilities(log, trial.variables):
        return None
    # A learner that replays has adapted if it makes internal draws or its probabilities vary.
    if should_resample and not isinstance(algorithm.settings, FixedPolicy):
        mask = compute_randomised_mask(log) & ~log.fallback_mask & ~replay.mismatch_mask
        probability = log.probability[..., mask]
        if algorithm.draws_own or (probability != probability[..., :1]).any():
            return None
    if np.isin((0, 1), log.probability[..., log.available & ~log.fallback_mask]).all():
        return (
            "the log's choices are deterministic, with probabilities of 0 or 1, and no declared "
            "algorithm gives them back by random draws of its own. Both tests ask what chance "
            "could have produced. If the algorithm draws, as RLSVI does, check `algorithm_seed`."
        )
    return (
        "nothing adapted in this log. Its probabilities are constant, or fixed by person, slot, "
        "stratum or timetable, so there is no learning to audit. To learn whether treating worked, "
        "and for whom, use `jitaikit effects`. If a learner did choose them, declare it."
    )


def check_logged_test_results(record: AuditRecord) -> None:
    """Raise `NoVerdict` if the test from the logged probabilities gave no p-value."""
    if all(np.isnan(result.p_value) for result in (record.logged_test_results or {}).values()):
        raise NoVerdict(
            "No verdict: the log has too little to test. The test from the logged probabilities "
            f"needs outcomes that vary, at {MIN_DECISION_COUNT} randomised decisions with each "
            "action. For a feature it needs that at both of its values, within participants."
        )


def check_any_eligible(trial: Trial, question_draws: Iterable[QuestionDraws]) -> None:
    """Raise `NoVerdict` if no participant in the observed trial is eligible for any question."""
    results = [
        ResamplingTestResult.from_study(draws, trial.log.day_counts, trial.study)
        for draws in question_draws
    ]
    if not any(result.is_eligible.any() for result in results):
        min_fraction = 1 - trial.study.audit.gamma
        max_fraction = max(result.good_day_fraction.max() for result in results)
        raise NoVerdict(
            "No verdict: nobody is eligible for any question. A participant needs good days on "
            f"{min_fraction:.0%} of their days (1 - gamma), and the maximum in the log is "
            f"{max_fraction:.0%}. A good day has enough available decisions (for a feature, at "
            "both of its values) and follows an update that used new data. Check the availability "
            "and outcome columns, or raise `gamma`."
        )

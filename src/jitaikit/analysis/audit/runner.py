"""The audit: replay the log, then test it by resampling or by its logged probabilities.

The resampling test is that of Ghosh et al. (2024): score the observed forecasts, and compare them
with the scores from runs of the algorithm in an environment without the effect.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jitaikit.analysis.audit.forecasts import Contrast, Forecasts, simulate_forecasts
from jitaikit.analysis.audit.inference import ResamplingTestResult
from jitaikit.analysis.audit.logged_probabilities import run_logged_tests
from jitaikit.analysis.audit.null_models.environments import NullEnvironmentFactory
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.preconditions import (
    NoVerdict,
    can_resample,
    check_any_eligible,
    check_arm_probabilities,
    check_logged_test_results,
    check_randomised_trial,
    check_repeated_decisions,
    describe_missing_adaptation,
)
from jitaikit.analysis.audit.probes import build_probe_states, compute_probe_draws
from jitaikit.analysis.audit.record import AuditRecord, QuestionDraws
from jitaikit.analysis.audit.resampling import (
    EXAMPLE_RUN_COUNT,
    ResamplingPlan,
    fill_null_draws,
)
from jitaikit.analysis.audit.scores import ScoreFunction, Scores
from jitaikit.analysis.effects.benefit import estimate_adaptation_benefit
from jitaikit.causal.testbed import Testbed
from jitaikit.core.model.arms import select_active_arms
from jitaikit.core.streams import Stream, StreamLabels
from jitaikit.environments.logged import LoggedEnvironment
from jitaikit.errors import InputError
from jitaikit.io.logs.reader import compute_log_hash
from jitaikit.parallel.execution import Execution
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.study.questions import ARM_SEPARATOR, Question
from jitaikit.trial.log_checks import summarise_log
from jitaikit.trial.replay import (
    Replay,
    fill_arm_probabilities,
    mark_mismatches_as_fallbacks,
    replay_trial,
)
from jitaikit.trial.trial import Trial
from jitaikit.utils.limits import MAX_NULL_SCORES

# Above this many resampled decisions, resampling takes longer than starting a worker process.
_PRELOAD_DECISION_THRESHOLD = 20_000_000


def run_audit(
    trial: Trial,
    options: AuditOptions,
    execution: Execution,
    custom_score: ScoreFunction | None = None,
    testbed: Testbed | None = None,
) -> AuditRecord:
    """Audit `trial` by resampling if its log replays, and otherwise by its logged probabilities.

    Raises `NoVerdict` if neither test applies.
    """
    log, labels = trial.log, (options.seed,)
    questions = trial.study.build_questions()
    if len(questions) * len(log.participants) * options.resamples > MAX_NULL_SCORES:
        raise InputError(
            f"Questions x participants x resamples is {len(questions):,} x "
            f"{len(log.participants):,} x {options.resamples:,}; the maximum product is "
            f"{MAX_NULL_SCORES:,}. Ask for fewer `questions` or `resamples`."
        )
    check_options(options, questions, testbed)
    check_repeated_decisions(trial)
    if len(log.participants) == 1 and all(
        question.is_between_participants for question in questions
    ):
        raise NoVerdict(
            "No verdict: the question `participant` compares participants, and the log has only "
            "one."
        )
    check_randomised_trial(trial, log_summary := summarise_log(trial))
    replay, log_hash = replay_trial(trial), compute_log_hash(log)
    should_resample = can_resample(trial, replay)
    if should_resample:
        if log.present.size * options.resamples * len(questions) > _PRELOAD_DECISION_THRESHOLD:
            execution.preload_worker(__name__)
        trial = replace(trial, log=(log := fill_arm_probabilities(log, replay)))
    check_arm_probabilities(log)
    # Descriptive resampling shows the declared algorithm's behaviour, and gives no p-values.
    is_descriptive = (
        options.as_intended and not should_resample and replay.check.status != "no algorithm"
    )
    no_verdict_reason = describe_missing_adaptation(trial, replay, should_resample)
    if no_verdict_reason and not is_descriptive:
        raise NoVerdict(f"No verdict: {no_verdict_reason}")
    for question in questions:
        check_two_groups(question, replay)
    # The logged probabilities, with the replay's derived variables.
    full_log = replace(replay.log, probability=log.probability)
    record = AuditRecord(
        trial.study,
        options,
        replay.check,
        log_hash,
        log.participants,
        log.day_counts,
        np.where(log.available, replay.advantage, np.nan),
        questions={},
        excluded_row_counts=dict(log.excluded_row_counts),
        first_date=log.first_date.isoformat() if log.first_date else None,
        log_summary=log_summary,
        no_verdict_reason=no_verdict_reason,
        benefit=None if no_verdict_reason else estimate_adaptation_benefit(full_log, trial.study),
    )
    if should_resample:
        trial = mark_mismatches_as_fallbacks(trial, replay)
    elif not no_verdict_reason:
        record = replace(
            record,
            logged_test_results=run_logged_tests(full_log, trial.study, questions),
            probability=np.where(log.available, log.probability, np.nan),  # type: ignore[arg-type]
            groups={
                question.name: question.compute_group(full_log.values).astype(np.float32)
                for question in questions
                if question.factors
            },
        )
        if not is_descriptive:
            check_logged_test_results(record)
            return record
    states = build_probe_states(trial)
    null_factory = NullEnvironmentFactory(trial, replay, options, testbed)
    draws = compute_question_draws(
        trial, replay, null_factory, questions, labels, execution, custom_score
    )
    log_factory = null_factory.log_based_factory
    probes = compute_probe_draws(trial, states, log_factory, labels, execution) if states else None
    return replace(
        record,
        questions=draws,
        probes=probes,
        testbed=(testbed.description or "a testbed") if testbed else None,
        graph_equations=tuple(null_factory.model_factory.graph_modelled_names),
        questions_without_effect_term=tuple(log_factory.questions_without_effect_term),
    )


def check_options(
    options: AuditOptions, questions: list[Question], testbed: Testbed | None
) -> None:
    """Reject combinations of options in which one would be silently ignored."""
    has_model_options = options.drift or options.block
    is_multi_arm = any(ARM_SEPARATOR in question.name for question in questions)
    if is_multi_arm and (testbed or options.null_fit in ("sharp", "paper")):
        raise InputError(
            "With several arms, the null world keeps the other arms' effects as fitted to the log. "
            "Leave out the testbed, and any --null-fit sharp or paper."
        )
    if testbed and (has_model_options or options.null_fit != AuditOptions().null_fit):
        raise InputError("A testbed is the null world. Leave out --null-fit, --drift and --block.")
    is_sharp = options.null_fit == "sharp" and all(question.is_overall for question in questions)
    if has_model_options and is_sharp:
        raise InputError("The sharp null keeps outcomes as logged. Leave out --drift and --block.")
    if options.drift and options.null_fit == "paper":
        raise InputError(
            "The paper's null fit has no drift. Leave out either --null-fit paper or --drift."
        )


def compute_question_draws(
    trial: Trial,
    replay: Replay,
    null_factory: NullEnvironmentFactory,
    questions: list[Question],
    labels: StreamLabels,
    execution: Execution,
    custom_score: ScoreFunction | None = None,
    should_stop_early: bool = False,
) -> dict[str, QuestionDraws]:
    """Compute each question's observed scores and their null distributions.

    Noise from block resampling or a testbed can have less variance than the log's residuals at the
    decisions that matter. With either, the log-based null is therefore also run, and each question
    takes the null with the larger p-value.

    With `should_stop_early`, resampling stops once every p-value is far from significance.
    """
    options = null_factory.options

    def compute_p_value(draws: QuestionDraws) -> float:
        result = ResamplingTestResult.from_study(draws, trial.log.day_counts, trial.study)
        return float(result.run_trial_test(options.verdict).p_value)

    def is_futile(draws: QuestionDraws) -> bool:
        extreme_count = round(compute_p_value(draws) * (draws.null.score.shape[1] + 1))
        # The factor 3 is a margin, because further runs also change the standardised statistics.
        return extreme_count / (options.resamples + 1) > 3 * SIGNIFICANCE_LEVEL

    should_stop = is_futile if should_stop_early else None
    arguments = trial, replay, questions, labels, execution, custom_score, should_stop
    requested_draws = _resample_questions(null_factory, *arguments)
    if null_factory.log_based_factory is null_factory:
        return requested_draws
    log_draws = _resample_questions(null_factory.log_based_factory, *arguments)
    return {
        name: max(draws, replace(log_draws[name], is_log_based_null=True), key=compute_p_value)
        for name, draws in requested_draws.items()
    }


def _resample_questions(
    null_factory: NullEnvironmentFactory,
    trial: Trial,
    replay: Replay,
    questions: list[Question],
    labels: StreamLabels,
    execution: Execution,
    custom_score: ScoreFunction | None,
    should_stop: Callable[[QuestionDraws], bool] | None,
) -> dict[str, QuestionDraws]:
    options, update_mask = null_factory.options, trial.compute_updated_day_mask()
    method = custom_score or trial.study.audit.score
    has_logged_forecasts = replay.check.status == "no seed"
    if has_logged_forecasts and np.isnan(replay.advantage).all():
        raise InputError(
            "The algorithm's forecasts depend on its own random draws, so they must be read "
            f"from the log, which has no column {trial.study.audit.forecast_column!r}. Name "
            "that column as `forecast_column` in [audit], or give `algorithm_seed`."
        )
    plans = []
    for question in questions:
        has_contrast = method == "plain" and question.factors
        contrast = Contrast.from_question(question, replay.log.values) if has_contrast else None
        null = null_factory.build_for_question(question)
        question_labels = (*labels, question.name.casefold())
        weights = null_factory.compute_nuisance_weights(question, null)
        plans.append(
            ResamplingPlan(null, question_labels, question, contrast, update_mask, method, weights)
        )
    observed = [_score_observed_trial(trial, replay, plan, options.resamples) for plan in plans]
    check_any_eligible(trial, observed)
    bootstrap_indices, participants = None, trial.log.participants
    if options.bootstrap:
        stream = Stream.from_labels([*labels, "bootstrap"], participants, range(options.resamples))
        bootstrap_indices = (stream.draw_uniform(0) * len(participants)).astype(np.intp)
    # Logged forecasts may be on a different scale from resampled ones, so use only their signs.
    transform = _replace_means_with_scores if has_logged_forecasts else lambda draws: draws
    stopping_rule = should_stop and (lambda draws: should_stop(transform(draws)))
    completed = fill_null_draws(observed, plans, bootstrap_indices, execution, stopping_rule)
    return {
        question.name: transform(draws)
        for question, draws in zip(questions, completed, strict=True)
    }


def _replace_means_with_scores(draws: QuestionDraws) -> QuestionDraws:
    def replace_mean(scores: Scores) -> Scores:
        return scores._replace(mean_forecast=scores.score)

    return replace(
        draws,
        observed=replace_mean(draws.observed),
        null=replace_mean(draws.null),
        bootstrapped=draws.bootstrapped and replace_mean(draws.bootstrapped),
    )


def check_two_groups(question: Question, replay: Replay) -> None:
    """Check that each feature of `question` is 0/1, or has a cut within its logged range."""
    for name, cut in question.factors:
        values = replay.log.values[name][replay.log.available]
        values = values[~np.isnan(values)]
        if cut is not None and len(values) and not values.min() <= cut < values.max():
            raise InputError(
                f"The question {question.name!r} does not split the log: {name}, after any "
                f"centring and scaling, runs from {values.min():.4g} to {values.max():.4g}."
            )
        if cut is None and not np.isin(values, (0, 1)).all():
            raise InputError(
                f"The question {question.name!r} needs {name} to be 0 or 1. For another "
                f'feature give a cut, as in "{name} > {values.mean():.3g}".'
            )


def _score_observed_trial(
    trial: Trial, replay: Replay, plan: ResamplingPlan, resample_count: int
) -> QuestionDraws:
    """Score the observed forecasts, and preallocate the arrays of the null draws."""
    log, question = replay.log, plan.question
    group = question.compute_group(log.values)[..., None] if question.factors else None
    advantage = select_active_arms(replay.advantage, len(log.arms))[question.arm - 1]
    forecasts = Forecasts(advantage[..., None], log.available[..., None], group)
    if plan.contrast:
        if replay.check.status == "no seed":
            raise InputError(
                "The plain score needs the algorithm's seed. Give `algorithm_seed` in [audit], or "
                "use the smoothed score."
            )
        environment = LoggedEnvironment(trial.log, trial.variables)
        batch = trial.build_batch(replay.runs)
        forecasts = simulate_forecasts(
            environment, trial, batch, replay.seed_labels, question, plan.contrast
        )
    scores = plan.score_forecasts(forecasts)
    example_shape = (*log.action.shape, min(EXAMPLE_RUN_COUNT, resample_count))
    null_shape = len(log.participants), resample_count
    return QuestionDraws(
        Scores(*(values[:, 0] for values in scores)),
        Scores(np.empty(null_shape), np.empty(null_shape), np.empty(null_shape, np.int16)),
        example_forecast=np.full(example_shape, np.nan, np.float32),
        group_mask=None if group is None else group[..., 0] == 1,
        example_group_mask=None if group is None else np.zeros(example_shape, bool),
        is_between_participants=question.is_between_participants,
    )

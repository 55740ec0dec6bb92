"""Type I error and power of the audit on one log, for each of its questions."""

from collections.abc import Sequence
from math import isfinite
from typing import Any, NamedTuple

import pandas as pd

from jitaikit.algorithms.fixed import FixedPolicy
from jitaikit.analysis.audit.calibration.simulation import (
    MAX_CASES,
    MAX_TRIALS,
    CalibrationCase,
    check_simulation_options,
    compute_rejection_rates,
    run_cases,
)
from jitaikit.analysis.audit.calibration.true_effects import TrueEffectFactory
from jitaikit.analysis.audit.options import AuditOptions, AuditPlan, plan_audit
from jitaikit.analysis.audit.preconditions import can_resample, check_repeated_decisions
from jitaikit.analysis.audit.record import LOGGED_PROBABILITIES, RESAMPLING
from jitaikit.causal.testbed import Testbed
from jitaikit.errors import InputError
from jitaikit.io.tables import TableSource
from jitaikit.parallel.execution import Execution
from jitaikit.study.algorithm import UNKNOWN_ALGORITHM_NAME
from jitaikit.study.study import StudySource
from jitaikit.trial.randomisation import has_adaptive_probabilities
from jitaikit.trial.replay import ReplayCheck, mark_mismatches_as_fallbacks, replay_trial
from jitaikit.trial.trial import Trial
from jitaikit.utils import limits

# Default true effects, in standard errors of their estimate from the full log.
_DEFAULT_EFFECTS = (2, 4, 6)


class ErrorRates(NamedTuple):
    """The result of `estimate_error_rates`."""

    # One row per question and effect.
    table: pd.DataFrame
    replay_check: ReplayCheck
    # Whether the simulated trials were audited by resampling.
    is_resampled: bool
    # The variable to which effects were added.
    affected_variable: str


def estimate_error_rates(
    trial: Trial,
    effects: Sequence[float] | None,
    trial_count: int,
    options: AuditOptions,
    testbed: Testbed | None,
    execution: Execution,
) -> ErrorRates:
    """Estimate the audit's rejection rate for each question, at no effect and at `effects`."""
    replay = replay_trial(trial)
    if is_replayable := can_resample(trial, replay):
        trial = mark_mismatches_as_fallbacks(trial, replay)
    # A non-adaptive log has no audit itself, and only supplies contexts and residuals.
    should_resample = is_replayable or not has_adaptive_probabilities(trial.log, trial.variables)
    factory, replay_check = TrueEffectFactory(trial, replay), ReplayCheck(replay.check.status)
    cases, rows = [], []
    for question in trial.study.build_questions():
        default_effects = (
            float(f"{multiple * factory.estimate_standard_error(question):.2g}")
            for multiple in _DEFAULT_EFFECTS
        )
        for effect in sorted({0.0, *(default_effects if effects is None else effects)}):
            environment = factory.build_environment(question, effect)
            cases.append(
                CalibrationCase(environment, question, replay_check, testbed, should_resample)
            )
            rows.append({"question": question.name, "effect": effect})
    case_audits = run_cases(cases, trial_count, options, execution)
    table = pd.DataFrame(
        [
            row | compute_rejection_rates(audits, options.verdict)
            for row, audits in zip(rows, case_audits, strict=True)
        ]
    ).assign(test=RESAMPLING if should_resample else LOGGED_PROBABILITIES)
    return ErrorRates(table, replay.check, should_resample, factory.variable)


def plan_calibration(
    log: TableSource,
    study: StudySource,
    effects: Sequence[float] | None,
    trials: int,
    **options: Any,
) -> AuditPlan:
    """Plan the audit of each simulated trial. `options` are those of `plan_audit`."""
    limits.check_count("The number of trials", trials, MAX_TRIALS)
    if not all(map(isfinite, effects or ())):
        raise InputError(f"Each of `effects` must be a finite number; got {effects}.")
    plan = plan_audit(log, study, **options)
    if plan.trial.algorithm.settings.name == UNKNOWN_ALGORITHM_NAME:
        raise InputError(
            "Simulated trials need an algorithm. Add [algorithm], or pass --algorithm."
        )
    check_repeated_decisions(plan.trial)
    if isinstance(policy := plan.trial.algorithm.settings, FixedPolicy):
        raise InputError(
            f"{policy.name} does not learn, so no audit can find an effect through it."
        )
    questions = plan.trial.study.build_questions()
    check_simulation_options(plan.options, questions, plan.testbed)
    case_count = len(questions) * len(effects or [0])
    limits.check_count("The number of cases to simulate", case_count, MAX_CASES)
    return plan

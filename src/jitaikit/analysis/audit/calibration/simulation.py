"""Simulation of trials with known effects, each audited in the same way as the real trial."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from jitaikit.analysis.audit.inference import ResamplingTestResult
from jitaikit.analysis.audit.logged_probabilities import run_logged_tests
from jitaikit.analysis.audit.null_models.environments import NullEnvironment, NullEnvironmentFactory
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.preconditions import NoVerdict, check_repeated_decisions
from jitaikit.analysis.audit.resampling import partition_into_stages
from jitaikit.analysis.audit.runner import check_options, compute_question_draws
from jitaikit.causal.testbed import Testbed
from jitaikit.core.streams import StreamLabels
from jitaikit.errors import InputError
from jitaikit.parallel.execution import Execution, TaskResult, run_tasks
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.study.questions import Question
from jitaikit.trial.replay import Replay, ReplayCheck
from jitaikit.trial.trial import Trial

# Approximate number of resampled decisions per task.
_DECISIONS_PER_TASK = 3_000_000
# A batch of trials costs little more to simulate than one, so tasks grow until there are this few
# of them, or until their logs have this many decisions.
_MIN_TASK_COUNT, _MAX_LOGGED_DECISIONS = 200, 400_000
# One trial in this many is audited without early stopping.
_FULL_AUDIT_INTERVAL = 4
MAX_TRIALS, MAX_CASES = 100_000, 200
EMPTY_AUDIT_SUMMARY = {"forecast": np.nan, "count": np.nan, "eligible": 0, "flagged": 0}


def audit_simulated_trial(
    trial: Trial,
    replay: Replay,
    question: Question,
    options: AuditOptions,
    labels: StreamLabels,
    testbed: Testbed | None = None,
    should_resample: bool = True,
    should_stop_early: bool = False,
) -> dict[str, float]:
    """Audit the simulated log in `replay`, and summarise it as `summarise_test_result` does.

    The p-values are NaN if there is no verdict. If not `should_resample`, they are those of the
    test from the logged probabilities. An audit that can stop early counts no participants, because
    their p-values need every resample.
    """
    log = replay.log
    if not should_resample:
        p_value = run_logged_tests(log, trial.study, [question])[question.name].p_value
        return {**EMPTY_AUDIT_SUMMARY, "forecast": p_value, "count": p_value}
    values = {name: log.values[name] for name in trial.log.values}
    trial = replace(trial, log=replace(log, values=values))
    try:
        check_repeated_decisions(trial)
        factory = NullEnvironmentFactory(trial, replay, options, testbed)
        draws = compute_question_draws(
            trial,
            replay,
            factory,
            [question],
            labels,
            Execution(jobs=1),
            should_stop_early=should_stop_early,
        )
    except NoVerdict:
        return EMPTY_AUDIT_SUMMARY
    result = ResamplingTestResult.from_study(draws[question.name], log.day_counts, trial.study)
    summary = summarise_test_result(result)
    if (
        should_stop_early
        and len(partition_into_stages(options.resamples, len(log.participants))) > 1
    ):
        return {**summary, "eligible": 0, "flagged": 0}
    return summary


def can_stop_early(trial_index: int) -> bool:
    """Return whether the audit of a simulated trial may stop early.

    The others are chosen independently of their data, and provide the participant-level rates.
    """
    return trial_index % _FULL_AUDIT_INTERVAL != 0


def summarise_test_result(result: ResamplingTestResult) -> dict[str, float]:
    """Return both trial-level p-values, and the counts of eligible and significant participants."""
    if not result.is_eligible.any():
        return EMPTY_AUDIT_SUMMARY
    return {
        "forecast": float(result.run_trial_test("forecast").p_value),
        "count": float(result.run_trial_test("count").p_value),
        "eligible": int(result.is_eligible.sum()),
        "flagged": int((result.run_participant_tests().p_value <= SIGNIFICANCE_LEVEL).sum()),
    }


def compute_clopper_pearson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Compute the exact 95% confidence interval of a proportion (Clopper and Pearson 1934)."""
    failure_count = trial_count - success_count
    low = betaincinv(success_count, failure_count + 1, 0.025) if success_count else 0.0
    high = betaincinv(success_count + 1, failure_count, 0.975) if failure_count else 1.0
    return float(low), float(high)


def compute_rejection_rates(audits: pd.DataFrame, statistic: str) -> dict[str, float]:
    """Compute rejection rates among trials with a verdict, and among their eligible participants.

    `audits` has one row per trial, with its p-value in the column `statistic`. Participants of one
    trial may be dependent, so their 95% confidence interval is cluster-robust by trial.
    """
    tested = audits[audits[statistic].notna()]
    rejection_count, trial_count = int((tested[statistic] <= SIGNIFICANCE_LEVEL).sum()), len(tested)
    eligible_count = tested["eligible"].sum()
    participant_rate = tested["flagged"].sum() / eligible_count if eligible_count else np.nan
    total_se = np.sqrt(((tested["flagged"] - participant_rate * tested["eligible"]) ** 2).sum())
    margin = 1.96 * total_se / eligible_count if (tested["eligible"] > 0).sum() > 1 else np.nan
    low, high = compute_clopper_pearson_interval(rejection_count, trial_count)
    return {
        "trials": len(audits),
        "no_verdict": len(audits) - trial_count,
        "rate": rejection_count / trial_count if trial_count else np.nan,
        "low": low,
        "high": high,
        "participant_rate": participant_rate,
        "participant_low": np.maximum(participant_rate - margin, 0.0),
        "participant_high": np.minimum(participant_rate + margin, 1.0),
    }


class SimulationCase(Protocol):
    """A scenario whose trials are simulated and analysed, with one result per trial."""

    @property
    def decision_count(self) -> int: ...

    def run_trials(
        self, trial_indices: range, options: AuditOptions, labels: StreamLabels
    ) -> list[dict[str, float]]: ...


@dataclass(frozen=True)
class CalibrationCase:
    """The `SimulationCase` for one question and one true effect."""

    environment: NullEnvironment
    question: Question
    # The result that a replay of such a trial would have, and the testbed of its audit, if any.
    replay_check: ReplayCheck
    testbed: Testbed | None = None
    # If false, each trial gets the test from its logged probabilities.
    should_resample: bool = True

    @property
    def decision_count(self) -> int:
        return self.environment.trial.log.present.size

    def run_trials(
        self, trial_indices: range, options: AuditOptions, labels: StreamLabels
    ) -> list[dict[str, float]]:
        return [
            audit_simulated_trial(
                self.environment.trial,
                Replay(log, self.replay_check, labels, range(trial_index, trial_index + 1)),
                self.question,
                options,
                (*labels, trial_index),
                self.testbed,
                self.should_resample,
                can_stop_early(trial_index),
            )
            for trial_index, log in zip(
                trial_indices, self.environment.simulate_logs(trial_indices, labels), strict=True
            )
        ]


def check_simulation_options(
    options: AuditOptions,
    questions: list[Question],
    testbed: Testbed | None,
    is_audited: bool = True,
    test_count: int = 1,
) -> None:
    """Validate `options` for simulated trials, with the level divided among `test_count` tests."""
    if options.custom_score:
        raise InputError("A custom `score` is for `audit` only.")
    if is_audited and (options.resamples + 1) * SIGNIFICANCE_LEVEL < test_count:
        raise InputError(
            f"A p-value cannot reach {SIGNIFICANCE_LEVEL / test_count:.2g} with "
            f"{options.resamples} resamples. Increase --resamples."
        )
    check_options(options, questions, testbed)


def _run_task(task: tuple[SimulationCase, range, AuditOptions]) -> TaskResult:
    case, trial_indices, options = task
    # Common random numbers across cases keep a power curve smooth.
    results = case.run_trials(trial_indices, options, (options.seed, "simulated trial"))
    return {name: np.array([result[name] for result in results]) for name in results[0]}


def run_cases(
    cases: Sequence[SimulationCase], trial_count: int, options: AuditOptions, execution: Execution
) -> list[pd.DataFrame]:
    """Run `trial_count` trials of each case; return one table per case, with a row per trial."""
    groups = []
    for case in cases:
        batch_size = min(
            trial_count * len(cases) // _MIN_TASK_COUNT,
            _MAX_LOGGED_DECISIONS // case.decision_count,
        )
        step = min(
            max(1, _DECISIONS_PER_TASK // (case.decision_count * options.resamples), batch_size), 16
        )
        starts = range(0, trial_count, step)
        groups.append(
            [(case, range(start, min(start + step, trial_count)), options) for start in starts]
        )
    tasks = [task for group in groups for task in group]
    results = iter(run_tasks(_run_task, tasks, execution, "Analysing simulated trials"))
    return [pd.concat([pd.DataFrame(dict(next(results))) for _ in group]) for group in groups]

"""Resampling of the algorithm in null environments, in blocks that are each reduced to scores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, product
from math import ceil
from typing import Any

import numpy as np

from jitaikit.analysis.audit.forecasts import Contrast, Forecasts, simulate_forecasts
from jitaikit.analysis.audit.null_models.environments import NullEnvironment
from jitaikit.analysis.audit.null_models.nuisance import (
    adjust_for_nuisance,
    compute_min_stable_run_count,
    compute_nuisance_scores,
)
from jitaikit.analysis.audit.record import QuestionDraws
from jitaikit.analysis.audit.scores import ScoreFunction, Scores, compute_scores
from jitaikit.core.streams import StreamLabels
from jitaikit.parallel.execution import Execution, TaskResult, run_tasks
from jitaikit.study.questions import Question
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array, Mask

# Number of runs whose forecasts are stored, for display beside the observed forecasts.
EXAMPLE_RUN_COUNT = 2
# Target number of trajectories (participants x runs) in a block.
_TRAJECTORIES_PER_BLOCK = 6144
# The target is reduced if a block would hold more forecasts than this.
_MAX_BLOCK_FORECASTS = 20_000_000
# Minimum numbers of runs and of trajectories in the first stage, with early stopping.
_MIN_STAGE_RUNS, _MIN_STAGE_TRAJECTORIES = 25, 1500


def partition_into_blocks(
    null: NullEnvironment, runs: range, should_keep_trials_intact: bool = False
) -> tuple[list[list[int]], list[range]]:
    """Partition the participant indices and `runs` into groups that are simulated together.

    The partition depends on the size of the trial, never on the number of workers. All participants
    are in one group if `should_keep_trials_intact`, or if the algorithm couples them.
    """
    trial, batch = null.trial, null.build_batch(range(1))
    indices, row_count = np.arange(len(trial.log.participants)), batch.shape[0]
    block_size = max(
        1, min(_TRAJECTORIES_PER_BLOCK, _MAX_BLOCK_FORECASTS // (batch.days * batch.slots))
    )
    if trial.algorithm.has_coupled_participants:
        # Use multiples of the widest SIMD vector, and even sizes, because a short last block would
        # cost nearly as much as a full one.
        block_count = max(round(len(runs) * row_count / block_size), 1)
        groups, max_runs = [indices], 16 * ceil(len(runs) / block_count / 16)
    elif should_keep_trials_intact:
        groups, max_runs = [indices], max(block_size // row_count, 1)
    else:
        max_runs = min(block_size, len(runs))
        order = np.argsort(trial.log.day_counts, kind="stable")
        groups = np.array_split(order, -(-len(indices) // (block_size // max_runs)))
    run_blocks = [runs[start : start + max_runs] for start in range(0, len(runs), max_runs)]
    return [group.tolist() for group in groups], run_blocks


@dataclass(frozen=True)
class ResamplingPlan:
    """One question's null environment, and the settings for scoring the forecasts in it."""

    null_environment: NullEnvironment
    labels: StreamLabels
    question: Question
    contrast: Contrast | None
    # Shape (days, participants); see `compute_scores`.
    update_mask: Mask
    score_method: str | ScoreFunction
    # Shape (nuisance scores, days, slots, participants); None for no nuisance adjustment.
    nuisance_weights: Array | None = None

    def select_participants(self, participant_indices: list[int], trial: Trial) -> ResamplingPlan:
        """Restrict the plan to `participant_indices`, to which `trial` is already restricted."""
        day_count, weights = trial.log.day_count, self.nuisance_weights
        if weights is not None:
            weights = weights[:, :day_count, :, participant_indices]
        return replace(
            self,
            null_environment=self.null_environment.select_participants(participant_indices, trial),
            update_mask=self.update_mask[:day_count, participant_indices],
            nuisance_weights=weights,
        )

    def score_forecasts(self, forecasts: Forecasts) -> Scores:
        if self.question.is_between_participants:
            forecasts = forecasts.centre_across_participants()
        return compute_scores(forecasts, self.update_mask, self.score_method)


@dataclass(frozen=True)
class _ResamplingTask:
    plan: ResamplingPlan
    runs: range
    # The participants of one bootstrapped trial.
    bootstrap_indices: list[int] | None = None


def _run_resampling_task(task: _ResamplingTask) -> TaskResult:
    """Simulate and score one block. The last two axes of each array are (participants, runs)."""
    plan = task.plan
    if task.bootstrap_indices:
        trial = plan.null_environment.trial.select_participants(task.bootstrap_indices)
        plan = plan.select_participants(task.bootstrap_indices, trial.with_sequential_ids())
    null = plan.null_environment
    forecasts = simulate_forecasts(
        null.build_environment(),
        null.trial,
        null.build_batch(task.runs),
        plan.labels,
        plan.question,
        plan.contrast,
        should_record_residuals=plan.nuisance_weights is not None,
    )
    # Forecasts that are the same in all runs have a run axis of length 1.
    shape = len(null.trial.log.participants), len(task.runs)
    scores = plan.score_forecasts(forecasts)
    result = {name: np.broadcast_to(values, shape) for name, values in scores._asdict().items()}
    if plan.nuisance_weights is not None and forecasts.signed_residuals is not None:
        nuisance = compute_nuisance_scores(plan.nuisance_weights, forecasts.signed_residuals)
        result["nuisance"] = np.broadcast_to(nuisance, (len(nuisance), *shape))
    if task.runs.start == 0 and not task.bootstrap_indices:
        first_runs = np.s_[..., :EXAMPLE_RUN_COUNT]
        example = np.where(forecasts.available[first_runs], forecasts.advantage[first_runs], np.nan)
        example_shape = *example.shape[:-1], min(EXAMPLE_RUN_COUNT, len(task.runs))
        result["example_forecast"] = np.broadcast_to(example, example_shape).astype(np.float32)
        if (group := forecasts.group) is not None:
            result["example_high"] = np.broadcast_to(group[first_runs] == 1, example_shape)
    return result


def fill_null_draws(
    question_draws: Sequence[QuestionDraws],
    plans: Sequence[ResamplingPlan],
    bootstrap_indices: Array | None,
    execution: Execution,
    should_stop: Callable[[QuestionDraws], bool] | None = None,
) -> list[QuestionDraws]:
    """Run the resamples of each question, and fill in its null scores.

    Parameters
    ----------
    question_draws : sequence of QuestionDraws
        Observed scores, with preallocated null and example arrays that are written in place.
    plans : sequence of ResamplingPlan
        The plan of each question.
    bootstrap_indices : ndarray of shape (participants, resamples), or None
        The participant in each row of each bootstrapped trial.
    execution : Execution
        How to run the tasks.
    should_stop : callable, optional
        Early stopping rule. Resampling proceeds in stages, and stops once it is true for every
        question. With a bootstrap there is only one stage.

    Returns
    -------
    list of QuestionDraws
        The draws of the completed resamples, with any nuisance adjustment and bootstrap applied.
    """
    trial = plans[0].null_environment.trial
    participant_count, resample_count = question_draws[0].null.score.shape
    buffers = [_build_output_arrays(*pair) for pair in zip(question_draws, plans, strict=True)]
    nuisance_count = max(
        0 if plan.nuisance_weights is None else len(plan.nuisance_weights) for plan in plans
    )
    is_staged = should_stop and bootstrap_indices is None
    min_run_count = compute_min_stable_run_count(nuisance_count) if is_staged else resample_count
    # If participants are coupled, as by pooling, each bootstrapped trial must be simulated.
    bootstrap_trials = []
    if bootstrap_indices is not None and trial.algorithm.has_coupled_participants:
        bootstrap_trials = bootstrap_indices.T.tolist()
    select_subtrial = cache(trial.select_participants)
    for stage in partition_into_stages(resample_count, participant_count, min_run_count):
        layouts = [
            partition_into_blocks(
                plan.null_environment, stage, plan.question.is_between_participants
            )
            for plan in plans
        ]
        tasks = []
        for plan, (groups, run_blocks) in zip(plans, layouts, strict=True):
            for indices in groups:
                subplan = plan.select_participants(indices, select_subtrial(tuple(indices)))
                tasks += [_ResamplingTask(subplan, runs) for runs in run_blocks]
            for run, indices in enumerate(bootstrap_trials):
                tasks.append(_ResamplingTask(plan, range(run, run + 1), indices))
        # The results are consumed in the order of `tasks`.
        results = iter(run_tasks(_run_resampling_task, tasks, execution, "Resampling"))
        completed = []
        for draws, plan, arrays, layout in zip(
            question_draws, plans, buffers, layouts, strict=True
        ):
            for indices, runs in product(*layout):
                _write_block(next(results), arrays, indices, runs)
            draws = replace(draws, null=Scores(*(values[:, : stage.stop] for values in draws.null)))
            if plan.nuisance_weights is not None and not bootstrap_trials:
                null_nuisance = arrays["nuisance"][..., : stage.stop]
                nuisance = np.dstack([arrays["observed_nuisance"], null_nuisance])
                draws = _adjust_mean_forecasts(draws, nuisance, trial.algorithm.pooled)
            if bootstrap_indices is not None:
                draws = _add_bootstrap_scores(draws, bootstrap_indices, results, trial)
            completed.append(draws)
        if should_stop and all(map(should_stop, completed)):
            break
    return completed


def _build_output_arrays(draws: QuestionDraws, plan: ResamplingPlan) -> dict[str, Any]:
    """Return the destination of each array in a task result, and the observed nuisance scores."""
    arrays = {"example_forecast": draws.example_forecast, "example_high": draws.example_group_mask}
    if (weights := plan.nuisance_weights) is not None:
        arrays["nuisance"] = np.empty((len(weights), *draws.null.score.shape), np.float32)
        signed_residuals = plan.null_environment.compute_signed_residuals(plan.question.arm)
        arrays["observed_nuisance"] = compute_nuisance_scores(weights, signed_residuals)
    return arrays | draws.null._asdict()


def partition_into_stages(
    resample_count: int, participant_count: int, min_run_count: int = 0
) -> list[range]:
    """Partition the resamples into stages for early stopping, doubling the total at each stage.

    No stage is very short, because its overhead would exceed what stopping could save.
    """
    bounds = [0]
    stop = max(min_run_count, _MIN_STAGE_RUNS, _MIN_STAGE_TRAJECTORIES // participant_count)
    while stop < 0.6 * resample_count:
        bounds.append(stop)
        stop *= 2
    return [range(*pair) for pair in pairwise([*bounds, resample_count])]


def _write_block(
    result: TaskResult, arrays: Mapping[str, Any], participant_indices: list[int], runs: range
) -> None:
    """Copy `result` into `arrays`, whose last two axes are (participants, runs)."""
    for name, block in result.items():
        leading_slices = (slice(size) for size in block.shape[:-2])
        run_slice = slice(runs.start, runs.start + block.shape[-1])
        arrays[name][*leading_slices, participant_indices, run_slice] = block


def _adjust_mean_forecasts(draws: QuestionDraws, nuisance: Array, is_pooled: bool) -> QuestionDraws:
    """Adjust for `nuisance`, shape (scores, participants, 1 + resamples), observed first."""
    means = np.column_stack([draws.observed.mean_forecast, draws.null.mean_forecast])
    means = adjust_for_nuisance(means, nuisance, is_pooled)
    return replace(
        draws,
        observed=draws.observed._replace(mean_forecast=means[:, 0]),
        null=draws.null._replace(mean_forecast=means[:, 1:]),
    )


def _add_bootstrap_scores(
    draws: QuestionDraws, bootstrap_indices: Array, results: Iterator[TaskResult], trial: Trial
) -> QuestionDraws:
    """Add the bootstrapped trials' scores, from `results` if participants are coupled."""
    if trial.algorithm.has_coupled_participants:
        trial_results = [next(results) for _ in bootstrap_indices.T]
        scores = [np.hstack([result[name] for result in trial_results]) for name in Scores._fields]
    else:
        # Offset the run by the row, so that a participant drawn twice contributes different runs.
        row_count, resample_count = bootstrap_indices.shape
        runs = (np.arange(row_count)[:, None] + np.arange(resample_count)) % resample_count
        scores = [values[bootstrap_indices, runs] for values in draws.null]
    return replace(draws, bootstrap_indices=bootstrap_indices, bootstrapped=Scores(*scores))

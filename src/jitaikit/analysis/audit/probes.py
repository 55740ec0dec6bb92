"""Probes: a pooled algorithm's daily forecast in fixed states, with pointwise null bands.

Each state has its own null environment, in which the advantage in that state is 0.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jitaikit.analysis.audit.null_models.environments import NullEnvironment, NullEnvironmentFactory
from jitaikit.analysis.audit.record import ProbeDraws
from jitaikit.analysis.audit.resampling import partition_into_blocks
from jitaikit.core.contracts import Batch, Environment
from jitaikit.core.loop import simulate_days
from jitaikit.core.streams import StreamLabels
from jitaikit.environments.logged import LoggedEnvironment
from jitaikit.errors import InputError
from jitaikit.parallel.execution import Execution, TaskResult, run_tasks
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array

ProbeState = Mapping[str, float]


def build_probe_states(trial: Trial) -> list[ProbeState]:
    """Return every combination of the feature values in the study's [audit.probes]."""
    levels = trial.study.audit.probes
    if not levels:
        return []
    terms = trial.study.get_outcome_terms()
    if (
        not trial.algorithm.pooled
        or trial.algorithm.draws_own
        or terms is None
        or trial.log.is_multi_arm
    ):
        raise InputError(
            "[audit.probes] is for a pooled algorithm with two arms and no random draws of its "
            "own, in a study that names the `advantage` terms."
        )
    levels = {trial.variables.resolve(name): values for name, values in levels.items()}
    required_names = {node.key for term in terms[1] for node in trial.variables.resolve_term(term)}
    if missing_names := sorted(required_names - levels.keys()):
        raise InputError(f"[audit.probes] needs values for {', '.join(missing_names)} as well.")
    return [dict(zip(levels, state, strict=True)) for state in itertools.product(*levels.values())]


def _simulate_paths(
    environment: Environment,
    trial: Trial,
    batch: Batch,
    labels: Sequence[str | int],
    states: Sequence[ProbeState],
) -> Array:
    """Return the first slot's forecast in each of `states`, shape (states, clock days, runs)."""
    changes = [{name: np.full((1, 1), value) for name, value in state.items()} for state in states]
    paths = np.empty((len(states), batch.days, len(batch.runs)))
    days = simulate_days(
        environment,
        trial.algorithm,
        batch,
        labels,
        lambda situation: changes * (situation.slot == 1),
    )
    for day in days:
        for path, decision in zip(paths, day.steps[0].counterfactual_decisions, strict=True):
            # Participants share the posterior, so take any forecast that is not NaN.
            path[day.number - 1] = np.fmax.reduce(decision.advantage, axis=0)
    return np.nan_to_num(paths)


@dataclass(frozen=True)
class _ProbeTask:
    null_environment: NullEnvironment
    runs: range
    labels: StreamLabels
    state: ProbeState


def _run_probe_task(task: _ProbeTask) -> TaskResult:
    null = task.null_environment
    paths = _simulate_paths(
        null.build_environment(), null.trial, null.build_batch(task.runs), task.labels, [task.state]
    )
    return {"paths": paths[0]}


def compute_probe_draws(
    trial: Trial,
    states: Sequence[ProbeState],
    null_factory: NullEnvironmentFactory,
    labels: StreamLabels,
    execution: Execution,
) -> ProbeDraws:
    """Compute the observed forecast path in each of `states`, and its null distribution."""
    environment = LoggedEnvironment(trial.log, trial.variables)
    observed_paths = _simulate_paths(environment, trial, trial.build_batch(range(1)), [0], states)
    nulls = [*map(null_factory.build_for_probe, states)]
    _, run_blocks = partition_into_blocks(nulls[0], range(null_factory.options.resamples))
    tasks = [
        _ProbeTask(null, runs, (*labels, "probe", repr(sorted(state.items()))), state)
        for state, null in zip(states, nulls, strict=True)
        for runs in run_blocks
    ]
    results = iter(run_tasks(_run_probe_task, tasks, execution, "Resampling the probes"))
    null_paths = [np.hstack([next(results)["paths"] for _ in run_blocks]) for _ in states]
    return ProbeDraws(
        np.array([list(state.values()) for state in states]),
        observed_paths[..., 0],
        np.array([np.quantile(paths, [0.025, 0.5, 0.975], axis=1) for paths in null_paths]),
        np.array([paths.mean(axis=0) for paths in null_paths]),
    )

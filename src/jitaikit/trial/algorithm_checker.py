"""Contract checks for a custom algorithm, which run it on a small part of a log."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from jitaikit.algorithms.custom.settings import CustomAlgorithm
from jitaikit.core.contracts import Day, Situation
from jitaikit.core.loop import Agent, run_agent
from jitaikit.environments.logged import LoggedEnvironment
from jitaikit.errors import InputError
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array

_PARTICIPANT_COUNT, _RUNS, _EXTRA_DAY_COUNT = 3, range(3), 100


class _PurityProbe:
    """A learner proxy that repeats calls to `decide`, or skips them on the `cached_days`."""

    def __init__(self, agent: Agent, should_repeat: bool, cached_days: Sequence[Day]) -> None:
        self.learner = agent.learner
        self.should_repeat, self.cached_days = should_repeat, cached_days

    def decide(self, situation: Situation) -> object:
        if situation.day <= len(self.cached_days):
            return self.cached_days[situation.day - 1].steps[situation.slot - 1].decision
        decision = self.learner.decide(situation)
        if self.should_repeat:
            self.learner.decide(situation)
        return decision

    def end_day(self, day: Day) -> None:
        self.learner.end_day(day)


def _run_days(
    trial: Trial,
    runs: range = _RUNS,
    seed: int = 0,
    should_impose_actions: bool = False,
    extra_day_count: int = 0,
    should_repeat: bool = False,
    cached_days: Sequence[Day] = (),
) -> list[Day]:
    """Run the algorithm on the logged states. On `cached_days` it learns but does not decide."""
    batch = trial.build_batch(runs)
    agent = Agent(trial.algorithm, replace(batch, days=batch.days + extra_day_count), [seed])
    agent.learner = _PurityProbe(agent, should_repeat, cached_days)  # type: ignore[assignment]
    environment = LoggedEnvironment(
        trial.log, trial.variables, should_impose_actions=should_impose_actions
    )
    return list(islice(run_agent(environment, agent), batch.days))


def _stack_decisions(days: Iterable[Day]) -> Array:
    """Stack probabilities and forecasts as (steps, 2, [arms,] participants, runs).

    Both are 0 at unavailable decisions.
    """
    return np.array(
        [np.where(step.available, step.decision, 0) for day in days for step in day.steps]
    )


def _is_different(first: Array, second: Array) -> bool:
    return not np.allclose(first, second, rtol=1e-7, atol=1e-9, equal_nan=True)


def check_custom_algorithm(trial: Trial) -> Trial:
    """Check a custom algorithm's contract, and return the trial with `has_detected_draws` set.

    A trial with a built-in algorithm is returned unchanged. Mutated inputs and out-of-range
    probabilities are detected on every call to the learner, here and later.
    """
    algorithm = trial.algorithm
    if not isinstance(algorithm.settings, CustomAlgorithm):
        return trial
    sample = trial
    if not algorithm.schedule.wait_for_participants:
        by_decision_count = np.argsort(-trial.log.available.sum(axis=(0, 1)), kind="stable")
        sample = trial.select_participants(sorted(by_decision_count[:_PARTICIPANT_COUNT]))
    sample = sample.drop_derived_values()
    days = _run_days(sample)
    reference = _stack_decisions(days)

    def check_decisions(actual_days: list[Day], problem: str, expected: Array = reference) -> None:
        step_count = len(actual_days) * sample.log.slot_count
        if _is_different(expected[:step_count], _stack_decisions(actual_days)):
            raise InputError(f"Your algorithm {problem}")

    check_decisions(
        _run_days(sample),
        "is unseeded: two runs with the same seed differ. Draw only from the `stream` or `rng` "
        "that it is given, and keep no state in classes or modules.",
    )
    check_decisions(
        _run_days(sample, _RUNS[-1:]),
        "mixes runs: one gives other results when it is run alone. Keep the last axis of every "
        "array for the runs, and never reduce over it.",
        reference[..., -1:],
    )
    last_index = len(sample.log.participants) - 1
    # With calendar-based updates, a participant who is run alone may get different clock days.
    if not algorithm.is_calendar_based:
        check_decisions(
            _run_days(sample.select_participants([last_index])),
            "mixes participants: one gives other results when run alone. If it is meant to learn "
            "across them, set `pooled = True`.",
            reference[..., -1:, :],
        )
    elif last_index:
        entry_delay = max(sample.log.day_count // 2, 1)
        entry_days = np.array([0] * last_index + [entry_delay])
        staggered = replace(sample, log=replace(sample.log, entry_days=entry_days))
        check_decisions(
            _run_days(staggered.select_participants(range(last_index)))[:entry_delay],
            "depends on participants who have yet to enter, whom a live trial does not know. "
            "Count and average only where `present` is true.",
            _stack_decisions(_run_days(staggered))[..., :last_index, :],
        )
    check_decisions(
        _run_days(sample, extra_day_count=_EXTRA_DAY_COUNT),
        "depends on the trial's length, which a live trial does not know. Use `batch.days` only "
        "to size arrays, and make a planned length one of its settings.",
    )
    impurity = (
        "learns in `decide`: repeating or skipping a call changes later decisions. The audit calls "
        "it on counterfactual states, and a live trial is rebuilt from its log, so change its "
        "state only when it updates."
    )
    check_decisions(_run_days(sample, should_repeat=True), impurity)
    check_decisions(_run_days(sample, cached_days=days[: len(days) // 2]), impurity)
    first, second = (
        _stack_decisions(_run_days(sample, range(1), seed, should_impose_actions=True))
        for seed in (0, 1)
    )
    has_draws = algorithm.settings.algorithm.draws_own or _is_different(first, second)
    return replace(trial, algorithm=replace(algorithm, has_detected_draws=has_draws))

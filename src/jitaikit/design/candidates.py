"""Candidates: algorithms configured to run on a testbed."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jitaikit.algorithms.custom.settings import CustomAlgorithm, is_code_reference
from jitaikit.algorithms.fixed import FixedPolicy
from jitaikit.causal.testbed import Testbed
from jitaikit.core.contracts import Batch
from jitaikit.core.loop import simulate_days
from jitaikit.core.model.variables import NET_REWARD
from jitaikit.core.trial_log import TrialLog, record_trial_logs
from jitaikit.environments.testbed import TestbedEnvironment, ValueSource
from jitaikit.study.algorithm import (
    StudyAlgorithm,
    is_study_source,
    resolve_algorithm,
    with_declared_variables,
)
from jitaikit.study.study import Study, read_study
from jitaikit.study.testbed_matching import VariableMatch, build_sources, match_variables
from jitaikit.trial.algorithm_checker import check_custom_algorithm
from jitaikit.trial.trial import Trial

# The planner receives the testbed's true equations, so no real trial can run it.
PLANNER = "planner"
# Simulated calendars start on a Monday.
_FIRST_DATE = datetime.date(2001, 1, 1)
# Size of the simulated log on which a custom algorithm is checked.
_CHECK_DAY_COUNT, _CHECK_PARTICIPANT_COUNT = 22, 3
_MAX_DAYS_WITH_ROUNDING = 365


@dataclass(frozen=True)
class Candidate:
    """An algorithm and the testbed on which it runs."""

    algorithm: StudyAlgorithm
    testbed: Testbed
    # The testbed's counterpart of each study variable.
    matches: Mapping[str, VariableMatch]

    def build_environment(self, day_count: int) -> TestbedEnvironment:
        return TestbedEnvironment(
            self.testbed, build_sources(self.matches, self.algorithm.variables), day_count
        )

    def build_batch(self, day_count: int, runs: range) -> Batch:
        """Build a batch, with staggered entry if the algorithm depends on the calendar."""
        testbed, algorithm = self.testbed, self.algorithm
        batch = Batch(testbed.participants, runs, day_count, testbed.graph.slots)
        if testbed.entry_days is None or not algorithm.is_calendar_based:
            return batch
        return replace(
            batch,
            days=day_count + int(testbed.entry_days.max()),
            entry=tuple(testbed.entry_days.tolist()),
        )

    def select_participants(self, participants: Sequence[str]) -> Self:
        """Select participants by id. The result identifies them by their aliases."""
        algorithm = self.algorithm
        if algorithm.testbed:
            algorithm = replace(algorithm, testbed=algorithm.testbed.apply_aliases())
        testbed = self.testbed.select_participants(participants).apply_aliases()
        return replace(self, algorithm=algorithm, testbed=testbed)

    def simulate_log(
        self,
        day_count: int,
        labels: Sequence[str | int],
        extra_sources: Mapping[str, ValueSource] | None = None,
        run: range = range(1),
    ) -> TrialLog:
        """Simulate one trial, logging the study's variables, the reward and `extra_sources`."""
        algorithm, environment = self.algorithm, self.build_environment(day_count)
        extra_sources = extra_sources or {}
        environment = replace(environment, sources={**(environment.sources or {}), **extra_sources})
        batch = self.build_batch(day_count, run)
        names = {*algorithm.study.variables.by_name, NET_REWARD, *extra_sources}
        names.discard(algorithm.variables.action)
        (log,) = record_trial_logs(
            simulate_days(environment, algorithm, batch, labels),
            batch,
            sorted(names),
            algorithm.variables.arms,
        )
        if (entry_days := self.testbed.entry_days) is None and not algorithm.schedule.weekday:
            return log
        entry_days = np.zeros(len(log.participants), int) if entry_days is None else entry_days
        return replace(log, entry_days=entry_days, first_date=_FIRST_DATE)

    def dump_algorithm_settings(self) -> dict[str, Any]:
        """Dump the algorithm's settings, including defaults and excluding None and empty tables."""
        settings = self.algorithm.settings.model_dump(mode="json", exclude_none=True)
        return {name: value for name, value in settings.items() if value != {}}

    def list_warnings(self, name: str, day_count: int) -> list[str]:
        has_rounding = getattr(self.algorithm.settings, "decimals", None) is not None
        if not has_rounding or day_count <= _MAX_DAYS_WITH_ROUNDING:
            return []
        return [
            f"{name} rounds its covariance, as its authors' code does. By about day 400 that sets "
            "every coefficient to 0, and it then always treats. For so long a trial use "
            "brlsvi-shared, which is the same without the rounding."
        ]

    def build_trial(self, log: TrialLog) -> Trial:
        """Build a trial from only those values of `log` that the study would read from a file."""
        values = {name: log.values[name] for name in self.matches}
        return Trial(replace(log, values=values), self.algorithm)


def build_candidate(
    testbed: Testbed,
    source: Any,
    settings: Mapping[str, Any] | None = None,
    study: Study | None = None,
) -> Candidate:
    """Resolve the algorithm `source`, apply `settings` and match its variables to `testbed`.

    If `source` is a study, it runs exactly as written. Any other algorithm gets the variables of
    `study`, or else those of the testbed. A learner from the catalogue also gets the testbed's
    scales, and a custom algorithm is checked on a short simulated log.
    """
    if isinstance(source, StudyAlgorithm) and isinstance(source.settings, FixedPolicy):
        settings = {"probability": source.settings.probability, **(settings or {})}
        source = source.settings.name
    is_built_in = (
        isinstance(source, str) and not is_study_source(source) and not is_code_reference(source)
    )
    if is_study_source(source):
        algorithm = resolve_algorithm(source, None, settings)
    else:
        if source == PLANNER:
            study, testbed = None, replace(testbed, column_transforms={})
        study = study or _build_testbed_study(testbed)
        if is_built_in:
            graph = study.graph or testbed.graph.text
            study = with_declared_variables(study, algorithm=None).replace_settings(graph=graph)
        algorithm = resolve_algorithm(
            source, study, settings, testbed if source == PLANNER else None
        )
    candidate = Candidate(algorithm, testbed, match_variables(algorithm.study.variables, testbed))
    if is_built_in:
        scales = _convert_scales(candidate)
        if algorithm.settings.with_scales(scales) != algorithm.settings:
            return replace(
                candidate, algorithm=resolve_algorithm(algorithm, None, {"scales": scales})
            )
    if isinstance(algorithm.settings, CustomAlgorithm):
        participant_count = max(_CHECK_PARTICIPANT_COUNT, algorithm.schedule.wait_for_participants)
        subset = candidate.select_participants(testbed.participants[:participant_count])
        log = subset.simulate_log(_CHECK_DAY_COUNT, [0])
        return replace(candidate, algorithm=check_custom_algorithm(Trial(log, algorithm)).algorithm)
    return candidate


def _build_testbed_study(testbed: Testbed) -> Study:
    """Build a study of the testbed's variables, with the column transforms used in fitting it."""
    features = {
        testbed.graph.variables[name].column: {
            "column": transform.column,
            **transform.transform_settings,
        }
        for name, transform in testbed.column_transforms.items()
        if transform.transform_settings
    }
    return read_study({"graph": testbed.graph.text, "features": features})


def _convert_scales(candidate: Candidate) -> dict[str, tuple[float, float]]:
    """Convert the testbed's (centre, scale) of each variable to the study's units."""
    testbed, scales = candidate.testbed, {}
    for name, (node, study_transform, testbed_transform) in candidate.matches.items():
        if not node.lag and node.name in testbed.scales and not study_transform.equals:
            centre, scale = scales[name] = testbed.scales[node.name]
            if study_transform.transform_settings != testbed_transform.transform_settings:
                endpoints = np.array([centre, centre + scale])
                low, high = candidate.matches[name].to_observed_value(endpoints).tolist()
                scales[name] = low, abs(high - low) or 1.0
    for name in candidate.algorithm.study.variables.derivations.keys() & testbed.scales.keys():
        scales[name] = testbed.scales[name]
    return scales

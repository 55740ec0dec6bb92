"""Tuning and comparison of algorithms on the variants of a testbed."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jitaikit.algorithms.custom.loader import get_object_name
from jitaikit.algorithms.custom.settings import CustomAlgorithm
from jitaikit.algorithms.registry import parse_algorithm_settings
from jitaikit.causal.testbed import Testbed
from jitaikit.design.candidates import PLANNER, Candidate, build_candidate
from jitaikit.design.experiment import (
    AlgorithmSection,
    Experiment,
    deduplicate_ids,
    get_default_algorithms,
)
from jitaikit.design.gains import (
    build_gain_tables,
    compute_standard_error,
    compute_standardised_effect,
)
from jitaikit.design.rollouts import Rollout, RolloutTotals, run_rollouts
from jitaikit.errors import InputError
from jitaikit.parallel.execution import Execution
from jitaikit.study.algorithm import is_study_source
from jitaikit.study.study import Study, StudySource
from jitaikit.testbeds.loader import TestbedSource
from jitaikit.testbeds.storage import compute_testbed_hash
from jitaikit.utils.input_tracking import strip_absolute_directory

# Minimum and maximum number of repeats for estimating the standardised treatment effect.
EFFECT_REPEATS = 20, 300
# The algorithm against which every gain is measured.
_BASELINE = "never"


class AlgorithmConfiguration(NamedTuple):
    """An algorithm with one choice of settings, as a candidate for each variant."""

    candidates: Mapping[str, Candidate]
    tuned_settings: Mapping[str, Any]

    @property
    def first_candidate(self) -> Candidate:
        """The first variant's candidate, which represents all where only the settings matter."""
        return next(iter(self.candidates.values()))

    def to_record(self) -> dict[str, Any]:
        settings = self.first_candidate.dump_algorithm_settings()
        return {"use": settings.pop("name"), **settings}


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_algorithms`."""

    tables: dict[str, pd.DataFrame]
    # The complete settings of each algorithm.
    algorithms: dict[str, dict[str, Any]]
    notes: list[str]


def run_experiment(
    experiment: Experiment,
    testbed_source: TestbedSource,
    study_source: StudySource | None,
    algorithm_objects: Mapping[str, Any],
    execution: Execution,
) -> tuple[dict[str, pd.DataFrame], dict[str, Any]]:
    """Load the testbeds and compare the algorithms; return the tables and `run.json`."""
    testbeds, warnings = experiment.load_testbeds(testbed_source)
    study = experiment.load_study(study_source)
    comparison = compare_algorithms(experiment, testbeds, algorithm_objects, study, execution)
    first_testbed = next(iter(testbeds.values()))
    record = {
        "settings": experiment.to_record(),
        "seed": experiment.seed,
        "algorithms": comparison.algorithms,
        "testbed": first_testbed.description
        or f"the testbed {get_object_name(experiment.testbed) or 'given'}",
        "synthetic": not first_testbed.is_private,
        "reward": first_testbed.graph.reward,
        "noise": first_testbed.noise,
        "recruitment": first_testbed.recruitment,
        "dropout": first_testbed.dropout,
        "testbed_sha256": {
            name: compute_testbed_hash(testbed) for name, testbed in testbeds.items()
        },
        "notes": [*warnings, *comparison.notes],
    }
    return comparison.tables, record


def compare_algorithms(
    experiment: Experiment,
    testbeds: Mapping[str, Testbed],
    algorithm_objects: Mapping[str, Any],
    study: Study | None,
    execution: Execution,
) -> Comparison:
    """Tune the algorithms that have a grid, then evaluate all on the held-out participants.

    `algorithm_objects` holds the algorithms that were passed as Python objects, by name.
    """
    grids, notes = _build_grids(experiment, testbeds, algorithm_objects, study)
    configurations = {name: grid[0] for name, grid in grids.items()}
    first_testbed = next(iter(testbeds.values()))
    evaluation_ids, tables = first_testbed.participants, {}
    if tuning_grids := {name: grid for name, grid in grids.items() if len(grid) > 1}:
        tuning_ids = deduplicate_ids(experiment.tuning.participants or evaluation_ids[::2])
        evaluation_ids = tuple(name for name in evaluation_ids if name not in tuning_ids)
        if not evaluation_ids:
            raise InputError(
                "Tuning must leave some participants to report on. List fewer `participants` in "
                "[tuning]."
            )
        first_testbed.select_participants(tuning_ids)  # Raises InputError for an unknown id.
        tables["tuning"] = _tune_algorithms(
            experiment, tuning_grids, testbeds, tuning_ids, execution
        )
        for name, rows in tables["tuning"].groupby("algorithm"):
            configurations[name] = tuning_grids[name][rows["chosen"].to_numpy().argmax()]
        notes.append(
            f"Settings were chosen on {len(tuning_ids)} participants, and every figure is for the "
            f"other {len(evaluation_ids)}. A pooled learner learned from all of them each time."
        )
    gain_tables, totals = _evaluate_algorithms(
        experiment, configurations, testbeds, evaluation_ids, execution
    )
    settings = {name: configuration.to_record() for name, configuration in configurations.items()}
    return Comparison(
        tables | gain_tables, settings, notes + _list_warnings(experiment, configurations, totals)
    )


def _list_warnings(
    experiment: Experiment,
    configurations: Mapping[str, AlgorithmConfiguration],
    totals: Mapping[str, list[RolloutTotals]],
) -> list[str]:
    algorithms = {
        name: configuration.first_candidate.algorithm
        for name, configuration in configurations.items()
    }
    notes = []
    if in_warm_up := [
        name
        for name, algorithm in algorithms.items()
        if algorithm.settings.get_warm_up().is_active(experiment.days)
    ]:
        notes.append(
            f"Still in the warm-up at the end, so never learning: {', '.join(in_warm_up)}."
        )
    for name, configuration in configurations.items():
        notes += configuration.first_candidate.list_warnings(name, experiment.days)
    if scaled := [
        name for name, algorithm in algorithms.items() if getattr(algorithm.settings, "scales", {})
    ]:
        notes.append(
            f"These standardise their inputs by `scales`, a setting that "
            f"a trial must give them too: {', '.join(scaled)}. `simulate` writes it down."
        )
    for name, algorithm in algorithms.items():
        transformed = ", ".join(
            variable_name
            for variable_name, variable in algorithm.variables.by_name.items()
            if variable.column_transform and variable.column_transform.transform_settings
        )
        if transformed and isinstance(algorithm.settings, CustomAlgorithm):
            notes.append(f"{name} saw these as the study transforms them: {transformed}.")
    for name, variant_totals in totals.items():
        if fallback_count := sum(total.fallback_counts.sum() for total in variant_totals):
            fraction = fallback_count / sum(
                total.available_counts.sum() for total in variant_totals
            )
            notes.append(
                f"{name} lacked a value at {fraction:.1%} of its decisions, and there treated with "
                f"probability {algorithms[name].fallback_probability:g}."
            )
    return notes


def _evaluate_algorithms(
    experiment: Experiment,
    configurations: Mapping[str, AlgorithmConfiguration],
    testbeds: Mapping[str, Testbed],
    participants: Sequence[str],
    execution: Execution,
) -> tuple[dict[str, pd.DataFrame], dict[str, list[RolloutTotals]]]:
    """Return the gain tables of all variants, and each algorithm's totals per variant."""
    rollouts = {}
    for variant, testbed in testbeds.items():
        baseline = Rollout(
            build_candidate(testbed, _BASELINE),
            day_count=experiment.days,
            repeat_count=experiment.repeats,
            labels=(experiment.seed,),
            scored_participants=tuple(participants),
        )
        rollouts[variant, "baseline", ""] = baseline
        for name, configuration in configurations.items():
            candidate = configuration.candidates[variant]
            rollouts[variant, "candidate", name] = baseline._replace(candidate=candidate)
        # The standardised effect is the planner's under random noise, if the planner applies.
        repeat_count = int(np.clip(baseline.repeat_count, *EFFECT_REPEATS))
        with suppress(InputError):
            for name in PLANNER, _BASELINE:
                candidate = build_candidate(replace(testbed, noise="random"), name)
                rollouts[variant, "effect", name] = baseline._replace(
                    candidate=candidate,
                    repeat_count=repeat_count,
                    labels=(*baseline.labels, "effect"),
                )
    totals = run_rollouts(rollouts, execution, "Comparing")

    variant_tables = {}
    for variant in testbeds:
        totals_by_name = {name: totals[variant, "candidate", name] for name in configurations}
        pooled_names = {
            name
            for name in configurations
            if rollouts[variant, "candidate", name].candidate.algorithm.pooled
        }
        variant_tables[variant] = build_gain_tables(
            totals_by_name, totals[variant, "baseline", ""], participants, pooled_names
        )
        gains = variant_tables[variant]["gains"]
        gains["standardised_effect"] = np.nan
        if (variant, "effect", PLANNER) in totals:
            gains["standardised_effect"] = compute_standardised_effect(
                totals[variant, "effect", PLANNER].reward,
                totals[variant, "effect", _BASELINE].reward,
            )
        gains["ceiling"] = [
            configuration.to_record()["use"] == PLANNER for configuration in configurations.values()
        ]
    tables = {
        name: pd.concat(
            {variant: frames[name] for variant, frames in variant_tables.items()}, names=["variant"]
        )
        .reset_index(level=0)
        .reset_index(drop=True)
        for name in next(iter(variant_tables.values()))
    }
    return tables, {
        name: [totals[variant, "candidate", name] for variant in testbeds]
        for name in configurations
    }


def _build_grids(
    experiment: Experiment,
    testbeds: Mapping[str, Testbed],
    algorithm_objects: Mapping[str, Any],
    study: Study | None,
) -> tuple[dict[str, list[AlgorithmConfiguration]], list[str]]:
    """Build and validate every algorithm's configurations, before any rollout starts.

    Also return a note for each default algorithm that is skipped because it does not apply.
    """
    grids: dict[str, list[AlgorithmConfiguration]] = {}
    notes, processed_names = [], set()
    for requested in dict.fromkeys(
        experiment.algorithms or [*get_default_algorithms(), *experiment.algorithm]
    ):
        name = (
            requested
            if requested in algorithm_objects
            else experiment.resolve_algorithm_name(requested)
        )
        section = experiment.algorithm.get(name, AlgorithmSection())
        source = experiment.resolve_path(algorithm_objects.get(name, section.use or name))
        if name in processed_names:
            continue
        label = strip_absolute_directory(name)
        if label in grids:
            label += f" ({len(grids) + 1})"
        processed_names.add(name)
        try:
            grids[label] = [
                AlgorithmConfiguration(
                    {
                        variant: build_candidate(testbed, source, settings, study)
                        for variant, testbed in testbeds.items()
                    },
                    tuned_settings,
                )
                for settings, tuned_settings in section.expand_grid()
            ]
        except InputError as error:
            if experiment.algorithms or name in experiment.algorithm:
                raise
            notes.append(str(error))
    for name in experiment.algorithm.keys() - processed_names:
        # Validate unused sections, or a misspelt heading would leave an algorithm on its defaults.
        section = experiment.algorithm[name]
        if not is_study_source(source := experiment.resolve_path(section.use or name)):
            parse_algorithm_settings({**section.expand_grid()[0][0], "name": source})
    return grids, notes


def _tune_algorithms(
    experiment: Experiment,
    grids: Mapping[str, list[AlgorithmConfiguration]],
    testbeds: Mapping[str, Testbed],
    participants: Sequence[str],
    execution: Execution,
) -> pd.DataFrame:
    """Tabulate each configuration's gain, and mark the best of each algorithm as `chosen`.

    Gains are averaged over the variants, because one configuration is used for all of them.
    """
    candidates = {
        (variant, "", -1): build_candidate(testbed, _BASELINE)
        for variant, testbed in testbeds.items()
    }
    for name, grid in grids.items():
        for index, configuration in enumerate(grid):
            candidates |= {
                (variant, name, index): candidate
                for variant, candidate in configuration.candidates.items()
            }
    rollouts = {
        key: Rollout(
            candidate,
            day_count=experiment.days,
            repeat_count=experiment.tuning.repeats,
            labels=(experiment.seed, "tuning"),
            scored_participants=tuple(participants),
        )
        for key, candidate in candidates.items()
    }
    totals = run_rollouts(rollouts, execution, "Tuning")
    rows = []
    for name, grid in grids.items():
        for index, configuration in enumerate(grid):
            gains = [
                totals[variant, name, index].reward - totals[variant, "", -1].reward
                for variant in testbeds
            ]
            repeat_means = np.mean(gains, axis=(0, 1))
            settings = json.dumps(configuration.tuned_settings)
            rows.append((name, settings, repeat_means.mean(), compute_standard_error(repeat_means)))
    table = pd.DataFrame(rows, columns=["algorithm", "settings", "gain", "se"])
    return table.assign(chosen=table.index.isin(table.groupby("algorithm")["gain"].idxmax()))

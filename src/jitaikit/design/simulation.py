"""Simulation of one trial on a testbed, as a log and a study that describes it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from jitaikit.algorithms.custom.loader import get_object_name
from jitaikit.algorithms.custom.settings import is_code_reference
from jitaikit.causal.testbed import Testbed
from jitaikit.core.model.terms import Node
from jitaikit.core.model.variables import OUTCOME
from jitaikit.core.trial_log import get_forecast_names
from jitaikit.design.candidates import Candidate, build_candidate
from jitaikit.design.experiment import AlgorithmSection, Experiment
from jitaikit.environments.testbed import ValueSource
from jitaikit.errors import InputError
from jitaikit.io.formats.sheets import normalise_column_name
from jitaikit.io.logs.writer import build_log_table
from jitaikit.study.algorithm import is_study_source, with_declared_variables
from jitaikit.study.study import (
    DEFAULT_COLUMNS,
    DEFAULT_STUDY_NAME,
    StudySource,
    build_default_columns,
)
from jitaikit.study.testbed_matching import VariableMatch, build_identity_match
from jitaikit.testbeds.loader import TestbedSource
from jitaikit.utils import limits

PRIVATE_TESTBED_NOTE = (
    "Each simulated participant has a real one's coefficients and residuals, under another id. "
    "Protect this trial as you do the participants' data."
)


class SimulationOutput(NamedTuple):
    """A simulated trial, with its testbed variant and notes for the user."""

    log: pd.DataFrame
    study: dict[str, Any]
    # Its column transforms refer to the columns of `log`.
    testbed: Testbed
    variant: str
    notes: list[str]
    is_audited_on_testbed: bool


def simulate_experiment(
    experiment: Experiment,
    algorithm: Any,
    settings: Mapping[str, Any] | None,
    testbed_source: TestbedSource,
    study_source: StudySource | None,
    variant: str | None,
    should_remove_effects: bool,
) -> SimulationOutput:
    """Simulate the first repeat of one algorithm and variant of an experiment."""
    experiment = experiment.model_copy(
        update={"variants": [variant or experiment.list_variant_names()[0]]}
    )
    testbeds, notes = experiment.load_testbeds(testbed_source)
    ((variant, testbed),) = testbeds.items()
    name = experiment.resolve_algorithm_name(algorithm) if isinstance(algorithm, str) else None
    section = experiment.algorithm.get(name or "", AlgorithmSection())
    (section_settings, _), *other_combinations = section.expand_grid()
    if other_combinations:
        raise InputError(f"{name} has settings to tune. Run compare, then set those it chose.")
    algorithm_source = experiment.resolve_path(section.use or name or algorithm)
    study = experiment.load_study(study_source)
    candidate = build_candidate(
        testbed.remove_effects() if should_remove_effects else testbed,
        algorithm_source,
        {**section_settings, **(settings or {})},
        study,
    )
    log, study_settings, logged_testbed = simulate_trial(
        candidate, experiment.days, experiment.seed
    )
    title = get_object_name(
        name or (candidate.algorithm.study.name if is_study_source(algorithm_source) else algorithm)
    )
    notes += candidate.list_warnings(str(title), experiment.days)
    if testbed.is_private:
        notes.append(PRIVATE_TESTBED_NOTE)
    if is_code_reference(candidate.algorithm.settings.name):
        notes.append(
            "Your code is run only when you name it, so give replay and audit --algorithm."
        )
    study_settings["name"] = "A simulated trial" + f" of {title}" * (title != DEFAULT_STUDY_NAME)
    has_study = is_study_source(algorithm_source) or study
    return SimulationOutput(
        log,
        study_settings,
        logged_testbed,
        variant,
        notes,
        is_audited_on_testbed=not has_study and len(testbed.graph.arms) == 2,
    )


def simulate_trial(
    candidate: Candidate, day_count: int, seed: int
) -> tuple[pd.DataFrame, dict[str, Any], Testbed]:
    """Simulate a trial whose log, like a real one, has the study's columns before any transform.

    Return the `log`, `study` and `testbed` of `SimulationOutput`.
    """
    candidate = candidate.select_participants(candidate.testbed.participants)
    testbed, variables = candidate.testbed, candidate.algorithm.study.variables
    decision_count = len(testbed.participants) * day_count * variables.slot_count
    limits.check_count("The number of decisions", decision_count, limits.MAX_DECISION_POINTS)
    columns: dict[str, VariableMatch] = {}
    for match in candidate.matches.values():
        if columns.setdefault(match.study_transform.column, match).node != match.node:
            raise InputError(
                "The study reads two of the testbed's variables from "
                f"{match.study_transform.column}. Give each a column of its own."
            )
    # Derived variables that the study also reads from a column, by column name.
    derived = {
        variable.column_transform.column: name
        for name, variable in variables.by_name.items()
        if variable.column_transform and name not in candidate.matches
    }
    reserved_columns = {normalise_column_name(column) for column in (*columns, *derived)}
    for name in testbed.models:
        variable = testbed.graph.variables[name]
        if variable.is_observed and normalise_column_name(variable.column) not in reserved_columns:
            columns[variable.column] = build_identity_match(Node(name), variable.column)
    forecast_column = candidate.algorithm.study.audit.forecast_column
    arm_count = len(variables.arms)
    forecast_columns = get_forecast_names(arm_count, forecast_column)
    forecasts = dict(zip(forecast_columns, get_forecast_names(arm_count), strict=True))
    if conflicts := {*DEFAULT_COLUMNS, *forecasts} & {*columns, *derived}:
        raise InputError(f"The log has another column named {min(conflicts)}. Rename the variable.")
    # The "*" prefix distinguishes a raw column from the study's variable of the same name.
    raw_sources = {
        f"*{column}": ValueSource(match.node, match.to_logged_value)
        for column, match in columns.items()
    }
    log = candidate.simulate_log(day_count, [seed], raw_sources)
    values = {column: log.values[f"*{column}"] for column in columns}
    values |= {column: log.values[name] for column, name in (derived | forecasts).items()}
    transforms = {
        node.name: testbed_transform.model_copy(update={"column": column})
        for column, (node, _, testbed_transform) in reversed(columns.items())
        if not node.lag
    }
    table = build_log_table(replace(log, values=values))
    study = _build_study_settings(candidate, day_count, seed)
    return table, study, replace(testbed, column_transforms=transforms)


def _build_study_settings(candidate: Candidate, day_count: int, seed: int) -> dict[str, Any]:
    algorithm, variables = candidate.algorithm, candidate.algorithm.study.variables
    study = with_declared_variables(algorithm.study).to_dict()
    for name in "format_version", "simulated":
        study.pop(name, None)
    audit = {name: value for name, value in study.get("audit", {}).items() if name != "testbed"}
    has_dates = algorithm.schedule.weekday or candidate.testbed.entry_days is not None
    study |= {
        "synthetic": not candidate.testbed.is_private,
        **({"simulated": True} if candidate.testbed.is_private else {}),
        "days": day_count,
        "fallback_probability": algorithm.fallback_probability,
        "columns": {
            **build_default_columns(variables.arms),
            **({"date": "date"} if has_dates else {}),
        },
        "algorithm": candidate.dump_algorithm_settings(),
        "audit": {**audit, "algorithm_seed": seed},
    }
    # A feature that tests for a label with `equals` is logged as a 0/1 column.
    for name, section in (*study["features"].items(), (OUTCOME, study.get(OUTCOME, {}))):
        match = candidate.matches.get(variables.resolve(name))
        if match and section.get("equals") and not match.study_transform.equals:
            del section["equals"]
            section["column"] = match.study_transform.column
    return study

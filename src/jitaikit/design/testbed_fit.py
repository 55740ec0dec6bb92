"""Validation of a pilot's log and fitting of a testbed to it."""

from dataclasses import replace
from typing import Any

from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.errors import InputError
from jitaikit.io.graphs import GraphSource
from jitaikit.io.logs.reader import compute_log_hash
from jitaikit.io.tables import TableSource
from jitaikit.study.algorithm import build_placeholder_algorithm, with_declared_variables
from jitaikit.study.study import Study
from jitaikit.testbeds.fitting.fit import GraphFit, fit_graph
from jitaikit.trial.log_checks import (
    LogSummary,
    check_action_probabilities,
    check_outcome_varies,
    summarise_log,
)
from jitaikit.trial.trial import Trial, read_study_log, with_graph_variables


def fit_testbed_to_log(
    log: TableSource, study: Study, graph: GraphSource | None, seed: int
) -> tuple[GraphFit, dict[str, Any], LogSummary]:
    """Return the fit, the contents of `run.json` and a summary of the log."""
    study = with_declared_variables(study, graph=graph or study.graph, algorithm=None, audit={})
    if (causal_graph := study.causal_graph) is None:
        raise InputError("Fitting needs a causal graph. Pass --graph, or name one in the study.")
    study_log = read_study_log(log, study)
    graph_log = with_graph_variables(study_log, study)
    log_summary = summarise_log(Trial(study_log, build_placeholder_algorithm(study)))
    check_outcome_varies(graph_log, causal_graph.reward)
    check_action_probabilities(study_log, study)
    fit = fit_graph(causal_graph, graph_log, seed)
    record = {
        "seed": seed,
        "input_hash": compute_log_hash(graph_log),
        "study": study.to_dict(),
        "excluded": dict(graph_log.excluded_row_counts),
        "left_out": fit.excluded_participants,
        "total_effect": [effect._asdict() for effect in fit.total_effects]
        if fit.log.is_multi_arm
        else fit.total_effect._asdict(),
    }
    transforms = {
        variable.name: ColumnTransform(
            column=variable.column_transform.column, **variable.column_transform.transform_settings
        )
        for variable in study.variables.by_name.values()
        if variable.column and variable.column_transform and not variable.derivation
    }
    testbed = replace(fit.testbed, column_transforms=transforms)
    fit = replace(fit, testbed=testbed if study.synthetic else testbed.as_private())
    return fit, record, log_summary

"""Entry points that run a study's analysis of effects on its log."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jitaikit.analysis.effects.analysis import Analysis, build_analysis
from jitaikit.analysis.effects.benefit import Benefit, estimate_adaptation_benefit
from jitaikit.analysis.effects.estimators import fit_distal, fit_emee, fit_wcls
from jitaikit.analysis.effects.selection import DISTAL_OUTCOME_KEY, SelectionCounts
from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.io.logs.reader import compute_log_hash
from jitaikit.io.stored_keys import to_stored_keys
from jitaikit.io.tables import TableSource
from jitaikit.study.study import Study
from jitaikit.trial.log_checks import check_action_probabilities
from jitaikit.trial.trial import read_study_log, with_derived_values

_ESTIMATOR_KEYS: Mapping[object, str] = frozendict(
    {fit_wcls: "wcls", fit_emee: "emee", fit_distal: "distal"}
)


def analyse_log(source: TableSource, study: Study) -> tuple[Analysis, TrialLog, list[str]]:
    """Return the analysis, the log as read from `source`, and warnings about its randomisation."""
    settings, variables, distal_transform = study.effects, study.variables, study.distal_transform
    extra_transforms = {DISTAL_OUTCOME_KEY: distal_transform} if distal_transform else None
    log = read_study_log(source, study, extra_transforms=extra_transforms)
    if log.probability is None:
        raise InputError(
            "An effect needs each decision's probability of treating. Under [columns], give "
            "`probability` as a column's name, or as a number if it never changed."
        )
    keys = {node.key for term in settings.get_terms() for node in variables.resolve_term(term)}
    full_log = log
    if variables.derivations.keys() & keys:
        full_log = replace(log, values={**log.values, **with_derived_values(log, study).values})
    warnings = check_action_probabilities(full_log, study)
    return build_analysis(full_log, variables, settings), log, warnings


def estimate_benefit_if_adaptive(log: TrialLog, study: Study) -> Benefit | None:
    """Estimate the benefit of adapting; None if the logged probabilities are constant."""
    assert log.probability is not None
    if np.ptp(log.probability[..., log.available], axis=-1).max() > 0:
        return estimate_adaptation_benefit(with_derived_values(log, study), study)
    return None


def build_effects_record(analysis: Analysis, log: TrialLog, study: Study) -> dict[str, Any]:
    """Return the contents of `run.json`."""
    return {
        "input_hash": compute_log_hash(log),
        "scale": analysis.scale,
        "estimator": _ESTIMATOR_KEYS[analysis.estimator],
        "covariance": analysis.estimate.covariance.tolist(),
        "decisions": to_stored_keys(SelectionCounts, analysis.selection._asdict()),
        "excluded_rows": dict(log.excluded_row_counts),
        "study": study.to_record(),
    }

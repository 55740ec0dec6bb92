"""The terms of a study's outcome model, evaluated on its log."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitaikit.core.model.terms import Term, evaluate_term
from jitaikit.core.model.variables import Phase
from jitaikit.core.trial_log import TrialLog
from jitaikit.study.study import Study
from jitaikit.utils.arrays import Array, Mask


class TermTable(NamedTuple):
    """A standardised design matrix over the decision points of a log."""

    # Shape (terms, days, slots, participants), with the intercept first. The other terms have mean
    # 0 and variance 1 over the available decisions at which they are observed, and are 0 elsewhere.
    columns: Array
    # Shape (days, slots, participants). True where no term is missing.
    is_complete: Mask


def resolve_outcome_terms(study: Study) -> tuple[list[Term], list[Term]]:
    """Resolve the baseline and advantage terms.

    If the study leaves them to its graph, both are all variables observed before a decision.
    """
    variables = study.variables
    state_names = variables.get_names_in_phases(Phase.MORNING, Phase.BEFORE)
    baseline, advantage = study.get_outcome_terms() or (state_names, state_names)
    return list(map(variables.resolve_term, baseline)), list(map(variables.resolve_term, advantage))


def build_term_table(log: TrialLog, terms: Sequence[Term]) -> TermTable:
    """Evaluate the non-constant `terms` on a log that includes the derived variables."""
    columns, is_complete = [np.ones(log.available.shape)], np.ones(log.available.shape, bool)
    for term in filter(None, dict.fromkeys(terms)):
        values = evaluate_term(term, lambda node: log.values[node.key])
        is_observed = log.available & ~np.isnan(values)
        if is_observed.any() and np.ptp(observed := values[is_observed]):
            columns.append(np.where(is_observed, (values - observed.mean()) / observed.std(), 0))
            is_complete &= is_observed
    return TermTable(np.array(columns), is_complete)

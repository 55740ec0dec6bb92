"""Specification of a null model: the variables that a re-run simulates, and their regressors."""

from collections.abc import Sequence

import numpy as np

from jitaikit.analysis.audit.null_models.estimation import NullModel, get_variable_names
from jitaikit.causal.graph import Regressor
from jitaikit.core.model.arms import get_arm_indicator_names
from jitaikit.core.model.equations import VariableModel
from jitaikit.core.model.terms import Node, Term
from jitaikit.core.model.variables import Phase
from jitaikit.core.trial_log import TrialLog
from jitaikit.environments.resampled import LogEquations
from jitaikit.errors import InputError
from jitaikit.stats.families import infer_family
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array

# Time in the study, scaled for each participant from -1 at the start to 1 at the end.
TIME = Node("*time")


class NullModelFactory:
    """Builder of the null models of one trial's variables.

    The outcome uses the study's terms, if the study has any. Every other variable that descends
    from the action in the graph, and that the algorithm may read, uses the graph's terms.

    Parameters
    ----------
    trial : Trial
        The trial under audit.
    observed_log : TrialLog
        Its log with every derived variable, and with `TIME` if `has_drift`.
    has_drift : bool
        Whether to add a cubic in time to the baseline and a linear trend to each effect.
    """

    def __init__(self, trial: Trial, observed_log: TrialLog, has_drift: bool) -> None:
        self.observed_log, self.has_drift = observed_log, has_drift
        self.variables = variables = trial.variables
        self.graph = graph = trial.study.causal_graph
        self.indicator_names = get_arm_indicator_names(variables.action, len(variables.arms))
        term_texts = trial.study.get_outcome_terms()
        # The study's baseline and advantage terms, if any.
        self.terms = term_texts and [
            [*dict.fromkeys(map(variables.resolve_term, texts))] for texts in term_texts
        ]
        self.unobserved_names: list[str] = []
        names = [variables.outcome] if variables.outcome else []
        if graph:
            descendants = graph.find_related_variables([graph.action], should_find_ancestors=False)
            affected = descendants - {graph.action}
            if algorithm_terms := trial.algorithm.settings.get_terms():
                inputs = (
                    node.name for text in algorithm_terms for node in variables.resolve_term(text)
                )
                affected &= graph.find_related_variables(inputs, should_find_ancestors=True)
            self.unobserved_names = [
                name for name in sorted(affected) if name not in variables.by_name
            ]
            names = [*(node.name for node in graph.nodes if node.name in affected), *names]
        self.modelled_names = [
            name
            for name in dict.fromkeys(names)
            if name in observed_log.values and name not in variables.derivations
        ]
        self.graph_modelled_names = [
            name for name in self.modelled_names if name != variables.outcome or not self.terms
        ]
        self._inputs: dict[str, Array] = {}
        self._fill_values: dict[str, float] = {}

    def build_regressor(self, name: str, term: Term, arm: int = 0) -> Regressor:
        """Build the regressor of a study's `term` in the equations of the variable `name`.

        If `arm` is not 0, the term is multiplied by that arm's indicator. For a daily variable, it
        is summed over the slots.
        """
        action = (Node(self.indicator_names[arm - 1]),) if arm else ()
        by_slot = [
            tuple(Node(node.key, slot * self._is_per_slot(node.key)) for node in (*action, *term))
            for slot in range(1, self.variables.slot_count + 1)
        ]
        if self._is_per_slot(name):
            return tuple((slot_term,) for slot_term in by_slot)
        return (tuple(dict.fromkeys(by_slot)),)

    def get_outcome_terms(self) -> tuple[list[Term], list[Term]]:
        """Return the baseline terms, intercept first, and the advantage terms with any trends."""
        assert self.terms
        baseline, advantage = self.terms
        trends = [(*term, TIME) for term in advantage if self.has_drift]
        return [*dict.fromkeys([(), *baseline])], [*advantage, *trends]

    def build_model_from_terms(
        self, baseline: Sequence[Term], advantage: Sequence[Term]
    ) -> NullModel:
        """Build the outcome's model, with the `advantage` terms repeated for each active arm."""
        name = self.variables.outcome or ""
        return self._assemble_model(
            name,
            [self.build_regressor(name, term) for term in baseline],
            [
                self.build_regressor(name, term, arm + 1)
                for arm in range(len(self.indicator_names))
                for term in advantage
            ],
        )

    def build_model(self, name: str, has_effects: bool) -> NullModel:
        """Build the model of the variable `name`.

        If not `has_effects`, the graph's equations omit every regressor that depends on the action.
        """
        if name not in self.graph_modelled_names:
            return self.build_model_from_terms(*self.get_outcome_terms())
        assert self.graph
        baseline: list[Regressor] = []
        advantage: list[Regressor] = []
        for graph_regressor in self.graph.build_regressors(name):
            regressor = tuple(
                tuple(
                    tuple(Node(node.key, 0 if node.lag else node.slot) for node in term)
                    for term in terms
                )
                for terms in graph_regressor
            )
            keys = get_variable_names(regressor)
            dependencies = {
                dependency
                for key in keys & self.observed_log.values.keys()
                for dependency in self.variables.find_dependencies(key)
            }
            is_observed = keys - {*self.indicator_names} <= self.observed_log.values.keys()
            if is_observed and (has_effects or self.variables.action not in dependencies):
                (baseline if keys.isdisjoint(self.indicator_names) else advantage).append(regressor)
        trends = [
            tuple(tuple((*term, TIME) for term in terms) for terms in regressor)
            for regressor in advantage
        ]
        return self._assemble_model(name, baseline, advantage + trends * self.has_drift)

    def build_equations(self, models: dict[str, VariableModel]) -> LogEquations:
        """Combine `models` with the fill values and limits of the inputs requested so far.

        A derived input that depends on a modelled variable is limited to its observed range.
        """
        limits = {
            name: (float(np.nanmin(values)), float(np.nanmax(values)))
            for name, values in self._inputs.items()
            if name in self.variables.derivations
            and self.variables.find_dependencies(name) & models.keys()
        }
        return LogEquations(models, dict(self._fill_values), limits)

    def _is_per_slot(self, name: str) -> bool:
        return name in self.indicator_names or (
            name != TIME.name and self.variables[name].phase.is_per_slot
        )

    def _assemble_model(
        self, name: str, baseline: list[Regressor], advantage: list[Regressor]
    ) -> NullModel:
        log, variables, is_per_slot = self.observed_log, self.variables, self._is_per_slot(name)
        target = log.values[name] if is_per_slot else log.get_daily_values(name)
        family = variables[name].family or infer_family(target)
        if not family.contains(target):
            raise InputError(
                f"{name} is declared {family.graph_attribute}, but the log has other values."
            )
        if self.has_drift:
            baseline += [self.build_regressor(name, (TIME,) * power) for power in (1, 2, 3)]
        keys = get_variable_names(*baseline, *advantage) - {*self.indicator_names}
        included_mask = ~np.isnan(target)
        if variables[name].phase is Phase.AFTER:
            included_mask &= log.available
        for key in keys if name not in self.graph_modelled_names and is_per_slot else ():
            included_mask &= ~np.isnan(log.values[key])
        inputs = {key: self.get_imputed_input(key) for key in keys}
        endogenous_names = frozenset([*variables.derivations, *self.modelled_names])
        return NullModel(
            log,
            self.indicator_names,
            target,
            family,
            included_mask,
            inputs,
            baseline,
            advantage,
            endogenous_names,
        )

    def get_imputed_input(self, name: str) -> Array:
        """Return an input after mean imputation, and register it for `build_equations`.

        The shape is (days, slots, participants), or (days, 1, participants) for a daily variable.
        """
        if name not in self._inputs:
            values = self.observed_log.values[name]
            values = values if self._is_per_slot(name) else self.observed_log.get_daily_values(name)
            is_missing = np.isnan(values)
            mean = float(values[~is_missing].mean()) if not is_missing.all() else 0.0
            if (is_missing & self.observed_log.present.any(axis=1, keepdims=True)).any():
                self._fill_values[name] = mean
            self._inputs[name] = np.where(is_missing, mean, values)
        return self._inputs[name]

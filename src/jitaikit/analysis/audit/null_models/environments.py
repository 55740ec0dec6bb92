"""Null environments, in which the algorithm is re-run without the effect under test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod

import numpy as np
from scipy.linalg import null_space

from jitaikit.algorithms.thompson.algorithm import Thompson
from jitaikit.algorithms.thompson.model import build_prior
from jitaikit.analysis.audit.null_models.estimation import (
    Pooling,
    fit_null_model,
    fit_paper_null_model,
)
from jitaikit.analysis.audit.null_models.nuisance import compute_score_weights
from jitaikit.analysis.audit.null_models.specification import TIME, NullModelFactory
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.causal.testbed import Testbed
from jitaikit.core.contracts import Batch, Environment
from jitaikit.core.loop import simulate_days
from jitaikit.core.model.arms import compute_arm_contrast
from jitaikit.core.model.equations import VariableModel
from jitaikit.core.model.terms import Node
from jitaikit.core.trial_log import TrialLog
from jitaikit.environments.logged import LoggedEnvironment
from jitaikit.environments.resampled import LogEquations, ResampledEnvironment
from jitaikit.environments.scheduled import ScheduledEnvironment
from jitaikit.environments.testbed import TestbedEnvironment
from jitaikit.errors import InputError
from jitaikit.io.formats.sheets import normalise_column_name
from jitaikit.stats.families import NORMAL
from jitaikit.study.questions import Question
from jitaikit.study.testbed_matching import build_identity_match, build_sources, match_variables
from jitaikit.trial.replay import Replay
from jitaikit.trial.term_tables import build_term_table, resolve_outcome_terms
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array


@dataclass(frozen=True)
class NullEnvironment:
    """A trial's exogenous data, and the equations or testbed that generate its other variables."""

    trial: Trial
    source: LogEquations | TestbedEnvironment
    # Decisions per block in a circular block bootstrap of the residuals; None keeps their order.
    block_length: int | None = None

    @property
    def equations(self) -> LogEquations:
        """The `source` of an environment that is not based on a testbed."""
        assert isinstance(self.source, LogEquations)
        return self.source

    def select_participants(
        self, participant_indices: Sequence[int], trial: Trial
    ) -> NullEnvironment:
        """Select participants. `trial` has only those participants, possibly under new ids."""
        if isinstance(self.source, LogEquations):
            equations = self.source.select_participants(participant_indices, trial.log.day_count)
            return replace(self, trial=trial, source=equations)
        testbed = self.source.testbed
        testbed = testbed.select_participants(
            [testbed.participants[index] for index in participant_indices]
        )
        renamed = replace(testbed, participants=trial.log.participants)
        return replace(self, trial=trial, source=replace(self.source, testbed=renamed))

    def build_environment(self) -> Environment:
        logged = LoggedEnvironment(
            self.trial.log, self.trial.variables, should_impose_actions=False
        )
        if isinstance(self.source, LogEquations):
            return ResampledEnvironment(logged, self.source, self.block_length)
        return ScheduledEnvironment(self.source, logged)

    def build_batch(self, runs: range) -> Batch:
        """Build a batch of re-runs, which is compact unless there is state per participant."""
        has_state = self.block_length or isinstance(self.source, TestbedEnvironment)
        return self.trial.build_batch(runs) if has_state else self.trial.build_compact_batch(runs)

    def compute_signed_residuals(self, arm: int) -> Array:
        """Compute logged action times outcome residual, shaped (days, slots, participants, 1)."""
        residuals = self.equations.models[self.trial.variables.outcome or ""].residuals
        assert residuals is not None
        contrast = compute_arm_contrast(self.trial.log.action, arm, len(self.trial.log.arms))
        return (contrast * np.nan_to_num(residuals))[..., None]

    def simulate_logs(self, runs: range, labels: Sequence[str | int]) -> list[TrialLog]:
        """Simulate one log per run, including the algorithm's forecasts and derived features."""
        days = simulate_days(
            self.build_environment(), self.trial.algorithm, self.trial.build_batch(runs), labels
        )
        return self.trial.record_logs(days, runs)


def _select_centring_probability(trial: Trial, replayed_log: TrialLog) -> Array:
    """Return the logged probability of each action, else the replayed one, else a uniform one.

    A probability of 0 or 1 that results from the algorithm's own random draw is uninformative, and
    is treated as missing.
    """
    result = np.full(replayed_log.forecast.shape, 1 / len(replayed_log.arms))
    for probability in replayed_log.probability, trial.log.probability:
        if probability is not None:
            is_degenerate = trial.algorithm.draws_own & np.isin(probability, (0, 1))
            result = np.where(np.isnan(probability) | is_degenerate, result, probability)
    return result


class NullEnvironmentFactory:
    """Builder of the null environments of one trial."""

    def __init__(
        self, trial: Trial, replay: Replay, options: AuditOptions, testbed: Testbed | None = None
    ) -> None:
        self.trial, self.options, self.testbed = trial.drop_derived_values(), options, testbed
        observed_log = replace(
            replay.log, probability=_select_centring_probability(trial, replay.log)
        )
        if options.drift:
            day = np.arange(observed_log.day_count)[:, None, None] + 0.5
            scaled_day = 2 * day / observed_log.day_counts - 1
            time = {TIME.name: np.broadcast_to(scaled_day, observed_log.action.shape)}
            observed_log = replace(observed_log, values={**observed_log.values, **time})
            log = replace(self.trial.log, values={**self.trial.log.values, **time})
            self.trial = replace(self.trial, log=log)
        self._build_log_based_factory = partial(
            NullEnvironmentFactory, trial, replay, options.model_copy(update={"block": None})
        )
        self.model_factory = NullModelFactory(trial, observed_log, options.drift)
        # The questions so far whose null model had no term to remove.
        self.questions_without_effect_term: list[str] = []

    @cached_property
    def log_based_factory(self) -> NullEnvironmentFactory:
        """The factory that keeps the log's features, and its residuals in their original order."""
        return self._build_log_based_factory() if self.testbed or self.options.block else self

    def build_for_question(self, question: Question) -> NullEnvironment:
        """Build the null environment of `question`.

        The advantage of the question's arm is 0 (`overall`), common to all participants
        (`participant`) or free of the tested features. Other arms keep their fitted advantage.
        """
        null_fit, pooling = self.options.null_fit, self._pooling
        if question.is_between_participants:
            null_fit, pooling = "pooled", Pooling.PARTIAL
        elif self.testbed:
            return self._wrap_source(self._build_null_testbed(self.testbed, question))
        if null_fit == "sharp" and question.is_overall:
            return self._wrap_source(LogEquations({}))
        self._check_question(question)
        fitted, has_effect_term = {}, not question.factors
        has_effects = not question.is_overall or self.trial.log.is_multi_arm
        for name in self.model_factory.modelled_names:
            if name == self.trial.variables.outcome and null_fit == "paper":
                fitted[name], keep_mask = self._fit_paper_model(question)
            # With no path from the action, the graph's equations would only reproduce the log.
            elif (
                name not in self.model_factory.graph_modelled_names
                or has_effects
                or self.options.block
            ):
                model = self.model_factory.build_model(name, has_effects)
                arm_mask = np.array(
                    [
                        model.get_arm_index(regressor) == question.arm
                        for regressor in model.advantage
                    ],
                    bool,
                )
                is_tested = [
                    any(question.is_term_tested(term) for terms in regressor for term in terms)
                    for regressor in model.advantage
                ]
                keep_mask = (~(arm_mask & np.array(is_tested, bool))).tolist()
                shared_mask = arm_mask & question.is_between_participants
                fitted[name] = fit_null_model(
                    model, model.advantage_basis[:, keep_mask], pooling, shared_mask
                )
            has_effect_term |= name in fitted and not all(keep_mask)
        if not has_effect_term:
            self.questions_without_effect_term.append(question.name)
        return self._wrap_source(self.model_factory.build_equations(fitted))

    def build_for_probe(self, state: Mapping[str, float]) -> NullEnvironment:
        """Build the best-fitting environment whose advantage in `state` is 0 at all times."""
        baseline, advantage = self.model_factory.get_outcome_terms()
        model = self.model_factory.build_model_from_terms(baseline, advantage)
        # The advantage is at most linear in time, so two time points constrain all of them.
        constraints = [
            [prod(values[node.key] for node in term) for term in advantage]
            for values in ({**state, TIME.name: time} for time in (0.0, 1.0))
        ]
        null_basis = model.advantage_basis @ null_space(constraints @ model.advantage_basis)
        fitted = {
            self.trial.variables.outcome or "": fit_null_model(model, null_basis, self._pooling)
        }
        return self._wrap_source(self.model_factory.build_equations(fitted))

    def compute_nuisance_weights(
        self, question: Question, environment: NullEnvironment
    ) -> Array | None:
        """Compute the weights of the nuisance scores, or None if the statistic is not adjusted.

        The shape is (scores, days, slots, participants).
        """
        log, outcome = self.model_factory.observed_log, self.trial.variables.outcome or ""
        fitted = environment.source.models if isinstance(environment.source, LogEquations) else {}
        if not question.factors or outcome not in fitted:
            return None
        if self.trial.algorithm.draws_own or self.options.null_fit == "paper":
            return None
        nuisance_terms = [
            term
            for term in resolve_outcome_terms(self.trial.study)[1]
            if not question.is_term_tested(term)
        ]
        group, residuals = question.compute_group(log.values), fitted[outcome].residuals
        assert residuals is not None
        included_mask = log.available & ~np.isnan(group + residuals)
        return compute_score_weights(
            build_term_table(log, nuisance_terms).columns, group, included_mask
        )

    @property
    def _pooling(self) -> Pooling:
        if self.options.null_fit == "flat":
            return Pooling.NONE
        return Pooling.MODERATORS if self.trial.algorithm.pooled else Pooling.PARTIAL

    def _wrap_source(self, source: LogEquations | TestbedEnvironment) -> NullEnvironment:
        return NullEnvironment(self.trial, source, self.options.block)

    def _check_question(self, question: Question) -> None:
        """Raise InputError if the log cannot give a null model for `question`."""
        variables, factory = self.trial.variables, self.model_factory
        if not question.is_overall and factory.graph_modelled_names and factory.unobserved_names:
            raise InputError(
                f"Treating acts on {factory.unobserved_names[0]}, which is unobserved, so the log "
                f"cannot give a null model for the question {question.name!r}. Leave it out, or "
                "audit by the logged probabilities, with a study that has no [algorithm]."
            )
        moderators = (
            {node.key for term in factory.terms[1] for node in term} if factory.terms else set()
        )
        if factory.graph and factory.graph_modelled_names:
            moderators |= variables.by_name.keys() & factory.graph.variables
        columns = {
            name: normalise_column_name(variable.column_transform.column)
            for name, variable in variables.by_name.items()
            if variable.column_transform
        }
        # A moderator that reads the tested feature's column would keep its effect in the null.
        for name in columns.keys() & set(question.features) - moderators:
            for moderator in sorted(moderators):
                if columns.get(moderator) == columns[name]:
                    raise InputError(
                        f"The advantage has the column of {name} as the feature {moderator}; ask "
                        f"about that, not about {name}."
                    )

    def _fit_paper_model(self, question: Question) -> tuple[VariableModel, list[bool]]:
        """Fit the null model of Ghosh et al. (2024); also return the mask of retained terms."""
        sampler = self.trial.algorithm.settings
        if not isinstance(sampler, Thompson) or sampler.scales:
            raise InputError(
                "The paper's null fit needs a Thompson sampler's priors, without `scales`. Give "
                "another --null-fit."
            )
        baseline, advantage = sampler.build_model(self.trial.algorithm.design)
        model = self.model_factory.build_model_from_terms(
            [prior.term for prior in baseline], [prior.term for prior in advantage]
        )
        keep_mask = [not question.is_term_tested(prior.term) for prior in advantage]
        return fit_paper_null_model(
            replace(model, family=NORMAL),
            build_prior(baseline + advantage),
            sampler.effective_noise_variance,
            keep_mask,
        ), keep_mask

    def _build_null_testbed(self, testbed: Testbed, question: Question) -> TestbedEnvironment:
        """Remove the testbed's effects, or fix them at each participant's mean of the feature."""
        variables, log = self.trial.variables, self.model_factory.observed_log
        matches = match_variables(variables, testbed, should_require_all=False)
        if variables.outcome and variables.outcome not in matches:
            raise InputError('The testbed\'s graph needs a variable with column="outcome".')
        sources = build_sources(
            {name: match for name, match in matches.items() if name not in variables.derivations},
            variables,
        )
        testbed = testbed.remove_missingness().select_participants(log.participants)
        if not question.factors:
            return TestbedEnvironment(testbed.remove_effects(), sources)
        name, *other_features = question.features
        node, study_transform, testbed_transform = matches.get(name) or build_identity_match(
            Node(name), name
        )
        if other_features or node.name not in testbed.models or study_transform.equals:
            raise InputError(
                f"The testbed cannot give a null model for the question {question.name!r}. With "
                "--questions, ask `overall` or about one variable of its graph."
            )
        is_observed = log.available & ~np.isnan(log.values[name])
        sums = np.where(is_observed, log.values[name], 0).sum((0, 1))
        means = sums / np.maximum(is_observed.sum((0, 1)), 1)
        value = testbed_transform.transform(study_transform.invert_transform(means))
        return TestbedEnvironment(
            testbed.remove_effects(node.label, moderator_value=value), sources
        )

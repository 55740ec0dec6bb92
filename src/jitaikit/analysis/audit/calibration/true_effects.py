"""Environments fitted to a log, with a known size of the effect under test."""

from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Self

import numpy as np
from scipy.special import ndtri

from jitaikit.analysis.audit.forecasts import Contrast
from jitaikit.analysis.audit.null_models.environments import NullEnvironment, NullEnvironmentFactory
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.runner import check_two_groups
from jitaikit.causal.graph import Regressor
from jitaikit.core.model.equations import Equation
from jitaikit.errors import InputError
from jitaikit.study.questions import Question
from jitaikit.trial.log_checks import check_outcome_varies
from jitaikit.trial.replay import Replay
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array

# Block length, in days, of the block bootstrap from which simulated trials take their residuals.
_NOISE_BLOCK_DAYS = 3


@dataclass(frozen=True)
class TrueEffect:
    """A null environment, and the regressor that adds the effect under test to one variable."""

    null_environment: NullEnvironment
    variable: str
    regressor: Regressor
    # The question's contrast of the advantage when the regressor's coefficient is 1.
    contrast_scale: float

    def build_environment(self, effects: Array) -> NullEnvironment:
        """Build the environment with the true `effects`, which have shape (participants,)."""
        source = self.null_environment.equations
        model = source.models[self.variable]
        equations = (
            Equation(
                equation.base.add_terms([(term, effects / self.contrast_scale) for term in terms])
            )
            for equation, terms in zip(model.equations, self.regressor, strict=True)
        )
        models = {**source.models, self.variable: replace(model, equations=tuple(equations))}
        return replace(self.null_environment, source=replace(source, models=models))

    def resize(self, participant_indices: list[int], day_count: int) -> Self:
        """Select participants for a new trial, and repeat their days cyclically to `day_count`."""
        null = self.null_environment
        trial = null.trial.select_participants(participant_indices).with_sequential_ids()
        log = trial.log
        equations = null.equations.select_participants(participant_indices, log.day_count)
        day_indices = (np.arange(day_count)[:, None] % log.day_counts)[:, None]

        def repeat_days(values: Array) -> Array:
            return np.take_along_axis(values, day_indices, axis=0)

        log = replace(
            log,
            day_counts=np.full(len(participant_indices), day_count),
            present=repeat_days(log.present),
            available=repeat_days(log.available),
            action=repeat_days(log.action),
            # The simulated algorithm determines the probabilities and fallbacks.
            probability=None,
            incidents={},
            values={name: repeat_days(values) for name, values in log.values.items()},
        )
        models = {
            name: model.map_arrays(repeat_days, "residuals", "fitted_means")
            for name, model in equations.models.items()
        }
        trial = replace(trial, log=log).drop_derived_values()
        source = replace(equations, models=models)
        return replace(self, null_environment=replace(null, trial=trial, source=source))


class TrueEffectFactory:
    """Builder of environments with a known effect, from one trial.

    The effects that are not under test are fitted to the log, and shrunk across participants so
    that their variance excludes estimation error.
    """

    def __init__(self, trial: Trial, replay: Replay) -> None:
        factory = NullEnvironmentFactory(
            trial, replay, AuditOptions(block=_NOISE_BLOCK_DAYS * trial.log.slot_count)
        )
        self.replay, self.variables = replay, trial.variables
        self.model_factory = factory.model_factory
        # Each question is fitted once, however many effects are simulated.
        self._build_null_environment = cache(factory.build_for_question)
        self.variable = self._find_affected_variable()
        check_outcome_varies(replay.log, self.variable)

    def _find_affected_variable(self) -> str:
        """Return the outcome, or a mediator if the graph gives the action no direct effect."""
        outcome, factory = self.variables.outcome, self.model_factory
        if outcome is None:
            raise InputError("Simulating an effect needs a reward that is observed.")
        if (graph := factory.graph) is None or outcome not in factory.graph_modelled_names:
            return outcome
        ancestors = graph.find_related_variables([outcome], should_find_ancestors=True)
        directly_affected = [
            name
            for name in factory.modelled_names
            if name in ancestors and factory.build_model(name, has_effects=True).advantage
        ]
        if not directly_affected:
            return outcome
        by_priority = outcome, graph.find_proximal_outcome(), *directly_affected
        return next(name for name in by_priority if name in directly_affected)

    def _get_null_environment(self, question: Question) -> NullEnvironment:
        check_two_groups(question, self.replay)
        return self._build_null_environment(question)

    def build_effect(self, question: Question) -> TrueEffect:
        null = self._get_null_environment(question)
        term = tuple(map(self.variables.resolve_node, question.features))
        contrast = Contrast.from_question(question, self.replay.log.values)
        points = zip(contrast.signs, contrast.changes, strict=True)
        scale = sum(
            sign * prod(values[node.key].item() for node in term) for sign, values in points
        )
        # Register the term's inputs, so that the equations have their fill values and limits.
        for node in term:
            self.model_factory.get_imputed_input(node.key)
        source = self.model_factory.build_equations(dict(null.equations.models))
        regressor = self.model_factory.build_regressor(self.variable, term, question.arm)
        environment = replace(null, source=source)
        return TrueEffect(environment, self.variable, regressor, scale or 1.0)

    def build_environment(self, question: Question, effect: float) -> NullEnvironment:
        """Build an environment in which the effect that `question` tests is `effect`.

        That is every participant's treatment effect for `overall`, its increase where z is 1 for a
        feature z, and its standard deviation between participants for `participant`.
        """
        participant_count = len(self.replay.log.participants)
        multipliers = (
            _generate_normal_scores(participant_count)
            if question.is_between_participants
            else np.ones(participant_count)
        )
        return self.build_effect(question).build_environment(effect * multipliers)

    def estimate_standard_error(self, question: Question) -> float:
        """Approximate the standard error of the effect's estimate, to scale the default effects."""
        log = self.replay.log.to_two_arm_log(question.arm)
        residuals = self._get_null_environment(question).equations.models[self.variable].residuals
        assert residuals is not None
        included_mask = log.available & ~np.isnan(residuals)
        if not included_mask.any():
            raise InputError("The log has no available decision with an outcome and its features.")
        design_variance = np.var(log.action[included_mask])
        if question.is_between_participants:
            # The estimand is a standard deviation, whose square is estimated from each
            # participant's effect.
            design_variance *= 2 / np.sqrt(len(log.participants))
        if question.factors:
            design_variance *= np.nanvar(question.compute_group(log.values)[included_mask])
        noise_sd = np.broadcast_to(residuals, included_mask.shape)[included_mask].std()
        return float(noise_sd / np.sqrt(max(included_mask.sum() * design_variance, 1.0)))


def _generate_normal_scores(participant_count: int) -> Array:
    """Generate normal quantiles with mean 0 and variance 1, in an order unrelated to the ids."""
    ranks = np.random.default_rng(0).permutation(participant_count)
    scores = ndtri((ranks + 0.5) / participant_count)
    return scores / (scores.std() or 1)

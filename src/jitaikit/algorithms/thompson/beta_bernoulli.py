"""Thompson sampling for binary rewards, with a Beta posterior per arm and stratum."""

from collections.abc import Sequence
from itertools import combinations
from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import Field, model_validator

from jitaikit.algorithms.base import (
    AlgorithmSettings,
    Design,
    Pilot,
    PilotFit,
    configure_bandit,
    round_significant_digits,
)
from jitaikit.algorithms.thompson.allocation import (
    apply_probability_floors,
    check_probability_floors,
)
from jitaikit.algorithms.thompson.fits import check_binary_rewards
from jitaikit.algorithms.thompson.settings import expand_shorthand_settings
from jitaikit.algorithms.warm_up import WarmUp
from jitaikit.core.contracts import Algorithm, Batch, Day, Decision, Situation, Values
from jitaikit.core.model.terms import INTERCEPT, evaluate_term
from jitaikit.core.model.variables import NET_REWARD
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError
from jitaikit.kernels.beta_argmax import compute_beta_argmax_probabilities
from jitaikit.utils.arrays import Array, Mask
from jitaikit.utils.settings import ProbabilityBounds

MAX_STRATA = 256
# Bounds on the effective sample size of a prior that is estimated from a pilot, in decisions.
_PRIOR_SIZE_BOUNDS = 2, 50
PseudoCount = Annotated[float, Field(ge=0.1, le=1e9)]
BetaPrior = tuple[PseudoCount, PseudoCount]


class BetaBernoulli(AlgorithmSettings):
    """Settings of the Beta-Bernoulli Thompson sampler."""

    # Each combination of these features' values has an independent posterior.
    strata: tuple[str, ...] = Field(default=(), max_length=8)
    # Prior successes and failures: one pair, or one per arm.
    prior: BetaPrior | tuple[BetaPrior, ...] = (1.0, 1.0)
    pooled: bool = False
    clip: ProbabilityBounds | None = None
    warm_up: WarmUp = Field(default_factory=WarmUp)

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthands(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return expand_shorthand_settings(settings)

    def configure(self, algorithm: Algorithm) -> None:
        configure_bandit(algorithm, self.pooled)
        algorithm.is_fully_pooled, algorithm.requires_binary_rewards = self.pooled, True

    def get_warm_up(self) -> WarmUp:
        return self.warm_up

    @property
    def baseline(self) -> list[str]:
        """Linear-model terms that distinguish the strata: main effects and two-way interactions."""
        interactions = map(" * ".join, combinations(self.strata, 2))
        return [INTERCEPT, *self.strata, *interactions] if self.strata else []

    advantage = baseline

    def get_terms(self) -> Sequence[str]:
        return self.strata

    def start(self, design: Design, batch: Batch, stream: Stream) -> BetaLearner:
        return BetaLearner(self, design, batch)

    def estimate_priors(self, pilot: Pilot) -> PilotFit:
        """Estimate each arm's prior Beta(n p, n (1 - p)) by the method of moments.

        The rate p is the mean reward, with inverse-probability weights if the log has
        randomisation probabilities. The effective sample size is n = p (1 - p) / v - 1, where v is
        the between-participant variance of the rate. Both p and n are clipped.
        """
        log, rows = pilot.log, []
        check_binary_rewards(reward := log.values[NET_REWARD])
        weights = pilot.compute_inverse_probability_weights()
        for arm, label in enumerate(log.arms):
            mask = log.available & (log.action == arm) & ~np.isnan(reward)
            counts, successes = mask.sum(axis=(0, 1)), np.where(mask, reward, 0).sum(axis=(0, 1))
            if not (pair_count := counts @ (counts - 1)):
                raise InputError(
                    f"Priors need repeated outcomes of the arm {label!r}, and no participant has "
                    "more than one."
                )
            rate = np.average(reward[mask], weights=weights[mask]).clip(0.05, 0.95)
            unweighted_rate = successes.sum() / counts.sum()
            variance = max(successes @ (successes - 1) / pair_count - unweighted_rate**2, 1e-9)
            prior_size = np.clip(rate * (1 - rate) / variance - 1, *_PRIOR_SIZE_BOUNDS)
            sd = np.sqrt(rate * (1 - rate) / (prior_size + 1))
            rows.append(("rate", label, rate, sd, prior_size))
        table = pd.DataFrame(rows, columns=["part", "term", "mean", "sd", "worth"])
        prior = [
            [round_significant_digits(n * p), round_significant_digits(n * (1 - p))]
            for _, _, p, _, n in rows
        ]
        return PilotFit({"prior": prior}, table)


class _Stratum:
    """The Beta posteriors of one stratum.

    `prior` is shaped (2, arms), successes then failures. `shape` is (participants or 1, runs).
    """

    def __init__(self, prior: Array, shape: tuple[int, int]) -> None:
        # Both are (2, arms, *shape): the running counts, and those at the last policy update.
        self.counts = np.tile(prior[..., None, None], shape)
        self.policy_counts = self.counts.copy()
        self.argmax_probabilities = np.tile(
            compute_beta_argmax_probabilities(*prior[..., None].copy())[..., None], shape
        )

    def update_policy(self) -> None:
        has_changed = (self.counts != self.policy_counts).any(axis=(0, 1))
        self.argmax_probabilities[:, has_changed] = compute_beta_argmax_probabilities(
            *np.ascontiguousarray(self.counts[:, :, has_changed])
        )
        self.policy_counts = self.counts.copy()

    def compute_advantage(self) -> Array:
        """Compute each arm's advantage over the reference, in posterior standard deviations."""
        total = self.policy_counts.sum(axis=0)
        mean = self.policy_counts[0] / total
        variance = mean * (1 - mean) / (total + 1)
        return (mean - mean[0]) / np.sqrt(variance + variance[0])


class BetaLearner:
    """The state of a Beta-Bernoulli sampler in every run of a batch."""

    def __init__(self, settings: BetaBernoulli, design: Design, batch: Batch) -> None:
        variables = design.variables
        self.settings, self.arm_count = settings, len(variables.arms)
        prior = np.array(settings.prior, float).reshape(-1, 2)
        if len(prior) not in (1, self.arm_count):
            raise InputError(
                f"`prior` needs one pair, or one for each of the {self.arm_count} arms; "
                f"got {len(prior)} pairs."
            )
        check_probability_floors(*settings.probability_bounds, self.arm_count)
        self.prior = np.broadcast_to(prior, (self.arm_count, 2)).T
        self.get_participant_day = batch.get_participant_day
        self.terms = list(map(variables.resolve_term, settings.strata))
        feature_keys = (node.key for term in self.terms for node in term)
        self.required_variables = {variables.outcome, *feature_keys}
        self.shape = batch.shape
        self.model_shape = 1 if settings.pooled else batch.shape[0], batch.shape[1]
        self.strata: dict[tuple[float, ...], _Stratum] = {}
        self.prior_stratum = _Stratum(self.prior, (1, 1))

    def _partition_lanes(self, values: Values) -> list[tuple[tuple[float, ...], Mask]]:
        """List the key and lane mask of each non-empty stratum. A lane with a NaN is in none."""
        groups: list[tuple[tuple[float, ...], Mask]] = [((), np.ones((1, 1), bool))]
        for term in self.terms:
            feature = evaluate_term(term, lambda node: values[node.key]).round(9)
            levels = np.unique(feature[~np.isnan(feature)]).tolist()
            groups = [
                ((*key, level), mask & (feature == level))
                for key, mask in groups
                for level in levels
            ]
            groups = [(key, mask) for key, mask in groups if mask.any()]
            if max(len(groups), len(self.strata)) > MAX_STRATA:
                raise InputError(
                    f"There are over {MAX_STRATA} strata. In `strata`, use features with few "
                    "values, or use the logistic sampler."
                )
        return groups

    def decide(self, situation: Situation) -> Decision:
        probability, advantage = np.full((2, self.arm_count, *self.shape), np.nan)
        for key, mask in self._partition_lanes(situation.values):
            stratum = self.strata.get(key, self.prior_stratum)
            np.copyto(probability, stratum.argmax_probabilities, where=mask)
            np.copyto(advantage, stratum.compute_advantage(), where=mask)
        probability = apply_probability_floors(probability, *self.settings.probability_bounds)
        if self.arm_count == 2:
            probability, advantage = probability[1], advantage[1]
        participant_day = self.get_participant_day(situation.day)
        probability = self.settings.warm_up.apply(probability, participant_day, self.arm_count)
        return Decision(probability, advantage)

    def end_day(self, day: Day) -> None:
        for step in day.arrived:
            reward = np.where(step.available, step.values[NET_REWARD], np.nan)
            check_binary_rewards(reward)
            outcomes = np.array([reward == 1, reward == 0])[:, None]
            indicators = outcomes & (step.action == np.arange(self.arm_count)[:, None, None])
            for key, mask in self._partition_lanes(step.values):
                if key not in self.strata:
                    self.strata[key] = _Stratum(self.prior, self.model_shape)
                increments = np.broadcast_to(indicators & mask, (2, self.arm_count, *self.shape))
                self.strata[key].counts += (
                    increments.sum(2, keepdims=True) if self.settings.pooled else increments
                )
        if day.updates:
            for stratum in self.strata.values():
                stratum.update_policy()

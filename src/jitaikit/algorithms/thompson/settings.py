"""Settings of the Thompson sampler, whose terms are explicit or derived from the causal graph."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from jitaikit.algorithms.base import AlgorithmSettings, Design
from jitaikit.algorithms.thompson.allocation import Allocation, ProbabilityMatching
from jitaikit.algorithms.thompson.model import (
    BetweenSd,
    Coefficient,
    Priors,
    build_coefficients,
    check_variance_or_sd,
)
from jitaikit.algorithms.warm_up import WarmUp
from jitaikit.causal.graph import Graph
from jitaikit.core.model.terms import Node
from jitaikit.core.model.variables import Phase, is_internal_name
from jitaikit.errors import InputError
from jitaikit.utils.settings import PositiveFloat, Probability, Scales, Settings, drop_none_values

# Defaults without `baseline` and `advantage`, tuned by Gao et al. (2025) on standardised variables.
_DEFAULTS_WITHOUT_TERMS = frozendict(ridge=2, warm_up={"days": 7}, missing_features="last known")
_NOISE_VARIANCE_WITHOUT_TERMS = 0.2


def expand_shorthand_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy without None values, with `floor` and `warm_up_days` in their long forms."""
    settings = drop_none_values(settings)
    if "floor" in settings:
        if not isinstance(floor := settings.pop("floor"), int | float) or not 0 <= floor <= 0.5:
            raise ValueError(
                f"floor must be each arm's minimum probability, from 0 to 0.5; got {floor!r}"
            )
        settings["clip"] = floor, 1 - floor
    if "warm_up_days" in settings:
        settings["warm_up"] = {**settings.get("warm_up", {}), "days": settings.pop("warm_up_days")}
    return settings


class Threshold(Settings):
    """The delayed-effect threshold: weight * learned cost + (1 - weight) * prior curve."""

    dosage: str = "dosage"
    discount: float = Field(gt=0, lt=1)
    other_message_chance: Probability = 0.0
    weight: Probability = 1.0
    prior_dosages: tuple[float, ...] = Field(default=(0.0,), min_length=1)
    prior_values: tuple[float, ...] = (0.0,)
    # Number of each participant's first days on which the threshold is the prior curve.
    prior_only_days: int = Field(default=0, ge=0)
    # Priors of the reward model at unavailable decisions. Default: those of the baseline.
    unavailable: Priors | None = None

    @model_validator(mode="after")
    def _check_prior_curve(self) -> Self:
        is_increasing = (np.diff(self.prior_dosages) > 0).all()
        if len(self.prior_dosages) != len(self.prior_values) or not is_increasing:
            raise ValueError(
                "prior_dosages must be strictly increasing, and prior_values must have one value "
                f"for each; got {list(self.prior_dosages)} and {list(self.prior_values)}"
            )
        return self


class ThompsonSettings(AlgorithmSettings):
    """The reward model, priors and allocation rule of a Thompson sampler."""

    # With "logit", the model is for the log odds of a binary reward.
    link: Literal["identity", "logit"] = "identity"
    pooled: bool = False
    # With pooling, the default of each term's `between_sd`.
    between_sd: BetweenSd | None = None
    # In days. With None, the noise and between-participant variances are fixed.
    estimate_variances_every: int | None = Field(default=None, ge=1, le=100_000)
    action_centring: bool = False
    noise_variance: PositiveFloat | None = None
    noise_sd: PositiveFloat | None = None
    allocation: Allocation = Field(default_factory=ProbabilityMatching)
    warm_up: WarmUp = Field(default_factory=WarmUp)
    baseline: Priors | None = None
    advantage: Priors | None = None
    # Without explicit terms, each coefficient's prior variance is noise_variance / ridge.
    ridge: PositiveFloat | None = None
    threshold: Threshold | None = None
    missing_features: Literal["fallback", "last known"] = "fallback"
    # The variable to maximise, in a study with no [outcome].
    learns_from: str | None = None
    scales: Scales = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthands(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Apply the defaults of a sampler without terms, and expand shorthand settings."""
        settings = expand_shorthand_settings(settings)
        if not settings.keys() & {"baseline", "advantage"}:
            should_omit_noise = "noise_sd" in settings or settings.get("link") == "logit"
            noise = {} if should_omit_noise else {"noise_variance": _NOISE_VARIANCE_WITHOUT_TERMS}
            settings = {**_DEFAULTS_WITHOUT_TERMS, **noise, **settings}
        overrides: dict[str, Any] = {
            name: settings.pop(name) for name in ("epsilon", "temperature") if name in settings
        }
        if "clip" in settings:
            if not isinstance(clip := settings.pop("clip"), list | tuple) or len(clip) != 2:
                raise ValueError(f"clip must be [low, high]; got {clip!r}")
            overrides |= {"low": clip[0], "high": clip[1]}
        if overrides:
            allocation = settings.get("allocation", {"kind": "plain"})
            allocation = {"kind": "clipped"} if allocation == {"kind": "plain"} else allocation
            settings["allocation"] = {**allocation, **overrides}
        if "outcome" in settings:
            settings["learns_from"] = settings.pop("outcome")
        return settings

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.link == "identity":
            check_variance_or_sd(self.noise_variance, self.noise_sd, "noise_")
        elif self.noise_variance or self.noise_sd or self.action_centring or self.threshold:
            raise ValueError(
                'a logistic model (link = "logit") takes no noise_variance, noise_sd, '
                "action_centring or threshold"
            )
        if self.has_mixed_effects and (self.threshold or not self.pooled):
            raise ValueError("between_sd needs pooled = true, and no threshold")
        if self.estimate_variances_every and not self.has_mixed_effects:
            raise ValueError("estimate_variances_every needs a between_sd to start from")
        if bool(self.baseline) != bool(self.advantage) or (self.baseline and self.ridge):
            raise ValueError("give both baseline and advantage, or else a ridge")
        return self

    @property
    def effective_noise_variance(self) -> float:
        """The variance from `noise_variance` or `noise_sd`, or 1 for a logistic model."""
        return self.noise_variance or (self.noise_sd**2 if self.noise_sd else 1.0)

    @property
    def has_mixed_effects(self) -> bool:
        priors = [*(self.baseline or {}).values(), *(self.advantage or {}).values()]
        return bool(self.between_sd) or any(np.any(prior.between_sd or 0) for prior in priors)

    @property
    def probability_bounds(self) -> tuple[float, float]:
        return self.allocation.low, self.allocation.high

    def get_warm_up(self) -> WarmUp:
        return self.warm_up

    def get_terms(self) -> list[str]:
        unavailable = self.threshold.unavailable if self.threshold else None
        return [*(self.baseline or ()), *(self.advantage or ()), *(unavailable or ())]

    def resolve_outcome(self, study_outcome: str | None, graph: Graph | None) -> str | None:
        """Prefer `[outcome]`, then `learns_from`, the graph's proximal outcome and its reward."""
        if study_outcome and self.learns_from not in (None, study_outcome):
            raise InputError(
                f"It cannot learn from {self.learns_from}: [outcome] is {study_outcome}."
            )
        outcome = study_outcome or self.learns_from or (graph and graph.find_proximal_outcome())
        if outcome:
            return outcome
        if graph and graph.variables[graph.reward].is_observed:
            return graph.reward
        raise InputError("The sampler needs an observed variable to learn from. Add [outcome].")

    def build_model(self, design: Design) -> tuple[list[Coefficient], list[Coefficient]]:
        """Build the baseline coefficients, and the advantage coefficients ordered by active arm.

        Without explicit terms, both parts have an intercept and the outcome's parents in the
        graph. If no graph has the outcome, they use every feature observed before a decision.
        """
        variables, graph, between_sd = design.variables, design.graph, self.between_sd or 0.0
        active_count = len(variables.arms) - 1
        if self.baseline and self.advantage:
            return (
                build_coefficients(self.baseline, variables, 1, between_sd),
                build_coefficients(self.advantage, variables, active_count, between_sd),
            )
        features = [
            name
            for name in variables.get_names_in_phases(Phase.MORNING, Phase.BEFORE)
            if not is_internal_name(name)
        ]
        if graph and variables.outcome and variables.outcome in graph.variables:
            # Keep the parents that are observed before the decision at every slot, under one key.
            keys_by_slot = [
                [
                    parent.key
                    for parent in graph.get_parents(node)
                    if graph.is_current_at(parent, slot)
                ]
                for slot in range(1, graph.slots + 1)
                for node in [Node(variables.outcome, 0 if variables.has_daily_outcome else slot)]
            ]
            features = [key for key in keys_by_slot[0] if all(key in keys for keys in keys_by_slot)]
        terms = [(), *((variables.resolve_node(name),) for name in features)]
        prior_variance = self.effective_noise_variance / (self.ridge or 1)
        model = [Coefficient(term, 0.0, prior_variance, between_sd**2) for term in terms]
        return model, model * active_count

    def with_scales(self, scales: Scales) -> Self:
        return self if self.baseline or self.scales else self.model_copy(update={"scales": scales})

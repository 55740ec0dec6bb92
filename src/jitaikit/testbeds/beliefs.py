"""Generation of a testbed from stated beliefs, in the format that `docs/testbeds.md` describes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.special import betaincinv, gammaincinv

from jitaikit.causal.graph import Graph
from jitaikit.causal.parser import (
    MAX_GRAPH_SLOTS,
    format_arms_setting,
    parse_graph,
    resolve_node_reference,
)
from jitaikit.causal.testbed import Testbed
from jitaikit.core.model.arms import get_arm_indicator_names
from jitaikit.core.model.column_transforms import CellLabel
from jitaikit.core.model.equations import Equation, LinearPredictor, VariableModel
from jitaikit.core.model.terms import Node, Term
from jitaikit.core.model.variables import ACTION
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError
from jitaikit.stats.families import BINARY, COUNT, NORMAL, Family
from jitaikit.testbeds.clipping_bias import correct_clipping_bias
from jitaikit.testbeds.participation import ParticipationSettings
from jitaikit.testbeds.synthetic import (
    build_synthetic_testbed,
    check_population_size,
    generate_residuals,
)
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import PositiveFloat, Settings, validate_settings

# One value for all slots, or one per slot.
_SlotValues = float | tuple[float, ...]


class _VariableBelief(Settings):
    """The distribution of one variable.

    It is binary if `base_rate` is set, and normal if `mean` and `sd` are. With `mean` but no `sd`,
    it is an integer within `range`, or a count if there is no `range`.
    """

    base_rate: _SlotValues | None = None
    mean: _SlotValues | None = None
    sd: PositiveFloat | None = None
    range: tuple[float, float] | None = None
    # Standard deviation of the participants' means.
    between_sd: float = Field(default=0, ge=0)
    # Slope on each parent, which is named as in a graph.
    depends_on: dict[str, float] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_distribution(self) -> Self:
        if (self.base_rate is None) == (self.mean is None) or (
            self.mean is None and (self.sd or self.range)
        ):
            raise ValueError(
                "give either a `base_rate` alone, or a `mean` with any `sd` and `range`"
            )
        if self.range and not self.sd and any(bound % 1 for bound in self.range):
            raise ValueError(
                "without an `sd` the variable is an integer, so `range` must have integer bounds; "
                f"got {list(self.range)}"
            )
        low, high = self.range or self.family
        if not ((low < self.slot_means) & (self.slot_means < high)).all():
            raise ValueError(
                f"`mean` or `base_rate` must lie strictly between {low:g} and {high:g}; "
                f"got {self.base_rate if self.mean is None else self.mean}"
            )
        return self

    @property
    def slot_means(self) -> Array:
        """The population mean or base rate, of shape (slots or 1,)."""
        return np.array(self.base_rate if self.mean is None else self.mean, ndmin=1)

    @property
    def family(self) -> Family:
        if self.mean is None:
            return BINARY
        return NORMAL if self.sd else Family(*self.range) if self.range else COUNT


class _FeatureBelief(_VariableBelief):
    # "once" declares a trait, which is constant within a participant.
    seen: Literal["once", "morning", "before", "night"] = "before"


class _OutcomeBelief(_VariableBelief):
    name: str = "outcome"
    seen: Literal["after", "night"] = "after"


class _EffectBelief(Settings):
    """An arm's effect, in the outcome's units. `mean` averages over participants and states."""

    mean: _SlotValues = 0.0
    between_sd: float = Field(default=0, ge=0)
    moderators: dict[str, float] = Field(default_factory=dict)


class _Beliefs(ParticipationSettings):
    participants: int = Field(default=40, ge=1, le=limits.MAX_PARTICIPANTS)
    slots: int = Field(ge=1, le=MAX_GRAPH_SLOTS)
    arms: tuple[CellLabel, ...] = Field(("none", "treat"), min_length=2, max_length=limits.MAX_ARMS)
    seed: int = 0
    features: dict[str, _FeatureBelief] = Field(
        default_factory=dict, max_length=limits.MAX_FEATURES
    )
    outcome: _OutcomeBelief
    # Keyed by arm label.
    effects: dict[str, _EffectBelief] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        if unknown_arms := self.effects.keys() - self.arms[1:]:
            raise ValueError(
                f"[effects.{min(unknown_arms)}] is none of the active arms {list(self.arms[1:])}"
            )
        names = [ACTION, self.outcome.name, *self.features]
        if len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
            raise ValueError(
                f"each variable needs a unique name of letters, digits and _; got {names}"
            )
        return self

    @property
    def variables(self) -> dict[str, _FeatureBelief | _OutcomeBelief]:
        return {**self.features, self.outcome.name: self.outcome}

    def format_graph(self) -> str:
        """Format the causal graph that the beliefs imply, as input for `parse_graph`."""
        lines = [
            f"slots = {self.slots}",
            format_arms_setting(self.arms).strip(),
            f"{ACTION} [action]",
        ]
        for name, belief in self.variables.items():
            phase = "morning" if belief.seen == "once" else belief.seen
            role = ", reward" if belief is self.outcome else ""
            lines.append(f"{name} [{phase}, {belief.family.graph_attribute}{role}]")
        moderators = [name for effect in self.effects.values() for name in effect.moderators]
        for name, belief in self.variables.items():
            effect_parents = [ACTION, *moderators] if belief is self.outcome else []
            parents = dict.fromkeys([*belief.depends_on, *effect_parents])
            lines += [f"{parent} -> {name}" for parent in parents]
        return "\n".join([*lines, ""])


def build_testbed_from_beliefs(settings: Mapping[str, Any], source_name: str) -> Testbed:
    """Validate beliefs and generate their testbed. `source_name` is used in error messages."""
    beliefs = validate_settings(settings, _Beliefs, source_name)
    graph = parse_graph(beliefs.format_graph(), f"The graph of {source_name}")
    check_population_size(graph, beliefs.participants)
    builder = _ModelBuilder(beliefs, graph)
    scales = {
        name: (float(belief.slot_means.mean()), float(np.hypot(belief.sd or 1, belief.between_sd)))
        for name, belief in beliefs.variables.items()
        if belief.family != BINARY
    }
    models = {name: builder.build_model(name) for name in beliefs.variables}
    testbed = build_synthetic_testbed(graph, builder.participants, models, "from stated beliefs")
    return beliefs.apply_to(correct_clipping_bias(replace(testbed, scales=scales)))


def _compute_quantile_ranks(z: Array) -> Array:
    """Compute (rank + 0.5) / n, with ranks from 0, for a vector of length n."""
    return (z.argsort().argsort() + 0.5) / len(z)


def _compute_participant_means(mean: float, belief: _VariableBelief, z: Array) -> Array:
    """Transform z-scores of shape (participants,) into the participants' means.

    Their distribution has mean `mean` and SD `belief.between_sd`. It is normal for a normal
    variable, gamma for a count and a scaled beta for a bounded integer. The last two are matched
    by moments, which preserves `mean` however close it is to a bound.
    """
    (low, high), variance = belief.family, belief.between_sd**2
    if belief.sd or not variance:
        return mean + belief.between_sd * z
    ranks = _compute_quantile_ranks(z)
    if np.isinf(high):
        return gammaincinv(mean**2 / variance, ranks) * variance / mean
    if (concentration := (mean - low) * (high - mean) / variance - 1) <= 0:
        raise InputError(
            f"With a mean of {mean:g}, `between_sd` must be below "
            f"{np.sqrt((mean - low) * (high - mean)):.3g}; got {belief.between_sd:g}."
        )
    unit_mean = (mean - low) / (high - low)
    alpha, beta = concentration * unit_mean, concentration * (1 - unit_mean)
    return low + (high - low) * betaincinv(alpha, beta, ranks)


class _ModelBuilder:
    """Builder of each variable's model. Coefficient rows have shape (participants,)."""

    def __init__(self, beliefs: _Beliefs, graph: Graph) -> None:
        self.beliefs, self.graph = beliefs, graph
        self.participants = tuple(str(index + 1) for index in range(beliefs.participants))
        self.stream = Stream.from_labels([beliefs.seed, "beliefs"], self.participants, range(1))

    def _draw_z_scores(self, *labels: str) -> Array:
        """Draw normal variates, standardised so that the sample has the stated mean and SD."""
        z = self.stream.child(*labels).normals(1, 0).ravel()
        return (z - z.mean()) / (z.std() or 1)

    def _get_slot_value(self, slot_values: _SlotValues | Array, slot: int, label: str) -> float:
        values = np.ravel(slot_values)
        if len(values) not in (1, self.graph.slots if slot else 1):
            alternative = ", or one for each slot" if slot else ""
            raise InputError(f"{label} needs one number{alternative}; got {len(values)}.")
        return float(values[min(slot, len(values)) - 1])

    def _get_baseline_mean(self, node: Node) -> float:
        if node.name == ACTION:
            return 0.0
        slot_means = self.beliefs.variables[node.name].slot_means
        return self._get_slot_value(slot_means, node.slot, node.name)

    def _build_centred_terms(
        self, intercept: Array, slopes: Mapping[str, float], slot: int
    ) -> list[tuple[Term, Array]]:
        """Build the terms of intercept + sum(slope * (parent - parent's baseline mean))."""
        terms: list[tuple[Term, Array]] = [((), intercept)]
        for reference, slope in slopes.items():
            for parent in resolve_node_reference(self.graph, reference, slot):
                row = np.full(len(self.participants), slope)
                terms += [((parent,), row), ((), -row * self._get_baseline_mean(parent))]
        return terms

    def _build_effect_terms(self, slot: int) -> list[tuple[Term, Array]]:
        arms, terms = self.beliefs.arms, []
        indicator_names = get_arm_indicator_names(ACTION, len(arms))
        for label, indicator_name in zip(arms[1:], indicator_names, strict=True):
            effect, action = self.beliefs.effects.get(label, _EffectBelief()), Node(ACTION, slot)
            mean = self._get_slot_value(effect.mean, slot, f"The effect of {label}")
            participant_effects = mean + effect.between_sd * self._draw_z_scores("effect", label)
            for term, row in self._build_centred_terms(
                participant_effects, effect.moderators, slot
            ):
                if term and self.graph.get_time_key(term[0]) >= self.graph.get_time_key(action):
                    raise InputError(
                        f"{term[0].name} cannot be in the `moderators` of [effects.{label}], "
                        "because it is not observed before the action."
                    )
                terms.append(((Node(indicator_name, slot), *term), row))
        return terms

    def build_model(self, name: str) -> VariableModel:
        belief, nodes, equations = self.beliefs.variables[name], self.graph.get_nodes(name), []
        family, bounds = belief.family, belief.range or NORMAL
        for node in nodes:
            mean = self._get_baseline_mean(node)
            means = _compute_participant_means(mean, belief, self._draw_z_scores("level", name))
            # Autoregression amplifies a participant's deviation from the population mean by
            # 1 / (1 - autoregressive_slope), so the intercept is shrunk to compensate.
            autoregressive_slope = sum(
                slope
                for reference, slope in belief.depends_on.items()
                for parent in resolve_node_reference(self.graph, reference, node.slot)
                if parent.name == name
            )
            intercept = means - autoregressive_slope * (means - mean)
            terms = self._build_centred_terms(intercept, belief.depends_on, node.slot)
            if belief is self.beliefs.outcome:
                for slot in [node.slot] if node.slot else range(1, self.graph.slots + 1):
                    terms += self._build_effect_terms(slot)
            equations.append(Equation(LinearPredictor().add_terms(terms)))
        if belief.seen == "once":
            return self._build_trait_model(name, belief)
        initial_values, residuals = np.full(len(self.participants), belief.slot_means.mean()), None
        if belief.sd:
            residuals = generate_residuals(self.stream.child("noise", name), len(nodes), belief.sd)
        initial_values = initial_values.round() if family.is_integer else initial_values
        return VariableModel(
            tuple(equations), residuals, limits=bounds, initial_values=initial_values, family=family
        )

    def _build_trait_model(self, name: str, belief: _VariableBelief) -> VariableModel:
        if belief.depends_on or belief.between_sd or belief.family not in (BINARY, NORMAL):
            raise InputError(
                f'{name} has `seen = "once"`, so give only a `base_rate`, or a `mean` and `sd`.'
            )
        z, mean = self._draw_z_scores("level", name), belief.slot_means.item()
        values = mean + belief.sd * z if belief.sd else 1.0 * (_compute_quantile_ranks(z) < mean)
        equation = Equation(LinearPredictor.from_terms({(): values}))
        return VariableModel(
            (equation,), limits=belief.range or NORMAL, initial_values=values, family=belief.family
        )

"""The variables of a day, with their phases, aliases and costs. A causal graph adds edges."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np

from jitaikit.core.model.arms import DEFAULT_ARM_LABELS
from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.core.model.terms import Node, Term, parse_node, parse_term
from jitaikit.stats.families import BINARY, Family
from jitaikit.utils.arrays import Array

# Aliases that every trial has, unless a graph uses the name for one of its variables.
ACTION, OUTCOME, REWARD = "action", "outcome", "reward"
# The outcome minus the costs of treatment.
NET_REWARD = "*reward"
# Means of the same numbers can differ by rounding error, which must not cross a cost threshold.
_THRESHOLD_TOLERANCE = 1e-9


def is_internal_name(name: str) -> bool:
    """Return whether `name` is reserved: it starts with `*`, which no user's variable can."""
    return name.startswith("*")


class Phase(IntEnum):
    """The stage of the day at which a variable is set. BEFORE, ACTION and AFTER recur per slot."""

    MORNING = 0
    BEFORE = 1
    ACTION = 2
    AFTER = 3
    NIGHT = 4

    @property
    def is_per_slot(self) -> bool:
        return Phase.BEFORE <= self <= Phase.AFTER


class DerivationLike(Protocol):
    """The interface of `core.derivations.Derivation`, whose module imports this one."""

    centre: float
    scale: float

    @property
    def sources(self) -> list[str]: ...

    def get_max_delay_days(self, slot_count: int) -> int: ...

    def start(self, batch: Any, variables: Variables) -> Any: ...


class Variable(NamedTuple):
    """A variable's name, phase and family, and the source of its values."""

    name: str
    phase: Phase
    # Its name in a study or log, as declared by a graph.
    column: str = ""
    is_observed: bool = True
    # If None, the family is inferred from the logged values.
    family: Family | None = None
    # How its value is read from a log's column.
    column_transform: ColumnTransform | None = None
    # How the loop computes it from the history. With a transform too, the log may hold a copy.
    derivation: DerivationLike | None = None
    # For an integer variable of a synthetic population, its mean without treatment.
    base_rate: float | None = None


class Cost(NamedTuple):
    """An amount charged for treatment when every variable in `thresholds` exceeds its threshold."""

    amount: float
    thresholds: Mapping[str, float]


@dataclass(frozen=True)
class Variables:
    """The variables that an algorithm receives, in the log's units, indexed by name or alias."""

    slot_count: int
    by_name: Mapping[str, Variable]
    action: str = ACTION
    # The variable from which the algorithm learns; None if the reward is unobserved.
    outcome: str | None = OUTCOME
    costs: tuple[Cost, ...] = ()
    # Maps each alias to the canonical name.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Arm labels, the reference first.
    arms: tuple[str, ...] = DEFAULT_ARM_LABELS

    @classmethod
    def from_slot_count(cls, slot_count: int) -> Variables:
        """Create the defaults for an algorithm that has no study and takes any observed values."""
        action = Variable(ACTION, Phase.ACTION, family=BINARY)
        by_name = {ACTION: action, OUTCOME: Variable(OUTCOME, Phase.AFTER)}
        return cls(slot_count, by_name, aliases={REWARD: NET_REWARD})

    def __getitem__(self, name: str) -> Variable:
        name = self.resolve(name)
        return self.by_name[self.outcome if name == NET_REWARD and self.outcome else name]

    def resolve(self, name: str) -> str:
        """Return the canonical name for an alias, and any other name unchanged."""
        return self.aliases.get(name, name)

    def resolve_node(self, name: str) -> Node:
        name = self.resolve(name)
        return node if (node := parse_node(name)).lag else Node(name)

    def resolve_term(self, text: str) -> Term:
        """Parse a term into its canonical form, with aliases resolved and nodes sorted."""
        return tuple(sorted(self.resolve_node(node.label) for node in parse_term(text)))

    def get_names_in_phases(self, *phases: Phase) -> list[str]:
        return [name for name, variable in self.by_name.items() if variable.phase in phases]

    @cached_property
    def derivations(self) -> dict[str, DerivationLike]:
        return {
            name: variable.derivation
            for name, variable in self.by_name.items()
            if variable.derivation
        }

    @property
    def has_daily_outcome(self) -> bool:
        return self.outcome is not None and self[self.outcome].phase is Phase.NIGHT

    @property
    def outcome_description(self) -> str:
        transform = self[self.outcome].column_transform if self.outcome else None
        return transform.description if transform else self.outcome or REWARD

    def find_dependencies(self, name: str) -> set[str]:
        """Find the variables from which `name` is derived, directly or indirectly."""
        name = self.resolve(name)
        if name == NET_REWARD:
            cost_sources = (source for cost in self.costs for source in cost.thresholds)
            sources = [self.outcome or "", *cost_sources]
            return {*map(self.resolve, sources), *[self.action] * bool(self.costs)}
        sources = self.derivations[name].sources if name in self.derivations else []
        return {
            dependency
            for source in sources
            for dependency in (self.resolve(source), *self.find_dependencies(source))
        }

    def compute_cost(self, values: Mapping[str, Array]) -> Array:
        """Compute the cost of treatment at `values`. It broadcasts to (participants, runs)."""
        total = np.zeros((1, 1))
        for amount, thresholds in self.costs:
            masks = [
                values[name] > threshold + _THRESHOLD_TOLERANCE
                for name, threshold in thresholds.items()
            ]
            total = total + amount * (reduce(np.logical_and, masks) if masks else 1)
        return total

    def with_aliases(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """Return a copy of `values` that also has each value under its aliases."""
        aliased = {alias: values[name] for alias, name in self.aliases.items() if name in values}
        return {**values, **aliased}

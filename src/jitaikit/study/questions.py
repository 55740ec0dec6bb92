"""The audit's questions and their parser."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import isfinite

import numpy as np

from jitaikit.core.contracts import Values
from jitaikit.core.model.terms import INTERCEPT, Term, parse_node
from jitaikit.core.model.variables import Variables
from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array

OVERALL_QUESTION, PARTICIPANT_QUESTION = "overall", "participant"
# Separates a question from the label of the arm that it contrasts with the reference.
ARM_SEPARATOR = " @ "


@dataclass(frozen=True)
class Question:
    """Whether the algorithm favours an action overall, by participant, or by a 0/1 group z.

    z is the product of the `factors`. A factor (feature, cutoff) is the indicator of
    feature > cutoff or, if the cutoff is None, the 0/1 feature itself.
    """

    name: str
    factors: tuple[tuple[str, float | None], ...] = ()
    # Index of the arm that is contrasted with the reference.
    arm: int = 1

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.factors)

    @property
    def is_overall(self) -> bool:
        return strip_arm_suffix(self.name) == OVERALL_QUESTION

    @property
    def is_between_participants(self) -> bool:
        return strip_arm_suffix(self.name) == PARTICIPANT_QUESTION

    def is_term_tested(self, term: Term) -> bool:
        """Test whether the question's null model omits `term` from the advantage."""
        if self.is_between_participants:
            return False
        nodes = [parse_node(node.key) for node in term]
        nodes += [node._replace(slot=0) for node in nodes]
        return all(parse_node(name) in nodes for name in self.features)

    def compute_group(self, values: Values) -> Array:
        """Compute z, with the features' broadcast shape and NaN where a feature is missing."""
        indicators = [
            values[name] if cutoff is None else np.heaviside(values[name] - cutoff, 0.0)
            for name, cutoff in self.factors
        ]
        return reduce(np.multiply, indicators)


def build_arm_suffixes(arms: Sequence[str]) -> list[str]:
    """Build each active arm's suffix for question and term names; it is empty with two arms."""
    return [f"{ARM_SEPARATOR}{label}" for label in arms[1:]] if len(arms) > 2 else [""]


def strip_arm_suffix(name: str) -> str:
    """Remove any arm suffix from a question or term name."""
    return name.partition(ARM_SEPARATOR)[0]


def parse_arm_index(name: str, arms: Sequence[str]) -> int:
    """Return the index in `arms` of the arm that the suffix of `name` names, or 1 without one."""
    _, separator, label = name.partition(ARM_SEPARATOR)
    active_labels = [arm.strip().casefold() for arm in arms[1:]]
    if separator and (len(arms) == 2 or label.strip().casefold() not in active_labels):
        raise InputError(f"{name!r} names no active arm. The study's arms are {', '.join(arms)}.")
    return active_labels.index(label.strip().casefold()) + 1 if separator else 1


def parse_question(text: str, variables: Variables | None = None) -> Question:
    """Parse a question, resolving aliases and arm labels if `variables` is given.

    Examples of `text` are `overall`, `participant`, `location`, `temperature > 0.5`,
    `location * engagement` and, for one arm, `overall @ call`.
    """
    base_text, separator, label = text.partition(ARM_SEPARATOR)
    if separator:
        base = parse_question(base_text, variables)
        arm_index = parse_arm_index(text, variables.arms) if variables else 1
        label = variables.arms[arm_index] if variables else label
        return Question(f"{base.name}{ARM_SEPARATOR}{label}", base.factors, arm_index)
    if (name := text.strip().casefold()) in (OVERALL_QUESTION, PARTICIPANT_QUESTION):
        return Question(name)
    factors = []
    for factor in text.split("*"):
        name, operator, cutoff_text = (part.strip() for part in factor.partition(">"))
        try:
            cutoff = float(cutoff_text) if operator else None
        except ValueError:
            cutoff = np.nan
        if (
            name in ("", INTERCEPT, OVERALL_QUESTION, PARTICIPANT_QUESTION)
            or "<" in name
            or not isfinite(cutoff or 0)
        ):
            raise ValueError(
                f'{text!r} is not a question; write "overall", "participant", a 0/1 feature, '
                '"feature > 0.5", or two features joined by *'
            )
        factors.append((variables.resolve(name) if variables else name, cutoff))
    if len(factors) > 2 or len(dict(factors)) < len(factors):
        raise ValueError(f"{text!r}: a question takes one feature, or two different ones")
    return Question(text.strip(), tuple(factors))

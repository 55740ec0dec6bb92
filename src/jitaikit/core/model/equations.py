"""Linear structural equations, shared by testbeds and null models.

Nodes have explicit slots, so a per-slot variable has one equation per slot.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from jitaikit.core.model.terms import Node, NodeLookup, Term, evaluate_term
from jitaikit.stats.families import NORMAL, Family
from jitaikit.utils.arrays import Array


@dataclass(frozen=True)
class LinearPredictor:
    """A weighted sum of terms, with `coefficients` of shape (terms, participants)."""

    terms: tuple[Term, ...] = ()
    coefficients: Array = field(default_factory=lambda: np.zeros((0, 1)))

    @classmethod
    def from_terms(cls, by_term: Mapping[Term, Array]) -> Self:
        return cls(tuple(by_term), np.array(list(by_term.values()))) if by_term else cls()

    def list_terms(self) -> list[tuple[Term, Array]]:
        """List each term with its coefficients, shape (participants,)."""
        return list(zip(self.terms, self.coefficients, strict=True))

    def add_terms(self, new_terms: Sequence[tuple[Term, Array]]) -> Self:
        """Return a copy with `new_terms` added, summing the coefficients of repeated terms."""
        sums: dict[Term, Array] = {}
        for term, coefficient in (*self.list_terms(), *new_terms):
            sums[term] = sums.get(term, 0.0) + coefficient
        return self.from_terms(sums)

    def evaluate(self, get_value: NodeLookup) -> Array:
        """Evaluate the sum. Node values and the result broadcast to (participants, runs)."""
        total: Array = np.zeros((1, 1))
        for term, product in zip(self.terms, self.coefficients[:, :, None], strict=True):
            for node in term:
                product = product * get_value(node)
            total = total + product
        return total

    def precompute(
        self,
        fixed_names: Container[str],
        get_fixed_value: NodeLookup,
        to_batch_rows: Callable[[Array], Array],
        shape: tuple[int, ...],
    ) -> PrecomputedPredictor:
        """Evaluate the factors named in `fixed_names`, which all runs share, for every day.

        `get_fixed_value` returns arrays of `shape`, which is (days, batch rows, 1).
        `to_batch_rows` maps an array of shape (1, 1, participants) to (days or 1, 1, batch rows).
        """
        weights: dict[Term, Array] = {(): np.zeros(shape)}
        for term, coefficient in self.list_terms():
            varying = tuple(node for node in term if node.name not in fixed_names)
            fixed = tuple(node for node in term if node.name in fixed_names)
            by_day = to_batch_rows(coefficient[None, None])[:, 0, :, None]
            total = weights.get(varying, np.zeros(shape))
            weights[varying] = total + by_day * evaluate_term(fixed, get_fixed_value)
        return PrecomputedPredictor(weights.pop(()), weights)


@dataclass(frozen=True)
class PrecomputedPredictor:
    """A linear predictor whose remaining terms vary between runs.

    Each array has shape (days, batch rows, 1).
    """

    constant: Array
    weights: Mapping[Term, Array]

    def evaluate(self, day_index: int, get_value: NodeLookup) -> Array:
        total = self.constant[day_index]
        for term, weight in self.weights.items():
            total = total + weight[day_index] * evaluate_term(term, get_value)
        return total


@dataclass(frozen=True)
class Equation:
    """A conditional mean: base + action * effect, for the action of the same slot.

    The terms of `base` may also contain any action.
    """

    base: LinearPredictor
    effect: LinearPredictor = field(default_factory=LinearPredictor)
    # Use max(effect, 0), so that treatment never lowers the variable.
    should_clip_effect: bool = False

    def evaluate_effect(self, get_value: NodeLookup) -> Array:
        effect = self.effect.evaluate(get_value)
        return np.maximum(effect, 0.0) if self.should_clip_effect else effect

    def evaluate_mean(self, get_value: NodeLookup, action: Node) -> Array:
        base = self.base.evaluate(get_value)
        if not self.effect.terms:
            return base
        return base + get_value(action) * self.evaluate_effect(get_value)


@dataclass(frozen=True)
class VariableModel:
    """A variable's equations and noise distribution.

    Attributes
    ----------
    equations : tuple of Equation
        One per slot, or a single one for a morning or night variable.
    residuals : ndarray, shape (recorded days, equations, participants), or None
        Recorded residuals, NaN where missing. Without them, a normal variable has no noise and any
        other is sampled from its family.
    should_sample_by_slot : bool
        If True, resample residuals within each slot instead of pooling all slots.
    limits : tuple of float
        Bounds to which the value is clipped, or the mean for an integer family.
    initial_values : ndarray, shape (participants,), or None
        Value on the days before day 1; None for 0.
    missing_fraction : ndarray, shape (participants,), or None
        Probability that a value is not recorded. It still affects other variables.
    family : Family
        Distribution family.
    fitted_means : ndarray or None
        For an integer family, the fitted mean of each residual, shaped as `residuals`.
    """

    equations: tuple[Equation, ...]
    residuals: Array | None = None
    should_sample_by_slot: bool = False
    limits: tuple[float, float] = (-np.inf, np.inf)
    initial_values: Array | None = None
    missing_fraction: Array | None = None
    family: Family = NORMAL
    fitted_means: Array | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        """The intersection of `limits` with the family's support."""
        return max(self.limits[0], self.family.low), min(self.limits[1], self.family.high)

    @property
    def noise(self) -> Array | None:
        """The residuals and any fitted means, stacked on a new leading axis of length 1 or 2."""
        arrays = [array for array in (self.residuals, self.fitted_means) if array is not None]
        return np.stack(arrays) if arrays else None

    def sample_value(
        self, mean: Array, noise: Array | None, draw_uniform: Callable[[], Array]
    ) -> Array:
        """Sample the variable given its conditional mean.

        Parameters
        ----------
        mean : ndarray
            Conditional mean, which broadcasts to (participants, runs).
        noise : ndarray, shape (1 or 2, participants, runs or 1), or None
            Entries selected from the `noise` property.
        draw_uniform : callable
            Returns uniform variates. It is called only for an integer family.
        """
        if not self.family.is_integer:
            value = mean if noise is None else mean + noise[0]
            # NORMAL compares equal to the unbounded limits, (-inf, inf).
            return value if self.limits == NORMAL else value.clip(*self.limits)
        mean = mean.clip(*self.limits)
        if noise is None:
            return self.family.draw(mean, draw_uniform())
        residual, fitted = noise
        return self.family.shift_mean(np.rint(fitted + residual), fitted, mean, draw_uniform())

    def map_arrays(self, function: Callable[[Array], Array], *names: str) -> Self:
        """Return a copy with `function` applied to each field in `names` that is not None."""
        arrays: dict[str, Any] = {name: getattr(self, name) for name in names}
        arrays = {name: function(array) for name, array in arrays.items() if array is not None}
        return replace(self, **arrays)

    def map_predictors(self, function: Callable[[LinearPredictor, bool], LinearPredictor]) -> Self:
        """Return a copy with ``function(predictor, is_effect)`` applied to each base and effect."""
        equations = (
            replace(old, base=function(old.base, False), effect=function(old.effect, True))
            for old in self.equations
        )
        return replace(self, equations=tuple(equations))

    def select_participants(self, participant_indices: Sequence[int]) -> Self:
        names = "residuals", "fitted_means", "initial_values", "missing_fraction"
        subset = self.map_arrays(lambda array: array[..., participant_indices], *names)
        return subset.map_predictors(
            lambda predictor, _: (
                LinearPredictor(predictor.terms, predictor.coefficients[:, participant_indices])
                if predictor.terms
                else predictor
            )
        )

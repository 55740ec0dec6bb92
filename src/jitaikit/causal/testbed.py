"""The data of a testbed: a graph, and each variable's equations for each participant."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Self

import numpy as np

from jitaikit.causal.graph import Graph
from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.core.model.equations import Equation, LinearPredictor, VariableModel
from jitaikit.core.model.terms import Node, Term, expand_term_patterns
from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array

NoiseMode = Literal["sequential", "random"]
# By variable name and term pattern, the amount to add to the matching coefficients.
CoefficientShifts = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Testbed:
    """A generative model of a trial's participants, on which algorithms are simulated.

    Obtain one from `load_testbed`, `synthetic_testbed` or `fit_testbed`. It is immutable: methods
    that change it return a copy.

    Attributes
    ----------
    graph : Graph
        Causal graph, which determines the order of the variables within a day.
    participants : tuple of str
        Participant ids.
    models : mapping of str to VariableModel
        Equations and noise of every variable of the graph except the action.
    recorded_day_counts : ndarray, shape (participant_count,)
        Days of residuals per participant. Sequential noise repeats with this period.
    noise : {"sequential", "random"}
        Whether residuals are used in their recorded order, or resampled.
    available_fraction : ndarray or None
        Probability of being available, of shape (slot_count, participant_count) or
        (participant_count,). None means always available.
    description : str
        Provenance of the testbed, as shown in reports.
    scales : mapping of str to (float, float)
        Centre and scale by variable, for the settings of learners that need standardised inputs.
    column_transforms : mapping of str to ColumnTransform
        For each fitted variable, the transform of its log column, which determines its units.
    is_private : bool
        Whether the coefficients and residuals are those of real participants.
    aliases : mapping of str to str
        By participant id, the pseudonym in simulated trials, which also keys the random streams.
    recruitment : float or None
        Participants enrolled per week. None means that all start on the same day.
    entry_days : ndarray of int, shape (participant_count,), or None
        Days before each participant's first day, derived from `recruitment`.
    dropout : float
        Probability that a participant drops out within any one week.
    """

    graph: Graph
    participants: tuple[str, ...]
    models: Mapping[str, VariableModel]
    recorded_day_counts: Array
    noise: NoiseMode = "sequential"
    available_fraction: Array | None = None
    description: str = ""
    scales: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    column_transforms: Mapping[str, ColumnTransform] = field(default_factory=dict)
    is_private: bool = False
    aliases: Mapping[str, str] = field(default_factory=dict)
    recruitment: float | None = None
    entry_days: Array | None = None
    dropout: float = 0.0

    def with_entry_days(self) -> Self:
        """Set `entry_days` so that participants enter in order, at the rate `recruitment`."""
        indices, rate = np.arange(len(self.participants)), self.recruitment
        return replace(self, entry_days=None if rate is None else (7 * indices / rate).astype(int))

    def as_private(self) -> Self:
        """Mark the testbed as real participants' data, and assign the aliases sim1, sim2, ..."""
        aliases = {name: f"sim{number}" for number, name in enumerate(self.participants, 1)}
        return replace(self, is_private=True, aliases=aliases)

    def apply_aliases(self) -> Self:
        """Replace the participant ids with their aliases."""
        names = tuple(self.aliases.get(name, name) for name in self.participants)
        return replace(self, participants=names, aliases={})

    @property
    def availability(self) -> Array:
        """The probability of being available, of shape (slot_count, participant_count)."""
        fraction = 1.0 if self.available_fraction is None else self.available_fraction
        return np.broadcast_to(fraction, (self.graph.slots, len(self.participants)))

    def get_equation(self, node: Node) -> Equation:
        return self.models[node.name].equations[max(node.slot - 1, 0)]

    def get_equation_components(self, node: Node) -> list[tuple[LinearPredictor, Term]]:
        """Return the base and effect of a node's equation, each with its factor: 1, the action."""
        equation = self.get_equation(node)
        return [(equation.base, ()), (equation.effect, (Node(self.graph.action, node.slot),))]

    def map_models(self, transform: Callable[[VariableModel], VariableModel]) -> Self:
        models = {name: transform(model) for name, model in self.models.items()}
        return replace(self, models=models)

    def select_participants(self, participants: Sequence[str]) -> Self:
        """Restrict the testbed to `participants`, which are ids or aliases, in that order."""
        index_by_name = {self.aliases.get(name): i for i, name in enumerate(self.participants)}
        index_by_name |= {name: i for i, name in enumerate(self.participants)}
        if unknown_names := [name for name in participants if name not in index_by_name]:
            raise InputError(f"The testbed has no participant {unknown_names[0]!r}.")
        indices, fraction = [index_by_name[name] for name in participants], self.available_fraction
        return replace(
            self.map_models(lambda model: model.select_participants(indices)),
            participants=tuple(participants),
            recorded_day_counts=self.recorded_day_counts[indices],
            entry_days=None if self.entry_days is None else self.entry_days[indices],
            available_fraction=None if fraction is None else fraction[..., indices],
        )

    def remove_missingness(self) -> Self:
        """Disable missing values and dropout, for simulations that take both from a log."""
        testbed = self.map_models(lambda model: replace(model, missing_fraction=None))
        return replace(testbed, dropout=0.0)

    def remove_effects(
        self, moderator: str | None = None, moderator_value: float | Array = 0.0
    ) -> Self:
        """Remove all treatment effects, or only their moderation by one variable.

        Parameters
        ----------
        moderator : str, optional
            A variable's name (`C`) or a lagged label (`E_lag1`). By default every term that
            involves the action is removed.
        moderator_value : float or ndarray of shape (participant_count,), default 0
            Value at which `moderator` is fixed in every term that involves the action.

        Returns
        -------
        Testbed
            The testbed under the null hypothesis.
        """

        def remove_from_predictor(predictor: LinearPredictor, is_effect: bool) -> LinearPredictor:
            terms = []
            for term, row in predictor.list_terms():
                if is_effect or any(map(self.graph.is_action, term)):
                    if moderator is None:
                        continue
                    others = tuple(
                        node for node in term if moderator not in (node.name, node.label)
                    )
                    term, row = others, row * moderator_value ** (len(term) - len(others))
                terms.append((term, row))
            return LinearPredictor().add_terms(terms)

        return self.map_models(lambda model: model.map_predictors(remove_from_predictor))

    def shift_coefficients(self, shifts: CoefficientShifts) -> Self:
        testbed = self
        for name, amounts in shifts.items():
            for pattern, amount in amounts.items():
                testbed = testbed.transform_coefficients(name, pattern, partial(np.add, amount))
        return testbed

    def transform_coefficients(
        self, name: str, pattern: str, transform: Callable[[Array], Array]
    ) -> Self:
        """Apply `transform` to the coefficients of the variable `name` that match `pattern`.

        `transform` takes and returns an array of shape (participant_count,). A pattern matches a
        term of an equation's effect only if it includes the action as a factor.
        """
        if name not in self.models:
            raise InputError(f"The testbed has no equation for {name!r}, only {list(self.models)}.")
        equations, has_match = [], False
        for node in self.graph.get_nodes(name):
            requested_terms = [
                sorted(term)
                for term in expand_term_patterns([pattern], node.slot, self.graph.slots)
            ]
            equation, predictors = self.get_equation(node), []
            for predictor, factor in self.get_equation_components(node):
                coefficients = predictor.coefficients.copy()
                for row, term in enumerate(predictor.terms):
                    if sorted(factor + term) in requested_terms:
                        coefficients[row], has_match = transform(coefficients[row]), True
                predictors.append(LinearPredictor(predictor.terms, coefficients))
            equations.append(replace(equation, base=predictors[0], effect=predictors[1]))
        if not has_match:
            raise InputError(f"The equation of {name} has no term {pattern!r}.")
        model = replace(self.models[name], equations=tuple(equations))
        return replace(self, models={**self.models, name: model})

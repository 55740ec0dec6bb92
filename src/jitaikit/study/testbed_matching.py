"""Matching of a study's variables to a testbed's, so that an algorithm gets a log's units."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jitaikit.causal.testbed import Testbed
from jitaikit.core.derivations import Lag
from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.core.model.terms import Node, parse_node
from jitaikit.core.model.variables import OUTCOME, REWARD, Phase, Variable, Variables
from jitaikit.environments.testbed import ValueSource
from jitaikit.errors import InputError
from jitaikit.io.cells import apply_column_transform, normalise_label
from jitaikit.io.formats.sheets import normalise_column_name
from jitaikit.utils.arrays import Array


class VariableMatch(NamedTuple):
    """A testbed node and a study variable, as two transforms of the same log column."""

    node: Node
    study_transform: ColumnTransform
    testbed_transform: ColumnTransform

    def to_logged_value(self, value: Array) -> Array:
        """Convert testbed values, elementwise, to the units of the log column."""
        return self.testbed_transform.invert_transform(value)

    def to_observed_value(self, value: Array) -> Array:
        """Convert testbed values, elementwise, to the units that the algorithm observes."""
        observed = apply_column_transform(self.study_transform, self.to_logged_value(value))
        if (np.isinf(observed) & np.isfinite(value)).any():
            raise InputError(
                f"The testbed gives {self.study_transform.column} values that have no logarithm. "
                "Give it a `minimum` in the study, or fit the testbed with this study."
            )
        return observed


def build_identity_match(node: Node, column: str) -> VariableMatch:
    """Build a match in which neither the study nor the testbed transforms `column`."""
    return VariableMatch(node, ColumnTransform(column=column), ColumnTransform(column=column))


def match_variables(
    variables: Variables, testbed: Testbed, should_require_all: bool = True
) -> dict[str, VariableMatch]:
    """Match each logged variable, by its name in the study, to a testbed node.

    An unmatched variable raises `InputError` if `should_require_all`, and is otherwise omitted.
    """
    graph = testbed.graph
    if graph.slots != variables.slot_count:
        raise InputError(
            f"The testbed has {graph.slots} slots a day, and the study {variables.slot_count}."
        )
    is_reordered = graph.arms != variables.arms and set(graph.arms) == set(variables.arms)
    if len(graph.arms) != len(variables.arms) or is_reordered:
        raise InputError(
            f"The testbed's arms are {', '.join(graph.arms)}, and the study's "
            f"{', '.join(variables.arms)}. List the same as `arms` in the study, in that order."
        )
    # The action is included temporarily so that its lags can be matched.
    matches = {variables.action: build_identity_match(Node(graph.action), variables.action)}
    for name, variable in variables.by_name.items():
        if variable.column_transform and not variable.derivation:
            if match := _match_variable(variable, variable.column_transform, variables, testbed):
                matches[name] = match
            elif should_require_all:
                raise InputError(
                    f"The testbed has no {name}, only {', '.join(testbed.models)}. Add it to the "
                    'graph, or derive it in the study, as with kind = "slot".'
                )
    for name, lag in variables.derivations.items():
        logged_copy = variables[name].column_transform
        if isinstance(lag, Lag) and logged_copy and (source := matches.get(lag.node.name)):
            transform = source.study_transform.model_copy(update={"column": logged_copy.column})
            matches[name] = VariableMatch(
                lag.node._replace(name=source.node.name), transform, source.testbed_transform
            )
    del matches[variables.action]
    return matches


def build_sources(
    matches: Mapping[str, VariableMatch], variables: Variables
) -> dict[str, ValueSource]:
    """Build the value sources with which a testbed environment supplies the matched variables."""
    return {
        name: ValueSource(
            match.node,
            match.to_observed_value
            if match.study_transform.transform_settings
            or match.testbed_transform.transform_settings
            else None,
            is_initial_only=name in variables.derivations,
        )
        for name, match in matches.items()
    }


def _match_variable(
    variable: Variable, transform: ColumnTransform, variables: Variables, testbed: Testbed
) -> VariableMatch | None:
    """Match by log column, converting the testbed's units, or else by name, without conversion."""
    graph, node = testbed.graph, parse_node(transform.column)
    node = node if node.lag else Node(transform.column)
    column_key = normalise_column_name(node.name)
    candidates = [candidate for candidate in graph.variables.values() if candidate.is_observed]
    aliases = (alias for alias, name in variables.aliases.items() if name == variable.name)
    names = {variable.name, *aliases}
    by_column, by_name = [], []
    for candidate in candidates:
        column = testbed.column_transforms.get(candidate.name, candidate).column
        candidate_key = normalise_column_name(column)
        if column_key in (candidate_key, normalise_column_name(candidate.name)):
            by_column.append((candidate_key != column_key, candidate))
        if {candidate.name, candidate.column} & names or (
            candidate.column == REWARD and OUTCOME in names
        ):
            by_name.append(candidate)
    if normalise_column_name(transform.column) in (OUTCOME, REWARD) and OUTCOME in names:
        by_name += [candidate for candidate in candidates if candidate.name == graph.reward]
    if by_column:
        # Several variables may share a column, as category indicators do, so prefer a name match.
        source = min(by_column, key=lambda pair: (pair[1] not in by_name, pair[0]))[1]
        identity = ColumnTransform(column=transform.column)
        testbed_transform = testbed.column_transforms.get(source.name, identity)
        _check_convertible(variable.name, transform, testbed_transform)
    elif by_name:
        source = by_name[0]
        node, testbed_transform = Node(source.name), transform
    else:
        return None
    if source.column == REWARD and variables.costs and source.name in testbed.column_transforms:
        raise InputError(
            f'The testbed\'s {source.name} is net of costs. Fit it as column="outcome".'
        )
    phase = Phase.BEFORE if node.lag else source.phase
    if max(phase, Phase.BEFORE) != max(variable.phase, Phase.BEFORE):
        raise InputError(
            f"The study has {variable.name} seen {variable.phase.name.lower()}, and the testbed's "
            f"{source.name} is `{source.phase.name.lower()}`. "
            "Make the study's `seen` and the graph agree."
        )
    if testbed_transform.equals:
        # The testbed has only the label's indicator, which needs a separate column.
        update = {"equals": None, "column": variable.column or variable.name}
        transform = transform.model_copy(update=update)
        testbed_transform = testbed_transform.model_copy(update=update)
    return VariableMatch(node._replace(name=source.name), transform, testbed_transform)


def _check_convertible(
    name: str, study_transform: ColumnTransform, testbed_transform: ColumnTransform
) -> None:
    """Check that the study's value of `name` can be computed from the testbed's value."""
    study_steps = study_transform.transform_settings
    testbed_steps = testbed_transform.transform_settings
    affine = {"centre": None, "scale": None}
    if testbed_steps.keys() - affine and study_steps | affine != testbed_steps | affine:
        raise InputError(
            f"The study reads {name} with {study_steps or 'no change'}, but the testbed was "
            f"fitted with {testbed_steps}. Fit it with this study."
        )
    labels = study_transform.equals or ()
    has_numeric_label = any(isinstance(normalise_label(label), float) for label in labels)
    if labels and not testbed_transform.equals and not has_numeric_label:
        raise InputError(
            f"{name} reads text, and the testbed has numbers. Call its variable {name}."
        )

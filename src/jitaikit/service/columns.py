"""The columns that a served study accepts, their phases, and their fields in the state's rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jitaikit.core.derivations import RunningMean
from jitaikit.core.model.variables import Phase, Variable
from jitaikit.errors import InputError
from jitaikit.io.cells import CellParser, parse_cell
from jitaikit.io.formats.sheets import normalise_column_name
from jitaikit.io.logs.writer import get_arm_column_names
from jitaikit.service.schemas import MAX_ABSOLUTE_VALUE
from jitaikit.study.sections import TIME_TERMS
from jitaikit.study.study import Study
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array

# Indices of a row's fixed fields. The probabilities start at PROBABILITY_FIELD, and the variables
# follow them. Rows are stored in users' databases, so the order must not change.
(
    STORED_FIELD,
    PRESENT_FIELD,
    AVAILABLE_FIELD,
    ACTION_FIELD,
    POLICY_LAG_FIELD,
    DELAY_FIELD,
    PROBABILITY_FIELD,
) = range(7)
# Sentinel in DELAY_FIELD for an outcome that has not been received.
MISSING_OUTCOME_DELAY = limits.MAX_DAYS
# Columns of an exported log that the service writes itself.
RESERVED_COLUMNS = (
    *("participant", "date", "day", "slot", "timezone", "received", "available", "paused"),
    *("action", "delivered", "fallback", "reason", "policy", "nights_behind", "known_in_time"),
    *("learned_from", "reward_arrives"),
)
_PRE_ACTION_PHASES = Phase.MORNING, Phase.BEFORE


class ServedColumns:
    """The mapping from a request's columns to the fields of a row, shape (field_count,).

    Attributes
    ----------
    variables_by_column : dict of str to list of Variable
        The variables that are read from each column.
    column_by_key : dict of str to str
        The study's spelling of each normalised column name.
    probability_fields : int or slice
        Field of the treatment probability or, with more than two arms, the fields of all arms.
    default_row : ndarray, shape (field_count,)
        The row of a decision for which every column is missing.
    """

    def __init__(self, study: Study) -> None:
        self.variables = variables = study.variables
        self.probability_columns = get_arm_column_names("probability", variables.arms)
        logged_variables = [
            variable
            for variable in variables.by_name.values()
            if variable.column_transform and not variable.derivation
        ]
        first_field = PROBABILITY_FIELD + len(self.probability_columns)
        is_multi_arm = len(variables.arms) > 2
        self.probability_fields = (
            slice(PROBABILITY_FIELD, first_field) if is_multi_arm else PROBABILITY_FIELD
        )
        self.field_by_variable = {
            variable.name: field for field, variable in enumerate(logged_variables, first_field)
        }
        self.field_count = first_field + len(logged_variables)
        self._parser = CellParser(study.columns.missing)
        self.variables_by_column: dict[str, list[Variable]] = {}
        self.column_by_key: dict[str, str] = {}
        self.default_row = np.zeros(self.field_count)
        reserved_keys = {
            *map(normalise_column_name, (*RESERVED_COLUMNS, *self.probability_columns))
        }
        for variable in logged_variables:
            transform = variable.column_transform
            assert transform
            key = normalise_column_name(transform.column)
            if key in reserved_keys and key not in TIME_TERMS:
                raise InputError(
                    f"The column name {key!r} is reserved in a served log. "
                    "Rename the study's column."
                )
            spelling = key if key in TIME_TERMS else transform.column
            column = self.column_by_key.setdefault(key, spelling)
            self.variables_by_column.setdefault(column, []).append(variable)
            field = self.field_by_variable[variable.name]
            self.default_row[field] = parse_cell(column, None, transform).item()
        self.phase_by_column: dict[str, Phase] = {}
        for column, column_variables in self.variables_by_column.items():
            if len({variable.phase for variable in column_variables}) > 1:
                raise InputError(
                    f"The column {column} is read at more than one phase of the day, so the study "
                    "cannot be served. Use a separate column for each phase."
                )
            self.phase_by_column[column] = column_variables[0].phase
        self.post_action_columns = [
            column for column, phase in self.phase_by_column.items() if phase > Phase.ACTION
        ]
        self.outcome_field = self.field_by_variable.get(variables.outcome or "")
        self.default_row[DELAY_FIELD] = self.get_outcome_delay(self.default_row, 0)

    def get_outcome_delay(self, row: Array, delay_days: float) -> float:
        """Return `delay_days`, or `MISSING_OUTCOME_DELAY` if the outcome in `row` is NaN."""
        is_missing = self.outcome_field and np.isnan(row[self.outcome_field])
        return MISSING_OUTCOME_DELAY if is_missing else delay_days

    def get_phase_fields(self, phase: Phase) -> dict[str, int]:
        """Return the field index of each variable of `phase`, by name."""
        return {
            name: field
            for name, field in self.field_by_variable.items()
            if self.variables[name].phase is phase
        }

    def find_same_day_columns(self, reads_earlier_slots: bool) -> set[str]:
        """Find the post-action columns on which the same day's later decisions may depend."""
        dependencies = {
            dependency
            for name, derivation in self.variables.derivations.items()
            if isinstance(derivation, RunningMean) and not derivation.daily
            for dependency in self.variables.find_dependencies(name)
        }
        return {
            column
            for column, variables in self.variables_by_column.items()
            if self.phase_by_column[column] is Phase.AFTER
            and (reads_earlier_slots or dependencies & {variable.name for variable in variables})
        }

    def normalise_values(
        self, values: Mapping[str, Any], is_before_decision: bool
    ) -> dict[str, Any]:
        """Validate `values`, use the study's column spellings, and replace missing codes by None.

        Columns that the study does not read are returned unchanged.
        """
        normalised: dict[str, Any] = {}
        for name, cell in values.items():
            column = (
                name
                if name in self.variables_by_column
                else self.column_by_key.get(normalise_column_name(name), name)
            )
            if column in normalised:
                raise InputError(f"`values` has the column {column} twice, in different spellings.")
            if column in self.variables_by_column:
                if (self.phase_by_column[column] in _PRE_ACTION_PHASES) != is_before_decision:
                    raise InputError(
                        f"{column} is observed after the decision. Send it as an outcome."
                        if is_before_decision
                        else f"{column} is observed before the decision. Send it with the decision."
                    )
                cell = self._normalise_cell(column, cell)
            normalised[column] = cell
        return normalised

    def _normalise_cell(self, column: str, cell: Any) -> Any:
        if isinstance(cell, float) and not self._parser.missing_codes:
            return cell
        value = self._parser.normalise(cell)
        if isinstance(value, str) and not all(
            getattr(variable.column_transform, "equals", 0)
            for variable in self.variables_by_column[column]
        ):
            raise InputError(f"{column} must be a number or null.")
        if isinstance(value, float) and not abs(value) <= MAX_ABSOLUTE_VALUE:
            raise InputError(
                f"{column} is too large; the maximum absolute value is {MAX_ABSOLUTE_VALUE:g}."
            )
        return value

    def write_cell(self, row: Array, column: str, cell: Any) -> None:
        """Transform `cell` for each variable of `column`, and write the results to `row`."""
        for variable in self.variables_by_column[column]:
            assert variable.column_transform
            is_identity = cell is not None and variable.column_transform.is_identity
            row[self.field_by_variable[variable.name]] = (
                cell if is_identity else parse_cell(column, cell, variable.column_transform).item()
            )

"""The rules for which reported values reach the algorithm, and when.

A value that the algorithm may already have used is never overwritten in its rows.
"""

from typing import Any, NamedTuple

import numpy as np

from jitaikit.core.contracts import Algorithm
from jitaikit.core.model.variables import Phase
from jitaikit.errors import InputError
from jitaikit.service.columns import (
    AVAILABLE_FIELD,
    DELAY_FIELD,
    MISSING_OUTCOME_DELAY,
    PRESENT_FIELD,
    STORED_FIELD,
    ServedColumns,
)
from jitaikit.service.trial_state import ParticipantState, TrialState
from jitaikit.utils.arrays import Array


class OutcomeRows(NamedTuple):
    """The effect of an outcome report on the trial's state.

    Attributes
    ----------
    accepted_columns : list of str
        The columns whose values reach the algorithm.
    rows : dict of int to ndarray, shape (field_count,)
        The changed rows, by slot.
    is_late : bool
        Whether an accepted value arrived after its deadline.
    """

    accepted_columns: list[str]
    rows: dict[int, Array]
    is_late: bool


class RowBuilder:
    """A converter of requests to rows of `TrialState`. It does not modify the state."""

    def __init__(self, columns: ServedColumns, state: TrialState, algorithm: Algorithm) -> None:
        self.columns, self.state = columns, state
        self.requires_binary_rewards = algorithm.requires_binary_rewards
        self.same_day_columns = columns.find_same_day_columns(algorithm.reads_earlier_slots)

    def build_decision_rows(
        self,
        participant: ParticipantState,
        day: int,
        slot: int,
        values: dict[str, Any],
        is_available: bool,
    ) -> tuple[Array, list[int]]:
        """Build the participant day's rows, shape (1 + slots, fields), with a new decision's state.

        Also return the slots whose rows changed. Only the day's first decision sets the morning
        values.
        """
        columns, day_rows = self.columns, self.state.get_day_rows(participant, day).copy()
        day_rows[slot], morning_row = columns.default_row, columns.default_row.copy()
        day_rows[slot, [STORED_FIELD, PRESENT_FIELD, AVAILABLE_FIELD]] = 1, 1, is_available
        for column, cell in {**values, "day": day, "slot": slot}.items():
            if column in columns.variables_by_column:
                is_morning = columns.phase_by_column[column] is Phase.MORNING
                columns.write_cell(morning_row if is_morning else day_rows[slot], column, cell)
        if day_rows[0, PRESENT_FIELD] == 1:
            return day_rows, [slot]
        day_rows[0], day_rows[0, PRESENT_FIELD] = morning_row, 1
        return day_rows, [0, slot]

    def check_outcome(self, cells: dict[str, Any], slot: int | None) -> None:
        """Raise `InputError` if `cells` cannot be parsed or learned from, even if they are late."""
        columns, row = self.columns, self.columns.default_row.copy()
        study_columns = cells.keys() & columns.variables_by_column.keys()
        for column in study_columns:
            if slot is None and columns.phase_by_column[column] is Phase.AFTER:
                raise InputError(
                    f"{column} is observed after each decision, so `slot` is required."
                )
            columns.write_cell(row, column, cells[column])
        if cells and not study_columns and slot:
            raise InputError(
                "`values` has none of the study's outcomes: "
                f"{', '.join(columns.post_action_columns)}."
            )
        reward = row[columns.outcome_field] if columns.outcome_field else np.nan
        if self.requires_binary_rewards and not np.isnan(reward) and reward not in (0, 1):
            raise InputError("This algorithm's reward must be 0 or 1.")

    def build_outcome_rows(
        self, participant: ParticipantState, day: int, slot: int | None, cells: dict[str, Any]
    ) -> OutcomeRows:
        """Build the rows for those `cells` that the algorithm can still accept."""
        columns, day_rows = self.columns, self.state.get_day_rows(participant, day).copy()
        last_decision = participant.last_decision
        # The first participant day that is neither closed nor followed by a later day's decision.
        open_day = max(participant.get_day(self.state.last_closed_ordinal + 1), last_decision.day)
        accepted_columns, rows, is_late = [], {}, False
        for column in sorted(cells.keys() & columns.variables_by_column.keys()):
            row_slot = (slot or 0) if columns.phase_by_column[column] is Phase.AFTER else 0
            fields = [
                columns.field_by_variable[variable.name]
                for variable in columns.variables_by_column[column]
            ]
            row, delay = day_rows[row_slot], day_rows[row_slot, DELAY_FIELD]
            is_overdue = day < open_day or (
                column in self.same_day_columns and (day, row_slot) < last_decision
            )
            # Only the outcome can be late: a replay reads any other variable on its own day.
            is_pending = fields == [columns.outcome_field] and delay > 0 and day + delay >= open_day
            if row[PRESENT_FIELD] == 1 and (is_pending or not is_overdue):
                columns.write_cell(row, column, cells[column])
                if columns.outcome_field in fields:
                    new_delay = max(open_day - day, 1) if delay == MISSING_OUTCOME_DELAY else delay
                    row[DELAY_FIELD] = columns.get_outcome_delay(
                        row, new_delay if is_overdue else 0
                    )
                accepted_columns.append(column)
                rows[row_slot], is_late = row, is_late or is_overdue
        return OutcomeRows(accepted_columns, rows, is_late)

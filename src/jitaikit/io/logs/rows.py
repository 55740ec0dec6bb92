"""Parsing of a log's decision, variable and incident columns into per-row arrays."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.core.trial_log import FALLBACK, LEARNED_FROM, POLICY, POLICY_LAG
from jitaikit.errors import InputError
from jitaikit.io.column_settings import Columns
from jitaikit.io.tables import Table, format_truncated_list
from jitaikit.utils.arrays import Array, Mask


@dataclass
class RowValues:
    """The parsed columns of a log. Arrays have shape (row_count,), with NaN for an empty cell.

    Attributes
    ----------
    action : ndarray
        Arm index. Any other number makes the row invalid.
    available : ndarray or None
        1 or 0; None if the log has no availability column.
    probability : ndarray, float, tuple of float or None
        Probability of treatment; with more than two arms, of each arm along a leading axis. A
        float or tuple is the study's constant. None if the log has no probabilities.
    values : dict of str to ndarray
        Variables by name.
    incidents : dict of str to ndarray
        Incident columns, keyed as in `TrialLog.incidents`.
    """

    action: Array
    available: Array | None
    probability: Array | float | tuple[float, ...] | None
    values: dict[str, Array]
    incidents: dict[str, Array]

    @classmethod
    def read(
        cls, table: Table, columns: Columns, transforms: Mapping[str, ColumnTransform]
    ) -> RowValues:
        """Parse `table`. Of the settings in `transforms`, only `equals` is applied."""
        if columns.action_labels:
            action = table.encode_labels(columns.action, columns.action_labels)
        else:
            numbers, is_unparsable = table.try_parse_numbers(columns.action)
            action = np.where(is_unparsable, -1, numbers)
        available = table.parse_flags(columns.available) if columns.available else None
        values = {
            name: _read_variable(table, transform, columns)
            for name, transform in transforms.items()
        }
        probability = _read_probability(table, columns, action)
        return cls(action, available, probability, values, _read_incidents(table, columns))

    def filter_rows(self, keep_mask: Mask) -> None:
        self.action = self.action[keep_mask]
        if self.available is not None:
            self.available = self.available[keep_mask]
        if isinstance(self.probability, np.ndarray):
            self.probability = self.probability[..., keep_mask]
        for arrays in self.values, self.incidents:
            for name, array in arrays.items():
                arrays[name] = array[keep_mask]

    def _get_decision_columns(self) -> list[Array]:
        fields = (self.action, self.available, self.probability)
        arrays = [field for field in fields if isinstance(field, np.ndarray)]
        return [column for array in arrays for column in np.atleast_2d(array)]

    def get_arm_probabilities(self) -> Array:
        """Return the logged probabilities, shape (arm_count, row_count), NaN where unknown.

        Without a probability column, the result is a placeholder of 0.5 with shape (2, 1).
        """
        logged = self.probability if isinstance(self.probability, np.ndarray) else np.full(1, 0.5)
        return np.array([1 - logged, logged]) if logged.ndim == 1 else logged

    def get_all_columns(self) -> list[Array]:
        return [*self._get_decision_columns(), *self.values.values(), *self.incidents.values()]

    def get_empty_decision_mask(self) -> Mask:
        """Return the mask of rows with no action, availability or probability."""
        return np.all([np.isnan(column) for column in self._get_decision_columns()], axis=0)

    def get_empty_values_mask(self) -> Mask:
        """Return the mask of rows that miss every variable; all False if there are no variables."""
        missing_masks = [np.isnan(column) for column in self.values.values()]
        return np.all(missing_masks, axis=0) if missing_masks else np.zeros(len(self.action), bool)

    def get_availability(self) -> Array:
        return np.ones(len(self.action)) if self.available is None else self.available


def _read_probability(
    table: Table, columns: Columns, action: Array
) -> Array | float | tuple[float, ...] | None:
    """Read the action probabilities in the form of `RowValues.probability`."""
    arm_count, names = len(columns.arms), columns.get_probability_columns()
    if not names:
        constant: Any = columns.probability
        return constant[1] if isinstance(constant, tuple) and arm_count == 2 else constant
    if not any(name in table for name in names):
        return None
    logged = np.array([table.parse_numbers(name) for name in names])
    if np.isnan(logged).all():
        return None
    if columns.probability_of == "action taken":
        if arm_count == 2:
            return np.where(action == 1, logged[0], 1 - logged[0])
        return np.where(action == np.arange(arm_count)[:, None], logged, np.nan)
    if arm_count == 2:
        return logged[-1]
    if len(logged) == arm_count:
        return logged
    reference_probability = (1 - logged.sum(axis=0)).round(12)
    return np.vstack([reference_probability, logged])


def _read_incidents(table: Table, columns: Columns) -> dict[str, Array]:
    """Read the incident columns. An empty flag or lag means that there was no incident."""
    incidents = {}
    if columns.fallback:
        incidents[FALLBACK] = np.nan_to_num(table.parse_flags(columns.fallback), nan=0)
    if columns.learned_from:
        incidents[LEARNED_FROM] = np.nan_to_num(table.parse_flags(columns.learned_from), nan=1)
    if columns.nights_behind:
        incidents[POLICY_LAG] = lag = np.nan_to_num(table.parse_numbers(columns.nights_behind))
        table.check_cells(
            (lag < 0) | (lag % 1 > 0),
            columns.nights_behind,
            "is not a non-negative integer, as `nights_behind` must be. Correct it",
        )
    if columns.policy:
        incidents[POLICY] = _encode_policy_versions(table, columns.policy)
    return incidents


def _encode_policy_versions(table: Table, column: str) -> Array:
    """Encode each row's policy version as a number that does not depend on the row order."""
    texts, codes = table.factorise_column(column)
    versions = sorted(text for text in texts if not table.is_missing(text))
    if not versions:
        raise InputError(
            f"{table.name}: column {column!r} names no policy. Fill it in, or remove "
            "`policy` from [columns]."
        )
    indices = {_normalise_version(text): index for index, text in enumerate(versions)}
    return np.array([indices.get(_normalise_version(text), np.nan) for text in texts], float)[codes]


def _normalise_version(text: str) -> str:
    """Return a key under which 7, 07 and 7.0 are equal, but 1.1 and 1.10 differ."""
    integer_match = re.fullmatch(r"0*(\d+)(\.0+)?", text)
    return integer_match[1] if integer_match else text.casefold()


def _read_variable(table: Table, transform: ColumnTransform, columns: Columns) -> Array:
    """Read a column as numbers or, if `transform.equals` is set, as an indicator."""
    if transform.equals is None:
        return table.parse_numbers(transform.column)
    label_indices = table.encode_labels(transform.column, transform.equals)
    # A served trial may be exported before any of the labels has occurred.
    if not (label_indices >= 0).any() and not columns.is_served:
        labels = sorted(
            {repr(text[:40]) for text in table.factorise_column(transform.column)[0] if text}
        )
        raise InputError(
            f"{table.name}: column {transform.column!r} never equals any of "
            f"{list(transform.equals)}. It holds {format_truncated_list(labels, 10) or 'nothing'}. "
            "Correct `equals` in the study file."
        )
    return np.where(np.isnan(label_indices), np.nan, label_indices >= 0)

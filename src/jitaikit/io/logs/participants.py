"""Parsing and validation of a log's participant ids."""

import re

import numpy as np
import pandas as pd

from jitaikit.errors import InputError
from jitaikit.io.cells import normalise_label
from jitaikit.io.formats.sheets import normalise_column_name
from jitaikit.io.tables import Table
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array

_MAX_TOTAL_ROW_COUNT = 3
_ID_COLUMN_PATTERN = re.compile(
    r"(participant|subject|user|person|patient)_?(id|index|no)?|p?id|uid|u?subjid"
)
_TOTAL_PATTERN = re.compile(r"(?i)(.+\s)?((sub)?totals?|sum(me)?|mean|average|gesamt\w*):?")


def check_total_rows(table: Table, id_column: str, action_column: str) -> None:
    """Raise `InputError` for a spreadsheet's rows of totals, including a last row with no id."""
    texts, codes = table.factorise_column(id_column)
    is_total = np.array([bool(_TOTAL_PATTERN.fullmatch(text)) for text in texts])[codes]
    # A label such as "Sum" is a real id if it has many rows and none has an action above 1.
    if (
        is_total.sum() > _MAX_TOTAL_ROW_COUNT
        and not (table.try_parse_numbers(action_column)[0][is_total] > 1).any()
    ):
        return
    if not texts[codes[-1]] and (codes == codes[-1]).sum() == 1:
        is_total[-1] = table.try_parse_numbers(action_column)[0][-1] > 0
    table.check_cells(
        is_total, id_column, "is no participant's id. If this is a row of totals, delete it"
    )


def read_participants(table: Table, column: str | None) -> tuple[list[str], Array]:
    """Read the participant ids from `column`. If it is None, each row is a participant.

    Returns
    -------
    ids : list of str
        Distinct ids in natural order (p2 before p10).
    participant_indices : ndarray of int, shape (row_count,)
        Index into `ids` of each row.
    """
    if column is None:
        return _assign_row_ids(table)
    texts, codes = table.factorise_column(column)
    # An id of 99 is valid even if 99 is a missing-value code.
    valid_ids = [text for text in texts if text.isdigit() or not table.is_missing(text)]
    # Among ids without digits, NA may be a participant's initials.
    initials = ["NA"] if valid_ids and not any(re.search(r"\d", text) for text in valid_ids) else []
    is_missing = ~pd.Index(texts, dtype=object).isin(valid_ids + initials)
    table.check_cells(is_missing[codes], column, "is no participant's id. Fill it in")
    is_rounded = np.array([bool(re.fullmatch(r"\d\.\d{1,5}E\+[1-9]\d", text)) for text in texts])
    table.check_cells(
        is_rounded[codes] | table.detect_precision_loss(column),
        column,
        "is a long id that was rounded when saved, which can merge people. Export ids as text",
    )
    if all(re.fullmatch(r"\d+\.0", text) for text in valid_ids):
        texts = [text.removesuffix(".0") for text in texts]
    ids = sorted(set(texts), key=get_natural_sort_key)
    limits.check_count(f"The number of ids in {table.name}", len(ids), limits.MAX_PARTICIPANTS)
    return ids, pd.Index(ids, dtype=object).get_indexer(texts)[codes]


def _assign_row_ids(table: Table) -> tuple[list[str], Array]:
    """Treat each row as a participant, unless a column appears to hold ids.

    Treating repeated decisions as independent would make confidence intervals far too narrow.
    """
    for name in table.header:
        if _ID_COLUMN_PATTERN.fullmatch(normalise_column_name(name)):
            raise InputError(
                f"{table.name} has a column {name!r}, and the study names no ids. Name it as "
                "`participant` under [columns], or remove it if it is not the participants'."
            )
    limits.check_count(f"The number of people in {table.name}", len(table), limits.MAX_PARTICIPANTS)
    return [str(row + 1) for row in range(len(table))], np.arange(len(table))


def get_natural_sort_key(text: str) -> tuple[str, str]:
    """Return a sort key that compares runs of digits numerically, so that p2 precedes p10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(40), text), text


def normalise_participant_id(text: str) -> str | float:
    """Return a key that is equal for ids that may be variant spellings of one id."""
    # A float cannot distinguish all numbers of 16 or more digits.
    return normalise_label(text) if len(text) < 16 else text.casefold()


def check_id_variants(
    table: Table, column: str, ids: list[str], participant_indices: Array, time_index: Array
) -> None:
    """Raise `InputError` for ids that look like variants, such as P7 and p7, or 007 and 7.

    They are accepted as different participants only if they have decisions at the same
    `time_index`. Both arrays have shape (row_count,).
    """
    indices_by_key: dict[str | float, list[int]] = {}
    for index, text in enumerate(ids):
        indices_by_key.setdefault(normalise_participant_id(text), []).append(index)
    for variants in (indices for indices in indices_by_key.values() if len(indices) > 1):
        times = [np.unique(time_index[participant_indices == index]) for index in variants]
        if len(np.unique(np.concatenate(times))) == sum(map(len, times)):
            rarest, *_, commonest = sorted(
                variants, key=lambda index: (participant_indices == index).sum()
            )
            example = table.format_row_numbers(
                np.arange(len(participant_indices)) == np.argmax(participant_indices == commonest)
            )
            reason = (
                f"looks like another spelling of the id in {example}. Make them equal or unlike"
            )
            table.check_cells(participant_indices == rarest, column, reason)

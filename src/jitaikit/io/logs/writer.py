"""Conversion of a `TrialLog` to a table that `read_log` reads back exactly."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array


def get_arm_column_names(stem: str, arms: Sequence[str]) -> list[str]:
    """Return ``[stem]`` for two arms, and otherwise ``stem_0``, ``stem_1``, ... for all arms."""
    return [stem] if len(arms) == 2 else [f"{stem}_{arm}" for arm in range(len(arms))]


def build_arm_columns(stem: str, values: Array, arms: Sequence[str]) -> dict[str, Array]:
    """Split probabilities or forecasts into named columns.

    `values` has shape (row_count,) for two arms, and otherwise (arm_count, row_count).
    """
    names = get_arm_column_names(stem, arms)
    return dict(zip(names, values if len(arms) > 2 else [values], strict=True))


def build_log_table(log: TrialLog) -> pd.DataFrame:
    """Build a table with one row per decision point, ordered by participant, day and slot.

    If the log has entry days but no `first_date`, `date` numbers the trial's days from 1.
    """
    participant, day, slot = np.nonzero(log.present.transpose(2, 0, 1))
    table = {
        "participant": np.array(log.participants, dtype=object)[participant],
        "day": day + 1,
        "slot": slot + 1,
    }
    if log.entry_days is not None:
        elapsed = log.entry_days[participant] + day
        table["date"] = (
            (np.datetime64(log.first_date) + elapsed).astype(str) if log.first_date else elapsed + 1
        )
    table["available"] = log.available[day, slot, participant].astype(int)
    table["action"] = log.action[day, slot, participant].astype(int)
    if log.is_multi_arm:
        table["action"] = np.array(log.arms, dtype=object)[table["action"]]
    if log.probability is not None:
        probability = log.probability[..., day, slot, participant]
        table |= build_arm_columns("probability", probability, log.arms)
    for name, values in log.values.items():
        if name in table:
            raise InputError(
                f"A variable cannot be named {name!r}, which is a standard column of the log. "
                "Rename the variable."
            )
        table[name] = values[day, slot, participant]
    return pd.DataFrame(table)

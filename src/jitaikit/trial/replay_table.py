"""A replay as a table with one row per decision."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from jitaikit.io.logs.writer import build_arm_columns, build_log_table
from jitaikit.study.sections import TIME_TERMS
from jitaikit.trial.mismatch_causes import MismatchCause
from jitaikit.trial.replay import Replay, compute_checked_mask
from jitaikit.trial.trial import Trial


def build_replay_table(
    trial: Trial, replay: Replay, causes: Sequence[MismatchCause]
) -> pd.DataFrame:
    """Tabulate both probabilities, the forecast, the derived features and any mismatch's cause."""
    log = trial.log
    missing = np.full(log.forecast.shape, np.nan)
    logged, replayed = (
        missing if p is None else p for p in (log.probability, replay.log.probability)
    )
    values = {
        **build_arm_columns("logged_probability", logged, log.arms),
        **build_arm_columns("probability", replayed, log.arms),
        **build_arm_columns("advantage", replay.advantage, log.arms),
    }
    for feature in trial.study.features:
        if (name := trial.variables.resolve(feature)) in trial.variables.derivations:
            values[feature] = replay.log.values[name]
    values = {
        f"{name}_feature" if name in TIME_TERMS else name: array for name, array in values.items()
    }
    is_checked = compute_checked_mask(log, replay.log)
    masks, kinds = [cause.decision_mask for cause in causes], [cause.kind for cause in causes]
    likely_cause = np.select(masks, kinds, "") if causes else ""
    values["departs"] = np.where(is_checked, replay.mismatch_mask, np.nan)
    values["likely_cause"] = np.broadcast_to(likely_cause, is_checked.shape)
    table = build_log_table(replace(log, probability=None, values=values))
    return table.astype({"departs": "Int8"})

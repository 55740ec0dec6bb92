"""Reuse of array rows by participants whose study periods do not overlap.

The cost of a trial with slow recruitment then scales with concurrent enrolment instead of total
enrolment. Results are unchanged, provided that the learner has no per-participant state.
"""

from dataclasses import replace

import numpy as np

from jitaikit.core.contracts import Batch
from jitaikit.utils.arrays import Array


def assign_batch_rows(batch: Batch, day_counts: Array, memory_days: int) -> Batch:
    """Assign each participant, in order of entry, to the first free batch row.

    Parameters
    ----------
    batch : Batch
        Batch with one row per participant.
    day_counts : ndarray, shape (participant_count,)
        Number of days that each participant is in the study.
    memory_days : int
        Maximum number of days for which a day's data affect any state that `Tracker.reset_rows`
        does not clear. A row stays assigned to a participant for this many days after they leave,
        and is assigned to the next one for at least this many days before they enter.

    Returns
    -------
    Batch
        A copy with `row_to_participant` set, or `batch` itself if no row can be reused.
    """
    entry_days, release_days, rows = batch.days_before_entry[:, 0], list[int](), list[Array]()
    for index in np.argsort(entry_days, kind="stable"):
        free_rows = [
            row for row, day in enumerate(release_days) if day + memory_days <= entry_days[index]
        ]
        if not free_rows:
            release_days.append(0)
            rows.append(np.empty(batch.days, np.intp))
        row = free_rows[0] if free_rows else -1
        rows[row][release_days[row] :] = index
        release_days[row] = entry_days[index] + day_counts[index] + memory_days
    if len(rows) == len(entry_days):
        return batch
    batch = replace(batch, row_to_participant=np.column_stack(rows))
    nights, learned_mask = batch.policy_nights, batch.learned_from
    return replace(
        batch,
        policy_nights=None if nights is None else batch.to_batch_rows(nights),
        learned_from=None if learned_mask is None else batch.to_batch_rows(learned_mask),
    )

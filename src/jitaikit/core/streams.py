"""Counter-based random streams, whose draws depend only on their labels, day and slot."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jitaikit.kernels.counter_random import INCREMENT, generate_uniforms, mix_keys
from jitaikit.kernels.normal_quantile import compute_normal_quantile
from jitaikit.utils.arrays import Array

# A sequence index is (day, slot, draw) packed into 63 bits.
_SLOT_BITS, _DRAW_BITS = 16, 24

# The seed, and then the names that distinguish one use of it from another.
StreamLabels = tuple[str | int, ...]


def hash_labels(*labels: str | int) -> int:
    """Hash `labels` to a 64-bit key that is the same on every platform."""
    digest = hashlib.blake2b(json.dumps(labels).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


@dataclass(frozen=True)
class Stream:
    """An independent random sequence for each participant and run.

    A stream is stateless: repeated calls with the same day and slot return the same variates. Use
    `child` to get an independent stream for each purpose.

    Attributes
    ----------
    keys : ndarray of uint64, shape (participants, runs)
        Seed of each sequence.
    run_keys : ndarray of uint64, shape (1, runs)
        Seeds that do not depend on the participants.
    participant_keys : ndarray of uint64, shape (participants, 1)
        Seeds that do not depend on the runs.
    row_to_participant : ndarray of int, shape (days, rows), or None
        As in `Batch`. If set, a day's variates are those of each row's participant on that day.
    """

    keys: Array
    run_keys: Array
    participant_keys: Array
    row_to_participant: Array | None = None

    @classmethod
    def from_labels(
        cls, labels: Sequence[str | int], participants: Sequence[str], runs: Sequence[int]
    ) -> Self:
        """Create the stream for `labels`: a seed, then any others, such as a trial or question."""
        participant_keys = np.array(
            [[hash_labels(*labels, participant)] for participant in participants], dtype=np.uint64
        )
        run_keys = mix_keys(np.array(runs, dtype=np.uint64))[None]
        return cls._from_unmixed_keys(
            participant_keys ^ run_keys,
            np.uint64(hash_labels(*labels)) ^ run_keys,
            participant_keys,
        )

    @classmethod
    def _from_unmixed_keys(cls, *key_arrays: Array) -> Self:
        return cls(*(mix_keys(keys.ravel()).reshape(keys.shape) for keys in key_arrays))

    def child(self, *purpose: str | int) -> Self:
        """Derive an independent stream.

        Parameters
        ----------
        *purpose : str or int
            Labels that identify the use of the stream. Equal labels give equal streams.

        Returns
        -------
        Stream
            A stream for the same participants and runs.
        """
        key = np.uint64(hash_labels(*purpose))
        child = self._from_unmixed_keys(
            self.keys ^ key, self.run_keys ^ key, self.participant_keys ^ key
        )
        return replace(child, row_to_participant=self.row_to_participant)

    def with_run_keys(self) -> Self:
        """Return a stream with one sequence per run, which does not depend on the participants."""
        return replace(self, keys=self.run_keys, row_to_participant=None)

    def with_participant_keys(self) -> Self:
        """Return a stream with one sequence per participant, shared by all runs."""
        return replace(self, keys=self.participant_keys)

    def align_to_participant_days(self, entry_days: Array) -> Self:
        """Return a stream that gives, for clock day d, this one's variates of day d - `entry_days`.

        `entry_days` has shape (participants, 1).
        """
        offsets = entry_days.astype(np.uint64) << np.uint64(_SLOT_BITS + _DRAW_BITS)
        return replace(self, keys=self.keys - offsets * INCREMENT)

    def uniforms(self, count: int, day: int, slot: int = 0) -> Array:
        """Generate uniform variates.

        Parameters
        ----------
        count : int
            Number of variates per participant and run.
        day : int
            Day to which the variates belong.
        slot : int, default 0
            Slot to which the variates belong.

        Returns
        -------
        ndarray, shape (count, participants, runs)
            Variates in the open interval (0, 1), the same in every call for this `day` and `slot`.
        """
        start_index = ((day << _SLOT_BITS) + slot) << _DRAW_BITS
        keys = self.keys
        if self.row_to_participant is not None:
            keys = keys[self.row_to_participant[day - 1]]
        return generate_uniforms(keys.ravel(), start_index, count).reshape(count, *keys.shape)

    def draw_uniform(self, day: int, slot: int = 0) -> Array:
        """Return the first variate of `uniforms`, shape (participants, runs)."""
        return self.uniforms(1, day, slot)[0]

    def normals(self, count: int, day: int, slot: int = 0) -> Array:
        """Generate standard normal variates.

        They are the normal quantiles of `uniforms`, so the two are not independent for the same
        `day` and `slot`. Use `child` to separate them.

        Parameters
        ----------
        count : int
            Number of variates per participant and run.
        day : int
            Day to which the variates belong.
        slot : int, default 0
            Slot to which the variates belong.

        Returns
        -------
        ndarray, shape (count, participants, runs)
            Variates that are the same in every call for this `day` and `slot`.
        """
        return compute_normal_quantile(self.uniforms(count, day, slot))

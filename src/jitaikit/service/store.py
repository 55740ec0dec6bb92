"""Write-ahead storage: each event is stored in the event log before it changes `TrialState`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from jitaikit.service.schemas import DatabaseUnavailableError
from jitaikit.service.trial_state import ROW_DTYPE, TrialState
from jitaikit.utils.arrays import Array
lazy from jitaikit.service.event_log import Event, EventLog

# The state needs only the stored rows of these events, not their bodies.
_ROW_EVENT_KINDS = "decision", "outcome", "delivery"


class Store:
    """An event log and the in-memory state that is synchronised with it. It is not thread-safe.

    To load the state, call `read_events` and then `read_rows`.
    """

    def __init__(self, db: str | Path, state: TrialState) -> None:
        self.event_log, self.state = EventLog(db, is_writer=True), state
        # Number of the last event that has been applied to the state.
        self._last_number = 0
        self._needs_sync = False

    def read_events(self) -> list[Event]:
        """Apply and return the new events, except those of `_ROW_EVENT_KINDS`."""
        events = list(self.event_log.iter_events(_ROW_EVENT_KINDS, after_number=self._last_number))
        for event in events:
            self.state.apply_event(event)
        return events

    def read_rows(self) -> None:
        """Load the rows of the new events, and mark all events as applied."""
        for rows in self.event_log.iter_row_chunks(after_number=self._last_number):
            self.state.load_rows(rows)
        self._last_number = self.event_log.get_last_event_number()

    @contextmanager
    def ensure_synchronised(self) -> Iterator[None]:
        """Read any new events after an outage, because a failed append may have been committed."""
        try:
            if self._needs_sync:
                if self.event_log.get_last_event_number() < self._last_number:
                    raise DatabaseUnavailableError(
                        "The database has lost events. Restart the server."
                    )
                self.read_events()
                self.read_rows()
                self._needs_sync = False
            yield
        except DatabaseUnavailableError:
            self._needs_sync = True
            raise

    def append(self, event: Event, day: int = 0, rows: Mapping[int, Array] | None = None) -> None:
        """Store `event`, and then apply it to the state.

        `rows` maps slots to new rows, shape (field_count,), on `day` of the event's participant.
        """
        if not rows:
            self._append_event(event, None)
            return
        participant = self.state.participants_by_id[event.participant or ""]
        keyed_rows = [[participant.index, day, slot, *row.tolist()] for slot, row in rows.items()]
        self._append_event(event, np.array(keyed_rows, ROW_DTYPE).tobytes())
        for slot, row in rows.items():
            self.state.write_row(participant, day, slot, row)

    def _append_event(self, event: Event, rows: bytes | None) -> None:
        self.event_log.append(self._last_number + 1, event, rows)
        self._last_number += 1
        self.state.apply_event(event)

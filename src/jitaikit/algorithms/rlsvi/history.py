"""The past states of an RLSVI learner, and samples of the next day's initial state."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from jitaikit.algorithms.base import Standardiser
from jitaikit.algorithms.rlsvi.row_store import RowStore
from jitaikit.core.contracts import Batch, Day, Situation
from jitaikit.core.derivations import fill_missing
from jitaikit.core.model.terms import Node, NodeLookup, Term, evaluate_term
from jitaikit.core.streams import Stream
from jitaikit.kernels.bellman_backups import resample_rows
from jitaikit.utils.arrays import Array


def get_availability_key(slot: int) -> Hashable:
    """Return the key of the column that stores availability at `slot`."""
    return "available", slot


class History:
    """One row per day of standardised state terms, keyed by term, and of the caller's columns.

    A missing value is imputed by the node's last observed value, or by 0 if there is none. The row
    after the last finished day holds a sample of the next day's initial state.

    Parameters
    ----------
    slot_terms : sequence of sequence of Term
        Terms of each slot's state, from slot 1.
    extra_keys, flag_keys : iterable of hashable
        Keys of the caller's real-valued and binary columns.
    standardiser : Standardiser
        Applied to every node before imputation.
    batch : Batch
        Determines the lanes and the initial capacity.
    stream : Stream
        Random stream for resampling contexts.
    """

    def __init__(
        self,
        slot_terms: Sequence[Sequence[Term]],
        extra_keys: Iterable[Hashable],
        flag_keys: Iterable[Hashable],
        standardiser: Standardiser,
        batch: Batch,
        stream: Stream,
    ) -> None:
        self.standardiser, self.stream, self.initial_terms = standardiser, stream, slot_terms[0]
        self.slots = range(1, len(slot_terms) + 1)
        slot_nodes = [dict.fromkeys(chain(*terms)) for terms in slot_terms]
        self.nodes = list(dict.fromkeys(chain(*slot_nodes)))
        self.terms = list(dict.fromkeys([*((node,) for node in self.nodes), *chain(*slot_terms)]))
        # Of the next day's initial state, the lags are already observed and the context is not.
        self.lagged_nodes = [node for node in slot_nodes[0] if node.lag]
        self.context_nodes = [node for node in slot_nodes[0] if not node.lag]
        # A context can be resampled from any slot whose state has the same variables.
        self.context_keys: list[list[Hashable]] = []
        for slot in self.slots:
            nodes = [node._replace(slot=slot if node.slot else 0) for node in self.context_nodes]
            if set(nodes) <= slot_nodes[slot - 1].keys():
                self.context_keys.append([*((node,) for node in nodes), get_availability_key(slot)])
        # For each column of the initial context, the key of its resampled copy.
        self.resampled_keys = {key: ("redrawn", key) for key in self.context_keys[0]}
        self.store = RowStore(
            [*self.terms, *extra_keys, *self.resampled_keys.values()],
            [
                *map(get_availability_key, self.slots),
                self.resampled_keys[get_availability_key(1)],
                *flag_keys,
            ],
            batch.shape,
            batch.days,
        )
        self.day_count = 0
        self._last_values: dict[Node, Array] = {}

    def compute_state(self, terms: Sequence[Term], situation: Situation) -> Array:
        """Evaluate `terms` at a decision, shaped (terms, lanes)."""
        values = self._impute_values({node for term in terms for node in term}, situation.get_value)
        state = np.empty((len(terms), *self.store.shape))
        for row, term in enumerate(terms):
            state[row] = evaluate_term(term, values.__getitem__)
        return state.reshape(len(terms), -1)

    def add_day(self, day: Day, extra_values: Mapping[Any, Array]) -> None:
        """Store a finished day's terms and availability, with the caller's `extra_values`."""
        self.day_count = day.number
        self._last_values = self._impute_values(self.nodes, day.get_value)
        values = {term: evaluate_term(term, self._last_values.__getitem__) for term in self.terms}
        flags = {get_availability_key(slot): day.steps[slot - 1].available for slot in self.slots}
        self.store.reserve(self.day_count + 1)
        self.store.write(self.day_count, {**values, **flags, **extra_values})

    def sample_next_state(self, day: Day) -> None:
        """Store the next day's initial state: the observed lags and a resampled past context."""
        self._resample_contexts(self.context_keys[0], 1)
        values = self._impute_values(
            self.lagged_nodes, lambda node: day.get_value(node._replace(lag=node.lag - 1))
        )
        next_day = self.day_count + 1
        for node in self.context_nodes:
            values[node] = self.store.read(next_day, [(node,)]).reshape(self.store.shape)
        self.store.write(
            next_day,
            {term: evaluate_term(term, values.__getitem__) for term in self.initial_terms if term},
        )

    def resample_initial_contexts(self) -> None:
        """Store a resampled context under `resampled_keys` for every day after the first."""
        self._resample_contexts(list(self.resampled_keys.values()), self.day_count)

    def _resample_contexts(self, target_keys: Sequence[Hashable], row_count: int) -> None:
        """Fill `target_keys` with past contexts, in `row_count` rows that end on the next day."""
        store = self.store
        uniforms = self.stream.uniforms(row_count, self.day_count)
        uniforms = uniforms.reshape(row_count, store.lane_count)
        # The last key is availability, which needs no resampling while it has always been 1.
        stop = -1 if store.constant_flags else None
        sources = np.array([store.get_column_indices(keys[:stop]) for keys in self.context_keys])
        targets = store.get_column_indices(target_keys[:stop])
        resample_rows(store.packed, self.day_count, sources, targets, uniforms)

    def _impute_values(self, nodes: Iterable[Node], get_value: NodeLookup) -> dict[Node, Array]:
        return {
            node: fill_missing(
                self.standardiser(node.name, get_value(node)), self._last_values.get(node, 0.0)
            )
            for node in nodes
        }

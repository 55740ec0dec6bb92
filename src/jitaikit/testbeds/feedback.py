"""Stability of the feedback between days under the always-treat and never-treat policies."""

from collections.abc import Mapping

import numpy as np

from jitaikit.causal.graph import Graph
from jitaikit.core.model.terms import Node, Term
from jitaikit.utils.arrays import Array, Mask

# For each modelled node, an array of shape (terms, participants), with rows in the order of
# `graph.build_terms(node)`.
Coefficients = Mapping[Node, Array]

# The power iteration runs for this many days of burn-in, and then averages over as many again.
_AVERAGING_DAYS = 200
_MAX_HALVINGS = 8


def _is_slope(graph: Graph, term: Term) -> bool:
    """Return whether `term` is neither the intercept nor an action's main effect."""
    return bool(term) and not graph.is_action(term[-1])


def compute_persistence(graph: Graph, coefficients: Coefficients) -> Array:
    """Compute the long-run factor by which a disturbance is multiplied each day.

    This is the spectral radius of the linear map from one day's state to the next, estimated by
    power iteration. The result, of shape (participants,), is the larger of the values under the
    never-treat and always-treat policies.
    """
    participant_count = next(iter(coefficients.values())).shape[1]
    node_indices = {node: index for index, node in enumerate(coefficients)}
    # By node and parent, of shape (2, participants): untreated, then treated.
    slopes: dict[Node, dict[Node, Array]] = {node: {} for node in coefficients}
    for node, rows in coefficients.items():
        for term, row in zip(graph.build_terms(node), rows, strict=True):
            if _is_slope(graph, term):
                is_moderation = len(term) > 1
                term_slopes = np.array([np.zeros_like(row) if is_moderation else row, row])
                slopes[node][term[-1]] = slopes[node].get(term[-1], 0) + term_slopes
    equations = []
    for node, parent_slopes in slopes.items():
        if parent_slopes:
            lags = [parent.lag for parent in parent_slopes]
            parent_indices = [node_indices[parent._replace(lag=0)] for parent in parent_slopes]
            weights = np.array([*parent_slopes.values()])
            equations.append((node_indices[node], lags, parent_indices, weights))
    # Axes are (lag, node, policy, participant). The nodes start at unequal values, so that
    # opposite effects do not cancel.
    state = np.ones((graph.max_lag + 1, len(node_indices), 2, participant_count))
    state /= np.sqrt(1 + np.arange(len(node_indices)))[:, None, None]
    growth_rate = np.ones((2, participant_count))
    for day in range(2 * _AVERAGING_DAYS):
        state = np.concatenate([np.zeros_like(state[:1]), state[:-1]])
        for node_index, lags, parent_indices, weights in equations:
            state[0, node_index] = (weights * state[lags, parent_indices]).sum(axis=0)
        norm = np.abs(state).sum(axis=(0, 1))
        state /= np.where(norm > 0, norm, 1)
        if day >= _AVERAGING_DAYS:
            growth_rate *= norm ** (1 / _AVERAGING_DAYS)
    return growth_rate.max(axis=0)


def stabilise_coefficients(
    graph: Graph, coefficients: Coefficients, means: Coefficients, max_persistence: float
) -> tuple[Coefficients, Mask]:
    """Shrink the slopes of participants with excessive persistence towards the population means.

    The distance to the means is halved until the persistence is within `max_persistence`, at
    most `_MAX_HALVINGS` times.

    Parameters
    ----------
    graph : Graph
        Causal graph that defines the terms.
    coefficients : mapping of Node to ndarray, shape (terms, participants)
        The participants' coefficients.
    means : mapping of Node to ndarray, shape (terms, 1)
        Population means of the coefficients.
    max_persistence : float
        Largest acceptable value of `compute_persistence`.

    Returns
    -------
    coefficients : mapping of Node to ndarray, shape (terms, participants)
        The coefficients after shrinkage.
    shrunk_mask : ndarray of bool, shape (participants,)
        True for participants whose slopes were shrunk.
    """
    shrunk_mask = unstable_mask = compute_persistence(graph, coefficients) > max_persistence
    slope_masks = {
        node: np.array([[_is_slope(graph, term)] for term in graph.build_terms(node)])
        for node in coefficients
    }
    for _ in range(_MAX_HALVINGS):
        if not unstable_mask.any():
            break
        coefficients = {
            node: np.where(slope_masks[node] & unstable_mask, (rows + means[node]) / 2, rows)
            for node, rows in coefficients.items()
        }
        unstable_mask = compute_persistence(graph, coefficients) > max_persistence
    return coefficients, shrunk_mask

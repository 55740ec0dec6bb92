"""The public functions `state`, `check_state` and `export_graph`.

pandas and Matplotlib are imported lazily, because deriving a state requires neither.
"""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

lazy import pandas as pd
lazy from matplotlib.figure import Figure

from jitaikit.causal import paths
from jitaikit.causal.graph import Graph
from jitaikit.causal.state_check import (
    StateCheck,
    StateProposal,
    check_states,
    parse_state_proposal,
)
from jitaikit.causal.states import NoFiniteStateError
from jitaikit.causal.unrolled_graph import find_verified_states, format_dagitty_graph
from jitaikit.core.model.terms import Node
from jitaikit.errors import InputError
from jitaikit.io.files import read_file_or_preset
from jitaikit.io.graphs import GraphSource, read_graph
from jitaikit.reports.state_text import format_states
lazy from jitaikit.io.outputs import open_output_file
lazy from jitaikit.reports.graph_figure import plot_graph
lazy from jitaikit.reports.style import render_figure


@dataclass(frozen=True)
class StateResult:
    """The result of `state`: the minimal sufficient state of each slot.

    Attributes
    ----------
    states : dict of str to list of str
        The variables of each slot's state.
    table : DataFrame
        The same variables, each with the open path that makes it necessary.
    graph : Graph
        The causal graph.
    paths_by_slot : tuple of mapping of Node to GraphPath
        For each slot, the state's nodes and their open paths.
    """

    graph: Graph
    paths_by_slot: tuple[Mapping[Node, paths.GraphPath], ...]

    @property
    def states(self) -> dict[str, list[str]]:
        """The variables of each slot's state, keyed by the slot number as a string, from "1"."""
        return {
            str(slot): [node.label for node in nodes]
            for slot, nodes in enumerate(self.paths_by_slot, 1)
        }

    @property
    def table(self) -> pd.DataFrame:
        """One row per `slot` and `variable`, with the open `path` that makes it necessary."""
        rows = [
            (slot, node.label, str(path))
            for slot, paths_by_node in enumerate(self.paths_by_slot, 1)
            for node, path in paths_by_node.items()
        ]
        return pd.DataFrame(rows, columns=["slot", "variable", "path"])

    def figure(self, slot: int | None = None) -> Figure:
        """Plot the graph, with the state of one slot highlighted.

        Parameters
        ----------
        slot : int, optional
            Decision slot, starting at 1. The default is the middle slot.

        Returns
        -------
        matplotlib.figure.Figure
            A new figure.

        Raises
        ------
        InputError
            If `slot` is out of range.
        """
        slot = self.graph.slots // 2 + 1 if slot is None else slot
        if slot not in range(1, self.graph.slots + 1):
            raise InputError(f"`slot` must be from 1 to {self.graph.slots}, not {slot!r}.")
        return plot_graph(self.graph, tuple(self.paths_by_slot[int(slot) - 1]), int(slot))

    def to_json(self) -> str:
        """Return `states` as JSON. `check_state` accepts a file in this format."""
        lines = (f'  "{slot}": {json.dumps(names)}' for slot, names in self.states.items())
        return "{\n" + ",\n".join(lines) + "\n}"

    def summary(self) -> str:
        """Return each state's variables and their paths as plain text, which `print` displays."""
        return format_states(self.graph, self.paths_by_slot)

    __str__ = summary


def state(graph: GraphSource) -> StateResult:
    """Derive the minimal sufficient state of each decision slot from a causal graph.

    The state is the minimal dynamical Bayesian sufficient statistic (D-BaSS) of Gao et al. (2025):
    the smallest subset of the history that, together with the action, d-separates the rest of the
    history from all future rewards.

    Parameters
    ----------
    graph : str, Path or Graph
        Causal graph, as a path, a preset name such as "heartsteps", text or a parsed graph.

    Returns
    -------
    StateResult
        The state of each slot, and the path that makes each of its variables necessary.

    Raises
    ------
    InputError
        If the graph is invalid, or no finite state is sufficient. In that case the message names
        the unobserved variable that is responsible.

    See Also
    --------
    check_state : Check a proposed state.

    Examples
    --------
    >>> import jitaikit
    >>> result = jitaikit.state("heartsteps")
    >>> result.states["2"]
    ['E_lag1', 'R_lag1', 'A[1]', 'M[1]', 'C[2]']
    """
    graph = read_graph(graph)
    return StateResult(graph, find_verified_states(graph))


def check_state(graph: GraphSource, proposal: StateProposal | Path) -> StateCheck:
    """Check whether a proposed state is valid, sufficient and minimal.

    A state is valid if it makes the problem a periodic Markov decision process, by the lemma of Gao
    et al. (2025). A valid state need not be sufficient.

    Parameters
    ----------
    graph : str, Path or Graph
        Causal graph, as a path, a preset name such as "heartsteps", text or a parsed graph.
    proposal : str, sequence of str, mapping or Path
        The state's variables for all slots, as in ``"E_lag1 R_lag1 M_earlier C"``, or a mapping
        from each slot to its variables, as in `StateResult.states`. A `Path`, but not a string, is
        read as a JSON file of either form.

    Returns
    -------
    StateCheck
        A result with the booleans `valid`, `sufficient` and `minimal`, the `breaches` of validity,
        each with a counterexample path, and the method `summary`.

    Raises
    ------
    InputError
        If the graph is invalid, or `proposal` is malformed or names an unknown variable.

    Examples
    --------
    >>> import jitaikit
    >>> check = jitaikit.check_state("heartsteps", "E_lag1 R_lag1 M_earlier C")
    >>> check.valid
    False
    >>> print(check.breaches[0].path)
    A[1] -> E -> R
    """
    graph = read_graph(graph)
    try:
        names = (
            json.loads(read_file_or_preset(proposal, ".json"))
            if isinstance(proposal, Path)
            else proposal
        )
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{proposal} is not valid JSON: {error}.") from error
    return check_states(graph, parse_state_proposal(graph, names))


def export_graph(
    graph: GraphSource,
    *,
    dagitty: str | Path | None = None,
    picture: str | Path | None = None,
    overwrite: bool = False,
) -> None:
    """Write the unrolled causal graph as dagitty text, as an image, or both.

    Parameters
    ----------
    graph : str, Path or Graph
        Causal graph, as a path, a preset name such as "heartsteps", text or a parsed graph.
    dagitty : str or Path, optional
        Output file for the graph in dagitty's syntax.
    picture : str or Path, optional
        Output file for the image, with the extension ``.png``, ``.svg`` or ``.pdf``. It highlights
        the middle slot's state, if a finite state exists.
    overwrite : bool, default False
        Whether to replace existing files. The graph's own file is never replaced.

    Raises
    ------
    InputError
        If the graph is invalid, the extension of `picture` is unsupported, or an output file cannot
        be written or may not be replaced.
    """
    parsed_graph, outputs = read_graph(graph), []
    if dagitty:
        outputs.append((dagitty, format_dagitty_graph(parsed_graph).encode()))
    if picture:
        try:
            figure = state(parsed_graph).figure()
        except NoFiniteStateError:
            figure = plot_graph(parsed_graph)
        outputs.append((picture, render_figure(figure, Path(picture).suffix[1:].lower())))
    # Stage both files before renaming either, so that a rejected path leaves no partial output.
    with ExitStack() as stack:
        for path, content in outputs:
            staging_path = stack.enter_context(open_output_file(path, overwrite, inputs=[graph]))
            staging_path.write_bytes(content)

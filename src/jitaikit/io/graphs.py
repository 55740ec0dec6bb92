"""Reader for causal graphs in files, presets and strings."""

from functools import lru_cache
from pathlib import Path

from jitaikit.causal.graph import Graph
from jitaikit.causal.parser import parse_graph
from jitaikit.io.files import read_file_or_preset, read_preset

GRAPH_SUFFIX = ".graph"

type GraphSource = str | Path | Graph


def read_graph(source: GraphSource) -> Graph:
    """Read a causal graph from a file, a preset or a string.

    The syntax extends that of dagitty, and is described in ``docs/graphs.md``.

    Parameters
    ----------
    source : str, Path or Graph
        Path of a UTF-8 file, name of a preset such as "heartsteps" or "oralytics-pilot", or the
        text of a graph. A string that contains ``->`` or a newline is parsed as text. A file
        takes precedence over a preset of the same name. A `Graph` is returned unchanged.

    Returns
    -------
    Graph
        The validated graph. Its attributes include `slots` (decision points per day),
        `variables` (by name), `action` and `reward` (variable names), `arms` (labels, the
        reference first) and `text` (self-contained source that parses to the same graph).

    Raises
    ------
    InputError
        If `source` is neither a file nor a preset, the file exceeds 5 MB or is not UTF-8, or the
        graph is invalid, as with a syntax error, a cycle or an edge that runs backwards in time.

    Examples
    --------
    >>> read_graph("heartsteps").slots
    5
    """
    if isinstance(source, Graph):
        return source
    if isinstance(source, str) and ("->" in source or "\n" in source):
        return _parse_graph_cached(source, "The graph")
    return _parse_graph_cached(read_file_or_preset(source, GRAPH_SUFFIX), str(source))


@lru_cache(maxsize=16)
def _parse_graph_cached(text: str, source: str) -> Graph:
    return parse_graph(text, source, lambda name: read_preset(name, GRAPH_SUFFIX))

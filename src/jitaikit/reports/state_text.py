"""The text summary of each slot's minimal state."""

from collections.abc import Mapping, Sequence

from jitaikit.causal.graph import Graph
from jitaikit.causal.paths import GraphPath
from jitaikit.core.model.terms import Node


def format_states(graph: Graph, paths_by_slot: Sequence[Mapping[Node, GraphPath]]) -> str:
    """List each slot's state nodes, each with its path to the reward or to a later state."""
    lines = []
    for slot, paths in enumerate(paths_by_slot, 1):
        labels = [node.label for node in paths]
        lines.append(f"Slot {slot}: {', '.join(labels) or 'nothing seen so far matters'}")
        width = max(map(len, labels), default=0)
        for node, path in paths.items():
            suffix = "" if path.nodes[-1].name == graph.reward else ", in a later state"
            lines.append(f"  {node.label:{width}}  {path}{suffix}")
    return "\n".join(lines)

"""The figure of one day of a causal graph, with its lagged parent nodes."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Patch

from jitaikit.causal.graph import Graph
from jitaikit.causal.unrolled_graph import compute_node_positions
from jitaikit.core.model.terms import Node
from jitaikit.errors import InputError
from jitaikit.reports.style import use_plot_style

MAX_DRAWN_EDGES = 1_000
MAX_FIGURE_INCHES = 100
_ROW_HEIGHT_INCHES = 0.8
_NODE_STYLES = {
    "state": {"facecolor": "#ffe08a", "edgecolor": "#8a6d00"},
    "action": {"facecolor": "#cfe3f5", "edgecolor": "#0b5a94"},
    "reward": {"facecolor": "#cdebdc", "edgecolor": "#00684a"},
    "unobserved": {"facecolor": "white", "edgecolor": "#555555", "linestyle": "--"},
    "observed": {"facecolor": "#f1f1f1", "edgecolor": "#555555"},
}


@use_plot_style()
def plot_graph(graph: Graph, state: Sequence[Node] = (), slot: int = 0) -> Figure:
    """Plot `graph` with time from left to right, and highlight `state`, the state at `slot`.

    Raises
    ------
    InputError
        If the graph exceeds `MAX_DRAWN_EDGES`, or its layout exceeds `MAX_FIGURE_INCHES`.
    """
    edges = [(parent, child) for child in graph.nodes for parent in graph.get_parents(child)]
    lagged_nodes = {node for node in (*state, *(parent for parent, _ in edges)) if node.lag}
    nodes = [*sorted(lagged_nodes, key=lambda node: (graph.get_time_key(node), node)), *graph.nodes]
    positions = compute_node_positions(graph, nodes)
    column_count, row_count = (max(axis) + 1 for axis in zip(*positions.values(), strict=True))
    max_label_length = max(len(node.label) for node in positions)
    width = max(7, column_count * max(0.65, 0.07 * max_label_length) + 0.08 * max_label_length)
    if len(edges) > MAX_DRAWN_EDGES or max(width, row_count) > MAX_FIGURE_INCHES:
        raise InputError(
            f"With {len(positions):,} nodes and {len(edges):,} edges, this graph is too large to "
            f"plot; the limits are {MAX_DRAWN_EDGES:,} edges, {MAX_FIGURE_INCHES} rows and a width "
            f"of {MAX_FIGURE_INCHES} inches. Plot it with fewer slots, or export it to dagitty."
        )
    figure = Figure(figsize=(width, _ROW_HEIGHT_INCHES * row_count + 1), layout="constrained")
    axes = figure.add_subplot(xlim=(-1, column_count), ylim=(row_count - 0.4, -0.6))
    axes.set_axis_off()
    kinds = {node: "state" if node in state else _classify_node(graph, node) for node in positions}
    boxes = {}
    for node, position in positions.items():
        bbox = {"boxstyle": "round,pad=0.35", **_NODE_STYLES[kinds[node]]}
        text = axes.text(*position, node.label, ha="center", va="center", fontsize=9, bbox=bbox)
        boxes[node] = text.get_bbox_patch()
    centres = {
        node: complex(x * width / (column_count + 1), -y * _ROW_HEIGHT_INCHES)
        for node, (x, y) in positions.items()
    }
    for parent, child in edges:
        curvature = _choose_curvature(centres, parent, child)
        arrow = FancyArrowPatch(
            positions[parent],
            positions[child],
            patchA=boxes[parent],
            patchB=boxes[child],
            connectionstyle=f"arc3,rad={curvature}",
            arrowstyle="-|>",
            mutation_scale=10,
            color="#0b5a94" if parent.name == graph.action else "#777777",
            linewidth=0.8,
            # Arrows are clipped at the boxes' borders, so the boxes must be drawn and sized first.
            zorder=4,
        )
        axes.add_patch(arrow)
    legend_labels = {"state": f"state at slot {slot}"}
    handles = [
        Patch(label=legend_labels.get(kind, kind), **style)  # type: ignore[arg-type]
        for kind, style in _NODE_STYLES.items()
        if kind in kinds.values()
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def _choose_curvature(centres: Mapping[Node, complex], parent: Node, child: Node) -> float:
    """Choose the least ``arc3`` curvature that clears other nodes, or else maximises clearance.

    `centres` has each node's position in inches, as x + iy. A candidate edge is the quadratic
    Bezier curve ``(1 - t)**2 * start + 2 * t * (1 - t) * control + t**2 * end``, for t in [0, 1].
    """
    start, end = centres[parent], centres[child]
    other_nodes = [node for node in centres if node not in (parent, child)]
    other_centres = np.array([centres[node] for node in other_nodes])
    chord_length = abs(end - start)
    curvatures = np.array([0, *np.outer(np.linspace(0.1, 1.2, 12), [1, -1]).flat]) / chord_length
    control_points = (start + end) / 2 - 1j * curvatures[:, None] * (end - start)
    t = np.linspace(0, 1, 60)
    curves = (1 - t) ** 2 * start + 2 * t * (1 - t) * control_points + t**2 * end
    offsets = curves[..., None] - other_centres
    half_widths = np.array([0.1 + 0.037 * len(node.label) for node in other_nodes])
    gaps = np.maximum(abs(offsets.real) - half_widths, abs(offsets.imag) - 0.13)
    # The cap ties all curves with sufficient clearance, and argmax returns the least curved.
    clearances = gaps.min(axis=(1, 2), initial=0.06)
    return float(curvatures[clearances.argmax()])


def _classify_node(graph: Graph, node: Node) -> str:
    if not graph.variables[node.name].is_observed:
        return "unobserved"
    return {graph.action: "action", graph.reward: "reward"}.get(node.name, "observed")

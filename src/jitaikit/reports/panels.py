"""Subplot grids that render quickly: fixed margins, few ticks and one artist per histogram."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from jitaikit.reports.style import FIGURE_WIDTH_INCHES, NARROW_FIGURE_WIDTH_INCHES
from jitaikit.utils.arrays import Array


def create_panel_grid(
    row_count: int,
    column_count: int,
    x_label: str = "",
    y_label: str = "",
    *,
    panel_height: float = 1.25,
    title_height: float = 0.4,
    left_margin: float = 0.7,
) -> tuple[Figure, Array]:
    """Create a grid of subplots, with space for a legend above and a label below.

    The margins are fixed, because Matplotlib's layout engines are several times slower.

    Parameters
    ----------
    row_count, column_count : int
        Shape of the grid.
    x_label, y_label : str, default ""
        Axis labels that all panels share.
    panel_height : float, default 1.25
        Height of a panel, in inches.
    title_height : float, default 0.4
        Space above each panel, in inches.
    left_margin : float, default 0.7
        Space to the left of the first column, in inches.

    Returns
    -------
    figure : Figure
        The new figure.
    grid : ndarray of Axes, shape (row_count, column_count)
        Its panels.
    """
    top_margin, bottom_margin = 0.3 + title_height, 0.7
    row_gap, column_gap = 0.32 + title_height, 0.42
    height = top_margin + row_count * panel_height + (row_count - 1) * row_gap + bottom_margin
    width = FIGURE_WIDTH_INCHES if column_count > 1 else NARROW_FIGURE_WIDTH_INCHES
    panel_width = (width - left_margin - 0.2 - (column_count - 1) * column_gap) / column_count
    figure = Figure(figsize=(width, height))
    spacing = {
        "left": left_margin / width,
        "right": 1 - 0.2 / width,
        "top": 1 - top_margin / height,
        "bottom": bottom_margin / height,
        "wspace": column_gap / panel_width,
        "hspace": row_gap / panel_height,
    }
    grid = figure.subplots(row_count, column_count, squeeze=False, gridspec_kw=spacing)
    for axes in grid.flat:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        # Fixed label coordinates avoid measuring the tick labels at every draw.
        axes.xaxis.set_label_coords(0.5, -0.27 / panel_height)
        axes.yaxis.set_label_coords(-0.42 / panel_width, 0.5)
    centre_y = (1 + (bottom_margin - top_margin) / height) / 2
    figure.text((1 + (left_margin - 0.2) / width) / 2, 0.27 / height, x_label, ha="center")
    figure.text(0.12 / width, centre_y, y_label, va="center", rotation=90)
    return figure, grid


def add_legend(figure: Figure, handles: Sequence[Artist]) -> None:
    """Add a single-row legend at the top of `figure`."""
    figure.legend(
        handles=handles, loc="upper center", ncols=len(handles), borderaxespad=0.2, fontsize=8.5
    )


def draw_histogram(axes: Axes, edges: Array, counts: Array, colour: str) -> None:
    """Draw `counts`, shape (bins,), between `edges`, shape (bins + 1,), as one artist."""
    axes.fill_between(edges, np.append(counts, counts[-1]), step="post", color=colour, linewidth=0)


def set_count_axis(axes: Axes, max_count: float) -> None:
    """Set the y limits to span 0 to `max_count`, with a margin at the top."""
    axes.set_ylim(0, 1.06 * max(max_count, 1))


def draw_placeholder(axes: Axes, message: str) -> None:
    """Draw `message` in a panel that has no data, and remove its ticks."""
    axes.text(0.5, 0.5, message, ha="center", va="center", transform=axes.transAxes)
    axes.xaxis.set_major_locator(NullLocator())
    axes.yaxis.set_major_locator(NullLocator())

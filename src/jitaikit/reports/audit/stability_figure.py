"""The heat map of adjusted p-values over the thresholds delta and gamma."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from jitaikit.reports.audit.view import AuditView
from jitaikit.reports.formatting import format_p_value
from jitaikit.reports.panels import add_legend
from jitaikit.reports.style import BLUE, FIGURE_WIDTH_INCHES, NEAR_BLACK, VERMILION
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL

_TITLE_BY_SIDE = {
    "any": "Verdict",
    "both": "Count, either side",
    "high": "Count, high side",
    "low": "Count, low side",
}
# Keys are inclusive upper bounds. Lightness is monotonic in p, for greyscale printing.
_P_VALUE_COLOURS = {0.01: BLUE, SIGNIFICANCE_LEVEL: "#7fbfe3", 0.2: "#dbecf6", 1.0: "#f2f4f5"}
# In units of cells.
_LEFT_MARGIN, _TOP_MARGIN, _BLOCK_GAP = 3.4, 2.7, 0.3
_ROW_INCHES = 0.23


def plot_stability(view: AuditView, questions: list[str]) -> Figure:
    """Plot one block of cells per question and side, all on a single Axes for speed."""
    settings, table = view.record.study.audit, view.stability
    assert table is not None
    deltas, gammas = (sorted(set(table[name])) for name in ("delta", "gamma"))
    block_width, block_height = len(deltas) + _BLOCK_GAP, len(gammas) + 1.3
    total_rows = _TOP_MARGIN + block_height * len(questions) - 1.3
    height = _ROW_INCHES * total_rows + 0.7
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height))
    axes = figure.add_axes((0.01, 0.3 / height, 0.98, _ROW_INCHES * total_rows / height))
    axes.set(
        xlim=(-_LEFT_MARGIN, block_width * len(_TITLE_BY_SIDE)),
        ylim=(total_rows - _TOP_MARGIN + 0.1, -_TOP_MARGIN),
    )
    axes.set_axis_off()
    cmap = ListedColormap(list(_P_VALUE_COLOURS.values()))

    def draw_label(
        x: float, y: float, text: str, colour: str = NEAR_BLACK, ha: str = "center"
    ) -> None:
        axes.text(x, y + 0.17, text, ha=ha, fontsize=8, color=colour)

    for block, title in enumerate(_TITLE_BY_SIDE.values()):
        axes.text(block_width * block + len(deltas) / 2, -1.9, title, ha="center")
        for column, delta in enumerate(deltas):
            draw_label(block_width * block + column + 0.5, -1.2, f"δ {delta:.3g}")
    for question_index, question in enumerate(questions):
        top, question_rows = block_height * question_index, table[table["question"] == question]
        axes.text(-_LEFT_MARGIN, top - 0.3, view.question_titles[question], fontweight="bold")
        eligible_counts = question_rows.groupby("gamma")["eligible"].first()
        for row, gamma in enumerate(gammas):
            text = f"\N{GREEK SMALL LETTER GAMMA} {gamma:.3g}, {eligible_counts[gamma]:,} eligible"
            draw_label(-_LEFT_MARGIN, top + row + 0.5, text, ha="left")
        for block, side in enumerate(_TITLE_BY_SIDE):
            left, cells = block_width * block, question_rows[question_rows["side"] == side]
            p_values = cells.pivot(index="gamma", columns="delta", values="p_adjusted").to_numpy()
            colour_indices = np.minimum(
                np.searchsorted(list(_P_VALUE_COLOURS), p_values), len(_P_VALUE_COLOURS) - 1
            )
            x, y = left + np.arange(len(deltas) + 1), top + np.arange(len(gammas) + 1)
            axes.pcolormesh(
                x, y, colour_indices, cmap=cmap, vmin=0, vmax=cmap.N - 1, edgecolors="white"
            )
            for (row, column), p_value in np.ndenumerate(p_values):
                text = "none" if np.isnan(p_value) else format_p_value(p_value)
                colour = NEAR_BLACK if colour_indices[row, column] else "white"
                draw_label(left + column + 0.5, top + row + 0.5, text, colour)
            corner = x[deltas.index(settings.delta)], y[gammas.index(settings.gamma)]
            axes.add_artist(Rectangle(corner, 1, 1, fill=False, edgecolor=VERMILION, linewidth=1.3))
    labels = [f"Adjusted p ≤ {bound:g}" if bound < 1 else "Larger" for bound in _P_VALUE_COLOURS]
    handles = [
        Patch(color=colour, label=label)
        for colour, label in zip(_P_VALUE_COLOURS.values(), labels, strict=True)
    ]
    add_legend(
        figure, [*handles, Patch(fill=False, edgecolor=VERMILION, label="Thresholds in use")]
    )
    return figure

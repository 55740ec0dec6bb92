"""The figures of an algorithm comparison."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jitaikit.reports.design.comparison_text import rank_algorithms
from jitaikit.reports.style import (
    COLOURS,
    GREY,
    NEAR_BLACK,
    add_corner_label,
    create_figure,
    truncate_label,
    use_plot_style,
)

_LINE_STYLES = ("solid", "dashed", "dotted", "dashdot")


@use_plot_style()
def plot_comparison(tables: Mapping[str, pd.DataFrame], corner_label: str) -> dict[str, Figure]:
    """Plot each variant's gains, under the keys "VARIANT by day" and "VARIANT by participant"."""
    names = tables["gains"]["algorithm"].unique()
    styles = {
        name: (COLOURS[i % len(COLOURS)], _LINE_STYLES[i // len(COLOURS) % len(_LINE_STYLES)])
        for i, name in enumerate(names)
    }
    figures = {}
    for variant, gains in tables["gains"].groupby("variant", sort=False):
        gains = rank_algorithms(gains)
        for title, plot_gains, table in (
            ("by day", _plot_gains_by_day, tables["by_day"]),
            ("by participant", _plot_gains_by_participant, tables["participants"]),
        ):
            figure = plot_gains(table[table["variant"] == variant], gains, styles)
            figure.axes[0].set_title(f"Variant: {truncate_label(variant)}")
            figures[f"{variant} {title}"] = add_corner_label(figure, corner_label)
    return figures


def _plot_gains_by_day(
    table: pd.DataFrame, gains: pd.DataFrame, styles: Mapping[str, tuple[str, str]]
) -> Figure:
    height = max(4.0, 0.25 * len(gains))
    figure = create_figure(height)
    axes = figure.subplots()
    axes.axhline(0, color=GREY, linewidth=1)
    lines = []
    for name in gains["algorithm"]:
        rows, (colour, line_style) = table[table["algorithm"] == name], styles[name]
        day, gain, low, high = (np.r_[0, rows[column]] for column in ("day", "gain", "low", "high"))
        axes.fill_between(day, low, high, color=colour, alpha=0.15, linewidth=0)
        lines += axes.plot(day, gain, color=colour, linestyle=line_style, linewidth=1.6)
    axes.set(xlabel="Day", ylabel="Gain so far over never treating", xlim=(0, table["day"].max()))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(
        lines, list(map(truncate_label, gains["label"])), loc="upper left", bbox_to_anchor=(1, 1)
    )
    return figure


def _plot_gains_by_participant(
    table: pd.DataFrame, gains: pd.DataFrame, styles: Mapping[str, tuple[str, str]]
) -> Figure:
    figure = create_figure(1.0 + 0.38 * len(gains))
    axes = figure.subplots()
    axes.axvline(0, color=GREY, linewidth=1)
    for rank, row in enumerate(gains.itertuples()):
        x = table.loc[table["algorithm"] == row.algorithm, "gain"]
        y = rank + np.linspace(-0.25, 0.25, len(x) + 2)[1:-1]
        colour, should_rasterise = styles[row.algorithm][0], len(table) > 5000
        axes.scatter(x, y, s=12, color=colour, alpha=0.6, linewidths=0, rasterized=should_rasterise)
        axes.plot([row.low_participants, row.high_participants], [rank] * 2, color=NEAR_BLACK)
        axes.plot(row.gain, rank, color=NEAR_BLACK, marker="D", markersize=5)
    axes.set_yticks(range(len(gains)), list(map(truncate_label, gains["label"])))
    axes.set(xlabel="A participant's gain over never treating", ylim=(len(gains) - 0.5, -0.5))
    return figure

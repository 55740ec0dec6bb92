"""The figure and HTML report of the audit's simulated type I error rates and power."""

from collections.abc import Sequence
from math import ceil

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from jitaikit.reports.design.rates_text import TITLE
from jitaikit.reports.page import FigureBlock, Page, Section, SortableTable
from jitaikit.reports.style import (
    COLOURS,
    GREY,
    MARKERS,
    add_corner_label,
    create_figure,
    truncate_label,
    use_plot_style,
)
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.utils.arrays import Array

SIMULATION_LABEL = "Simulated trials"
# The keys are prefixes of column names.
_CURVE_LABELS = {"": "the trial's verdict", "participant_": "a participant's p-value"}
_PERCENT_HEADINGS = {
    "rate": "trials with an alarm",
    "low": "95% from",
    "high": "to",
    "participant_rate": "participants with an alarm",
}


def draw_rate_curve(
    axes: Axes, x: pd.Series, rates: pd.Series, limits: Array, style_index: int, label: str
) -> None:
    """Draw rejection rates and their confidence band. `limits` has shape (2, len(x)), low first."""
    colour, marker = COLOURS[style_index % len(COLOURS)], MARKERS[style_index % len(MARKERS)]
    axes.fill_between(x, *limits, color=colour, alpha=0.15, lw=0)
    axes.plot(x, rates, color=colour, marker=marker, label=label, clip_on=False)
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")


@use_plot_style()
def plot_calibration(rates: pd.DataFrame) -> Figure:
    """Plot the rejection rates against the true effect, with one panel per question."""
    groups = list(rates.groupby("question", sort=False))
    column_count = min(len(groups), 3 if len(groups) != 4 else 2)
    row_count = ceil(len(groups) / column_count)
    figure = create_figure(0.5 + 2.7 * row_count)
    for index, (question, rows) in enumerate(groups):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for style_index, (prefix, label) in enumerate(_CURVE_LABELS.items()):
            limits = rows[[f"{prefix}low", f"{prefix}high"]].to_numpy().T
            draw_rate_curve(axes, rows["effect"], rows[f"{prefix}rate"], limits, style_index, label)
        axes.axhline(SIGNIFICANCE_LEVEL, color=GREY, linestyle="--", zorder=0)
        axes.set(title=truncate_label(str(question)), xlabel="True effect, in the outcome's units")
        axes.set_ylabel(f"Share with p ≤ {SIGNIFICANCE_LEVEL}" if index % column_count == 0 else "")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return add_corner_label(figure, SIMULATION_LABEL)


def build_rates_page(
    subtitle: str, findings: Sequence[str], figure: Figure, rates: pd.DataFrame, method: str
) -> Page:
    """Build the report on type I error rates and power."""
    caption = "Bands are 95% intervals. The dashed line is what false alarms should not exceed."
    frame = rates.drop(columns=["participant_low", "participant_high"])
    frame = frame.rename(columns={**_PERCENT_HEADINGS, "no_verdict": "without a verdict"})
    table = SortableTable(frame, formats=dict.fromkeys(_PERCENT_HEADINGS.values(), ".1%"))
    sections = [
        Section("Findings", [*findings, FigureBlock(figure, caption)]),
        Section("All rates", [table]),
        Section("Method", [method]),
    ]
    return Page(
        TITLE,
        sections,
        subtitle,
        warnings=["All trials here are simulated from a model of the log."],
    )

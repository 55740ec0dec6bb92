"""The power curves and HTML report of a sample size calculation."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jitaikit.reports.design.rates_page import SIMULATION_LABEL, draw_rate_curve
from jitaikit.reports.formatting import format_percent_ceil, format_percent_floor
from jitaikit.reports.page import FigureBlock, Page, Section, SortableTable
from jitaikit.reports.references import find_cited_references
from jitaikit.reports.style import GREY, add_corner_label, create_figure, use_plot_style

_COLUMN_HEADINGS = frozendict(
    analysis="Analysis",
    days="Days",
    participants="Participants",
    power="Power",
    low="95% from",
    high="to",
)


@use_plot_style()
def plot_power_curves(powers: pd.DataFrame, target_power: float) -> Figure:
    """Plot power against sample size, with one panel per analysis and one curve per duration.

    Simulated powers have confidence bands; those from the formula do not.
    """
    analyses, is_simulated = list(powers.groupby("analysis", sort=False)), "low" in powers
    figure = create_figure(3.6, is_narrow=len(analyses) == 1)
    for panel_number, (analysis, rows) in enumerate(analyses, 1):
        axes = figure.add_subplot(1, len(analyses), panel_number)
        for style_index, (day_count, curve) in enumerate(rows.groupby("days")):
            limits = curve[["low", "high"] if is_simulated else ["power", "power"]].to_numpy().T
            label = f"{day_count} days each"
            draw_rate_curve(axes, curve["participants"], curve["power"], limits, style_index, label)
        axes.axhline(target_power, color=GREY, linestyle="--", zorder=0)
        axes.set(title=f"The {analysis}\n", xlabel="Participants", ylabel="Power")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return add_corner_label(figure, SIMULATION_LABEL if is_simulated else "")


def build_size_page(
    title: str,
    subtitle: str,
    findings: Sequence[str],
    figure: Figure,
    powers: pd.DataFrame,
    method: Sequence[str],
) -> Page:
    """Build the sample size report, for powers from the formula or from simulation."""
    headings = {column: text for column, text in _COLUMN_HEADINGS.items() if column in powers}
    formats = {
        "Power": format_percent_floor,
        "95% from": format_percent_floor,
        "to": format_percent_ceil,
    }
    caption, warnings = "The dashed line is the power wanted.", []
    if "low" in headings:
        caption += " Bands are 95% intervals."
        warnings.append("All trials here are simulated.")
    references = find_cited_references([*findings, *method])
    table = SortableTable(powers[list(headings)].rename(columns=headings), "", formats)
    sections = [
        Section("Findings", [*findings, FigureBlock(figure, caption)]),
        Section("Power at each size", [table]),
        Section("Method", [*method, references or None]),
    ]
    return Page(title, sections, subtitle, warnings)

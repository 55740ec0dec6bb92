"""The text, figure and HTML page of a monitoring report."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jitaikit.analysis.monitoring.findings import SEVERITY_LEVELS
from jitaikit.reports.formatting import describe_origin, format_count, format_origin_label
from jitaikit.reports.page import FigureBlock, Page, Section, build_truncated_table
from jitaikit.reports.style import (
    BLUE,
    GREY,
    VERMILION,
    add_corner_label,
    create_figure,
    use_plot_style,
)
from jitaikit.study.study import Study

_LEVEL_DESCRIPTIONS = {
    "red": "These threaten participants, or the use of the data. Act on them now.",
    "yellow": "These may be faults, or only people's own choices. Look into them.",
    "green": "These are on record, and need no action.",
}
_COLUMN_HEADINGS = {
    "check": "Check",
    "participant": "Participant",
    "first_date": "From",
    "last_date": "To",
    "detail": "Detail",
}
_MAX_TABLE_ROWS = 300


def format_headline(findings: pd.DataFrame, daily_counts: pd.DataFrame) -> str:
    """State the numbers of red and yellow findings, and the period that was checked."""
    red_count, yellow_count = ((findings["level"] == level).sum() for level in SEVERITY_LEVELS[:2])
    red_text = format_count(red_count, "red finding") if red_count else "No red finding"
    first_date, last_date = daily_counts["date"].iloc[[0, -1]]
    return f"{red_text} and {yellow_count or 'no'} yellow, from {first_date} to {last_date}."


def summarise_findings(findings: pd.DataFrame) -> list[str]:
    """Return one line per severity level and check, for the red and yellow findings."""
    lines = []
    actionable = findings[findings["level"] != "green"]
    for (level, check), rows in actionable.groupby(["level", "check"], sort=False):
        scope = format_count(rows["participant"].nunique(), "participant")
        scope = "the whole trial" if rows["participant"].isna().any() else scope
        # Comparing lengths first orders day numbers numerically, as well as ISO dates.
        first_date = min(rows["first_date"], key=lambda date: (len(date), date))
        lines.append(f"{level.capitalize()}: {check}, for {scope}, first on {first_date}.")
    return lines


@use_plot_style()
def _plot_daily_counts(daily_counts: pd.DataFrame, origin: str) -> Figure:
    figure = create_figure(3.2)
    panels = {
        "Participants": [("participants", "With a row", GREY), ("randomised", "Randomised", BLUE)],
        "Decisions": [("available", "Available", GREY), ("fallbacks", "Fell back", VERMILION)],
    }
    for axes, (y_label, series) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for column, label, colour in series:
            edges = [day - 0.5 for day in range(len(daily_counts) + 1)]
            axes.stairs(daily_counts[column], edges, fill=True, color=colour, label=label)
        ticks = sorted({0, len(daily_counts) // 2, len(daily_counts) - 1})
        axes.set_xticks(ticks, daily_counts["date"].iloc[ticks].str.removesuffix(" of the trial"))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(ylabel=y_label)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return add_corner_label(figure, format_origin_label(origin))


def build_monitor_page(
    findings: pd.DataFrame, daily_counts: pd.DataFrame, notes: Sequence[str], study: Study
) -> Page:
    """Build the monitoring report: a summary, and a table of findings per severity level."""
    figure_block = FigureBlock(
        _plot_daily_counts(daily_counts, study.origin), "Each day's participants and decisions."
    )
    headline = format_headline(findings, daily_counts)
    sections = [Section("Summary", [headline, summarise_findings(findings) or None, figure_block])]
    for level, rows in findings.groupby("level", sort=False):
        table = rows[list(_COLUMN_HEADINGS)].fillna({"participant": "the trial"})
        table = table.rename(columns=_COLUMN_HEADINGS)
        table_block = build_truncated_table(table, _MAX_TABLE_ROWS, "findings.csv")
        sections.append(Section(level.capitalize(), [_LEVEL_DESCRIPTIONS[level], table_block]))
    return Page(
        f"{study.name}: is it running as planned?",
        sections,
        subtitle="This page compares no outcomes between actions, so it keeps the trial blind.",
        warnings=[*describe_origin(study.origin), *notes],
        is_private=not study.synthetic,
    )

"""Figures of forecasts over time: a participant's, and a pooled algorithm's in probe states."""

from math import ceil

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jitaikit.reports.audit.text import format_p_value_pair
from jitaikit.reports.audit.view import AuditView
from jitaikit.reports.formatting import format_p_value
from jitaikit.reports.panels import (
    add_legend,
    create_panel_grid,
    draw_histogram,
    draw_placeholder,
    set_count_axis,
)
from jitaikit.reports.style import BLUE, GREY, NEAR_BLACK, ORANGE, VERMILION, truncate_label
from jitaikit.utils.arrays import Array

# A panel with more points is rasterised, to keep vector files small.
_MAX_VECTOR_POINTS = 600
_PROBES_PER_ROW, _PROBES_PER_FIGURE = 4, 16
_STYLE_BY_GROUP = {False: (BLUE, "o"), True: (ORANGE, "^")}


def draw_score_histogram(axes: Axes, view: AuditView, counts: Array, colour: str) -> None:
    """Draw `counts`, one per bin of `view.score_bin_edges`, and the cut-offs at 0.5 ± delta."""
    edges, delta = view.score_bin_edges, view.record.study.audit.delta
    draw_histogram(axes, edges, counts, colour)
    for cutoff in (0.5 - delta, 0.5 + delta):
        axes.axvline(cutoff, color=NEAR_BLACK, linewidth=1, linestyle="--")
    ticks = edges[0], 0.5, edges[-1]
    axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
    set_count_axis(axes, counts.max())


def _compute_y_limits(values: Array) -> tuple[float, float]:
    """Compute padded axis limits that include 0, the forecast that favours neither action."""
    finite = values[np.isfinite(values)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    margin = 0.05 * (high - low) or 1
    return low - margin, high + margin


def _configure_forecast_axes(
    axes: Axes, y_limits: tuple[float, float], x_limits: tuple[float, float]
) -> None:
    axes.axhline(0, color=NEAR_BLACK, linewidth=0.7)
    axes.set(xlim=x_limits, ylim=y_limits)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))


def _draw_participant(view: AuditView, question: str, participant_index: int, row: Array) -> None:
    forecasts, group_masks = view.get_trajectories(question, participant_index)
    y_limits = _compute_y_limits(forecasts)
    _, day_count, slot_count = forecasts.shape
    time = np.arange(day_count * slot_count).reshape(day_count, slot_count) / slot_count + 1
    for run, (forecast, axes) in enumerate(zip(forecasts, row, strict=False)):
        is_finite = np.isfinite(forecast)
        marker_size = np.clip(42 / np.sqrt(is_finite.sum() + 1), 1.2, 3.2)
        for group, (colour, marker) in _STYLE_BY_GROUP.items():
            mask = is_finite & (group_masks[run] == group)
            axes.plot(
                time[mask],
                forecast[mask],
                marker,
                color=colour,
                markersize=marker_size * (1.25 if group else 1),
                markeredgewidth=0,
                rasterized=bool(is_finite.sum() > _MAX_VECTOR_POINTS),
            )
        _configure_forecast_axes(axes, y_limits, (0, day_count + 1))
        axes.set_title(f"Re-run {run}" if run else "The trial")
    participant_id = truncate_label(view.record.participants[participant_index], 40)
    row[0].annotate(
        f"{view.question_titles[question]}: participant {participant_id}",
        (0, 1),
        (0, 20),
        xycoords="axes fraction",
        textcoords="offset points",
        fontweight="bold",
    )
    result, axes = view.participants_by_question[question].loc[participant_index], row[-1]
    if np.isnan(result["score"]):
        draw_placeholder(axes, "No good days")
        return
    draw_score_histogram(axes, view, view.compute_null_histogram(question, participant_index), GREY)
    axes.axvline(result["score"], color=VERMILION, linewidth=2)
    suffix = "" if np.isnan(result["p_value"]) else f", p = {format_p_value(result['p_value'])}"
    suffix = suffix if result["eligible"] else ", left out"
    axes.set_title(f"Score {view.format_score(result['score'])}{suffix}")


def plot_forecasts(view: AuditView, rows: list[tuple[str, int]]) -> Figure:
    """Plot one row of panels for each (question, participant index) in `rows`.

    A row shows the forecasts in the trial and in the example re-runs, then the null scores.
    """
    forecasts, _ = view.get_trajectories(*rows[0])
    column_count = len(forecasts) + 1
    figure, grid = create_panel_grid(
        len(rows), column_count, "", "Forecast advantage", panel_height=1.15, title_height=0.45
    )
    for (question, participant_index), row in zip(rows, grid, strict=True):
        _draw_participant(view, question, participant_index, row)
    for axes in grid[-1]:
        axes.set_xlabel("Score" if axes is grid[-1, -1] else "Day in the study")
    labels = {False: "A decision"}
    if any(view.record.questions[question].group_mask is not None for question, _ in rows):
        labels = {True: "Feature is 1, or above its cut", False: "Any other decision"}
    handles = [
        Line2D(
            [],
            [],
            color=_STYLE_BY_GROUP[group][0],
            marker=_STYLE_BY_GROUP[group][1],
            linestyle="",
            label=label,
        )
        for group, label in labels.items()
    ]
    score_handle = Line2D([], [], color=VERMILION, linewidth=2, label="Score in the trial")
    add_legend(figure, [*handles, score_handle, Patch(color=GREY, label="Scores in the re-runs")])
    return figure


def group_probes(view: AuditView) -> list[range]:
    """Split the probe indices into one range per figure."""
    indices = range(0 if view.probes is None else len(view.probes))
    return [indices[start : start + _PROBES_PER_FIGURE] for start in indices[::_PROBES_PER_FIGURE]]


def plot_probes(view: AuditView, probe_indices: range) -> Figure:
    """Plot each probe state's forecast by day, with the pointwise 95% band of its re-runs."""
    draws, table, record = view.record.probes, view.probes, view.record
    assert draws is not None and table is not None
    # A feature with a single level does not distinguish panels, so titles omit it.
    varying_features = [
        (feature_index, truncate_label(name, 18))
        for feature_index, (name, levels) in enumerate(record.study.audit.probes.items())
        if len(levels) > 1
    ]
    column_count = min(len(probe_indices), _PROBES_PER_ROW)
    figure, grid = create_panel_grid(
        ceil(len(probe_indices) / column_count),
        column_count,
        "Day of the trial" + (f" (day 1 is {record.first_date})" if record.first_date else ""),
        "Forecast advantage",
        panel_height=1.0,
        title_height=0.22 + 0.125 * len(varying_features),
    )
    days = np.arange(1, draws.path.shape[1] + 1)
    y_limits = _compute_y_limits(np.append(draws.null_band, draws.path))
    for probe_index, axes in zip(probe_indices, grid.flat, strict=False):
        low, median, high = draws.null_band[probe_index]
        axes.fill_between(days, low, high, color=GREY, alpha=0.6, linewidth=0)
        axes.plot(days, median, color=NEAR_BLACK, linewidth=0.8, linestyle=":")
        axes.plot(days, draws.path[probe_index], color=VERMILION, linewidth=1.6)
        _configure_forecast_axes(axes, y_limits, (0, len(days) + 1))
        lines = [
            f"{name} = {draws.states[probe_index, feature_index]:g}"
            for feature_index, name in varying_features
        ]
        axes.set_title(
            "\n".join([*lines, format_p_value_pair(table.iloc[probe_index])]), fontsize=8
        )
    for axes in grid.flat[len(probe_indices) :]:
        axes.remove()
    handles = [
        Line2D([], [], color=VERMILION, linewidth=1.6, label="The trial"),
        Patch(color=GREY, alpha=0.6, label="95% of re-runs with no advantage there"),
        Line2D([], [], color=NEAR_BLACK, linewidth=0.8, linestyle=":", label="Their median"),
    ]
    add_legend(figure, handles)
    return figure

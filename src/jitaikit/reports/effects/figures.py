"""The figures of a causal excursion effect analysis."""

from math import ceil

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from jitaikit.reports.effects.text import EffectsView
from jitaikit.reports.formatting import format_origin_label
from jitaikit.reports.style import (
    BLUE,
    COLOURS,
    GREY,
    MARKERS,
    NEAR_BLACK,
    add_corner_label,
    create_figure,
    truncate_label,
    use_plot_style,
)

_MAX_MODERATOR_PANELS = 12


@use_plot_style()
def plot_effects(view: EffectsView, subgroups: pd.DataFrame) -> dict[str, Figure]:
    """Plot the subgroup effects and the randomisation probabilities.

    The keys are "time", "moderators" and "probabilities". A figure is omitted if it has no
    subgroups, or if the probabilities are constant.
    """
    groups = {str(name): rows for name, rows in subgroups.groupby("by", sort=False)}
    names_by_figure = {
        "time": [name for name in groups if name in ("day", "slot")],
        "moderators": [name for name in groups if name not in ("day", "slot")][
            :_MAX_MODERATOR_PANELS
        ],
    }
    figures = {
        figure_name: _plot_subgroups(view, {name: groups[name] for name in names})
        for figure_name, names in names_by_figure.items()
        if names
    }
    if np.ptp(view.probabilities):
        figures["probabilities"] = _plot_probabilities(view)
    label = format_origin_label(view.study.origin)
    return {name: add_corner_label(figure, label) for name, figure in figures.items()}


def _plot_subgroups(view: EffectsView, groups: dict[str, pd.DataFrame]) -> Figure:
    column_count = min(len(groups), 2)
    row_count = ceil(len(groups) / column_count)
    figure = create_figure(2.9 * row_count, is_narrow=column_count == 1)
    first_axes = None
    for index, (name, rows) in enumerate(groups.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1, sharey=first_axes)
        first_axes = first_axes or axes
        _draw_intervals(axes, view, rows)
        axes.set_xlabel(
            {"day": "Days in the study", "slot": "Slot"}.get(name, truncate_label(name))
        )
        if index % column_count == 0:
            scale = "Ratio" if view.is_ratio else "Difference"
            contrast = (
                f"to {truncate_label(view.log.arms[0], 20)}"
                if view.log.is_multi_arm
                else "treated to untreated"
            )
            axes.set_ylabel(f"{scale}, {contrast}\n{truncate_label(view.outcome_text, 34)}")
    if view.log.is_multi_arm and first_axes:
        handles = first_axes.get_legend_handles_labels()[0]
        figure.legend(
            handles, map(truncate_label, view.log.arms[1:]), loc="outside upper center", ncols=6
        )
    if view.is_ratio and first_axes:
        low, high = first_axes.get_ylim()
        is_wide = high > 4 * low
        first_axes.yaxis.set_major_locator(
            LogLocator(subs=(1, 2, 5)) if is_wide else MaxNLocator(6, steps=[1, 2, 5])
        )
        first_axes.yaxis.set_major_formatter(FuncFormatter(lambda ratio, _: f"{ratio:g}"))
        first_axes.yaxis.set_minor_locator(NullLocator())
    return figure


def _draw_intervals(axes: Axes, view: EffectsView, rows: pd.DataFrame) -> None:
    """Draw estimates and confidence intervals. `rows` is ordered by level, then by active arm."""
    columns = ["ratio", "ratio_low", "ratio_high"] if view.is_ratio else ["estimate", "low", "high"]
    levels, active_count = rows["level"].unique(), len(view.marginal_effects)
    ticks = np.arange(len(levels))
    axes.axhline(float(view.is_ratio), color=NEAR_BLACK, linewidth=0.7)
    if active_count == 1:
        marginal_limits = view.marginal_effects[columns[1:]].iloc[0]
        axes.axhspan(*marginal_limits, color=GREY, alpha=0.35, linewidth=0)
    for arm, marginal_effect in enumerate(view.marginal_effects[columns[0]]):
        estimates, low, high = rows[columns].to_numpy(float)[arm::active_count].T
        if view.is_ratio:
            axes.set_yscale("log")
            low, high = low.clip(0.01), high.clip(max=100)
        colour = COLOURS[arm % len(COLOURS)]
        x = ticks + 0.5 * (arm - (active_count - 1) / 2) / active_count
        line_colour = colour if active_count > 1 else NEAR_BLACK
        axes.axhline(marginal_effect, color=line_colour, linewidth=0.9, linestyle="--")
        axes.vlines(x, low, high, color=colour, linewidth=1.6)
        axes.plot(x, estimates, MARKERS[arm % len(MARKERS)], color=colour, label=f"arm {arm}")
    labels = [level.replace(" to ", " to\n") for level in levels]
    axes.set_xticks(ticks, labels)
    axes.set_xlim(-0.6, len(levels) - 0.4)


def _plot_probabilities(view: EffectsView) -> Figure:
    figure = create_figure(2.6)
    histogram_axes, day_axes = figure.subplots(1, 2)
    label = f"Probability {view.probability_label}"
    histogram_axes.hist(view.probabilities, np.linspace(-0.0125, 1.0125, 42), color=BLUE)
    histogram_axes.set(xlabel=label, ylabel="Decisions", xlim=(-0.02, 1.02))
    by_day = pd.Series(view.probabilities).groupby(view.randomised_decisions.day)
    mean, low, high = by_day.mean(), by_day.quantile(0.1), by_day.quantile(0.9)
    day_axes.fill_between(mean.index, low, high, color=GREY, alpha=0.6, linewidth=0)
    day_axes.plot(mean, color=NEAR_BLACK, linewidth=1.3, marker="o" if len(mean) == 1 else "")
    day_axes.set(xlabel="Day in the study", ylabel=label, ylim=(0, 1))
    day_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure

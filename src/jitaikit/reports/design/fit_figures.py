"""Figures of a fitted testbed: its coefficients, and simulated data against the log."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jitaikit.causal.testbed import Testbed
from jitaikit.core.model.terms import parse_term
from jitaikit.reports.style import (
    BLUE,
    GREY,
    NEAR_BLACK,
    create_figure,
    truncate_label,
    use_plot_style,
)

MAX_PLOTTED_TERMS = 60
EFFECTS_FIGURE_NAME = "action's effects"


@use_plot_style()
def plot_fit(
    testbed: Testbed, population: pd.DataFrame, coefficients: pd.DataFrame, checks: pd.DataFrame
) -> dict[str, Figure]:
    """Plot the action's effects, if it has any, and the goodness-of-fit checks of each variable."""
    action_mask = [
        any(map(testbed.graph.is_action, parse_term(term))) for term in population["term"]
    ]
    effects = population[action_mask].sort_values("variable", kind="stable")
    figures = (
        {EFFECTS_FIGURE_NAME: _plot_effects(effects, coefficients)} if any(action_mask) else {}
    )
    for name, rows in checks.groupby("variable", sort=False):
        figures[str(name)] = _plot_checks(str(name), rows)
    return figures


def _plot_checks(name: str, checks: pd.DataFrame) -> Figure:
    """Plot simulated against logged statistics. `checks` has the rows of the variable `name`."""
    figure = create_figure(4.8)
    (day_axes, histogram_axes), (participant_axes, lag_axes) = figure.subplots(2, 2)
    name = truncate_label(name)

    def select_rows(statistic: str) -> pd.DataFrame:
        return checks[checks["statistic"] == statistic]

    _draw_series(day_axes, select_rows("mean by day"))
    day_axes.set(title=f"Mean of {name} by day", xlabel="Day in the study")
    bins = select_rows("share of values")
    bar_width = 0.85 * bins["at"].diff().mean()
    histogram_axes.bar(bins["at"], bins["simulated"], bar_width, color=BLUE, alpha=0.4)
    histogram_axes.plot(bins["at"], bins["real"], "o", color=NEAR_BLACK, markersize=3.5)
    histogram_axes.set(
        title="Share of values", xlabel=f"{name} (the end bars hold all beyond the log's range)"
    )
    means = select_rows("participant's mean").sort_values("real")
    ranks = range(1, len(means) + 1)
    participant_axes.vlines(ranks, means["low"], means["high"], color=BLUE, alpha=0.4, linewidth=3)
    participant_axes.plot(ranks, means["real"], "o", color=NEAR_BLACK, markersize=3.5)
    participant_axes.set(
        title="Each participant's mean", xlabel="Participants, in order of their logged mean"
    )
    _draw_series(lag_axes, select_rows("autocorrelation"))
    lag_axes.axhline(0, color=GREY, linewidth=0.8, zorder=0)
    lag_axes.set(title="Autocorrelation within participants", xlabel="Days apart")
    for axes in (day_axes, participant_axes, lag_axes):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*day_axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _draw_series(axes: Axes, rows: pd.DataFrame) -> None:
    axes.plot(rows["at"], rows["real"], color=NEAR_BLACK, linewidth=1.1, label="Log", zorder=3)
    axes.plot(rows["at"], rows["simulated"], color=BLUE, label="Simulated: mean")
    axes.fill_between(
        rows["at"],
        rows["low"],
        rows["high"],
        color=BLUE,
        alpha=0.25,
        lw=0,
        label="Simulated: 95% of re-runs",
    )


def _plot_effects(population: pd.DataFrame, coefficients: pd.DataFrame) -> Figure:
    """Plot the population mean and the participants' coefficients of the terms in `population`."""
    terms = population.head(MAX_PLOTTED_TERMS).reset_index(drop=True).reset_index(names="row")
    participant_terms = terms.merge(coefficients, on=["variable", "slot", "term"])
    figure = create_figure(1.2 + 0.26 * len(terms))
    axes = figure.subplots()
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.plot(
        participant_terms["standardised"],
        participant_terms["row"] + 0.25,
        "|",
        color=BLUE,
        alpha=0.7,
        label="Participants",
        rasterized=len(participant_terms) > 5000,
    )
    axes.errorbar(
        terms["mean"], terms["row"], xerr=2 * terms["se"], fmt="o", color=NEAR_BLACK,
        markersize=3.5, linewidth=1, label="Population mean ± 2 standard errors",
    )  # fmt: skip
    labels = [
        f"{truncate_label(term, 44)} → {truncate_label(name)}{f'[{slot}]' if slot else ''}"
        for name, slot, term in terms[["variable", "slot", "term"]].itertuples(index=False)
    ]
    axes.set_yticks(terms["row"], labels)
    axes.set(ylim=(len(terms) - 0.3, -0.7), xlabel="Standardised coefficient")
    figure.legend(loc="outside lower center", ncols=2)
    return figure

"""An audit's figures: those of Ghosh et al. (2024), and the test statistic's null distribution."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jitaikit.analysis.audit.inference import SIDES
from jitaikit.reports.audit.forecast_figures import (
    draw_score_histogram,
    group_probes,
    plot_forecasts,
    plot_probes,
)
from jitaikit.reports.audit.logged_figures import plot_probabilities, plot_test_statistics
from jitaikit.reports.audit.stability_figure import plot_stability
from jitaikit.reports.audit.text import format_figure_label, format_side
from jitaikit.reports.audit.view import AuditView
from jitaikit.reports.formatting import format_p_value
from jitaikit.reports.panels import (
    add_legend,
    create_panel_grid,
    draw_histogram,
    draw_placeholder,
    set_count_axis,
)
from jitaikit.reports.style import (
    BLUE,
    DARK_GREY,
    GREY,
    NEAR_BLACK,
    SKY_BLUE,
    VERMILION,
    add_corner_label,
    use_plot_style,
)
from jitaikit.stats.p_values import TIE_TOLERANCE
from jitaikit.utils.arrays import Array

_MAX_BINS = 36


def _add_null_legend(figure: Figure, show_tail: bool) -> None:
    handles = [
        Line2D([], [], color=VERMILION, linewidth=2, label="The trial"),
        Patch(color=GREY, label="Re-runs without the effect"),
    ]
    if show_tail:
        handles.append(Patch(color=DARK_GREY, label="Re-runs at least as extreme as the trial"))
    add_legend(figure, handles)


def _draw_null_distribution(
    axes: Axes, values: Array, edges: Array, show_tail: bool = True
) -> None:
    """Draw a histogram of the null draws `values[1:]`, and mark the observed `values[0]`."""
    observed, null = values[0], values[1:]
    counts = np.histogram(null, edges)[0]
    draw_histogram(axes, edges, counts, GREY)
    if show_tail:
        tail_counts = np.histogram(null[null >= observed - TIE_TOLERANCE], edges)[0]
        draw_histogram(axes, edges, tail_counts, DARK_GREY)
    axes.axvline(observed, color=VERMILION, linewidth=2)
    set_count_axis(axes, int(counts.max()))


def _iter_eligible_panels(
    view: AuditView, questions: list[str], row: Array
) -> Iterator[tuple[str, Axes]]:
    """Title each panel of `row`, and yield those whose question has an eligible participant."""
    for question, axes in zip(questions, row, strict=True):
        axes.set_title(view.question_titles[question])
        if view.question_results[question].is_eligible.any():
            yield question, axes
        else:
            draw_placeholder(axes, "Nobody is eligible")


def _plot_verdicts(view: AuditView, questions: list[str]) -> Figure:
    statistic = view.trial_by_side.loc[(questions[0], "any"), "statistic"]
    figure, grid = create_panel_grid(
        1, len(questions), statistic[0].upper() + statistic[1:], "Re-runs"
    )
    for question, axes in _iter_eligible_panels(view, questions, grid[0]):
        values = view.question_results[question].compute_statistic(view.record.options.verdict)
        edges = np.linspace(values.min(initial=0), values.max(initial=1) + TIE_TOLERANCE, _MAX_BINS)
        _draw_null_distribution(axes, values, edges)
        axes.set_title(view.format_verdict_title(question))
    _add_null_legend(figure, show_tail=True)
    return figure


def _plot_counts(view: AuditView, questions: list[str]) -> Figure:
    label, has_p_values = "Participants who look personalised", view.record.is_resampling_test
    figure, grid = create_panel_grid(
        len(SIDES), len(questions), label, panel_height=0.95, left_margin=0.85
    )
    for side, row in zip(SIDES, grid, strict=True):
        row[0].set_ylabel(format_side(side, view.record.study.audit.delta) + "\nRe-runs")
        for question, axes in _iter_eligible_panels(view, questions, row):
            values = view.question_results[question].count_interesting(side)
            width = np.ptp(values) // _MAX_BINS + 1
            edges = np.arange(values.min(), values.max() + width + 1, width) - 0.5
            _draw_null_distribution(axes, values, edges, has_p_values)
            axes.set_xlim(max(edges[0] - width, -0.9 * width), edges[-1] + width)
            trial_row = view.trial_by_side.loc[question, side]
            subtitle = f"{values[0]} of {trial_row['eligible']}"
            subtitle += f", p = {format_p_value(trial_row['p_value'])}" if has_p_values else ""
            axes.set_title(f"{view.question_titles[question]}\n{subtitle}")
    _add_null_legend(figure, has_p_values)
    return figure


def _create_histogram_row(questions: list[str], x_label: str) -> tuple[Figure, Array]:
    figure, grid = create_panel_grid(1, len(questions), x_label, "Participants", title_height=0.25)
    return figure, grid[0]


def _create_line_handle(label: str, **style: Any) -> Line2D:
    return Line2D([], [], color=NEAR_BLACK, linewidth=1, label=label, **style)


def _plot_scores(view: AuditView, questions: list[str]) -> Figure:
    figure, row = _create_histogram_row(questions, "Score")
    for question, axes in _iter_eligible_panels(view, questions, row):
        result = view.question_results[question]
        observed = view.compute_score_histogram(result.draws.observed.score[result.is_eligible])
        null = view.compute_null_histogram(question)
        expected = null / view.record.options.resamples
        draw_score_histogram(axes, view, observed, SKY_BLUE)
        axes.step(
            view.score_bin_edges,
            [*expected, expected[-1]],
            where="post",
            color=NEAR_BLACK,
            linewidth=1,
        )
        set_count_axis(axes, max(observed.max(), expected.max()))
    handles = [
        Patch(color=SKY_BLUE, label="The trial"),
        _create_line_handle("Average re-run without the effect"),
        _create_line_handle("Cut-offs", linestyle="--"),
    ]
    add_legend(figure, handles)
    return figure


def _draw_fraction_histogram(axes: Axes, fractions: Array, bin_count: int, colour: str) -> Array:
    """Draw a histogram on [0, 1] and return its counts. A value on an edge is in the upper bin."""
    edges = np.linspace(0, 1, bin_count + 1)
    counts = np.histogram(np.minimum(fractions + TIE_TOLERANCE, 1), edges)[0]
    draw_histogram(axes, edges, counts, colour)
    axes.set_xticks([0, 0.5, 1], ["0", "0.5", "1"])
    return counts


def _plot_fractions(view: AuditView, questions: list[str]) -> Figure:
    label = "Fraction of a participant's re-runs with a score at least as far from 0.5"
    figure, row = _create_histogram_row(questions, label)
    for question, axes in _iter_eligible_panels(view, questions, row):
        fractions = view.participants_by_question[question]["fraction"].dropna().to_numpy()
        counts = _draw_fraction_histogram(axes, fractions, 10, SKY_BLUE)
        axes.axhline(counts.mean(), color=NEAR_BLACK, linewidth=1)
        set_count_axis(axes, int(counts.max()))
    add_legend(
        figure, [Patch(color=SKY_BLUE, label="The trial"), _create_line_handle("An even spread")]
    )
    return figure


def _plot_good_days(view: AuditView, questions: list[str]) -> Figure:
    figure, row = _create_histogram_row(questions, "Share of a participant's days that are good")
    for question, axes in zip(questions, row, strict=True):
        result = view.question_results[question]
        total_counts = _draw_fraction_histogram(axes, result.good_day_fraction, 20, GREY)
        _draw_fraction_histogram(axes, result.good_day_fraction[result.is_eligible], 20, BLUE)
        axes.axvline(1 - result.gamma, color=NEAR_BLACK, linewidth=1, linestyle="--")
        axes.set_title(view.question_titles[question])
        set_count_axis(axes, total_counts.max())
    handles = [Patch(color=BLUE, label="Eligible"), Patch(color=GREY, label="Left out")]
    add_legend(figure, [*handles, _create_line_handle("Share needed", linestyle="--")])
    return figure


def _plot_extreme_participants(view: AuditView, questions: list[str]) -> Figure:
    return plot_forecasts(
        view, [(question, view.find_most_extreme_participant(question)) for question in questions]
    )


type _PlotFunctions = dict[str, Callable[[AuditView, list[str]], Figure]]
_RESAMPLING_PLOTS: _PlotFunctions = {
    "verdicts": _plot_verdicts,
    "counts": _plot_counts,
    "scores": _plot_scores,
    "fractions": _plot_fractions,
    "good-days": _plot_good_days,
    "stability": plot_stability,
    "forecasts": _plot_extreme_participants,
}
_P_VALUE_KINDS = "verdicts", "fractions", "stability"
_LOGGED_PLOTS: _PlotFunctions = {
    "verdicts": plot_test_statistics,
    "probabilities": plot_probabilities,
}


class FigureSpec(NamedTuple):
    """A picklable specification of one figure, from which any process can build it.

    Attributes
    ----------
    plot_function : callable
        Takes the view and `panel_keys`, and returns the figure.
    panel_keys : sequence
        Question names, or probe indices.
    label : str
        Text of the corner label.
    """

    plot_function: Callable[[AuditView, Any], Figure]
    panel_keys: Sequence[object]
    label: str

    @use_plot_style()
    def build_figure(self, view: AuditView) -> Figure:
        return add_corner_label(self.plot_function(view, self.panel_keys), self.label)


def build_figure_specs(view: AuditView) -> dict[str, FigureSpec]:
    """Build the specifications of an audit's figures, keyed by kind.

    A figure too large for a page continues under "<kind>-2", "<kind>-3" and so on.
    """
    record = view.record
    logged_plots = _LOGGED_PLOTS if record.logged_test_results else {}
    if record.is_resampling_test:
        resampling_plots = _RESAMPLING_PLOTS
    elif record.questions:
        resampling_plots = {
            kind: plot for kind, plot in _RESAMPLING_PLOTS.items() if kind not in _P_VALUE_KINDS
        }
    else:
        resampling_plots = {}
    plots: dict[str, Any] = logged_plots | resampling_plots | {"probes": plot_probes}
    return {
        f"{kind}-{part}" if part > 1 else kind: FigureSpec(
            plot, panel_keys, format_figure_label(record, kind not in logged_plots)
        )
        for kind, plot in plots.items()
        for part, panel_keys in enumerate(
            group_probes(view) if kind == "probes" else view.question_groups, 1
        )
    }


@use_plot_style()
def plot_participant(view: AuditView, participant_index: int, questions: list[str]) -> Figure:
    """Plot one participant's forecasts and null scores, with one row per question."""
    figure = plot_forecasts(view, [(question, participant_index) for question in questions])
    return add_corner_label(figure, format_figure_label(view.record))

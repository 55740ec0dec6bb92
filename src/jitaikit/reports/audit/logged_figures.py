"""Figures for the test from the logged probabilities."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
lazy from scipy.optimize import brentq

from jitaikit.reports.audit.view import AuditView
from jitaikit.reports.panels import add_legend, create_panel_grid, draw_placeholder
from jitaikit.reports.style import BLUE, GREY, NEAR_BLACK, ORANGE, VERMILION
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.utils.arrays import Array, Mask


def plot_test_statistics(view: AuditView, questions: list[str]) -> Figure:
    """Plot each question's shift and lean z-scores against their acceptance regions."""
    results = view.record.logged_test_results or {}
    figure, grid = create_panel_grid(
        1, len(questions), "Evidence, in standard errors", panel_height=0.8
    )
    x_limit = 1.15 * np.nanmax(
        [
            3,
            *(
                abs(z)
                for result in results.values()
                for z in (result.shift, result.pattern_z_score)
            ),
        ]
    )
    for question, axes in zip(questions, grid[0], strict=True):
        result = results[question]
        axes.set_title(view.question_titles[question])
        if np.isnan(result.p_value):
            draw_placeholder(axes, "No verdict")
            continue
        critical_value = brentq(
            lambda z, result=result: result.compute_tail_probability(z) - SIGNIFICANCE_LEVEL, 0, 10
        )
        for row, z, low in (
            (1, result.shift, -critical_value),
            (0, result.pattern_z_score, -x_limit),
        ):
            if not np.isnan(z):
                axes.barh(row, critical_value - low, 0.6, low, color=GREY)
                axes.plot(z, row, "o", color=VERMILION)
        axes.axvline(0, color=NEAR_BLACK, linewidth=0.7)
        axes.set(xlim=(-x_limit, x_limit), ylim=(-0.6, 1.6))
        axes.set_yticks([1, 0], ["Shift", "Lean"] if axes is grid[0, 0] else ["", ""])
        axes.set_title(view.format_verdict_title(question))
    trial_handle = Line2D([], [], color=VERMILION, marker="o", linestyle="", label="The trial")
    add_legend(
        figure, [trial_handle, Patch(color=GREY, label=f"Unadjusted p above {SIGNIFICANCE_LEVEL}")]
    )
    return figure


def _compute_masked_mean(values: Array, mask: Mask, axis: int | tuple[int, ...]) -> Array:
    """Average `values` over `axis` where `mask` is True; NaN where it selects nothing."""
    count = mask.sum(axis=axis)
    return np.where(mask, values, 0).sum(axis=axis) / np.where(count, count, np.nan)


def plot_probabilities(view: AuditView, questions: list[str]) -> Figure:
    """Plot the mean logged treatment probability by participant day, one panel per question.

    A feature question has one line for each value of its indicator z. Any other has the overall
    mean, and a band from the 10th to the 90th percentile of the participants' means.
    """
    probability, groups = view.record.probability, view.record.groups
    assert probability is not None
    figure, grid = create_panel_grid(
        1, len(questions), "Day in the study", "Probability of treating", title_height=0.25
    )
    for question, axes in zip(questions, grid[0], strict=True):
        arm_probability = view.record.select_arm(probability, question)
        is_observed, days = ~np.isnan(arm_probability), np.arange(1, len(arm_probability) + 1)
        if question in groups:
            for group, colour, line_style in (1, ORANGE, "-"), (0, BLUE, "--"):
                group_mask = is_observed & (groups[question] == group)
                mean = _compute_masked_mean(arm_probability, group_mask, (1, 2))
                axes.plot(days, mean, line_style, color=colour, linewidth=1.3)
        else:
            participant_means = _compute_masked_mean(arm_probability, is_observed, 1)
            low, high = pd.DataFrame(participant_means).quantile([0.1, 0.9], axis=1).to_numpy()
            axes.fill_between(days, low, high, color=GREY, alpha=0.6, linewidth=0)
            mean = _compute_masked_mean(arm_probability, is_observed, (1, 2))
            axes.plot(days, mean, color=NEAR_BLACK, linewidth=1.3)
        axes.set(title=view.question_titles[question], xlim=(0, len(days) + 1), ylim=(0, 1))
        axes.set_yticks([0, 0.5, 1], ["0", "0.5", "1"])
    handles: list[Artist] = []
    if any(question not in groups for question in questions):
        handles += [
            Line2D([], [], color=NEAR_BLACK, label="Mean"),
            Patch(color=GREY, label="80% of people"),
        ]
    if any(question in groups for question in questions):
        handles += [
            Line2D([], [], color=ORANGE, label="Feature is 1, or above its cut"),
            Line2D([], [], color=BLUE, linestyle="--", label="Otherwise"),
        ]
    add_legend(figure, handles)
    return figure

"""The participant tables, and the quantised data from which viewer.js draws a participant."""

import base64
from math import ceil
from typing import Any

import numpy as np
import pandas as pd

from jitaikit.reports.audit.text import describe_condition, format_figure_label
from jitaikit.reports.audit.view import AuditView
from jitaikit.reports.formatting import format_count, format_p_value
from jitaikit.reports.page import Block, SortableTable, render_template
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.utils.arrays import Array, Mask

# Limits that keep the page quick to load. An entry is a (participant, question) pair.
MAX_VIEWER_ENTRIES = 8_000
MAX_FORECASTS = 3_000_000
# Bits 0 to 6 of a byte hold the forecast level, with 0 for missing; bit 7 holds the indicator z.
_LEVEL_COUNT = 126


def _select_participants(view: AuditView) -> Array:
    """Select the sorted indices of as many participants as fit, by smallest p-value."""
    record = view.record
    min_p_values = np.fmin.reduce(
        [rows["p_value"].to_numpy() for rows in view.participants_by_question.values()]
    )
    max_count = MAX_VIEWER_ENTRIES // len(record.questions)
    max_distances = np.fmax.reduce(
        [abs(rows["score"].to_numpy() - 0.5) for rows in view.participants_by_question.values()]
    )
    return np.sort(np.lexsort((-max_distances, min_p_values))[:max_count])


def _encode_trajectories(forecast: Array, group_mask: Mask, stride: int) -> dict[str, Any]:
    """Quantise every `stride`-th forecast to one byte, and encode each run in base64.

    `forecast` and `group_mask` have shape (runs, days, slots).
    """
    forecast = forecast.reshape(len(forecast), -1)[:, ::stride]
    group_mask = group_mask.reshape(len(group_mask), -1)[:, ::stride]
    is_finite = np.isfinite(forecast)
    forecast = np.where(is_finite, forecast, 0.0)
    low, high = forecast.min(initial=0), forecast.max(initial=0)
    unit = float(f"{(high - low) / (_LEVEL_COUNT - 1) or 1 / _LEVEL_COUNT:.4g}")
    # The quantisation grid includes 0, so that rounding never reverses a forecast's sign.
    levels = np.rint(forecast / unit)
    min_level = int(levels.min(initial=0))
    codes = np.where(is_finite, levels - min_level + 1 + 128 * group_mask, 0).astype(np.uint8)
    runs = [base64.b64encode(run).decode() for run in codes]
    return {"unit": unit, "least": min_level, "runs": runs}


def _compute_stride(view: AuditView, participant_indices: Array) -> int:
    """Compute the stride over decision times, coprime to the slot count so every slot appears."""
    record = view.record
    run_count = sum(1 + draws.example_forecast.shape[-1] for draws in record.questions.values())
    forecast_count = run_count * record.day_counts[participant_indices].sum() * record.study.slots
    stride = max(ceil(forecast_count / MAX_FORECASTS), 1)
    while np.gcd(stride, record.study.slots) > 1:
        stride += 1
    return stride


def _describe_participant(view: AuditView, row: Any, run_count: int) -> str:
    days_text = f"{row.good_days:,} of {format_count(row.days, 'day')}"
    if not row.eligible:
        return f"Left out of this question, with {days_text} good."
    verb = "looks" if row.interesting else "does not look"
    score_text = (
        f"Score {view.format_score(row.score, 3)} with {days_text} good, which {verb} personalised."
    )
    if np.isnan(row.p_value):
        return score_text
    qualifier = " with enough good days" if run_count < view.record.options.resamples else ""
    return (
        f"{score_text} {row.fraction * run_count:,.0f} of "
        f"{format_count(run_count, 're-run')}{qualifier} scored as far from 0.5: fraction "
        f"{row.fraction:.2g}, p = {format_p_value(row.p_value)}\xa0±\xa0{row.mc_error:.1g}, "
        f"adjusted {format_p_value(row.p_adjusted)}."
    )


def _build_question_data(
    view: AuditView, question: str, participant_indices: Array, stride: int
) -> dict[str, Any]:
    is_eligible = view.question_results[question].is_eligible_by_run[:, 1:]
    return {
        "name": question,
        "state": describe_condition(question),
        "people": [
            {
                "text": _describe_participant(view, row, is_eligible[row.Index].sum()),
                "score": None if np.isnan(row.score) else round(row.score, 4),
                "null": view.compute_null_histogram(question, row.Index).tolist(),
                **_encode_trajectories(*view.get_trajectories(question, row.Index), stride),
            }
            for row in view.participants_by_question[question].loc[participant_indices].itertuples()
        ],
    }


def _build_participant_table(
    view: AuditView, questions: list[str], participant_indices: Array
) -> SortableTable:
    record = view.record
    columns = {
        ("", "Participant"): np.array(record.participants, dtype=object),
        ("", "Days"): record.day_counts,
    }
    for question in questions:
        rows = view.participants_by_question[question]
        columns[question, "Score"] = (
            rows["score"].astype(object).where(rows["eligible"], "left out")
        )
        if record.is_resampling_test:
            columns[question, "p"] = rows["p_value"]
            columns[question, "Adjusted"] = rows["p_adjusted"]
    formats: Any = {"Score": view.format_score, "p": format_p_value, "Adjusted": format_p_value}
    caption = (
        f"{format_count(len(participant_indices), 'participant')}. On a screen, a long table "
        "scrolls."
    )
    return SortableTable(pd.DataFrame(columns).loc[participant_indices], caption, formats)


def build_participant_blocks(view: AuditView) -> list[Block | None]:
    """Build the participants section: notes, the viewer, and a table per group of questions."""
    record, participant_indices = view.record, _select_participants(view)
    stride, participant_count = _compute_stride(view, participant_indices), len(record.participants)
    first_question = next(iter(record.questions))
    data = {
        "ids": [record.participants[index] for index in participant_indices],
        "days": record.day_counts[participant_indices].tolist(),
        "slots": record.study.slots,
        "step": stride,
        "delta": record.study.audit.delta,
        "edges": view.score_bin_edges.round(6).tolist(),
        "groups": [len(group) for group in view.question_groups],
        "columns": 3 if record.is_resampling_test else 1,
        "first": int(
            np.argmax(participant_indices == view.find_most_extreme_participant(first_question))
        ),
        "questions": [
            _build_question_data(view, question, participant_indices, stride)
            for question in record.questions
        ],
    }
    notes = [
        "Click a heading to sort, or a cell to open that participant's forecasts and null scores "
        "for that question."
    ]
    if record.is_resampling_test:
        notes.append(
            "Adjusted p-values hold the false discovery rate within a question; about 1 in "
            f"{1 / SIGNIFICANCE_LEVEL:.0f} unadjusted ones can fall below {SIGNIFICANCE_LEVEL} by "
            "chance."
        )
    notes.append(f"The viewer rounds each participant's forecasts to {_LEVEL_COUNT} levels.")
    if stride > 1:
        notes.append(f"To keep this page small it shows one decision time in {stride}.")
    notes.append("That does not affect any score or p-value.")
    if len(participant_indices) < participant_count:
        notes.append(
            f"Only the {len(participant_indices):,} of {participant_count:,} participants who are "
            "most extreme are listed; participants.csv has all."
        )
    return [
        " ".join(notes),
        render_template("viewer.html", data=data, label=format_figure_label(record)),
        *(
            _build_participant_table(view, group, participant_indices)
            for group in view.question_groups
        ),
    ]

"""Result tables of an audit, at the thresholds in the record's study."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from jitaikit.analysis.audit.inference import SIDES, ResamplingTestResult, is_interesting
from jitaikit.analysis.audit.logged_probabilities import LoggedTestResult
from jitaikit.analysis.audit.record import AuditRecord
from jitaikit.stats.p_values import (
    TailProbability,
    adjust_p_values_benjamini_hochberg,
    adjust_p_values_holm,
    compute_upper_tail,
)
from jitaikit.study.questions import parse_arm_index, strip_arm_suffix

# The grid of thresholds in Ghosh et al. (2024).
_DELTAS, _GAMMAS = (0.35, 0.40, 0.45), (0.65, 0.70, 0.75)
_STATISTIC_LABELS = frozendict(
    forecast="forecast departure", count="-log10 of the sides' smallest p"
)


def build_resampling_results(record: AuditRecord) -> dict[str, ResamplingTestResult]:
    """Build the resampling test of each question, by question name."""
    return {
        name: ResamplingTestResult.from_study(draws, record.day_counts, record.study)
        for name, draws in record.questions.items()
    }


def _mask_descriptive_tail(tail: TailProbability, record: AuditRecord) -> TailProbability:
    """Set every field of `tail` to NaN if the resamples are descriptive and not a valid test."""
    return tail if record.is_resampling_test else TailProbability(*(np.nan * x for x in tail))


def _build_trial_rows(result: ResamplingTestResult, record: AuditRecord) -> list[dict[str, object]]:
    """Build a row for each side's count, then any row for the resampling verdict (side "any")."""
    statistic_name, eligible_count = record.options.verdict, int(result.is_eligible.sum())
    rows = []
    for side in SIDES if record.logged_test_results else (*SIDES, "any"):
        if side == "any":
            label = _STATISTIC_LABELS[statistic_name]
            values = result.compute_statistic(statistic_name)
        else:
            label, values = "interesting participants", result.count_interesting(side)
        tail = _mask_descriptive_tail(compute_upper_tail(values[0], values[1:]), record)
        cells = {"observed": values[0], "null_mean": values[1:].mean(), **tail._asdict()}
        cells = {name: float(value) if eligible_count else np.nan for name, value in cells.items()}
        rows.append({"side": side, "statistic": label, "eligible": eligible_count, **cells})
    return rows


def _build_logged_row(result: LoggedTestResult) -> dict[str, object]:
    return {
        "side": "any",
        "statistic": "departure",
        "eligible": result.participant_count,
        "observed": result.statistic,
        **dict.fromkeys(("null_mean", *TailProbability._fields), np.nan),
        "p_value": result.p_value,
        "shift": result.shift,
        "lean": result.pattern_z_score,
        "leaning": result.probability_contrast,
        "decisions": result.decision_count,
    }


def add_arm_columns(table: pd.DataFrame, record: AuditRecord) -> pd.DataFrame:
    """Move the arm suffix of `question` to `arm` and `arm_label`, if the trial is multi-arm."""
    if len(arms := record.study.columns.arms) == 2:
        return table
    arm_indices = table["question"].map(
        {name: parse_arm_index(name, arms) for name in record.question_names}
    )
    table = table.assign(question=table["question"].map(strip_arm_suffix))
    table.insert(column_index := table.columns.get_loc("question") + 1, "arm", arm_indices)
    table.insert(column_index + 1, "arm_label", np.array(arms, object)[arm_indices])
    return table


def _add_provenance_columns(table: pd.DataFrame, record: AuditRecord) -> pd.DataFrame:
    table = table.assign(test=record.test_name)
    if record.options.as_intended:
        table = table.assign(analysis="as intended")
    return table.assign(data=record.study.origin) if record.study.origin else table


def build_trial_table(record: AuditRecord) -> pd.DataFrame:
    """Build a row for each question and side, with Holm's adjustment within each side."""
    rows, results = [], build_resampling_results(record)
    for name in record.question_names:
        question_rows = _build_trial_rows(result := results[name], record) if results else []
        if record.logged_test_results:
            question_rows.append(_build_logged_row(record.logged_test_results[name]))
        elif result.is_eligible.any():
            shift_z, spread_z = result.shift_and_spread
            question_rows[-1] |= {"shift": shift_z[0], "spread": spread_z[0]}
        rows += [{"question": name, **row} for row in question_rows]
    return _add_provenance_columns(_add_holm_column(pd.DataFrame(rows), ["side"]), record)


def _add_holm_column(table: pd.DataFrame, group_columns: list[str]) -> pd.DataFrame:
    adjusted = table.groupby(group_columns)["p_value"].transform(
        lambda p_values: adjust_p_values_holm(p_values.to_numpy())
    )
    table.insert(table.columns.get_loc("p_value") + 1, "p_adjusted", adjusted)
    return table


def _build_score_columns(result: ResamplingTestResult) -> dict[str, Any]:
    scores = result.draws.observed
    return {
        "eligible": result.is_eligible,
        "days": result.day_counts,
        "good_days": scores.good_day_counts,
        "score": np.where(scores.good_day_counts > 0, scores.score, np.nan),
        "interesting": result.is_eligible & is_interesting(scores.score, result.delta),
    }


def build_participant_table(record: AuditRecord) -> pd.DataFrame:
    """Build a row for each question and participant.

    The Benjamini-Hochberg adjustment controls the false discovery rate within each question.
    """
    tables, results = [], build_resampling_results(record)
    missing = np.full(len(record.day_counts), np.nan)
    for name in record.question_names:
        columns: dict[str, Any] = {"days": record.day_counts}
        tail = TailProbability(missing, missing, missing)
        if result := results.get(name):
            columns = _build_score_columns(result)
            tail = _mask_descriptive_tail(result.run_participant_tests(), record)
        if record.probability is not None:
            probability = record.select_arm(record.probability, name).reshape(-1, len(missing))
            columns["mean_probability"] = pd.DataFrame(probability).mean()
        tables.append(
            pd.DataFrame(
                {
                    "participant": record.participants,
                    "question": name,
                    **columns,
                    "fraction": tail.fraction,
                    "p_value": tail.p_value,
                    "p_adjusted": adjust_p_values_benjamini_hochberg(tail.p_value),
                    "mc_error": tail.mc_error,
                }
            )
        )
    return _add_provenance_columns(pd.concat(tables, ignore_index=True), record)


def build_stability_table(record: AuditRecord) -> pd.DataFrame | None:
    """Build the trial-level rows over a grid of delta and gamma that includes the study's values.

    Returns None if nothing was resampled.
    """
    if not record.questions:
        return None
    settings = record.study.audit
    grid = list(product(sorted({*_DELTAS, settings.delta}), sorted({*_GAMMAS, settings.gamma})))
    rows = [
        {"question": name, "delta": delta, "gamma": gamma, **row}
        for name, draws in record.questions.items()
        for delta, gamma in grid
        for row in _build_trial_rows(
            ResamplingTestResult(draws, record.day_counts, delta, gamma), record
        )
    ]
    table = _add_holm_column(pd.DataFrame(rows), ["side", "delta", "gamma"])
    return _add_provenance_columns(table, record)


def build_probe_table(record: AuditRecord) -> pd.DataFrame | None:
    """Build a row for each probe state, with a two-sided test of its mean forecast over days.

    Returns None if the audit has no probes.
    """
    if (probes := record.probes) is None:
        return None
    observed = probes.path.mean(axis=1)
    centre = np.column_stack([observed, probes.null_means]).mean(axis=1)
    tail = compute_upper_tail(
        np.abs(observed - centre), np.abs(probes.null_means - centre[:, None])
    )
    tail, names = _mask_descriptive_tail(tail, record), list(record.study.audit.probes)
    table = pd.DataFrame(
        {
            "probe": [
                ", ".join(f"{name} = {value:g}" for name, value in zip(names, state, strict=True))
                for state in probes.states
            ],
            "observed": observed,
            "null_mean": probes.null_means.mean(axis=1),
            "fraction": tail.fraction,
            "p_value": tail.p_value,
            "p_adjusted": adjust_p_values_holm(tail.p_value),
            "mc_error": tail.mc_error,
        }
    )
    return _add_provenance_columns(table, record)

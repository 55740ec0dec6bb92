"""Text on a replay check, and on a log's missing outcomes and incidents."""

import json
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from jitaikit.reports.formatting import format_percent, format_range
from jitaikit.study.study import Study
from jitaikit.trial.log_checks import LogSummary
from jitaikit.trial.mismatch_causes import MismatchCause
from jitaikit.trial.replay import ReplayCheck

_MAX_LISTED_INTERVALS = 5
NO_CENTRING_WARNING = (
    "The log does not give the chance that treating had. So whatever moved both that chance and "
    "the outcome, and is not in the model, will pass for an effect."
)
_SKIPPED_CHECK_MESSAGES = {
    "no algorithm": "The study declares no algorithm, so no replay check was possible.",
    "no probabilities": "No decision has both a logged probability and one from the algorithm, so "
    "no replay check was possible.",
    "no seed": "The algorithm makes random draws of its own and their seed is unknown, so no "
    "replay check was possible.",
}


def describe_replay(check: ReplayCheck) -> str:
    """Describe the result of a replay check, with its first mismatch if it has one."""
    if check.status in _SKIPPED_CHECK_MESSAGES:
        return _SKIPPED_CHECK_MESSAGES[check.status]
    errors = f"mean error {check.mean_error:.2g}, largest {check.largest_error:.2g}"
    text = f"The replay matches all {check.checked:,} logged probabilities ({errors})."
    if mismatch := check.first_mismatch:
        text = (
            f"The replay departs from the log in {check.departures:,} of {check.checked:,} "
            f"decisions ({errors}). It first departs for participant {mismatch.participant} on day "
            f"{mismatch.day}, slot {mismatch.slot}: the log has {mismatch.logged:.4f} and the "
            f"algorithm gives {mismatch.replayed:.4f}."
        )
    if check.has_derived_feature_mismatch:
        text += " It matches with the logged derived features, so check how those are declared."
    if check.unchecked_count:
        text += f" {check.unchecked_count:,} lack a probability or a feature and were not checked."
    return text


def describe_missing_outcomes(log_summary: LogSummary) -> str:
    """State the fraction of available decisions without an outcome, overall and by action."""
    if log_summary.missing_outcome_counts is None:
        return "The reward is never observed."
    missing_count, decision_count = (
        sum(log_summary.missing_outcome_counts),
        log_summary.decision_count,
    )
    action_counts = decision_count - log_summary.treated_count, log_summary.treated_count
    text = f"{format_percent(missing_count, decision_count)} of outcomes are missing"
    if not missing_count:
        return f"{text}, of {decision_count:,} available decisions."
    untreated, treated = map(
        format_percent, log_summary.missing_outcome_counts, action_counts, strict=False
    )
    return (
        f"{text} ({missing_count:,} of {decision_count:,} available decisions; {treated} of the "
        f"treated and {untreated} of the others)."
    )


def describe_incidents(log_summary: LogSummary, study: Study) -> list[str]:
    """Describe fallbacks, off-schedule policies, unlearned decisions and changes of settings."""
    counts = {
        "Fallbacks, whose probability was not the algorithm's": log_summary.fallback_count,
        "Decisions by an older or newer policy than the schedule's": log_summary.off_schedule_count,
        "Decisions that the algorithm never learned from": log_summary.unlearned_count,
    }
    return [
        *(
            f"{label}: {count:,} ({format_percent(count, log_summary.decision_count)})."
            for label, count in counts.items()
            if count
        ),
        *(
            f"From {change.start_label}: {_format_inline_toml(change.algorithm)}."
            for change in study.changes
        ),
    ]


def describe_action_mismatch(log_summary: LogSummary) -> list[str]:
    """Return a warning if the logged actions are inconsistent with the logged probabilities."""
    warning = (
        "Beware: the actions do not follow the logged probabilities: "
        f"{log_summary.action_mismatch}. The audit needs the action that was drawn, not the one "
        "delivered, and will give no verdict."
    )
    return [warning] if log_summary.action_mismatch else []


def _describe_mismatch_intervals(counts: pd.DataFrame, time_label: str) -> str:
    """List the runs of consecutive rows with mismatches. `counts` is sorted by date or day."""
    mismatch_mask = counts["departures"] > 0
    intervals = [
        f"{format_range(rows.index[0], rows.index[-1])} "
        f"({rows['departures'].sum():,} of {rows['checked'].sum():,})"
        for _, rows in counts[mismatch_mask].groupby((~mismatch_mask).cumsum())
    ]
    omitted_count = len(intervals) - _MAX_LISTED_INTERVALS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"By {time_label}: {', '.join(intervals[:_MAX_LISTED_INTERVALS])}{suffix}."


def _format_inline_toml(settings: dict[str, object]) -> str:
    """Format `settings` as the contents of a TOML inline table."""

    def format_value(value: object) -> str:
        if isinstance(value, dict):
            return f"{{ {_format_inline_toml(value)} }}"
        return json.dumps(value, default=str)

    return ", ".join(f"{name} = {format_value(value)}" for name, value in settings.items())


def _describe_causes(
    causes: Sequence[MismatchCause], mismatch_count: int, study: Study
) -> list[str]:
    """Describe each likely cause of replay mismatches, and what to add to the study file."""
    lines = []
    for cause in causes:
        subject = f"{np.sum(cause.decision_mask):,} of the departures"
        settings = _format_inline_toml(cause.settings) if cause.settings else "SETTING = VALUE"
        column_by_kind = {"fallback": study.columns.fallback, "missed update": study.columns.policy}
        if column := column_by_kind.get(cause.kind):
            lines += [f"Likely a {cause.kind} that the column {column!r} does not show: {subject}."]
        elif cause.kind == "fallback":
            lines += [
                f"Likely a fallback: {subject} have the probability {cause.probability:g}. Give "
                "the log a column that is 1 at every such decision, and add under [columns]:",
                '  fallback = "fallback"',
            ]
        elif cause.kind == "missed update":
            lines += [
                f"Likely a missed update: {subject} are what an earlier policy gives. If updates "
                "were meant to be less frequent, say so in [updates]. Otherwise give the log a "
                "column with each decision's policy version, and add under [columns]:",
                '  policy = "policy"',
            ]
        elif cause.onset:
            ((unit, onset),) = cause.onset.items()
            evidence = "replay with this added" if cause.settings else "begin there and go on. Add"
            lines += [
                f"Likely a changed setting, from {unit} {onset}: {subject} {evidence}:",
                *("  [[changes]]", f"  {unit} = {onset}", f"  algorithm = {{ {settings} }}"),
            ]
        elif cause.settings:
            lines += [f"Likely a wrong setting: {subject} replay with this in [algorithm]:"]
            lines += [f"  {settings}"]
        else:
            lines += [
                f"Likely a wrong setting: {subject} are spread through the trial. If they begin "
                "before the first update, check the priors, the allocation and the features. If "
                "after it, check the reward, the noise variance and [updates]."
            ]
    if study.audit.algorithm_seed is not None and any(not cause.settings for cause in causes):
        lines.append("If the algorithm makes draws of its own, check `algorithm_seed` too.")
    explained_count = sum(int(np.sum(cause.decision_mask)) for cause in causes)
    if unexplained_count := mismatch_count - explained_count:
        lines.append(f"No likely cause was found for {unexplained_count:,} of the departures.")
    return lines


def format_replay_summary(
    check: ReplayCheck,
    log_summary: LogSummary,
    study: Study,
    causes: Sequence[MismatchCause],
    mismatch_counts: Mapping[str, pd.DataFrame],
    can_resample: bool,
) -> str:
    """Format the text summary of a replay.

    `mismatch_counts` maps "date" or "day" to a table with that index and the columns "checked" and
    "departures". `can_resample` is whether the audit can still test the log by resampling.
    """
    lines = [
        describe_replay(check),
        *describe_action_mismatch(log_summary),
        describe_missing_outcomes(log_summary),
        *describe_incidents(log_summary, study),
    ]
    if check.departures:
        time_labels = {"date": "date", "day": "participant's day"}
        lines += [""] + [
            _describe_mismatch_intervals(mismatch_counts[column], label)
            for column, label in time_labels.items()
            if column in mismatch_counts
        ]
        lines += ["", *_describe_causes(causes, check.departures, study), ""]
        lines.append(
            "They are few, so the audit will treat them as fallbacks."
            if can_resample
            else "As it stands, the audit can test this log only by its logged probabilities."
        )
    return "\n".join(lines)

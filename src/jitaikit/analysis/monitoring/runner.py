"""Execution of the monitor's checks on a log, and tabulation of their findings."""

import datetime
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from jitaikit.algorithms.custom.settings import CustomAlgorithm
from jitaikit.analysis.monitoring.checks import MonitorChecks
from jitaikit.analysis.monitoring.findings import SEVERITY_LEVELS, Finding
from jitaikit.core.trial_log import TrialLog
from jitaikit.io.logs.reader import InvalidRows, compute_log_hash
from jitaikit.io.tables import TableSource
from jitaikit.study.algorithm import build_placeholder_algorithm, resolve_algorithm
from jitaikit.study.study import Study
from jitaikit.trial.replay import replay_trial
from jitaikit.trial.trial import Trial, read_study_log


class _FindingRow(NamedTuple):
    """A row of `findings.csv`. The field names are its column names."""

    level: str
    check: str
    participant: str | None
    first_date: str
    last_date: str
    detail: str


class MonitorOutput(NamedTuple):
    """The fields of `MonitorResult`, in the same order."""

    findings: pd.DataFrame
    daily: pd.DataFrame
    notes: list[str]
    study: Study
    input_hash: str
    as_of: datetime.date | None


def run_monitor(
    source: TableSource, study: Study, algorithm: Any, as_of: datetime.date | None
) -> MonitorOutput:
    """Read a log, replay its algorithm if that is known, and run every check.

    Parameters
    ----------
    source : str, Path or DataFrame
        The trial's log.
    study : Study
        The study that describes the log.
    algorithm : object or None
        Algorithm to replay. If None, the study's is replayed provided that it is built in.
    as_of : datetime.date or None
        Date that the log should reach. If None, ``[monitor] as_of`` is used unless it is outdated.

    Returns
    -------
    MonitorOutput
        Findings are sorted by severity, with trial-wide ones first within each level.
    """
    can_replay = algorithm is not None or not isinstance(study.algorithm, CustomAlgorithm | None)
    study_algorithm = (
        resolve_algorithm(algorithm, study) if can_replay else build_placeholder_algorithm(study)
    )
    # Disable the checks for zero padding and missing-value codes, and collect invalid rows:
    # the monitor reports on a log that other commands would reject.
    columns = study_algorithm.study.columns
    overrides = {"in_study": columns.in_study or True, "missing": columns.missing or ()}
    columns = columns.model_copy(update=overrides)
    relaxed_study = study_algorithm.study.model_copy(update={"columns": columns})
    invalid_rows: list[InvalidRows] = []
    log = read_study_log(
        source, relaxed_study, should_read_as_known=True, invalid_rows=invalid_rows
    )
    if not can_replay and (log.first_date or not study.updates.weekday):
        scheduled_study = study_algorithm.study.model_copy(update={"updates": study.updates})
        study_algorithm = replace(study_algorithm, study=scheduled_study)
    replay_result = replay_trial(trial := Trial(log, study_algorithm))
    checks = MonitorChecks(trial, replay_result)
    as_of = as_of or checks.default_as_of
    rows = [
        _format_finding(finding, log)
        for finding in (*checks.iter_findings(), *checks.detect_stale_log(as_of))
    ]
    rows += [row for group in invalid_rows for row in _summarise_invalid_rows(group, log)]
    rows.sort(key=lambda row: (SEVERITY_LEVELS.index(row.level), row.participant is not None))
    notes = []
    if not replay_result.check.checked:
        notes.append(
            "Departures from the algorithm, and undeclared stale policies, were not checked. That "
            "needs the probabilities, the algorithm (your own as --algorithm) and any seed of its "
            "own."
        )
    if as_of is None and log.first_date and checks.is_ongoing:
        notes.append("Whether the log has stopped was not checked. Give today's date as --as-of.")
    daily = checks.tabulate_daily_counts()
    daily.insert(0, "date", [log.format_date(day) for day in daily.index])
    findings = pd.DataFrame(rows, columns=list(_FindingRow._fields))
    log_hash = compute_log_hash(log)
    return MonitorOutput(findings, daily, notes, study_algorithm.study, log_hash, as_of)


def _format_finding(finding: Finding, log: TrialLog) -> _FindingRow:
    index = finding.participant_index
    participant_id = None if index is None else log.participants[index]
    dates = log.format_date(finding.first_day), log.format_date(finding.last_day)
    return _FindingRow(finding.level, finding.check, participant_id, *dates, finding.detail)


def _summarise_invalid_rows(invalid_rows: InvalidRows, log: TrialLog) -> list[_FindingRow]:
    """Return one red finding for each participant with invalid rows of this kind."""
    day_ranges = invalid_rows.rows.groupby("participant")["day"].agg(["min", "max", "size"])
    return [
        _FindingRow(
            level="red",
            check=invalid_rows.error_kind,
            participant=participant_id,
            first_date=log.format_date(first_day),
            last_date=log.format_date(last_day),
            detail=f"{row_count:,} row{'s' * (row_count != 1)} left out: "
            f"{invalid_rows.explanation}.",
        )
        for participant_id, first_day, last_day, row_count in day_ranges.itertuples()
    ]

"""The public function `export` and its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from jitaikit.api.results import Result, record_inputs
from jitaikit.io.outputs import format_toml, write_run_record
from jitaikit.reports.formatting import format_count
lazy from jitaikit.service.export import export_trial


@dataclass(frozen=True)
class ExportResult(Result):
    """The result of `export`: a served trial's log, study and history.

    `log` and `study` are valid arguments of `replay`, `audit`, `effects` and `monitor`. `save`
    writes ``log.csv``, ``history.csv``, ``study.toml`` and ``run.json``.

    Attributes
    ----------
    log : DataFrame
        One row per decision, with the values that the app sent. ``docs/running.md`` lists the
        columns.
    study : dict
        Study settings that describe `log`.
    history : DataFrame
        Enrolments, pauses, withdrawals, amendments, failed updates, and the night values of days
        without a decision.
    """

    log: pd.DataFrame
    study: dict[str, Any]
    history: pd.DataFrame

    @property
    def is_private(self) -> bool:
        """True unless the study is marked as synthetic."""
        return not self.study.get("synthetic")

    def summary(self) -> str:
        """Return the numbers of decisions and participants, and the date range."""
        participants = format_count(self.log["participant"].nunique(), "participant")
        decisions, dates = format_count(len(self.log), "decision"), self.log["date"]
        return f"{decisions} of {participants}, from {dates.min()} to {dates.max()}."

    def write(self, directory: Path) -> None:
        """Write the tables, study file and run record to the staging `directory`."""
        self._write_tables(directory, "log", "history")
        (directory / "study.toml").write_text(format_toml(self.study), encoding="utf-8")
        write_run_record(directory, "export", {"decisions": len(self.log)})


@record_inputs
def export(db: str | Path) -> ExportResult:
    """Export the current log of a served trial, which may still be running.

    Requires ``jitaikit[service]``.

    Parameters
    ----------
    db : str or Path
        The trial's database: the path of an SQLite file, or a PostgreSQL URL.

    Returns
    -------
    ExportResult
        The log, its study and the trial's history.

    Raises
    ------
    InputError
        If the database cannot be read, or contains no decisions.
    """
    return ExportResult(*export_trial(db))

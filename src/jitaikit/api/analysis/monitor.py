"""The public function `monitor` and its result."""

import datetime
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from jitaikit.analysis.monitoring.runner import run_monitor
from jitaikit.api.arguments import coerce_arguments
from jitaikit.api.results import Result, record_inputs
from jitaikit.errors import InputError
from jitaikit.io.outputs import write_run_record, write_table
from jitaikit.io.tables import TableSource
from jitaikit.study.study import Study, StudySource, read_study
lazy from jitaikit.reports.monitor_page import (
    build_monitor_page,
    format_headline,
    summarise_findings,
)


@dataclass(frozen=True)
class MonitorResult(Result):
    """The result of `monitor`.

    `save` writes ``findings.csv``, ``report.html`` and ``run.json``.

    Attributes
    ----------
    findings : DataFrame
        One row per finding, the most severe first. The columns are `level` ("red", "yellow" or
        "green"), `check`, `participant` (missing for a trial-wide finding), `first_date`,
        `last_date` and `detail`.
    daily : DataFrame
        For each `date`, the numbers of `participants` with a row, participants `randomised`,
        `available` decisions and `fallbacks`.
    notes : list of str
        Descriptions of the checks that could not be run.
    study : Study
        The study with which the log was checked.
    input_hash : str
        Hash of the log's content.
    as_of : datetime.date or None
        Date that the log was expected to reach, if the argument or the study gave one.
    passed : bool
        True if no finding is red.
    """

    findings: pd.DataFrame
    daily: pd.DataFrame
    notes: list[str]
    study: Study
    input_hash: str
    as_of: datetime.date | None

    @property
    def passed(self) -> bool:
        """True if no finding is red."""
        return not (self.findings["level"] == "red").any()

    @property
    def is_private(self) -> bool:
        """True unless the study is marked as synthetic."""
        return not self.study.synthetic

    def summary(self) -> str:
        """Return a headline, the findings and the notes, as plain text."""
        lines = [
            format_headline(self.findings, self.daily),
            *summarise_findings(self.findings),
            *self.notes,
        ]
        return "\n".join(lines)

    def write(self, directory: Path) -> None:
        """Write the findings, report and run record to the staging `directory`."""
        write_table(self.findings, directory / "findings.csv", self.study.origin)
        page = build_monitor_page(self.findings, self.daily, self.notes, self.study)
        page.write(directory / "report.html")
        settings = self.study.monitor.model_copy(update={"as_of": self.as_of})
        record = {"input_hash": self.input_hash, "settings": settings.model_dump(mode="json")}
        write_run_record(directory, "monitor", record)


@coerce_arguments
@record_inputs
def monitor(
    log: TableSource,
    study: StudySource,
    *,
    algorithm: Any = None,
    as_of: datetime.date | str | None = None,
) -> MonitorResult:
    """Check a running trial's log for faults in its data, randomisation and policy updates.

    No check compares outcomes between actions, so the trial remains blinded. The thresholds are in
    the study's ``[monitor]`` section; ``docs/monitor.md`` lists them and the checks.

    Parameters
    ----------
    log : str, Path or DataFrame
        Trial log, with one row per decision. Invalid rows are reported as findings.
    study : str, Path, mapping or Study
        Study that describes the log: a TOML file, a preset name or the equivalent settings.
    algorithm : str, Path, mapping, class or object, optional
        Algorithm that replaces the study's, in any form that `jitaikit.algorithm` accepts. A custom
        algorithm is replayed only if it is given here.
    as_of : datetime.date or str, optional
        Date that the log should reach, usually today's; a string has the format YYYY-MM-DD. The
        default is the study's ``[monitor]`` setting, unless the log extends well beyond it. Without
        a date, a log that has stopped is not detected.

    Returns
    -------
    MonitorResult
        The findings and daily counts.

    Raises
    ------
    InputError
        If the log cannot be read, or the study, `algorithm` or `as_of` is invalid.
    """
    output = run_monitor(log, read_study(study), algorithm, _parse_date(as_of) if as_of else None)
    return MonitorResult(**output._asdict())


def _parse_date(as_of: datetime.date | str) -> datetime.date:
    try:
        # The slice discards any time of day.
        return datetime.date.fromisoformat(str(as_of)[:10])
    except ValueError:
        raise InputError(
            f"`as_of` must be a date in the format YYYY-MM-DD, such as 2027-01-31; got {as_of!r}."
        ) from None

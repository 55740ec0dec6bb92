"""The result of `jitaikit.trial_size`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from jitaikit.api.results import Result
from jitaikit.io.outputs import write_run_record
lazy from jitaikit.reports.design.size_page import build_size_page, plot_power_curves


@dataclass(frozen=True)
class SizeResult(Result):
    """The result of `trial_size`.

    `save` writes ``powers.csv``, ``report.html`` and ``run.json``, and ``rates.csv`` for a
    simulation.

    Attributes
    ----------
    participants : int or None
        Smallest sufficient sample size for the primary analysis, at the longest duration evaluated.
        None if no simulated size is shown to be sufficient.
    power : float or None
        Power of the primary analysis at that size; None if `participants` is None.
    powers : DataFrame
        `power` by `analysis`, `days` and `participants`. A simulation adds the 95% confidence
        limits `low` and `high`, and counts a trial without an estimate or verdict as a
        non-rejection.
    rates : DataFrame or None
        One row per simulated size, with `primary_rate` and its confidence interval,
        `mean_estimate`, and the audit's `rate` among trials with a verdict. None for the formula.
    title : str
        Title of the report.
    findings : sequence of str
        Paragraphs that state the result.
    method : sequence of str
        Paragraphs that describe the method.
    record : mapping
        The settings, as saved in ``run.json``.
    """

    participants: int | None
    power: float | None
    powers: pd.DataFrame
    rates: pd.DataFrame | None
    title: str
    findings: Sequence[str]
    method: Sequence[str]
    record: Mapping[str, Any]

    def summary(self) -> str:
        """Return the title and findings as plain text."""
        return "\n\n".join([f"{self.title}.", *self.findings])

    def to_json(self) -> str:
        """Return `participants`, `power`, `powers` ("sizes") and `findings` ("notes") as JSON."""
        required = {"participants": self.participants, "power": self.power}
        sizes = self.powers.to_dict("records")
        return json.dumps({**required, "sizes": sizes, "notes": self.findings}, indent=2)

    def figures(self) -> dict[str, Figure]:
        """Plot power against sample size, and return the figure under the key "power"."""
        return {"power": plot_power_curves(self.powers, self.record["power"])}

    def write(self, directory: Path) -> None:
        """Write the report, tables and run record to the staging `directory`."""
        name, figure = self.record.get("study", {}).get("name", ""), self.figures()["power"]
        page = build_size_page(self.title, name, self.findings, figure, self.powers, self.method)
        page.write(directory / "report.html")
        self._write_tables(directory, "powers", "rates")
        write_run_record(directory, "size", self.record)

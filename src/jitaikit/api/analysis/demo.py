"""The public function `demo` and its result."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from jitaikit.analysis.audit.options import NullFit, StatisticName
from jitaikit.analysis.audit.scores import ScoreFunction
from jitaikit.api.analysis.audit import audit
from jitaikit.api.analysis.audit_result import AuditResult
from jitaikit.api.arguments import coerce_arguments
from jitaikit.api.results import Result, record_inputs
from jitaikit.design.demo import simulate_demo_trial
from jitaikit.io.outputs import write_table
from jitaikit.parallel.execution import Execution


@dataclass(frozen=True)
class DemoResult(Result):
    """The result of `demo`: a synthetic trial and its audit.

    `save` writes ``log.csv``, ``study.toml`` and the audit's files.

    Attributes
    ----------
    log : DataFrame
        The simulated log, with one row per decision.
    study : str
        Text of the study file, in TOML.
    truth : str
        Description of the true effects.
    audit : AuditResult
        The audit of `log`.
    """

    log: pd.DataFrame
    study: str
    truth: str
    audit: AuditResult

    def summary(self) -> str:
        """Return the audit's summary, followed by the true effects."""
        return f"{self.audit.summary()}\n\n{self.truth}"

    def write(self, directory: Path) -> None:
        """Write the log, study file and audit to the staging `directory`."""
        write_table(self.log, directory / "log.csv")
        (directory / "study.toml").write_text(self.study, encoding="utf-8")
        self.audit.write(directory)


@coerce_arguments
@record_inputs
def demo(
    *,
    seed: int = 0,
    resamples: int = 500,
    questions: Sequence[str] | None = None,
    score: str | ScoreFunction | None = None,
    delta: float | None = None,
    gamma: float | None = None,
    as_intended: bool = False,
    null_fit: NullFit = "pooled",
    verdict: StatisticName = "forecast",
    drift: bool = False,
    block: int | None = None,
    bootstrap: bool = False,
    testbed: str | Path | None = None,
    algorithm: Any = None,
    jobs: int | None = None,
    cluster: str | None = None,
    execution: Execution | None = None,
) -> DemoResult:
    """Simulate and audit a trial in which only one feature moderates the treatment effect.

    The trial runs the "heartsteps" preset on 91 synthetic participants for 90 days. The moderator
    is ``location``.

    Parameters
    ----------
    seed : int, default 0
        Random seed of both the simulation and the audit.
    resamples, questions, score, delta, gamma, as_intended, null_fit, verdict, drift, block, \
    bootstrap, testbed, algorithm, jobs, cluster, execution
        As for `audit`.

    Returns
    -------
    DemoResult
        A result that can be printed and saved, with the trial's `log`, the text of its `study`, a
        description of the `truth`, and the `audit`.

    Raises
    ------
    InputError
        If an option is invalid, or options conflict.
    """
    options = locals()
    log, study_text, truth = simulate_demo_trial(seed)
    return DemoResult(log, study_text, truth, audit(log, tomllib.loads(study_text), **options))

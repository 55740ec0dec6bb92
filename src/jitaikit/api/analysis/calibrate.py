"""The public function `calibrate` and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from jitaikit.analysis.audit.calibration.error_rates import estimate_error_rates, plan_calibration
from jitaikit.analysis.audit.options import AuditOptions, NullFit, StatisticName
from jitaikit.analysis.audit.scores import ScoreFunction
from jitaikit.api.arguments import coerce_arguments
from jitaikit.api.results import Result, record_inputs
from jitaikit.io.logs.reader import compute_log_hash
from jitaikit.io.outputs import write_run_record, write_table
from jitaikit.io.tables import TableSource
from jitaikit.parallel.execution import Execution
from jitaikit.reports.design import rates_text
from jitaikit.study.study import StudySource
lazy from jitaikit.reports.design.rates_page import build_rates_page, plot_calibration


@dataclass(frozen=True)
class RatesResult(Result):
    """The result of `calibrate`: the audit's rejection rates in simulated trials.

    `save` writes ``rates.csv``, ``report.html`` and ``run.json``.

    Attributes
    ----------
    rates : DataFrame
        One row per `question` and true `effect`. `rate` is the fraction of trials with p <= 0.05
        among those with a verdict: the type I error rate if `effect` is 0, and otherwise the power.
        `low` and `high` are its 95% confidence interval. `participant_rate`, `participant_low` and
        `participant_high` are the same for eligible participants. `trials` counts the trials,
        `no_verdict` counts those without a verdict, and `test` names the test.
    findings : sequence of str
        Paragraphs that interpret the rates.
    options : AuditOptions
        Options of each simulated audit.
    record : mapping
        The settings, seed and hash of the log, as saved in ``run.json``.
    """

    rates: pd.DataFrame
    findings: Sequence[str]
    options: AuditOptions
    record: Mapping[str, Any]

    def summary(self) -> str:
        """Return the name of the test and the findings, as plain text."""
        test_name = self.rates["test"].iloc[0]
        headline = f"{rates_text.TITLE}, from simulated trials. The test: {test_name}."
        return "\n\n".join([headline, *self.findings])

    def figures(self) -> dict[str, Figure]:
        """Plot the rejection rate against the true effect, and return it under the key "power"."""
        return {"power": plot_calibration(self.rates)}

    def write(self, directory: Path) -> None:
        """Write the table, run record and report to the staging `directory`."""
        method = rates_text.describe_method(self.options, self.rates["test"].iloc[0])
        name, figure = self.record["study"]["name"], self.figures()["power"]
        write_table(self.rates, directory / "rates.csv")
        write_run_record(directory, "calibrate", self.record)
        page = build_rates_page(name, self.findings, figure, self.rates, method)
        page.write(directory / "report.html")


@coerce_arguments
@record_inputs
def calibrate(
    log: TableSource,
    study: StudySource,
    *,
    effects: Sequence[float] | None = None,
    trials: int = 100,
    resamples: int = 99,
    seed: int = 0,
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
) -> RatesResult:
    """Estimate the audit's type I error rate and power by simulating trials from a log.

    Each trial runs the declared algorithm on the log's contexts and residuals, with an effect of
    known size, and is audited by the test that applies to the log. Simulated outcomes follow a
    linear model, so the rates do not reflect misspecification of that model.

    Parameters
    ----------
    log : str, Path or DataFrame
        Trial log, with one row per decision.
    study : str, Path, mapping or Study
        Study that describes the log: a TOML file, a preset name or the equivalent settings.
    effects : float or sequence of float, optional
        True effects to simulate, in the outcome's units; 0 is always added. If treatment affects
        the outcome only through mediators, they apply to the first mediator, in its units. For the
        question "participant", an effect is the standard deviation of participants' effects. The
        default is 2, 4 and 6 standard errors of the effect's estimate from the log.
    trials : int, default 100
        Number of simulated trials per question and effect, from 1 to 100,000.
    resamples : int, default 99
        Number of re-runs in each audit, at least 19.
    score : {"smoothed", "plain"}, optional
        As for `audit`, except that a custom score is not supported.
    seed, questions, delta, gamma, as_intended, null_fit, verdict, drift, block, bootstrap, \
    testbed, algorithm, jobs, cluster, execution
        As for `audit`.

    Returns
    -------
    RatesResult
        The rejection rates, with confidence intervals.

    Raises
    ------
    InputError
        If the log, the study or an option is invalid, or the algorithm is undeclared or does not
        learn.
    """
    plan = plan_calibration(**locals())
    trial, options = plan.trial, plan.options
    rates = estimate_error_rates(trial, effects, trials, options, plan.testbed, plan.execution)
    record = {
        "seed": options.seed,
        "input_hash": compute_log_hash(trial.log),
        "settings": {**options.to_record(), "trials": trials},
        "study": trial.study.to_record(),
    }
    findings = rates_text.describe_error_rates(rates, trial, trials)
    return RatesResult(rates.table, findings, options, record)

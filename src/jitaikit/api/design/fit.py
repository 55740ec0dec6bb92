"""The public function `fit_testbed` and its result."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from jitaikit.api.arguments import coerce_arguments
from jitaikit.api.results import Result, record_inputs
from jitaikit.causal.testbed import Testbed
from jitaikit.design.testbed_fit import fit_testbed_to_log
from jitaikit.io.graphs import GraphSource
from jitaikit.io.outputs import write_run_record
from jitaikit.io.tables import TableSource
from jitaikit.reports.design.fit_text import (
    build_goodness_of_fit_card,
    describe_fit,
    list_fit_warnings,
)
from jitaikit.reports.formatting import format_origin_label
from jitaikit.reports.replay_text import describe_missing_outcomes
from jitaikit.study.study import StudySource, read_study
from jitaikit.testbeds.fitting.checks import build_check_table
from jitaikit.testbeds.fitting.fit import GraphFit, build_coefficient_table
from jitaikit.testbeds.storage import write_testbed
from jitaikit.trial.log_checks import LogSummary
from jitaikit.utils.limits import check_count
lazy from jitaikit.reports.design.fit_figures import plot_fit
lazy from jitaikit.reports.design.fit_page import build_fit_page
lazy from jitaikit.reports.style import add_corner_label


@dataclass(frozen=True)
class FitResult(Result):
    """The result of `fit_testbed`: a fitted testbed, its coefficients and its goodness of fit.

    `save` writes a directory that is a valid `testbed` argument: ``testbed.json`` and
    ``graph.graph``, with each table as CSV, ``report.html`` and ``run.json``.

    Attributes
    ----------
    testbed : Testbed
        The fitted testbed.
    population : DataFrame
        Population-level estimates of the standardised coefficients.
    coefficients : DataFrame
        Each participant's coefficients.
    checks : DataFrame
        Statistics of the log, compared with those of simulations from the testbed.
    fit : GraphFit
        The fitted models and the data to which they were fitted.
    seed : int
        Random seed of the imputations and of the simulations in `checks`.
    origin : {"synthetic", "simulated", ""}
        Label of the log's data; empty for a real trial.
    record : mapping
        The study, seed, hash of the log and total effect, as saved in ``run.json``.
    log_summary : LogSummary
        Counts of decisions, missing outcomes and incidents.
    """

    fit: GraphFit
    seed: int
    origin: str
    record: Mapping[str, Any]
    log_summary: LogSummary

    @property
    def testbed(self) -> Testbed:
        """The fitted testbed, in the log's units after the study's transformations."""
        return self.fit.testbed

    @property
    def is_private(self) -> bool:
        """Whether the testbed contains real participants' data."""
        return self.testbed.is_private

    @property
    def population(self) -> pd.DataFrame:
        """Each term's standardised `mean`, its `se`, and the between-participant `sd_between`."""
        return self.fit.population

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """The coefficients, by `variable`, `slot` (0 if daily), `term` and `participant`.

        `coefficient` is in the log's units, and `standardised` is on the standardised scale.
        """
        return build_coefficient_table(self.testbed)

    @cached_property
    def checks(self) -> pd.DataFrame:
        """Statistics of the log and of 100 simulations with its actions, run on first access.

        For each `variable`, `statistic` and evaluation point `at`, `real` is the logged value,
        `simulated` the mean over simulations, and `low` and `high` the 2.5% and 97.5% quantiles.
        """
        return build_check_table(self.testbed, self.fit.log, self.seed)

    def cautions(self) -> list[str]:
        """Return warnings about the fit, to be read before relying on the testbed."""
        return list_fit_warnings(self.fit, self.origin, self.log_summary, self.record["excluded"])

    def figures(self) -> dict[str, Figure]:
        """Create a figure of any treatment effects, and a goodness-of-fit figure per variable."""
        figures = plot_fit(self.testbed, self.population, self.coefficients, self.checks)
        return {
            name: add_corner_label(figure, format_origin_label(self.origin))
            for name, figure in figures.items()
        }

    def summary(self) -> str:
        """Return the testbed's description, warnings and goodness of fit, as plain text."""
        lines = [
            self.testbed.description,
            describe_missing_outcomes(self.log_summary),
            *self.cautions(),
        ]
        return "\n".join(lines + build_goodness_of_fit_card(self.checks).format_lines())

    def write(self, directory: Path) -> None:
        """Write the testbed, tables, report and run record to the staging `directory`."""
        write_testbed(self.testbed, directory)
        self._write_tables(directory, "coefficients", "population", "checks", origin=self.origin)
        page = build_fit_page(
            self.testbed,
            self.population,
            self.figures(),
            build_goodness_of_fit_card(self.checks),
            self.cautions(),
        )
        page.write(directory / "report.html")
        write_run_record(directory, "fit-testbed", self.record)


@coerce_arguments
@record_inputs
def fit_testbed(
    log: TableSource, study: StudySource, graph: GraphSource | None = None, *, seed: int = 0
) -> FitResult:
    """Fit a testbed to a trial's log, with one equation per variable of a causal graph.

    Each equation is a linear mixed model, with variances estimated by restricted maximum
    likelihood. A participant's coefficients are their posterior means, which are shrunk towards the
    population mean. ``docs/fitting.md`` describes the method and its limitations.

    Parameters
    ----------
    log : str, Path or DataFrame
        Trial log, with one row per decision.
    study : str, Path, mapping or Study
        Study that describes the log: a TOML file, a preset name or the equivalent settings.
    graph : str, Path or Graph, optional
        Causal graph, as a path, preset name, text or parsed graph. All its variables must be
        observed. The default is the study's graph.
    seed : int, default 0
        Non-negative random seed, for imputing missing values and for the simulations.

    Returns
    -------
    FitResult
        The testbed, its coefficients and its goodness of fit.

    Raises
    ------
    InputError
        If an argument is invalid, there is no graph or it has an unobserved variable, the reward is
        constant, or the actions do not follow the logged probabilities.
    """
    check_count("The seed", seed, 2**63 - 1, minimum=0)
    study = read_study(study)
    fit, record, log_summary = fit_testbed_to_log(log, study, graph, seed)
    fit = replace(fit, testbed=replace(fit.testbed, description=describe_fit(fit, study)))
    return FitResult(fit, seed, study.origin, record, log_summary)

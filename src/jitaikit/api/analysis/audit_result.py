"""The result of `jitaikit.audit`: its tables, figures and report."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd
lazy from matplotlib.figure import Figure

from jitaikit.analysis.audit import tables
from jitaikit.analysis.audit.record import AuditRecord
from jitaikit.analysis.audit.storage import write_audit_record
from jitaikit.api.results import Result
from jitaikit.errors import InputError
from jitaikit.io.outputs import check_output_path, open_output_file
from jitaikit.parallel.execution import get_shared_pool_execution
from jitaikit.reports.audit.methods import describe_methods
from jitaikit.reports.audit.text import format_summary
from jitaikit.reports.references import format_with_references
lazy from jitaikit.reports.audit.figures import build_figure_specs, plot_participant
lazy from jitaikit.reports.audit.page import build_audit_page
lazy from jitaikit.reports.audit.rendering import render_audit_figures
lazy from jitaikit.reports.audit.view import AuditView
lazy from jitaikit.reports.style import check_format, render_figure, write_figures


@dataclass(frozen=True)
class AuditResult(Result):
    """The result of `audit` or `load_audit`.

    With several arms, `trial`, `participants` and `stability` also have the columns `arm` and
    `arm_label`.

    Attributes
    ----------
    trial : DataFrame
        The trial-level tests, by question and side. The verdict is `p_adjusted` on side "any".
    participants : DataFrame
        Scores and p-values, by participant and question.
    stability : DataFrame or None
        The trial-level tests over a grid of `delta` and `gamma`.
    probes : DataFrame or None
        Tests of a pooled algorithm's forecast in fixed states.
    benefit : DataFrame or None
        The estimated benefit of adapting.
    record : AuditRecord
        The settings, observed scores and every null draw, from which the tables are computed.
    """

    record: AuditRecord

    @property
    def is_private(self) -> bool:
        """True unless the study is marked as synthetic."""
        return not self.record.study.synthetic

    @cached_property
    def trial(self) -> pd.DataFrame:
        """The trial-level tests, with one row per `question` and `side`.

        The sides "both", "high" and "low" count interesting participants; side "any" gives the
        verdict. `observed` and `null_mean` are the statistic in the trial and its mean in the
        re-runs. If k of B re-runs are at least as extreme, `fraction` is k / B and `p_value` is
        (k + 1) / (B + 1). `p_adjusted` has Holm's adjustment across questions, `mc_error` is the
        Monte Carlo error, and `test` names the test. ``docs/audit.md`` describes the other columns,
        and those of the test from the logged probabilities.
        """
        return tables.add_arm_columns(self._trial, self.record)

    @cached_property
    def participants(self) -> pd.DataFrame:
        """The scores and p-values, with one row per `participant` and `question`.

        The columns include `eligible`, `good_days`, `score`, `interesting`, `p_value` and
        `p_adjusted`, which has the Benjamini-Hochberg adjustment within each question. The p-values
        are NaN unless the test is by resampling.
        """
        return tables.add_arm_columns(self._participants, self.record)

    @cached_property
    def stability(self) -> pd.DataFrame | None:
        """The trial-level tests over a grid of `delta` and `gamma`; None if nothing was re-run."""
        table = self._stability
        return None if table is None else tables.add_arm_columns(table, self.record)

    @cached_property
    def probes(self) -> pd.DataFrame | None:
        """The mean forecast in each probe state, with its null mean and p-value.

        It is None unless a pooled algorithm was re-run and the study declares ``[audit.probes]``.
        """
        return tables.build_probe_table(self.record)

    # The report uses these versions, in which a question's name includes its arm suffix.
    @cached_property
    def _trial(self) -> pd.DataFrame:
        return tables.build_trial_table(self.record)

    @cached_property
    def _participants(self) -> pd.DataFrame:
        return tables.build_participant_table(self.record)

    @cached_property
    def _stability(self) -> pd.DataFrame | None:
        return tables.build_stability_table(self.record)

    @property
    def benefit(self) -> pd.DataFrame | None:
        """The gain per decision over treating equally often at random, in the outcome's units.

        It is as `EffectsResult.benefit`, and None if the logged probabilities cannot identify it.
        """
        return self.record.benefit and self.record.benefit.to_frame()

    @cached_property
    def _view(self) -> AuditView:
        return AuditView(self.record, self._trial, self._participants, self._stability, self.probes)

    def summary(self) -> str:
        """Return the verdicts as plain text."""
        return format_summary(self.record, self._trial, self.probes)

    def methods(self) -> str:
        """Return the report's methods section and references, as text for a manuscript."""
        return format_with_references(describe_methods(self.record))

    def with_thresholds(
        self, delta: float | None = None, gamma: float | None = None
    ) -> AuditResult:
        """Return the result at other thresholds, computed from the same resamples.

        Parameters
        ----------
        delta : float, optional
            Minimum distance from 0.5 of an interesting participant's score, in (0, 0.5]. By
            default it is unchanged.
        gamma : float, optional
            Maximum fraction of an eligible participant's days with too little data, in [0, 1]. By
            default it is unchanged.

        Returns
        -------
        AuditResult
            A new result, whose report states that the thresholds were changed.

        Raises
        ------
        InputError
            If a threshold is out of range, or the audit has no re-runs to which it could apply.
        """
        return replace(self, record=self.record.with_thresholds(delta, gamma))

    def figures(self) -> dict[str, Figure]:
        """Create the report's figures.

        Returns
        -------
        dict of str to matplotlib.figure.Figure
            Figures by the names in ``docs/figures.md``. Each call creates new figures, which the
            caller may modify.
        """
        specs = build_figure_specs(self._view)
        return {name: spec.build_figure(self._view) for name, spec in specs.items()}

    def participant_figure(self, participant: str | int, question: str | None = None) -> Figure:
        """Plot a participant's forecasts in the trial and in re-runs, and their null scores.

        Parameters
        ----------
        participant : str or int
            Participant id, as in the table `participants`. An integer is an id, not an index.
        question : str, optional
            Question to plot, with its arm if there are several, as in "overall @ tip". By default,
            all questions are plotted.

        Returns
        -------
        matplotlib.figure.Figure
            A new figure.

        Raises
        ------
        InputError
            If `participant` or `question` is not in the audit, or the audit has no re-runs.
        """
        ids, questions = self.record.participants, list(self.record.questions)
        if not questions:
            raise InputError(
                "This audit tested the logged probabilities, and has no forecasts. If the study "
                "declares an algorithm, audit with `as_intended=True` to compute its forecasts."
            )
        if str(participant) not in ids:
            raise InputError(
                f"`participant` must be an id in the table `participants`, such as {ids[0]!r}; "
                f"got {participant!r}."
            )
        if question is not None and question not in questions:
            raise InputError(
                f"`question` must be one of the audited questions ({', '.join(questions)}); "
                f"got {question!r}."
            )
        index = ids.index(str(participant))
        return plot_participant(self._view, index, [question] if question else questions)

    def save_figures(
        self, folder: str | Path, format: str = "pdf", overwrite: bool = False
    ) -> list[Path]:
        """Save each of the report's figures as a file.

        Parameters
        ----------
        folder : str or Path
            Output directory. Its other files are not modified.
        format : {"pdf", "svg", "png"}, default "pdf"
            File format.
        overwrite : bool, default False
            Whether to replace existing files of the same names.

        Returns
        -------
        list of Path
            Paths of the saved files.

        Raises
        ------
        InputError
            If `format` is unsupported, or a file exists and `overwrite` is False.
        """
        check_format(format)
        figures_by_path = {
            Path(folder) / f"{name}.{format}": figure for name, figure in self.figures().items()
        }
        for path in figures_by_path:
            check_output_path(path, overwrite, is_directory=False)
        for path, figure in figures_by_path.items():
            content = render_figure(figure, format)
            with open_output_file(path, overwrite) as staging_path:
                staging_path.write_bytes(content)
        return list(figures_by_path)

    def write(self, directory: Path, figures: str | None = None) -> None:
        """Write the files of `save` to the staging `directory`."""
        execution = get_shared_pool_execution()
        # Overlap a worker's import of Matplotlib with this process's.
        execution.preload_worker("jitaikit.reports.audit.rendering")

        if figures is None:
            page = build_audit_page(self._view, render_audit_figures(self._view, execution))
        else:
            write_figures(figures_by_name := self.figures(), directory / "figures", figures)
            page = build_audit_page(self._view, figures_by_name)
        page.write(directory / "report.html")
        write_audit_record(self.record, directory)
        self._write_tables(directory, "trial", "participants", "stability", "probes", "benefit")

    def save(self, out: str | Path, overwrite: bool = False, figures: str | None = None) -> None:
        """Save ``report.html``, each table as CSV, ``draws.npz`` and ``run.json``.

        Parameters
        ----------
        out : str or Path
            Output directory, which `load_audit` can read.
        overwrite : bool, default False
            Whether to replace an earlier result in the directory. Input files and unrelated files
            are never replaced.
        figures : {"pdf", "svg", "png"}, optional
            Format in which to also save each figure, in the subdirectory ``figures``.

        Raises
        ------
        InputError
            If `figures` is unsupported, `out` is not writable, or saving would replace a file that
            may not be replaced.
        """
        with self._open_output(out, overwrite) as directory:
            self.write(directory, figures)

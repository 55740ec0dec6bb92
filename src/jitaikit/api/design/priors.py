"""The public function `priors` and its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from jitaikit.api.arguments import coerce_arguments
from jitaikit.api.results import Result, record_inputs
from jitaikit.io.graphs import GraphSource
from jitaikit.io.outputs import format_toml
from jitaikit.io.tables import TableSource
from jitaikit.reports.design.priors_text import (
    describe_provenance,
    describe_variance_floors,
    list_notes,
)
from jitaikit.study.study import Study, StudySource, read_study
from jitaikit.trial.pilot import estimate_next_priors


@dataclass(frozen=True)
class PriorsResult(Result):
    """The result of `priors`. `save` writes the next trial's study as a single TOML file.

    Attributes
    ----------
    table : DataFrame
        The estimated priors. The columns depend on the algorithm. For Thompson sampling they
        include each `term`'s prior `mean` and `sd`, the `se` of the mean, and the
        between-participant standard deviation `sd_between`.
    noise_variance : float or None
        Estimated noise variance; None if the algorithm does not take it from a pilot.
    study : Study
        The finished trial's study with these priors. It is a valid `study` or `algorithm` argument.
    provenance : str
        Description of the data from which the priors were estimated.
    notes : sequence of str
        Warnings and limitations.
    """

    table: pd.DataFrame
    noise_variance: float | None
    study: Study
    provenance: str
    notes: Sequence[str]
    is_directory = False

    def text(self) -> str:
        """Return the next trial's study file, in TOML."""
        comment = " ".join([self.provenance, *describe_variance_floors(self.table)])
        return format_toml(self.study.to_dict(), comment)

    def summary(self) -> str:
        """Return the provenance, notes and priors, as plain text."""
        table = self.table.to_string(index=False, float_format="{:.3g}".format, max_rows=60)
        noise = f"\nNoise variance: {self.noise_variance:.4g}" if self.noise_variance else ""
        return "\n".join(
            [self.provenance, *self.notes, table + noise, *describe_variance_floors(self.table)]
        )

    def write(self, path: Path) -> None:
        """Write the study to the staging file `path`."""
        path.write_text(self.text(), encoding="utf-8")


@coerce_arguments
@record_inputs
def priors(
    log: TableSource, study: StudySource, *, algorithm: Any = None, graph: GraphSource | None = None
) -> PriorsResult:
    """Estimate priors from a finished trial's log, and build the next trial's study.

    The new study keeps the other settings, except those that apply only to the finished trial, such
    as its excluded rows or a constant probability. ``docs/methods.md`` describes the estimators.

    Parameters
    ----------
    log : str, Path or DataFrame
        Log of the finished trial, with one row per decision.
    study : str, Path, mapping or Study
        Study that describes the log: a TOML file, a preset name or the equivalent settings.
    algorithm : str, Path, mapping or Algorithm, optional
        Built-in learning algorithm for the next trial, in a form that `jitaikit.algorithm` accepts.
        The default is the study's. If that is absent or has no priors, it is an action-centred
        Thompson sampler, with probabilities clipped to [0.2, 0.8] for two arms.
    graph : str, Path or Graph, optional
        Causal graph that replaces the study's, as a path, preset name, text or parsed graph.

    Returns
    -------
    PriorsResult
        The priors and the new study.

    Raises
    ------
    InputError
        If an argument is invalid, `algorithm` has no priors to estimate, the outcome is constant or
        has too few observations per participant, or the actions do not follow their probabilities.
    """
    estimate = estimate_next_priors(log, read_study(study), algorithm, graph)
    return PriorsResult(
        estimate.fit.table,
        estimate.fit.noise_variance,
        estimate.next_study,
        describe_provenance(estimate),
        list_notes(estimate),
    )

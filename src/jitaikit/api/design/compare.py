"""The public function `compare` and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
lazy from matplotlib.figure import Figure

from jitaikit.api.arguments import coerce_arguments, select_arguments
from jitaikit.api.results import Result, record_inputs
from jitaikit.causal.testbed import NoiseMode
from jitaikit.design.comparison import run_experiment
from jitaikit.design.experiment import Experiment, ExperimentSource, read_experiment
from jitaikit.errors import InputError
from jitaikit.io.outputs import write_run_record, write_table
from jitaikit.parallel.execution import Execution
from jitaikit.reports.design.comparison_text import format_comparison_summary
from jitaikit.study.study import StudySource
from jitaikit.testbeds.loader import TestbedSource
lazy from jitaikit.reports.design.comparison_figures import plot_comparison
lazy from jitaikit.reports.design.comparison_page import build_comparison_page


@dataclass(frozen=True)
class CompareResult(Result):
    """The result of `compare`.

    A gain is a participant's total reward minus their total if never treated, in the testbed's
    units and before costs. ``docs/compare.md`` describes every column. `save` writes each table as
    CSV, with ``report.html`` and ``run.json``.

    Attributes
    ----------
    gains : DataFrame
        Mean `gain` by `variant` and `algorithm`, saved as ``summary.csv``. The 95% confidence
        interval from `low_repeats` to `high_repeats` reflects only Monte Carlo error. That from
        `low_participants` to `high_participants` treats the participants as a sample.
    by_day : DataFrame
        Cumulative `gain` by algorithm and day, with its 2.5% and 97.5% quantiles over repeats.
    differences : DataFrame
        Paired `difference` in gain for each ordered pair of algorithms, with confidence intervals.
    participants : DataFrame
        `gain`, its `se` and `send_rate`, by algorithm and participant.
    record : dict
        The settings, seed, testbed hashes and notes, as saved in ``run.json``.
    tuning : DataFrame or None
        `settings`, `gain`, `se` and `chosen` for each candidate; None if nothing was tuned.
    """

    gains: pd.DataFrame
    by_day: pd.DataFrame
    differences: pd.DataFrame
    participants: pd.DataFrame
    record: dict[str, Any]
    tuning: pd.DataFrame | None = None

    @property
    def is_private(self) -> bool:
        """Whether the testbed contains real participants' data."""
        return not self.record["synthetic"]

    def summary(self) -> str:
        """Return the gains and notes as plain text."""
        return format_comparison_summary(self.gains, self.differences, self.record)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the tables by attribute name, including `tuning` only if it exists."""
        return {
            name: value for name, value in vars(self).items() if isinstance(value, pd.DataFrame)
        }

    def figures(self) -> dict[str, Figure]:
        """Create the figures "VARIANT by day" and "VARIANT by participant" for each variant."""
        origin_label = "Synthetic participants" if self.record["synthetic"] else ""
        return plot_comparison(self.tables(), origin_label)

    def write(self, directory: Path) -> None:
        """Write the tables, run record and report to the staging `directory`."""
        for name, table in self.tables().items():
            file_name = "summary.csv" if name == "gains" else f"{name}.csv"
            write_table(table, directory / file_name, "" if self.is_private else "synthetic")
        write_run_record(directory, "compare", self.record)
        page = build_comparison_page(self.tables(), self.figures(), self.record)
        page.write(directory / "report.html")


@coerce_arguments
@record_inputs
def compare(
    experiment: ExperimentSource = None,
    *,
    testbed: TestbedSource = None,
    algorithms: Sequence[str] | Mapping[str, Any] | None = None,
    study: StudySource | None = None,
    variants: Sequence[str] | None = None,
    participants: int | Sequence[str | int] | None = None,
    days: int | None = None,
    repeats: int | None = None,
    noise: NoiseMode | None = None,
    seed: int | None = None,
    recruitment: float | None = None,
    dropout: float | None = None,
    availability: float | str | Sequence[float] | None = None,
    algorithm: Mapping[str, Mapping[str, Any]] | None = None,
    variant: Mapping[str, Mapping[str, Any]] | None = None,
    tuning: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    execution: Execution | None = None,
) -> CompareResult:
    """Compare algorithms on a testbed by their gain in total reward over never treating.

    All algorithms receive the same noise (common random numbers), so their differences are paired.
    The arguments from `testbed` to `tuning` replace the settings of the same names in `experiment`.
    The defaults below apply if neither is given.

    Parameters
    ----------
    experiment : str, Path or mapping, optional
        Experiment file in TOML, or the equivalent settings (see ``docs/compare.md``).
    testbed : Testbed, str, Path or mapping, optional
        Any source that `load_testbed` accepts, such as a directory, a graph or beliefs. The default
        is 42 synthetic participants on the HeartSteps graph.
    algorithms : str, sequence of str, or mapping, optional
        Catalogue names, study files, presets or "file.py:name" references; or a mapping from labels
        to studies, classes or objects. The default is those of "graph", "planner", "brlsvi",
        "brlsvi-shared", "srlsvi", "rlsvi", "thompson", "random" and "always" that suit the testbed,
        and all keys of `algorithm`.
    study : str, Path, mapping or Study, optional
        Study that defines the features, costs and update schedule of the algorithms that are not
        studies themselves. By default, they use the testbed's variables.
    variants : str or sequence of str, optional
        Testbed variants: those of `load_testbed`, or keys of `variant`. The default is all keys of
        `variant`, or else "vanilla".
    participants : int or sequence of str or int, optional
        Number of participants to generate from beliefs or a graph, or the ids of a subset of the
        testbed's participants. The default is all participants.
    days : int, optional
        Number of days per participant, from 1 to 3,660. The default is 252.
    repeats : int, optional
        Number of independent runs of each participant, from 1 to 100,000. The default is 100.
    noise : {"random", "sequential"}, optional
        Whether each participant's residuals are sampled at random or used in their recorded order.
        The default is the testbed's.
    seed : int, optional
        Random seed. The default is 0.
    recruitment : float, optional
        Participants recruited per week. The default is the testbed's rate, or else simultaneous
        entry.
    dropout : float, optional
        Probability of dropping out within a week, in [0, 1). The default is the testbed's, or 0.
    availability : float, str or sequence of float, optional
        Probability of being available: one value, or one per slot, as a sequence or comma-separated
        text. The default is the testbed's, or 1.
    algorithm : mapping of str to mapping, optional
        Settings by algorithm name, as in the ``[algorithm.NAME]`` sections. The key "use" names the
        underlying algorithm, and "tune" maps settings to lists of values for a grid search.
    variant : mapping of str to mapping, optional
        Custom variants by name, as in the ``[variant.NAME]`` sections. Each has a "base" variant
        (default "vanilla") and a "shift", which is as `shifts` in `load_testbed`.
    tuning : mapping, optional
        Settings of the grid search: "repeats" (default 10) and the ids of its "participants"
        (default: alternate participants, from the first). Gains are then reported only for the
        other participants.
    jobs : int, optional
        Maximum number of local processes. The default is the number of available cores.
    cluster : str, optional
        Address of a Dask scheduler, or the path of its scheduler file. Requires
        ``jitaikit[cluster]``. By default, the comparison runs on this machine.
    execution : Execution, optional
        Execution settings, which can add checkpoints and progress reports. If it is given, `jobs`
        and `cluster` are ignored.

    Returns
    -------
    CompareResult
        The gains and their paired differences. Their confidence intervals do not include
        uncertainty about the testbed itself.

    Raises
    ------
    InputError
        If a setting, the testbed or an algorithm is invalid, or a requested algorithm does not suit
        the testbed.

    Examples
    --------
    Compare two fixed policies on the default synthetic testbed.

    >>> import jitaikit
    >>> result = jitaikit.compare(algorithms=["random", "always"], days=5, repeats=2, jobs=1)
    >>> sorted(result.gains["algorithm"])
    ['always', 'random']
    >>> result.participants["participant"].nunique()
    42
    """
    settings = select_arguments(locals(), Experiment.model_fields)
    objects = dict(algorithms) if isinstance(algorithms, Mapping) else {}
    if not objects and not all(isinstance(name, str | Path) for name in algorithms or ()):
        raise InputError(
            "A list of `algorithms` may contain only names and paths. "
            'Give each object a name, as in algorithms={"mine": algorithm}.'
        )
    names = None if algorithms is None else list(map(str, algorithms))
    plan = read_experiment(experiment, **settings | {"algorithms": names})
    tables, record = run_experiment(
        plan, testbed, study, objects, execution or Execution(jobs, cluster)
    )
    return CompareResult(**tables, record=record)

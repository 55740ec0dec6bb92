"""The public function `simulate` and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from jitaikit.api.arguments import coerce_arguments, select_arguments
from jitaikit.api.results import Result, record_inputs
from jitaikit.causal.testbed import NoiseMode, Testbed
from jitaikit.design.experiment import Experiment, ExperimentSource, read_experiment
from jitaikit.design.simulation import PRIVATE_TESTBED_NOTE, simulate_experiment
from jitaikit.io.outputs import format_toml, write_run_record, write_table
from jitaikit.study.study import StudySource
from jitaikit.testbeds.loader import TestbedSource
from jitaikit.testbeds.storage import GRAPH_FILE, compute_testbed_hash, write_testbed

_TESTBED_DIRECTORY = "testbed"


@dataclass(frozen=True)
class SimulateResult(Result):
    """The result of `simulate`: the log and study of one simulated trial.

    `log` and `study` are valid arguments of `replay`, `audit`, `effects` and `monitor`. `save`
    writes ``log.csv``, ``study.toml`` and ``run.json``, and the subdirectory ``testbed`` unless the
    testbed contains real participants' data.

    Attributes
    ----------
    log : DataFrame
        One row per decision, in the columns and units that the study reads, before its
        transformations.
    study : dict
        Study settings that describe `log`, including the complete algorithm.
    testbed : Testbed
        The testbed on which the trial was simulated.
    variant : str
        Name of the testbed's variant.
    notes : list of str
        Warnings about the testbed and the algorithm.
    is_audited_on_testbed : bool
        Whether the saved study names any saved testbed as the audit's null world. True if no study
        was supplied and there are two arms. The attribute `study` does not name the testbed.
    """

    log: pd.DataFrame
    study: dict[str, Any]
    testbed: Testbed
    variant: str
    notes: list[str]
    is_audited_on_testbed: bool

    @property
    def is_private(self) -> bool:
        """Whether the testbed contains real participants' data."""
        return self.testbed.is_private

    def summary(self) -> str:
        """Return the trial's size, its number of treated decisions and the notes, as plain text."""
        reference = self.study["columns"].get("action_labels", [0])[0]
        treated_count = (self.log["action"] != reference).sum()
        available_count = self.log["available"].sum()
        headline = (
            f"{self.study['name']}, for {len(self.testbed.participants)} participants and "
            f"{self.study['days']} days, on the variant {self.variant}. "
            f"It treated at {treated_count:,} of {available_count:,} available decisions."
        )
        return "\n".join([headline, *self.notes])

    def write(self, directory: Path) -> None:
        """Write the log, study, run record and any synthetic testbed to the staging `directory`."""
        study = dict(self.study)
        # A private testbed is not copied, because it contains each participant's residual series.
        if not self.is_private:
            (directory / _TESTBED_DIRECTORY).mkdir()
            write_testbed(self.testbed, directory / _TESTBED_DIRECTORY)
            if study.get("graph") == self.testbed.graph.text:
                study["graph"] = f"{_TESTBED_DIRECTORY}/{GRAPH_FILE}"
            if self.is_audited_on_testbed:
                study["audit"] = {**study["audit"], "testbed": _TESTBED_DIRECTORY}
        record = {
            "settings": study,
            "seed": study["audit"]["algorithm_seed"],
            "variant": self.variant,
            "testbed_sha256": compute_testbed_hash(self.testbed),
        }
        write_table(self.log, directory / "log.csv")
        text = format_toml(study, PRIVATE_TESTBED_NOTE if self.is_private else "")
        (directory / "study.toml").write_text(text, encoding="utf-8")
        write_run_record(directory, "simulate", record)


@coerce_arguments
@record_inputs
def simulate(
    experiment: ExperimentSource = None,
    *,
    algorithm: Any = "brlsvi",
    settings: Mapping[str, Any] | None = None,
    testbed: TestbedSource = None,
    study: StudySource | None = None,
    variant: str | None = None,
    no_effect: bool = False,
    variants: Sequence[str] | None = None,
    participants: int | Sequence[str | int] | None = None,
    days: int | None = None,
    repeats: int | None = None,
    noise: NoiseMode | None = None,
    seed: int | None = None,
    recruitment: float | None = None,
    dropout: float | None = None,
    availability: float | str | Sequence[float] | None = None,
) -> SimulateResult:
    """Simulate one trial of an algorithm on a testbed, and return its log and study.

    The trial is the first repeat of the corresponding call of `compare`. Arguments replace the
    settings of `experiment`, and the defaults below apply if neither is given.

    Parameters
    ----------
    experiment : str, Path or mapping, optional
        Experiment file in TOML, or the equivalent settings (see ``docs/compare.md``).
    algorithm : str, Path, mapping, class or object, default "brlsvi"
        Algorithm in any form that `jitaikit.algorithm` accepts, or the name of an
        ``[algorithm.NAME]`` section of `experiment`.
    settings : mapping, optional
        Settings of the algorithm, which override those in `experiment`.
    testbed : Testbed, str, Path or mapping, optional
        Any source that `load_testbed` accepts, such as a directory, a graph or beliefs. The default
        is 42 synthetic participants on the HeartSteps graph.
    study : str, Path, mapping or Study, optional
        Study that defines the features, costs and update schedule, unless `algorithm` is itself a
        study. By default, the algorithm uses the testbed's variables.
    variant : str, optional
        Testbed variant to simulate. The default is the first of `variants`.
    no_effect : bool, default False
        Remove every effect of the action from the testbed.
    variants : str or sequence of str, optional
        As for `compare`, but only the first is used. The default is the first variant that
        `experiment` defines, or else "vanilla".
    participants : int or sequence of str or int, optional
        Number of participants to generate from beliefs or a graph, or the ids of a subset of the
        testbed's participants. The default is all participants.
    days : int, optional
        Number of days per participant, from 1 to 3,660. The default is 252.
    repeats : int, optional
        Accepted as for `compare`, but has no effect: one trial is simulated.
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

    Returns
    -------
    SimulateResult
        The log, the study that describes it, and the testbed.

    Raises
    ------
    InputError
        If a setting, the testbed or the algorithm is invalid, the algorithm does not suit the
        testbed, or `experiment` has settings of the algorithm that remain to be tuned.

    Examples
    --------
    Simulate 42 synthetic participants for 10 days, with 5 decisions a day.

    >>> import jitaikit
    >>> trial = jitaikit.simulate(algorithm="thompson", days=10)
    >>> len(trial.log)
    2100
    >>> jitaikit.replay(trial.log, trial.study).check.status
    'matches'
    """
    options = select_arguments(locals(), Experiment.model_fields.keys() - {"algorithm", "variant"})
    plan = read_experiment(experiment, **options)
    output = simulate_experiment(plan, algorithm, settings, testbed, study, variant, no_effect)
    return SimulateResult(**output._asdict())

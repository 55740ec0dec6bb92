"""The public functions `algorithm` and `check_algorithm`."""

from pathlib import Path
from typing import Any

from jitaikit.api.arguments import coerce_arguments
from jitaikit.causal.graph import Graph
from jitaikit.design.candidates import build_candidate
from jitaikit.io.tables import TableSource
from jitaikit.study.algorithm import StudyAlgorithm, is_study_source, resolve_algorithm
from jitaikit.study.study import StudySource, read_study
from jitaikit.testbeds.loader import TestbedSource, load_testbed
from jitaikit.trial.loader import read_trial


def algorithm(
    name: Any,
    graph: str | Path | Graph | None = None,
    *,
    study: StudySource | None = None,
    testbed: TestbedSource = None,
    **settings: Any,
) -> StudyAlgorithm:
    """Build an algorithm from its name, with modified settings.

    A catalogue algorithm or a custom one requires `graph`, `study` or `testbed` to define its
    variables. A study defines its own.

    Parameters
    ----------
    name : str, Path, mapping, class or object
        A catalogue name such as "brlsvi" or "thompson" (see ``docs/algorithms.md``); a study, as a
        path, preset name or mapping; a custom algorithm, as a class, an instance, "file.py:name" or
        "module:name"; or an algorithm that this function returned.
    graph : str, Path or Graph, optional
        Causal graph, as a path, preset name, text or parsed graph. It replaces the study's graph,
        and is ignored if `testbed` is given.
    study : str, Path, mapping or Study, optional
        Study that defines the features, costs and update schedule.
    testbed : Testbed, str, Path or mapping, optional
        Any source that `load_testbed` accepts. The result is then the algorithm that `compare` runs
        on that testbed, including the testbed's scales for a catalogue algorithm.
    **settings
        Settings to replace, named as in the study's ``[algorithm]`` section. For a custom class,
        they are its constructor's keyword arguments.

    Returns
    -------
    Algorithm
        The configured algorithm, for use in `simulate`, `audit`, `Person` and so on.

    Raises
    ------
    InputError
        If `name` or a setting is invalid, or nothing defines the algorithm's variables.
    """
    study = None if study is None else read_study(study)
    if testbed is not None:
        return build_candidate(load_testbed(testbed), name, settings, study).algorithm
    if graph is not None:
        if is_study_source(name) and study is None:
            name, study = None, read_study(name)
        study = study.replace_settings(graph=graph) if study else read_study({"graph": graph})
    return resolve_algorithm(name, study, settings)


@coerce_arguments
def check_algorithm(algorithm: Any, log: TableSource, study: StudySource) -> None:
    """Check that a custom algorithm satisfies the algorithm contract.

    The algorithm is run on a few participants of `log`. The checks detect unseeded randomness,
    learning in `decide`, state shared between runs or participants, dependence on the trial's
    length or on participants who have not yet entered, modified inputs, and invalid probabilities
    or forecasts.

    Parameters
    ----------
    algorithm : class, object or str
        The custom algorithm, or a reference to it as "file.py:name" or "module:name".
    log : str, Path or DataFrame
        Trial log, with one row per decision.
    study : str, Path, mapping or Study
        Study that describes the log: a TOML file, a preset name or the equivalent settings.

    Raises
    ------
    InputError
        If the algorithm violates the contract or raises an exception, or the log or study is
        invalid. The message identifies the violation.
    """
    read_trial(log, read_study(study), algorithm)

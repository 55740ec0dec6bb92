"""Every algorithm with every command, from Python and from the command line."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
from numpy.testing import assert_allclose
from support import pilot_project

import jitaikit
from jitaikit.algorithms.registry import CATALOGUE
from jitaikit.algorithms.rlsvi.settings import Rlsvi

FIXED_POLICIES = "random", "always", "never"
CUSTOM_ALGORITHMS = "custom.py:Plain", "custom.py:Batched"
# The algorithms that require binary rewards are tested in test_arms.py.
BUILT_IN_ALGORITHMS = [name for name in CATALOGUE if name not in ("logistic", "beta-bernoulli")]
ALGORITHMS = [*BUILT_IN_ALGORITHMS, "deploy.toml", "heartsteps", *CUSTOM_ALGORITHMS]
# Error patterns of the unsupported (algorithm, command) pairs that docs/algorithms.md lists.
EXPECTED_ERRORS = {
    **{
        ("planner", command): "true equations"
        for command in ("replay", "audit", "calibrate", "size", "priors", "Person")
    },
    **{(name, "audit"): "nothing adapted" for name in FIXED_POLICIES},
    **{(name, "calibrate"): "does not learn" for name in FIXED_POLICIES},
    **{(name, "size"): "never randomises" for name in FIXED_POLICIES[1:]},
    **{(name, "priors"): "no priors" for name in (*FIXED_POLICIES, *CUSTOM_ALGORITHMS)},
    ("graph", "Person"): "pooled = false",
}
DAY_COUNT = 12
SIMULATION_OPTIONS = {"trials": 2, "resamples": 19}

pytestmark = pytest.mark.parametrize("algorithm", ALGORITHMS)


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    files = {
        "day.graph": pilot_project.GRAPH,
        "pilot.toml": pilot_project.PILOT_TOML,
        "deploy.toml": pilot_project.DEPLOYMENT_TOML,
        "custom.py": pilot_project.ALGORITHM_SOURCE,
        "walks.graph": pilot_project.HEARTSTEPS_GRAPH,
    }
    for name, text in files.items():
        (directory / name).write_text(text)
    pilot_project.simulate_pilot().to_csv(directory / "pilot.csv", index=False)
    fit = jitaikit.fit_testbed(directory / "pilot.csv", directory / "pilot.toml")
    fit.save(directory / "testbed")
    return directory


@pytest.fixture(params=["python", "command line"])
def runner(request, project_directory, run_cli, tmp_path, monkeypatch):
    """A function that runs a command in a copy of the project and returns its output path."""
    shutil.copytree(project_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_command(command, *arguments, **options):
        output_path = Path(f"out-{len(list(tmp_path.glob('out-*')))}")
        if request.param == "python":
            function = getattr(jitaikit, {"size": "trial_size"}.get(command, command))
            function(*arguments, **options).save(output_path)
            return output_path
        flags = []
        for name, value in options.items():
            flags += [f"--{name}", ",".join(map(str, value)) if isinstance(value, list) else value]
        status, output = run_cli(command, *arguments, *flags, "--out", output_path)
        if status:
            assert status == 2 and not output_path.exists()
            raise jitaikit.InputError(output)
        return output_path

    return run_command


def get_testbed_path(algorithm):
    return "walks.graph" if algorithm == "heartsteps" else "testbed"


def simulate_trial(runner, algorithm):
    """Return the path of a simulated log, and the options that other commands need to read it."""
    directory = runner(
        "simulate", testbed=get_testbed_path(algorithm), algorithm=algorithm, days=DAY_COUNT
    )
    custom_options = {"algorithm": algorithm} if algorithm in CUSTOM_ALGORITHMS else {}
    return directory / "log.csv", {"study": directory / "study.toml", **custom_options}


def run_comparison(runner, algorithm, *arguments, **options):
    """Run `compare` on the testbed for `algorithm`, and return the output directory."""
    defaults = {"testbed": get_testbed_path(algorithm), "algorithms": [algorithm]}
    return runner("compare", *arguments, **defaults | options, days=DAY_COUNT, jobs=1)


def check_expected_error(algorithm, command, function):
    """If the pair is in `EXPECTED_ERRORS`, assert that `function` raises and return True."""
    if error_pattern := EXPECTED_ERRORS.get((algorithm, command)):
        with pytest.raises(jitaikit.InputError, match=error_pattern):
            function()
    return error_pattern is not None


def test_compare_selects_setting_with_highest_gain(algorithm, runner):
    setting, values = "ridge", [1, 30]
    if algorithm in CUSTOM_ALGORITHMS:
        setting, values = "boldness", [0, 0.05]
    elif algorithm in FIXED_POLICIES:
        setting, values = "probability", [0.2, 0.9]
    elif algorithm in ("graph", "planner"):
        setting, values = "clip", [[0.1, 0.9], [0.4, 0.6]]
    elif algorithm not in CATALOGUE:
        setting, values = "allocation.low", [0.1, 0.45]
    experiment = {"algorithm": {algorithm: {"tune": {setting: values}}}, "tuning": {"repeats": 2}}
    Path("experiment.toml").write_text(tomli_w.dumps(experiment))

    output_directory = run_comparison(runner, algorithm, "experiment.toml", repeats=2)

    tuning = pd.read_csv(output_directory / "tuning.csv")
    assert [json.loads(settings)[setting] for settings in tuning["settings"]] == values
    assert tuning["gain"].nunique() == 2 and tuning["chosen"][tuning["gain"].idxmax()]
    assert pd.read_csv(output_directory / "summary.csv")["algorithm"].tolist() == [algorithm]


def test_compare_and_replay_match_simulated_decisions(algorithm, runner):
    log_path, options = simulate_trial(runner, algorithm)
    log = pd.read_csv(log_path)
    output_directory = run_comparison(runner, algorithm, repeats=1)
    totals = log.groupby("participant", sort=False)[["action", "available"]].sum()
    assert_allclose(
        pd.read_csv(output_directory / "participants.csv")["send_rate"],
        totals["action"] / totals["available"],
    )

    if check_expected_error(algorithm, "replay", lambda: runner("replay", log_path, **options)):
        return
    actual = pd.read_csv(runner("replay", log_path, **options))
    assert_allclose(actual["probability"], log["probability"], atol=1e-9)
    if algorithm in ("deploy.toml", "heartsteps"):
        for replay_options in {"study": algorithm}, {**options, "algorithm": algorithm}:
            actual = pd.read_csv(runner("replay", log_path, **replay_options))
            assert_allclose(actual["probability"], log["probability"], atol=1e-9)


def test_audit_replays_simulated_log_and_gives_p_values(algorithm, runner):
    log_path, options = simulate_trial(runner, algorithm)

    def run_audit():
        return runner("audit", log_path, **options, resamples=19, jobs=1)

    if not check_expected_error(algorithm, "audit", run_audit):
        output_directory = run_audit()
        record = json.loads((output_directory / "run.json").read_text())
        assert record["replay"]["status"] == "matches"
        overall_rows = pd.read_csv(output_directory / "trial.csv").query("question == 'overall'")
        assert overall_rows["p_value"].between(0.05, 1).all()


@pytest.mark.parametrize("command", ["calibrate", "size"])
def test_power_simulation_detects_large_effect(algorithm, runner, command):
    log_path, options = simulate_trial(runner, algorithm)
    effect = 5 if algorithm == "heartsteps" else 300
    power_options = {"questions": ["overall"], "effects": [effect]}
    if command == "size":
        power_options = {
            "question": "overall",
            "effect": effect,
            "participants": [12],
            "days": [30],
        }
        if algorithm != "heartsteps":
            # Size the trial from a pilot that used a different algorithm.
            log_path, options = "pilot.csv", {"study": "pilot.toml", "algorithm": algorithm}
            if algorithm in CATALOGUE and issubclass(CATALOGUE[algorithm].settings_type, Rlsvi):
                options = {"study": runner("priors", log_path, **options)}

    def run_simulation():
        return runner(command, log_path, **options, **power_options, **SIMULATION_OPTIONS, jobs=1)

    if not check_expected_error(algorithm, command, run_simulation):
        # srlsvi decides once a day, so some participants of this short trial are never treated.
        min_rate = 0.5 if (algorithm, command) == ("srlsvi", "calibrate") else 1
        rate_column = "primary_rate" if algorithm in FIXED_POLICIES else "rate"
        assert pd.read_csv(run_simulation() / "rates.csv")[rate_column].iloc[-1] >= min_rate


def test_priors_study_runs_in_compare(algorithm, runner):
    log_path, study = "pilot.csv", "pilot.toml"
    if algorithm == "heartsteps":
        log_path, study = simulate_trial(runner, algorithm)[0], algorithm

    def run_priors():
        return runner("priors", log_path, study=study, algorithm=algorithm)

    if not check_expected_error(algorithm, "priors", run_priors):
        study_path = run_priors()
        expected_name = algorithm if algorithm in CATALOGUE else "thompson"
        assert jitaikit.algorithm(study_path).settings.name == expected_name
        directory = run_comparison(runner, algorithm, algorithms=[str(study_path)], repeats=2)
        assert np.isfinite(pd.read_csv(directory / "summary.csv")["gain"]).all()


def test_person_reproduces_simulated_probabilities(algorithm, project_directory, monkeypatch):
    monkeypatch.chdir(project_directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    trial = jitaikit.simulate(
        testbed=get_testbed_path(algorithm), algorithm=algorithm, days=DAY_COUNT, seed=4
    )
    if check_expected_error(algorithm, "Person", lambda: jitaikit.Person(trial.study)):
        if algorithm == "planner":
            return
        settings = {"pooled": False}
        trial = jitaikit.simulate(
            testbed="testbed", algorithm=algorithm, settings=settings, days=DAY_COUNT, seed=4
        )
    participant = trial.log["participant"].iloc[-1]
    rows = trial.log[trial.log["participant"] == participant]
    is_custom = algorithm in CUSTOM_ALGORITHMS
    person = jitaikit.Person(
        algorithm if is_custom else trial.study,
        study=trial.study if is_custom else None,
        participant=participant,
        seed=4,
    )
    after_columns, night_columns = (
        (["reward"], []) if algorithm == "heartsteps" else (["steps"], ["tired"])
    )
    before_columns = set(rows.columns[6:-1]) - {*after_columns, *night_columns}

    actual = pilot_project.replay_participant(
        person, rows, before_columns, after_columns, night_columns
    )

    assert_allclose(actual, rows["probability"], atol=1e-9)

"""Commands preserve their inputs, detect stale files and declare participant data in outputs."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tomli_w
from support.small_trials import make_study, simulate_trial
from support.synthetic_audits import make_audit_result

import jitaikit
from jitaikit.errors import InputError

GRAPH = (
    "slots = 3\nhome [before binary]\naction [action]\nsteps [after reward]\n{home action} -> steps"
)
CUSTOM_ALGORITHM_SOURCE = """
class Constant:
    def decide(self, state):
        return 0.5, 0.0

    def update(self, rows):
        pass
"""


@pytest.fixture(scope="module")
def pilot_directory(tmp_path_factory):
    """A log with identifying ids that is not marked synthetic, and the testbed fitted to it."""
    directory = tmp_path_factory.mktemp("pilot")
    log = simulate_trial()
    log.assign(id="MRN" + log["id"]).to_csv(directory / "log.csv", index=False)
    study = make_study(name="Synthetic cannabinoids", audit={"questions": ["overall"]})
    (directory / "study.toml").write_text(tomli_w.dumps(study))
    (directory / "day.graph").write_text(GRAPH)
    (directory / "custom.py").write_text(CUSTOM_ALGORITHM_SOURCE)
    input_paths = (directory / name for name in ("log.csv", "study.toml", "day.graph"))
    jitaikit.fit_testbed(*input_paths).save(directory / "tb")
    return directory


def read_all_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return "".join(path.read_bytes().decode(errors="ignore") for path in paths)


def test_overwrite_rejects_direct_and_indirect_inputs(pilot_directory, run_cli, tmp_path):
    shutil.copytree(pilot_directory / "tb", testbed_directory := tmp_path / "tb")
    expected_content = read_all_files(testbed_directory)
    log_path, study_path = pilot_directory / "log.csv", pilot_directory / "study.toml"
    testbed_study = make_study(audit={"questions": ["overall"], "testbed": "tb"})
    (testbed_study_path := tmp_path / "study.toml").write_text(tomli_w.dumps(testbed_study))
    graph_study = make_study(graph="tb/graph.graph")
    (graph_study_path := tmp_path / "graph_study.toml").write_text(tomli_w.dumps(graph_study))
    (experiment_path := tmp_path / "experiment.toml").write_text('testbed = "tb"')

    for command in (
        ["audit", log_path, "--study", study_path, "--testbed", testbed_directory],
        ["calibrate", log_path, "--study", testbed_study_path],
        ["effects", log_path, "--study", graph_study_path],
        ["compare", experiment_path],
        ["simulate", "--testbed", testbed_directory / "testbed.json"],
    ):
        status, output = run_cli(*command, "--out", testbed_directory, "--overwrite")
        assert status == 2 and "replace the input" in output, output
    with pytest.raises(InputError, match=r"replace the input.*graph\.graph"):
        jitaikit.effects(log_path, graph_study_path).save(testbed_directory, overwrite=True)
    algorithm_path = shutil.copy(pilot_directory / "custom.py", tmp_path)
    replay = jitaikit.replay(log_path, study_path, algorithm=f"{algorithm_path}:Constant")
    with pytest.raises(InputError, match=r"replace the input.*custom\.py"):
        replay.save(algorithm_path, overwrite=True)
    assert read_all_files(testbed_directory) == expected_content


def test_simulate_on_private_testbed_omits_ids_and_stays_private(pilot_directory, tmp_path):
    options = {"testbed": pilot_directory / "tb", "days": 12}
    trial = jitaikit.simulate(algorithm="brlsvi", **options)
    trial.save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"log.csv", "study.toml", "run.json"}
    assert "MRN" not in read_all_files(tmp_path) and not trial.study["synthetic"]
    assert json.loads((tmp_path / "run.json").read_text())["holds_participants_data"]
    assert jitaikit.replay(tmp_path / "log.csv", tmp_path / "study.toml").passed

    comparison = jitaikit.compare(algorithms=["brlsvi"], repeats=1, **options)
    assert comparison.gains["send_rate"].item() == pytest.approx(
        trial.log["action"].sum() / trial.log["available"].sum()
    )
    assert comparison.is_private and "MRNp0" in set(comparison.participants["participant"])


def test_priors_study_does_not_inherit_synthetic_flag():
    assert not jitaikit.priors(simulate_trial(), make_study(synthetic=True)).study.origin


def test_outputs_omit_absolute_paths_and_declare_ids(pilot_directory, run_cli, tmp_path):
    testbed_directory, log_path = pilot_directory / "tb", pilot_directory / "log.csv"
    testbed_study = make_study(audit={"questions": ["overall"], "testbed": str(testbed_directory)})
    (study_path := pilot_directory / "testbed_study.toml").write_text(tomli_w.dumps(testbed_study))
    algorithm = f"{pilot_directory / 'custom.py'}:Constant"
    log_arguments = [log_path, "--study", pilot_directory / "study.toml"]
    log_and_testbed_arguments = [log_path, "--study", study_path]
    testbed_arguments = ["--testbed", testbed_directory, "--days", 9]
    count_arguments = ["--resamples", 19, "--trials", 1]
    arguments_by_command = {
        "audit": [*log_arguments, "--algorithm", algorithm, "--resamples", 19],
        "effects": log_and_testbed_arguments,
        "priors": log_and_testbed_arguments,
        "fit-testbed": [*log_and_testbed_arguments, "--graph", pilot_directory / "day.graph"],
        "calibrate": [*log_arguments, *count_arguments, "--effects", 0],
        "size": [*log_and_testbed_arguments, *count_arguments, "--effect", 1, "--participants", 6],
        "compare": [*testbed_arguments, "--algorithms", f"{algorithm},always", "--repeats", 2],
        "simulate": [*testbed_arguments, "--algorithm", algorithm],
    }
    for command, arguments in arguments_by_command.items():
        (output_directory := tmp_path / command).mkdir()
        status, output = run_cli(command, *arguments, "--out", output_directory / "result")
        text = read_all_files(output_directory)
        assert status == 0, command
        assert str(pilot_directory) not in text and str(tmp_path) not in text, command
        if "MRN" in text:
            assert '"holds_participants_data": true' in text and "hold participants' data" in text
            assert "participants' data" in " ".join(output.split())


@pytest.mark.skipif(sys.platform == "win32", reason="relies on POSIX permissions")
def test_overwrite_preserves_file_permissions(pilot_directory, tmp_path):
    for result in (
        jitaikit.init(pilot_directory / "log.csv"),
        jitaikit.effects(simulate_trial(), make_study()),
    ):
        result.save(output_path := tmp_path / type(result).__name__)
        paths = [output_path] if output_path.is_file() else list(output_path.iterdir())
        for path in paths:
            path.chmod(0o640)
        result.save(output_path, overwrite=True)
        assert {path.stat().st_mode & 0o777 for path in paths} == {0o640}


@pytest.mark.parametrize("has_hash", [True, False])
def test_load_audit_rejects_draws_from_different_run(has_hash, tmp_path):
    for name, questions in ("a", ["overall", "home"]), ("b", ["home", "overall"]):
        make_audit_result(["p1", "p2", "p3"], questions).save(tmp_path / name)
    if not has_hash:
        record = json.loads((path := tmp_path / "a/run.json").read_text())
        del record["draws_sha256"]
        path.write_text(json.dumps({**record, "versions": {"jitaikit": "0.1.0", "numpy": "1"}}))
        jitaikit.load_audit(tmp_path / "a").save(tmp_path / "copy")
        assert json.loads((tmp_path / "copy/run.json").read_text())["versions"]["numpy"] == "1"
    shutil.copy(tmp_path / "b/draws.npz", tmp_path / "a")
    with pytest.raises(InputError, match=r"draws\.npz.*run\.json"):
        jitaikit.load_audit(tmp_path / "a")


def test_cli_redirects_non_ascii_output_in_windows_code_page(tmp_path):
    simulate_trial().rename(columns={"home": "在宅"}).to_csv(log_path := tmp_path / "log.csv")
    make_audit_result(["p1"], ["在宅"]).save(tmp_path / "audit")

    def run_command(*arguments):
        command = [sys.executable, "-m", "jitaikit", *arguments]
        return subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "cp1252"})

    assert "在宅" in run_command("init", log_path).decode()
    assert rb"\u5728" in run_command("report", tmp_path / "audit", "--out", tmp_path / "copy")


# These stubs replace SLURM and bind to loopback. Before the job exits, a client without the TLS
# key tries to connect to the job's scheduler.
SHELL_STUBS = """
hostname() { echo 127.0.0.1; }
srun() { exec "$@" --host 127.0.0.1; }
jitaikit() {
    python -m jitaikit "$@" --trials 1 --resamples 19 --effects 0
    stat -c %a "$keys" > mode
    python unauthenticated_client.py "$keys/scheduler.json"
}
"""
UNAUTHENTICATED_CLIENT_SOURCE = """
import json, socket, ssl, sys, urllib.error, urllib.request
scheduler = json.load(open(sys.argv[1]))
assert scheduler["address"].startswith("tls://127.0.0.1:")
context = ssl.create_default_context()
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
try:
    scheduler_port = int(scheduler["address"].split(":")[-1])
    connection = socket.create_connection(("127.0.0.1", scheduler_port), 20)
    assert context.wrap_socket(connection).recv(1) == b""
except (ssl.SSLError, ConnectionError):
    pass
try:
    http_port = scheduler["services"]["dashboard"]
    handlers = urllib.request.HTTPSHandler(context=context), urllib.request.ProxyHandler({})
    urllib.request.build_opener(*handlers).open(f"http://127.0.0.1:{http_port}/json/identity.json")
    sys.exit("The scheduler served /json/identity.json without authentication.")
except urllib.error.HTTPError as error:
    assert error.code == 404
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the SLURM script requires Linux")
def test_slurm_script_runs_and_rejects_unauthenticated_clients(pilot_directory, tmp_path):
    pytest.importorskip("distributed")
    manual = (Path(__file__).parents[2] / "docs/big-runs.md").read_text()
    (slurm_script,) = re.findall(r"#!/bin/bash\n(.*?)```", manual, re.DOTALL)
    for name in "log.csv", "study.toml":
        shutil.copy(pilot_directory / name, tmp_path)
    (tmp_path / "unauthenticated_client.py").write_text(UNAUTHENTICATED_CLIENT_SOURCE)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = ["bash", "-c", SHELL_STUBS + slurm_script]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=200)
    assert len(pd.read_csv(tmp_path / "calibration/rates.csv")) == 1
    assert (tmp_path / "mode").read_text() == "700\n" and not list(tmp_path.glob("dask-*"))

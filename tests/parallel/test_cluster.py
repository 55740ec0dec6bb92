import json
import os
import re
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from jitaikit.errors import InputError
from jitaikit.parallel import cluster
from jitaikit.parallel.execution import Execution, run_tasks


@pytest.fixture(scope="module")
def dask_cluster(tmp_path_factory, wait_until):
    """The scheduler file and the processes of a scheduler and two workers on loopback."""
    distributed = pytest.importorskip("distributed")
    directory = tmp_path_factory.mktemp("dask")
    scheduler_file = directory / "scheduler.json"
    shared_options = ["--host", "127.0.0.1", "--scheduler-file", scheduler_file]
    shared_options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler_arguments = ["distributed.cli.dask_scheduler", "--port", "0"]
    worker_arguments = ["distributed.cli.dask_worker", "--nthreads", "1", "--no-nanny"]
    worker_arguments += ["--local-directory", directory]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", *arguments, *shared_options], stderr=subprocess.DEVNULL
        )
        for arguments in (scheduler_arguments, worker_arguments, worker_arguments)
    ]
    try:
        wait_until(scheduler_file.exists)
        with distributed.Client(scheduler_file=scheduler_file, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield scheduler_file, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def make_sampling_function():
    def run_task(task):
        time.sleep(0.03)
        if task < 0:
            raise InputError("Negative task index.")
        return {"draws": np.random.default_rng(task).random(3), "process": np.array(os.getpid())}

    return run_task


def test_cluster_matches_local_result_and_handles_worker_and_scheduler_loss(dask_cluster):
    scheduler_file, (scheduler, *workers) = dask_cluster
    address = json.loads(scheduler_file.read_text())["address"]
    expected = [np.random.default_rng(task).random(3) for task in range(40)]

    def run_and_get_pids(address_or_file, process_to_kill=None):
        def on_progress(label, completed_count, total_count):
            if process_to_kill and completed_count == 10:
                process_to_kill.kill()

        execution = Execution(cluster=address_or_file, progress=on_progress)
        results = run_tasks(make_sampling_function(), range(40), execution, "")
        np.testing.assert_array_equal([result["draws"] for result in results], expected)
        return {int(result["process"]) for result in results}

    assert run_and_get_pids(str(scheduler_file)) == {worker.pid for worker in workers}
    with pytest.raises(InputError, match="Negative task index"):
        run_tasks(make_sampling_function(), [1, -1], Execution(cluster=address), "")
    run_and_get_pids(address, process_to_kill=workers[0])
    with pytest.raises(InputError, match=f"{re.escape(address)}.*lost"):
        run_and_get_pids(address, process_to_kill=scheduler)


def test_run_tasks_rejects_unreachable_scheduler(monkeypatch, tmp_path):
    pytest.importorskip("distributed")
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        for address_or_file, pattern in (
            (address, f"at {re.escape(address)}"),
            (str(tmp_path / "absent.json"), r"absent\.json.*file"),
        ):
            with pytest.raises(InputError, match=pattern):
                run_tasks(make_sampling_function(), [1], Execution(cluster=address_or_file), "")

import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from jitaikit.errors import InputError
from jitaikit.parallel import pool
from jitaikit.parallel.execution import (
    Execution,
    get_shared_pool_execution,
    run_tasks,
    use_worker_pool,
)


def has_terminated(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def make_blocking_function(tmp_path, monkeypatch):
    """Make a task function that blocks in the calling process until a worker has run a task."""
    monkeypatch.setattr(pool, "WORKER_START_DELAY_SECONDS", 0.01)
    caller_pid, marker_path = os.getpid(), tmp_path / "worker"

    def make_function(worker_callback):
        def run_task(task):
            if os.getpid() != caller_pid:
                marker_path.touch()
                worker_callback()
            deadline = time.monotonic() + 60
            while not marker_path.exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            return {"square": np.array(task**2), "process": np.array(os.getpid())}

        return run_task

    return make_function


def test_worker_runs_closure_and_terminates_with_execution(make_blocking_function, get_squares):
    progress_calls = []
    execution = Execution(jobs=2, progress=lambda *state: progress_calls.append(state))
    results = run_tasks(
        make_blocking_function(lambda: print("worker output")), range(9), execution, "Squaring"
    )
    assert get_squares(results) == [task**2 for task in range(9)]
    assert progress_calls == [("Squaring", completed_count, 9) for completed_count in range(10)]
    (worker_pid,) = {int(result["process"]) for result in results} - {os.getpid()}
    worker = psutil.Process(worker_pid)
    assert worker.environ()["OPENBLAS_NUM_THREADS"] == "1"
    del execution
    assert has_terminated(worker)


def test_task_of_crashed_worker_is_rerun(make_blocking_function, get_squares):
    with pytest.warns(RuntimeWarning, match="worker failed"):
        results = run_tasks(
            make_blocking_function(lambda: os._exit(1)), range(4), Execution(jobs=2), ""
        )
    assert get_squares(results) == [0, 1, 4, 9]


def test_task_exception_propagates_to_caller(make_blocking_function):
    run_blocking_task = make_blocking_function(lambda: None)

    def run_task(task):
        result = run_blocking_task(task)
        if task == 1:
            raise InputError("Task 1 failed.")
        return result

    with pytest.raises(InputError, match="Task 1 failed"):
        run_tasks(run_task, range(4), Execution(jobs=2), "")


def test_short_and_nested_runs_start_no_worker(monkeypatch, get_squares):
    executor_calls = []
    monkeypatch.setattr(pool, "ProcessPoolExecutor", lambda *_, **__: executor_calls.append(1))
    monkeypatch.setattr(pool, "WORKER_START_DELAY_SECONDS", 30)

    def run_task(task):
        return run_tasks(lambda _: {"square": np.array(task**2)}, [1, 2], Execution(), "")[0]

    assert get_squares(run_tasks(run_task, range(3), Execution(), "")) == [0, 1, 4]
    assert run_tasks(run_task, [], Execution(), "") == executor_calls == []


@pytest.mark.parametrize("jobs", [0, -1, 1.5, True, 10**6])
def test_execution_rejects_invalid_jobs(jobs):
    with pytest.raises(InputError, match=rf"jobs.*{jobs}"):
        Execution(jobs=jobs)


# Like a user's script, it has no `__main__` guard and defines a class. The class has a set, whose
# iteration order differs between processes.
SCRIPT = """
import os, pathlib, time, numpy as np, typer
from jitaikit.io.outputs import open_output_file
from jitaikit.cli.runner import open_execution
from jitaikit.parallel import execution as parallel
parallel.CHECKPOINT_AFTER_SECONDS = 0

class SquareTask:
    names = {"one", "two", "three", "four"}
    def __call__(self, task):
        pathlib.Path(f"started-{task}").touch()
        while task >= 3 and os.path.exists("block"):
            time.sleep(0.02)
        return {"square": np.array(task**2)}

def main():
    output_path = pathlib.Path("out.txt")
    with open_execution(output_path, jobs=2, is_directory=False) as execution:
        results = parallel.run_tasks(SquareTask(), range(6), execution, "")
        with open_output_file(output_path, False) as path:
            path.write_text(str([int(result["square"]) for result in results]))

typer.run(main)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_interrupted_run_terminates_workers_and_resumes(signal_name, tmp_path, wait_until):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "block").touch()
    command = [sys.executable, "script.py"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        # A background test process ignores SIGINT, and its children would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until((tmp_path / "started-4").exists)
            children = psutil.Process(process.pid).children()
            process.send_signal(getattr(signal, signal_name))
            stderr = process.communicate(timeout=20)[1]
        finally:
            process.kill()
    wait_until(lambda: children and all(map(has_terminated, children)), timeout=20)
    if signal_name == "SIGINT":
        assert process.returncode == 130
        assert stderr == "Stopped. Run the same command again to resume.\n"
    assert not (tmp_path / "out.txt").exists()

    for path in (tmp_path / "block", *tmp_path.glob("started-*")):
        path.unlink()
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "out.txt").read_text() == "[0, 1, 4, 9, 16, 25]"
    remaining_names = {path.name for path in tmp_path.iterdir()}
    assert remaining_names == {"script.py", "out.txt", "started-3", "started-4", "started-5"}


def test_shared_pool_has_only_running_workers_within_context(make_blocking_function):
    execution = Execution(jobs=2)
    with use_worker_pool(execution):
        assert get_shared_pool_execution().jobs == 1
        results = run_tasks(make_blocking_function(lambda: None), range(4), execution, "")
        shared_execution = get_shared_pool_execution()
        assert shared_execution.jobs == 2 and shared_execution.pool is execution.pool
    assert len({int(result["process"]) for result in results}) == 2
    assert get_shared_pool_execution().jobs == 1

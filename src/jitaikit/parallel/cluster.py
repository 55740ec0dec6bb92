"""Execution of tasks on a Dask cluster."""

import json
import pickle
import queue
import re
import uuid
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import cloudpickle
from threadpoolctl import threadpool_limits
lazy from distributed import Client, KilledWorker

from jitaikit.errors import InputError
from jitaikit.utils.extras import require_extras
from jitaikit.version import __version__

CONNECT_TIMEOUT_SECONDS = 10
_TASKS_PER_THREAD = 4


def run_on_cluster(
    scheduler: str,
    function: Callable[[Any], Any],
    tasks: Mapping[int, Any],
    on_result: Callable[[int, Any], None],
    on_status: Callable[[str], None],
) -> None:
    """Apply `function` to each task on a Dask cluster. Dask reruns the tasks of a lost worker.

    Parameters
    ----------
    scheduler : str
        Address of the scheduler, or path of its scheduler file.
    function : callable
        Function of one task.
    tasks : mapping
        Tasks by index.
    on_result : callable
        Called with each task's index and result.
    on_status : callable
        Called with a suffix for the progress label while the cluster has no workers.

    Raises
    ------
    InputError
        If the scheduler is unreachable or lost, or if workers repeatedly terminate or have another
        version of jitaikit.
    """
    with _connect_to_scheduler(scheduler) as client, warnings.catch_warnings():
        # This warning advises scattering, but a scattered `function` is lost with its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            _dispatch_tasks(client, function, tasks, on_result, on_status)
        except KilledWorker as error:
            raise InputError(
                f"The workers of the Dask scheduler {scheduler} terminated repeatedly. Give each "
                "worker more memory, and check that jitaikit is installed on it."
            ) from error
        except (CancelledError, OSError) as error:
            raise InputError(
                f"The connection to the Dask scheduler {scheduler} was lost. Restart the "
                "scheduler, and run this again to resume."
            ) from error


def _dispatch_tasks(
    client: Any,
    function: Callable[[Any], Any],
    tasks: Mapping[int, Any],
    on_result: Callable[[int, Any], None],
    on_status: Callable[[str], None],
) -> None:
    """Submit tasks and collect results, with `_TASKS_PER_THREAD` outstanding per worker thread."""
    run_id = uuid.uuid4().hex
    function_future = client.submit(
        bytes, cloudpickle.dumps(function), key=f"jitaikit_work-{run_id}"
    )
    pending = iter(tasks)
    running: dict[Any, int] = {}
    completion_queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
    while True:
        if client.status != "running":
            raise CancelledError
        thread_count = sum(client.nthreads().values())
        if not thread_count:
            on_status(" (waiting for the cluster's workers)")
        submit_count = max(0, _TASKS_PER_THREAD * max(thread_count, 1) - len(running))
        for task_index in islice(pending, submit_count):
            task, key = cloudpickle.dumps(tasks[task_index]), (f"jitaikit-{run_id}", task_index)
            future = client.submit(_run_task, function_future, task, __version__, key=key)
            future.add_done_callback(completion_queue.put)
            running[future] = task_index
        if not running:
            return
        completed = []
        with suppress(queue.Empty):
            completed.append(completion_queue.get(timeout=1))
            while True:
                completed.append(completion_queue.get_nowait())
        for future, result in zip(completed, client.gather(completed), strict=True):
            on_result(running.pop(future), result)


def _run_task(pickled_function: bytes, pickled_task: bytes, client_version: str) -> Any:
    if client_version != __version__:
        raise InputError(
            f"The cluster has jitaikit {__version__}. Install {client_version} there too."
        )
    # Each task unpickles a separate copy, since a worker's threads must not share it.
    function = pickle.loads(pickled_function)
    threadpool_limits(1)
    return function(pickle.loads(pickled_task))


def _connect_to_scheduler(scheduler: str) -> Any:
    with require_extras():
        client_type = Client
    address = scheduler
    if not re.fullmatch(r"\w+://.+|[\w.-]+:\d+", scheduler):
        # The file is read here, since Dask would wait indefinitely for a missing one.
        try:
            address = str(json.loads(Path(scheduler).expanduser().read_bytes())["address"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"The cluster {scheduler!r} is neither a scheduler's file nor an address "
                "such as tcp://host:8786."
            ) from error
    try:
        return client_type(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler} ({error}). Check that it is running."
        ) from error

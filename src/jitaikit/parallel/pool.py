"""A pool of loky worker processes, which start while the calling process runs tasks."""

import os
import queue
import signal
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from importlib import import_module
from multiprocessing import resource_tracker
from typing import Any

import psutil
from loky import ProcessPoolExecutor, cpu_count
lazy import numpy as np

from jitaikit.utils.garbage_collection import reduce_gc_frequency
lazy from jitaikit.kernels.counter_random import mix_keys

# A run that finishes within this delay starts no worker.
WORKER_START_DELAY_SECONDS = 0.25
_THREAD_LIMITS = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA")}
# By default loky treats 300 MB of memory growth as a leak, and the imports alone can reach that.
_WORKER_ENVIRONMENT = {**_THREAD_LIMITS, "LOKY_MAX_MEMORY_LEAK_SIZE": "2e9"}


class WorkerPool:
    """Worker processes that share tasks with the calling process.

    The calling process reruns any task that fails in a worker, so a task's exception is raised
    there with its original traceback.
    """

    def __init__(self) -> None:
        # One single-process executor per worker, reused by later runs.
        self._executors: list[ProcessPoolExecutor] = []
        weakref.finalize(self, _stop_executors, self._executors)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WorkerPool, ()

    @property
    def worker_count(self) -> int:
        return len(self._executors)

    def close(self) -> None:
        """Kill the workers. A later run starts new ones."""
        _stop_executors(self._executors)

    def preload_worker(self, module_name: str, jobs: int | None) -> None:
        """Import `module_name` in one worker in the background, if `jobs` allows a worker."""
        if (jobs or cpu_count()) > 1:
            if not self._executors:
                self._executors.append(_create_executor())
            thread = threading.Thread(
                target=_submit_preload, args=(self._executors[0], module_name)
            )
            thread.start()
            thread.join()

    def run(
        self,
        function: Callable[[Any], Any],
        tasks: Mapping[int, Any],
        on_result: Callable[[int, Any], None],
        jobs: int | None,
    ) -> None:
        """Apply `function` to each task, in at most `jobs` processes including this one.

        `on_result` is called in this thread with each task's index and result.
        """
        worker_count = min(len(tasks), jobs or cpu_count()) - 1
        task_queue = _TaskQueue(function, tasks)
        start_timer = threading.Timer(
            0 if self._executors else WORKER_START_DELAY_SECONDS,
            _start_workers,
            (self._executors, worker_count, task_queue),
        )
        if worker_count:
            start_timer.start()
        is_complete = False
        try:
            for _ in tasks:
                on_result(*task_queue.get_next_result())
            is_complete = True
        finally:
            task_queue.pending.clear()
            start_timer.cancel()
            if worker_count:
                start_timer.join()
            if task_queue.failure or not is_complete:
                self.close()
        if task_queue.failure:
            message = f"A worker failed ({task_queue.failure}). The result is not affected."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class _TaskQueue:
    """The tasks of one run, consumed by the calling thread and by one thread per worker."""

    def __init__(self, function: Callable[[Any], Any], tasks: Mapping[int, Any]) -> None:
        self.function, self.tasks, self.pending = function, tasks, deque(tasks)
        # (task index, result), where the result is None if the task must be rerun.
        self.results: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self.failure = ""

    def get_next_result(self) -> tuple[int, Any]:
        """Return a worker's result if one is ready; else run a pending task, or wait for one."""
        index, result = self._pop_pending() if self.results.empty() else None, None
        if index is None:
            index, result = self.results.get()
        return index, self.function(self.tasks[index]) if result is None else result

    def dispatch(self, executor: ProcessPoolExecutor) -> None:
        """Run pending tasks on `executor` one at a time, until none remains or one fails."""
        _mask_interrupts()
        index = None
        try:
            # A no-op call first, so that no task is assigned to a worker that is still importing.
            executor.submit(callable, self.function).result()
            while (index := self._pop_pending()) is not None:
                future = executor.submit(self.function, self.tasks[index])
                self.results.put((index, future.result()))
        except Exception as error:
            if index is not None or self.pending:
                self.failure = repr(error)
            if index is not None:
                self.results.put((index, None))

    def _pop_pending(self) -> int | None:
        with suppress(IndexError):
            return self.pending.popleft()
        return None


def _start_workers(
    executors: list[ProcessPoolExecutor], worker_count: int, task_queue: _TaskQueue
) -> None:
    worker_count = min(worker_count, len(task_queue.pending))
    executors += [_create_executor() for _ in range(worker_count - len(executors))]
    for executor in executors[:worker_count]:
        threading.Thread(target=task_queue.dispatch, args=(executor,), daemon=True).start()


def _create_executor() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(
        1, initializer=_initialise_worker, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
    )


def _submit_preload(executor: ProcessPoolExecutor, module_name: str) -> None:
    _mask_interrupts()
    with suppress(OSError, BrokenExecutor):
        executor.submit(_load_module_and_numba, module_name)


def _load_module_and_numba(module_name: str) -> None:
    import_module(module_name)
    # The first call of any kernel initialises Numba, which takes as long as a task.
    mix_keys(np.zeros(1, np.uint64))


def _mask_interrupts() -> None:
    """Block SIGINT in this thread.

    A worker that this thread starts inherits the signal mask, so Ctrl-C cannot interrupt its start.
    """
    if hasattr(signal, "pthread_sigmask"):
        # Starting the resource tracker later would unblock SIGINT.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})


def _initialise_worker(parent_pid: int) -> None:
    """Make this worker ignore SIGINT, and exit when its parent exits or is killed."""

    def monitor_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    reduce_gc_frequency()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=monitor_parent, daemon=True).start()


def _stop_executors(executors: list[ProcessPoolExecutor]) -> None:
    while executors:
        executors.pop().shutdown(kill_workers=True)

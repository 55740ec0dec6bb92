"""Execution of independent tasks in this process, in local worker processes or on a cluster."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from jitaikit.parallel.checkpoints import CheckpointStore
from jitaikit.parallel.cluster import run_on_cluster
from jitaikit.parallel.pool import WorkerPool
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array

TaskResult = Mapping[str, Array]
# Called with a label, the number of completed tasks and the total number of tasks.
ProgressCallback = Callable[[str, int, int], None]

# Shorter runs are cheaper to repeat than to save.
CHECKPOINT_AFTER_SECONDS = 3.0
_is_in_task = ContextVar("is_in_task", default=False)
_shared_pool: ContextVar[WorkerPool | None] = ContextVar("shared_pool", default=None)


@dataclass(frozen=True)
class Execution:
    """Settings for parallel execution, checkpoints and progress. None of them changes a result.

    Pass it as `execution` to a function such as `audit` or `compare`. Calls that share an instance
    share its worker processes, which terminate when it is garbage-collected.

    Parameters
    ----------
    jobs : int, optional
        Maximum number of local processes, including the calling process. The default is the number
        of cores available to the process.
    cluster : str, optional
        Address of a Dask scheduler, such as ``"tcp://host:8786"``, or the path of its scheduler
        file. Requires ``jitaikit[cluster]``. By default, tasks run on this machine.
    checkpoints : pathlib.Path, optional
        Directory in which completed tasks are saved, so that a repeated call resumes. Saving begins
        3 seconds after `started`. By default, nothing is saved.
    progress : callable, optional
        Called as ``progress(label, completed_count, total_count)`` before the first task and after
        each task.
    pool : WorkerPool, optional
        Local worker processes. The default is a new pool, which starts workers on demand.
    started : float, optional
        Start time in seconds, from `time.monotonic`. The default is the time of construction.

    Attributes
    ----------
    jobs, cluster, checkpoints, progress, pool, started
        The parameters, read-only.

    Raises
    ------
    InputError
        If `jobs` is not an integer from 1 to 1,024.
    """

    jobs: int | None = None
    cluster: str | None = None
    checkpoints: Path | None = None
    progress: ProgressCallback | None = None
    pool: WorkerPool = field(default_factory=WorkerPool, repr=False, compare=False)
    started: float = field(default_factory=time.monotonic, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.jobs is not None:
            limits.check_count("The number of jobs", self.jobs, limits.MAX_JOBS)

    def preload_worker(self, module_name: str) -> None:
        """Import `module_name` in one local worker in the background, unless `cluster` is set."""
        if self.cluster is None:
            self.pool.preload_worker(module_name, self.jobs)


@contextmanager
def use_worker_pool(execution: Execution) -> Iterator[None]:
    """Make `get_shared_pool_execution` use the workers of `execution` within the context."""
    with _shared_pool.set(execution.pool):
        yield


def get_shared_pool_execution() -> Execution:
    """Return an execution that uses only the shared workers that are already running.

    It is for work that is too short to justify a new worker, checkpoints or progress reports.
    """
    pool = _shared_pool.get() or WorkerPool()
    return Execution(1 + pool.worker_count, pool=pool)


def run_tasks[Task](
    function: Callable[[Task], TaskResult], tasks: Sequence[Task], execution: Execution, label: str
) -> list[TaskResult]:
    """Apply `function` to each task, and return the results in task order.

    `function` and `tasks` must be serialisable by cloudpickle, which supports lambdas and closures.
    `label` is passed to the progress callback. A call from within a task runs serially.
    """
    if _is_in_task.get():
        return [function(task) for task in tasks]
    store = CheckpointStore(execution.checkpoints, function, tasks)
    results = store.load()
    pending = {index: task for index, task in enumerate(tasks) if index not in results}
    unsaved: dict[int, TaskResult] = {}

    def report_progress(suffix: str = "") -> None:
        if execution.progress:
            execution.progress(label + suffix, len(results), len(tasks))

    def record_result(task_index: int, result: TaskResult) -> None:
        results[task_index] = unsaved[task_index] = result
        if time.monotonic() - execution.started >= CHECKPOINT_AFTER_SECONDS:
            while unsaved:
                store.save(*unsaved.popitem())
        report_progress()

    report_progress()
    runner = _TaskRunner(function)
    if pending and execution.cluster is not None:
        run_on_cluster(str(execution.cluster), runner, pending, record_result, report_progress)
    elif pending:
        # Multiple BLAS threads would compete with the workers, and could round differently.
        with threadpool_limits(1):
            execution.pool.run(runner, pending, record_result, execution.jobs)
    return [results[index] for index in range(len(tasks))]


@dataclass(frozen=True)
class _TaskRunner:
    """A wrapper of a task function that makes its nested calls of `run_tasks` serial."""

    function: Callable[[Any], TaskResult]

    def __call__(self, task: Any) -> TaskResult:
        with _is_in_task.set(True):
            return self.function(task)

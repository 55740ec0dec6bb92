"""Timings of `WorkerPool` and joblib on the same audits and two cores, which justify the pool.

python benchmarks/task_runner.py (needs joblib)
"""

import subprocess
import sys
import time
from statistics import median

from synthetic_logs import simulate_log

import jitaikit
from jitaikit.parallel.pool import WorkerPool

ROUND_COUNT = 3
# (participants, days)
SIZES = ((8, 30), (40, 90), (91, 90))


def run_with_joblib(self, function, tasks, on_result, jobs):
    """Implement `WorkerPool.run` with joblib."""
    from joblib import Parallel, delayed

    results = Parallel(jobs, return_as="generator")(map(delayed(function), tasks.values()))
    for task_index, result in zip(tasks, results, strict=True):
        on_result(task_index, result)


def measure_audit(runner, participant_count, day_count):
    """Return an audit's wall seconds in a new process, so that they include worker start-up."""
    command = [sys.executable, __file__, runner, str(participant_count), str(day_count)]
    return float(subprocess.check_output(command))


if __name__ == "__main__" and sys.argv[1:]:
    if sys.argv[1] == "joblib":
        WorkerPool.run = run_with_joblib
    log = simulate_log(*map(int, sys.argv[2:]))
    start_time = time.perf_counter()
    jitaikit.audit(log, "heartsteps", jobs=2)
    print(time.perf_counter() - start_time)
elif __name__ == "__main__":
    for size in SIZES:
        rounds = [
            [measure_audit(runner, *size) for runner in ("ours", "joblib")]
            for _ in range(ROUND_COUNT)
        ]
        pool_seconds, joblib_seconds = map(median, zip(*rounds, strict=True))
        print(
            f"{size[0]} participants, {size[1]} days: {pool_seconds:.1f} s, "
            f"and with joblib {joblib_seconds:.1f} s"
        )

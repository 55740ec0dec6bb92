"""The audit's speed: per trajectory, on two cores, from command to report, and when first run.

python benchmarks/audit_speed.py [--baseline "path/to/python jax_baseline.py"] (about 12 minutes)

The baseline is a command that prints its CPU microseconds for each 450-decision trajectory of the
same regression. It is timed in turn with the audit, on the same core.
"""

import argparse
import os
import shlex
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import pandas as pd
from synthetic_logs import simulate_log
from timing import measure_command

import jitaikit
from jitaikit.study.study import read_study

ROUND_COUNT = 3
THRESHOLD_STUDY = read_study("heartsteps")
BASE_STUDY = THRESHOLD_STUDY.merge_settings(algorithm={"threshold": None})
SMOOTH_ALLOCATION = {"kind": "smooth-logistic", "low": 0.2, "high": 0.8, "steepness": 3}


@contextmanager
def bind_to_one_core():
    """Restrict this process's CPU affinity to one core within the context."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    yield
    os.sched_setaffinity(0, cores)


def measure_trajectory_time(log, study):
    """Return CPU microseconds per trajectory, including reading, replay and null model fits."""
    start_time = time.process_time()
    options = {"questions": ["overall", "variation"], "as_intended": True, "jobs": 1}
    record = jitaikit.audit(log, study, **options).record
    trajectory_count = sum(draws.null.score.size for draws in record.questions.values())
    return (time.process_time() - start_time) / trajectory_count * 1e6


def benchmark_trajectories(baseline_command):
    """Print the time per trajectory, and the speedup over `baseline_command` if there is one."""
    cases = {
        "no threshold": (simulate_log(48, 90, has_threshold=False), BASE_STUDY),
        "with the threshold": (simulate_log(48, 90), THRESHOLD_STUDY),
    }
    times_by_case, baseline_times = {name: [] for name in cases}, []
    with bind_to_one_core():
        # Load the compiled kernels before timing.
        measure_trajectory_time(simulate_log(2, 9), THRESHOLD_STUDY)
        for _ in range(ROUND_COUNT):
            if baseline_command:
                baseline_times.append(float(subprocess.check_output(shlex.split(baseline_command))))
            for name, case in cases.items():
                times_by_case[name].append(measure_trajectory_time(*case))
    if baseline_command:
        print(f"baseline: {median(baseline_times):.0f} us a trajectory")
    for name, times in times_by_case.items():
        speedups = [
            baseline / audit for baseline, audit in zip(baseline_times, times, strict=False)
        ]
        suffix = f", {median(speedups):.2f} times as fast as the baseline" if speedups else ""
        print(f"{name}: {median(times):.0f} us a trajectory{suffix}")


def benchmark_relative_costs():
    """Print the CPU time ratio of each pair of studies. Logs need not replay (`as_intended`)."""
    log = simulate_log(91, 90, has_threshold=False)
    participant_indices = pd.Series(pd.factorize(log["participant"])[0])
    pooled_study = BASE_STUDY.merge_settings(
        algorithm={"pooled": True}, columns={"date": "date", "day": None}
    )

    def build_pooled_case(entry_weeks):
        days = pd.to_timedelta(log["day"] + 7 * entry_weeks, "D")
        return log.assign(date=pd.Timestamp("2026-01-01") + days), pooled_study

    staggered_case, simultaneous_case = build_pooled_case(participant_indices), build_pooled_case(0)
    smooth_study = BASE_STUDY.merge_settings(algorithm={"allocation": SMOOTH_ALLOCATION})
    pairs = {
        "one entrant a week, against all at once": (staggered_case, simultaneous_case),
        "smooth logistic, against clipped": ((log, smooth_study), (log, BASE_STUDY)),
    }
    with bind_to_one_core():
        for name, (case, reference) in pairs.items():
            ratios = [
                measure_trajectory_time(*case) / measure_trajectory_time(*reference)
                for _ in range(ROUND_COUNT)
            ]
            print(f"{name}: {median(ratios):.2f} times the cost", flush=True)


def benchmark_calibration():
    """Print the CPU time of `calibrate` relative to the mean of an audit before and one after."""
    log = simulate_log(91, 90, has_threshold=False)

    def measure_cpu_seconds(function):
        start_time = time.process_time()
        function(log, BASE_STUDY, jobs=1)
        return time.process_time() - start_time

    functions = jitaikit.audit, jitaikit.calibrate, jitaikit.audit
    first_audit, calibration, second_audit = map(measure_cpu_seconds, functions)
    ratio = 2 * calibration / (first_audit + second_audit)
    print(f"calibrate with its defaults: {ratio:.0f} audits")


def benchmark_two_cores():
    """Print the speedup on two cores, with a new worker (cold) and with a running one (warm)."""
    log = simulate_log(91, 90, has_threshold=False)

    def measure_wall_seconds(**options):
        start_time = time.perf_counter()
        jitaikit.audit(log, BASE_STUDY, resamples=1000, **options)
        return time.perf_counter() - start_time

    warm_execution, rounds = jitaikit.Execution(jobs=2), []
    measure_wall_seconds(execution=warm_execution)
    for _ in range(ROUND_COUNT):
        serial, cold = measure_wall_seconds(jobs=1), measure_wall_seconds(jobs=2)
        warm = measure_wall_seconds(execution=warm_execution)
        rounds.append((serial, serial / cold, serial / warm))
    serial_seconds, cold_speedup, warm_speedup = map(median, zip(*rounds, strict=True))
    print(
        f"two cores on {serial_seconds:.1f} s of work: {cold_speedup:.2f} times; "
        f"{warm_speedup:.2f} if already started"
    )


def benchmark_command(directory):
    """Print the resource usage of `jitaikit audit`, and its compile time with an empty cache."""
    log_path, output_directory = directory / "log.csv", directory / "out"
    arguments = "audit", log_path, "--study", "heartsteps", "--out", output_directory, "--overwrite"
    for participant_count in (8, 91):
        simulate_log(participant_count, 90).to_csv(log_path, index=False)
        usage = sorted(measure_command(*arguments) for _ in range(ROUND_COUNT))[ROUND_COUNT // 2]
        print(f"{participant_count} participants, 90 days, 500 resamples, 4 questions: {usage}")
    print(f"its report: {(output_directory / 'report.html').stat().st_size / 1e6:.1f} MB")

    def list_cached_kernels():
        return {(path, path.stat().st_mtime_ns) for path in directory.glob("cache/**/*.nbc")}

    env = {**os.environ, "NUMBA_CACHE_DIR": str(directory / "cache")}
    cold_usage = measure_command(*arguments, "--resamples", 1, env=env)
    cached_kernels = list_cached_kernels()
    warm_usage = measure_command(*arguments, "--resamples", 1, env=env)
    recompiled_count = len(list_cached_kernels() - cached_kernels)
    compile_seconds = cold_usage.wall_seconds - warm_usage.wall_seconds
    print(f"a first run compiles for {compile_seconds:.1f} s; the next, {recompiled_count} kernels")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline")
    benchmark_trajectories(parser.parse_args().baseline)
    benchmark_relative_costs()
    benchmark_calibration()
    benchmark_two_cores()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_command(Path(directory))

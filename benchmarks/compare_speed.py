"""Timings of each learner and of a comparison, with 42 participants, 100 repeats and 252 days.

Usage: python benchmarks/compare_speed.py [TESTBED]. The default is the synthetic population.
"""

import sys
import tempfile
import time

from timing import measure_command

import jitaikit
from jitaikit.design.candidates import build_candidate
from jitaikit.design.rollouts import Rollout, run_rollouts

REPEAT_COUNT, DAY_COUNT = 100, 252
TARGET_MILLISECONDS, TARGET_SECONDS, TARGET_MEGABYTES = 2.8, 40, 1000
LEARNERS = ("brlsvi", "brlsvi-shared", "srlsvi", "rlsvi", "thompson")
COMPARED_ALGORITHMS = "brlsvi,srlsvi,rlsvi,thompson,random"


def measure_learner(name, testbed_source):
    """Return CPU milliseconds per participant and repeat, including the testbed's time."""
    testbed = jitaikit.load_testbed(testbed_source)
    rollout = Rollout(build_candidate(testbed, name), DAY_COUNT, REPEAT_COUNT, (0,))
    execution = jitaikit.Execution(jobs=1)
    # Load the compiled kernels before timing.
    run_rollouts({name: rollout._replace(day_count=9, repeat_count=1)}, execution, name)
    start_time = time.process_time()
    run_rollouts({name: rollout}, execution, name)
    return 1000 * (time.process_time() - start_time) / (len(testbed.participants) * REPEAT_COUNT)


def measure_comparison(testbed_source):
    """Return the `ResourceUsage` of `jitaikit compare` on two cores."""
    options = ["--algorithms", COMPARED_ALGORITHMS, "--repeats", REPEAT_COUNT, "--jobs", 2]
    options += ["--testbed", testbed_source] if testbed_source else []
    with tempfile.TemporaryDirectory() as directory:
        return measure_command("compare", "--out", f"{directory}/out", *options)


def main():
    testbed_source = sys.argv[1] if len(sys.argv) > 1 else None
    is_on_target = True
    for name in LEARNERS:
        cpu_ms = measure_learner(name, testbed_source)
        print(f"{name}: {cpu_ms:.2f} ms of CPU per participant (target {TARGET_MILLISECONDS})")
        is_on_target &= cpu_ms <= TARGET_MILLISECONDS
    wall_seconds, cpu_seconds, megabytes = measure_comparison(testbed_source)
    print(
        f"{COMPARED_ALGORITHMS}: {wall_seconds:.1f} s (target {TARGET_SECONDS}), "
        f"{cpu_seconds:.0f} s of CPU, {megabytes:.0f} MB (target {TARGET_MEGABYTES})"
    )
    sys.exit(not (is_on_target and wall_seconds <= TARGET_SECONDS and megabytes < TARGET_MEGABYTES))


if __name__ == "__main__":
    main()

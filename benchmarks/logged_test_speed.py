"""Timings of the test from the logged probabilities: python benchmarks/logged_test_speed.py."""

import time

from synthetic_logs import simulate_log
from timing import measure_command_on_log

import jitaikit
from jitaikit.study.study import read_study

# (participants, days)
SIZES = [(9, 40), (91, 90), (910, 90), (1000, 365)]

if __name__ == "__main__":
    study = read_study("heartsteps").to_dict()
    # Without an algorithm, the audit tests from the logged probabilities.
    algorithm = study.pop("algorithm")
    study["audit"] |= {key: list(algorithm[key]) for key in ("baseline", "advantage")}
    # Load the modules and compiled kernels before timing.
    jitaikit.audit(simulate_log(*SIZES[0]), study)
    for participant_count, day_count in SIZES:
        log = simulate_log(participant_count, day_count)
        start_time = time.perf_counter()
        jitaikit.audit(log, study)
        seconds = time.perf_counter() - start_time
        usage = measure_command_on_log("audit", log, study)
        label = f"{participant_count:>5} x {day_count:>3} days"
        print(f"{label}: {seconds:.2f} s from Python; {usage}", flush=True)

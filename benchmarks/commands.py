"""Timings of every command and its Python function, on a small and a large synthetic input.

python benchmarks/commands.py (about 3 minutes). A function's time excludes imports and saving.
"""

import contextlib
import tempfile
import time

from synthetic_logs import simulate_log
from timing import measure_command

import jitaikit

# (participants, days)
SIZES = {"small": (8, 30), "large": (200, 180)}


def build_cases(day_count):
    """Map each command line to the equivalent Python call. Later cases read earlier outputs."""
    log, study = "log.csv", "heartsteps"
    inputs = f"{log} --study {study}"
    simulated_log, simulated_study = "simulate/log.csv", "simulate/study.toml"
    return {
        f"init {log}": lambda: jitaikit.init(log),
        f"replay {inputs}": lambda: jitaikit.replay(log, study),
        f"audit {inputs} --resamples 99": lambda: jitaikit.audit(log, study, resamples=99),
        "report audit": lambda: jitaikit.load_audit("audit").figures(),
        f"effects {inputs}": lambda: jitaikit.effects(log, study),
        f"monitor {inputs}": lambda: jitaikit.monitor(log, study),
        f"priors {inputs}": lambda: jitaikit.priors(log, study),
        f"calibrate {inputs} --questions location --effects 0 --trials 10": lambda: (
            jitaikit.calibrate(log, study, questions=["location"], effects=[0], trials=10)
        ),
        f"size {inputs} --question location --effect 1 --participants 20 --trials 10": lambda: (
            jitaikit.trial_size(
                log, study, question="location", effect=1, participants=[20], trials=10
            )
        ),
        f"simulate --algorithm brlsvi --days {day_count}": lambda: jitaikit.simulate(
            algorithm="brlsvi", days=day_count
        ),
        f"fit-testbed {simulated_log} --study {simulated_study} --graph {study}": lambda: (
            jitaikit.fit_testbed(simulated_log, simulated_study, study)
        ),
        f"compare --days {day_count} --repeats 20": lambda: jitaikit.compare(
            days=day_count, repeats=20
        ),
    }


if __name__ == "__main__":
    size_command = "size --days 42 --slots 5 --effect 0.1 --probability 0.4 --availability 0.7"
    for command in ("--help", "preset heartsteps", "state heartsteps", size_command):
        print(f"{command[:18]:<18} {min(measure_command(*command.split()) for _ in range(5))}")
    for size_name, (participant_count, day_count) in SIZES.items():
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            simulate_log(participant_count, day_count).to_csv("log.csv", index=False)
            for command, function in build_cases(day_count).items():
                name, *options = command.split()
                usage = measure_command(name, *options, "--out", name)
                start_time = time.perf_counter()
                function()
                seconds = time.perf_counter() - start_time
                print(f"{name:<12} {size_name} {usage}; from Python {seconds:6.2f} s", flush=True)

"""Timings of `effects`: python benchmarks/effects_speed.py."""

import timeit

from synthetic_logs import simulate_log
from timing import measure_command_on_log

import jitaikit
from jitaikit.study.study import read_study

# (participants, days)
SIZES = [(10, 90), (100, 90), (1000, 90), (100, 900), (10000, 90)]


def measure_effects(log, study, scale):
    """Return the minimum wall time of three calls, in seconds."""
    return min(timeit.repeat(lambda: jitaikit.effects(log, study, scale=scale), number=1, repeat=3))


def main():
    preset = read_study("heartsteps").to_dict()
    study = {name: preset[name] for name in ("slots", "columns", "outcome")}
    study["effects"] = {"moderators": ["location", "day"], "controls": ["temperature"]}
    for participant_count, day_count in SIZES:
        log = simulate_log(participant_count, day_count)
        outcome = log[study["outcome"]["column"]]
        binary_log = log.assign(**{outcome.name: 1 * (outcome > outcome.median())})
        wcls_seconds = measure_effects(log, study, "difference")
        emee_seconds = measure_effects(binary_log, study, "ratio")
        usage = measure_command_on_log("effects", log, study)
        print(
            f"{participant_count:>5} x {day_count:>3} days: "
            f"WCLS {wcls_seconds:.3f} s, EMEE {emee_seconds:.3f} s; {usage}"
        )


if __name__ == "__main__":
    main()

"""The graph learner against the published BRLSVI and the planner on the HeartSteps testbed.

    python benchmarks/graph_learner.py FOLDER [--repeats 30] [--jobs 1] [--only PART ...]

FOLDER is the `experiments` directory of the testbed's authors. The parts `sequential`, `random`,
`trial` and `long` print the tables of docs/graph-learner.md, and `speed` prints CPU times.
"""

import argparse
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

import jitaikit
from jitaikit.design.candidates import build_candidate
from jitaikit.design.gains import compute_standard_error
from jitaikit.design.rollouts import Rollout, run_rollouts
from jitaikit.parallel.execution import Execution
from jitaikit.testbeds.heartsteps import load_heartsteps_testbed

DAY_COUNT, TRIAL_DAY_COUNT, LONG_RUN_DAYS = 252, 90, slice(1000, 2000)
CLIP_SETTINGS = {"clip": (0.1, 0.9)}
VARIANTS = "vanilla", "pos", "neg", "both", "RE", "AR"
# A pooled learner runs each cohort as a separate trial, so odd ids learn nothing from even ones.
COHORTS = {"even": slice(0, None, 2), "odd": slice(1, None, 2), "all": slice(None)}
ALGORITHMS = {
    "brlsvi-published": ("brlsvi-published", {}),
    "graph, not pooled": ("graph", {"pooled": False}),
    "graph": ("graph", {}),
    "planner": ("planner", {}),
}


def build_rollout(name, settings, testbed, repeat_count, day_count=DAY_COUNT):
    """Build a rollout of the algorithm `name`. All rollouts share the environment's noise."""
    return Rollout(build_candidate(testbed, name, settings), day_count, repeat_count, (0,))


def load_cohort_testbeds(directory, variant, noise="sequential"):
    """Map each of `COHORTS` to the testbed of its participants."""
    testbed = replace(load_heartsteps_testbed(directory, variant), noise=noise)
    return {
        cohort: testbed.select_participants(testbed.participants[participant_slice])
        for cohort, participant_slice in COHORTS.items()
    }


def print_row(*cells):
    """Print a row of a Markdown table."""
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells):
    """Print the header of a Markdown table."""
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_gains(gains):
    """Format each variant's mean, then the overall mean with its standard error over repeats."""
    overall = f"{gains.mean():.2f} ± {compute_standard_error(gains.mean(axis=(0, 1))):.2f}"
    return [*(f"{variant_gains.mean():.1f}" for variant_gains in gains), overall]


def compute_gains(directory, noise, repeat_count, execution):
    """Map (cohort, label) to gains over never treating, shape (variants, participants, repeats)."""
    gains = {key: [] for key in product(COHORTS, ALGORITHMS)}
    for variant in VARIANTS:
        testbeds = load_cohort_testbeds(directory, variant, noise)
        rollouts = {("all", "never"): build_rollout("never", {}, testbeds["all"], repeat_count)}
        for cohort, label in gains:
            rollout = build_rollout(*ALGORITHMS[label], testbeds[cohort], repeat_count)
            if cohort == "all" or rollout.candidate.algorithm.pooled:
                rollouts[cohort, label] = rollout
        totals = run_rollouts(rollouts, execution, variant)
        for (cohort, label), rows in gains.items():
            participant_slice = COHORTS[cohort]
            if (cohort, label) in totals:
                reward = totals[cohort, label].reward
            else:
                reward = totals["all", label].reward[participant_slice]
            rows.append(reward - totals["all", "never"].reward[participant_slice])
    return {key: np.array(rows) for key, rows in gains.items()}


def print_gains(gains_by_row):
    """Print the result of `compute_gains`, with the graph learner's improvement on BRLSVI."""
    header = ["Ids", "Algorithm", *VARIANTS, "Mean", "Gap closed", "Lead"]
    print_header(*header)
    for (cohort, label), gains in gains_by_row.items():
        cells = [cohort, label, *format_gains(gains)]
        if label.startswith("graph"):
            baseline = gains_by_row[cohort, "brlsvi-published"]
            gap = (gains_by_row[cohort, "planner"] - baseline).mean()
            improvement = (gains - baseline).mean(axis=(0, 2))
            cells.append(f"{improvement.mean() / gap:.0%}")
            cells.append(f"{improvement.mean():.1f} ± {compute_standard_error(improvement):.1f}")
        print_row(*cells, *[""] * (len(header) - len(cells)))


def estimate_pilot_priors(testbed):
    """Estimate the learner's `scales` and `priors` from one micro-randomised pilot on `testbed`."""
    pilot = jitaikit.simulate(testbed=testbed, algorithm="random", days=TRIAL_DAY_COUNT)
    settings = jitaikit.priors(pilot.log, pilot.study, algorithm="graph").study.algorithm
    return settings.model_dump(include={"scales", "priors"})


def print_trial_gains(directory, repeat_count, execution):
    """Print the gains in a short trial with clipping. Each half's pilot uses the other half."""
    variants, gains_by_row = (*VARIANTS, "MA"), {}
    for variant in variants:
        testbeds = load_cohort_testbeds(directory, variant)
        for cohort, pilot_cohort in ("even", "odd"), ("odd", "even"), ("all", None):
            algorithms = {"never": ("never", {}), "always": ("always", {})}
            algorithms["graph"] = "graph", CLIP_SETTINGS
            if pilot_cohort:
                priors = estimate_pilot_priors(testbeds[pilot_cohort])
                algorithms["graph, after a pilot"] = "graph", CLIP_SETTINGS | priors
            algorithms["planner"] = "planner", CLIP_SETTINGS
            rollouts = {
                label: build_rollout(*algorithm, testbeds[cohort], repeat_count, TRIAL_DAY_COUNT)
                for label, algorithm in algorithms.items()
            }
            totals = run_rollouts(rollouts, execution, variant)
            baseline = totals.pop("never").reward
            for label, total in totals.items():
                gains_by_row.setdefault((cohort, label), []).append(total.reward - baseline)
    print_header("Ids", "Algorithm", *variants, "Mean", "Harmed")
    for key, rows in gains_by_row.items():
        gains = np.array(rows)
        harm_rates = (gains.mean(axis=2) < -1e-9).mean(axis=1)
        harm_cell = f"{harm_rates.mean():.0%} ({harm_rates.min():.0%} to {harm_rates.max():.0%})"
        print_row(*key, *format_gains(gains), harm_cell)


def print_long_run_gains(directory, repeat_count, execution):
    """Print the learner's daily gain as a fraction of the planner's, under random noise."""
    print_header("Variant", *COHORTS)
    for variant in "neg", "AR", "MA":
        cells = []
        for testbed in load_cohort_testbeds(directory, variant, "random").values():
            rollouts = {
                name: build_rollout(name, {}, testbed, repeat_count, LONG_RUN_DAYS.stop)
                for name in ("never", "graph", "planner")
            }
            totals = run_rollouts(rollouts, execution, variant)
            baseline, learner, planner = (
                totals[name].daily_reward[LONG_RUN_DAYS].mean(axis=0) for name in rollouts
            )
            fractions = (learner - baseline) / (planner - baseline).mean()
            cells.append(f"{fractions.mean():.0%} ± {compute_standard_error(fractions):.0%}")
        print_row(variant, *cells)


def print_cpu_times(directory):
    """Print each algorithm's CPU time per participant and repeat."""
    testbed = load_heartsteps_testbed(directory, "vanilla")
    for label, (name, settings) in ALGORITHMS.items():
        warm_up = build_rollout(name, settings, testbed, 2, day_count=10)
        run_rollouts({0: warm_up}, Execution(), "Compiling")
        start_time = time.process_time()
        run_rollouts({0: build_rollout(name, settings, testbed, 100)}, Execution(), label)
        seconds = (time.process_time() - start_time) / (100 * len(testbed.participants))
        print(f"{label}: {1000 * seconds:.1f} ms of CPU per participant for {DAY_COUNT} days")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", metavar="folder", type=Path)
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--jobs", type=int, default=1)
    parts = "sequential", "random", "trial", "long", "speed"
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    directory, repeat_count = arguments.directory, arguments.repeats
    execution = Execution(jobs=arguments.jobs)
    for part in arguments.only:
        print(f"\n{part.capitalize()}\n")
        if part == "trial":
            print_trial_gains(directory, repeat_count, execution)
        elif part == "long":
            print_long_run_gains(directory, max(repeat_count // 5, 2), execution)
        elif part == "speed":
            print_cpu_times(directory)
        else:
            print_gains(compute_gains(directory, part, repeat_count, execution))


if __name__ == "__main__":
    main()

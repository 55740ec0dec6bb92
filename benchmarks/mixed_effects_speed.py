"""Timings of the MiWaves sampler's update by participant count, and of an audit of it."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
from timing import measure_command

import jitaikit
from jitaikit.stats.mixed_effects import TwoLevelPosterior, VarianceComponents
from jitaikit.stats.regression import BatchedRegression, Prior

TERM_COUNT, DAY_COUNT = 24, 30
TESTBED_SETTINGS = {
    "participants": 120,
    "slots": 2,
    "recruitment": 20,
    "features": {name: {"base_rate": 0.5} for name in ("s1", "s2", "s3")},
    "outcome": {"name": "reward", "mean": 2, "range": [0, 3], "between_sd": 0.3},
    "effects": {"treat": {"mean": 0.1, "between_sd": 0.1}},
}


def measure_update(participant_count):
    """Return the seconds to compute all posterior means from the participants' Gram matrices."""
    rows = np.random.default_rng(0).normal(size=(2 * DAY_COUNT, TERM_COUNT + 1, participant_count))
    fit = BatchedRegression.from_gram_matrices(np.einsum("nip,njp->ijp", rows, rows))
    prior = Prior.from_variances(np.zeros(TERM_COUNT), np.ones(TERM_COUNT))
    variances = VarianceComponents(np.full((TERM_COUNT, 1), 0.01), np.ones(1))
    return min(timeit.repeat(lambda: TwoLevelPosterior(fit, 1, prior, variances).mean, number=1))


if __name__ == "__main__":
    for participant_count in 120, 1200, 12000:
        seconds = measure_update(participant_count)
        print(f"update, {participant_count:>6} people: {seconds * 1e3:7.2f} ms")
    with tempfile.TemporaryDirectory() as directory:
        trial_directory, output_directory = Path(directory, "trial"), Path(directory, "out")
        trial = jitaikit.simulate(testbed=TESTBED_SETTINGS, algorithm="miwaves", days=DAY_COUNT)
        trial.save(trial_directory)
        log_path = trial_directory / "log.csv"
        options = "--study", "miwaves", "--questions", "participant", "--resamples", 500
        usage = measure_command("audit", log_path, *options, "--out", output_directory)
        print("audit, 120 people, 30 days, 500 resamples:", usage)

"""The demo's synthetic trial, at any size."""

import numpy as np

from jitaikit.design.demo import DemoPopulation
from jitaikit.io.files import read_toml
from jitaikit.study.study import read_study


def simulate_log(participant_count, day_count, has_threshold=True):
    """Simulate a log with the columns of the `heartsteps` preset."""
    sizes = {"participants": participant_count, "days": day_count}
    population = DemoPopulation(**read_toml("demo", ".truth.toml") | sizes)
    study = read_study(population.study)
    study = study if has_threshold else study.merge_settings(algorithm={"threshold": None})
    return population.simulate_log_table(study, np.random.default_rng(1), [1])

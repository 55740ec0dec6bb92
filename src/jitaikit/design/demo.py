"""The synthetic population and trial of the demo."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd

from jitaikit.algorithms.thompson.algorithm import Thompson
from jitaikit.analysis.audit.null_models.environments import NullEnvironment
from jitaikit.core.model.equations import Equation, LinearPredictor, VariableModel
from jitaikit.core.model.terms import INTERCEPT, Node, parse_term
from jitaikit.core.model.variables import ACTION, OUTCOME
from jitaikit.core.streams import hash_labels
from jitaikit.core.trial_log import TrialLog
from jitaikit.environments.resampled import LogEquations
from jitaikit.io.files import read_file_or_preset, read_toml
from jitaikit.io.logs.writer import build_log_table
from jitaikit.study.algorithm import resolve_algorithm
from jitaikit.study.questions import PARTICIPANT_QUESTION
from jitaikit.study.study import Study, read_study
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import Settings


class DemoPopulation(Settings):
    """A synthetic population for a Thompson sampling study, as defined by the demo's preset."""

    study: str
    participants: int
    days: int
    # Probabilities that a decision is available, and that its outcome is missing.
    available: float
    missing: float
    noise_sd: float
    # Standard deviation of each baseline coefficient around its prior mean.
    baseline_sd: float
    # Features that are uniform on (0, 1), and the probability of 1 for each binary feature.
    uniform: tuple[str, ...]
    binary: dict[str, float]
    # True coefficient of each advantage term, common to all participants.
    advantage: dict[str, float]

    def simulate_log_table(
        self, study: Study, rng: np.random.Generator, labels: list[str | int]
    ) -> pd.DataFrame:
        """Simulate one trial's log, with the columns that `study` reads."""
        assert study.outcome
        environment = self._build_environment(study, rng)
        (log,) = environment.simulate_logs(range(1), labels)
        values = {name: log.values[name] for name in environment.trial.log.values}
        return build_log_table(replace(log, values=values)).rename(
            columns={OUTCOME: study.outcome.column}
        )

    def _build_environment(self, study: Study, rng: np.random.Generator) -> NullEnvironment:
        algorithm = resolve_algorithm(None, study)
        assert isinstance(algorithm.settings, Thompson)
        participant_count = self.participants
        shape = self.days, study.slots, participant_count
        values: dict[str, Array] = {name: rng.random(shape).round(4) for name in self.uniform}
        values |= {name: 1.0 * (rng.random(shape) < rate) for name, rate in self.binary.items()}
        noise = rng.normal(0, self.noise_sd, shape)
        values[OUTCOME] = noise = np.where(rng.random(shape) < self.missing, np.nan, noise)
        log = TrialLog(
            tuple(f"P{number:02}" for number in range(1, participant_count + 1)),
            day_counts=np.full(participant_count, self.days),
            present=np.ones(shape, bool),
            available=rng.random(shape) < self.available,
            action=np.zeros(shape),
            probability=None,
            values=values,
        )
        baseline, _ = algorithm.settings.build_model(algorithm.design)
        coefficients = [
            (prior.term, rng.normal(prior.mean, self.baseline_sd, participant_count))
            for prior in baseline
        ]
        for text, effect in self.advantage.items():
            coefficients.append(
                ((Node(ACTION), *parse_term(text)), np.full(participant_count, effect))
            )
        predictors = (
            LinearPredictor().add_terms(
                [(tuple(Node(node.name, slot) for node in term), row) for term, row in coefficients]
            )
            for slot in range(1, study.slots + 1)
        )
        model = VariableModel(tuple(map(Equation, predictors)), noise)
        return NullEnvironment(Trial(log, algorithm), LogEquations({OUTCOME: model}))


def simulate_demo_trial(seed: int) -> tuple[pd.DataFrame, str, str]:
    """Return the log, the text of its study file and a description of the true effects."""
    population = DemoPopulation(**read_toml("demo", ".truth.toml"))
    study = read_study(population.study)
    table = population.simulate_log_table(
        study, np.random.default_rng(hash_labels(seed, "demo")), [seed, "demo"]
    )
    name = f"A simulated {study.name} trial"
    text = read_file_or_preset(population.study, ".toml").replace(
        f'"{study.name}"', f'"{name}"\nsynthetic = true', 1
    )
    questions = [*study.audit.questions, PARTICIPANT_QUESTION]
    text = text.replace(json.dumps(questions[:-1]), json.dumps(questions), 1)
    moderators = ", ".join(term for term in population.advantage if term != INTERCEPT)
    description = (
        "The truth of this simulation: treating helps everybody alike, and of the features only "
        f"{moderators} matters."
    )
    return table, text, description

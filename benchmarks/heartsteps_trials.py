"""Synthetic trials of the HeartSteps regression and priors, without the threshold by default.

The tested feature `variation` equals `location` 80% of the time. Noise has standard deviation 2.65.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import numpy as np
from scipy.signal import lfilter
from scipy.special import ndtr

import jitaikit
from jitaikit.core.contracts import Observation
from jitaikit.core.loop import simulate_days
from jitaikit.core.trial_log import TrialLog, align_to_clock_days
from jitaikit.trial.trial import Trial


@dataclass(frozen=True)
class HeartStepsScenario:
    """The generative model and algorithm settings of a simulated trial."""

    participant_count: int = 30
    day_count: int = 45
    # (term, mean, between-participant standard deviation) of each true advantage coefficient.
    effects: tuple = ()
    has_threshold: bool = False
    pooled: bool = False
    # The feature under test.
    question: str = "variation"
    drift: float = 0.0
    autocorrelation: float = 0.0
    # The probability that an outcome is replaced by 0.
    zero_fraction: float = 0.0
    # If True, the outcome is nonlinear in the features, and its noise is heteroscedastic.
    is_misspecified: bool = False
    has_dropout: bool = False


def _sample_ar1_series(rng, shape, autocorrelation):
    """Sample a standard normal AR(1) series per participant, shape (days, slots, participants)."""
    draws = rng.normal(size=(shape[0] * shape[1], shape[2]))
    draws[1:] *= np.sqrt(1 - autocorrelation**2)
    return lfilter([1.0], [1.0, -autocorrelation], draws, axis=0).reshape(shape)


def _sample_exogenous_log(scenario, rng, participant_count):
    """Sample a log of the variables that do not depend on the algorithm. Its `outcome` is noise."""
    day_count = scenario.day_count
    shape = day_count, 5, participant_count
    uniforms = {
        name: ndtr(_sample_ar1_series(rng, shape, scenario.autocorrelation))
        for name in ("temperature", "prior_steps", "yesterday_steps", "engagement", "location")
    }
    location = 1.0 * (uniforms["location"] < 0.5)
    values = uniforms | {
        "engagement": 1.0 * (uniforms["engagement"] < 0.6),
        "location": location,
        "variation": np.where(rng.random(shape) < 0.8, location, 1 - location),
        "anti_sedentary": 1.0 * (rng.random(shape) < 0.2),
        "outcome": 2.65 * _sample_ar1_series(rng, shape, scenario.autocorrelation),
    }
    day_counts = np.full(participant_count, day_count)
    if scenario.has_dropout:
        day_counts = np.minimum(rng.integers(3, 1.3 * day_count, participant_count), day_count)
        values["outcome"][rng.random(shape) < 0.3 * rng.random(participant_count)] = np.nan
    present_mask = np.broadcast_to(np.arange(day_count)[:, None, None] < day_counts, shape)
    entry_days = np.r_[0, rng.integers(0, 10, participant_count - 1)] if scenario.pooled else None
    participants = tuple(map(str, range(participant_count)))
    available_mask, action = present_mask & (rng.random(shape) < 0.8), np.zeros(shape)
    return TrialLog(
        participants, day_counts, present_mask, available_mask, action, None, values, entry_days
    )


@dataclass
class _HeartStepsEnvironment:
    """An environment and its episode, which replays the features and noise of an exogenous log."""

    log: TrialLog
    sample_outcome: Callable

    def start(self, batch, stream):
        arrays = {**self.log.values, "available": self.log.available, "present": self.log.present}
        self.arrays = {
            name: align_to_clock_days(array, batch, 0)[..., None] for name, array in arrays.items()
        }
        self.days_before_entry = batch.days_before_entry
        return self

    def observe(self, day, slot):
        values = {name: array[day - 1, slot - 1] for name, array in self.arrays.items()}
        self.noise = values.pop("outcome")
        available_mask, present_mask = values.pop("available"), values.pop("present")
        return Observation(values, available_mask, present_mask)

    def respond(self, situation, action):
        participant_day = situation.day - self.days_before_entry
        outcome = self.sample_outcome(situation.values, participant_day, action, self.noise)
        return {"outcome": outcome}

    def end_day(self, day):
        return {}


def simulate_heartsteps_trials(scenario, trial_count, seed):
    """Return a `Trial` with the algorithm and study, and `trial_count` independent logs."""
    # Unpooled trials run as one batch, but a pooled algorithm would learn across them.
    if scenario.pooled and trial_count > 1:
        results = [simulate_heartsteps_trials(scenario, 1, [*seed, i]) for i in range(trial_count)]
        return results[0][0], [logs[0] for _, logs in results]
    rng, row_count = np.random.default_rng(seed), scenario.participant_count * trial_count
    settings = {} if scenario.has_threshold else {"threshold": None}
    algorithm = jitaikit.algorithm("heartsteps", pooled=scenario.pooled, **settings)
    baseline_priors, _ = algorithm.settings.build_model(algorithm.design)
    baseline = {
        tuple(node.name for node in prior.term): rng.normal(prior.mean, 0.5, (row_count, 1))
        for prior in baseline_priors
    }
    advantage = {term: rng.normal(mean, sd, (row_count, 1)) for term, mean, sd in scenario.effects}
    exogenous_log = _sample_exogenous_log(scenario, rng, row_count)
    slope = scenario.drift * rng.normal(-1, 0.5, (row_count, 1))

    def sample_outcome(values, day, action, noise):
        mean = sum(beta * prod(map(values.get, term)) for term, beta in baseline.items())
        effect = sum(beta * prod(map(values.get, term)) for term, beta in advantage.items())
        mean = mean + slope * day / scenario.day_count + scenario.drift / 3 * np.sin(day / 4)
        if scenario.is_misspecified:
            mean = mean + 3 * values["location"] * values["variation"]
            mean = mean + 4 * np.cos(6 * values["temperature"]) - 6 * values["dosage"] ** 2
            effect = effect * 3 * values["prior_steps"] ** 2
            noise = noise * (0.5 + values["variation"]) * (0.5 + values["temperature"])
        outcome = mean + action * effect + noise
        zero_mask = rng.random(outcome.shape) < scenario.zero_fraction
        return np.where(zero_mask, 0.0, outcome + 4 * bool(scenario.zero_fraction))

    trial = Trial(exogenous_log, algorithm)
    batch = trial.build_batch(range(1))
    environment = _HeartStepsEnvironment(trial.log, sample_outcome)
    (log,) = trial.record_logs(simulate_days(environment, algorithm, batch, list(seed)))
    indices_by_trial = np.arange(row_count).reshape(trial_count, -1)
    return trial, [log.select_participants(indices) for indices in indices_by_trial]

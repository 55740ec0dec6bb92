"""Synthetic trials of a small Thompson sampler, from a simulator that shares no code with jitaikit.

The tested feature z equals the feature x 80% of the time. Noise has standard deviation 1.
"""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit, ndtr

SLOT_COUNT = 3
GRAPH = """slots = 3
x [before, binary]
z [before, binary]
A [action]
outcome [after, reward]
z -> x
{x z A} -> outcome
"""
# The mean and the between-participant standard deviation of each term's true advantage.
HOMOGENEOUS_EFFECTS = {"intercept": (0.2, 0), "x": (0.5, 0)}
HETEROGENEOUS_EFFECTS = {"intercept": (0.2, 0.4), "x": (0.4, 0.5)}


@dataclass(frozen=True)
class MisspecifiedScenario:
    """The generative model, sampler and audit settings of a simulated trial."""

    participant_count: int = 20
    day_count: int = 30
    effects: dict = field(default_factory=dict)
    # "normal", "skewed", "binary", "rare", "count" or "bounded".
    outcome: str = "normal"
    # The standard deviation of the noise where z = 1.
    noise_sd_at_z: float = 1.0
    # The standard deviation of participants' baselines.
    baseline_sd: float = 0.5
    # The total decrease in the baseline over the study, and the AR(1) coefficient of the noise.
    trend: float = 0.0
    autocorrelation: float = 0.0
    # The slope of a participant's treatment effect on that participant's P(z = 1).
    context_effect_slope: float = 0.0
    clip: float = 0.1
    has_action_centring: bool = False
    pooled: bool = False
    # If True, the policy is not adaptive: its probability decreases with time, and rises with x.
    has_fixed_policy: bool = False
    # If True, a Beta-Bernoulli sampler stratified by z replaces the regression.
    is_beta_bernoulli: bool = False
    has_dosage: bool = False
    # If True, the study's graph defines the algorithm's terms and the audit's null models.
    has_graph: bool = False
    # "fallback", "missed updates", "unlearned", "changed" or "another policy".
    incident: str = ""
    # The fraction of days, updates or rows affected, and whether the study declares the incident.
    incident_fraction: float = 0.0
    is_incident_declared: bool = True
    question: str = "z"
    # Overrides of `AuditOptions`, and the study's [audit] section.
    options: dict = field(default_factory=dict)
    audit: dict = field(default_factory=dict)

    @property
    def features(self):
        return ["x", "z", *["dosage"] * self.has_dosage]

    def build_study(self):
        columns = ("participant", "day", "slot", "available", "action", "probability")
        study = {
            "slots": SLOT_COUNT,
            "columns": {name: name for name in columns},
            "outcome": {"column": "outcome"},
            "features": {"x": {"column": "x"}, "z": {"column": "z"}},
            "audit": self.audit,
        }
        if self.has_dosage:
            study["features"]["dosage"] = {"kind": "dosage", "decay": 0.9, "scale": 10}
        if self.is_beta_bernoulli:
            return study
        priors = {name: {"sd": 1} for name in ("intercept", *self.features)}
        study["algorithm"] = {
            "noise_sd": self.noise_sd,
            "pooled": self.pooled,
            "action_centring": self.has_action_centring,
            "clip": [self.clip, 1 - self.clip],
            "baseline": priors,
            "advantage": priors,
        }
        if self.has_graph:
            study["graph"] = GRAPH
            study["algorithm"] = {"ridge": 1, "noise_sd": 1, "warm_up_days": 0, "clip": [0.1, 0.9]}
        if self.incident == "changed" and self.is_incident_declared:
            study["changes"] = [{"day": self.first_changed_day, "algorithm": {"clip": [0.3, 0.7]}}]
        return study

    @property
    def noise_sd(self):
        return {"binary": 0.5, "rare": 0.25}.get(self.outcome, 1.0)

    @property
    def first_changed_day(self):
        return round(self.day_count * (1 - self.incident_fraction)) + 1


def _sample_outcome(outcome_type, baseline, effect, noise, rng):
    """Sample outcomes from standard normal `noise`. Effects are additive in the mean."""
    mean = _compute_mean_outcome(outcome_type, baseline, effect)
    if outcome_type == "skewed":
        return mean + (np.exp(1.2 * noise) - 2.05) / 3.7
    if outcome_type in ("binary", "rare"):
        return 1.0 * (ndtr(noise) < mean)
    if outcome_type == "count":
        return rng.poisson(mean * np.exp(noise - 0.5))
    if outcome_type == "bounded":
        return rng.binomial(4, mean / 4)
    return mean + noise


def _compute_mean_outcome(outcome_type, baseline, effect):
    """Compute the expectation of `_sample_outcome` over its noise."""
    if outcome_type in ("binary", "rare"):
        probability = expit(baseline - (0.8 if outcome_type == "binary" else 4.2)).clip(0, 0.7)
        return (probability + effect * (0.25 if outcome_type == "binary" else 0.05)).clip(0, 1)
    if outcome_type == "count":
        return (np.exp(baseline / 2 - 0.5) + effect).clip(0)
    if outcome_type == "bounded":
        return 4 * (expit(baseline - 0.8) * 0.7 + effect / 4).clip(0, 1)
    return baseline + effect


class _LinearSampler:
    """Independent Bayesian linear regressions, with the advantage coefficients last."""

    def __init__(self, scenario: MisspecifiedScenario, model_count):
        self.scenario = scenario
        term_count = 1 + len(scenario.features)
        coefficient_count = term_count * (2 + scenario.has_action_centring)
        self.precision = np.tile(np.eye(coefficient_count), (model_count, 1, 1))
        self.moments = np.zeros((model_count, coefficient_count))
        self.mean = np.zeros((model_count, term_count))
        self.covariance = np.tile(np.eye(term_count), (model_count, 1, 1))

    def forecast(self, state):
        """Compute the posterior z-score of the advantage for each row of `state`."""
        state = state.reshape(len(self.mean), -1, state.shape[1])
        variance = (state @ self.covariance * state).sum(axis=2)
        return ((state * self.mean[:, None]).sum(axis=2) / np.sqrt(variance)).ravel()

    def add(self, state, action, probability, outcome, included_mask):
        weights = [
            1 + 0 * action,
            *(
                [probability, action - probability]
                if self.scenario.has_action_centring
                else [action]
            ),
        ]
        design = np.hstack([state * (weight * included_mask)[:, None] for weight in weights])
        design = design.reshape(len(self.mean), -1, design.shape[1])
        weighted = design.swapaxes(1, 2) / self.scenario.noise_sd**2
        self.precision += weighted @ design
        self.moments += (weighted @ np.nan_to_num(outcome).reshape(len(design), -1, 1))[..., 0]

    def update(self, update_mask):
        covariance, term_count = np.linalg.inv(self.precision[update_mask]), self.mean.shape[1]
        mean = covariance @ self.moments[update_mask, :, None]
        self.mean[update_mask] = mean[:, -term_count:, 0]
        self.covariance[update_mask] = covariance[:, -term_count:, -term_count:]


def _compute_beta_forecast(successes, failures):
    """Compute the z-score of the difference of two Beta posteriors. Axis 0 is the arm."""
    mean = successes / (successes + failures)
    return (mean[1] - mean[0]) / np.sqrt((mean * (1 - mean) / (successes + failures + 1)).sum(0))


class _BetaBernoulliSampler:
    """Independent Beta-Bernoulli models. Counts have the axes (is_failure, arm, z, model)."""

    def __init__(self, scenario, model_count):
        self.model_indices, self.counts = np.arange(model_count), np.ones((2, 2, 2, model_count))
        self.policy_counts = self.counts.copy()

    def forecast(self, state):
        z = state[:, 2].astype(int)
        return _compute_beta_forecast(*self.policy_counts[:, :, z, self.model_indices])

    def add(self, state, action, probability, outcome, included_mask):
        index = 1 * (outcome != 1), action.astype(int), state[:, 2].astype(int), self.model_indices
        self.counts[index] += included_mask

    def update(self, update_mask):
        self.policy_counts = self.counts.copy()


class BetaBernoulliLearner:
    """The Beta-Bernoulli sampler as a user-written `Learner`, for the audit to replay."""

    def __init__(self, batch, clip):
        self.counts, self.clip = np.ones((2, 2, 2, *batch.shape)), clip

    def decide(self, situation):
        counts = np.where(situation.values["z"] == 1, self.counts[:, :, 1], self.counts[:, :, 0])
        forecast = _compute_beta_forecast(*counts)
        return ndtr(forecast).clip(self.clip, 1 - self.clip), forecast

    def end_day(self, day):
        for step in day.arrived:
            outcome, z = step.values["outcome"], step.values["z"]
            for is_failure, action, stratum in np.ndindex(2, 2, 2):
                cell_mask = step.available & (z == stratum) & (step.action == action)
                self.counts[is_failure, action, stratum] += (
                    cell_mask & ~np.isnan(outcome) & ((outcome != 1) == is_failure)
                )


def simulate_trial_arrays(scenario: MisspecifiedScenario, trial_count, rng):
    """Simulate trials. Return {column: array of shape (days, slots, trials, participants)}."""
    day_count, row_count = scenario.day_count, trial_count * scenario.participant_count
    incident, fraction = scenario.incident, scenario.incident_fraction
    model_count = trial_count if scenario.pooled else row_count
    sampler_class = _BetaBernoulliSampler if scenario.is_beta_bernoulli else _LinearSampler
    sampler, records = sampler_class(scenario, model_count), []
    coefficients = rng.normal([1, 0.3, 0], [scenario.baseline_sd, 0.3, 0.3], (row_count, 3))
    z_probability = (
        rng.random(row_count) if scenario.context_effect_slope else np.full(row_count, 0.5)
    )
    effects = {
        name: rng.normal(mean, sd, row_count) for name, (mean, sd) in scenario.effects.items()
    }
    noise, dosage, action = rng.normal(size=row_count), np.zeros(row_count), np.zeros(row_count)
    policy_version = np.zeros(model_count)
    incident_mask = rng.permutation(day_count) < round(fraction * day_count)
    for day in range(day_count):
        for _ in range(SLOT_COUNT):
            z = 1.0 * (rng.random(row_count) < z_probability)
            dosage = 0.9 * dosage + action / 10
            x = np.where(rng.random(row_count) < 0.8, z, 1 - z)
            values = {"x": x, "z": z, "dosage": dosage}
            state = np.column_stack([np.ones(row_count), *map(values.get, scenario.features)])
            forecast, fallback_mask = sampler.forecast(state), np.zeros(row_count, bool)
            probability = ndtr(forecast).clip(scenario.clip, 1 - scenario.clip)
            if scenario.has_fixed_policy:
                probability = 0.7 - 0.5 * day / day_count + 0.15 * x
            if incident == "fallback" and incident_mask[day]:
                probability, fallback_mask = np.full(row_count, 0.5), ~fallback_mask
            if incident == "changed" and day + 1 >= scenario.first_changed_day:
                probability = probability.clip(0.3, 0.7)
            if incident == "another policy":
                # In the first third of the trial, a greedier policy overrides large forecasts.
                fallback_mask = (np.abs(forecast) > 0.3) & (day < day_count / 3)
                fallback_mask &= rng.random(row_count) < 4 * fraction
                greedy_probability = ndtr(3 * forecast).clip(0.03, 0.97)
                probability = np.where(fallback_mask, greedy_probability, probability)
            available_mask = rng.random(row_count) < 0.85
            action = 1.0 * (available_mask & (rng.random(row_count) < probability))
            moderators = {
                **values,
                "time": day / day_count,
                "novelty": np.exp(-5 * day / day_count),
            }
            effect = scenario.context_effect_slope * z_probability + sum(
                slope * moderators.get(name, 1) for name, slope in effects.items()
            )
            baseline = coefficients[:, 0] + coefficients[:, 1] * x + coefficients[:, 2] * z
            baseline -= scenario.trend * day / day_count
            innovation = np.sqrt(1 - scenario.autocorrelation**2) * rng.normal(size=row_count)
            noise = scenario.autocorrelation * noise + innovation
            scaled_noise = noise * np.where(z == 1, scenario.noise_sd_at_z, 1)
            outcome = 1.0 * _sample_outcome(
                scenario.outcome, baseline, action * effect, scaled_noise, rng
            )
            outcome[rng.random(row_count) < 0.05] = np.nan
            learned_mask = rng.random(row_count) >= fraction * (incident == "unlearned")
            included_mask = available_mask & learned_mask & ~np.isnan(outcome)
            sampler.add(state, action, probability, outcome, included_mask)
            records.append(
                {
                    **values,
                    "available": available_mask,
                    "action": action,
                    "probability": probability,
                    "outcome": outcome,
                    "untreated_mean": _compute_mean_outcome(scenario.outcome, baseline, 0),
                    "treated_mean": _compute_mean_outcome(scenario.outcome, baseline, effect),
                    "fallback": fallback_mask,
                    "policy": policy_version.repeat(row_count // model_count),
                    "learned_from": learned_mask,
                }
            )
        update_mask = rng.random(model_count) >= fraction * (incident == "missed updates")
        sampler.update(update_mask)
        policy_version += update_mask
    shape = day_count, SLOT_COUNT, trial_count, scenario.participant_count
    return {
        name: np.array([record[name] for record in records]).reshape(shape) for name in records[0]
    }

"""Multi-arm, binary-reward and mixed-effects Thompson samplers, independent of jitaikit.

The feature z equals the feature x 80% of the time. Baselines vary by participant, and may trend.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import special

SLOT_COUNT, TERMS, FLOOR, BETWEEN_SD = 2, ("intercept", "x", "z"), 0.1, 0.4
LEGENDRE_NODES, LEGENDRE_WEIGHTS = special.roots_legendre(160)


@dataclass(frozen=True)
class ReferenceScenario:
    """The generative model and sampler of a simulated trial."""

    # "linear" (normal outcome), "logistic" or "beta-bernoulli" (binary outcome).
    sampler: str = "linear"
    arm_count: int = 2
    has_mixed_effects: bool = False
    participant_count: int = 20
    day_count: int = 30
    # The mean and the between-participant standard deviation of each term's effect in the last arm.
    effects: dict = field(default_factory=dict)
    # The total decrease in the baseline over the study.
    trend: float = 0.0
    question: str = "z"

    @property
    def labels(self):
        return ["none", "tip", "call"][: self.arm_count]

    def build_study(self):
        columns = {name: name for name in ("participant", "day", "slot", "available", "action")}
        probability_columns = [f"p_{label}" for label in self.labels]
        columns |= {
            "action_labels": self.labels,
            "probability": probability_columns if self.arm_count > 2 else probability_columns[1],
        }
        priors = {name: {"sd": 1} for name in TERMS}
        model = {"baseline": priors, "advantage": priors}
        model |= {"pooled": True, "between_sd": BETWEEN_SD} if self.has_mixed_effects else {}
        algorithms = {
            "linear": {"noise_sd": 1, **model},
            "logistic": {"name": "logistic", **model},
            "beta-bernoulli": {"name": "beta-bernoulli", "strata": ["z"]},
        }
        return {
            "slots": SLOT_COUNT,
            "columns": columns,
            "outcome": {"column": "outcome"},
            "features": {"x": {"column": "x"}, "z": {"column": "z"}},
            "algorithm": {**algorithms[self.sampler], "floor": FLOOR},
        }


def _compute_orthant_probability(mean, covariance):
    """Compute P(X1 > 0, X2 > 0) for a bivariate normal X, by the formula of Owen (1956)."""
    sd = np.sqrt(np.einsum("...ii->...i", covariance))
    h, k = np.moveaxis(mean / sd + 1e-12, -1, 0)
    rho = covariance[..., 0, 1] / sd.prod(axis=-1)
    terms = (
        special.ndtr(a) / 2 - special.owens_t(a, (b / a - rho) / np.sqrt(1 - rho**2))
        for a, b in ((h, k), (k, h))
    )
    return sum(terms) - (h * k < 0) / 2


def _apply_floor(probabilities):
    """Return max(FLOOR, scale * probabilities), with scale found by bisection to sum to 1."""
    scale = np.full((*probabilities.shape[:-1], 1), 0.5)
    for exponent in range(2, 45):
        total = np.maximum(FLOOR, scale * probabilities).sum(axis=-1, keepdims=True)
        scale += np.where(total > 1, -1, 1) / 2**exponent
    return np.maximum(FLOOR, scale * probabilities)


class _RegressionSampler:
    """Bayesian linear or logistic regression. Arrays have leading axes (trials, participants)."""

    def __init__(self, scenario: ReferenceScenario, shape):
        self.scenario = scenario
        self.rows, self.outcomes = [], []
        self.identity = np.eye(len(TERMS) * scenario.arm_count)
        self.between_covariance = self.identity * (
            BETWEEN_SD**2 if scenario.has_mixed_effects else 1
        )
        self.mean = np.zeros((*shape, len(self.identity)))
        self.covariance = self.between_covariance + scenario.has_mixed_effects * self.identity

    def _build_row(self, state, action):
        blocks = [state * (action == arm)[..., None] for arm in range(1, self.scenario.arm_count)]
        return np.concatenate([state, *blocks], axis=-1)

    def compute_best_arm_probabilities(self, state):
        arms, probabilities = np.arange(self.scenario.arm_count), []
        rows = np.stack([self._build_row(state, arm) for arm in arms], axis=-2)
        for arm in arms:
            contrasts = rows[..., [arm], :] - rows[..., arms != arm, :]
            mean = (contrasts @ self.mean[..., None])[..., 0]
            covariance = contrasts @ self.covariance @ contrasts.swapaxes(-1, -2)
            probabilities.append(
                _compute_orthant_probability(mean, covariance)
                if len(arms) > 2
                else special.ndtr(mean[..., 0] / np.sqrt(covariance[..., 0, 0]))
            )
        return np.stack(probabilities, axis=-1)

    def add(self, state, action, outcome, included_mask):
        self.rows.append(self._build_row(state, action) * included_mask[..., None])
        self.outcomes.append(np.nan_to_num(outcome))

    def update(self):
        """Refit the posterior: exactly if linear, or by six Newton iterations if logistic."""
        x, y = np.stack(self.rows, axis=-1), np.stack(self.outcomes, axis=-1)
        weight, target, is_logistic = np.ones_like(y), y, self.scenario.sampler == "logistic"
        for _ in range(6 if is_logistic else 1):
            if is_logistic:
                eta = (self.mean[..., None, :] @ x)[..., 0, :]
                weight = special.expit(eta) * special.expit(-eta)
                target = weight * eta + y - special.expit(eta)
            gram, moments = x * weight[..., None, :] @ x.swapaxes(-1, -2), x @ target[..., None]
            shrinkage = np.linalg.inv(self.identity + self.between_covariance @ gram)
            self.covariance = shrinkage @ self.between_covariance
            mean = self.covariance @ moments
            if self.scenario.has_mixed_effects:
                fixed_precision = self.identity + (gram @ shrinkage).sum(axis=1, keepdims=True)
                fixed_covariance = np.linalg.inv(fixed_precision)
                fixed_moments = (shrinkage.mT @ moments).sum(axis=1, keepdims=True)
                mean += shrinkage @ fixed_covariance @ fixed_moments
                self.covariance += shrinkage @ fixed_covariance @ shrinkage.mT
            self.mean = mean[..., 0]


class _BetaBernoulliSampler:
    """Beta-Bernoulli models. Counts have the axes (trial, participant, z, outcome, arm)."""

    def __init__(self, scenario: ReferenceScenario, shape):
        self.model_indices, self.arm_indices = (
            tuple(np.indices(shape)),
            np.arange(scenario.arm_count),
        )
        self.counts = np.ones((*shape, 2, 2, scenario.arm_count))
        self.update()

    def compute_best_arm_probabilities(self, state):
        return self.probabilities[*self.model_indices, state[..., 2].astype(int)]

    def add(self, state, action, outcome, included_mask):
        z = state[..., 2].astype(int)
        self.counts[*self.model_indices, z, 1 * (outcome == 1), action] += included_mask

    def update(self):
        """Integrate each arm's density times the other arms' CDFs by Gauss-Legendre quadrature."""
        b, a = self.counts[..., 0, :, None], self.counts[..., 1, :, None]
        x = (LEGENDRE_NODES + 1) / 2
        density = np.exp((a - 1) * np.log(x) + (b - 1) * np.log1p(-x) - special.betaln(a, b))
        cdf = special.betainc(a, b, x)
        other_cdfs = [
            cdf[..., self.arm_indices != arm, :].prod(axis=-2) for arm in self.arm_indices
        ]
        self.probabilities = (density * np.stack(other_cdfs, axis=-2)) @ LEGENDRE_WEIGHTS / 2


def simulate_reference_logs(scenario: ReferenceScenario, trial_count, rng):
    """Simulate trials, and return one log per trial."""
    shape, rows = (trial_count, scenario.participant_count), []
    is_beta_bernoulli = scenario.sampler == "beta-bernoulli"
    sampler = (_BetaBernoulliSampler if is_beta_bernoulli else _RegressionSampler)(scenario, shape)
    coefficients = rng.normal([0, 0.3, 0], [0.5, 0.3, 0.3], (*shape, 3))
    effect_means, effect_sds = np.transpose([scenario.effects.get(term, (0, 0)) for term in TERMS])
    effects = rng.normal(effect_means, effect_sds, (*shape, 3))
    for day, slot in np.ndindex(scenario.day_count, SLOT_COUNT):
        z = rng.integers(2, size=shape)
        x = np.where(rng.random(shape) < 0.8, z, 1 - z)
        state, available_mask = np.stack([np.ones(shape), x, z], axis=-1), rng.random(shape) < 0.85
        probabilities = _apply_floor(sampler.compute_best_arm_probabilities(state))
        thresholds = probabilities.cumsum(axis=-1)[..., :-1]
        action = available_mask * (rng.random((*shape, 1)) > thresholds).sum(-1)
        baseline = (coefficients * state).sum(axis=-1) - scenario.trend * day / scenario.day_count
        effect = (effects * state).sum(axis=-1) * (action == scenario.arm_count - 1)
        outcome = baseline + effect + rng.normal(size=shape)
        if scenario.sampler != "linear":
            outcome = 1.0 * (rng.random(shape) < 0.7 * special.expit(baseline) + effect / 4)
        outcome[rng.random(shape) < 0.05] = np.nan
        sampler.add(state, action, outcome, available_mask & ~np.isnan(outcome))
        if slot == SLOT_COUNT - 1:
            sampler.update()
        row = {"participant": np.arange(shape[1]), "day": day + 1, "slot": slot + 1, "x": x, "z": z}
        action_labels = np.take(scenario.labels, action)
        row |= {"available": 1 * available_mask, "action": action_labels, "outcome": outcome}
        row |= {f"p_{label}": probabilities[..., arm] for arm, label in enumerate(scenario.labels)}
        rows.append({name: np.broadcast_to(value, shape) for name, value in row.items()})
    columns = {name: np.stack([row[name] for row in rows], axis=1) for name in rows[0]}
    return [
        pd.DataFrame({name: column[trial_index].ravel() for name, column in columns.items()})
        for trial_index in range(trial_count)
    ]

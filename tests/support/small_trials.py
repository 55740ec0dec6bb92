"""Small Thompson sampling trials, simulated by a scalar loop that shares no code with jitaikit."""

import copy

import numpy as np
import pandas as pd
from scipy.stats import norm

STUDY = {
    "slots": 3,
    "columns": {
        "participant": "id",
        "day": "day",
        "slot": "slot",
        "available": "available",
        "action": "action",
        "probability": "probability",
    },
    "outcome": {"column": "steps"},
    "features": {"dosage": {"kind": "dosage", "decay": 0.8, "scale": 5}},
    "algorithm": {
        "noise_sd": 1.0,
        "allocation": {"kind": "clipped", "low": 0.1, "high": 0.9},
        "warm_up": {"days": 2, "probability": 0.4},
        "baseline": {"intercept": {"mean": 1, "sd": 2}, "warmth": {"sd": 1}, "dosage": {"sd": 1}},
        "advantage": {"intercept": {"sd": 1}, "home": {"sd": 1}, "weekend": {"sd": 1}},
    },
    "audit": {"questions": ["overall", "home", "weekend"]},
}


def make_study(**sections):
    """Copy `STUDY`. A dict in `sections` is merged into its section; other values replace it."""
    merged = copy.deepcopy(STUDY)
    for name, settings in sections.items():
        merged[name] = (
            {**merged.get(name, {}), **settings} if isinstance(settings, dict) else settings
        )
    return merged


def simulate_trial(
    participant_count=6,
    day_count=20,
    home_effect=0.0,
    effect=0.0,
    seed=0,
    pooled=False,
    update_interval=1,
    reward_delay=0,
    get_incident=None,
):
    """Simulate a log of `STUDY`. Participant i enters on day 1 + i for `day_count - i % 3` days.

    The policy is updated every `update_interval` days, and rewards arrive `reward_delay` slots
    late. `get_incident(participant_index, date, day)` returns a dict of overrides for that day:
    "fallback" (probability), "bounds" (clipping bounds), "stale" (policy lag in days), "effect",
    and "unlearned" (True to exclude the day from learning).
    """
    rng, rows = np.random.default_rng(seed), []
    prior_mean, prior_precision = np.array([1.0, 0, 0, 0, 0, 0]), np.diag([0.25, 1, 1, 1, 1, 1])
    dosages, last_actions, history = [0.0] * participant_count, [0] * participant_count, []
    for date in range(1, day_count + participant_count):
        for i in range(participant_count):
            day = date - i
            if not 1 <= day <= day_count - i % 3:
                continue
            last_update = date - 1 - ((date if pooled else day) - 1) % update_interval
            incident = get_incident(i, date, day) if get_incident else {}
            last_update -= incident.get("stale", 0)
            training_rows = [
                (regressors, reward)
                for time_index, participant_index, regressors, reward in history
                if time_index + reward_delay < 3 * last_update
                and (pooled or participant_index == i)
            ]
            x = np.reshape([regressors for regressors, _ in training_rows], (-1, 6))
            y = np.array([reward for _, reward in training_rows])
            covariance = np.linalg.inv(prior_precision + x.T @ x)
            mean = covariance @ (prior_precision @ prior_mean + x.T @ y)
            for slot in (1, 2, 3):
                dosages[i] = 0.8 * dosages[i] + last_actions[i]
                warmth, home, weekend = rng.random(), rng.integers(2), rng.integers(2)
                features = np.array([1, home, weekend])
                z_score = features @ mean[3:] / np.sqrt(features @ covariance[3:, 3:] @ features)
                bounds = incident.get("bounds", (0.1, 0.9))
                probability = 0.4 if day <= 2 else np.clip(norm.cdf(z_score), *bounds)
                probability = incident.get("fallback", probability)
                is_available = rng.random() < 0.9
                action = last_actions[i] = int(is_available and rng.random() < probability)
                advantage = incident.get("effect", effect) + home_effect * home
                steps = 1 + warmth + action * advantage + rng.normal()
                if rng.random() < 0.05:
                    steps = np.nan
                elif is_available and not incident.get("unlearned"):
                    regressors = [1, warmth, dosages[i] / 5, *(action * features)]
                    history.append((3 * (date - 1) + slot - 1, i, regressors, steps))
                row = f"p{i}", date, day, slot, int(is_available), warmth, home, weekend
                row += action, probability, steps, z_score
                row += "fallback" in incident, f"v{last_update}", not incident.get("unlearned")
                rows.append(row)
    columns = "id date day slot available warmth home weekend action probability steps z"
    log = pd.DataFrame(rows, columns=[*columns.split(), "fell_back", "version", "learned"])
    return log if get_incident else log[columns.split()]

"""Synthetic micro-randomised trials, and a reference estimator, independent of jitaikit."""

import numpy as np
import pandas as pd

COLUMNS = {
    name: name for name in ("participant", "day", "slot", "available", "action", "probability")
}
STUDY = {"slots": 3, "columns": COLUMNS, "outcome": {"column": "y"}}


def simulate_mrt(
    participant_count=20, day_count=20, seed=0, probability=None, effect=0.5, outcome_type="normal"
):
    """Simulate a log whose column `tau` is each decision's true effect.

    `probability` and `effect` are numbers or functions of the log. `outcome_type` is "normal",
    "binary" or "count"; for the last two, `effect` is a log ratio.
    """
    rng = np.random.default_rng(seed)
    index = range(participant_count), range(1, day_count + 1), (1, 2, 3)
    log = pd.MultiIndex.from_product(index, names=list(COLUMNS)[:3]).to_frame(index=False)
    row_count = len(log)
    log = log.assign(home=rng.integers(2, size=row_count), stress=rng.normal(size=row_count))
    log["probability"] = (
        probability(log) if callable(probability) else probability or 0.3 + 0.4 * log["home"]
    )
    log["available"] = (rng.random(row_count) < 0.8) * 1
    log["action"] = log["available"] * (rng.random(row_count) < log["probability"])
    log["tau"] = effect(log) if callable(effect) else effect
    baseline = rng.normal(0, 0.3, participant_count)[log["participant"]] + 0.3 * log["home"]
    shift = log["action"] * log["tau"]
    outcome_samplers = {
        "normal": lambda: baseline + 0.5 * log["stress"] + shift + rng.normal(size=row_count),
        "binary": lambda: (
            1 * (rng.random(row_count) < 0.15 * np.exp(baseline.clip(upper=0.8) + shift))
        ),
        "count": lambda: rng.poisson(np.exp(baseline + shift) * rng.gamma(2, 0.5, row_count)),
    }
    return log.assign(y=outcome_samplers[outcome_type]())


def fit_jackknife_wcls(log, moderators=(), controls=(), centre=0.5):
    """Return WCLS estimates and their leave-one-participant-out jackknife standard errors.

    These equal the small-sample corrected standard errors. `centre` is the centring probability.
    """
    rows = log[(log["available"] == 1) & log["y"].notna()]

    def fit_wcls(rows):
        effect_design = np.column_stack([np.ones(len(rows)), rows[list(moderators)]])
        centred_action = rows[["action"]].to_numpy() - centre
        x = np.column_stack([effect_design, rows[list(controls)], centred_action * effect_design])
        weights = np.where(
            rows["action"], centre / rows["probability"], (1 - centre) / (1 - rows["probability"])
        )
        root_weights = np.sqrt(weights)
        coefficients = np.linalg.lstsq(x * root_weights[:, None], rows["y"] * root_weights)[0]
        return coefficients[-effect_design.shape[1] :]

    estimate = fit_wcls(rows)
    deviations = [
        fit_wcls(rows[rows["participant"] != participant]) - estimate
        for participant in rows["participant"].unique()
    ]
    return estimate, np.sqrt(np.square(deviations).sum(axis=0))

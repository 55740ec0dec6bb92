"""Power by simulation and by formula, where both apply: python benchmarks/size_agreement.py."""

import numpy as np
import pandas as pd

import jitaikit

PARTICIPANT_COUNT, TRIAL_COUNT, DAY_COUNT, SLOT_COUNT = 1000, 2000, 20, 3
AVAILABILITY, PROBABILITY, BASE_RATE = 0.7, 0.4, 0.3
COLUMNS = {name: name for name in ("participant", "day", "slot", "available", "action")}
STUDY = {
    "slots": SLOT_COUNT,
    "columns": {**COLUMNS, "probability": PROBABILITY},
    "outcome": {"column": "y"},
}


def simulate_pilot(is_binary):
    """Simulate a pilot log with no treatment effect."""
    rng = np.random.default_rng(0)
    levels = range(PARTICIPANT_COUNT), range(DAY_COUNT), range(SLOT_COUNT)
    log = pd.MultiIndex.from_product(levels, names=list(COLUMNS)[:3]).to_frame(index=False)
    rates = [[AVAILABILITY], [PROBABILITY], [BASE_RATE]]
    available_mask, treated_mask, event_mask = rng.random((3, len(log))) < rates
    outcome = 1 * event_mask if is_binary else rng.normal(size=len(log))
    return log.assign(available=available_mask, action=available_mask & treated_mask, y=outcome)


def main():
    design = {
        "days": DAY_COUNT,
        "slots": SLOT_COUNT,
        "probability": PROBABILITY,
        "availability": AVAILABILITY,
    }
    # The same effect, as arguments for the formula and for the simulation.
    cases = {
        "continuous": ({"effect": 0.15}, {"effect": 0.15}),
        "effects that differ": 2 * ({"effect": 0.2, "spread": 0.3},),
        "0/1": ({"base_rate": BASE_RATE, "ratio": 1.25}, {"effect": 0.25 * BASE_RATE}),
    }
    sizes = {"participants": [15, 40]}
    for name, (formula_effect, simulated_effect) in cases.items():
        formula = jitaikit.trial_size(**design, **formula_effect, **sizes)
        formula_power = formula.powers.set_index("participants")["power"]
        log = simulate_pilot(is_binary="ratio" in formula_effect)
        simulation = jitaikit.trial_size(
            log, STUDY, **simulated_effect, **sizes, trials=TRIAL_COUNT
        )
        for row in simulation.powers.itertuples():
            print(
                f"{name}, {row.participants}: formula {formula_power[row.participants]:.3f}, "
                f"simulated {row.power:.3f} ({row.low:.3f} to {row.high:.3f})"
            )


if __name__ == "__main__":
    main()

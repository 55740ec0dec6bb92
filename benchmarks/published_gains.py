"""Regenerate the table of gains in docs/validation.md, beside a reference implementation's.

Usage: python benchmarks/published_gains.py TESTBED REFERENCE.json [--jobs N]

TESTBED is the HeartSteps authors' directory. The reference has returns[variant][policy], with
`mean`, `se` and `repeats`. A gain agrees if it is within four combined standard errors plus 0.05.
"""

import argparse
import json
import math
import sys
from pathlib import Path

import jitaikit

REFERENCE_NAMES = {
    "brlsvi-published": "brlsvi_shared_rounded",
    "brlsvi-shared": "brlsvi_shared_exact",
    "brlsvi": "brlsvi_per_step",
    "srlsvi": "srlsvi",
    "rlsvi": "rlsvi_exact",
    "thompson": "ts_exact",
    "random": "random",
    "always": "always_send",
    "Sp": "brlsvi_sp_exact",
    "Spp": "brlsvi_spp_exact",
    "Sppp": "brlsvi_sppp_exact",
}
STATE_MODERATED = {"use": "brlsvi-shared", "moderators": "state"}
ALTERNATIVE_STATES = {
    "Sp": STATE_MODERATED,
    "Spp": {**STATE_MODERATED, "state": "E_lag1 R_lag1 A_earlier"},
    "Sppp": {**STATE_MODERATED, "state": "E_lag1 R_lag1 C_earlier A_earlier C"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("testbed")
    parser.add_argument("reference", type=Path)
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    returns = json.loads(arguments.reference.read_text())["returns"]
    # `errors` holds absolute differences from the reference, as fractions of the tolerance.
    cells, errors, effects = {}, {}, []
    for variant, reference in returns.items():
        gains = jitaikit.compare(
            {"algorithm": ALTERNATIVE_STATES},
            testbed=arguments.testbed,
            variants=[variant],
            algorithms=[name for name, key in REFERENCE_NAMES.items() if key in reference],
            repeats=reference["random"]["repeats"],
            jobs=arguments.jobs,
        ).gains
        effects.append(f"{gains['standardised_effect'].iloc[0]:.2f}")
        for row in gains.itertuples():
            key, expected = (row.algorithm, variant), reference[REFERENCE_NAMES[row.algorithm]]
            tolerance = 4 * math.hypot(row.se, expected["se"]) + 0.05
            errors[key] = abs(row.gain - expected["mean"]) / tolerance
            cells[key] = f"{row.gain:.2f} ± {row.se:.2f} ({expected['mean']:.2f})"
    rows = [["algorithm", *returns], ["---"] * (len(returns) + 1)]
    for name in REFERENCE_NAMES:
        rows.append([f"`{name}`", *(cells.get((name, variant), "") for variant in returns)])
    for row in [*rows, ["standardised effect", *effects]]:
        print("| " + " | ".join(row) + " |")
    worst_key = max(errors, key=errors.get)
    match_count = sum(error <= 1 for error in errors.values())
    print(
        f"\n{match_count} of {len(errors)} agree; "
        f"{worst_key} uses {errors[worst_key]:.0%} of its allowance."
    )
    sys.exit(match_count < len(errors))


if __name__ == "__main__":
    main()

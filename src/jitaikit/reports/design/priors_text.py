"""Text that accompanies priors estimated from a pilot."""

import pandas as pd

from jitaikit.reports.replay_text import NO_CENTRING_WARNING, describe_missing_outcomes
from jitaikit.trial.log_checks import summarise_log
from jitaikit.trial.pilot import PriorsEstimate


def describe_provenance(estimate: PriorsEstimate) -> str:
    """State the algorithm and the size of the pilot from which the priors were estimated."""
    trial = estimate.trial
    decisions = f"{trial.study.origin} decisions".strip()
    return (
        f"Priors for {trial.algorithm.settings.name}, estimated from "
        f"{len(trial.log.participants):,} participants and {estimate.decision_count:,} {decisions}."
    )


def list_notes(estimate: PriorsEstimate) -> list[str]:
    """List the estimate's warnings, and notes on missing outcomes and missing probabilities."""
    notes = [*estimate.warnings, describe_missing_outcomes(summarise_log(estimate.trial))]
    if not estimate.trial.log.has_randomisation_probabilities:
        notes.append(NO_CENTRING_WARNING)
    return notes


def describe_variance_floors(table: pd.DataFrame) -> list[str]:
    """Return a note on the terms whose between-participant variance is at its lower bound."""
    rows = table.itertuples()
    terms = [f"{row.part} {row.term}" for row in rows if getattr(row, "spread", "") == "floor"]
    if not terms:
        return []
    return [
        "The log does not show how much people differ in these, so each spread is only its "
        f"floor, and no estimate: {', '.join(dict.fromkeys(terms))}."
    ]

"""Text on a fitted testbed: its goodness of fit, warnings and total effects."""

from collections.abc import Mapping

import pandas as pd

from jitaikit.io.tables import format_truncated_list
from jitaikit.reports.formatting import Card, describe_origin, format_count, join_names
from jitaikit.reports.replay_text import NO_CENTRING_WARNING
from jitaikit.study.study import Study
from jitaikit.testbeds.fitting.discrepancies import Discrepancies, find_discrepancies
from jitaikit.testbeds.fitting.fit import GraphFit, find_sign_violations
from jitaikit.trial.log_checks import LogSummary, describe_mismatch_override

# A log with fewer participants gets a warning.
_MIN_PARTICIPANTS = 20
_SERIES_LABELS = {
    "mean by day": "means by day",
    "participant's mean": "participants' own means",
    "autocorrelation": "autocorrelations",
}


def build_goodness_of_fit_card(checks: pd.DataFrame) -> Card:
    """Summarise the discrepancies between data simulated from the testbed and the log."""
    question = "Does the testbed look like the trial?"
    sentences = [
        f"For {name} it misses {'; '.join(phrases)}."
        for name, rows in checks.groupby("variable", sort=False)
        if (phrases := _describe_discrepancies(find_discrepancies(rows)))
    ]
    if sentences:
        caveat = "An algorithm that depends on these may fare otherwise in a real trial."
        return Card(question, "not in every way", " ".join([*sentences, caveat]))
    detail = (
        "Trials simulated on it match the log's distributions, its means by day and by "
        "participant, and its autocorrelations."
    )
    return Card(question, "in what was checked", detail)


def _describe_discrepancies(discrepancies: Discrepancies) -> list[str]:
    phrases = []
    if (row := discrepancies.mode_frequency) is not None:
        label = f"the share of values at {row['at']:.4g}" if row["at"] else "the zeros"
        phrases.append(f"{label} ({row['real']:.0%} logged, {row['simulated']:.0%} simulated)")
    if (row := discrepancies.standard_deviation) is not None:
        values = f"{row['real']:.3g} logged, {row['simulated']:.3g} simulated"
        phrases.append(f"the standard deviation ({values})")
    if (distance := discrepancies.total_variation) is not None:
        phrases.append(f"the distribution's shape ({distance:.0%} of values would have to move)")
    for statistic, mask in discrepancies.outside_interval_masks.items():
        phrases.append(f"{mask.sum():,} of the {len(mask):,} {_SERIES_LABELS[statistic]}")
    return phrases


def list_fit_warnings(
    fit: GraphFit, origin: str, log_summary: LogSummary, excluded_row_counts: Mapping[str, int]
) -> list[str]:
    """List the warnings on the data, exclusions, stability and coefficient signs of a fit."""
    lines = describe_origin(origin)
    lines += describe_mismatch_override(log_summary.action_mismatch)
    if not fit.log.has_randomisation_probabilities:
        lines.append(NO_CENTRING_WARNING)
    if (participant_count := len(fit.testbed.participants)) < _MIN_PARTICIPANTS:
        lines.append(
            f"A log of {format_count(participant_count, 'participant')} says little about how "
            "people differ, and the testbed may make them too alike."
        )
    for name in dict.fromkeys(fit.excluded_participants.values()):
        participants = [
            participant
            for participant, variable in fit.excluded_participants.items()
            if variable == name
        ]
        lines.append(
            f"Left out, with too few usable values of {name}: "
            f"{format_truncated_list(participants, 10)}."
        )
    if not fit.is_stable:
        lines.append(
            "When treating always or never, the fitted feedback between days hardly dies down, "
            "or grows. Do not trust simulations much longer than the log."
        )
    if fit.stabilised_participants:
        lines.append(
            "Moved towards the population, since their fitted feedback between days would "
            f"run away: {format_truncated_list(fit.stabilised_participants, 10)}."
        )
    if violations := find_sign_violations(fit.testbed.graph, fit.population):
        lines.append(
            f"The log contradicts the declared sign of {format_truncated_list(violations, 10)}."
        )
    return lines + [
        f"Rows excluded ({reason}): {count:,}."
        for reason, count in excluded_row_counts.items()
        if count and reason != "padding"
    ]


def describe_fit(fit: GraphFit, study: Study) -> str:
    """State the sample size, and each active arm's total effect on the daily reward."""
    source = f"{study.name}, {study.origin} data" if study.origin else study.name
    effect_texts = []
    for arm_label, effect in zip(fit.log.arms[1:], fit.total_effects, strict=True):
        # The second conversion prints 1230 instead of 1.23e+03.
        estimate, low, high = (f"{float(f'{value:.3g}'):g}" for value in effect)
        arm_clause = f" for {arm_label}" if fit.log.is_multi_arm else ""
        effect_texts.append(f"{estimate} a day (95% interval {low} to {high}){arm_clause}")
    return (
        f"Fitted to {len(fit.log.participants):,} participants and {fit.log.present.sum():,} "
        f"decisions ({source}). In that fit, "
        "always treating (whenever available) rather than never changes a typical participant's "
        f"{fit.testbed.graph.reward} by {join_names(effect_texts)}."
    )

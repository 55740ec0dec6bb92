"""Text on power and sample size estimated from simulated trials."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.design.size_setup import SimulatedSizes
from jitaikit.design.size_simulation import find_min_sample_size, is_estimate_biased
from jitaikit.reports.design.rates_text import EFFECT_DEFINITIONS, describe_effect_units
from jitaikit.reports.design.size_formula_text import SizeText
from jitaikit.reports.formatting import (
    format_count,
    format_percent_ceil,
    format_percent_floor,
    join_names,
)
from jitaikit.reports.replay_text import describe_action_mismatch, describe_missing_outcomes
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.study.questions import Question, strip_arm_suffix
from jitaikit.study.sections import EffectsSettings
from jitaikit.trial.log_checks import LogSummary

# The report warns if the primary analysis can use a smaller fraction of the available decisions.
_MIN_ANALYSED_FRACTION = 0.5


def _format_power(row: Any) -> str:
    return (
        f"{row.participants:,} participants have {format_percent_floor(row.power)} power "
        f"(95% interval {format_percent_floor(row.low)} to {format_percent_ceil(row.high)})"
    )


def describe_power(powers: pd.DataFrame, target_power: float) -> list[str]:
    """State, per analysis and duration, the smallest sample size shown to reach `target_power`.

    If there is none, the last size is described. Sizes whose confidence intervals contain
    `target_power` are listed as inconclusive, unless a smaller size reaches it.
    """
    findings, target_text = [], format_percent_floor(target_power)
    for (analysis, day_count), rows in powers.groupby(["analysis", "days"], sort=False):
        min_row = find_min_sample_size(rows, target_power)
        inconclusive = rows[(rows["low"] < target_power) & (rows["high"] >= target_power)]
        if min_row is not None:
            text = (
                f"{_format_power(min_row)}, and are the fewest tried that are shown to reach "
                f"{target_text}."
            )
            inconclusive = inconclusive[inconclusive["participants"] < min_row["participants"]]
        else:
            last_row = next(rows.tail(1).itertuples())
            suffix = f", which is short of {target_text}." if last_row.high < target_power else "."
            text = _format_power(last_row) + suffix
        if len(inconclusive):
            sizes = join_names([f"{size:,}" for size in inconclusive["participants"]])
            text += f" For {sizes}, these trials cannot tell: simulate more, with --trials."
        findings.append(f"The {analysis}, with {format_count(day_count, 'day')} each: {text}")
    return findings


def _describe_analyses(question: Question, outcome: str, is_audited: bool) -> list[str]:
    primary = "The primary analysis is that of the effects command: it asks whether " + (
        f"treating changes {outcome} on average."
        if question.is_overall
        else f"the effect on {outcome} depends on {strip_arm_suffix(question.name)}."
    )
    if question.is_between_participants:
        primary = "No primary analysis asks whether people differ, so only the audit is simulated."
    audit = "The audit asks whether the algorithm's learning of that is beyond chance."
    return [f"{primary} {audit if is_audited else 'No audit was simulated.'}"]


def _describe_arm_adjustment(arms: Sequence[str]) -> list[str]:
    """Return a note on the Bonferroni correction if there are more than two arms."""
    if len(arms) == 2:
        return []
    return [
        f"That is for one arm against {arms[0]}. Each test is at {SIGNIFICANCE_LEVEL} / "
        f"{len(arms) - 1}, to allow for the other arms."
    ]


def _list_warnings(rates: pd.DataFrame, question: Question, effect: float | None) -> list[str]:
    """List notes on failed analyses, excluded decisions and the mean estimate.

    `effect` is the requested effect, or None if none was added directly to the outcome.
    """
    notes, last_row = [], rates.iloc[-1]
    failure_counts = {}
    if not question.is_between_participants:
        failure_counts["gave the primary analysis no estimate"] = rates["no_estimate"]
    is_audited = rates["test"] != "none"
    failure_counts["got no verdict from the audit"] = rates["no_verdict"].where(is_audited, 0)
    for failure, counts in failure_counts.items():
        if counts.any():
            sizes = join_names([f"{size:,}" for size in rates["participants"][counts > 0].unique()])
            notes.append(
                f"With {sizes} participants, {format_count(counts.sum(), 'trial')} {failure}. Each "
                "counts as a miss."
            )
    if np.isnan(mean := last_row["mean_estimate"]):
        return notes
    if last_row["analysed_share"] < _MIN_ANALYSED_FRACTION:
        notes.append(
            f"The primary analysis could use only {last_row['analysed_share']:.0%} of available "
            "decisions. It needs an outcome, and probabilities away from 0 and 1, as by `clip`."
        )
    mean_note = f"The effect estimated in these trials averages {mean:.3g}, in the outcome's units."
    if effect is None:
        notes.append(mean_note)
    elif is_estimate_biased(last_row, effect):
        notes.append(
            f"{mean_note} That is not what was asked for: the outcome's range limits it, or other "
            "paths add to it."
        )
    return notes


def _describe_method(
    source_kind: str,
    participant_count: int,
    settings: EffectsSettings,
    options: AuditOptions,
    has_added_effect: bool,
) -> list[str]:
    """Describe the simulation and the analyses.

    `source_kind` is "log" or "testbed". Without an added effect, the testbed's effects apply.
    """
    model_text = (
        "They keep the testbed's own effects, recruitment and dropout, and get fresh noise."
    )
    if has_added_effect:
        model_text = (
            "Each keeps their contexts, availability and missing outcomes, with their days "
            "repeated to fill the trial, so nobody drops out. Outcomes keep their kind. They come "
            "from a linear model fitted without the tested term, plus the stated effect, plus the "
            f"participant's own residuals drawn in blocks of about three days. {EFFECT_DEFINITIONS}"
        )
    controls = join_names([*settings.controls, *settings.moderators] or ["no term"])
    return [
        "Each simulated trial draws its participants afresh, with replacement, from the "
        f"{participant_count:,} of the {source_kind}, and runs the algorithm from the start. "
        f"{model_text}",
        f"The primary analysis controls for {controls}, and uses the corrected sandwich. For a "
        "feature it is a difference, with the other advantage terms as moderators. An audit has "
        f"{options.resamples} resamples, the {options.null_fit} null fit and the {options.verdict} "
        f"verdict. Power is the share of trials with p ≤ {SIGNIFICANCE_LEVEL}, with no adjustment "
        "for other questions. Its interval (Clopper and Pearson) covers the simulation's error "
        f"only, not how far the {source_kind} is from the next trial. The seed is {options.seed}.",
    ]


def describe_simulated_sizes(sizes: SimulatedSizes) -> SizeText:
    """Describe the findings and the method of a sample size simulation."""
    settings, source = sizes.settings, sizes.source
    study = source.population.algorithm.study
    (question,) = study.build_questions()
    outcome = study.variables.outcome
    unit_notes = (
        describe_effect_units(source.affected_variable, outcome) if source.affected_variable else []
    )
    if isinstance(provenance := source.provenance, LogSummary):
        source_kind = "log"
        notes = [
            f"In the log, {describe_missing_outcomes(provenance)}",
            *describe_action_mismatch(provenance),
        ]
    else:
        source_kind, notes = "testbed", [provenance]
    findings = [
        *describe_power(sizes.powers, settings.power),
        *_describe_analyses(question, study.variables.outcome_description, sizes.is_audited),
        *_describe_arm_adjustment(study.variables.arms),
        *_list_warnings(sizes.rates, question, None if unit_notes else settings.effect),
        *unit_notes,
        *notes,
    ]
    effect = (
        "the testbed's effect" if settings.effect is None else f"an effect of {settings.effect:g}"
    )
    return SizeText(
        f"The size of trial that would detect {effect} ({question.name}), from simulated trials",
        findings,
        _describe_method(
            source_kind,
            source.participant_count,
            study.effects,
            sizes.options,
            settings.effect is not None,
        ),
    )

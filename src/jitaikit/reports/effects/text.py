"""Text on causal excursion effects, for the terminal summary and the HTML report."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from jitaikit.analysis.effects.analysis import Analysis
from jitaikit.analysis.effects.benefit import Benefit
from jitaikit.analysis.effects.estimators import Decisions
from jitaikit.analysis.effects.positivity import RARE_PROBABILITY
from jitaikit.core.model.terms import INTERCEPT
from jitaikit.core.trial_log import TrialLog
from jitaikit.reports.effects.benefit_text import build_benefit_card
from jitaikit.reports.formatting import (
    DIFFERENTIAL_MISSINGNESS_WARNING,
    Card,
    describe_origin,
    format_count,
    format_p_value_clause,
    format_percent,
    format_to_precision,
    format_with_interval,
    join_names,
)
from jitaikit.stats.families import BINARY, COUNT
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.study.study import Study
from jitaikit.utils.arrays import Array

# The report warns above this ratio of the largest inverse-probability weight to the smallest.
_MAX_WEIGHT_RATIO = 100
# The report warns if a larger fraction of the available decisions is excluded.
_MAX_EXCLUDED_FRACTION = 0.2
# With fewer participants, a large distal effect's estimate is too skewed for a t interval.
_MIN_DISTAL_PARTICIPANTS = 40


@dataclass(frozen=True)
class EffectsView:
    """The inputs of an effects report, and the values that its text and figures share.

    Parameters
    ----------
    analysis : Analysis
        Selected decisions and their estimates.
    study : Study
        Study that was analysed.
    log : TrialLog
        Log that was analysed.
    effects : DataFrame
        Estimates, with one row per active arm and term.
    benefit : Benefit or None
        Benefit of adapting, if it was estimated.
    log_warnings : list of str
        Warnings from failed log checks that the study file overrides.
    """

    analysis: Analysis
    study: Study
    log: TrialLog
    effects: pd.DataFrame
    benefit: Benefit | None
    log_warnings: list[str]

    @cached_property
    def marginal_effects(self) -> pd.DataFrame:
        return self.analysis.tabulate_by_arm(self.analysis.marginal_estimate)

    @cached_property
    def randomised_decisions(self) -> Decisions:
        """The analysed decisions, without the unavailable ones that a distal effect includes."""
        return self.analysis.decisions.select(self.analysis.decisions.action_probability > 0)

    @cached_property
    def probabilities(self) -> Array:
        """The probability of treatment, shape (randomised decisions,).

        With more than two arms, it is the probability of the sampled arm.
        """
        decisions = self.randomised_decisions
        if self.log.is_multi_arm:
            return decisions.action_probability
        assert self.log.probability is not None
        return self.log.probability[
            decisions.day - 1, decisions.slot - 1, decisions.participant_index
        ]

    @property
    def probability_label(self) -> str:
        return "of the arm taken" if self.log.is_multi_arm else "of treating"

    @property
    def is_ratio(self) -> bool:
        return self.analysis.scale == "ratio"

    @property
    def outcome_text(self) -> str:
        distal = self.study.distal_transform
        return distal.description if distal else self.study.variables.outcome_description

    @property
    def outcome_timing(self) -> str:
        """A phrase for the time of the outcome, relative to the decision."""
        settings, is_daily = self.analysis.settings, self.study.variables.has_daily_outcome
        if settings.distal:
            return "at the end of the trial"
        if settings.lag:
            return f"{format_count(settings.lag, 'day' if is_daily else 'decision')} later"
        return "for that day" if is_daily else "after that decision"

    def format_estimate(self, row: Any, note: str = "") -> str:
        """Format a row's ratio or difference and its confidence interval, followed by `note`."""
        if self.is_ratio:
            return format_with_interval(row.ratio, row.ratio_low, row.ratio_high, 1, note)
        return format_with_interval(row.estimate, row.low, row.high, 0, note)


def describe_scale(view: EffectsView) -> str:
    """State whether the effect is a ratio or a difference, with the estimator and the reason."""
    analysis = view.analysis
    family = {BINARY: "is 0 or 1", COUNT: "is a count"}.get(analysis.family)
    reason = "as asked" if analysis.settings.scale else None
    if view.is_ratio:
        hint = "" if reason else " For the outcome's own units, use --scale difference."
        return (
            f"The effect is a ratio of means (EMEE), {reason or f'as the outcome {family}'}.{hint}"
        )
    method = "distal excursion effect" if analysis.settings.distal else "WCLS"
    return f"The effect is a difference ({method}), {reason or 'in the units of the outcome'}."


def build_findings(view: EffectsView) -> list[Card]:
    """Build cards for each arm's marginal effect, any moderation and any benefit of adapting."""
    cards = [_build_marginal_card(view, row) for row in view.marginal_effects.itertuples()]
    if view.analysis.decisions.moderators:
        cards.append(_build_moderation_card(view))
    if view.benefit:
        cards.append(build_benefit_card(view.benefit))
    return cards


def _build_marginal_card(view: EffectsView, row: Any) -> Card:
    arms, is_multi_arm = view.log.arms, view.log.is_multi_arm
    p_value = row.p_adjusted if is_multi_arm else row.p_value
    is_significant = p_value <= SIGNIFICANCE_LEVEL
    adjustment = f" after adjusting for {len(arms) - 1} arms" if is_multi_arm else ""
    estimate = view.format_estimate(row, format_p_value_clause(p_value) + adjustment)
    active, reference = (
        (f"“{arms[row.arm]}”", f"“{arms[0]}”") if is_multi_arm else ("treating", "not")
    )
    detail = (
        f"{active[0].upper()}{active[1:]} at a decision, rather than {reference}, "
        f"{'multiplied' if view.is_ratio else 'changed'} {view.outcome_text} "
        f"{view.outcome_timing} by {estimate}, on average."
    )
    if not is_significant:
        detail += " That is within chance, which does not rule out any effect in the interval."
    if view.analysis.settings.distal:
        detail += " Unavailable decisions count in that average, with no effect."
    else:
        reference_mean, active_mean = means = [view.analysis.arm_means[arm] for arm in (0, row.arm)]
        width = (row.high - row.low) * (max(means) if view.is_ratio else 1)
        detail += (
            f" Before any controls, the outcome averages {format_to_precision(active_mean, width)} "
            f"with {active if is_multi_arm else 'treatment'} and "
            f"{format_to_precision(reference_mean, width)} "
            f"{f'with {reference}' if is_multi_arm else 'without'}."
        )
    verdict = f"it {'raised' if row.estimate > 0 else 'lowered'} the outcome"
    return Card(
        f"Did {active} work?", verdict if is_significant else "not shown", detail, is_significant
    )


def _build_moderation_card(view: EffectsView) -> Card:
    rows: list[Any] = [row for row in view.effects.itertuples() if row.term != INTERCEPT]
    p_value = view.analysis.tabulate_joint_tests()["p_value"].iloc[-1]
    change = "multiplies the ratio by" if view.is_ratio else "changes the effect by"
    sentences = [
        (f"For “{row.arm_label}”, one" if view.log.is_multi_arm else "One")
        + f" more of {row.term} {change} "
        f"{view.format_estimate(row, format_p_value_clause(row.p_value))}."
        for row in rows
    ]
    if len(rows) > 1:
        sentences.append(
            f"Each holds the others fixed. Their joint test gives {format_p_value_clause(p_value)}."
        )
    question = f"Did the effect depend on {join_names([*view.analysis.decisions.moderators])}?"
    is_significant = p_value <= SIGNIFICANCE_LEVEL
    verdict = "it did" if is_significant else "not shown"
    return Card(question, verdict, " ".join(sentences), is_significant)


def list_alerts(view: EffectsView) -> list[str]:
    """List the problems that could bias the estimate."""
    alerts = [*view.log_warnings]
    if view.analysis.selection.is_missing_by_action:
        alerts.append(f"{DIFFERENTIAL_MISSINGNESS_WARNING}, and the log cannot tell.")
    return alerts


def list_warnings(view: EffectsView) -> list[str]:
    """List the caveats on the data's origin, the exclusions and the confidence interval."""
    analysis, selection = view.analysis, view.analysis.selection
    notes = describe_origin(view.study.origin)
    analysed_count = sum(selection.arm_decision_counts) - sum(selection.missing_outcome_counts)
    if analysed_count < (1 - _MAX_EXCLUDED_FRACTION) * selection.available_count:
        notes.append(
            f"The effect is for the {format_percent(analysed_count, selection.available_count)} of "
            "available decisions that could be analysed, which may be unlike the rest."
        )
    if analysis.estimate.leverage_source == "observed":
        notes.append(
            "A few participants have much of the outcome, and so decide the ratio. Its interval is "
            "widened for that."
        )
    if analysis.settings.distal and analysis.decisions.participant_count < _MIN_DISTAL_PARTICIPANTS:
        notes.append(
            f"With under {_MIN_DISTAL_PARTICIPANTS} participants, a distal effect may well lie "
            "further from 0 than its interval allows. The test of no effect keeps its level."
        )
    if (weights := view.randomised_decisions.weight).max() > _MAX_WEIGHT_RATIO * weights.min():
        notes.append(
            "Some probabilities are very near 0 or 1, so a few decisions carry much of the weight, "
            "and the interval may be too narrow."
        )
    return notes


def _describe_range(values: Array) -> str:
    low, high = f"{values.min():.3g}", f"{values.max():.3g}"
    return f"always {low}" if low == high else f"from {low} to {high}"


def describe_weights(view: EffectsView) -> str:
    """State the ranges of the randomisation probabilities and the inverse-probability weights."""
    return (
        f"The probability {view.probability_label} was {_describe_range(view.probabilities)}, and "
        f"the weight of a decision {_describe_range(view.randomised_decisions.weight)}."
    )


def describe_exclusions(view: EffectsView) -> list[str]:
    """Describe missing outcomes, imputed controls and everything excluded from the analysis."""
    selection, decisions = view.analysis.selection, view.analysis.decisions
    missing_counts, arm_counts = selection.missing_outcome_counts, selection.arm_decision_counts
    untreated = format_percent(missing_counts[0], arm_counts[0])
    treated = format_percent(sum(missing_counts[1:]), sum(arm_counts[1:]))
    positivity_reason = f"with a probability of 0 or 1, or within {RARE_PROBABILITY} of that"
    counts_by_reason = {
        positivity_reason: selection.deterministic_count,
        "too near the end of the study for the lag": selection.censored_count,
        "without a moderator": selection.missing_moderator_count,
    }
    notes = [
        f"The outcome is missing at {treated} of treated decisions and {untreated} of the others."
        if any(missing_counts)
        else "No outcome is missing."
    ]
    notes += [
        f"Left out: {format_count(count, 'available decision')} "
        f"({format_percent(count, selection.available_count)}) {reason}."
        for reason, count in counts_by_reason.items()
        if count
    ]
    if excluded_count := len(view.log.participants) - decisions.participant_count:
        notes.append(
            f"Left out: {format_count(excluded_count, 'participant')} with no decision to analyse."
        )
    notes += [
        f"The control {name} is missing at {format_count(count, 'decision')}, where its mean "
        "stands in."
        for name, count in selection.imputed_counts.items()
    ]
    notes += [
        f"Rows of the log dropped ({reason}): {count:,}."
        for reason, count in view.log.excluded_row_counts.items()
    ]
    return notes


def format_sample_size(view: EffectsView) -> str:
    """Format the numbers of participants and decisions in the analysis."""
    decisions = view.analysis.decisions
    return (
        f"{format_count(decisions.participant_count, 'participant')} and "
        f"{format_count(len(decisions.action), 'decision')}"
    )


def format_summary(view: EffectsView) -> str:
    """Format the text summary of an effects analysis, with any alerts first."""
    lines = [
        *list_alerts(view),
        f"{view.study.name}: {format_sample_size(view)}.",
        describe_scale(view),
        *list_warnings(view),
        describe_weights(view),
        *describe_exclusions(view),
        *(line for card in build_findings(view) for line in card.format_lines()),
    ]
    return "\n".join(lines)

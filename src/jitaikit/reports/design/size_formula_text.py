"""Text on the sample size from the analytic power formula."""

from collections.abc import Sequence
from typing import NamedTuple

from jitaikit.design.curves import CurveSettings
from jitaikit.design.size_formula import PowerFormula
from jitaikit.reports.formatting import format_count, format_percent_floor, format_range
from jitaikit.version import __version__

# The formulas' authors consider a sample size of at most this unreliable.
_MAX_UNRELIABLE_SIZE = 10


def _describe_curve(curve: CurveSettings) -> str:
    if curve.values:
        return format_range(f"{min(curve.values):.3g}", f"{max(curve.values):.3g}")
    if curve.initial is None:
        return f"{curve.mean:g}"
    trend = "linearly" if curve.turning_day is None else f"to turn on day {curve.turning_day:g}"
    return f"{curve.mean:g} on average (starting at {curve.initial:g} and changing {trend})"


def _describe_sample_size(formula: PowerFormula) -> str:
    """Write the sample size justification for a protocol or a grant application."""
    plan, sample_size = formula.plan, formula.required_sample_size
    if plan.effect:
        effect = f"a standardised effect of {_describe_curve(plan.effect)}"
        source = "Liao et al. (2016)"
        if plan.spread:
            effect += f", with a standard deviation of {plan.spread:g} between people"
            source += ", extended to effects that differ"
    else:
        assert plan.ratio and plan.base_rate
        effect = f"a risk ratio of {_describe_curve(plan.ratio)}"
        effect += f", from an untreated rate of {_describe_curve(plan.base_rate)}"
        source = "Cohn et al. (2023)"
    test = (
        "two-sided"
        if formula.term_count == 1
        else f"joint, of the effect's {formula.term_count} terms"
    )
    return (
        f"With {sample_size:,} participants, the primary analysis has "
        f"{format_percent_floor(formula.compute_power(sample_size))} power to detect {effect}. "
        f"That is the fewest that reach {format_percent_floor(plan.power)}. Each is followed for "
        f"{format_count(plan.days, 'day')} with {format_count(plan.slots, 'decision')} a day, is "
        f"available with probability {_describe_curve(plan.availability)}, and is then treated "
        f"with probability {_describe_curve(plan.probability)}. The test is {test}, at the level "
        f"{plan.level:g}, with {format_count(formula.control_count, 'control')} counting the "
        f"intercept. The formula is that of {source}, computed by jitaikit {__version__}."
    )


def _list_warnings(formula: PowerFormula) -> list[str]:
    plan, notes = formula.plan, []
    if formula.required_sample_size <= _MAX_UNRELIABLE_SIZE:
        notes.append(
            f"The formula is not to be trusted for {_MAX_UNRELIABLE_SIZE} or fewer. Plan for more."
        )
    if formula.effect.min() < -1e-12 and formula.effect.max() > 1e-12:
        notes.append("This effect changes sign during the trial. Check that you meant it to.")
    if plan.probability.is_time_varying:
        unweighted_size = PowerFormula(plan, has_equal_weights=True).required_sample_size
        notes.append(
            "The formula counts decisions for more where the probability is near 0.5. `jitaikit "
            f"effects` counts all alike, and for it this trial needs {unweighted_size:,} "
            "participants."
        )
    homogeneity = "" if plan.spread else "that everybody has the same effect, "
    notes.append(
        f"It assumes {homogeneity}that probabilities are fixed in advance, and that availability "
        "allows for dropout and missing outcomes. For an algorithm that adapts, give a log or a "
        "testbed."
    )
    return notes


class SizeText(NamedTuple):
    """The title and paragraphs of a sample size report."""

    title: str
    findings: Sequence[str]
    method: Sequence[str]


def describe_formula(formula: PowerFormula, requested_sizes: Sequence[int]) -> SizeText:
    """Describe the required sample size, and the power at each of `requested_sizes`."""
    power_texts = [
        f"{size:,} participants have {format_percent_floor(formula.compute_power(size))} power."
        for size in requested_sizes
    ]
    return SizeText(
        f"The trial needs {formula.required_sample_size:,} participants",
        [_describe_sample_size(formula), *power_texts, *_list_warnings(formula)],
        ["Power is that of an F test, from its non-central distribution."],
    )

"""The excursion-effect analysis of a log: its estimates, contrasts, joint tests and subgroups."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any, Literal

import numpy as np
import pandas as pd

from jitaikit.analysis.effects.estimators import (
    Decisions,
    EstimationError,
    Estimator,
    fit_distal,
    fit_emee,
    fit_wcls,
)
from jitaikit.analysis.effects.selection import SelectionCounts, select_decisions
from jitaikit.core.model.terms import INTERCEPT
from jitaikit.core.model.variables import Variables
from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.stats.families import BINARY, COUNT, Family, infer_family
from jitaikit.stats.p_values import adjust_p_values_holm
from jitaikit.stats.sandwich import Estimate
from jitaikit.study.questions import build_arm_suffixes
from jitaikit.study.sections import TIME_TERMS, EffectsSettings
from jitaikit.utils.arrays import Array, Mask

EffectScale = Literal["difference", "ratio"]
# Subgroups: a moderator with over _MAX_LEVEL_COUNT values is binned by quantiles, and days are
# divided into at most _MAX_LEVEL_COUNT intervals.
_MAX_LEVEL_COUNT, _QUANTILE_BIN_COUNT, _DAYS_PER_WEEK = 8, 4, 7


@dataclass(frozen=True)
class Analysis:
    """An excursion-effect analysis, whose estimates are computed on first access.

    Attributes
    ----------
    settings : EffectsSettings
        Specification of the analysis.
    decisions : Decisions
        The included decisions.
    selection : SelectionCounts
        Counts of the included and excluded decisions.
    family : Family
        Declared or inferred distribution family of the outcome.
    scale : {"difference", "ratio"}
        Scale of the effect. Estimates of a ratio are logarithms.
    arms : tuple of str
        Arm labels, the reference first.
    """

    settings: EffectsSettings
    decisions: Decisions
    selection: SelectionCounts
    family: Family
    scale: EffectScale
    arms: tuple[str, ...]

    @property
    def estimator(self) -> Estimator:
        if self.settings.distal:
            return fit_distal
        return fit_emee if self.scale == "ratio" else fit_wcls

    @property
    def terms(self) -> list[str]:
        """The terms of each active arm's effect, the intercept first."""
        return [INTERCEPT, *self.decisions.moderators]

    @property
    def coefficient_names(self) -> list[str]:
        """The names of all arms' terms, such as `home`, or with several arms `home @ call`."""
        return [term + suffix for suffix in build_arm_suffixes(self.arms) for term in self.terms]

    def tabulate_by_arm(
        self, estimate: Estimate, terms: Sequence[str] = (INTERCEPT,)
    ) -> pd.DataFrame:
        """Tabulate `estimate` by active arm and term, with Holm's adjustment across arms."""
        arm = np.arange(1, len(self.arms)).repeat(len(terms))
        table = self.tabulate_contrasts(estimate, np.eye(len(arm)))
        if len(self.arms) > 2:
            by_term = table["p_value"].groupby(np.arange(len(arm)) % len(terms))
            table["p_adjusted"] = by_term.transform(lambda p: adjust_p_values_holm(p.to_numpy()))
            table.insert(0, "arm_label", np.array(self.arms, object)[arm])
        table.insert(0, "term", [*terms] * (len(self.arms) - 1))
        table.insert(0, "arm", arm)
        return table

    @cached_property
    def estimate(self) -> Estimate:
        return self.estimator(self.decisions)

    @cached_property
    def marginal_estimate(self) -> Estimate:
        """The effect averaged over the moderators."""
        if not self.decisions.moderators:
            return self.estimate
        return self.estimator(self.decisions.as_marginal())

    @cached_property
    def arm_means(self) -> tuple[float, ...]:
        """Each arm's inverse-probability-weighted mean outcome over the available decisions."""
        available = self.decisions.as_marginal().select(self.decisions.action_probability > 0)
        outcome, weight, action = available.outcome, available.weight, available.action
        return tuple(
            float(np.average(outcome, weights=weight * (action == arm)))
            for arm in range(available.arm_count)
        )

    def tabulate_contrasts(self, estimate: Estimate, weights: Array) -> pd.DataFrame:
        """Tabulate the contrast in each row of `weights`, shaped (contrasts, coefficients).

        On the ratio scale the estimates are logarithms, and further columns hold the ratios.
        """
        columns = estimate.compute_contrasts(weights)
        if self.scale == "ratio":
            sources = {"ratio": "estimate", "ratio_low": "low", "ratio_high": "high"}
            with np.errstate(over="ignore"):
                columns |= {name: np.exp(columns[source]) for name, source in sources.items()}
        return pd.DataFrame(columns)

    def build_contrast_matrix(self, combinations: Sequence[Mapping[str, float]]) -> Array:
        """Convert weights by coefficient name to a matrix of shape (contrasts, coefficients)."""
        names = self.coefficient_names
        if unknown := {name for contrast in combinations for name in contrast} - set(names):
            raise InputError(f"The effect has no term {min(unknown)!r}, only {', '.join(names)}.")
        weights = np.array(
            [[contrast.get(name, 0) for name in names] for contrast in combinations], float
        )
        is_valid = len(weights) and np.isfinite(weights).all()
        if not is_valid or np.linalg.matrix_rank(weights) < len(weights):
            raise InputError(
                "Give one or more linearly independent combinations with finite weights; "
                f"got {list(combinations)}."
            )
        return weights

    def tabulate_joint_tests(self) -> pd.DataFrame:
        """Test that all coefficients are 0 and, if there are moderators, that theirs are."""
        identity = np.eye(len(self.coefficient_names))
        is_moderator = np.arange(len(identity)) % len(self.terms) > 0
        hypotheses = {"no effect": identity, "no moderation": identity[is_moderator]}
        rows = [
            (name, *self.estimate.compute_joint_test(weights))
            for name, weights in hypotheses.items()
            if len(weights)
        ]
        return pd.DataFrame(rows, columns=["hypothesis", "wald", "f", "df1", "df2", "p_value"])

    def tabulate_subgroups(self) -> pd.DataFrame:
        """Tabulate the marginal effect by interval of days, slot and level of each moderator.

        The estimates are NaN in a subgroup whose effect is not estimable.
        """
        decisions, rows = self.decisions, []
        marginal = decisions.as_marginal()
        splits = {"day": _split_days(decisions.day), "slot": _split_levels(decisions.slot)}
        splits |= {
            name: _split_levels(values)
            for name, values in decisions.moderators.items()
            if name not in TIME_TERMS
        }
        for name, levels in splits.items():
            for level, mask in levels:
                subgroup = marginal.select(mask)
                description: dict[str, Any] = {
                    "by": name,
                    "level": level,
                    "participants": subgroup.participant_count,
                    "decisions": len(subgroup.action),
                }
                estimates = [{"arm": arm} for arm in range(1, decisions.arm_count)]
                with suppress(EstimationError):
                    estimates = self.tabulate_by_arm(self.estimator(subgroup)).to_dict("records")
                rows += [description | estimate for estimate in estimates]
        overall = self.tabulate_contrasts(self.marginal_estimate, np.eye(decisions.arm_count - 1))
        keys = ["by", "level", "arm"] if decisions.arm_count > 2 else ["by", "level"]
        return pd.DataFrame(rows, columns=[*keys, "participants", "decisions", *overall.columns])


def build_analysis(log: TrialLog, variables: Variables, settings: EffectsSettings) -> Analysis:
    """Select the decisions of `log` to analyse, and resolve the outcome's family and scale.

    The default scale is a ratio for a binary or count proximal outcome, and else a difference.
    """
    decisions, selection = select_decisions(log, variables, settings)
    family = None if settings.distal else variables[variables.outcome or ""].family
    family = family or infer_family(decisions.outcome)
    default_scale: EffectScale = (
        "ratio" if family in (BINARY, COUNT) and not settings.distal else "difference"
    )
    scale = settings.scale or default_scale
    return Analysis(settings, decisions, selection, family, scale, log.arms)


def _split_days(day: Array) -> Iterator[tuple[str, Mask]]:
    """Split `day` into intervals, which are whole weeks if the trial lasts at least three."""
    last_day = int(day.max())
    unit = _DAYS_PER_WEEK if last_day >= 3 * _DAYS_PER_WEEK else 1
    width = unit * ceil(last_day / (unit * _MAX_LEVEL_COUNT))
    # A final interval of less than half the width is merged with the previous one.
    first_days = np.arange(1, max(last_day - width // 2 + 2, 2), width).clip(max=last_day)
    return _iter_bins(day, np.unique(first_days))


def _split_levels(values: Array) -> Iterator[tuple[str, Mask]]:
    if len(levels := np.unique(values)) > _MAX_LEVEL_COUNT:
        fractions = np.arange(_QUANTILE_BIN_COUNT) / _QUANTILE_BIN_COUNT
        quantiles = np.quantile(values, fractions, method="higher")
        levels = np.unique(quantiles) if np.ptp(quantiles) else levels[:2]
    return _iter_bins(values, levels)


def _iter_bins(values: Array, lower_edges: Array) -> Iterator[tuple[str, Mask]]:
    """Yield the label and mask of each non-empty bin, or nothing if one bin has all `values`."""
    bin_indices = np.searchsorted(lower_edges, values, side="right")
    if len(nonempty_bins := np.unique(bin_indices)) < 2:
        return
    for bin_index in nonempty_bins:
        mask = bin_indices == bin_index
        bounds = values[mask].min(), values[mask].max()
        labels = (f"{bound:,.0f}" if abs(bound) >= 1000 else f"{bound:.3g}" for bound in bounds)
        yield " to ".join(dict.fromkeys(labels)), mask

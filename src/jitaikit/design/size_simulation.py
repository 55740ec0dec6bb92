"""Power of a planned trial's primary analysis and audit, estimated by simulating its algorithm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from jitaikit.analysis.audit.calibration.simulation import (
    EMPTY_AUDIT_SUMMARY,
    audit_simulated_trial,
    can_stop_early,
    compute_clopper_pearson_interval,
    compute_rejection_rates,
    run_cases,
)
from jitaikit.analysis.audit.calibration.true_effects import TrueEffect
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.record import RESAMPLING
from jitaikit.analysis.effects.analysis import build_analysis
from jitaikit.analysis.effects.estimators import EstimationError, fit_wcls
from jitaikit.core.streams import Stream, StreamLabels
from jitaikit.core.trial_log import TrialLog
from jitaikit.design.candidates import Candidate
from jitaikit.parallel.execution import Execution
from jitaikit.stats.p_values import SIGNIFICANCE_LEVEL
from jitaikit.study.algorithm import StudyAlgorithm
from jitaikit.study.questions import Question
from jitaikit.study.study import Study
from jitaikit.trial.replay import Replay, ReplayCheck
from jitaikit.trial.term_tables import build_term_table, resolve_outcome_terms
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array

_EMPTY_ANALYSIS = frozendict(primary=np.nan, difference=np.nan, analysed=0.0)
# Allowed relative difference between the simulated and requested effects, beyond Monte Carlo error.
_EFFECT_TOLERANCE = 0.15


class Population(Protocol):
    """A population from which simulated trials sample participants with replacement."""

    @property
    def algorithm(self) -> StudyAlgorithm: ...

    def simulate_trial(
        self, stream: Stream, day_count: int, labels: StreamLabels, run: range
    ) -> tuple[Trial, TrialLog]:
        """Sample one participant per key of `stream`, and return the trial and its full log."""


def _sample_with_replacement(stream: Stream, items: Array) -> list[int]:
    return items[(stream.draw_uniform(0)[:, 0] * len(items)).astype(int)].tolist()


@dataclass(frozen=True)
class LogPopulation:
    """Participants resampled from a log, with normally distributed treatment effects."""

    true_effect: TrueEffect
    effect_mean: float
    effect_sd: float

    @property
    def algorithm(self) -> StudyAlgorithm:
        return self.true_effect.null_environment.trial.algorithm

    def simulate_trial(
        self, stream: Stream, day_count: int, labels: StreamLabels, run: range
    ) -> tuple[Trial, TrialLog]:
        log = self.true_effect.null_environment.trial.log
        # Sort participants by their data, so that the sample does not depend on their ids.
        sums = (np.nansum(log.values[name], axis=(0, 1)) for name in sorted(log.values))
        indices = _sample_with_replacement(stream, np.lexsort([log.action.sum(axis=(0, 1)), *sums]))
        effects = self.effect_mean + self.effect_sd * stream.normals(1, 1).ravel()
        environment = self.true_effect.resize(indices, day_count).build_environment(effects)
        return environment.trial, environment.simulate_logs(run, labels)[0]


@dataclass(frozen=True)
class TestbedPopulation:
    """Participants resampled from a testbed, with the testbed's treatment effects."""

    candidate: Candidate

    @property
    def algorithm(self) -> StudyAlgorithm:
        return self.candidate.algorithm

    def simulate_trial(
        self, stream: Stream, day_count: int, labels: StreamLabels, run: range
    ) -> tuple[Trial, TrialLog]:
        testbed = self.candidate.testbed
        testbed = testbed.select_participants(
            [*map(str, _sample_with_replacement(stream, np.array(testbed.participants)))]
        )
        # With new ids and random noise, a participant who is sampled twice gets independent noise.
        testbed = replace(
            testbed, participants=_make_ids(len(stream.keys)), noise="random", aliases={}
        )
        testbed = testbed.with_entry_days()
        candidate = replace(self.candidate, testbed=testbed)
        log = candidate.simulate_log(day_count, labels, run=run)
        return candidate.build_trial(log), log


def _make_ids(participant_count: int) -> tuple[str, ...]:
    return tuple(str(index + 1) for index in range(participant_count))


def run_primary_analysis(log: TrialLog, study: Study, question: Question) -> Mapping[str, float]:
    """Test the marginal effect, or a feature's moderation given the other advantage terms.

    In the result, `primary` is the p-value, `difference` the estimate in the outcome's units, and
    `analysed` the fraction of available decisions in the fit. The first two are NaN if there is no
    estimate.
    """
    if question.is_between_participants:
        return _EMPTY_ANALYSIS
    try:
        analysis = build_analysis(log, study.variables, study.effects)
        rows = analysis.decisions.as_marginal()
        if question.factors:
            other_terms = [
                term
                for term in resolve_outcome_terms(study)[1]
                if not question.is_term_tested(term)
            ]
            columns = [
                *build_term_table(log, other_terms).columns[1:],
                question.compute_group(log.values),
            ]
            moderators = [
                column[rows.day - 1, rows.slot - 1, rows.participant_index] for column in columns
            ]
            rows = replace(rows, moderators={str(i): column for i, column in enumerate(moderators)})
            rows = rows.select(~np.isnan(moderators[-1]))
        difference = fit_wcls(rows)
        estimate = analysis.marginal_estimate if question.is_overall else difference
    except EstimationError:
        return _EMPTY_ANALYSIS
    active_arm_count = len(log.arms) - 1
    # The tested coefficient is the last one of the question's arm.
    index = question.arm * len(estimate.coefficients) // active_arm_count - 1
    p_value = estimate.compute_contrasts(np.eye(len(estimate.coefficients)))["p_value"][index]
    return {
        # Bonferroni adjustment over the active arms, which is the strictest step of Holm's method.
        "primary": p_value * active_arm_count,
        "difference": difference.coefficients[index],
        "analysed": len(rows.action) / log.available.sum(),
    }


@dataclass(frozen=True)
class _SizeCase:
    """The `SimulationCase` for one sample size and trial length."""

    population: Population
    question: Question
    participant_count: int
    day_count: int
    is_audited: bool

    @property
    def decision_count(self) -> int:
        return self.participant_count * self.day_count * self.population.algorithm.study.slots

    def run_trials(
        self, trial_indices: range, options: AuditOptions, labels: StreamLabels
    ) -> list[dict[str, float]]:
        results = []
        for trial_index in trial_indices:
            run = range(trial_index, trial_index + 1)
            stream = Stream.from_labels(
                [*labels, "recruits"], _make_ids(self.participant_count), run
            )
            trial, log = self.population.simulate_trial(stream, self.day_count, labels, run)
            audit = EMPTY_AUDIT_SUMMARY
            if self.is_audited:
                replay = Replay(log, ReplayCheck("matches"), labels, run)
                audit = audit_simulated_trial(
                    trial,
                    replay,
                    self.question,
                    options,
                    (*labels, trial_index),
                    should_stop_early=can_stop_early(trial_index),
                )
                # Bonferroni adjustment over the active arms.
                audit = {**audit, options.verdict: audit[options.verdict] * (len(log.arms) - 1)}
            results.append({**audit, **run_primary_analysis(log, trial.study, self.question)})
        return results


def estimate_power_by_size(
    population: Population,
    question: Question,
    sizes: Sequence[tuple[int, int]],
    trial_count: int,
    options: AuditOptions,
    execution: Execution,
    is_audited: bool,
) -> pd.DataFrame:
    """Estimate power, with one row per (participant count, day count) pair in `sizes`.

    A trial without an estimate counts as a failure to reject.
    """
    cases = [_SizeCase(population, question, *size, is_audited) for size in sizes]
    rows = []
    for case, results in zip(cases, run_cases(cases, trial_count, options, execution), strict=True):
        rejection_count = int((results["primary"] <= SIGNIFICANCE_LEVEL).sum())
        power = rejection_count / trial_count
        low, high = compute_clopper_pearson_interval(rejection_count, trial_count)
        if question.is_between_participants:
            power = low = high = np.nan
        rows.append(
            {
                "participants": case.participant_count,
                "days": case.day_count,
                **compute_rejection_rates(results, options.verdict),
                "test": RESAMPLING if case.is_audited else "none",
                "primary_rate": power,
                "primary_low": low,
                "primary_high": high,
                "no_estimate": int(results["primary"].isna().sum()),
                "analysed_share": results["analysed"].mean(),
                "mean_estimate": results["difference"].mean(),
                "mean_estimate_se": results["difference"].sem(),
            }
        )
    return pd.DataFrame(rows)


def build_power_table(rates: pd.DataFrame) -> pd.DataFrame:
    """Reshape the result of `estimate_power_by_size` to one row per analysis and size.

    The columns are days, participants, analysis, power, low and high. The denominator of power is
    the number of all trials, including those without a verdict.
    """
    verdict_counts = rates["trials"] - rates["no_verdict"]
    rejection_counts = (rates["rate"].fillna(0) * verdict_counts).round().astype(int)
    audit_powers = [
        (
            rejection_count / trial_count,
            *compute_clopper_pearson_interval(rejection_count, trial_count),
        )
        for rejection_count, trial_count in zip(rejection_counts, rates["trials"], strict=True)
    ]
    by_analysis = {
        "primary analysis": rates[["primary_rate", "primary_low", "primary_high"]].to_numpy(),
        "audit": np.where((rates["test"] == RESAMPLING).to_numpy()[:, None], audit_powers, np.nan),
    }
    sizes = rates[["days", "participants"]]
    frames = (
        sizes.assign(analysis=name, power=values[:, 0], low=values[:, 1], high=values[:, 2])
        for name, values in by_analysis.items()
    )
    return pd.concat(frames, ignore_index=True).dropna()


def find_min_sample_size(rows: pd.DataFrame, target_power: float) -> pd.Series | None:
    """Find the first row whose lower confidence limit reaches `target_power`, or None.

    `rows` are those of one analysis and trial length, in order of increasing sample size. A row
    qualifies only if no larger size has an upper confidence limit below `target_power`.
    """
    no_shortfall_mask = (rows["high"] >= target_power)[::-1].cummin()[::-1]
    sufficient = rows[(rows["low"] >= target_power) & no_shortfall_mask]
    return sufficient.iloc[0] if len(sufficient) else None


def is_estimate_biased(row: pd.Series, effect: float) -> bool:
    """Test whether the mean estimate in a row of `estimate_power_by_size` differs from `effect`."""
    margin = stdtrit(row["trials"] - row["no_estimate"] - 1, 0.999) * row["mean_estimate_se"]
    return bool(abs(row["mean_estimate"] - effect) > _EFFECT_TOLERANCE * abs(effect) + margin)

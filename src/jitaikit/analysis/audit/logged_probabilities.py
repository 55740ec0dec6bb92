"""The test from the logged probabilities, which needs no model of the algorithm.

It tests whether the treatment effect follows the pattern in the logged probabilities. Each
statistic is a weighted sum of effect signals, which is a martingale under the null hypothesis.
docs/methods.md has the equations.
"""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from jitaikit.analysis.effects.signals import (
    EffectSignals,
    compute_group_means,
    find_informative_decisions,
    has_min_group_sizes,
)
from jitaikit.core.trial_log import TrialLog
from jitaikit.stats.martingales import (
    balance_weights,
    build_forecast_prior_weights,
    compute_sum_standard_error,
    compute_wls_residuals,
)
from jitaikit.stats.p_values import is_component_sufficient
from jitaikit.stats.sequential_regression import (
    compute_discounted_past_sums,
    fit_sequential_regression,
)
from jitaikit.study.questions import Question
from jitaikit.study.study import Study
from jitaikit.utils.arrays import Array, Mask

# Daily discount factors for past probabilities and past features.
_PROBABILITY_DISCOUNT, _FEATURE_DISCOUNT = 0.9, 0.98
# Floor on p (1 - p) in the weights, so that no rare action can dominate a statistic.
_MIN_VARIANCE = 0.05
# Smaller differences between probabilities are rounding error.
_ROUNDING_TOLERANCE = 1e-6
# A probability within this distance of 0.5 counts as even odds.
_EVEN_ODDS_TOLERANCE = 0.05
# A smaller probability contrast has no direction.
_MIN_CONTRAST = 0.01


class LoggedTestResult(NamedTuple):
    """The result of the test for one question. A statistic that is undefined is NaN."""

    participant_count: int = 0
    decision_count: int = 0
    # Two-sided z-score of a pattern that participants share.
    shift: float = np.nan
    # One-sided z-score of the pattern in the algorithm's probabilities; `lean` in the tables.
    pattern_z_score: float = np.nan
    # `leaning` in the tables. For a feature, the increase in the treatment probability at z = 1.
    # For `participant`, the standard deviation of participants' probabilities in comparable states.
    # For `overall`, the mean probability in the later half of the decisions, minus the next field.
    probability_contrast: float = np.nan
    reference_probability: float = np.nan

    @property
    def statistic(self) -> float:
        return float(np.fmax(abs(self.shift), self.pattern_z_score))

    def compute_tail_probability(self, x: float) -> float:
        """Compute P(statistic >= x) = 1 - (1 - 2 Phi(-x)) Phi(x) under the null hypothesis.

        This is exact if the two z-scores are independent, and otherwise conservative. The factor
        of a z-score that is NaN is omitted.
        """
        shift_tail = 0.0 if np.isnan(self.shift) else 2 * ndtr(-x)
        pattern_tail = 0.0 if np.isnan(self.pattern_z_score) else ndtr(-x)
        union = shift_tail + pattern_tail - shift_tail * pattern_tail
        return np.nan if np.isnan(x) else float(union)

    @property
    def p_value(self) -> float:
        return self.compute_tail_probability(self.statistic)

    def is_shift_sufficient(self, level: float) -> bool:
        """Return whether `shift` alone gives the verdict. If not, `pattern_z_score` does."""
        return is_component_sufficient(
            self.compute_tail_probability(abs(self.shift)), self.p_value, level
        )

    @property
    def contrast_alignment(self) -> int:
        """1 if `probability_contrast` has the sign of `shift`, -1 if opposite, 0 if negligible."""
        signed_contrast = self.probability_contrast * np.sign(self.shift)
        return int(signed_contrast >= _MIN_CONTRAST) - int(signed_contrast <= -_MIN_CONTRAST)


def run_logged_tests(
    log: TrialLog, study: Study, questions: Sequence[Question]
) -> dict[str, LoggedTestResult]:
    """Test each of `questions`, and return the results by question name.

    `log` must have the logged probabilities and every derived variable.
    """

    @cache
    def build_test(arm: int) -> _LoggedTest | None:
        mask = find_informative_decisions(two_arm_log := log.to_two_arm_log(arm), study)
        return None if mask is None else _LoggedTest(two_arm_log, study, mask)

    def run_test(question: Question) -> LoggedTestResult:
        result = test.run(question) if (test := build_test(question.arm)) else LoggedTestResult()
        if log.is_multi_arm and question.is_overall:
            # Two arms at their lower bounds have even odds, so the reference is 0.5 even if the
            # observed range is on one side of it.
            contrast = result.probability_contrast + result.reference_probability - 0.5
            return result._replace(probability_contrast=contrast, reference_probability=0.5)
        return result

    return {question.name: run_test(question) for question in questions}


class _LoggedTest(EffectSignals):
    """The tests of one active arm against the reference.

    Arrays have the shape (days, slots, participants), after a leading axis in `terms`.
    """

    @cached_property
    def variance_weights(self) -> Array:
        """Weights sqrt(p (1 - p)) that equalise the signals' variances, reduced for extreme p."""
        variance = self.probability * (1 - self.probability)
        return variance / np.sqrt(np.maximum(variance, _MIN_VARIANCE))

    def run(self, question: Question) -> LoggedTestResult:
        if question.is_overall:
            return self._test_overall()
        terms, is_complete = self.build_columns(
            [term for term in self.advantage_terms if not question.is_term_tested(term)]
        )
        if question.is_between_participants:
            return self._test_between_participants(terms, self.included_mask & is_complete)
        group = question.compute_group(self.log.values)
        mask = self.included_mask & is_complete & self.align_to_calendar(~np.isnan(group))
        return self._test_feature(self.align_to_calendar(np.nan_to_num(group)), terms, mask)

    def _compute_z_score(self, weights: Array, signals: Array) -> float:
        summands = weights * signals
        standard_error = compute_sum_standard_error(summands, self.action, self.probability)
        return float(summands.sum() / (standard_error or np.nan))

    def _test_overall(self) -> LoggedTestResult:
        probability, mask = self.probability, self.included_mask
        algorithm_mask = mask & ~self.align_to_calendar(self.log.fallback_mask)
        series = probability[algorithm_mask if algorithm_mask.any() else mask]  # In time order.
        # An undeclared fallback is nearly always 0.5, which says nothing about the range.
        informative = series[series != 0.5] if (series != 0.5).any() else series
        low, high = informative.min(), informative.max()
        # An algorithm that is bounded to one side of 0.5 is compared with its own midrange.
        is_two_sided = low < 0.5 - _EVEN_ODDS_TOLERANCE and high > 0.5 + _EVEN_ODDS_TOLERANCE
        is_initially_even = abs(series[0] - 0.5) < _EVEN_ODDS_TOLERANCE
        reference = 0.5 if is_two_sided or is_initially_even else float(low + high) / 2
        count, total = (
            compute_discounted_past_sums(x.sum(axis=(1, 2), keepdims=True), _PROBABILITY_DISCOUNT)
            for x in (mask, probability)
        )
        # Centre on the trial's recent mean, so that the allocation rule's centre is not needed.
        deviation = np.where(count > 0, probability - total / np.maximum(count, 1e-300), 0)
        pattern_weights = self.variance_weights * _remove_rounding_error(deviation)
        return LoggedTestResult(
            *_count_sample_sizes(mask),
            shift=self._compute_z_score(self.variance_weights, self.signals),
            pattern_z_score=self._compute_z_score(pattern_weights, self.signals),
            probability_contrast=float(series[len(series) // 2 :].mean() - reference),
            reference_probability=reference,
        )

    def _test_feature(self, group: Array, terms: Array, mask: Mask) -> LoggedTestResult:
        """Test moderation by the indicator `group`, given the other advantage `terms`."""
        is_high, is_low = group == 1, group == 0
        has_both_groups = (mask & is_high).any(axis=(0, 1)) & (mask & is_low).any(axis=(0, 1))
        action = np.where(mask & has_both_groups, self.action, np.nan)
        if not (has_min_group_sizes(action[is_low]) and has_min_group_sizes(action[is_high])):
            return LoggedTestResult()
        if compute_wls_residuals(group, terms, mask)[mask].std() < 1e-3:  # Collinear with `terms`.
            return LoggedTestResult()
        centred_group, group_sd = group - group[mask].mean(), group[mask].std()
        group_coefficients = fit_sequential_regression(
            terms, centred_group, mask, _FEATURE_DISCOUNT, build_forecast_prior_weights(terms)
        )
        group_residuals = centred_group - (group_coefficients * terms).sum(axis=0)
        weights = self.variance_weights * group_residuals
        regressors = np.concatenate([terms, centred_group[None] / group_sd])
        centred_probability = self.probability - self.probability[mask].mean()
        probability_coefficients = fit_sequential_regression(
            regressors, centred_probability, mask, _PROBABILITY_DISCOUNT, np.ones(len(regressors))
        )
        contrast = _remove_rounding_error(probability_coefficients[-1] / group_sd)
        shift_weights, pattern_weights = balance_weights(
            np.array([weights, contrast * weights]), terms, mask
        )
        signals = compute_wls_residuals(self.signals, terms, self.variance_weights**2 * mask)
        return LoggedTestResult(
            *_count_sample_sizes(mask & has_both_groups),
            shift=self._compute_z_score(shift_weights, signals),
            pattern_z_score=self._compute_z_score(pattern_weights, signals),
            probability_contrast=float(np.broadcast_to(contrast, mask.shape)[mask].mean()),
        )

    def _test_between_participants(self, terms: Array, mask: Mask) -> LoggedTestResult:
        """Test whether participants with higher recent probabilities have larger effects."""
        if _count_sample_sizes(mask)[0] < 2 or not has_min_group_sizes(self.action[mask]):
            return LoggedTestResult()

        def compute_residuals(values: Array, weights: Array) -> Array:
            """Regress out `terms` and a fixed effect for each participant day."""
            values, *centred_terms = (
                x - compute_group_means(x, weights, self.participant_day)
                for x in (values, *terms[1:])
            )
            return compute_wls_residuals(values, np.array([terms[0], *centred_terms]), weights)

        deviation = _remove_rounding_error(compute_residuals(self.probability, 1.0 * mask)) * mask
        total, count = (
            compute_discounted_past_sums(x.sum(axis=1, keepdims=True), _PROBABILITY_DISCOUNT)
            for x in (deviation, mask)
        )
        weights = self.variance_weights * mask
        recent_deviation = np.broadcast_to(total / (count + 1), mask.shape)
        is_included = mask.any(axis=(0, 1))
        means = deviation.sum(axis=(0, 1))[is_included] / mask.sum(axis=(0, 1))[is_included]
        return LoggedTestResult(
            *_count_sample_sizes(mask),
            pattern_z_score=self._compute_z_score(
                weights * compute_residuals(recent_deviation, weights),
                compute_wls_residuals(self.signals, terms, weights**2),
            ),
            probability_contrast=float(means.std()),
        )


def _remove_rounding_error(differences: Array) -> Array:
    return np.where(np.abs(differences) < _ROUNDING_TOLERANCE, 0, differences)


def _count_sample_sizes(mask: Mask) -> tuple[int, int]:
    """Count the participants and the decisions in `mask`."""
    return int(mask.any(axis=(0, 1)).sum()), int(mask.sum())

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import false_discovery_control

from jitaikit.analysis.audit.inference import ResamplingTestResult, is_interesting
from jitaikit.analysis.audit.record import QuestionDraws
from jitaikit.analysis.audit.scores import Scores
from jitaikit.stats.p_values import (
    adjust_p_values_benjamini_hochberg,
    adjust_p_values_holm,
    compute_upper_tail,
)


def test_thresholds_and_upper_tail_include_ties():
    actual = is_interesting(np.array([0.9, 0.1, 0.89, 0.11]), 0.4)
    assert actual.tolist() == [True, True, False, False]
    assert is_interesting(np.array([0.85, 0.15]), 0.35, "high").tolist() == [True, False]
    assert compute_upper_tail(np.array(0.3), np.array([0.7 - 0.4, 0.1, 0.2]))[:2] == (1 / 3, 1 / 2)


def test_resampling_result_matches_manual_calculation():
    null_scores = np.array([[0.5, 0.95, 0.5, 0.0], [0.5, 0.5, 0.05, 0.5], [1, 1, 1, 1]])
    scores = np.array([0.95, 0.9, 1.0])
    good_day_counts = np.array([3, 10, 2])
    draws = QuestionDraws(
        Scores(scores, scores, good_day_counts),
        Scores(null_scores, null_scores, good_day_counts[:, None].repeat(4, axis=1)),
        None,
    )
    result = ResamplingTestResult(draws, np.array([10, 10, 10]), delta=0.4, gamma=0.7)
    assert result.is_eligible.tolist() == [True, True, False]
    assert [result.count_interesting(side).tolist() for side in ("both", "high", "low")] == [
        [2, 0, 1, 1, 1],
        [2, 0, 1, 0, 0],
        [0, 0, 0, 1, 1],
    ]
    assert_allclose(result.run_participant_tests().p_value, [3 / 5, 2 / 5, np.nan])
    assert result.run_trial_test("count").p_value == pytest.approx(1 / 5)


@pytest.mark.parametrize("statistic", ["forecast", "count"])
def test_trial_p_value_is_valid_under_exchangeability(statistic):
    scores = np.random.default_rng(0).beta(0.5, 0.5, (12, 40))

    def compute_p_value(observed_index):
        null = np.delete(scores, observed_index, axis=1)
        observed = scores[:, observed_index]
        draws = QuestionDraws(
            Scores(observed, observed, np.ones(12)), Scores(null, null, np.ones((12, 39))), None
        )
        return ResamplingTestResult(draws, np.ones(12), 0.4, 0.75).run_trial_test(statistic).p_value

    p_values = np.sort([compute_p_value(index) for index in range(40)])
    assert (p_values >= np.arange(1, 41) / 40 - 1e-12).all()


def test_p_value_adjustments_match_reference_and_ignore_nan():
    assert_allclose(
        adjust_p_values_holm(np.array([0.04, np.nan, 0.01, 0.03, 0.6])),
        [0.09, np.nan, 0.04, 0.09, 0.6],
    )
    p_values = np.random.default_rng(0).random(30).round(1) ** 2
    assert_allclose(
        adjust_p_values_benjamini_hochberg(np.r_[p_values, np.nan]),
        [*false_discovery_control(p_values), np.nan],
    )

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.randomised_trials import STUDY, simulate_mrt
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit.design.size_simulation import find_min_sample_size
from jitaikit.reports.design.size_simulation_text import describe_power

FAST_OPTIONS = {"resamples": 19, "jobs": 1}


def test_simulated_power_matches_formula():
    log = simulate_mrt(participant_count=200, day_count=10, probability=0.4, effect=0)
    plan = {"days": 10, "participants": [30]}
    simulated = jitaikit.trial_size(log, STUDY, effect=0.2, trials=300, jobs=1, **plan).rates.iloc[
        0
    ]
    plan |= {"slots": 3, "probability": 0.4, "availability": 0.8, "effect": 0.2 / log["y"].std()}
    power = jitaikit.trial_size(**plan).powers.set_index("participants")["power"][30]
    assert simulated["primary_low"] < power < simulated["primary_high"]
    assert simulated["test"] == "none" and np.isnan(simulated["rate"])


@pytest.mark.parametrize("control", ["stress", "day"])
def test_control_variable_increases_simulated_power(control):
    log = simulate_mrt(day_count=4, probability=0.5, effect=0)
    log["y"] += 4 * log[control]
    plan = {"effect": 0.4, "participants": [20], "days": 10, "trials": 20, "jobs": 1}
    unadjusted_power, adjusted_power = (
        jitaikit.trial_size(log, STUDY, controls=controls, **plan).rates["primary_rate"][0]
        for controls in ([], [control])
    )
    assert unadjusted_power < 0.5 and adjusted_power > 0.8


def test_simulation_rejects_lagged_analysis():
    with pytest.raises(jitaikit.InputError, match="`lag`"):
        jitaikit.trial_size(
            simulate_mrt(probability=0.5), {**STUDY, "effects": {"lag": 1}}, effect=1
        )


def test_trial_size_rejects_questions_parameter():
    with pytest.raises(jitaikit.InputError, match=r"`questions`.*`question`"):
        jitaikit.trial_size(
            simulate_mrt(probability=0.5), STUDY, effect=1, questions=["participant"]
        )


def test_simulation_is_invariant_to_id_order_and_resamples_participants():
    log = simulate_mrt(day_count=8, probability=0.5, effect=0)
    log["y"] *= np.where(log["participant"] < 10, 0.1, 4)
    plan = {"effect": 0.5, "participants": [10], "trials": 40, "jobs": 1}
    first, second = (
        jitaikit.trial_size(log.assign(participant=ids), STUDY, **plan).rates
        for ids in (log["participant"], 19 - log["participant"])
    )
    pd.testing.assert_frame_equal(first, second)
    assert 0.05 < first["primary_rate"][0] < 0.6


def test_tiny_effect_on_rare_binary_outcome_has_low_power():
    log = simulate_trial(participant_count=10, day_count=15)
    log["steps"] = 1 * (log["steps"] > 3.5)
    rates = jitaikit.trial_size(
        log, make_study(), effect=0.001, participants=[20], trials=20, **FAST_OPTIONS
    ).rates
    assert rates[["rate", "primary_rate"]].to_numpy().max() <= 0.2


def test_primary_analysis_of_feature_question_tests_moderation():
    plan = {"question": "weekend", "participants": [25], "trials": 12, **FAST_OPTIONS}
    log = simulate_trial(participant_count=8, day_count=15, home_effect=1.0)
    log["weekend"] = np.where(log.index % 4, log["home"], log["weekend"])
    null_rates, effect_rates = (
        jitaikit.trial_size(log, make_study(), effect=effect, **plan).rates.iloc[0]
        for effect in (0, 2)
    )
    assert null_rates["primary_rate"] < 0.3 and effect_rates["primary_rate"] > 0.9
    assert [null_rates["mean_estimate"], effect_rates["mean_estimate"]] == pytest.approx(
        [0, 2], abs=0.3
    )


def test_simulation_uses_testbed_effect_unless_overridden():
    graph = jitaikit.parse_graph("slots = 2\nA [action]\nY [after, reward]\nA -> Y [beta=0.4]")
    plan = {"testbed": jitaikit.synthetic_testbed(graph), "days": 20, "participants": [25]}
    default_result = jitaikit.trial_size(**plan, algorithm="thompson", trials=30, **FAST_OPTIONS)
    overridden_result = jitaikit.trial_size(**plan, probability=0.5, effect=0.05, trials=20, jobs=1)
    assert default_result.participants == 25 and list(default_result.powers["analysis"]) == [
        "primary analysis",
        "audit",
    ]
    assert overridden_result.participants is None and "short of 80%" in overridden_result.summary()
    estimates = [result.rates["mean_estimate"][0] for result in (default_result, overridden_result)]
    assert estimates == pytest.approx([0.4, 0.05], abs=0.05)


@pytest.mark.parametrize(
    ("rejection_counts", "trial_count", "expected_size", "expected_text"),
    [
        ((2, 4), 4, None, "For 10 and 20, these trials cannot tell"),
        ((82, 95), 100, 20, "For 10, these trials cannot tell"),
        ((30, 60), 100, None, "short of 80%"),
        ((95, 60), 100, None, "short of 80%"),
    ],
)
def test_power_conclusion_respects_confidence_interval(
    rejection_counts, trial_count, expected_size, expected_text
):
    intervals = [
        (count / trial_count, *stats.binomtest(count, trial_count).proportion_ci())
        for count in rejection_counts
    ]
    rows = pd.DataFrame(intervals, columns=["power", "low", "high"])
    rows = rows.assign(participants=[10, 20], days=5, analysis="audit")
    min_size_row = find_min_sample_size(rows, 0.8)
    assert (min_size_row if min_size_row is None else min_size_row["participants"]) == expected_size
    text = describe_power(rows, 0.8)[0]
    assert expected_text in text
    assert ("shown to reach" in text) == bool(expected_size)

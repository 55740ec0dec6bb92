"""Running means, lags and costs, against manually computed values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jitaikit

NAN = np.nan


def replay_log(features, outcome=None, slot_count=2, algorithm=None, **columns):
    """Replay one participant's log, given as `columns` with one value per decision."""
    row_count = len(columns["y"])
    log = pd.DataFrame(
        {
            "participant": "p",
            "day": np.arange(row_count) // slot_count + 1,
            "slot": np.arange(row_count) % slot_count + 1,
            "available": 1,
            "action": 0,
            "probability": 0.5,
            **columns,
        }
    )
    roles = {name: name for name in log.columns[:6]}
    study = {
        "slots": slot_count,
        "columns": {**roles, **({"reward_arrives": "late"} if "late" in log else {})},
        "outcome": {"column": "y", **(outcome or {})},
        "features": features,
    }
    gap_mask = log.pop("gap") == 1 if "gap" in log else np.zeros(row_count, bool)
    return jitaikit.replay(log[~gap_mask], study, algorithm=algorithm or "random").decisions


def build_running_mean(source, **settings):
    return {"m": {"kind": "running-mean", "of": source, "window": 2, **settings}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 1, 1.5, 3, 3, 10]),
        ({"window": 3}, [0, 1, 1.5, 7 / 3, 7 / 3, 22 / 3]),
        # The more recent of two values has weight 2 / 3.
        ({"discount": 0.5}, [0, 1, 5 / 3, 10 / 3, 10 / 3, 12]),
        ({"delay": 1}, [0, 0, 1, 1.5, 3, 3]),
        ({"daily": True}, [0, 0, 1.5, 1.5, 3, 3]),
        ({"centre": 1, "scale": 2}, [-0.5, 0, 0.25, 1, 1, 4.5]),
    ],
    ids=str,
)
def test_running_mean_applies_settings(settings, expected):
    decisions = replay_log(build_running_mean("outcome", **settings), y=[1, 2, 4, NAN, 16, 32])
    assert_allclose(decisions["m"], expected)


def test_running_mean_skips_missing_rows_and_resolves_outcome_column():
    decisions = replay_log(build_running_mean("y"), y=[1, 2, 4, 8, 16, 32], gap=[0, 0, 1, 0, 0, 0])
    assert_allclose(decisions["m"], [0, 1, 1.5, 5, 12])


def test_running_mean_inserts_late_outcomes_in_decision_order():
    # Outcome 2 arrives on night 2. Outcome 1 arrives on night 3, when it is outside the window.
    decisions = replay_log(
        build_running_mean("outcome", window=3),
        y=2.0 ** np.arange(8),
        late=[2, 1, 0, 0, 0, 0, 0, 0],
    )
    assert_allclose(decisions["m"], [0, 0, 0, 4, 14 / 3, 28 / 3, 56 / 3, 112 / 3])


@pytest.mark.parametrize("mood", [[NAN, 3, NAN, 5, NAN, 10, NAN, 0], [3, 3, 5, 5, 10, 10, 0, 0]])
def test_running_mean_counts_night_feature_once_per_day(mood):
    features = {"mood": {"column": "mood", "seen": "night"}, **build_running_mean("mood")}
    decisions = replay_log(features, y=range(8), mood=mood)
    assert_allclose(decisions["m"], [0, 0, 3, 3, 4, 4, 7.5, 7.5])


COSTS = [{"amount": 10, "above": {"x": 5}}, {"amount": 1}]
SCALED_FEATURE = {"x": {"column": "x", "centre": 100, "scale": 7}}


def test_cost_threshold_uses_unscaled_feature():
    features = {**SCALED_FEATURE, **build_running_mean("reward", window=1)}
    decisions = replay_log(
        features, {"costs": COSTS}, y=[50, 60, 70, 80, 0], x=[6, 5, 6, 9, 0], action=[1, 1, 0, 1, 0]
    )
    assert_allclose(decisions["m"][1:], [39, 59, 70, 69])


def test_daily_reward_subtracts_costs_of_all_slots():
    features = {**SCALED_FEATURE, **build_running_mean("reward", window=1)}
    outcome = {"costs": COSTS, "seen": "night"}
    decisions = replay_log(
        features,
        outcome,
        y=[NAN, 50, 70, 70, 0, 0],
        x=[6, 5, 6, 9, 0, 0],
        action=[1, 1, 0, 1, 0, 0],
    )
    assert_allclose(decisions["m"], [0, 0, 38, 38, 59, 59])


@pytest.mark.parametrize(
    ("feature_name", "delay_days", "expected"),
    [
        ("outcome_lag1", 0, [NAN, NAN, 1, 2, 3, 4]),
        ("y[2]_lag1", 0, [NAN, NAN, 2, 2, 4, 4]),
        ("action_lag2", 0, [0, 0, 0, 0, 1, 0]),
        ("outcome_lag1", 1, [NAN] * 6),
        ("outcome_lag2", 1, [NAN, NAN, NAN, NAN, 1, 2]),
    ],
)
def test_lag_feature_values(feature_name, delay_days, expected):
    decisions = replay_log(
        {feature_name: {"column": "absent"}},
        y=range(1, 7),
        action=[1, 0, 0, 1, 0, 0],
        late=delay_days,
    )
    assert_allclose(decisions[feature_name], expected)


def test_slot_and_day_features_are_centred_and_scaled():
    decisions = replay_log(
        {"evening": {"kind": "slot", "centre": 1}, "week": {"kind": "day", "scale": 7}}, y=range(4)
    )
    assert_allclose([decisions["evening"], 7 * decisions["week"]], [[0, 1, 0, 1], [1, 1, 2, 2]])

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit.core.schedule import Schedule

DATE_COLUMNS = {"date": "date"}


@pytest.mark.parametrize(
    ("pooled", "update_interval", "delay"),
    [(False, 1, 0), (False, 3, 4), (True, 1, 1), (True, 7, 0)],
)
def test_replay_matches_independent_simulation(pooled, update_interval, delay):
    log = simulate_trial(pooled=pooled, update_interval=update_interval, reward_delay=delay)
    study = make_study(
        columns=DATE_COLUMNS,
        algorithm={"pooled": pooled},
        updates={"every": update_interval, "delay": delay},
    )
    result = jitaikit.replay(log.sample(frac=1, random_state=0), study)
    log = log.sort_values(["id", "day", "slot"])
    assert result.check.status == "matches"
    assert_allclose(result.decisions["probability"], log["probability"], atol=1e-9, rtol=0)
    assert_allclose(result.decisions["advantage"], log["z"], atol=1e-9, rtol=0)


def test_reward_arrival_column_is_equivalent_to_constant_delay():
    log = simulate_trial(reward_delay=3).assign(late=1)
    assert (
        jitaikit.replay(log, make_study(columns={"reward_arrives": "late"})).check.largest_error
        < 1e-9
    )
    assert jitaikit.replay(log, make_study()).check.status == "departs"


def test_replay_finds_first_mismatch_and_tolerates_rounding():
    log = simulate_trial()
    assert jitaikit.replay(log.round(2), make_study()).check.status == "matches"
    row_index = log.query("id == 'p2' and day == 9 and available == 1").index[0]
    log.loc[row_index, "probability"] += 0.03
    check = jitaikit.replay(log, make_study()).check
    assert (check.departures, *check.first_mismatch[:3]) == (1, "p2", 9, log.loc[row_index, "slot"])


def test_replay_detects_mismatch_between_derived_and_logged_feature():
    log = simulate_trial().sort_values(["id", "day", "slot"])
    log["logged"] = jitaikit.replay(log, make_study()).decisions["dosage"].to_numpy()
    dosage = {"kind": "dosage", "decay": 0.3, "scale": 1, "column": "logged"}
    check = jitaikit.replay(log, make_study(features={"dosage": dosage})).check
    assert (check.status, check.has_derived_feature_mismatch) == ("departs", True)


def test_dosage_decays_across_missing_rows():
    log = simulate_trial(participant_count=1).assign(action=0, available=1)
    log.loc[0, "action"] = 1
    dosage = jitaikit.replay(log.drop([2, 3]), make_study()).decisions["dosage"]
    assert_allclose(5 * dosage[:3], [0, 1, 0.8**3])


def test_weekday_updates_wait_for_min_participant_count():
    # Clock day 1 is a Friday, so days 2 and 9 are the Saturdays before each Sunday.
    schedule = Schedule(weekday=6, wait_for_participants=2)
    update_days = [
        day for day in range(1, 18) if schedule.should_update_after(day, np.array([0, 5]), 4)
    ]
    assert update_days == [9, 16]


def test_threshold_is_invariant_to_dosage_scale():
    def compute_forecasts(scale):
        priors = {
            "intercept": {"sd": 1},
            "dosage": {"sd": scale / 5},
            "dosage * home": {"sd": scale / 9},
        }
        study = make_study(
            features={"dosage": {"kind": "dosage", "decay": 0.8, "scale": scale}},
            algorithm={"baseline": priors, "advantage": priors, "threshold": {"discount": 0.9}},
        )
        return jitaikit.replay(simulate_trial(), study).decisions["advantage"]

    assert_allclose(compute_forecasts(1.0), compute_forecasts(7.0), atol=1e-9)

import json

import numpy as np
import pandas as pd
import pytest
from support.misspecified_trials import MisspecifiedScenario
from support.monitor_incidents import (
    INCIDENTS,
    measure_detection_delay,
    simulate_healthy_trial,
    simulate_incident_trial,
)

import jitaikit


@pytest.mark.parametrize("incident", INCIDENTS)
def test_monitor_detects_incident_within_two_days(incident):
    assert 0 <= measure_detection_delay(incident, *simulate_incident_trial(incident, seed=0)) <= 2


@pytest.mark.parametrize("seed", range(8))
def test_healthy_trial_has_no_red_finding(seed):
    assert jitaikit.monitor(*simulate_healthy_trial(seed)).passed


def test_strict_monitor_fails_on_red_finding_and_findings_are_blinded(run_cli, tmp_path):
    trial = jitaikit.simulate(testbed="heartsteps", algorithm="thompson", days=12, recruitment=70)
    trial.save(tmp_path / "trial")
    arguments = tmp_path / "trial/log.csv", "--study", tmp_path / "trial/study.toml", "--strict"
    assert run_cli("monitor", *arguments, "--out", tmp_path / "passed")[0] == 0
    log = trial.log[trial.log["date"] < "2001-01-09"]
    log.to_csv(arguments[0], index=False)
    status, output = run_cli(
        "monitor", *arguments, "--out", tmp_path / "failed", "--as-of", "2001-01-11"
    )
    assert status == 1 and "Red: not randomised" in output
    columns = pd.read_csv(tmp_path / "failed/findings.csv").columns[:6]
    assert " ".join(columns) == "level check participant first_date last_date detail"
    # Without an algorithm to replay, adding a treatment effect must not change the findings.
    log, study = simulate_healthy_trial(0, MisspecifiedScenario())
    del study["algorithm"]
    log_with_effect = log.assign(outcome=log["outcome"] + np.pi * log["action"])
    pd.testing.assert_frame_equal(
        *(jitaikit.monitor(table, study).findings for table in (log, log_with_effect))
    )


def find_red_checks(log, study):
    return set(jitaikit.monitor(log, study).findings.query("level == 'red'")["check"])


def test_feed_outage_in_first_week_is_red():
    log, study = simulate_healthy_trial(0, MisspecifiedScenario(day_count=5, pooled=True))
    del study["algorithm"]
    log = log.assign(outcome=log["outcome"].where(log["day"] < 3))
    assert find_red_checks(log, study) == {"dead feed"}


def test_days_off_and_pending_outcomes_are_not_red():
    log, study = simulate_healthy_trial(0, MisspecifiedScenario(day_count=16, pooled=True))
    del study["algorithm"]
    is_weekend = log["date"].dt.day_of_week > 4
    study["features"]["weekend"] = {"column": "weekend"}
    log = log.assign(weekend=1 * is_weekend, outcome=log["outcome"].where(log["day"] < 15))
    log = log[(log["day"] < 16) | (log["participant"] == 0)]
    assert not find_red_checks(log, study)
    assert find_red_checks(log[log["weekend"] == 0], study) == {"not randomised"}
    study["monitor"] = {"days_off": ["saturday", "Sunday"]}
    assert not find_red_checks(log[log["weekend"] == 0], study)


@pytest.mark.parametrize("first_date", [0, 1, 101])
def test_finding_date_is_relative_to_trial_start_with_integer_dates(first_date):
    log, study = simulate_healthy_trial(0, MisspecifiedScenario(day_count=5, pooled=True))
    del study["algorithm"]
    log["date"] = (log["date"] - log["date"].min()).dt.days + first_date
    log_with_duplicate = pd.concat([log, log[log["date"] == first_date + 2].head(1)])
    findings = jitaikit.monitor(log_with_duplicate, study).findings.query("check == 'duplicate'")
    assert findings["first_date"].tolist() == ["day 3 of the trial"]


def test_run_record_stores_as_of_from_argument_or_study(tmp_path):
    log, study = simulate_healthy_trial(0, MisspecifiedScenario(day_count=5, pooled=True))
    del study["algorithm"]
    study["monitor"] = {"as_of": "2031-01-02"}
    for as_of, expected in (None, "2031-01-02"), ("2031-01-05", "2031-01-05"):
        jitaikit.monitor(log, study, as_of=as_of).save(tmp_path / expected)
        record = json.loads((tmp_path / expected / "run.json").read_text())
        assert record["settings"]["as_of"] == expected


def test_long_update_outage_is_reported_as_stale_policy_not_replay_mismatch():
    log, study = simulate_healthy_trial(0, MisspecifiedScenario(day_count=40))
    log = INCIDENTS["updates stop"][0](log, study)
    findings = jitaikit.monitor(log, study).findings
    assert findings["detail"].str.contains("as if learning had stopped").any()
    assert "departure" not in set(findings["check"])


@pytest.mark.parametrize(
    ("true_probabilities", "should_pass"), [([1 / 3] * 3, True), ([0.8, 0.1, 0.1], False)]
)
def test_arm_frequencies_are_checked_with_only_sampled_arm_probability(
    true_probabilities, should_pass
):
    rng, row_index = np.random.default_rng(0), np.arange(600)
    log = pd.DataFrame({"id": row_index // 30, "day": row_index % 30 + 1, "p": 1 / 3})
    log["arm"], log["y"] = (
        rng.choice(["a", "b", "c"], 600, p=true_probabilities),
        rng.normal(size=600),
    )
    columns = {"participant": "id", "day": "day", "action": "arm", "action_labels": [*"abc"]}
    columns |= {"probability": "p", "probability_of": "action taken"}
    result = jitaikit.monitor(log, {"slots": 1, "columns": columns, "outcome": {"column": "y"}})
    assert result.passed == should_pass

"""Regression tests on the reference logs for which release 0.1 gave no result or a wrong one."""

import runpy

import pandas as pd
import pytest

import jitaikit


def get_case_paths(shared_directory, case_name, log_name="log.csv"):
    directory = shared_directory / "cases/answers" / case_name
    return directory / log_name, directory / "study.toml"


@pytest.mark.parametrize(
    ("log_name", "expected_cause"),
    [("fallback_day.csv", "fallback"), ("missed_updates.csv", "missed update")],
)
def test_audit_resamples_log_with_outage(shared_directory, log_name, expected_cause):
    paths = get_case_paths(shared_directory, "outage", log_name)
    assert [cause.kind for cause in jitaikit.replay(*paths).causes] == [expected_cause]
    table = jitaikit.audit(*paths, resamples=19, questions=["overall"], jobs=1).trial
    assert set(table["test"]) == {"resampling"} and table["p_value"].iloc[-1] == 0.05


@pytest.mark.parametrize(
    ("case_name", "error_pattern"),
    [("undelivered", "do not follow"), ("one-row-per-person", "too few")],
)
def test_audit_raises_no_verdict_for_untestable_log(shared_directory, case_name, error_pattern):
    with pytest.raises(jitaikit.NoVerdict, match=error_pattern):
        jitaikit.audit(*get_case_paths(shared_directory, case_name))


def test_summaries_report_missing_outcomes(shared_directory):
    paths = get_case_paths(shared_directory, "dead-reward-feed")
    for result in jitaikit.replay(*paths), jitaikit.audit(*paths, resamples=1, jobs=1):
        assert "95% of outcomes are missing" in result.summary()


def test_audit_of_oralytics_pilot_falls_back_to_logged_probabilities(
    shared_directory, run_cli, tmp_path
):
    log_path = shared_directory / "data/oralytics-pilot/oralytics_pilot_data.csv"
    status, output = run_cli("audit", log_path, "--study", "oralytics-pilot", "--out", tmp_path)
    assert status == 0 and output.startswith("REPLAY FAILED.")
    table = pd.read_csv(tmp_path / "trial.csv")
    assert set(table["test"]) == {"logged probabilities"} and table["p_adjusted"].notna().all()


def test_audit_passes_binary_rewards_to_custom_sampler(shared_directory):
    log_path, study_path = get_case_paths(shared_directory, "binary-reward")
    received_rewards = set()

    class RecordingSampler(runpy.run_path(str(log_path.with_name("sampler.py")))["Counts"]):
        def update(self, rows):
            received_rewards.update(row["reward"] for row in rows)
            super().update(rows)

    result = jitaikit.audit(log_path, study_path, algorithm=RecordingSampler, resamples=5, jobs=1)
    assert result.record.test_name == "resampling"
    assert received_rewards == {0, 1}

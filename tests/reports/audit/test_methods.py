from dataclasses import replace

import pytest
from support.small_trials import STUDY
from support.synthetic_audits import make_audit_result

from jitaikit import AuditResult
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.record import LOGGED_PROBABILITIES, RESAMPLING
from jitaikit.reports.design import rates_text
from jitaikit.study.study import read_study
from jitaikit.trial.replay import ReplayCheck

PARTICIPANTS = list("abcdefgh")


def replace_record_fields(audit, **fields):
    return AuditResult(replace(audit.record, **fields))


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"null_fit": "flat"}, "no shrinkage"),
        ({"null_fit": "paper"}, "algorithm's own prior"),
        ({"null_fit": "sharp"}, "exactly as logged"),
        ({"verdict": "count"}, "smallest of the three"),
        ({"drift": True}, "cubic trend"),
        ({"block": 7}, "blocks of 7 decisions"),
        ({"bootstrap": True}, "with replacement"),
        ({"custom_algorithm": "mine:Learner"}, "mine:Learner"),
        ({"custom_score": "mine:score"}, "mine:score"),
        ({"seed": 41}, "seed 41"),
        ({"resamples": 23}, "23 times"),
    ],
)
def test_methods_mention_option_only_if_set(options, expected_text):
    assert expected_text in make_audit_result(PARTICIPANTS, **options).methods()
    assert expected_text not in make_audit_result(PARTICIPANTS).methods()


def test_methods_reflect_study_and_replay_check():
    audit = make_audit_result(PARTICIPANTS).with_thresholds(delta=0.3, gamma=0.6)
    study = audit.record.study.merge_settings(
        algorithm={"pooled": True}, updates={"weekday": "sunday"}, audit={"score": "plain"}
    )
    check = ReplayCheck("departs", checked=100, departures=7, tolerance=0.03)
    text = replace_record_fields(
        audit, study=study, replay_check=check, excluded_row_counts={"duplicate": 3}
    ).methods()
    for expected_text in (
        "40% good days",
        "delta = 0.3",
        "pooled across participants",
        "each Sunday",
        "feature set to 1",
        "93 of 100 logged probabilities to within 0.03",
        "3 (duplicate)",
        "synthetic data",
    ):
        assert expected_text in text
    testbed_text = replace_record_fields(audit, testbed="A fitted testbed.").methods()
    assert "A fitted testbed." in testbed_text and "residuals" not in testbed_text


def test_rates_methods_mention_early_stopping_only_for_resampling():
    assert "resampling may stop" in rates_text.describe_method(AuditOptions(), RESAMPLING)
    assert "resampling may stop" not in rates_text.describe_method(
        AuditOptions(), LOGGED_PROBABILITIES
    )


def make_audit_with_algorithm(algorithm):
    study = read_study({**STUDY, "algorithm": algorithm})
    return replace_record_fields(
        make_audit_result(PARTICIPANTS, ["overall"], day_count=3), study=study
    )


def test_methods_report_between_participant_sd():
    mixed_settings = {**STUDY["algorithm"], "pooled": True, "between_sd": 0.37}
    mixed_settings["advantage"] = {"intercept": {"sd": 1, "between_sd": 0}}
    text = make_audit_with_algorithm(mixed_settings).methods()
    assert "between participants was 0.37" in text
    assert "intercept 0 (1; 0 between participants)" in text
    assert "between participants was" not in make_audit_with_algorithm(STUDY["algorithm"]).methods()


@pytest.mark.parametrize("algorithm_name", ["thompson", "beta-bernoulli"])
def test_report_notes_dependence_for_fully_pooled_algorithm(algorithm_name, tmp_path):
    make_audit_with_algorithm({"name": algorithm_name, "pooled": True}).save(tmp_path)
    assert "not separate pieces of evidence" in (tmp_path / "report.html").read_text("utf-8")

import json
import multiprocessing

import numpy as np
import pandas as pd
import pytest
import tomli_w
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit.analysis.audit import resampling
from jitaikit.analysis.audit.null_models.nuisance import adjust_for_nuisance

LOG = simulate_trial(participant_count=10, day_count=25, home_effect=1.5, effect=-0.75)


def run_audit(log=LOG, study=None, **options):
    return jitaikit.audit(log, study or make_study(), **{"resamples": 99, "jobs": 1, **options})


def get_p_values(result):
    return result.trial.query("side == 'any'").set_index("question")["p_value"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"score": "plain"},
        {"null_fit": "flat"},
        {"null_fit": "paper"},
        {"null_fit": "sharp"},
        {"drift": True, "block": 5},
        {"bootstrap": True},
    ],
    ids=str,
)
def test_audit_detects_only_true_moderator(options):
    p_values = get_p_values(run_audit(**options))
    assert p_values["home"] <= 0.03 and p_values["weekend"] > 0.05


def test_count_p_value_lies_between_minimum_over_sides_and_bonferroni_bound():
    table = run_audit(verdict="count").trial.pivot(
        index="question", columns="side", values="p_value"
    )
    min_p_value = table[["both", "high", "low"]].min(axis=1)
    assert (table["any"] >= min_p_value).all() and (table["any"] <= 3 * min_p_value).all()


def test_output_files_are_invariant_to_jobs_and_row_order(run_cli, tmp_path):
    study_path = tmp_path / "study.toml"
    study_path.write_text(tomli_w.dumps(make_study()))
    for jobs, log in ((1, LOG), (2, LOG.sample(frac=1, random_state=0))):
        log.to_csv(tmp_path / f"{jobs}.csv", index=False)
        arguments = ["--study", study_path, "--out", tmp_path / str(jobs), "--jobs", jobs]
        status, output = run_cli("audit", tmp_path / f"{jobs}.csv", *arguments, "--resamples", 99)
        assert status == 0 and "by home? Beyond chance." in output
    serial_files, parallel_files = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in "12"
    )
    assert serial_files == parallel_files
    assert {"trial.csv", "participants.csv", "report.html", "run.json"} <= serial_files.keys()
    assert json.loads(serial_files["run.json"])["format_version"] == 1


def test_null_scores_depend_on_seed_but_not_on_block_size_or_participant_subset(monkeypatch):
    full_scores = run_audit(null_fit="flat").record.questions["home"].null.score
    monkeypatch.setattr(resampling, "_TRAJECTORIES_PER_BLOCK", 16)
    subset = run_audit(
        LOG[LOG["id"].isin(["p3", "p7"])], null_fit="flat", resamples=20, questions=["home"]
    )
    assert_array_equal(subset.record.questions["home"].null.score, full_scores[[3, 7], :20])
    assert not np.array_equal(
        run_audit(null_fit="flat", seed=1).record.questions["home"].null.score, full_scores
    )


def test_with_thresholds_on_loaded_audit_equals_new_audit(tmp_path):
    run_audit(bootstrap=True).save(tmp_path / "out")
    actual = jitaikit.load_audit(tmp_path / "out").with_thresholds(delta=0.3, gamma=0.4)
    expected = run_audit(bootstrap=True, delta=0.3, gamma=0.4)
    assert_frame_equal(actual.trial, expected.trial)
    assert "from delta = 0.4 and gamma = 0.75" in actual.with_thresholds(delta=0.2).summary()
    assert "were changed" not in actual.with_thresholds(0.4, 0.75).summary()
    assert_frame_equal(actual.participants, expected.participants)
    with pytest.raises(jitaikit.InputError, match="complete saved audit"):
        jitaikit.load_audit(tmp_path)


def test_questions_accept_cuts_and_products_and_reject_non_binary_feature():
    log = LOG.assign(depth=LOG["home"] * 3 + 10)
    table = run_audit(log, questions=["home", "depth > 11", "home * weekend"]).participants
    scores = table.pivot(index="participant", columns="question", values="score")
    assert_array_equal(scores["home"], scores["depth > 11"])
    assert scores["home * weekend"].notna().all()
    with pytest.raises(jitaikit.InputError, match=r"'warmth'.*0 or 1"):
        run_audit(questions=["warmth"])


def test_plain_score_contrasts_forecasts_at_both_feature_values():
    # With one term, the forecast is 0 at home = 0, so the contrast is the forecast at home = 1.
    study = make_study(algorithm={"advantage": {"home": {"sd": 1}}}, audit={"questions": ["home"]})
    log = LOG.assign(home=np.where(LOG["slot"] == 1, 1, LOG["home"]))
    decisions = jitaikit.replay(log, study).decisions
    is_positive = decisions.groupby(["participant", "day"])["advantage"].transform("first") > 0
    expected = is_positive[decisions["available"] == 1].groupby(decisions["participant"]).mean()
    result = run_audit(log, study, score="plain", as_intended=True, resamples=3)
    np.testing.assert_allclose(result.participants["score"], expected)


def test_custom_score_function_reproduces_plain_score():
    def compute_positive_fraction(trajectory):
        return np.mean(trajectory.forecast > 0)

    actual, expected = (
        run_audit(score=score, questions=["overall"], resamples=19)
        for score in (compute_positive_fraction, "plain")
    )
    assert_frame_equal(actual.participants, expected.participants)


def test_pooled_audit_with_probes_and_bootstrap_detects_moderator():
    log = simulate_trial(participant_count=8, day_count=20, home_effect=1.5, pooled=True)
    probes = {"home": [0, 1], "weekend": [0]}
    study = make_study(
        columns={"date": "date"}, algorithm={"pooled": True}, audit={"probes": probes}
    )
    result = run_audit(log, study, resamples=39, bootstrap=True, questions=["home"])
    assert result.probes["p_value"].iloc[0] > 0.1 and result.probes["p_value"].iloc[1] <= 0.05
    assert get_p_values(result)["home"] <= 0.05
    expected = log.query("home == 1 and weekend == 0").groupby("date")["z"].first()
    np.testing.assert_allclose(
        result.record.probes.path[1, expected.index - 1], expected, atol=1e-9
    )


def test_audit_skips_decisions_with_missing_features():
    log = LOG.copy()
    log.loc[log.query("day == 25").index, "home"] = np.nan
    result = run_audit(log)
    assert result.record.replay_check.unchecked_count == log.query("day == 25")["available"].sum()
    assert result.trial["p_value"].notna().all()


def test_audit_supports_one_slot_per_day():
    result = run_audit(LOG.query("slot == 1"), make_study(slots=1), as_intended=True)
    assert (result.trial["eligible"] == 10).all()


def test_question_without_eligible_participants_has_no_p_value():
    result = run_audit(LOG.assign(rain=0), questions=["overall", "rain"])
    assert get_p_values(result).isna().tolist() == [False, True]
    assert "by rain? No verdict." in result.summary()
    assert result.trial["p_adjusted"].iloc[3] == result.trial["p_value"].iloc[3]


GREEDY_ALGORITHM = {"allocation": {"kind": "epsilon-greedy", "epsilon": 0}, "warm_up": {}}


@pytest.mark.parametrize(
    ("log", "study", "pattern"),
    [
        (LOG.drop(columns="probability"), make_study(), r"`probability` in \[columns\]"),
        (LOG.assign(steps=np.nan), make_study(), "outcome is missing"),
        (
            LOG.assign(probability=LOG["action"]),
            make_study(algorithm=GREEDY_ALGORITHM),
            "deterministic",
        ),
    ],
    ids=["no probabilities", "no outcomes", "deterministic"],
)
def test_audit_raises_no_verdict_for_untestable_log(log, study, pattern):
    with pytest.raises(jitaikit.NoVerdict, match=pattern):
        run_audit(log, study)


def test_demo_detects_true_moderator_and_writes_replayable_log(run_cli, tmp_path):
    directory = tmp_path / "demo"
    status, output = run_cli("demo", "--out", directory, "--resamples", 99, "--jobs", 1)
    assert status == 0 and "synthetic" in output
    table = pd.read_csv(directory / "trial.csv")
    p_values = table.query("side == 'any'").set_index("question")["p_adjusted"]
    assert p_values["location"] <= 0.05 < p_values[["variation", "participant"]].min()
    assert (
        jitaikit.replay(directory / "log.csv", directory / "study.toml").check.largest_error < 1e-9
    )


def test_block_bootstrap_never_decreases_p_value():
    default_result, block_result = run_audit(), run_audit(block=4)
    assert (get_p_values(block_result) >= get_p_values(default_result)).all()
    is_log_based = [draws.is_log_based_null for draws in block_result.record.questions.values()]
    assert (get_p_values(block_result) == get_p_values(default_result))[is_log_based].all()
    assert "larger p-value" in block_result.methods()


def test_adjust_for_nuisance_retains_only_tested_feature_component():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(3, 2, 40))
    statistic = 5 + np.tensordot([2, -1, 3], scores, 1)
    tested_component = 3 * (scores[-1] - scores[-1].mean(axis=1, keepdims=True))
    expected = statistic.mean(axis=1, keepdims=True) + tested_component
    np.testing.assert_allclose(adjust_for_nuisance(statistic, scores, is_pooled=False), expected)


def test_forecast_with_threshold_is_zero_where_all_advantage_terms_are_zero():
    threshold = {"discount": 0.9, "weight": 0, "prior_values": [0.2]}
    study = make_study(algorithm={"advantage": {"home": {"sd": 1}}, "threshold": threshold})
    decisions = jitaikit.replay(LOG, study | {"audit": {}}).decisions
    is_term_zero = LOG.sort_values(["id", "day", "slot"])["home"].to_numpy() == 0
    forecasts = decisions["advantage"].to_numpy()
    assert (forecasts[is_term_zero] == 0).all() and 0 < np.abs(forecasts[~is_term_zero]).max() < 10


def test_audit_terminates_workers_on_input_error(monkeypatch):
    monkeypatch.setattr("jitaikit.analysis.audit.runner._PRELOAD_DECISION_THRESHOLD", 0)
    initial_children = set(multiprocessing.active_children())
    with pytest.raises(jitaikit.InputError, match=r"'warmth > 99'.*split") as error_info:
        run_audit(questions=["warmth > 99"], jobs=2)
    # The traceback references the audit's frames, so garbage collection cannot stop the workers.
    assert error_info.traceback and set(multiprocessing.active_children()) <= initial_children

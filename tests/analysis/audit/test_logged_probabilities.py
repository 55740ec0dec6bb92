"""The test from the logged probabilities, and logs to which neither audit test applies."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit.stats.martingales import balance_weights, compute_effect_signals
from jitaikit.stats.sequential_regression import fit_sequential_regression

LOG = simulate_trial(participant_count=10, day_count=25, home_effect=1.5, effect=-0.25)
QUESTIONS = {"questions": ["overall", "home", "weekend", "participant"]}
STUDY_WITHOUT_ALGORITHM = {
    name: section for name, section in make_study(audit=QUESTIONS).items() if name != "algorithm"
}
MISMATCHED_STUDY = make_study(algorithm={"noise_sd": 3.0}, audit=QUESTIONS)


def get_trial_tests(result):
    return result.trial.query("side == 'any'").set_index("question")


def simulate_greedy_trial(
    rng, get_effect, sample_noise, participant_count=20, day_count=20, slot_count=3
):
    """Simulate a per-participant learner with a large step size. `get_effect` takes the state x."""
    shape, rows, offset = (participant_count, slot_count), [], np.zeros((participant_count, 1))
    for day in range(1, day_count + 1):
        x = rng.integers(2, size=shape)
        z = np.where(rng.random(shape) < 0.8, x, 1 - x)
        probability = np.broadcast_to((0.5 + offset).clip(0.05, 0.95), shape)
        action = rng.random(shape) < probability
        y = action * get_effect(x) + sample_noise(shape) - day / 10
        offset = offset + ((action - probability) * (y - y.mean())).sum(axis=1, keepdims=True) / 8
        rows.append(np.broadcast_arrays(*np.indices(shape) + 1, day, x, z, action, probability, y))
    names = ["id", "slot", "day", "x", "z", "action", "probability", "steps"]
    return pd.DataFrame(np.moveaxis(rows, 1, -1).reshape(-1, 8), columns=names).assign(available=1)


def test_audit_without_algorithm_uses_logged_probabilities(tmp_path):
    result = jitaikit.audit(LOG, STUDY_WITHOUT_ALGORITHM)
    table = get_trial_tests(result)
    assert (table["p_adjusted"] <= 0.05).tolist() == [True, True, False, False]
    assert "by home? Borne out." in result.summary() and "eyond chance" not in result.summary()
    assert table.loc["home", "decisions"] == len(LOG.query("available == 1").dropna())
    result.save(tmp_path / "out", figures="svg")
    for filename in (
        "trial.csv",
        "participants.csv",
        "run.json",
        "report.html",
        "figures/verdicts.svg",
    ):
        assert "logged probabilities" in (tmp_path / "out" / filename).read_text()
    assert_frame_equal(jitaikit.load_audit(tmp_path / "out").trial, result.trial)
    shuffled = LOG.sample(frac=1, random_state=0).assign(steps=lambda log: 1e6 + 1e3 * log["steps"])
    assert_frame_equal(
        jitaikit.audit(shuffled, STUDY_WITHOUT_ALGORITHM).trial, result.trial, rtol=1e-6
    )


def test_replay_failure_is_reported_first_and_as_intended_reruns_have_no_p_values(tmp_path):
    default = jitaikit.audit(LOG, MISMATCHED_STUDY)
    as_intended = jitaikit.audit(LOG, MISMATCHED_STUDY, as_intended=True, resamples=19, jobs=1)
    assert default.summary().startswith("REPLAY FAILED. ") and not default.record.questions
    assert_frame_equal(
        get_trial_tests(as_intended)[default.trial.columns[1:]],
        get_trial_tests(default),
        check_dtype=False,
    )
    counts = as_intended.trial.query("side != 'any'")
    assert counts["null_mean"].notna().all() and as_intended.participants["score"].notna().all()
    for table in counts, as_intended.participants, as_intended.stability:
        assert table[["fraction", "p_value", "mc_error"]].isna().all(axis=None)
    as_intended.save(tmp_path)
    html = (tmp_path / "report.html").read_text()
    assert re.search(r"</h1>\s*<p[^>]*><strong>REPLAY FAILED", html)
    assert " p = " not in html[html.index("Scores and counts, as intended</h2>") :]


def test_effect_opposite_to_probability_contrast_is_reported_as_not_followed():
    summary = jitaikit.audit(LOG.assign(steps=-LOG["steps"]), STUDY_WITHOUT_ALGORITHM).summary()
    assert "by home? Real, but not followed." in summary and "leaned the other way" in summary


def test_both_audit_tests_distinguish_heterogeneous_from_homogeneous_effects():
    for effect_sd, should_reject in (0, False), (0.8, True):
        log = simulate_trial(
            participant_count=10,
            day_count=25,
            get_incident=lambda index, *_, sd=effect_sd: {"effect": 0.6 + sd * (-1) ** index},
        )
        for study in make_study(), STUDY_WITHOUT_ALGORITHM:
            result = jitaikit.audit(log, study, questions=["participant"], resamples=39, jobs=1)
            assert (result.trial["p_value"].iloc[-1] <= 0.05) == should_reject


@pytest.mark.parametrize("scenario", ["skewed", "rare", "correlated moderator"])
def test_type_1_error_is_near_nominal_level(scenario):
    rng, questions = np.random.default_rng(3), ["overall", "z", "participant"]
    sample_noise, get_effect = (lambda shape: rng.lognormal(0, 1.2, shape)), (lambda x: 0)
    if scenario == "rare":
        sample_noise = lambda shape: 5.0 * (rng.random(shape) < 0.04)  # noqa: E731
    if scenario == "correlated moderator":
        sample_noise, get_effect = rng.standard_normal, lambda x: x * rng.normal(1, 1)
        questions = ["z"]
    features = {"x": {"column": "x"}, "z": {"column": "z"}}
    study = {**STUDY_WITHOUT_ALGORITHM, "features": features, "audit": {"questions": questions}}
    logs = (simulate_greedy_trial(rng, get_effect, sample_noise) for _ in range(40))
    p_values = np.ravel([jitaikit.audit(log, study).trial["p_value"] for log in logs])
    assert (p_values <= 0.05).mean() <= 0.1 and 0.4 < p_values.mean() < 0.62


def test_effect_signal_is_unbiased_for_any_forecast():
    rng, shape = np.random.default_rng(0), (4, 1, 5)
    probability, untreated_outcome = rng.uniform(0.1, 0.9, shape), rng.normal(size=shape)
    action, terms, signals = 1.0 * (rng.random(shape) < probability), np.ones((1, *shape)), []
    for arm in 0, 1:
        action[2] = arm
        outcome = untreated_outcome + 2 * action
        # Outcomes are centred on their mean, so adjust the last day to keep that mean constant.
        outcome[3] -= outcome.sum(axis=0)
        signals.append(
            compute_effect_signals(outcome, action, probability, terms[0] == 1, terms, terms)[2]
        )
    assert_allclose((1 - probability[2]) * signals[0] + probability[2] * signals[1], 2)


def test_sequential_regression_equals_ridge_regression_on_previous_days():
    rng = np.random.default_rng(0)
    columns, target = rng.normal(size=(2, 6, 3, 4)), rng.normal(size=(6, 3, 4))
    included_mask, prior_weights = rng.random(target.shape) < 0.8, np.array([2.0, 8.0])
    weights = included_mask * np.append(0.9 ** np.arange(4, -1, -1), 0)[:, None, None]

    def fit_ridge(row_weights, precision, prior_mean):
        x, w = columns.reshape(2, -1), row_weights.ravel()
        return np.linalg.solve(
            x * w @ x.T + np.diag(precision), x * w @ target.ravel() + precision * prior_mean
        )

    expected = fit_ridge(
        weights * (np.arange(4) == 1), prior_weights, fit_ridge(weights, prior_weights / 4, 0)
    )
    assert_allclose(
        fit_sequential_regression(columns, target, included_mask, 0.9, prior_weights)[:, 5, 0, 1],
        expected,
    )


def test_balance_weights_cancels_participant_intercept_without_lookahead():
    rng, included_mask = np.random.default_rng(0), np.ones((30, 3, 5), bool)
    target_weights = rng.normal(1, 1, (1, *included_mask.shape))
    intercept = np.ones((1, *included_mask.shape))
    weights = balance_weights(target_weights, intercept, included_mask)
    assert_allclose(weights.sum(axis=(1, 2)), 0, atol=1e-9)
    target_weights[:, 20:] += 5
    assert_allclose(
        balance_weights(target_weights, intercept, included_mask)[:, :20], weights[:, :20]
    )


def resample_actions(probability):
    action = LOG["available"] * (np.random.default_rng(0).random(len(LOG)) < probability)
    return LOG.assign(probability=probability, action=action)


@pytest.mark.parametrize(
    "study", [make_study(), STUDY_WITHOUT_ALGORITHM], ids=["algorithm", "no algorithm"]
)
@pytest.mark.parametrize(
    ("log", "pattern"),
    [
        (resample_actions(0.6), "nothing adapted.*jitaikit effects"),
        (resample_actions(0.2 + 0.2 * LOG["slot"] + 0.1 * LOG["home"]), "nothing adapted"),
        (resample_actions(0.9 - LOG["day"] / 40), "nothing adapted"),
        (resample_actions(0.4 + 0.3 * (LOG["day"] > 12) + 0.1 * LOG["home"]), "nothing adapted"),
        (resample_actions(0.3 + 0.2 * (LOG["day"] == 12)), "nothing adapted"),
        (LOG.assign(action=LOG["action"] * (LOG["steps"].fillna(2) > 1)), "do not follow"),
        (LOG.assign(action=LOG["action"] * (LOG["id"] != "p3")), "do not follow"),
        (LOG.assign(id=LOG.index, day=1, slot=1), "too few decisions"),
    ],
    ids=[
        "constant",
        "strata",
        "taper",
        "step",
        "outage",
        "undelivered",
        "one participant untreated",
        "one row per participant",
    ],
)
def test_audit_raises_no_verdict_if_neither_test_applies(log, pattern, study):
    with pytest.raises(jitaikit.NoVerdict, match=pattern):
        jitaikit.audit(log, study, resamples=1)


def test_calibrate_uses_logged_probabilities_if_replay_fails():
    rates = jitaikit.calibrate(
        LOG, MISMATCHED_STUDY, questions=["participant"], effects=[1], trials=8, jobs=1
    ).rates
    assert set(rates["test"]) == {"logged probabilities"}
    assert rates["rate"].iloc[0] <= 0.25 and rates["rate"].iloc[1] == 1


def test_load_audit_withholds_p_values_of_legacy_record_with_failed_replay(tmp_path):
    jitaikit.audit(LOG, make_study(), resamples=19, jobs=1).save(tmp_path / "old")
    record = json.loads((tmp_path / "old/run.json").read_text())
    record = {key: value for key, value in record.items() if key not in ("withheld", "log", "test")}
    record["replay"] |= {"status": "departs", "excess_treatment": 0.0}
    (tmp_path / "old/run.json").write_text(json.dumps(record))
    jitaikit.load_audit(tmp_path / "old").save(tmp_path / "new")
    result = jitaikit.load_audit(tmp_path / "new")
    assert result.trial["p_value"].isna().all() and result.trial["observed"].notna().all()
    assert "NO VERDICT: an earlier version" in result.summary()


def test_fallback_does_not_shift_midpoint_of_probability_range():
    def get_incident(participant_index, date, day):
        return {"fallback": 0.5} if (participant_index, day) == (0, 9) else {"bounds": (0.05, 0.25)}

    log = simulate_trial(
        participant_count=12, day_count=30, effect=0.6, get_incident=get_incident
    ).query("day > 2")
    log["day"] -= 2
    assert "throughout? Borne out." in jitaikit.audit(log, STUDY_WITHOUT_ALGORITHM).summary()


def test_audit_warns_of_action_dependent_missingness():
    censored_log = LOG.assign(steps=LOG["steps"].mask((LOG["action"] == 1) & (LOG["steps"] < 1)))
    for log in LOG, censored_log:
        summary = jitaikit.audit(log, STUDY_WITHOUT_ALGORITHM).summary()
        assert ("Treating changed how often" in summary) == (log is censored_log)


def test_constant_forecast_is_broadcast_to_all_null_draws():
    study = {**STUDY_WITHOUT_ALGORITHM, "algorithm": {"name": "random", "probability": 0.3}}
    result = jitaikit.audit(LOG, study, as_intended=True, resamples=9, jobs=1)
    assert (result.record.questions["overall"].null.mean_forecast.round(9) == -0.4).all()


@pytest.mark.parametrize(
    "study", [make_study(), STUDY_WITHOUT_ALGORITHM], ids=["algorithm", "no algorithm"]
)
def test_single_participant_log_has_p_values_except_for_participant_question(study):
    log = simulate_trial(participant_count=1, day_count=120)
    result = jitaikit.audit(log, study, **QUESTIONS, resamples=19, jobs=1)
    assert get_trial_tests(result)["p_value"].notna().tolist() == [True, True, True, False]
    assert "people differently? No verdict." in result.summary()

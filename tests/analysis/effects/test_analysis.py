import json

import numpy as np
import pandas as pd
import pytest
import tomli_w
from numpy.testing import assert_allclose
from support.randomised_trials import COLUMNS, STUDY, fit_jackknife_wcls, simulate_mrt

import jitaikit

LOG = simulate_mrt()


def assert_effects_close(result, expected):
    assert_allclose(result.effects[["estimate", "se"]].T, expected, rtol=1e-7)


def test_wcls_matches_jackknife_with_day_and_slot_derived_from_counter():
    counter_log = LOG.assign(decision=3 * LOG["day"] + LOG["slot"] - 4).drop(
        columns=["day", "slot"]
    )
    columns = {role: name for role, name in COLUMNS.items() if role not in ("day", "slot")}
    study = {**STUDY, "columns": {**columns, "counter": "decision"}}
    options = {"moderators": ["day", "slot", "home * day"], "controls": ["stress"]}
    log = LOG.assign(both=LOG["home"] * LOG["day"])
    expected = fit_jackknife_wcls(log, ["day", "slot", "both"], ["stress"], 0.3)
    assert_effects_close(jitaikit.effects(counter_log, study, numerator=0.3, **options), expected)


def test_wald_statistic_is_invariant_to_affine_transform_of_moderator():
    transformed_log = LOG.assign(stress=1e9 + 1e3 * LOG["stress"])
    original, transformed = (
        jitaikit.effects(log, STUDY, moderators="stress").tests for log in (LOG, transformed_log)
    )
    assert_allclose(original["wald"][1], transformed["wald"][1], rtol=1e-6)


def test_effects_uses_study_settings_unless_arguments_override_them():
    study = {**STUDY, "effects": {"moderators": ["home"], "controls": ["stress"]}}
    assert_effects_close(
        jitaikit.effects(LOG, study), fit_jackknife_wcls(LOG, ["home"], ["stress"])
    )
    assert_effects_close(
        jitaikit.effects(LOG, study, moderators=[]), fit_jackknife_wcls(LOG, [], ["stress"])
    )


def test_lag_counts_decisions_not_rows():
    shifted_log = LOG.assign(y=LOG.groupby("participant")["y"].shift(-2))
    is_absent = (LOG.index % 7 == 3) & (LOG["day"] > 1)
    shifted_log.loc[np.roll(is_absent, -2), "y"] = np.nan
    assert_effects_close(
        jitaikit.effects(LOG[~is_absent], STUDY, lag=2), fit_jackknife_wcls(shifted_log[~is_absent])
    )


@pytest.mark.parametrize("lag", [0, 1])
def test_daily_outcome_applies_to_all_decisions_of_day(lag):
    daily_log = LOG.assign(y=LOG.groupby(["participant", "day"])["y"].transform("sum"))
    last_slot_log = daily_log.assign(y=daily_log["y"].where(daily_log["slot"] == 3))
    study = {**STUDY, "outcome": {"column": "y", "seen": "night"}}
    expected = fit_jackknife_wcls(
        daily_log.assign(y=daily_log.groupby("participant")["y"].shift(-3 * lag))
    )
    assert_effects_close(jitaikit.effects(last_slot_log, study, lag=lag), expected)


def test_derived_control_is_computed_and_mean_imputed():
    lagged = LOG.groupby("participant")["y"].shift(3)
    imputed_log = LOG.assign(before=lagged.fillna(lagged[LOG["available"] == 1].mean()))
    result = jitaikit.effects(LOG, STUDY, controls=["outcome_lag1"])
    assert_effects_close(result, fit_jackknife_wcls(imputed_log, [], ["before"]))
    assert "its mean stands in" in result.summary()


def test_distal_outcome_on_last_row_equals_outcome_on_all_rows():
    on_all_rows = LOG.groupby("participant")["y"].transform("mean")
    on_last_row = on_all_rows.where((LOG["day"] == 20) & (LOG["slot"] == 3))
    all_rows_result, last_row_result = (
        jitaikit.effects(LOG.assign(end=outcome), STUDY, distal="end")
        for outcome in (on_all_rows, on_last_row)
    )
    pd.testing.assert_frame_equal(all_rows_result.effects, last_row_result.effects)
    assert "end at the end of the trial" in all_rows_result.summary()
    assert "further from 0 than its interval allows" in all_rows_result.summary()


@pytest.mark.parametrize(
    ("outcome_type", "expected_scale"),
    [("normal", "difference"), ("binary", "ratio"), ("count", "ratio")],
)
def test_default_scale_and_interval_coverage_by_outcome_type(outcome_type, expected_scale):
    results = [
        jitaikit.effects(simulate_mrt(seed=seed, outcome_type=outcome_type), STUDY)
        for seed in range(40)
    ]
    table = pd.concat(result.effects for result in results)
    assert results[0].scale == expected_scale and f"is a {expected_scale}" in results[0].summary()
    assert ((table["low"] < 0.5) & (table["high"] > 0.5)).mean() >= 0.85
    assert table["estimate"].mean() == pytest.approx(0.5, abs=0.06)


def test_marginal_ratio_equals_ratio_of_weighted_means():
    log = simulate_mrt(outcome_type="count")
    rows = log[log["available"] == 1]
    weights = 1 / np.where(rows["action"], rows["probability"], 1 - rows["probability"])
    means = [np.average(rows["y"], weights=weights * (rows["action"] == arm)) for arm in (0, 1)]
    assert jitaikit.effects(log, STUDY).effects["ratio"][0] == pytest.approx(means[1] / means[0])


def test_ratio_controls_type_1_error_with_high_leverage_participants():
    p_values = []
    for seed in range(150):
        log, rng = simulate_mrt(day_count=8, seed=seed), np.random.default_rng([1, seed])
        log["y"] = rng.poisson(np.exp(2.5 * rng.normal(size=20))[log["participant"]])
        p_values.append(jitaikit.effects(log, STUDY).effects["p_value"][0])
    # With only the published small-sample correction, the rejection rate exceeds 0.2.
    assert np.mean(np.array(p_values) <= 0.05) < 0.1


def test_subgroup_estimate_equals_analysis_of_row_subset():
    subgroups = jitaikit.effects(LOG, STUDY, moderators=["home"]).subgroups.set_index(
        ["by", "level"]
    )
    (estimate,), (se,) = fit_jackknife_wcls(LOG[LOG["home"] == 1])
    assert_allclose(
        subgroups.loc[("home", "1"), ["estimate", "se"]].to_numpy(float), [estimate, se]
    )
    assert (subgroups.groupby("by")["decisions"].sum() == LOG["available"].sum()).all()


@pytest.mark.parametrize("probability", [1, 1 - 1e-6])
def test_near_deterministic_decisions_are_excluded_and_counted(probability):
    log = simulate_mrt(probability=lambda rows: np.where(rows["day"] > 10, probability, 0.5))
    log["y"] += log["day"]
    result = jitaikit.effects(log, STUDY)
    assert_effects_close(result, fit_jackknife_wcls(log[log["day"] <= 10]))
    assert f"Left out: {log['available'][log['day'] > 10].sum()} available" in result.summary()


def test_constant_low_probability_excludes_no_decisions():
    log = simulate_mrt(participant_count=30, day_count=100, probability=0.005)
    assert_effects_close(jitaikit.effects(log, STUDY), fit_jackknife_wcls(log))


def test_summary_starts_with_action_dependent_missingness_warning():
    log = LOG.assign(y=LOG["y"].mask((LOG["action"] == 1) & (LOG.index % 3 == 0)))
    assert jitaikit.effects(log, STUDY).summary().startswith("Treating changed how often")


@pytest.mark.parametrize(
    ("columns", "options", "pattern"),
    [
        ({}, {"moderators": ["y"]}, r"\by is not seen before"),
        ({}, {"controls": ["action"]}, "action is not seen before"),
        ({"next": LOG["y"] + LOG["action"]}, {"controls": ["next"]}, "next.*measured after"),
        ({"action": LOG["action"] * (LOG["stress"] < 0.5)}, {}, "do not follow"),
        ({}, {"moderators": ["hom"]}, "'hom'.*Did you mean 'home'"),
        ({"away": 1 - LOG["home"]}, {"moderators": ["home", "away"]}, "moderator away"),
        ({"one": LOG["participant"] == 7}, {"controls": ["one"]}, "Participant 7 alone"),
        ({}, {"numerator": "probability"}, "numerator.*moderators.*'probability'"),
        ({}, {"numerator": 1}, r"effects\.numerator.*0\.001.*got 1"),
        ({}, {"scale": "ratio"}, "ratio.*negative"),
        ({}, {"scale": "odds"}, r"effects\.scale.*'difference' or 'ratio'"),
        ({"y": LOG["action"] * (LOG["y"] > 0)}, {}, "No untreated decision"),
        ({"y": 3}, {}, "always 3"),
        ({"y": 2.5 * LOG["action"]}, {}, "exactly"),
        ({"y": np.nan}, {}, "No randomised decision has an outcome"),
        ({"probability": LOG["action"]}, {}, "No decision.*randomised"),
        ({"probability": np.nan}, {}, r"\[columns\].*`probability`"),
        ({}, {"lag": 60}, "and the lag"),
        ({}, {"distal": "stress"}, "distal.*'stress'.*participant 0"),
        ({}, {"distal": "participant", "lag": 1}, "distal.*no lag"),
    ],
)
def test_effects_rejects_invalid_input(columns, options, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        jitaikit.effects(LOG.assign(**columns), STUDY, **options)


def test_numerator_accepts_probability_determined_by_moderators():
    result = jitaikit.effects(LOG, STUDY, moderators=["home"], numerator="probability")
    assert "weight of a decision always 1." in result.summary()
    assert_allclose(result.effects["estimate"], fit_jackknife_wcls(LOG, ["home"])[0])


def test_baseline_controls_do_not_attenuate_distal_effect():
    controls, estimates = list("abcdef"), []
    for seed in range(60):
        log, rng = simulate_mrt(day_count=4, seed=seed), np.random.default_rng([1, seed])
        log[controls] = rng.normal(size=(20, 6))[log["participant"]]
        log["end"] = log.groupby("participant")["action"].transform("sum")
        result = jitaikit.effects(log, STUDY, distal="end", controls=controls)
        estimates.append(result.effects["estimate"][0])
    # Without cross-fitting of the first stage, the mean estimate is a third smaller.
    assert np.mean(estimates) == pytest.approx(0.8, abs=0.1)
    assert "without the participant" in result.methods()


def test_actions_as_drawn_overrides_action_check_with_warning():
    study = {**STUDY, "columns": {**COLUMNS, "actions_as_drawn": True}}
    log = LOG.assign(action=LOG["action"] * (LOG["stress"] < 0.5))
    assert jitaikit.effects(log, study).summary().startswith("The study file says")
    assert "as drawn" in jitaikit.priors(log, study).summary()


def test_effects_settings_do_not_change_priors():
    effects_study = {**STUDY, "effects": {"controls": ["stress"], "moderators": ["age"]}}
    tables = (jitaikit.priors(LOG, study).table for study in (STUDY, effects_study))
    pd.testing.assert_frame_equal(*tables)


def test_effects_rejects_too_few_participants_for_terms():
    with pytest.raises(jitaikit.InputError, match="at least 5 participants"):
        jitaikit.effects(simulate_mrt(participant_count=4), STUDY, moderators=["home"])


@pytest.mark.parametrize(
    ("outcome_type", "options"),
    [("normal", ["--lag", 1]), ("binary", ["--moderators", "=x,stress", "--numerator", 0.4])],
)
def test_effects_command_writes_tables_and_report(outcome_type, options, run_cli, tmp_path):
    log_path, study_path = tmp_path / "log.csv", tmp_path / "s.toml"
    output_directory = tmp_path / "o"
    simulate_mrt(outcome_type=outcome_type).rename(columns={"home": "=x"}).to_csv(log_path)
    study_path.write_text(tomli_w.dumps({**STUDY, "synthetic": True}))
    status, output = run_cli(
        "effects", log_path, "--study", study_path, "--out", output_directory, *options
    )
    table = pd.read_csv(output_directory / "effects.csv")
    html = (output_directory / "report.html").read_text()
    assert status == 0 and "Did treating work?" in output
    assert list(table)[:8] == ["arm", "term", "estimate", "se", "df", "low", "high", "p_value"]
    assert list(table["term"]) == ["intercept", "'=x", "stress"][: len(table)]
    assert list(pd.read_csv(output_directory / "benefit.csv")["part"]) == ["total", "who", "when"]
    assert all(text in html for text in ("synthetic", "Mancl LA", "Share missing", "<figure>"))
    covariance = json.loads((output_directory / "run.json").read_text())["covariance"]
    assert_allclose(np.sqrt(np.diag(covariance)), table["se"])


def test_wcls_matches_jackknife_on_heartsteps_and_oralytics_data(shared_directory):
    columns = {"participant": "user.index", "counter": "decision.index", "available": "avail"}
    columns |= {"action": "send", "probability": 0.6, "exclude": ["treated while unavailable"]}
    study = {"slots": 5, "columns": columns, "outcome": {"column": "step_count_in_window"}}
    path = shared_directory / "data/heartsteps-v1/heartsteps_v1_decisions.csv"
    new_names = {"user.index": "participant", "avail": "available", "send": "action"}
    log = pd.read_csv(path).rename(columns={**new_names, "step_count_in_window": "y"})
    result = jitaikit.effects(path, study, scale="difference")
    assert_effects_close(result, fit_jackknife_wcls(log.assign(probability=0.6)))
    assert result.benefit is None

    path = shared_directory / "data/oralytics-pilot/oralytics_pilot_data.csv"
    log = pd.read_csv(path).rename(columns={"user_id": "participant", "prob": "probability"})
    result = jitaikit.effects(path, "oralytics-pilot")
    assert_effects_close(
        result, fit_jackknife_wcls(log.assign(available=1, y=log["quality"].clip(upper=180)))
    )
    assert "Did adapting help?" in result.summary()

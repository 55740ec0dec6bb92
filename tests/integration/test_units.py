"""An algorithm receives values in the same units in a replay, on a testbed and in `Person`."""

import json
import re
import tomllib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import pilot_project

import jitaikit

LOG = pilot_project.simulate_pilot(participant_count=10, day_count=60)
PILOT_STUDY = {"graph": pilot_project.GRAPH, "outcome": {"column": "steps"}}
TRANSFORM_STUDY = {
    "graph": pilot_project.GRAPH,
    "outcome": {"column": "steps", "log_offset": 0.5, "centre": 5, "maximum": 260},
    "features": {"craving": {"column": "craving", "centre": 5, "scale": 2}},
}
SYNTHETIC_TESTBED = jitaikit.synthetic_testbed(jitaikit.parse_graph(pilot_project.GRAPH))


class ThresholdPolicy:
    def decide(self, state):
        return float(state["craving"] > 5), 0.0

    def update(self, rows):
        pass


@pytest.fixture(scope="module")
def testbed():
    return jitaikit.fit_testbed(LOG, PILOT_STUDY).testbed


def test_threshold_policy_send_rate_on_fitted_testbed_matches_log(testbed):
    result = jitaikit.compare(
        testbed=testbed, algorithms={"rule": ThresholdPolicy}, days=30, repeats=4, jobs=1
    )
    assert result.gains["send_rate"].item() == pytest.approx((LOG["craving"] > 5).mean(), abs=0.02)


def test_testbed_scales_apply_to_catalogue_names_but_not_studies(testbed):
    experiment = {"algorithm": {"brlsvi": {"clip": [0.1, 0.9]}}}
    simulated_study = jitaikit.simulate(experiment, testbed=testbed, days=2).study
    candidates = {
        "brlsvi": "brlsvi",
        "simulated": simulated_study,
        "resolved": jitaikit.algorithm("brlsvi", testbed=testbed, clip=(0.1, 0.9)),
        "unscaled": {
            "graph": pilot_project.GRAPH,
            "algorithm": {"name": "brlsvi", "clip": [0.1, 0.9]},
        },
    }
    result = jitaikit.compare(
        experiment, testbed=testbed, algorithms=candidates, days=30, repeats=1, jobs=1
    )
    rates = result.gains.set_index("algorithm")["send_rate"]
    assert rates["brlsvi"] == rates["simulated"] == rates["resolved"] != rates["unscaled"]
    assert simulated_study["algorithm"]["scales"]["steps"] == pytest.approx(
        [LOG["steps"].mean(), LOG["steps"].std(ddof=0)]
    )
    assert "scales" not in result.record["algorithms"]["unscaled"]
    assert "`scales`" in result.summary()


@pytest.mark.parametrize("name", ["brlsvi", "brlsvi-shared", "srlsvi", "thompson"])
def test_scales_are_equivalent_to_standardised_log(name):
    scales = {"craving": (5, 2), "steps": (200, 40), "tired": (3, 0.5)}
    standardised_log = LOG.assign(
        **{column: (LOG[column] - centre) / scale for column, (centre, scale) in scales.items()}
    )
    actual, expected = (
        jitaikit.replay(
            log,
            {
                "graph": pilot_project.GRAPH,
                "algorithm": {"name": name, **settings},
                "audit": {"algorithm_seed": 0},
            },
        ).decisions["advantage"]
        for log, settings in ((LOG, {"scales": scales}), (standardised_log, {}))
    )
    assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("is_legacy_format", [False, True])
def test_simulate_is_invariant_to_testbed_units(testbed, tmp_path, is_legacy_format):
    features = {"craving": {"column": "craving", "centre": 1, "scale": 10}}
    jitaikit.fit_testbed(LOG, {**PILOT_STUDY, "features": features}).save(tmp_path)
    if is_legacy_format:
        content = json.loads((tmp_path / "testbed.json").read_text())
        del content["readings"]
        (tmp_path / "testbed.json").write_text(json.dumps(content))
    study = tomllib.loads(pilot_project.DEPLOYMENT_TOML)
    study["outcome"]["costs"] = [{"amount": 40, "above": {"urge": 6}}]
    expected, actual = (
        jitaikit.simulate(testbed=source, algorithm=study, days=15)
        for source in (testbed, tmp_path)
    )
    assert_allclose(actual.log["craving"], expected.log["craving"], atol=1e-7)
    assert_allclose(actual.log["probability"], expected.log["probability"], atol=1e-6)
    assert jitaikit.replay(actual.log, actual.study).check.largest_error < 1e-9


@pytest.mark.parametrize(
    ("overrides", "error_pattern"),
    [
        ({"features": {"urge": {"column": "mood"}}}, r"testbed.*no urge"),
        ({"features": {"urge": {"column": "tired"}}}, r"urge.*before.*tired.*`night`"),
        ({"outcome": {"column": "tired"}}, r"after.*tired.*`night`"),
        ({"slots": 3}, r"2 slots.*3"),
    ],
)
def test_simulate_rejects_study_incompatible_with_testbed(testbed, overrides, error_pattern):
    study = tomllib.loads(pilot_project.DEPLOYMENT_TOML)
    for key, value in overrides.items():
        study[key] = study[key] | value if key == "features" else value
    with pytest.raises(jitaikit.InputError, match=error_pattern):
        jitaikit.simulate(testbed=testbed, algorithm=study, days=2)


def test_simulate_rejects_testbed_with_different_nonlinear_transform():
    study = {**PILOT_STUDY, "outcome": {"column": "steps", "log_offset": 1}}
    testbed = jitaikit.fit_testbed(LOG, study).testbed
    with pytest.raises(jitaikit.InputError, match=r"testbed.*'log_offset': 1"):
        jitaikit.simulate(testbed=testbed, algorithm=tomllib.loads(pilot_project.DEPLOYMENT_TOML))


def test_missing_features_trigger_fallback_in_simulate_replay_and_compare():
    log = LOG.assign(craving=np.where(np.arange(len(LOG)) % 5, LOG["craving"], np.nan))
    testbed = jitaikit.fit_testbed(log, PILOT_STUDY).testbed
    study = tomllib.loads(pilot_project.DEPLOYMENT_TOML)
    trial = jitaikit.simulate(
        testbed=testbed, algorithm=study | {"fallback_probability": 0.3}, days=20
    )
    assert set(trial.log["probability"][trial.log["craving"].isna()]) == {0.3}
    assert_allclose(
        jitaikit.replay(trial.log, trial.study).decisions["probability"], trial.log["probability"]
    )
    result = jitaikit.compare(testbed=testbed, algorithms={"d": study}, days=20, repeats=20, jobs=1)
    missing_percent = re.search(r"d lacked a value at (.*)%", result.summary())[1]
    assert float(missing_percent) == pytest.approx(20, abs=2)


def test_oralytics_presets_run_on_pilot_testbed(shared_directory):
    log_path = shared_directory / "data/oralytics-pilot/oralytics_pilot_data.csv"
    testbed = jitaikit.fit_testbed(log_path, "oralytics-pilot", "oralytics-pilot").testbed
    for preset in "oralytics-pilot", "oralytics":
        trial = jitaikit.simulate(testbed=testbed, algorithm=preset, days=30)
        assert jitaikit.replay(trial.log, trial.study).check.largest_error < 1e-9
        assert set(trial.log["quality"].dropna()) <= set(range(181))


def test_simulate_on_transformed_testbed_logs_raw_values():
    testbed = jitaikit.fit_testbed(LOG, TRANSFORM_STUDY).testbed
    deployed_study = {**TRANSFORM_STUDY, "algorithm": {"name": "thompson", "clip": [0.1, 0.9]}}
    trial = jitaikit.simulate(testbed=testbed, algorithm=deployed_study, days=40)
    assert trial.log["craving"].mean() == pytest.approx(LOG["craving"].mean(), abs=0.3)
    assert trial.log["steps"].mean() == pytest.approx(LOG["steps"].mean(), rel=0.05)
    for study in deployed_study, trial.study:
        decisions = jitaikit.replay(trial.log, study).decisions.query("available == 1")
        assert_allclose(decisions["probability"], decisions["logged_probability"], atol=1e-9)


def test_person_with_transformed_testbed_accepts_raw_values():
    testbed = jitaikit.fit_testbed(LOG, TRANSFORM_STUDY).testbed
    trial = jitaikit.simulate(testbed=testbed, algorithm="thompson", days=12)
    person = jitaikit.Person(jitaikit.algorithm("thompson", testbed=testbed))
    assert trial.log["craving"].mean() == pytest.approx(5, abs=0.5)
    for row in trial.log.query("participant == 'p0'").itertuples():
        person.observe(
            available=bool(row.available), craving=row.craving, tired_lag1=row.tired_lag1
        )
        probability = person.decide().probability
        assert not row.available or probability == pytest.approx(row.probability, abs=1e-9)
        person.record(action=row.action, steps=row.steps)
        if row.slot == 2:
            person.end_day(tired=row.tired)


def test_compare_summary_lists_transformed_inputs_of_custom_algorithm():
    testbed = jitaikit.fit_testbed(LOG, TRANSFORM_STUDY).testbed
    result = jitaikit.compare(
        testbed=testbed, algorithms={"rule": ThresholdPolicy}, days=3, repeats=2
    )
    assert "rule saw these as the study transforms them: craving, steps." in result.summary()


def test_simulate_logs_one_column_per_category_indicator():
    log = LOG.assign(place=np.random.default_rng(0).choice(["home", "work", "out"], len(LOG)))
    terms = {name: {"sd": 30} for name in ("intercept", "home", "work")}
    study = {
        "graph": "slots = 2; {home work} [before]; A [action]; steps [after, reward]; "
        "{home work A} -> steps",
        "features": {name: {"column": "place", "equals": [name]} for name in ("home", "work")},
        "algorithm": {"noise_sd": 30, "baseline": terms, "advantage": terms},
    }
    testbed = jitaikit.fit_testbed(log, study).testbed
    trial = jitaikit.simulate(testbed=testbed, algorithm=study, days=20)
    assert (trial.log["home"] != trial.log["work"]).any()
    assert jitaikit.replay(trial.log, trial.study).check.status == "matches"


def test_simulate_requires_minimum_for_logarithm_of_negative_values():
    study = {"graph": pilot_project.GRAPH, "outcome": {"column": "steps", "log_offset": 0.5}}
    options = {"testbed": SYNTHETIC_TESTBED, "algorithm": "thompson", "days": 10}
    with pytest.raises(jitaikit.InputError, match=r"steps.*`minimum`"):
        jitaikit.simulate(study=study, **options)
    study["outcome"]["minimum"] = 0
    trial = jitaikit.simulate(study=study, **options)
    assert jitaikit.replay(trial.log, trial.study).check.status == "matches"


def test_catalogue_name_ignores_study_algorithm_settings():
    clipped_study = {**PILOT_STUDY, "algorithm": {"name": "thompson", "clip": [0.49, 0.51]}}
    actual, expected = (
        jitaikit.compare(
            testbed=SYNTHETIC_TESTBED, study=study, algorithms=["thompson"], days=20, repeats=2
        ).gains
        for study in (clipped_study, PILOT_STUDY)
    )
    assert actual.equals(expected)


def test_simulate_supports_lagged_reward():
    terms = {"intercept": {"sd": 1}, "reward_lag1": {"sd": 1}}
    study = {**PILOT_STUDY, "algorithm": {"noise_sd": 1, "baseline": terms, "advantage": terms}}
    trial = jitaikit.simulate(testbed=SYNTHETIC_TESTBED, algorithm=study, days=8)
    assert jitaikit.replay(trial.log, trial.study).check.status == "matches"


def test_person_applies_study_missing_codes_and_transforms():
    columns = {name: name for name in ("participant", "day", "slot", "action")}
    study = {
        "slots": 1,
        "columns": {**columns, "missing": [-999]},
        "outcome": {"column": "steps", "scale": 100},
        "algorithm": {"name": "thompson", "warm_up_days": 0},
    }
    person = jitaikit.Person(study)
    person.observe()
    person.decide()
    with pytest.raises(jitaikit.InputError, match="outcome as steps"):
        person.record(outcome=200)
    person.record(action=1, steps=-999)
    person.end_day()
    person.observe()
    assert person.decide().probability == 0.5

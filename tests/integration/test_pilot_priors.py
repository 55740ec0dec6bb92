"""Priors fitted to a pilot recover its effects and improve a learner's first days."""

import numpy as np
import pytest
from support import pilot_project

import jitaikit

PILOT_STUDY = {"graph": pilot_project.GRAPH}
LOG = pilot_project.simulate_pilot(participant_count=20, day_count=50, effect=40)


@pytest.mark.parametrize("name", ["brlsvi", "brlsvi-shared", "srlsvi", "graph", "thompson"])
def test_priors_increase_early_gain_on_held_out_participants(name):
    held_out_log = pilot_project.simulate_pilot(
        participant_count=12, day_count=50, effect=40, seed=1
    )
    testbed = jitaikit.fit_testbed(held_out_log, PILOT_STUDY).testbed
    informed_study = jitaikit.priors(LOG, PILOT_STUDY, algorithm=name).study
    candidates = {"informed": informed_study, name: name, "always": "always"}
    experiment = {"algorithm": {label: {"warm_up_days": 1} for label in ("informed", name)}}
    informed_gain, default_gain, always_gain = jitaikit.compare(
        experiment, testbed=testbed, algorithms=candidates, days=5, repeats=40, jobs=1
    ).gains["gain"]
    assert default_gain + 0.2 * (always_gain - default_gain) < informed_gain < always_gain


def test_graph_priors_recover_pilot_effects_and_scales():
    result = jitaikit.priors(LOG, PILOT_STUDY, algorithm="graph")
    scales, means = result.study.algorithm.scales, result.table.set_index(["part", "term"])["mean"]
    assert scales["steps"] == pytest.approx((LOG["steps"].mean(), LOG["steps"].std()), rel=1e-4)
    assert means["steps", "prompt"] * scales["steps"][1] == pytest.approx(40, abs=3)
    craving_slope = means["steps", "craving"] * scales["steps"][1] / scales["craving"][1]
    assert craving_slope == pytest.approx(8, abs=1)


def test_rlsvi_priors_recover_long_run_advantage():
    settings = jitaikit.priors(LOG, PILOT_STUDY, algorithm="brlsvi").study.algorithm
    scale = settings.scales["steps"][1]
    advantage = np.mean([settings.prior_means[f"advantage {slot}: intercept"] for slot in (1, 2)])
    # A prompt adds 40 steps and 0.2 to `tired`. One unit of `tired` costs 10 steps in both slots,
    # and decays by half per night.
    assert advantage * scale == pytest.approx(40 - 0.2 * 20 / 0.5, abs=5)


@pytest.mark.parametrize(
    ("name", "overrides", "error_pattern"),
    [
        ("brlsvi", {"state": "craving"}, r"`prior_means`.*tired.*`priors`"),
        (
            "graph",
            {"graph": pilot_project.GRAPH.replace("{craving ", "{")},
            r"`priors`.*craving.*regressor",
        ),
    ],
    ids=["brlsvi", "graph"],
)
def test_algorithm_rejects_priors_for_unknown_terms(name, overrides, error_pattern):
    study = jitaikit.priors(LOG, PILOT_STUDY, algorithm=name).study
    with pytest.raises(jitaikit.InputError, match=error_pattern):
        jitaikit.algorithm(study, **overrides)


@pytest.mark.parametrize("name", ["graph", "brlsvi"])
def test_priors_are_invariant_to_update_schedule_and_reward_delays(name):
    log = LOG.query("day <= 12")
    columns = ["participant", "day", "slot", "available", "action", "probability"]
    delayed_study = {
        **PILOT_STUDY,
        "columns": {**{column: column for column in columns}, "reward_arrives": "late"},
        "updates": {"every": 30, "delay": 7},
    }
    actual = jitaikit.priors(log.assign(late=5), delayed_study, algorithm=name)
    expected = jitaikit.priors(log, PILOT_STUDY, algorithm=name)
    assert actual.table.equals(expected.table)
    assert actual.study.updates.every == 30


def test_boltzmann_priors_are_standardised_by_pilot_scales():
    settings = jitaikit.priors(LOG, PILOT_STUDY, algorithm="boltzmann").study.algorithm
    assert settings.scales["steps"][1] == pytest.approx(LOG["steps"].std(), rel=1e-3)
    assert settings.advantage["intercept"].mean * LOG["steps"].std() == pytest.approx(40, abs=3)


def test_algorithm_and_question_names_are_case_insensitive():
    actual, expected = (
        jitaikit.priors(LOG, PILOT_STUDY, algorithm=name) for name in ("Thompson", "thompson")
    )
    assert actual.text() == expected.text()
    study = expected.study.merge_settings(audit={"questions": ["Overall"]})
    assert [question.name for question in study.build_questions()] == ["overall"]

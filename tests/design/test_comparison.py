import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.small_testbeds import build_two_slot_testbed

import jitaikit
from jitaikit.design import rollouts
from jitaikit.design.gains import compute_standardised_effect
from jitaikit.testbeds.storage import compute_testbed_hash, write_testbed

LEARNERS = ["brlsvi", "brlsvi-shared", "brlsvi-published", "srlsvi", "rlsvi", "thompson"]


def run_comparison(experiment=None, **options):
    return jitaikit.compare(experiment, **{"days": 10, "repeats": 4, "jobs": 1, **options})


@pytest.fixture
def incomplete_testbed():
    """Three participants, with different rates of missing values and availability."""
    testbed = jitaikit.load_testbed(None).select_participants(["0", "1", "2"])
    models = {
        name: replace(model, missing_fraction=np.array([0, 0.2, 0.5]))
        for name, model in testbed.models.items()
    }
    return replace(testbed, models=models, available_fraction=np.array([1, 0.7, 0.5]))


def test_gains_and_intervals_match_closed_form():
    result = run_comparison(testbed=build_two_slot_testbed(), algorithms=["always", "never"])
    always, never = result.gains.itertuples()
    expected_gains = 2 * 10 * np.array([1, -0.5, 2])
    interval = stats.ttest_1samp(expected_gains, 0).confidence_interval()
    assert (always.gain, always.se) == pytest.approx((expected_gains.mean(), 0))
    assert (always.low_participants, always.high_participants) == pytest.approx(interval)
    assert (always.send_rate, always.harmed_share) == (1, pytest.approx(1 / 3))
    assert (never.gain, never.send_rate, never.harmed_share) == (0, 0, 0)
    by_day = result.by_day.query("algorithm == 'always'")
    np.testing.assert_allclose(by_day["gain"], expected_gains.mean() * np.arange(1, 11) / 10)
    difference = result.differences.set_index("algorithm").loc["never"]
    assert difference["low_participants"] == pytest.approx(-interval.high)
    assert "not shown for others" in str(result)


def test_random_policy_standard_error_and_send_rate_match_closed_form():
    testbed = build_two_slot_testbed(effects=(1, 1), available_fraction=np.array([0.5, 0.5]))
    (row,) = run_comparison(testbed=testbed, algorithms=["random"], repeats=3000).gains.itertuples()
    # Each of the 40 decisions of a repeat adds 1/2 to its gain with probability 1/4.
    assert row.se == pytest.approx(np.sqrt(40 * 0.25 * 0.75 / 4 / 3000), rel=0.05)
    assert row.gain == pytest.approx(5, abs=4 * row.se)
    assert row.send_rate == pytest.approx(0.5, abs=0.01)


def test_gains_are_in_testbed_units():
    testbed = build_two_slot_testbed(scales={"R": (3.0, 7.0), "M": (-1.0, 0.5)})
    assert run_comparison(testbed=testbed, algorithms=["always"]).gains[
        "gain"
    ].item() == pytest.approx(50 / 3)


def test_standardised_effect_is_unbiased_with_few_repeats():
    control_rewards = np.random.default_rng(0).normal(0, 2, (20_000, 8))
    assert compute_standardised_effect(control_rewards + 1, control_rewards) == pytest.approx(
        0.5, abs=0.006
    )


def test_learners_personalise_despite_missing_data():
    testbed = build_two_slot_testbed(
        effects=(1, -1), noise_sd=0.3, available_fraction=np.array([0.8, 0.8])
    )
    models = {
        name: replace(model, missing_fraction=np.full(2, 0.15))
        for name, model in testbed.models.items()
    }
    names = [name for name in LEARNERS if name != "brlsvi-published"]
    result = run_comparison(
        testbed=replace(testbed, models=models), algorithms=names, days=100, repeats=8
    )
    send_rates = result.participants.pivot(
        index="algorithm", columns="participant", values="send_rate"
    )
    assert (send_rates["p0"] > 0.65).all() and (send_rates["p1"] < 0.35).all()


def test_results_are_invariant_to_task_partition(incomplete_testbed, monkeypatch):
    experiment = {
        "algorithms": [*LEARNERS, "together"],
        "algorithm": {"together": {"use": "thompson", "pooled": True}},
    }
    expected = run_comparison(
        experiment, testbed=incomplete_testbed, days=12, repeats=2
    ).participants
    monkeypatch.setattr(rollouts, "_MAX_LANE_COUNT", 1)
    monkeypatch.setattr("jitaikit.design.comparison.EFFECT_REPEATS", (3, 3))
    pd.testing.assert_frame_equal(
        run_comparison(experiment, testbed=incomplete_testbed, days=12, repeats=2).participants,
        expected,
    )
    assert not np.allclose(
        *(expected.query("algorithm == @name")["gain"] for name in ("thompson", "together"))
    )


def test_tuning_reports_on_held_out_participants():
    experiment = {
        "algorithms": ["random", "never"],
        "algorithm": {"random": {"tune": {"probability": [0, 1, 0.5]}}},
    }
    result = run_comparison(experiment, testbed=build_two_slot_testbed())
    assert result.tuning["chosen"].tolist() == [False, True, False]
    assert result.tuning["gain"][1] == pytest.approx(30)
    assert set(result.participants["participant"]) == {"p1"}
    assert result.gains["gain"].tolist() == pytest.approx([-10, 0])
    assert result.record["algorithms"]["random"]["probability"] == 1


def test_compare_accepts_custom_variant_and_algorithm_object():
    experiment = {"variant": {"stronger": {"shift": {"M": {"A[k]": 1}}}}}
    custom_algorithms = {"mine": jitaikit.algorithm("always", "heartsteps")}
    (row,) = run_comparison(
        experiment, testbed=build_two_slot_testbed(), algorithms=custom_algorithms
    ).gains.itertuples()
    assert (row.variant, row.algorithm, row.gain) == ("stronger", "mine", pytest.approx(110 / 3))


def test_compare_reproduces_published_gains(shared_directory):
    reference_keys = {
        "brlsvi": "brlsvi_per_step",
        "brlsvi-shared": "brlsvi_shared_exact",
        "srlsvi": "srlsvi",
    }
    reference_keys |= {"rlsvi": "rlsvi_exact", "thompson": "ts_exact", "always": "always_send"}
    reference = json.loads((shared_directory / "golden/bagged_returns.json").read_text())[
        "returns"
    ]["vanilla"]
    result = run_comparison(
        testbed=shared_directory / "data/bagged-testbed",
        algorithms=list(reference_keys),
        days=252,
        repeats=6,
    )
    for row in result.gains.itertuples():
        expected = reference[reference_keys[row.algorithm]]
        standard_error = np.hypot(expected["sd_one_repeat"] / np.sqrt(6), expected["se"])
        assert row.gain == pytest.approx(expected["mean"], abs=4 * standard_error + 0.05), (
            row.algorithm
        )


def test_compare_command_writes_files_and_reports_synthetic_population(run_cli, tmp_path):
    status, output = run_cli(
        "compare", "--out", tmp_path / "out", "--repeats", 2, "--days", 9, "--jobs", 1
    )
    assert status == 0 and "synthetic" in output
    summary = pd.read_csv(tmp_path / "out/summary.csv")
    assert list(summary.columns[:4]) == ["variant", "algorithm", "gain", "se"]
    assert {"brlsvi", "always"} <= set(summary["algorithm"])
    assert "The participants are synthetic." in (tmp_path / "out/report.html").read_text()
    assert json.loads((tmp_path / "out/run.json").read_text())["settings"]["repeats"] == 2


def test_testbed_path_is_relative_to_experiment_file(tmp_path):
    (tmp_path / "mine").mkdir()
    write_testbed(build_two_slot_testbed(), tmp_path / "mine")
    (tmp_path / "e.toml").write_text(
        'testbed = "mine"\nalgorithms = ["always"]\nparticipants = ["p2"]'
    )
    assert run_comparison(tmp_path / "e.toml").gains["gain"].item() == pytest.approx(40)


def test_default_algorithms_exclude_those_incompatible_with_graph(tmp_path):
    (tmp_path / "g.graph").write_text("slots = 9\nA [action]\nR [night, reward]\nA -> R")
    result = run_comparison(
        {"participants": [1, 2]}, testbed=tmp_path / "g.graph", days=8, repeats=1
    )
    assert {"srlsvi", "thompson"} & set(result.gains["algorithm"]) == {"thompson"}
    assert "at most 8 slots" in str(result) and "one repeat" in str(result)


@pytest.mark.parametrize(
    ("experiment", "pattern"),
    [
        ({"algorithms": ["brslvi"]}, "algorithm 'brslvi'"),
        (
            {"algorithms": ["always"], "algorithm": {"brslvi": {"ridge": 1}}},
            "algorithm 'brslvi'",
        ),
        ({"algorithm": {"brlsvi": {"rigde": 1}}}, "rigde: .*no such setting"),
        ({"algorithm": {"brlsvi": {"clip": [0.9, 0.1]}}}, r"clip: .*\[0\.9, 0\.1\]"),
        ({"algorithm": {"brlsvi": {"state": "E"}}}, r"\bE\b.*slot 1"),
        ({"algorithm": {"brlsvi": {"tune": {"ridge": [1, -1]}}}}, "ridge"),
        (
            {"algorithm": {"brlsvi": {"tune": {"ridge": [1, 2]}}}, "participants": [0]},
            r"`participants` in \[tuning\]",
        ),
        ({"variants": ["vanila"]}, "variant 'vanila'"),
        ({"variant": {"x": {"shift": {"R": {"Q": 1}}}}}, "term 'Q'"),
        ({"participants": [99]}, "participant '99'"),
        ({"testbed": "nowhere"}, "nowhere.*testbed"),
    ],
)
def test_compare_rejects_invalid_experiment(experiment, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        run_comparison(experiment)


@pytest.mark.parametrize("clip", [None, (0.1, 0.9)])
@pytest.mark.parametrize("name", LEARNERS)
def test_simulated_log_is_reproduced_by_replay_and_person(incomplete_testbed, name, clip):
    settings = {"clip": clip} if clip else {}
    trial = jitaikit.simulate(
        algorithm=name, settings=settings, testbed=incomplete_testbed, days=12, seed=3
    )
    replayed = jitaikit.replay(trial.log, trial.study).decisions
    np.testing.assert_allclose(replayed["probability"], trial.log["probability"], atol=1e-12)
    assert trial.log["probability"].between(*(clip or (0, 1))).all()
    assert not trial.log.query("available == 0")["action"].any()

    algorithm = jitaikit.algorithm(name, "heartsteps", **settings)
    person = jitaikit.Person(algorithm, slots=5, days=12, participant="2", seed=3)
    for row in trial.log.query("participant == '2'").itertuples():
        person.observe(available=bool(row.available), C=row.C, E_lag1=row.E_lag1, R_lag1=row.R_lag1)
        assert person.decide() == pytest.approx((row.action, row.probability, row.advantage))
        person.record(M=row.M)
        if row.slot == 5:
            person.end_day(E=row.E, R=row.R)


def test_simulate_command_output_is_readable_by_replay(run_cli, tmp_path):
    assert run_cli("simulate", "--out", tmp_path / "t", "--days", 9, "--variant", "RC")[0] == 0
    status, output = run_cli(
        "replay",
        tmp_path / "t/log.csv",
        "--study",
        tmp_path / "t/study.toml",
        "--out",
        tmp_path / "r.csv",
    )
    assert status == 0 and "matches all 1,890" in output


def test_person_names_missing_required_variable():
    person = jitaikit.Person(jitaikit.algorithm("thompson", "heartsteps"), slots=5, days=2)
    with pytest.raises(jitaikit.InputError, match="needs C"):
        person.observe(E_lag1=0, R_lag1=0)


def test_standardised_effect_matches_closed_form():
    testbed = build_two_slot_testbed()
    summary = run_comparison(testbed=testbed, algorithms=["never"], repeats=300).gains
    variance = sum(testbed.models[name].residuals.var(axis=(0, 1)) for name in "CM")
    expected = np.mean(20 * np.array([1, 0, 2]) / np.sqrt(20 * variance))
    assert summary["standardised_effect"].item() == pytest.approx(expected, rel=0.1)


def test_commands_reject_output_directory_containing_input_testbed(run_cli, tmp_path):
    assert run_cli("simulate", "--out", tmp_path, "--days", 2)[0] == 0
    for command in "compare", "simulate":
        status, output = run_cli(
            command, "--testbed", tmp_path / "testbed", "--out", tmp_path, "--overwrite"
        )
        assert status == 2 and "would replace the input" in output


def test_planner_is_reported_as_ceiling_and_excluded_from_ranking(tmp_path):
    experiment = {"algorithm": {"oracle": {"use": "planner"}}}
    result = run_comparison(
        experiment, testbed=build_two_slot_testbed(), algorithms=["random", "oracle", "always"]
    )
    assert result.gains["ceiling"].tolist() == [False, True, False]
    result.save(tmp_path)
    html = (tmp_path / "report.html").read_text()
    for text in result.summary(), html:
        assert "always leads random" in text and "oracle leads" not in text
        assert "oracle (ceiling)" in text and "its gain of 20.00 marks the ceiling" in text
    assert "Paired differences: always less" in html
    assert (
        "none did better"
        in run_comparison(testbed=build_two_slot_testbed(), algorithms=["never"]).summary()
    )
    planner_result = run_comparison(testbed=build_two_slot_testbed(), algorithms=["planner"])
    planner_result.save(tmp_path, overwrite=True)
    assert (
        "ceiling" in planner_result.summary() and "none did better" not in planner_result.summary()
    )


def test_builtin_names_are_case_insensitive_and_custom_names_are_preserved(run_cli, tmp_path):
    options = "--algorithms", "BRLSVI, Always,always,", "--variants", "re, Vanilla", "--jobs", 1
    status, output = run_cli("compare", "--out", tmp_path, "--days", 2, "--repeats", 1, *options)
    assert status == 0 and "never learning: brlsvi." in output
    rows = pd.read_csv(tmp_path / "summary.csv")[["variant", "algorithm"]].to_numpy().tolist()
    assert rows == [
        [variant, algorithm] for variant in ("RE", "vanilla") for algorithm in ("brlsvi", "always")
    ]
    custom_algorithms = {"Never": jitaikit.algorithm("always", "heartsteps")}
    (row,) = run_comparison(
        testbed=build_two_slot_testbed(), algorithms=custom_algorithms
    ).gains.itertuples()
    assert (row.algorithm, row.send_rate) == ("Never", 1)


def test_load_testbed_from_subpath_preserves_variant(shared_directory):
    directory = shared_directory / "data/bagged-testbed"
    expected_hash = compute_testbed_hash(jitaikit.load_testbed(directory, "RE"))
    for subpath in "params_env_V2", "params_env_RE_V2", "params_std_V2.json":
        assert (
            compute_testbed_hash(jitaikit.load_testbed(directory / subpath, "RE")) == expected_hash
        )
    with pytest.raises(jitaikit.InputError, match=r"variant RE.*vanilla"):
        jitaikit.load_testbed(directory / "params_env_RE_V2")


def test_simulate_defaults_to_experiment_variant():
    experiment = {"variant": {"stronger": {"shift": {"M": {"A[k]": 1}}}}, "days": 3}
    default_trial, vanilla_trial = (
        jitaikit.simulate(
            experiment, algorithm="Always", testbed=build_two_slot_testbed(), variant=variant
        )
        for variant in (None, "vanilla")
    )
    np.testing.assert_allclose(default_trial.log["M"] - vanilla_trial.log["M"], 1)
    assert "variant stronger" in default_trial.summary()


def test_compare_rejects_unnamed_algorithm_object():
    with pytest.raises(jitaikit.InputError, match=r"`algorithms`.*object"):
        jitaikit.compare(algorithms=[jitaikit.algorithm("brlsvi", "heartsteps")])

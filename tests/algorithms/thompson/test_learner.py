import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jitaikit
from jitaikit.analysis.audit.null_models.environments import NullEnvironmentFactory
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.core.contracts import Batch, Observation
from jitaikit.core.loop import Agent, simulate_days
from jitaikit.environments.logged import LoggedEnvironment
from jitaikit.environments.resampled import ResampledEnvironment
from jitaikit.study.questions import Question
from jitaikit.study.study import read_study
from jitaikit.trial.loader import read_trial
from jitaikit.trial.replay import replay_trial

CONTEXT_NAMES = [
    "anti_sedentary",
    "temperature",
    "prior_steps",
    "yesterday_steps",
    "engagement",
    "location",
    "variation",
]


def test_heartsteps_closed_loop_matches_golden_log(shared_directory):
    golden = pd.read_csv(shared_directory / "golden/heartsteps_replay.csv")
    columns = {
        name: column.to_numpy(float).reshape(3, 450).T[..., None] for name, column in golden.items()
    }
    batch = Batch(("1", "2", "3"), range(1), 90, 5)
    agent = Agent(jitaikit.algorithm("heartsteps"), batch, [0])
    rows = []
    for index in range(450):
        available = columns["available"][index] == 1
        observation = Observation(
            {name: columns[name][index] for name in CONTEXT_NAMES}, available, np.ones((1, 1), bool)
        )
        situation = agent.observe(observation)
        mean, sd, eta = agent.learner.compute_advantage(situation)
        step = agent.decide(observation, situation)
        action = 1.0 * (available & (columns["uniform"][index] < step.probability))
        agent.record(step._replace(action=action), {"outcome": columns["reward"][index]})
        rows.append(
            (
                action,
                20 * situation.values["dosage"] + 0 * mean,
                eta,
                step.decision.advantage,
                step.probability,
                mean,
                sd,
            )
        )
        if index % 5 == 4:
            agent.end_day({})
    tolerances = {
        "action": 0,
        "dosage": 1e-9,
        "eta": 0.01,
        "standardized_advantage": 0.015,
        "probability": 0.005,
        "advantage_mean": 0.002,
        "advantage_sd": 5e-4,
    }
    for (name, tolerance), actual in zip(tolerances.items(), np.swapaxes(rows, 0, 1), strict=True):
        assert_allclose(actual, columns[name], atol=tolerance, rtol=0, err_msg=name)


def test_audit_accepts_exact_and_rounded_heartsteps_golden_log(shared_directory):
    golden = pd.read_csv(shared_directory / "golden/heartsteps_replay.csv")
    for log in (golden, golden.round(2)):
        result = jitaikit.audit(log, "heartsteps", resamples=5, jobs=1)
        assert result.record.replay_check.status == "matches"
        assert set(result.trial["eligible"]) == {3}


def test_paper_null_fit_without_effect_term_reproduces_logged_outcomes(shared_directory):
    trial = read_trial(shared_directory / "golden/heartsteps_replay.csv", read_study("heartsteps"))
    # The advantage has no temperature term, so the null model removes no effect.
    question = Question("temperature", (("temperature", 0.5),))
    null_model = NullEnvironmentFactory(
        trial, replay_trial(trial), AuditOptions(null_fit="paper")
    ).build_for_question(question)
    environment = ResampledEnvironment(
        LoggedEnvironment(trial.log, trial.variables), null_model.source
    )
    (resampled_log,) = trial.record_logs(
        simulate_days(environment, trial.algorithm, trial.build_batch(range(1)), [0])
    )
    assert_allclose(resampled_log.values["outcome"], trial.log.values["outcome"])


@pytest.fixture
def pilot_path(shared_directory):
    return shared_directory / "data/oralytics-pilot/oralytics_pilot_data.csv"


def test_oralytics_replay_matches_reference_probabilities_and_features(pilot_path):
    decisions = jitaikit.replay(pilot_path, "oralytics-pilot").decisions
    assert len(decisions) == 707
    assert_allclose(
        decisions["probability"][:2], [0.4901113168540157, 0.4914226229273293], atol=1e-6, rtol=0
    )
    # As published, features recomputed from the uncapped outcome match 678 and 666 logged values.
    uncapped_study = read_study("oralytics-pilot").merge_settings(outcome={"maximum": None})
    trial = read_trial(pilot_path, uncapped_study)
    recomputed = replay_trial(trial.drop_derived_values()).log.values
    match_counts = [
        (np.abs(recomputed[name] - trial.log.values[name]) < 1e-9).sum()
        for name in ("brushing", "prompts")
    ]
    assert match_counts == [678, 666]


def test_oralytics_final_posterior_matches_reference(pilot_path):
    trial = read_trial(pilot_path, read_study("oralytics-pilot"))
    agent, days = trial.start_replay()
    cost_count = sum(
        (step.values["reward"] < step.values["outcome"]).sum() for day in days for step in day.steps
    )
    posterior = agent.learner.posterior
    assert cost_count == 20
    assert_allclose(posterior.mean[:, 0], [-4.217, -25.276, -52.687, 17.080, 4.295], atol=1e-3)
    sd = np.sqrt(np.diag(posterior.compute_covariance()[..., 0]))
    assert_allclose(sd, [8.817, 10.585, 19.083, 9.638, 11.377], atol=1e-3)


def test_audit_as_intended_reports_p_values_only_in_trial_table(pilot_path, run_cli, tmp_path):
    command = ["audit", pilot_path, "--study", "oralytics-pilot", "--out", tmp_path / "out"]
    status, output = run_cli(*command, "--jobs", 1, "--as-intended", "--resamples", 19)
    assert status == 0
    assert "AS INTENDED" in output
    for name in ("trial", "participants", "stability", "probes"):
        table = pd.read_csv(tmp_path / "out" / f"{name}.csv")
        assert set(table["analysis"]) == {"as intended"}
        assert table["p_value"].count() == (3 if name == "trial" else 0)


def test_oralytics_uses_prior_until_sixteen_participants_enter(pilot_path):
    decisions = jitaikit.replay(pilot_path, "oralytics").decisions
    log = pd.read_csv(pilot_path).sort_values(["user_id", "user_decision_t"])
    state = log.filter(like="state_").to_numpy()
    expected = 53 * state[:, 3] / np.linalg.norm(state * [12, 33, 35, 56, 17], axis=1)
    assert_allclose(decisions["advantage"], expected, atol=1e-12)
    assert_array_equal(decisions["participant"], log["user_id"])

"""Logs whose features, actions or forecasts do not come from the declared algorithm alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit.analysis.audit.inference import ResamplingTestResult
from jitaikit.analysis.audit.null_models.environments import NullEnvironmentFactory
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.record import QuestionDraws
from jitaikit.analysis.audit.scores import Scores
from jitaikit.study.questions import parse_question
from jitaikit.study.study import read_study
from jitaikit.trial.loader import read_trial
from jitaikit.trial.replay import replay_trial

LOG = simulate_trial(participant_count=6, day_count=25, home_effect=1.5)
GRAPH = """slots = 3
home [before, binary]
dosage [before]
A [action]
steps [after, reward]
{home dosage A} -> steps
{A_previous dosage_previous} -> dosage
"""


def run_audit(log=LOG, study=None, **options):
    return jitaikit.audit(log, study or make_study(), **{"resamples": 39, "jobs": 1, **options})


def simulate_null_rerun(log, question="overall", testbed=None):
    """Return the observed log and one re-run under the null hypothesis of `question`."""
    trial = read_trial(log, read_study(make_study()))
    environment = NullEnvironmentFactory(
        trial, replay_trial(trial), AuditOptions(), testbed
    ).build_for_question(parse_question(question))
    return trial.log, environment.simulate_logs(range(1), [0])[0]


def test_eligibility_is_evaluated_per_run():
    scores = np.array([[1.0, 1, 1, 0.5], [1, 1, 1, 1]])
    good_day_counts = np.array([[9, 0, 9, 9], [0, 9, 9, 0]])
    # Column 0 is the observed trial, and the others are null runs.
    draws = QuestionDraws(
        *(
            Scores(scores[:, index], scores[:, index], good_day_counts[:, index])
            for index in (0, np.s_[1:])
        ),
        None,
    )
    result = ResamplingTestResult(draws, np.array([10, 10]), 0.4, 0.75)
    assert result.count_interesting("both").tolist() == [1, 1, 2, 0]
    assert_allclose(result.run_participant_tests().p_value, [2 / 3, np.nan])


def test_good_day_counts_vary_by_run_only_for_derived_feature():
    draws = run_audit(questions=["dosage > 0.5", "home"]).record.questions
    assert np.ptp(draws["dosage > 0.5"].null.good_day_counts, axis=1).all()
    assert (
        draws["home"].null.good_day_counts == draws["home"].observed.good_day_counts[:, None]
    ).all()


def test_replay_warns_of_actions_inconsistent_with_probabilities():
    assert "0 were treated where" in jitaikit.replay(LOG.assign(action=0), make_study()).summary()
    assert "Beware" not in jitaikit.replay(LOG, make_study()).summary()


def test_feature_absent_from_advantage_has_neutral_score():
    result = run_audit(questions=["warmth > 0.5"], score="plain")
    assert (result.participants["score"] == 0.5).all() and "removes nothing" in result.summary()


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        (
            {
                "study": make_study(features={"here": {"column": "Home", "centre": 0.5}}),
                "questions": ["here > 0"],
            },
            "column of here.*feature home",
        ),
        ({"questions": ["dosage > 4"]}, "'dosage > 4'.*from 0 to"),
        ({"questions": ["overall"], "null_fit": "sharp", "block": 3}, "sharp.*--block"),
        ({"null_fit": "paper", "drift": True}, "--null-fit paper.*--drift"),
        ({"score": lambda trajectory: 1 / 0}, r"score.*test_forecasts\.py.*ZeroDivisionError"),
    ],
    ids=["rescaled alias", "cut", "sharp", "paper", "score"],
)
def test_audit_rejects_invalid_options(options, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        run_audit(**options)


@pytest.fixture(scope="module")
def testbed_and_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fitted")
    (directory / "day.graph").write_text(GRAPH)
    result = jitaikit.fit_testbed(LOG, make_study(), directory / "day.graph")
    result.save(directory / "testbed")
    return result.testbed, directory / "testbed"


def test_testbed_null_simulates_graph_variables_and_copies_or_derives_others(testbed_and_directory):
    testbed, _ = testbed_and_directory
    observed, rerun = simulate_null_rerun(LOG, testbed=testbed)
    assert_array_equal(rerun.values["weekend"], observed.values["weekend"])
    assert_array_equal(np.isnan(rerun.values["outcome"]), np.isnan(observed.values["outcome"]))
    assert (rerun.values["home"] != observed.values["home"])[observed.present].mean() > 0.3
    dosage, action = (array[..., 0].ravel() for array in (5 * rerun.values["dosage"], rerun.action))
    assert_allclose(dosage[1:], 0.8 * dosage[:-1] + action[:-1])


def test_testbed_audit_detects_moderator_and_rejects_question_outside_graph(testbed_and_directory):
    _, directory = testbed_and_directory
    assert run_audit(testbed=directory, questions=["home"]).trial["p_value"].iloc[-1] <= 0.05
    with pytest.raises(jitaikit.InputError, match=r"testbed.*question 'weekend'"):
        run_audit(testbed=directory)


@pytest.mark.parametrize("no_effect", [False, True])
def test_bagged_rlsvi_is_audited_against_testbed_with_and_without_seed(no_effect, tmp_path):
    (tmp_path / "day.graph").write_text(
        "slots = 2\nA [action]\nR [night, reward]\nA -> R [beta=0.5]"
    )
    trial = jitaikit.simulate(testbed=tmp_path / "day.graph", days=30, no_effect=no_effect)
    trial.save(tmp_path / "trial")
    seeded = run_audit(tmp_path / "trial/log.csv", tmp_path / "trial/study.toml")
    assert seeded.record.replay_check.largest_error < 1e-9
    assert (seeded.trial["p_value"].iloc[-1] > 0.05) == no_effect

    unseeded_study = {**trial.study, "audit": {"testbed": str(tmp_path / "trial/testbed")}}
    unscaled, scaled = (
        run_audit(trial.log.assign(advantage=trial.log["advantage"] * factor), unseeded_study)
        for factor in (1, 10)
    )
    assert "no replay check was possible" in unscaled.summary()
    assert_array_equal(unscaled.participants["score"], seeded.participants["score"])
    assert_array_equal(unscaled.trial["p_value"], scaled.trial["p_value"])


def test_report_counts_only_eligible_reruns_for_participant_p_value(tmp_path):
    result = run_audit(questions=["dosage > 0.5"], gamma=0.6)
    result.save(tmp_path)
    (draws,), html = result.record.questions.values(), (tmp_path / "report.html").read_text()
    run_counts = (draws.null.good_day_counts >= 0.4 * result.record.day_counts[:, None]).sum(axis=1)
    min_run_count = run_counts[result.participants["eligible"]].min()
    assert (
        1 < min_run_count < 39
        and f"of {min_run_count} re-runs with enough good days scored" in html
    )

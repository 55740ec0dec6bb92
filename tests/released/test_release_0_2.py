"""Compatibility with the formats that release 0.2.0 added or extended. All data are synthetic.

`test_released.py` covers the three-arm audit, study and testbed in the same directory.
"""

import datetime
import shutil
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import jitaikit

RELEASE_DIRECTORY = Path(__file__).parent / "format-1-release-0.2"


def assert_tables_match(actual_directory, expected_directory):
    """Compare the CSV files in `expected_directory`, ignoring columns added since the release."""
    paths = list(expected_directory.glob("*.csv"))
    assert paths
    for path in paths:
        expected = pd.read_csv(path)
        assert_frame_equal(pd.read_csv(actual_directory / path.name)[expected.columns], expected)


def test_logged_probability_audit_round_trips(tmp_path):
    jitaikit.load_audit(RELEASE_DIRECTORY / "logged-audit").save(tmp_path)
    assert_tables_match(tmp_path, RELEASE_DIRECTORY / "logged-audit")


def test_effects_reproduces_saved_tables(tmp_path):
    jitaikit.effects(RELEASE_DIRECTORY / "log.csv", RELEASE_DIRECTORY / "study.toml").save(tmp_path)
    assert_tables_match(tmp_path, RELEASE_DIRECTORY / "effects")


def test_saved_database_reproduces_export_and_resumes(tmp_path):
    database_path = shutil.copy(RELEASE_DIRECTORY / "trial.db", tmp_path)
    jitaikit.export(database_path).save(tmp_path / "export")
    assert_tables_match(tmp_path / "export", RELEASE_DIRECTORY / "export")

    study_path = RELEASE_DIRECTORY / "served.toml"
    with jitaikit.LiveTrial(study_path, database_path, manual_updates=True) as trial:
        assert not trial.decide("p0", datetime.date(2026, 3, 7), 1, values={"craving": 1}).fallback
    export = jitaikit.export(database_path)
    assert len(export.log) == len(pd.read_csv(RELEASE_DIRECTORY / "export/log.csv")) + 1
    assert jitaikit.replay(export.log, export.study).check.largest_error < 1e-9


def test_saved_export_replays():
    directory = RELEASE_DIRECTORY / "export"
    check = jitaikit.replay(directory / "log.csv", directory / "study.toml").check
    assert check.status == "matches" and check.largest_error < 1e-9


def test_saved_beliefs_simulate_declared_rates_and_effects():
    testbed = jitaikit.load_testbed(RELEASE_DIRECTORY / "beliefs.toml", participants=400)
    assert (testbed.recruitment, testbed.dropout) == (7, 0.05)
    log = jitaikit.simulate(testbed=testbed, algorithm="random", days=60, recruitment=400).log
    assert_allclose(log.groupby("slot")["available"].mean(), [0.9, 0.7], atol=0.02)
    means = log[log["available"] == 1].groupby("action")["steps"].mean()
    assert_allclose(means[["tip", "call"]] - means["none"], [0.6, 0], atol=0.08)


@pytest.mark.parametrize("name", ["brlsvi", "graph"])
def test_saved_priors_initialise_learner(name):
    def simulate_absolute_advantages(algorithm):
        trial = jitaikit.simulate(testbed="heartsteps", algorithm=algorithm, days=10)
        return trial.log["advantage"].abs()

    advantages = simulate_absolute_advantages(str(RELEASE_DIRECTORY / f"priors/{name}.toml"))
    assert advantages.max() > 0 and not advantages.equals(simulate_absolute_advantages(name))

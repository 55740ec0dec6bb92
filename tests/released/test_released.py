"""Compatibility with files that releases saved from a synthetic trial.

Add a directory per new format. Never regenerate these files: they represent users' existing data.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import jitaikit

pytestmark = pytest.mark.parametrize(
    "release_directory", sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name
)


def test_saved_audit_round_trips(release_directory, tmp_path):
    jitaikit.load_audit(release_directory / "audit").save(tmp_path)
    for path in release_directory.glob("audit/*.csv"):
        expected = pd.read_csv(path)
        assert_frame_equal(pd.read_csv(tmp_path / path.name)[expected.columns], expected)
    expected_record, actual_record = (
        json.loads((directory / "run.json").read_text())
        for directory in (release_directory / "audit", tmp_path)
    )
    assert actual_record["versions"] == expected_record["versions"]


def test_saved_study_replays_saved_log(release_directory):
    result = jitaikit.replay(release_directory / "log.csv", release_directory / "study.toml")
    assert result.check.largest_error < 1e-5


def test_load_testbed_preserves_saved_coefficients(release_directory):
    content = json.loads((release_directory / "testbed/testbed.json").read_text())
    saved_equations = content["variables"]["steps"]["equations"]
    expected = [list(equation["base"].values()) for equation in saved_equations]
    equations = jitaikit.load_testbed(release_directory / "testbed").models["steps"].equations
    assert [equation.base.coefficients.tolist() for equation in equations] == expected


def test_load_audit_rejects_later_format_version(release_directory, tmp_path):
    shutil.copytree(release_directory / "audit", tmp_path / "audit")
    (tmp_path / "audit/run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(jitaikit.InputError, match="format version 99"):
        jitaikit.load_audit(tmp_path / "audit")

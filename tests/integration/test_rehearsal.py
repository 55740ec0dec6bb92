"""Crash recovery and locking of a served trial, on SQLite and PostgreSQL."""

import re

import pytest
from support.rehearsal import STUDIES, Postgres, Sqlite, create_temporary_database, run_rehearsal

import jitaikit

requires_postgres = pytest.mark.skipif(
    not Postgres.find_bin_directory(), reason="needs PostgreSQL's pg_ctl"
)
BACKEND_CLASSES = [Sqlite, pytest.param(Postgres, marks=requires_postgres)]


@pytest.mark.parametrize("backend_class", BACKEND_CLASSES)
@pytest.mark.parametrize("study_name", STUDIES)
def test_export_matches_responses_and_replays_after_crash(study_name, backend_class, tmp_path):
    check, retry_count = run_rehearsal(
        study_name, backend_class, tmp_path, participant_count=12, day_count=6, kill_count=1
    )
    assert check.status == "matches" and check.largest_error < 1e-9
    assert check.checked > 60 and retry_count
    assert not re.search("(algorithm|update|request) failed", (tmp_path / "server.log").read_text())


@pytest.mark.parametrize("backend_class", BACKEND_CLASSES)
def test_live_trial_rejects_locked_database(backend_class):
    with (
        create_temporary_database(backend_class) as backend,
        jitaikit.LiveTrial(STUDIES["pooled"], backend.db) as trial,
    ):
        with pytest.raises(jitaikit.InputError, match="another server"):
            jitaikit.LiveTrial(STUDIES["pooled"], backend.db)
        assert trial.enrol("p1", "2027-01-01").status == "active"

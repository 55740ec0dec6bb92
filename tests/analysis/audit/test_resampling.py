"""Optimisations of resampling must not change an audit's results."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit.analysis.audit import resampling
from jitaikit.analysis.audit.calibration import simulation
from jitaikit.trial.trial import Trial

FEATURES = {
    "age": {"kind": "day", "scale": 10},
    "recent": {"kind": "running-mean", "of": "outcome", "window": 9, "discount": 0.9, "delay": 4},
    "sent": {"kind": "running-mean", "of": "action", "window": 30, "daily": True},
}
TERMS = {name: {"sd": 1} for name in ("intercept", "warmth", "dosage", "outcome_lag2", *FEATURES)}
DATE_COLUMNS = {"date": "date", "day": None}
THRESHOLD = {"discount": 0.9, "prior_only_days": 3}
POOLED_STUDIES = {
    "derived features": make_study(
        columns=DATE_COLUMNS,
        features=FEATURES,
        algorithm={"pooled": True, "baseline": TERMS, "missing_features": "last known"},
    ),
    "threshold and settings change": make_study(
        columns=DATE_COLUMNS,
        algorithm={"pooled": True, "threshold": THRESHOLD},
        changes=[{"day": 5, "algorithm": {"noise_sd": 3.0}}],
    ),
    "delayed weekly updates": make_study(
        columns=DATE_COLUMNS,
        algorithm={"pooled": True},
        updates={"weekday": "Sunday", "delay": 7, "with_next_request": True},
    ),
    "incidents": make_study(
        columns={
            **DATE_COLUMNS,
            "policy": "version",
            "learned_from": "learned",
            "fallback": "fell_back",
        },
        algorithm={"pooled": True},
        audit={"probes": {"home": [0], "weekend": [0, 1]}},
    ),
}


def simulate_staggered_trial():
    def get_incident(participant_index, date, day):
        return {4: {"stale": 2}, 6: {"fallback": 0.5}, 7: {"unlearned": True}}.get(day, {})

    log = simulate_trial(participant_count=9, day_count=10, effect=0.5, get_incident=get_incident)
    day_offsets = log["id"].str[1:].astype(int) * 7 + log["day"]
    log["date"] = pd.Timestamp("2026-03-02") + pd.to_timedelta(day_offsets, "D")
    log["version"] = "v" + (day_offsets - 2 * (log["day"] == 4)).astype(str)
    log.loc[log["day"] == 1, "warmth"] = np.nan
    return log


@pytest.mark.parametrize("study_name", POOLED_STUDIES)
def test_compact_batch_gives_same_null_draws_as_full_batch(study_name, monkeypatch):
    def run_audit():
        return jitaikit.audit(
            simulate_staggered_trial(),
            POOLED_STUDIES[study_name],
            resamples=17,
            as_intended=True,
            jobs=1,
        ).record

    row_counts, build_compact_batch = set(), Trial.build_compact_batch

    def build_batch_and_record_rows(self, runs):
        row_counts.add((batch := build_compact_batch(self, runs)).shape[0])
        return batch

    monkeypatch.setattr(Trial, "build_compact_batch", build_batch_and_record_rows)
    actual = run_audit()
    assert max(row_counts) <= 4
    monkeypatch.setattr(Trial, "build_compact_batch", Trial.build_batch)
    expected = run_audit()
    for question, draws in expected.questions.items():
        assert draws.null.mean_forecast.std() > 0.01
        assert_allclose(actual.questions[question].null, draws.null, atol=1e-5)
        assert_allclose(actual.questions[question].example_forecast, draws.example_forecast, 1e-5)
    if expected.probes:
        assert_allclose(actual.probes.null_band, expected.probes.null_band, atol=1e-9)


@pytest.mark.parametrize("question", ["overall", "home"])
def test_early_stopping_does_not_change_rejections(question, monkeypatch):
    """Correlated moderators make a feature's statistic unstable when there are few runs."""
    log, rng = simulate_trial(participant_count=8, day_count=10), np.random.default_rng(0)
    correlated_columns = {
        f"x{index}": np.where(rng.random(len(log)) < 0.8, log["home"], 0) for index in range(4)
    }
    advantage = {name: {"sd": 1} for name in ("intercept", "home", *correlated_columns)}
    log = log.assign(probability=0.5, action=log["available"] * rng.integers(2, size=len(log)))
    run_counts, comparisons = [], []
    run_task, audit_trial = resampling._run_resampling_task, simulation.audit_simulated_trial

    def compare_with_full_audit(*arguments):
        # The last argument is `should_stop_early`, whose default is False.
        actual, run_count = audit_trial(*arguments), sum(run_counts)
        expected = audit_trial(*arguments[:-1])
        comparisons.append((actual["forecast"] <= 0.05, expected["forecast"] <= 0.05, run_count))
        assert actual["flagged"] == expected["flagged"] * (not arguments[-1])
        run_counts.clear()
        return actual

    monkeypatch.setattr(resampling, "_MIN_STAGE_TRAJECTORIES", 1)
    monkeypatch.setattr(
        resampling,
        "_run_resampling_task",
        lambda task: run_counts.append(len(task.runs)) or run_task(task),
    )
    monkeypatch.setattr(simulation, "audit_simulated_trial", compare_with_full_audit)
    options = {"questions": [question], "effects": [0.5], "trials": 12, "jobs": 1}
    jitaikit.calibrate(
        log.assign(**correlated_columns), make_study(algorithm={"advantage": advantage}), **options
    )
    actual_rejections, expected_rejections, runs_per_trial = np.array(comparisons).T
    assert list(actual_rejections) == list(expected_rejections) and runs_per_trial.min() < 99

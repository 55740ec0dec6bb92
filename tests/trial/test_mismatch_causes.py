"""Replay and audit of trials with incidents, from a simulator independent of jitaikit."""

import datetime
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tomli_w
from numpy.testing import assert_allclose, assert_array_equal
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit.analysis.audit.null_models.environments import NullEnvironmentFactory
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.study.questions import parse_question
from jitaikit.study.study import read_study
from jitaikit.trial.loader import read_trial
from jitaikit.trial.replay import mark_mismatches_as_fallbacks, replay_trial
from jitaikit.trial.trial import Trial

NARROW_CLIP = {"clip": [0.3, 0.7]}


def simulate_incident_trial(get_incident, **settings):
    log = simulate_trial(
        **{"participant_count": 8, "day_count": 24, "home_effect": 1.0, **settings},
        get_incident=get_incident,
    )
    return log.assign(date=pd.Timestamp("2026-02-28") + pd.to_timedelta(log["date"], "D"))


def make_dated_study(columns=None, **sections):
    return make_study(columns={"date": "date", **(columns or {})}, **sections)


def inject_outage(participant_index, date, day):
    return {"fallback": 0.5} if date == 14 else {}


def inject_missed_updates(participant_index, date, day):
    return {"stale": date - 9} if 9 < date < 13 else {}


def inject_stale_policies(participant_index, date, day):
    return {"stale": min((date + participant_index) % (1 + participant_index % 4), day - 1)}


def narrow_bounds_by_date(participant_index, date, day):
    return {"bounds": (0.3, 0.7)} if date >= 15 else {}


def narrow_bounds_by_day(participant_index, date, day):
    return {"bounds": (0.3, 0.7)} if day >= 12 else {}


INCIDENTS = {
    "outage": (inject_outage, {"columns": {"fallback": "fell_back"}}),
    "missed updates": (inject_missed_updates, {"columns": {"policy": "version"}}),
    "stale policies": (inject_stale_policies, {"columns": {"policy": "version"}}),
    "unlearned": (
        lambda participant_index, date, day: {"unlearned": (participant_index + day) % 3 == 0},
        {"columns": {"learned_from": "learned"}},
    ),
    "date": (
        narrow_bounds_by_date,
        {"changes": [{"date": "2026-03-15", "algorithm": NARROW_CLIP}]},
    ),
    "day": (narrow_bounds_by_day, {"changes": [{"day": 12, "algorithm": NARROW_CLIP}]}),
}


@pytest.mark.parametrize("pooled", [False, True], ids=["unpooled", "pooled"])
@pytest.mark.parametrize("name", INCIDENTS)
def test_declared_incident_replays_and_persists_in_resampled_logs(name, pooled):
    get_incident, sections = INCIDENTS[name]
    log, algorithm = simulate_incident_trial(get_incident, pooled=pooled), {"pooled": pooled}
    study = make_dated_study(algorithm=algorithm, **sections)
    assert jitaikit.replay(log, make_dated_study(algorithm=algorithm)).check.status == "departs"
    assert jitaikit.replay(log.sample(frac=1, random_state=0), study).check.largest_error < 1e-9

    # A resampled log retains the incident, so it replays only if the incident is declared.
    trial = read_trial(log, read_study(study))
    environment = NullEnvironmentFactory(
        trial, replay_trial(trial), AuditOptions()
    ).build_for_question(parse_question("overall"))
    resampled_log = environment.simulate_logs(range(1), [0])[0]
    assert (resampled_log.action != trial.log.action).any()
    assert replay_trial(Trial(resampled_log, trial.algorithm)).check.largest_error < 1e-9
    undeclared_algorithm = read_trial(
        log, read_study(make_dated_study(algorithm=algorithm))
    ).algorithm
    assert (
        replay_trial(Trial(replace(resampled_log, incidents={}), undeclared_algorithm)).check.status
        == "departs"
    )


def test_audit_reports_incident_and_missing_outcome_counts(tmp_path):
    def inject_all_incidents(participant_index, date, day):
        return (
            inject_outage(participant_index, date, day)
            | inject_missed_updates(participant_index, date, day)
            | {"unlearned": date == 5}
        )

    log = simulate_incident_trial(inject_all_incidents)
    columns = {"fallback": "fell_back", "policy": "version", "learned_from": "learned"}
    result = jitaikit.audit(log, make_dated_study(columns), resamples=19, jobs=1)
    assert set(result.trial["test"]) == {"resampling"}
    available_rows, log_summary = log.query("available == 1"), result.record.log_summary
    assert (
        log_summary.fallback_count == available_rows["fell_back"].sum()
        and log_summary.unlearned_count == (~available_rows["learned"]).sum()
    )
    assert (
        log_summary.off_schedule_count
        == available_rows["date"].between("2026-03-10", "2026-03-12").sum()
    )
    assert sum(log_summary.missing_outcome_counts) == available_rows["steps"].isna().sum()
    result.save(tmp_path)
    expected_text = f"never learned from: {log_summary.unlearned_count} "
    assert (
        expected_text in result.summary()
        and expected_text in (tmp_path / "report.html").read_text()
    )
    assert jitaikit.load_audit(tmp_path).summary() == result.summary()


def test_audit_resamples_with_few_undeclared_mismatches_as_fallbacks():
    log = simulate_incident_trial(inject_outage, day_count=40)
    result = jitaikit.audit(log, make_dated_study(), resamples=19, jobs=1)
    assert set(result.trial["test"]) == {"resampling"}
    assert result.summary().startswith("REPLAY FAILED IN PART")
    trial = read_trial(log, read_study(make_dated_study()))
    replay_result = replay_trial(trial)
    marked_trial = mark_mismatches_as_fallbacks(trial, replay_result)
    (resampled_log,) = (
        NullEnvironmentFactory(marked_trial, replay_result, AuditOptions())
        .build_for_question(parse_question("overall"))
        .simulate_logs(range(1), [0])
    )
    assert_array_equal(resampled_log.probability[replay_result.mismatch_mask], 0.5)
    later_days = np.s_[20:30]
    assert (
        np.abs(resampled_log.probability[later_days] - trial.log.probability[later_days]).mean()
        > 0.1
    )


@pytest.mark.parametrize(
    ("fallback_probability", "expected_test"), [(0.5, "resampling"), (None, "logged probabilities")]
)
def test_audit_resamples_with_many_fallbacks_only_if_probability_is_fixed(
    fallback_probability, expected_test
):
    log = simulate_incident_trial(
        lambda participant_index, date, day: (
            {"fallback": fallback_probability} if fallback_probability and day % 3 == 0 else {}
        )
    )
    flagged_log = log.assign(fell_back=log["day"] % 3 == 0)
    result = jitaikit.audit(
        flagged_log, make_dated_study({"fallback": "fell_back"}), resamples=19, jobs=1
    )
    assert set(result.trial["test"]) == {expected_test}


@pytest.mark.parametrize(
    ("get_incident", "expected_cause", "expected_text"),
    [
        (inject_outage, "fallback", 'fallback = "fallback"'),
        (inject_missed_updates, "missed update", "By date: 2026-03-10 to 2026-03-12"),
        (inject_stale_policies, "missed update", 'policy = "policy"'),
        (
            narrow_bounds_by_date,
            "changed setting",
            "date = 2026-03-15\n  algorithm = { clip = [0.3, 0.7] }",
        ),
        (narrow_bounds_by_day, "changed setting", "day = 12\n  algorithm = { clip = [0.3, 0.7] }"),
        (lambda *_: {"bounds": (0.2, 0.9)}, "wrong setting", "clip = [0.2, 0.9]"),
    ],
)
def test_replay_reports_likely_mismatch_cause(get_incident, expected_cause, expected_text):
    result = jitaikit.replay(simulate_incident_trial(get_incident), make_dated_study())
    assert set(result.decisions.query("departs == 1")["likely_cause"]) == {expected_cause}
    assert expected_text in result.summary()
    assert result.departures("date")["departures"].sum() == result.check.departures


def test_strict_replay_exits_with_status_1_on_mismatch(run_cli, tmp_path):
    simulate_incident_trial(narrow_bounds_by_date).to_csv(tmp_path / "log.csv")
    change = {"date": datetime.date(2026, 3, 15), "algorithm": NARROW_CLIP}
    for changes, strict_flags, expected_status in (
        ([], [], 0),
        ([], ["--strict"], 1),
        ([change], ["--strict"], 0),
    ):
        (tmp_path / "study.toml").write_text(tomli_w.dumps(make_dated_study(changes=changes)))
        file_options = (
            "--study",
            tmp_path / "study.toml",
            "--out",
            tmp_path / "out.csv",
            "--overwrite",
        )
        assert (
            run_cli("replay", tmp_path / "log.csv", *file_options, *strict_flags)[0]
            == expected_status
        )


@pytest.mark.parametrize(
    ("epsilon", "expected_status"), [(0.1, "matches"), (0.12, "departs"), (0.15, "departs")]
)
def test_replay_does_not_treat_exact_probabilities_as_rounded(epsilon, expected_status):
    log = simulate_trial(participant_count=8, day_count=24)
    greedy_probabilities = np.where(log["day"] <= 2, 0.4, 0.5 + 0.45 * np.sign(log["z"]))
    study = make_study(algorithm={"allocation": {"kind": "epsilon-greedy", "epsilon": epsilon}})
    result = jitaikit.replay(log.assign(probability=greedy_probabilities), study)
    assert result.check.status == expected_status
    assert ("epsilon = 0.1\n" in result.summary()) == (expected_status == "departs")


def test_change_by_day_applies_to_person_and_priors():
    study = make_study(changes=[{"day": 12, "algorithm": NARROW_CLIP}])
    person, probabilities = jitaikit.Person(study), []
    for _ in range(12):
        for _ in range(3):
            person.observe(warmth=0, home=0, weekend=0)
            choice = person.decide()
            person.record(steps=10 * choice.action)
        probabilities.append(choice.probability)
        person.end_day()
    assert_allclose(probabilities[-2:], [0.9, 0.7])
    next_study = jitaikit.priors(simulate_incident_trial(narrow_bounds_by_day), study).study
    assert next_study.algorithm.probability_bounds == (0.3, 0.7) and not next_study.changes


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ([{"date": "2026-03-15", "algorithm": NARROW_CLIP}], "2026-03-15.*`date` column"),
        (
            [{"day": 9, "algorithm": NARROW_CLIP}, {"day": 5, "algorithm": NARROW_CLIP}],
            r"\[\[changes\]\] in order",
        ),
        ([{"algorithm": NARROW_CLIP}], r"changes\.0: .*`date`.*`day`"),
        ([{"day": 5, "algorithm": {"pooled": True}}], r"changes\.0: .*`pooled`"),
        ([{"day": 5, "algorithm": {"clp": 1}}], "(?s)day 5: .*clp"),
        (
            [{"day": 5, "algorithm": {"advantage": {"rain": {"sd": 1}}}}],
            r"day 5: rain .*\[features\]",
        ),
    ],
)
def test_replay_rejects_invalid_changes(changes, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        jitaikit.replay(simulate_trial(), make_study(changes=changes))


@pytest.mark.parametrize("pooled", [False, True])
def test_policy_version_first_logged_after_outage_follows_schedule(pooled):
    def inject_two_day_outage(participant_index, date, day):
        return {"fallback": 0.5} if (date if pooled else day) in (8, 9) else {}

    log = simulate_incident_trial(inject_two_day_outage, update_interval=7, pooled=pooled)
    columns = {"fallback": "fell_back", "policy": "version"}
    study = make_dated_study(columns, updates={"every": 7}, algorithm={"pooled": pooled})
    masked_log = log.assign(version=log["version"].mask(log["fell_back"]))
    assert jitaikit.replay(masked_log, study).check.largest_error < 1e-9

import datetime
import itertools
import logging
import sqlite3
import threading
import tomllib

import numpy as np
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from numpy.testing import assert_allclose
from support import pilot_project
from support.rehearsal import (
    GRAPH,
    RLSVI_SETTINGS,
    STEPS_STUDY,
    STUDIES,
    THOMPSON_SETTINGS,
    StochasticAlgorithm,
)

import jitaikit
from jitaikit.service.schemas import ConflictError, DatabaseUnavailableError, NotFoundError
from jitaikit.service.server import check_token, create_app

START_DATE = datetime.date(2027, 3, 8)
POOLED_STUDY = STUDIES["pooled"]
UNPOOLED_STUDY = {**STEPS_STUDY, "algorithm": {**THOMPSON_SETTINGS, "pooled": False}}


def get_date(day):
    return START_DATE + datetime.timedelta(day - 1)


@pytest.fixture
def db_path(tmp_path):
    return tmp_path / "trial.db"


@pytest.fixture
def trial_factory(db_path, monkeypatch):
    # A fixed trial secret makes the sampled actions reproducible.
    monkeypatch.setattr("secrets.token_hex", lambda size: "5e" * size)
    trials = []

    def open_trial(study=POOLED_STUDY, **options):
        """Close any previous trial, and open one on `db_path`, as in a server restart."""
        for trial in trials:
            trial.close()
        trials.append(jitaikit.LiveTrial(study, db_path, **{"manual_updates": True, **options}))
        return trials[-1]

    yield open_trial
    for trial in trials:
        trial.close()


def export_and_replay(db_path, algorithm=None):
    """Assert that the export of `db_path` replays, and return its log and directory."""
    directory = db_path.parent / "export"
    jitaikit.export(db_path).save(directory, overwrite=True)
    log_path = directory / "log.csv"
    check = jitaikit.replay(log_path, directory / "study.toml", algorithm=algorithm).check
    assert check.status == "matches" and check.largest_error < 1e-9
    return pd.read_csv(log_path), directory


class RewardSumAlgorithm(jitaikit.Algorithm):
    """A batched, pooled algorithm that also uses the rewards of the day's earlier slots."""

    pooled = follows_schedule = True

    def start(self, batch, stream):
        learner = type(self)()
        learner.received_sum = learner.policy_sum = np.zeros(batch.shape[1])
        return learner

    def decide(self, situation):
        same_day_sum = sum(np.nan_to_num(step.values["reward"]) for step in situation.earlier)
        forecast = self.policy_sum / 20 + same_day_sum
        probability = 0.5 + 0.4 * np.tanh(forecast / 9)
        return jitaikit.Decision(probability, forecast + 0 * situation.available)

    def end_day(self, day):
        for step in day.arrived:
            rewards = step.available * step.values["reward"]
            self.received_sum = self.received_sum + np.nansum(rewards, axis=0)
        self.policy_sum = self.received_sum if day.updates else self.policy_sum


BINARY_STUDY = {**STEPS_STUDY, "outcome": {"column": "steps", "equals": [1, 2], "if_missing": 0}}
REPLAY_STUDIES = {
    **{name: STUDIES[name] for name in ("pooled", "mixed", "brlsvi", "own")},
    "batched": {**STEPS_STUDY, "updates": {"every": 2}},
    "alone": UNPOOLED_STUDY,
    "every third day": {**UNPOOLED_STUDY, "updates": {"every": 3, "delay": 1}},
    "weekly, once three are in": {
        **POOLED_STUDY,
        "updates": {"every": 2, "wait_for_participants": 3},
    },
    "on Sundays": {**UNPOOLED_STUDY, "updates": {"weekday": "Sunday"}},
    "three arms": {**POOLED_STUDY, "arms": ["none", "tip", "call"]},
    "logistic": {
        **BINARY_STUDY,
        "algorithm": {"name": "logistic", "floor": 0.1, "warm_up_days": 1},
    },
    "counting": {**BINARY_STUDY, "algorithm": {"name": "beta-bernoulli", "floor": 0.1}},
    "shared": {"graph": GRAPH, "algorithm": {**RLSVI_SETTINGS, "name": "brlsvi-shared"}},
    "graph": {"graph": GRAPH, "algorithm": {"name": "graph", "clip": [0.1, 0.9]}},
    "daily": {"graph": GRAPH, "outcome": {"column": "mood"}, "algorithm": {"warm_up_days": 0}},
    "costs": tomllib.loads(pilot_project.DEPLOYMENT_TOML),
    "threshold": {
        **UNPOOLED_STUDY,
        "algorithm": {**UNPOOLED_STUDY["algorithm"], "threshold": {"discount": 0.5}},
    },
}


@pytest.mark.parametrize("study_name", REPLAY_STUDIES)
def test_export_replays_after_out_of_order_events(study_name, trial_factory, db_path):
    rng, study = np.random.default_rng(0), REPLAY_STUDIES[study_name]
    algorithm = {"own": StochasticAlgorithm, "batched": RewardSumAlgorithm}.get(study_name)
    trial, pending_reports = trial_factory(study, algorithm=algorithm), []
    trial.enrol("never comes", get_date(1))
    for day in range(2, 13):
        date = get_date(day)
        if day < 8:
            trial.enrol(f"p{14 - day}", date)
        for slot_index, participant_index in np.ndindex(2, min(day - 1, 6)):
            participant = f"p{12 - participant_index}"
            decision_key = {"participant": participant, "date": date, "slot": slot_index + 1}
            values = {"craving": rng.normal() if rng.random() < 0.9 else None}
            # The app makes 8% of the decisions offline, and skips another 8%.
            if (uniform_draw := rng.random()) < 0.08:
                probability = [0.5, 0.3, 0.2] if study_name == "three arms" else 0.3
                decision = {"values": values, "action": 1, "probability": probability}
                pending_reports.append(("report_decision", decision_key | decision))
            elif uniform_draw < 0.92:
                trial.decide(**decision_key, available=bool(rng.random() < 0.9), values=values)
                for _ in range(rng.integers(3)):
                    outcome = {"values": {"steps": rng.integers(5)}}
                    pending_reports.append(("report_outcome", decision_key | outcome))
            if slot_index:
                daily_outcome = {"slot": None, "values": {"mood": rng.normal()}}
                pending_reports.append(("report_outcome", decision_key | daily_outcome))
            # Newer reports are more likely to be sent, so older ones arrive out of order.
            pending_count = len(pending_reports)
            is_due = rng.random(pending_count) < np.linspace(0.02, 0.6, pending_count)
            for index in np.flatnonzero(is_due)[::-1]:
                method_name, request = pending_reports.pop(index)
                getattr(trial, method_name)(**request)
        if rng.random() < 0.7:
            assert not trial.update(get_date(day - (rng.random() < 0.3))).failed
        if day == 8:
            trial = trial_factory(study, algorithm=algorithm)
    log, _ = export_and_replay(db_path, algorithm)
    assert log["nights_behind"].any() and (log["reason"] != "algorithm failed").all()


def run_days(trial, days, participants=("a", "b"), rng=None):
    rng, responses = rng or np.random.default_rng(0), []
    for date in map(get_date, days):
        for slot, participant in itertools.product((1, 2), participants):
            response = trial.decide(participant, date, slot, values={"craving": rng.normal()})
            trial.report_outcome(participant, date, slot, {"steps": rng.normal(response.action)})
            responses.append(response)
        trial.update(date)
    return responses


def enrol_participants(trial, participants=("a", "b")):
    for participant in participants:
        trial.enrol(participant, START_DATE)
    return trial


def test_in_order_export_matches_person_and_runs_in_commands(trial_factory, db_path, run_cli):
    participants = list("abcdefgh")
    trial = enrol_participants(trial_factory(UNPOOLED_STUDY), participants)
    responses = run_days(trial, range(1, 15), participants)
    log, directory = export_and_replay(db_path)
    rows = log[log["participant"] == "c"]
    person = jitaikit.Person(UNPOOLED_STUDY)
    assert_allclose(
        pilot_project.replay_participant(person, rows, ["craving"], ["steps"]), rows["probability"]
    )
    assert [response.policy for response in responses[::16]] == list(range(14))
    for command, *options in ["effects"], ["audit", "--resamples", 19], ["monitor", "--strict"]:
        inputs = directory / "log.csv", "--study", directory / "study.toml"
        assert run_cli(command, *inputs, "--out", directory.parent / command, *options)[0] == 0
    with sqlite3.connect(db_path) as connection:
        secret = connection.execute("SELECT body ->> 'secret' FROM jitaikit_events").fetchone()[0]
    assert not any(secret in path.read_text() for path in directory.iterdir())


def test_actions_differ_between_trials_and_match_probability(tmp_path):
    study = {**STEPS_STUDY, "algorithm": {"name": "random", "probability": 0.3}}
    actions = []
    for db_name in "ab":
        with jitaikit.LiveTrial(study, tmp_path / db_name, manual_updates=True) as trial:
            responses = run_days(enrol_participants(trial), range(1, 76))
        actions.append([response.action for response in responses])
    assert actions[0] != actions[1] and np.mean(actions) == pytest.approx(0.3, abs=0.1)


def test_export_has_corrected_outcome_and_value_used_by_algorithm(trial_factory, db_path):
    trial = enrol_participants(trial_factory())
    run_days(trial, [1])
    trial.report_outcome("a", get_date(1), 1, {"steps": 50})
    trial.decide("a", get_date(2), 2, values={"craving": 0})
    for steps in 7, 8:
        trial.report_outcome("a", get_date(2), 2, {"Steps": steps})
    trial.report_delivery("a", get_date(2), 2)
    trial.update(get_date(2))
    run_days(trial, [3])
    log, _ = export_and_replay(db_path)
    assert log["steps"][0] == 50 > log["steps_as_known"][0]
    assert log.loc[2, ["steps", "steps_as_known", "delivered"]].tolist() == [8, 8, 0]


def test_trial_handles_retries_status_changes_and_invalid_requests(trial_factory, db_path):
    day_0, day_1, day_2, day_3 = map(get_date, range(4))
    trial, request = enrol_participants(trial_factory()), ("a", day_1, 2, True, {"craving": 1})
    first_response = trial.decide(*request)
    trial.update(day_1)
    trial = trial_factory()
    assert trial.decide(*request) == first_response and not first_response.fallback
    assert trial.decide("b", day_2, 1).model_dump(include={"probability", "fallback"}) == {
        "probability": 0.5,
        "fallback": True,
    }
    trial.set_status("a", "paused")
    assert trial.decide("a", day_2, 2, values={"craving": 1}).probability == 0
    trial.set_status("b", "withdrawn")
    for error_type, pattern, send_request in (
        (ConflictError, "decided already", lambda: trial.decide(*request[:4], {"craving": 2})),
        (ConflictError, "`date`.*closed", lambda: trial.decide("a", day_1, 1)),
        (ConflictError, "later slot", lambda: trial.decide("a", day_2, 1)),
        (ConflictError, "withdrawn", lambda: trial.decide("b", day_2, 2)),
        (ConflictError, "another start", lambda: trial.enrol("a", day_2)),
        (ConflictError, "spelling", lambda: trial.enrol("A", day_2)),
        (ConflictError, r"`date`.*day 0\b", lambda: trial.decide("a", day_0, 1)),
        (NotFoundError, "Enrol", lambda: trial.decide("c", day_2, 1)),
        (NotFoundError, "no decision", lambda: trial.report_outcome("a", day_3, 1, {"steps": 1})),
        (
            jitaikit.InputError,
            "`values`.*outcomes: steps",
            lambda: trial.report_outcome("a", day_1, 2, {"step": 1}),
        ),
        (
            jitaikit.InputError,
            "craving.*number",
            lambda: trial.decide("a", day_3, 1, True, {"craving": "x"}),
        ),
        (
            jitaikit.InputError,
            "steps.*after the decision",
            lambda: trial.decide("a", day_3, 1, True, {"steps": 1}),
        ),
        (jitaikit.InputError, "'participant'.*'NULL'", lambda: trial.enrol("NULL", day_3)),
    ):
        with pytest.raises(error_type, match=pattern):
            send_request()
    assert len(jitaikit.export(db_path).log) == 3


def test_trial_reloads_event_committed_before_database_error(trial_factory, monkeypatch):
    trial = enrol_participants(trial_factory())
    original_append = trial._store.event_log.append

    def append_then_fail(*arguments):
        original_append(*arguments)
        monkeypatch.undo()
        raise DatabaseUnavailableError("lost")

    monkeypatch.setattr(trial._store.event_log, "append", append_then_fail)
    with pytest.raises(DatabaseUnavailableError):
        trial.decide("a", get_date(1), 1, values={"craving": 1})
    with pytest.raises(ConflictError):
        trial.decide("a", get_date(1), 1, values={"craving": 2})


class FailingAlgorithm(StochasticAlgorithm):
    """Raises on craving 77.25 or reward 88.25, with the value in the exception message."""

    def decide(self, state):
        return super().decide(state) if state["craving"] != 77.25 else float("x 77.25")

    def update(self, rows):
        assert all(row["reward"] != 88.25 for row in rows), rows
        super().update(rows)


def test_algorithm_error_uses_fallback_and_retains_policy(trial_factory, db_path, caplog):
    trial = enrol_participants(trial_factory(STEPS_STUDY, algorithm=FailingAlgorithm))
    run_days(trial, [1, 2])
    assert trial.decide("a", get_date(3), 1, values={"craving": 77.25}).fallback
    trial.decide("b", get_date(3), 1, values={"craving": 0})
    trial.report_outcome("b", get_date(3), 1, {"steps": 88.25})
    assert trial.update(get_date(3)).model_dump() == {"policy": 2, "failed": True}
    trial.enrol("c", get_date(4))
    responses = run_days(trial, [4], "ab")
    responses += run_days(trial_factory(STEPS_STUDY, algorithm=FailingAlgorithm), [5, 6], "ab")
    assert {(response.policy, response.fallback) for response in responses} == {(2, False)}
    log, directory = export_and_replay(db_path, FailingAlgorithm)
    findings = jitaikit.monitor(log, directory / "study.toml").findings
    assert set(findings.query("level == 'red'")["check"]) == {"stale policy"}
    # Participants' values must not reach the server's log.
    messages = [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]
    assert messages and not any(".25" in message for message in messages)


def test_update_does_not_block_decide(trial_factory):
    update_started, update_released = threading.Event(), threading.Event()

    class BlockingAlgorithm(StochasticAlgorithm):
        def update(self, rows):
            update_started.set()
            assert update_released.wait(20)

    trial = enrol_participants(trial_factory(STEPS_STUDY, algorithm=BlockingAlgorithm))
    update_thread = threading.Thread(target=run_days, args=(trial, [1]))
    update_thread.start()
    assert update_started.wait(20)
    assert trial.decide("a", get_date(2), 1, values={"craving": 0}).policy == 0
    update_released.set()
    update_thread.join()
    assert trial.decide("a", get_date(2), 2, values={"craving": 0}).policy == 1


def test_catch_up_closes_days_by_westernmost_time_zone(trial_factory):
    now = datetime.datetime(2027, 3, 8, 20, tzinfo=datetime.UTC)
    trial = trial_factory(manual_updates=False, now=lambda: now)
    trial.enrol("east", START_DATE, "Europe/Berlin")
    trial.enrol("west", START_DATE, "America/Detroit")
    with pytest.raises(ConflictError, match=r"`date`.*not yet begun"):
        trial.decide("west", get_date(2), 1)
    with pytest.raises(ConflictError, match=r"`date` 2027-03-08"):
        trial.update(get_date(1))
    # 03:00 in Detroit is 08:00 UTC until daylight saving time starts on 14 March.
    for day, hour, slot, expected in (13, 7, 1, 4), (13, 8, 2, 5), (15, 6, 1, 6), (15, 7, 2, 7):
        now = now.replace(day=day, hour=hour)
        trial.catch_up()
        assert trial.decide("east", now.date(), slot).policy == expected


def test_restart_accepts_only_future_dated_amendments(trial_factory, db_path):
    run_days(enrol_participants(trial_factory()), [1, 2])

    def make_amended_study(day):
        change = {"date": get_date(day), "algorithm": {"clip": [0.45, 0.55]}}
        return {**POOLED_STUDY, "changes": [change]}

    for study, changed_key in (
        (UNPOOLED_STUDY, "algorithm"),
        (make_amended_study(2), "changes"),
        ({**POOLED_STUDY, "slots": 3}, "slots"),
    ):
        with pytest.raises(jitaikit.InputError, match=f"differs in {changed_key}"):
            trial_factory(study)
    responses = run_days(trial_factory(make_amended_study(4)), [3, 4])
    assert all(0.45 <= response.probability <= 0.55 for response in responses[4:])
    with pytest.raises(jitaikit.InputError, match="differs in changes"):
        trial_factory(POOLED_STUDY)
    _, directory = export_and_replay(db_path)
    assert "amendment" in (directory / "history.csv").read_text()


def test_export_omits_algorithm_seed_that_predicts_actions(trial_factory, db_path):
    trial = enrol_participants(trial_factory({"graph": GRAPH, "algorithm": {"name": "brlsvi"}}))
    run_days(trial, [1])
    assert "algorithm_seed" not in jitaikit.export(db_path).study["audit"]


def test_trial_rejects_non_replayable_algorithm(trial_factory):
    with pytest.raises(jitaikit.InputError, match=r"srlsvi.*brlsvi"):
        trial_factory({"graph": GRAPH, "algorithm": {"name": "srlsvi"}})


def test_invalid_database_is_rejected_and_unmodified(trial_factory, db_path, tmp_path):
    trial_factory().close()
    with sqlite3.connect(db_path) as connection:
        connection.execute("UPDATE jitaikit_schema SET version = 2")
    text_path = tmp_path / "notes.txt"
    text_path.write_text("not a database, but long enough to be read as one")
    for path, pattern in (db_path, r"schema version.*\b2\b"), (text_path, "not a database"):
        with pytest.raises(jitaikit.InputError, match=pattern):
            jitaikit.LiveTrial(POOLED_STUDY, path)
    with pytest.raises(jitaikit.InputError, match=r"no file.*typo\.db"):
        jitaikit.export(tmp_path / "typo.db")
    assert text_path.read_text().startswith("not") and not (tmp_path / "typo.db").exists()


def test_app_requires_token_validates_requests_and_serves_offline_docs(trial_factory):
    client = TestClient(create_app(trial_factory(), "token"))
    body = {"participant": 7, "start": str(START_DATE)}
    for header in "", "Bearer other", "Basic token":
        response = client.post("/participants", json=body, headers={"Authorization": header})
        assert response.status_code == 401
    assert client.get("/health").json() == {"status": "ok"}
    docs_html = client.get("/docs").text
    assert "swagger" in docs_html and "://" not in docs_html
    client.headers["Authorization"] = "Bearer token"
    assert client.post("/participants", json=body).json()["participant"] == "7"
    assert client.post("/decisions", content=iter([b" " * 40_000] * 2)).status_code == 413
    for text in "{", '{"participant":"7","date":"2027-03-08","slot":1,"values":{"craving":NaN}}':
        response = client.post("/decisions", content=text)
        assert response.status_code == 422
    for token, host in ("", "127.0.0.1"), ("short", "0.0.0.0"):
        with pytest.raises(jitaikit.InputError, match="JITAIKIT_TOKEN"):
            check_token(token, host)


def test_export_contains_all_accepted_values(trial_factory, db_path):
    features = {"day": {"kind": "day"}, "sleep": {"column": "sleep", "seen": "morning"}}
    terms = {name: {"sd": 1} for name in ("intercept", "day", "sleep", "slot")}
    algorithm_settings = {"noise_sd": 1, "baseline": terms, "advantage": terms}
    study = {**STEPS_STUDY, "features": features, "algorithm": algorithm_settings}
    trial = enrol_participants(trial_factory(study))
    for day_index, slot_index in np.ndindex(2, 2):
        date, slot = get_date(day_index + 1), slot_index + 1
        trial.decide("a", date, slot, values=pd.Series({"sleep": 7 + slot_index, "battery": 80}))
        trial.report_outcome("a", date, slot, {"steps": 1, "battery": 20, "other": pd.NA})
        trial.report_outcome("a", date, values={"battery": 5})
        if slot_index:
            trial.update(date)
    columns = ["sleep", "sleep_as_sent", "battery", "battery_after", "battery_night"]
    trial.report_outcome("b", get_date(1), values={"battery": 3})
    log, directory = export_and_replay(db_path)
    assert log.loc[1, columns].tolist() == [7, 8, 80, 20, 5]
    assert "no decision,b,2027-03-08,battery_night: 3" in (directory / "history.csv").read_text()


def test_monitor_detects_stopped_requests_in_export(trial_factory, db_path):
    trial = trial_factory()
    trial.enrol("a", get_date(1))
    for day in range(1, 7):
        if day in (1, 3):
            trial.decide("a", get_date(day), 1, available=False)
        trial.update(get_date(day))
    export = jitaikit.export(db_path)
    findings = jitaikit.monitor(export.log, export.study).findings
    last_date = findings.query("detail == 'The log has stopped.'")["last_date"].item()
    assert last_date == str(get_date(6))
    trial.set_status("a", "withdrawn")
    export = jitaikit.export(db_path)
    assert "has stopped was not checked" in jitaikit.monitor(export.log, export.study).summary()

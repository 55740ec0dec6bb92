"""A synthetic trial served over HTTP on loopback, with fault injection.

Eight client threads retry failed requests. Outcomes are delayed, duplicated, corrected or dropped.
The server's simulated clock crosses a daylight saving transition, the server is killed and
restarted, and its database has an outage.
"""

import datetime
import os
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx2
import pandas as pd
import tomli_w

import jitaikit

TOKEN, CLIENT_COUNT, START_DATE = "rehearsal", 8, datetime.date(2027, 3, 11)
TIME_ZONES = "America/Detroit", "America/Los_Angeles", "Europe/Berlin"
DECISION_HOURS = 9, 18
GRAPH = """slots = 2
craving [before]
prompt [action]
steps [after]
mood [night, reward]
{craving prompt mood_lag1} -> steps
{steps mood_lag1} -> mood
"""
PRIORS = {name: {"sd": 1} for name in ("intercept", "craving", "dosage", "lately")}
THOMPSON_SETTINGS = {
    "noise_sd": 1,
    "pooled": True,
    "floor": 0.1,
    "baseline": PRIORS,
    "advantage": PRIORS,
}
STEPS_STUDY = {
    "slots": 2,
    "outcome": {"column": "steps"},
    "features": {
        "craving": {"column": "craving"},
        "dosage": {"kind": "dosage", "decay": 0.8},
        "lately": {"kind": "running-mean", "of": "outcome", "window": 3},
    },
}
RLSVI_SETTINGS = {"name": "brlsvi", "clip": [0.1, 0.9], "warm_up_days": 1}
STUDIES = {
    "pooled": {**STEPS_STUDY, "algorithm": THOMPSON_SETTINGS},
    "mixed": {**STEPS_STUDY, "algorithm": {**THOMPSON_SETTINGS, "between_sd": 0.3}},
    "brlsvi": {"graph": GRAPH, "algorithm": RLSVI_SETTINGS},
    "own": STEPS_STUDY,
}


class StochasticAlgorithm:
    """A custom algorithm whose state depends on the update order and on its random draws."""

    def __init__(self, rng):
        self.rng, self.score = rng, 0.0

    def decide(self, state):
        forecast = self.score + state["craving"] / 4 + state["lately"] / 9
        return 0.5 + 0.4 * forecast / (1 + abs(forecast)), forecast

    def update(self, rows):
        increment = sum((row["action"] - row["probability"]) * row["reward"] for row in rows)
        self.score = 0.9 * self.score + increment + self.rng.normal(0, 0.1)


def find_free_port():
    """Return an unused TCP port on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_server(process, client):
    """Poll /health until the server responds or `process` exits."""
    while process.poll() is None:
        time.sleep(0.05)
        with suppress(httpx2.TransportError):
            client.get("/health")
            return


class Sqlite:
    """A SQLite database file in `directory`."""

    def __init__(self, directory):
        self.db = str(directory / "trial.db")

    def simulate_outage(self):
        with closing(sqlite3.connect(self.db, timeout=30)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            time.sleep(2.5)


class Postgres:
    """A dedicated PostgreSQL server with its data in `directory`."""

    @staticmethod
    def find_bin_directory():
        """Return the directory that contains `pg_ctl`, or None if it is not installed."""
        paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")) or [shutil.which("pg_ctl")]
        return paths[-1] and Path(paths[-1]).parent

    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        self.db = f"postgresql://trial@127.0.0.1:{self.port}/postgres"
        # PostgreSQL cannot run as root.
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(directory, self.user)
        self._run("initdb", "-U", "trial", "-A", "trust", "--no-sync")
        self.start()

    def _run(self, program, *arguments):
        command = [self.find_bin_directory() / program, "-D", "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self.directory, check=True, capture_output=True)

    def start(self):
        self._run("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {self.port} -k ''", "start")

    def stop(self):
        self._run("pg_ctl", "-m", "immediate", "stop")

    def simulate_outage(self):
        self.stop()
        time.sleep(0.5)
        self.start()


@contextmanager
def create_temporary_database(backend_class):
    """Yield an instance of `backend_class` (`Sqlite` or `Postgres`) in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        backend = backend_class(Path(directory))
        try:
            yield backend
        finally:
            getattr(backend, "stop", lambda: None)()


class Server:
    """A server subprocess that reads its clock from a file, and an HTTP client for it."""

    def __init__(self, directory, study_name, db):
        self.directory, self.port = directory, find_free_port()
        self.command = [sys.executable, __file__, directory, study_name, db, str(self.port)]
        (directory / "study.toml").write_text(tomli_w.dumps(STUDIES[study_name]))
        headers = {"Authorization": f"Bearer {TOKEN}"}
        url = f"http://127.0.0.1:{self.port}"
        self.client = httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False)
        self.process, self.retry_count = None, 0

    def set_clock(self, now):
        (self.directory / "next").write_text(now.isoformat())
        (self.directory / "next").replace(self.directory / "clock")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.kill()
        with (self.directory / "server.log").open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)

    def post(self, path, **body):
        """Post `body` and return the JSON response. Retry on transport errors and status 503."""
        for _ in range(1200):
            try:
                if (response := self.client.post(path, json=body)).status_code != 503:
                    assert response.status_code == 200, (path, body, response.text)
                    return response.json()
            except httpx2.TransportError:
                pass
            self.retry_count += 1
            time.sleep(0.05)
        raise TimeoutError((self.directory / "server.log").read_text())


class App:
    """One participant's simulated mobile app."""

    def __init__(self, server, index, start_date):
        self.server, self.participant, self.start_date = server, f"p{index}", start_date
        self.timezone, self.rng = TIME_ZONES[index % len(TIME_ZONES)], random.Random(index)
        self.responses, self.outcomes, self.outbox, self.is_enrolled = {}, {}, [], False

    def send_due_requests(self, now):
        local_time, rng, post = now.astimezone(ZoneInfo(self.timezone)), self.rng, self.server.post
        if local_time.date() < self.start_date:
            return
        if not self.is_enrolled:
            start = str(self.start_date)
            post("/participants", participant=self.participant, start=start, timezone=self.timezone)
            self.is_enrolled = True
        day_key = {"participant": self.participant, "date": str(local_time.date())}
        if local_time.hour in DECISION_HOURS and rng.random() < 0.93:
            slot = DECISION_HOURS.index(local_time.hour) + 1
            self._request_decision(now, {**day_key, "slot": slot})
        if local_time.hour == 22:
            self._schedule_reports(now, day_key, "mood", rng.gauss(0, 1))
        due_entries, self.outbox = (
            [entry for entry in self.outbox if (entry[0] <= now) == is_due] for is_due in (1, 0)
        )
        for _, report in due_entries:
            for _ in range(rng.choice([1, 1, 2])):
                post("/outcomes", **report)
            self.outcomes[report["date"], report.get("slot")] = report["values"]

    def _request_decision(self, now, decision_key):
        rng, post = self.rng, self.server.post
        craving = rng.gauss(0, 1) if rng.random() < 0.95 else None
        request = {**decision_key, "available": rng.random() < 0.9, "values": {"craving": craving}}
        if rng.random() < 0.04:
            action = int(request["available"] and rng.random() < 0.4)
            response = post("/own-decisions", **request, action=action, probability=0.4)
        else:
            response = post("/decisions", **request)
            assert rng.random() < 0.8 or post("/decisions", **request) == response
        self.responses[decision_key["date"], decision_key["slot"]] = response
        steps = rng.gauss(response["action"] * (craving or 0), 1)
        self._schedule_reports(now, decision_key, "steps", steps)

    def _schedule_reports(self, now, key, column, value):
        """Queue no report, one report, or a report and its correction, with random delays."""
        for version in range(self.rng.choices([0, 1, 2], [1, 8, 2])[0]):
            hours = self.rng.choice([0, 0, 0, 0, 11, 30]) + version * self.rng.choice([1, 40])
            report = {**key, "values": {column: value + version}}
            self.outbox.append((now + datetime.timedelta(hours=hours), report))


def run_rehearsal(study_name, backend_class, directory, participant_count, day_count, kill_count):
    """Run a trial, and assert that its export matches every response.

    Return the `ReplayCheck` of the export and the number of retried requests.
    """
    rng = random.Random(0)
    start_time = datetime.datetime.combine(START_DATE, datetime.time(), datetime.UTC)
    with (
        create_temporary_database(backend_class) as backend,
        ThreadPoolExecutor(CLIENT_COUNT) as executor,
    ):
        server = Server(directory, study_name, backend.db)
        start_dates = (
            START_DATE + datetime.timedelta(index * day_count // 2 // participant_count)
            for index in range(participant_count)
        )
        apps = [App(server, index, start_date) for index, start_date in enumerate(start_dates)]
        # 17:00 UTC is a decision hour in Berlin, so each fault coincides with requests.
        fault_hours = rng.sample([24 * day + 17 for day in range(1, day_count - 1)], kill_count + 1)
        injectors = [backend.simulate_outage, *[server.restart] * kill_count]
        faults = dict(zip(fault_hours, injectors, strict=True))
        server.set_clock(start_time)
        server.restart()
        try:
            for hour in range(24 * day_count):
                server.set_clock(now := start_time + datetime.timedelta(hours=hour))
                futures = [executor.submit(app.send_due_requests, now) for app in apps]
                if hour in faults:
                    time.sleep(rng.random() * participant_count / 2000)
                    faults[hour]()
                for future in futures:
                    future.result()
            jitaikit.export(backend.db).save(directory / "export")
        finally:
            server.kill()
            server.client.close()
    algorithm = StochasticAlgorithm if study_name == "own" else None
    return _check_export(directory / "export", apps, algorithm), server.retry_count


def _check_export(directory, apps, algorithm):
    log_path = directory / "log.csv"
    log = pd.read_csv(log_path, engine="pyarrow").astype({"date": str})
    rows = log.set_index(["participant", "date", "slot"]).to_dict("index")
    assert len(rows) == sum(len(app.responses) for app in apps)
    for app in apps:
        for key, response in app.responses.items():
            row = rows[app.participant, *key]
            assert {name: row[name] for name in response} == response
            assert key not in app.outcomes or row["steps"] == app.outcomes[key]["steps"]
    return jitaikit.replay(log_path, directory / "study.toml", algorithm=algorithm).check


def _serve_trial(directory, study_name, db, port):
    from jitaikit.service.server import run_server

    def read_clock():
        return datetime.datetime.fromisoformat(Path(directory, "clock").read_text())

    study_path, algorithm = (
        Path(directory, "study.toml"),
        StochasticAlgorithm if study_name == "own" else None,
    )
    with jitaikit.LiveTrial(study_path, db, algorithm=algorithm, now=read_clock) as trial:
        run_server(trial, TOKEN, "127.0.0.1", int(port), poll_interval_seconds=0.02)


if __name__ == "__main__":
    _serve_trial(*sys.argv[1:])

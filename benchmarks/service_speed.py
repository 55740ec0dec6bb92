"""Timings of the service with 1,000 synthetic participants and a year of history, on SQLite.

python benchmarks/service_speed.py [PRESET] [DAYS]

Only the first day is run. Its events are copied to each later day, which saves half an hour.
"""

import asyncio
import datetime
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx2
import numpy as np
import psutil
from support.rehearsal import find_free_port, wait_for_server

import jitaikit
from jitaikit.service.trial_state import ROW_DTYPE, ROW_KEY_FIELD_COUNT

PARTICIPANT_COUNT, CLIENT_COUNT, START_DATE = 1000, 8, datetime.date(2026, 1, 1)
PRESET_FEATURES = {
    "heartsteps": "temperature prior_steps yesterday_steps anti_sedentary engagement location "
    "variation",
    "miwaves": "s1 s2 s3",
}
RNG = np.random.default_rng(0)


def sample_features(preset):
    """Sample 0 or 1 for each feature of `preset`."""
    return {name: float(RNG.integers(2)) for name in PRESET_FEATURES[preset].split()}


def write_history(preset, db, day_count):
    """Write `day_count` days of events to the SQLite file `db`, and return the slot count."""
    with jitaikit.LiveTrial(preset, db, manual_updates=True) as trial:
        slot_count, row_width = trial.study.slots, ROW_KEY_FIELD_COUNT + trial._columns.field_count
        for index in range(PARTICIPANT_COUNT):
            trial.enrol(f"p{index}", START_DATE)
        for index, slot_index in np.ndindex(PARTICIPANT_COUNT, slot_count):
            decision_key = f"p{index}", START_DATE, slot_index + 1
            trial.decide(*decision_key, values=sample_features(preset))
            trial.report_outcome(*decision_key, {"reward": RNG.normal(2)})
        trial.update(START_DATE)
    with closing(sqlite3.connect(db)) as connection, connection:
        events = connection.execute("SELECT * FROM jitaikit_events WHERE date NOT NULL").fetchall()
        tables = [
            blob and np.frombuffer(blob, ROW_DTYPE).reshape(-1, row_width).copy()
            for *_, blob in events
        ]
        for day_index in range(1, day_count):
            date, copies = str(START_DATE + datetime.timedelta(day_index)), []
            for (number, *fields, _, slot, body, blob), table in zip(events, tables, strict=True):
                if blob:
                    table[:, 1] = day_index + 1
                    blob = table.tobytes()
                copies.append((number + day_index * len(events), *fields, date, slot, body, blob))
            connection.executemany("INSERT INTO jitaikit_events VALUES (?,?,?,?,?,?,?,?)", copies)
    return slot_count


async def post_decisions(port, bodies, latencies):
    """Post `bodies` in sequence, and append each latency in seconds to `latencies`."""
    # A raw socket minimises the clients' CPU time, so that they do not compete with the server.
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    header = "POST /decisions HTTP/1.1\r\nHost: t\r\nAuthorization: Bearer t\r\n"
    header += "Content-Type: application/json\r\nContent-Length: {}\r\n\r\n"
    for body in map(json.dumps, bodies):
        start_time = time.perf_counter()
        writer.write((header.format(len(body)) + body).encode())
        assert b'"fallback":false' in await reader.readuntil(b"}")
        latencies.append(time.perf_counter() - start_time)
    writer.close()


async def measure_latencies(port, preset, date, slot_count):
    """Request one day's decisions from concurrent clients, and return the latencies in ms."""

    def build_bodies(client_index):
        return [
            {"participant": f"p{i}", "date": date, "slot": slot, "values": sample_features(preset)}
            for slot in range(1, slot_count + 1)
            for i in range(client_index, PARTICIPANT_COUNT, CLIENT_COUNT)
        ]

    latencies, client_bodies = [], map(build_bodies, range(CLIENT_COUNT))
    await asyncio.gather(*(post_decisions(port, bodies, latencies) for bodies in client_bodies))
    return np.array(latencies) * 1e3


def benchmark_server(preset, db, day_count, slot_count):
    """Serve `db` on loopback, and print the cost of a restart, a day's decisions and an update."""
    port, start_time = find_free_port(), time.perf_counter()
    command = ["-m", "jitaikit", "serve", "--study", preset, "--db", db, "--port", str(port)]
    server = psutil.Popen(
        [sys.executable, *command, "--manual-updates"],
        env={**os.environ, "JITAIKIT_TOKEN": "t"},
        stderr=subprocess.DEVNULL,
    )
    url, headers = f"http://127.0.0.1:{port}", {"Authorization": "Bearer t"}
    try:
        with httpx2.Client(base_url=url, headers=headers, timeout=600, trust_env=False) as client:
            wait_for_server(server, client)
            print(f"restart: {time.perf_counter() - start_time:.1f} s")
            date = str(START_DATE + datetime.timedelta(day_count))
            start_cpu = sum(server.cpu_times()[:2])
            latencies = asyncio.run(measure_latencies(port, preset, date, slot_count))
            cpu_seconds = sum(server.cpu_times()[:2]) - start_cpu
            print(f"CPU: {cpu_seconds / len(latencies) * 1e3:.2f} ms a decision")
            print("median and 99th percentile:", np.percentile(latencies, [50, 99]).round(1), "ms")
            start_time = time.perf_counter()
            assert not client.post("/updates", json={"date": date}).json()["failed"]
            print(f"update: {time.perf_counter() - start_time:.1f} s")
            print(f"memory: {server.memory_info().rss / 1e9:.1f} GB")
            print(f"file: {Path(db).stat().st_size / 1e9:.1f} GB")
    finally:
        server.kill()


def main():
    preset = sys.argv[1] if len(sys.argv) > 1 else "heartsteps"
    day_count = int(sys.argv[2]) if len(sys.argv) > 2 else 365
    with tempfile.TemporaryDirectory() as directory:
        db = str(Path(directory, "trial.db"))
        slot_count = write_history(preset, db, day_count)
        benchmark_server(preset, db, day_count, slot_count)


if __name__ == "__main__":
    main()

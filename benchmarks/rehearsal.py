"""A served trial with fault injection: 100 participants, 4 algorithms, SQLite and PostgreSQL."""

import tempfile
from pathlib import Path

from support.rehearsal import STUDIES, Postgres, Sqlite, run_rehearsal

SIZES = {"participant_count": 100, "day_count": 12, "kill_count": 3}

if __name__ == "__main__":
    for name in STUDIES:
        for backend_class in Sqlite, Postgres:
            with tempfile.TemporaryDirectory() as directory:
                check, retry_count = run_rehearsal(name, backend_class, Path(directory), **SIZES)
            assert check.status == "matches" and check.largest_error < 1e-9
            print(f"{name}, {backend_class.__name__}: {check.checked} decisions replay to ", end="")
            print(f"{check.largest_error:.1e}, after {retry_count} retries", flush=True)

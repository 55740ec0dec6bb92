"""Timings of reading synthetic logs of 100 and 1,000 participants, by 365 days by 5 slots."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.io.column_settings import Columns
from jitaikit.io.logs.reader import read_log

DAY_COUNT, SLOT_COUNT = 365, 5
CONTINUOUS_COLUMNS, BINARY_COLUMNS = ("reward", "x1", "x2", "x3"), ("z1", "z2", "z3")


def write_log(path, participant_count):
    """Write a synthetic log to `path`, with the suffixes .csv and .parquet."""
    rng, shape = np.random.default_rng(0), (participant_count, DAY_COUNT, SLOT_COUNT)
    participant_index, day, slot = np.indices(shape).reshape(3, -1)
    row_count = len(day)
    available_mask = rng.random(row_count) < 0.8
    probability = np.where(day < 14, 0.25, rng.uniform(0.2, 0.8, row_count))
    table = pd.DataFrame(
        {
            "participant": participant_index,
            "day": day + 1,
            "slot": slot + 1,
            "date": np.datetime64("2024-01-01") + participant_index % 100 + day,
            "available": available_mask * 1,
            "action": (available_mask & (rng.random(row_count) < probability)) * 1,
            "probability": probability,
            **{name: rng.normal(size=row_count) for name in CONTINUOUS_COLUMNS},
            **{name: rng.integers(2, size=row_count) for name in BINARY_COLUMNS},
        }
    )
    table.loc[rng.random(row_count) < 0.05, "reward"] = np.nan
    table.to_csv(path.with_suffix(".csv"), index=False, na_rep="NA")
    table.to_parquet(path.with_suffix(".parquet"))


def benchmark_reader(path):
    """Print the CPU time and peak memory of `read_log` on `path`."""
    roles = ("participant", "day", "slot", "date", "available", "action", "probability")
    transforms = {
        name: ColumnTransform(column=name) for name in (*CONTINUOUS_COLUMNS, *BINARY_COLUMNS)
    }
    start_time = time.process_time()
    log = read_log(path, Columns(**{role: role for role in roles}), SLOT_COUNT, transforms)
    seconds = time.process_time() - start_time
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(
        f"{log.present.sum():>9,} rows, {path.stat().st_size / 1e6:3.0f} MB of {path.suffix:8} "
        f"{seconds:4.2f} s of CPU, peak {peak_megabytes:.0f} MB"
    )


def main():
    # Each step runs in a separate process, so that the peak memory is that of the reader alone.
    match sys.argv[1:]:
        case ["write", path, participant_count]:
            write_log(Path(path), int(participant_count))
        case ["read", path]:
            benchmark_reader(Path(path))
        case ["pandas", path]:
            start_time = time.process_time()
            pd.read_csv(path)
            print(f"pandas.read_csv alone: {time.process_time() - start_time:.2f} s of CPU")
        case _:
            with tempfile.TemporaryDirectory() as directory:
                path = f"{directory}/log"
                for participant_count in ("100", "1000"):
                    for step in (
                        ["write", path, participant_count],
                        ["pandas", f"{path}.csv"],
                        ["read", f"{path}.csv"],
                        ["read", f"{path}.parquet"],
                    ):
                        subprocess.run([sys.executable, __file__, *step], check=True)


if __name__ == "__main__":
    main()

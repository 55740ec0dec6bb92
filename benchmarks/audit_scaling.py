"""Scaling of the audit's time and memory: python benchmarks/audit_scaling.py (about 5 minutes)."""

import tempfile
from pathlib import Path

from synthetic_logs import simulate_log
from timing import measure_command

# (participants, days, resamples): a base case, each dimension times ten, and a very large trial.
SIZES = [(40, 90, 500), (400, 90, 500), (40, 900, 500), (40, 90, 5000), (1000, 365, 40)]

if __name__ == "__main__":
    for participant_count, day_count, resample_count in SIZES:
        with tempfile.TemporaryDirectory() as directory:
            log_path, output_directory = Path(directory, "log.csv"), Path(directory, "out")
            simulate_log(participant_count, day_count).to_csv(log_path, index=False)
            options = "--study", "heartsteps", "--resamples", resample_count
            usage = measure_command("audit", log_path, *options, "--out", output_directory)
        label = f"{participant_count:>5} x {day_count:>3} days x {resample_count:>4} resamples"
        print(f"{label}: {usage}", flush=True)

"""CPU time, memory and size of the audit's report: python benchmarks/report_speed.py.

The audit results are random, because only their shape matters. Each size runs in a new process, so
its time includes importing Matplotlib.
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

lazy from support.synthetic_audits import make_audit_result

# (participants, days)
SIZES = ((91, 90), (1_000, 365))
QUESTIONS = ("overall", "variation", "location", "engagement")


def benchmark_report(participant_count, day_count):
    """Print the resource usage of saving an audit result, and the size of its report."""
    participants = [f"p{index}" for index in range(participant_count)]
    result = make_audit_result(participants, QUESTIONS, day_count, slot_count=5, resamples=500)
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        result.save(directory)
        seconds = time.process_time() - start_time
        page_megabytes = Path(directory, "report.html").stat().st_size / 1e6
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(
        f"{participant_count:>5} participants x {day_count} days: {seconds:.1f} s of CPU for "
        f"tables, figures and page; {page_megabytes:.1f} MB page; "
        f"{peak_megabytes:.0f} MB peak memory"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        benchmark_report(*map(int, sys.argv[1:]))
    else:
        for size in SIZES:
            subprocess.run([sys.executable, __file__, *map(str, size)], check=True)

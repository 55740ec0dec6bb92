"""Timings of `jitaikit state`, including start-up, on graphs of 30 variables with 24 slots."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET_SECONDS = 2.0


def build_graph_text(has_unobserved):
    """Build a graph of 10 contexts, the action, 10 mediators, 8 daily variables and the reward."""
    lines = ["slots = 24", "A [action]", "R [night, reward]", "R_lag1 -> R"]
    for i in range(10):
        lines += [
            f"C{i} [before]  M{i} [after]",
            f"{{C{i}_previous M{i}_previous}} -> C{i}",
            f"{{A C{i} C{(i + 1) % 10} E{i % 8}_lag1 R_lag1}} -> M{i} -> {{R E{i % 8}}}",
        ]
    for i in range(7 if has_unobserved else 8):
        lines += [f"E{i} [night]", f"{{E{i}_lag1 A}} -> E{i} -> R"]
    if has_unobserved:
        lines.append("E7 [night, unobserved]")
    lines += [f"M{i}_earlier -> M{i}" for i in range(3)]
    # If an unobserved E7 depended on earlier days, no finite state would exist.
    return "\n".join(lines).replace("E7}", "}" if has_unobserved else "E7}")


def main():
    max_seconds = 0.0
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "large.graph"
        for name, has_unobserved in (("all observed", False), ("one unobserved", True)):
            path.write_text(build_graph_text(has_unobserved))
            command = [sys.executable, "-m", "jitaikit", "state", str(path), "--json"]
            start_cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            start_time = time.perf_counter()
            states = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            wall_seconds = time.perf_counter() - start_time
            cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu
            print(
                f"{name}: {wall_seconds:.2f} s, {cpu_seconds:.2f} s of CPU; "
                f"{len(states['24'])} members at slot 24"
            )
            max_seconds = max(max_seconds, wall_seconds)
    print(f"Target: under {TARGET_SECONDS} s.")
    sys.exit(max_seconds >= TARGET_SECONDS)


if __name__ == "__main__":
    main()

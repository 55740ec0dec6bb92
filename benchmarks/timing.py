"""Wall time, CPU time and peak memory of a jitaikit command, including its worker processes."""

import compileall
import contextlib
import resource
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
import tomli_w

# Precompile bytecode as pip does. An editable install may otherwise compile at every start.
compileall.compile_dir(find_spec("jitaikit").submodule_search_locations[0], quiet=1)


class ResourceUsage(NamedTuple):
    """The resource usage of a command. `peak_megabytes` is the peak total RSS of its processes."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float

    def __str__(self):
        return "{:6.2f} s wall, {:6.2f} s CPU, {:5.0f} MB".format(*self)


def _get_children_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_command(*arguments, env=None):
    """Run ``python -m jitaikit`` with `arguments`, and return its `ResourceUsage`."""
    start_time, start_cpu, peak_bytes = time.perf_counter(), _get_children_cpu_seconds(), 0
    command = [sys.executable, "-m", "jitaikit", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=env) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(process.pid)
                process_tree = [parent, *parent.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(node.memory_info().rss for node in process_tree))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
    if process.returncode:
        raise SystemExit(f"{command} failed with exit status {process.returncode}.")
    wall_seconds = time.perf_counter() - start_time
    return ResourceUsage(wall_seconds, _get_children_cpu_seconds() - start_cpu, peak_bytes / 1e6)


def measure_command_on_log(command_name, log, study):
    """Write the data frame `log` and the dict `study` to files, and measure a command on them."""
    with tempfile.TemporaryDirectory() as directory:
        log_path, study_path = Path(directory, "log.csv"), Path(directory, "study.toml")
        log.to_csv(log_path, index=False)
        study_path.write_text(tomli_w.dumps(study))
        options = "--study", study_path, "--out", Path(directory, "out")
        return measure_command(command_name, log_path, *options)

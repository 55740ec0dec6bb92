import os
import sys
from pathlib import Path

import pytest

from jitaikit.cli import main
lazy from jitaikit.parallel.pool import WorkerPool

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared_directory():
    """Reference results and public data, whose licences prevent shipping them."""
    if not (SHARED_DIRECTORY / "golden").is_dir():
        pytest.skip("needs the reference data in ../shared, which may not be redistributed")
    return SHARED_DIRECTORY


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run the command line in this process, and return the exit status and all output."""
    # These runs finish before a worker has started. Tests in a subprocess still start one.
    monkeypatch.setattr(WorkerPool, "preload_worker", lambda *_: None)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["jitaikit", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        return exit_info.value.code, captured.out + captured.err

    return run_command


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Report a skipped test as a failure in CI, which installs every prerequisite."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr[-1]}"
    return report


pytest_make_collect_report = pytest_runtest_makereport

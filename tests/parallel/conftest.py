import time

import pytest


@pytest.fixture(scope="session")
def wait_until():
    """Poll `condition` until it is true, and fail after `timeout` seconds."""

    def poll_condition(condition, timeout=60):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return poll_condition


@pytest.fixture
def get_squares():
    """Extract the "square" entries of task results as integers."""
    return lambda results: [int(result["square"]) for result in results]

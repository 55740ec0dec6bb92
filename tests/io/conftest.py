import numpy as np
import pandas as pd
import pytest

from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.io.column_settings import Columns
from jitaikit.io.logs.reader import read_log


@pytest.fixture
def frame():
    """Two participants, two days, two slots. The second enters three days after the first."""
    return pd.DataFrame(
        {
            "id": ["002"] * 4 + ["010"] * 4,
            "day": [1, 1, 2, 2] * 2,
            "slot": [1, 2] * 4,
            "when": pd.to_datetime("2024-01-12 08:30")
            + pd.to_timedelta([0, 10, 24, 34, 72, 82, 96, 106], "h"),
            "avail": [1, 1, 0, 1, 1, 1, 1, 1],
            "send": [1, 0, 0, 1, 0, 0, 1, 1],
            "prob": [0.25, 0.5, 0, 0.75, 0.25, 0.5, 0.625, 0.125],
            "steps": [1200, 35.5, 0, np.nan, 7, 2500, 80, 9],
        }
    )


@pytest.fixture
def read_example_log():
    """Read a log with the columns of `frame`. A setting of None removes that column's role."""

    def read_source(source, transforms=None, days=None, **overrides):
        defaults = {
            "participant": "id",
            "action": "send",
            "available": "avail",
            "probability": "prob",
            "day": "day",
            "slot": "slot",
            "date": "when",
        }
        transforms = transforms or {"y": ColumnTransform(column="steps")}
        return read_log(source, Columns(**defaults | overrides), 2, transforms, days)

    return read_source


@pytest.fixture
def simulate_frame():
    """Simulate a log of 30 days, with decisions at 08:00 and 20:00."""

    def build_frame(seed=0, participant_count=10):
        rng = np.random.default_rng(seed)
        levels = [range(participant_count), range(1, 31), (1, 2)]
        keys = pd.MultiIndex.from_product(levels, names=["id", "day", "slot"]).to_frame(index=False)
        hours = 24 * keys.day + 12 * keys.slot - 4
        available = rng.random(len(keys)) < 0.8
        return keys.assign(
            time=pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"),
            avail=available * 1,
            action=1 * available * (rng.random(len(keys)) < 0.5),
            y=rng.gamma(2, 300, len(keys)).round(),
        )

    return build_frame


@pytest.fixture
def read_simulated_log():
    """Read a frame from `simulate_frame`. The default time columns are `day` and `slot`."""

    def read_frame(frame, days=None, **settings):
        if not settings.keys() & {"timestamp", "counter", "date"}:
            settings |= {"day": "day", "slot": "slot"}
        columns = Columns(participant="id", action="action", **{"available": "avail", **settings})
        return read_log(frame, columns, 2, {"y": ColumnTransform(column="y")}, days, "y")

    return read_frame

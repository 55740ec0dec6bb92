import tomllib

import pandas as pd
import pytest

import jitaikit
from jitaikit.errors import InputError
from jitaikit.io.logs.reader import compute_log_hash

TIMEZONE = "America/Los_Angeles"
SLOT_STARTS = ["04:00", "14:00"]


@pytest.mark.parametrize("slot_settings", [{"slot": "slot"}, {"slot_starts": SLOT_STARTS}, {}])
@pytest.mark.parametrize("time_format", ["unix", "text", "datetime"])
def test_utc_timestamps_require_timezone(
    time_format, slot_settings, simulate_frame, read_simulated_log
):
    frame = simulate_frame()
    utc_times = frame.time.dt.tz_localize(TIMEZONE).dt.tz_convert("UTC")
    times = {
        "unix": utc_times.map(pd.Timestamp.timestamp),
        "text": utc_times.astype(str),
        "datetime": utc_times,
    }
    utc_frame = frame.assign(time=times[time_format])
    with pytest.raises(InputError, match="`timezone`"):
        read_simulated_log(utc_frame, timestamp="time", **slot_settings)
    expected = compute_log_hash(read_simulated_log(frame, timestamp="time", **slot_settings))
    actual = read_simulated_log(utc_frame, timestamp="time", timezone=TIMEZONE, **slot_settings)
    assert compute_log_hash(actual) == expected
    greenwich_frame = frame.assign(time=frame.time.dt.tz_localize("UTC"))
    actual = read_simulated_log(greenwich_frame, timestamp="time", **slot_settings)
    assert compute_log_hash(actual) == expected


def test_sas_seconds_are_not_parsed_as_unix_time(simulate_frame, read_simulated_log):
    frame = simulate_frame()
    recent_times = frame.time - frame.time.min() + pd.Timestamp.now().normalize()
    sas_frame = frame.assign(time=(recent_times - pd.Timestamp("1960-01-01")).dt.total_seconds())
    with pytest.raises(InputError, match=r"column 'time'.*1960"):
        read_simulated_log(sas_frame, timestamp="time", slot="slot", timezone="UTC")


def test_single_slot_after_midnight_is_reported_as_wrong_date(simulate_frame, read_simulated_log):
    frame = simulate_frame().drop(3)
    frame.loc[1, "time"] += pd.Timedelta(hours=5)
    with pytest.raises(InputError, match=r"wrong date, row 2: 'time'.*`slot_starts`"):
        read_simulated_log(frame, timestamp="time", slot="slot")


@pytest.mark.parametrize("late_start_count", [1, 10])
def test_counter_starting_in_second_slot_is_rejected_and_not_drafted(
    late_start_count, simulate_frame, read_simulated_log
):
    frame = simulate_frame().query(f"not (id < {late_start_count} and day == 1 and slot == 1)")
    frame = frame.assign(decision_index=frame.groupby("id").cumcount())
    with pytest.raises(InputError, match=r"'decision_index'.*`timestamp`.*`slot_starts`"):
        read_simulated_log(frame, counter="decision_index", date="time")
    draft = jitaikit.init(frame.drop(columns=["day", "slot"]))
    draft_columns = tomllib.loads(draft.text)["columns"]
    actual = read_simulated_log(
        frame, **{name: draft_columns[name] for name in ("timestamp", "slot_starts")}
    )
    assert (actual.present == read_simulated_log(frame).present).all()


def test_slot_labels_are_validated_and_drafted_in_time_order(simulate_frame, read_simulated_log):
    frame = simulate_frame().sort_values("slot", ascending=False).rename(columns={"time": "date"})
    frame["slot"] = frame.slot.map({1: "morning", 2: "evening"})
    with pytest.raises(InputError, match=r"column 'date'.*order.*`slot_labels`"):
        read_simulated_log(
            frame, day="day", slot="slot", date="date", slot_labels=["evening", "morning"]
        )
    assert 'slot_labels = ["morning", "evening"]' in jitaikit.init(frame).text


def test_daily_decision_near_utc_midnight_requires_timezone(simulate_frame, read_simulated_log):
    frame = simulate_frame().query("slot == 2")
    local_times = frame.time + pd.Timedelta(days=60, hours=-1)
    frame["time"] = local_times.dt.tz_localize("America/New_York").dt.tz_convert("UTC")
    with pytest.raises(InputError, match="`timezone`"):
        read_simulated_log(frame, timestamp="time", slot="slot")


@pytest.mark.parametrize("year_offset", [-1, 1])
def test_read_log_rejects_outlying_year(year_offset, simulate_frame, read_simulated_log):
    frame = simulate_frame()
    frame.loc[[5, 300], "time"] += pd.DateOffset(years=year_offset)
    with pytest.raises(InputError, match="rows 6, 301"):
        read_simulated_log(frame, timestamp="time", slot="slot")

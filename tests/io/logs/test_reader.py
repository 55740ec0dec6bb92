import datetime
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.io.column_settings import Columns
from jitaikit.io.logs.reader import compute_log_hash, read_log
from jitaikit.io.logs.writer import build_log_table
from jitaikit.io.outputs import write_table

NO_TIME_COLUMNS = {"day": None, "slot": None, "date": None}


def replace_cells(frame, row_index, **cells):
    frame = frame.astype(dict.fromkeys(cells, object))
    for column, cell in cells.items():
        frame.loc[row_index, column] = cell
    return frame


def test_read_log_distinguishes_unavailable_missing_absent_and_out_of_study(
    frame, read_example_log
):
    log = read_example_log(frame.drop([1, 6, 7]))
    assert log.day_counts.tolist() == [2, 1]
    assert (log.entry_days.tolist(), log.first_date) == ([0, 3], datetime.date(2024, 1, 12))
    assert_array_equal(log.present[..., 0], [[1, 0], [1, 1]])
    assert_array_equal(log.available[..., 0], [[1, 0], [0, 1]])
    assert_array_equal(log.action[..., 0], [[1, 0], [0, 1]])
    assert_array_equal(log.values["y"][..., 0], [[1200, np.nan], [0, np.nan]])
    assert_array_equal(log.probability[..., 1], [[0.25, 0.5], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("columns", "settings"),
    [
        ({"t": [0, 1, 2, 3] * 2}, {"counter": "t", "date": "when"}),
        ({"t": [1, 2, 3, 4] * 2}, {"counter": "t", "date": "when"}),
        ({"t": [5, 6, 7, 8] * 2}, {"counter": "t", "date": "when", "first_counter": 5}),
        ({"d": [0, 0, 1, 1] * 2, "k": [0, 1] * 4}, {"day": "d", "slot": "k", "date": "when"}),
        ({"k": ["pre", "POST"] * 4}, {"date": "when", "slot": "k", "slot_labels": ["pre", "post"]}),
        ({}, {"day": "when", "slot": "slot"}),
        ({}, {"timestamp": "when"}),
        ({}, {"timestamp": "when", "slot": "slot"}),
        ({}, {"timestamp": "when", "slot_starts": ["04:00", "16:00"]}),
    ],
)
def test_log_is_invariant_to_time_columns_and_row_order(columns, settings, frame, read_example_log):
    shuffled_frame = frame.assign(**columns).sample(frac=1, random_state=0)
    log = read_example_log(shuffled_frame, **NO_TIME_COLUMNS | settings)
    assert compute_log_hash(log) == compute_log_hash(read_example_log(frame))


def test_decision_after_midnight_is_assigned_to_previous_day(frame, read_example_log):
    late_frame = replace_cells(frame, 1, when=pd.Timestamp("2024-01-13 00:40"))
    timestamp_log = read_example_log(
        late_frame, **NO_TIME_COLUMNS, timestamp="when", slot_starts=["04:00", "16:00"]
    )
    assert (
        compute_log_hash(timestamp_log)
        == compute_log_hash(read_example_log(late_frame))
        == compute_log_hash(read_example_log(frame))
    )
    with pytest.raises(InputError, match="`slot_starts`"):
        read_example_log(late_frame, **NO_TIME_COLUMNS, timestamp="when")


def test_calendar_day_column_requires_date_setting(frame, read_example_log):
    frame["day"] = [1, 1, 2, 2, 4, 4, 5, 5]
    with pytest.raises(InputError, match=r"'day'.*`date`"):
        read_example_log(frame, days=2, date=None)
    log = read_example_log(frame, days=2, day=None, date="day")
    assert log.entry_days.tolist() == [0, 3]
    assert log.day_counts.tolist() == [2, 2]
    assert log.first_date is None


def test_read_log_rejects_ambiguous_counter_origin(frame, read_example_log):
    with pytest.raises(InputError, match="`first_counter`"):
        read_example_log(frame.assign(t=[2, 3, 4, 5] * 2), **NO_TIME_COLUMNS, counter="t")
    mixed_origin_frame = frame.assign(id=list("aaabbccc"), t=[0, 2, 3, 1, 2, 1, 2, 3])
    with pytest.raises(InputError, match=r"\b1 participants.* at 0, 2 at 1.*`first_counter`"):
        read_example_log(mixed_origin_frame, **NO_TIME_COLUMNS, counter="t")


def test_probability_may_be_of_action_taken_constant_or_absent(frame, read_example_log):
    action_taken_frame = frame.assign(prob=np.where(frame.send, frame.prob, 1 - frame.prob))
    log = read_example_log(action_taken_frame, probability_of="action taken")
    assert compute_log_hash(log) == compute_log_hash(read_example_log(frame))
    assert_array_equal(
        read_example_log(frame, probability=0.6).probability[..., 0], [[0.6, 0.6], [0, 0.6]]
    )
    assert read_example_log(frame.drop(columns="prob")).probability is None
    assert read_example_log(frame.assign(prob="")).probability is None


def test_availability_column_is_optional_but_must_exist_if_named(frame, read_example_log):
    assert read_example_log(frame, available=None).available.all()
    with pytest.raises(InputError, match=r"'availb'.*mean 'avail'"):
        read_example_log(frame, available="availb")


def test_unavailable_row_requires_no_action_or_probability(frame, read_example_log):
    log = read_example_log(replace_cells(frame, 2, send=None, prob=None))
    assert log.present.all() and log.action[1, 0, 0] == 0 and not log.excluded_row_counts


@pytest.mark.parametrize(
    ("error_kind", "cells"),
    [
        ("treated while unavailable", {"avail": 0}),
        ("other action", {"send": 2}),
        ("other action", {"send": "call"}),
        ("non-finite", {"steps": np.inf}),
        ("non-finite", {"steps": -5}),
        ("non-finite", {"prob": "-Inf"}),
        ("missing action", {"send": "NA"}),
        ("missing availability", {"avail": None}),
        ("missing probability", {"prob": "."}),
        ("impossible probability", {"prob": 62.5}),
        ("impossible probability", {"prob": 0}),
        ("wrong date", {"when": pd.Timestamp("2024-02-01 20:00")}),
        ("after the last day", {"day": 3}),
    ],
)
def test_read_log_rejects_invalid_row_unless_excluded(error_kind, cells, frame, read_example_log):
    transforms = {"y": ColumnTransform(column="steps", maximum=100, log_offset=0.5)}
    invalid_frame = replace_cells(frame, 3, **cells)
    with pytest.raises(InputError, match=f"{error_kind}, row 4: ") as error_info:
        read_example_log(invalid_frame, transforms, days=2)
    assert f'exclude = ["{error_kind}"]' in str(error_info.value)
    log = read_example_log(invalid_frame, transforms, days=2, exclude=[error_kind])
    assert log.excluded_row_counts == {error_kind: 1}
    assert compute_log_hash(log) == compute_log_hash(read_example_log(frame.drop(3), transforms))


def test_excluding_duplicates_keeps_one_identical_row_and_no_conflicting_row(
    frame, read_example_log
):
    duplicated_frame = pd.concat([frame, frame[3:4], frame[5:6].assign(steps=1)])
    with pytest.raises(InputError, match="duplicate, rows 4, 6, 9, 10"):
        read_example_log(duplicated_frame)
    for ordered_frame in (duplicated_frame, duplicated_frame[::-1]):
        log = read_example_log(ordered_frame, exclude=["duplicate"])
        assert log.excluded_row_counts == {"duplicate": 3}
        assert compute_log_hash(log) == compute_log_hash(read_example_log(frame.drop(5)))


@pytest.mark.parametrize(
    ("cells", "pattern"),
    [
        ({"id": "NA"}, "'NA'.*participant's id"),
        ({"id": "2"}, "'2'.*row 1"),
        ({"day": 1.5}, "'1.5'.*whole number"),
        ({"day": None}, "empty cell"),
        ({"slot": 3}, "'3'.*slots 1 to 2"),
        ({"slot": 0}, "'0'.*slots 1 to 2"),
        ({"avail": 2}, "'2'.*1 or 0"),
        ({"day": 10**12}, "limit"),
    ],
)
def test_read_log_reports_row_of_invalid_cell(cells, pattern, frame, read_example_log):
    with pytest.raises(InputError, match=f"row 4.*({pattern})"):
        read_example_log(replace_cells(frame, 3, **cells), date=None)


def test_column_transform_steps_are_applied_in_order(frame, read_example_log):
    frame["place"] = ["Home", "gym", None, "work"] * 2
    transforms = {
        "y": ColumnTransform(
            column="steps", if_missing=3, minimum=1, maximum=99, log_offset=1, centre=2, scale=4
        ),
        "z": ColumnTransform(column="place", equals=["home", "work"]),
        "absent": ColumnTransform(column="absent", optional=True),
    }
    log = read_example_log(frame, transforms)
    assert set(log.values) == {"y", "z"}
    assert_allclose(log.values["y"][..., 0], (np.log([[100, 36.5], [2, 4]]) - 2) / 4)
    assert_array_equal(log.values["z"][..., 0], [[1, 0], [np.nan, 1]])
    with pytest.raises(InputError, match=r"'house'.*'gym'.*`equals`"):
        read_example_log(frame, {"z": ColumnTransform(column="place", equals=["house"])})


def test_reward_delay_is_read_from_timestamps_or_day_counts(frame, read_example_log):
    frame["at"] = frame.when + pd.Timedelta(hours=6)
    for column in ("at", "lag"):
        log = read_example_log(frame.assign(lag=[0, 1] * 4), reward_arrives=column)
        assert_array_equal(log.values["reward_delay"][..., 1], [[0, 1], [0, 1]])
    with pytest.raises(InputError, match=r"column 'at'.*arrive before"):
        read_example_log(frame.assign(at="2024-01-13"), reward_arrives="at")


def test_read_log_rejects_sparse_log_above_decision_point_limit():
    rows = pd.DataFrame({"id": range(300), "t": [0] * 299 + [200_000], "a": 1})
    with pytest.raises(InputError, match="50,000,000"):
        read_log(rows, Columns(participant="id", action="a", counter="t"), 288, {}, 700)


@pytest.mark.parametrize("first_date", [None, datetime.date(2024, 2, 27)])
def test_log_round_trips_through_csv(first_date, tmp_path):
    rng, shape = np.random.default_rng(1), (6, 3, 5)
    present = rng.random(shape) < 0.8
    present[[0, -1], 0] = True
    available = present & (rng.random(shape) < 0.8)

    def mask_absent_values(values):
        return np.where(present, values, np.nan)

    log = TrialLog(
        ("'=x", "-1", "007", "=1+1", 'a,"b"'),
        np.full(5, 6),
        present,
        available,
        action=1.0 * (available & (rng.random(shape) < 0.5)),
        probability=mask_absent_values(rng.random(shape)),
        values={
            "@y": mask_absent_values(rng.normal(size=shape) * 10.0 ** rng.integers(-9, 9, shape))
        },
        entry_days=np.array([3, 0, 1, 9, 2]),
        first_date=first_date,
    )
    write_table(build_log_table(log), path := tmp_path / "log.csv")
    names = ("participant", "day", "slot", "date", "available", "action", "probability")
    actual = read_log(
        path, Columns(**{name: name for name in names}), 3, {"@y": ColumnTransform(column="@y")}
    )
    assert actual.participants == log.participants
    assert_array_equal(actual.values["@y"], log.values["@y"])
    assert (
        compute_log_hash(actual)
        == compute_log_hash(log)
        != compute_log_hash(replace(log, action=1 - log.action))
    )


def test_read_log_reads_oralytics_pilot(shared_directory):
    columns = Columns(
        participant="user_id", action="action", counter="user_decision_t", date="decision_time"
    )
    log = read_log(
        shared_directory / "data/oralytics-pilot/oralytics_pilot_data.csv",
        columns,
        2,
        {"evening": ColumnTransform(column="state_tod")},
    )
    assert (log.present.sum(), log.first_date) == (707, datetime.date(2023, 3, 10))
    assert set(log.entry_days) == {0, 1, 2, 8}
    assert not log.present[24, :, log.participants.index("p3")].any()
    assert_array_equal(log.values["evening"][log.present], np.nonzero(log.present)[1])


def test_read_log_rejects_number_with_underscore(frame, read_example_log):
    with pytest.raises(InputError, match=r"'2024_01'.*`missing`"):
        read_example_log(frame.assign(steps=["2024_01"] + ["1.5"] * 7))


def test_policy_versions_are_compared_as_labels(frame, read_example_log):
    def read_policy_codes(versions):
        log = read_example_log(frame.assign(version=np.repeat(versions, 2)), policy="version")
        return pd.factorize(log.incidents["policy"][:, 0].T.ravel())[0].tolist()

    assert read_policy_codes(["1.1", "1.9", "1.10", "NA"]) == [0, 1, 2, -1]
    assert read_policy_codes([str(10**18 + n) for n in range(4)]) == [0, 1, 2, 3]
    assert read_policy_codes(["7", "7.0", "v8", "V8"]) == [0, 0, 1, 1]


def test_error_does_not_suggest_excluding_majority_of_rows(simulate_frame, read_simulated_log):
    with pytest.raises(InputError, match="100%") as error_info:
        read_simulated_log(simulate_frame().assign(slot=1))
    assert "exclude" not in str(error_info.value)


@pytest.mark.parametrize("day", [99, 3000, 20240131])
def test_outlying_day_is_reported_as_after_last_day(day, simulate_frame, read_simulated_log):
    frame = simulate_frame()
    frame.loc[5, "day"] = day
    with pytest.raises(InputError, match="after the last day, row 6"):
        read_simulated_log(frame)
    assert read_simulated_log(frame, exclude=["after the last day"]).day_count == 30
    assert day > 3660 or read_simulated_log(frame, days=day).day_count == day

import re
import tomllib

import numpy as np
import pandas as pd
import pytest

import jitaikit
from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.errors import InputError
from jitaikit.io.logs.reader import compute_log_hash
from jitaikit.study.study import read_study
from jitaikit.trial.trial import read_study_log


def draft_settings(source):
    return tomllib.loads(jitaikit.init(source).text)


def test_oralytics_draft_reads_log_after_outcome_is_set(shared_directory):
    path = shared_directory / "data/oralytics-pilot/oralytics_pilot_data.csv"
    settings = draft_settings(path)
    assert settings["outcome"] == {}
    log = read_study_log(path, read_study(settings | {"outcome": {"column": "quality"}}))
    assert (log.present.sum(), log.slot_count, log.entry_days.max()) == (707, 2, 8)
    assert np.nanmax(log.probability) == pytest.approx(0.7572, abs=1e-4)


def test_heartsteps_draft_reports_invalid_rows_without_excluding_them(shared_directory):
    path = shared_directory / "data/heartsteps-v1/heartsteps_v1_decisions.csv"
    text = jitaikit.init(path).text
    assert "59.3%" in text and "treated while unavailable, rows" in text
    settings = tomllib.loads(text)
    assert not {"exclude", "probability"} & set(settings["columns"])
    settings["columns"] |= {"probability": 0.6, "exclude": ["treated while unavailable"]}
    log = read_study_log(
        path, read_study(settings | {"outcome": {"column": "step_count_in_window"}})
    )
    assert (len(log.participants), log.slot_count, log.available.sum()) == (37, 5, 6333)
    assert log.excluded_row_counts == {"treated while unavailable": 3}


@pytest.mark.parametrize("dropped_columns", [[], ["day"], ["day", "slot"]])
def test_init_infers_time_columns(dropped_columns, frame, read_example_log):
    source = frame.rename(columns={"when": "Timestamp", "steps": "reward"})
    source = source.drop(columns=dropped_columns)
    actual = read_study_log(source, read_study(draft_settings(source)))
    expected = read_example_log(frame, {"outcome": ColumnTransform(column="steps")})
    assert compute_log_hash(actual) == compute_log_hash(expected)


def test_init_infers_probability_of():
    rng = np.random.default_rng(0)
    probability = rng.uniform(0.1, 0.9, 2000)
    frame = pd.DataFrame({"id": 1, "t": range(2000), "action": rng.random(2000) < probability})
    for logged_probability, expected in (
        (probability, "treating"),
        (np.where(frame.action, probability, 1 - probability), "action taken"),
    ):
        settings = draft_settings(frame.assign(prob=logged_probability))
        assert settings["columns"]["probability_of"] == expected


def test_commented_settings_in_draft_are_valid(frame):
    text = jitaikit.init(frame.rename(columns={"steps": "reward"}).assign(indoors=1)).text
    lines = [line[2:] if re.match(r"# (\[|\w+ = )", line) else line for line in text.splitlines()]
    study = read_study(tomllib.loads("\n".join(lines)))
    assert study.algorithm is not None and "indoors" in study.features


def test_unrecognised_table_gives_valid_draft_without_participant_or_features():
    frame = pd.DataFrame({'x"\n[audit]': ["a\nb = 1", "\x00"], "": 1, "time": "soon", "e": np.nan})
    settings = draft_settings(frame)
    assert settings["features"] == {} and "participant" not in settings["columns"]


def test_init_command_prints_or_writes_draft_and_never_overwrites_log(run_cli, frame, tmp_path):
    frame.to_csv(log_path := tmp_path / "log.csv")
    status, output = run_cli("init", log_path)
    assert status == 0 and "8 decisions of 2 participants" in output
    assert run_cli("init", log_path, "--out", study_path := tmp_path / "study.toml")[0] == 0
    assert study_path.read_text() == output
    assert run_cli("init", log_path, "--out", study_path)[0] == 2
    assert f"input {log_path}" in run_cli("init", log_path, "--out", log_path, "--overwrite")[1]


def test_init_never_uses_data_row_as_header(tmp_path):
    rows = "".join(f"P1,{day},yes,10,Jane Doe,jane@x.org,felt low,none\n" for day in (1, 2, 3))
    (path := tmp_path / "log.csv").write_text(
        "id,day,avail,30min,1_name,2_email,3_note,4_q\n" + rows
    )
    assert "jane" not in jitaikit.init(path).text.lower()
    path.write_text(rows)
    with pytest.raises(InputError, match="no header"):
        jitaikit.init(path)


def test_init_infers_prefixed_columns_and_daily_counter(simulate_frame):
    names = {"slot": "decision.time", "avail": "MRT_avails", "action": "MRT_action"}
    frame = simulate_frame().drop(columns="time").rename(columns=names)
    for probability_column in "MRT_probs", "action1prob":
        text = jitaikit.init(
            frame.assign(**{probability_column: 0.5, "time_var1": frame.day / 30})
        ).text
        assert tomllib.loads(text)["columns"] == {
            "participant": "id",
            "day": "day",
            "slot": "decision.time",
            "available": "MRT_avails",
            "action": "MRT_action",
            "probability": probability_column,
            "probability_of": "treating",
        }
        assert "600 decisions of 10 participants" in text


def test_draft_contains_no_personal_data(simulate_frame):
    frame = simulate_frame()
    frame = frame.assign(
        email="nurse@example.org",
        name=frame.id.map("Name{}".format),
        prompt=frame.action.map({0: "", 1: "Call Ann on the ward"}),
        postcode=48104,
        place=frame.slot.map({1: "home", 2: "work"}),
        date=frame.time.astype(str).mask(frame.index == 3, "ask Ann"),
    )
    text = jitaikit.init(frame.drop(columns=["action", "time"])).text
    text += jitaikit.init(frame.drop(columns="time")).text
    assert "'home'" in text
    assert not any(value in text for value in ("example.org", "Name1", "Name0", "Ann", "48104"))

import json
from pathlib import Path

import pandas as pd
import pytest

from jitaikit.errors import InputError
from jitaikit.io.outputs import (
    check_output_path,
    open_output_directory,
    open_output_file,
    write_table,
)


def write_result(output_directory, file_names, text="new", overwrite=False, **options):
    with open_output_directory(output_directory, overwrite, **options) as directory:
        for name in file_names:
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(text)


def read_directory(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_text() if path.is_file() else None
        for path in directory.rglob("*")
        if path.name != "run.json"
    }


def test_overwrite_replaces_only_files_of_previous_result(tmp_path):
    (tmp_path / "log.csv").write_text("user data")
    write_result(tmp_path, ["a.csv", "figures/old.png"], "old")
    with pytest.raises(InputError, match="--overwrite"):
        write_result(tmp_path, ["a.csv"])
    write_result(tmp_path, ["a.csv", "b.csv"], overwrite=True)
    assert read_directory(tmp_path) == {"log.csv": "user data", "a.csv": "new", "b.csv": "new"}


@pytest.mark.parametrize("name", ["a.csv", "run.json", "figures"])
def test_overwrite_rejects_path_outside_previous_result(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=rf"{name}\S* conflicts"):
        write_result(tmp_path, ["a.csv", "figures/b.png"], overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_overwrite_rejects_input_file_in_previous_result(tmp_path):
    write_result(tmp_path, ["log.csv"], "old")
    with pytest.raises(InputError, match=r"input .*log\.csv"):
        write_result(
            tmp_path, ["a.csv"], overwrite=True, inputs=[tmp_path / "log.csv", pd.DataFrame()]
        )
    assert read_directory(tmp_path) == {"log.csv": "old"}


def test_overwrite_ignores_recorded_paths_outside_output_directory(tmp_path):
    (user_file := tmp_path / "user.csv").write_text("user data")
    write_result(output_directory := tmp_path / "out", [])
    record = {"format_version": 1, "files": ["../user.csv", str(user_file)]}
    (output_directory / "run.json").write_text(json.dumps(record))
    write_result(output_directory, [], overwrite=True)
    assert user_file.read_text() == "user data"


@pytest.mark.parametrize("open_output", [open_output_directory, open_output_file])
def test_disk_full_error_leaves_no_partial_output(open_output, tmp_path):
    with pytest.raises(InputError, match="No space"), open_output(tmp_path / "out", False) as path:
        (path / "a" if path.is_dir() else path).write_text("partial")
        raise OSError(28, "No space left on device")
    assert read_directory(tmp_path) == {}


@pytest.mark.parametrize("interrupt_index", range(6))
def test_interrupted_overwrite_restores_previous_result(interrupt_index, tmp_path, monkeypatch):
    write_result(tmp_path, ["a", "b"], "old")
    expected_record = (tmp_path / "run.json").read_text()
    original_rename, call_indices = Path.rename, iter(range(99))

    def rename_and_interrupt(source, target):
        original_rename(source, target)
        if next(call_indices) == interrupt_index:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_result(tmp_path, ["b", "c"], overwrite=True)
    assert read_directory(tmp_path) == {"a": "old", "b": "old"}
    assert (tmp_path / "run.json").read_text() == expected_record


def test_check_output_path_rejects_wrong_type_or_file_as_parent(tmp_path):
    (file := tmp_path / "file").touch()
    for output_path, is_directory, pattern in (
        (file, True, "is a file"),
        (tmp_path, False, "is a directory"),
        (file / "out", True, "cannot be written"),
    ):
        with pytest.raises(InputError, match=pattern):
            check_output_path(output_path, True, is_directory=is_directory)


def test_write_table_escapes_formulas(tmp_path):
    table = pd.DataFrame({"=id": ["=1+1", "@a", "-2", "+b", None], "x": [-1.5, 0, 1, 2, 3]})
    write_table(table.astype({"=id": "category"}), tmp_path / "t.csv")
    actual = (tmp_path / "t.csv").read_text()
    assert actual == "'=id,x\n'=1+1,-1.5\n'@a,0.0\n-2,1.0\n'+b,2.0\n,3.0\n"

import sys
from types import ModuleType

import numpy as np
import pytest

from jitaikit.parallel.checkpoints import _read_user_modules
from jitaikit.parallel.execution import Execution, run_tasks


@pytest.mark.parametrize("directory_name", ["env", "env_study"])
def test_user_module_beside_virtual_environment_is_hashed(directory_name, tmp_path, monkeypatch):
    path = tmp_path / directory_name / "helper.py"
    path.parent.mkdir()
    path.write_bytes(b"RATE = 0.3")
    module = ModuleType("helper")
    module.__file__ = str(path)
    monkeypatch.setitem(sys.modules, "helper", module)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "env"))
    assert b"RATE = 0.3" in _read_user_modules()


def test_checkpoints_are_reused_only_if_intact_and_for_same_function(
    tmp_path, monkeypatch, capsys, get_squares
):
    def run_with_offsets(offsets):
        def run_task(task):
            print(task, end="")
            return {"square": offsets[0] + task**2, "file": np.arange(2)}

        results = run_tasks(run_task, range(3), Execution(1, checkpoints=tmp_path / "saved"), "")
        return get_squares(results), capsys.readouterr().out

    assert run_with_offsets(np.zeros(2)) == ([0, 1, 4], "012")
    assert not (tmp_path / "saved").exists()
    monkeypatch.setattr("jitaikit.parallel.execution.CHECKPOINT_AFTER_SECONDS", 0)
    run_with_offsets(np.zeros(2))
    assert run_with_offsets(np.zeros(2)) == ([0, 1, 4], "")
    checkpoint_path = next((tmp_path / "saved").iterdir())
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:-40])
    squares, output = run_with_offsets(np.zeros(2))
    assert squares == [0, 1, 4] and len(output) == 1
    assert run_with_offsets(np.ones(2)) == ([1, 2, 5], "012")


def test_editing_user_module_invalidates_checkpoints(tmp_path, monkeypatch, get_squares):
    monkeypatch.setattr("jitaikit.parallel.execution.CHECKPOINT_AFTER_SECONDS", 0)
    monkeypatch.syspath_prepend(tmp_path)
    for expected in (1, 22):
        (tmp_path / "user_tasks.py").write_text(
            f"def run_task(task): return {{'square': {expected}}}"
        )
        run_task = __import__("user_tasks").run_task
        results = run_tasks(run_task, [0], Execution(1, checkpoints=tmp_path), "")
        assert get_squares(results) == [expected]
        del sys.modules["user_tasks"]


def test_editing_transitive_import_invalidates_checkpoints(tmp_path, monkeypatch, get_squares):
    monkeypatch.setattr("jitaikit.parallel.execution.CHECKPOINT_AFTER_SECONDS", 0)
    monkeypatch.syspath_prepend(tmp_path)
    source = "import helper\ndef run_task(task): return {'square': helper.VALUE}"
    (tmp_path / "uses_helper.py").write_text(source)
    for expected in (1, 22):
        (tmp_path / "helper.py").write_text(f"VALUE = {expected}")
        run_task = __import__("uses_helper").run_task
        results = run_tasks(run_task, [0], Execution(1, checkpoints=tmp_path), "")
        assert get_squares(results) == [expected]
        del sys.modules["uses_helper"], sys.modules["helper"]

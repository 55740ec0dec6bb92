import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jitaikit

KERNEL_SCRIPT = """
from jitaikit.kernels.jit import compile_kernel

@compile_kernel
def double_value(x):
    return 2 * x

print(double_value(21), sum(double_value.stats.cache_hits.values()))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="relies on POSIX ownership")
def test_kernel_cache_falls_back_to_private_temporary_directory(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL_SCRIPT)
    # A regular file at a cache directory's path makes it unwritable, even for the superuser.
    (blocked_path := tmp_path / "__pycache__").touch()
    overrides = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked_path))

    def run_script():
        environment = {**os.environ, **overrides, "TMPDIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, tmp_path / "kernel.py"], env=environment)

    assert [run_script(), run_script()] == [b"42 0\n", b"42 1\n"]
    # A cache that other users can write to must not be loaded.
    (tmp_path / f"jitaikit-{os.getuid()}").chmod(0o777)
    assert run_script() == b"42 0\n"


def test_kernel_cache_is_invalidated_when_callee_changes(tmp_path):
    package_directory = Path(jitaikit.__file__).parent
    shutil.copytree(
        package_directory, tmp_path / "jitaikit", ignore=shutil.ignore_patterns("__pycache__")
    )
    header = "from jitaikit.kernels.jit import compile_kernel\n"
    caller_source = (
        "from jitaikit.kernels.inner import inner\n@compile_kernel\ndef outer(): return inner()"
    )
    (tmp_path / "jitaikit/kernels/outer.py").write_text(header + caller_source)
    script = "from jitaikit.kernels.outer import outer; print(outer())"
    for expected in 1, 22:
        callee_source = f"{header}@compile_kernel\ndef inner(): return {expected}"
        (tmp_path / "jitaikit/kernels/inner.py").write_text(callee_source)
        actual = int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
        assert actual == expected

import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "extra", "call"),
    [
        ("pyreadstat", "stats", "init('log.sav')"),
        ("sqlalchemy", "service", "LiveTrial('miwaves', 'trial.db')"),
        ("filelock", "service", "export('trial.db')"),
    ],
)
def test_missing_extra_raises_input_error_with_install_command(tmp_path, module, extra, call):
    # A lazy import stays bound once used, so each case needs a new interpreter.
    (tmp_path / "log.sav").touch()
    script = f"import sys; sys.modules[{module!r}] = None; from jitaikit import *; {call}"
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert re.search(rf"InputError: .*\b{module}\b", process.stderr)
    assert f'pip install "jitaikit[{extra}]"' in process.stderr

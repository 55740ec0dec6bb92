import json

import pytest
from support.small_testbeds import build_two_slot_testbed

import jitaikit
from jitaikit.testbeds.storage import read_testbed, write_testbed


@pytest.mark.parametrize("file_name", ["testbed.json", "graph.graph"])
def test_read_testbed_names_missing_file(file_name, tmp_path):
    write_testbed(jitaikit.load_testbed("heartsteps", participants=2), tmp_path)
    (tmp_path / file_name).unlink()
    with pytest.raises(jitaikit.InputError, match=f"no {file_name}"):
        read_testbed(tmp_path)


@pytest.mark.parametrize(
    ("corrupt_content", "pattern"),
    [
        (lambda content: content.update(format_version=2), "format_version"),
        (lambda content: content["variables"].pop("C"), r"`variables`.*'C'.*\['M', 'R'\]"),
        (lambda content: content["variables"]["M"]["equations"].pop(), r"\bM\b.*2 equations"),
        (lambda content: content["variables"]["M"]["residuals"][1].pop(), "residuals of M"),
        (
            lambda content: content["variables"]["R"].update(start=[1]),
            "`start` of R.*3 participants",
        ),
        (
            lambda content: content["variables"]["R"]["equations"][0]["base"].update(R=[1] * 3),
            r"\bR\b.*\bR\b.*parent",
        ),
        (
            lambda content: content["variables"]["R"]["equations"][0]["effect"].update(
                {"1": [1] * 3}
            ),
            r"\bR\b.*\bA\b.*parent",
        ),
    ],
)
def test_read_testbed_rejects_invalid_content(tmp_path, corrupt_content, pattern):
    write_testbed(build_two_slot_testbed(), tmp_path)
    content = json.loads((tmp_path / "testbed.json").read_text())
    corrupt_content(content)
    (tmp_path / "testbed.json").write_text(json.dumps(content))
    with pytest.raises(jitaikit.InputError, match=pattern):
        read_testbed(tmp_path)

import pandas as pd
import pytest
from support.synthetic_audits import make_audit_result

import jitaikit


@pytest.fixture(scope="module")
def audit_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audit") / "saved"
    make_audit_result(list("abcdefgh"), ["home"]).save(directory)
    return directory


def test_report_reproduces_saved_page(audit_directory, run_cli, tmp_path):
    assert run_cli("report", audit_directory, "--out", tmp_path)[0] == 0
    expected = (audit_directory / "report.html").read_bytes()
    assert (tmp_path / "report.html").read_bytes() == expected


def test_report_applies_new_delta_without_resampling(audit_directory, run_cli, tmp_path):
    status, output = run_cli(
        "report", audit_directory, "--out", tmp_path, "--delta", 0.2, "--figures", "svg"
    )
    assert status == 0 and "synthetic" in output
    scores = jitaikit.load_audit(audit_directory).participants["score"]
    two_sided_row = pd.read_csv(tmp_path / "trial.csv").set_index("side").loc["both"]
    assert two_sided_row["observed"] == ((scores - 0.5).abs() >= 0.2).sum()
    assert "delta = 0.2 " in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Score ≥ 0.7" in (tmp_path / "figures" / "counts.svg").read_text(encoding="utf-8")


def test_report_rejects_invalid_input_without_writing(audit_directory, run_cli, tmp_path):
    original_contents = {path: path.read_bytes() for path in audit_directory.iterdir()}
    for arguments, expected_text in [
        ((tmp_path, "--out", tmp_path / "new"), "saved audit"),
        ((audit_directory, "--out", tmp_path / "new", "--delta", 0.7), "delta"),
        ((audit_directory, "--out", audit_directory, "--overwrite"), "replace the input"),
    ]:
        status, output = run_cli("report", *arguments)
        assert status == 2 and expected_text in output
    assert {path: path.read_bytes() for path in audit_directory.iterdir()} == original_contents
    assert not list(tmp_path.iterdir())

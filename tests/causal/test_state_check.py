import re

import pytest

import jitaikit


def test_check_rejects_state_without_earlier_actions(run_cli):
    status, output = run_cli("state", "heartsteps", "--check", "E_lag1 R_lag1 M_earlier C")
    assert status == 1
    assert output.startswith("Rejected")
    for slot in (2, 3, 4, 5):
        assert re.search(rf"slot {slot}, condition 3 .*: A\[1\] -> E -> R\n", output)
    assert "slot 1" not in output


@pytest.mark.parametrize(
    ("proposal", "insufficient_slots", "is_minimal"),
    [
        ("E_lag1 R_lag1 A_earlier", [1, 2, 3, 4, 5], False),
        ("E_lag1 R_lag1 A_earlier C_earlier C", [2, 3, 4, 5], False),
        ("E_lag1 R_lag1 A_earlier M_earlier C O_lag1", [], False),
        ("(E_lag1, R_lag1, A_earlier, M[1], M[2], M[3], M[4], C)", [], True),
    ],
)
def test_valid_state_need_not_be_sufficient_or_minimal(proposal, insufficient_slots, is_minimal):
    check = jitaikit.check_state("heartsteps-MA", proposal)
    assert check.valid
    assert (list(check.omissions), check.minimal) == (insufficient_slots, is_minimal)


def test_check_accepts_json_output_of_state_command(run_cli, tmp_path):
    (tmp_path / "state.json").write_text(run_cli("state", "heartsteps", "--json")[1])
    status, output = run_cli("state", "heartsteps", "--check", tmp_path / "state.json")
    assert status == 0
    assert "Sufficient and minimal" in output


@pytest.mark.parametrize(
    ("proposal", "pattern"),
    [
        ("E R", r"^E\b.*E_lag1"),
        ("M", r"^M\b.*M_earlier"),
        ("M[5]", r"M\[5\].*slot 1"),
        ("Z", r"\bZ\b.*declared"),
        ({"1": ["C"]}, "slots 1 to 5"),
        ([3], r"list.*\[3\]"),
    ],
)
def test_check_state_rejects_invalid_proposal(proposal, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        jitaikit.check_state("heartsteps", proposal)

import json
import subprocess
import sys

import pytest

import jitaikit
from jitaikit.causal.states import NoFiniteStateError, find_minimal_states
from jitaikit.causal.unrolled_graph import find_unseparated_slots
from jitaikit.core.model.terms import Node

PRESETS = ["heartsteps", "heartsteps-RE", "heartsteps-AR", "heartsteps-RC", "heartsteps-MA"]
HEARTSTEPS = jitaikit.read_graph("heartsteps")
BASE_TEXT = "slots = 2  A [action]  M [after]  R [night, reward]  A -> M -> R  "


def find_state_paths(text, slot):
    result = jitaikit.state(jitaikit.parse_graph(text))
    return {node.label: str(path) for node, path in result.paths_by_slot[slot - 1].items()}


@pytest.mark.parametrize("preset", PRESETS)
def test_heartsteps_state_includes_earlier_actions(run_cli, preset):
    status, output = run_cli("state", preset, "--json")
    expected = {
        str(k): {
            "E_lag1",
            "R_lag1",
            f"C[{k}]",
            *(f"{name}[{j}]" for name in "MA" for j in range(1, k)),
        }
        for k in range(1, 6)
    }
    assert status == 0
    assert {slot: set(names) for slot, names in json.loads(output).items()} == expected


def test_state_reports_witness_path_per_node(run_cli):
    output = run_cli("state", "heartsteps")[1]
    assert "Slot 2: E_lag1, R_lag1, A[1], M[1], C[2]\n" in output
    assert "  A[1]    A[1] -> E -> R\n" in output
    table = jitaikit.state("heartsteps").table.set_index(["slot", "variable"])
    assert table.loc[(3, "C[3]"), "path"] == "C[3] -> M[3] -> R"


def test_state_command_reports_persistent_latent_variable(run_cli, tmp_path):
    (path := tmp_path / "hidden.graph").write_text("extends = heartsteps\nE [unobserved]")
    status, output = run_cli("state", path)
    assert status == 2
    assert "No finite state" in output
    assert "E_lag1 -> E" in output
    assert not jitaikit.check_state(path, "R_lag1 A_earlier M_earlier C").sufficient


def test_latent_variable_without_self_edge_can_prevent_finite_state():
    with pytest.raises(NoFiniteStateError) as error_info:
        find_state_paths(BASE_TEXT + "U [morning, latent]  {U U_lag1} -> R", 1)
    assert error_info.value.variables == ("U",)


def test_state_ignores_latent_variable_without_path_to_reward():
    text = BASE_TEXT + "U [night, latent]  O [night]  {U_lag1 M} -> U -> O"
    assert find_state_paths(text, 2) == {"M[1]": "M[1] -> R"}


def test_state_includes_parent_of_collider_with_latent_cause():
    text = BASE_TEXT + "U [morning, latent]  U -> M"
    assert find_state_paths(text, 2)["A[1]"] == "A[1] -> M[1] <- U -> M[2] -> R"


def test_state_includes_nodes_required_by_later_state():
    text = BASE_TEXT + "U [morning, latent]  X [morning]  S [before]  {U X_lag1} -> S  U -> R"
    # X is not an ancestor of any reward, but conditional on the next day's S it predicts U.
    assert find_state_paths(text, 2)["X"] == "X -> S[1]_lead1"


def test_state_includes_intermediate_lags_of_delayed_effect():
    assert find_state_paths(BASE_TEXT + "A[1]_lag2 -> R", 1) == {
        "A[1]_lag2": "A[1]_lag2 -> R",
        "A[1]_lag1": "A[1]_lag1 -> R_lead1",
    }


def test_state_excludes_past_rewards():
    text = "slots = 2  C [before]  A [action]  Y [after, reward]  {C A} -> Y"
    assert list(find_state_paths(text, 2)) == ["C[2]"]


def test_find_unseparated_slots_detects_omitted_node():
    states = find_minimal_states(HEARTSTEPS)
    reduced_states = tuple(
        tuple(node for node in state if node != Node("A", 3)) for state in states
    )
    assert find_unseparated_slots(HEARTSTEPS, reduced_states) == [4, 5]


def test_state_command_exports_dagitty_text_and_figure(run_cli, tmp_path):
    text_path, figure_path = tmp_path / "graph.txt", tmp_path / "graph.png"
    assert run_cli("state", "heartsteps", "--dagitty", text_path, "--picture", figure_path)[0] == 0
    lines = text_path.read_text().splitlines()
    # Two days of 34 edges each. The first day omits its 13 lagged edges.
    assert sum("->" in line for line in lines) == 2 * 34 - 13
    assert {"dag {", '"E_lag1" -> "M[3]"', '"A[5]_lag1" -> "E_lag1"'} <= set(lines)
    assert figure_path.read_bytes().startswith(b"\x89PNG")
    # An existing file is not overwritten.
    assert run_cli("state", "heartsteps", "--dagitty", text_path)[0] == 2


def test_state_command_does_not_import_numba_pandas_or_matplotlib():
    script = (
        "import sys; from jitaikit.cli import app;"
        "app(['state', 'heartsteps'], standalone_mode=False);"
        "sys.exit(any(name in sys.modules for name in ('numba', 'pandas', 'matplotlib')))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0

import pytest

from jitaikit import InputError, parse_graph, read_graph
from jitaikit.core.model.terms import Node, format_testbed_term

DECLARATIONS = "slots = 3\nC [before] A [action] M [after] E [night] R [night, reward]\n"


def parse_parent_labels(edges, node):
    return [parent.label for parent in parse_graph(DECLARATIONS + edges).get_parents(node)]


@pytest.mark.parametrize(
    ("edges", "child", "expected"),
    [
        ("C -> M", Node("M", 2), ["C[2]"]),
        ("M -> R", Node("R"), ["M[1]", "M[2]", "M[3]"]),
        ("M_earlier -> M", Node("M", 3), ["M[1]", "M[2]"]),
        ("M_previous -> C", Node("C", 1), ["M[3]_lag1"]),
        ("M_previous -> C", Node("C", 3), ["M[2]"]),
        ("M_lag2 -> M", Node("M", 2), ["M[2]_lag2"]),
        ("M[1] -> M[3]", Node("M", 2), []),
        ("M[3]_lag1 -> M", Node("M", 2), ["M[3]_lag1"]),
        ("R <- E <- {A[1], E_lag1}", Node("E"), ["E_lag1", "A[1]"]),
        ("C[1] -> {E -> R}", Node("R"), ["C[1]", "E"]),
        ("// M -> R\n/* A\n-> R */ E->R; # C -> R", Node("R"), ["E"]),
        ("C -> A -> M", Node("A", 1), []),
    ],
)
def test_parse_graph_resolves_edges_to_parents(edges, child, expected):
    assert parse_parent_labels(edges, child) == expected


def test_parse_graph_accepts_dagitty_attributes():
    text = """dag { bb="0,0,1,1" slots=1
        A [exposure,pos="0,1"] Y [outcome,after] U [latent,morning] {A U} -> Y }"""
    graph = parse_graph(text)
    assert (graph.action, graph.reward, graph.variables["U"].is_observed) == ("A", "Y", False)


def test_nodes_are_sorted_by_time_then_topologically():
    labels = [node.label for node in parse_graph(DECLARATIONS + "R -> E  W [morning]").nodes]
    assert labels[:4] + labels[-2:] == ["W", "C[1]", "A[1]", "M[1]", "R", "E"]


def test_heartsteps_preset_has_published_terms_and_signs():
    graph = read_graph("heartsteps")
    assert " ".join(map(format_testbed_term, graph.build_terms(Node("M", 2)))) == (
        "1 E_lag1 R_lag1 C[2] A[2] A[2]*E_lag1 A[2]*R_lag1 A[2]*C[2]"
    )
    assert [len(graph.build_terms(Node(name))) for name in "ERO"] == [12, 8, 2]
    assert (
        graph.get_edge_sign(Node("M", 1), Node("R")),
        graph.get_edge_sign(Node("E"), Node("R")),
    ) == (1, 0)


def test_extended_graph_text_is_self_contained():
    graph = read_graph("heartsteps-AR")
    assert parse_graph(graph.text) == graph


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (DECLARATIONS + "E -> R -> E", "cycle: (E -> R -> E|R -> E -> R)"),
        (DECLARATIONS + "M -> M", r"cycle: M\[1\] -> M\[1\]"),
        (DECLARATIONS + "\nE -> M", "line 4: .*E -> M.*backwards.*E_lag1"),
        (DECLARATIONS + "M -> C", "M -> C.*backwards.*M_previous"),
        (DECLARATIONS + "M[2] -> M[1]", r"M\[2\] -> M\[1\].*backwards"),
        (DECLARATIONS + "E -> R_lag1", "E -> R_lag1.*past"),
        (DECLARATIONS + "Z -> R", r"\bZ\b.*declared"),
        (DECLARATIONS + "M[4] -> R", r"M\[4\].*1 to 3"),
        (DECLARATIONS + "E[1] -> R", r"E\[1\].*one value"),
        (DECLARATIONS + "M_earlier -> R", "M_earlier.*per slot"),
        (DECLARATIONS + "E_lag99 -> R", "E_lag99.*1 to 28"),
        (DECLARATIONS + "E <-> R", "`<->`.*`unobserved`"),
        (DECLARATIONS + "E -> R [sign=up]", "`sign`.*'up'"),
        (DECLARATIONS + "E -> R [beta=nan]", "`beta`.*'nan'"),
        (DECLARATIONS + "E -> R [sign=+, beta=-1]", "`beta`.*-1.*`sign`"),
        (DECLARATIONS + "E -> R [sign=+] E -> R [sign=-]", "`sign`.*differs"),
        (DECLARATIONS + "E -> R [night]", "E -> R.*`night`"),
        (DECLARATIONS + "U [morning, latent] U -> A", "U -> A.*unobserved"),
        (DECLARATIONS + "X [nigth]", r"\bX\b.*`nigth`"),
        (DECLARATIONS + "X", r"\bX\b.*one moment"),
        (DECLARATIONS + "X [binary]", r"\bX\b.*one moment"),
        (DECLARATIONS + "A, C -> M", "A stands alone"),
        (DECLARATIONS + "A -> M, R", "R stands alone"),
        (DECLARATIONS + "{A C}\nE -> R", "A stands alone"),
        (DECLARATIONS + "C, M [binary]", "C stands alone"),
        ("dag {" + DECLARATIONS + "A C -> M }", "A stands alone"),
        (DECLARATIONS + "X_lag1 [night]", "name only.*X_lag1"),
        (DECLARATIONS + "B [action]", r"`\[action\]`.*A and B"),
        (DECLARATIONS + "R [latent]", "reward R.*unobserved"),
        (DECLARATIONS + "{E -> R", r"`\{`.*closed"),
        (DECLARATIONS + "E ->", "name.*end of the text"),
        (DECLARATIONS + "E => R", "'>'"),
        (DECLARATIONS + "E [", r"attribute.*`\]`"),
        (DECLARATIONS + "{" * 5000, "nested"),
        (DECLARATIONS + "extends = nothing", "`extends`.*nothing"),
        (DECLARATIONS.replace("3", "0"), "`slots`.*'0'"),
        (DECLARATIONS.replace("3", "96") + "M_lag28 -> M", "too large"),
        (DECLARATIONS.replace("night, reward", "before, reward"), "reward R.*`after`.*`night`"),
        (DECLARATIONS.replace("slots = 3", ""), "`slots`.*none"),
        ("", r"`\[action\]`.*none"),
    ],
)
def test_parse_graph_rejects_invalid_text(text, pattern):
    with pytest.raises(InputError, match=pattern):
        parse_graph(text)


def test_parse_graph_accepts_dagitty_quoted_names_adjustments_and_titles():
    native_text = 'slots=2 A [action] step_count [after column="step count"] R [reward night]'
    dagitty_text = 'slots=2 "A" [exposure] "step count" [adjusted,after] R [outcome,night]'
    expected = parse_graph(f"{native_text} A -> step_count -> R step_count_lag1 -> R")
    for title in "dag", "dag G", 'dag "my trial"':
        actual = parse_graph(
            f'{title} {{ {dagitty_text} A -> "step count" -> R "step count_lag1" -> R }}'
        )
        assert (actual.variables, actual.edges) == (expected.variables, expected.edges)
    with pytest.raises(InputError, match=r'"step-count".*"step count"'):
        parse_graph(f'{dagitty_text} "step-count" [night]')

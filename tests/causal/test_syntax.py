import jitaikit


def test_extends_keeps_columns_of_quoted_names():
    base = 'slots = 1\nA [action]\n"step count" [after, reward]\nA -> "step count"'
    graph = jitaikit.parse_graph("extends = base", presets={"base": base}.get)
    assert graph.variables[graph.reward].column == "step count"

"""The HTML report of a fitted testbed."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure

from jitaikit.causal.testbed import Testbed
from jitaikit.reports.design.fit_figures import EFFECTS_FIGURE_NAME, MAX_PLOTTED_TERMS
from jitaikit.reports.formatting import Card
from jitaikit.reports.page import CodeBlock, FigureBlock, Page, Section, SortableTable


def build_fit_page(
    testbed: Testbed,
    population: pd.DataFrame,
    figures: Mapping[str, Figure],
    goodness_of_fit: Card,
    warnings: Sequence[str],
) -> Page:
    """Build the fit report. `population` is the table of population coefficients."""
    variables = pd.DataFrame(
        [
            (
                name,
                testbed.graph.variables[name].column,
                *testbed.scales.get(name, (0.0, 1.0)),
                0.0 if model.missing_fraction is None else model.missing_fraction.mean(),
            )
            for name, model in testbed.models.items()
        ],
        columns=["Variable", "Read from", "Centre", "Scale", "Missing"],
    )
    coefficients = population.assign(slot=population["slot"].map(lambda slot: str(slot or "daily")))
    coefficients.columns = ["Variable", "Slot", "Term", "Mean", "SE", "SD between participants"]
    check_blocks = [
        "The trial was re-run on the testbed with its logged actions and fresh noise. Where the "
        "log leaves the blue ranges far more than one time in twenty, the graph lacks something, "
        "such as a lag or a trend. A linear model matches means and effects, not a distribution's "
        "shape or range. These are the data that were fitted, so a match does not prove the graph.",
        *(
            FigureBlock(figure, f"{name}: simulated against logged.")
            for name, figure in figures.items()
            if name != EFFECTS_FIGURE_NAME
        ),
    ]
    effect_blocks = [
        "Continuous variables are standardised here, so the action's own term is its effect, in "
        "standard deviations, where continuous moderators are average and binary ones are 0. "
        "Participants are drawn towards the mean as far as the log cannot tell them apart. The "
        "testbed takes these estimates as the truth: a comparison on it does not carry their "
        "uncertainty.",
        FigureBlock(
            figures[EFFECTS_FIGURE_NAME],
            f"Terms that hold the action (at most {MAX_PLOTTED_TERMS}).",
        )
        if EFFECTS_FIGURE_NAME in figures
        else "The action has no edge in this graph.",
    ]
    model_blocks = [
        CodeBlock(testbed.graph.text),
        SortableTable(
            variables,
            "Each variable is standardised as (value - centre) / scale.",
            {"Centre": ".4g", "Scale": ".4g", "Missing": ".1%"},
        ),
        SortableTable(
            coefficients,
            "The population's standardised coefficients. Each participant's, also in the log's "
            "units, are in coefficients.csv.",
            dict.fromkeys(coefficients.columns[3:], ".3f"),
        ),
    ]
    return Page(
        "The fitted testbed: can it stand in for the trial?",
        [
            Section("The answer", [goodness_of_fit, testbed.description]),
            Section("What treating does", effect_blocks),
            Section("Simulated against logged", check_blocks),
            Section("The model", model_blocks),
        ],
        subtitle="A testbed is a model of each participant, on which algorithms can be tried.",
        warnings=warnings,
        is_private=testbed.is_private,
    )

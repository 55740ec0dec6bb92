"""The HTML report of an algorithm comparison."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jitaikit.reports.algorithm_text import get_algorithm_description
from jitaikit.reports.design.comparison_text import (
    COLUMN_HEADINGS,
    build_column_formats,
    choose_gain_format,
    describe_ranking,
    describe_setup,
    describe_testbed,
    list_deployable_algorithms,
    rank_algorithms,
)
from jitaikit.reports.page import FigureBlock, Page, Section, SortableTable
from jitaikit.reports.references import find_cited_references

_INTERPRETATION_NOTES = [
    "Gain is the total reward less what the same participant would have had, with the same noise, "
    "if never treated. Warm-up days count, and nothing is discounted.",
    "The standard error over repeats measures only the simulation's noise, and more repeats shrink "
    "it. That over people treats the participants as a sample, and is the one that bears on a "
    "trial with new people. Neither allows for the testbed itself being wrong.",
    "Sends is the share of available decisions at which the algorithm treated. Harmed is the share "
    "of participants whose mean gain is below 0.",
    "The standardised treatment effect is a participant's gain under a planner that knows the "
    "testbed, over the standard deviation of their untreated total, averaged over participants. "
    "It always uses random noise.",
]


def build_comparison_page(
    tables: Mapping[str, pd.DataFrame], figures: Mapping[str, Figure], record: Mapping[str, Any]
) -> Page:
    """Build the comparison report from a result's tables, figures and run record."""
    gains, differences = tables["gains"], tables["differences"]
    gains_by_variant = {str(name): rows for name, rows in gains.groupby("variant", sort=False)}
    differences_by_variant = {
        name: differences[differences["variant"] == name] for name in gains_by_variant
    }
    rankings = []
    for name, rows in gains_by_variant.items():
        prefix = f"On the testbed's variant {name}: " if len(gains_by_variant) > 1 else ""
        rankings.append(prefix + describe_ranking(rows, differences_by_variant[name]))
    caveat = (
        "All this takes the testbed, a model of the participants, as true. "
        f"{describe_testbed(record)}"
    )
    descriptions = [
        f"{name}: {get_algorithm_description(settings['use'])}."
        for name, settings in record["algorithms"].items()
    ]
    sections = [Section("The answer", [*rankings, caveat, "The algorithms are:", descriptions])]
    if len(gains_by_variant) > 1:
        sections.append(_build_overview_section(gains_by_variant, choose_gain_format(gains)))
    sections += [
        _build_variant_section(name, rows, differences_by_variant[name], figures)
        for name, rows in gains_by_variant.items()
    ]
    if "tuning" in tables:
        caption = "Gain of each candidate on the tuning participants, averaged over the variants."
        sections.append(Section("Tuning", [SortableTable(tables["tuning"], caption)]))
    settings_rows = [
        (name, _format_settings(settings)) for name, settings in record["algorithms"].items()
    ]
    settings_table = SortableTable(
        pd.DataFrame(settings_rows, columns=["algorithm", "settings"]), f"Seed {record['seed']}."
    )
    origin_notes = ["The participants are synthetic."] if record["synthetic"] else []
    return Page(
        "Which algorithm gains most?",
        [
            *sections,
            Section("How to read this", [_INTERPRETATION_NOTES]),
            Section("What was run", [settings_table, find_cited_references(descriptions) or None]),
        ],
        subtitle=describe_setup(gains, record),
        warnings=[*origin_notes, *record["notes"]],
        is_private=not record["synthetic"],
    )


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} = {json.dumps(value)}" for name, value in settings.items() if value is not None
    )


def _build_overview_section(
    gains_by_variant: Mapping[str, pd.DataFrame], gain_format: str
) -> Section:
    columns = {
        name: rank_algorithms(rows).set_index("label")["gain"]
        for name, rows in gains_by_variant.items()
    }
    table = pd.concat(columns, axis=1).reset_index(names="algorithm", allow_duplicates=True)
    formats = dict.fromkeys(gains_by_variant, gain_format)
    return Section("All variants", [SortableTable(table, "Gain on each variant.", formats)])


def _build_variant_section(
    variant: str, gains: pd.DataFrame, differences: pd.DataFrame, figures: Mapping[str, Figure]
) -> Section:
    gain_format = choose_gain_format(gains)
    formats = {
        COLUMN_HEADINGS[column]: spec for column, spec in build_column_formats(gains).items()
    }
    table = rank_algorithms(gains)[list(COLUMN_HEADINGS)].rename(columns=COLUMN_HEADINGS)
    return Section(
        f"Variant: {variant}",
        [
            SortableTable(table, "", formats),
            FigureBlock(
                figures[f"{variant} by day"],
                "Mean gain by day. Bands run from the 2.5% to the 97.5% quantile of the repeats.",
            ),
            FigureBlock(
                figures[f"{variant} by participant"],
                "A dot for each participant, and their mean with its 95% interval over people.",
            ),
            _build_difference_table(gains, differences, gain_format),
        ],
    )


def _build_difference_table(
    gains: pd.DataFrame, differences: pd.DataFrame, gain_format: str
) -> SortableTable | None:
    """Tabulate the paired differences of the best deployable algorithm from every other one."""
    if len(gains) < 2 or not (ranking := list_deployable_algorithms(gains)):
        return None
    rows = differences[differences["algorithm"] == ranking[0]].sort_values("difference")

    def format_intervals(sampling_unit: str) -> list[str]:
        limits = zip(rows[f"low_{sampling_unit}"], rows[f"high_{sampling_unit}"], strict=True)
        return [
            "" if np.isnan(low) else f"{low:{gain_format}} to {high:{gain_format}}"
            for low, high in limits
        ]

    columns = {
        "against": rows["versus"].map(rank_algorithms(gains).set_index("algorithm")["label"]),
        "lead": rows["difference"],
        "95% interval, repeats": format_intervals("repeats"),
        "95% interval, people": format_intervals("participants"),
        "people ahead": rows["ahead_share"],
    }
    return SortableTable(
        pd.DataFrame(columns),
        f"Paired differences: {ranking[0]} less each other algorithm. Intervals are not adjusted "
        "for the number of comparisons.",
        {"lead": gain_format, "people ahead": ".0%"},
    )

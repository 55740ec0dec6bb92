"""The HTML report of a causal excursion effect analysis."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from jitaikit.reports.effects.benefit_section import build_benefit_blocks
from jitaikit.reports.effects.methods import ESTIMAND_NOTE, describe_methods
from jitaikit.reports.effects.text import (
    EffectsView,
    build_findings,
    describe_exclusions,
    describe_scale,
    describe_weights,
    format_sample_size,
    list_alerts,
    list_warnings,
)
from jitaikit.reports.formatting import format_p_value
from jitaikit.reports.page import Block, FigureBlock, Page, Section, SortableTable
from jitaikit.reports.references import find_cited_references

_TEST_FORMATS: Any = {
    "p": format_p_value,
    "Adjusted p": format_p_value,
    "Degrees of freedom": ".0f",
}
_RATIO_FORMATS = dict.fromkeys(("Ratio", "95% from", "to"), "#.4g")
_SUBGROUP_CAPTION = (
    "Each point is the effect within those decisions alone, with its 95% interval. A dashed line, "
    "with any band, is the average effect. These describe: among so many intervals, some will miss "
    "by chance. A gap has too few participants or events for an estimate."
)
_CAPTIONS = {
    "time": _SUBGROUP_CAPTION,
    "moderators": f"{_SUBGROUP_CAPTION} Other moderators are not held fixed here.",
    "probabilities": "The logged probabilities at the decisions analysed. By day, the line is "
    "their mean and the band holds 80% of them.",
}


def build_effects_page(view: EffectsView, figures: Mapping[str, Figure]) -> Page:
    """Build the effects report. Sections without content are omitted."""
    figure_blocks = {name: FigureBlock(figure, _CAPTIONS[name]) for name, figure in figures.items()}
    definition = (
        "The effect here is a causal excursion effect: what treating once changes, when all other "
        "decisions go as they did in the trial. It rests on the randomisation, and needs no model "
        "of the outcome to be right. It is not the effect of the whole programme against none."
    )
    paragraphs = describe_methods(view)
    sections: dict[str, list[Block | None]] = {
        "Findings": [*build_findings(view), definition, ESTIMAND_NOTE if view.benefit else None],
        "Estimates": _build_estimate_tables(view),
        "Over time": [figure_blocks.get("time")],
        "By moderator": [figure_blocks.get("moderators")],
        "The benefit of adapting": build_benefit_blocks(view.benefit),
        "The data behind it": [
            [describe_weights(view), *describe_exclusions(view)],
            figure_blocks.get("probabilities"),
            _build_missingness_table(view),
        ],
        "Methods": [*paragraphs, find_cited_references(paragraphs)],
    }
    return Page(
        f"{view.study.name}: did treating work?",
        [Section(heading, blocks) for heading, blocks in sections.items() if any(blocks)],
        subtitle=f"{format_sample_size(view)}. {describe_scale(view)}",
        warnings=list_warnings(view),
        alerts=list_alerts(view),
    )


def _build_estimate_tables(view: EffectsView) -> list[Block | None]:
    headings = {"term": "Term", "estimate": "Estimate", "se": "SE", "low": "95% from", "high": "to"}
    if view.is_ratio:
        headings = {"term": "Term", "ratio": "Ratio", "ratio_low": "95% from", "ratio_high": "to"}
        headings |= {"estimate": "Logarithm", "se": "Its SE"}
    headings |= {"df": "Degrees of freedom", "p_value": "p"}
    if view.log.is_multi_arm:
        headings = {"arm_label": "Arm", **headings, "p_adjusted": "Adjusted p"}
    table = view.effects[list(headings)].rename(columns=headings)
    formats = _TEST_FORMATS | (_RATIO_FORMATS if view.is_ratio else {})
    if not view.analysis.decisions.moderators:
        return [SortableTable(table, "The intercept is the average effect.", formats)]
    tests = view.analysis.tabulate_joint_tests().drop(columns="wald")
    tests.columns = ["Hypothesis", "F", "Terms", "Degrees of freedom", "p"]
    caption = "The intercept is the effect where every moderator is 0, and not the average effect."
    return [
        SortableTable(table, caption, formats),
        SortableTable(tests, "Joint tests.", _TEST_FORMATS),
    ]


def _build_missingness_table(view: EffectsView) -> SortableTable:
    selection = view.analysis.selection
    actions = view.log.arms if view.log.is_multi_arm else ("Not treated", "Treated")
    table = pd.DataFrame(
        {
            "Action": actions,
            "Decisions": selection.arm_decision_counts,
            "Missing": selection.missing_outcome_counts,
        }
    )
    table["Share missing"] = table["Missing"] / table["Decisions"]
    return SortableTable(table, "Missing outcomes, by action.", {"Share missing": ".1%"})

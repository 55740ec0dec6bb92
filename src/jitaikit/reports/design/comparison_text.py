"""The text of an algorithm comparison, for the terminal summary and the HTML report."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jitaikit.reports.formatting import format_count

COLUMN_HEADINGS = {
    "label": "algorithm",
    "gain": "gain",
    "se": "se, repeats",
    "se_participants": "se, people",
    "send_rate": "sends",
    "harmed_share": "harmed",
}


def describe_setup(gains: pd.DataFrame, record: Mapping[str, Any]) -> str:
    """Define the gain, and state the numbers of days, participants and repeats."""
    first_row = gains.iloc[0]
    return (
        f"Gain is the total {record['reward']} that a participant gets, beyond never being "
        f"treated, in {format_count(record['settings']['days'], 'day')}. It is the mean over "
        f"{format_count(first_row['participants'], 'participant')} and "
        f"{format_count(first_row['repeats'], 'repeat')} of a simulated trial."
    )


def describe_testbed(record: Mapping[str, Any]) -> str:
    """Describe the testbed, and its noise, recruitment and dropout."""
    noise = "drawn at random" if record["noise"] == "random" else "in its recorded order"
    text = f"Testbed: {record['testbed'].rstrip('.')}. Its noise is {noise}."
    if record["recruitment"]:
        text += f" Participants enter at {record['recruitment']:g} a week."
    if record["dropout"]:
        text += f" Each week, {100 * record['dropout']:.3g}% drop out."
    return text


def rank_algorithms(gains: pd.DataFrame) -> pd.DataFrame:
    """Sort one variant's rows by decreasing gain, and add a "label" column that marks ceilings."""
    names = gains["algorithm"]
    labelled = gains.assign(label=names.mask(gains["ceiling"], names + " (ceiling)"))
    return labelled.sort_values("gain", ascending=False, kind="stable")


def list_deployable_algorithms(gains: pd.DataFrame) -> list[str]:
    """List the algorithms that a trial can run, which excludes ceilings, by decreasing gain."""
    return rank_algorithms(gains[~gains["ceiling"]])["algorithm"].tolist()


def choose_gain_format(gains: pd.DataFrame) -> str:
    """Choose a format specification that gives the largest gain three significant figures.

    It has at most 8 decimals, and at least 2 if that gain is below 100 in absolute value.
    """
    max_gain = gains["gain"].abs().max()
    decimals = 2 - int(np.floor(np.log10(max_gain or 1)))
    return f".{np.clip(decimals, 2 if max_gain < 100 else 0, 8)}f"


def build_column_formats(gains: pd.DataFrame) -> dict[str, str]:
    """Return the format specification of each numeric column in `COLUMN_HEADINGS`."""
    formats = dict.fromkeys(("gain", "se", "se_participants"), choose_gain_format(gains))
    return formats | dict.fromkeys(("send_rate", "harmed_share"), ".0%")


def _format_ranking_table(variant: str, gains: pd.DataFrame) -> list[str]:
    """Format one variant's table as aligned lines of text, by decreasing gain."""
    formats = build_column_formats(gains)
    rows = [[variant, *(COLUMN_HEADINGS[column] for column in formats)]]
    for name, *values in rank_algorithms(gains)[["label", *formats]].itertuples(index=False):
        pairs = zip(values, formats.values(), strict=True)
        rows.append([name, *("-" if np.isnan(x) else format(x, spec) for x, spec in pairs)])
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=False)])
        for name, *cells in rows
    ]


def describe_ranking(gains: pd.DataFrame, differences: pd.DataFrame) -> str:
    """Describe, for one variant, the best deployable algorithm and the evidence for its lead."""
    ranking, gain_format = list_deployable_algorithms(gains), choose_gain_format(gains)
    gain_by_name = gains.set_index("algorithm")["gain"]
    sentences = []
    if ranking and gain_by_name[ranking[0]] <= 0:
        sentences.append("Of those that a trial can run, none did better than never treating.")
    elif len(ranking) == 1:
        sentences.append(f"{ranking[0]} gains {gain_by_name[ranking[0]]:{gain_format}}.")
    if len(ranking) > 1:
        best, second, *others = ranking
        contrasts = differences.set_index(["algorithm", "versus"]).sort_index().loc[best]
        sentences.append(
            f"The largest gain, {gain_by_name[best]:{gain_format}}, is that of “{best}”."
        )
        sentences.append(_describe_difference(best, second, contrasts.loc[second], gain_format))
        lower_limits = contrasts[["low_participants", "low_repeats"]].min(axis=1)
        if inconclusive := [name for name in others if lower_limits[name] <= 0]:
            sentences.append(f"It is not shown to beat {' or '.join(inconclusive)}.")
    for name in gains.loc[gains["ceiling"], "algorithm"]:
        sentences.append(
            f"{name} is given the testbed's equations, so no trial can run it: its gain of "
            f"{gain_by_name[name]:{gain_format}} marks the ceiling, approximately."
        )
    if not np.isnan(effect := gains["standardised_effect"].iloc[0]):
        sentences.append(
            f"The testbed's standardised treatment effect is {effect:.2f}: the most that can be "
            "gained, in standard deviations of a participant's total."
        )
    return " ".join(sentences)


def _describe_difference(best: str, second: str, contrast: pd.Series, gain_format: str) -> str:
    prefix = f"{best} leads {second} by {contrast['difference']:{gain_format}}"
    low, high = contrast["low_participants"], contrast["high_participants"]
    if contrast["difference"] == 0:
        return f"{best} and {second} are level."
    if np.isnan(contrast["low_repeats"]):
        return f"{prefix}, but one repeat cannot tell that from chance."
    if contrast["low_repeats"] <= 0:
        return f"{prefix}, which is within the simulation's own noise."
    if np.isnan(low):
        return f"{prefix} for this one participant."
    qualifier = "and for" if low > 0 else "but that is not shown for"
    return (
        f"{prefix} for these participants, {qualifier} others like them "
        f"(95% interval {low:{gain_format}} to {high:{gain_format}})."
    )


def format_comparison_summary(
    gains: pd.DataFrame, differences: pd.DataFrame, record: Mapping[str, Any]
) -> str:
    """Format the text summary of a comparison, with a table and a conclusion per variant."""
    paragraphs = [f"{describe_setup(gains, record)} {describe_testbed(record)}"]
    for variant, rows in gains.groupby("variant", sort=False):
        conclusion = describe_ranking(rows, differences[differences["variant"] == variant])
        paragraphs.append("\n".join([*_format_ranking_table(variant, rows), conclusion]).rstrip())
    return "\n\n".join([*paragraphs, *record["notes"]])

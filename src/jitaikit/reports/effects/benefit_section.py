"""The section of an HTML report on the benefit of adapting."""

from jitaikit.analysis.effects.benefit import Benefit
from jitaikit.reports.effects.benefit_text import LIMITATIONS_TEXT
from jitaikit.reports.page import Block, SortableTable


def build_benefit_blocks(benefit: Benefit | None) -> list[Block | None]:
    """Build the table of the benefit and the note on its limitations, if it was estimated."""
    if benefit is None:
        return []
    table = benefit.to_frame().set_axis(["Part", "Gain", "SE", "95% from", "to"], axis=1)
    caption = (
        "The gain over treating as often at random, in the outcome's units for each of "
        f"{benefit.decision_count:,} randomised decisions."
    )
    return [SortableTable(table, caption), LIMITATIONS_TEXT]

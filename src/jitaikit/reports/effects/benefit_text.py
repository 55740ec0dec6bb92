"""Text on the benefit of adapting, shared by the effects and audit reports."""

from typing import Any

from jitaikit.analysis.effects.benefit import Benefit
from jitaikit.reports.formatting import Card, format_with_interval

LIMITATIONS_TEXT = (
    "This counts each decision's own outcome only. It leaves out what other probabilities would "
    "have done to later states, such as wearing people out, and any costs of treating. “Who” is "
    "the part from treating some people more than others, by each one's usual probability as far "
    "as it was known on the day, and “when” is the rest."
)
METHOD_TEXT = (
    "The benefit of adapting is the mean, over randomised decisions with an outcome, of the "
    "probability's excess over its mean times the effect. It was estimated from the residuals of a "
    "regression on earlier days, weighted by inverse probabilities and corrected for the "
    "dependence of mean probabilities on earlier outcomes, with martingale standard errors. It "
    "describes this trial's own participants and decisions."
)


def build_benefit_card(benefit: Benefit) -> Card:
    """Summarise the total benefit, and its between- and within-participant components."""
    rows: list[Any] = list(benefit.to_frame().itertuples())
    total_text, between_text, within_text = (
        format_with_interval(row.estimate, row.low, row.high) if row.se else "0" for row in rows
    )
    verdict = "it helped" if rows[0].low > 0 else "it did harm" if rows[0].high < 0 else None
    detail = (
        f"Against treating as often at random, with probability {benefit.mean_probability:.2g}, "
        f"the trial's probabilities changed {benefit.outcome} by {total_text} for each decision. "
        f"Of that, {between_text} came from who was treated, and {within_text} from when."
    )
    return Card("Did adapting help?", verdict or "not shown", detail, is_highlighted=bool(verdict))

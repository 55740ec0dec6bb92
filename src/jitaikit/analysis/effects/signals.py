"""Effect signals: a model-free, unbiased but noisy estimate of each randomised decision's effect.

Unless stated otherwise, arrays have the shape (days, slots, participants).
"""

from collections.abc import Sequence

import numpy as np

from jitaikit.core.model.terms import Term
from jitaikit.core.trial_log import TrialLog, align_to_clock_days
from jitaikit.stats.martingales import compute_effect_signals
from jitaikit.study.study import Study
from jitaikit.trial.randomisation import compute_randomised_mask
from jitaikit.trial.term_tables import build_term_table, resolve_outcome_terms
from jitaikit.utils.arrays import Array, Mask

# The normal approximation needs about this many decisions in each group of a comparison.
MIN_DECISION_COUNT = 10


def has_min_group_sizes(groups: Array) -> bool:
    """Return whether 0 and 1 each occur at least `MIN_DECISION_COUNT` times in `groups`."""
    return min((groups == 0).sum(), (groups == 1).sum()) >= MIN_DECISION_COUNT


def find_informative_decisions(log: TrialLog, study: Study) -> Mask | None:
    """Return the mask of randomised decisions with an outcome.

    Returns None if either action has too few of them, or their outcome is constant.
    """
    outcome = log.values.get(study.variables.outcome or "", np.full(log.action.shape, np.nan))
    mask = compute_randomised_mask(log) & ~np.isnan(outcome)
    return mask if has_min_group_sizes(log.action[mask]) and np.ptp(outcome[mask]) else None


class EffectSignals:
    """The effect signals of a two-arm `log`, at the decisions in `included_mask`.

    `log` must have the logged probabilities and every derived variable. The array attributes are
    aligned to the calendar if the log has one, because a pooled algorithm learns in calendar order.
    """

    def __init__(self, log: TrialLog, study: Study, included_mask: Mask) -> None:
        assert log.probability is not None
        self.log, self.batch = log, log.build_batch(range(1), use_calendar=True)
        baseline_terms, self.advantage_terms = resolve_outcome_terms(study)
        self.included_mask = self.align_to_calendar(included_mask)
        self.action = self.align_to_calendar(log.action)
        self.probability = self.align_to_calendar(np.where(included_mask, log.probability, 0))
        outcome = log.values[study.variables.outcome or ""]
        self.signals = compute_effect_signals(
            self.align_to_calendar(np.where(included_mask, outcome, 0)),
            self.action,
            self.probability,
            self.included_mask,
            self.build_columns([*baseline_terms, *self.advantage_terms])[0],
            self.build_columns(self.advantage_terms)[0],
        )

    def align_to_calendar(self, values: Array) -> Array:
        """Shift `values` from participant days to clock days, padding with 0."""
        return align_to_clock_days(values, self.batch, 0)

    def build_columns(self, terms: Sequence[Term]) -> tuple[Array, Mask]:
        """Return the aligned columns of `terms` on a leading axis, and the complete-case mask."""
        table = build_term_table(self.log, terms)
        columns = np.array(list(map(self.align_to_calendar, table.columns)))
        return columns, self.align_to_calendar(table.is_complete)

    @property
    def participant_day(self) -> Array:
        """Each decision's number of days since its participant's entry, starting at 0."""
        day = np.arange(len(self.included_mask))[:, None, None] - self.batch.days_before_entry[:, 0]
        return np.broadcast_to(day.clip(0), self.included_mask.shape)


def compute_group_means(values: Array, weights: Array, groups: Array) -> Array:
    """Replace each of `values` by the weighted mean of its group, or by 0 if that has no weight.

    All arrays have the same shape, and `groups` holds non-negative integer labels.
    """
    totals, sizes = (np.bincount(groups.ravel(), x.ravel()) for x in (values * weights, weights))
    return (totals / np.maximum(sizes, 1e-300))[groups]

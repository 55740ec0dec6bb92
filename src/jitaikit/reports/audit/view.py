"""The view of an audit that its figures and HTML page share."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

import numpy as np
import pandas as pd

from jitaikit.analysis.audit.inference import ResamplingTestResult, is_interesting
from jitaikit.analysis.audit.record import AuditRecord
from jitaikit.analysis.audit.tables import build_resampling_results
from jitaikit.reports.audit.text import format_p_value_pair
from jitaikit.reports.style import truncate_label
from jitaikit.stats.p_values import TIE_TOLERANCE
from jitaikit.utils.arrays import Array, Mask

_MAX_QUESTIONS_PER_ROW = 4
_SCORE_BIN_COUNT = 20


@dataclass(frozen=True)
class AuditView:
    """An audit's record and result tables, with cached values for its figures and page."""

    record: AuditRecord
    trial: pd.DataFrame
    participants: pd.DataFrame
    stability: pd.DataFrame | None
    probes: pd.DataFrame | None

    @cached_property
    def question_results(self) -> dict[str, ResamplingTestResult]:
        return build_resampling_results(self.record)

    @cached_property
    def trial_by_side(self) -> pd.DataFrame:
        """The `trial` table, indexed by question and side."""
        return self.trial.set_index(["question", "side"])

    @cached_property
    def participants_by_question(self) -> dict[str, pd.DataFrame]:
        """Each question's rows of `participants`, indexed by participant index."""
        groups = self.participants.groupby("question", sort=False)
        return {name: rows.reset_index(drop=True) for name, rows in groups}

    @cached_property
    def question_groups(self) -> list[list[str]]:
        """The question names, in groups of nearly equal size that fit the page width."""
        names = np.array(self.record.question_names, dtype=object)
        group_count = ceil(len(names) / _MAX_QUESTIONS_PER_ROW)
        return [list(group) for group in np.array_split(names, group_count)]

    @cached_property
    def question_titles(self) -> dict[str, str]:
        """A unique title for each question, truncated to fit a panel."""
        titles = {name: truncate_label(name, 24) for name in self.record.question_names}
        if len(set(titles.values())) == len(titles):
            return titles
        return {
            name: f"{number}. {truncate_label(name, 20)}" for number, name in enumerate(titles, 1)
        }

    @cached_property
    def score_bin_edges(self) -> Array:
        """Bin edges symmetric about 0.5, from 0 to 1 unless a custom score exceeds that range."""
        score_arrays = (
            scores
            for draws in self.record.questions.values()
            for scores in (draws.observed.score, draws.null.score)
        )
        radius = max(0.5, *(max(scores.max() - 0.5, 0.5 - scores.min()) for scores in score_arrays))
        return np.linspace(0.5 - radius, 0.5 + radius, _SCORE_BIN_COUNT + 1)

    def compute_score_histogram(self, scores: Array) -> Array:
        """Count `scores`, of any shape, in the bins of `score_bin_edges`.

        A score on an edge goes to the bin further from 0.5, so that a score equal to a cut-off is
        drawn beyond it.
        """
        half_count, width = _SCORE_BIN_COUNT // 2, self.score_bin_edges[1] - self.score_bin_edges[0]
        offsets = np.minimum(
            (np.abs(scores - 0.5) + TIE_TOLERANCE) // width, half_count - 1
        ).astype(int)
        bin_indices = np.where(scores >= 0.5, half_count + offsets, half_count - 1 - offsets)
        return np.bincount(bin_indices.ravel(), minlength=_SCORE_BIN_COUNT)

    def compute_null_histogram(
        self, question: str, participant_indices: int | slice = slice(None)
    ) -> Array:
        """Bin the null scores that p-values use: those of the participant's eligible runs."""
        result = self.question_results[question]
        return self.compute_score_histogram(
            result.draws.null.score[participant_indices][
                result.is_eligible_by_run[participant_indices, 1:]
            ]
        )

    def format_score(self, score: float, digits: int = 2) -> str:
        """Format `score`, adding decimals to `digits` until rounding crosses no cut-off."""
        delta = self.record.study.audit.delta
        texts = (f"{score:.{precision}f}" for precision in range(digits, 18))
        return next(
            text
            for text in texts
            if is_interesting(np.array([float(text), score]), delta).sum() != 1
        )

    def format_verdict_title(self, question: str) -> str:
        """Format a panel title: the question, and on a second line its verdict's p-values."""
        p_value_text = format_p_value_pair(self.trial_by_side.loc[question, "any"])
        return f"{self.question_titles[question]}\n{p_value_text}"

    def find_most_extreme_participant(self, question: str) -> int:
        """Find the participant index with the smallest p-value, then the largest |score - 0.5|."""
        rows = self.participants_by_question[question]
        return int(np.lexsort((-(rows["score"] - 0.5).abs(), rows["p_value"]))[0])

    def get_trajectories(self, question: str, participant_index: int) -> tuple[Array, Mask]:
        """Return a participant's forecasts and group mask in the trial and the example re-runs.

        Both arrays have shape (runs, days, slots). The mask is True where the question's indicator
        z is 1.
        """
        record, draws = self.record, self.record.questions[question]
        selection = np.s_[: int(record.day_counts[participant_index]), :, participant_index]

        def stack_runs(observed: Array, examples: Array) -> Array:
            return np.array([observed[selection], *np.moveaxis(examples[selection], -1, 0)])

        forecasts = stack_runs(record.select_arm(record.forecast, question), draws.example_forecast)
        if draws.group_mask is None or draws.example_group_mask is None:
            return forecasts, np.zeros(forecasts.shape, bool)
        return forecasts, stack_runs(draws.group_mask, draws.example_group_mask)

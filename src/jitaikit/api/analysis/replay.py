"""The public function `replay` and its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from jitaikit.analysis.audit.preconditions import can_resample
from jitaikit.api.arguments import coerce_arguments
from jitaikit.api.results import Result, record_inputs
from jitaikit.errors import InputError
from jitaikit.io.outputs import write_table
from jitaikit.io.tables import TableSource
from jitaikit.reports.replay_text import format_replay_summary
from jitaikit.study.study import Study, StudySource, read_study
from jitaikit.trial.loader import read_trial
from jitaikit.trial.log_checks import LogSummary, summarise_log
from jitaikit.trial.mismatch_causes import MismatchCause, diagnose_mismatches
from jitaikit.trial.replay import ReplayCheck, replay_trial
from jitaikit.trial.replay_table import build_replay_table


@dataclass(frozen=True)
class ReplayResult(Result):
    """The result of `replay`. `save` writes `decisions` as a single file.

    Attributes
    ----------
    decisions : DataFrame
        One row per decision, with `participant`, `day`, `slot`, `available`, `action`,
        `logged_probability`, the replayed `probability` and `advantage` forecast, any derived
        features, `departs` and `likely_cause`. At an unavailable decision, `probability` is the
        value that would have applied had it been available. `departs` is 1 if the probabilities
        differ by more than the tolerance, and missing if the decision was not checked.
    check : ReplayCheck
        Summary of the comparison. Its `status` is "matches", "departs", "no probabilities",
        "no seed" or "no algorithm". `checked` and `departures` count decisions, and `mean_error`
        and `largest_error` are absolute differences in probability.
    log_summary : LogSummary
        Counts of decisions, missing outcomes and incidents.
    causes : list of MismatchCause
        Likely causes of the departures.
    study : Study
        The study with which the log was replayed.
    resamples : bool
        Whether `audit` would use the resampling test.
    passed : bool
        True if the probabilities match and the actions are consistent with them.
    """

    decisions: pd.DataFrame
    check: ReplayCheck
    log_summary: LogSummary
    causes: list[MismatchCause]
    study: Study
    resamples: bool
    is_directory = False

    @property
    def is_private(self) -> bool:
        """True unless the study is marked as synthetic."""
        return not self.study.synthetic

    @property
    def passed(self) -> bool:
        """True if the probabilities match and the actions are consistent with them."""
        return self.check.status == "matches" and not self.log_summary.action_mismatch

    def departures(self, by: str = "day") -> pd.DataFrame:
        """Count the checked decisions and the departures in each group.

        Parameters
        ----------
        by : {"day", "date", "participant"}, default "day"
            Column of `decisions` by which to group. "day" is the participant day.

        Returns
        -------
        DataFrame
            The counts `checked` and `departures`, indexed by `by`.

        Raises
        ------
        InputError
            If `by` is not a column of `decisions`, as for "date" if the log has no dates.
        """
        if by not in self.decisions:
            raise InputError(f"`by` must be a column of `decisions`, such as 'day'; got {by!r}.")
        counts = self.decisions.groupby(by)["departs"].agg(checked="count", departures="sum")
        return counts.astype(int)

    def summary(self) -> str:
        """Return the comparison, and any departures with their likely causes, as plain text."""
        time_columns = {"date", "day"} & {*self.decisions} if self.check.departures else ()
        counts = {column: self.departures(column) for column in time_columns}
        return format_replay_summary(
            self.check, self.log_summary, self.study, self.causes, counts, self.resamples
        )

    def write(self, path: Path) -> None:
        """Write `decisions` to the staging file `path`."""
        write_table(self.decisions, path)


@coerce_arguments
@record_inputs
def replay(log: TableSource, study: StudySource, *, algorithm: Any = None) -> ReplayResult:
    """Check that an algorithm reproduces a log's probabilities of treatment.

    The algorithm receives the logged states, actions and rewards, and its probability is compared
    with the logged one at each available decision that is not a fallback. The tolerance is usually
    0.015; ``docs/audit.md`` gives the exceptions.

    Parameters
    ----------
    log : str, Path or DataFrame
        Trial log, with one row per decision.
    study : str, Path, mapping or Study
        Study that describes the log: a TOML file, a preset name or the equivalent settings.
    algorithm : str, Path, mapping, class or object, optional
        Algorithm that replaces the study's, in any form that `jitaikit.algorithm` accepts.

    Returns
    -------
    ReplayResult
        The comparison. A mismatch is reported in the result, and does not raise an exception.

    Raises
    ------
    InputError
        If the log, the study or the algorithm is invalid, or no algorithm is given or declared.
    """
    trial = read_trial(log, read_study(study), algorithm)
    replay_output = replay_trial(trial)
    causes = diagnose_mismatches(trial, replay_output) if replay_output.check.departures else []
    return ReplayResult(
        build_replay_table(trial, replay_output, causes),
        replay_output.check,
        summarise_log(trial),
        causes,
        trial.study,
        can_resample(trial, replay_output),
    )

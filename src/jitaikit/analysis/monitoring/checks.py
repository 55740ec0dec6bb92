"""The monitor's full set of checks on one trial."""

import datetime
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jitaikit.analysis.monitoring import feed_checks, policy_checks, randomisation_checks
from jitaikit.analysis.monitoring.calendar_log import CalendarLog
from jitaikit.analysis.monitoring.findings import Finding
from jitaikit.analysis.monitoring.randomisation_checks import NOT_RANDOMISED
from jitaikit.errors import InputError
from jitaikit.trial.replay import Replay
from jitaikit.trial.trial import Trial

# Across time zones, a served trial's log can extend this far past its last closed day.
_MAX_OPEN_DAYS = 3


class MonitorChecks:
    """The checks on one trial, given a replay of its algorithm on its log."""

    def __init__(self, trial: Trial, replay_result: Replay) -> None:
        self.calendar, self.replay_result = CalendarLog(trial), replay_result

    def iter_findings(self) -> Iterator[Finding]:
        """Yield the findings of every check except `detect_stale_log`, in reporting order."""
        calendar = self.calendar
        yield from policy_checks.detect_replay_mismatches(calendar, self.replay_result)
        yield from policy_checks.detect_late_updates(calendar)
        yield from policy_checks.detect_fallbacks(calendar)
        yield from policy_checks.detect_unlearned_decisions(calendar)
        yield from feed_checks.detect_feed_failures(calendar)
        yield from randomisation_checks.detect_decision_gaps(calendar)
        yield from randomisation_checks.detect_early_dropout(calendar)
        yield from randomisation_checks.detect_baseline_randomisation(calendar)
        yield from randomisation_checks.detect_deterministic_decisions(calendar, self.replay_result)
        yield from randomisation_checks.detect_message_limit_violations(calendar)
        yield from randomisation_checks.detect_action_rate_anomalies(calendar)

    @property
    def is_ongoing(self) -> bool:
        """Whether a participant on the log's last day has not reached the study's `days`."""
        calendar = self.calendar
        has_days_left = calendar.log.day_counts < (calendar.trial.study.days or np.inf)
        return bool((calendar.any_present[-1] & has_days_left).any())

    @property
    def default_as_of(self) -> datetime.date | None:
        """The study's `as_of`; None if it is unset, the log has no dates, or it is outdated."""
        calendar = self.calendar
        as_of, first_date = calendar.settings.as_of, calendar.log.first_date
        if not (as_of and first_date):
            return None
        return None if (as_of - first_date).days < calendar.batch.days - _MAX_OPEN_DAYS else as_of

    def detect_stale_log(self, as_of: datetime.date | None) -> list[Finding]:
        """Return a finding if an ongoing trial's log ends ``[monitor] days`` or more too early."""
        if as_of is None:
            return []
        if not (first_date := self.calendar.log.first_date):
            raise InputError(
                f"`as_of` is {as_of}, but the log has no dates to compare it with. "
                "Name the log's `date` column in [columns]."
            )
        first_missing_day, as_of_day = self.calendar.batch.days, (as_of - first_date).days
        if not self.is_ongoing or as_of_day - first_missing_day < self.calendar.settings.days - 1:
            return []
        detail = "The log has stopped."
        return [Finding("red", NOT_RANDOMISED, None, first_missing_day, as_of_day, detail)]

    def tabulate_daily_counts(self) -> pd.DataFrame:
        """Tabulate counts per calendar day. None reveals what the algorithm has learned."""
        calendar = self.calendar
        return pd.DataFrame(
            {
                "participants": calendar.any_present.sum(axis=1),
                "randomised": calendar.is_randomised.any(axis=1).sum(axis=1),
                "available": calendar.available.sum(axis=(1, 2)),
                "fallbacks": calendar.fallback_counts.sum(axis=1),
            }
        )

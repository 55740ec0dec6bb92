"""A trial, which pairs a log with an algorithm, and the reading of a log through its study."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jitaikit.core.batch_rows import assign_batch_rows
from jitaikit.core.contracts import Batch, Day
from jitaikit.core.derivations import Lag
from jitaikit.core.loop import Agent, run_agent
from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.core.model.variables import NET_REWARD, REWARD, Phase, Variables
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.core.switching_learner import infer_policy_nights
from jitaikit.core.trial_log import (
    LEARNED_FROM,
    POLICY,
    POLICY_LAG,
    TrialLog,
    align_to_clock_days,
    align_to_participant_days,
    get_forecast_names,
    record_trial_logs,
)
from jitaikit.environments.logged import LoggedEnvironment
from jitaikit.errors import InputError
from jitaikit.io.formats.sheets import normalise_column_name
from jitaikit.io.logs.reader import InvalidRows, read_log
from jitaikit.io.tables import TableSource
from jitaikit.study.algorithm import StudyAlgorithm, build_placeholder_algorithm
from jitaikit.study.study import Study
from jitaikit.utils.arrays import Array, Mask

# Minimum number of multi-decision days with a single outcome value for inferring a daily outcome.
_MIN_DAILY_OUTCOME_DAYS = 10


@dataclass(frozen=True)
class Trial:
    """A log and the algorithm, with its study, that is run on it.

    Masks have the log's shape, (days, slots, participants), unless stated otherwise.
    """

    log: TrialLog
    algorithm: StudyAlgorithm

    def __post_init__(self) -> None:
        if self.algorithm.schedule.weekday is not None and self.log.first_date is None:
            raise InputError("Updates on a weekday need dates. Name a `date` column in [columns].")

    @property
    def study(self) -> Study:
        return self.algorithm.study

    @property
    def variables(self) -> Variables:
        return self.algorithm.variables

    @property
    def learned_from_mask(self) -> Mask:
        """A mask that is false where the log says that the algorithm never learned from the row."""
        return np.broadcast_to(self.log.incidents.get(LEARNED_FROM, 1) != 0, self.log.present.shape)

    def build_batch(self, runs: range) -> Batch:
        """Build the batch, with each decision's policy if the log records its version or lag."""
        batch = self._build_scheduled_batch(runs)
        if POLICY_LAG in self.log.incidents:
            lags = align_to_clock_days(np.nan_to_num(self.log.incidents[POLICY_LAG]), batch, 0)
            nights = (np.arange(batch.days)[:, None, None] - lags.astype(int)).clip(0)
            batch = replace(batch, is_lag_only=True)
        elif POLICY in self.log.incidents:
            versions = align_to_clock_days(self.log.incidents[POLICY], batch, np.nan)
            nights = infer_policy_nights(
                versions, self.compute_scheduled_nights(), self.algorithm.pooled
            )
        else:
            return batch
        is_present = align_to_clock_days(self.log.present, batch, False)
        return replace(batch, policy_nights=np.where(is_present, nights, -1))

    def build_compact_batch(self, runs: range) -> Batch:
        """Build the batch, reusing rows across participants if the algorithm is fully pooled."""
        batch, algorithm = self.build_batch(runs), self.algorithm
        if not (
            any(batch.entry)
            and all(
                replace(algorithm, settings=settings).is_fully_pooled
                for settings in algorithm.settings_by_period
            )
        ):
            return batch
        # A row stays occupied until its rewards have arrived and no derivation depends on it.
        delays = algorithm.schedule.compute_learning_delays(batch.slots, has_daily_outcome=True)
        reward_delay = delays.max() + np.nanmax(self.log.values.get(REWARD_DELAY, 0), initial=0)
        derivation_delay = sum(
            derivation.get_max_delay_days(batch.slots)
            for derivation in self.variables.derivations.values()
        )
        memory_days = int(1 + reward_delay + derivation_delay)
        return assign_batch_rows(batch, self.log.day_counts, memory_days)

    def _build_scheduled_batch(self, runs: range) -> Batch:
        return self.log.build_batch(runs, self.algorithm.is_calendar_based)

    def select_participants(self, participant_indices: Sequence[int]) -> Self:
        return replace(self, log=self.log.select_participants(participant_indices))

    def with_sequential_ids(self) -> Self:
        """Renumber the participants from 1, so that duplicates get independent random draws."""
        ids = tuple(str(index + 1) for index in range(len(self.log.participants)))
        return replace(self, log=replace(self.log, participants=ids))

    def start_replay(
        self, seed_labels: Sequence[str | int] = (0,), batch: Batch | None = None
    ) -> tuple[Agent, Iterator[Day]]:
        """Return an agent and an iterator that feeds it the logged states, actions and rewards."""
        agent = Agent(self.algorithm, batch or self.build_batch(range(1)), seed_labels)
        return agent, run_agent(LoggedEnvironment(self.log, self.variables), agent)

    def record_logs(self, days: Iterator[Day], runs: range = range(1)) -> list[TrialLog]:
        """Record one log per run, with the forecasts, the reward and all derived variables."""
        names = {*self.study.variables.by_name, NET_REWARD, REWARD_DELAY} - {self.variables.action}
        logs = record_trial_logs(days, self.build_batch(runs), sorted(names), self.log.arms)
        return [
            replace(
                log,
                entry_days=self.log.entry_days,
                first_date=self.log.first_date,
                incidents=self.log.incidents,
            )
            for log in logs
        ]

    def drop_derived_values(self) -> Self:
        """Drop the logged copies of derived variables, so that the loop recomputes them.

        A logged lag is kept only where it cannot be recomputed, as on the first day.
        """
        derived, logged = self.variables.derivations, self.log.values
        values = {name: array for name, array in logged.items() if name not in derived}
        lags = [name for name in derived if name in logged and isinstance(derived[name], Lag)]
        if lags:
            undelayed = {name: array for name, array in values.items() if name != REWARD_DELAY}
            computed = with_derived_values(replace(self.log, values=undelayed), self.study).values
            values |= {lag: np.where(np.isnan(computed[lag]), logged[lag], np.nan) for lag in lags}
        return replace(self, log=replace(self.log, values=values))

    def compute_scheduled_nights(self, missed_count: int = 0) -> Array:
        """Compute the night of the last scheduled update before each day, with shape (clock days,).

        The last `missed_count` updates are skipped. Night 0 denotes the prior.
        """
        batch, schedule = self._build_scheduled_batch(range(1)), self.algorithm.schedule
        days = range(1, batch.days + 1)
        nights = [0, *(day for day in days if batch.should_update_after(day, schedule))]
        return np.array(nights)[(np.searchsorted(nights, days) - 1 - missed_count).clip(0)]

    def compute_off_schedule_mask(self) -> Mask:
        """Mark the decisions whose logged policy is not the scheduled one."""
        batch = self.build_batch(range(1))
        if batch.policy_nights is None:
            return np.zeros_like(self.log.present)
        nights, scheduled = batch.policy_nights, self.compute_scheduled_nights()
        is_off = (scheduled[nights] if batch.is_lag_only else nights) != scheduled[:, None, None]
        return (
            align_to_participant_days(is_off, batch, False, self.log.day_count) & self.log.present
        )

    def compute_updated_day_mask(self) -> Mask:
        """Mark the days whose last scheduled update had new data, with shape (days, participants).

        Days before a participant's first update are also marked.
        """
        log, batch, schedule = self.log, self.build_batch(range(1)), self.algorithm.schedule
        outcome, is_daily = self.variables.outcome or "", self.variables.has_daily_outcome
        values = {
            name: log.get_daily_values(name) if is_daily else log.values[name]
            for name in (outcome, REWARD_DELAY)
            if name in log.values
        }
        is_usable = log.available & self.learned_from_mask & ~np.isnan(values.get(outcome, 0.0))
        delays = np.fmax(
            schedule.compute_learning_delays(log.slot_count, is_daily)[:, None],
            values.get(REWARD_DELAY, 0),
        )
        delays = np.broadcast_to(delays, is_usable.shape).astype(float)
        delays = align_to_clock_days(delays, batch, 0.0)
        day, slot, participant_index = np.nonzero(align_to_clock_days(is_usable, batch, False))
        night = np.minimum(day + delays[day, slot, participant_index], batch.days).astype(int)
        has_arrival = np.zeros((batch.days + 1, len(log.participants)), dtype=bool)
        has_arrival[night, participant_index] = True
        if self.algorithm.pooled:
            has_arrival[:] = has_arrival.any(axis=1, keepdims=True)
        entry_days = batch.days_before_entry[:, 0]
        updated_mask = np.empty((batch.days, 1, len(entry_days)), dtype=bool)
        is_updated = np.ones(len(entry_days), dtype=bool)
        has_new_data = np.zeros(len(entry_days), dtype=bool)
        for day_index in range(batch.days):
            is_updated |= day_index <= entry_days
            updated_mask[day_index, 0] = is_updated
            has_new_data |= has_arrival[day_index]
            if batch.should_update_after(day_index + 1, schedule):
                is_updated, has_new_data = has_new_data, np.zeros_like(has_new_data)
        return align_to_participant_days(updated_mask, batch, False, log.day_count)[:, 0]


def with_derived_values(log: TrialLog, study: Study) -> TrialLog:
    """Add the reward and the derived variables to a log, and repeat daily values at every slot."""
    trial = Trial(replace(log, incidents={}), build_placeholder_algorithm(study))
    return replace(log, values=trial.record_logs(trial.start_replay()[1])[0].values)


def with_graph_variables(log: TrialLog, study: Study) -> TrialLog:
    """Replace a log's values by the graph's variables. A daily variable has a single slot."""
    graph, values = study.causal_graph, {}
    assert graph
    if study.variables.costs or graph.variables.keys() & study.variables.derivations.keys():
        log = with_derived_values(log, study)
    for name, variable in graph.variables.items():
        if not variable.is_observed:
            raise InputError(
                f"{name} is unobserved, so its effects cannot be fitted. Fit a graph without it; "
                "its influence then stays in the other coefficients and the residuals."
            )
        if name != graph.action:
            key = NET_REWARD if variable.column == REWARD and study.variables.costs else name
            if variable.phase.is_per_slot:
                values[name] = log.values[key]
            else:
                _check_one_value_per_day(key, log)
                values[name] = log.get_daily_values(key)
    return replace(log, values=values)


def read_study_log(
    source: TableSource,
    study: Study,
    should_read_forecasts: bool = False,
    extra_transforms: Mapping[str, ColumnTransform] | None = None,
    should_read_as_known: bool = False,
    invalid_rows: list[InvalidRows] | None = None,
) -> TrialLog:
    """Read and validate the study's variables from a log.

    Parameters
    ----------
    source : TableSource
        File path or data frame.
    study : Study
        Supplies the columns and the variables.
    should_read_forecasts : bool, default False
        Whether to read the algorithm's forecast columns too, if the log has them.
    extra_transforms : mapping of str to ColumnTransform, optional
        Additional variables to read, by name.
    should_read_as_known : bool, default False
        Whether to read values as the algorithm observed them, instead of as later corrected.
    invalid_rows : list of InvalidRows, optional
        If given, invalid rows are dropped and appended to this list instead of raising an error.
    """
    variables, columns = study.variables, study.columns
    transforms = {
        name: variable.column_transform
        for name, variable in variables.by_name.items()
        if variable.column_transform
    }
    transforms |= extra_transforms or {}
    if should_read_forecasts:
        names = get_forecast_names(len(variables.arms))
        forecast_columns = get_forecast_names(len(variables.arms), study.audit.forecast_column)
        for name, column in zip(names, forecast_columns, strict=True):
            transforms[name] = ColumnTransform(column=column, optional=True)
    if should_read_as_known:
        copies = {normalise_column_name(column): copy for column, copy in columns.as_known.items()}
        for name, transform in transforms.items():
            column = copies.get(normalise_column_name(transform.column), transform.column)
            transforms[name] = transform.model_copy(update={"column": column})
        columns = columns.model_copy(update={"in_study": columns.known_in_time or columns.in_study})
    log = read_log(
        source, columns, study.slots, transforms, study.days, variables.outcome, invalid_rows
    )
    for name in variables.get_names_in_phases(Phase.MORNING, Phase.NIGHT):
        if name in log.values:
            _check_one_value_per_day(name, log)
    outcome = variables.outcome
    if outcome and study.outcome and not (study.outcome.seen or variables[outcome].column):
        _check_outcome_not_daily(log.values[outcome], log)
    return log


def is_beyond_rounding_error(low: Array, high: Array) -> Mask:
    """Test elementwise whether `high` exceeds `low` by more than a relative tolerance of 1e-9."""
    return high - low > 1e-9 * np.fmax(abs(low), abs(high))


def _check_one_value_per_day(name: str, log: TrialLog) -> None:
    low, high = np.fmin.reduce(log.values[name], axis=1), log.get_daily_values(name)[:, 0]
    if (has_conflict := is_beyond_rounding_error(low, high)).any():
        index, day = np.argwhere(has_conflict.T)[0]
        raise InputError(
            f"{name} has one value a day, but participant {log.participants[index]} has "
            f"{low[day, index]:g} and {high[day, index]:g} on day {day + 1}. Declare it as seen "
            "`before` or `after` each decision, or leave it blank where it does not apply."
        )


def _check_outcome_not_daily(outcome: Array, log: TrialLog) -> None:
    """Reject an outcome, shaped as `log.action`, that appears daily but has no declared phase.

    Read per slot, it would attribute a day's outcome to one decision, or count it repeatedly.
    """
    is_observed = ~np.isnan(outcome)
    low, high = np.fmin.reduce(outcome, axis=1), np.fmax.reduce(outcome, axis=1)
    if (high > low).any() or not is_observed.any():
        return
    row_number, row_count = log.present.cumsum(axis=1), log.present.sum(axis=1, keepdims=True)
    is_multi_decision = is_observed.any(axis=1) & (log.available.sum(axis=1) > 1)
    is_on_one_row = any((row_number == number)[is_observed].all() for number in (row_count, 1))
    is_repeated = (is_observed.sum(axis=1) > 1) & (high != np.nanmedian(high))
    if (is_multi_decision if is_on_one_row else is_repeated).sum() >= _MIN_DAILY_OUTCOME_DAYS:
        raise InputError(
            'The outcome has one value a day. If that is the whole day\'s, add seen = "night" to '
            '[outcome]. If it belongs to the decision on its row alone, add seen = "after".'
        )

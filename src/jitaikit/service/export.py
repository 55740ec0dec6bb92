"""Conversion of a trial's events to a log and a study file that every command accepts."""

import datetime
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jitaikit.core.model.variables import Phase
from jitaikit.core.trial_log import get_forecast_names
from jitaikit.errors import InputError
from jitaikit.io.dates import EPOCH
from jitaikit.io.formats.sheets import normalise_column_name
from jitaikit.service.columns import DELAY_FIELD, RESERVED_COLUMNS, ServedColumns
from jitaikit.service.study_protocol import derive_algorithm_seed
from jitaikit.study.algorithm import StudyAlgorithm
from jitaikit.study.study import Study, build_default_columns, read_study
from jitaikit.utils import limits
lazy from jitaikit.service.event_log import Event, EventLog

_DAY_KEY = ["participant", "date"]
# Name of the column with the values that the algorithm received, which corrections do not change.
_AS_KNOWN = "{}_as_known"


def export_trial(db: str | Path) -> tuple[pd.DataFrame, dict[str, Any], pd.DataFrame]:
    """Return the log, study settings and history of the trial in `db`, as in `ExportResult`.

    Raise `InputError` if its algorithm has observed no decision.
    """
    with closing(EventLog(db, is_writer=False)) as event_log:
        builder = _ExportBuilder()
        for event in event_log.iter_events():
            builder.add_event(event)
    if not any(builder.decisions.columns["known_in_time"]):
        raise InputError(f"{event_log.name} contains no decisions yet.")
    nights = builder.nights.pop_frame(_DAY_KEY)
    log = builder.build_log(nights)
    return log, builder.build_settings(log), builder.build_history(log, nights)


class _KeyedTable:
    """A table with keyed rows. Columnar storage takes a third of the memory of a dict per row."""

    def __init__(self) -> None:
        self.index_by_key: dict[tuple[Any, ...], int] = {}
        self.columns: dict[str, list[Any]] = defaultdict(list)

    def update_row(self, key: tuple[Any, ...], cells: dict[str, Any]) -> None:
        index = self.index_by_key.setdefault(key, len(self.index_by_key))
        for name, cell in cells.items():
            if (missing_count := index + 1 - len(column := self.columns[name])) > 0:
                column.extend([None] * missing_count)
            column[index] = cell

    def pop_frame(self, key_names: list[str]) -> pd.DataFrame:
        """Convert the table to a data frame, emptying it column by column to limit memory."""
        frame = pd.DataFrame(list(self.index_by_key), columns=key_names)
        self.index_by_key.clear()
        series = {name: pd.Series(self.columns.pop(name)) for name in [*self.columns]}
        return frame.join(pd.DataFrame(series))


class _ExportBuilder:
    """An accumulator of events, which must be added in the order of the event log."""

    study: Study
    columns: ServedColumns

    def __init__(self) -> None:
        self.decisions, self.nights = _KeyedTable(), _KeyedTable()
        self.start_by_id: dict[str, str] = {}
        self.history_events: list[Event] = []
        self.last_closed_date: datetime.date | None = None
        # Exported names of the columns that the study does not read, by (column, suffix).
        self.extra_names: dict[tuple[str, str], str] = {}

    def add_event(self, event: Event) -> None:
        kind, body, participant, date, slot, _ = event
        day_key = sys.intern(participant or ""), sys.intern(date or "")
        if kind == "decision":
            self.decisions.update_row((*day_key, slot), self._build_decision_row(event))
        elif kind == "closed":
            self.last_closed_date = datetime.date.fromisoformat(date or "")
        elif kind == "delivery":
            self.decisions.update_row((*day_key, slot), body)
        elif kind == "outcome":
            night: dict[str, Any] = {}
            row = {} if slot else night
            for column, cell in body["values"].items():
                target = night if self.columns.phase_by_column.get(column) is Phase.NIGHT else row
                target[self._resolve_name(column, "after" if slot else "night")] = cell
                if column in body["known"]:
                    target[_AS_KNOWN.format(column)] = cell
            for row_slot, delay in body["delays"].items():
                if (row_slot == "0") == self.study.variables.has_daily_outcome:
                    (night if row_slot == "0" else row)["reward_arrives"] = delay
            if slot:
                self.decisions.update_row((*day_key, slot), row)
            if night:
                self.nights.update_row(day_key, night)
        else:
            self.history_events.append(event)
            if kind == "study":
                self.study_body, self.study = body, read_study(body["study"])
                self.columns = ServedColumns(self.study)
                arm_count = len(self.study.variables.arms)
                self.forecast_columns = get_forecast_names(arm_count, "advantage")
            elif kind == "participant":
                self.start_by_id[body["participant"]] = body["start"]

    def _resolve_name(self, column: str, suffix: str) -> str:
        """Return the exported name of `column`, appending `suffix` until it is unique.

        An extra column must not collide with a reserved column, a derived feature, or an extra
        column of the same name that was sent in another phase.
        """
        if column in self.columns.variables_by_column and column not in RESERVED_COLUMNS:
            return column
        if (column, suffix) not in self.extra_names:
            variables = self.study.variables.by_name.values()
            transforms = (variable.column_transform for variable in variables)
            existing_names = [
                *RESERVED_COLUMNS,
                *self.columns.probability_columns,
                *self.forecast_columns,
                *self.extra_names.values(),
                *(transform.column for transform in transforms if transform),
                *map(_AS_KNOWN.format, self.columns.variables_by_column),
            ]
            name = column
            while normalise_column_name(name) in map(normalise_column_name, existing_names):
                name += f"_{suffix}"
            self.extra_names[column, suffix] = name
        return self.extra_names[column, suffix]

    def _build_decision_row(self, event: Event) -> dict[str, Any]:
        body, response = event.body, event.body["answer"]
        probability = response["probability"]
        probabilities = probability if isinstance(probability, list) else [probability]
        return {
            "received": event.received,
            "available": int(body["available"] and not body["paused"]),
            "action": response["action"],
            **dict(zip(self.columns.probability_columns, probabilities, strict=True)),
            **dict(zip(self.forecast_columns, body.get("advantage", ()), strict=False)),
            "fallback": int(response["fallback"]),
            "policy": response["policy"],
            "delivered": response["action"],
            **{name: body[name] for name in ("timezone", "reason", "nights_behind")},
            **{name: int(body[name]) for name in ("paused", "known_in_time")},
            **{self._resolve_name(name, "as_sent"): cell for name, cell in body["values"].items()},
        }

    def build_log(self, nights: pd.DataFrame) -> pd.DataFrame:
        columns, arms = self.columns, self.study.variables.arms
        log = self.decisions.pop_frame([*_DAY_KEY, "slot"]).merge(nights, how="left", on=_DAY_KEY)
        column_order = [
            *RESERVED_COLUMNS,
            *columns.probability_columns,
            *columns.variables_by_column,
            *map(_AS_KNOWN.format, columns.post_action_columns),
            *self.forecast_columns,
            *log,
        ]
        log = log.reindex(columns=list(dict.fromkeys(column_order)))
        dates = pd.to_datetime(log["date"])
        start_dates = pd.to_datetime(log["participant"].map(self.start_by_id))
        log["day"] = (dates - start_dates).dt.days + 1
        log["reward_arrives"] = (
            log["reward_arrives"].fillna(columns.default_row[DELAY_FIELD]).astype(int)
        )
        log["learned_from"] = self._compute_learned_mask(log, dates, start_dates).astype(int)
        self._use_first_morning_values(log)
        observed_rows = log[log["known_in_time"] == 1]
        for column in columns.post_action_columns:
            latest, received = observed_rows[column], observed_rows[_AS_KNOWN.format(column)]
            if ((latest == received) | (latest.isna() & received.isna())).all():
                del log[_AS_KNOWN.format(column)]
        if len(arms) > 2:
            for name in "action", "delivered":
                log[name] = np.array(arms, object)[log[name]]
        return log.sort_values([*_DAY_KEY, "slot"], ignore_index=True)

    def _use_first_morning_values(self, log: pd.DataFrame) -> None:
        """Set morning columns, in place, to the day's first values, which the algorithm used.

        If any reported value differs, the reported column is kept as ``{column}_as_sent``.
        """
        phases = self.columns.phase_by_column
        if morning_columns := [column for column in phases if phases[column] is Phase.MORNING]:
            first_rows = log.sort_values("known_in_time", ascending=False, kind="stable")
            first_rows = first_rows.drop_duplicates(_DAY_KEY)[[*_DAY_KEY, *morning_columns]]
            aligned_rows = log[_DAY_KEY].merge(first_rows, how="left", on=_DAY_KEY)
            for column, first_values in aligned_rows[morning_columns].items():
                if (log[column].notna() & (log[column] != first_values)).any():
                    log[f"{column}_as_sent"] = log[column]
                log[column] = first_values

    def _compute_learned_mask(
        self, log: pd.DataFrame, dates: pd.Series, start_dates: pd.Series
    ) -> pd.Series:
        """Compute whether the algorithm learned from each row of `log`.

        If a group's update failed after the last policy that it used, no reward that was due after
        that policy was learned from.
        """
        learned_mask, study = pd.Series(True, log.index), self.study
        ordinals, start_ordinals = (
            (series - pd.Timestamp(EPOCH)).dt.days + EPOCH.toordinal()
            for series in (dates, start_dates)
        )
        delays = study.updates.compute_learning_delays(
            study.slots, study.variables.has_daily_outcome
        )
        due_ordinals = ordinals + np.maximum(log["reward_arrives"], delays[log["slot"] - 1])
        for group, failure_ordinal in self._find_failed_updates().items():
            group_mask = (start_ordinals == group) | (not group)
            policy_ordinal = (ordinals - 1 - log["nights_behind"])[group_mask].max()
            if policy_ordinal < failure_ordinal:
                learned_mask &= ~group_mask | (due_ordinals <= policy_ordinal)
        return learned_mask

    def _find_failed_updates(self) -> dict[int, int]:
        """Return the date ordinal of the last failed update, by `PolicyManager` group."""
        return {
            event.body["start"]: datetime.date.fromisoformat(event.date or "").toordinal()
            for event in self.history_events
            if event.kind == "failed update"
        }

    def build_settings(self, log: pd.DataFrame) -> dict[str, Any]:
        study, settings = self.study, dict(self.study_body["study"])
        columns = build_default_columns(study.variables.arms)
        names = ["date", "fallback", "known_in_time", "reward_arrives"]
        if log["nights_behind"].any() or self._find_failed_updates():
            names.append("nights_behind")
        if not log["learned_from"].all():
            names.append("learned_from")
        columns |= {name: name for name in names}
        columns |= {"first_date": min(self.start_by_id.values()), "first_day": 1, "first_slot": 1}
        columns |= {"in_study": True, "missing": [], "decimal": "."}
        if as_known_columns := {
            column: _AS_KNOWN.format(column)
            for column in self.columns.variables_by_column
            if _AS_KNOWN.format(column) in log
        }:
            columns["as_known"] = as_known_columns
        if study.days is None and np.diff(np.unique(log["day"])).max(initial=0) > 1:
            # With `days` set, the log reader accepts rows after a gap. The extra day keeps every
            # participant from appearing to have finished.
            settings["days"] = int(max(log["day"].max(), self._count_closed_days())) + 1
        audit = {**settings.get("audit", {}), "forecast_column": "advantage"}
        audit.pop("algorithm_seed", None)
        assert study.algorithm
        # Withhold the seed if the algorithm's draws determine actions, which it would then predict.
        probabilities = log.loc[log["available"] == 1, self.columns.probability_columns].to_numpy()
        if study.algorithm.probability_bounds != (0, 1) or not (
            StudyAlgorithm(study, study.algorithm).draws_own or np.isin(probabilities, (0, 1)).any()
        ):
            audit["algorithm_seed"] = derive_algorithm_seed(self.study_body["secret"])
        if due_date := self._get_last_due_date():
            settings["monitor"] = {**settings.get("monitor", {}), "as_of": str(due_date)}
        return {**settings, "columns": columns, "audit": audit}

    def _count_closed_days(self) -> int:
        first_date = datetime.date.fromisoformat(min(self.start_by_id.values()))
        return (self.last_closed_date - first_date).days + 1 if self.last_closed_date else 0

    def _get_last_due_date(self) -> datetime.date | None:
        """Return the last closed date, capped at the final day of those who have not withdrawn."""
        status_by_id = {
            event.participant: event.body.get("status")
            for event in self.history_events
            if event.kind == "participant"
        }
        starts = [
            start
            for participant, start in self.start_by_id.items()
            if status_by_id.get(participant) != "withdrawn"
        ]
        if not (self.last_closed_date and starts):
            return None
        duration = datetime.timedelta((self.study.days or limits.MAX_DAYS) - 1)
        return min(self.last_closed_date, datetime.date.fromisoformat(max(starts)) + duration)

    def build_history(self, log: pd.DataFrame, nights: pd.DataFrame) -> pd.DataFrame:
        rows: list[tuple[Any, ...]] = []
        for index, event in enumerate(self.history_events):
            body, kind = event.body, event.kind
            if kind == "study":
                dates = (str(change.get("date")) for change in body["study"].get("changes", ()))
                kind, body = "amendment" if index else "begun", {"changes": " ".join(dates)}
            elif kind == "failed update":
                body = {}
            detail = ", ".join(
                f"{name}: {value}"
                for name, value in body.items()
                if value and name != "participant"
            )
            rows.append(
                (event.received, body.get("status", kind), event.participant, event.date, detail)
            )
        nights = nights.set_index(_DAY_KEY)
        for key, cells in nights[~nights.index.isin(log.set_index(_DAY_KEY).index)].iterrows():
            detail = ", ".join(f"{name}: {cell}" for name, cell in cells.dropna().items())
            rows.append((None, "night with no decision", *key, detail))
        return pd.DataFrame(rows, columns=["received", "event", "participant", "date", "detail"])

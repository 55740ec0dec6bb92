"""Settings that describe a log's file format and the roles of its columns."""

import datetime
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import AfterValidator, Field, field_validator, model_validator

from jitaikit.core.model.arms import DEFAULT_ARM_LABELS
from jitaikit.core.model.column_transforms import CellLabel
from jitaikit.utils.limits import MAX_ARMS
from jitaikit.utils.settings import ArmProbabilities, Settings, validate_arm_probabilities

RowErrorKind = Literal[
    "treated while unavailable",
    "duplicate",
    "non-finite",
    "other action",
    "missing action",
    "missing availability",
    "missing probability",
    "impossible probability",
    "wrong date",
    "after the last day",
]


_get_timezone_names = cache(available_timezones)


def _validate_timezone(name: str) -> str:
    if name not in _get_timezone_names():
        raise ValueError(f'"{name}" is not a time zone; write one like "America/Detroit"')
    return name


TimeZoneName = Annotated[str, AfterValidator(_validate_timezone)]


class FileSettings(Settings):
    """Parsing options that cannot always be inferred from a file."""

    sheet: str | None = None
    # None means the encoding that the file declares, or else UTF-8.
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    timezone: TimeZoneName | None = None
    # Missing-value codes. Any list, even an empty one, asserts that there are no others.
    missing: tuple[CellLabel, ...] | None = None

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f'"{encoding}" is not an encoding; write one like "cp1252"') from None
        return encoding


class Columns(FileSettings):
    """The study file's ``[columns]`` table, documented in ``docs/logs.md``."""

    # If this and the time columns are omitted, each row is a separate participant.
    participant: str | None = None
    action: str
    # Arm labels, the reference first. Optional for two arms coded as 0 and 1, or no and yes.
    action_labels: tuple[CellLabel, ...] | None = Field(None, min_length=2, max_length=MAX_ARMS)
    available: str | None = None
    # True asserts that no row is padding.
    in_study: str | Literal[True] | None = None
    # A column name or a constant, or a list with one of either per arm.
    probability: str | float | tuple[str, ...] | ArmProbabilities | None = None
    probability_of: Literal["treating", "action taken"] = "treating"

    day: str | None = None
    slot: str | None = None
    counter: str | None = None
    timestamp: str | None = None
    date: str | None = None
    # Day 1 of the trial's calendar, if it precedes every participant's first day.
    first_date: datetime.date | None = None
    first_day: int | None = None
    first_slot: int | None = None
    first_counter: int | None = None
    slot_labels: tuple[CellLabel, ...] = ()
    slot_starts: tuple[datetime.time, ...] = ()

    reward_arrives: str | None = None
    # Column that is 1 where the probability did not come from the algorithm.
    fallback: str | None = None
    # Column with the version of the policy that made the decision.
    policy: str | None = None
    # Column that is 0 where the algorithm never learned from the row.
    learned_from: str | None = None
    # Column with the policy lag: the number of nights not yet processed. Overrides `policy`.
    nights_behind: str | None = None
    # Column that is 0 where the algorithm never received the decision.
    known_in_time: str | None = None
    # Maps a column to the one with its values as the algorithm received them, before correction.
    as_known: dict[str, str] = Field(default_factory=dict)
    # True asserts that the logged actions are the sampled ones, even if a test of the log rejects.
    actions_as_drawn: bool = False
    exclude: tuple[RowErrorKind, ...] = ()

    @field_validator("probability", mode="before")
    @classmethod
    def _validate_probability(cls, value: Any) -> Any:
        is_probability = isinstance(value, int | float) and 0 < value < 1
        if isinstance(value, list | tuple) and not all(isinstance(item, str) for item in value):
            return validate_arm_probabilities(tuple(value))
        if not (value is None or isinstance(value, str | list | tuple) or is_probability):
            raise ValueError(
                f"give a column's name, or a number above 0 and below 1; got {value!r}"
            )
        return value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        time_settings = [name for name in ("day", "counter", "timestamp") if getattr(self, name)]
        if self.participant is None and (time_settings or self.slot):
            raise ValueError("`participant` is missing; name the column of ids")
        if len(time_settings) > 1:
            raise ValueError(
                "give the time in one way: `day` and `slot`, `date` and `slot`, `counter`, "
                f"or `timestamp`; got `{'` and `'.join(time_settings)}`"
            )
        for setting, other in (("counter", "slot"), ("timestamp", "date"), ("slot_starts", "slot")):
            if getattr(self, setting) and getattr(self, other):
                raise ValueError(f"`{other}` cannot be used with `{setting}`; remove one")
        for setting, prerequisite in (
            ("first_day", "day"),
            ("first_slot", "slot"),
            ("slot_labels", "slot"),
            ("first_counter", "counter"),
            ("slot_starts", "timestamp"),
        ):
            if getattr(self, setting) not in (None, ()) and not getattr(self, prerequisite):
                raise ValueError(f"`{setting}` has no meaning without `{prerequisite}`")
        if any(start.tzinfo for start in self.slot_starts) or any(
            start >= next_start for start, next_start in pairwise(self.slot_starts)
        ):
            raise ValueError(
                "`slot_starts` must be strictly increasing times of day without a time zone, "
                f'like ["04:00", "16:00"]; got {", ".join(map(str, self.slot_starts))}'
            )
        if isinstance(self.probability, float) and self.probability_of != "treating":
            raise ValueError(
                'a constant `probability` requires probability_of = "treating"; '
                f'got "{self.probability_of}"'
            )
        arm_count, probability = len(self.arms), self.probability
        if isinstance(probability, tuple):
            # The reference arm's column is optional.
            min_count = arm_count - 1 if self.get_probability_columns() else arm_count
            if not min_count <= len(probability) <= arm_count:
                raise ValueError(
                    f"`probability` needs an entry for each of the {arm_count} arms; "
                    f"got {len(probability)}"
                )
            self._check_probability_order()
            if self.probability_of != "treating":
                raise ValueError("`probability_of` has no meaning with a probability for each arm")
        elif arm_count > 2 and probability and self.probability_of != "action taken":
            raise ValueError(
                "with several arms, `probability` lists a column or a constant for each, or is one "
                f'column with probability_of = "action taken"; got {probability!r}'
            )
        for labels in (self.action_labels or (), self.slot_labels):
            if len({label.casefold() for label in labels}) < len(labels):
                raise ValueError(f"the labels {list(labels)} must differ from each other")
        return self

    def _check_probability_order(self) -> None:
        """Reject probability columns whose names end in the arm labels in a different order."""
        names, labels = self.get_probability_columns(), self.action_labels or ()
        labels = tuple(label.casefold() for label in labels[len(labels) - len(names) :])
        suffixes = [
            max(filter(name.casefold().endswith, labels), key=len, default="") for name in names
        ]
        # The digit in `probability_1` may be an arm's index rather than its label.
        is_indexed = all(name.startswith("probability_") and name[-1].isdigit() for name in names)
        if not is_indexed and sorted(suffixes) == sorted(labels) and tuple(suffixes) != labels:
            raise ValueError(
                f"list the `probability` columns in the order of `action_labels`; got {names}"
            )

    @property
    def arms(self) -> tuple[str, ...]:
        """Arm labels, or indices as text if unlabelled. Two arms always have the default labels."""
        probabilities = self.probability if isinstance(self.probability, tuple) else ()
        labels = self.action_labels or tuple(map(str, range(len(probabilities))))
        return labels if len(labels) > 2 else DEFAULT_ARM_LABELS

    @property
    def has_time_column(self) -> bool:
        return any((self.day, self.counter, self.timestamp, self.date))

    @property
    def is_served(self) -> bool:
        """Whether the log is a served trial's export, the only kind with `known_in_time`."""
        return bool(self.known_in_time)

    def get_probability_columns(self) -> list[str]:
        entries = self.probability if isinstance(self.probability, tuple) else [self.probability]
        return [entry for entry in entries if isinstance(entry, str)]

    def get_required_columns(self) -> list[str]:
        """Return the names of the columns that the log must have."""
        timing = (self.day, self.slot, self.counter, self.timestamp, self.date, self.reward_arrives)
        names = (self.participant, self.action, self.available, self.in_study, *timing)
        incidents = self.fallback, self.policy, self.learned_from, self.nights_behind
        return [name for name in (*names, *incidents) if isinstance(name, str)]

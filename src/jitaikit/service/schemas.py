"""The service's request and response models, and the errors that map to HTTP status codes.

A rejected request changes nothing. The models' names, and any docstrings that they are given, are
part of the OpenAPI schema.
"""

import datetime
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
)

from jitaikit.errors import InputError
from jitaikit.io.column_settings import TimeZoneName
from jitaikit.utils import limits
from jitaikit.utils.settings import Probability, Settings

MAX_ABSOLUTE_VALUE = 1e15


class NotFoundError(InputError):
    """The participant or decision does not exist (HTTP 404)."""


class ConflictError(InputError):
    """The request conflicts with the stored state (HTTP 409)."""


class DatabaseUnavailableError(InputError):
    """The database is unreachable or locked (HTTP 503). The request may be retried."""


def _validate_year(date: datetime.date) -> datetime.date:
    if not 1970 < date.year < 2200:
        raise ValueError("the year must be from 1971 to 2199; write a date like 2027-01-31")
    return date


_Printable = StringConstraints(pattern=r"^[^\x00-\x1f]*$")
Name = Annotated[str, Field(min_length=1, max_length=100), _Printable]
Id = Annotated[Name, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Date = Annotated[datetime.date, AfterValidator(_validate_year)]
Slot = Annotated[int, Field(ge=1)]
Arm = Annotated[int, Field(ge=0)]
Number = Annotated[float, Field(ge=-MAX_ABSOLUTE_VALUE, le=MAX_ABSOLUTE_VALUE)]
Cell = Number | Annotated[str, Field(max_length=200), _Printable] | None
Cells = Annotated[dict[Name, Cell], Field(max_length=2 * limits.MAX_FEATURES)]
Status = Literal["active", "paused", "withdrawn"]


def coerce_cells(values: Any) -> Any:
    """Convert a mapping or Series to a dict of Python scalars, with None for missing values."""
    if not isinstance(values, Mapping | pd.Series):
        return {} if values is None else values
    cells = {
        name: cell.item() if isinstance(cell, np.generic) else cell for name, cell in values.items()
    }
    return {name: None if pd.isna(cell) is True else cell for name, cell in cells.items()}


class _Request(Settings):
    model_config = ConfigDict(defer_build=False)


class Enrolment(_Request):
    participant: Id
    start: Date = Field(description="The participant's day 1.")
    timezone: TimeZoneName | None = None


class StatusChange(_Request):
    participant: Id
    status: Status | None = None
    timezone: TimeZoneName | None = None


class Participant(BaseModel):
    participant: str
    start: datetime.date
    timezone: str | None = None
    status: Status = "active"


class DecisionRequest(_Request):
    participant: Id
    date: Date = Field(description="The participant's own.")
    slot: Slot
    available: bool = True
    values: Cells = Field(default_factory=dict, description="By the log's columns.")


class OwnDecision(DecisionRequest):
    action: Arm
    probability: Probability | list[Probability] = Field(description="Of treating, or by arm.")


class Answer(BaseModel):
    action: int = Field(description="0 is not to treat. With several arms, the arm's number.")
    probability: float | list[float] = Field(description="Of treating, or of each of several arms.")
    policy: int = Field(description="The trial's day after which it was made; 0 is the prior.")
    fallback: bool


class OutcomeReport(_Request):
    participant: Id
    date: Date
    slot: Slot | None = Field(default=None, description="Left out for a night's values.")
    values: Cells


class DeliveryReport(_Request):
    participant: Id
    date: Date
    slot: Slot
    delivered: Arm = Field(default=0, description="The action that reached them: 0 for nothing.")


class UpdateRequest(_Request):
    date: Date = Field(description="The day to close, with all before it.")


class Update(BaseModel):
    policy: int
    failed: bool = Field(description="If so, the last policy stays in force.")

"""The transform from a log's column to a variable's value."""

from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import Settings


def _coerce_label(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


# The text of a cell. A study file may write 1 for "1".
CellLabel = Annotated[str, BeforeValidator(_coerce_label)]


class ColumnTransform(Settings):
    """A column and its numeric transform, whose steps apply in the order of the fields."""

    column: str
    equals: tuple[CellLabel, ...] | None = Field(default=None, min_length=1)
    if_missing: float | None = None
    minimum: float | None = None
    maximum: float | None = None
    log_offset: float | None = None
    centre: float = 0.0
    scale: float = 1.0
    # If the log lacks the column, omit the variable instead of raising an error.
    optional: bool = False

    @model_validator(mode="after")
    def _validate_scale_and_bounds(self) -> Self:
        if self.scale == 0:
            raise ValueError("`scale` divides the value, so it cannot be 0")
        if self.minimum is not None and self.maximum is not None and self.minimum > self.maximum:
            raise ValueError(f"`minimum` is above `maximum`: {self.minimum} > {self.maximum}")
        return self

    @property
    def transform_settings(self) -> dict[str, Any]:
        """The non-default settings that change a value; empty for the identity transform."""
        names = ColumnTransform.model_fields.keys() - {"column", "optional"}
        return self.model_dump(include=names, exclude_defaults=True)

    @cached_property
    def is_identity(self) -> bool:
        return not self.transform_settings

    @property
    def description(self) -> str:
        """The column's name with the steps that change its units, as text for reports."""
        text = self.column
        if self.equals:
            text = f"the chance that {text} is {' or '.join(self.equals)}"
        if self.log_offset is not None:
            text = f"log({text} + {self.log_offset:g})" if self.log_offset else f"log({text})"
        if self.centre:
            text = f"({text} - {self.centre:g})"
        return text if self.scale == 1 else f"{text} / {self.scale:g}"

    def transform(self, raw: Array) -> Array:
        """Apply the steps after `equals`, element-wise.

        The result is infinite where `raw` is infinite, even if it is clipped, and where a step has
        no finite result. A missing value stays NaN unless `if_missing` is set.
        """
        if self.if_missing is not None:
            raw = np.where(np.isnan(raw), self.if_missing, raw)
        result = raw if self.minimum is None else np.maximum(raw, self.minimum)
        result = result if self.maximum is None else np.minimum(result, self.maximum)
        with np.errstate(all="ignore"):
            result = result if self.log_offset is None else np.log(self.log_offset + result)
            result = (result - self.centre) / self.scale
        return np.where(np.isinf(raw) | (np.isnan(result) & ~np.isnan(raw)), np.inf, result)

    def invert_transform(self, value: Array) -> Array:
        """Invert the scaling, centring and logarithm, element-wise. Clipping is ignored."""
        raw = value * self.scale + self.centre
        return raw if self.log_offset is None else np.exp(raw) - self.log_offset

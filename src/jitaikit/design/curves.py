"""Time-varying inputs of the sample size formula, such as the effect or the availability."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import Settings

# If |mean(h)| is at most this fraction of the range of h, `mean` does not determine the curve.
_MIN_RELATIVE_MEAN = 0.01


class CurveSettings(Settings):
    """A constant (`mean`), linear (with `initial`) or quadratic (with `turning_day` too) curve.

    With d the day counted from 0, the curve is ``initial + (mean - initial) h(d) / mean(h)``, where
    ``h(d) = d`` if it is linear and ``h(d) = d (d - 2 (turning_day - 1))`` if it is quadratic.
    """

    mean: float | None = None
    initial: float | None = None
    turning_day: float | None = None
    # Alternative to the other fields: one value per day or per decision.
    values: tuple[float, ...] | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _check_field_combination(self) -> Self:
        if self.values is None:
            is_valid = self.mean is not None and (
                self.initial is not None or self.turning_day is None
            )
        else:
            is_valid = self.mean is None and self.initial is None and self.turning_day is None
        if not is_valid:
            raise ValueError(
                "give `mean` alone, `mean` and `initial`, or `mean`, `initial` and `turning_day`; "
                "or else only a list of values"
            )
        return self

    @property
    def is_time_varying(self) -> bool:
        return len(set(self.values or ())) > 1 or self.initial not in (None, self.mean)

    def evaluate(
        self, day_count: int, slot_count: int, name: str, is_log_scale: bool = False
    ) -> Array:
        """Evaluate the curve at each decision, with shape (day_count * slot_count,).

        If `is_log_scale`, the logarithm follows the polynomial and is returned. `name` identifies
        the curve in error messages.
        """
        values = np.array(self.values or [x for x in (self.mean, self.initial) if x is not None])
        if is_log_scale and values.min() <= 0:
            raise InputError(f"The {name} must be above 0; got {values.min():g}.")
        values = np.log(values) if is_log_scale else values
        decision_count = day_count * slot_count
        if self.values and len(values) not in (day_count, decision_count):
            raise InputError(
                f"The {name} has {len(values)} values. Give one, or one for each of the "
                f"{day_count} days or {decision_count} decisions. Write decimals with a point."
            )
        if self.values or not self.is_time_varying:
            values = values if self.values else values[:1]
            return values.repeat(decision_count // len(values))
        day = np.arange(day_count)
        h = day if self.turning_day is None else day * (day - 2 * (self.turning_day - 1))
        if abs(h.mean()) <= _MIN_RELATIVE_MEAN * np.ptp(h):
            raise InputError(
                f"The {name} cannot have mean {self.mean:g} and initial value {self.initial:g}: it "
                "needs several days, and a turning day that is not near a third of them."
            )
        mean, initial = values
        return (initial + (mean - initial) * h / h.mean()).repeat(slot_count)

    @property
    def term_count(self) -> int | None:
        """Number of terms of the requested polynomial, or None for a list of values."""
        if self.values:
            return None
        return sum(value is not None for value in (self.mean, self.initial, self.turning_day))


def _parse_curve(source: Any) -> Any:
    """Parse a number, a list, or text such as `0.1`, `0.1,0.2` or `mean=0.1,initial=0`."""
    if isinstance(source, Mapping | CurveSettings):
        return source
    if isinstance(source, str):
        source = [part.strip() for part in source.split(",")]
        if any("=" in part for part in source):
            pairs = (part.partition("=") for part in source)
            return {name.strip().replace("-", "_"): value for name, _, value in pairs}
    values = np.ravel(source).tolist()
    return {"mean": values[0]} if len(values) == 1 else {"values": values}


Curve = Annotated[CurveSettings, BeforeValidator(_parse_curve)]

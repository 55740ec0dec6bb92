"""The base class of user-written settings, their validation and their common field types."""

from collections.abc import Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, get_args, get_origin

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from jitaikit.errors import InputError


class Settings(BaseModel):
    """An immutable settings record that rejects non-finite numbers and unknown keys.

    A misspelt key would otherwise leave its setting at the default without warning.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _wrap_scalars_in_list_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return data | {name: as_list(data[name]) for name in _find_list_fields(cls) if name in data}


def as_list(value: Any) -> Any:
    """Wrap a string or number in a list, and return any other value unchanged.

    R passes a vector of length one as a scalar, and users often omit the brackets.
    """
    return [value] if isinstance(value, str | int | float) else value


def drop_none_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `values` that are not None, which stands for "not given"."""
    return {name: value for name, value in values.items() if value is not None}


@cache
def _find_list_fields(model: type[BaseModel]) -> list[str]:
    """Find the fields that accept only a variable-length sequence, or that and None."""

    def is_list_type(hint: Any) -> bool:
        if get_origin(hint) is UnionType:
            return all(option is NoneType or is_list_type(option) for option in get_args(hint))
        return get_origin(hint) is list or (get_origin(hint) is tuple and get_args(hint)[-1] is ...)

    return [name for name, field in model.model_fields.items() if is_list_type(field.annotation)]


def validate_settings[Model: BaseModel](
    data: Any, model: type[Model], source_name: str, context: Any = None
) -> Model:
    """Validate `data` as a `model`, passing `context` to its validators.

    Raises
    ------
    InputError
        If validation fails. The message begins with `source_name` and lists each invalid setting.
    """
    try:
        return model.model_validate(data, context=context)
    except ValidationError as error:
        lines = [f"{source_name} has settings that cannot be used:"]
        for detail in error.errors():
            setting = ".".join(str(part) for part in detail["loc"])
            reason = detail["msg"].removeprefix("Value error, ")
            if detail["type"] == "extra_forbidden":
                reason = "there is no such setting; check its spelling and its section"
            lines.append(f"  {setting}: {reason}" if setting else f"  {reason}")
        raise InputError("\n".join(lines)) from error


def _validate_bounds_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"give the lower bound first; got {list(bounds)}")
    return bounds


def validate_arm_probabilities(probabilities: tuple[float, ...]) -> tuple[float, ...]:
    """Check that two or more probabilities sum to 1 within about 0.01, and normalise them."""
    is_non_negative = all(isinstance(p, int | float) and p >= 0 for p in probabilities)
    if len(probabilities) < 2 or not is_non_negative or abs(sum(probabilities) - 1) > 0.0101:
        raise ValueError(
            "give a probability for each arm, the reference first, adding up to 1; "
            f"got {list(probabilities)}"
        )
    return tuple(p / sum(probabilities) for p in probabilities)


Probability = Annotated[float, Field(ge=0, le=1)]
PositiveFloat = Annotated[float, Field(ge=1e-50, le=1e50)]
ArmProbabilities = Annotated[tuple[Probability, ...], AfterValidator(validate_arm_probabilities)]
ProbabilityBounds = Annotated[
    tuple[Probability, Probability], AfterValidator(_validate_bounds_order)
]
# Maps a variable to (centre, scale). Its standardised value is (value - centre) / scale.
Scales = dict[str, tuple[float, PositiveFloat]]

"""The terms of a linear model and their priors, as a study file specifies them."""

from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from jitaikit.core.model.terms import Term, parse_term
from jitaikit.core.model.variables import Variables
from jitaikit.errors import InputError
from jitaikit.stats.regression import Prior
from jitaikit.utils.settings import PositiveFloat, Settings


def check_variance_or_sd(variance: object, sd: object, prefix: str = "") -> None:
    """Raise `ValueError` unless exactly one is set. `prefix` precedes both names in the message."""
    if (variance is None) == (sd is None):
        raise ValueError(f"give either {prefix}variance or {prefix}sd")


BetweenSd = Annotated[float, Field(ge=0, le=1e50)]


class TermPrior(Settings):
    """The normal prior of a term. For an advantage term, a list has one number per active arm."""

    mean: float | tuple[float, ...] = 0.0
    variance: PositiveFloat | tuple[PositiveFloat, ...] | None = None
    sd: PositiveFloat | tuple[PositiveFloat, ...] | None = None
    # With pooling, the standard deviation of participants' coefficients around the population's.
    between_sd: BetweenSd | tuple[BetweenSd, ...] | None = None

    def expand_by_arm(
        self, arm_count: int, default_between_sd: float
    ) -> list[tuple[float, float, float]]:
        """List the mean, the variance and the between-participant variance for each arm."""
        between_sd = default_between_sd if self.between_sd is None else self.between_sd
        parameters: Any = self.mean, self.variance or self.sd, between_sd
        columns = [
            value if isinstance(value, tuple) else (float(value),) * arm_count
            for value in parameters
        ]
        for values in columns:
            if len(values) != arm_count:
                raise InputError(
                    f"A list in a prior needs {arm_count} number{'s' * (arm_count > 1)} here; "
                    f"got {list(values)}."
                )
        return [
            (mean, variance_or_sd if self.variance else variance_or_sd**2, sd**2)
            for mean, variance_or_sd, sd in zip(*columns, strict=True)
        ]

    @model_validator(mode="after")
    def _check_variance_or_sd(self) -> Self:
        check_variance_or_sd(self.variance, self.sd)
        return self


def _check_distinct_terms(priors: dict[str, TermPrior]) -> dict[str, TermPrior]:
    if len({tuple(sorted(parse_term(text))) for text in priors}) < len(priors):
        raise ValueError("a term is listed twice; the order of a product's factors is ignored")
    return priors


Priors = Annotated[dict[str, TermPrior], Field(min_length=1), AfterValidator(_check_distinct_terms)]


class Coefficient(NamedTuple):
    """A term with its independent normal prior and its between-participant variance."""

    term: Term
    mean: float
    variance: float
    between_variance: float = 0.0


def build_coefficients(
    priors: dict[str, TermPrior],
    variables: Variables,
    arm_count: int = 1,
    default_between_sd: float = 0.0,
) -> list[Coefficient]:
    """Build one coefficient per arm and term, ordered by arm and then by term."""
    parameters = {
        text: prior.expand_by_arm(arm_count, default_between_sd) for text, prior in priors.items()
    }
    return [
        Coefficient(variables.resolve_term(text), *by_arm[arm])
        for arm in range(arm_count)
        for text, by_arm in parameters.items()
    ]


def build_prior(model: list[Coefficient]) -> Prior:
    """Build the joint normal prior of independent coefficients."""
    moments = [(coefficient.mean, coefficient.variance) for coefficient in model]
    return Prior.from_variances(*np.transpose(moments))

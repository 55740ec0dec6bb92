"""Power of the primary analysis of a trial whose randomisation probabilities are fixed in advance.

The formulas are those of Liao et al. (2016) for a continuous outcome and Cohn et al. (2023) for a
binary one. At each decision, tau is the availability, rho the randomisation probability, w the
weight, f the basis of the effect and e = f' beta the effect. With sums over the decisions::

    M = sum of w tau mu f f',    S = sum of w^2 tau mu v f f' / (rho (1 - rho)),

each participant adds (M beta)' S^-1 (M beta) to the non-centrality parameter of an F test.

For a continuous outcome, mu = v = 1 and w = rho (1 - rho). For a binary outcome, mu is the base
rate, v = (1 - rho) exp(-e) + rho - mu and w = rho (1 - rho) exp(rho e).
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from pydantic import Field, model_validator
from scipy.special import fdtri, ncfdtr

from jitaikit.design.curves import Curve, CurveSettings
from jitaikit.errors import InputError
from jitaikit.utils import limits
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import Settings

MAX_SAMPLE_SIZE = 10_000_000
_MAX_TERM_COUNT, _TOLERANCE = 3, 1e-9


class PlannedTrial(Settings):
    """Inputs of the sample size formula."""

    days: int = Field(ge=1, le=limits.MAX_DAYS)
    slots: int = Field(ge=1, le=limits.MAX_SLOTS)
    probability: Curve
    availability: Curve
    # Continuous outcome: the standardised effect, and its standard deviation between participants.
    effect: Curve | None = None
    spread: float = Field(default=0, ge=0)
    # Binary outcome: its probability without treatment, and the risk ratio of treatment.
    base_rate: Curve | None = None
    ratio: Curve | None = None
    # Includes the intercept. Default: the number of terms of the effect or of the base rate.
    controls: int | None = Field(default=None, ge=1, le=limits.MAX_FEATURES)
    level: float = Field(default=0.05, ge=1e-9, le=0.5)
    power: float = Field(default=0.8, gt=0, le=0.9999)

    @model_validator(mode="after")
    def _check_field_combination(self) -> Self:
        is_continuous = self.effect and not self.base_rate and not self.ratio
        is_binary = self.base_rate and self.ratio and not self.effect
        if not (is_continuous or is_binary):
            raise ValueError(
                "give either `effect`, in standard deviations, or for a binary outcome both "
                "`base_rate` and `ratio`"
            )
        if self.spread and not (self.effect and self.effect.term_count == 1):
            raise ValueError("`spread` is for a constant effect on a continuous outcome")
        if self.power <= self.level:
            raise ValueError(f"`power` must be above `level` ({self.level:g}); got {self.power:g}")
        return self


@dataclass(frozen=True)
class PowerFormula:
    """Power and required sample size of a planned trial."""

    plan: PlannedTrial
    # Use w = 1, as `effects` does, instead of the papers' weights.
    has_equal_weights: bool = False

    def _evaluate_curve(self, curve: CurveSettings, name: str, is_log_scale: bool = False) -> Array:
        return curve.evaluate(self.plan.days, self.plan.slots, name, is_log_scale)

    @cached_property
    def effect(self) -> Array:
        """Standardised effect or log risk ratio, with shape (decisions,)."""
        if self.plan.effect:
            return self._evaluate_curve(self.plan.effect, "effect")
        assert self.plan.ratio
        return self._evaluate_curve(self.plan.ratio, "ratio", is_log_scale=True)

    @cached_property
    def _log_base_rate(self) -> Array:
        rate = self.plan.base_rate
        return (
            self._evaluate_curve(rate, "base rate", is_log_scale=True) if rate else 0 * self.effect
        )

    def _build_basis(self, values: Array, curve: CurveSettings | None) -> Array:
        """Build the polynomial basis, with shape (decisions, terms), for the `values` of `curve`.

        A list of values gets the lowest degree that reproduces it, or else a quadratic.
        """
        by_day = values.reshape(self.plan.days, -1)
        time = np.arange(len(values)) // (1 if np.ptp(by_day, axis=1).any() else self.plan.slots)
        max_count = min((curve and curve.term_count) or _MAX_TERM_COUNT, time[-1] + 1)
        basis = np.vander(2 * time / max(time[-1], 1) - 1, max_count, increasing=True)
        for term_count in range(max_count if curve and curve.term_count else 1, max_count):
            fitted = basis[:, :term_count] @ np.linalg.lstsq(basis[:, :term_count], values)[0]
            if np.abs(fitted - values).max() < _TOLERANCE:
                return basis[:, :term_count]
        return basis

    @cached_property
    def _basis(self) -> Array:
        """Basis f of the effect, with shape (decisions, terms)."""
        return self._build_basis(self.effect, self.plan.effect or self.plan.ratio)

    @property
    def term_count(self) -> int:
        return self._basis.shape[1]

    @cached_property
    def control_count(self) -> int:
        rate_term_count = self._build_basis(self._log_base_rate, self.plan.base_rate).shape[1]
        return self.plan.controls or max(self.term_count, rate_term_count)

    @cached_property
    def _noncentrality(self) -> float:
        """Non-centrality parameter per participant, in the notation of the module docstring.

        If the effect has standard deviation s between participants, (s / beta)^2 is added to the
        reciprocal.
        """
        plan, f, mu = self.plan, self._basis, np.exp(self._log_base_rate)
        tau = self._evaluate_curve(plan.availability, "availability")
        rho = self._evaluate_curve(plan.probability, "probability")
        _check_unit_interval("availability", tau, (tau > -_TOLERANCE) & (tau < 1 + _TOLERANCE))
        _check_unit_interval("probability", rho, (rho > 0) & (rho < 1))
        if np.linalg.matrix_rank(f.T * tau @ f) < self.term_count:
            raise InputError("The availability is above 0 on too few days to estimate this effect.")
        beta = np.linalg.solve(f.T * tau @ f, f.T * tau @ self.effect)
        e, v, w = f @ beta, np.ones(len(f)), rho * (1 - rho)
        if plan.ratio:
            _check_unit_interval("base rate", mu, mu < 1)
            treated_rate = mu * np.exp(self.effect)
            _check_unit_interval("rate when treated", treated_rate, treated_rate < 1)
            v, w = (1 - rho) * np.exp(-e) + rho - mu, w * np.exp(rho * e)
        w = np.ones(len(f)) if self.has_equal_weights else w
        score_mean = f.T * (w * tau * mu) @ e  # M beta
        score_covariance = f.T * (w**2 * tau * mu * v / (rho * (1 - rho))) @ f  # S
        noncentrality = float(score_mean @ np.linalg.solve(score_covariance, score_mean))
        if not noncentrality > 0:
            raise InputError(
                "No trial can detect an `effect` of 0 or a `ratio` of 1. Give the smallest effect "
                "of interest."
            )
        if plan.spread:
            return 1 / (1 / noncentrality + (plan.spread / beta[0]) ** 2)
        return noncentrality

    @property
    def min_sample_size(self) -> int:
        """Smallest sample size at which the F test has a denominator degree of freedom."""
        return self.control_count + self.term_count + 1

    def compute_power(self, sample_size: int) -> float:
        """Compute the power of the F test with `sample_size` participants."""
        if sample_size < self.min_sample_size:
            raise InputError(
                f"This analysis needs at least {self.min_sample_size} participants; "
                f"got {sample_size}."
            )
        df = self.term_count, sample_size - self.control_count - self.term_count
        critical_value = fdtri(*df, 1 - self.plan.level)
        noncentrality = sample_size * self._noncentrality
        # SciPy returns NaN where the type II error rate underflows.
        return float(1 - np.nan_to_num(ncfdtr(*df, noncentrality, critical_value)))

    @cached_property
    def required_sample_size(self) -> int:
        """Smallest sample size that reaches the target power."""
        upper_bound = self.min_sample_size
        while self.compute_power(upper_bound) < self.plan.power:
            if (upper_bound := 2 * upper_bound) > MAX_SAMPLE_SIZE:
                raise InputError("This effect is too small: it needs millions of participants.")
        sizes = range(self.min_sample_size, upper_bound + 1)
        return sizes[bisect_left(sizes, self.plan.power, key=self.compute_power)]


def tabulate_power(formula: PowerFormula, requested_sizes: Sequence[int]) -> pd.DataFrame:
    """Tabulate power at the required size and `requested_sizes`, or else a grid around it."""
    required = formula.required_sample_size
    for size in requested_sizes:
        limits.check_count("The number of participants", size, MAX_SAMPLE_SIZE)
    grid = (max(round(required * eighths / 8), formula.min_sample_size) for eighths in range(2, 13))
    table = pd.DataFrame({"participants": sorted({required, *(requested_sizes or grid)})})
    return table.assign(
        days=formula.plan.days,
        analysis="primary analysis",
        power=table["participants"].map(formula.compute_power),
    )


def _check_unit_interval(name: str, values: Array, valid_mask: Array) -> None:
    if not valid_mask.all():
        raise InputError(
            f"The {name} must be between 0 and 1 throughout, and reaches "
            f"{values[~valid_mask][0]:.3g}."
        )

"""Distribution families of a variable: normal, binary, count and bounded integer.

An equation gives a variable's mean, and its family maps that mean to a value in its support. Each
value is a function of one uniform variate, so runs with common random numbers stay paired.
"""

from math import inf
from typing import NamedTuple

import numpy as np
lazy from scipy.stats import binom, poisson

from jitaikit.utils.arrays import Array

# Integer data are inferred to be bounded if this fraction and this count of them equal the maximum.
_MIN_CEILING_FRACTION, _MIN_CEILING_COUNT = 0.01, 5


class Family(NamedTuple):
    """The support of a variable: all reals, or if `low` is finite the integers `low` to `high`."""

    low: float = -inf
    high: float = inf

    @property
    def is_integer(self) -> bool:
        return self.low > -inf

    @property
    def graph_attribute(self) -> str:
        """The node attribute that declares this family in a graph file."""
        names = {NORMAL: "normal", BINARY: "binary", COUNT: "count"}
        return names.get(self) or f'bounded="{self.low:.0f}..{self.high:.0f}"'

    def contains(self, values: Array) -> bool:
        """Return whether all `values` other than NaN are in the support."""
        observed = values[~np.isnan(values)]
        return not self.is_integer or bool(
            (observed == observed.round().clip(self.low, self.high)).all()
        )

    def draw(self, mean: Array, uniform: Array) -> Array:
        """Draw Bernoulli, binomial or Poisson values, for a variable with no recorded residuals.

        `mean` is clipped to the bounds, and broadcasts with the uniform variates `uniform`.
        """
        excess, span = mean.clip(self.low, self.high) - self.low, self.high - self.low
        if span == 1:
            return self.low + (uniform < excess)
        if span == inf:
            return self.low + poisson.ppf(uniform, excess)
        return self.low + binom.ppf(uniform, span, excess / span)

    def shift_mean(self, value: Array, old_mean: Array, new_mean: Array, uniform: Array) -> Array:
        """Shift a recorded integer y from mean m to mean n, within the bounds l and h.

        The shifted value is::

            l + (y - l) (n - l) / (m - l)            if n < m
            h - (h - y) (h - n) / (h - m)            if n > m and h is finite
            y + (n - m) (y - l + n - m) / (n - l)    if n > m and h is infinite

        In the last case a large count gains more, so the variance grows with the mean. `uniform`
        then rounds the value stochastically, so its expectation follows the mean and it equals y
        if n = m. All arguments broadcast together.
        """
        old_mean, new_mean = old_mean.clip(self.low, self.high), new_mean.clip(self.low, self.high)
        change = new_mean - old_mean
        down_slope = (value - self.low) / np.maximum(old_mean - self.low, 1e-12)
        if self.high == inf:
            up_slope = (value - self.low + change) / np.maximum(new_mean - self.low, 1e-12)
        else:
            up_slope = (self.high - value) / (self.high - old_mean + 1e-12)
        shifted = np.floor(value + change * np.where(change < 0, down_slope, up_slope) + uniform)
        return shifted.clip(self.low, self.high)


NORMAL, BINARY, COUNT = Family(), Family(0, 1), Family(0, inf)


def infer_family(values: Array) -> Family:
    """Infer the family of logged `values` of any shape, ignoring NaN."""
    observed = values[~np.isnan(values)]
    if not len(observed) or not COUNT.contains(observed):
        return NORMAL
    if BINARY.contains(observed):
        return BINARY
    low, high = float(observed.min()), float(observed.max())
    min_count = max(_MIN_CEILING_COUNT, _MIN_CEILING_FRACTION * len(observed))
    has_ceiling = (observed == high).sum() >= min_count
    return Family(low, high) if has_ceiling and low < high else COUNT

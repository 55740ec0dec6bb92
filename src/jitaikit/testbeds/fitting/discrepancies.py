"""Differences between a fitted testbed and its log that are both significant and large."""

from typing import NamedTuple

import pandas as pd

# With a large log, a difference can be statistically significant and still too small to matter,
# so it must also exceed a tolerance.
_MODE_FREQUENCY_TOLERANCE = 0.05
_SD_RELATIVE_TOLERANCE = 0.15
_TOTAL_VARIATION_TOLERANCE = 0.15
# Fraction of a series' points that may lie outside their simulation intervals.
_MAX_OUTSIDE_FRACTION = 0.25
_SERIES_STATISTICS = "mean by day", "participant's mean", "autocorrelation"


class Discrepancies(NamedTuple):
    """One variable's discrepancies. A field is None or empty if the testbed matches the log.

    Attributes
    ----------
    mode_frequency, standard_deviation : Series or None
        The statistic's row of the check table.
    total_variation : float or None
        Total variation distance between the logged and simulated histograms, over the bins whose
        logged frequency is outside its simulation interval.
    outside_interval_masks : dict of str to Series of bool
        For each discrepant series statistic, the points outside their simulation intervals.
    """

    mode_frequency: pd.Series | None
    standard_deviation: pd.Series | None
    total_variation: float | None
    outside_interval_masks: dict[str, pd.Series]


def find_discrepancies(checks: pd.DataFrame) -> Discrepancies:
    """Find the discrepancies in one variable's rows of the table from `build_check_table`."""
    checks = checks.assign(
        outside=~checks["real"].between(checks["low"], checks["high"]),
        gap=(checks["real"] - checks["simulated"]).abs(),
    )
    groups = dict(list(checks.groupby("statistic")))
    mode, sd = groups["share at"].iloc[0], groups["standard deviation"].iloc[0]
    total_variation = groups["share of values"].query("outside")["gap"].sum() / 2
    outside_masks = {name: groups[name]["outside"] for name in _SERIES_STATISTICS if name in groups}
    is_mode_discrepant = mode["outside"] and mode["gap"] > _MODE_FREQUENCY_TOLERANCE
    is_sd_discrepant = sd["outside"] and sd["gap"] > _SD_RELATIVE_TOLERANCE * sd["real"]
    return Discrepancies(
        mode_frequency=mode if is_mode_discrepant else None,
        standard_deviation=sd if is_sd_discrepant else None,
        total_variation=total_variation if total_variation > _TOTAL_VARIATION_TOLERANCE else None,
        outside_interval_masks={
            name: mask
            for name, mask in outside_masks.items()
            if mask.sum() > max(_MAX_OUTSIDE_FRACTION * len(mask), 2)
        },
    )

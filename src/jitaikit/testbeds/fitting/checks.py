"""Predictive checks of a fitted testbed, by simulating the trial with the logged actions."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

from jitaikit.causal.testbed import Testbed
from jitaikit.core.loop import simulate_days
from jitaikit.core.trial_log import TrialLog
from jitaikit.environments.testbed import TestbedEnvironment
from jitaikit.testbeds.prespecified_actions import PrespecifiedActions
from jitaikit.utils.arrays import Array

RUN_COUNT, MAX_AUTOCORRELATION_LAG, MAX_BIN_COUNT = 100, 7, 15
# Bounds the memory that one batch of runs uses.
_MAX_VALUES_PER_BATCH = 10_000_000


def build_check_table(testbed: Testbed, log: TrialLog, seed: int) -> pd.DataFrame:
    """Compare statistics of the log with their distribution over `RUN_COUNT` simulated trials.

    The columns are `variable`, `statistic`, `at` (the day, value, participant number or lag),
    `real` (the logged statistic), `simulated` (the mean over runs), and `low` and `high` (the 2.5%
    and 97.5% quantiles over runs).
    """
    environment = TestbedEnvironment(replace(testbed.remove_missingness(), available_fraction=None))
    batch_size = max(_MAX_VALUES_PER_BATCH // sum(values.size for values in log.values.values()), 1)
    batch_tables: dict[str, list[pd.DataFrame]] = {name: [] for name in testbed.models}
    for first_run in range(0, RUN_COUNT, batch_size):
        runs = range(first_run, min(first_run + batch_size, RUN_COUNT))
        for name, values in _simulate_with_logged_actions(environment, log, runs, seed).items():
            batch_tables[name].append(_compute_statistics(values, log.values[name]))
    tables = {}
    for name, batches in batch_tables.items():
        simulated, logged = pd.concat(batches, axis=1), log.values[name]
        tables[name] = pd.DataFrame(
            {
                "real": _compute_statistics(logged[..., None], logged)[0],
                "simulated": simulated.mean(axis=1),
                "low": simulated.quantile(0.025, axis=1),
                "high": simulated.quantile(0.975, axis=1),
            }
        ).dropna()
    return pd.concat(tables).reset_index(names=["variable", "statistic", "at"])


def _simulate_with_logged_actions(
    environment: TestbedEnvironment, log: TrialLog, runs: range, seed: int
) -> dict[str, Array]:
    """Simulate each variable in shape (days, slots, participants, runs), with the log's NaNs."""
    graph = environment.testbed.graph
    values = {name: np.empty((*logged.shape, len(runs))) for name, logged in log.values.items()}
    batch = log.build_batch(runs, use_calendar=False)
    algorithm = PrespecifiedActions(log.action, log.arms)
    for day in simulate_days(environment, algorithm, batch, [seed, "fit checks"]):
        for node in graph.nodes:
            if node.name != graph.action:
                values[node.name][day.number - 1, max(node.slot - 1, 0)] = day.get_value(node)
    for name, logged in log.values.items():
        values[name][np.isnan(logged)] = np.nan
    return values


def _compute_statistics(values: Array, logged: Array) -> pd.DataFrame:
    """Compute the check statistics of one variable.

    Parameters
    ----------
    values : ndarray, shape (days, slots, participants, runs)
        Values to summarise, NaN where `logged` is.
    logged : ndarray, shape (days, slots, participants)
        Logged values, which define the histogram bins and the mode.

    Returns
    -------
    DataFrame
        One column per run, indexed by statistic and by the point at which it is evaluated.
    """
    observed = logged[~np.isnan(logged)]
    unique_values, counts = np.unique(observed, return_counts=True)
    # The outer bins are centred on the log's extremes, with an overflow bin beyond each.
    bin_count = min(MAX_BIN_COUNT, len(unique_values))
    bin_width = np.ptp(observed) / (bin_count - 1) if bin_count > 1 else 1.0
    samples = values[~np.isnan(logged)].T
    bins = np.rint((samples - observed.min()) / bin_width).clip(-1, bin_count).astype(int) + 1
    histograms = np.array([np.bincount(run_bins, minlength=bin_count + 2) for run_bins in bins]).T
    bin_centres = observed.min() + bin_width * np.arange(-1, bin_count + 1)
    mode = unique_values[counts.argmax()]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # An all-NaN slice should have a NaN mean.
        daily_means = np.nanmean(values, axis=1)
        participant_means = np.nanmean(daily_means, axis=0)
        deviations = daily_means - participant_means
        lags = range(1, min(MAX_AUTOCORRELATION_LAG, len(daily_means) - 1) + 1)
        autocovariances = [
            np.nanmean(deviations[lag:] * deviations[:-lag], axis=(0, 1)) for lag in lags
        ]
        statistics = {
            "mean by day": (np.nanmean(daily_means, axis=1), range(1, len(daily_means) + 1)),
            "share of values": (histograms / len(observed), bin_centres),
            "share at": (np.isclose(samples, mode).mean(axis=1)[None], [mode]),
            "standard deviation": (samples.std(axis=1)[None], [0]),
            "participant's mean": (participant_means, range(1, len(participant_means) + 1)),
            "autocorrelation": (autocovariances / np.nanmean(deviations**2, axis=(0, 1)), lags),
        }
    return pd.concat(
        {
            name: pd.DataFrame(rows, np.array(points, float))
            for name, (rows, points) in statistics.items()
        }
    )

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.small_trials import make_study, simulate_trial

from jitaikit.analysis.audit.forecasts import Forecasts
from jitaikit.analysis.audit.scores import compute_scores
from jitaikit.study.study import read_study
from jitaikit.trial.loader import read_trial


def add_batch_axes(rows):
    """Append participant and run axes of length 1 to `rows`, whose shape is (days, slots)."""
    return np.array(rows)[..., None, None]


def test_type_1_score_matches_manual_calculation():
    forecast = add_batch_axes([[1.0, 1, -1], [-3, 1, 1], [5, 5, 5], [2, 2, -9], [4, 4, 4]])
    available = add_batch_axes([[1, 1, 1], [1, 1, 1], [1, 0, 0], [1, 1, 0], [1, 1, 1]]) == 1
    update_mask = np.array([[True]] * 4 + [[False]])
    # Day 3 has one decision and day 5 no update. Days 1, 2 and 4 have means 1/3, -1/3 and 2.
    smoothed = compute_scores(Forecasts(forecast, available), update_mask)
    assert_allclose(np.ravel(smoothed), [2 / 3, (1 / 3 - 4 / 3 + 16 * 2) / 21, 3])
    unsmoothed = compute_scores(Forecasts(forecast, available), update_mask, "plain")
    assert unsmoothed.score == pytest.approx(10 / 12)


def test_type_2_score_matches_manual_calculation():
    forecast = add_batch_axes([[3.0, 1], [3, 1], [0, 9], [0, 0], [7, 7]])
    group = add_batch_axes([[1.0, 0], [1, 0], [1, 0], [1, np.nan], [1, 1]])
    available, update_mask = np.ones_like(forecast, bool), np.ones((5, 1), bool)
    # The windows give 3 - 1, 2 - 11/3 and 1 - 5. Those of days 4 and 5 lack two decisions at z = 0.
    actual = compute_scores(Forecasts(forecast, available, group), update_mask)
    assert_allclose(np.ravel(actual), [1 / 3, (2 - 4 * 5 / 3 - 9 * 4) / 14, 3])
    update_mask[:2] = False
    assert_allclose(
        np.ravel(compute_scores(Forecasts(forecast, available, group), update_mask))[::2], [0, 2]
    )


def test_tied_forecasts_have_neutral_score():
    forecast, group = np.full((4, 5, 1, 1), 0.1), add_batch_axes([[1.0, 1, 1, 0, 0]] * 4)
    assert (
        compute_scores(Forecasts(forecast, forecast > 0, group), np.ones((4, 1), bool)).score == 0.5
    )


@pytest.mark.parametrize(("update_interval", "stale_days"), [(1, [4, 5, 6, 7, 9]), (3, [7, 8, 9])])
def test_updated_day_mask_requires_data_in_last_scheduled_update(update_interval, stale_days):
    log = simulate_trial(participant_count=1, day_count=12).assign(steps=1.0, available=1)
    log.loc[log["day"].isin([3, 4, 5, 6, 8]), "steps"] = np.nan
    update_mask = read_trial(
        log, read_study(make_study(updates={"every": update_interval}))
    ).compute_updated_day_mask()
    assert (np.flatnonzero(~update_mask) + 1).tolist() == stale_days

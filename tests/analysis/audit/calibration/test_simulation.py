import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import binomtest

from jitaikit.analysis.audit.calibration.simulation import (
    compute_clopper_pearson_interval,
    compute_rejection_rates,
)


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 20), (7, 100), (9, 9)])
def test_clopper_pearson_interval_matches_scipy(success_count, trial_count):
    assert_allclose(
        compute_clopper_pearson_interval(success_count, trial_count),
        binomtest(success_count, trial_count).proportion_ci(),
        atol=1e-9,
    )


def test_rejection_rates_exclude_and_count_trials_without_verdict():
    audits = pd.DataFrame(
        {"count": [0.05, 0.5, np.nan], "eligible": [4, 6, 0], "flagged": [2, 0, 0]}
    )
    rates = compute_rejection_rates(audits, "count")
    actual = [rates[name] for name in ("trials", "no_verdict", "rate", "participant_rate")]
    assert actual == [3, 1, 0.5, 0.2]

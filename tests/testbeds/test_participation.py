import pandas as pd
import pytest
from numpy.testing import assert_allclose


@pytest.mark.parametrize(("text", "expected"), [("0.3,0.9", [0.3, 0.9]), ("0.4", [0.4, 0.4])])
def test_availability_option_sets_rate_per_slot(text, expected, run_cli, tmp_path):
    options = "--testbed", "oralytics-pilot", "--algorithm", "random", "--days", 50
    status, output = run_cli("simulate", *options, "--availability", text, "--out", tmp_path)
    assert status == 0, output
    log = pd.read_csv(tmp_path / "log.csv")
    assert_allclose(log.groupby("slot")["available"].mean(), expected, atol=0.04)

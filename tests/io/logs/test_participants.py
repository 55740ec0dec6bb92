import numpy as np
import pandas as pd
import pytest

from jitaikit.errors import InputError


def test_ids_are_preserved_and_sorted_in_natural_order(frame, read_example_log):
    for ids in (("p2", "p10"), ("01", "1"), ("JS", "NA"), ("1.1", "1.10")):
        log = read_example_log(frame.assign(id=np.repeat(ids[::-1], 4)), date=None)
        assert log.participants == ids
    assert read_example_log(frame.assign(id=np.repeat([2.0, 10.0], 4))).participants == ("2", "10")


def test_read_log_rejects_ids_rounded_to_scientific_notation(frame, read_example_log):
    with pytest.raises(InputError, match=r"rows 1, 2, 3, 4: '1\.23457E\+11'.*rounded"):
        read_example_log(frame.assign(id=["1.23457E+11"] * 4 + ["7"] * 4))
    log = read_example_log(frame.assign(id=["1e+05"] * 4 + ["7"] * 4))
    assert log.participants == ("1e+05", "7")


@pytest.mark.parametrize("label", ["Total", "Grand total:", None])
def test_read_log_rejects_totals_row(label, simulate_frame, read_simulated_log):
    frame = simulate_frame()
    totals_row = pd.DataFrame([{**frame[["avail", "action", "y"]].sum(), "id": label}])
    with pytest.raises(InputError, match=r"row 601.*totals"):
        read_simulated_log(pd.concat([frame.astype({"id": str}), totals_row]))

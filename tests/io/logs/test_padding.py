import pandas as pd
import pytest

from jitaikit.errors import InputError
from jitaikit.io.logs.reader import compute_log_hash


@pytest.mark.parametrize("available", ["avail", None])
def test_trailing_zero_days_require_in_study_setting(available, simulate_frame, read_simulated_log):
    frame = simulate_frame()
    dropout_mask = (frame.id < 3) & (frame.day > 20)
    frame.loc[dropout_mask, ["avail", "action", "y"]] = 0
    with pytest.raises(InputError, match=r"3 of 10 participants.*`in_study`"):
        read_simulated_log(frame, available=available)
    actual = read_simulated_log(frame.assign(enrolled=~dropout_mask), in_study="enrolled")
    assert compute_log_hash(actual) == compute_log_hash(read_simulated_log(frame[~dropout_mask]))
    assert read_simulated_log(frame, in_study=True).present.all()


@pytest.mark.parametrize("day_condition", ["day > 15", "day < 10"])
def test_zero_padding_is_detected_at_either_end_despite_filled_columns(
    day_condition, simulate_frame, read_simulated_log
):
    frame = simulate_frame().assign(p=0.5)
    frame.loc[frame.eval(f"id < 3 and {day_condition}"), ["avail", "action", "y"]] = 1, 0, 0
    with pytest.raises(InputError, match="`in_study`"):
        read_simulated_log(frame, probability="p")


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        ({}, {}),
        ({"id": "002", "day": 3, "slot": [1, 2]}, {}),
        ({"id": "002", "day": 3, "slot": [1, 2], "avail": 0, "send": 0, "prob": 0}, {}),
        ({"id": "002", "day": 0, "avail": 0, "steps": "junk", "in": 0}, {"in_study": "in"}),
    ],
)
def test_padding_rows_are_excluded_and_counted(cells, settings, frame, read_example_log):
    padded_frame = pd.concat([frame.assign(**{"in": 1}), pd.DataFrame(cells, index=[8, 9])])
    log = read_example_log(padded_frame, days=2, **settings)
    assert compute_log_hash(log) == compute_log_hash(read_example_log(frame))
    assert log.excluded_row_counts == {"padding": 2}

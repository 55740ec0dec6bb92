import numpy as np
import pytest

from jitaikit.errors import InputError
from jitaikit.io.logs.reader import compute_log_hash


@pytest.mark.parametrize(
    ("outcome_expression", "code", "missing_count"),
    [
        ("y", -999, 1),
        ("y", -1, 9),
        ("y", -99.9, 3),
        ("y", 99999, 1),
        ("y", 999, 40),
        ("y - 600", -9999, 2),
        ("y % 5 + 1", 9, 5),
        ("y % 2", 99, 1),
        ("y % 7", 888, 4),
        ("y % 7 + 1", 9, 30),
        ("y % 5 + 1", -1, 30),
        ("y % 5 + 1", -7, 30),
        ("y", -100, 30),
        ("y", 65535, 30),
        ("y - 600", -(2**31), 30),
    ],
)
def test_read_log_rejects_undeclared_missing_code(
    outcome_expression, code, missing_count, simulate_frame, read_simulated_log
):
    frame = simulate_frame().eval(f"y = {outcome_expression}")
    missing_mask = frame.index.isin(frame.sample(missing_count, random_state=0).index)
    coded_frame = frame.assign(y=frame.y.mask(missing_mask, code))
    with pytest.raises(InputError, match=rf"missing = \[{code}\]"):
        read_simulated_log(coded_frame)
    nan_frame = frame.assign(y=frame.y.mask(missing_mask).mask(frame.y == code))
    actual = read_simulated_log(coded_frame, missing=[code])
    assert compute_log_hash(actual) == compute_log_hash(read_simulated_log(nan_frame))
    assert (read_simulated_log(coded_frame, missing=[]).values["y"] == code).sum() >= missing_count


def test_multiple_missing_codes_are_all_detected(simulate_frame, read_simulated_log):
    frame = simulate_frame().eval("y = y % 5 + 1").sort_values("day", ignore_index=True)
    frame.loc[:91, "y"] = np.repeat([-999, -666, 999, 700], [31, 30, 30, 1])
    with pytest.raises(InputError, match=r"missing = \[-999, -666, 999\]"):
        read_simulated_log(frame)


@pytest.mark.parametrize("seed", range(10))
def test_valid_outcomes_are_not_detected_as_missing_codes_or_padding(
    seed, simulate_frame, read_simulated_log
):
    frame, rng = simulate_frame(seed, 30), np.random.default_rng(seed)
    row_count = len(frame)
    for outcome in (
        rng.random(row_count) < 0.03,
        rng.poisson(rng.gamma(0.5, 2, 30)[frame.id]),
        rng.integers(-1, 2, row_count),
        rng.integers(-10, 11, row_count),
        rng.choice([-1, 1], row_count),
        rng.choice([0, 100], row_count),
        rng.normal(12, 5, row_count).round(),
        rng.integers(101, size=row_count),
        rng.normal(0, 40, row_count).round(),
        (rng.lognormal(4, 1.5, row_count) * (rng.random(row_count) < 0.5)).round(),
    ):
        assert read_simulated_log(frame.assign(y=outcome)).present.all()

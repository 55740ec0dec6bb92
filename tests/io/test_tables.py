import numpy as np
import pandas as pd
import pytest

from jitaikit.io.column_settings import FileSettings
from jitaikit.io.logs.reader import compute_log_hash
from jitaikit.io.tables import read_table


def test_read_table_accepts_arrow_dates(frame, read_example_log):
    arrow_frame = frame.assign(when=frame.when.dt.date.astype("date32[pyarrow]"))
    actual = read_example_log(arrow_frame)
    assert compute_log_hash(actual) == compute_log_hash(read_example_log(frame))


def test_read_table_accepts_nullable_and_categorical_dtypes_without_mutation(
    frame, read_example_log
):
    converted = (
        frame.convert_dtypes().astype({"id": "category", "send": "boolean"}).set_index("day")
    )
    expected = converted.copy()
    actual = read_example_log(converted)
    assert compute_log_hash(actual) == compute_log_hash(read_example_log(frame))
    pd.testing.assert_frame_equal(converted, expected)


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("a,b\n1.234,1\n", {}, [1.234]),
        ("a;b\n1.234;0,5\n", {}, [1234]),
        ("a;b\n1.234;0.5\n", {}, [1.234]),
        ("a;b\n1.234;1\n", {"decimal": ","}, [1234]),
        ("a;b\n1.234,5;1\n1 000;1\n\u22122,5e-1;1\n", {}, [1234.5, 1000, -0.25]),
        ('a,b\n"1,234",0.5\n', {}, [1234]),
        ("a,b\n-999.0,1\n?,1\n3,1\n", {"missing": [-999, "?"]}, [np.nan, np.nan, 3]),
    ],
)
def test_parse_numbers_uses_decimal_mark_and_missing_codes(text, settings, expected, tmp_path):
    (path := tmp_path / "log.csv").write_text(text, encoding="utf-8")
    table = read_table(path, ["a", "b"], FileSettings(**settings))
    np.testing.assert_array_equal(table.parse_numbers("a"), expected)

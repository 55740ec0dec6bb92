import numpy as np
import pytest

from jitaikit.errors import InputError
from jitaikit.io.column_settings import FileSettings
from jitaikit.io.logs.reader import compute_log_hash
from jitaikit.io.tables import read_table


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (b"", "no rows"),
        (b"a,b\n", "no rows"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
        (b"a,b\n\xe9,2\n", "column 'a', row 2.*`encoding`"),
        (b'[{"a": 1, "b": 2}]', "is JSON"),
        (b'{"a": 1}\n{"a": 2}\n', "is JSON"),
        (b'[\n  {\n    "a": 1\n  }\n]', "is JSON"),
        (b"a,b\n1,2\n\n3,4\n5", "row 5: 1 cell"),
        (b"a,b\n1,2\n3,4,\n5,6\n", "row 3: 3 cells"),
        (b"a,b\n1,0,5\n2,0,25\n", "row 2: 3 cells"),
        (b'a,b\n1,"x\n2,"y"\n', "row 2.*quotation mark"),
        (b'"a","b"\n1,"x\n2,y\n3,z\n', "row 2.*quotation mark"),
        (b"a,a\n1,2\n", "columns named 'a'"),
        (b'a,b\n1,"x\ny"\nten,z\n', "column 'a', row 3: 'ten'.*`missing`"),
        (b"a;b\n1.234;1\n56;2\n", "'1.234'.*`decimal`"),
        (b'a,b\n"1,234",1\n56,2\n', "'1,234'.*`decimal`"),
        (b"a;b\n1,5;1\n2.5;1\n1.234;2\n", "row 4: '1.234'.*`decimal`"),
    ],
)
def test_read_table_rejects_malformed_or_ambiguous_csv(content, pattern, tmp_path):
    (path := tmp_path / "log.csv").write_bytes(content)
    with pytest.raises(InputError, match=pattern):
        read_table(path, ["a", "b"]).parse_numbers("a")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "mac_roman"])
def test_non_utf8_file_requires_encoding_setting(encoding, frame, read_example_log, tmp_path):
    frame = frame.assign(id=["Jos\xe9"] * 4 + ["Jos\xe8"] * 4)
    frame.to_csv(path := tmp_path / "log.csv", encoding=encoding)
    with pytest.raises(InputError, match=r"`encoding`|encoding ="):
        read_example_log(path)
    actual = read_example_log(path, encoding=encoding)
    assert compute_log_hash(actual) == compute_log_hash(read_example_log(frame))


@pytest.mark.parametrize("last_cell", ["", "NA", "n/a", "?", " 7.5", '"1,234.5"'])
def test_cell_after_sampled_rows_is_parsed_regardless_of_inferred_type(last_cell, tmp_path):
    rows = "".join(f"{n / 7:.8f},{n % 2},{n}\n" for n in range(500))
    (path := tmp_path / "log.csv").write_text(f"a,b,c\n{rows},,\n{last_cell},{last_cell},x\n")
    table = read_table(path, ["a", "b", "c"], FileSettings(missing=["?"], decimal="."))
    expected = {" 7.5": 7.5, '"1,234.5"': 1234.5}.get(last_cell, np.nan)
    for column, previous_value in ("a", 71.28571429), ("b", 1):
        np.testing.assert_array_equal(table.parse_numbers(column)[-2:], [previous_value, expected])

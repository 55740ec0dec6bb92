"""Column metadata and storage types in the files of Stata, SAS, SPSS and R."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from jitaikit.errors import InputError
from jitaikit.io.column_settings import FileSettings
from jitaikit.io.logs.participants import read_participants
from jitaikit.io.logs.reader import compute_log_hash
from jitaikit.io.tables import read_table

TIMESTAMP = pd.Timestamp("2024-03-04 18:00")


def compute_seconds_since(epoch):
    return (TIMESTAMP - pd.Timestamp(epoch)).total_seconds()


def round_trip_rds(path, **columns):
    """Write `columns`, given as (values, R attributes) pairs, to `path` and read the table."""
    rdata = pytest.importorskip("rdata")
    from rdata.conversion import convert_python_to_r_data
    from rdata.conversion.to_r import ConverterFromPythonToR
    from rdata.unparser import unparse_file

    frame = pd.DataFrame({name: values for name, (values, _) in columns.items()})
    data = convert_python_to_r_data(frame)
    for r_column, (_, attributes) in zip(data.object.value, columns.values(), strict=True):
        if attributes:
            attribute_arrays = {name: np.array(value) for name, value in attributes.items()}
            r_column.attributes = ConverterFromPythonToR().convert_to_r_attributes(attribute_arrays)
            r_column.info.attributes, r_column.info.object = True, "class" in attributes
    unparse_file(path, data, file_type="rds")
    assert rdata.parser.parse_file(path)
    return read_table(path)


def test_r_columns_are_parsed_by_class_attribute(tmp_path):
    spss_attributes = {"class": ["haven_labelled_spss", "haven_labelled", "vctrs_vctr", "double"]}
    table = round_trip_rds(
        tmp_path / "log.rds",
        id=(np.array([2**53 + 1, 2**53, 7]).view(float), {"class": ["integer64"]}),
        coded=([1.0, -7, 60], {**spss_attributes, "na_values": [-7.0], "na_range": [50.0, np.inf]}),
        scaled=([-1.0, 0, 1], {"dim": np.int32([3, 1]), "scaled:center": [2.0]}),
        at=(
            [compute_seconds_since("1970") + 5 * 3600] * 3,
            {"class": ["POSIXct"], "tzone": ["EST"]},
        ),
        unzoned=([0.0] * 3, {"class": ["POSIXct"], "tzone": [""]}),
        unused=([np.inf, 1e300, 0], {"class": ["Date"]}),
    )
    assert table.factorise_column("id")[0] == ["9007199254740993", "9007199254740992", "7"]
    assert_array_equal(table.parse_numbers("coded"), [1, np.nan, np.nan])
    assert_array_equal(table.parse_numbers("scaled"), [-1, 0, 1])
    assert table.parse_timestamps("at").seconds[0] == compute_seconds_since("1970")
    assert table.parse_timestamps("unzoned").is_utc and not table.parse_timestamps("at").is_utc


@pytest.mark.parametrize(
    ("suffix", "display_format", "number"),
    [
        ("dta", "%tcCCYY-NN-DD_HH:MM:SS", 1000 * compute_seconds_since("1960")),
        ("dta", "%tdDD/NN/CCYY", compute_seconds_since("1960") / 86_400),
        ("xpt", "E8601DT19.", compute_seconds_since("1960")),
        ("xpt", "DDMMYY10.", compute_seconds_since("1960") / 86_400),
        ("sav", "YMDHMS19", compute_seconds_since("1970") + 141_428 * 86_400),
    ],
)
def test_display_format_determines_timestamp_epoch_and_unit(
    suffix, display_format, number, tmp_path
):
    write_file = getattr(
        pytest.importorskip("pyreadstat"), f"write_{suffix}".replace("xpt", "xport")
    )
    frame, path = pd.DataFrame({"t": [number], "unused": 1e30}), tmp_path / f"log.{suffix}"
    write_file(frame, path, variable_format=dict.fromkeys(frame, display_format))
    actual = read_table(path, ["t"]).parse_timestamps("t").seconds[0]
    assert actual == pytest.approx(compute_seconds_since("1970"), abs=0.01)


@pytest.mark.parametrize("suffix", ["dta", "parquet"])
def test_float32_recovers_decimal_values_and_rejects_imprecise_ids(suffix, tmp_path):
    frame = pd.DataFrame({"y": [0.6, -99.9], "id": [20240001, 20240002]}, dtype=np.float32)
    getattr(frame, f"to_{suffix}".replace("dta", "stata"))(path := tmp_path / f"log.{suffix}")
    table = read_table(path, settings=FileSettings(missing=[-99.9]))
    assert_array_equal(table.parse_numbers("y"), [0.6, np.nan])
    with pytest.raises(InputError, match=r"column 'id'.*rounded"):
        read_participants(table, "id")


def test_xport_ignores_encoding_of_unused_text(frame, read_example_log, tmp_path):
    write_file, path = pytest.importorskip("pyreadstat").write_xport, tmp_path / "log.xpt"
    write_file(frame.assign(note="cafX"), path, column_labels={"steps": "cafX"})
    path.write_bytes(path.read_bytes().replace(b"cafX", b"caf\xe9"))
    assert compute_log_hash(read_example_log(path)) == compute_log_hash(read_example_log(frame))
    table = read_table(path, settings=FileSettings(encoding="latin1"))
    assert table.factorise_column("note")[0] == ["caf\xe9"]

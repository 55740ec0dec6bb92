import pandas as pd
import pytest

from jitaikit.errors import InputError
from jitaikit.io.logs.reader import compute_log_hash


def test_workbook_with_two_candidate_sheets_requires_sheet_setting(
    frame, read_example_log, tmp_path
):
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as workbook:
        frame.to_excel(workbook, sheet_name="Old")
        frame[:4].to_excel(workbook, sheet_name="New")
    with pytest.raises(InputError, match=r"'Old', 'New'.*`sheet`"):
        read_example_log(path)
    assert read_example_log(path, sheet="New").participants == ("002",)


def test_workbook_rejects_uncached_formulas_only_in_used_columns(frame, read_example_log, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as workbook:
        pd.DataFrame([["=1+1"] * 9] * 9).to_excel(workbook, sheet_name="Sums")
        frame.assign(twice="=2*H2").to_excel(workbook, sheet_name="Log", index=False)
    assert compute_log_hash(read_example_log(path)) == compute_log_hash(read_example_log(frame))
    with pytest.raises(InputError, match=r"'twice'.*formula"):
        read_example_log(path, fallback="twice")

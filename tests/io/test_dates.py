import pandas as pd
import pytest

from jitaikit.errors import InputError
from jitaikit.io.column_settings import FileSettings
from jitaikit.io.tables import read_table

DETROIT = {"timezone": "America/Detroit"}


def parse_timestamp_texts(cells, **settings):
    table = read_table(pd.DataFrame({"t": cells}), settings=FileSettings(**settings))
    seconds = table.parse_timestamps("t").seconds
    return [str(timestamp) for timestamp in pd.to_datetime(seconds, unit="s")]


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        ("2024-03-04T18:00:00+05:30", {}),
        ("2024-03-04 23:00Z", {"timezone": "America/Detroit"}),
        ("2024-03-05T04:30:00+0530", {"timezone": "America/Detroit"}),
        ("2024/3/4 6:00 pm", {}),
        ("March 4, 2024 18:00", {}),
        ("4-Mar-24 18:00", {"date_format": "%d-%b-%y"}),
        ("04/03/2024 18:00", {"date_format": "%d/%m/%Y %H:%M"}),
        ("04.03.2024 18.00", {"date_format": "%d.%m.%Y %H.%M"}),
        ("18h00 4/3/24", {"date_format": "%Hh%M %-d/%-m/%y"}),
        ("Mon Mar  4 18:00:00 EST 2024", {"date_format": "%a %b %e %T %Z %Y"}),
        ("Mon Mar 04 23:00:00 +0000 2024", {"date_format": "%a %b %d %T %z %Y", **DETROIT}),
        ("2024-064 18", {"date_format": "%Y-%j %H"}),
        ("2024-04-03 18:00", {"date_format": "%Y-%d-%m %R"}),
        (202403041800, {"date_format": "%Y%m%d%H%M"}),
        (40320241800, {"date_format": "%d%m%Y%H%M"}),
        (1709575200, {"date_format": "%s"}),
        (1709575200, {}),
        (1709593200000, {"timezone": "America/Detroit"}),
        (45355.75, {}),
        (pd.Timestamp("2024-03-04 18:00", tz="Asia/Tokyo"), {}),
    ],
)
def test_parse_timestamps_is_invariant_to_format(cell, settings):
    assert parse_timestamp_texts([cell], **settings) == ["2024-03-04 18:00:00"]


def test_parse_timestamps_infers_day_month_order_from_column():
    assert parse_timestamp_texts(["04/03/2024", "13/03/2024"])[0].startswith("2024-03-04")
    assert parse_timestamp_texts(["04/03/2024", "03/13/2024"])[0].startswith("2024-04-03")
    assert parse_timestamp_texts([20240304])[0].startswith("2024-03-04")


@pytest.mark.parametrize(
    ("cells", "pattern"),
    [
        (["01/01/2024", "01/02/2024"], "row 2: '01/02/2024'.*ambiguous"),
        (["13/01/24"], "ambiguous"),
        (["2024-01-31", "2024-02-30"], "row 2: '2024-02-30'.*not a date"),
        (["13/01/2024", "01/13/2024"], "row 2.*not a date"),
        (["2024-01-31 25:00"], "25:00'.*time of day"),
    ],
)
def test_parse_timestamps_rejects_ambiguous_or_invalid_dates(cells, pattern):
    with pytest.raises(InputError, match=pattern):
        parse_timestamp_texts(cells)

import re
import shutil
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from support.synthetic_audits import make_audit_result

from jitaikit.reports.audit import participant_viewer
from jitaikit.reports.formatting import Card
from jitaikit.reports.page import CodeBlock, Page, Section, SortableTable

PARTICIPANTS = ["p10", "<b>x</b>", "</script><!--", "p9", "参加者 $a_$", "\"'&amp;"]
QUESTIONS = ["overall", "&lt;home", "nobody"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs the program chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@contextmanager
def open_page(browser, path, width=1280):
    """Yield the page, then assert no console output, external request, broken image or overflow."""
    page = browser.new_page(viewport={"width": width, "height": 800})
    messages, request_urls = [], []
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(str(error)))
    page.on("request", lambda request: request_urls.append(request.url))
    page.goto(path.as_uri())
    yield page
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()
    assert messages == []
    assert {url for url in request_urls if not url.startswith("data:")} == {path.as_uri()}


@pytest.fixture(scope="module")
def audit():
    result = make_audit_result(PARTICIPANTS, QUESTIONS)
    result.record.questions["nobody"].observed.good_day_counts[:] = 0
    return result


@pytest.fixture(scope="module")
def page(browser, audit, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    audit.save(directory)
    with open_page(browser, directory / "report.html") as page:
        yield page


def get_column_texts(table, column_number):
    return table.locator(f"tbody td:nth-child({column_number})").all_text_contents()


def get_marker_coordinates(page, side):
    """Return the (x, y) coordinates of the `side` markers in the viewer's first panel."""
    path = page.locator(f"#viewer path.{side}").first.get_attribute("d")
    return np.array(re.findall(r"M([\d.]+),([\d.]+)", path), float).reshape(-1, 2)


def test_report_shows_labels_and_verdicts(page):
    assert "resampling" in page.inner_text("header") and "synthetic" in page.inner_text("header")
    verdicts = page.locator("section").first.locator(".card strong").all_text_contents()
    assert len(verdicts) == 3 and verdicts[-1] == "No verdict"
    assert "nobody: 6 of 6 left out" in page.inner_text("main")
    assert page.locator("figure").count() == 7


def test_viewer_opens_all_participants_and_escapes_ids(page):
    for participant in PARTICIPANTS:
        page.get_by_role("button", name=participant, exact=True).click()
        assert page.text_content("#viewer-id") == participant
    assert page.locator("b").count() == 0
    page.select_option("#viewer-question", "nobody")
    assert page.text_content("#viewer-text").startswith("Left out")


def test_cell_click_after_sorting_shows_matching_forecasts(page, audit):
    table = page.locator("table").last
    question, draws = list(audit.record.questions.items())[1]
    table.locator("th[scope=col]").nth(5).click()
    assert get_column_texts(table, 6) == [f"{score:.2f}" for score in sorted(draws.observed.score)]
    table.locator("tbody tr").first.locator("td").nth(5).click()
    participant_index = draws.observed.score.argmin()
    assert page.text_content("#viewer-id") == PARTICIPANTS[participant_index]
    assert page.input_value("#viewer-question") == question
    assert f"Score {draws.observed.score[participant_index]:.3f}" in page.text_content(
        "#viewer-text"
    )
    forecast = audit.record.forecast[..., participant_index].ravel()
    high_mask = draws.group_mask[..., participant_index].ravel()
    for side, side_mask in (("high", high_mask), ("low", ~high_mask)):
        time_indices = np.flatnonzero(side_mask & ~np.isnan(forecast))
        x, y = get_marker_coordinates(page, side).T
        assert np.corrcoef(x, time_indices)[0, 1] > 0.9999
        # The y axis of an SVG points down.
        assert np.corrcoef(y, forecast[time_indices])[0, 1] < -0.999


def test_report_renders_minimal_audit(browser, tmp_path):
    make_audit_result(["only"], ["overall"], day_count=1, slot_count=1, resamples=1).save(tmp_path)
    with open_page(browser, tmp_path / "report.html") as page:
        assert page.text_content("#viewer-id") == "only"
        assert "With 1 resample, p cannot reach" in page.inner_text(".card")


def test_large_audit_is_subsampled_with_notice(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(participant_viewer, "MAX_VIEWER_ENTRIES", 5)
    monkeypatch.setattr(participant_viewer, "MAX_FORECASTS", 200)
    audit = make_audit_result([f"p{index}" for index in range(20)], ["overall"])
    audit.save(tmp_path)
    with open_page(browser, tmp_path / "report.html") as page:
        assert "one decision time in 4" in page.inner_text("main")
        assert "Only the 5 of 20" in page.inner_text("main")
        expected_ids = audit.participants.nsmallest(5, "p_value")["participant"]
        assert set(get_column_texts(page.locator("table").last, 1)) == set(expected_ids)
        participant_index = int(page.text_content("#viewer-id")[1:])
        forecast = audit.record.forecast[..., participant_index].ravel()[::4]
        y = get_marker_coordinates(page, "low")[:, 1]
        assert np.corrcoef(y, forecast[~np.isnan(forecast)])[0, 1] < -0.999


def test_page_escapes_blocks_and_sorts_by_value(browser, tmp_path):
    text = "<b>x</b>"
    frame = pd.DataFrame({text: ["p10", "p9", text, "p1"], "n": [1500, np.nan, -2, 30]})
    blocks = [
        text,
        [text],
        Card(text, text, text),
        CodeBlock(text),
        None,
        SortableTable(frame, text),
    ]
    Page(text, [Section(text, blocks)], text, [text]).write(tmp_path / "page.html")
    with open_page(browser, tmp_path / "page.html") as page:
        assert page.locator("b").count() == 0 and page.title() == text
        for column_index, expected in [
            (1, ["-2", "30", "1,500", ""]),
            (1, ["1,500", "30", "-2", ""]),
            (0, [text, "p1", "p9", "p10"]),
        ]:
            page.locator("th").nth(column_index).click()
            assert get_column_texts(page, column_index + 1) == expected


@pytest.fixture(scope="module")
def long_report_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("long")
    participants = [f"p{index}" for index in range(60)]
    make_audit_result(participants, ["overall", "engagement", "temperature"]).save(directory)
    return directory / "report.html"


def test_narrow_viewport_has_legible_figures_unwrapped_headings_and_sticky_ids(
    browser, long_report_path
):
    with open_page(browser, long_report_path, width=390) as page:
        image_scales_script = """[...document.images].map(
            (image) => image.clientWidth / image.getAttribute('width')
        )"""
        assert min(page.evaluate(image_scales_script)) > 0.85
        assert page.locator("#viewer text").first.bounding_box()["height"] > 12
        wrap_script = """[...document.querySelectorAll('th[scope=colgroup]')].some((heading) => {
            const range = document.createRange();
            range.selectNodeContents(heading);
            return range.getClientRects().length > 1;
        })"""
        assert not page.evaluate(wrap_script)
        table = page.locator(".table").last
        table.evaluate("(box) => { box.scrollLeft = 999 }")
        assert table.evaluate("(box) => box.scrollLeft") > 100
        assert table.locator("td").first.bounding_box()["x"] == table.bounding_box()["x"]


def test_viewer_labels_match_selection_after_sorting_and_back_navigation(browser, long_report_path):
    def get_viewer_texts():
        return [page.text_content(f"#viewer-{part}") for part in ("id", "asked", "text")]

    with open_page(browser, long_report_path) as page:
        table = page.locator(".table").last
        table.evaluate("(box) => { box.scrollTop = 500 }")
        table.locator("th[scope=col]").nth(8).click()
        assert table.evaluate("(box) => box.scrollTop") == 0
        table.locator("td button").nth(1).click()
        assert get_viewer_texts()[:2] == [get_column_texts(table, 1)[1], "temperature"]
        page.select_option("#viewer-question", "engagement")
        expected = get_viewer_texts()
        page.goto("about:blank")
        page.go_back()
        assert get_viewer_texts() == expected
        assert page.input_value("#viewer-question") == expected[1]


def test_focused_cell_is_not_hidden_by_sticky_heading(browser, long_report_path):
    with open_page(browser, long_report_path) as page:
        table = page.locator(".table").last
        table.locator("td button").last.focus()
        for _ in range(30):
            page.keyboard.press("Shift+Tab")
            heading = table.locator("thead").bounding_box()
            assert page.locator(":focus").bounding_box()["y"] >= heading["y"] + heading["height"]


def test_table_sorts_intervals_by_lower_bound(browser, tmp_path):
    sorted_intervals = [
        "-12.5 to 3.0",
        "-2.0 to 1.0",
        "0.25 to 1.0",
        "0.5 to 9.0",
        "1,200 to 1,300",
    ]
    frame = pd.DataFrame({"interval": sorted_intervals[2:] + sorted_intervals[:2]})
    Page("", [Section("", [frame])]).write(tmp_path / "page.html")
    with open_page(browser, tmp_path / "page.html") as page:
        page.locator("th").click()
        assert get_column_texts(page, 1) == sorted_intervals

import re
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from support.small_trials import make_study, simulate_trial
from support.synthetic_audits import make_audit_result

import jitaikit
from jitaikit.reports.audit.rendering import render_audit_figures
from jitaikit.reports.style import render_figure, truncate_label, write_figures

FIGURE_NAMES = ["verdicts", "counts", "scores", "fractions", "good-days", "stability", "forecasts"]


@pytest.fixture(scope="module")
def log():
    return simulate_trial(home_effect=2.0)


@pytest.fixture(scope="module")
def audit(log):
    study = make_study(synthetic=True, audit={"questions": ["overall", "home"]})
    return jitaikit.audit(log, study, resamples=59, jobs=1)


@pytest.fixture(scope="module")
def figures(audit):
    return audit.figures()


def extract_svg_texts(figure):
    svg_root = ElementTree.fromstring(render_figure(figure, "svg"))
    return [element.text for element in svg_root.iter("{http://www.w3.org/2000/svg}text")]


def compute_bar_area(bars):
    """Compute the area of a histogram's outline with the shoelace formula."""
    x, y = bars.get_paths()[0].vertices.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def test_render_audit_figures_in_worker_matches_main_process(audit, figures):
    view, execution = audit._view, jitaikit.Execution(jobs=2)
    execution.preload_worker("jitaikit.reports.audit.rendering")
    # Wait for the worker to start, so that it renders some of the figures.
    execution.pool._executors[0].submit(int).result()
    with matplotlib.rc_context({"markers.fillstyle": "none", "lines.linewidth": 9}):
        images = render_audit_figures(view, execution)
    assert [(name, image.svg) for name, image in images.items()] == [
        (name, render_figure(figure, "svg")) for name, figure in figures.items()
    ]


def test_all_figures_have_test_and_synthetic_labels(audit, figures):
    assert list(figures) == FIGURE_NAMES
    for figure in [*figures.values(), audit.participant_figure("p0")]:
        (label,) = [text.get_text() for text in figure.texts if "Synthetic" in text.get_text()]
        assert label.startswith("Test: resampling")


def test_null_histograms_match_trial_table(audit, figures):
    table = audit.trial.set_index(["side", "question"])
    rows = table.loc[["any", "both", "high", "low"]].itertuples()
    for axes, row in zip(figures["verdicts"].axes + figures["counts"].axes, rows, strict=True):
        all_bars, extreme_bars = axes.collections
        assert axes.get_title("left").startswith(row.Index[1])
        assert axes.lines[0].get_xdata()[0] == row.observed
        assert compute_bar_area(extreme_bars) / compute_bar_area(all_bars) == pytest.approx(
            row.fraction
        )


def test_participant_figure_matches_reference_forecasts(log, audit):
    rows = log[(log["id"] == "p2") & (log["available"] == 1)]
    away_line, home_line, _ = audit.participant_figure("p2", "home").axes[0].lines
    for line, home_value in ((away_line, 0), (home_line, 1)):
        group_rows = rows[rows["home"] == home_value]
        assert line.get_ydata() == pytest.approx(group_rows["z"].to_numpy(), abs=1e-6)
        expected_times = group_rows["day"] + (group_rows["slot"] - 1) / 3
        assert line.get_xdata() == pytest.approx(expected_times.to_numpy())


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [(("nobody",), "`participant`.*nobody"), (("p0", "weekend"), "`question`.*weekend")],
)
def test_participant_figure_rejects_unknown_participant_or_question(audit, arguments, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        audit.participant_figure(*arguments)


def test_stability_heat_map_cells_match_p_values():
    participants = [f"p{index}" for index in range(30)]
    audit = make_audit_result(participants, ["home"], day_count=40).with_thresholds(0.3, 0.5)
    audit.record.questions["home"].observed.good_day_counts[:] = np.arange(5, 35)
    cells = [
        (round(text.get_position()[1], 3), text.get_position()[0], float(text.get_text()))
        for text in audit.figures()["stability"].axes[0].texts
        if re.fullmatch(r"[\d.]+", text.get_text())
    ]
    table = audit.stability.assign(block=audit.stability["side"].replace("any", "a"))
    expected = table.sort_values(["gamma", "block", "delta"])["p_value"]
    assert [p_value for *_, p_value in sorted(cells)] == pytest.approx(expected.tolist())


def test_score_histogram_bins_threshold_scores_as_extreme():
    audit = make_audit_result(list("abcd"), ["overall"])
    audit.record.questions["overall"].observed.score[:] = [0.1, 0.9, 0.11, 0.89]
    outline = audit.figures()["scores"].axes[0].collections[0].get_paths()[0]
    filled_centres = [x for x in np.arange(25, 1000, 50) if outline.contains_point((x / 1000, 0.5))]
    assert filled_centres == [75, 125, 875, 925]


def test_participant_figure_escapes_id_and_preserves_rcparams():
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        original_params = dict(matplotlib.rcParams)
        participant = "$\\no_$ <b>\x01参加"
        figure = make_audit_result([participant]).participant_figure(participant, "home")
        assert "home: participant $\\no_$ <b>\ufffd参加" in extract_svg_texts(figure)
        assert dict(matplotlib.rcParams) == original_params


def test_figures_paginate_questions_with_distinct_titles():
    long_names = [f"{'long_' * 8}{index}{'_name' * 4}" for index in range(4)]
    figures = make_audit_result(["a"], ["overall", *long_names], day_count=3).figures()
    assert list(figures) == [name for kind in FIGURE_NAMES for name in (kind, f"{kind}-2")]
    titles = [
        axes.get_title("left") for name in ("scores", "scores-2") for axes in figures[name].axes
    ]
    assert len(set(titles)) == 5 and max(map(len, titles)) <= 24
    assert truncate_label("participant_0000001", 10) == "partic…001"


def test_probes_figure_plots_path_per_probe_state():
    probes = {"home": [0, 1], "weekend": [0, 0.5, 1]}
    audit_settings = {"probes": probes, "questions": ["overall"]}
    study = make_study(columns={"date": "date"}, algorithm={"pooled": True}, audit=audit_settings)
    audit = jitaikit.audit(simulate_trial(pooled=True, day_count=8), study, resamples=9, jobs=1)
    panels = audit.figures()["probes"].axes
    assert len(panels) == 6 and panels[4].get_title("left").startswith("home = 1\nweekend = 0.5")
    assert panels[4].lines[1].get_ydata() == pytest.approx(audit.record.probes.path[4])
    assert "no verdict on the 6 probe states" in audit.summary()


@pytest.mark.parametrize(("file_format", "signature"), [("pdf", b"%PDF"), ("png", b"\x89PNG")])
def test_write_figures_is_deterministic(figures, tmp_path, file_format, signature):
    write_figures(dict.fromkeys(["../a", "..:A"], figures["scores"]), tmp_path, file_format)
    first, second = (path.read_bytes() for path in tmp_path.iterdir())
    assert first == second and first.startswith(signature)


def test_save_figures_replaces_only_figures_with_overwrite(tmp_path):
    audit = make_audit_result(["a"], ["overall"], day_count=3)
    (tmp_path / "scores.svg").write_text("mine")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(jitaikit.InputError, match="already exists"):
        audit.save_figures(tmp_path, "svg")
    with pytest.raises(jitaikit.InputError, match=r"format.*gif"):
        audit.save_figures(tmp_path, "gif")
    assert len(list(tmp_path.iterdir())) == 2
    saved_paths = audit.save_figures(tmp_path, "svg", overwrite=True)
    assert [path.stem for path in saved_paths] == FIGURE_NAMES
    assert all("Synthetic data." in path.read_text() for path in saved_paths)
    assert (tmp_path / "notes.txt").read_text() == "mine"

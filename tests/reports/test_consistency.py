"""Consistency and completeness of the text, tables and figures in reports."""

import re

import numpy as np
import pandas as pd
from support.small_trials import make_study, simulate_trial
from support.synthetic_audits import make_audit_result

import jitaikit
from jitaikit.reports.audit.participant_viewer import _build_question_data
from jitaikit.reports.design.comparison_text import describe_ranking
from jitaikit.reports.formatting import format_p_value

PARTICIPANTS = [f"p{index}" for index in range(8)]


def test_viewer_histogram_total_matches_run_count_in_text():
    audit = make_audit_result(PARTICIPANTS, ["home"])
    audit.record.questions["home"].null.good_day_counts[:, 40:] = 0
    for entry in _build_question_data(audit._view, "home", np.arange(8), 1)["people"]:
        assert sum(entry["null"]) == 40 and "of 40 re-runs with enough" in entry["text"]


def test_format_score_does_not_round_across_threshold():
    view = make_audit_result(PARTICIPANTS)._view
    scores = 0.8996, 0.9, 0.9004, 0.104, 0.0996, 0.777
    assert [*map(view.format_score, scores)] == ["0.8996", "0.90", "0.90", "0.104", "0.10", "0.78"]


def test_stability_table_and_figure_match_verdict_p_values():
    audit = make_audit_result(PARTICIPANTS, ["overall", "home", "work"])
    audit.record.questions["home"].observed.mean_forecast[:] += 9
    settings, verdicts = audit.record.study.audit, audit.trial.query("side == 'any'")
    stability_rows = audit.stability.query(
        f"side == 'any' and delta == {settings.delta} and gamma == {settings.gamma}"
    )
    assert stability_rows["p_adjusted"].tolist() == verdicts["p_adjusted"].tolist()
    assert verdicts["p_adjusted"].min() == 0.03
    cells = [text.get_text() for text in audit.figures()["stability"].axes[0].texts]
    assert cells.count(format_p_value(0.03)) >= 9 and format_p_value(0.01) not in cells
    assert "does not rest on that count" in audit.summary()


def test_methods_include_outcome_priors_reference_and_original_thresholds():
    text = make_audit_result(PARTICIPANTS).with_thresholds(delta=0.3).methods()
    for expected_text in (
        "outcome was steps",
        "intercept 1 (2)",
        "Russo DJ",
        "first analysis with delta = 0.4",
    ):
        assert expected_text in text


def test_fit_summary_reports_zero_fraction_mismatch():
    log = simulate_trial(12, 30)
    graph = "slots = 3\naction [action]\nsteps [after reward]\naction -> steps"
    assert "In what was checked" in jitaikit.fit_testbed(log, make_study(), graph).summary()
    log["steps"] = (log["steps"] + 3 * (log.index % 12 // 3 + log.day // 10)).mask(log.home == 1, 0)
    text = jitaikit.fit_testbed(log, make_study(), graph).summary()
    match = re.search(r"zeros \((\d+)% logged, (\d+)%", text)
    logged_percent, simulated_percent = map(int, match.groups())
    assert logged_percent == round(100 * (log.steps.dropna() == 0).mean())
    assert simulated_percent < 40


def test_describe_ranking_names_algorithms_not_outperformed():
    gains = pd.DataFrame({"algorithm": [*"abcd"], "gain": [9, 8, 7, 1], "ceiling": False})
    differences = pd.DataFrame(
        {"algorithm": "a", "versus": [*"bcd"], "difference": [1, 2, 8], "low_repeats": 0.5}
    ).assign(low_participants=[0.2, -3, 5], high_participants=11)
    text = describe_ranking(gains.assign(standardised_effect=np.nan), differences)
    assert "a leads b" in text and "not shown to beat c." in text


def test_simulate_summary_warns_for_long_published_brlsvi_run():
    options = {
        "algorithm": "brlsvi-published",
        "participants": jitaikit.load_testbed(None).participants[:1],
    }
    assert "day 400" in jitaikit.simulate(days=420, **options).summary()
    assert "day 400" not in jitaikit.simulate(days=20, **options).summary()

"""Comparison of `jitaikit.effects` with reference results from the R package MRTAnalysis."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jitaikit
from jitaikit.analysis.effects.estimators import fit_distal_from_forecasts

COLUMNS = ("participant", "day", "slot", "available", "action", "probability")


@pytest.fixture(scope="module")
def golden_cases(shared_directory):
    directory = shared_directory / "golden/effects"
    cases = json.loads((directory / "effects.json").read_text())["cases"]
    return [(case, pd.read_csv(directory / case["log"])) for case in cases]


def analyse_case(case, log):
    if case["first_participants"]:
        log = log[
            log["participant"].isin(np.unique(log["participant"])[: case["first_participants"]])
        ]
    study = {
        "slots": int(log["slot"].max()),
        "columns": {name: name for name in COLUMNS},
        "outcome": {"column": "outcome"},
    }
    if case["method"] == "arms":
        study["columns"] |= {"action_labels": [0, 1, 2], "probability": ["p0", "p1", "p2"]}
    options = {name: case[name] for name in ("moderators", "controls", "numerator", "lag")}
    if case["method"] == "dcee":
        return jitaikit.effects(log, study, distal="distal", **options)
    scale = "difference" if case["method"] in ("wcls", "arms") else "ratio"
    return jitaikit.effects(log, study, scale=scale, **options)


def test_estimates_and_covariances_match_mrtanalysis(golden_cases):
    cases = [(case, log) for case, log in golden_cases if case.get("learner") != "set_to_zero"]
    assert len(cases) == 31
    for case, log in cases:
        result = analyse_case(case, log)
        table, covariance_type = (
            result.effects,
            "plain" if case["method"] == "dcee" else "corrected",
        )
        options = {"rtol": 1e-6, "atol": 1e-7, "err_msg": case["name"]}
        np.testing.assert_allclose(table["estimate"], case["estimate"], **options)
        np.testing.assert_allclose(result.covariance, case[f"cov_{covariance_type}"], **options)
        assert (table["df"] == case["df"]).all()
        if case["correction_applied"] or covariance_type == "plain":
            for column, key in ("se", "se"), ("low", "lower"), ("high", "upper"), 2 * ("p_value",):
                if key in case:
                    np.testing.assert_allclose(
                        table[column], case[key], **{**options, "atol": 1e-6}
                    )


def test_distal_effect_without_first_stage_matches_mrtanalysis(golden_cases):
    ((case, log),) = (pair for pair in golden_cases if pair[0].get("learner") == "set_to_zero")
    rows = analyse_case(case, log).analysis.decisions
    beta, covariance, df, *_ = fit_distal_from_forecasts(rows, 0 * rows.outcome, 0 * rows.outcome)
    assert [*beta, *covariance[0]] == pytest.approx([*case["estimate"], *case["cov_plain"][0]])
    assert df == case["df"]


def test_combinations_and_joint_tests_match_mrtanalysis(golden_cases):
    comparison_count = 0
    for case, log in golden_cases:
        if "peer_combination" not in case and "peer_internal_joint_test" not in case:
            continue
        result, df = analyse_case(case, log), case["df"]
        terms = list(result.effects["term"])
        if (expected := case.get("peer_combination")) and case["correction_applied"]:
            actual = result.combination(dict(zip(terms, expected["weights"], strict=True)))
            (estimate,), (se,) = expected["estimate"], expected["se"]
            assert [actual["estimate"], actual["se"]] == pytest.approx([estimate, se], rel=1e-6)
            assert actual["high"] == pytest.approx(estimate + stats.t.ppf(0.975, df) * se, rel=1e-6)
            comparison_count += 1
        if (expected := case.get("peer_internal_joint_test")) and case["correction_applied"]:
            actual, term_count = result.tests.iloc[0], len(terms)
            assert actual["wald"] == pytest.approx(expected["wald"], rel=1e-6)
            p_value = stats.f.sf(
                expected["wald"] * df / (term_count * (df + term_count - 1)), term_count, df
            )
            assert actual["p_value"] == pytest.approx(p_value, rel=1e-5)
            assert result.joint_test(*terms)["p_value"] == actual["p_value"]
            comparison_count += 1
    assert comparison_count >= 12


def test_effects_are_invariant_to_row_order_and_values_of_unavailable_rows(golden_cases):
    for case, log in golden_cases[::2]:
        shuffled = log.sample(frac=1, random_state=1).astype({"action": float, "outcome": float})
        if case["method"] != "dcee":
            # With a lag, an unavailable row's outcome belongs to an earlier decision.
            required_columns = [*COLUMNS[:4], *["outcome"] * bool(case["lag"])]
            shuffled = shuffled.mask(
                np.outer(shuffled["available"] == 0, ~shuffled.columns.isin(required_columns))
            )
        pd.testing.assert_frame_equal(
            analyse_case(case, shuffled).effects, analyse_case(case, log).effects
        )

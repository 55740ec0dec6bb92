import numpy as np
import pandas as pd
import pytest
from support.fixed_policies import FixedPolicy

import jitaikit
from jitaikit import Batch, InputError, parse_graph
from jitaikit.core.loop import simulate_days
from jitaikit.core.trial_log import record_trial_logs
from jitaikit.environments.testbed import TestbedEnvironment
from jitaikit.io.logs.writer import build_log_table
from jitaikit.testbeds.fitting.fit import build_coefficient_table
from jitaikit.testbeds.synthetic import synthetic_testbed

COLUMNS = {name: name for name in ("participant", "day", "slot", "action", "available")}
STUDY = {"slots": 2, "columns": COLUMNS, "outcome": {"column": "M"}}
GRAPH_TEXT = """slots = 2  C [before]  A [action]  M [after]  E [night]  R [night, reward]
    {C A} -> M -> E -> R  {E_lag1 A} -> E  M -> R"""
GRAPH = parse_graph(GRAPH_TEXT)


def generate_log(participant_count=20, day_count=80, unavailable_fraction=0.0, seed=0):
    """Generate a log with common coefficients, in which unavailability directly raises M and E."""
    rng = np.random.default_rng(seed)
    shape = day_count, 2, participant_count
    is_unavailable, context = rng.random(shape) < unavailable_fraction, rng.normal(10, 2, shape)
    action = ~is_unavailable & (rng.random(shape) < np.where(context > 10, 0.7, 0.3))
    mediator = (
        100
        + 5 * context
        + action * (3 * context - 20)
        + 30 * is_unavailable
        + rng.normal(0, 10, shape)
    )
    engagement = (0.02 * mediator - 0.3 * action + is_unavailable).sum(axis=1) + rng.normal(
        0, 0.3, (day_count, participant_count)
    )
    for day in range(day_count):
        engagement[day] += 0.5 * (engagement[day - 1] if day else 12)
    reward = 0.1 * mediator.sum(axis=1) + 2 * engagement + rng.normal(0, 1, engagement.shape)
    day, slot, participant = np.indices(shape)
    columns = {"participant": participant, "day": day + 1, "slot": slot + 1, "action": action * 1}
    columns |= {
        "available": ~is_unavailable * 1,
        "C": context,
        "M": mediator,
        "E": engagement[day, participant],
        "R": reward[day, participant],
    }
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


def assert_true_model_recovered(result, tolerance_factor=1):
    means = result.coefficients.groupby(["variable", "term"])["coefficient"].mean()
    assert means["M", "C[1]"] == pytest.approx(5, abs=0.4 * tolerance_factor)
    assert means["M", "A[2]*C[2]"] == pytest.approx(3, abs=0.6 * tolerance_factor)
    assert means["M", "A[1]"] + 10 * means["M", "A[1]*C[1]"] == pytest.approx(
        10, abs=1.5 * tolerance_factor
    )
    assert means["E", "E_lag1"] == pytest.approx(0.5, abs=0.04 * tolerance_factor)
    assert means["E", "A[1]"] + 12 * means["E", "A[1]*E_lag1"] == pytest.approx(
        -0.3, abs=0.06 * tolerance_factor
    )
    assert means["E", "M[2]"] == pytest.approx(0.02, abs=0.002 * tolerance_factor)
    assert means["R", "M[1]"] == pytest.approx(0.1, abs=0.006 * tolerance_factor)
    assert means["R", "E"] == pytest.approx(2, abs=0.15 * tolerance_factor)
    assert np.nanstd(result.testbed.models["R"].residuals) == pytest.approx(
        1, abs=0.06 * tolerance_factor
    )


@pytest.mark.parametrize(("day_count", "min_correlation"), [(25, 0.8), (300, 0.97)])
def test_fit_testbed_recovers_participant_coefficients(day_count, min_correlation):
    true_testbed = synthetic_testbed(GRAPH, 30)
    batch = Batch(true_testbed.participants, range(1), day_count, 2)
    log = record_trial_logs(
        simulate_days(TestbedEnvironment(true_testbed), FixedPolicy(0.5), batch, [1]),
        batch,
        true_testbed.models,
    )[0]
    fitted = jitaikit.fit_testbed(build_log_table(log), STUDY, GRAPH).coefficients
    merged = fitted.merge(
        build_coefficient_table(true_testbed), on=["variable", "slot", "term", "participant"]
    )
    assert len(merged) == len(fitted) == 30 * (2 + 2 * 4 + 8 + 4)
    assert np.corrcoef(merged["coefficient_x"], merged["coefficient_y"])[0, 1] > min_correlation
    # With calibrated shrinkage, the regression of true on fitted coefficients has slope 1.
    slope = np.polyfit(merged["coefficient_x"], merged["coefficient_y"], 1)[0]
    assert slope == pytest.approx(1, abs=0.08)


def test_coefficients_are_in_original_units():
    result = jitaikit.fit_testbed(generate_log(), STUDY, GRAPH)
    assert_true_model_recovered(result)
    checks = result.checks
    assert checks["real"].between(checks["low"], checks["high"]).mean() > 0.85


def test_unavailability_does_not_confound_treatment_effect():
    result = jitaikit.fit_testbed(generate_log(unavailable_fraction=0.3), STUDY, GRAPH)
    assert_true_model_recovered(result, tolerance_factor=1.3)
    assert result.testbed.available_fraction.mean() == pytest.approx(0.7, abs=0.02)


def test_missing_mediators_and_days_do_not_bias_coefficients():
    rng, log = np.random.default_rng(1), generate_log(participant_count=30)
    log.loc[rng.random(len(log)) < 0.5, "M"] = np.nan
    log = log[(log["day"] + log["participant"]) % 11 > 0]
    result = jitaikit.fit_testbed(log, STUDY, GRAPH)
    assert_true_model_recovered(result, tolerance_factor=1.5)
    assert result.testbed.models["M"].missing_fraction.mean() == pytest.approx(0.54, abs=0.03)


def test_participant_with_insufficient_data_is_excluded_and_reported():
    log = generate_log(participant_count=4, day_count=30)
    result = jitaikit.fit_testbed(log[(log["participant"] > 0) | (log["day"] < 4)], STUDY, GRAPH)
    assert result.testbed.participants == ("1", "2", "3")
    assert list(result.fit.excluded_participants) == ["0"]


def test_single_participant_fit_approximates_least_squares():
    log = generate_log(participant_count=1, day_count=300)
    fitted = jitaikit.fit_testbed(log, STUDY, GRAPH).coefficients.query("variable == 'R'")
    mediators, last_slot_rows = log["M"].to_numpy().reshape(-1, 2), log[log["slot"] == 2]
    design_matrix = np.column_stack([np.ones(len(mediators)), mediators, last_slot_rows["E"]])
    np.testing.assert_allclose(
        fitted["coefficient"], np.linalg.lstsq(design_matrix, last_slot_rows["R"])[0], atol=0.01
    )


def test_fit_testbed_uses_derived_features_and_infers_binary_family():
    study = STUDY | {"features": {"dose": {"kind": "dosage", "decay": 0.8}}}
    graph = parse_graph(
        """slots = 2  A [action]  dose [before]  warm [before]  Y [after, reward, column="outcome"]
        {dose_previous A_previous} -> dose  {dose warm A} -> Y"""
    )
    log = generate_log(participant_count=3, day_count=40).assign(
        warm=lambda log: (log["C"] > 10) * 1
    )
    result = jitaikit.fit_testbed(log, study, graph)
    dose = result.coefficients.query("variable == 'dose'").groupby("term")["coefficient"].mean()
    np.testing.assert_allclose(dose[["dose[1]", "A[2]_lag1", "1"]], [0.8, 1, 0], atol=1e-3)
    assert result.testbed.models["warm"].family == (0, 1)


@pytest.mark.parametrize(
    ("text", "overrides", "pattern"),
    [
        (GRAPH_TEXT.replace("slots = 2", "slots = 3"), {}, "3 slots.*study.*2"),
        (GRAPH_TEXT + " U [morning, latent]", {}, r"\bU\b.*unobserved"),
        (GRAPH_TEXT + " Z [morning]", {}, "column 'Z'"),
        (GRAPH_TEXT + ' W [morning, column="C"]', {}, r"\bW\b.*participant 0\b.*day 1\b"),
        (GRAPH_TEXT + " C [binary]", {}, r"\bC\b.*binary.*0 and 1"),
        (GRAPH_TEXT + " E_lag20 -> E", {}, r"\bE\b.*usable values"),
        (GRAPH_TEXT, {"action": 0}, "without treatment"),
        (GRAPH_TEXT, {"E": np.nan}, "no value of E"),
    ],
)
def test_fit_testbed_rejects_invalid_graph_or_log(text, overrides, pattern):
    with pytest.raises(InputError, match=pattern):
        jitaikit.fit_testbed(generate_log(3, 20).assign(**overrides), STUDY, parse_graph(text))


def test_total_effect_sums_all_paths():
    log = generate_log()
    estimate, low, high = jitaikit.fit_testbed(log, STUDY, GRAPH).fit.total_effect
    # Daily effects: 2 * 10 on M, and 0.02 * 20 - 2 * 0.3 = -0.2 on E, which autoregression doubles.
    assert low < 0.1 * 20 + 2 * -0.4 < high
    assert low < estimate < high < low + 1.2


def test_fit_testbed_reports_contradicted_edge_sign():
    result = jitaikit.fit_testbed(
        generate_log(), STUDY, parse_graph(GRAPH_TEXT + " A -> {M E} [sign=+]")
    )
    assert result.cautions()[-1] == "The log contradicts the declared sign of A[1] -> E, A[2] -> E."


def test_fit_testbed_stabilises_participant_with_exponential_trend():
    log = generate_log(participant_count=8)
    log.loc[log["participant"] == 0, "E"] += 1.06 ** log["day"]
    fit = jitaikit.fit_testbed(log, STUDY, GRAPH).fit
    assert (fit.is_stable, fit.stabilised_participants) == (True, ["0"])


def test_fitted_testbed_gain_matches_total_effect():
    fitted = jitaikit.fit_testbed(generate_log(), STUDY, GRAPH)
    result = jitaikit.compare(
        testbed=fitted.testbed, algorithms=["always"], days=80, repeats=4, jobs=1
    )
    assert result.gains["gain"].item() / 80 == pytest.approx(fitted.fit.total_effect[0], rel=0.05)


def test_oralytics_pilot_fit_matches_log_and_supports_compare(shared_directory, run_cli, tmp_path):
    log_path = next((shared_directory / "data" / "oralytics-pilot").glob("*.csv"))
    presets = "--study", "oralytics-pilot", "--graph", "oralytics-pilot"
    status, output = run_cli("fit-testbed", log_path, *presets, "--out", tmp_path)
    assert status == 0
    assert "9 participants and 707 decisions" in output
    assert "quality: simulated against logged" in (tmp_path / "report.html").read_text()
    means = pd.read_csv(tmp_path / "checks.csv").query("variable == 'quality'")
    means = means[means["statistic"] == "participant's mean"]
    expected = (
        pd.read_csv(log_path)
        .groupby("user_id")["quality"]
        .apply(lambda quality: quality.clip(0, 180).mean())
    )
    np.testing.assert_allclose(means["real"], expected, atol=3)
    assert means["real"].between(means["low"], means["high"]).all()
    result = jitaikit.compare(
        testbed=tmp_path, algorithms=["brlsvi", "always"], days=30, repeats=2, jobs=1
    )
    assert np.isfinite(result.gains["gain"]).all()

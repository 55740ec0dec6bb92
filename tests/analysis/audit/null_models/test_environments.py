from math import prod

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.small_trials import make_study, simulate_trial

from jitaikit.analysis.audit.null_models.environments import NullEnvironmentFactory
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.study.questions import parse_question
from jitaikit.study.study import read_study
from jitaikit.trial.loader import read_trial
from jitaikit.trial.replay import replay_trial

LOG = simulate_trial(participant_count=8, day_count=40, home_effect=2.0, effect=-0.5)


def make_factory(log=LOG, study=None, **options):
    trial = read_trial(log, read_study(study or make_study()))
    return NullEnvironmentFactory(trial, replay_trial(trial), AuditOptions(**options))


def build_null_environment(question, **options):
    return make_factory(**options).build_for_question(parse_question(question))


def get_outcome_fit(environment):
    """Return the outcome's coefficients at slot 1, keyed by term name, and its residuals."""
    model = environment.source.models["outcome"]
    terms = model.equations[0].base.list_terms()
    return {"*".join(node.name for node in term): row for term, row in terms}, model.residuals


def get_advantage_coefficients(environment):
    return {
        name: row
        for name, row in get_outcome_fit(environment)[0].items()
        if name.startswith("action")
    }


def select_training_rows(factory, participant_index):
    log = factory.model_factory.observed_log
    mask = log.available[..., participant_index] & ~np.isnan(
        log.values["outcome"][..., participant_index]
    )
    values = {name: array[..., participant_index][mask] for name, array in log.values.items()}
    return (
        values,
        log.action[..., participant_index][mask],
        log.probability[..., participant_index][mask],
    )


def test_paper_fit_equals_posterior_mean_with_tested_term_zeroed():
    values, action, _ = select_training_rows(make_factory(), 3)
    x = np.column_stack(
        [
            np.ones(len(action)),
            values["warmth"],
            values["dosage"],
            action,
            action * values["home"],
            action * values["weekend"],
        ]
    )
    precision = np.diag([0.25, 1, 1, 1, 1, 1])
    expected = np.linalg.solve(precision + x.T @ x, precision[0] + x.T @ values["outcome"])
    environment = build_null_environment("home", null_fit="paper")
    assert list(get_advantage_coefficients(environment)) == ["action", "action*weekend"]
    assert_allclose(
        [row[3] for row in get_advantage_coefficients(environment).values()], expected[[3, 5]]
    )
    is_available = make_factory().model_factory.observed_log.available[..., 3]
    residuals = get_outcome_fit(environment)[1][..., 3][is_available]
    assert_allclose(residuals[~np.isnan(residuals)], values["outcome"] - x @ expected)


def test_flat_fit_equals_centred_least_squares_without_tested_term():
    values, action, probability = select_training_rows(make_factory(), 3)
    baseline = [np.ones(len(action)), values["warmth"], values["dosage"]]
    advantage = np.array([np.ones(len(action)), values["home"]])
    x = np.column_stack(
        [*baseline, *(probability * advantage), *((action - probability) * advantage)]
    )
    expected = np.linalg.lstsq(x, values["outcome"])[0][-2:]
    environment = build_null_environment("weekend", null_fit="flat")
    assert_allclose(
        [row[3] for row in get_advantage_coefficients(environment).values()], expected, atol=0.02
    )


def test_pooled_fit_has_lower_error_than_flat_fit_for_shared_effect():
    pooled, flat = (
        get_advantage_coefficients(build_null_environment("weekend", null_fit=null_fit))[
            "action*home"
        ]
        for null_fit in ("pooled", "flat")
    )
    assert np.abs(pooled - 2).mean() < 0.6 * np.abs(flat - 2).mean()


def test_null_fit_is_equivariant_under_affine_transforms():
    transformed_log = LOG.assign(
        steps=1e6 + 100 * LOG["steps"], home=2020 + LOG["home"], warmth=LOG["warmth"] / 1e4
    )
    original, transformed = (
        get_outcome_fit(build_null_environment("weekend", log=log))
        for log in (LOG, transformed_log)
    )
    assert_allclose(transformed[1], 100 * original[1], atol=1e-4)
    assert_allclose(transformed[0]["action*home"], 100 * original[0]["action*home"], atol=1e-4)


def test_rerun_preserves_exogenous_and_recomputes_endogenous_variables():
    environment = build_null_environment("weekend")
    observed, (coefficients, residuals) = environment.trial.log, get_outcome_fit(environment)
    rerun = environment.simulate_logs(range(2), [0])[1]
    assert_array_equal(rerun.available, observed.available)
    assert_array_equal(rerun.values["home"], observed.values["home"])
    assert_array_equal(np.isnan(rerun.values["outcome"]), np.isnan(observed.values["outcome"]))
    assert (rerun.action != observed.action).any() and not rerun.action[~rerun.available].any()
    dosage, action = (array[..., 0].ravel() for array in (5 * rerun.values["dosage"], rerun.action))
    assert_allclose(dosage[1:], 0.8 * dosage[:-1] + action[:-1])
    values = {**rerun.values, "action": rerun.action, "": 1}
    expected = residuals + sum(
        coefficient * prod(map(values.get, term.split("*")))
        for term, coefficient in coefficients.items()
    )
    assert_allclose(rerun.values["outcome"], expected)


def test_sharp_null_preserves_logged_outcomes():
    environment = build_null_environment("overall", null_fit="sharp")
    (rerun,) = environment.simulate_logs(range(1), [0])
    assert_array_equal(rerun.values["outcome"], environment.trial.log.values["outcome"])


def test_block_bootstrap_draws_consecutive_residuals_of_same_participant():
    study = make_study(audit={"baseline": ["intercept"]})
    environment = make_factory(study=study, block=6).build_for_question(parse_question("overall"))
    residuals = np.where(environment.trial.log.available, get_outcome_fit(environment)[1], np.nan)[
        ..., 2
    ]
    outcome = environment.simulate_logs(range(1), [0])[0].values["outcome"][..., 2]
    resampled = (outcome - get_outcome_fit(environment)[0][""][2])[~np.isnan(residuals)]
    residuals = residuals[~np.isnan(residuals)]
    indices = np.abs(resampled[:, None] - residuals).argmin(axis=1)
    assert_allclose(resampled, residuals[indices], atol=1e-12)
    is_consecutive = np.diff(indices) % len(residuals) == 1
    assert (
        is_consecutive[np.arange(len(is_consecutive)) % 6 != 5].all() and not is_consecutive.all()
    )


def test_drift_removes_trend_from_residuals():
    log = LOG.assign(steps=LOG["steps"] + (LOG["day"] / 10) ** 2)
    variance_without_drift, variance_with_drift = (
        np.nanvar(get_outcome_fit(build_null_environment("weekend", log=log, drift=drift))[1])
        for drift in (False, True)
    )
    assert variance_without_drift > 10 and variance_with_drift == pytest.approx(1, abs=0.2)


def test_probe_null_has_zero_advantage_only_at_probe_state():
    coefficients = get_advantage_coefficients(
        make_factory().build_for_probe({"home": 0, "weekend": 1})
    )
    assert_allclose(coefficients["action"] + coefficients["action*weekend"], 0, atol=1e-12)
    assert coefficients["action*home"].mean() > 1


def test_null_fit_shrinks_noise_and_preserves_true_effect_heterogeneity():
    for effect_sd, min_sd, max_sd in (0, 0, 0.12), (0.8, 0.65, 0.95):
        log = simulate_trial(
            participant_count=30,
            get_incident=lambda index, *_, sd=effect_sd: {"effect": sd * (-1) ** index},
        )
        environment = build_null_environment("home", log=log)
        coefficients = get_advantage_coefficients(environment)
        mean_advantage = coefficients["action"] + 0.5 * coefficients["action*weekend"]
        assert min_sd <= mean_advantage.std() <= max_sd
        assert (
            np.ptp(
                get_advantage_coefficients(build_null_environment("participant", log=log))["action"]
            )
            < 1e-3
        )


def test_binary_outcome_is_equal_across_runs_with_equal_action():
    log = LOG.assign(steps=np.heaviside(LOG["steps"] - 2, 0))
    study = make_study(algorithm={"baseline": {"intercept": {"sd": 1}}})
    first, second = build_null_environment("weekend", log=log, study=study).simulate_logs(
        range(2), [0]
    )
    is_same_action = first.action == second.action
    outcomes = [rerun.values["outcome"] for rerun in (first, second)]
    assert_array_equal(outcomes[0][is_same_action], outcomes[1][is_same_action])
    assert set(outcomes[0][~np.isnan(outcomes[0])]) == {0, 1}
    assert np.nansum(np.abs(outcomes[0] - outcomes[1])) > 20

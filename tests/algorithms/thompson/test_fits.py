"""Multi-arm, binary-reward and mixed-effects fits, against independent implementations."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from support.reference_samplers import ReferenceScenario, simulate_reference_logs

import jitaikit
from jitaikit.algorithms.thompson.algorithm import Thompson
from jitaikit.algorithms.thompson.fits import LinearFit, LogisticFit
from jitaikit.algorithms.thompson.model import Coefficient
from jitaikit.stats.lane_table import LaneTable

SAMPLERS = [
    (model, arm_count, is_mixed)
    for model, arm_count, is_mixed in product(
        ["linear", "logistic", "beta-bernoulli"], [2, 3], [False, True]
    )
    if model != "beta-bernoulli" or not is_mixed
]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
def test_replay_matches_reference_sampler_log(sampler):
    scenario = ReferenceScenario(
        *sampler, participant_count=6, day_count=15, effects={"x": (1, 0.5)}
    )
    (log,) = simulate_reference_logs(scenario, 1, np.random.default_rng(0))
    check = jitaikit.replay(log, scenario.build_study()).check
    assert check.status == "matches"
    assert check.largest_error < 1e-3


def fit_model(fit_class, table, model, **settings):
    """Return the fit and posterior for `table`, shaped (rows, regressors + 1, participants)."""
    row_count, column_count, participant_count = table.shape
    defaults = {"link": "logit"} if fit_class is LogisticFit else {"noise_variance": 1}
    fit = fit_class(Thompson(name="thompson", **defaults | settings), model, (participant_count, 1))
    fit.add(
        LaneTable.from_array(table[..., None]),
        np.ones((row_count, participant_count, 1), bool),
        np.array([(column, -1) for column in range(column_count)]),
    )
    return fit, fit.compute_posterior(1, column_count - 1)


@pytest.mark.parametrize("is_separable", [False, True])
def test_logistic_posterior_matches_laplace_approximation(is_separable):
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(80), rng.normal(0, [1, 30], (80, 2))])
    y = 1.0 * (x[:, 1] + (not is_separable) * rng.logistic(size=80) > 0.5)
    prior_mean, prior_variance = np.array([3, -1, 0.2]), np.array([4, 25, 1])

    def compute_gradient(b):
        return x.T @ (special.expit(x @ b) - y) + (b - prior_mean) / prior_variance

    def compute_hessian(b):
        return x.T * stats.logistic.pdf(x @ b) @ x + np.diag(1 / prior_variance)

    mode = optimize.root(compute_gradient, np.zeros(3), jac=compute_hessian, tol=1e-13).x
    model = [Coefficient((), *moments) for moments in zip(prior_mean, prior_variance, strict=True)]
    _, posterior = fit_model(LogisticFit, np.column_stack([x, y])[..., None], model)
    assert_allclose(posterior.mean[:, 0], mode, atol=1e-6)
    expected_covariance = np.linalg.inv(compute_hessian(mode))
    assert_allclose(posterior.compute_covariance()[..., 0], expected_covariance, rtol=1e-5)


def test_estimated_variances_maximise_marginal_likelihood():
    rng, participant_count, row_count = np.random.default_rng(1), 25, 12
    shape = row_count, participant_count
    x = np.stack([np.ones(shape), rng.normal(size=shape)], axis=1)
    coefficients = rng.normal([[1], [0]], [[1.5], [0.6]], (2, participant_count))
    y = (x * coefficients).sum(1) + rng.normal(0, 2, shape)
    design, response = x.transpose(2, 0, 1).reshape(-1, 2), y.T.ravel()
    same_participant = np.kron(np.eye(participant_count), np.ones((row_count, row_count)))

    def compute_deviance(log_variances):
        *between_variances, noise_variance = np.exp(log_variances)
        covariance = 9 * design @ design.T
        covariance += same_participant * (design * between_variances @ design.T)
        covariance += noise_variance * np.eye(len(design))
        return np.linalg.slogdet(covariance)[1] + response @ np.linalg.solve(covariance, response)

    settings = {"pooled": True, "between_sd": 0.1, "estimate_variances_every": 1}
    table = np.concatenate([x, y[:, None]], axis=1)
    fit, _ = fit_model(LinearFit, table, [Coefficient((), 0, 9, 0.01)] * 2, **settings)
    actual = [*fit.variances.between[:, 0], *fit.variances.noise]
    expected = np.exp(optimize.minimize(compute_deviance, np.zeros(3)).x)
    assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize("study", ["study.toml", "miwaves"])
def test_replay_matches_miwaves_log(shared_directory, study):
    directory = shared_directory / "golden/mixed-effects"
    study_source = directory / study if "." in study else study
    check = jitaikit.replay(directory / "log.csv", study_source).check
    assert check.status == "matches"
    assert check.largest_error < 0.006


def test_nightly_posteriors_match_miwaves_reference(shared_directory, monkeypatch):
    directory = shared_directory / "golden/mixed-effects"
    posteriors, compute_posterior = [], LinearFit.compute_posterior

    def record_full_posterior(fit, day, trailing_count):
        posteriors.append(compute_posterior(fit, day, None))
        return compute_posterior(fit, day, trailing_count)

    monkeypatch.setattr(LinearFit, "compute_posterior", record_full_posterior)
    jitaikit.replay(pd.read_csv(directory / "log.csv"), directory / "study.toml")
    golden = json.loads((directory / "posteriors.json").read_text())["outputs"]
    for expected, actual in zip(golden["nights"], posteriors[-14:], strict=True):
        indices = [int(participant[1:]) for participant in expected["people"]]
        assert_allclose(
            actual.population.mean[:, 0], expected["population_mean"], atol=1e-8, rtol=0
        )
        assert_allclose(actual.mean[:, indices].T, expected["person_means"], atol=1e-8, rtol=0)

    # The reference has covariances only for the last night.
    expected, actual = golden["final"], posteriors[-1]
    assert_allclose(actual.covariance[0], expected["population_cov"], atol=1e-8, rtol=0)
    for x in np.random.default_rng(0).normal(size=(20, 24)):
        _, sd = actual.project(
            LaneTable.from_array(np.tile(x[:, None, None], (1, 1, 6, 1))), np.arange(24)
        )
        assert_allclose(sd[indices, 0] ** 2, expected["person_covs"] @ x @ x, atol=1e-8, rtol=0)

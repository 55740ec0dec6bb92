import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr

from jitaikit.kernels.normal_cdf import compute_normal_cdf
from jitaikit.stats.regression import BatchedRegression, Prior


def compute_dense_posterior(rows, prior_mean, prior_precision, noise_variance):
    x, y = rows[:, :-1], rows[:, -1]
    covariance = np.linalg.inv(prior_precision + x.T @ x / noise_variance)
    return covariance @ (prior_precision @ prior_mean + x.T @ y / noise_variance), covariance


@pytest.mark.parametrize(
    ("coefficient_count", "lane_count", "trailing_count"),
    [(1, 1, 1), (4, 16, 4), (7, 37, 3), (18, 5, 5)],
)
def test_posterior_matches_dense_solution(coefficient_count, lane_count, trailing_count):
    rng = np.random.default_rng(coefficient_count)
    table = rng.normal(size=(21, coefficient_count + 1, lane_count))
    table[rng.random(table.shape) < 0.01] = np.nan
    included_mask = rng.random((21, lane_count)) < 0.8
    prior_mean = rng.normal(size=(coefficient_count, lane_count))
    prior_variance = rng.uniform(0.5, 2, coefficient_count)
    noise_variance = rng.uniform(0.5, 2, lane_count)
    regression = BatchedRegression(coefficient_count, lane_count)
    regression.add_rows(table[:2], included_mask[:2])
    regression.add_rows(table[2:], included_mask[2:])
    prior = Prior.from_variances(prior_mean, prior_variance)
    posterior = regression.compute_posterior(prior, noise_variance, trailing_count)
    contrasts = rng.normal(size=(trailing_count, lane_count))
    for lane in range(lane_count):
        rows = table[included_mask[:, lane], :, lane]
        rows = rows[~np.isnan(rows).any(axis=1)]
        mean, covariance = compute_dense_posterior(
            rows, prior_mean[:, lane], np.diag(1 / prior_variance), noise_variance[lane]
        )
        expected_mean = mean[-trailing_count:]
        expected_covariance = covariance[-trailing_count:, -trailing_count:]
        x = contrasts[:, lane]
        expected_projection = [x @ expected_mean, np.sqrt(x @ expected_covariance @ x)]
        assert_allclose(regression.get_gram_matrices()[..., lane], rows.T @ rows, atol=1e-12)
        assert_allclose(posterior.mean[:, lane], expected_mean, atol=1e-11)
        assert_allclose(posterior.compute_covariance()[..., lane], expected_covariance, atol=1e-11)
        assert_allclose(posterior.project(contrasts)[:, lane], expected_projection, atol=1e-11)


def test_posterior_pools_groups_with_product_columns_and_correlated_prior():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(4, 3, 6, 2))
    precision, mean = np.array([[2.0, 0.7], [0.7, 1.0]]), np.array([1.0, -1.0])
    regression = BatchedRegression(2, 2)
    regression.add_rows(table, products=np.array([(0, -1), (0, 1), (2, -1)]))
    a, b, y = (table[:, column, :, 1].ravel() for column in range(3))
    expected, _ = compute_dense_posterior(np.column_stack([a, a * b, y]), mean, precision, 0.5)
    actual = regression.compute_posterior(Prior.from_precision(mean, precision), 0.5).mean[:, 1]
    assert_allclose(actual, expected)


def test_draw_has_posterior_covariance():
    rows = np.random.default_rng(1).normal(size=(9, 4, 1))
    regression = BatchedRegression(3, 3)
    regression.add_rows(np.repeat(rows, 3, axis=2))
    posterior = regression.compute_posterior(Prior.from_variances(np.zeros(3), np.ones(3)), 1.0)
    factor = posterior.draw(np.eye(3)) - posterior.mean
    assert_allclose(factor @ factor.T, posterior.compute_covariance()[..., 0])


def test_posterior_is_invariant_to_other_lanes():
    table = np.random.default_rng(2).normal(size=(30, 6, 40))
    table[::3, 0, 21] = np.nan
    prior = Prior.from_variances(np.zeros(5), np.ones(5))
    all_lanes, single_lane = BatchedRegression(5, 40), BatchedRegression(5, 1)
    all_lanes.add_rows(table)
    single_lane.add_rows(table[..., 21:22])
    assert_array_equal(
        all_lanes.compute_posterior(prior, 1.0).mean[:, 21:22],
        single_lane.compute_posterior(prior, 1.0).mean,
    )


def test_normal_cdf_matches_scipy():
    points = np.r_[np.linspace(-12, 12, 20001), np.inf, -np.inf, np.nan]
    assert_allclose(compute_normal_cdf(points), ndtr(points), atol=1e-13, rtol=0)

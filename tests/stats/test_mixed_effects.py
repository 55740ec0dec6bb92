import numpy as np
from numpy.testing import assert_allclose

from jitaikit.stats.mixed_effects import TwoLevelPosterior, VarianceComponents, fit_mixed_model
from jitaikit.stats.regression import BatchedRegression, Prior


def test_two_level_posterior_matches_joint_normal_model():
    rng = np.random.default_rng(0)
    participant_count, row_count, term_count, run_count = 4, 9, 3, 2
    table = rng.normal(size=(row_count, term_count + 1, participant_count, run_count))
    table[:, :, -1] = 0  # The last participant has no data.
    between_variance, prior_mean, prior_variance = rng.uniform(0.1, 2, (3, term_count))
    regression = BatchedRegression.from_gram_matrices(
        np.einsum("nipr,njpr->ijpr", table, table).reshape(4, 4, -1)
    )
    variances = VarianceComponents(between_variance[:, None], np.ones(1))
    prior = Prior.from_variances(prior_mean, prior_variance)
    posterior = TwoLevelPosterior(regression, run_count, prior, variances)

    # The joint model has the population coefficients, then each participant's random effects.
    joint_prior_mean = np.r_[prior_mean, np.zeros(participant_count * term_count)]
    joint_prior_variance = np.r_[prior_variance, np.tile(between_variance, participant_count)]
    for run in range(run_count):
        x = np.vstack(
            [
                np.kron(np.r_[1, indicator], table[:, :-1, index, run])
                for index, indicator in enumerate(np.eye(participant_count))
            ]
        )
        y = table[:, -1, :, run].T.ravel()
        joint_covariance = np.linalg.inv(x.T @ x + np.diag(1 / joint_prior_variance))
        joint_mean = joint_covariance @ (x.T @ y + joint_prior_mean / joint_prior_variance)
        population_mean = joint_mean[:term_count]
        random_effects = joint_mean[term_count:].reshape(participant_count, term_count)
        assert_allclose(posterior.population.mean[:, run], population_mean)
        assert_allclose(posterior.covariance[run], joint_covariance[:term_count, :term_count])
        actual_means = posterior.mean.reshape(term_count, participant_count, run_count)[..., run]
        assert_allclose(actual_means.T, population_mean + random_effects)


def test_fit_mixed_model_matches_closed_form_for_random_intercept():
    rng, row_count, participant_count = np.random.default_rng(0), 6, 30
    y = rng.normal(0, 0.5, participant_count) + rng.normal(0, 1, (row_count, participant_count))
    y -= y.mean()
    regression = BatchedRegression(1, participant_count)
    regression.add_rows(np.stack([np.ones_like(y), y], axis=1))
    fit = fit_mixed_model(regression.get_gram_matrices(), y.size)
    within_variance, variance_of_means = y.var(axis=0, ddof=1).mean(), y.mean(axis=0).var(ddof=1)
    between_variance = variance_of_means - within_variance / row_count
    np.testing.assert_allclose(
        [fit.noise_variance, *fit.between_variance], [within_variance, between_variance], rtol=1e-3
    )
    np.testing.assert_allclose(
        fit.coefficients[0], y.mean(axis=0) * between_variance / variance_of_means, rtol=1e-3
    )
    np.testing.assert_allclose(fit.covariance, variance_of_means / participant_count, rtol=5e-3)

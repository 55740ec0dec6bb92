import numpy as np
import pytest

from jitaikit.algorithms.planning.equation_fit import EquationFit
from jitaikit.algorithms.planning.regressors import RegressorColumn
from jitaikit.algorithms.planning.sufficient_statistics import PoolingGroups, RowSums, RunningScale


@pytest.mark.parametrize("slot_count", [1, 3])
@pytest.mark.parametrize("is_pooled", [True, False])
def test_fit_matches_joint_normal_posterior(is_pooled, slot_count):
    rng, participant_count, day_count = np.random.default_rng(0), 3, 6
    x = rng.normal(50, 10, (day_count, slot_count, participant_count, 1))
    y = 200 + 0.3 * x + rng.normal(0, 20, x.shape)
    groups = PoolingGroups((participant_count, 1), is_pooled)
    scales = {"x": RunningScale(groups), "y": RunningScale(groups)}
    columns = [RegressorColumn((), 0, 0.5, 0.3), RegressorColumn((), 0.1, 0.4, 0.2, "x")]
    fit = EquationFit("y", columns, slot_count, groups, False)
    for day in range(day_count):
        scales["x"].add(x[day])
        scales["y"].add(y[day])
        fit.row_sums.add(np.stack([np.ones_like(x[day]), x[day], y[day]]), day + 1)
    fit.fit(scales)

    axes = (0, 1, 2) if is_pooled else (0, 1)
    x_sd, y_sd = x.std(axes, ddof=1), y.std(axes, ddof=1)
    standardised_x, standardised_y = (x - x.mean(axes)) / x_sd, (y - y.mean(axes)) / y_sd
    # A cell is a (slot, participant) pair, with one intercept and one slope.
    cell_count = slot_count * participant_count
    regressors = np.concatenate([np.ones_like(x), standardised_x], axis=-1)
    regressors = regressors.reshape(day_count, cell_count, 2)
    design = np.einsum("dcj,ce->dcej", regressors, np.eye(cell_count))
    design = design.reshape(day_count * cell_count, -1)
    same_participant = np.tile(np.eye(participant_count), (slot_count, slot_count))
    same_group = np.ones((cell_count, cell_count)) if is_pooled else same_participant
    random_effect_covariance = np.kron(
        same_participant + (slot_count > 1) * 0.5**2 * np.eye(cell_count), np.diag([0.3, 0.2]) ** 2
    )
    prior_covariance = random_effect_covariance + np.kron(same_group, np.diag([0.5, 0.4]) ** 2)

    def compute_kalman_gain(covariance):
        marginal_covariance = design @ covariance @ design.T + 0.25 * np.eye(x.size)
        return covariance @ design.T @ np.linalg.inv(marginal_covariance)

    prior_mean = np.tile([0, 0.1], cell_count)
    residuals = standardised_y.ravel() - design @ prior_mean
    posterior_mean = prior_mean + compute_kalman_gain(prior_covariance) @ residuals
    actual = fit.coefficients[0] + fit.coefficients[1] * x
    assert actual == pytest.approx(y.mean(axes) + y_sd * (design @ posterior_mean).reshape(y.shape))

    # With pooling, the standard deviation is conditional on the population coefficients.
    covariance = random_effect_covariance if is_pooled else prior_covariance
    posterior_covariance = covariance - compute_kalman_gain(covariance) @ design @ covariance
    slope_variance = np.diag(posterior_covariance)[1::2].reshape(slot_count, participant_count, 1)
    contrast = np.stack([np.zeros((participant_count, 1)), np.ones((participant_count, 1))])
    actual_sd = np.array([fit.compute_contrast_sd(contrast, slot) for slot in range(slot_count)])
    assert actual_sd == pytest.approx(np.sqrt(slope_variance) * y_sd / x_sd)


@pytest.mark.parametrize(("between_sd", "within_sd"), [(0.6, 0.0), (0.25, 0.4)])
def test_random_effect_variances_match_anova(between_sd, within_sd):
    rng, participant_count, slot_count, day_count = np.random.default_rng(1), 1500, 8, 60
    y = sum(
        rng.normal(0, sd, shape)
        for sd, shape in [
            (between_sd, (participant_count, 1)),
            (within_sd, (slot_count, participant_count, 1)),
            (0.5, (day_count, slot_count, participant_count, 1)),
        ]
    )
    groups = PoolingGroups((participant_count, 1), True)
    fit = EquationFit("y", [RegressorColumn((), 0, 0.5, 0.2)], slot_count, groups, False)
    for day in range(day_count):
        fit.row_sums.add(np.stack([np.ones_like(y[day]), y[day]]), day + 1)
    for _ in range(100):
        fit.fit({"y": RunningScale(groups, (0, 1))})

    slot_mean_variance = y.mean(axis=0).var(axis=0, ddof=1).mean()
    participant_mean_variance = y.mean(axis=(0, 1)).var(ddof=1)
    expected_between = participant_mean_variance - slot_mean_variance / slot_count
    expected_within = slot_mean_variance - 0.25 / day_count
    assert fit.between_variance.item() == pytest.approx(expected_between, rel=0.05, abs=0.003)
    assert fit.slot_effects.sd.item() ** 2 == pytest.approx(expected_within, rel=0.05, abs=0.001)


def test_row_sums_difference_daily_rows_by_estimated_autocorrelation():
    rng, day_count, participant_count = np.random.default_rng(2), 300, 17
    noise = rng.normal(size=(day_count, 1, participant_count, 1))
    for day in range(1, day_count):
        noise[day] += 0.6 * noise[day - 1]
    x = rng.normal(size=noise.shape)
    table = np.stack([x, 2 * x + noise], axis=1)
    row_sums = RowSums(2, 1, PoolingGroups((participant_count, 1), True), is_daily=True)
    for day in range(day_count):
        row_sums.add(table[day], day + 1)
    row_sums.update_correlation(
        np.multiply.outer([2.0, -1.0], np.ones((1, participant_count, 1))), np.ones((1, 1))
    )
    expected_correlation = (noise[1:] * noise[:-1]).sum() / (noise[:-1] ** 2).sum()
    assert row_sums.correlation.item() == pytest.approx(expected_correlation, abs=0.01)

    table = table.squeeze()
    table[1:] -= row_sums.correlation.item() * table[:-1]
    assert row_sums.compute_differenced_sums().get_gram_matrices() == pytest.approx(
        np.einsum("dip,djp->ijp", table, table)
    )

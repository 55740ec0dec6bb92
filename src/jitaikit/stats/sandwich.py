"""Sandwich covariances of estimating equations, with participants as the independent units.

Each estimator solves sum(D r) = 0 over rows, for a vector D and a residual r. M is the negative
Jacobian of that sum, and U_i and M_i are participant i's contributions to the sum and to M.
"""

from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import fdtrc, stdtr, stdtrit

from jitaikit.utils.arrays import Array

# Lower bound on the singular values of I - M^-1 M_i: the fraction of the information on any
# coefficient that must remain without participant i.
_MIN_SINGULAR_VALUE = 1e-8


class SingularLeaveOneOutError(ArithmeticError):
    """A coefficient is not estimable without the participant at `participant_index`."""

    def __init__(self, participant_index: int) -> None:
        self.participant_index = participant_index


class JointTest(NamedTuple):
    """A Wald statistic, with its F statistic, degrees of freedom and p-value."""

    wald: float
    f: float
    df1: int
    df2: int
    p_value: float


class Estimate(NamedTuple):
    """Estimated coefficients with their covariance.

    Attributes
    ----------
    coefficients : ndarray, shape (coefficient_count,)
        Point estimates.
    covariance : ndarray, shape (coefficient_count, coefficient_count)
        Sandwich covariance.
    df : int
        Degrees of freedom of Student's t distribution.
    leverage_source : {"fitted", "observed"}
        Outcomes from which the small-sample correction computed each participant's leverage.
    is_cross_fitted : bool
        Whether each participant's first stage was fitted to the other participants.
    """

    coefficients: Array
    covariance: Array
    df: int
    leverage_source: Literal["fitted", "observed"] = "fitted"
    is_cross_fitted: bool = False

    @property
    def se(self) -> Array:
        return np.sqrt(np.diag(self.covariance))

    def compute_contrasts(self, weights: Array) -> dict[str, Array]:
        """Estimate linear combinations, with 95% confidence intervals and two-sided t-tests.

        `weights` has shape (contrast_count, coefficient_count), and each result (contrast_count,).
        """
        estimate = weights @ self.coefficients
        se = np.sqrt(np.einsum("ij,jk,ik->i", weights, self.covariance, weights))
        margin = stdtrit(self.df, 0.975) * se
        return {
            "estimate": estimate,
            "se": se,
            "df": np.full(len(se), self.df),
            "low": estimate - margin,
            "high": estimate + margin,
            "p_value": 2 * stdtr(self.df, -np.abs(estimate / se)),
        }

    def compute_joint_test(self, weights: Array) -> JointTest:
        """Test that m linear combinations are all 0, by Hotelling's T^2 (Liao et al. 2016).

        The statistic df T^2 / (m (df + m - 1)) is referred to the F(m, df) distribution. `weights`
        has shape (m, coefficient_count), and its rows must be linearly independent.
        """
        contrasts, m = self.compute_contrasts(weights), len(weights)
        se = contrasts["se"]
        z = contrasts["estimate"] / se
        correlation = weights @ self.covariance @ weights.T / np.outer(se, se)
        wald = float(z @ np.linalg.solve(correlation, z))
        f = wald * self.df / (m * (self.df + m - 1))
        return JointTest(wald, f, m, self.df, float(fdtrc(m, self.df, f)))


def compute_sandwich_covariance(
    weights: Array,
    residuals: Array,
    jacobian: Array,
    participant_offsets: Array,
    fitted_gradients: Array | None,
) -> Array:
    """Compute the sum of L_i L_i', with L_i = (M - M_i)^-1 U_i (Mancl and DeRouen 2001).

    Parameters
    ----------
    weights : ndarray, shape (row_count, coefficient_count)
        D of each row. Each participant's rows are contiguous.
    residuals : ndarray, shape (row_count,)
        r of each row.
    jacobian : ndarray, shape (coefficient_count, coefficient_count)
        M, the negative Jacobian.
    participant_offsets : ndarray of int, shape (participant_count,)
        Index of each participant's first row.
    fitted_gradients : ndarray, shape (row_count, coefficient_count), or None
        R of each row, where M_i is the sum of D R' over participant i's rows. None sets M_i = 0.

    Returns
    -------
    ndarray, shape (coefficient_count, coefficient_count)
        Covariance of the coefficients.

    Raises
    ------
    SingularLeaveOneOutError
        If M - M_i is numerically singular for some participant.
    """
    scores = np.add.reduceat(weights * residuals[:, None], participant_offsets)
    correction = np.eye(len(jacobian))[None]
    if fitted_gradients is not None:
        spans = pairwise([*participant_offsets, len(weights)])
        participant_jacobians = np.array(
            [weights[start:stop].T @ fitted_gradients[start:stop] for start, stop in spans]
        )
        correction = correction - np.linalg.solve(jacobian, participant_jacobians)
        min_singular_values = np.linalg.svd(correction, compute_uv=False)[:, -1]
        if min_singular_values.min() < _MIN_SINGULAR_VALUE:
            raise SingularLeaveOneOutError(int(min_singular_values.argmin()))
    uncorrected = np.linalg.solve(jacobian, scores.T).T
    influence = np.linalg.solve(correction, uncorrected[..., None])[..., 0]
    return influence.T @ influence

"""Estimation of each participant's equation for a variable, without the effect under test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import numpy as np

from jitaikit.causal.graph import Regressor
from jitaikit.core.model.arms import select_active_arms
from jitaikit.core.model.equations import Equation, LinearPredictor, VariableModel
from jitaikit.core.model.terms import sum_terms
from jitaikit.core.trial_log import TrialLog
from jitaikit.stats.families import NORMAL, Family
from jitaikit.stats.mixed_effects import fit_mixed_model
from jitaikit.stats.regression import BatchedRegression, Prior
from jitaikit.utils.arrays import Array, Mask

# Precision of the flat prior, in decisions: it regularises a very short log's fit, and is otherwise
# negligible.
_FLAT_PRIOR_WEIGHT = 0.05
# Degrees of freedom that the pooled noise variance adds to each participant's estimate.
_POOLED_NOISE_DF = 5
# Prior variance of the population mean of each standardised coefficient.
_POPULATION_PRIOR_VARIANCE = 1e4
# Between-participant variances of a coefficient, in units of its sampling variance from a single
# decision: no pooling, partial pooling (the variance is estimated) and complete pooling.
_UNPOOLED, _ESTIMATED, _FULLY_POOLED = 1 / _FLAT_PRIOR_WEIGHT, np.nan, 1e-7


class Pooling(Enum):
    """Between-participant variances of the advantage's intercept and moderator coefficients."""

    NONE = _UNPOOLED, _UNPOOLED
    # If a participant's intercept is correlated with how often they are in a state, a pooled
    # algorithm attributes it to that state. So the intercepts are not shrunk, and their estimation
    # error averages out in that algorithm's model.
    MODERATORS = _UNPOOLED, _ESTIMATED
    # Without shrinkage, the error in a participant's intercept is a true effect in their re-runs.
    PARTIAL = _ESTIMATED, _ESTIMATED


def get_variable_names(*regressors: Regressor) -> set[str]:
    """Return the names of the variables in any term of `regressors`."""
    terms = (term for regressor in regressors for slot_terms in regressor for term in slot_terms)
    return {node.name for term in terms for node in term}


@dataclass(frozen=True)
class NullModel:
    """The regression ``target = baseline' alpha + advantage' beta + noise`` of one variable.

    Every term of `advantage` contains an action of the same day. Arrays have shape (days, nodes,
    participants), with one node per slot, or one per day for a daily variable.
    """

    log: TrialLog
    # The indicator variable of each active arm.
    indicator_names: Sequence[str]
    target: Array
    family: Family
    # The rows to fit.
    included_mask: Mask
    # Each input at every slot, with missing values imputed.
    inputs: Mapping[str, Array]
    baseline: Sequence[Regressor]
    advantage: Sequence[Regressor]
    # The inputs that a re-run can change.
    endogenous_names: frozenset[str]

    @cached_property
    def arm_indicators(self) -> Array:
        """Indicators of the logged action, with shape (active arms, days, slots, participants)."""
        return np.array(
            [1.0 * (self.log.action == arm + 1) for arm in range(len(self.indicator_names))]
        )

    def get_arm_index(self, regressor: Regressor) -> int:
        """Return the arm whose indicator is in `regressor`, or 0 for a baseline regressor."""
        names = get_variable_names(regressor)
        return next((arm for arm, name in enumerate(self.indicator_names, 1) if name in names), 0)

    def build_design_columns(
        self, regressors: Sequence[Regressor], actions: Sequence[Array] | Array | None = None
    ) -> Array:
        """Evaluate `regressors`, with shape (regressors, days, nodes, participants).

        `actions`, if given, replaces `arm_indicators`.
        """
        actions = self.arm_indicators if actions is None else actions
        values = {**self.inputs, **dict(zip(self.indicator_names, actions, strict=True))}
        columns = np.empty((len(regressors), *self.target.shape))
        for column, regressor in zip(columns, regressors, strict=True):
            for index, terms in enumerate(regressor):
                column[:, index] = sum_terms(
                    terms, lambda node: values[node.name][:, max(node.slot - 1, 0)]
                )
        return columns

    def get_moderators(self, regressor: Regressor) -> set[str]:
        return get_variable_names(regressor) - {*self.indicator_names}

    def compute_centring_basis(self, regressors: Sequence[Regressor]) -> Array:
        """Compute the change of basis that centres each regressor on its arm's intercept.

        Column j of the square result has the coefficients of the centred regressor j. Centring
        makes a fit invariant to the origin of each feature.
        """
        basis = np.eye(len(regressors))
        is_intercept = [not self.get_moderators(regressor) for regressor in regressors]
        if any(is_intercept):
            columns = self.build_design_columns(
                regressors, [self.log.available] * len(self.indicator_names)
            )
            sums = columns[:, self.included_mask].sum(axis=1)
            arms = np.array([*map(self.get_arm_index, regressors)])
            for arm in np.unique(arms[is_intercept]):
                index = np.argmax(is_intercept & (arms == arm))
                basis[index] -= np.where(is_intercept | (arms != arm), 0, sums) / max(
                    sums[index], 1
                )
        return basis

    @cached_property
    def advantage_basis(self) -> Array:
        return self.compute_centring_basis(self.advantage)

    def build_regressions(self, columns: Sequence[Array], target: Array) -> BatchedRegression:
        """Build one regression of `target` on `columns` per participant, from the included rows."""
        table = np.stack([*columns, target], axis=2)
        regression = BatchedRegression(len(columns), len(self.log.participants))
        regression.add_rows(
            table.reshape(-1, *table.shape[2:]),
            self.included_mask.reshape(-1, regression.lane_count),
        )
        return regression

    def compute_mean(self, regressors: Sequence[Regressor], coefficients: Array) -> Array:
        """Compute the linear predictor for `coefficients` of shape (regressors, participants)."""
        return np.einsum("rdnp,rp->dnp", self.build_design_columns(regressors), coefficients)

    def build_variable_model(
        self, alpha: Array, beta: Array, null_beta: Array | None = None
    ) -> VariableModel:
        """Build the variable's equations, with the residuals of the fit (`alpha`, `beta`).

        Parameters
        ----------
        alpha : ndarray, shape (baseline regressors, participants)
            Baseline coefficients.
        beta : ndarray, shape (advantage regressors, participants)
            Fitted advantage coefficients.
        null_beta : ndarray, optional
            Advantage coefficients of the equations, if they differ from `beta`.
        """
        regressors = [*self.baseline, *self.advantage]
        mean = self.compute_mean(regressors, np.vstack([alpha, beta]))
        coefficients = np.vstack([alpha, beta if null_beta is None else null_beta])
        pairs = list(zip(regressors, coefficients, strict=True))
        predictors = (
            LinearPredictor().add_terms(
                [(term, row) for regressor, row in pairs if row.any() for term in regressor[index]]
            )
            for index in range(self.target.shape[1])
        )
        return VariableModel(
            tuple(map(Equation, predictors)),
            self.target - mean,
            family=self.family,
            fitted_means=None if self.family == NORMAL else mean,
        )


def fit_null_model(
    model: NullModel, null_basis: Array, pooling: Pooling, shared_mask: Mask | None = None
) -> VariableModel:
    """Fit `model` for each participant, with beta constrained to the span of `null_basis`.

    The action is centred on its probability, so a misspecified baseline does not bias beta.

    Parameters
    ----------
    model : NullModel
        The regression. Its first baseline regressor must be the intercept.
    null_basis : ndarray, shape (advantage regressors, free parameters)
        Basis of the values of beta that the null hypothesis allows.
    pooling : Pooling
        Shrinkage of beta across participants. Unless it is `Pooling.NONE`, the baseline
        coefficients of endogenous features are also shrunk towards their mean.
    shared_mask : ndarray of bool, shape (advantage regressors,), optional
        Regressors whose coefficient is common to all participants, regardless of `pooling`.
    """
    log, baseline_basis = model.log, model.compute_centring_basis(model.baseline)
    assert log.probability is not None
    target_mean = np.where(model.included_mask, model.target, 0).sum(axis=(0, 1))
    target_mean /= np.maximum(model.included_mask.sum(axis=(0, 1)), 1)
    target = model.target - target_mean
    baseline = np.tensordot(baseline_basis.T, model.build_design_columns(model.baseline), 1)
    beta = np.zeros((len(model.advantage), len(log.participants)))
    if null_basis.size:
        probability = np.where(log.available, select_active_arms(log.probability, len(log.arms)), 0)
        centring, effects = (
            np.tensordot(null_basis.T, model.build_design_columns(model.advantage, action), 1)
            for action in (probability, model.arm_indicators - probability)
        )
        regression = model.build_regressions([*baseline, *centring, *effects], target)
        is_moderated = [bool(model.get_moderators(regressor)) for regressor in model.advantage]
        intercept_variance, moderator_variance = pooling.value
        variances = np.where(
            null_basis[is_moderated].any(axis=0), moderator_variance, intercept_variance
        )
        if shared_mask is not None:
            variances = np.where(null_basis[shared_mask].any(axis=0), _FULLY_POOLED, variances)
        beta = null_basis @ _estimate_coefficients(regression, variances)
    regression = model.build_regressions(
        list(baseline), target - model.compute_mean(model.advantage, beta)
    )

    def fit_baseline(shrink_mask: Mask, inflation: float = 1.0) -> VariableModel:
        between_variances = np.where(shrink_mask, _ESTIMATED, _UNPOOLED)
        alpha = baseline_basis @ _estimate_coefficients(regression, between_variances, inflation)
        alpha[0] += target_mean
        return model.build_variable_model(alpha, beta)

    # Only endogenous terms need shrinkage, since errors in the others cancel against the residuals.
    shrink_mask = np.array(
        [
            bool(model.endogenous_names & model.get_moderators(regressor))
            for regressor in model.baseline
        ]
    )
    shrink_mask &= pooling is not Pooling.NONE
    unpooled = fit_baseline(np.zeros_like(shrink_mask))
    if not shrink_mask.any() or unpooled.residuals is None:
        return unpooled
    residuals = np.where(model.included_mask, unpooled.residuals, 0)
    return fit_baseline(shrink_mask, _estimate_variance_inflation(residuals))


def _estimate_variance_inflation(residuals: Array) -> float:
    """Estimate how much autocorrelation inflates the variance of a slow feature's coefficient.

    This is the sum of squared weekly totals of `residuals`, with shape (days, nodes, participants),
    over the residual sum of squares, and at least 1. Without it, spurious correlation between two
    slowly varying series would be estimated as variance between participants.
    """
    weekly_totals = np.add.reduceat(residuals.sum(axis=1), np.arange(0, len(residuals), 7))
    return max(1.0, (weekly_totals**2).sum() / max((residuals**2).sum(), 1e-300))


def _compute_mean_squares(gram: Array) -> Array:
    """Compute each regressor's mean square over all rows, relative to that of the intercept.

    `gram` is [X y]'[X y], with shape (regressors + 1, regressors + 1, participants).
    """
    squares = np.diagonal(gram).sum(axis=0)[:-1]
    # After centring, a constant feature has only rounding error.
    return np.where(squares > 1e-20 * squares[0], squares / max(squares[0], 1e-300), 1.0)


def _fit_with_flat_prior(regression: BatchedRegression) -> Array:
    variances = 1 / (_FLAT_PRIOR_WEIGHT * _compute_mean_squares(regression.get_gram_matrices()))
    prior = Prior.from_variances(np.zeros(regression.coefficient_count), variances)
    return regression.compute_posterior(prior, 1.0).mean


def _estimate_coefficients(
    regression: BatchedRegression, between_variances: Array, inflation: float = 1.0
) -> Array:
    """Estimate the last k coefficients by a mixed model, with shape (k, participants).

    Parameters
    ----------
    regression : BatchedRegression
        One regression per participant. Coefficients before the last k are not pooled.
    between_variances : ndarray, shape (k,)
        Between-participant variance of each coefficient, or NaN to estimate it.
    inflation : float, default 1.0
        Factor on the noise variances.
    """
    unpooled = _fit_with_flat_prior(regression)
    if (between_variances == _UNPOOLED).all():
        return unpooled[-len(between_variances) :]
    gram = regression.get_gram_matrices()
    weighted = gram / (_estimate_noise_variances(gram, unpooled) * inflation)
    # After scaling, a row has unit information for each coefficient, whatever the log's units.
    scales = np.sqrt(
        _compute_mean_squares(weighted) * weighted[0, 0].sum() / max(gram[0, 0].sum(), 1)
    )
    scales = np.append(np.where(scales > 0, scales, 1), 1)
    leading_count = regression.coefficient_count - len(between_variances)
    fixed_variances = np.pad(between_variances, (leading_count, 0), constant_values=_UNPOOLED)
    standardised = weighted / np.outer(scales, scales)[..., None]
    fit = fit_mixed_model(
        standardised,
        None,
        prior_variance=_POPULATION_PRIOR_VARIANCE,
        fixed_variances=fixed_variances,
    )
    # Posterior means are underdispersed relative to the true effects, and re-runs would be too.
    # So their deviations are rescaled to the estimated variance.
    deviations = fit.coefficients - fit.mean[:, None]
    factors = np.sqrt(fit.between_variance / np.maximum((deviations**2).mean(axis=1), 1e-300))
    rescaled = (
        fit.coefficients + np.where(np.isnan(fixed_variances), factors - 1, 0)[:, None] * deviations
    )
    return (rescaled / scales[:-1, None])[-len(between_variances) :]


def _estimate_noise_variances(gram: Array, coefficients: Array) -> Array:
    """Estimate each participant's noise variance, shrunk towards the pooled estimate.

    `gram` is as in `_compute_mean_squares`; `coefficients` has shape (regressors, participants).
    """
    df = np.maximum(gram[0, 0] - len(coefficients), 0)
    squares = np.maximum(gram[-1, -1] - (coefficients * gram[-1, :-1]).sum(axis=0), 0) * (df > 0)
    pooled_variance = squares.sum() / df.sum() if squares.any() else 1.0
    return (squares + _POOLED_NOISE_DF * pooled_variance) / (df + _POOLED_NOISE_DF)


def fit_paper_null_model(
    model: NullModel, prior: Prior, noise_variance: float, keep_mask: Sequence[bool]
) -> VariableModel:
    """Fit every term under the algorithm's prior, then set beta to 0 where `keep_mask` is false.

    This is equation (16) of Ghosh et al. (2024).
    """
    regression = model.build_regressions(
        list(model.build_design_columns([*model.baseline, *model.advantage])), model.target
    )
    posterior = regression.compute_posterior(prior, noise_variance)
    alpha, beta = np.split(posterior.mean, [len(model.baseline)])
    return model.build_variable_model(alpha, beta, beta * np.array(keep_mask)[:, None])

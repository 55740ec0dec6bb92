"""Estimators of causal excursion effects. docs/methods.md defines their estimands.

A is the action, p its probability, Y the outcome, c the numerator probability, W the
inverse-probability weight, f the moderators and g the controls. Each estimator solves
sum(D r) = 0 over decisions, for a vector D and a residual r. With several arms, each active arm
has its own A, c and coefficients (Lin and Qian 2025).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from jitaikit.errors import InputError
from jitaikit.stats.regression import find_independent_columns
from jitaikit.stats.sandwich import Estimate, SingularLeaveOneOutError, compute_sandwich_covariance
from jitaikit.utils.arrays import Array, Mask

_MAX_ITERATIONS, _MAX_STEP_HALVINGS = 50, 30
# Bounds both a converged Newton step and the reciprocal condition number of a singular matrix.
_TOLERANCE = 1e-10
# Residuals below this, relative to the largest absolute outcome, indicate a perfect fit.
_ROUNDING_TOLERANCE = 1e-10
# EMEE's small-sample correction uses observed outcomes if, relative to the fitted ones, both their
# concentration in a few participants and some standard error exceed these ratios.
_MAX_CONCENTRATION_RATIO, _MAX_SE_RATIO = 2, 1.1
# A distal effect is cross-fitted if its controls would shrink it by more than this fraction.
_MAX_SHRINKAGE = 0.04


class EstimationError(InputError):
    """The effect or its standard error cannot be estimated from these decisions."""


@dataclass(frozen=True)
class Decisions:
    """The data of an analysis: arrays with one row per decision, grouped by participant.

    Attributes
    ----------
    participants : sequence of str
        Participant ids, indexed by `participant_index`.
    participant_index, day, slot, action, outcome : ndarray, shape (decisions,)
        Days and slots start at 1. The action is an arm index, with 0 for the reference.
    action_probability : ndarray, shape (decisions,)
        Probability of the sampled action. It is 0 at unavailable decisions, which only a distal
        analysis includes.
    numerator : ndarray, shape (decisions, arms)
        Numerator probability of each arm.
    moderators, controls : dict of str to ndarray, shape (decisions,)
        Values by term name, without the intercept.
    """

    participants: Sequence[str]
    participant_index: Array
    day: Array
    slot: Array
    action: Array
    action_probability: Array
    numerator: Array
    outcome: Array
    moderators: dict[str, Array]
    controls: dict[str, Array]

    def select(self, index: Mask | Array) -> Self:
        """Select rows by a Boolean mask or by integer indices."""
        return type(self)(
            self.participants,
            participant_index=self.participant_index[index],
            day=self.day[index],
            slot=self.slot[index],
            action=self.action[index],
            action_probability=self.action_probability[index],
            numerator=self.numerator[index],
            outcome=self.outcome[index],
            moderators={name: values[index] for name, values in self.moderators.items()},
            controls={name: values[index] for name, values in self.controls.items()},
        )

    def as_marginal(self) -> Self:
        """Turn moderators into controls and average the numerator, for the marginal effect."""
        numerator = np.broadcast_to(self.numerator.mean(axis=0), self.numerator.shape)
        controls = self.controls | self.moderators
        return replace(self, moderators={}, controls=controls, numerator=numerator)

    @cached_property
    def participant_offsets(self) -> Array:
        """The index of each participant's first row."""
        return np.flatnonzero(np.diff(self.participant_index, prepend=-1))

    @property
    def weight(self) -> Array:
        """The inverse-probability weight W = c / p of the sampled action."""
        numerator = self.numerator[np.arange(len(self.action)), self.action.astype(int)]
        return numerator / self.action_probability

    @property
    def participant_count(self) -> int:
        """The number of participants who have a row."""
        return len(self.participant_offsets)

    @property
    def arm_count(self) -> int:
        return self.numerator.shape[1]

    def build_effect_design(self, f: Array, is_centred: bool) -> Array:
        """Build A f, or (A - c) f if `is_centred`, with a block of columns per active arm.

        `f` has the shape (decisions, terms), and the result (decisions, active arms * terms).
        """
        indicators = 1.0 * (self.action[:, None] == np.arange(self.arm_count))
        if is_centred:
            indicators -= self.numerator
        return (indicators[:, 1:, None] * f[:, None]).reshape(len(f), -1)


def fit_wcls(decisions: Decisions) -> Estimate:
    """Estimate a difference of means by weighted and centred least squares (Boruvka et al. 2018).

    Y is regressed on (g, (A - c) f) with weights W, and g includes f.
    """
    f, back_transform = _build_moderator_matrix(decisions)
    g = _build_control_matrix(decisions, decisions.moderators | decisions.controls)
    df = _compute_degrees_of_freedom(decisions, len(back_transform), g.shape[1])
    x = np.hstack([g, decisions.build_effect_design(f, is_centred=True)])
    d = decisions.weight[:, None] * x
    bread = d.T @ x
    if np.linalg.cond(bread) > 1 / _TOLERANCE:
        raise EstimationError(
            "At some value of a moderator or control, the log lacks one of the actions. "
            "Leave that term out."
        )
    theta = np.linalg.solve(bread, d.T @ decisions.outcome)
    residuals = decisions.outcome - x @ theta
    return _build_estimate(decisions, theta, d, residuals, bread, x, back_transform, df)


def fit_emee(decisions: Decisions) -> Estimate:
    """Estimate a log ratio of means by EMEE (Qian et al. 2021; for counts, Liu et al. 2024).

    Newton's method with step halving solves, for theta = (alpha, beta)::

        sum of W (g, (A - c) f) (exp(-A f'beta) Y - exp(g'alpha)) = 0
    """
    f, back_transform = _build_moderator_matrix(decisions)
    g = _build_control_matrix(decisions, decisions.controls)
    control_count = g.shape[1]
    df = _compute_degrees_of_freedom(decisions, len(back_transform), control_count)
    _check_ratio_outcome(decisions)
    decisions = replace(decisions, outcome=decisions.outcome / decisions.outcome.mean())
    effect_design = decisions.build_effect_design(f, is_centred=False)
    centred_design = decisions.build_effect_design(f, is_centred=True)
    d = decisions.weight[:, None] * np.hstack([g, centred_design])

    @np.errstate(over="ignore", invalid="ignore")
    def evaluate_equation(theta: Array) -> tuple[Array, Array, Array]:
        """Return the outcome with the effect removed, its fitted mean, and sum(D r)."""
        untreated = decisions.outcome * np.exp(-effect_design @ theta[control_count:])
        mean = np.exp(g @ theta[:control_count])
        return untreated, mean, d.T @ (untreated - mean)

    theta = np.zeros(d.shape[1])
    untreated, mean, score = evaluate_equation(theta)
    for _ in range(_MAX_ITERATIONS):
        jacobian = np.hstack([mean[:, None] * g, untreated[:, None] * effect_design])
        bread = d.T @ jacobian
        if np.linalg.cond(bread) > 1 / _TOLERANCE:
            break
        if np.abs(step := np.linalg.solve(bread, score)).max() < _TOLERANCE:
            build_estimate = partial(_build_estimate, decisions, theta, d, untreated - mean, bread)
            fitted_jacobian = mean[:, None] * np.hstack([g, effect_design])
            fitted = build_estimate(fitted_jacobian, back_transform, df)
            max_concentration = _MAX_CONCENTRATION_RATIO * _compute_concentration(mean, decisions)
            if _compute_concentration(untreated, decisions) <= max_concentration:
                return fitted
            # Leverages from fitted means overlook a participant with unusually large outcomes.
            observed = build_estimate(jacobian, back_transform, df)
            if (observed.se > _MAX_SE_RATIO * fitted.se).any():
                return observed._replace(leverage_source="observed")
            return fitted
        for _ in range(_MAX_STEP_HALVINGS):
            candidate = evaluate_equation(theta + step)
            if np.linalg.norm(candidate[2]) < np.linalg.norm(score):
                break
            step /= 2
        theta, (untreated, mean, score) = theta + step, candidate
    raise EstimationError(
        "The ratio has no finite estimate, as happens when the outcome is always 0 at some value "
        "of a moderator or control. Use fewer of those, or --scale difference."
    )


def _compute_concentration(values: Array, decisions: Decisions) -> float:
    """Compute the probability that two outcome units belong to the same participant.

    The units are drawn from different decisions, in proportion to `values`, shaped (decisions,).
    """
    totals, squares = np.add.reduceat(values, decisions.participant_offsets), values @ values
    return (totals @ totals - squares) / max(totals.sum() ** 2 - squares, _ROUNDING_TOLERANCE)


def fit_distal(decisions: Decisions) -> Estimate:
    """Estimate the effect on an end-of-trial outcome (Qian 2025), with a linear first stage.

    The first stage regresses Y on g in each arm. Controls that are constant within participants
    absorb part of each participant's effect, which shrinks the estimate by their leverage on a
    participant's mean. Above `_MAX_SHRINKAGE`, leave-one-participant-out cross-fitting is used.
    """
    g, offsets = _build_control_matrix(decisions, decisions.controls), decisions.participant_offsets
    control_means = np.add.reduceat(g[:, 1:], offsets) / np.diff([*offsets, len(g)])[:, None]
    is_cross_fitted = bool((control_means**2).sum() / len(control_means) ** 2 > _MAX_SHRINKAGE)
    data = np.column_stack([g, decisions.outcome])
    participant_rows = np.split(np.arange(len(g)), offsets[1:])
    forecasts = []
    for arm in range(decisions.arm_count):
        arm_data = data * (decisions.action == arm)[:, None]
        grams = np.array([arm_data[rows].T @ arm_data[rows] for rows in participant_rows])
        total = grams.sum(axis=0)
        sums = total - grams if is_cross_fitted else np.broadcast_to(total, grams.shape)
        fits = np.linalg.pinv(sums[:, :-1, :-1], _TOLERANCE, hermitian=True) @ sums[:, :-1, -1:]
        fitted = [g[rows] @ fit[:, 0] for rows, fit in zip(participant_rows, fits, strict=True)]
        forecasts.append(np.concatenate(fitted))
    estimate = fit_distal_from_forecasts(decisions, *forecasts)
    return estimate._replace(is_cross_fitted=is_cross_fitted)


def fit_distal_from_forecasts(decisions: Decisions, *forecasts: Array) -> Estimate:
    """Estimate a distal effect from any forecast m_a of the outcome under each arm a.

    For each active arm k, the pseudo-outcome z_k - z_0 is regressed on f, where::

        z_a = m_a + [A = a] (Y - m_a) / p_a

    The pseudo-outcome is 0 at unavailable decisions. Each forecast has the shape (decisions,).
    """
    f, back_transform = _build_moderator_matrix(decisions)
    is_available, active_count = decisions.action_probability > 0, decisions.arm_count - 1
    df = _compute_degrees_of_freedom(decisions, len(back_transform), 0)
    indicators = decisions.action == np.arange(decisions.arm_count)[:, None]
    probability = np.where(is_available, decisions.action_probability, 1)
    z = forecasts + indicators * (decisions.outcome - forecasts) / probability
    # The stacked regression has one row for each decision and active arm.
    z = ((z[1:] - z[0]) * is_available).T.ravel()
    f = np.einsum("nf,ab->nabf", f, np.eye(active_count)).reshape(len(z), -1)
    decisions = decisions.select(np.arange(len(is_available)).repeat(active_count))
    beta = np.linalg.solve(f.T @ f, f.T @ z)
    return _build_estimate(decisions, beta, f, z - f @ beta, f.T @ f, None, back_transform, df)


Estimator = Callable[[Decisions], Estimate]


def _build_orthogonal_basis(columns: Sequence[Array], row_count: int) -> tuple[Array, Array, Mask]:
    """Orthogonalise an intercept and `columns`, so that their units do not affect conditioning.

    Returns
    -------
    basis : ndarray, shape (row_count, rank)
        Orthogonal columns with a mean square of 1, the intercept first.
    back_transform : ndarray, shape (len(columns) + 1, rank)
        Maps coefficients of `basis` to those of the intercept and `columns`.
    is_independent : ndarray of bool, shape (len(columns),)
        False for columns that were dropped as linear combinations of earlier ones.
    """
    design = np.array([np.ones(row_count), *columns]).T
    centring = np.eye(design.shape[1])
    centring[0, 1:] = -design[:, 1:].mean(axis=0)
    centred = design @ centring
    centred[:, 1:] *= np.ptp(design[:, 1:], axis=0) > 1e-12 * np.abs(centring[0, 1:])
    keep_mask, r_factor = find_independent_columns(centred)
    whitening = np.linalg.inv(r_factor / np.sqrt(row_count))
    whitening *= np.sign(whitening[0, 0])
    return centred[:, keep_mask] @ whitening, centring[:, keep_mask] @ whitening, keep_mask[1:]


def _build_moderator_matrix(decisions: Decisions) -> tuple[Array, Array]:
    """Check identifiability, and return the orthogonalised f and all arms' back-transform."""
    arm_count, moderators = decisions.arm_count, decisions.moderators
    if len(np.unique(decisions.action[decisions.action_probability > 0])) < arm_count:
        requirement = "both with and without treatment" if arm_count == 2 else "of every arm"
        raise EstimationError(f"An effect needs outcomes {requirement}.")
    if not np.ptp(decisions.outcome):
        raise EstimationError(f"The outcome is always {decisions.outcome[0]:g}. Check its column.")
    f, back_transform, is_independent = _build_orthogonal_basis(
        [*moderators.values()], len(decisions.action)
    )
    if not is_independent.all():
        raise EstimationError(
            f"The moderator {[*moderators][is_independent.argmin()]} never varies at the decisions "
            "analysed, or is a linear combination of those before it. Leave it out."
        )
    return f, np.kron(np.eye(arm_count - 1), back_transform)


def _build_control_matrix(decisions: Decisions, controls: dict[str, Array]) -> Array:
    """Return the orthogonalised g. Collinear controls are dropped and use no degree of freedom."""
    return _build_orthogonal_basis([*controls.values()], len(decisions.action))[0]


def _compute_degrees_of_freedom(
    decisions: Decisions, moderator_count: int, control_count: int
) -> int:
    participant_count = decisions.participant_count
    coefficient_count = moderator_count + control_count
    if (df := participant_count - coefficient_count) < 1:
        remedy = " Use fewer moderators or controls." if coefficient_count > 2 else ""
        raise EstimationError(
            f"This analysis needs at least {coefficient_count + 1} participants with an outcome, "
            f"and there are {participant_count}. Its standard errors are estimated from the "
            f"variation between participants.{remedy}"
        )
    return df


def _check_ratio_outcome(decisions: Decisions) -> None:
    """Require non-negative outcomes, with an event in each arm and binary moderator level."""
    if decisions.outcome.min() < 0:
        raise EstimationError(
            "A ratio needs an outcome that is never negative. Use --scale difference."
        )
    strata: dict[str, Mask] = {"": np.ones(len(decisions.action), bool)}
    for name, values in decisions.moderators.items():
        if np.isin(values, levels := (values.min(), values.max())).all():
            strata |= {f" where {name} is {level:g}": values == level for level in levels}
    for condition, stratum_mask in strata.items():
        for arm in range(decisions.arm_count):
            label = ("untreated", "treated")[arm] if decisions.arm_count == 2 else f"arm {arm}"
            if not decisions.outcome[stratum_mask & (decisions.action == arm)].any():
                raise EstimationError(
                    f"No {label} decision{condition} has an outcome above 0, so the ratio has no "
                    "finite estimate. Use --scale difference."
                )


def _build_estimate(
    decisions: Decisions,
    theta: Array,
    d: Array,
    residuals: Array,
    bread: Array,
    jacobian: Array | None,
    back_transform: Array,
    df: int,
) -> Estimate:
    """Extract the effect's coefficients and their sandwich covariance, in the original units.

    Parameters
    ----------
    decisions : Decisions
        Rows of the estimating equation.
    theta : ndarray, shape (coefficients,)
        Solution in the orthogonal basis, with the effect's coefficients last.
    d : ndarray, shape (rows, coefficients)
        D of each row.
    residuals : ndarray, shape (rows,)
        r of each row.
    bread : ndarray, shape (coefficients, coefficients)
        Minus the derivative of sum(D r) with respect to `theta`.
    jacobian : ndarray of shape (rows, coefficients), or None
        Minus the derivative of r, for the correction of Mancl and DeRouen (2001); None omits it.
    back_transform : ndarray, shape (effect terms, effect terms)
        Maps the effect's coefficients to the original units.
    df : int
        Degrees of freedom for confidence intervals and tests.
    """
    if np.abs(residuals).max() < _ROUNDING_TOLERANCE * np.abs(decisions.outcome).max():
        raise EstimationError(
            "The action, moderators and controls predict the outcome exactly. Check that none of "
            "them is the outcome under another name."
        )
    offsets = decisions.participant_offsets
    try:
        covariance = compute_sandwich_covariance(d, residuals, bread, offsets, jacobian)
    except SingularLeaveOneOutError as error:
        participant_index = decisions.participant_index[offsets[error.participant_index]]
        raise EstimationError(
            f"Participant {decisions.participants[participant_index]} alone determines a "
            "coefficient, so it has no standard error. Leave out any moderator or control that "
            "varies only for them. If they have all of one action's events, use --scale difference."
        ) from None
    effect_slice = np.s_[-len(back_transform) :]
    covariance = back_transform @ covariance[effect_slice, effect_slice] @ back_transform.T
    return Estimate(back_transform @ theta[effect_slice], covariance, df)

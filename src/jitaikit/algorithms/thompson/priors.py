"""Estimation of a Thompson sampler's priors and noise variance from a pilot trial."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag
from scipy.special import expit

from jitaikit.algorithms.base import Pilot, PilotFit, Standardiser, round_significant_digits
from jitaikit.algorithms.thompson.fits import check_binary_rewards
from jitaikit.algorithms.thompson.settings import ThompsonSettings
from jitaikit.core.model.arms import select_active_arms
from jitaikit.core.model.terms import Node, NodeLookup, Term, evaluate_term, format_study_term
from jitaikit.core.model.variables import NET_REWARD
from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.stats.mixed_effects import MixedFit, fit_mixed_model
from jitaikit.stats.regression import find_independent_columns
from jitaikit.utils.arrays import Array

_CENTRING_ITERATIONS, _LOGISTIC_ITERATIONS, _LOGISTIC_PRIOR_VARIANCE = 3, 12, 25.0
# A between-participant variance is labelled "floor" if the floor inflates it by over this factor.
_FLOOR_LABEL_RATIO = 1.2


def estimate_thompson_priors(sampler: ThompsonSettings, pilot: Pilot) -> PilotFit:
    """Estimate the distribution of a new participant's coefficients by a mixed model.

    With population mean b and between-participant variance d, a coefficient's prior is

        N(b, se(b)^2 + max(d, se(d))).

    The floor se(d) is needed because a few participants cannot show that d is 0. For a sampler
    with mixed effects, se(b)^2 is the prior variance and the other summand gives `between_sd`.
    A pooled sampler without them fits one model to all participants, so its noise variance
    includes the differences between them.
    """
    log, variables = pilot.log, pilot.design.variables
    standardiser = Standardiser(sampler.scales, variables)
    model, active_arms = sampler.build_model(pilot.design), range(1, len(log.arms))
    terms_by_part = {
        part: list(dict.fromkeys(coefficient.term for coefficient in coefficients))
        for part, coefficients in zip(("baseline", "advantage"), model, strict=True)
    }
    texts = [*(sampler.baseline or ()), *(sampler.advantage or ())]
    term_to_text = {variables.resolve_term(text): text for text in texts}
    blocks = [("baseline", 0), *(("advantage", arm) for arm in active_arms)]
    labels = [
        (part, term_to_text.get(term, format_study_term(term)), arm)
        for part, arm in blocks
        for term in terms_by_part[part]
    ]

    def get_value(node: Node) -> Array:
        return standardiser(node.name, log.values[node.key])

    reward = standardiser(variables.outcome, log.values[NET_REWARD])
    features = (
        evaluate_term(term, get_value) for terms in terms_by_part.values() for term in terms
    )
    # The sum is NaN if the reward or any term is missing.
    row_mask = log.available & ~np.isnan(sum(features, reward))
    reward = reward[row_mask]
    # The indices count only the participants who have rows.
    participants, participant_indices = np.unique(np.nonzero(row_mask)[2], return_inverse=True)
    _check_sample_size(len(reward), len(labels), len(participants))
    (baseline, baseline_basis), (advantage, advantage_basis) = (
        _centre_terms(terms, lambda node: get_value(node)[row_mask], len(reward))
        for terms in terms_by_part.values()
    )

    def build_design_matrix(actions: Iterable[Array]) -> Array:
        return np.hstack([baseline, *(action[row_mask][:, None] * advantage for action in actions)])

    x = build_design_matrix(log.action == arm for arm in active_arms)
    _check_full_rank(x, labels)
    column_scales = _compute_rms(x)
    is_intercept = np.array([not term for term in terms_by_part["baseline"]])
    is_intercept = np.pad(is_intercept, (0, len(labels) - len(is_intercept)))
    noise_variance: Any
    reward_scale: Any
    if sampler.link == "logit":
        reward_centre, reward_scale, noise_variance = 0.0, 1.0, None
        weights = pilot.compute_inverse_probability_weights()[row_mask]
        fit = _fit_logistic_model(x / column_scales, reward, weights, participant_indices)
    else:
        reward_centre = reward.mean() * is_intercept.any()
        reward_scale = _compute_rms(reward - reward_centre) or 1.0
        centred_x = build_design_matrix(_centre_actions(log, terms_by_part)) / column_scales
        y = (reward - reward_centre) / reward_scale
        fit = _fit_linear_model(centred_x, x / column_scales, y, participant_indices)
        noise_variance = fit.noise_variance * reward_scale**2
        if sampler.pooled and not sampler.has_mixed_effects:
            residuals = reward - x @ np.linalg.solve(centred_x.T @ x, centred_x.T @ reward)
            noise_variance = residuals @ residuals / (len(x) - len(labels))

    # `transform` undoes the centring and scaling of the fitted coefficients.
    basis = block_diag(baseline_basis, *[advantage_basis] * len(active_arms))
    transform = basis * reward_scale / column_scales
    se = np.sqrt(np.diag(transform @ fit.covariance @ transform.T))
    sd_between = np.sqrt(transform**2 @ np.maximum(fit.between_variance, fit.between_variance_se))
    is_floored = sd_between**2 > _FLOOR_LABEL_RATIO * (transform**2 @ fit.between_variance)
    estimates = pd.DataFrame(labels, columns=["part", "term", "arm"]).assign(
        mean=transform @ fit.mean + reward_centre * is_intercept,
        sd=se if sampler.has_mixed_effects else np.hypot(se, sd_between),
        se=se,
        sd_between=sd_between,
        spread=np.where(is_floored, "floor", "estimated"),
    )

    settings: dict[str, Any] = dict.fromkeys(("noise_sd", "ridge", "between_sd"))
    settings["noise_variance"] = noise_variance and round_significant_digits(noise_variance)
    settings |= {"scales": sampler.scales} if sampler.scales else {}
    setting_to_column = {"mean": "mean", "sd": "sd"}
    setting_to_column |= {"between_sd": "sd_between"} if sampler.has_mixed_effects else {}
    for (part, term), arm_rows in estimates.groupby(["part", "term"], sort=False):
        by_arm = {
            name: list(map(round_significant_digits, arm_rows[column]))
            for name, column in setting_to_column.items()
        }
        prior = by_arm if len(arm_rows) > 1 else {name: value for name, (value,) in by_arm.items()}
        settings.setdefault(part, {})[term] = prior
    table = estimates if log.is_multi_arm else estimates.drop(columns="arm")
    return PilotFit(settings, table, noise_variance and float(noise_variance))


def _centre_actions(log: TrialLog, terms_by_part: dict[str, list[Term]]) -> list[Array]:
    """Centre each active arm's indicator, giving arrays shaped (days, slots, participants).

    `TrialLog.compute_centred_action` can leave a non-zero mean, which is harmless only if the
    baseline has the intercept and every advantage term to absorb it. Otherwise the logged
    probabilities are subtracted directly, provided that every available decision has them.
    """
    has_main_effects = {(), *terms_by_part["advantage"]} <= {*terms_by_part["baseline"]}
    if log.has_randomisation_probabilities and not has_main_effects:
        assert log.probability is not None
        probabilities = select_active_arms(log.probability, len(log.arms))
        if not np.isnan(probabilities[:, log.available]).any():
            return [(log.action == arm) - p for arm, p in enumerate(probabilities, 1)]
    return [log.compute_centred_action(arm) for arm in range(1, len(log.arms))]


def _compute_gram_matrices(table: Array, participant_indices: Array) -> Array:
    """Compute table'table over each participant's rows, shaped (columns, columns, participants)."""
    groups = pd.Series(participant_indices).groupby(participant_indices).groups.values()
    return np.stack([table[indices].T @ table[indices] for indices in groups], axis=2)


def _fit_logistic_model(x: Array, y: Array, weights: Array, participant_indices: Array) -> MixedFit:
    """Fit a logistic mixed model by penalised quasi-likelihood.

    `x` is shaped (rows, coefficients), and the other arguments (rows,). Inverse-probability
    `weights` remove confounding by common causes of the action's probability and the reward.
    """
    check_binary_rewards(y)
    # Rescale the weights to sum to their effective sample size.
    weights = weights * weights.sum() / (weights @ weights)
    eta, fit = 0 * y, None
    for _ in range(_LOGISTIC_ITERATIONS):
        p = expit(eta)
        variance = np.maximum(p * (1 - p), 1e-6)
        table = np.column_stack([x, eta + (y - p) / variance])
        weighted_table = table * np.sqrt(weights * variance)[:, None]
        gram = _compute_gram_matrices(weighted_table, participant_indices)
        fit = fit_mixed_model(gram, None, fit, _LOGISTIC_PRIOR_VARIANCE)
        eta = (x * fit.coefficients.T[participant_indices]).sum(axis=1)
    assert fit
    return fit


def _fit_linear_model(centred_x: Array, x: Array, y: Array, participant_indices: Array) -> MixedFit:
    """Fit a linear mixed model of `y` on `centred_x`, which is `x` with the action centred.

    Each iteration subtracts (x - centred_x)'coefficients of the previous fit from `y`, so that the
    baseline is the mean reward without treatment. The design matrices are shaped
    (rows, coefficients), and the other arguments (rows,).
    """
    table = np.column_stack([centred_x, y])
    for _ in range(1 if np.array_equal(x, centred_x) else _CENTRING_ITERATIONS):
        fit = fit_mixed_model(_compute_gram_matrices(table, participant_indices), len(x))
        table[:, -1] = y - ((x - centred_x) * fit.coefficients.T[participant_indices]).sum(axis=1)
    return fit


def _centre_terms(
    terms: Sequence[Term], get_value: NodeLookup, row_count: int
) -> tuple[Array, Array]:
    """Centre the terms if they include the intercept, so that no prior depends on an origin.

    Returns
    -------
    centred_x : ndarray, shape (row_count, terms)
    basis : ndarray, shape (terms, terms)
        Maps coefficients of the centred terms to coefficients of the original terms.
    """
    ones = np.ones(row_count)
    x = np.column_stack([evaluate_term(term, get_value).ravel() * ones for term in terms])
    basis = np.eye(len(terms))
    if () in terms:
        basis[terms.index(())] -= x.mean(axis=0) * [bool(term) for term in terms]
    return x @ basis, basis


def _compute_rms(values: Array) -> Array:
    """Compute the root mean square over the first axis."""
    return np.sqrt(np.mean(values**2, axis=0))


def _check_sample_size(row_count: int, coefficient_count: int, participant_count: int) -> None:
    if participant_count < 2 or row_count < 2 * coefficient_count:
        raise InputError(
            f"Priors need 2 participants and {2 * coefficient_count} available decisions with an "
            f"outcome and every feature. The log has {participant_count} and {row_count}."
        )


def _check_full_rank(x: Array, labels: Sequence[tuple[str, str, int]]) -> None:
    is_independent = find_independent_columns(x)[0]
    if not is_independent.all():
        part, term, _ = labels[int(np.argmin(is_independent))]
        raise InputError(
            f"In this log, the {part} term {term!r} is collinear with the terms before it: it "
            "never varies, or nobody was treated. Leave it out of the study."
        )

"""Stationary RLSVI (Gao et al. 2025), whose action is a plan: a day's sequence of actions.

In the day's initial state s, Q(s, plan) = s'(common + deviation[plan]). Each update sets every
past day's Bellman target to

    y = the day's reward + discount max_plan Q(tomorrow's s, plan),

and samples Q from the posterior of the Bayesian linear regression of y. A plan's index is its
actions read as a binary number, with slot 1 as the most significant bit. Given the common
coefficients, the plans' regressions are independent, so the common coefficients are sampled first
and the joint covariance matrix is never formed.
"""

from collections.abc import Sequence

import numpy as np

from jitaikit.algorithms.base import Design, Standardiser
from jitaikit.algorithms.rlsvi.history import History
from jitaikit.algorithms.rlsvi.settings import Rlsvi, build_terms_with_intercept
from jitaikit.core.contracts import Algorithm, Batch, Day, Decision, Situation, Step
from jitaikit.core.model.terms import format_study_term
from jitaikit.core.model.variables import NET_REWARD
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError
from jitaikit.kernels.bellman_backups import compute_multi_action_backup_sums
from jitaikit.stats.regression import (
    BatchedRegression,
    Posterior,
    Prior,
    compute_posterior_from_information,
)
from jitaikit.utils.arrays import Array

MAX_SLOTS = 8
# Column keys. `_PENDING` counts the day's rewards that have not arrived; `_INCLUDED` is 1 if none.
_PLAN, _REWARD, _PENDING, _INCLUDED = "plan", "reward", "rewards to come", "used"


class PlanRlsvi(Rlsvi):
    """Settings of stationary RLSVI."""

    def configure(self, algorithm: Algorithm) -> None:
        super().configure(algorithm)
        algorithm.uses_intended_actions = True

    def start(self, design: Design, batch: Batch, stream: Stream) -> PlanLearner:
        if batch.slots > MAX_SLOTS:
            raise InputError(
                f"It weighs all plans for a day, so it takes at most {MAX_SLOTS} slots."
            )
        return PlanLearner(self, design, batch, stream)


class PlanLearner:
    """The state of stationary RLSVI in every lane (participant and run) of a batch.

    Among the plans that match the day's earlier actions, a slot's advantage is the highest value
    of one that treats at that slot minus the highest value of one that does not.
    """

    def __init__(self, settings: PlanRlsvi, design: Design, batch: Batch, stream: Stream) -> None:
        variables = design.variables
        self.settings, self.variables, self.shape = settings, variables, batch.shape
        self.stream, self.intention_stream = stream.child("draws"), stream.child("intentions")
        self.terms = build_terms_with_intercept(
            [node for node in settings.resolve_states(design)[0] if node.lag or not node.slot]
        )
        self.standardiser = Standardiser(settings.scales, variables)
        self.history = History(
            [self.terms],
            [_PLAN, _REWARD, _PENDING],
            [_INCLUDED],
            self.standardiser,
            batch,
            stream.child("contexts"),
        )
        self.store = self.history.store
        self.required_variables = {variables.outcome, *(node.name for node in self.history.nodes)}
        self.term_count, self.plan_count = len(self.terms), 2**batch.slots
        lane_count = self.store.lane_count
        self.lane_indices = np.arange(lane_count)
        self.coefficient_names = [
            f"plan {plan:0{batch.slots}b}: {format_study_term(term)}"
            for term in self.terms
            for plan in range(self.plan_count)
        ]
        settings.check_prior_means(self.coefficient_names)
        prior_mean = settings.get_prior_mean(self.coefficient_names)
        self.prior_mean = prior_mean.reshape(self.term_count, self.plan_count, 1)
        # One regression per plan and lane.
        self.sums = BatchedRegression(self.term_count, self.plan_count * lane_count)
        # The sample of common + deviation, shaped (terms, plans, lanes).
        self.sampled_coefficients = self.prior_mean.repeat(lane_count, axis=2)
        self.is_fitted = False

    def decide(self, situation: Situation) -> Decision:
        if not self.is_fitted:
            return self.settings.get_warm_up().build_decision()
        settings, lane_count = self.settings, self.store.lane_count
        state = self.history.compute_state(self.terms, situation)
        coefficients = self.posterior_mean if settings.clip else self.sampled_coefficients
        values = np.einsum("fl,fpl->pl", state, coefficients)
        prefix = self._encode_plan(situation.earlier)
        suffix_count = self.plan_count >> len(situation.earlier)
        # The axes are (action at this slot, actions at later slots, lanes).
        plans = prefix * suffix_count + np.arange(suffix_count)[:, None]
        plans = plans.reshape(2, -1, lane_count)
        values = values.take(plans * lane_count + self.lane_indices)
        untreated_value, treated_value = values.max(axis=1)
        advantage = (treated_value - untreated_value).reshape(self.shape)
        if settings.clip is None:
            return Decision((advantage > 0).astype(float), advantage)
        best_plans = plans[:, 0] + values.argmax(axis=1)
        sd = self._compute_contrast_sd(best_plans, state).reshape(self.shape)
        return settings.build_clipped_decision(advantage, sd)

    def _compute_contrast_sd(self, plans: Array, state: Array) -> Array:
        """Compute the posterior standard deviation of the difference between two plans' values.

        `plans` is shaped (2, lanes), `state` (terms, lanes) and the result (lanes,).
        """
        products = np.einsum("ijpl,jl->pil", self.covariance[:, :, plans, self.lane_indices], state)
        # Law of total variance, conditioning on the common coefficients.
        _, common_sd = self.common_posterior.project(self.precision * (products[1] - products[0]))
        return np.sqrt((products * state).sum(axis=(0, 1)) + common_sd**2)

    def _encode_plan(self, steps: Sequence[Step]) -> Array:
        """Encode the steps' actions as one binary number per lane.

        An unavailable decision contributes an intended action, sampled with its probability.
        """
        plan = np.zeros(self.shape)
        for step in steps:
            action = step.action
            if not step.available.all():
                uniform = self.intention_stream.draw_uniform(step.day, step.slot)
                action = np.where(step.available, action, uniform < step.decision.probability)
            plan = 2 * plan + action
        return plan.astype(np.intp).ravel()

    def end_day(self, day: Day) -> None:
        reward_count = 1 if self.variables.has_daily_outcome else len(day.steps)
        plan = self._encode_plan(day.steps).reshape(self.shape)
        self.history.add_day(day, {_PLAN: plan, _PENDING: np.array(reward_count)})
        for day_number in {day.number, *(step.day for step in day.arrived)}:
            self._add_rewards(day_number, [step for step in day.arrived if step.day == day_number])
        if self.settings.should_fit_after(day):
            self.history.sample_next_state(day)
            self._sample_coefficients(self._compute_moments(), day.number)

    def _compute_moments(self) -> Array:
        """Compute X'y for states X and Bellman targets y, shaped (terms, plans, lanes)."""
        store, weights = self.store, self.settings.discount * self.sampled_coefficients
        state = store.get_column_indices(self.terms)
        plan, reward, included = store.get_column_indices([_PLAN, _REWARD, _INCLUDED])
        return compute_multi_action_backup_sums(
            store.packed, self.history.day_count, state, plan, reward, included, weights
        )

    def _add_rewards(self, day: int, steps: Sequence[Step]) -> None:
        """Accumulate rewards of `day`, and add its row to X'X once all of them have arrived."""
        row = self.store.read(day, (_PLAN, _REWARD, _PENDING))
        plan, total, pending_count = row.reshape(3, *self.shape)
        was_pending = pending_count > 0
        for step in steps:
            if step.slot == self.variables.slot_count or not self.variables.has_daily_outcome:
                reward = self.standardiser(self.variables.outcome, step.values[NET_REWARD])
                is_observed = step.present & ~np.isnan(reward)
                total = total + np.where(is_observed, reward, 0)
                pending_count = pending_count - is_observed
        is_complete = pending_count == 0
        self.store.write(day, {_REWARD: total, _PENDING: pending_count, _INCLUDED: is_complete})
        table = np.zeros((1, self.term_count + 1, self.plan_count, self.store.lane_count))
        state = self.store.read(day, self.terms) * (was_pending & is_complete).ravel()
        table[0][:-1, plan.astype(np.intp).ravel(), self.lane_indices] = state
        self.sums.add_rows(table)

    def _sample_coefficients(self, moments: Array, day_count: int) -> None:
        """Update the posterior from X'y, shaped (terms, plans, lanes), and sample from it."""
        settings, term_count, stream = self.settings, self.term_count, self.stream
        shape = self.sampled_coefficients.shape
        self.precision = precision = settings.compute_prior_precision(day_count)
        moments = moments / settings.noise_variance + precision * self.prior_mean
        prior = settings.build_prior(term_count, day_count)
        plan_posterior = self.sums.compute_posterior(prior, settings.noise_variance)
        # Conditional on the common coefficients, and shaped (terms, terms, plans, lanes).
        self.covariance = plan_posterior.compute_covariance().reshape(term_count, *shape)
        # The marginal precision and moments of the common coefficients, divided by `precision`.
        identity = np.eye(term_count)[:, :, None]
        schur = (1 + self.plan_count) * identity - precision * self.covariance.sum(axis=2)
        shift = np.einsum("ijpl,jpl->il", self.covariance, moments) - self.prior_mean.sum(axis=1)
        information = Prior.from_precision(np.zeros(term_count), precision * schur).information
        centred_posterior = compute_posterior_from_information(information)
        self.common_posterior = centred_posterior.with_moments(precision * shift)

        def compute_conditional_posterior(common: Array) -> Posterior:
            conditional_moments = moments + precision * common[:, None]
            return plan_posterior.with_moments(conditional_moments.reshape(term_count, -1))

        common_normals = stream.normals(term_count, day_count).reshape(term_count, -1)
        posterior = compute_conditional_posterior(self.common_posterior.draw(common_normals))
        normals = stream.normals(term_count * self.plan_count, day_count, 1).reshape(term_count, -1)
        self.sampled_coefficients, self.is_fitted = posterior.draw(normals).reshape(shape), True
        if settings.clip:
            mean = compute_conditional_posterior(self.common_posterior.mean).mean
            self.posterior_mean = mean.reshape(shape)

    def run_pooled_sweep(self) -> dict[str, float]:
        """Run one sweep of least-squares value iteration on all lanes' rows, without sampling.

        The ridge penalises only the plans' deviations. Return the coefficients by name. They also
        replace `sampled_coefficients`.
        """
        gram = self.sums.get_gram_matrices()[:-1, :-1]
        gram = gram.reshape(self.term_count, *self.sampled_coefficients.shape).sum(axis=3).T
        moments, ridge = self._compute_moments().sum(axis=2).T[..., None], self.settings.ridge
        inverse = np.linalg.inv(gram + ridge * np.eye(self.term_count))
        common = np.linalg.lstsq((inverse @ gram).sum(0), (inverse @ moments).sum(0), 1e-10)[0]
        means = (inverse @ (moments + ridge * common))[..., 0].T
        self.sampled_coefficients = means[..., None].repeat(self.store.lane_count, axis=2)
        return dict(zip(self.coefficient_names, means.ravel(), strict=True))

"""The Thompson sampling learner, as in HeartSteps V2 (Liao et al. 2020) and Oralytics.

With baseline terms g, advantage terms f, action A and its probability p, the working model is

    reward = g'alpha + A f'beta + noise

or, with action centring,

    reward = g'alpha + p f'alpha1 + (A - p) f'beta + noise,

where alpha1 has the prior of beta. With more than two arms, each active arm has separate A, p,
alpha1 and beta. A daily reward is the reward of every decision on that day.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from jitaikit.algorithms.base import Design, Standardiser
from jitaikit.algorithms.thompson.fits import LinearFit, LogisticFit
from jitaikit.algorithms.thompson.settings import ThompsonSettings
from jitaikit.algorithms.thompson.threshold import ThresholdLearner
from jitaikit.core.contracts import Batch, Day, Decision, Situation, Step, Values
from jitaikit.core.derivations import fill_missing
from jitaikit.core.model.arms import add_zero_reference, select_active_arms
from jitaikit.core.model.terms import Node, Term, evaluate_term
from jitaikit.core.model.variables import NET_REWARD
from jitaikit.kernels.packed_linalg import MIN_PROJECTION_SD
from jitaikit.stats.lane_table import LaneTable
from jitaikit.utils.arrays import Array

# The columns of the learner's table are the reward, every active arm's A, every active arm's p,
# a column of zeros if there are more than two arms, the intercept, and the other terms.
_REWARD_COLUMN = 0


def format_last_known_name(key: str) -> str:
    """Format the name of the internal variable that holds the last observed value of `key`."""
    return f"*last known {key}"


class ThompsonLearner:
    """The state of a linear or logistic Thompson sampler in every run of a batch."""

    def __init__(self, settings: ThompsonSettings, design: Design, batch: Batch) -> None:
        self.settings, self.outcome = settings, design.variables.outcome
        self.standardiser = Standardiser(settings.scales, design.variables)
        self.get_participant_day = batch.get_participant_day
        self.arm_count = len(design.variables.arms)
        self.last_warm_up_day = max(batch.entry, default=0) + settings.warm_up.days
        active_count = self.arm_count - 1
        arm_columns = 1 + np.arange(2 * active_count).reshape(2, active_count)
        self.action_columns, self.probability_columns = arm_columns
        # The column of zeros masks the other arms' terms in the projection for one arm.
        self.zero_column = 2 * active_count + 1
        self.intercept_column = self.zero_column + (active_count > 1)

        baseline, advantage = settings.build_model(design)
        terms_per_arm = len(advantage) // active_count
        # Each block pairs coefficients with the columns that multiply their terms (-1 for none).
        blocks = [
            (baseline, np.full(len(baseline), -1)),
            (advantage, self.action_columns.repeat(terms_per_arm)),
        ]
        if settings.action_centring:
            blocks.insert(1, (advantage, self.probability_columns.repeat(terms_per_arm)))
        self.term_columns: dict[Term, int] = {(): self.intercept_column}
        regressors = [
            (self._register_term(coefficient.term), multiplier_column)
            for block in blocks
            for coefficient, multiplier_column in zip(*block, strict=True)
        ]
        self.products = np.array([*regressors, (_REWARD_COLUMN, -1)])
        fit_class = LogisticFit if settings.link == "logit" else LinearFit
        model = [coefficient for coefficients, _ in blocks for coefficient in coefficients]
        self.fit = fit_class(settings, model, batch.shape)
        self.advantage_columns = np.array([self.term_columns[term] for term, *_ in advantage])
        self.has_advantage_intercept = self.intercept_column in self.advantage_columns
        self.column_to_arm = np.arange(active_count).repeat(terms_per_arm)
        self.threshold = settings.threshold and ThresholdLearner(
            settings, design, self._register_term, _REWARD_COLUMN, batch
        )
        self.nodes = {node for term in self.term_columns for node in term}
        self.required_variables = {self.outcome, *(node.key for node in self.nodes)}
        # A scratch table with one row per slot. `cached_decisions` identifies the decision whose
        # terms each row holds, so that learning need not evaluate them again.
        self.cached_decisions: list[Decision | None] = [None] * batch.slots
        column_count = self.intercept_column + len(self.term_columns)
        self.table = LaneTable.allocate(batch.slots, column_count, batch.shape)
        self.row_views = [self.table.slice_rows(row, row + 1) for row in range(batch.slots)]
        for row in range(batch.slots):
            self.table.write(row, self.intercept_column, np.ones((1, 1)))
        self._update_policy(0)

    def _register_term(self, term: Term) -> int:
        """Return the column of `term`, assigning the next free one if it has none."""
        return self.term_columns.setdefault(term, self.intercept_column + len(self.term_columns))

    def _write_terms(self, values: Values, row: int) -> None:
        features = {node: self._compute_feature(node, values) for node in self.nodes}
        for term, column in self.term_columns.items():
            if term:
                self.table.write(row, column, evaluate_term(term, features.__getitem__))

    def _compute_feature(self, node: Node, values: Values) -> Array:
        """Standardise a feature, imputing missing values as `missing_features` specifies."""
        value = values[node.key]
        if self.settings.missing_features == "fallback":
            return self.standardiser(node.name, value)
        value = fill_missing(value, values.get(format_last_known_name(node.key), np.nan))
        return fill_missing(self.standardiser(node.name, value), 0.0)

    def _prepare_row(self, situation: Situation) -> LaneTable:
        """Write the terms of `situation` to its slot's row, and return a view of that row."""
        row = situation.slot - 1
        self.cached_decisions[row] = None
        self._write_terms(situation.values, row)
        return self.row_views[row]

    def compute_advantage(self, situation: Situation) -> tuple[Array, Array, Array | None]:
        """Compute the posterior mean and standard deviation of f'beta, and any threshold.

        This applies to two arms. Each result is shaped (participants, runs).
        """
        mean, sd = self.posterior.project(self._prepare_row(situation), self.advantage_columns)
        if not self.threshold:
            return mean, sd, None
        if (dosage := situation.values[self.threshold.dosage_name]).shape != mean.shape:
            dosage = np.broadcast_to(dosage, mean.shape)
        return mean, sd, self.threshold.evaluate(dosage, situation.day)

    def compute_joint_advantage(self, situation: Situation) -> tuple[Array, Array]:
        """Compute the joint posterior of the active arms' advantages.

        Returns
        -------
        mean : ndarray, shape (active arms, participants, runs)
        covariance : ndarray, shape (active arms, active arms, participants, runs)
            From cov(a, b) = (var(a + b) - var(a) - var(b)) / 2.
        """
        row, active_arms = self._prepare_row(situation), range(self.arm_count - 1)

        def project_sum(*arms: int) -> Array:
            is_selected = np.isin(self.column_to_arm, arms)
            columns = np.where(is_selected, self.advantage_columns, self.zero_column)
            return self.posterior.project(row, columns)

        mean, sd = np.stack([project_sum(arm) for arm in active_arms], axis=1)
        covariance = np.eye(len(active_arms))[..., None, None] * sd**2
        for a, b in combinations(active_arms, 2):
            sum_sd = project_sum(a, b)[1]
            covariance[a, b] = covariance[b, a] = (sum_sd**2 - sd[a] ** 2 - sd[b] ** 2) / 2
        return mean, covariance

    def decide(self, situation: Situation) -> Decision:
        allocation: Any = self.settings.allocation
        if self.arm_count == 2:
            mean, sd, threshold = self.compute_advantage(situation)
            if threshold is not None:
                mean -= threshold
            z = mean / sd
            probability = allocation(mean, sd, z)
            if threshold is not None and not self.has_advantage_intercept:
                # Where every advantage term is 0, the forecast is 0, as it is without a threshold.
                z = np.where(sd > 2 * MIN_PROJECTION_SD, z, 0.0)
        else:
            mean, covariance = self.compute_joint_advantage(situation)
            z = add_zero_reference(mean / np.sqrt(np.einsum("aapr->apr", covariance)))
            probability = allocation.compute_arm_probabilities(mean, covariance)
        if situation.day <= self.last_warm_up_day:
            participant_day = self.get_participant_day(situation.day)
            probability = self.settings.warm_up.apply(probability, participant_day, self.arm_count)
        self.cached_decisions[situation.slot - 1] = decision = Decision(probability, z)
        return decision

    def end_day(self, day: Day) -> None:
        row_count = len(self.row_views)
        for start in range(0, len(day.arrived), row_count):
            self._add_steps(day.arrived[start : start + row_count])
        if day.updates:
            self._update_policy(day.number)

    def _add_steps(self, steps: Sequence[Step]) -> None:
        """Add steps to the regressions; there must be no more steps than table rows."""
        table = self.table.slice_rows(0, len(steps))
        for row, step in enumerate(steps):
            if self.cached_decisions[row] is not step.decision:
                self._write_terms(step.values, row)
            self.cached_decisions[row] = None
            reward = self.standardiser(self.outcome, step.values[NET_REWARD])
            table.write(row, _REWARD_COLUMN, reward)
            for arm, probability in enumerate(select_active_arms(step.probability, self.arm_count)):
                action = step.action if self.arm_count == 2 else step.action == arm + 1
                if self.settings.action_centring:
                    table.write(row, self.probability_columns[arm], probability)
                    action = action - probability
                table.write(row, self.action_columns[arm], action)
        available_mask = _stack_arrays([step.available for step in steps])
        self.fit.add(table, available_mask, self.products)
        if self.threshold:
            present_mask = _stack_arrays([step.present for step in steps])
            actions = _stack_arrays([step.action for step in steps])
            self.threshold.add_rows(table, present_mask, available_mask, actions)

    def _update_policy(self, day: int) -> None:
        self.posterior = self.fit.compute_posterior(day, len(self.advantage_columns))
        if self.threshold:
            self.threshold.update(self.posterior.mean, self.settings.effective_noise_variance)


def _stack_arrays(arrays: list[Array]) -> Array:
    """Stack arrays on a new first axis, broadcasting them only if their shapes differ."""
    if any(array.shape != arrays[0].shape for array in arrays):
        arrays = list(np.broadcast_arrays(*arrays))
    return np.array(arrays)

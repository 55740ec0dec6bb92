"""Bagged randomised least-squares value iteration (Gao, Lai, Klasnja and Murphy, 2025).

At slot k of K, Q_k(s, a) = baseline(s)'alpha_k + a advantage(s)'beta_k. Each update iterates
backwards over the slots, and sets every past day's Bellman target to

    y_k = reward_k + max_a Q_k+1(s_k+1, a)              for k < K,
    y_K = reward_K + discount max_a Q_1(tomorrow's s_1, a),

where a is 0 at an unavailable decision. Q_k is then sampled from the posterior of the Bayesian
linear regression of y_k. Without `clip`, the policy is greedy with respect to that sample.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from pydantic import Field
lazy from scipy.sparse import csr_array

from jitaikit.algorithms.base import Design, Standardiser
from jitaikit.algorithms.rlsvi.history import History, get_availability_key
from jitaikit.algorithms.rlsvi.rounded_posterior import RoundedPosterior
from jitaikit.algorithms.rlsvi.settings import Rlsvi, StateSpecification, build_terms_with_intercept
from jitaikit.causal.state_check import parse_state_proposal
from jitaikit.core.contracts import Batch, Day, Decision, Situation, Step
from jitaikit.core.model.terms import Node, Term, format_study_term
from jitaikit.core.model.variables import NET_REWARD, Variables
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError
from jitaikit.kernels.bellman_backups import compute_binary_backup_sums
from jitaikit.stats.regression import BatchedRegression, Posterior
from jitaikit.utils.arrays import Array

MAX_COEFFICIENTS = 400


class SlotTerms(NamedTuple):
    """The terms of one slot's Q-function. Nodes have explicit slots, and `()` is the intercept."""

    baseline: tuple[Term, ...]
    advantage: tuple[Term, ...]


class BaggedRlsvi(Rlsvi):
    """Settings of bagged RLSVI."""

    # Fit one regression for all slots, as the authors' code does, instead of one per slot.
    shared: bool = False
    # Round the posterior covariance to this many decimal places, as that code does.
    decimals: int | None = Field(None, ge=0, le=15)
    # Variables that interact with the action. Default: the state without today's earlier slots.
    moderators: StateSpecification | None = None

    def start(self, design: Design, batch: Batch, stream: Stream) -> BaggedLearner:
        moderators = states = self.resolve_states(design)
        graph = design.get_validated_graph()
        if self.moderators is None:
            moderators = tuple(
                tuple(node for node in state if graph.is_current_at(node, slot))
                for slot, state in enumerate(states, 1)
            )
        elif self.moderators != "state":
            moderators = parse_state_proposal(graph, self.moderators)
        slot_terms = [
            SlotTerms(build_terms_with_intercept(state), build_terms_with_intercept(nodes))
            for state, nodes in zip(states, moderators, strict=False)
        ]
        advantage_counts = [len(terms.advantage) for terms in slot_terms]
        coefficient_count = max(len(terms.baseline) for terms in slot_terms)
        coefficient_count += sum(advantage_counts) if self.shared else max(advantage_counts)
        if coefficient_count > MAX_COEFFICIENTS:
            raise InputError(
                f"A regression would have {coefficient_count} coefficients or more, and the limit "
                f"is {MAX_COEFFICIENTS}. Give a smaller `state`."
            )
        return BaggedLearner(self, slot_terms, design.variables, batch, stream)


class BaggedLearner:
    """The state of bagged RLSVI in every lane (participant and run) of a batch."""

    def __init__(
        self,
        settings: BaggedRlsvi,
        slot_terms: Sequence[SlotTerms],
        variables: Variables,
        batch: Batch,
        stream: Stream,
    ) -> None:
        self.settings, self.variables, self.stream = settings, variables, stream.child("draws")
        self.terms, self.last_slot = dict(enumerate(slot_terms, 1)), len(slot_terms)
        self.standardiser = Standardiser(settings.scales, variables)
        self.reward_slots = {
            k for k in self.terms if k == self.last_slot or not variables.has_daily_outcome
        }
        self.action_keys = {k: (Node(variables.action, k),) for k in self.terms}
        # With a daily reward, the slots before the last share one column of zeros.
        self.reward_keys = {k: ("reward", k if k in self.reward_slots else 0) for k in self.terms}
        self.included_keys = {k: ("used", k) for k in self.terms}
        self.history = History(
            [terms.baseline + terms.advantage for terms in slot_terms],
            [*self.action_keys.values(), *self.reward_keys.values()],
            self.included_keys.values(),
            self.standardiser,
            batch,
            stream.child("contexts"),
        )
        self.store = self.history.store
        self.required_variables = {variables.outcome, *(node.name for node in self.history.nodes)}
        groups = [self.terms] if settings.shared else [{k: self.terms[k]} for k in self.terms]
        self.regressions = [_Regression(group, settings, self.store.lane_count) for group in groups]
        settings.check_prior_means(
            [name for regression in self.regressions for name in regression.names]
        )
        # By slot, the sampled (alpha, beta), shaped (baseline terms + advantage terms, lanes).
        self.sampled_coefficients: dict[int, Array] = {}
        for regression in self.regressions:
            prior_mean = regression.prior_mean.repeat(self.store.lane_count, axis=1)
            self.sampled_coefficients |= regression.map_to_slots(prior_mean)
        self.is_fitted = False

    def decide(self, situation: Situation) -> Decision:
        if not self.is_fitted:
            return self.settings.get_warm_up().build_decision()
        settings, slot, shape = self.settings, situation.slot, self.store.shape
        state = self.history.compute_state(self.terms[slot].advantage, situation)
        baseline_count = len(self.terms[slot].baseline)
        if settings.clip is None:
            beta = self.sampled_coefficients[slot][baseline_count:]
            advantage = np.einsum("fl,fl->l", state, beta).reshape(shape)
            return Decision((advantage >= 0).astype(float), advantage)
        regression = self.regressions[0 if settings.shared else slot - 1]
        contrast = regression.from_slot[slot] @ np.pad(state, ((baseline_count, 0), (0, 0)))
        mean, sd = regression.posterior.project(contrast).reshape(2, *shape)
        return settings.build_clipped_decision(mean, sd)

    def end_day(self, day: Day) -> None:
        settings = self.settings
        self.history.add_day(day, {self.action_keys[step.slot]: step.action for step in day.steps})
        self._add_rewards(day)
        if not settings.should_fit_after(day):
            return
        if settings.discount:
            self.history.sample_next_state(day)
            if settings.shared:
                self.history.resample_initial_contexts()
        # Iterate backwards, so that a slot's targets use the new sample of the next slot.
        for regression in reversed(self.regressions):
            first_slot = min(regression.to_slot)
            normals = self.stream.normals(len(regression.names), day.number, first_slot)
            moments = self._sum_moments(regression)
            self.sampled_coefficients |= regression.sample(moments, day.number, normals)
        self.is_fitted = True

    def _sum_moments(self, regression: _Regression) -> Array:
        """Sum X'y over the slots of `regression`, shaped (coefficients, lanes)."""
        slot_moments = (
            matrix @ self.compute_moments(slot) for slot, matrix in regression.from_slot.items()
        )
        return np.asarray(sum(slot_moments))

    def compute_moments(self, slot: int) -> Array:
        """Compute one slot's X'y over the included days, shaped (terms, lanes).

        X = (baseline, action * advantage), and the Bellman target is

            y = reward + discount (next_baseline'alpha + next_available max(next_advantage'beta, 0))

        where (alpha, beta) is the next slot's sample, and the discount is 1 within a day.
        """
        is_last_slot = slot == self.last_slot
        next_slot = 1 if is_last_slot else slot + 1
        discount = self.settings.discount if is_last_slot else 1.0
        next_terms = self.terms[next_slot] if discount else SlotTerms((), ())
        next_keys: list[Sequence[Hashable]] = [*next_terms, [get_availability_key(next_slot)]]
        if is_last_slot and self.settings.shared:
            resampled_keys = self.history.resampled_keys
            next_keys = [[resampled_keys.get(key, key) for key in keys] for keys in next_keys]
        get_columns = self.store.get_column_indices
        baseline, advantage = map(get_columns, self.terms[slot])
        action, reward, included = get_columns(
            [self.action_keys[slot], self.reward_keys[slot], self.included_keys[slot]]
        )
        next_baseline, next_advantage, (next_available,) = map(get_columns, next_keys)
        next_coefficients = self.sampled_coefficients[next_slot]
        return compute_binary_backup_sums(
            self.store.packed,
            self.history.day_count,
            (baseline, advantage, action, reward, included),
            (next_baseline, next_advantage, next_available, int(is_last_slot)),
            discount * next_coefficients if is_last_slot else next_coefficients,
        )

    def _add_rewards(self, day: Day) -> None:
        """Include the rows whose rewards have arrived.

        X'X is accumulated here. X'y is recomputed at every update, because the targets change.
        """
        steps = [step for step in day.steps if step.slot not in self.reward_slots]
        steps += [step for step in day.arrived if step.slot in self.reward_slots]
        completed_slots = {step.slot for step in steps if step.day == day.number}
        if pending_slots := self.terms.keys() - completed_slots:
            flags = {self.included_keys[slot]: np.zeros((1, 1)) for slot in pending_slots}
            self.store.write(day.number, flags)
        tables: list[list[Array]] = [[] for _ in self.regressions]
        for step in steps:
            is_new = self._write_reward(step, is_late=step.day < day.number)
            baseline, advantage = self.terms[step.slot]
            row = self.store.read(step.day, [*baseline, *advantage, self.action_keys[step.slot]])
            row[len(baseline) : -1] *= row[-1]
            index = 0 if self.settings.shared else step.slot - 1
            regressors = self.regressions[index].from_slot[step.slot] @ row[:-1]
            tables[index].append(regressors if is_new.all() else regressors * is_new)
        for regression, table in zip(self.regressions, tables, strict=True):
            regression.add_rows(table)

    def _write_reward(self, step: Step, is_late: bool) -> Array:
        """Store a step's reward, and return the flat mask of lanes that newly include its row."""
        shape, reward = self.store.shape, np.zeros((1, 1))
        if step.slot in self.reward_slots:
            reward = self.standardiser(self.variables.outcome, step.values[NET_REWARD])
        is_new = step.present & ~np.isnan(reward)
        reward_key, included_key = keys = self.reward_keys[step.slot], self.included_keys[step.slot]
        previous = self.store.read(step.day, keys).reshape(2, *shape) if is_late else (0.0, False)
        previous_reward, was_included = previous
        reward = np.where(is_new, reward, previous_reward)
        self.store.write(step.day, {reward_key: reward, included_key: is_new + was_included})
        return np.broadcast_to(is_new, shape).ravel()

    def run_pooled_sweep(self) -> dict[str, float]:
        """Run one sweep of least-squares value iteration on all lanes' rows, without sampling.

        Return the coefficients by name. They also replace `sampled_coefficients`.
        """
        means: dict[str, float] = {}
        for regression in reversed(self.regressions):
            moments = self._sum_moments(regression)
            gram = regression.sums.get_gram_matrices()[:-1, :-1].sum(axis=2)
            mean = np.linalg.lstsq(gram, moments.sum(axis=1), rcond=1e-10)[0]
            coefficients = mean[:, None].repeat(self.store.lane_count, axis=1)
            self.sampled_coefficients |= regression.map_to_slots(coefficients)
            means = dict(zip(regression.names, mean, strict=True)) | means
        return means


class _Regression:
    """The regression of one or more slots, whose coefficients are linear in the regression's.

    Attributes
    ----------
    names : dict of str to int
        Index of each regression coefficient, by name.
    to_slot : dict of int to csr_array
        By slot, the map from the regression's coefficients to the slot's.
    from_slot : dict of int to csr_array
        Its transpose, which maps the slot's terms to the regressors.
    """

    def __init__(
        self, terms_by_slot: dict[int, SlotTerms], settings: BaggedRlsvi, lane_count: int
    ) -> None:
        self.settings = settings
        self.names: dict[str, int] = {}
        entries_by_slot = {
            slot: [
                (weight, row, self.names.setdefault(name, len(self.names)))
                for row, summands in enumerate(_expand_coefficients(slot, terms, settings.shared))
                for name, weight in summands
            ]
            for slot, terms in terms_by_slot.items()
        }
        self.to_slot, self.from_slot = {}, {}
        for slot, entries in entries_by_slot.items():
            weights, rows, columns = zip(*entries, strict=True)
            shape = max(rows) + 1, len(self.names)
            self.to_slot[slot] = csr_array((weights, (rows, columns)), shape, dtype=float)
            self.from_slot[slot] = self.to_slot[slot].T.tocsr()
        self.sums = BatchedRegression(len(self.names), lane_count)
        self.prior_mean = settings.get_prior_mean(list(self.names))
        self.posterior: Posterior | RoundedPosterior

    def add_rows(self, rows: Sequence[Array]) -> None:
        """Add rows of regressors, each shaped (coefficients, lanes), to X'X."""
        table = np.zeros((len(rows), self.sums.coefficient_count + 1, self.sums.lane_count))
        for table_row, regressors in zip(table, rows, strict=True):
            table_row[:-1] = regressors
        self.sums.add_rows(table)

    def map_to_slots(self, coefficients: Array) -> dict[int, Array]:
        return {slot: matrix @ coefficients for slot, matrix in self.to_slot.items()}

    def sample(self, moments: Array, day_count: int, normals: Array) -> dict[int, Array]:
        """Update `posterior`, and sample each slot's coefficients from it.

        For prior mean m and precision P, the posterior is N(V (X'y / noise + P m), V), where
        V = (X'X / noise + P)^-1. `moments` is X'y, shaped (coefficients, lanes), and `normals` has
        as many standard normal variates.
        """
        settings, coefficient_count = self.settings, len(self.names)
        row_count = day_count * len(self.to_slot)
        moments = moments / settings.noise_variance
        prior = settings.build_prior(coefficient_count, row_count)
        posterior = self.sums.compute_posterior(prior, settings.noise_variance)
        if settings.decimals is None:
            prior_moments = settings.compute_prior_precision(row_count) * self.prior_mean
            self.posterior = posterior.with_moments(moments + prior_moments)
        else:
            # Rounding affects only the deviation from the prior mean, V X'(y - X m) / noise.
            if settings.prior_means:
                gram = self.sums.get_gram_matrices()[:-1, :-1] / settings.noise_variance
                moments -= (gram * self.prior_mean).sum(axis=1)
            self.posterior = RoundedPosterior(posterior, moments, settings.decimals)
            self.posterior.mean += self.prior_mean
        return self.map_to_slots(self.posterior.draw(normals.reshape(coefficient_count, -1)))


def _expand_coefficients(
    slot: int, terms: SlotTerms, is_shared: bool
) -> list[list[tuple[str, float]]]:
    """Express each term's coefficient as a sum of (regression coefficient name, weight) pairs.

    In a shared regression, a baseline term that is constant within a day has a level and a linear
    trend over slots, and a term of the current context has one coefficient for all slots.
    Advantage coefficients are always specific to the slot.
    """

    def expand_baseline_term(term: Term) -> list[tuple[str, float]]:
        label = format_study_term(term)
        if not is_shared:
            return [(f"baseline {slot}: {label}", 1)]
        if all(node.lag or not node.slot for node in term):
            return [(f"baseline: {label}", 1), (f"trend: {label}", slot - 1)]
        relative_term = tuple(node._replace(slot=0) if node.slot == slot else node for node in term)
        return [(f"baseline: {format_study_term(relative_term)}", 1)]

    advantage = (
        [(f"advantage {slot}: {format_study_term(term)}", 1.0)] for term in terms.advantage
    )
    return [*map(expand_baseline_term, terms.baseline), *advantage]

from itertools import product

import numpy as np
import pytest

from jitaikit import InputError, PeriodicMDP


def generate_mdp(rng, state_counts, action_counts):
    next_state_counts = [*state_counts[1:], state_counts[0]]
    return PeriodicMDP(
        [
            rng.dirichlet(np.ones(next_state_count), (state_count, action_count))
            for state_count, action_count, next_state_count in zip(
                state_counts, action_counts, next_state_counts, strict=True
            )
        ],
        [rng.normal(size=shape) for shape in zip(state_counts, action_counts, strict=True)],
        [*rng.choice([0.8, 1.0], len(state_counts) - 1), 0.7],
        rng.dirichlet(np.ones(state_counts[0])),
    )


def compute_truncated_values(mdp, policy):
    """Compute the value of each initial state by propagating its distribution for 90 days."""
    weights, values = np.eye(len(mdp.start)), 0
    for slot in list(range(mdp.slots)) * 90:
        state_actions = np.arange(len(policy[slot])), list(policy[slot])
        values += weights @ mdp.rewards[slot][state_actions]
        weights = mdp.discounts[slot] * weights @ mdp.transitions[slot][state_actions]
    return values


@pytest.mark.parametrize(
    ("state_counts", "action_counts"),
    [([3], [3]), ([2, 3], [3, 2]), ([2, 1, 3], [2, 3, 2]), ([2, 2], [1, 2])],
)
def test_solve_matches_policy_enumeration(state_counts, action_counts):
    mdp = generate_mdp(np.random.default_rng(state_counts), state_counts, action_counts)
    rules_by_slot = [
        list(product(range(action_count), repeat=state_count))
        for state_count, action_count in zip(state_counts, action_counts, strict=True)
    ]
    policy_values = []
    for policy in product(*rules_by_slot):
        policy_values.append(compute_truncated_values(mdp, policy))
        probabilities = [
            np.eye(action_count)[list(rule)]
            for action_count, rule in zip(action_counts, policy, strict=True)
        ]
        np.testing.assert_allclose(
            mdp.evaluate(probabilities).values[0], policy_values[-1], atol=1e-10
        )

    solution = mdp.solve()

    np.testing.assert_allclose(solution.values[0], np.max(policy_values, axis=0), atol=1e-10)
    assert solution.value == pytest.approx(mdp.start @ np.max(policy_values, axis=0))
    for k in range(mdp.slots):
        next_values = mdp.transitions[k] @ solution.q[(k + 1) % mdp.slots].max(axis=1)
        np.testing.assert_allclose(solution.q[k], mdp.rewards[k] + mdp.discounts[k] * next_values)


def test_evaluate_matches_closed_form_for_stochastic_policy():
    mdp = PeriodicMDP([np.ones((1, 2, 1))] * 2, [[[0, 2]], [[4, 0]]], [1, 0.5], [1])
    assert mdp.evaluate([[[0.5, 0.5]], [[0.25, 0.75]]]).value == pytest.approx((1 + 1) / 0.5)


def build_bagged_mdp(reward, engagement, includes_context):
    """Build a two-slot MDP with Bernoulli(0.5) contexts c, and daily binary e and reward.

    `reward` and `engagement` (the probability that the next e is 1) are indexed
    [e, c1, a1, c2, a2]. The full states are (e, c1) and (e, c1, a1, c2). The coarse states, (e)
    and (e, a1), are also valid.
    """
    if not includes_context:
        reward, engagement = (
            array.mean(axis=(1, 3), keepdims=True) for array in (reward, engagement)
        )
    context_count = reward.shape[1]
    uniform = np.full(context_count, 1 / context_count)
    first_transition = np.kron(np.eye(4 * context_count), uniform).reshape(2 * context_count, 2, -1)
    probability = engagement.reshape(-1, 2, 1)
    second_transition = np.concatenate([(1 - probability) * uniform, probability * uniform], axis=2)
    rewards = [np.zeros((2 * context_count, 2)), reward.reshape(-1, 2)]
    return PeriodicMDP(
        [first_transition, second_transition], rewards, [1, 0.9], np.kron([0.5, 0.5], uniform)
    )


def compute_optimal_values(reward, engagement):
    """Compute the coarse states' optimal values, and the full states' averaged over contexts."""
    coarse, full = (
        build_bagged_mdp(reward, engagement, includes_context).solve().values
        for includes_context in (False, True)
    )
    full_means = [full[0].reshape(2, 2).mean(1), full[1].reshape(2, 2, 2, 2).mean((1, 3)).ravel()]
    return np.concatenate(coarse), np.concatenate(full_means)


def test_coarse_state_value_is_at_most_full_state_value():
    rng = np.random.default_rng(1)
    for _ in range(50):
        coarse, full = compute_optimal_values(rng.normal(size=[2] * 5), rng.random([2] * 5))
        assert (coarse <= full + 1e-10).all()


@pytest.mark.parametrize(("moderation", "expected_loss"), [(0, 0), (1, 5)])
def test_coarse_state_loses_value_only_if_context_moderates_effect(moderation, expected_loss):
    _, c1, a1, _, _ = np.indices([2] * 5)
    coarse, full = compute_optimal_values(
        c1 + moderation * a1 * (2 * c1 - 1), np.full([2] * 5, 0.5)
    )
    # Treating only if c1 = 1 gains 0.5 per day, and 0.5 / (1 - 0.9) in discounted return.
    np.testing.assert_allclose(full[:2] - coarse[:2], expected_loss, atol=1e-10)


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"discounts": [1]}, r"`discounts`.*\[1\.0\]"),
        ({"discounts": [0.5, 0.5]}, "`discounts`.*1, 1 and 2"),
        ({"transitions": [[[[0.5], [1]]]]}, r"`transitions\[0\]`.*sum to 1"),
        ({"transitions": [[[1, 1]]]}, r"`transitions\[0\]`.*\(1, 2, 1\)"),
        ({"rewards": [[[0, np.nan]]]}, r"`rewards\[0\]`.*finite"),
        ({"start": ["first"]}, "`start`.*numbers"),
    ],
)
def test_periodic_mdp_rejects_invalid_arguments(overrides, pattern):
    arguments = {
        "transitions": [[[[1], [1]]]],
        "rewards": [[[0, 1]]],
        "discounts": [0.5],
        "start": [1],
    }
    with pytest.raises(InputError, match=pattern):
        PeriodicMDP(**{**arguments, **overrides})

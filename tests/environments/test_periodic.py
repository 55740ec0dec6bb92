import numpy as np
import pytest
from support.fixed_policies import FixedPolicy

from jitaikit import Algorithm, Batch, PeriodicMDP, PeriodicWorld
from jitaikit.algorithms.rlsvi.bagged import BaggedLearner, BaggedRlsvi, SlotTerms
from jitaikit.core.loop import simulate_days
from jitaikit.core.model.terms import Node
from jitaikit.core.model.variables import Phase, Variable, Variables

STATE_COUNTS, DISCOUNT = (2, 3), 0.8


@pytest.fixture(scope="module")
def mdp():
    """An MDP in which treatment raises the immediate reward but lowers the next day's value."""
    rng = np.random.default_rng(3)
    high_reward_probability = np.array([[0.9, 0.2], [0.8, 0.7], [0.6, 0.1]])
    return PeriodicMDP(
        [
            rng.dirichlet(np.ones(3), (2, 2)),
            np.stack([1 - high_reward_probability, high_reward_probability], axis=2),
        ],
        [[[0, 0], [1.5, 1.5]], [[0, 0.3], [0, 0.6], [0.8, 1.0]]],
        [1, DISCOUNT],
        [0.5, 0.5],
    )


def test_simulated_return_matches_policy_evaluation(mdp):
    days = simulate_days(
        PeriodicWorld(mdp, 0.5), FixedPolicy(0.3), Batch(("p",), range(4000), 45, 2), [0]
    )
    returns = sum(DISCOUNT ** (day.number - 1) * day.night["R"] for day in days)
    expected = mdp.evaluate(
        [np.tile([0.7, 0.3], (state_count, 1)) for state_count in STATE_COUNTS]
    ).value
    assert returns.mean() == pytest.approx(expected, abs=4 * returns.std() / 4000**0.5)


def test_tabular_brlsvi_converges_to_optimal_policy(mdp):
    def list_indicator_names(slot):
        return [f"state{state}" for state in range(STATE_COUNTS[slot - 1])]

    def build_one_hot_states(situation):
        names = list_indicator_names(situation.slot)
        return [
            {name: np.full((1, 1), float(name == active_name)) for name in names}
            for active_name in names
        ]

    terms_by_slot = [
        tuple((Node(name, slot),) for name in list_indicator_names(slot)) for slot in (1, 2)
    ]

    class TabularAlgorithm(Algorithm):
        variables = Variables(2, {"reward": Variable("reward", Phase.AFTER)}, outcome="reward")

        def start(self, batch, stream):
            settings = BaggedRlsvi(name="", noise_variance=0.5, ridge=0.005, discount=DISCOUNT)
            slot_terms = [SlotTerms(terms, terms) for terms in terms_by_slot]
            return BaggedLearner(settings, slot_terms, self.variables, batch, stream)

    algorithm = TabularAlgorithm()
    run_count, optimal, regret_by_day = 32, mdp.solve(), {}
    batch = Batch(("p",), range(run_count), 2000, 2)
    for day in simulate_days(PeriodicWorld(mdp, 0.5), algorithm, batch, [0], build_one_hot_states):
        if day.number in (20, 200, 2000):
            # One array of shape (states, runs) per slot. The probabilities are 0 or 1.
            actions_by_slot = [
                np.array([decision.probability[0] for decision in step.counterfactual_decisions])
                for step in day.steps
            ]
            policies = [
                [np.eye(2)[actions[:, run].astype(int)] for actions in actions_by_slot]
                for run in range(run_count)
            ]
            regret_by_day[day.number] = optimal.value - np.mean(
                [mdp.evaluate(policy).value for policy in policies]
            )
    greedy = mdp.evaluate([np.eye(2)[rewards.argmax(axis=1)] for rewards in mdp.rewards])
    assert regret_by_day[20] > 2 * regret_by_day[200] > 4 * regret_by_day[2000] >= 0
    assert regret_by_day[2000] < 0.01 * optimal.value < 0.05 * (optimal.value - greedy.value)
    for step, q in zip(day.steps, optimal.q, strict=True):
        advantages = [np.median(decision.advantage) for decision in step.counterfactual_decisions]
        np.testing.assert_allclose(advantages, q[:, 1] - q[:, 0], atol=0.25)

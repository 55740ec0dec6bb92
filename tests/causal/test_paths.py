"""Open paths and states of random graphs, compared with a linear Gaussian model."""

from itertools import product

import numpy as np
import pytest

from jitaikit import InputError, parse_graph, state
from jitaikit.causal.state_check import check_states
from jitaikit.causal.states import NoFiniteStateError
from jitaikit.core.model.terms import Node

PAST_DAYS, FUTURE_DAYS, TOLERANCE = 7, 6, 1e-11


def generate_graph(rng):
    phases = rng.choice(["morning", "before", "after", "night"], rng.integers(2, 5))
    names = [f"X{index}" for index in range(len(phases))]
    text = f"slots = {rng.integers(1, 4)}  A [action]  R [reward, {rng.choice(['after', 'night'])}]"
    for name, phase in zip(names, phases, strict=True):
        latent_attribute = ", latent" if rng.random() < 0.3 else ""
        text += f" {name} [{phase}{latent_attribute}]"
    for _ in range(rng.integers(8, 22)):
        suffix = rng.choice(
            ["", "_lag1", "_lag2", "_earlier", "_previous"], p=[0.6, 0.15, 0.05, 0.1, 0.1]
        )
        edge = f" {rng.choice([*names, 'A', 'R'])}{suffix} -> {rng.choice([*names, 'R', 'R'])}"
        try:
            parse_graph(text + edge)
        except InputError:
            continue
        text += edge
    return parse_graph(text)


class LinearGaussianModel:
    """A model of the unrolled graph, with random coefficients and exogenous actions."""

    def __init__(self, graph, rng):
        self.graph = graph
        lags = range(PAST_DAYS, -FUTURE_DAYS - 1, -1)
        self.nodes = [node._replace(lag=lag) for lag in lags for node in graph.nodes]
        self.node_indices = {node: index for index, node in enumerate(self.nodes)}
        weights = np.zeros((len(self.nodes),) * 2)
        for row, node in enumerate(self.nodes):
            parents = [
                parent._replace(lag=parent.lag + node.lag)
                for parent in graph.get_parents(node._replace(lag=0))
            ]
            for parent in filter(self.node_indices.__contains__, parents):
                magnitude = rng.uniform(0.7, 1.1) / np.sqrt(len(parents))
                weights[row, self.node_indices[parent]] = rng.choice([-1, 1]) * magnitude
        mixing_matrix = np.linalg.inv(np.eye(len(weights)) - weights)
        self.covariance = mixing_matrix @ mixing_matrix.T
        self.decision_indices = self.get_variable_indices(graph.action)
        self.reward_indices = self.get_variable_indices(graph.reward)

    def get_variable_indices(self, name):
        return [index for index, node in enumerate(self.nodes) if node.name == name]

    def get_history_indices(self, end_index):
        return [i for i in range(end_index) if self.graph.variables[self.nodes[i].name].is_observed]

    def is_dependent(self, left, right, conditioning_set):
        left, right = (
            [i for i in indices if i not in conditioning_set] for indices in (left, right)
        )

        def get_block(rows, columns):
            return self.covariance[np.ix_(rows, columns)]

        explained_covariance = get_block(left, conditioning_set) @ np.linalg.solve(
            get_block(conditioning_set, conditioning_set), get_block(conditioning_set, right)
        )
        return bool((np.abs(get_block(left, right) - explained_covariance) > TOLERANCE).any())

    def find_states(self):
        """Find, by backward induction, the nodes that predict the next reward or state."""
        states, state_indices, end_index = [], [], len(self.nodes)
        for decision_index in reversed(self.decision_indices[PAST_DAYS * self.graph.slots :]):
            predictors = [*self.get_history_indices(decision_index), decision_index]
            targets = state_indices + [
                i for i in self.reward_indices if decision_index < i < end_index
            ]
            rows = self.covariance[predictors]
            coefficients = np.linalg.solve(rows[:, predictors], rows[:, targets])
            state_indices = [
                i
                for i, row in zip(predictors[:-1], coefficients, strict=False)
                if (abs(row) > TOLERANCE).any()
            ]
            states.insert(0, tuple(self.nodes[i] for i in state_indices))
            end_index = decision_index
        return tuple(states[: self.graph.slots])

    def find_violated_conditions(self, states, slot):
        def get_state_indices(lag, state_slot, *extra_nodes):
            nodes = (*states[state_slot - 1], *extra_nodes)
            return [self.node_indices.get(node._replace(lag=node.lag + lag), -1) for node in nodes]

        slots, action = range(1, self.graph.slots + 1), self.graph.action
        conditioning_set = get_state_indices(0, slot, Node(action, slot))
        earlier_steps = [(lag, k) for lag, k in product(range(PAST_DAYS), slots) if lag or k < slot]
        earlier_indices = list(
            {i for lag, k in earlier_steps for i in get_state_indices(lag, k, Node(action, k))}
            - {-1}
        )
        later_states = [get_state_indices(0, k) for k in slots[slot:]] + [get_state_indices(-1, 1)]
        rewards = [
            i for i in self.reward_indices if i > conditioning_set[-1] and not self.nodes[i].lag
        ]
        earlier_day_indices = self.get_history_indices(self.node_indices[self.graph.nodes[0]])
        pairs_by_condition = {
            2: (earlier_indices, later_states[0]),
            3: (earlier_indices, rewards),
            4: (earlier_day_indices, rewards + [i for indices in later_states for i in indices]),
        }
        return {
            condition
            for condition, pair in pairs_by_condition.items()
            if self.is_dependent(*pair, conditioning_set)
        }


@pytest.fixture(scope="module")
def cases():
    """Pairs of a model and its graph's `paths_by_slot`, which is None without a finite state."""
    rng, cases = np.random.default_rng(5), []
    for _ in range(120):
        graph = generate_graph(rng)
        try:
            paths_by_slot = state(graph).paths_by_slot
        except NoFiniteStateError:
            paths_by_slot = None
        cases.append((LinearGaussianModel(graph, rng), paths_by_slot))
    return cases


def test_minimal_state_matches_nonzero_partial_correlations(cases):
    finite_cases = [(model, paths_by_slot) for model, paths_by_slot in cases if paths_by_slot]
    assert len(finite_cases) > 80
    for model, paths_by_slot in finite_cases:
        assert tuple(map(tuple, paths_by_slot)) == model.find_states(), model.graph.text


def test_graph_without_finite_state_depends_on_long_lags(cases):
    models = [model for model, paths_by_slot in cases if paths_by_slot is None]
    assert len(models) > 5
    for model in models:
        assert max(node.lag for nodes in model.find_states() for node in nodes) >= 4, (
            model.graph.text
        )


def test_witness_paths_are_open(cases):
    collider_count = 0
    for model, paths_by_slot in cases:
        graph = model.graph
        for slot, paths in enumerate(paths_by_slot or (), 1):
            for state_node, (nodes, arrows) in paths.items():
                assert nodes[0] == state_node
                for left, arrow, right in zip(nodes, arrows, nodes[1:], strict=False):
                    parent, child = (left, right) if arrow == "->" else (right, left)
                    parents = graph.get_parents(child._replace(lag=0))
                    assert parent._replace(lag=parent.lag - child.lag) in parents
                for left_arrow, node, right_arrow in zip(
                    arrows, nodes[1:], arrows[1:], strict=False
                ):
                    is_collider = (left_arrow, right_arrow) == ("->", "<-")
                    assert is_collider or not graph.is_observed_at(node, slot)
                    collider_count += is_collider
    assert collider_count


def test_check_states_matches_gaussian_conditional_independence(cases):
    rng, conclusions = np.random.default_rng(6), set()
    for model, paths_by_slot in filter(lambda case: case[1], cases):
        graph, minimal_states = model.graph, tuple(map(tuple, paths_by_slot))
        assert (check := check_states(graph, minimal_states)).valid
        assert check.minimal
        for _ in range(2):
            dropped_name = rng.choice(list(graph.variables))
            extra_node = graph.nodes[rng.integers(len(graph.nodes))]._replace(lag=1)
            added_nodes = [extra_node] if graph.variables[extra_node.name].is_observed else []
            states = tuple(
                tuple({node for node in (*nodes, *added_nodes) if node.name != dropped_name})
                for nodes in minimal_states
            )
            check = check_states(graph, states)
            for slot, (proposed, minimal) in enumerate(zip(states, minimal_states, strict=True), 1):
                actual = {breach.condition for breach in check.breaches if breach.slot == slot}
                assert actual == model.find_violated_conditions(states, slot), graph.text
                assert (slot not in check.omissions) == set(minimal).issubset(proposed)
            conclusions.add((check.valid, check.sufficient))
    assert len(conclusions) == 4

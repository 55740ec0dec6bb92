"""One nightly update per learner, against the authors' code and dense linear algebra."""

import json
from functools import cache

import numpy as np
import pytest
from scipy.special import ndtr

import jitaikit
from jitaikit.core.contracts import Batch, Day, Decision, Situation, Step
from jitaikit.core.model.terms import expand_term_patterns, format_study_term
from jitaikit.core.model.variables import NET_REWARD
from jitaikit.core.streams import Stream

TRUE_MASK = np.ones((1, 1), bool)
STATE_SETTINGS = {
    "brlsvi": {},
    "brlsvi_sp": {"moderators": "state"},
    "brlsvi_spp": {"moderators": "state", "state": "E_lag1 R_lag1 A_earlier"},
    "brlsvi_sppp": {"moderators": "state", "state": "E_lag1 R_lag1 C_earlier A_earlier C"},
}
# The authors' term order: (middle of the baseline, end of the baseline, one slot's advantage).
REFERENCE_TERM_ORDERS = {
    "brlsvi": (["M[<k]", "A[<k]"], ["C"], ["C[k]"]),
    "brlsvi_sp": (["M[<k]", "A[<k]"], ["C"], ["C[k]", "M[<k]", "A[<k]"]),
    "brlsvi_spp": (["A[<k]"], [], ["A[<k]"]),
    "brlsvi_sppp": (["C[<k]", "A[<k]"], ["C"], ["C[k]", "C[<k]", "A[<k]"]),
}
DAILY_TERMS = ["1", "E_lag1", "R_lag1"]


class StubStream:
    """A stream whose normals are 0, and whose uniforms select `case["next_context"]`."""

    def __init__(self, case):
        contexts = np.transpose(case["history"]["C"]).ravel().tolist()
        self.context_uniforms = np.array(
            [(contexts.index(context) + 0.5) / len(contexts) for context in case["next_context"]]
        )

    def child(self, *purpose):
        return self

    def normals(self, count, day, slot=0):
        return np.zeros((count, 1, 1))

    def uniforms(self, count, day, slot=0):
        return self.context_uniforms[-count:, None, None]

    def draw_uniform(self, day, slot=0):
        return np.full((1, 1), 0.5)


def wrap_scalar(value):
    return np.full((1, 1), value)


def build_situation(day, slot, earlier_steps=(), **values):
    arrays = {name: wrap_scalar(value) for name, value in values.items()}
    return Situation(day, slot, arrays, TRUE_MASK, TRUE_MASK, earlier_steps)


def train_learner(case, algorithm_name, initialise=lambda learner: None, run_count=1, **settings):
    """Return the learner after its first fit, which uses all of `case["history"]`."""
    history = case["history"]
    day_count = len(history["R"])
    algorithm = jitaikit.algorithm(algorithm_name, "heartsteps", warm_up_days=day_count, **settings)
    runs = range(run_count)
    stream = StubStream(case) if run_count == 1 else Stream.from_labels([0], ["1"], runs)
    learner = algorithm.start(Batch(("1",), runs, day_count + 1, 5), stream)
    initialise(learner)
    engagement, reward = [history["E0"], *history["E"]], [history["R0"], *history["R"]]
    for t in range(day_count):
        night = {"E": wrap_scalar(engagement[t + 1]), "R": wrap_scalar(reward[t + 1])}
        steps = []
        for k in range(5):
            situation = build_situation(
                t + 1, k + 1, E_lag1=engagement[t], R_lag1=reward[t], C=history["C"][t][k]
            )
            mediator, action = wrap_scalar(history["M"][t][k]), wrap_scalar(history["A"][t][k])
            values = {**situation.values, "M": mediator, "A": action}
            values[NET_REWARD] = mediator if algorithm_name == "thompson" else night["R"]
            available = (
                wrap_scalar(history["available"][t][k]) if "available" in history else TRUE_MASK
            )
            decision, probability = learner.decide(situation), wrap_scalar(0.5)
            steps.append(
                Step(t + 1, k + 1, values, available, TRUE_MASK, decision, action, probability)
            )
        learner.end_day(Day(t + 1, steps, night, steps, True))
    return learner


@cache
def load_golden(shared_directory):
    return json.loads((shared_directory / "golden/bagged_posterior.json").read_text())


@pytest.fixture(params=range(3))
def golden_case(shared_directory, request):
    return load_golden(shared_directory)["cases"][request.param]


@pytest.fixture
def tolerances(shared_directory):
    return {key: load_golden(shared_directory)[key] for key in ("rtol", "atol")}


def assert_moments_close(mean, variance, expected, tolerances):
    np.testing.assert_allclose(np.ravel(mean), expected["mean"], **tolerances)
    np.testing.assert_allclose(np.ravel(variance), expected["cov_diag"], **tolerances)


def build_coefficient_names(part, patterns, slot=5):
    terms = expand_term_patterns(patterns, slot, 5)
    return [f"{part}: {format_study_term(term)}" for term in terms]


def build_treated_steps(*slots):
    one = wrap_scalar(1.0)
    values, decision = {"M": wrap_scalar(0.5), "A": one}, Decision(one, wrap_scalar(0.0))
    return [Step(26, slot, values, TRUE_MASK, TRUE_MASK, decision, one, one) for slot in slots]


def get_variances(covariance):
    return np.diagonal(covariance[..., 0])


@pytest.mark.parametrize(
    ("algorithm_name", "result_key"), [("brlsvi", "brlsvi_per_step"), ("rlsvi", "rlsvi")]
)
def test_per_slot_posteriors_match_reference(golden_case, tolerances, algorithm_name, result_key):
    reference = golden_case["results"][result_key]

    def set_coefficients(learner):
        learner.sampled_coefficients[1][:, 0] = reference.get("beta_prev", 9.0)

    learner = train_learner(golden_case, algorithm_name, set_coefficients)
    for slot, regression in enumerate(learner.regressions, 1):
        baseline_patterns = [*DAILY_TERMS, "M[<k]", "A[<k]", "C[k]"]
        names = build_coefficient_names(f"baseline {slot}", baseline_patterns, slot)
        names += build_coefficient_names(f"advantage {slot}", [*DAILY_TERMS, "C[k]"], slot)
        order, posterior = [regression.names[name] for name in names], regression.posterior
        assert_moments_close(
            posterior.mean[order],
            get_variances(posterior.compute_covariance())[order],
            reference["exact"][slot - 1],
            tolerances,
        )


@pytest.mark.parametrize("case_index", range(4))
@pytest.mark.parametrize(
    ("algorithm_name", "variant"), [("brlsvi-shared", "exact"), ("brlsvi-published", "rounded")]
)
def test_shared_posterior_matches_reference(
    shared_directory, tolerances, case_index, algorithm_name, variant
):
    case = load_golden(shared_directory)["cases"][case_index]
    result_keys = sorted(STATE_SETTINGS.keys() & case["results"].keys())
    assert result_keys
    for result_key in result_keys:
        reference = case["results"][result_key]
        middle_terms, end_terms, advantage_terms = REFERENCE_TERM_ORDERS[result_key]
        level = build_coefficient_names("baseline", DAILY_TERMS)
        trend = build_coefficient_names("trend", DAILY_TERMS)
        names = [level[0], trend[0], *build_coefficient_names("baseline", middle_terms)]
        names += [level[1], trend[1], level[2], trend[2]]
        names += build_coefficient_names("baseline", end_terms)
        for k in range(1, 6):
            names += build_coefficient_names(f"advantage {k}", DAILY_TERMS + advantage_terms, k)

        def set_coefficients(learner, names=names, reference=reference):
            (regression,) = learner.regressions
            previous_by_name = dict(zip(names, reference["beta_prev"], strict=True))
            coefficients = np.array([[previous_by_name[name]] for name in regression.names])
            learner.sampled_coefficients = {
                slot: matrix @ coefficients for slot, matrix in regression.to_slot.items()
            }

        settings = STATE_SETTINGS[result_key]
        learner = train_learner(case, algorithm_name, set_coefficients, **settings)
        (regression,) = learner.regressions
        order, posterior = [regression.names[name] for name in names], regression.posterior
        covariance = posterior.compute_covariance() if variant == "exact" else posterior.covariance
        assert_moments_close(
            posterior.mean[order], get_variances(covariance)[order], reference[variant], tolerances
        )


def test_srlsvi_posterior_matches_reference(golden_case, tolerances):
    reference = golden_case["results"]["srlsvi"]

    def set_coefficients(learner):
        previous = np.reshape(reference["beta_prev"], (33, 3))
        learner.sampled_coefficients[..., 0] = (previous[0] + previous[1:]).T

    learner = train_learner(golden_case, "srlsvi", set_coefficients)
    common_mean = learner.common_posterior.mean[:, 0]
    common_covariance = learner.common_posterior.compute_covariance()[..., 0]
    # Marginalise the common coefficients out of the plans' deviations: the law of total variance.
    conditional_covariances = learner.covariance[..., 0].transpose(2, 0, 1)
    jacobians = learner.precision * conditional_covariances - np.eye(3)
    plan_covariances = conditional_covariances + jacobians @ common_covariance @ jacobians.mT
    assert_moments_close(
        [common_mean, *(learner.sampled_coefficients[..., 0].T - common_mean)],
        [np.diagonal(covariance) for covariance in (common_covariance, *plan_covariances)],
        reference["exact"],
        tolerances,
    )


def test_thompson_posterior_on_mediator_matches_reference(golden_case, tolerances):
    reference, history = golden_case["results"]["ts"]["exact"], golden_case["history"]
    learner = train_learner(golden_case, "thompson")
    posterior = learner.fit.sums.compute_posterior(
        learner.fit.prior, learner.settings.noise_variance
    )
    variances = get_variances(posterior.compute_covariance())
    assert_moments_close(posterior.mean, variances, reference, tolerances)
    situation = build_situation(
        31, 1, E_lag1=history["E"][-1], R_lag1=history["R"][-1], C=golden_case["next_context"][-1]
    )
    actual = learner.decide(situation).probability.item()
    assert actual == pytest.approx(reference["p_send"], rel=1e-7)


def build_incomplete_case(day_count=25):
    """Return a case with unavailable slots and missing rewards, and its forward-filled states."""
    rng = np.random.default_rng(1)
    history = {name: rng.normal(size=(day_count, 5)) for name in "CM"}
    history |= {name: rng.normal(size=day_count) for name in "ER"} | {"E0": 0.3, "R0": -0.2}
    history["available"] = rng.random((day_count, 5)) < 0.7
    history["available"][:3] = True
    history["A"] = 1.0 * (history["available"] & (rng.random((day_count, 5)) < 0.5))
    history["R"][[4, 5, 11]] = np.nan
    filled_rewards = [history["R0"]]
    for reward in history["R"]:
        filled_rewards.append(filled_rewards[-1] if np.isnan(reward) else reward)
    engagement = [history["E0"], *history["E"]]
    daily_states = np.column_stack([np.ones(day_count + 1), engagement, filled_rewards])
    return {"history": history, "next_context": [history["C"][0, 0]] * day_count}, daily_states


def compute_dense_posterior(x, y, noise_variance, ridge):
    x, y = x[~np.isnan(y)], y[~np.isnan(y)]
    inverse = np.linalg.inv(x.T @ x + ridge * np.eye(x.shape[1]))
    return inverse @ x.T @ y, noise_variance * inverse


def test_bellman_targets_handle_unavailability_and_missing_rewards():
    case, daily_states = build_incomplete_case()
    history, initial_coefficients = case["history"], np.linspace(-1, 1, 8)

    def build_features(k, action, states=daily_states[:-1], context=None):
        context = history["C"][:, k] if context is None else context
        earlier = np.stack([history["A"], history["M"]], axis=2)[:, :k].reshape(len(states), -1)
        moderators = np.column_stack([states, context])
        return np.column_stack([states, earlier, context, moderators * np.reshape(action, (-1, 1))])

    def compute_max_value(k, coefficients, available, **state):
        return np.maximum(
            *(build_features(k, action, **state) @ coefficients for action in (0, available))
        )

    def set_coefficients(learner):
        learner.sampled_coefficients[1][:, 0] = initial_coefficients

    learner = train_learner(case, "brlsvi", set_coefficients, clip=(0.01, 0.99))
    next_state = {"states": daily_states[1:], "context": np.roll(history["C"][:, 0], -1)}
    next_available = np.roll(history["available"][:, 0], -1)
    next_value = compute_max_value(0, initial_coefficients, next_available, **next_state)
    target = history["R"] + 0.99 * next_value
    for k in range(4, -1, -1):
        features = build_features(k, history["A"][:, k])
        mean, covariance = compute_dense_posterior(features, target, 0.5, 10)
        np.testing.assert_allclose(learner.sampled_coefficients[k + 1][:, 0], mean, atol=1e-12)
        target = compute_max_value(k, mean, history["available"][:, k])
    x = np.array([1, 0.4, -1, 2])
    decision = learner.decide(build_situation(26, 1, E_lag1=0.4, R_lag1=-1, C=2))
    assert decision.probability.item() == pytest.approx(
        ndtr(x @ mean[4:] / np.sqrt(x @ covariance[4:, 4:] @ x))
    )


@pytest.mark.parametrize(
    "algorithm_name", ["brlsvi", "brlsvi-shared", "brlsvi-published", "srlsvi"]
)
def test_sampled_advantages_match_z_score_of_clipped_policy(algorithm_name):
    case, _ = build_incomplete_case()
    # At the last slot of the first fit, the posterior does not depend on earlier draws.
    situation = build_situation(26, 5, build_treated_steps(1, 2, 3, 4), E_lag1=0.4, R_lag1=-1, C=2)
    draws = train_learner(case, algorithm_name, run_count=1000).decide(situation).advantage
    z_score = train_learner(case, algorithm_name, clip=(0, 1)).decide(situation).advantage.item()
    assert draws.mean() / draws.std() == pytest.approx(z_score, abs=0.12, rel=0.1)


def test_srlsvi_decisions_match_dense_joint_posterior():
    case, daily_states = build_incomplete_case()
    history = case["history"]
    plans = (history["A"] @ 2 ** np.arange(4, -1, -1)).astype(int)

    def build_features(plan, state):
        return np.r_[state, np.kron(np.eye(32)[plan], state)]

    x = np.array(list(map(build_features, plans, daily_states[:-1], strict=True)))
    mean, covariance = compute_dense_posterior(x, history["R"], 1, 10)
    plan_features = np.array([build_features(plan, [1, 0.4, -1]) for plan in range(32)])
    values = plan_features @ mean

    # Plans 24 to 31 treat at slots 1 and 2. Plans 16 to 23 treat at slot 1 but not at slot 2.
    slot_2 = build_situation(26, 2, build_treated_steps(1), E_lag1=0.4, R_lag1=-1)
    contrast = plan_features[24 + values[24:].argmax()] - plan_features[16 + values[16:24].argmax()]
    advantage = train_learner(case, "srlsvi").decide(slot_2).advantage
    assert advantage.item() == pytest.approx(contrast @ mean)
    clipped_decision = train_learner(case, "srlsvi", clip=(0.01, 0.99)).decide(slot_2)
    assert clipped_decision.probability.item() == pytest.approx(
        ndtr(contrast @ mean / np.sqrt(contrast @ covariance @ contrast))
    )

    slot_5 = build_situation(26, 5, build_treated_steps(1, 2, 3, 4), E_lag1=0.4, R_lag1=-1)
    contrast = plan_features[31] - plan_features[30]
    draws = train_learner(case, "srlsvi", run_count=2000).decide(slot_5).advantage
    assert draws.std() == pytest.approx(np.sqrt(contrast @ covariance @ contrast), rel=0.06)


def test_compute_moments_matches_dense_bellman_targets():
    case, daily_states = build_incomplete_case()
    history, learner = case["history"], train_learner(case, "brlsvi", moderators="C", state="C")
    alpha, beta = np.split(learner.sampled_coefficients[3][:, 0], 2)
    state, next_state = (np.column_stack([daily_states[1:, 0], history["C"][:, k]]) for k in (1, 2))
    # Before the last slot the reward is 0, so y = max(Q(s', 0), Q(s', 1) if available).
    target = next_state @ alpha + np.maximum(next_state @ beta, 0) * history["available"][:, 2]
    features = np.hstack([state, history["A"][:, 1:2] * state])
    np.testing.assert_allclose(learner.compute_moments(2)[:, 0], features.T @ target)

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit import Algorithm, Decision

LOG = simulate_trial(participant_count=4, day_count=12)


class PerRunAlgorithm:
    """A policy whose probability increases with the past treatment effect."""

    def __init__(self):
        self.total = 0.0

    def decide(self, state):
        forecast = self.total + 0.1 * state["home"] - state["dosage"]
        return 0.5 + 0.4 * np.tanh(forecast), forecast

    def update(self, rows):
        for row in rows:
            self.total += (row["action"] - row["probability"]) * row["reward"]


class BatchedAlgorithm(Algorithm):
    """The policy of `PerRunAlgorithm`, vectorised over participants and runs."""

    def start(self, batch, stream):
        return self.Learner(batch.shape, stream)

    class Learner:
        def __init__(self, shape, stream):
            self.total, self.stream = np.zeros(shape), stream

        def decide(self, situation):
            forecast = self.total + 0.1 * situation.values["home"] - situation.values["dosage"]
            return Decision(0.5 + 0.4 * np.tanh(forecast), forecast)

        def end_day(self, day):
            for step in day.steps:
                increment = (step.action - step.probability) * step.values["reward"]
                self.total += np.where(step.available, np.nan_to_num(increment), 0)


def make_algorithm_with_decide(decide):
    """Subclass `BatchedAlgorithm`, overriding its learner's `decide`."""
    return type(
        "PatchedAlgorithm",
        (BatchedAlgorithm,),
        {"Learner": type("Learner", (BatchedAlgorithm.Learner,), {"decide": decide})},
    )


def test_per_run_adapter_matches_batched_algorithm():
    actual, expected = (
        jitaikit.audit(
            LOG, make_study(), algorithm=algorithm, resamples=9, as_intended=True, jobs=1
        ).record
        for algorithm in (PerRunAlgorithm, BatchedAlgorithm)
    )
    for name, draws in actual.questions.items():
        assert_allclose(
            draws.null.mean_forecast, expected.questions[name].null.mean_forecast, atol=1e-12
        )
        assert_allclose(draws.observed.score, expected.questions[name].observed.score)


def make_probabilities(learner):
    return np.full(learner.total.shape, 0.5)


def mutate_input_array(self, situation):
    situation.values["home"][:] = 0


def replace_input_array(self, situation):
    situation.values["home"] = 0


def update_state_in_decide(self, situation):
    self.total += 1
    return make_probabilities(self), self.total


# Maps each expected error pattern to a `decide` method that causes the error.
FAULTY_DECIDE_METHODS = {
    "unseeded": lambda self, _: (
        make_probabilities(self),
        np.random.default_rng().random(self.total.shape),
    ),
    "alters its inputs": mutate_input_array,
    "alters its inputs in `decide`": replace_input_array,
    r"probability of 1\.5": lambda self, _: (3 * make_probabilities(self), self.total),
    "advantage of nan": lambda self, _: (make_probabilities(self), self.total * np.nan),
    "mixes runs": lambda self, _: (
        make_probabilities(self),
        self.total.mean(axis=1, keepdims=True),
    ),
    "mixes participants": lambda self, _: (make_probabilities(self), self.total.mean(axis=0)),
    "learns in `decide`": update_state_in_decide,
    r"test_algorithm_checker\.py, line .*KeyError": lambda _, situation: situation.values["typo"],
    r"\(probability, advantage\).*TypeError": lambda *_: 0.5,
}


@pytest.mark.parametrize("pattern", FAULTY_DECIDE_METHODS)
def test_check_algorithm_reports_contract_violation(pattern):
    algorithm = make_algorithm_with_decide(FAULTY_DECIDE_METHODS[pattern])
    with pytest.raises(jitaikit.InputError, match=pattern):
        jitaikit.check_algorithm(algorithm, LOG, make_study())


def test_audit_reads_stochastic_forecasts_from_log():
    def decide_randomly(self, situation):
        forecast = self.total + self.stream.normals(1, situation.day)[0]
        return 1.0 * (forecast > 0), forecast

    options = {"algorithm": make_algorithm_with_decide(decide_randomly), "resamples": 9, "jobs": 1}
    assert jitaikit.audit(LOG, make_study(), **options).record.test_name == "logged probabilities"
    deterministic_log = LOG.assign(probability=LOG["action"])
    with pytest.raises(jitaikit.InputError, match="column 'advantage'"):
        jitaikit.audit(deterministic_log, make_study(), **options)
    result = jitaikit.audit(deterministic_log.assign(advantage=2.0), make_study(), **options)
    assert "no replay check was possible" in result.summary()
    assert (result.participants.query("question == 'overall'")["score"] == 1).all()


@pytest.mark.parametrize(
    ("reference", "pattern"),
    [
        ("nothing", "algorithm 'nothing'"),
        ("absent_module:x", "ModuleNotFoundError.*'absent_module'"),
        ("math:absent", "math.*'absent'"),
        ("math:pi", "`algorithm`.*float"),
    ],
)
def test_replay_rejects_invalid_algorithm_reference(reference, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        jitaikit.replay(LOG, make_study(), algorithm=reference)


def test_update_schedule_requires_declaration_only_for_batched_algorithm():
    weekly_study = make_study(updates={"every": 7})
    with pytest.raises(jitaikit.InputError, match=r"schedule = jitaikit.Schedule\(every=7"):
        jitaikit.check_algorithm(BatchedAlgorithm, LOG, weekly_study)
    forecasts = jitaikit.replay(LOG, weekly_study, algorithm=PerRunAlgorithm).decisions.merge(
        LOG.rename(columns={"id": "participant"}), on=["participant", "day", "slot"]
    )
    learned_term = (forecasts["advantage"] - 0.1 * forecasts["home"] + forecasts["dosage"]).abs()
    assert (
        learned_term[forecasts["day"] <= 7].max() < 1e-12 < learned_term[forecasts["day"] > 7].min()
    )


class TrialLengthDependentAlgorithm(BatchedAlgorithm):
    def start(self, batch, stream):
        learner = super().start(batch, stream)
        learner.total += 1 / batch.days
        return learner


class UnmaskedPoolingAlgorithm(BatchedAlgorithm):
    pooled = True

    class Learner(BatchedAlgorithm.Learner):
        def decide(self, situation):
            return make_probabilities(self), self.total.mean(axis=0)


class StatefulDecideAlgorithm(BatchedAlgorithm):
    class Learner(BatchedAlgorithm.Learner):
        last_home = 0.0

        def decide(self, situation):
            self.last_home = situation.values["home"]
            return super().decide(situation)

        def end_day(self, day):
            self.total += np.nan_to_num(self.last_home)


@pytest.mark.parametrize(
    ("algorithm", "pattern"),
    [
        (TrialLengthDependentAlgorithm, "trial's length"),
        (UnmaskedPoolingAlgorithm, "yet to enter"),
        (StatefulDecideAlgorithm, "learns in `decide`"),
    ],
)
def test_check_algorithm_rejects_algorithm_unsuitable_for_live_trial(algorithm, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        jitaikit.check_algorithm(algorithm, LOG, make_study())


@pytest.mark.parametrize("pooled", [False, True])
def test_per_run_algorithm_can_draw_in_decide(pooled):
    class StochasticAlgorithm(PerRunAlgorithm):
        def __init__(self, rng):
            self.rng, self.total = rng, rng.normal()

        def decide(self, state):
            forecast = self.total + self.rng.normal()
            return float(forecast > 0), forecast

    StochasticAlgorithm.pooled = pooled
    study = make_study(audit={"algorithm_seed": 1})
    forecasts = (
        jitaikit.replay(LOG, study, algorithm=StochasticAlgorithm).decisions["advantage"].dropna()
    )
    assert forecasts.is_unique

"""Three arms and a binary reward, across all commands."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jitaikit

ARMS = ["none", "tip", "call"]
BELIEFS = {
    "participants": 12,
    "slots": 2,
    "arms": ARMS,
    "features": {"home": {"base_rate": 0.5}},
    "outcome": {"name": "walked", "base_rate": 0.2},
    "effects": {"call": {"mean": 0.6}},
}
MIXED_EFFECTS_SETTINGS = {"pooled": True, "between_sd": 0.3, "estimate_variances_every": 5}
ALGORITHMS = {
    "thompson": ("thompson", {"floor": 0.1}),
    "mixed": ("thompson", {"floor": 0.1, "action_centring": True, **MIXED_EFFECTS_SETTINGS}),
    "logistic": ("logistic", {"floor": 0.1}),
    "mixed logistic": ("logistic", {"floor": 0.1, **MIXED_EFFECTS_SETTINGS}),
    "beta-bernoulli": ("beta-bernoulli", {"floor": 0.1, "strata": ["home"]}),
    "boltzmann": ("boltzmann", {"temperature": 0.4}),
    "epsilon-greedy": ("epsilon-greedy", {"epsilon": 0.4}),
}


def simulate_trial(algorithm_id, **belief_overrides):
    name, settings = ALGORITHMS[algorithm_id]
    return jitaikit.simulate(
        testbed=BELIEFS | belief_overrides, algorithm=name, settings=settings, days=25
    )


@pytest.mark.parametrize("algorithm_id", ALGORITHMS)
def test_commands_identify_effective_arm(algorithm_id, tmp_path):
    trial = simulate_trial(algorithm_id, recruitment=10, dropout=0.05, availability=0.9)
    trial.save(trial_directory := tmp_path / "trial")
    trial_paths = trial_directory / "log.csv", trial_directory / "study.toml"
    assert jitaikit.replay(*trial_paths).check.largest_error < 1e-9

    effects = jitaikit.effects(*trial_paths, scale="difference").effects
    assert effects["arm"].tolist() == [1, 2]
    assert (np.abs(effects["estimate"] - [0, 0.6]) < 3 * effects["se"]).all()

    jitaikit.audit(*trial_paths, resamples=39, jobs=1).save(tmp_path / "audit")
    audit_table = jitaikit.load_audit(tmp_path / "audit").trial.query("side == 'any'")
    assert audit_table["arm_label"].tolist() == ARMS[1:]
    assert (audit_table["p_adjusted"] <= 0.05).tolist() == [False, True]

    jitaikit.priors(*trial_paths).save(next_study_path := tmp_path / "next.toml")
    comparison = jitaikit.compare(
        testbed=BELIEFS, algorithms=[str(next_study_path), "random"], days=20, repeats=3, jobs=1
    )
    learner_gain, random_gain = comparison.gains["gain"]
    assert random_gain == pytest.approx(40 * 0.6 / 3, abs=1.5) and learner_gain > random_gain + 3


def test_audit_and_fit_testbed_accept_undeclared_algorithm():
    trial = simulate_trial("beta-bernoulli", participants=30)
    study = {name: value for name, value in trial.study.items() if name != "algorithm"}
    audit_table = jitaikit.audit(trial.log, study).trial
    assert set(audit_table["test"]) == {"logged probabilities"}
    assert (audit_table["p_adjusted"] <= 0.05).tolist() == [False, True]

    graph = "slots = 2\nhome [before]\nA [action]\nwalked [after, reward]\n{home A} -> walked"
    testbed = jitaikit.fit_testbed(trial.log, study, graph).testbed
    for probabilities, expected_effect in ([0, 1, 0], 0), ([0, 0, 1], 0.6):
        fixed_policy = {"use": "random", "probability": probabilities}
        experiment = {"algorithm": {"fixed": fixed_policy}, "algorithms": ["fixed"]}
        gains = jitaikit.compare(experiment, testbed=testbed, days=20, repeats=5, jobs=1).gains
        assert gains["gain"].item() / 40 == pytest.approx(expected_effect, abs=0.1)


def test_calibrate_and_trial_size_compute_power_per_arm():
    trial = simulate_trial("logistic")
    rates = jitaikit.calibrate(
        trial.log,
        trial.study,
        questions=["overall @ tip"],
        effects=[0.6],
        trials=3,
        resamples=19,
        jobs=1,
    ).rates
    assert rates["rate"].iloc[-1] == 1 > rates["rate"].iloc[0]

    options = {
        "testbed": BELIEFS,
        "algorithm": jitaikit.algorithm(trial.study),
        "days": [20],
        "participants": [12],
    }
    for arm, expected_effect in ("tip", 0), ("call", 0.6):
        result = jitaikit.trial_size(
            **options, question=f"overall @ {arm}", trials=4, audit=False, jobs=1
        )
        assert result.rates["mean_estimate"].item() == pytest.approx(expected_effect, abs=0.1)
    assert result.powers["power"].tolist() == [1]
    with pytest.raises(jitaikit.InputError, match=r"question.*'overall @ tip'.*'overall @ call'"):
        jitaikit.trial_size(**options)
    with pytest.raises(jitaikit.InputError, match=r"0\.025.*19 resamples"):
        jitaikit.trial_size(**options, question="overall @ tip", resamples=19)


@pytest.mark.parametrize("name", ["brlsvi", "srlsvi", "graph", "planner"])
def test_planning_algorithms_reject_three_arms(name):
    with pytest.raises(jitaikit.InputError, match=r"two arms.*3"):
        jitaikit.simulate(testbed=BELIEFS, algorithm=name, days=3)


class ScalarAlgorithm:
    arms = 3

    def __init__(self):
        self.reward_totals = np.zeros(3)

    def decide(self, state):
        weights = 1 + self.reward_totals
        return list(weights / weights.sum()), list(self.reward_totals)

    def update(self, rows):
        for row in rows:
            self.reward_totals[row["action"]] += row["reward"]


class BatchedAlgorithm(jitaikit.Algorithm):
    arms = 3

    def start(self, batch, stream):
        return BatchedLearner(batch.shape)


class BatchedLearner:
    def __init__(self, shape):
        self.reward_totals = np.zeros((3, *shape))

    def decide(self, situation):
        weights = 1 + self.reward_totals
        advantages = self.reward_totals[1:] - self.reward_totals[0]
        return jitaikit.Decision(weights / weights.sum(axis=0), advantages)

    def end_day(self, day):
        for step in day.steps:
            action_mask = step.action == np.arange(3)[:, None, None]
            self.reward_totals += action_mask * step.values["reward"]


def test_custom_algorithm_decisions_match_across_scalar_batched_and_person():
    scalar_trial, batched_trial = (
        jitaikit.simulate(testbed=BELIEFS, algorithm=algorithm, days=10)
        for algorithm in (ScalarAlgorithm, BatchedAlgorithm)
    )
    pd.testing.assert_frame_equal(scalar_trial.log, batched_trial.log)

    rows = scalar_trial.log[scalar_trial.log["participant"] == "3"]
    person = jitaikit.Person(ScalarAlgorithm, study=scalar_trial.study, participant="3")
    for row in rows.itertuples():
        person.observe(home=row.home)
        decision = person.decide()
        assert ARMS[decision.action] == row.action
        assert_allclose(
            decision.probability, [row.probability_0, row.probability_1, row.probability_2]
        )
        person.record(walked=row.walked)
        if row.slot == 2:
            person.end_day()
    assert rows["probability_2"].iloc[-1] > 0.5


def test_init_matches_numbered_probability_columns_to_arm_labels(tmp_path):
    trial = simulate_trial("beta-bernoulli")
    draft = jitaikit.init(trial.log).text.replace('# column = "COLUMN"', 'column = "walked"')
    assert '["none", "call", "tip"]' in draft
    (draft_path := tmp_path / "study.toml").write_text(draft)
    actual, expected = (
        jitaikit.effects(trial.log, study).effects for study in (draft_path, trial.study)
    )
    assert_allclose(actual["estimate"], expected["estimate"][::-1])


def test_effects_needs_no_id_column_with_one_row_per_participant():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"arm": rng.choice(ARMS, 300), "score": rng.normal(size=300)})
    columns = {"action": "arm", "action_labels": ARMS, "probability": [1 / 3] * 3}
    study = {"slots": 1, "columns": columns, "outcome": {"column": "score"}}
    groups, actual = log.groupby("arm")["score"], jitaikit.effects(log, study).effects
    assert_allclose(actual["estimate"], (groups.mean() - groups.mean()["none"])[ARMS[1:]])
    variances = groups.var() / (groups.size() - 1)
    assert_allclose(actual["se"] ** 2, (variances + variances["none"])[ARMS[1:]])
    with pytest.raises(jitaikit.InputError, match=r"'user_id'.*`participant`"):
        jitaikit.effects(log.assign(user_id=np.arange(300) // 10), study)


def test_effects_rejects_invalid_arm_probabilities():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"arm": rng.choice(ARMS, 800), "y": rng.normal(size=800), "p": 1 / 3})
    log.loc[:399, ["arm", "p"]] = [[arm, 0.5] for arm in rng.choice(ARMS[:2], 400)]
    for rows, columns, error_pattern in (
        (log, {"probability": "p", "probability_of": "action taken"}, "call less often"),
        (log, {"probability": ["p_none", "p_call", "p_tip"]}, "order of `action_labels`"),
        (log[:400].assign(q=0), {"probability": ["p", "p", "q"]}, r"'call'.*probability 0"),
    ):
        columns |= {"action": "arm", "action_labels": ARMS}
        with pytest.raises(jitaikit.InputError, match=error_pattern):
            jitaikit.effects(rows, {"columns": columns, "outcome": {"column": "y"}})

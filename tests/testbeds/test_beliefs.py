import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jitaikit

BELIEFS = {
    "participants": 300,
    "slots": 2,
    "availability": [0.9, 0.6],
    "features": {
        "home": {"base_rate": [0.7, 0.3]},
        "mood": {"mean": 3, "range": [1, 5], "seen": "morning"},
        "age": {"mean": 50, "sd": 10, "seen": "once"},
    },
    "outcome": {"mean": [10, 14], "sd": 2, "between_sd": 3, "depends_on": {"mood": 1}},
    "effects": {"treat": {"mean": 1.5, "between_sd": 1, "moderators": {"home": 2}}},
}


def test_simulated_moments_match_beliefs():
    log = jitaikit.simulate(testbed=BELIEFS, algorithm="random", days=200).log
    by_slot, untreated = log.groupby("slot"), log[log["action"] == 0]
    assert_allclose(by_slot[["available", "home"]].mean(), [[0.9, 0.7], [0.6, 0.3]], atol=0.01)
    assert set(log["mood"]) == {1, 2, 3, 4, 5} and log["mood"].mean() == pytest.approx(3, abs=0.02)
    ages = log.groupby("participant")["age"]
    assert (ages.nunique() == 1).all() and ages.first().std() == pytest.approx(10, abs=0.1)
    assert_allclose(untreated.groupby("slot")["outcome"].mean(), [10, 14], atol=0.1)
    assert untreated.groupby("participant")["outcome"].mean().std() == pytest.approx(3, abs=0.1)

    def estimate_effects(group_columns):
        means = (
            log[log["available"] == 1]
            .groupby([*group_columns, "action"])["outcome"]
            .mean()
            .unstack()
        )
        return means[1] - means[0]

    assert_allclose(estimate_effects(["slot"]), 1.5, atol=0.12)
    assert_allclose(estimate_effects(["slot", "home"]).diff().iloc[1::2], 2, atol=0.25)
    assert estimate_effects(["participant"]).std() == pytest.approx(1.07, abs=0.1)


def test_simulation_applies_recruitment_and_dropout():
    participation = {"recruitment": 50, "dropout": 0.2}
    log = jitaikit.simulate(testbed=BELIEFS, algorithm="random", days=30, **participation).log
    participants = log.groupby("participant").agg(first=("date", "min"), last=("day", "max"))
    entry_weeks = (
        pd.to_datetime(participants["first"]) - pd.Timestamp(participants["first"].min())
    ).dt.days // 7
    assert entry_weeks.value_counts().tolist() == [50] * 6
    assert (participants["last"] > 21).mean() == pytest.approx(0.8**3, abs=0.08)
    gains = jitaikit.compare(
        testbed=BELIEFS, algorithms=["always"], days=30, repeats=6, jobs=1, **participation
    ).gains
    expected_day_count = (0.8 ** (np.arange(30) / 7)).sum()
    assert gains["gain"].item() == pytest.approx(1.5 * (0.9 + 0.6) * expected_day_count, rel=0.05)


def test_tuned_pooled_learner_is_evaluated_at_full_sample_size():
    options = {"testbed": BELIEFS | {"participants": 8}, "days": 15, "repeats": 3, "jobs": 1}
    pooled_settings = {"use": "thompson", "pooled": True, "warm_up_days": 0}
    tuned_gains, untuned_gains = (
        jitaikit.compare(
            {"algorithm": {"it": pooled_settings | overrides}}, algorithms=["it"], **options
        ).participants.set_index("participant")["gain"]
        for overrides in ({"tune": {"ridge": [2, 2 + 1e-9]}}, {})
    )
    assert len(tuned_gains) == 4
    assert_allclose(tuned_gains, untuned_gains[tuned_gains.index])


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        ({"effects": {"call": {}}}, r"\[effects\.call\].*arms"),
        ({"outcome": {"base_rate": 30}}, "`base_rate`.*0 and 1.*30"),
        ({"outcome": {"mean": [1, 2, 3]}}, "outcome.*slot.*got 3"),
        ({"availability": [0.5] * 3}, "`availability`.*2 slots.*got 3"),
        ({"effects": {"treat": {"moderators": {"rain": 1}}}}, "rain"),
    ],
)
def test_load_testbed_rejects_invalid_beliefs(overrides, pattern):
    with pytest.raises(jitaikit.InputError, match=pattern):
        jitaikit.load_testbed(BELIEFS | overrides)


@pytest.mark.parametrize(
    ("outcome", "expected_mean"),
    [
        ({"mean": 2, "sd": 0.5, "between_sd": 1, "depends_on": {"outcome_lag1": 0.8}}, 2),
        ({"base_rate": 0.05, "between_sd": 0.1}, 0.05),
        ({"mean": 1, "between_sd": 1.5, "seen": "night"}, 1),
    ],
)
def test_participant_means_match_beliefs_with_lags_or_near_bound(outcome, expected_mean):
    beliefs = {"participants": 200, "slots": 1, "outcome": outcome}
    log = jitaikit.simulate(testbed=beliefs, algorithm="thompson", days=300).log
    means = log.groupby("participant")["outcome"].mean()
    assert [means.mean(), means.std()] == pytest.approx(
        [expected_mean, outcome["between_sd"]], rel=0.06
    )


@pytest.mark.parametrize(("mean", "between_sd"), [(-0.06, 0.0), (0.0, 0.15)])
def test_mean_effect_is_preserved_near_outcome_bound(mean, between_sd):
    beliefs = {
        "participants": 200,
        "slots": 2,
        "features": {"home": {"base_rate": 0.5}},
        "outcome": {"base_rate": 0.1, "between_sd": 0.1, "depends_on": {"home_lag1": 0.02}},
        "effects": {"treat": {"mean": mean, "between_sd": between_sd}},
    }
    beliefs["features"]["home"]["seen"] = "morning"
    log = jitaikit.simulate(testbed=beliefs, algorithm="random", days=300).log
    assert log.groupby("action")["outcome"].mean().diff()[1] == pytest.approx(mean, abs=0.005)


def test_load_testbed_rejects_effect_outside_outcome_range():
    beliefs = {"slots": 1, "outcome": {"base_rate": 0.9}, "effects": {"treat": {"mean": 0.2}}}
    with pytest.raises(jitaikit.InputError, match=r"mean.* 1\.1\b"):
        jitaikit.load_testbed(beliefs)


def test_clipped_normal_outcome_preserves_mean_and_effect():
    outcome = {"mean": 1, "sd": 2, "range": [0, 10]}
    beliefs = {"slots": 2, "outcome": outcome, "effects": {"treat": {"mean": 0.5}}}
    log = jitaikit.simulate(testbed=beliefs, algorithm="random", days=600).log
    assert_allclose(log.groupby("action")["outcome"].mean(), [1, 1.5], atol=0.05)

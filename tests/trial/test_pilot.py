"""Estimation from a pilot log by `priors`, `fit_testbed` and `trial_size`."""

import numpy as np
import pytest
from support.randomised_trials import COLUMNS, STUDY, simulate_mrt

import jitaikit

GRAPH = "slots = 3\nA [action]\ny [after, reward]\nA -> y"
DAILY_GRAPH = "slots = 3\nA [action]\ny [night, reward]\nA -> y"


def simulate_tapered_trial(effect):
    """Simulate a log in which time is a confounder: probability and outcome both decrease."""
    log = simulate_mrt(40, 30, probability=lambda rows: 0.9 - rows["day"] / 38, effect=effect)
    return log.assign(y=log["y"] - log["day"] / 6)


@pytest.mark.parametrize("effect", [0, 1])
def test_tapered_probability_does_not_bias_priors_or_fitted_effect(effect):
    log = simulate_tapered_trial(effect)
    baseline, advantage = jitaikit.priors(log, STUDY).table["mean"]
    untreated_mean = (log["y"] - effect * log["action"])[log["available"] == 1].mean()
    assert [baseline, advantage] == pytest.approx([untreated_mean, effect], abs=0.15)
    total_effect = jitaikit.fit_testbed(log, STUDY, GRAPH).fit.total_effect
    assert total_effect.low < 3 * 0.8 * effect < total_effect.high < total_effect.low + 0.8


def test_tapered_probability_does_not_bias_daily_outcome_or_other_learners():
    log = simulate_tapered_trial(0)
    daily_log = log.assign(y=log.groupby(["participant", "day"])["y"].transform("sum"))
    study = {**STUDY, "outcome": {"column": "y", "seen": "night"}}
    total_effect = jitaikit.fit_testbed(daily_log, study, DAILY_GRAPH).fit.total_effect
    assert total_effect.low < 0 < total_effect.high
    for algorithm, effect_label in ("graph", "y A"), ("brlsvi", "advantage"):
        table = jitaikit.priors(log, STUDY, graph=GRAPH, algorithm=algorithm).table
        effects = table[[effect_label in f"{row.part} {row.term}" for row in table.itertuples()]]
        assert len(effects) and effects["mean"].abs().max() < 0.25


def test_priors_do_not_mistake_main_effect_for_moderation():
    log = simulate_mrt(40, probability=0.5, effect=0)
    study = {**STUDY, "audit": {"baseline": ["intercept"], "advantage": ["intercept", "stress"]}}
    assert abs(jitaikit.priors(log, study).table["mean"].iloc[-1]) < 0.15


def test_fitted_testbed_preserves_slot_availability_and_total_effect(tmp_path):
    log = simulate_mrt(30, 40, probability=0.5, effect=lambda rows: 20.0 * (rows["slot"] == 1))
    unavailable_mask = (log["slot"] == 1) & (log["day"] % 4 > 0)
    log.loc[unavailable_mask, "y"] -= (log["action"] * log["tau"])[unavailable_mask]
    log.loc[unavailable_mask, ["available", "action"]] = 0
    fitted = jitaikit.fit_testbed(log, STUDY, GRAPH)
    fitted.save(tmp_path / "testbed")
    availability_by_slot = jitaikit.load_testbed(tmp_path / "testbed").availability.mean(axis=1)
    assert availability_by_slot == pytest.approx([0.2, 0.8, 0.8], abs=0.03)
    comparison = jitaikit.compare(
        testbed=tmp_path / "testbed", algorithms=["always"], days=40, jobs=1
    )
    daily_gain = comparison.gains["gain"].item() / 40
    assert daily_gain == pytest.approx(4, abs=0.4)
    assert fitted.fit.total_effect.estimate == pytest.approx(daily_gain, rel=0.03)


@pytest.mark.parametrize(("attribute", "base_rate"), [("", 0.5), (", base_rate=0.2", 0.2)])
def test_autoregressive_binary_outcome_preserves_base_rate_and_effect(attribute, base_rate):
    graph_text = f"slots = 1\nA [action]\nY [night, reward, binary{attribute}]\nA -> Y [beta=0.1]\n"
    testbed = jitaikit.synthetic_testbed(
        jitaikit.parse_graph(graph_text + "Y_lag1 -> Y [beta=0.5]"), 200
    )
    never_mean, always_mean = (
        jitaikit.simulate(testbed=testbed, algorithm=name, days=100).log["Y"].mean()
        for name in ("never", "always")
    )
    assert [never_mean, always_mean - never_mean] == pytest.approx([base_rate, 0.21], abs=0.03)


@pytest.mark.parametrize(
    "attributes", ["base_rate=0.2", "binary, base_rate=1", "count, base_rate=x"]
)
def test_parse_graph_rejects_invalid_base_rate(attributes):
    with pytest.raises(jitaikit.InputError, match=r"line 3: Y .*base_rate"):
        jitaikit.parse_graph(f"slots = 1\nA [action]\nY [night, reward, {attributes}]\nA -> Y")


def test_priors_reset_pilot_columns_and_mark_floored_spreads():
    columns = {**COLUMNS, "probability": 0.5, "exclude": ["duplicate"]}
    log = simulate_mrt(probability=0.5)
    log["y"] += 3 * (log["participant"] % 2)
    result = jitaikit.priors(log, {**STUDY, "columns": columns})
    assert (result.study.columns.probability, result.study.columns.exclude) == ("probability", ())
    assert list(result.table["spread"]) == ["estimated", "floor"]
    assert "floor" in result.text() and "no estimate: advantage intercept." in result.summary()


COMMANDS = {
    "priors": jitaikit.priors,
    "fit": lambda log, study: jitaikit.fit_testbed(log, study, GRAPH),
    "size": lambda log, study: jitaikit.trial_size(log, study, effect=1),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_reject_uninformative_pilot(command):
    log = simulate_mrt(100, probability=0.5)
    single_decision_log = log[(log["day"] == 1) & (log["slot"] == 1)].assign(available=1)
    for invalid_log, pattern in (
        (log.assign(y=0), "always 0"),
        (single_decision_log, "repeated|too few|usable values"),
    ):
        with pytest.raises(jitaikit.InputError, match=pattern):
            COMMANDS[command](invalid_log, STUDY)


@pytest.mark.parametrize("command", ["priors", "fit"])
def test_commands_reject_actions_inconsistent_with_probabilities(command):
    log = simulate_mrt(probability=0.5)
    with pytest.raises(jitaikit.InputError, match=r"actions .*logged probabilities"):
        COMMANDS[command](log.assign(action=np.where(log["stress"] < 0, 0, log["action"])), STUDY)

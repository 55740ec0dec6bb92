"""Learners use no future data: neither delayed rewards nor participants who enrol later."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import pilot_project

import jitaikit

LOG = pilot_project.simulate_pilot(participant_count=3, day_count=30)
COLUMNS = {name: name for name in LOG.columns[:6]}
CUSTOM_NAMESPACE = {}
exec(pilot_project.ALGORITHM_SOURCE, CUSTOM_NAMESPACE)
LEARNERS = ["brlsvi", "brlsvi-shared", "srlsvi", "rlsvi", "thompson", "graph", "Plain", "Batched"]
NIGHT_REWARD_GRAPH = """slots = 2
craving [before]
prompt [action]
steps [after]
tired [night, reward]
{craving prompt tired_lag1} -> steps
{prompt steps tired_lag1} -> tired
"""


def replay_advantages(
    name, log, graph=pilot_project.GRAPH, columns=None, settings=None, **sections
):
    study = {"graph": graph, "columns": COLUMNS | (columns or {}), **sections}
    if name not in CUSTOM_NAMESPACE:
        study["algorithm"] = {"name": name, **(settings or {})}
    result = jitaikit.replay(
        log, study | {"audit": {"algorithm_seed": 0}}, algorithm=CUSTOM_NAMESPACE.get(name)
    )
    return result.decisions.set_index(["day", "slot", "participant"])["advantage"].sort_index()


def replay_with_delays(name, log, graph=pilot_project.GRAPH):
    """Return the advantages when column `late` gives the reward delays in days."""
    sections = {"outcome": {"column": "tired"}} if graph is NIGHT_REWARD_GRAPH else {}
    return replay_advantages(name, log, graph, {"reward_arrives": "late"}, **sections)


@pytest.mark.parametrize(
    ("graph", "reward"),
    [(pilot_project.GRAPH, "steps"), (NIGHT_REWARD_GRAPH, "tired")],
    ids=["slots", "nights"],
)
@pytest.mark.parametrize("name", LEARNERS)
def test_delayed_reward_affects_advantages_only_after_arrival(name, graph, reward):
    log = LOG.assign(
        late=np.where(
            LOG["day"] == 12, 5, (LOG["day"] + LOG["participant"].str[1].astype(int)) % 3
        ),
        available=1,
    )
    baseline, perturbed = (
        replay_with_delays(
            name, log.assign(**{reward: log[reward] + offset * (log["day"] == 12)}), graph
        )
        for offset in (0, 500)
    )
    assert_allclose(perturbed.loc[:17], baseline.loc[:17], atol=1e-12)
    assert np.nanmax(np.abs(perturbed.loc[18] - baseline.loc[18])) > 1e-4


@pytest.mark.parametrize("name", LEARNERS)
def test_reward_delayed_past_trial_end_equals_missing_reward(name):
    missing_mask = np.arange(len(LOG)) % 7 == 0
    expected = replay_advantages(name, LOG.assign(steps=LOG["steps"].mask(missing_mask)))
    actual = replay_with_delays(name, LOG.assign(late=100 * missing_mask))
    assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("name", ["brlsvi", "srlsvi", "thompson", "Plain"])
def test_advantages_are_invariant_to_delays_within_update_interval(name):
    log = LOG.assign(late=(5 - LOG["day"]) % 5 * (LOG["slot"] == 1))
    expected, actual = (
        replay_advantages(name, log, columns=columns, updates={"every": 5})
        for columns in ({}, {"reward_arrives": "late"})
    )
    assert_allclose(actual, expected, atol=1e-7)


def test_delayed_rewards_require_follows_schedule():
    algorithm = type("Unscheduled", (CUSTOM_NAMESPACE["Batched"],), {"follows_schedule": False})
    study = {"graph": pilot_project.GRAPH, "columns": COLUMNS | {"reward_arrives": "late"}}
    with pytest.raises(jitaikit.InputError, match=r"arrive late.*`follows_schedule"):
        jitaikit.replay(LOG.assign(late=1), study, algorithm=algorithm)


@pytest.mark.parametrize("early_count", [1, 2])
@pytest.mark.parametrize(
    ("name", "settings"),
    [("graph", {}), ("graph", {"daily_cap": 1}), ("thompson", {"pooled": True})],
)
def test_later_participants_affect_advantages_only_after_enrolment(name, settings, early_count):
    early_mask = LOG["participant"].isin([f"p{index}" for index in range(1, early_count + 1)])
    log = LOG.assign(date=LOG["day"] + 20 * ~early_mask)
    subset, full = (
        replay_advantages(name, rows, columns={"date": "date"}, settings=settings)
        for rows in (log[early_mask], log)
    )
    assert_allclose(full[subset.index].loc[:21], subset.loc[:21], rtol=1e-7, atol=1e-9)
    assert not np.allclose(full[subset.index].loc[25:], subset.loc[25:])


@pytest.mark.parametrize("name", ["brlsvi", "srlsvi", "thompson", "graph"])
def test_advantages_are_invariant_to_log_truncation(name):
    actual = replay_advantages(name, LOG).loc[:15]
    expected = replay_advantages(name, LOG.query("day <= 15"))
    assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("name", ["brlsvi", "srlsvi", "thompson", "graph"])
def test_learners_subtract_costs_from_reward(name):
    actual = replay_advantages(name, LOG, outcome={"column": "steps", "costs": [{"amount": 70}]})
    if name == "graph":
        expected = replay_advantages(name, LOG) - 70
    else:
        expected = replay_advantages(name, LOG.assign(steps=LOG["steps"] - 70 * LOG["action"]))
    assert_allclose(actual, expected, atol=1e-9)


def test_replay_rejects_costs_on_non_reward_variable():
    outcome = {"column": "steps", "costs": [{"amount": 1}]}
    with pytest.raises(jitaikit.InputError, match=r"costs.*steps.*tired"):
        replay_advantages("brlsvi", LOG, NIGHT_REWARD_GRAPH, outcome=outcome)


def test_study_file_cannot_execute_code(tmp_path):
    (tmp_path / "custom.py").write_text("raise SystemExit")
    study = {"graph": pilot_project.GRAPH, "algorithm": {"name": f"{tmp_path}/custom.py:Custom"}}
    with pytest.raises(jitaikit.InputError, match=r"--algorithm .*custom\.py:Custom"):
        jitaikit.replay(LOG, study)

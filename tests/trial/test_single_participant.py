import datetime
import tomllib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import pilot_project
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit import InputError, Person

STATE = {"warmth": 0.5, "home": 1, "weekend": 0}


def test_person_matches_independent_simulation():
    rows = simulate_trial(participant_count=1, update_interval=3, reward_delay=2)
    person = Person(make_study(updates={"every": 3, "delay": 2}))
    assert_allclose(
        pilot_project.replay_participant(person, rows, STATE, ["steps"]),
        rows["probability"],
        atol=1e-9,
    )


def test_rejected_call_leaves_state_unchanged():
    rows, person = simulate_trial(participant_count=1, day_count=6), Person(make_study())
    for row in rows.to_dict("records"):
        state = {name: row[name] for name in STATE}
        with pytest.raises(InputError, match=r"`decide`.*`observe`"):
            person.decide()
        for invalid_state, pattern in (
            ({"warmth": 1, "home": 1}, "needs weekend"),
            ({**state, "home": "yes"}, "home.*'yes'"),
            ({**state, "warmth": np.inf}, "warmth.*inf"),
        ):
            with pytest.raises(InputError, match=pattern):
                person.observe(**invalid_state)
        person.observe(**STATE)
        person.observe(available=bool(row["available"]), **state)
        assert person.decide().probability == pytest.approx(row["probability"])
        with pytest.raises(InputError, match="needs steps"):
            person.record(action=row["action"])
        person.record(action=row["action"], steps=row["steps"])
        if row["slot"] == 3:
            person.end_day()


def test_day_can_be_repeated_after_custom_update_fails():
    namespace = {}
    exec(pilot_project.ALGORITHM_SOURCE, namespace)
    person = Person(namespace["Batched"], slots=1)
    person.observe()
    with pytest.raises(InputError, match="craving"):
        person.decide()
    for outcome in {}, {"reward": 300}:
        person.observe(craving=5)
        person.decide()
        person.record(action=1, **outcome)
        if not outcome:
            with pytest.raises(InputError, match="reward"):
                person.end_day()
    person.end_day()
    person.observe(craving=5)
    assert person.decide().advantage == pytest.approx(0.02 * 0.5 * 100 / 10)


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({}, 0.5),
        ({"fallback_probability": 0.25}, 0.25),
        (
            {
                "algorithm": {
                    "warm_up": {},
                    "allocation": {"kind": "clipped", "low": 0.1, "high": 0.3},
                }
            },
            0.3,
        ),
    ],
)
def test_missing_feature_uses_fallback_probability(sections, expected):
    person = Person(make_study(**{"algorithm": {"warm_up": {}}, **sections}))
    person.observe(**{**STATE, "home": None})
    choice = person.decide()
    assert choice.probability == expected and np.isnan(choice.advantage)


def test_unavailable_participant_is_never_treated():
    person, actions = Person(make_study(algorithm={"warm_up": {"days": 1, "probability": 1.0}})), []
    for available in True, False, True:
        person.observe(available=available, **STATE)
        actions.append(person.decide().action)
        if not available:
            with pytest.raises(InputError, match=r"unavailable.*`action`.*1"):
                person.record(action=1, steps=None)
        person.record(steps=None)
    assert actions == [1, 0, 1]


@pytest.mark.parametrize(
    "make_algorithm",
    [
        lambda: make_study(algorithm={"pooled": True}),
        lambda: make_study(updates={"wait_for_participants": 2}),
        lambda: jitaikit.algorithm("thompson", "heartsteps", pooled=True),
    ],
)
def test_person_rejects_multi_participant_algorithm(make_algorithm):
    with pytest.raises(InputError, match=r"Person.*pooled.*`wait_for_participants`"):
        Person(make_algorithm())


def test_weekday_updates_require_and_follow_start_date():
    weekly_study = make_study(updates={"weekday": "Thursday"})
    with pytest.raises(InputError, match="`start`"):
        Person(weekly_study)
    rows = simulate_trial(participant_count=1, update_interval=7)
    person = Person(weekly_study, start=datetime.date(2026, 1, 1))
    assert_allclose(
        pilot_project.replay_participant(person, rows, STATE, ["steps"]),
        rows["probability"],
        atol=1e-9,
    )


def test_observe_parses_values_like_log_cells():
    study = tomllib.loads(pilot_project.DEPLOYMENT_TOML)
    study["features"]["urge"] = {"column": "place", "equals": ["home", "work"]}
    study["algorithm"]["advantage"] = {"urge": {"mean": 1, "sd": 2}}
    forecasts = []
    for values in {"Place": "HOME"}, {"place": "gym"}, {"place": "work"}:
        person = Person(study)
        person.observe(**values)
        forecasts.append(person.decide().advantage)
    assert forecasts == pytest.approx([0.5, 0, 0.5])


@pytest.mark.parametrize("name", ["brlsvi", "srlsvi"])
def test_rlsvi_probabilities_are_invariant_to_days_limit(name):
    rows = pilot_project.simulate_pilot(participant_count=1, day_count=300)
    algorithm = jitaikit.algorithm(name, pilot_project.GRAPH, clip=(0.1, 0.9))
    bounded_probabilities, unbounded_probabilities = (
        pilot_project.replay_participant(
            Person(algorithm, days=days),
            rows[: 2 * 258 if days else None],
            ["craving"],
            ["steps"],
            ["tired"],
        )
        for days in (258, None)
    )
    assert unbounded_probabilities[: len(bounded_probabilities)] == bounded_probabilities
    study = {
        "graph": pilot_project.GRAPH,
        "algorithm": {"name": name, "clip": [0.1, 0.9]},
        "audit": {"algorithm_seed": 0},
    }
    assert_allclose(
        jitaikit.replay(rows.assign(participant="1"), study).decisions["probability"],
        unbounded_probabilities,
    )


def test_person_rejects_zero_days():
    with pytest.raises(jitaikit.InputError, match=r"days.* 0"):
        jitaikit.Person("random", slots=1, days=0)

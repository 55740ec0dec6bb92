"""A null environment must simulate the variables that the algorithm reads, under any alias."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from support import pilot_project
from support.small_trials import make_study, simulate_trial

import jitaikit
from jitaikit.analysis.audit.null_models.environments import NullEnvironmentFactory
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.study.study import read_study
from jitaikit.trial.loader import read_trial
from jitaikit.trial.replay import replay_trial

LOG = simulate_trial(participant_count=8, day_count=25, home_effect=1.5)
MEDIATOR_GRAPH = """slots = 2
C [before, binary]; A [action]; M [after]; R [night, reward]
{C A} -> M [beta=0.6]; M -> R [beta=0.5]; A_lag1 -> R [beta=-0.1]
"""
MEDIATOR_TESTBED = jitaikit.synthetic_testbed(jitaikit.parse_graph(MEDIATOR_GRAPH), 12)


def simulate_null_rerun(log, study, question="overall", **options):
    """Return the observed log and one re-run under the null hypothesis of `question`."""
    trial = read_trial(log, read_study(study).merge_settings(audit={"questions": [question]}))
    environment = NullEnvironmentFactory(
        trial, replay_trial(trial), AuditOptions(**options)
    ).build_for_question(*trial.study.build_questions())
    return trial.log, environment.simulate_logs(range(1), ["again"])[0]


@pytest.mark.parametrize(
    ("alias", "features"),
    [
        ("Home", {}),
        ("HOME", {"home": {"column": "home", "if_missing": 0}}),
        ("here", {"here": {"column": "Home"}}),
    ],
)
def test_question_alias_gives_same_p_value(alias, features):
    expected, actual = (
        jitaikit.audit(LOG, make_study(features=features), questions=[name], resamples=39, jobs=1)
        for name in ("home", alias)
    )
    assert actual.trial["p_value"].iloc[-1] == expected.trial["p_value"].iloc[-1] == 1 / 40
    assert "removes nothing" not in actual.summary()


def test_sharp_null_recomputes_lagged_actions():
    trial = jitaikit.simulate(testbed=MEDIATOR_TESTBED, algorithm="graph", days=8)
    observed, rerun = simulate_null_rerun(trial.log, trial.study, null_fit="sharp")
    assert (rerun.action != observed.action).any()
    assert_array_equal(rerun.values["A[2]_lag1"][1:, 0], rerun.action[:-1, 1])
    assert_array_equal(rerun.values["R"], observed.values["R"])


def test_rerun_recomputes_lag_named_after_action_column():
    log = LOG.rename(columns={"action": "sent"})
    log["sent_lag1"] = log.groupby(["id", "slot"])["sent"].shift(fill_value=0)
    baseline = {"intercept": {"sd": 1}, "sent_lag1": {"sd": 1}}
    _, rerun = simulate_null_rerun(
        log, make_study(columns={"action": "sent"}, algorithm={"baseline": baseline})
    )
    is_present = rerun.present[1:]
    assert_array_equal(rerun.values["action_lag1"][1:][is_present], rerun.action[:-1][is_present])


def test_feature_null_preserves_other_mediated_effects():
    trial = jitaikit.simulate(
        testbed=MEDIATOR_TESTBED, algorithm="graph", settings={"clip": [0.4, 0.6]}, days=300
    )
    observed, rerun = simulate_null_rerun(trial.log, trial.study, "C")
    action_change = rerun.action - observed.action
    mediator_change, reward_change = (rerun.values[name] - observed.values[name] for name in "MR")
    assert not mediator_change[action_change == 0].round(9).any()
    assert (mediator_change * action_change)[action_change != 0].mean() == pytest.approx(
        0.6, abs=0.12
    )
    slope = np.polyfit(mediator_change.sum(axis=1).ravel(), reward_change[:, 0].ravel(), 1)[0]
    assert slope == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("algorithm", "outcome"), [("thompson", "M"), ("graph", "M"), ("graph", "R"), ("brlsvi", "R")]
)
def test_audit_has_power_for_catalogue_algorithm_with_declared_outcome(algorithm, outcome):
    trial = jitaikit.simulate(testbed=MEDIATOR_TESTBED, algorithm=algorithm, days=20)
    study = trial.study | {"outcome": {"column": outcome}}
    result = jitaikit.calibrate(trial.log, study, effects=[50], trials=10, resamples=19, jobs=1)
    type_1_error, power = result.rates["rate"]
    assert type_1_error <= 0.2 and power == 1
    assert ("adds to M" in result.summary()) == (algorithm != "thompson")


def simulate_daily_outcome_trial(participant_count=30, day_count=40):
    """Simulate three slots a day. A treatment adds 2 to `total`, logged on the day's last row."""
    rng, shape = np.random.default_rng(0), (participant_count, day_count, 3)
    action, total = rng.integers(2, size=shape), np.full(shape, np.nan)
    total[..., -1] = 20 + 2 * action.sum(axis=2) + rng.normal(size=shape[:2])
    participant_index, day, slot = np.indices(shape)
    columns = {
        "participant": participant_index,
        "day": day + 1,
        "slot": slot + 1,
        "action": action,
        "total": total,
    }
    return pd.DataFrame({name: array.ravel() for name, array in columns.items()}).assign(
        available=1, probability=0.5
    )


DAILY_STUDY = {"slots": 3, "outcome": {"column": "total", "seen": "night"}}


def broadcast_daily_total(log):
    return log.assign(total=log.groupby(["participant", "day"])["total"].transform("max"))


def test_daily_outcome_applies_to_all_slots_from_any_row():
    log = simulate_daily_outcome_trial()
    # The last slot is never treated, so the effect is estimable only from the other slots.
    log.loc[log["slot"] == 3, ["available", "action"]] = 0
    last_row_priors, all_rows_priors = (
        jitaikit.priors(table, DAILY_STUDY) for table in (log, broadcast_daily_total(log))
    )
    assert_frame_equal(last_row_priors.table, all_rows_priors.table)
    assert last_row_priors.table["mean"].iloc[-1] == pytest.approx(2, abs=0.15)
    result = jitaikit.audit(log, last_row_priors.study, as_intended=True, resamples=19, jobs=1)
    draws = result.record.questions["overall"]
    assert draws.observed.mean_forecast.mean() > draws.null.mean_forecast.mean(axis=0).max()
    assert result.trial["p_value"].isna().all() and "nothing adapted" in result.summary()


def test_daily_outcome_null_sums_effects_over_slots():
    log = simulate_daily_outcome_trial().assign(x=np.tile([0, 1, 1, 0], 900))
    terms = {"intercept": {"sd": 9}, "x": {"sd": 1}}
    observed, rerun = simulate_null_rerun(
        log,
        DAILY_STUDY | {"algorithm": {"noise_sd": 1, "baseline": terms, "advantage": terms}},
        "x",
    )
    action_change = (rerun.action - observed.action).sum(axis=1)
    outcome_change = rerun.values["outcome"][:, 0] - observed.values["outcome"][:, -1]
    assert_allclose(outcome_change[action_change == 0], 0, atol=1e-9)
    assert np.polyfit(action_change.ravel(), outcome_change.ravel(), 1)[0] == pytest.approx(
        2, abs=0.1
    )


@pytest.mark.parametrize(
    "transform", [lambda log: log, broadcast_daily_total], ids=["last row", "all rows"]
)
def test_daily_outcome_requires_explicit_timing(transform):
    log = transform(simulate_daily_outcome_trial(participant_count=3))
    with pytest.raises(jitaikit.InputError, match='seen = "night"'):
        jitaikit.priors(log, {"slots": 3, "outcome": {"column": "total"}})
    priors = jitaikit.priors(log, {"slots": 3, "outcome": {"column": "total", "seen": "after"}})
    assert len(priors.table) == 2


def test_daily_outcome_rejects_conflicting_values_within_day():
    with pytest.raises(jitaikit.InputError, match=r"outcome.*participant p0.*day 1\b"):
        jitaikit.priors(
            pilot_project.simulate_pilot(),
            {"slots": 2, "outcome": {"column": "steps", "seen": "night"}},
        )


@pytest.mark.parametrize(
    "transform",
    [lambda y: 1.0 * (y > 2), lambda y: np.floor(np.exp(y)), lambda y: y.round().clip(1, 4)],
    ids=["binary", "count", "bounded"],
)
def test_null_environment_preserves_outcome_support_and_mean(transform):
    observed, rerun = simulate_null_rerun(
        LOG.assign(steps=transform(LOG["steps"])), make_study(), "weekend"
    )
    logged, simulated = (
        log.values["outcome"][~np.isnan(log.values["outcome"])] for log in (observed, rerun)
    )
    assert (simulated == simulated.round()).all() and (logged != simulated).any()
    assert logged.min() <= simulated.min() and (simulated.max() <= logged.max() or logged.max() > 4)
    assert simulated.mean() == pytest.approx(logged.mean(), rel=0.1)

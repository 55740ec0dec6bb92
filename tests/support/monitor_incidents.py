"""Synthetic trials for the monitor: healthy ones, and ones with incidents from real trials.

Each incident begins on day 15, and the log ends two days later.
"""

import numpy as np
import pandas as pd
from support.misspecified_trials import (
    HETEROGENEOUS_EFFECTS,
    HOMOGENEOUS_EFFECTS,
    MisspecifiedScenario,
    simulate_trial_arrays,
)

import jitaikit

START_DATE, INCIDENT_DAY = pd.Timestamp("2027-01-01"), 15
HEALTHY_SCENARIOS = [
    MisspecifiedScenario(effects=HOMOGENEOUS_EFFECTS),
    MisspecifiedScenario(outcome="binary", effects=HETEROGENEOUS_EFFECTS),
    MisspecifiedScenario(6, outcome="rare"),
    MisspecifiedScenario(60, pooled=True, effects=HOMOGENEOUS_EFFECTS),
    MisspecifiedScenario(outcome="count", trend=2, autocorrelation=0.7),
    MisspecifiedScenario(clip=0, effects={"intercept": (1, 0.5)}),
    MisspecifiedScenario(has_dosage=True, has_action_centring=True),
    MisspecifiedScenario(200, 20, outcome="bounded"),
]


def _simulate_trial(scenario: MisspecifiedScenario, rng, enrolment_days=0):
    """Return a dated log and its study, with entry staggered over `enrolment_days` days."""
    arrays = simulate_trial_arrays(scenario, 1, rng)
    day, slot, _, participant_index = np.indices(arrays["x"].shape).reshape(4, -1)
    columns = "x", "z", "available", "action", "probability", "outcome"
    log = pd.DataFrame({"participant": participant_index, "day": day + 1, "slot": slot + 1})
    log = log.assign(**{name: 1.0 * arrays[name].ravel() for name in columns})
    entry_offset = participant_index * enrolment_days // scenario.participant_count
    log["date"] = START_DATE + pd.to_timedelta(day + entry_offset, "D")
    study = scenario.build_study()
    study["columns"]["date"] = "date"
    return log, study


def simulate_healthy_trial(seed, scenario: MisspecifiedScenario | None = None):
    """Return a log and its study. Unless pooled, entry spans 21 days and there is dropout."""
    rng = np.random.default_rng(seed)
    scenario = scenario or HEALTHY_SCENARIOS[seed % len(HEALTHY_SCENARIOS)]
    log, study = _simulate_trial(scenario, rng, enrolment_days=0 if scenario.pooled else 21)
    last_days = rng.geometric(1e-9 if scenario.pooled else 0.01, scenario.participant_count)
    return log[log["day"] <= last_days[log["participant"]]], study


def _make_overwrite(participant=None, **column_values):
    """Make an incident that overwrites columns from `INCIDENT_DAY`, for one participant or all."""

    def inject_incident(log, study):
        participant_mask = participant is None or log["participant"] == participant
        row_mask = (log["day"] >= INCIDENT_DAY) & participant_mask
        for column, value in column_values.items():
            log.loc[row_mask, column] = value
        return log

    return inject_incident


def _make_declared_incident(column, get_default, value):
    """Make an incident that declares `column` and sets it to `value` from `INCIDENT_DAY`."""

    def inject_incident(log, study):
        study["columns"][column] = column
        return _make_overwrite(**{column: value})(log.assign(**{column: get_default(log)}), study)

    return inject_incident


def _stop_updates(log, study):
    frozen_study = {**study, "columns": {**study["columns"], "learned_from": "early"}}
    flagged_log = log.assign(early=log["day"] < INCIDENT_DAY - 1)
    decisions = jitaikit.replay(flagged_log, frozen_study).decisions
    log = log.sort_values(["participant", "day", "slot"])
    return log.assign(probability=decisions["probability"].to_numpy())


def _duplicate_decision(log, study):
    rows = log.query(f"day == {INCIDENT_DAY} and participant == 3 and slot == 2")
    return pd.concat([log, rows.assign(available=0, action=0), rows.assign(available=1)])


def _randomise_during_baseline(log, study):
    study["monitor"] = {"baseline_days": 7}
    new_rows = log.query("participant == 3 and day < 4").assign(participant=99)
    new_rows["date"] += pd.Timedelta(days=INCIDENT_DAY - 1)
    log.loc[log["day"] <= 7, ["available", "action"]] = 0
    return pd.concat([log, new_rows])


def _add_unavailable_participant(log, study):
    new_rows = log.query("participant == 3 and day < 4")
    dates = new_rows["date"] + pd.Timedelta(days=INCIDENT_DAY - 1)
    return pd.concat([log, new_rows.assign(participant=99, available=0, action=0, date=dates)])


def _exceed_message_limit(log, study):
    study["monitor"] = {"most_messages_a_week": 18}
    row_mask = (log["day"] >= INCIDENT_DAY - 6) & (log["participant"] == 3)
    log.loc[row_mask, ["available", "action"]] = 1
    return log


# Name -> (function from (log, study) to the faulty log, checks that may detect the incident).
INCIDENTS = {
    "a slot requested again and again": (_duplicate_decision, {"duplicate"}),
    "updates stop": (_stop_updates, {"stale policy"}),
    "the policy's version sticks": (
        _make_declared_incident("policy", lambda log: log["day"], INCIDENT_DAY - 1),
        {"stale policy"},
    ),
    "a field goes missing": (_make_overwrite(x=np.nan), {"dead feed"}),
    "one person's field goes missing": (_make_overwrite(3, x=np.nan), {"dead feed"}),
    "outcomes stop": (_make_overwrite(outcome=np.nan), {"dead feed"}),
    "one slot's outcomes stop": (
        lambda log, _: log.assign(
            outcome=log["outcome"].mask(log.eval(f"day >= {INCIDENT_DAY} and slot == 2"))
        ),
        {"dead feed"},
    ),
    "outcomes are all zero": (_make_overwrite(outcome=0), {"constant feed"}),
    "a feature sticks": (_make_overwrite(z=1), {"constant feed"}),
    "availability is null": (_make_overwrite(3, available=np.nan), {"missing availability"}),
    "the study day sticks": (_make_overwrite(3, day=INCIDENT_DAY - 1), {"duplicate", "wrong date"}),
    "randomised in the baseline": (_randomise_during_baseline, {"randomised too early"}),
    "never started": (_add_unavailable_participant, {"not randomised"}),
    "one person is no longer available": (
        _make_overwrite(3, available=0, action=0),
        {"not randomised"},
    ),
    "one person's rows stop": (
        lambda log, _: log.query(f"participant != 3 or day < {INCIDENT_DAY}"),
        {"not randomised"},
    ),
    "available with probability 0": (_make_overwrite(probability=0, action=0), {"not randomised"}),
    "days not learned from": (
        _make_declared_incident("learned_from", lambda _: 1, 0),
        {"not learned from"},
    ),
    "a crash, covered by a schedule": (
        _make_declared_incident("fallback", lambda _: 0, 1),
        {"fallback"},
    ),
    "the same, undeclared": (_make_overwrite(probability=0.5), {"departure"}),
    "a day without the database": (
        lambda log, _: log[log["day"] != INCIDENT_DAY],
        {"not randomised"},
    ),
    "a window is lost": (
        lambda log, _: log.query(f"day < {INCIDENT_DAY} or slot != 2"),
        {"missing slot"},
    ),
    "nothing is sent": (_make_overwrite(action=0), {"actions do not follow probabilities"}),
    "an action that does not exist": (_make_overwrite(3, action=2), {"other action"}),
    "too many messages": (_exceed_message_limit, {"too many messages"}),
}


def simulate_incident_trial(incident_name, seed):
    """Return a log that contains the named incident, and its study."""
    scenario = MisspecifiedScenario(day_count=INCIDENT_DAY + 2, effects=HOMOGENEOUS_EFFECTS)
    log, study = _simulate_trial(scenario, np.random.default_rng(seed))
    return INCIDENTS[incident_name][0](log, study), study


def measure_detection_delay(incident_name, log, study):
    """Return the days from `INCIDENT_DAY` to the first red or yellow finding of the incident.

    Findings that end before `INCIDENT_DAY` are ignored. The delay is infinite if there is none.
    """
    findings = jitaikit.monitor(log, study).findings.query("level != 'green'")
    findings = findings[findings["check"].isin(INCIDENTS[incident_name][1])]
    first_offsets, last_offsets = (
        (pd.to_datetime(findings[column]) - START_DATE).dt.days + 1 - INCIDENT_DAY
        for column in ("first_date", "last_date")
    )
    return np.min(first_offsets[last_offsets >= 0].clip(0).to_numpy(float), initial=np.inf)

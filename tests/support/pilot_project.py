"""A small synthetic pilot in raw units, with its graph, study files and custom algorithms."""

import numpy as np
import pandas as pd

GRAPH = """slots = 2
craving [before]
prompt [action]
steps [after, reward]
tired [night]
{craving prompt tired_lag1} -> steps
{prompt tired_lag1} -> tired
"""
PILOT_TOML = """graph = "day.graph"
[outcome]
column = "steps"
"""
DEPLOYMENT_TOML = """name = "To deploy"
slots = 2
[outcome]
column = "steps"
costs = [{ amount = 5, above = { dosage = 2 } }]
[features]
urge = { column = "craving", centre = 5, scale = 2 }
dosage = { kind = "dosage", decay = 0.8, scale = 5 }
[algorithm]
noise_sd = 30
allocation = { kind = "clipped", low = 0.1, high = 0.9 }
baseline = { intercept = { mean = 200, sd = 100 }, urge = { sd = 30 }, dosage = { sd = 30 } }
advantage = { intercept = { sd = 30 }, urge = { sd = 20 } }
[updates]
every = 2
"""
ALGORITHM_SOURCE = '''
import math

import numpy as np

import jitaikit


class Plain:
    """A policy whose probability increases with craving and with the past treatment effect."""

    def __init__(self, boldness=0.02):
        self.boldness, self.score = boldness, 0.0

    def decide(self, state):
        forecast = self.boldness * self.score + 0.1 * (state["craving"] - 5)
        return 0.5 + 0.4 * math.tanh(forecast), forecast

    def update(self, rows):
        terms = ((row["action"] - row["probability"]) * (row["reward"] - 200) for row in rows)
        self.score += sum(terms) / 10


class Batched(jitaikit.Algorithm):
    """The same policy, vectorised over participants and runs."""

    follows_schedule = True

    def __init__(self, boldness=0.02):
        self.boldness = boldness

    def start(self, batch, stream):
        return Learner(self.boldness, batch.shape)


class Learner:
    def __init__(self, boldness, shape):
        self.boldness = boldness
        self.score, self.pending_score = np.zeros(shape), np.zeros(shape)

    def decide(self, situation):
        forecast = self.boldness * self.score + 0.1 * (situation.values["craving"] - 5)
        return jitaikit.Decision(0.5 + 0.4 * np.tanh(forecast), forecast)

    def end_day(self, day):
        for step in day.arrived:
            term = (step.action - step.probability) * (step.values["reward"] - 200) / 10
            increment = np.where(step.available, np.nan_to_num(term), 0)
            self.pending_score = self.pending_score + increment
        if day.updates:
            self.score = self.pending_score
'''
# A graph of the variables that the HeartSteps presets use.
HEARTSTEPS_GRAPH = """slots = 5
{temperature prior_steps yesterday_steps} [before]
{anti_sedentary engagement location variation} [before, binary]
A [action]
reward [after, reward]
{temperature location A} -> reward
"""


def simulate_pilot(participant_count=6, day_count=24, effect=20.0, seed=0):
    """Simulate a log with probability 0.5. A prompt adds `effect` to `steps` and raises `tired`."""
    rng, rows = np.random.default_rng(seed), []
    for participant_index in range(participant_count):
        tired = 3.0
        for day in range(1, day_count + 1):
            craving, action = rng.normal(5, 2, 2), rng.integers(2, size=2)
            available_mask = rng.random(2) < 0.9
            action *= available_mask
            steps = 230 + 8 * (craving - 5) - 10 * tired + effect * action + rng.normal(0, 30, 2)
            tired = 1.3 + 0.5 * tired + 0.2 * action.sum() + rng.normal(0, 0.5)
            for i in range(2):
                night_value = tired if i else np.nan
                row = available_mask[i] * 1, action[i], 0.5, craving[i], steps[i], night_value
                rows.append((f"p{participant_index}", day, i + 1, *row))
    columns = "participant day slot available action probability craving steps tired"
    return pd.DataFrame(rows, columns=columns.split())


def replay_participant(policy, log, before_columns, after_columns, night_columns=()):
    """Replay one participant's `log` through `policy`, a `Person`; return its probabilities."""
    probabilities = []
    for row in log.to_dict("records"):
        features = {name: row[name] for name in before_columns}
        policy.observe(available=bool(row["available"]), **features)
        probabilities.append(policy.decide().probability)
        policy.record(action=row["action"], **{name: row[name] for name in after_columns})
        if row["slot"] == log["slot"].max():
            policy.end_day(**{name: row[name] for name in night_columns})
    return probabilities

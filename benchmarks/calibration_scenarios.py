"""The scenarios of the calibration study. Their names are hashed into the seeds."""

from heartsteps_trials import HeartStepsScenario
from support.misspecified_trials import (
    HETEROGENEOUS_EFFECTS,
    HOMOGENEOUS_EFFECTS,
    MisspecifiedScenario,
)
from support.reference_samplers import ReferenceScenario

LOCATION_EFFECT = ((("location",), 1.5, 0.0),)
MULTIPLE_EFFECTS = (
    ((), 0.5, 1.0),
    (("location",), 1.0, 1.5),
    (("engagement",), 0, 1.0),
    (("dosage",), -1, 2),
)
PROBE_SETTINGS = {"probes": {"x": [0], "z": [0]}}
X_EFFECT = {"x": (0.5, 0)}

# Each scenario is tested on the questions whose null hypothesis holds in it.
NULL_SCENARIOS = {
    "HeartSteps, no effect": HeartStepsScenario(),
    "HeartSteps, correlated features": HeartStepsScenario(effects=LOCATION_EFFECT),
    "HeartSteps, threshold and dropout": HeartStepsScenario(
        20, 30, MULTIPLE_EFFECTS, has_threshold=True, has_dropout=True
    ),
    "HeartSteps, wrong reward model": HeartStepsScenario(
        20, 30, LOCATION_EFFECT, is_misspecified=True
    ),
    "HeartSteps, drift, autocorrelation and zeros": HeartStepsScenario(
        20, 30, drift=3.0, autocorrelation=0.8, zero_fraction=0.5
    ),
    "HeartSteps, small": HeartStepsScenario(6, 20),
    "HeartSteps, pooled and staggered": HeartStepsScenario(16, 30, pooled=True),
    "no effect": MisspecifiedScenario(),
    "no effect, long": MisspecifiedScenario(60, 150),
    "no effect, 200 people": MisspecifiedScenario(200),
    "shared effects": MisspecifiedScenario(effects=HOMOGENEOUS_EFFECTS),
    "effects that differ": MisspecifiedScenario(effects=HETEROGENEOUS_EFFECTS),
    "effects that differ, 200 people": MisspecifiedScenario(
        200, effects=HETEROGENEOUS_EFFECTS, has_action_centring=True
    ),
    "noise five times as large at z": MisspecifiedScenario(60, noise_sd_at_z=5),
    "the same, with effects that differ": MisspecifiedScenario(
        effects=HETEROGENEOUS_EFFECTS, noise_sd_at_z=5, has_action_centring=True
    ),
    "the same, pooled": MisspecifiedScenario(noise_sd_at_z=5, pooled=True),
    "a bold sampler": MisspecifiedScenario(clip=0.02),
    "an unclipped sampler": MisspecifiedScenario(clip=0, effects=HOMOGENEOUS_EFFECTS),
    "trend and autocorrelation": MisspecifiedScenario(trend=2, autocorrelation=0.7),
    "dosage, no effect": MisspecifiedScenario(has_dosage=True, trend=1, question="dosage > 0.4"),
    "dosage, effects that differ": MisspecifiedScenario(
        has_dosage=True, effects=HETEROGENEOUS_EFFECTS, question="dosage > 0.4"
    ),
    "skewed": MisspecifiedScenario(outcome="skewed"),
    "skewed, shared effects": MisspecifiedScenario(outcome="skewed", effects=HOMOGENEOUS_EFFECTS),
    "binary, counting sampler": MisspecifiedScenario(outcome="binary", is_beta_bernoulli=True),
    "binary, shared effects": MisspecifiedScenario(outcome="binary", effects=HOMOGENEOUS_EFFECTS),
    "rare": MisspecifiedScenario(outcome="rare"),
    "counts, shared effects": MisspecifiedScenario(outcome="count", effects=HOMOGENEOUS_EFFECTS),
    "bounded, effects that differ": MisspecifiedScenario(
        outcome="bounded", effects=HETEROGENEOUS_EFFECTS
    ),
    "pooled": MisspecifiedScenario(pooled=True),
    "pooled, shared effects": MisspecifiedScenario(
        pooled=True, effects=HOMOGENEOUS_EFFECTS, has_action_centring=True
    ),
    "pooled, effects linked to context": MisspecifiedScenario(
        40, 20, pooled=True, context_effect_slope=0.8
    ),
    "effects linked to context": MisspecifiedScenario(context_effect_slope=0.8),
    "fallback on 30% of days": MisspecifiedScenario(incident="fallback", incident_fraction=0.3),
    "30% of updates missed": MisspecifiedScenario(
        incident="missed updates", incident_fraction=0.3, pooled=True
    ),
    "30% of rows not learned from": MisspecifiedScenario(
        incident="unlearned", incident_fraction=0.3
    ),
    "bounds changed half-way": MisspecifiedScenario(incident="changed", incident_fraction=0.5),
    "undeclared fallback, 3%": MisspecifiedScenario(
        incident="fallback", incident_fraction=0.03, is_incident_declared=False
    ),
    "undeclared bolder policy, 2.5%": MisspecifiedScenario(
        incident="another policy", incident_fraction=0.033, is_incident_declared=False
    ),
    "an adaptive fallback, 14%": MisspecifiedScenario(
        incident="another policy", incident_fraction=0.14
    ),
    "wrongly declared": MisspecifiedScenario(
        incident="changed", incident_fraction=0.97, is_incident_declared=False
    ),
    "--drift": MisspecifiedScenario(trend=1, options={"drift": True}),
    "--block": MisspecifiedScenario(
        effects=HOMOGENEOUS_EFFECTS, autocorrelation=0.5, options={"block": 9}
    ),
    "--block, noise larger at z": MisspecifiedScenario(40, noise_sd_at_z=5, options={"block": 9}),
    "--bootstrap": MisspecifiedScenario(options={"bootstrap": True}),
    "--testbed": MisspecifiedScenario(effects=HOMOGENEOUS_EFFECTS, options={"testbed": True}),
    "--testbed, noise larger at z": MisspecifiedScenario(
        40, noise_sd_at_z=5, options={"testbed": True}
    ),
    "--null-fit flat": MisspecifiedScenario(options={"null_fit": "flat"}),
    "a graph's equations": MisspecifiedScenario(effects=HOMOGENEOUS_EFFECTS, has_graph=True),
    "probes, no effect": MisspecifiedScenario(pooled=True, audit=PROBE_SETTINGS),
    "probes, an effect elsewhere": MisspecifiedScenario(
        pooled=True, effects=X_EFFECT, audit=PROBE_SETTINGS
    ),
    "three arms": ReferenceScenario(arm_count=3, trend=1),
    "three arms, one with shared effects": ReferenceScenario(
        arm_count=3, effects=HOMOGENEOUS_EFFECTS
    ),
    "Beta-Bernoulli": ReferenceScenario("beta-bernoulli", trend=1),
    "logistic": ReferenceScenario("logistic", trend=1),
    "logistic, shared effects": ReferenceScenario("logistic", effects=HOMOGENEOUS_EFFECTS),
    "mixed effects": ReferenceScenario(has_mixed_effects=True, trend=1),
    "mixed effects that differ": ReferenceScenario(
        has_mixed_effects=True, effects=HETEROGENEOUS_EFFECTS
    ),
}
POWER_SCENARIOS = {
    "variation 0.7 for all": HeartStepsScenario(60, 90, ((("variation",), 0.7, 0.0),)),
    "variation sd 1 around 0": HeartStepsScenario(60, 90, ((("variation",), 0.0, 1.0),)),
    "variation 0.5 for all": HeartStepsScenario(30, 45, ((("variation",), 0.5, 0.0),)),
    "a level of 0.12 for all": MisspecifiedScenario(
        effects={"intercept": (0.12, 0)}, question="overall"
    ),
    "z 0.3 for all": MisspecifiedScenario(effects={"z": (0.3, 0)}),
    "levels with sd 0.2": MisspecifiedScenario(
        effects={"intercept": (0, 0.2)}, question="participant"
    ),
}

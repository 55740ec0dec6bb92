"""How often 95% intervals for effects and for the benefit hold the truth, on synthetic trials.

python benchmarks/coverage_study.py                about 20 minutes on two cores
python benchmarks/coverage_study.py --trials 200 --only "pooled, 20"
"""

import argparse
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
from calibration_study import build_trial_log, compute_dosage
from support.misspecified_trials import (
    HETEROGENEOUS_EFFECTS,
    HOMOGENEOUS_EFFECTS,
    MisspecifiedScenario,
    simulate_trial_arrays,
)

from jitaikit.analysis.effects.analysis import build_analysis
from jitaikit.analysis.effects.benefit import (
    BENEFIT_COMPONENTS,
    compute_arm_benefit_sums,
    estimate_adaptation_benefit,
)
from jitaikit.analysis.effects.estimators import EstimationError
from jitaikit.analysis.effects.positivity import compute_positivity_mask
from jitaikit.analysis.effects.selection import DISTAL_OUTCOME_KEY
from jitaikit.analysis.effects.signals import EffectSignals
from jitaikit.core.streams import hash_labels
from jitaikit.parallel.execution import Execution, run_tasks
from jitaikit.study.study import build_analysed_study, read_study

TRIALS_PER_TASK = 50
# The fraction of outcomes that the simulator does not set to NaN.
OBSERVED_FRACTION = 0.95
EFFECT_TERMS = "marginal", "moderated"
BENEFIT_ESTIMANDS = (*BENEFIT_COMPONENTS, "who in hindsight", "when in hindsight")
DECAYING_EFFECTS = {"intercept": (-0.2, 0), "novelty": (0.8, 0)}
HABITUATION_EFFECTS = {"intercept": (0.5, 0.3), "dosage": (-0.8, 0)}
# The keys of the next three tables are hashed into the seeds.
ALGORITHMS = {"fixed": {"has_fixed_policy": True}, "individual": {}, "pooled": {"pooled": True}}
# (scenario, aggregation). The outcome is analysed per decision ("after"), or summed over the day
# ("night") or over the trial ("distal").
BASE_CASES = {
    **{
        outcome: (MisspecifiedScenario(effects=HETEROGENEOUS_EFFECTS, outcome=outcome), "after")
        for outcome in ("normal", "skewed", "binary", "count", "bounded")
    },
    "daily": (MisspecifiedScenario(effects=HETEROGENEOUS_EFFECTS), "night"),
    "distal, no effect": (MisspecifiedScenario(), "distal"),
    "no effect": (MisspecifiedScenario(trend=1, autocorrelation=0.5), "after"),
}
EXTRA_SCENARIOS = {
    "a rare outcome": MisspecifiedScenario(effects={"intercept": (0.5, 0)}, outcome="rare"),
    "counts that a few people dominate": MisspecifiedScenario(outcome="count", baseline_sd=4),
    "a fading effect, pooled": MisspecifiedScenario(effects=DECAYING_EFFECTS, pooled=True),
    "an outage, pooled": MisspecifiedScenario(
        effects=HETEROGENEOUS_EFFECTS, pooled=True, incident="fallback", incident_fraction=0.2
    ),
    "no clipping": MisspecifiedScenario(effects=HETEROGENEOUS_EFFECTS, clip=1e-9),
    "habituation": MisspecifiedScenario(100, effects=HABITUATION_EFFECTS, has_dosage=True),
    "habituation, undeclared": MisspecifiedScenario(100, effects=HABITUATION_EFFECTS),
    "effects that drift apart": MisspecifiedScenario(
        100, effects={"intercept": (0.2, 0.4), "time": (0, 0.8)}
    ),
    "500 people": MisspecifiedScenario(500, day_count=10, effects=HETEROGENEOUS_EFFECTS),
}


def build_study(scenario, aggregation):
    """Build the study that estimates the effects of `scenario`, with x as the moderator."""
    study = {**scenario.build_study(), "algorithm": None, "effects": {"moderators": ["x"]}}
    if aggregation == "distal":
        study["effects"]["distal"] = "total"
    study["outcome"] = {"column": "outcome", "seen": "night" if aggregation == "night" else "after"}
    study["effects"]["scale"] = "ratio" if scenario.outcome in ("binary", "rare", "count") else None
    return build_analysed_study(read_study(study))


def compute_between_estimand(log, study, included_mask, true_effects):
    """Compute the true "who" component, by substituting `true_effects` for the effect signals."""
    effects = EffectSignals(log, study, included_mask)
    effects.signals = true_effects
    (_, between, _), _ = compute_arm_benefit_sums(effects, included_mask, log.probability, 1.0)
    return between / included_mask.sum()


def compute_benefit_coverage(log, study, included_mask, true_effects):
    """Return, for each of `BENEFIT_ESTIMANDS`, whether its confidence interval contains it."""
    centred = (log.probability - log.probability[included_mask].mean()) * included_mask
    decision_counts = np.maximum(included_mask.sum(axis=(0, 1)), 1)
    participant_means = centred.sum(axis=(0, 1)) / decision_counts * included_mask
    total, *hindsight_components = (
        (weights * true_effects).sum() / included_mask.sum()
        for weights in (centred, participant_means, centred - participant_means)
    )
    between = compute_between_estimand(log, study, included_mask, true_effects * included_mask)
    estimands = [total, between, total - between, *hindsight_components]
    table = estimate_adaptation_benefit(log, study).to_frame().iloc[[0, 1, 2, 1, 2]]
    is_covered = (table["low"] - 1e-12 <= estimands) & (estimands <= table["high"] + 1e-12)
    return dict(zip(BENEFIT_ESTIMANDS, is_covered, strict=True))


def analyse_trial(scenario, aggregation, study, arrays, trial_index):
    """Return a trial's sums of true means by x, its effect intervals and its benefit coverage."""
    log = build_trial_log(scenario, arrays, trial_index)
    values = {**log.values, "dosage": compute_dosage(log)}
    # A sum omits missing outcomes, and a distal effect counts unavailable decisions with effect 0.
    attenuation = 1 if aggregation == "after" else OBSERVED_FRACTION
    attenuation *= log.available.mean() if aggregation == "distal" else 1
    if aggregation == "night":
        values["outcome"] = np.nansum(values["outcome"], axis=1, keepdims=True) + 0 * log.action
    values[DISTAL_OUTCOME_KEY] = np.nansum(values["outcome"], axis=(0, 1)) + 0 * log.action
    log, result = replace(log, values=values), {}
    untreated, treated = (
        attenuation * arrays[name][:, :, trial_index] for name in ("untreated_mean", "treated_mean")
    )
    included_mask = compute_positivity_mask(log) & ~np.isnan(values["outcome"])
    for x in 0, 1:
        stratum_mask = included_mask & (values["x"] == x)
        result[f"count {x}"] = stratum_mask.sum()
        result[f"untreated {x}"] = untreated[stratum_mask].sum()
        result[f"treated {x}"] = treated[stratum_mask].sum()
    try:
        analysis = build_analysis(log, study.variables, study.effects)
        estimates = analysis.marginal_estimate, analysis.estimate
        for term, estimate in zip(EFFECT_TERMS, estimates, strict=True):
            last_coefficient = estimate.compute_contrasts(np.eye(len(estimate.coefficients))[-1:])
            result |= {f"{term} {end}": last_coefficient[end].item() for end in ("low", "high")}
    except EstimationError:
        result |= {f"{term} {end}": np.nan for term in EFFECT_TERMS for end in ("low", "high")}
    if aggregation != "distal":
        result |= compute_benefit_coverage(log, study, included_mask, treated - untreated)
    return result


def run_task(task):
    """Simulate and analyse `TRIALS_PER_TASK` trials, and return their results as columns."""
    scenario, aggregation, seed = task
    arrays = simulate_trial_arrays(scenario, TRIALS_PER_TASK, np.random.default_rng(seed))
    study = build_study(scenario, aggregation)
    results = [
        analyse_trial(scenario, aggregation, study, arrays, trial_index)
        for trial_index in range(TRIALS_PER_TASK)
    ]
    return {key: np.array([result[key] for result in results], float) for key in results[0]}


def print_coverage(name, scenario, aggregation, arguments, execution):
    """Print one table row. True effects are pooled over all trials; true benefits are per trial."""
    tasks = [
        (scenario, aggregation, hash_labels(arguments.seed, name, task_index) % 2**31)
        for task_index in range(arguments.trials // TRIALS_PER_TASK)
    ]
    results = run_tasks(run_task, tasks, execution, name)
    trials = pd.concat(pd.DataFrame(dict(result)) for result in results)
    sums, is_ratio = trials.sum(), build_study(scenario, aggregation).effects.scale == "ratio"

    def compute_true_effect(*x_values):
        count, untreated, treated = (
            sum(sums[f"{key} {x}"] for x in x_values) for key in ("count", "untreated", "treated")
        )
        return np.log(treated / untreated) if is_ratio else (treated - untreated) / count

    estimands = compute_true_effect(0, 1), compute_true_effect(1) - compute_true_effect(0)
    intervals = trials.dropna(subset="marginal low")
    rates = [
        ((intervals[f"{term} low"] <= estimand) & (estimand <= intervals[f"{term} high"])).mean()
        for term, estimand in zip(EFFECT_TERMS, estimands, strict=True)
    ]
    rates += [trials[key].mean() for key in BENEFIT_ESTIMANDS if key in trials]
    cells = " | ".join(f"{100 * rate:.1f}" for rate in rates)
    failure_count = len(trials) - len(intervals)
    print(f"| {name} | {cells} |" + f" {failure_count} refused" * bool(failure_count), flush=True)


def build_cases():
    """Map the name of each table row to its scenario and aggregation."""
    cases = {}
    for participant_count, name, algorithm in product((20, 100), BASE_CASES, ALGORITHMS):
        scenario, aggregation = BASE_CASES[name]
        scenario = replace(scenario, participant_count=participant_count, **ALGORITHMS[algorithm])
        cases[f"{name}, {algorithm}, {participant_count}"] = scenario, aggregation
    cases |= {name: (scenario, "after") for name, scenario in EXTRA_SCENARIOS.items()}
    for participant_count in (10, 20, 40, 100):
        scenario = MisspecifiedScenario(
            participant_count, effects=HOMOGENEOUS_EFFECTS, has_fixed_policy=True
        )
        cases[f"distal, with an effect, {participant_count}"] = scenario, "distal"
        scenario = replace(scenario, effects={"intercept": (2, 0)}, baseline_sd=0)
        cases[f"distal, with a large effect, {participant_count}"] = scenario, "distal"
    return cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=2030, help="Seed 1 was used for tuning.")
    parser.add_argument("--only", default="", help="Parts of scenarios' names, joined by ;")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    print("| scenario | marginal | moderator | total | who | when | in hindsight: who | when |")
    execution = Execution(arguments.jobs)
    for name, case in build_cases().items():
        # A pattern that ends with "." matches only the end of a name.
        if any(pattern in f"{name}." for pattern in arguments.only.split(";")):
            print_coverage(name, *case, arguments, execution)


if __name__ == "__main__":
    main()

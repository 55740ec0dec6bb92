"""The audit's false-alarm rates and power on synthetic trials: the tables of docs/validation.md.

python benchmarks/calibration_study.py             about 90 minutes on two cores
python benchmarks/calibration_study.py --trials 100 --only "skewed;rare"
"""

import argparse
import time
from dataclasses import replace

import numpy as np
import pandas as pd
from calibration_scenarios import NULL_SCENARIOS, POWER_SCENARIOS
from heartsteps_trials import HeartStepsScenario, simulate_heartsteps_trials
from support.misspecified_trials import (
    GRAPH,
    BetaBernoulliLearner,
    MisspecifiedScenario,
    simulate_trial_arrays,
)
from support.reference_samplers import ReferenceScenario, simulate_reference_logs

import jitaikit
from jitaikit.analysis.audit.calibration.simulation import (
    EMPTY_AUDIT_SUMMARY,
    audit_simulated_trial,
    compute_rejection_rates,
    summarise_test_result,
)
from jitaikit.analysis.audit.logged_probabilities import run_logged_tests
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.runner import run_audit
from jitaikit.analysis.audit.tables import build_probe_table, build_resampling_results
from jitaikit.core.streams import hash_labels
from jitaikit.core.trial_log import TrialLog
from jitaikit.io.logs.writer import build_log_table
from jitaikit.parallel.execution import Execution, run_tasks
from jitaikit.study.questions import parse_question
from jitaikit.study.study import read_study
from jitaikit.trial.loader import read_trial
from jitaikit.trial.replay import Replay, ReplayCheck
from jitaikit.trial.trial import Trial

TRIALS_PER_TASK = 10
# The log column that declares each kind of incident.
INCIDENT_COLUMNS = {
    "fallback": "fallback",
    "another policy": "fallback",
    "missed updates": "policy",
    "unlearned": "learned_from",
}
NO_VERDICT_SUMMARY = {**EMPTY_AUDIT_SUMMARY, "logged": np.nan, "resampled": 0}


class BetaBernoulliAlgorithm(jitaikit.Algorithm):
    """The simulator's Beta-Bernoulli sampler as a custom algorithm."""

    follows_schedule = True

    def start(self, batch, stream):
        return BetaBernoulliLearner(batch, clip=0.1)


def list_null_questions(scenario):
    """List the questions whose null hypothesis holds in `scenario`."""
    if isinstance(scenario, ReferenceScenario):
        if scenario.arm_count > 2:
            return ["overall @ tip", "z @ call", "participant @ call"]
        effect_sds = [sd for _, sd in scenario.effects.values()]
    elif isinstance(scenario, MisspecifiedScenario):
        if scenario.audit:
            return ["overall"]
        effect_sds = [sd for _, sd in scenario.effects.values()]
        effect_sds += [1] * bool(scenario.context_effect_slope)
    else:
        effect_sds = [sd for *_, sd in scenario.effects] + [1] * scenario.is_misspecified
    has_no_effect, is_homogeneous = not effect_sds, not any(effect_sds)
    return [*["overall"] * has_no_effect, scenario.question, *["participant"] * is_homogeneous]


def build_trial_log(scenario, arrays, trial_index):
    """Build the `TrialLog` of one trial in the result of `simulate_trial_arrays`."""
    columns = {
        name: np.ascontiguousarray(array[:, :, trial_index]) for name, array in arrays.items()
    }
    incident = INCIDENT_COLUMNS.get(scenario.incident) if scenario.is_incident_declared else None
    return TrialLog(
        tuple(map(str, range(scenario.participant_count))),
        np.full(scenario.participant_count, scenario.day_count),
        np.ones_like(columns["available"]),
        *map(columns.get, ("available", "action", "probability")),
        {name: columns[name] for name in ("x", "z", "outcome")},
        incidents={incident: 1.0 * columns[incident]} if incident else {},
    )


def compute_dosage(log):
    """Compute the simulator's dosage feature, shape (days, slots, participants)."""
    actions, dosage = log.action.reshape(-1, log.action.shape[2]), [0 * log.action[0, 0]]
    for action in actions[:-1]:
        dosage.append(0.9 * dosage[-1] + action / 10)
    return np.reshape(dosage, log.action.shape)


def audit_heartsteps_trials(scenario, question_names, options):
    """Yield a summary per trial and question. jitaikit simulates these logs, so skip the replay."""
    trial, logs = simulate_heartsteps_trials(scenario, TRIALS_PER_TASK, [options.seed])
    questions = list(map(parse_question, question_names))
    for trial_index, log in enumerate(logs):
        logged_tests = run_logged_tests(log, trial.study, questions)
        replay, labels = Replay(log, ReplayCheck("matches")), (options.seed, trial_index)
        for question in questions:
            summary = audit_simulated_trial(trial, replay, question, options, labels)
            yield {**summary, "logged": logged_tests[question.name].p_value, "resampled": 1}


def audit_misspecified_trials(scenario, question_names, options):
    """Yield a summary per trial and question, including the replay and precondition checks."""
    study = {**scenario.build_study(), "audit": {**scenario.audit, "questions": question_names}}
    algorithm_class = BetaBernoulliAlgorithm if scenario.is_beta_bernoulli else None
    algorithm = jitaikit.algorithm(algorithm_class, study=study)
    rng, overrides = np.random.default_rng(options.seed), dict(scenario.options)
    should_fit_testbed = overrides.pop("testbed", False)
    arrays = simulate_trial_arrays(scenario, TRIALS_PER_TASK, rng)
    for trial_index in range(TRIALS_PER_TASK):
        log, testbed = build_trial_log(scenario, arrays, trial_index), None
        if should_fit_testbed:
            testbed = jitaikit.fit_testbed(build_log_table(log), study, GRAPH).testbed
        trial_options = options.model_copy(update={**overrides, "seed": int(rng.integers(2**31))})
        try:
            record = run_audit(Trial(log, algorithm), trial_options, Execution(1), testbed=testbed)
        except jitaikit.NoVerdict:
            yield from [NO_VERDICT_SUMMARY] * len(question_names)
            continue
        is_resampled = not record.logged_test_results
        derived_log = replace(log, values={**log.values, "dosage": compute_dosage(log)})
        logged_tests = record.logged_test_results or run_logged_tests(
            derived_log, record.study, record.study.build_questions()
        )
        for name in question_names:
            summary = EMPTY_AUDIT_SUMMARY
            if record.probes:
                summary = {**summary, "forecast": build_probe_table(record)["p_value"].item()}
            elif is_resampled:
                summary = summarise_test_result(build_resampling_results(record)[name])
            yield {**summary, "logged": logged_tests[name].p_value, "resampled": is_resampled}


def audit_reference_trials(scenario, question_names, options):
    """Yield a summary per trial and question, including the log reader and the replay."""
    study, rng = scenario.build_study(), np.random.default_rng(options.seed)
    study["audit"] = {"questions": question_names}
    for log in simulate_reference_logs(scenario, TRIALS_PER_TASK, rng):
        seed, trial = int(rng.integers(2**31)), read_trial(log, read_study(study), None)
        try:
            record = run_audit(trial, options.model_copy(update={"seed": seed}), Execution(1))
        except jitaikit.NoVerdict:
            yield from [NO_VERDICT_SUMMARY] * len(question_names)
            continue
        logged_tests = run_logged_tests(trial.log, record.study, record.study.build_questions())
        for name in question_names:
            summary = summarise_test_result(build_resampling_results(record)[name])
            yield {**summary, "logged": logged_tests[name].p_value, "resampled": 1}


def run_task(task):
    """Audit `TRIALS_PER_TASK` trials, and return their summaries as columns."""
    scenario, question_names, options = task
    audit_trials = {
        HeartStepsScenario: audit_heartsteps_trials,
        MisspecifiedScenario: audit_misspecified_trials,
        ReferenceScenario: audit_reference_trials,
    }[type(scenario)]
    summaries = list(audit_trials(scenario, question_names, options))
    return {key: np.array([summary[key] for summary in summaries], float) for key in summaries[0]}


def print_rejection_rates(name, scenario, question_names, resample_count, arguments, execution):
    """Simulate and audit the trials of `scenario`, and print one table row per question."""
    start_time, tasks = time.monotonic(), []
    for task_index in range(arguments.trials // TRIALS_PER_TASK):
        seed = hash_labels(arguments.seed, name, task_index) % 2**31
        options = AuditOptions(resamples=resample_count, null_fit=arguments.fit, seed=seed)
        tasks.append((scenario, question_names, options))
    results = run_tasks(run_task, tasks, execution, name)
    summaries = pd.concat(pd.DataFrame(dict(result)) for result in results)
    for question_index, question_name in enumerate(question_names):
        audits = summaries.iloc[question_index :: len(question_names)]
        forecast, count, logged = (
            compute_rejection_rates(audits, test) for test in ("forecast", "count", "logged")
        )
        rates = forecast["rate"], count["rate"], forecast["participant_rate"], logged["rate"]
        cells = (
            f"{name} ({scenario.participant_count} x {scenario.day_count})",
            question_name,
            *(f"{rate:.3f}" for rate in rates),
            f"{audits['resampled'].sum():.0f}",
            f"{logged['no_verdict']}",
            f"{time.monotonic() - start_time:.0f} s",
        )
        print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument(
        "--seed", type=int, default=2029, help="Seeds 1 and 2 were used for tuning."
    )
    parser.add_argument("--fit", default="pooled")
    parser.add_argument("--only", default="", help="Parts of scenarios' names, joined by ;")
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    cases = [
        (name, scenario, [scenario.question], 99) for name, scenario in POWER_SCENARIOS.items()
    ]
    for name, scenario in NULL_SCENARIOS.items():
        cases.append((name, scenario, list_null_questions(scenario), 59))
    print("| scenario | question | verdict | by count | participants | logged | resampled | none |")
    execution = Execution(arguments.jobs)
    for name, *case in cases:
        # A pattern that ends with "." matches only the end of a name.
        if any(pattern in f"{name}." for pattern in arguments.only.split(";")):
            print_rejection_rates(name, *case, arguments, execution)


if __name__ == "__main__":
    main()

"""Sample size by simulation: the settings, and the population built from a log or a testbed."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from jitaikit.algorithms.fixed import FixedPolicy
from jitaikit.analysis.audit.calibration.simulation import (
    MAX_CASES,
    MAX_TRIALS,
    check_simulation_options,
)
from jitaikit.analysis.audit.calibration.true_effects import TrueEffectFactory
from jitaikit.analysis.audit.options import AuditArguments, AuditOptions, parse_audit_options
from jitaikit.causal.testbed import Testbed
from jitaikit.design.candidates import Candidate, build_candidate
from jitaikit.design.size_simulation import (
    LogPopulation,
    Population,
    TestbedPopulation,
    build_power_table,
    estimate_power_by_size,
    find_min_sample_size,
)
from jitaikit.errors import InputError
from jitaikit.io.logs.reader import compute_log_hash
from jitaikit.io.tables import TableSource
from jitaikit.study.algorithm import UNKNOWN_ALGORITHM_NAME, drop_algorithm, resolve_algorithm
from jitaikit.study.questions import OVERALL_QUESTION
from jitaikit.study.sections import TIME_TERMS
from jitaikit.study.study import Study, StudySource, build_analysed_study, read_study
from jitaikit.study.testbed_matching import match_variables
from jitaikit.testbeds.loader import TestbedSource, load_testbed
from jitaikit.testbeds.participation import ParticipationSettings
from jitaikit.testbeds.storage import compute_testbed_hash
from jitaikit.trial.loader import read_trial
from jitaikit.trial.log_checks import LogSummary, check_repeated_outcomes, summarise_log
from jitaikit.trial.replay import Replay, ReplayCheck
from jitaikit.trial.trial import Trial, with_derived_values
from jitaikit.utils import limits
from jitaikit.utils.settings import Settings, validate_settings


class SizeSimulationSettings(Settings):
    """Options of `trial_size` by simulation, apart from those of the audit."""

    question: str = OVERALL_QUESTION
    effect: float | None = None
    spread: float = Field(default=0, ge=0)
    participants: tuple[int, ...] = Field(default=(10, 20, 40, 80), min_length=1)
    days: tuple[int, ...] = ()
    # These three override the testbed's participation settings.
    recruitment: float | None = None
    dropout: float | None = None
    availability: Any = None
    # Fixed randomisation probability, used instead of an algorithm.
    probability: float | None = Field(default=None, gt=0, lt=1)
    controls: tuple[str, ...] | None = None
    power: float = Field(default=0.8, gt=0, lt=1)
    trials: int = Field(default=100, ge=1, le=MAX_TRIALS)
    audit: bool = True

    def apply_to(self, study: Study, arguments: AuditArguments) -> Study:
        """Return `study` with this question, probability and controls, and the audit's settings."""
        if study.effects.distal or study.effects.lag:
            raise InputError(
                "Only an effect on each decision's proximal outcome can be simulated. Leave `lag` "
                "and `distal` out of [effects]."
            )
        study = _with_fixed_probability(study, self.probability) if self.probability else study
        audit = {**arguments.settings, "questions": [self.question], "testbed": None}
        analysed_study = build_analysed_study(
            study.merge_settings(audit=audit), controls=self.controls
        )
        if len(questions := analysed_study.build_questions()) > 1:
            raise InputError(
                "With several arms, a sample size is for one of them against the reference. Give "
                f"--question {' or '.join(repr(question.name) for question in questions)}."
            )
        return analysed_study

    def list_sizes(self, default_day_count: int | None, slot_count: int) -> list[tuple[int, int]]:
        """List the (participant count, day count) pairs to simulate, ordered by day count first."""
        if not (self.days or default_day_count):
            raise InputError("Give the trial's length, with --days.")
        sizes = [
            (participant_count, day_count)
            for day_count in sorted(set(self.days or [default_day_count or 0]))
            for participant_count in sorted(set(self.participants))
        ]
        limits.check_count("The number of cases to simulate", len(sizes), MAX_CASES)
        for participant_count, day_count in sizes:
            limits.check_count(
                "The number of participants", participant_count, limits.MAX_PARTICIPANTS
            )
            limits.check_count("The number of days", day_count, limits.MAX_DAYS)
        total = sum(
            participant_count * day_count * slot_count for participant_count, day_count in sizes
        )
        limits.check_count("The decision points of all sizes", total, limits.MAX_DECISION_POINTS)
        return sizes


def estimate_size_by_simulation(
    log: TableSource | None,
    study: StudySource | None,
    testbed: TestbedSource,
    algorithm: Any = None,
    resamples: int = 99,
    **options: Any,
) -> SimulatedSizes:
    """Estimate power at each sample size, for the population of `log` or else of `testbed`.

    `options` holds the fields of `SizeSimulationSettings` and the audit's other options.
    """
    fields = {
        name: options.pop(name)
        for name in options.keys() & SizeSimulationSettings.model_fields.keys()
    }
    fields |= {
        name: np.ravel(fields[name]).tolist()
        for name in fields.keys() & {"participants", "days", "controls"}
    }
    settings = validate_settings(fields, SizeSimulationSettings, "The simulation")
    arguments = parse_audit_options(resamples=resamples, **options)
    if settings.probability and algorithm is not None:
        raise InputError("Give an algorithm or a fixed probability, not both.")
    if settings.effect is None and (log is not None or settings.spread):
        raise InputError("Give the effect to detect, in the outcome's units, with --effect.")
    participation = settings.model_dump(
        include=set(ParticipationSettings.model_fields), exclude_none=True
    )
    if participation and (log is not None or settings.effect is not None):
        raise InputError(
            f"`{min(participation)}` is for a testbed with its own effects, and no --effect."
        )
    if log is None:
        overrides = validate_settings(participation, ParticipationSettings, "The simulation")
        loaded_testbed = overrides.apply_to(load_testbed(testbed))
        source = _build_testbed_source(loaded_testbed, study, algorithm, settings, arguments)
    else:
        source = _build_log_source(log, study, algorithm, settings, arguments)
    population, analysed_study = source.population, source.population.algorithm.study
    (question,) = analysed_study.build_questions()
    policy = population.algorithm.settings
    is_audited = settings.audit and not isinstance(policy, FixedPolicy)
    if isinstance(policy, FixedPolicy) and not policy.is_randomised:
        raise InputError(f"{policy.name} never randomises, so no trial of it can show an effect.")
    if question.is_between_participants and (settings.spread or not is_audited):
        raise InputError(
            "The question `participant` needs the audit of a learning algorithm, and takes no "
            "--spread."
        )
    active_arm_count = len(analysed_study.variables.arms) - 1
    check_simulation_options(arguments.options, [question], None, is_audited, active_arm_count)
    sizes = settings.list_sizes(source.default_day_count, analysed_study.slots)
    rates = estimate_power_by_size(
        population,
        question,
        sizes,
        settings.trials,
        arguments.options,
        arguments.execution,
        is_audited,
    )
    powers = build_power_table(rates)
    primary = powers[(powers["analysis"] != "audit") & (powers["days"] == powers["days"].max())]
    sample_size, power = None, None
    if (row := find_min_sample_size(primary, settings.power)) is not None:
        sample_size, power = int(row["participants"]), float(row["power"])
    record = {
        **source.record,
        "seed": arguments.options.seed,
        "settings": {**arguments.options.to_record(), **settings.model_dump(mode="json")},
        "study": analysed_study.to_record(),
        **settings.model_dump(include={"question", "effect", "power"}),
    }
    return SimulatedSizes(
        settings, arguments.options, source, is_audited, rates, powers, sample_size, power, record
    )


class PopulationSource(NamedTuple):
    """A population to sample participants from, and the log or testbed that it was built from."""

    population: Population
    participant_count: int
    default_day_count: int | None
    record: dict[str, Any]
    # The log's summary, or the testbed's description.
    provenance: LogSummary | str
    # The variable that receives the effect; None for a testbed with its own effects.
    affected_variable: str | None = None


class SimulatedSizes(NamedTuple):
    """Estimated power at each simulated sample size."""

    settings: SizeSimulationSettings
    options: AuditOptions
    source: PopulationSource
    is_audited: bool
    rates: pd.DataFrame
    powers: pd.DataFrame
    # The smallest sufficient size, if any, and the power of its primary analysis.
    sample_size: int | None
    power: float | None
    record: dict[str, Any]


def _build_trial_source(
    trial: Trial,
    settings: SizeSimulationSettings,
    record: dict[str, Any],
    provenance: LogSummary | str,
) -> PopulationSource:
    trial = replace(
        trial, algorithm=replace(trial.algorithm, study=_with_analysed_terms(trial.study))
    )
    # A different algorithm may have produced the log, so it is not replayed.
    replay = Replay(with_derived_values(trial.log, trial.study), ReplayCheck("matches"))
    if outcome := trial.variables.outcome:
        check_repeated_outcomes(replay.log, outcome)
    factory, (question,) = TrueEffectFactory(trial, replay), trial.study.build_questions()
    mean, sd = settings.effect or 0.0, settings.spread
    if question.is_between_participants:
        mean, sd = 0.0, abs(mean)
    population = LogPopulation(factory.build_effect(question), mean, sd)
    participant_count = len(replay.log.participants)
    return PopulationSource(
        population, participant_count, trial.log.day_count, record, provenance, factory.variable
    )


def _build_log_source(
    log: TableSource,
    study: StudySource | None,
    algorithm: Any,
    settings: SizeSimulationSettings,
    arguments: AuditArguments,
) -> PopulationSource:
    if study is None:
        raise InputError("Give the log's study file, with --study.")
    analysed_study = settings.apply_to(read_study(study), arguments)
    trial = read_trial(log, analysed_study, algorithm, is_algorithm_required=False)
    if trial.algorithm.settings.name == UNKNOWN_ALGORITHM_NAME:
        # Without an algorithm, simulate the logged probability if it is constant.
        logged, available = trial.log.probability, trial.log.available
        distinct = np.zeros(1) if logged is None else np.unique(logged[..., available].T, axis=0)
        if len(distinct) != 1 or not ((distinct > 0) & (distinct < 1)).all():
            raise InputError(
                "Simulated trials need an algorithm. Add [algorithm], or pass --algorithm, or "
                "--probability for a fixed one."
            )
        fixed_study = _with_fixed_probability(analysed_study, distinct[0].tolist())
        trial = Trial(trial.log, resolve_algorithm(None, fixed_study))
    record = {"input_hash": compute_log_hash(trial.log)}
    return _build_trial_source(trial, settings, record, summarise_log(trial))


def _build_testbed_source(
    testbed: Testbed,
    study_source: StudySource | None,
    algorithm: Any,
    settings: SizeSimulationSettings,
    arguments: AuditArguments,
) -> PopulationSource:
    study = None if study_source is None else read_study(study_source)
    if settings.probability:
        algorithm = "random"
    elif algorithm is None and not (study and study.algorithm):
        raise InputError("Give the trial's algorithm with --algorithm, or a fixed --probability.")
    candidate = build_candidate(testbed, study if algorithm is None else algorithm, None, study)
    if candidate.algorithm.testbed:
        raise InputError(
            "The planner uses the testbed's true equations, so no trial can run it. Give another "
            "--algorithm."
        )
    analysed_study = settings.apply_to(candidate.algorithm.study, arguments)
    resolved_algorithm = (
        resolve_algorithm(None, analysed_study)
        if settings.probability
        else replace(candidate.algorithm, study=analysed_study)
    )
    candidate = Candidate(
        resolved_algorithm, testbed, match_variables(analysed_study.variables, testbed)
    )
    record = {"testbed_sha256": compute_testbed_hash(testbed)}
    if settings.effect is None:
        return PopulationSource(
            TestbedPopulation(candidate),
            len(testbed.participants),
            analysed_study.days,
            record,
            testbed.description,
        )
    sizes = settings.list_sizes(analysed_study.days, analysed_study.slots)
    max_day_count = max(day_count for _, day_count in sizes)
    pilot_log = candidate.simulate_log(max_day_count, (arguments.options.seed, "pilot"))
    return _build_trial_source(
        candidate.build_trial(pilot_log), settings, record, testbed.description
    )


def _with_analysed_terms(study: Study) -> Study:
    """Add the moderators and controls of `[effects]` to the baseline of the outcome model.

    Otherwise they would explain none of the variance of the simulated outcome.
    """
    terms = study.get_outcome_terms()
    analysed_terms = [*study.effects.moderators, *study.effects.controls]
    if terms is None or not analysed_terms:
        return study
    names = {node.name for term in analysed_terms for node in study.variables.resolve_term(term)}
    time_features = {
        name: {"kind": name} for name in names & {*TIME_TERMS} - study.variables.by_name.keys()
    }
    baseline = list(dict.fromkeys([*terms[0], *analysed_terms]))
    return study.merge_settings(
        features=time_features, audit={"baseline": baseline, "advantage": terms[1]}
    )


def _with_fixed_probability(study: Study, probability: float | list[float]) -> Study:
    algorithm = {"name": "random", "probability": probability}
    return drop_algorithm(study).replace_settings(algorithm=algorithm, updates={})

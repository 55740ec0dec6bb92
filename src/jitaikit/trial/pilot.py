"""Estimation of the next trial's priors from a completed trial."""

from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from jitaikit.algorithms.base import AlgorithmSettings, Pilot, PilotFit
from jitaikit.core.contracts import Learner
from jitaikit.core.model.variables import NET_REWARD
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.io.graphs import GraphSource
from jitaikit.io.tables import TableSource
from jitaikit.study.algorithm import resolve_algorithm, with_declared_variables, with_final_settings
from jitaikit.study.study import Study, build_default_columns
from jitaikit.trial.log_checks import check_action_probabilities, check_repeated_outcomes
from jitaikit.trial.trial import Trial, read_study_log, with_derived_values

# Thompson settings for a pilot whose algorithm has no priors, such as a micro-randomised trial.
_DEFAULT_SAMPLER = {"action_centring": True, "clip": [0.2, 0.8]}
# Settings of [columns] that apply to one log only.
_LOG_SPECIFIC_SETTINGS = "exclude", "actions_as_drawn", "first_date"


class PriorsEstimate(NamedTuple):
    """Estimated priors, and the next trial's study that contains them."""

    fit: PilotFit
    next_study: Study
    # The completed trial, with the algorithm that the priors are for.
    trial: Trial
    # Available decisions with an observed reward.
    decision_count: int
    warnings: list[str]


def estimate_next_priors(
    log: TableSource, study: Study, algorithm: Any, graph: GraphSource | None
) -> PriorsEstimate:
    """Estimate priors from a completed trial. `algorithm` and `graph` override the study's."""
    study = study.replace_settings(graph=graph) if graph else study
    if study.changes:
        study = with_final_settings(study)
    if _should_use_default_sampler(study, algorithm):
        study = _with_default_sampler(study)
    next_algorithm = resolve_algorithm(algorithm, study)
    trial = Trial(read_study_log(log, next_algorithm.study), next_algorithm)
    pilot = build_pilot(trial)
    check_repeated_outcomes(pilot.log, trial.variables.outcome or NET_REWARD)
    warnings = check_action_probabilities(pilot.log, trial.study)
    fit = next_algorithm.settings.estimate_priors(pilot)
    decision_count = int((trial.log.available & pd.notna(pilot.log.values[NET_REWARD])).sum())
    next_study = _drop_pilot_settings(trial.study, trial.log.arms).merge_settings(
        name=f"After {study.name}",
        algorithm=fit.settings,
        # These apply only to the completed trial.
        audit={"algorithm_seed": None, "testbed": None},
    )
    return PriorsEstimate(fit, next_study, trial, decision_count, warnings)


def build_pilot(trial: Trial) -> Pilot:
    """Build the input of `AlgorithmSettings.estimate_priors` from a completed trial."""
    log, algorithm = trial.log, trial.algorithm
    derived_log = with_derived_values(log, trial.study)

    def train_learner(settings: AlgorithmSettings) -> Learner:
        """Train a learner on every decision, ignoring reward delays and the update schedule.

        The action is centred, because the learner's model may omit variables that affected the
        probability.
        """
        nightly_algorithm = replace(
            algorithm, study=trial.study.replace_settings(updates={}), settings=settings
        )
        values = {name: array for name, array in derived_log.values.items() if name != REWARD_DELAY}
        centred_log = replace(log, action=log.compute_centred_action(), values=values, incidents={})
        agent, days = Trial(centred_log, nightly_algorithm).start_replay()
        for _ in days:
            pass
        return agent.learner

    return Pilot(algorithm.design, derived_log, train_learner)


def _should_use_default_sampler(study: Study, algorithm: Any) -> bool:
    current = study.algorithm
    if algorithm is None:
        return current is None or type(current).estimate_priors is AlgorithmSettings.estimate_priors
    is_thompson_requested = str(algorithm).casefold() == "thompson"
    return is_thompson_requested and (current is None or current.name != "thompson")


def _with_default_sampler(study: Study) -> Study:
    """Replace the algorithm by Thompson sampling on the outcome terms, with placeholder priors."""
    study = with_declared_variables(study, algorithm=None)
    sampler: dict[str, Any] = dict(_DEFAULT_SAMPLER)
    if outcome_terms := study.get_outcome_terms():
        for part, terms in zip(("baseline", "advantage"), outcome_terms, strict=True):
            sampler[part] = {term: {"sd": 1} for term in terms}
    if (arm_count := len(study.columns.arms)) > 2:
        sampler |= {"allocation": {"kind": "plain"}, "floor": round(0.4 / arm_count, 3)}
    return study.replace_settings(algorithm={**sampler, "noise_sd": 1})


def _drop_pilot_settings(study: Study, arms: tuple[str, ...]) -> Study:
    """Drop the settings that apply only to the pilot's log, such as a constant probability."""
    settings: dict[str, Any] = {}
    if columns := study.to_dict().get("columns"):
        if columns.get("probability") and not study.columns.get_probability_columns():
            columns["probability"] = build_default_columns(arms)["probability"]
        settings["columns"] = {
            name: value for name, value in columns.items() if name not in _LOG_SPECIFIC_SETTINGS
        }
    if study.monitor.as_of:
        settings["monitor"] = study.monitor.model_dump(exclude={"as_of"}, exclude_defaults=True)
    # The next trial is real, even if the pilot was synthetic or simulated.
    if study.origin:
        settings[study.origin] = False
    return study.replace_settings(**settings)

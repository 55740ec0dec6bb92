"""An algorithm bound to its study, and the resolution of any algorithm reference to one.

`compare` prints errors raised here as notes when it skips a default algorithm.
"""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jitaikit.algorithms.base import AlgorithmSettings, Design
from jitaikit.algorithms.custom.loader import get_object_name, load_object
from jitaikit.algorithms.custom.settings import CustomAlgorithm, get_code_name, is_code_reference
from jitaikit.algorithms.fixed import FixedPolicy
from jitaikit.algorithms.registry import CATALOGUE, parse_algorithm_settings
from jitaikit.causal.testbed import Testbed
from jitaikit.core.contracts import Algorithm, Batch, Learner
from jitaikit.core.model.variables import OUTCOME, Phase, Variable, Variables, is_internal_name
from jitaikit.core.schedule import Schedule
from jitaikit.core.streams import Stream
from jitaikit.core.switching_learner import SwitchingLearner
from jitaikit.errors import InputError
from jitaikit.io.files import list_preset_names
from jitaikit.study.sections import Change
from jitaikit.study.study import Study, dump_settings, read_study
from jitaikit.utils.arrays import Array

UNKNOWN_ALGORITHM_NAME = "unknown"
# Pairs of alternative parameterisations: overriding either setting drops the other.
_ALTERNATIVE_SETTINGS = ("sd", "variance"), ("noise_sd", "noise_variance"), ("floor", "clip")


@dataclass
class StudyAlgorithm(Algorithm):
    """An algorithm together with the study that supplies its variables and update schedule.

    The same object is compared, simulated, replayed, audited and run live.

    Attributes
    ----------
    study : Study
        The study that the algorithm runs in.
    settings : AlgorithmSettings
        The settings of the study's algorithm, or of a custom algorithm with its code loaded.
    testbed : Testbed or None
        The true model, which only the planner reads.
    has_detected_draws : bool
        Whether the checker found that a custom algorithm's decisions depend on its random draws.
    """

    study: Study
    settings: AlgorithmSettings
    testbed: Testbed | None = None
    has_detected_draws: bool = False

    def __post_init__(self) -> None:
        self.schedule, self.follows_schedule = self.study.updates, True
        self.draws_own = self.has_detected_draws
        self.settings.configure(self)

    @property
    def is_calendar_based(self) -> bool:
        """Whether entry dates matter, because the algorithm pools or updates by the calendar."""
        return self.pooled or self.schedule.is_calendar_based

    @property
    def has_coupled_participants(self) -> bool:
        """Whether one participant's trajectory depends on the other participants."""
        return self.pooled or self.schedule.wait_for_participants > 0

    @cached_property
    def fallback_probability(self) -> float:  # type: ignore[override]
        """The study's fallback probability, or else uniform over the arms within the bounds."""
        if (probability := self.study.fallback_probability) is not None:
            return probability
        low, high = self.settings.probability_bounds
        active_count = len(self.study.variables.arms) - 1
        return float(np.clip(active_count / (active_count + 1), active_count * low, high))

    @property
    def design(self) -> Design:
        return Design(self.study.variables, self.study.causal_graph, self.schedule, self.testbed)

    @cached_property
    def variables(self) -> Variables:  # type: ignore[override]
        """The study's variables, followed by those that the algorithm derives for itself."""
        variables = self.study.variables
        derived = {
            name: Variable(name, Phase.BEFORE, derivation=derivation)
            for settings in self.settings_by_period
            for name, derivation in settings.build_derivations(self.design).items()
        }
        # The study's variables come first in order, and also take precedence.
        return replace(variables, by_name={**variables.by_name, **derived, **variables.by_name})

    @cached_property
    def settings_by_period(self) -> list[AlgorithmSettings]:
        """The initial settings, followed by the settings after each of the study's changes."""
        periods = [self.settings]
        for change in self.study.changes:
            try:
                periods.append(_apply_change(periods[-1], change.algorithm, self.study.variables))
            except InputError as error:
                raise InputError(f"In the change from {change.start_label}: {error}") from error
        return periods

    def start(self, batch: Batch, stream: Stream) -> Learner:
        """Start the learner. With changes, each period has one, trained from the trial's start."""
        arm_count = len(self.study.variables.arms)
        if self.arms not in (None, arm_count):
            raise InputError(f"It takes two arms, and the study has {arm_count}.")
        learners = [
            settings.start(self.design, batch, stream) for settings in self.settings_by_period
        ]
        if not self.study.changes:
            return learners[0]
        first_days = np.array([_compute_first_days(change, batch) for change in self.study.changes])
        return SwitchingLearner(
            learners,
            lambda day, slot: (first_days <= day).sum(axis=0)[batch.get_participant_indices(day)],
        )

    def validate(self) -> StudyAlgorithm:
        """Start a one-day batch, so that an algorithm unsuited to its study fails early."""
        ids = self.testbed.participants[:1] if self.testbed else ("1",)
        try:
            _ = self.variables
            batch = Batch(ids, range(1), 1, self.study.slots, start_dates=(datetime.date.min,))
            self.start(batch, Stream.from_labels([0], ids, [0]))
        except InputError as error:
            if isinstance(self.settings, CustomAlgorithm):
                raise
            raise InputError(f"{self.settings.name} cannot be used here. {error}") from error
        return self


def _compute_first_days(change: Change, batch: Batch) -> Array:
    """Compute the clock day on which `change` takes effect, with shape (participants,)."""
    if change.date is None:
        return batch.days_before_entry[:, 0] + change.day
    if not batch.start_dates:
        raise InputError(
            f"The study changes its settings on {change.date}, and there are no dates here. For a "
            "log, name a `date` column in [columns]. Otherwise give the change a `day`, or drop it."
        )
    participant_days = [(change.date - start).days + 1 for start in batch.start_dates]
    return batch.days_before_entry[:, 0] + participant_days


def _apply_change(
    settings: AlgorithmSettings, overrides: Mapping[str, Any], variables: Variables
) -> AlgorithmSettings:
    if isinstance(settings, CustomAlgorithm):
        return settings.with_settings(overrides)
    changed = parse_algorithm_settings(_merge_overrides(dump_settings(settings), overrides))
    state_names = variables.get_names_in_phases(Phase.MORNING, Phase.BEFORE)
    for node in (node for text in changed.get_terms() for node in variables.resolve_term(text)):
        if node.key not in state_names:
            raise InputError(f"{node.key} is not known before a decision. Add it to [features].")
    return changed


def with_final_settings(study: Study) -> Study:
    """Return a study without changes, whose algorithm starts with the last period's settings."""
    if study.algorithm is None:
        return study.replace_settings(changes=())
    final_settings = StudyAlgorithm(study, study.algorithm).settings_by_period[-1]
    return study.replace_settings(algorithm=dump_settings(final_settings), changes=())


def build_placeholder_algorithm(study: Study) -> StudyAlgorithm:
    """Build a no-op algorithm, with which the loop still computes the derived variables."""
    static_study = study.model_copy(update={"updates": Schedule(), "changes": ()})
    return StudyAlgorithm(static_study, FixedPolicy(name=UNKNOWN_ALGORITHM_NAME, probability=0))


def is_study_source(source: Any) -> bool:
    """Test whether an algorithm reference is a study: a file, preset, dictionary or object."""
    if isinstance(source, str):
        is_file = (
            Path(source).is_file()
            or source in list_preset_names(".toml")
            or source.endswith(".toml")
        )
        return is_file and source.casefold() not in CATALOGUE and not is_code_reference(source)
    return isinstance(source, Path | Mapping | Study | StudyAlgorithm)


def resolve_algorithm(
    source: Any,
    study: Study | None,
    settings: Mapping[str, Any] | None = None,
    testbed: Testbed | None = None,
) -> StudyAlgorithm:
    """Resolve an algorithm reference to a validated `StudyAlgorithm`.

    Parameters
    ----------
    source : Any
        A catalogue name or custom code, which runs on the variables of `study`; None, for the
        algorithm of `study`; or another study, which supplies its own variables and takes only the
        log layout and the analysis settings from `study`.
    study : Study or None
        May be None only if `source` is a study.
    settings : mapping, optional
        Overrides of the algorithm's settings.
    testbed : Testbed, optional
        The true model, for the planner.
    """
    custom = None
    if is_study_source(source):
        if isinstance(source, StudyAlgorithm) and isinstance(source.settings, CustomAlgorithm):
            custom = source.settings
        source_study = source.study if isinstance(source, StudyAlgorithm) else read_study(source)
        study = source_study if study is None else _copy_algorithm(source_study, study)
        source = None
    if study is None:
        raise InputError(
            f"{get_object_name(source)} needs a study or a graph to give it its variables."
        )
    if custom and not settings:
        return StudyAlgorithm(study, custom, testbed).validate()
    if isinstance(source, str) and not is_code_reference(source):
        if study.algorithm is None or study.algorithm.name != source.casefold():
            study = with_declared_variables(study, algorithm={"name": source.casefold()})
    elif source is not None:
        return _load_custom_algorithm(source, study, settings or {}, testbed)
    elif study.algorithm is None:
        raise InputError(f"{study.name} has no [algorithm]. Add one, or pass --algorithm.")
    if settings:
        merged = _merge_overrides(study.to_dict()["algorithm"], settings)
        study = study.replace_settings(algorithm=merged)
    assert study.algorithm
    return StudyAlgorithm(study, study.algorithm, testbed).validate()


def _load_custom_algorithm(
    source: Any, study: Study, settings: Mapping[str, Any], testbed: Testbed | None
) -> StudyAlgorithm:
    """Load custom code. The study's settings and changes apply only if it names the same code."""
    name = str(get_object_name(source))
    if not isinstance(source, str):
        name = f"python:{name}"
    if study.algorithm:
        if get_code_name(study.algorithm.name) != get_code_name(name):
            study = study.replace_settings(changes=()) if study.changes else study
        elif isinstance(study.algorithm, CustomAlgorithm):
            settings = {**study.algorithm.settings, **settings}
    custom = CustomAlgorithm(name=name, settings=dict(settings)).with_code(load_object(source))
    return StudyAlgorithm(study, custom, testbed).validate()


def with_declared_variables(study: Study, **sections: Any) -> Study:
    """Replace `sections`, after declaring in `[features]` the variables that were only implied.

    A variable that only a replaced section named therefore remains in the study. Replacing the
    algorithm also drops the study's changes.
    """
    features = {
        name: {"column": transform.column}
        for name, variable in study.variables.by_name.items()
        if (transform := variable.column_transform) and not variable.column and name != OUTCOME
        if not variable.derivation or (transform.column != name and not is_internal_name(name))
    }
    if study.changes and "algorithm" in sections:
        sections["changes"] = ()
    return study.replace_settings(
        features={**features, **study.to_dict().get("features", {})}, **sections
    )


def drop_algorithm(study: Study) -> Study:
    """Remove the algorithm, keeping the variables and the terms of the outcome model.

    The outcome becomes the one that the study names, even if the algorithm learned from another.
    """
    if study.algorithm is None:
        return study
    terms = dict(zip(("baseline", "advantage"), study.get_outcome_terms() or (), strict=False))
    audit = {**study.to_dict().get("audit", {}), **terms}
    return with_declared_variables(study, algorithm=None, audit=audit)


def _copy_algorithm(source: Study, target: Study) -> Study:
    """Return `target` with the algorithm of `source` and the sections that it depends on."""
    if source.slots != target.slots:
        raise InputError(
            f"{source.name} has {source.slots} slots a day, and the study {target.slots}."
        )
    if source.arms and len(source.variables.arms) != len(target.variables.arms):
        raise InputError(f"{source.name} and the study have different numbers of arms.")
    target_features, sections = target.to_dict().get("features", {}), source.to_dict()
    # Keep the target's other features, because audit questions may refer to them.
    source_names = {*source.variables.by_name, *source.variables.aliases}
    features = {name: table for name, table in target_features.items() if name not in source_names}
    return target.replace_settings(
        **{
            name: sections.get(name)
            for name in ("graph", "outcome", "algorithm", "fallback_probability")
        },
        updates=sections.get("updates", {}),
        changes=sections.get("changes", ()),
        features={**features, **sections.get("features", {})},
    )


def _merge_overrides(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `overrides` recursively. A nested table is replaced entirely if its `kind` changes."""
    superseded = {
        name for pair in _ALTERNATIVE_SETTINGS if overrides.keys() & set(pair) for name in pair
    }
    merged = {name: value for name, value in settings.items() if name not in superseded}
    for name, value in overrides.items():
        table = merged.get(name)
        if isinstance(table, dict) and isinstance(value, Mapping):
            is_same_kind = value.get("kind") in (None, table.get("kind"))
            value = _merge_overrides(table if is_same_kind else {}, value)
        merged[name] = value
    return merged

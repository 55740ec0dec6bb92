"""The study file: the layout of a trial's log, the algorithm and the analysis settings."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, ValidationInfo, model_validator

from jitaikit.algorithms.base import AlgorithmSettings
from jitaikit.algorithms.registry import parse_algorithm_settings
from jitaikit.causal.graph import Graph
from jitaikit.causal.parser import format_arms_setting
from jitaikit.core.model.column_transforms import CellLabel, ColumnTransform
from jitaikit.core.model.terms import INTERCEPT
from jitaikit.core.model.variables import Variables
from jitaikit.core.schedule import Schedule
from jitaikit.io.column_settings import Columns
from jitaikit.io.files import read_toml
from jitaikit.io.graphs import read_graph
from jitaikit.io.logs.writer import get_arm_column_names
from jitaikit.study.questions import ARM_SEPARATOR, Question, build_arm_suffixes, parse_question
from jitaikit.study.sections import (
    MAX_CHANGES,
    AuditSettings,
    Change,
    EffectsSettings,
    Feature,
    MonitorSettings,
    Outcome,
    ServiceSettings,
)
from jitaikit.study.variables import StudySections, build_variables
from jitaikit.utils import limits
from jitaikit.utils.settings import Probability, Settings, drop_none_values, validate_settings

# The columns of the logs that jitaikit writes.
DEFAULT_COLUMNS = {
    name: name for name in ("participant", "day", "slot", "available", "action", "probability")
}
# Validation context for the study of a saved result. It has already run, so its graph and its
# variables are not validated again.
SAVED_RESULT_CONTEXT = "saved"
DEFAULT_STUDY_NAME = "The trial"


def _parse_algorithm(value: Any) -> Any:
    return parse_algorithm_settings(value) if isinstance(value, Mapping) else value


_AlgorithmSection = Annotated[
    SerializeAsAny[AlgorithmSettings] | None, BeforeValidator(_parse_algorithm)
]


def dump_settings(settings: Settings) -> dict[str, Any]:
    """Dump the explicitly set values, as they would appear in a study file."""
    return settings.model_dump(mode="json", exclude_unset=True, exclude_none=True)


def build_default_columns(arms: Sequence[str]) -> dict[str, Any]:
    """Build the `[columns]` section for a log that jitaikit writes with these arms."""
    multi_arm_columns = {
        "action_labels": list(arms),
        "probability": get_arm_column_names("probability", arms),
    }
    return {**DEFAULT_COLUMNS, **(multi_arm_columns if len(arms) > 2 else {})}


def _propagate_arms(settings: dict[str, Any], graph: Graph | None) -> dict[str, Any]:
    """Propagate arms declared at the top level, in `[columns]` or in the graph to the others."""
    columns = settings.get("columns")
    if not isinstance(columns, Mapping | None):
        return settings
    try:
        logged_arms = columns and Columns.model_validate(columns).arms
        listed_arms = tuple(map(str, settings.get("arms") or ()))
    except ValueError, TypeError:  # Field validation reports the error.
        return settings
    if columns and not (columns.keys() & {"day", "slot", "counter", "timestamp"}):
        settings.setdefault("slots", 1)
    declarations = logged_arms, listed_arms, graph and graph.arms
    multi_arm = [arms for arms in declarations if arms and len(arms) > 2]
    if not multi_arm:
        return settings
    if len({*map(len, multi_arm)}) > 1 or (logged_arms and len(logged_arms) == 2):
        raise ValueError("the arms differ in number; list them all as `action_labels` in [columns]")
    if graph and len(graph.arms) == 2:
        settings["graph"] = f"{graph.text}\n{format_arms_setting(multi_arm[0])}"
    return {"columns": build_default_columns(multi_arm[0]), **settings}


class Study(Settings):
    """A validated study file. Its fields are the file's settings; see docs/study-file.md."""

    format_version: Literal[1] = 1
    name: str = DEFAULT_STUDY_NAME
    # True if the trial holds no real participant's data. Every report then says so.
    synthetic: bool = False
    # True if the trial was simulated from real participants' data.
    simulated: bool = False
    slots: int = Field(ge=1, le=limits.MAX_SLOTS)
    days: int | None = Field(default=None, ge=1, le=limits.MAX_DAYS)
    # Arm labels, the reference first, if neither [columns] nor the graph gives them.
    arms: tuple[CellLabel, ...] | None = Field(None, min_length=2, max_length=limits.MAX_ARMS)
    # A preset name or graph text. A path is replaced by the text of its file.
    graph: str | None = None
    # Treatment probability where the algorithm lacks an input. Default: uniform over the arms,
    # within the algorithm's bounds.
    fallback_probability: Probability | None = None
    columns: Columns = Field(default_factory=lambda: Columns.model_validate(DEFAULT_COLUMNS))
    outcome: Outcome | None = None
    features: dict[str, Feature] = Field(default_factory=dict)
    algorithm: _AlgorithmSection = None
    updates: Schedule = Field(default_factory=Schedule)
    changes: tuple[Change, ...] = Field(default=(), max_length=MAX_CHANGES)
    audit: AuditSettings = Field(default_factory=AuditSettings)
    effects: EffectsSettings = Field(default_factory=EffectsSettings)
    service: ServiceSettings = Field(default_factory=ServiceSettings)
    monitor: MonitorSettings = Field(default_factory=MonitorSettings)

    @model_validator(mode="before")
    @classmethod
    def _resolve_graph(cls, settings: Any, info: ValidationInfo) -> Any:
        """Read the graph, which `[algorithm]` may also name, and default `slots` from it."""
        if not isinstance(settings, Mapping):
            return settings
        settings, algorithm = dict(settings), settings.get("algorithm")
        if isinstance(algorithm, Mapping) and "graph" in algorithm:
            settings["algorithm"] = algorithm = dict(algorithm)
            if settings.setdefault("graph", graph := algorithm.pop("graph")) != graph:
                raise ValueError("name the graph once, at the top of the file")
        if info.context == SAVED_RESULT_CONTEXT:
            return settings
        if not isinstance(settings.get("graph"), str | Path | Graph):
            return _propagate_arms(settings, None)
        graph = read_graph(settings["graph"])
        settings["graph"] = graph.text
        if settings.setdefault("slots", graph.slots) != graph.slots:
            raise ValueError(
                f"the graph has {graph.slots} slots a day, but the study has {settings['slots']}"
            )
        return _propagate_arms(settings, graph)

    @model_validator(mode="after")
    def _validate_sections(self, info: ValidationInfo) -> Self:
        if self.outcome is None and self.graph is None:
            raise ValueError(
                "[outcome] is missing; give the `column` that the algorithm learns from"
            )
        dates = [change.date.toordinal() for change in self.changes if change.date]
        days = [change.day for change in self.changes if change.day]
        if (dates and days) or any(earlier >= later for earlier, later in pairwise(dates or days)):
            raise ValueError("list [[changes]] in order, and all by `date` or all by `day`")
        if info.context != SAVED_RESULT_CONTEXT:
            unlagged = [
                name for name in self.variables.by_name if not self.variables.resolve_node(name).lag
            ]
            if max(map(len, [unlagged, *(self.get_outcome_terms() or ())])) > limits.MAX_FEATURES:
                raise ValueError(f"there are more than {limits.MAX_FEATURES} features or terms")
        return self

    @property
    def origin(self) -> str:
        """The label for the data in outputs: "synthetic", "simulated", or "" for a real trial."""
        return "synthetic" if self.synthetic else "simulated" if self.simulated else ""

    @cached_property
    def causal_graph(self) -> Graph | None:
        return None if self.graph is None else read_graph(self.graph)

    @cached_property
    def variables(self) -> Variables:
        sections = StudySections(
            slot_count=self.slots,
            graph=self.causal_graph,
            columns=self.columns,
            outcome=self.outcome,
            features=self.features,
            algorithm=self.algorithm,
            audit=self.audit,
            analysed_terms=self.get_analysed_terms(),
        )
        return build_variables(sections)

    @property
    def distal_transform(self) -> ColumnTransform | None:
        """The distal outcome's transform: that of the feature of that name, or the identity."""
        feature = self.features.get(name := self.effects.distal or "")
        if isinstance(feature, ColumnTransform):
            return feature
        return ColumnTransform(column=name) if name else None

    def get_analysed_terms(self) -> list[str]:
        """Return the terms of `[effects]` to read from the log. Most commands need none."""
        return []

    def build_questions(self) -> list[Question]:
        """Build the audit's questions. One without an arm suffix applies to each active arm."""
        suffixes = build_arm_suffixes(self.variables.arms)
        texts = (
            text + suffix
            for text in self.audit.questions
            for suffix in ([""] if ARM_SEPARATOR in text else suffixes)
        )
        questions = (parse_question(text, self.variables) for text in texts)
        return list({question.name: question for question in questions}.values())

    def get_outcome_terms(self) -> tuple[list[str], list[str]] | None:
        """Return the outcome model's baseline and advantage terms; None if the graph gives them."""
        explicit_terms = [
            getattr(self.audit, part) or getattr(self.algorithm, part, None)
            for part in ("baseline", "advantage")
        ]
        if self.graph and not any(explicit_terms):
            return None
        state_features = [
            name
            for name, feature in self.features.items()
            if getattr(feature, "seen", None) not in ("after", "night")
        ]
        defaults = [INTERCEPT, *state_features, *self.audit.get_question_features()]
        baseline, advantage = (list(dict.fromkeys(terms or defaults)) for terms in explicit_terms)
        return baseline, advantage

    def to_dict(self) -> dict[str, Any]:
        """Dump the explicitly set values, as they would appear in a study file."""
        return dump_settings(self)

    def to_record(self) -> dict[str, Any]:
        """Dump the settings for a saved result, including defaults and excluding paths."""
        return self.model_dump(mode="json", exclude={"audit": {"testbed"}})

    def replace_settings(self, **settings: Any) -> Study:
        """Return a revalidated copy with these settings and entire sections replaced."""
        return validate_settings({**self.to_dict(), **settings}, type(self), "The study")

    def merge_settings(self, **sections: Any) -> Study:
        """Return a revalidated copy in which each dictionary is merged into its section."""
        current = self.to_dict()
        merged = {
            name: {**current.get(name, {}), **value} if isinstance(value, dict) else value
            for name, value in sections.items()
        }
        return self.replace_settings(**merged)


class AnalysedStudy(Study):
    """A study whose variables include the terms of its primary analysis."""

    def get_analysed_terms(self) -> list[str]:
        return self.effects.get_terms()


def build_analysed_study(study: Study, **settings: Any) -> Study:
    """Build an `AnalysedStudy`, overriding `[effects]` with the `settings` that are not None."""
    current = study.to_dict()
    overrides = drop_none_values(settings)
    return validate_settings(
        {**current, "effects": current.get("effects", {}) | overrides}, AnalysedStudy, "The study"
    )


StudySource = str | Path | Mapping[str, Any] | Study


def read_study(source: StudySource) -> Study:
    """Read a study from a TOML file, a preset name or a dictionary of the same settings."""
    if isinstance(source, Study):
        return source
    if isinstance(source, Mapping):
        return validate_settings(source, Study, "The study")
    settings, directory = read_toml(source), Path(source).parent
    # Paths in a study file are relative to its directory.
    for section in settings, settings.get("algorithm"):
        if isinstance(section, dict) and isinstance(graph := section.get("graph"), str):
            is_text = "->" in graph
            if not is_text and (directory / graph).is_file():
                section["graph"] = directory / graph
    if isinstance(audit := settings.get("audit"), dict) and isinstance(audit.get("testbed"), str):
        audit["testbed"] = str(directory / audit["testbed"])
    return validate_settings(settings, Study, str(source))

"""Settings models for the smaller sections of a study file."""

import datetime
from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from jitaikit.core.derivations import Clock, Dosage, RunningMean
from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.core.model.terms import parse_term
from jitaikit.core.schedule import WEEKDAYS
from jitaikit.study.questions import ARM_SEPARATOR, OVERALL_QUESTION, parse_question
from jitaikit.utils import limits
from jitaikit.utils.settings import ArmProbabilities, Settings, as_list

MAX_QUESTIONS = MAX_PROBES = 64
MAX_CHANGES = 20
# Terms of `[effects]` that need no column: the participant day and the slot, both starting at 1.
TIME_TERMS = "day", "slot"
# The value of `numerator` that selects the logged probability.
PROBABILITY_NUMERATOR = "probability"


class LoggedFeature(ColumnTransform):
    """An entry of `[features]` that is read from a column of the log."""

    kind: Literal["column"] = "column"
    # The phase from which the algorithm observes the value. Default: the graph's, or "before".
    seen: Literal["morning", "before", "after", "night"] | None = None


def _get_feature_tag(feature: Any) -> Any:
    kind = (
        feature.get("kind", "column")
        if isinstance(feature, dict)
        else getattr(feature, "kind", None)
    )
    return "clock" if kind in ("slot", "day") else kind


Feature = Annotated[
    Annotated[LoggedFeature, Tag("column")]
    | Annotated[Dosage, Tag("dosage")]
    | Annotated[RunningMean, Tag("running-mean")]
    | Annotated[Clock, Tag("clock")],
    Discriminator(
        _get_feature_tag,
        custom_error_type="kind",
        custom_error_message="must be a table whose kind is "
        '"column", "dosage", "running-mean", "slot" or "day"',
    ),
]


class CostSettings(Settings):
    """A cost of treating, charged when every feature in `above` exceeds its threshold."""

    amount: float
    # Thresholds by feature, in the feature's units before centring and scaling.
    above: dict[str, float] = Field(default_factory=dict)


class Outcome(ColumnTransform):
    """The `[outcome]` section. The reward is the outcome minus the costs."""

    costs: tuple[CostSettings, ...] = ()
    # "night" means one outcome per day. Default: the graph's phase, or "after".
    seen: Literal["after", "night"] | None = None


class Change(Settings):
    """An entry of `[[changes]]`: algorithm settings that apply from a date or a participant day."""

    date: datetime.date | None = None
    day: int | None = Field(default=None, ge=2, le=limits.MAX_DAYS)
    algorithm: dict[str, Any] = Field(min_length=1)

    @model_validator(mode="after")
    def _validate_change(self) -> Self:
        if (self.date is None) == (self.day is None):
            raise ValueError(
                "give either the `date` or the participant's `day` from which the change applies"
            )
        if fixed := self.algorithm.keys() & {"name", "pooled", "graph", "outcome", "learns_from"}:
            raise ValueError(f"an algorithm's `{min(fixed)}` cannot change during a trial")
        return self

    @property
    def start_label(self) -> str:
        return str(self.date or f"each participant's day {self.day}")


class ServiceSettings(Settings):
    """The `[service]` section."""

    # A day closes at this time on the next day, in the westernmost participant's time zone.
    closes_at: datetime.time = datetime.time(3)


class MonitorSettings(Settings):
    """The `[monitor]` section: thresholds of the monitor's checks."""

    # Limits per participant in any seven days. Without a maximum, treating at over 90% of slots
    # gives a warning.
    most_messages_a_week: int | None = Field(default=None, ge=0)
    fewest_messages_a_week: int = Field(default=1, ge=0)
    # Number of initial participant days without randomisation.
    baseline_days: int = Field(default=0, ge=0)
    # Minimum duration of a problem that is reported for a single participant.
    days: int = Field(default=2, ge=1)
    # Maximum policy lag beyond the schedule.
    nights_behind: int = Field(default=1, ge=0)
    # Weekdays without randomisation.
    days_off: tuple[str, ...] = ()
    # The date that the log should reach. An export sets it to the last day that the server closed.
    as_of: datetime.date | None = None

    @field_validator("days_off")
    @classmethod
    def _normalise_weekdays(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        weekdays = tuple(map(str.capitalize, names))
        if set(weekdays) - set(WEEKDAYS):
            raise ValueError(
                f'list weekdays by name, as ["Saturday", "Sunday"]; got {", ".join(names)}'
            )
        return weekdays


class AuditSettings(Settings):
    """The `[audit]` section."""

    questions: tuple[str, ...] = Field(
        default=(OVERALL_QUESTION,), min_length=1, max_length=MAX_QUESTIONS
    )
    score: Literal["smoothed", "plain"] = "smoothed"
    delta: float = Field(default=0.4, gt=0, le=0.5)
    gamma: float = Field(default=0.75, ge=0, le=1)
    # The terms of the outcome's null model. Default: the algorithm's, the graph's or every feature.
    baseline: tuple[str, ...] | None = None
    advantage: tuple[str, ...] | None = None
    probes: dict[str, Annotated[tuple[float, ...], BeforeValidator(as_list)]] = Field(
        default_factory=dict
    )
    # A testbed directory. The null environments are then that testbed without the action's effects.
    testbed: str | None = None
    # For an algorithm that makes random draws: their seed, if known, and the forecast column.
    algorithm_seed: int | None = None
    forecast_column: str = "advantage"

    @model_validator(mode="after")
    def _validate_questions_and_probes(self) -> Self:
        question_keys = {
            (
                frozenset(question.factors) or question.name,
                question.name.partition(ARM_SEPARATOR)[2],
            )
            for question in map(parse_question, self.questions)
        }
        if len(question_keys) < len(self.questions):
            raise ValueError("a question is listed twice in `questions`")
        if not 1 <= (probe_count := prod(map(len, self.probes.values()))) <= MAX_PROBES:
            raise ValueError(
                f"probes must make from 1 to {MAX_PROBES} combinations; got {probe_count}"
            )
        return self

    def get_question_features(self) -> list[str]:
        """Return the names of the features in the questions."""
        return [name for text in self.questions for name in parse_question(text).features]


class EffectsSettings(Settings):
    """The `[effects]` section: the primary analysis, which `effects` runs and `size` simulates."""

    moderators: tuple[str, ...] = Field(default=(), max_length=limits.MAX_FEATURES)
    controls: tuple[str, ...] = Field(default=(), max_length=limits.MAX_FEATURES)
    # Default: a ratio for binary and count outcomes, and otherwise a difference.
    scale: Literal["difference", "ratio"] | None = None
    # The probability at which the action is centred: a number or a column. With more than two arms,
    # one number per arm; the default is then uniform.
    numerator: float | str | ArmProbabilities = 0.5
    # Pair each decision with the outcome this many decisions later, or days for a daily outcome.
    lag: int = Field(default=0, ge=0, le=limits.MAX_DAYS * limits.MAX_SLOTS)
    # The column of an end-of-trial outcome, which replaces the study's outcome.
    distal: str | None = Field(default=None, min_length=1)

    @field_validator("numerator", mode="before")
    @classmethod
    def _parse_numerator(cls, value: Any) -> Any:
        try:
            if isinstance(value, str) and "," in value:
                return tuple(map(float, value.split(",")))
            probability = float(value)
        except TypeError, ValueError:
            return value
        if not 0.001 <= probability <= 0.999:
            raise ValueError(
                f"give a column's name, or a number from 0.001 to 0.999; got {probability:g}"
            )
        return probability

    @model_validator(mode="after")
    def _validate_analysis(self) -> Self:
        if self.distal and (self.lag or self.scale == "ratio" or self.numerator != 0.5):
            raise ValueError("a distal effect is a difference, and has no lag or numerator")
        if len(set(self.moderators)) < len(self.moderators):
            raise ValueError("a moderator is listed twice in `moderators`")
        for text in self.get_terms():
            if any(node.slot and not node.lag for node in parse_term(text)):
                raise ValueError(f"{text!r} names a slot of today; give the variable alone")
        return self

    def get_terms(self) -> list[str]:
        """Return the moderators, the controls and any numerator column."""
        terms = [*self.moderators, *self.controls]
        if isinstance(self.numerator, str) and self.numerator != PROBABILITY_NUMERATOR:
            terms.append(self.numerator)
        return terms

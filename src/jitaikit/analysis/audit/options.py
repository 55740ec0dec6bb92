"""Audit options, and their resolution to a plan for a given log and study."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from jitaikit.algorithms.custom.loader import get_object_name, load_object
from jitaikit.algorithms.custom.settings import CustomAlgorithm
from jitaikit.analysis.audit.scores import ScoreFunction
from jitaikit.causal.testbed import Testbed
from jitaikit.io.stored_keys import to_stored_keys
from jitaikit.io.tables import TableSource
from jitaikit.parallel.execution import Execution
from jitaikit.study.study import StudySource, read_study
from jitaikit.testbeds.storage import read_testbed
from jitaikit.trial.loader import read_trial
from jitaikit.trial.trial import Trial
from jitaikit.utils import limits
from jitaikit.utils.settings import Settings, drop_none_values, validate_settings

NullFit = Literal["pooled", "flat", "paper", "sharp"]
StatisticName = Literal["forecast", "count"]


class AuditOptions(Settings):
    """The validated options of an audit that are not settings of the study."""

    resamples: int = Field(default=500, ge=1, le=limits.MAX_RESAMPLES)
    seed: int = 0
    null_fit: NullFit = "pooled"
    # The trial-level test statistic.
    verdict: StatisticName = "forecast"
    # Add time trends to the null model's baseline and remaining effects.
    drift: bool = False
    # Block length, in decisions, for resampling residuals; None keeps their logged order.
    block: int | None = Field(default=None, ge=1, le=1_000_000)
    # Draw each null trial's participants with replacement.
    bootstrap: bool = False
    # If the log does not replay, also resample the declared algorithm, without p-values.
    as_intended: bool = False
    # Names of the custom algorithm and score function, recorded in run.json.
    custom_algorithm: str | None = None
    custom_score: str | None = None

    def to_record(self) -> dict[str, Any]:
        return to_stored_keys(AuditOptions, self.model_dump(mode="json"))


class AuditPlan(NamedTuple):
    """The loaded inputs of an audit."""

    trial: Trial
    options: AuditOptions
    testbed: Testbed | None
    custom_score: ScoreFunction | None
    execution: Execution


class AuditArguments(NamedTuple):
    """The parsed arguments of an audit, before any file or object is loaded."""

    # Overrides of the study's [audit] section.
    settings: dict[str, Any]
    options: AuditOptions
    custom_score: str | ScoreFunction | None
    execution: Execution


def parse_audit_options(
    questions: Sequence[str] | None = None,
    score: str | ScoreFunction | None = None,
    delta: float | None = None,
    gamma: float | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    execution: Execution | None = None,
    **options: Any,
) -> AuditArguments:
    """Parse the options shared by all commands that run audits.

    `options` are fields of `AuditOptions`.
    """
    custom_score = None if score in (None, "smoothed", "plain") else score
    overrides = {
        "questions": questions,
        "score": None if custom_score else score,
        "delta": delta,
        "gamma": gamma,
    }
    return AuditArguments(
        drop_none_values(overrides),
        validate_settings(
            {**options, "custom_score": get_object_name(custom_score)}, AuditOptions, "The audit"
        ),
        custom_score,
        execution or Execution(jobs, cluster),
    )


def plan_audit(
    log: TableSource,
    study: StudySource,
    *,
    testbed: str | Path | None = None,
    algorithm: Any = None,
    **options: Any,
) -> AuditPlan:
    """Load the log, study, testbed and custom score. `options` go to `parse_audit_options`."""
    loaded_study, arguments = read_study(study), parse_audit_options(**options)
    if arguments.settings:
        loaded_study = loaded_study.merge_settings(audit=arguments.settings)
    testbed = testbed or loaded_study.audit.testbed
    loaded_testbed = read_testbed(Path(testbed)) if testbed else None
    trial = read_trial(log, loaded_study, algorithm, is_algorithm_required=False)
    audit_options = arguments.options
    if isinstance(settings := trial.algorithm.settings, CustomAlgorithm):
        name = settings.name.removeprefix("python:")
        audit_options = audit_options.model_copy(update={"custom_algorithm": name})
    custom_score = load_object(arguments.custom_score)
    return AuditPlan(trial, audit_options, loaded_testbed, custom_score, arguments.execution)

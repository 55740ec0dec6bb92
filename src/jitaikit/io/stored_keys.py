"""The keys under which record fields are saved in `run.json` and `draws.npz`."""

from collections.abc import Mapping
from typing import Any

# Record class name -> field name -> stored key, where the two differ. Stored keys are part of
# the file format, so a renamed field needs an entry here.
_STORED_KEYS = frozendict(
    AuditOptions={"custom_algorithm": "own_algorithm", "custom_score": "own_score"},
    Benefit={"standard_errors": "errors", "decision_count": "decisions"},
    LogSummary={
        "decision_count": "decisions",
        "treated_count": "treated",
        "missing_outcome_counts": "missing",
        "fallback_count": "fallbacks",
        "unlearned_count": "unlearned",
        "off_schedule_count": "off_schedule",
        "action_mismatch": "mismatch",
        "deterministic_count": "certain",
        "has_differential_missingness": "missing_by_action",
    },
    LoggedTestResult={
        "participant_count": "participants",
        "decision_count": "decisions",
        "pattern_z_score": "lean",
        "probability_contrast": "leaning",
        "reference_probability": "middle",
    },
    QuestionDraws={
        "group_mask": "high",
        "example_group_mask": "example_high",
        "bootstrap_indices": "drawn",
        "is_between_participants": "compares_people",
        "is_log_based_null": "in_logs_own_world",
    },
    ReplayCheck={
        "unchecked_count": "unchecked",
        "first_mismatch": "first",
        "has_derived_feature_mismatch": "recomputed",
    },
    SelectionCounts={
        "available_count": "available",
        "deterministic_count": "certain",
        "censored_count": "too_late",
        "missing_moderator_count": "lacking_moderator",
        "arm_decision_counts": "arms",
        "missing_outcome_counts": "missing",
        "is_missing_by_action": "missing_by_action",
        "imputed_counts": "filled",
    },
)


def to_stored_keys(record_type: type, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the field names of `record_type` in `fields` by their stored keys."""
    keys = _STORED_KEYS[record_type.__name__]
    return {keys.get(name, name): value for name, value in fields.items()}


def from_stored_keys[Record](record_type: type[Record], stored: Mapping[str, Any]) -> Record:
    """Construct a `record_type` from values under their stored keys."""
    names = {key: name for name, key in _STORED_KEYS[record_type.__name__].items()}
    return record_type(**{names.get(key, key): value for key, value in stored.items()})

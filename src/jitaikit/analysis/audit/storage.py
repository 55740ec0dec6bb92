"""Storage of an audit record: its settings in `run.json`, and its arrays in `draws.npz`."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from jitaikit.analysis.audit.logged_probabilities import LoggedTestResult
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.record import AuditRecord, ProbeDraws, QuestionDraws
from jitaikit.analysis.audit.scores import Scores
from jitaikit.analysis.audit.tables import build_participant_table
from jitaikit.analysis.effects.benefit import Benefit
from jitaikit.core.model.terms import parse_term
from jitaikit.errors import InputError
from jitaikit.io.outputs import FORMAT_VERSION, write_run_record
from jitaikit.io.stored_keys import from_stored_keys, to_stored_keys
from jitaikit.study.questions import parse_question
from jitaikit.study.study import SAVED_RESULT_CONTEXT, Study
from jitaikit.trial.log_checks import LogSummary
from jitaikit.trial.replay import ReplayCheck, ReplayMismatch
from jitaikit.utils.input_tracking import register_input_file
from jitaikit.utils.settings import drop_none_values, validate_settings

# Limit on release 0.1's `excess_treatment`, in standard deviations. Beyond it, the actions do not
# follow the logged probabilities.
_MAX_EXCESS_TREATMENT = 4.5
# For each `Scores` field of `QuestionDraws`, the keys of its arrays in `draws.npz`.
_SCORE_KEYS = frozendict(
    observed=("score", "size", "good_days"),
    null=("null_score", "null_size", "null_good_days"),
    bootstrapped=("drawn_score", "drawn_size", "drawn_good_days"),
)


def _decode_question_draws(arrays: dict[str, Any]) -> QuestionDraws:
    fields: dict[str, Any] = {
        name: Scores(*map(arrays.pop, keys))
        for name, keys in _SCORE_KEYS.items()
        if keys[0] in arrays
    }
    # Flags are stored as zero-dimensional arrays.
    fields |= {key: bool(array) for key, array in arrays.items() if not array.ndim}
    return from_stored_keys(QuestionDraws, {**arrays, **fields})


def _get_questions_without_effect_term(study: Study, run: dict[str, Any]) -> list[str]:
    """Return the stored list, or derive it for release 0.1, which did not save it."""
    if "idle_questions" in run:
        return run["idle_questions"]
    if run["testbed"] or not (terms := study.get_outcome_terms()):
        return []
    advantage_terms = list(map(parse_term, terms[1]))
    return [
        name
        for name in run["questions"]
        if not any(map(parse_question(name).is_term_tested, advantage_terms))
    ]


def _get_no_verdict_reason(run: dict[str, Any]) -> str | None:
    """Return the stored reason, or derive it for release 0.1, which could give invalid p-values."""
    if "withheld" in run:
        return run["withheld"]
    if run["replay"]["status"] == "departs":
        reason = "the declared algorithm does not give back the log"
    elif abs(run["replay"].get("excess_treatment", 0)) > _MAX_EXCESS_TREATMENT:
        reason = "the log's actions do not follow its probabilities"
    else:
        return None
    return (
        f"an earlier version saved this audit with p-values that are not valid, since {reason}. "
        "They are left out: audit the log again."
    )


def _encode_logged_result(result: LoggedTestResult) -> dict[str, float | None]:
    fields = to_stored_keys(LoggedTestResult, result._asdict())
    return {key: None if np.isnan(value) else value for key, value in fields.items()}


def _decode_logged_result(fields: dict[str, Any]) -> LoggedTestResult:
    return from_stored_keys(LoggedTestResult, drop_none_values(fields))


def write_audit_record(record: AuditRecord, directory: Path) -> None:
    """Write `record` to `draws.npz` and `run.json` in `directory`."""
    arrays: dict[str, Any] = {"days": record.day_counts, "forecast": record.forecast}
    for index, draws in enumerate(record.questions.values()):
        fields = to_stored_keys(QuestionDraws, vars(draws))
        fields = {key: value for key, value in fields.items() if value is not False}
        for name, keys in _SCORE_KEYS.items():
            if scores := fields.pop(name):
                fields |= zip(keys, scores, strict=True)
        arrays |= {
            f"question{index}.{key}": value for key, value in fields.items() if value is not None
        }
    if record.probes:
        arrays |= {f"probes.{name}": array for name, array in vars(record.probes).items()}
    if record.probability is not None:
        arrays["probability"] = record.probability
        arrays |= {
            f"group{record.question_names.index(name)}": group
            for name, group in record.groups.items()
        }
    np.savez(directory / "draws.npz", **arrays)
    check, logged_results = record.replay_check, record.logged_test_results
    write_run_record(
        directory,
        "audit",
        {
            "seed": record.options.seed,
            "test": record.test_name,
            "as_intended": record.options.as_intended,
            "input_hash": record.log_hash,
            "draws_sha256": _compute_sha256(directory / "draws.npz"),
            "settings": record.options.to_record(),
            "replay": {
                **to_stored_keys(ReplayCheck, asdict(check)),
                "first": check.first_mismatch and check.first_mismatch._asdict(),
            },
            "log": record.log_summary and to_stored_keys(LogSummary, asdict(record.log_summary)),
            "logged_test": logged_results
            and {name: _encode_logged_result(result) for name, result in logged_results.items()},
            "withheld": record.no_verdict_reason,
            "benefit": record.benefit and to_stored_keys(Benefit, record.benefit._asdict()),
            "excluded_rows": record.excluded_row_counts,
            "first_date": record.first_date,
            "testbed": record.testbed,
            "graph_equations": record.graph_equations,
            "idle_questions": record.questions_without_effect_term,
            "first_thresholds": record.original_thresholds,
            **({"versions": record.versions} if record.versions else {}),
            "questions": list(record.questions),
            "participants": record.participants,
            "study": record.study.to_record(),
        },
    )


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _make_mismatch_error(directory: Path) -> InputError:
    return InputError(
        f"The draws.npz in {directory} is not the one that was saved with its run.json, so its "
        "results would be mislabelled. Restore the original file, or audit the log again."
    )


def _is_consistent_with_saved_table(record: AuditRecord, directory: Path) -> bool:
    """Compare the draws with `participants.csv`, for release 0.1, which saved no hash of them."""
    shape = len(record.participants), record.options.resamples
    if any(draws.null.score.shape != shape for draws in record.questions.values()):
        return False
    if not (path := directory / "participants.csv").is_file():
        return True
    saved = pd.read_csv(path)
    rebuilt = build_participant_table(replace(record, no_verdict_reason=None))
    return len(saved) == len(rebuilt) and not any(
        (abs(saved[name] - rebuilt[name]) > 1e-6).any() for name in {"score", "fraction"} & {*saved}
    )


def read_audit_record(directory: Path) -> AuditRecord:
    """Read the audit that this or an earlier release saved in `directory`.

    Raises `InputError` if the files are incomplete, from different runs, or in a newer format.
    """
    try:
        run = json.loads(register_input_file(directory / "run.json").read_bytes())
        if run["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{directory} was saved by a later jitaikit (format version "
                f"{run['format_version']}; the maximum is {FORMAT_VERSION}). Upgrade to open it."
            )
        draws_hash = _compute_sha256(register_input_file(directory / "draws.npz"))
        if run.get("draws_sha256") not in (None, draws_hash):
            raise _make_mismatch_error(directory)
        with np.load(directory / "draws.npz") as file:
            arrays = dict(file)

        def select_arrays(prefix: str) -> dict[str, Any]:
            return {
                key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)
            }

        mismatch = run["replay"]["first"]
        study = validate_settings(run["study"], Study, str(directory), SAVED_RESULT_CONTEXT)
        replay = {key: value for key, value in run["replay"].items() if key != "excess_treatment"}
        logged_results = {
            name: _decode_logged_result(fields)
            for name, fields in (run.get("logged_test") or {}).items()
        }
        record = AuditRecord(
            study=study,
            options=from_stored_keys(AuditOptions, run["settings"]),
            replay_check=from_stored_keys(
                ReplayCheck, {**replay, "first": mismatch and ReplayMismatch(**mismatch)}
            ),
            log_hash=run["input_hash"],
            participants=tuple(run["participants"]),
            day_counts=arrays["days"],
            forecast=arrays["forecast"],
            questions={
                name: _decode_question_draws(select_arrays(f"question{index}."))
                for index, name in enumerate(run["questions"])
            },
            probes=ProbeDraws(**select_arrays("probes.")) if select_arrays("probes.") else None,
            excluded_row_counts=run["excluded_rows"],
            first_date=run["first_date"],
            testbed=run["testbed"],
            graph_equations=tuple(run.get("graph_equations", ())),
            questions_without_effect_term=tuple(_get_questions_without_effect_term(study, run)),
            original_thresholds=run["first_thresholds"] and tuple(run["first_thresholds"]),
            versions=run["versions"],
            log_summary=from_stored_keys(LogSummary, run["log"]) if run.get("log") else None,
            logged_test_results=logged_results or None,
            probability=arrays["probability"] if logged_results else None,
            groups={
                name: arrays[f"group{index}"]
                for index, name in enumerate(logged_results)
                if f"group{index}" in arrays
            },
            no_verdict_reason=_get_no_verdict_reason(run),
            benefit=from_stored_keys(Benefit, run["benefit"]) if run.get("benefit") else None,
        )
        if "draws_sha256" not in run and not _is_consistent_with_saved_table(record, directory):
            raise _make_mismatch_error(directory)
        return record
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise InputError(
            f"{directory} does not contain a complete saved audit ({error})."
        ) from error

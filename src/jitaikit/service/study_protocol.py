"""The study stored in a trial's database, its amendments, and the trial's secret randomness."""

import hashlib
import hmac
import json
from typing import Any

from jitaikit.algorithms.custom.settings import CustomAlgorithm, get_code_name
from jitaikit.errors import InputError
from jitaikit.service.trial_state import TrialState
from jitaikit.study.algorithm import StudyAlgorithm
from jitaikit.study.study import read_study

HMAC_BIT_COUNT = 52


def derive_hmac_bits(secret: str, *labels: str | int) -> int:
    """Derive an integer of `HMAC_BIT_COUNT` bits from `labels` by HMAC-SHA256.

    It is unpredictable without `secret`, and does not reveal `secret`.
    """
    digest = hmac.digest(secret.encode(), json.dumps(labels).encode(), hashlib.sha256)
    return int.from_bytes(digest[:8]) >> (64 - HMAC_BIT_COUNT)


def derive_algorithm_seed(secret: str) -> int:
    """Derive the seed of the served algorithm, which a replay of the export must also use."""
    return derive_hmac_bits(secret, "algorithm")


def serialise_study(algorithm: StudyAlgorithm) -> dict[str, Any]:
    """Return the study's settings to store. Raise `InputError` if `algorithm` cannot be served."""
    settings, algorithm_settings = algorithm.study.to_dict(), algorithm.settings
    name = algorithm_settings.name
    settings.get("audit", {}).pop("testbed", None)
    if algorithm.uses_intended_actions:
        raise InputError(
            f"{name} learns from its planned actions for skipped or unavailable slots, which a "
            "live trial's log does not contain. Serve brlsvi instead."
        )
    if isinstance(algorithm_settings, CustomAlgorithm):
        if not algorithm.follows_schedule:
            raise InputError(
                "Rewards can be delayed in a live trial, so a batched algorithm must learn from "
                "`day.arrived`, change its policy only if `day.updates`, and set "
                "`follows_schedule = True`."
            )
        settings["algorithm"] = {"name": name, "settings": algorithm_settings.settings}
        settings["updates"] = algorithm.schedule.model_dump(exclude_defaults=True)
    return settings


def is_amendment(
    stored_settings: dict[str, Any], new_settings: dict[str, Any], state: TrialState
) -> bool:
    """Return True if `new_settings` amend the stored study, and False if they are the same study.

    Raises
    ------
    InputError
        If they differ in anything but `[[changes]]` that are dated after the last decision.
    """
    old_study, new_study = read_study(stored_settings), read_study(new_settings)
    old_record, new_record = old_study.to_record(), new_study.to_record()
    for record in old_record, new_record:
        record["algorithm"]["name"] = get_code_name(record["algorithm"]["name"])
    if old_record == new_record:
        return False
    changed_keys = [key for key in old_record if old_record[key] != new_record[key]]
    last_decision_ordinal = max(
        (
            participant.get_ordinal(participant.last_decision.day)
            for participant in state.participants
            if participant.last_decision.day
        ),
        default=0,
    )
    old_past_changes, new_past_changes = (
        [
            change
            for change in study.changes
            if not change.date or change.date.toordinal() <= last_decision_ordinal
        ]
        for study in (old_study, new_study)
    )
    if changed_keys != ["changes"] or old_past_changes != new_past_changes:
        raise InputError(
            "The study is not the one that this trial has run: it differs in "
            f"{', '.join(changed_keys)}. Restore it. To amend the algorithm's settings, add "
            "[[changes]] with a `date` after that of every decision so far."
        )
    return True

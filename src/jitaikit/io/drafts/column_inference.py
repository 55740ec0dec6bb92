"""Heuristics that infer the roles of a log's columns from names and values, for drafts only."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from scipy.optimize import linear_sum_assignment

from jitaikit.errors import InputError
from jitaikit.io.dates import SECONDS_PER_DAY, has_time_of_day
from jitaikit.io.formats.sheets import normalise_column_name
from jitaikit.io.logs.timing import detect_misaligned_days
from jitaikit.io.tables import CellError, Table
from jitaikit.utils.arrays import Array
from jitaikit.utils.limits import MAX_ARMS

# Roles are assigned to columns in this order.
_ROLE_KEYWORDS = frozendict(
    participant="participant subject user person patient id pid uid userid usubjid subjid ptid",
    probability="probability prob p pi propensity randprob trtprob ptreat pt",
    available="available availability avail",
    in_study="instudy enrolled",
    action="action send sent treat treated treatment trt a prompt prompted intervention arm",
    outcome="outcome reward y response",
    day="day studyday",
    slot="slot window occasion tod k",
    counter="decision counter t point time step",
    date="date datetime timestamp time utime day",
)
# Tokens that do not lower a column name's score, for any role and for the probability role.
_STOP_TOKENS = {"id", "index", "number", "no", "num", "is", "of", "in", "study", "decision", "mrt"}
_PROBABILITY_TOKENS = {"action", "rand", "randomization", "randomisation", "treatment", "send", "a"}
# For privacy, a draft quotes only labels that several participants have, in columns with few.
_MIN_PARTICIPANTS_PER_LABEL, _MAX_LABELS = 3, 48
# Matches a label such as "not sent", but not an address, a phone number or a sentence.
_LABEL_PATTERN = re.compile(r"(?!.*\d{4})(?=.{1,24}$)[\w:+-]+( [\w:+-]+)?")
_REFERENCE_PATTERN = re.compile(r"(?i)0|control|reference|usual.care|no(ne|thing)?|not?[ _-].*")


class InferredSetting(NamedTuple):
    """One setting of a draft study file.

    Attributes
    ----------
    value : object
        The inferred value, or None if the log does not determine it.
    description : str
        Text of the comment above the setting.
    example : object
        Placeholder for the commented-out setting, if `value` is None.
    """

    value: Any
    description: str
    example: Any = "COLUMN"


def get_common_labels(table: Table, column: str, id_column: str | None) -> list[str]:
    """Return the labels in `column`, most frequent first.

    Free text, and labels rare enough to identify a participant, are omitted.
    """
    texts, codes = table.factorise_column(column)
    if len(texts) > _MAX_LABELS:
        return []
    # Without ids, contiguous blocks of rows substitute for participants.
    groups = (
        table.factorise_column(id_column)[1]
        if id_column
        else np.arange(len(table)) * _MIN_PARTICIPANTS_PER_LABEL * 3 // len(table)
    )
    counts = pd.Series(groups).groupby(codes).agg(["nunique", "size"]).sort_values("size")[::-1]
    common_mask = counts["nunique"] >= max(min(_MIN_PARTICIPANTS_PER_LABEL, groups.max() + 1), 2)
    return [texts[i] for i in counts.index[common_mask] if _LABEL_PATTERN.fullmatch(texts[i])]


def _infer_slot_labels(
    table: Table, column: str, labels: list[str], seconds: Array | None
) -> InferredSetting:
    """Order `labels` by median time of day, if `seconds`, with shape (row_count,), has times."""
    description = "the slots, in the order of the day"
    if not labels or seconds is None or not has_time_of_day(seconds):
        return InferredSetting(None, description, labels or ["NAME"])
    times_of_day = pd.Series(seconds % SECONDS_PER_DAY)
    medians = times_of_day.groupby(table.encode_labels(column, labels)).median()
    ordered_labels = sorted(labels, key=lambda label: medians[labels.index(label)])
    return InferredSetting(ordered_labels, description)


def infer_settings(table: Table) -> dict[str, InferredSetting]:
    """Infer the settings of ``[columns]``, as well as `slots` and `outcome`, in output order."""
    roles = _assign_roles(table)
    settings = {
        "participant": InferredSetting(
            roles.get("participant"), "the column of participants' ids, unless each has one row"
        ),
        "action": InferredSetting(
            roles.get("action"), "the action drawn: 1 if treated and 0 if not, or an arm"
        ),
    }
    arms = _infer_arm_labels(table, roles) if "action" in roles else None
    if arms:
        settings["action_labels"] = arms
    labels = (arms and (arms.value or arms.example)) or []
    settings["available"] = InferredSetting(
        roles.get("available"), "1 where treating was allowed; without it, every decision was"
    )
    if "in_study" in roles:
        settings["in_study"] = InferredSetting(roles["in_study"], "rows with 0 here are padding")
    if len(labels) > 2:
        settings |= _infer_arm_probabilities(table, roles, labels)
    else:
        settings |= _infer_treatment_probability(table, roles)
    settings |= _infer_time_settings(table, roles)
    settings["outcome"] = InferredSetting(
        roles.get("outcome"), "the outcome that the algorithm learnt from"
    )
    return settings


def _assign_roles(table: Table) -> dict[str, str]:
    """Map each role to the unassigned column with the best name and plausible values, if any."""

    def make_numeric_check(predicate: Callable[[Array], Any]) -> Callable[[str], bool]:
        def check_column(column: str) -> bool:
            numbers, invalid_mask = table.try_parse_numbers(column)
            finite = numbers[np.isfinite(numbers)]
            return bool(
                invalid_mask.mean() < 0.05 and len(finite) and np.mean(predicate(finite)) > 0.95
            )

        return check_column

    def count_distinct_values(column: str) -> int:
        return len(table.factorise_column(column)[0])

    def is_date(column: str) -> bool:
        numbers, invalid_mask = table.try_parse_numbers(column)
        if invalid_mask.any() or (numbers > 30_000).any():
            texts = table.factorise_column(column)[0]
            return any(re.search(r"\d.*\d.*\d.*\d", text) for text in texts)
        return "date" in column.lower() and is_count(column) and not is_binary(column)

    is_binary = make_numeric_check(lambda x: (x == 0) | (x == 1))
    is_count = make_numeric_check(lambda x: (x % 1 == 0) & (x >= 0) & (x < 30_000))
    value_checks: dict[str, Callable[[str], bool]] = {
        "participant": lambda column: count_distinct_values(column) < len(table),
        "probability": make_numeric_check(lambda x: (x >= 0) & (x <= 1)),
        "available": is_binary,
        "in_study": is_binary,
        "action": lambda column: count_distinct_values(column) <= MAX_ARMS,
        "outcome": make_numeric_check(np.isfinite),
        "day": is_count,
        "slot": lambda column: count_distinct_values(column) <= 48,
        "counter": is_count,
        "date": is_date,
    }
    roles: dict[str, str] = {}
    for role, keywords in _ROLE_KEYWORDS.items():
        scores = {
            column: _score_column_name(column, set(keywords.split()), role == "probability")
            for column in table.header
            if table.header.count(column) == 1 and column not in roles.values()
        }
        min_score = {"date": 0.3, "day": 0.6, "slot": 0.6}.get(role, 0.5)
        for column in sorted(scores, key=lambda column: -scores[column]):
            with suppress(CellError):  # Free text that cannot be decoded.
                if scores[column] >= min_score and value_checks[role](column):
                    roles[role] = column
                    break
    return roles


def _score_column_name(column: str, keywords: set[str], is_probability: bool) -> float:
    """Return the fraction of the tokens in `column` that match a role. A bare "id" scores 0.9."""
    tokens = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).lower())
    plurals = {f"{keyword}s" for keyword in keywords if len(keyword) > 3}
    keywords = keywords | plurals - {"steps", "days", "points"}
    if "".join(tokens) in keywords:
        return 0.9 if tokens == ["id"] else 1.0
    if not any(token in keywords and token != "id" and len(token) > 1 for token in tokens):
        return 0.0
    accepted = keywords | _STOP_TOKENS | ({*_PROBABILITY_TOKENS, "1"} if is_probability else set())
    return sum(token in accepted for token in tokens) / len(tokens)


def _infer_arm_labels(table: Table, roles: dict[str, str]) -> InferredSetting | None:
    """Infer `action_labels`, or return None if the actions are 0 and 1."""
    numbers, text_mask = table.try_parse_numbers(roles["action"])
    description = "each arm, with the reference (such as not treating) first"
    if text_mask.any():
        labels = get_common_labels(table, roles["action"], roles.get("participant"))
    else:
        values, counts = np.unique(numbers[np.isfinite(numbers)], return_counts=True)
        # A value in under 1% of rows is more likely a data error than an arm.
        labels = [f"{value:g}" for value in values[counts >= len(table) / 100]]
        if set(labels) <= {"0", "1"}:
            return None
    labels.sort(
        key=lambda label: (
            not _REFERENCE_PATTERN.fullmatch(label),
            len(label) if label.isdigit() else 0,
            label,
        )
    )
    if len(labels) > 2 and _REFERENCE_PATTERN.fullmatch(labels[0]):
        return InferredSetting(labels, description)
    example = labels if len(labels) > 1 else ["NOT TREATING", "TREATING"]
    return InferredSetting(None, description, example)


def _infer_arm_probabilities(
    table: Table, roles: dict[str, str], labels: list[str]
) -> dict[str, InferredSetting]:
    """Find a probability column per arm (p0, p1, ... or prob_none, prob_text, ...), or else one."""
    columns_by_key = {normalise_column_name(name).replace("_", ""): name for name in table.header}
    for suffixes in labels, list(map(str, range(len(labels)))):
        stem_pattern = r"(?im)\b(p\w*?)[._ ]?" + re.escape(suffixes[0]) + "$"
        for stem in dict.fromkeys(re.findall(stem_pattern, "\n".join(table.header))):
            keys = [normalise_column_name(stem + suffix).replace("_", "") for suffix in suffixes]
            if all(key in columns_by_key for key in keys):
                columns = [columns_by_key[key] for key in keys]
                if suffixes != labels:
                    columns = _match_columns_to_arms(table, roles["action"], labels, columns)
                description = "each arm's, in the order of the labels"
                return {"probability": InferredSetting(columns, description)}
    if "probability" in roles:
        return {
            "probability": InferredSetting(
                roles["probability"], "the probability of the arm that was drawn"
            ),
            "probability_of": InferredSetting(
                "action taken", "with several arms, one column must be this"
            ),
        }
    uniform = [round(1 / len(labels), 4)] * len(labels)
    return {"probability": InferredSetting(None, "a column, or a constant, for each arm", uniform)}


def _match_columns_to_arms(
    table: Table, action_column: str, labels: list[str], columns: list[str]
) -> list[str]:
    """Order numbered probability columns by `labels`, maximising the actions' likelihood."""
    probabilities = np.array([table.try_parse_numbers(column)[0] for column in columns]).T
    valid_mask = (probabilities > 0).all(axis=1)
    actions = table.encode_labels(action_column, labels)
    log_likelihoods = [
        np.log(probabilities[valid_mask & (actions == arm)]).sum(axis=0)
        for arm in range(len(labels))
    ]
    # The diagonal term breaks ties in favour of the original order.
    scores = np.array(log_likelihoods) + 1e-3 * np.eye(len(labels))
    _, order = linear_sum_assignment(scores, maximize=True)
    return [columns[index] for index in order]


def _infer_treatment_probability(table: Table, roles: dict[str, str]) -> dict[str, InferredSetting]:
    """Infer `probability` and `probability_of` for a trial with two arms."""
    actions = (
        table.try_parse_numbers(roles["action"])[0]
        if "action" in roles
        else np.full(len(table), -1)
    )
    valid_mask = np.isin(actions, (0, 1))
    if "available" in roles:
        valid_mask &= table.try_parse_numbers(roles["available"])[0] == 1
    if "probability" not in roles:
        description = "the column of the probability of treating, or the number if it was constant"
        if valid_mask.any():
            description += (
                f" ({actions[valid_mask].mean():.1%} of available decisions were treated)"
            )
        return {"probability": InferredSetting(None, description)}
    probabilities = table.try_parse_numbers(roles["probability"])[0]
    valid_mask &= (probabilities > 0) & (probabilities < 1)
    actions, probabilities = actions[valid_mask], probabilities[valid_mask]
    # The treatment probabilities implied if the column is the probability of the action taken.
    implied_probabilities = np.where(actions == 1, probabilities, 1 - probabilities)
    is_of_action_taken = (
        _compute_calibration_z_score(actions, probabilities) > 4
        and _compute_calibration_z_score(actions, implied_probabilities) < 4
    )
    return {
        "probability": InferredSetting(
            roles["probability"], "the probability with which actions were drawn"
        ),
        "probability_of": InferredSetting(
            "action taken" if is_of_action_taken else "treating",
            'either "treating" or "action taken"',
        ),
    }


def _compute_calibration_z_score(actions: Array, p: Array) -> float:
    """Measure how far binary `actions` deviate from treatment probabilities `p`.

    Both have shape (decision_count,). The result is the maximum, over w = 1 and w = p - 0.5, of
    ``|sum(w * (actions - p))| / sqrt(sum(w**2 * p * (1 - p)))``.
    """
    return max(
        abs(w @ (actions - p)) / np.sqrt(w**2 @ (p * (1 - p)) + 1e-12)
        for w in (np.ones(len(p)), p - 0.5)
    )


def _infer_time_settings(table: Table, roles: dict[str, str]) -> dict[str, InferredSetting]:
    """Infer `slots` and the settings that give each row's day and slot."""
    slots = InferredSetting(None, "the number of decision points in a day", 1)
    settings: dict[str, InferredSetting] = {}
    seconds = participant_indices = None
    if "participant" in roles:
        participant_indices = table.factorise_column(roles["participant"])[1]
    if "date" in roles:
        try:
            seconds, _, is_utc = table.parse_timestamps(roles["date"])
            if is_utc:
                description = "the participants' time zone, as the log's times are in UTC"
                settings["timezone"] = InferredSetting(None, description, "America/Detroit")
        except InputError:
            settings["date_format"] = InferredSetting(None, "how dates are written", "%d/%m/%Y")
        description = "the date, which places participants on a calendar"
        settings["date"] = InferredSetting(roles["date"], description)
    if "counter" in roles and "slot" not in roles and participant_indices is not None:
        roles = _resolve_counter_role(table, roles, seconds, participant_indices)
        if "date" in settings and "date" not in roles:
            description = (
                "days as counted below run across this column's nights, so they only order the "
                "decisions. To use days and slots, give it in local time as `timestamp`"
            )
            settings["date"] = InferredSetting(None, description, settings["date"].value)

    if "slot" in roles and ("day" in roles or "date" in roles):
        numbers, text_mask = table.try_parse_numbers(roles["slot"])
        labels = [text for text in table.factorise_column(roles["slot"])[0] if text]
        settings["slot"] = InferredSetting(roles["slot"], "the decision point within the day")
        if text_mask.any():
            labels = get_common_labels(table, roles["slot"], roles.get("participant"))
            settings["slot_labels"] = _infer_slot_labels(table, roles["slot"], labels, seconds)
        slot_count = len(labels if text_mask.any() else np.unique(numbers[np.isfinite(numbers)]))
        slots = slots._replace(value=slot_count or None)
    elif "counter" in roles:
        description = "counts a participant's decisions, gaps too"
        settings["counter"] = InferredSetting(roles["counter"], description)
        if "day" in roles:
            seconds = table.try_parse_numbers(roles["day"])[0] * SECONDS_PER_DAY
        if seconds is not None and participant_indices is not None:
            counter = table.try_parse_numbers(roles["counter"])[0]
            slots = slots._replace(value=_infer_slot_count(counter, seconds, participant_indices))
    elif "day" in roles:
        description = "the decision point within the day, if there are several"
        settings["slot"] = InferredSetting(None, description)
    elif "date" in roles:
        description = "the time of the decision"
        settings["timestamp"] = settings.pop("date")._replace(description=description)
        if seconds is not None and participant_indices is not None and np.isfinite(seconds).any():
            start_minutes = _infer_slot_start_minutes(seconds, participant_indices)
            starts = [f"{minute // 60:02}:{minute % 60:02}" for minute in start_minutes]
            slots = slots._replace(value=len(starts))
            if len(starts) > 1:
                description = "when each slot's stretch of the day begins"
                settings["slot_starts"] = InferredSetting(starts, description)
    else:
        description = (
            "the time: this, or `day` and `slot`, or `timestamp`; none if each person has one row"
        )
        settings["counter"] = InferredSetting(None, description)
        slots = slots._replace(value=None if "participant" in roles else 1)
    if "day" in roles and "counter" not in settings:
        description = "the participant's own day in the study"
        settings = {"day": InferredSetting(roles["day"], description), **settings}
    return {**settings, "slots": slots}


def _resolve_counter_role(
    table: Table, roles: dict[str, str], seconds: Array | None, participant_indices: Array
) -> dict[str, str]:
    """Return `roles`, revised if the counter conflicts with the other time columns.

    A counter that restarts daily is the slot. If its days are misaligned with the timestamps, the
    counter is dropped, provided that the timestamps fall into distinct slots; otherwise the date
    is dropped. The arrays have shape (row_count,).
    """
    counter = table.try_parse_numbers(roles["counter"])[0]
    without_counter = {role: column for role, column in roles.items() if role != "counter"}
    rows = pd.DataFrame({"participant": participant_indices, "counter": counter})
    has_restarts = rows.duplicated().mean() > 0.25
    if has_restarts and ("day" in roles or "date" in roles):
        return {**without_counter, "slot": roles["counter"]}
    if "day" not in roles and seconds is not None:
        slot_count = _infer_slot_count(counter, seconds, participant_indices) or 1
        days = (counter - np.nanmin(counter)) // slot_count
        if detect_misaligned_days(seconds, participant_indices, days).any():
            starts = 60 * _infer_slot_start_minutes(seconds, participant_indices)
            slots = np.searchsorted(starts, seconds % SECONDS_PER_DAY, side="right")
            keys = [participant_indices, seconds // SECONDS_PER_DAY, slots]
            duplicate_mask = pd.MultiIndex.from_arrays(keys).duplicated()
            without_date = {role: column for role, column in roles.items() if role != "date"}
            return without_counter if duplicate_mask.mean() < 0.01 else without_date
    return roles


def _infer_slot_count(counter: Array, seconds: Array, participant_indices: Array) -> int | None:
    """Return the rounded median, over participants, of decisions per day.

    The arrays have shape (row_count,). The result is None if no participant spans several days.
    """
    rows = pd.DataFrame({"counter": counter, "day": seconds // SECONDS_PER_DAY}).dropna()
    by_participant = rows.groupby(participant_indices[rows.index])
    spans = (by_participant.max() - by_participant.min() + 1).query("day > 1")
    rate = (spans["counter"] / spans["day"]).median()
    return max(1, round(rate)) if np.isfinite(rate) else None


def _infer_slot_start_minutes(seconds: Array, participant_indices: Array) -> Array:
    """Return slot start times in minutes after midnight, with shape (slot_count,).

    They are the midpoints between consecutive median decision times, on participant-days with
    the modal number of decisions. Both inputs have shape (row_count,).
    """
    by_day = pd.Series(seconds).groupby([participant_indices, seconds // SECONDS_PER_DAY])
    decision_counts = by_day.transform("nunique")
    complete_mask = decision_counts == decision_counts.mode().iloc[-1]
    times_of_day = pd.Series(seconds % SECONDS_PER_DAY)[complete_mask]
    medians = times_of_day.groupby(by_day.rank(method="dense")[complete_mask]).median().to_numpy()
    previous_medians = np.append(medians[-1] - SECONDS_PER_DAY, medians[:-1])
    return np.maximum((previous_medians + medians) / 2 // 60, 0).astype(int)

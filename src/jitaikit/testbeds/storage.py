"""Reading and writing of testbed directories, in the format that `docs/testbeds.md` describes."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field
from pydantic_core import to_json

from jitaikit.causal.graph import Graph
from jitaikit.causal.testbed import NoiseMode, Testbed
from jitaikit.core.model.column_transforms import ColumnTransform
from jitaikit.core.model.equations import Equation, LinearPredictor, VariableModel
from jitaikit.core.model.terms import Node, Term, format_testbed_term, parse_term
from jitaikit.core.model.variables import OUTCOME, REWARD
from jitaikit.errors import InputError
from jitaikit.io.graphs import read_graph
from jitaikit.stats.families import BINARY, NORMAL
from jitaikit.testbeds.participation import ParticipationSettings
from jitaikit.utils.arrays import Array
from jitaikit.utils.input_tracking import register_input_file
from jitaikit.utils.settings import Probability, Scales, Settings, validate_settings

TESTBED_FILE, GRAPH_FILE = "testbed.json", "graph.graph"
MAX_TESTBED_BYTES = 100_000_000

# Indexed by participant, day and equation.
_DailyValues = list[list[list[float | None]]]


class _SavedEquation(Settings):
    base: dict[str, list[float]] = Field(default_factory=dict)
    effect: dict[str, list[float]] = Field(default_factory=dict)
    positive_effect: bool = False


class _SavedVariable(Settings):
    equations: list[_SavedEquation]
    residuals: _DailyValues | None = None
    fitted: _DailyValues | None = None
    residuals_by_slot: bool = False
    limits: tuple[float | None, float | None] = (None, None)
    start: list[float] | None = None
    missing_share: list[Probability] | None = None


class _SavedTestbed(Settings):
    format_version: Literal[1]
    description: str = ""
    holds_participants_data: bool | None = None
    participants: list[str] = Field(min_length=1)
    noise: NoiseMode = "random"
    available_share: list[Probability] | list[list[Probability]] | None = None
    recruitment: float | None = None
    dropout: float | None = None
    scales: Scales = Field(default_factory=dict)
    readings: dict[str, ColumnTransform] | None = None
    variables: dict[str, _SavedVariable]


def write_testbed(testbed: Testbed, directory: Path) -> None:
    """Write `TESTBED_FILE` and `GRAPH_FILE` into an existing directory."""
    (directory / TESTBED_FILE).write_text(_serialise_testbed(testbed), encoding="utf-8")
    (directory / GRAPH_FILE).write_text(testbed.graph.text, encoding="utf-8")


def compute_testbed_hash(testbed: Testbed) -> str:
    """Compute the SHA-256 digest of the concatenated text of `TESTBED_FILE` and `GRAPH_FILE`."""
    return hashlib.sha256((_serialise_testbed(testbed) + testbed.graph.text).encode()).hexdigest()


def _serialise_testbed(testbed: Testbed) -> str:
    def to_list(values: Array | None) -> Any:
        return None if values is None else values.tolist()

    def serialise_predictor(predictor: LinearPredictor) -> dict[str, list[float]]:
        # `add_terms` merges repeated terms, which would otherwise collide as keys.
        terms = predictor.add_terms([]).list_terms()
        return {format_testbed_term(term): to_list(row) for term, row in terms}

    def serialise_daily_values(values: Array | None) -> _DailyValues | None:
        if values is None:
            return None
        day_counts = enumerate(testbed.recorded_day_counts)
        return [to_list(values[:day_count, :, index]) for index, day_count in day_counts]

    def serialise_model(model: VariableModel) -> dict[str, Any]:
        return {
            "equations": [
                {
                    "base": serialise_predictor(equation.base),
                    "effect": serialise_predictor(equation.effect),
                    "positive_effect": equation.should_clip_effect,
                }
                for equation in model.equations
            ],
            "limits": to_list(np.array(model.limits)),
            "start": to_list(model.initial_values),
            "missing_share": to_list(model.missing_fraction),
            "residuals_by_slot": model.should_sample_by_slot,
            "residuals": serialise_daily_values(model.residuals),
            "fitted": serialise_daily_values(model.fitted_means),
        }

    content = {
        "format_version": 1,
        "description": testbed.description,
        "holds_participants_data": testbed.is_private,
        "participants": testbed.participants,
        "noise": testbed.noise,
        "available_share": to_list(testbed.available_fraction),
        "recruitment": testbed.recruitment,
        "dropout": testbed.dropout,
        "scales": {name: to_list(np.array(pair)) for name, pair in testbed.scales.items()},
        "readings": {
            name: {"column": transform.column, **transform.transform_settings}
            for name, transform in testbed.column_transforms.items()
        },
        "variables": {name: serialise_model(model) for name, model in testbed.models.items()},
    }
    return to_json(content, inf_nan_mode="null").decode() + "\n"


def read_testbed(directory: Path) -> Testbed:
    """Read and validate the testbed saved in a directory that contains `TESTBED_FILE`."""
    path = directory / TESTBED_FILE
    for name in GRAPH_FILE, TESTBED_FILE:
        if not (directory / name).is_file():
            raise InputError(
                f"{directory} has no {name}. A saved testbed needs {GRAPH_FILE} and {TESTBED_FILE}."
            )
    graph = read_graph(directory / GRAPH_FILE)
    if (byte_count := path.stat().st_size) > MAX_TESTBED_BYTES:
        raise InputError(
            f"{path} has {byte_count:,} bytes; the maximum is {MAX_TESTBED_BYTES:,}. "
            "Keep fewer days of residuals."
        )
    try:
        content = json.loads(register_input_file(path).read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    saved = validate_settings(content, _SavedTestbed, str(path))
    try:
        transforms = (
            _read_legacy_transforms(directory, graph) if saved.readings is None else saved.readings
        )
        testbed = replace(_TestbedParser(saved, graph).parse(), column_transforms=transforms)
        settings = {"recruitment": saved.recruitment, "dropout": saved.dropout}
        participation = validate_settings(settings, ParticipationSettings, "The testbed")
        testbed = participation.apply_to(testbed)
        return testbed.as_private() if _is_private(saved) else testbed
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _is_private(saved: _SavedTestbed) -> bool:
    if saved.holds_participants_data is not None:
        return saved.holds_participants_data
    # Release 0.1 recorded the origin of the data only in the description.
    if saved.description.startswith("Fitted to"):
        return ", synthetic data)" not in saved.description
    has_residuals = any(variable.residuals for variable in saved.variables.values())
    return has_residuals and "synthetic" not in saved.description.lower()


def _read_legacy_transforms(directory: Path, graph: Graph) -> dict[str, ColumnTransform]:
    """Read the column transforms from the study in `run.json`, where release 0.1 stored them."""
    try:
        study = json.loads((directory / "run.json").read_bytes())["study"]
        study_sections = {
            **study.get("features", {}),
            **dict.fromkeys((OUTCOME, REWARD), study.get(OUTCOME)),
        }
        sections = {
            name: study_sections.get(variable.column) for name, variable in graph.variables.items()
        }
        return {
            name: ColumnTransform(
                **{key: section[key] for key in section.keys() & ColumnTransform.model_fields}
            )
            for name, section in sections.items()
            if section and section.get("kind", "column") == "column"
        }
    except OSError, ValueError, KeyError, TypeError, AttributeError:
        return {}


class _TestbedParser:
    """Converter from the saved format to a `Testbed`, which checks it against the graph.

    Error messages continue a sentence that `read_testbed` starts with the file's path.
    """

    def __init__(self, saved: _SavedTestbed, graph: Graph) -> None:
        self.saved, self.graph = saved, graph
        self.participant_count = len(saved.participants)
        variables = saved.variables.values()
        residuals = next((variable.residuals for variable in variables if variable.residuals), None)
        self.day_counts = (
            [len(days) for days in residuals] if residuals else [1] * self.participant_count
        )

    def parse(self) -> Testbed:
        saved, expected_names = self.saved, self.graph.variables.keys() - {self.graph.action}
        if len(set(saved.participants)) < self.participant_count:
            raise InputError("a name is listed twice in `participants`.")
        if saved.variables.keys() != expected_names:
            raise InputError(
                "`variables` must hold the graph's variables other than the action, "
                f"{sorted(expected_names)}; got {sorted(saved.variables)}."
            )
        for name in saved.scales:
            if name not in expected_names or self.graph.variables[name].family == BINARY:
                raise InputError(f"`scales` has {name}, which is not a continuous variable.")
        return Testbed(
            self.graph,
            tuple(saved.participants),
            {name: self._parse_model(name, variable) for name, variable in saved.variables.items()},
            np.array(self.day_counts),
            noise=saved.noise,
            available_fraction=self._parse_availability(saved.available_share),
            description=saved.description,
            scales=saved.scales,
        )

    def _parse_availability(self, values: Any) -> Array | None:
        """Convert `available_share` to shape (participants,) or (slots, participants)."""
        if not values or not isinstance(values[0], list):
            return self._parse_vector(values, "`available_share`")
        if len(values) != self.graph.slots:
            raise InputError(
                f"`available_share` needs a list for each of {self.graph.slots} slots; "
                f"got {len(values)}."
            )
        return np.array([self._parse_vector(row, "`available_share`") for row in values])

    def _parse_vector(self, values: list[float] | None, label: str) -> Array | None:
        """Convert a list to shape (participants,). `label` names it in the error message."""
        if values is not None and len(values) != self.participant_count:
            raise InputError(
                f"{label} needs a number for each of the {self.participant_count} participants; "
                f"got {len(values)}."
            )
        return None if values is None else np.array(values)

    def _parse_model(self, name: str, variable: _SavedVariable) -> VariableModel:
        nodes = self.graph.get_nodes(name)
        if len(variable.equations) != len(nodes):
            raise InputError(
                f"{name} needs {len(nodes)} equations (one per slot, or one if daily); "
                f"got {len(variable.equations)}."
            )
        low, high = variable.limits
        limits = -np.inf if low is None else low, np.inf if high is None else high
        if limits[0] > limits[1]:
            raise InputError(
                f"the `limits` of {name} are in the wrong order. Give the lower limit first."
            )
        equations = (
            Equation(
                self._parse_predictor(equation.base, node, ()),
                self._parse_predictor(equation.effect, node, (Node(self.graph.action, node.slot),)),
                equation.positive_effect,
            )
            for node, equation in zip(nodes, variable.equations, strict=True)
        )
        family = self.graph.variables[name].family or NORMAL
        residuals = self._parse_daily_values(name, variable.residuals, len(nodes))
        fitted_means = self._parse_daily_values(name, variable.fitted, len(nodes))
        if fitted_means is None:
            is_valid = residuals is None or not family.is_integer
        else:
            is_valid = (
                family.is_integer
                and residuals is not None
                and np.array_equal(np.isnan(residuals), np.isnan(fitted_means))
            )
        if not is_valid:
            raise InputError(
                f"{name} is {family.graph_attribute}. An integer variable takes either no "
                "`residuals`, or a `fitted` mean for each one; other variables take no `fitted`."
            )
        return VariableModel(
            tuple(equations),
            residuals=residuals,
            should_sample_by_slot=variable.residuals_by_slot,
            limits=limits,
            initial_values=self._parse_vector(variable.start, f"the `start` of {name}"),
            missing_fraction=self._parse_vector(
                variable.missing_share, f"the `missing_share` of {name}"
            ),
            family=family,
            fitted_means=fitted_means,
        )

    def _parse_predictor(
        self, coefficients: dict[str, list[float]], node: Node, multiplier: Term
    ) -> LinearPredictor:
        """Parse a base or an effect. `multiplier` is empty for a base, and else the action."""
        terms, parents = tuple(map(parse_term, coefficients)), self.graph.get_parents(node)
        for term in terms:
            for factor in multiplier + term:
                if self.graph.as_action(factor) not in parents:
                    raise InputError(
                        f"the equation of {node.label} uses {factor.label}, which is not its "
                        f"parent. Add the edge to {GRAPH_FILE}, or remove the term."
                    )
        rows = [
            self._parse_vector(row, f"{term_text} in {node.label}")
            for term_text, row in coefficients.items()
        ]
        return LinearPredictor(terms, np.array(rows)) if terms else LinearPredictor()

    def _parse_daily_values(
        self, name: str, values: _DailyValues | None, equation_count: int
    ) -> Array | None:
        """Convert ragged lists to shape (days, equations, participants), padded with NaN."""
        if values is None:
            return None
        day_counts = [len(days) for days in values]
        row_lengths = {len(row) for days in values for row in days}
        is_complete = len(values) == self.participant_count and all(day_counts)
        if not is_complete or day_counts != self.day_counts or row_lengths != {equation_count}:
            raise InputError(
                f"the residuals of {name} need, for each participant, as many days as the other "
                f"variables have (at least one), and {equation_count} numbers or nulls per day."
            )
        padded = np.full((max(day_counts), equation_count, self.participant_count), np.nan)
        for participant_index, days in enumerate(values):
            padded[: len(days), :, participant_index] = np.array(days, dtype=float)
        return padded

"""The HeartSteps testbed of Gao et al. (2025), with published or synthetic coefficients."""

import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from jitaikit.causal.graph import Graph
from jitaikit.causal.testbed import CoefficientShifts, Testbed
from jitaikit.core.model.equations import Equation, LinearPredictor, VariableModel
from jitaikit.core.model.terms import Node, Term, expand_term_patterns, format_testbed_term
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError
from jitaikit.io.files import PRESET_DIRECTORY, read_file_or_preset, read_toml
from jitaikit.io.graphs import read_graph
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import Settings

LIMITS_FILE = "params_std_V2.json"


class _VariableSettings(Settings):
    """A variable's term patterns, in the order of the published coefficients."""

    base: tuple[str, ...] = ()
    effect: tuple[str, ...] = ()
    positive_effect: bool = False
    # Patterns of the terms whose coefficients are clipped at 0, after all shifts.
    never_negative: tuple[str, ...] = ()
    # Whether each slot has separate coefficients and residuals.
    by_slot: bool = False
    # Divisor for the published coefficients of the terms that a variant adds.
    published_divisor: float = 1.0


class _Variant(Settings):
    graph: str = "heartsteps"
    folder: str = "params_env_V2"
    shift: dict[str, dict[str, float]] = Field(default_factory=dict)
    added: dict[str, _VariableSettings] = Field(default_factory=dict)


class _SyntheticPopulation(Settings):
    participants: int
    recorded_days: int
    limits: tuple[float, float]
    noise_sd: dict[str, float]
    # Mean and between-participant SD, by variable and term pattern.
    coefficients: dict[str, dict[str, tuple[float, float]]]


class _Preset(Settings):
    variables: dict[str, _VariableSettings]
    variants: dict[str, _Variant]
    synthetic: _SyntheticPopulation


class _Formula(NamedTuple):
    """The terms of one node's equation."""

    node: Node
    base: tuple[Term, ...]
    effect: tuple[Term, ...]
    # Number of terms, excluding those that the variant adds.
    vanilla_term_count: int
    settings: _VariableSettings

    def build_equation(self, coefficients: Array) -> Equation:
        """Build the equation from coefficients of shape (base + effect terms, participants)."""
        base, effect = np.split(coefficients, [len(self.base)])
        return Equation(
            LinearPredictor(self.base, base),
            LinearPredictor(self.effect, effect),
            self.settings.positive_effect,
        )


@cache
def _load_preset() -> _Preset:
    return _Preset(**read_toml(str(PRESET_DIRECTORY / "comparison" / "heartsteps-testbed.toml")))


def get_variant_names() -> list[str]:
    """Return the names of the HeartSteps testbed's variants."""
    return list(_load_preset().variants)


def find_published_directory(path: Path, variant: str) -> Path | None:
    """Find the authors' `experiments` directory, or return None.

    `path` may be that directory, the repository that contains it, or its `LIMITS_FILE` or
    parameter subdirectory. A subdirectory that is specific to another variant raises `InputError`.
    """
    variants = _load_preset().variants
    entry_names = {LIMITS_FILE, *(settings.folder for settings in variants.values())}
    resolved = path.resolve()
    if resolved.name in entry_names and (resolved.parent / LIMITS_FILE).is_file():
        matches = [name for name, settings in variants.items() if settings.folder == resolved.name]
        if matches and variant not in matches and resolved.name != _Variant().folder:
            raise InputError(
                f"{path} holds the variant {matches[0]}, not {variant}. Request that variant, or "
                f"give the parent directory {resolved.parent}."
            )
        return resolved.parent
    candidates = path, path / "experiments"
    return next((root for root in candidates if (root / LIMITS_FILE).is_file()), None)


def load_heartsteps_testbed(
    directory: Path | None, variant: str, shifts: CoefficientShifts | None = None
) -> Testbed:
    """Load a variant from the authors' `experiments` directory, or a synthetic one for None."""
    preset = _load_preset()
    if variant not in preset.variants:
        raise InputError(f"There is no variant {variant!r}. Use {', '.join(preset.variants)}.")
    settings = preset.variants[variant]
    graph = read_graph(settings.graph)
    formulas = {name: _build_formulas(name, settings, graph) for name in preset.variables}
    if directory is None:
        testbed = _generate_synthetic_testbed(preset.synthetic, graph, formulas)
    else:
        testbed = _read_published_testbed(directory, settings.folder, graph, formulas)
    testbed = testbed.shift_coefficients(settings.shift).shift_coefficients(shifts or {})
    for name, variable in preset.variables.items():
        for pattern in variable.never_negative:
            testbed = testbed.transform_coefficients(name, pattern, lambda row: np.maximum(row, 0))
    return testbed


def _build_formulas(name: str, variant: _Variant, graph: Graph) -> list[_Formula]:
    vanilla, added = _load_preset().variables[name], variant.added.get(name, _VariableSettings())
    settings = vanilla.model_copy(update=added.model_dump(exclude_unset=True))
    return [
        _Formula(
            node,
            expand_term_patterns(vanilla.base + added.base, node.slot, graph.slots),
            expand_term_patterns(vanilla.effect + added.effect, node.slot, graph.slots),
            len(expand_term_patterns(vanilla.base + vanilla.effect, node.slot, graph.slots)),
            settings,
        )
        for node in graph.get_nodes(name)
    ]


def _generate_synthetic_testbed(
    population: _SyntheticPopulation, graph: Graph, formulas_by_name: Mapping[str, list[_Formula]]
) -> Testbed:
    participants = tuple(str(number) for number in range(population.participants))
    stream = Stream.from_labels(["synthetic population"], participants, range(1))
    day_count = population.recorded_days

    def draw_equation(formula: _Formula) -> Equation:
        name, slot = formula.node.name, formula.node.slot
        coefficients = {}
        for pattern, (mean, sd) in population.coefficients[name].items():
            row = mean + sd * stream.child(name, pattern).normals(1, 0).ravel()
            coefficients.update(
                dict.fromkeys(expand_term_patterns([pattern], max(slot, 1), graph.slots), row)
            )
        terms = [*formula.base, *((Node(graph.action, slot), *term) for term in formula.effect)]
        return formula.build_equation(np.array([coefficients[term] for term in terms]))

    models = {}
    for name, formulas in formulas_by_name.items():
        z = stream.child(name).normals(day_count * len(formulas), 0)
        residuals = population.noise_sd[name] * z.reshape(day_count, len(formulas), -1)
        models[name] = VariableModel(
            tuple(map(draw_equation, formulas)), residuals, limits=population.limits
        )
    return Testbed(
        graph,
        participants,
        models,
        np.full(len(participants), day_count),
        noise="random",
        description="a synthetic population on the HeartSteps graph; it describes no real people",
    )


class _PublishedFile:
    """One of the authors' JSON files. Errors in its content are reported with its path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.content = json.loads(_read_published_text(path))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}. Download it again.") from error

    def get_array(
        self, key: str, is_valid: Callable[[Array], Any], row_index: int | None = None
    ) -> Array:
        """Return an entry, or one row of it, as an array that passes `is_valid` and has no inf."""
        try:
            entry = self.content[key] if row_index is None else self.content[key][row_index]
            values = np.array(entry, dtype=float, ndmin=1)
            if is_valid(values) and not np.isinf(values).any():
                return values
        except LookupError, TypeError, ValueError, OverflowError:
            pass
        raise InputError(
            f"{self.path}: {key} is missing, or is not a numeric array of the published shape. "
            "Download the file again."
        )

    def get_vector(self, key: str, *sizes: int, row_index: int | None = None) -> Array:
        """Return a finite vector whose length is one of `sizes`."""
        return self.get_array(
            key, lambda x: x.ndim == 1 and x.size in sizes and not np.isnan(x).any(), row_index
        )


def _read_published_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path} is missing. Give the authors' complete `experiments` directory.")
    return read_file_or_preset(path, path.suffix)


def _read_published_testbed(
    root: Path, subdirectory: str, graph: Graph, formulas_by_name: Mapping[str, list[_Formula]]
) -> Testbed:
    directory = root / subdirectory
    ids_path = directory / "user_ids.txt"
    participants = tuple(_read_published_text(ids_path).split())
    has_duplicates = len(set(participants)) < len(participants)
    if has_duplicates or not "".join(participants).isdecimal():
        raise InputError(f"{ids_path} must list distinct integer ids, one on each line.")
    files = [_PublishedFile(directory / f"params_env_{name}.json") for name in participants]
    limits_file = _PublishedFile(root / LIMITS_FILE)
    day_counts = [len(file.get_array(f"resid_{graph.reward}", len)) for file in files]
    models = {}
    for name, formulas in formulas_by_name.items():
        low, high = limits_file.get_array(
            f"{name}_limit", lambda x: x.shape == (2,) and x[0] < x[1]
        )
        models[name] = VariableModel(
            tuple(_read_equation(formula, files) for formula in formulas),
            _read_residuals(formulas, files, day_counts),
            should_sample_by_slot=formulas[0].settings.by_slot,
            limits=(float(low), float(high)),
        )
    lagged_names = {
        parent.name for node in graph.nodes for parent in graph.get_parents(node) if parent.lag
    }
    for name in lagged_names:
        initial_values = np.concatenate([file.get_vector(f"{name}0", 1) for file in files])
        models[name] = replace(models[name], initial_values=initial_values)
    description = "the HeartSteps testbed of Gao, Lai, Klasnja and Murphy (AISTATS 2025)"
    return Testbed(
        graph, participants, models, np.array(day_counts), description=description, is_private=True
    )


def _read_equation(formula: _Formula, files: list[_PublishedFile]) -> Equation:
    """Read an equation from one file per participant. Absent added terms get coefficient 0."""
    terms, key = formula.base + formula.effect, f"theta_{formula.node.name}"
    vanilla_count = formula.vanilla_term_count
    row_index = formula.node.slot - 1 if formula.settings.by_slot else None
    rows = [file.get_vector(key, len(terms), vanilla_count, row_index=row_index) for file in files]
    if min(map(len, rows)) < len(terms) and formula.node.slot <= 1:
        added_terms = ", ".join(map(format_testbed_term, terms[vanilla_count:]))
        warnings.warn(
            f"{files[0].path.parent} has no coefficients in {key} for "
            f"{added_terms}, so those edges have no strength.",
            stacklevel=1,
        )
    coefficients = np.column_stack([np.pad(row, (0, len(terms) - len(row))) for row in rows])
    coefficients[vanilla_count:] /= formula.settings.published_divisor
    return formula.build_equation(coefficients)


def _read_residuals(
    formulas: list[_Formula], files: list[_PublishedFile], day_counts: list[int]
) -> Array:
    """Read a variable's residuals into shape (days, slots, participants), padded with NaN."""
    key, slot_count = f"resid_{formulas[0].node.name}", len(formulas)
    is_per_slot = formulas[0].settings.by_slot
    residuals = np.full((max(day_counts), slot_count, len(files)), np.nan)
    for participant_index, (file, day_count) in enumerate(zip(files, day_counts, strict=True)):
        shape = (slot_count, day_count) if is_per_slot else (day_count * slot_count,)
        values = file.get_array(
            key,
            lambda x, shape=shape: x.shape == shape and not np.isnan(x).all(axis=-1).any(),  # type: ignore[misc]
        )
        residuals[:day_count, :, participant_index] = (
            values.T if is_per_slot else values.reshape(day_count, slot_count)
        )
    return residuals

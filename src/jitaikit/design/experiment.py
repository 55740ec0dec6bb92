"""The experiment file, which lists the algorithms and testbed variants to compare."""

import itertools
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, PositiveInt, model_validator

from jitaikit.algorithms.registry import CATALOGUE
from jitaikit.causal.testbed import NoiseMode, Testbed
from jitaikit.errors import InputError
from jitaikit.io.files import PRESET_DIRECTORY, read_toml
from jitaikit.study.study import Study, StudySource, read_study
from jitaikit.testbeds.heartsteps import get_variant_names
from jitaikit.testbeds.loader import DEFAULT_VARIANT, TestbedSource, load_testbed
from jitaikit.testbeds.participation import ParticipationSettings
from jitaikit.utils.input_tracking import strip_absolute_directory
from jitaikit.utils.limits import MAX_DAYS, MAX_RESAMPLES
from jitaikit.utils.settings import Settings, validate_settings

MAX_GRID_SIZE = 1_000
ExperimentSource = str | Path | Mapping[str, Any] | None


class AlgorithmSection(Settings):
    """An `[algorithm.NAME]` section. Every extra key is a setting of the algorithm."""

    model_config = ConfigDict(extra="allow")

    # The algorithm to run. Default: NAME.
    use: str | None = None
    # Lists of values for a grid search, by setting. Tables may be nested.
    tune: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        tuned = _flatten_table(self.tune)
        if not all(isinstance(values, list | tuple) for values in tuned.values()):
            raise ValueError("tune takes a list of values for each setting")
        if not 1 <= (grid_size := math.prod(map(len, tuned.values()))) <= MAX_GRID_SIZE:
            raise ValueError(
                f"tune must give from 1 to {MAX_GRID_SIZE:,} combinations; got {grid_size:,}"
            )
        if conflicts := tuned.keys() & _flatten_table(self.model_extra or {}).keys():
            raise ValueError(f"{'.'.join(min(conflicts))} is both set and tuned; remove one")
        return self

    def expand_grid(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """List, for each grid point, all settings (nested) and the tuned ones (by dotted path)."""
        fixed = _flatten_table(self.model_extra or {})
        tuned, grid = _flatten_table(self.tune), []
        for values in itertools.product(*tuned.values()):
            settings: dict[str, Any] = {}
            point = dict(zip(tuned, values, strict=True))
            for (*parent_keys, name), value in (fixed | point).items():
                table = settings
                for key in parent_keys:
                    table = table.setdefault(key, {})
                table[name] = value
            grid.append((settings, {".".join(path): value for path, value in point.items()}))
        return grid


def _flatten_table(
    table: Mapping[str, Any], prefix: tuple[str, ...] = ()
) -> dict[tuple[str, ...], Any]:
    """Map the key path of each leaf to its value. Only top-level keys are split at dots."""
    leaves: dict[tuple[str, ...], Any] = {}
    for name, value in table.items():
        path = (*prefix, name) if prefix else tuple(name.split("."))
        is_table = value and isinstance(value, Mapping)
        leaves |= _flatten_table(value, path) if is_table else {path: value}
    return leaves


class CustomVariant(Settings):
    """A `[variant.NAME]` section."""

    base: str = DEFAULT_VARIANT
    shift: dict[str, dict[str, float]]


class Tuning(Settings):
    """The `[tuning]` section."""

    # Default: the first, third, fifth and so on. The others are held out for the reported results.
    participants: list[str | int] | None = Field(default=None, min_length=1)
    repeats: int = Field(default=10, ge=1, le=MAX_RESAMPLES)


class Experiment(ParticipationSettings):
    """The settings of an experiment file."""

    # A directory or a graph, relative to `directory`. Default: the synthetic population.
    testbed: str | None = None
    # Supplies the variables, costs and update schedule of algorithms that have no study.
    study: str | None = None
    variants: list[str] | None = Field(None, min_length=1)
    algorithms: list[str] | None = Field(None, min_length=1)
    # A subset of the testbed's ids, or the size of a synthetic population.
    participants: Annotated[list[str | int], Field(min_length=1)] | PositiveInt | None = None
    days: int = Field(ge=1, le=MAX_DAYS)
    repeats: int = Field(ge=1, le=MAX_RESAMPLES)
    # Default: the testbed's noise mode.
    noise: NoiseMode | None = None
    seed: int = 0
    algorithm: dict[str, AlgorithmSection] = Field(default_factory=dict)
    variant: dict[str, CustomVariant] = Field(default_factory=dict)
    tuning: Tuning = Field(default_factory=Tuning)
    # Relative paths are resolved against this directory first.
    directory: Path = Field(Path(), exclude=True)

    def list_variant_names(self) -> list[str]:
        names = self.variants or list(self.variant) or [DEFAULT_VARIANT]
        return [_normalise_case(name, [*self.variant, *get_variant_names()]) for name in names]

    def resolve_path(self, name: Any) -> Any:
        """Prefix a path or `file.py:name` with `directory` if the file exists there."""
        if not isinstance(name, str) or name in CATALOGUE:
            return name
        file = name.rpartition(".py:")[0] + ".py" if ".py:" in name else name
        return str(self.directory / name) if (self.directory / file).exists() else name

    def load_testbeds(self, source: TestbedSource) -> tuple[dict[str, Testbed], list[str]]:
        """Return the testbed of each variant, and the distinct warnings issued while loading."""
        testbeds = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            for name in self.list_variant_names():
                variant = self.variant.get(name, CustomVariant(base=name, shift={}))
                participant_count = (
                    self.participants if isinstance(self.participants, int) else None
                )
                testbed = load_testbed(
                    source or self.testbed, variant.base, variant.shift, participant_count
                )
                if isinstance(self.participants, list):
                    testbed = testbed.select_participants(deduplicate_ids(self.participants))
                elif participant_count not in (None, len(testbed.participants)):
                    raise InputError(
                        f"This testbed has {len(testbed.participants)} participants, but "
                        f"`participants` is {participant_count}. Only a testbed from beliefs or a "
                        "graph can have another number."
                    )
                testbeds[name] = self.apply_to(replace(testbed, noise=self.noise or testbed.noise))
        return testbeds, list(dict.fromkeys(str(warning.message) for warning in caught))

    def load_study(self, source: StudySource | None) -> Study | None:
        """Read the study `source`, or else the experiment's. Return None if there is neither."""
        source = source or self.study
        return read_study(source) if source else None

    def to_record(self) -> dict[str, Any]:
        """Return the settings for `run.json`, without the directories of absolute paths."""

        def strip_paths(value: Any) -> Any:
            if isinstance(value, dict):
                return {strip_paths(key): strip_paths(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(strip_paths, value))
            return strip_absolute_directory(value) if isinstance(value, str) else value

        return dict(strip_paths(self.model_dump(mode="json")))

    def resolve_algorithm_name(self, name: str) -> str:
        return _normalise_case(name, [*self.algorithm, *CATALOGUE])


def _normalise_case(name: str, valid_names: Collection[str]) -> str:
    """Return the unique case-insensitive match of `name` in `valid_names`, or else `name`."""
    matches = {valid for valid in valid_names if valid.casefold() == name.casefold()}
    return matches.pop() if len(matches) == 1 else name


def deduplicate_ids(ids: Sequence[str | int]) -> list[str]:
    """Return the distinct ids as strings, in order of first occurrence."""
    return list(dict.fromkeys(map(str, ids)))


def _read_defaults() -> dict[str, Any]:
    return read_toml(str(PRESET_DIRECTORY / "comparison" / "experiment.toml"))


def get_default_algorithms() -> list[str]:
    """Return the algorithms to compare if the experiment lists none."""
    return _read_defaults()["algorithms"]


def read_experiment(source: ExperimentSource, **options: Any) -> Experiment:
    """Read an experiment from a file or a mapping. `options` that are not None override it."""
    settings, source_name = {**_read_defaults(), "algorithms": None}, "The experiment"
    if source is None or isinstance(source, Mapping):
        settings |= source or {}
    elif not Path(source).is_file():
        raise InputError(
            f"There is no experiment file {source}. A testbed goes after --testbed, and a list "
            "such as a,b is written without spaces."
        )
    else:
        settings |= {**read_toml(source), "directory": Path(source).parent}
        source_name = str(source)
    experiment = validate_settings(settings, Experiment, source_name)
    settings |= {name: experiment.resolve_path(settings.get(name)) for name in ("testbed", "study")}
    overrides = {
        name: str(value) if isinstance(value, Path) else value
        for name, value in options.items()
        # A testbed or study that is passed as an object has no name to record.
        if value is not None and (name not in ("testbed", "study") or isinstance(value, str | Path))
    }
    return validate_settings({**settings, **overrides}, Experiment, "The command")

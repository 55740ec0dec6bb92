"""Task results saved on disk, keyed by a hash of everything that determines them."""

import hashlib
import os
import site
import sys
import sysconfig
import uuid
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import reduce
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from jitaikit.utils.arrays import Array
from jitaikit.version import __version__

_IGNORED_CLASS_ATTRIBUTES = ("__dict__", "__weakref__", "__slotnames__", "_abc_impl")


class CheckpointStore:
    """A directory with one `.npz` file per task. A task with a corrupt or missing file runs again.

    The store is disabled if `directory` is None. It disables itself, with a warning, if `function`
    or a task cannot be hashed or a result cannot be saved.
    """

    def __init__(self, directory: Path | None, function: object, tasks: Sequence[object]) -> None:
        self._paths: list[Path] = []
        if directory is not None:
            cache: dict[int, Any] = {}
            try:
                context = __version__, np.__version__, _read_user_modules(), function
                context_digest = _compute_digest(context, cache)
                self._paths = [
                    Path(directory) / f"{_compute_digest((context_digest, task), cache)}.npz"
                    for task in tasks
                ]
            except Exception as error:  # Pickling a user's object can raise any exception.
                self._disable(error)

    def load(self) -> dict[int, Mapping[str, Array]]:
        """Load the readable results, by task index."""
        results: dict[int, Mapping[str, Array]] = {}
        for task_index, path in enumerate(self._paths):
            with (
                suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
                path.open("rb") as file,
                np.load(file, allow_pickle=False) as archive,
            ):
                names = archive["names"].tolist()
                results[task_index] = {name: archive[f"arr_{i}"] for i, name in enumerate(names)}
        return results

    def save(self, task_index: int, result: Mapping[str, Array]) -> None:
        """Save one task's result atomically."""
        if not self._paths:
            return
        path = self._paths[task_index]
        temporary_path = path.with_name(f"{uuid.uuid4().hex}.partial")
        try:
            if any(np.asarray(array).dtype.hasobject for array in result.values()):
                raise ValueError("a result is not an array of numbers")
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with temporary_path.open("wb") as file:
                np.savez(file, *result.values(), names=np.array(list(result), dtype=str))
            temporary_path.replace(path)
        except (OSError, ValueError) as error:
            self._disable(error)

    def _disable(self, error: Exception) -> None:
        self._paths = []
        message = f"If this run is interrupted it will not resume from here ({error})."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _read_user_modules() -> list[bytes]:
    """Read the source of every imported module that is not installed; user code may call any."""
    libraries = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    # The separator keeps a directory from matching a sibling whose name begins alike.
    install_prefixes = tuple(f"{path}{os.sep}" for path in (*libraries, Path(__file__).parents[1]))
    modules = (module for name, module in list(sys.modules.items()) if name != "__main__")
    files = {
        vars(module).get("__file__") or "" for module in modules if isinstance(module, ModuleType)
    }
    paths = (Path(file) for file in files if not file.startswith(install_prefixes))
    return sorted(path.read_bytes() for path in paths if path.suffix == ".py" and path.is_file())


def _compute_digest(value: object, cache: dict[int, Any]) -> str:
    digest = hashlib.sha256()
    _DeterministicPickler(SimpleNamespace(write=digest.update), value, cache).dump(value)
    return digest.hexdigest()


class _DeterministicPickler(cloudpickle.Pickler):
    """A pickler for hashing, which gives equal values the same bytes in every process.

    An importable class or function is represented by its name and the hash of its source file.
    `cache` maps object ids to (object, digest), since tasks share most of their components.
    """

    def __init__(self, file: Any, root: object, cache: dict[int, Any]) -> None:
        super().__init__(file)
        self._root = root
        self._cache = cache
        self._classes: list[type] = []

    def persistent_id(self, value: Any) -> Any:
        if type(value) is str:
            # Pickle memoises by identity, so its bytes would depend on string interning.
            return value.encode(errors="surrogatepass")
        if type(value) in (set, frozenset):
            return ("set", *sorted(_compute_digest(element, self._cache) for element in value))
        if value is not self._root and (id(value) in self._cache or self._cache_digest(value)):
            return self._cache[id(value)][1].encode(), None
        if isinstance(value, type) and (
            value.__module__ == "__main__" or value.__module__ not in sys.modules
        ):
            # cloudpickle would give a script's class a random id, so its attributes are hashed.
            if value in self._classes:
                return self._classes.index(value)
            self._classes.append(value)
            attributes = {
                name: attribute
                for name, attribute in vars(value).items()
                if name not in _IGNORED_CLASS_ATTRIBUTES
            }
            return value.__qualname__, value.__bases__, attributes
        return None

    def _cache_digest(self, value: Any) -> bool:
        """Cache the digest of an array, a dataclass or importable code; else return False."""
        if type(value) is np.ndarray and not value.dtype.hasobject:
            content = hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            digest = f"{value.dtype.descr} {value.shape} {content.hexdigest()}"
        elif isinstance(value, type | FunctionType) and (path := _find_source_file(value)):
            content = hashlib.sha256(path.read_bytes())
            digest = f"{value.__module__} {value.__qualname__} {content.hexdigest()}"
        elif is_dataclass(value) and not isinstance(value, type):
            digest = _compute_digest(value, self._cache)
        else:
            return False
        # The reference to `value` prevents reuse of its id.
        self._cache[id(value)] = value, digest
        return True


def _find_source_file(code: Any) -> Path | None:
    """Find the file that defines a class or function, if it is importable by its qualified name."""
    module = sys.modules.get(code.__module__)
    file = getattr(module, "__file__", None)
    resolved = reduce(
        lambda owner, name: getattr(owner, name, None), code.__qualname__.split("."), module
    )
    if file and resolved is code and code.__module__ != "__main__" and Path(file).is_file():
        return Path(file)
    return None

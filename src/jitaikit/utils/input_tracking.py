"""Tracking of input files, so that no output overwrites one or discloses its directory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path, PureWindowsPath

type _Callback = Callable[[Path], object]

_callbacks: ContextVar[tuple[_Callback, ...]] = ContextVar("input_file_callbacks", default=())


def register_input_file(path: Path) -> Path:
    """Pass `path` to the active callbacks and return it. Call this before reading a user's file."""
    for callback in _callbacks.get():
        callback(path.absolute())
    return path


@contextmanager
def track_input_files(callback: _Callback) -> Iterator[None]:
    """Call `callback` with the absolute path of each input file registered within the context."""
    with _callbacks.set((*_callbacks.get(), callback)):
        yield


def strip_absolute_directory(name: str) -> str:
    """Reduce an absolute path to its last component, since the rest may name a user or a server."""
    # PureWindowsPath accepts both separators.
    path = PureWindowsPath(name)
    return path.name if path.root else name

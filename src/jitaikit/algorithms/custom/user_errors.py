"""Conversion of exceptions in user code to an `InputError` that gives the file and line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jitaikit.errors import InputError

# The jitaikit package and the standard library.
_LIBRARY_DIRECTORIES = (Path(__file__).parents[2], Path(traceback.__file__).parent)


def _is_user_code(filename: str) -> bool:
    path = Path(filename)
    is_library = any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))
    return "site-packages" not in path.parts and not is_library


@contextmanager
def wrap_user_errors(subject: str, context: str = "") -> Iterator[None]:
    """Re-raise an exception as an `InputError` that locates the innermost frame of user code.

    The message begins "{subject} failed{context}", so `context` needs a leading space. A write to
    a read-only input has a specific message, and an `InputError` propagates unchanged.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if user_frames := [frame for frame in frames if _is_user_code(frame.filename)]:
            context += f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}"
        if "read-only" in str(error) or "mappingproxy" in str(error):
            message = f"alters its inputs{context}. Other runs share them; change a copy."
        else:
            message = f"failed{context}: {type(error).__name__}: {error}"
        raise InputError(f"{subject} {message}") from error

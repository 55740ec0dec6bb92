"""Loading of a custom algorithm or score that the user names explicitly."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any

from jitaikit.algorithms.custom.user_errors import wrap_user_errors
from jitaikit.errors import InputError
from jitaikit.utils.input_tracking import register_input_file, strip_absolute_directory


def load_object(reference: Any) -> Any:
    """Load the object that `module:name` or `file.py:name` names; return a non-string unchanged."""
    if not isinstance(reference, str):
        return reference
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise InputError(f"{reference!r} must be written module:name, or file.py:name.")
    path = Path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
    register_input_file(path)
    with wrap_user_errors(module, " to load"):
        if path.is_file():
            # Objects from a file that is run, not imported, are pickled by value, so workers do
            # not need the file.
            sys.path.append(str(path.resolve().parent))
            namespace = runpy.run_path(str(path), run_name=f"users_{path.stem}")
        else:
            namespace = vars(importlib.import_module(module))
    if name not in namespace:
        raise InputError(f"{module} defines no {name!r}.")
    return namespace[name]


def get_object_name(reference: Any) -> str | None:
    """Return the name of an object, or a string reference without its absolute directory."""
    if reference is None or isinstance(reference, str):
        return reference and strip_absolute_directory(reference)
    return getattr(reference, "__name__", type(reference).__name__)

"""Decorators that compile this package's kernels with Numba and cache the machine code."""

import hashlib
import inspect
import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba

_config: Any = numba.config


def compile_kernel(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile `function` on its first call, and cache the machine code on disk.

    The kernel releases the GIL, and division by zero follows NumPy's rules. `options` are passed
    to `numba.njit`.
    """
    # Numba keys its cache on the qualified name, and detects changes only in the function's file.
    function.__qualname__ += f"_{_hash_kernel_sources(inspect.getfile(function))}"
    kernel = numba.njit(nogil=True, error_model="numpy", **options)(function)
    if not _config.DISABLE_JIT:
        try:
            kernel.enable_caching()
        except RuntimeError:  # Neither the installation nor the home directory is writable.
            with suppress(OSError, RuntimeError):
                _enable_temporary_cache(kernel)
    return kernel


def compile_in_place_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a kernel that allocates no array, without reference counting in its inner loops.

    A kernel whose name starts with an underscore is inlined into its callers.
    """
    return compile_kernel(function, _nrt=False, forceinline=function.__name__.startswith("_"))


@cache
def _hash_kernel_sources(kernel_file: str) -> str:
    """Hash all the source files that a kernel in `kernel_file` can call."""
    paths = [Path(kernel_file), *sorted(Path(__file__).parent.glob("*.py"))]
    source = b"".join(path.read_bytes() for path in paths if path.is_file())
    return hashlib.sha256(source).hexdigest()[:12]


def _enable_temporary_cache(kernel: Any) -> None:
    """Cache `kernel` in a private subdirectory of the temporary directory, on POSIX systems."""
    if not hasattr(os, "getuid"):
        return
    directory = Path(tempfile.gettempdir()) / f"jitaikit-{os.getuid()}"
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    # Cached code is executed, so no other user may have write access to the directory.
    if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
        previous_directory, _config.CACHE_DIR = _config.CACHE_DIR, str(directory)
        try:
            kernel.enable_caching()
        finally:
            _config.CACHE_DIR = previous_directory

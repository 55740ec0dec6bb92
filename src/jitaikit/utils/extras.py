"""Errors for optional dependencies that are not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from jitaikit.errors import InputError

_EXTRA_BY_MODULE = frozendict(
    distributed="cluster",
    fastapi="service",
    fastapi_offline="service",
    filelock="service",
    pyreadstat="stats",
    python_calamine="excel",
    rdata="r",
    sqlalchemy="service",
    uvicorn="service",
)


@contextmanager
def require_extras() -> Iterator[None]:
    """Convert a failed import of an optional dependency to an `InputError` naming its extra."""
    try:
        yield
    except ImportError as error:
        if (extra := _EXTRA_BY_MODULE.get(error.name or "")) is None:
            raise
        raise InputError(
            f'The package {error.name} is not installed. Run: pip install "jitaikit[{extra}]"'
        ) from error

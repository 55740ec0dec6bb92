"""An alias that makes the modules in `tests/support` importable from a benchmark, as `support`."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "tests/support")]

"""The base class of the public functions' results."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import ClassVar

from jitaikit.io.outputs import open_output_directory, open_output_file, write_table
from jitaikit.utils.input_tracking import track_input_files


@dataclass(frozen=True)
class Result(ABC):
    """The base class of a result that can be printed and saved.

    Attributes
    ----------
    inputs : list of Path
        Files that were read to compute the result. `save` never overwrites them.
    is_directory : bool
        Whether `save` writes a directory or a single file.
    is_private : bool
        Whether the result contains ids or values of real participants.
    """

    inputs: list[Path] = field(default_factory=list, kw_only=True, repr=False, compare=False)
    is_directory: ClassVar[bool] = True

    @abstractmethod
    def summary(self) -> str:
        """Return a plain-text summary, which is also what `print` displays."""

    @abstractmethod
    def write(self, path: Path) -> None:
        """Write the output to the staging directory or file `path`. Users should call `save`."""

    @property
    def is_private(self) -> bool:
        """Whether the result contains ids or values of real participants."""
        return False

    def __str__(self) -> str:
        return self.summary()

    def save(self, out: str | Path, overwrite: bool = False) -> None:
        """Save the files that the corresponding command writes.

        The output is written to a temporary location and then renamed, so a failure leaves no
        partial result.

        Parameters
        ----------
        out : str or Path
            Output directory, or output file if `is_directory` is False.
        overwrite : bool, default False
            Whether to replace an existing file, or an earlier result in the directory. Input files
            and unrelated files in the directory are never replaced.

        Raises
        ------
        InputError
            If `out` is not writable, or saving would replace a file that may not be replaced.
        """
        with self._open_output(out, overwrite) as path:
            self.write(path)

    def _write_tables(self, directory: Path, *names: str, origin: str = "") -> None:
        """Write each attribute in `names` as ``{name}.csv``, unless it is None."""
        for name in names:
            if (table := getattr(self, name)) is not None:
                write_table(table, directory / f"{name}.csv", origin)

    def _open_output(self, out: str | Path, overwrite: bool) -> AbstractContextManager[Path]:
        if self.is_directory:
            return open_output_directory(
                out, overwrite, inputs=self.inputs, is_private=self.is_private
            )
        return open_output_file(out, overwrite, inputs=self.inputs)


def record_inputs[**P, R: Result](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` to record every file that it reads, even indirectly, in `Result.inputs`."""

    @wraps(function)
    def call_with_tracking(*args: P.args, **kwargs: P.kwargs) -> R:
        input_paths: list[Path] = []
        with track_input_files(input_paths.append):
            result = function(*args, **kwargs)
        result.inputs.extend(input_paths)
        return result

    return call_with_tracking

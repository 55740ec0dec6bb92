"""Atomic writers for results. An output directory overwrites only an earlier result's files."""

import glob
import json
import os
import shutil
import tempfile
import textwrap
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w

from jitaikit.errors import InputError
from jitaikit.io.cells import escape_formula
from jitaikit.version import __version__

FORMAT_VERSION = 1
_RECORD_NAME = "run.json"
_ACL_ATTRIBUTE = "system.posix_acl_access"


def check_output_path(
    output: str | Path,
    overwrite: bool,
    *,
    is_directory: bool | None = None,
    inputs: Collection[object] = (),
    file_names: Collection[str] = (),
) -> None:
    """Check that a result can be written to `output`, so that a command can fail early.

    Parameters
    ----------
    output : str or Path
        Output file or directory.
    overwrite : bool
        Whether an existing file, or an earlier result in the directory, may be replaced.
    is_directory : bool, optional
        Whether the result is a directory or a file. By default, either is accepted.
    inputs : collection, optional
        The command's inputs. Files among them are never overwritten or removed.
    file_names : collection of str, optional
        Relative paths of the files that the directory will contain, if known.

    Raises
    ------
    InputError
        If `output` has the wrong type, is not writable, or conflicts with an existing file.
    """
    output = Path(output).expanduser()
    with _wrap_os_errors(output):
        if output.exists() and not (output.is_dir() or output.is_file()):
            raise InputError(
                f"{output} is neither a regular file nor a directory. Choose another output path."
            )
        if output.exists() and is_directory is not None and output.is_dir() != is_directory:
            actual, expected = ("file", "directory") if is_directory else ("directory", "file")
            raise InputError(
                f"{output} is a {actual}, but the result is a {expected}. "
                "Choose another output path."
            )
        replaced_paths = _list_replaced_paths(output)
        for source in inputs:
            check_input_not_overwritten(output, source)
        if replaced_paths and not overwrite:
            state = "already exists" if output.is_file() else "holds an earlier result"
            raise InputError(f"{output} {state}. Choose another output path, or pass --overwrite.")
        for path in (output / name for name in (_RECORD_NAME, *file_names)):
            parents = path.relative_to(output).parents[:-1]
            is_blocked = any((output / parent).is_file() for parent in parents)
            if is_blocked or (path not in replaced_paths and (path.exists() or path.is_symlink())):
                raise InputError(
                    f"{path} conflicts with an existing path that is not part of an earlier "
                    "result. Move that path, or choose another output directory."
                )
        scratch_parent = _get_scratch_path(output, "").parent
        ancestors = (scratch_parent, *scratch_parent.parents)
        with tempfile.TemporaryFile(dir=next(path for path in ancestors if path.exists())):
            pass


def check_input_not_overwritten(output: Path, source: object) -> None:
    """Raise `InputError` if `source` is a file that writing to `output` would replace."""
    path = Path(source).expanduser() if isinstance(source, str | Path) else None
    if (
        path
        and path.is_file()
        and any(map(path.samefile, _list_replaced_paths(output.expanduser())))
    ):
        raise InputError(
            f"Writing to {output} would replace the input {source}. Choose another output path."
        )


def _list_replaced_paths(output: Path) -> list[Path]:
    return [output] if output.is_file() else [output / name for name in _list_result_files(output)]


def get_checkpoint_directory(output: str | Path) -> Path:
    """Return the hidden directory for the checkpoints of a job that writes to `output`."""
    return _get_scratch_path(Path(output).expanduser(), "checkpoints")


@contextmanager
def open_output_directory(
    output: str | Path,
    overwrite: bool,
    *,
    inputs: Collection[object] = (),
    is_private: bool = False,
) -> Iterator[Path]:
    """Yield a staging directory whose files are moved to `output` if the block succeeds.

    `is_private` records in ``run.json`` that the result contains participants' data. The other
    parameters are those of `check_output_path`.
    """
    output = Path(output).expanduser()
    check_output_path(output, overwrite, is_directory=True, inputs=inputs)
    with _open_staging_directory(output) as staging:
        new_directory = staging / "new"
        new_directory.mkdir()
        yield new_directory
        names = _record_file_names(new_directory, is_private)
        check_output_path(output, overwrite, is_directory=True, inputs=inputs, file_names=names)
        if output.exists():
            _swap_files(output, new_directory, names, staging / "old")
        else:
            new_directory.rename(output.resolve())


@contextmanager
def open_output_file(
    output: str | Path, overwrite: bool, *, inputs: Collection[object] = ()
) -> Iterator[Path]:
    """Yield a staging path that is renamed to `output` if the block succeeds.

    The parameters are those of `check_output_path`.
    """
    output = Path(output).expanduser()
    check_output_path(output, overwrite, is_directory=False, inputs=inputs)
    with _open_staging_directory(output) as staging:
        yield staging / output.name
        check_output_path(output, overwrite, is_directory=False)
        _copy_permissions(output, staging / output.name)
        (staging / output.name).replace(output.resolve())


def write_table(table: pd.DataFrame, path: Path, origin: str = "") -> None:
    """Write `table` as CSV, escaping text that a spreadsheet would evaluate as a formula.

    A non-empty `origin` is added as a constant column named ``data``.
    """
    table = table.assign(data=origin) if origin else table
    escaped_table = table.copy(deep=False)
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            column = table.iloc[:, index].astype(object)
            escapes = {cell: escape_formula(cell) for cell in set(column) if isinstance(cell, str)}
            escaped_table.isetitem(index, column.map(escapes).where(column.isin(escapes), column))
    header = [escape_formula(str(name)) for name in table.columns]
    escaped_table.to_csv(path, index=False, header=header, lineterminator="\n")


def format_toml(settings: Mapping[str, Any], comment: str = "") -> str:
    """Format `settings` as TOML, preceded by `comment` as wrapped comment lines."""
    heading = "".join(f"# {line}\n" for line in textwrap.wrap(comment, 98))
    return heading + tomli_w.dumps(settings, multiline_strings=True)


def write_run_record(directory: Path, command: str, record: Mapping[str, Any]) -> None:
    """Write ``run.json`` with `command`, `record` (settings, seed, input hash) and versions.

    The installed package versions are used unless `record` has a ``versions`` entry.
    """
    versions = {name: version(name) for name in ("numpy", "scipy", "numba", "pandas")}
    versions = record.get("versions") or {"jitaikit": __version__, **versions}
    _write_record(directory, {"command": command, **record, "versions": versions})


def _write_record(directory: Path, record: Mapping[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=2)
    (directory / _RECORD_NAME).write_text(text + "\n", encoding="utf-8")


def _record_file_names(directory: Path, is_private: bool) -> list[str]:
    """List a result's files in its record, so that a later run can tell them from the user's.

    Returns their relative paths, followed by that of the record.
    """
    all_names = {
        path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()
    }
    record_path = directory / _RECORD_NAME
    record = json.loads(record_path.read_bytes()) if _RECORD_NAME in all_names else {}
    names = sorted(all_names - {_RECORD_NAME})
    _write_record(directory, {**record, "holds_participants_data": is_private, "files": names})
    return [*names, _RECORD_NAME]


def _list_result_files(directory: Path) -> list[str]:
    """Return the relative paths of the result in `directory`, starting with its record.

    Recorded paths that lead outside `directory` are ignored.
    """
    try:
        record = json.loads((directory / _RECORD_NAME).read_bytes())
        names = [_RECORD_NAME, *record["files"]] if record["format_version"] else []
        return [
            name
            for name in dict.fromkeys(names)
            if (directory / name).is_file()
            and ".." not in Path(name).parts
            and not Path(name).is_absolute()
            and (directory / name).parent.resolve().is_relative_to(directory.resolve())
        ]
    except OSError, ValueError, KeyError, TypeError:
        return []


def _swap_files(
    output: Path, new_directory: Path, new_names: list[str], backup_directory: Path
) -> None:
    """Replace the result in `output` by that in `new_directory`, rolling back if interrupted.

    The old record is moved first and the new one last, so a directory with a record always has
    a complete result.
    """
    old_names = _list_result_files(output)
    if old_names:
        for name in new_names:
            template = output / (name if name in old_names else _RECORD_NAME)
            _copy_permissions(template, new_directory / name)
    moves = [(output / name, backup_directory / name) for name in old_names]
    moves += [(new_directory / name, output / name) for name in new_names]
    started_moves = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            started_moves.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(started_moves):
            if not source.exists():
                target.rename(source)
        raise
    subdirectories = {parent for name in old_names for parent in Path(name).parents[:-1]}
    for subdirectory in sorted(subdirectories, reverse=True):
        if not any((output / subdirectory).iterdir()):
            (output / subdirectory).rmdir()


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the group, ACL and mode, so that replacing a file does not widen access to it."""
    if source.exists():
        # The user may not belong to the group, and Windows has no `chown`.
        with suppress(OSError, AttributeError):
            os.chown(target, -1, source.stat().st_gid)
        with suppress(OSError, AttributeError):
            os.setxattr(target, _ACL_ATTRIBUTE, os.getxattr(source, _ACL_ATTRIBUTE))
        shutil.copymode(source, target)


def _get_scratch_path(output: Path, suffix: str) -> Path:
    """Return a hidden path on the same file system as `output`.

    It is inside `output` if that is an existing directory, and otherwise a sibling.
    """
    output = output.resolve()
    if output.is_dir():
        return output / f".jitaikit-{suffix}"
    return output.with_name(f".{output.name}-{suffix}")


@contextmanager
def _open_staging_directory(output: Path) -> Iterator[Path]:
    with _wrap_os_errors(output):
        prefix = _get_scratch_path(output, "unfinished-")
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=prefix.name, dir=prefix.parent) as staging:
            yield Path(staging)
        # A killed process leaves its staging directory. `tempfile` appends 8 random characters.
        for stale_directory in prefix.parent.glob(glob.escape(prefix.name) + "?" * 8):
            shutil.rmtree(stale_directory, ignore_errors=True)


@contextmanager
def _wrap_os_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{output} cannot be written: {error.strerror or error}. Choose another output path."
        ) from error

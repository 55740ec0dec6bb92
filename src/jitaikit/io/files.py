"""Readers for text and TOML, from a user's file or a bundled preset."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Any

from jitaikit.errors import InputError
from jitaikit.utils.input_tracking import register_input_file

PRESET_DIRECTORY = files("jitaikit") / "presets"
MAX_FILE_BYTES = 5_000_000


def list_preset_names(suffix: str) -> list[str]:
    """Return the sorted names of the presets whose full extension is `suffix`."""
    names = (entry.name for entry in PRESET_DIRECTORY.iterdir())
    stems = (name.removesuffix(suffix) for name in names if name.endswith(suffix))
    return sorted(stem for stem in stems if "." not in stem)


def read_preset(name: str, suffix: str) -> str | None:
    """Return the text of a bundled preset, or None if there is no such preset."""
    if name not in list_preset_names(suffix):
        return None
    return (PRESET_DIRECTORY / f"{name}{suffix}").read_text(encoding="utf-8")


def read_file_or_preset(source: str | Path, suffix: str) -> str:
    """Read a UTF-8 file or, if no such file exists, a bundled preset.

    Parameters
    ----------
    source : str or Path
        File path or preset name.
    suffix : str
        Extension of the preset, such as ".toml".

    Returns
    -------
    str
        Decoded text, without a byte order mark.

    Raises
    ------
    InputError
        If `source` is not found, exceeds `MAX_FILE_BYTES` or is not UTF-8.
    """
    path = Path(source)
    if not path.is_file():
        if (text := read_preset(str(source), suffix)) is not None:
            return text
        presets = ", ".join(list_preset_names(suffix)) or "none"
        raise InputError(f"{source} is neither a file nor a preset (presets: {presets}).")
    if (byte_count := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(
            f"File {source} has {byte_count:,} bytes; the maximum is {MAX_FILE_BYTES:,}. "
            "Check the path."
        )
    try:
        return register_input_file(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{source} is not UTF-8 text. Save it as UTF-8.") from error


def read_toml(source: str | Path, suffix: str = ".toml") -> dict[str, Any]:
    """Parse a TOML file or preset, raising `InputError` if it is missing or invalid."""
    try:
        return tomllib.loads(read_file_or_preset(source, suffix))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source} is not valid TOML: {error}.") from error

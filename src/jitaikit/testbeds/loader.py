"""Loading of a testbed from any supported source."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jitaikit.causal.testbed import CoefficientShifts, Testbed
from jitaikit.errors import InputError
from jitaikit.io.files import list_preset_names, read_toml
from jitaikit.io.graphs import GRAPH_SUFFIX, read_graph
from jitaikit.testbeds.beliefs import build_testbed_from_beliefs
from jitaikit.testbeds.heartsteps import (
    LIMITS_FILE,
    find_published_directory,
    load_heartsteps_testbed,
)
from jitaikit.testbeds.storage import TESTBED_FILE, read_testbed
from jitaikit.testbeds.synthetic import synthetic_testbed

DEFAULT_VARIANT = "vanilla"
# See the `source` parameter of `load_testbed`.
TestbedSource = Testbed | str | Path | Mapping[str, Any] | None


def load_testbed(
    source: TestbedSource,
    variant: str = DEFAULT_VARIANT,
    shifts: CoefficientShifts | None = None,
    participants: int | None = None,
) -> Testbed:
    """Load a saved or published testbed, or generate a synthetic one.

    Parameters
    ----------
    source : Testbed, str, Path, mapping or None
        One of:

        - None, for the built-in synthetic population on the HeartSteps graph;
        - a directory that contains ``testbed.json``, or the path of that file;
        - the HeartSteps authors' repository, or its ``experiments`` directory;
        - beliefs, as a mapping or the path of a ``.toml`` file (see ``docs/testbeds.md``);
        - the path or preset name of a graph, which is passed to `synthetic_testbed`;
        - an existing testbed.
    variant : str, default "vanilla"
        The published and the built-in HeartSteps testbeds also have the variants "pos", "neg",
        "both", "RE", "AR", "RC" and "MA". Other testbeds have only "vanilla".
    shifts : mapping of str to mapping of str to float, optional
        Amounts to add to every participant's coefficients, by variable and term pattern, as in
        an experiment's ``shift``. For example, ``{"E": {"A[*]": -0.01}}`` lowers the coefficient
        of every slot's ``A`` in the equation of ``E``.
    participants : int, optional
        Number of participants to generate from beliefs or a graph. The default is the number in
        the beliefs, or 40. It is ignored for other sources.

    Returns
    -------
    Testbed
        The testbed, with the attributes `graph`, `participants` and `description`.

    Raises
    ------
    InputError
        If `source` is not found or is invalid, the testbed has no such `variant`, or `shifts`
        names a variable or term that the testbed does not have.

    Warns
    -----
    UserWarning
        If the published HeartSteps files lack coefficients for `variant`. They are set to 0.
    """
    overrides = {"participants": participants} if participants else {}
    if isinstance(source, Mapping):
        source = build_testbed_from_beliefs({**source, **overrides}, "The beliefs")
    elif isinstance(source, str | Path) and Path(source).suffix == ".toml":
        source = build_testbed_from_beliefs(
            read_toml(Path(source).expanduser()) | overrides, str(source)
        )
    if source is None:
        return load_heartsteps_testbed(None, variant, shifts)
    if not isinstance(source, Testbed):
        path = Path(source).expanduser()
        if (path / TESTBED_FILE).is_file():
            source = read_testbed(path)
        elif published_directory := find_published_directory(path, variant):
            return load_heartsteps_testbed(published_directory, variant, shifts)
        elif path.name == TESTBED_FILE and path.is_file():
            source = read_testbed(path.parent)
        elif path.is_file() or str(source) in list_preset_names(GRAPH_SUFFIX):
            source = synthetic_testbed(read_graph(path), **overrides)
        else:
            raise InputError(
                f"{source} is not a testbed. Give a directory that contains {TESTBED_FILE}, the "
                f"HeartSteps authors' directory that contains {LIMITS_FILE}, a graph, or beliefs "
                "in a .toml file."
            )
    if variant != DEFAULT_VARIANT:
        raise InputError(
            f"This testbed has no variant {variant!r}. Use {DEFAULT_VARIANT}, or define one in an "
            f"experiment file, under [variant.{variant}]."
        )
    return source.shift_coefficients(shifts or {})

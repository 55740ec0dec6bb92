"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option


def make_list_parser(
    convert: Callable[[str], Any] = str,
) -> Callable[[str | None], list[Any] | None]:
    """Make an option callback that splits ``a,b,c`` and applies `convert` to each entry."""

    def parse_list(text: str | None) -> list[Any] | None:
        try:
            entries = filter(None, map(str.strip, (text or "").split(",")))
            return None if text is None else list(map(convert, entries))
        except ValueError:
            raise BadParameter(f"expected numbers separated by commas; got {text!r}.") from None

    return parse_list


GRAPH_HELP = "A graph's file, or a preset such as heartsteps."
ALGORITHM_HELP = (
    "a name such as brlsvi or graph, a study file or preset, or your own as file.py:name."
)

Log = Annotated[Path, Argument(help="The trial's log, one row per decision.")]
Study = Annotated[str, Option(help="A study file (TOML), or the name of a preset.")]
Algorithm = Annotated[str | None, Option(help=f"In place of the study's: {ALGORITHM_HELP}")]
Graph = Annotated[str | None, Option(help=f"{GRAPH_HELP}  [default: the study's]")]
OutputDirectory = Annotated[Path, Option("--out", help="The folder to write the result in.")]
OutputFile = Annotated[Path, Option("--out", help="The file to write.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same result.  [default: 0]")]
Jobs = Annotated[int | None, Option(help="Cores to use.  [default: all]")]
Cluster = Annotated[str | None, Option(help="A Dask scheduler's address, or its file.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]

# Options of every command that runs audits.
Resamples = Annotated[int, Option(help="Re-runs of each participant, for each question.")]
Questions = Annotated[
    str | None, Option(help="Replace the study's questions: a,b,c.", callback=make_list_parser())
]
Score = Annotated[str | None, Option(help="smoothed, plain, or your own as module:name.")]
Delta = Annotated[float | None, Option(help="Interesting: a score this far from 0.5.")]
Gamma = Annotated[float | None, Option(help="Eligible: at most this share of bad days.")]
NullFit = Annotated[str, Option(help="How the null world is fitted: pooled, flat, paper or sharp.")]
TestStatistic = Annotated[str, Option(help="The statistic behind the verdict: forecast or count.")]
Drift = Annotated[bool, Option("--drift", help="Let the null world change over time.")]
Block = Annotated[int | None, Option(help="Resample residuals in blocks this long.")]
Bootstrap = Annotated[bool, Option("--bootstrap", help="Resample participants too.")]
NullTestbed = Annotated[Path | None, Option(help="Make the null worlds from this testbed.")]
Trials = Annotated[int, Option(help="Simulated trials for each case.")]

"""Execution of commands: output checks, progress, checkpoints, saving and printing."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import typer
lazy from rich.console import Console
lazy from rich.progress import Progress

from jitaikit.utils.input_tracking import track_input_files
lazy from jitaikit.api.results import Result
lazy from jitaikit.io.outputs import (
    check_input_not_overwritten,
    check_output_path,
    get_checkpoint_directory,
)
lazy from jitaikit.parallel.execution import Execution, ProgressCallback, use_worker_pool
lazy from jitaikit.parallel.pool import WorkerPool
lazy from jitaikit.reports.formatting import PRIVACY_NOTICE
lazy from jitaikit.utils.settings import drop_none_values


def start_worker(context: typer.Context) -> None:
    """Start a local worker, whose imports then overlap with those of this process.

    Call it before the slow imports of a command that always resamples.
    """
    if context.params["cluster"] is None:
        context.params["pool"] = pool = context.with_resource(closing(WorkerPool()))
        pool.preload_worker(
            "jitaikit.analysis.audit.calibration.simulation", context.params["jobs"]
        )


def get_options_except(context: typer.Context, *names: str) -> dict[str, Any]:
    """Return the command's options without `names`, which the command handles itself."""
    return {name: value for name, value in context.params.items() if name not in names}


def run_api_function[AnyResult: Result](
    function: Callable[..., AnyResult], options: Mapping[str, Any], *file_names: str
) -> AnyResult:
    """Call an API function with a command's options, and save its result to ``options["out"]``.

    Parameters
    ----------
    function : callable
        The API function.
    options : mapping
        The command's options. Those that are not None are passed by name, except `out` and
        `overwrite`. If the command has `jobs`, an `execution` replaces it, `cluster` and `pool`.
    *file_names : str
        Files that the output directory will contain. With none, the output is a single file.

    Returns
    -------
    Result
        The return value of `function`.
    """
    arguments = drop_none_values(options)
    output = Path(arguments.pop("out")) if "out" in arguments else None
    overwrite = arguments.pop("overwrite")
    worker_options = {
        name: arguments.pop(name) for name in ("jobs", "cluster", "pool") if name in arguments
    }
    with open_execution(
        output, overwrite, is_directory=bool(file_names), file_names=file_names, **worker_options
    ) as execution:
        if "jobs" in options:
            arguments["execution"] = execution
        result = function(**arguments)
        if output:
            result.save(output, overwrite)
    return result


def run_with_report[AnyResult: Result](
    function: Callable[..., AnyResult], options: Mapping[str, Any], *file_names: str
) -> AnyResult:
    """Call `run_api_function` for a result that has a report.html; print and return the result."""
    result = run_api_function(function, options, *file_names, "report.html")
    print_saved_result(result, Path(options["out"]))
    return result


def print_saved_result(result: Result, directory: Path) -> None:
    """Print the summary of `result` and the path of its report."""
    print_wrapped(f"{result}\n\nOpen {directory / 'report.html'}.{format_privacy_warning(result)}")


def format_privacy_warning(result: Result) -> str:
    """Return a space and the privacy notice if `result` has participants' data, or else ""."""
    return f" {PRIVACY_NOTICE}" if result.is_private else ""


def print_file(text: str) -> None:
    """Print a file's text. Redirected output is UTF-8 in any code page, so it can be read back."""
    typer.echo(text if sys.stdout.isatty() else text.encode(errors="replace"), nl=False)


def print_wrapped(text: str) -> None:
    """Print `text` wrapped to the terminal's width, keeping each line's indentation."""
    width = min(shutil.get_terminal_size().columns, 100)
    for line in text.splitlines():
        indent = " " * (len(line) - len(line.lstrip()))
        wrapped_line = textwrap.fill(
            line, width, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
        )
        typer.echo(wrapped_line)


@contextmanager
def open_execution(
    output: Path | None,
    overwrite: bool = False,
    is_directory: bool = True,
    file_names: Collection[str] = (),
    **worker_options: Any,
) -> Iterator[Execution]:
    """Check `output`, and yield an `Execution` with checkpoints and a progress bar.

    `worker_options` are passed to `Execution`, and the other arguments to `check_output_path`. An
    input file that `output` would replace is rejected before it is read. Checkpoints are removed on
    success. A keyboard interrupt keeps them, and exits with status 130.
    """
    if output:
        check_output_path(output, overwrite, is_directory=is_directory, file_names=file_names)
    check_input = partial(check_input_not_overwritten, output) if output else lambda _: None
    checkpoints = get_checkpoint_directory(output) if output else None
    try:
        with _show_progress_bar() as progress, track_input_files(check_input):
            execution = Execution(checkpoints=checkpoints, progress=progress, **worker_options)
            with closing(execution.pool), use_worker_pool(execution):
                yield execution
    except KeyboardInterrupt:
        is_resumable = checkpoints and checkpoints.exists()
        advice = " Run the same command again to resume." if is_resumable else ""
        typer.echo(f"Stopped.{advice}", err=True)
        raise typer.Exit(130) from None
    if checkpoints:
        shutil.rmtree(checkpoints, ignore_errors=True)


@contextmanager
def _show_progress_bar() -> Iterator[ProgressCallback]:
    """Show a transient progress bar on standard error, if that is a terminal."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task_id = progress.add_task("Starting", total=None)
        yield lambda label, completed, total: progress.update(
            task_id, description=label, completed=completed, total=total
        )

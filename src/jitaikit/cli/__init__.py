"""The command-line interface. Commands import their implementations lazily, for fast start-up."""

import io
import sys
from collections.abc import Callable, Mapping
from typing import Annotated

import typer

from jitaikit.cli import analysis, design, service
from jitaikit.errors import InputError
from jitaikit.utils.garbage_collection import reduce_gc_frequency
from jitaikit.version import __version__

app = typer.Typer(
    help="Design, run and analyse online reinforcement learning in mobile-health trials.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        typer.echo(__version__)
        raise typer.Exit


_COMMANDS: Mapping[str, Callable[..., None]] = frozendict(
    {
        "init": analysis.run_init_command,
        "demo": analysis.run_demo_command,
        "preset": analysis.run_preset_command,
        "replay": analysis.run_replay_command,
        "audit": analysis.run_audit_command,
        "report": analysis.run_report_command,
        "calibrate": analysis.run_calibrate_command,
        "effects": analysis.run_effects_command,
        "state": design.run_state_command,
        "fit-testbed": design.run_fit_testbed_command,
        "compare": design.run_compare_command,
        "simulate": design.run_simulate_command,
        "priors": design.run_priors_command,
        "size": design.run_size_command,
        "serve": service.run_serve_command,
        "export": service.run_export_command,
        "monitor": service.run_monitor_command,
    }
)
for name, command in _COMMANDS.items():
    app.command(name)(command)


def main() -> None:
    """Run the command line, and exit with status 2 on `InputError`."""
    reduce_gc_frequency()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, redirected output uses a code page that cannot encode most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)

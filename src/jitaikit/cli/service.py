"""The commands that run and monitor a trial. Their docstrings are the text of `--help`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

import jitaikit
from jitaikit.cli import options
from jitaikit.cli.runner import (
    format_privacy_warning,
    get_options_except,
    print_wrapped,
    run_api_function,
    run_with_report,
)
lazy from jitaikit.service import server
lazy from jitaikit.service.trial import LiveTrial

Database = Annotated[str, Option(help="A SQLite file, or a PostgreSQL URL.")]
PemFile = Annotated[Path | None, Option(help="For TLS, in PEM.", exists=True, dir_okay=False)]


def run_serve_command(
    study: options.Study,
    db: Database,
    algorithm: options.Algorithm = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    manual_updates: Annotated[
        bool, Option("--manual-updates", help="Keep no clock, to rehearse on any dates.")
    ] = False,
    certificate: PemFile = None,
    key: PemFile = None,
) -> None:
    """Serve the study's algorithm to an app. The token is in JITAIKIT_TOKEN."""
    token = os.environ.get("JITAIKIT_TOKEN", "").strip()
    server.check_token(token, host)
    with LiveTrial(study, db, algorithm=algorithm, manual_updates=manual_updates) as trial:
        server.run_server(trial, token, host, port, ssl_certfile=certificate, ssl_keyfile=key)


def run_export_command(
    context: Context,
    db: Database,
    out: options.OutputDirectory,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a served trial's log and study file."""
    result = run_api_function(
        jitaikit.export, context.params, "log.csv", "study.toml", "history.csv"
    )
    location = f"The log is {out / 'log.csv'}, with study.toml beside it."
    print_wrapped(f"{result}\n{location}{format_privacy_warning(result)}")


def run_monitor_command(
    context: Context,
    log: options.Log,
    study: options.Study,
    out: options.OutputDirectory,
    algorithm: options.Algorithm = None,
    as_of: Annotated[
        str | None, Option(help="Today's date, to notice a log that has stopped.")
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 on a red finding.")] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Is the trial running as planned? It shows no treatment effects."""
    result = run_with_report(
        jitaikit.monitor, get_options_except(context, "strict"), "findings.csv"
    )
    if strict and not result.passed:
        raise Exit(1)

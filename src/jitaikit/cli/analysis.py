"""The commands that analyse a trial. Their docstrings are the text of `--help`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import jitaikit
from jitaikit.cli import options
from jitaikit.cli.runner import (
    get_options_except,
    print_file,
    print_saved_result,
    print_wrapped,
    run_api_function,
    run_with_report,
    start_worker,
)
lazy from jitaikit.io.files import list_preset_names, read_file_or_preset
lazy from jitaikit.io.outputs import check_output_path

_AUDIT_FILES = "trial.csv", "participants.csv", "stability.csv", "draws.npz"


def run_init_command(
    log: options.Log,
    out: Annotated[Path | None, Option(help="Write to this file, not the terminal.")] = None,
    sheet: Annotated[str | None, Option(help="The sheet that holds the log.")] = None,
    encoding: Annotated[str | None, Option(help="Such as cp1252.  [default: utf-8]")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draft a study file from a log's columns."""
    if out is None:
        print_file(jitaikit.init(log, sheet=sheet, encoding=encoding).text)
        return
    check_output_path(out, overwrite, is_directory=False, inputs=[log])
    jitaikit.init(log, sheet=sheet, encoding=encoding).save(out, overwrite)
    print_wrapped(f"Wrote {out}. Go through its lines marked CHECK and TODO.")


def run_demo_command(
    context: Context,
    out: options.OutputDirectory = Path("jitaikit-demo"),
    resamples: options.Resamples = 500,
    seed: options.Seed = None,
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Simulate a trial, audit it and write the report."""
    start_worker(context)
    run_with_report(jitaikit.demo, context.params, *_AUDIT_FILES, "log.csv", "study.toml")
    print_wrapped("The log and study file are there too.")


def run_preset_command(
    name: Annotated[str, Argument(help="Without one, the presets are listed.")] = "",
) -> None:
    """Print a preset study file, to save and edit."""
    print_file(
        read_file_or_preset(name, ".toml") if name else "\n".join([*list_preset_names(".toml"), ""])
    )


def run_replay_command(
    context: Context,
    log: options.Log,
    study: options.Study,
    out: options.OutputFile,
    algorithm: options.Algorithm = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 unless it passes.")] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Does the algorithm give back the logged probabilities?"""
    result = run_api_function(jitaikit.replay, get_options_except(context, "strict"))
    warning = " It holds participants' data." if result.is_private else ""
    print_wrapped(f"{result}\nEvery decision is in {out}.{warning}")
    if strict and not result.passed:
        raise Exit(1)


def run_audit_command(
    context: Context,
    log: options.Log,
    study: options.Study,
    out: options.OutputDirectory,
    resamples: options.Resamples = 500,
    seed: options.Seed = None,
    as_intended: Annotated[
        bool, Option("--as-intended", help="If the log does not replay, describe the re-runs too.")
    ] = False,
    questions: options.Questions = None,
    score: options.Score = None,
    delta: options.Delta = None,
    gamma: options.Gamma = None,
    null_fit: options.NullFit = "pooled",
    verdict: options.TestStatistic = "forecast",
    drift: options.Drift = False,
    block: options.Block = None,
    bootstrap: options.Bootstrap = False,
    testbed: options.NullTestbed = None,
    algorithm: options.Algorithm = None,
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Did the algorithm personalise, or was it chance?"""
    start_worker(context)
    run_with_report(jitaikit.audit, context.params, *_AUDIT_FILES)


def run_effects_command(
    context: Context,
    log: options.Log,
    study: options.Study,
    out: options.OutputDirectory,
    moderators: Annotated[
        str | None,
        Option(
            help="What the effect may depend on: home,day,slot.",
            callback=options.make_list_parser(),
        ),
    ] = None,
    controls: Annotated[
        str | None,
        Option(help="Covariates that only cut noise: a,b.", callback=options.make_list_parser()),
    ] = None,
    scale: Annotated[
        str | None, Option(help="difference or ratio.  [default: ratio for 0/1 and counts]")
    ] = None,
    numerator: Annotated[
        str | None, Option(help="The weights' numerator: a number or a column.  [default: 0.5]")
    ] = None,
    lag: Annotated[
        int | None, Option(help="Take the outcome so many decisions later.  [default: 0]")
    ] = None,
    distal: Annotated[
        str | None, Option(help="The column of an outcome at the end of the trial.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Did treating work, for whom, and did adapting help?"""
    run_with_report(jitaikit.effects, context.params, "effects.csv", "tests.csv", "subgroups.csv")


def run_report_command(
    result: Annotated[Path, Argument(help="The folder of a saved audit.")],
    out: options.OutputDirectory,
    delta: options.Delta = None,
    gamma: options.Gamma = None,
    figures: Annotated[str | None, Option(help="Also save each figure: pdf, svg or png.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Remake a saved audit's tables and report, without resampling."""
    audit = jitaikit.load_audit(result).with_thresholds(delta, gamma)
    audit.save(out, overwrite, figures)
    print_saved_result(audit, out)


def run_calibrate_command(
    context: Context,
    log: options.Log,
    study: options.Study,
    out: options.OutputDirectory,
    effects: Annotated[
        str | None,
        Option(help="True effects to try: 0.2,0.5.", callback=options.make_list_parser(float)),
    ] = None,
    trials: options.Trials = 100,
    resamples: options.Resamples = 99,
    seed: options.Seed = None,
    questions: options.Questions = None,
    score: options.Score = None,
    delta: options.Delta = None,
    gamma: options.Gamma = None,
    null_fit: options.NullFit = "pooled",
    verdict: options.TestStatistic = "forecast",
    drift: options.Drift = False,
    block: options.Block = None,
    bootstrap: options.Bootstrap = False,
    testbed: options.NullTestbed = None,
    algorithm: options.Algorithm = None,
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Measure the audit's false alarms and power on your log."""
    start_worker(context)
    run_with_report(jitaikit.calibrate, context.params, "rates.csv")

"""The commands that design a trial. Their docstrings are the text of `--help`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, echo

import jitaikit
from jitaikit.cli import options
from jitaikit.cli.runner import get_options_except, print_wrapped, run_api_function, run_with_report
from jitaikit.errors import InputError

Experiment = Annotated[
    Path | None, Argument(help="An experiment file (TOML). Options replace its settings.")
]
Testbed = Annotated[
    str | None,
    Option(
        help="A fitted testbed's folder, beliefs (.toml), a graph, or the HeartSteps authors' "
        "folder.  "
        "[default: a synthetic population]"
    ),
]
VariablesStudy = Annotated[
    str | None,
    Option(help="A study whose features, costs and updates serve algorithms without one."),
]
Days = Annotated[int | None, Option(help="The trial's length.  [default: 252]")]
Participants = Annotated[
    int | None, Option(help="How many, for a testbed from beliefs or a graph.")
]
Recruitment = Annotated[float | None, Option(help="A testbed's entrants a week.")]
Dropout = Annotated[float | None, Option(help="A testbed's share who leave each week.")]
Availability = Annotated[str | None, Option(help="The share available, or each slot's: 0.5,0.9.")]
Noise = Annotated[
    str | None,
    Option(help="sequential (residuals in recorded order) or random.  [default: the testbed's]"),
]


def run_state_command(
    graph: Annotated[str, Argument(help=options.GRAPH_HELP)],
    as_json: Annotated[bool, Option("--json", help="Print the states as JSON.")] = False,
    check: Annotated[
        str | None,
        Option(
            help='Check this state instead: names, as in "E_lag1 M_earlier C", or a .json file '
            "like the output of --json. Exits with 1 if it is rejected."
        ),
    ] = None,
    dagitty: Annotated[Path | None, Option(help="Write dagitty text to this file.")] = None,
    picture: Annotated[Path | None, Option(help="Draw it: a .png, .svg or .pdf.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Derive each slot's minimal sufficient state from a causal graph."""
    if as_json and check is not None:
        raise InputError("--json prints the derived state, so it cannot be combined with --check.")
    if dagitty or picture:
        jitaikit.export_graph(graph, dagitty=dagitty, picture=picture, overwrite=overwrite)
    # The output is not wrapped, so that each path in the graph stays on one line.
    if check is None:
        result = jitaikit.state(graph)
        echo(result.to_json() if as_json else result.summary())
        return
    state_check = jitaikit.check_state(graph, Path(check) if check.endswith(".json") else check)
    echo(state_check.summary())
    raise Exit(0 if state_check.valid else 1)


def run_fit_testbed_command(
    context: Context,
    log: options.Log,
    study: options.Study,
    out: options.OutputDirectory,
    graph: options.Graph = None,
    seed: options.Seed = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit a testbed for compare from a trial's log and a causal graph."""
    files = "testbed.json", "graph.graph", "coefficients.csv", "checks.csv"
    run_with_report(jitaikit.fit_testbed, context.params, *files)
    print_wrapped(f"Then run compare with --testbed {out}.")


def run_compare_command(
    context: Context,
    out: options.OutputDirectory,
    experiment: Experiment = None,
    testbed: Testbed = None,
    variants: Annotated[
        str | None,
        Option(
            help="a,b from vanilla, pos, neg, both, RE, AR, RC, MA.  [default: vanilla]",
            callback=options.make_list_parser(),
        ),
    ] = None,
    algorithms: Annotated[
        str | None,
        Option(help=f"a,b, each {options.ALGORITHM_HELP}", callback=options.make_list_parser()),
    ] = None,
    study: VariablesStudy = None,
    repeats: Annotated[int | None, Option(help="Runs of each participant.  [default: 100]")] = None,
    days: Days = None,
    noise: Noise = None,
    participants: Participants = None,
    recruitment: Recruitment = None,
    dropout: Dropout = None,
    availability: Availability = None,
    seed: options.Seed = None,
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Which algorithm gains most over never treating?"""
    files = "summary.csv", "by_day.csv", "differences.csv", "participants.csv"
    run_with_report(jitaikit.compare, context.params, *files)


def run_simulate_command(
    context: Context,
    out: options.OutputDirectory,
    experiment: Experiment = None,
    testbed: Testbed = None,
    variant: Annotated[
        str | None, Option(help="Of the testbed.  [default: the experiment's first, or vanilla]")
    ] = None,
    algorithm: Annotated[str, Option(help=options.ALGORITHM_HELP.capitalize())] = "brlsvi",
    study: VariablesStudy = None,
    days: Days = None,
    noise: Noise = None,
    participants: Participants = None,
    recruitment: Recruitment = None,
    dropout: Dropout = None,
    availability: Availability = None,
    no_effect: Annotated[bool, Option("--no-effect", help="Let treating do nothing.")] = False,
    seed: options.Seed = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Simulate a trial's log, with a study file for replay and audit."""
    result = run_api_function(jitaikit.simulate, context.params, "log.csv", "study.toml")
    print_wrapped(f"{result}\n\nThe log is {out / 'log.csv'}, with study.toml beside it.")


def run_priors_command(
    context: Context,
    log: options.Log,
    study: options.Study,
    out: options.OutputFile,
    algorithm: options.Algorithm = None,
    graph: options.Graph = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write the next trial's study file, with priors from this log."""
    echo(f"{run_api_function(jitaikit.priors, context.params)}\nThe study file is {out}.")


def run_size_command(
    context: Context,
    log: Annotated[
        Path | None, Argument(help="A log to simulate from. Without it or a testbed, the formula.")
    ] = None,
    study: Annotated[str | None, Option(help="A study file (TOML), or a preset.")] = None,
    testbed: Annotated[str | None, Option(help="A testbed's folder, beliefs or a graph.")] = None,
    out: Annotated[Path | None, Option(help="A folder for the report and tables.")] = None,
    effect: Annotated[
        str | None,
        Option(
            help="To detect. Formula: in standard deviations. Simulated: in the outcome's units."
        ),
    ] = None,
    spread: Annotated[
        float | None, Option(help="The effect's standard deviation between people.  [default: 0]")
    ] = None,
    days: Annotated[
        str | None,
        Option(help="Days each.  [default: as in the log]", callback=options.make_list_parser(int)),
    ] = None,
    slots: Annotated[int | None, Option(help="Formula: decisions a day.")] = None,
    probability: Annotated[str | None, Option(help="Of treating, fixed in advance.")] = None,
    availability: Annotated[
        str | None, Option(help="The share available. On a testbed, also each slot's: 0.5,0.9.")
    ] = None,
    recruitment: Recruitment = None,
    dropout: Dropout = None,
    base_rate: Annotated[
        str | None, Option(help="Formula, for a 0/1 outcome: its chance without treatment.")
    ] = None,
    ratio: Annotated[
        str | None, Option(help="Formula, for a 0/1 outcome: the risk ratio to detect.")
    ] = None,
    controls: Annotated[
        str | None,
        Option(
            help="Formula: how many, with the intercept. Simulated: their names.",
            callback=options.make_list_parser(),
        ),
    ] = None,
    level: Annotated[float | None, Option(help="Formula: of the test.  [default: 0.05]")] = None,
    power: Annotated[float, Option(help="The power wanted.")] = 0.8,
    participants: Annotated[
        str | None,
        Option(
            help="Sizes to try.  [default, if simulated: 10,20,40,80]",
            callback=options.make_list_parser(int),
        ),
    ] = None,
    question: Annotated[
        str | None, Option(help="Simulated: overall, participant or a feature.  [default: overall]")
    ] = None,
    algorithm: options.Algorithm = None,
    trials: Annotated[int | None, Option(help="To simulate at each size.  [default: 100]")] = None,
    resamples: Annotated[int | None, Option(help="For each audit.  [default: 99]")] = None,
    audit: Annotated[
        bool | None, Option("--audit/--no-audit", help="Simulate the audit too, which is slower.")
    ] = None,
    seed: options.Seed = None,
    jobs: options.Jobs = None,
    cluster: options.Cluster = None,
    as_json: Annotated[bool, Option("--json", help="Print the answer as JSON.")] = False,
    overwrite: options.Overwrite = False,
) -> None:
    """How many participants does the next trial need?

    For the formula, an effect, availability, probability, base rate or ratio may change over time:
    write mean=0.1,initial=0 for a line, add turning_day=28 for a parabola, or list a value for
    each day.
    """
    arguments = get_options_except(context, "as_json")
    if log is None and testbed is None and jobs is None and cluster is None:
        del arguments["jobs"]  # The formula takes no `execution`.
    result = run_api_function(jitaikit.trial_size, arguments, "powers.csv", "report.html")
    if as_json:
        echo(result.to_json())
    else:
        print_wrapped(result.summary() + (f"\n\nOpen {out / 'report.html'}." if out else ""))

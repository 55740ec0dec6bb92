"""The public function `trial_size`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jitaikit.api.arguments import coerce_arguments, select_arguments
from jitaikit.api.design.size_result import SizeResult
from jitaikit.api.results import record_inputs
from jitaikit.design.size_formula import PlannedTrial, PowerFormula, tabulate_power
from jitaikit.errors import InputError
from jitaikit.reports.design.size_formula_text import describe_formula
from jitaikit.utils.settings import validate_settings
lazy from jitaikit.analysis.audit.options import NullFit, StatisticName
lazy from jitaikit.analysis.audit.scores import ScoreFunction
lazy from jitaikit.design.size_setup import estimate_size_by_simulation
lazy from jitaikit.io.tables import TableSource
lazy from jitaikit.parallel.execution import Execution
lazy from jitaikit.reports.design.size_simulation_text import describe_simulated_sizes
lazy from jitaikit.study.study import StudySource
lazy from jitaikit.testbeds.loader import TestbedSource

type CurveArgument = float | str | Sequence[float] | Mapping[str, float] | None


@coerce_arguments
@record_inputs
def trial_size(
    log: TableSource | None = None,
    study: StudySource | None = None,
    *,
    testbed: TestbedSource = None,
    participants: int | Sequence[int] | None = None,
    days: int | Sequence[int] | None = None,
    effect: CurveArgument = None,
    spread: float | None = None,
    probability: CurveArgument = None,
    availability: CurveArgument = None,
    controls: int | Sequence[str] | None = None,
    power: float | None = None,
    slots: int | None = None,
    base_rate: CurveArgument = None,
    ratio: CurveArgument = None,
    level: float | None = None,
    question: str | None = None,
    algorithm: Any = None,
    trials: int | None = None,
    recruitment: float | None = None,
    dropout: float | None = None,
    audit: bool | None = None,
    resamples: int | None = None,
    seed: int | None = None,
    score: str | ScoreFunction | None = None,
    delta: float | None = None,
    gamma: float | None = None,
    as_intended: bool | None = None,
    null_fit: NullFit | None = None,
    verdict: StatisticName | None = None,
    drift: bool | None = None,
    block: int | None = None,
    bootstrap: bool | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    execution: Execution | None = None,
) -> SizeResult:
    """Compute the number of participants that a trial needs, by formula or by simulation.

    Without `log` or `testbed`, it uses the formula of Liao et al. (2016) for a continuous outcome,
    or of Cohn et al. (2023) for a binary one, which assume that the probabilities are fixed in
    advance. That requires `days`, `slots`, `probability`, `availability`, and either `effect` or
    both `base_rate` and `ratio`.

    With `log` or `testbed`, it simulates trials of the algorithm at each combination of
    `participants` and `days`, and estimates the power of the primary analysis and of the audit.

    A parameter that applies to only one method is rejected by the other.

    Parameters
    ----------
    log : str, Path or DataFrame, optional
        Simulation: log of a pilot, whose participants are sampled with replacement, with their
        contexts, availability and residuals. It requires `study` and `effect`.
    study : str, Path, mapping or Study, optional
        Simulation: study that defines the log's columns, the algorithm and the primary analysis, as
        a TOML file, a preset name or the equivalent settings.
    testbed : Testbed, str, Path or mapping, optional
        Simulation: source of participants instead of `log`, in a form that `load_testbed` accepts.
    participants : int or sequence of int, optional
        Sample sizes at which to compute power. The default is a grid around the required size for
        the formula, and 10, 20, 40 and 80 for simulation.
    days : int or sequence of int, optional
        Number of days per participant. Simulation accepts several, and defaults to the length of
        the log or, with a testbed, to the study's `days`.
    effect : float or curve, optional
        Effect to detect. Formula: in standard deviations of a continuous outcome. Simulation: a
        number in the outcome's units, also for a binary outcome; by default, a testbed keeps its
        own effects.
    spread : float, optional
        Between-participant standard deviation of a constant `effect`, in the same units. The
        default is 0.
    probability : float or curve, optional
        Probability of treatment, in (0, 1). Simulation: a constant that replaces the algorithm.
    availability : float, sequence of float or curve, optional
        Probability of being available. Formula: reduce it to allow for dropout and missing
        outcomes. Simulation: one value or one per slot, only for `testbed` without `effect`; the
        default is the testbed's.
    controls : int, str or sequence of str, optional
        Formula: the number of control terms, including the intercept; the default is the number of
        terms in the effect or the base rate, whichever is larger. Simulation: the controls of the
        primary analysis; the default is the study's ``[effects]`` setting.
    power : float, optional
        Target power. The default is 0.8.
    slots : int, optional
        Formula: number of decisions per day.
    base_rate : float or curve, optional
        Formula: probability that a binary outcome is 1 without treatment.
    ratio : float or curve, optional
        Formula: risk ratio of treatment to detect, for a binary outcome.
    level : float, optional
        Formula: significance level, at most 0.5. The default is 0.05.
    question : str, optional
        Simulation: what `effect` measures. "overall", the default, is the marginal effect; a binary
        feature is its moderation of the effect; "participant" is the standard deviation of
        participants' effects, which only the audit tests. With several arms it must name one, as in
        "overall @ tip".
    algorithm : str, Path, mapping, class or object, optional
        Simulation: algorithm of the planned trial, in any form that `jitaikit.algorithm` accepts.
        The default is the study's, or else the log's constant probability.
    trials : int, optional
        Simulation: number of trials at each size, from 1 to 100,000. The default is 100.
    recruitment : float, optional
        Simulation, only for `testbed` without `effect`: participants recruited per week. The
        default is the testbed's.
    dropout : float, optional
        Simulation, only for `testbed` without `effect`: probability of dropping out within a week.
        The default is the testbed's.
    audit : bool, optional
        Simulation: whether to estimate the audit's power too, which is many times slower. The
        default is True. A fixed probability is never audited.
    resamples : int, optional
        Simulation: number of re-runs in each audit. The default is 99.
    score : {"smoothed", "plain"}, optional
        Simulation: as for `audit`, except that a custom score is not supported.
    seed, delta, gamma, as_intended, null_fit, verdict, drift, block, bootstrap, jobs, cluster, \
    execution
        As for `audit`. They apply only to simulation, and None selects the default of `audit`.

    Returns
    -------
    SizeResult
        The required number of participants, and the power at each size.

    Raises
    ------
    InputError
        If an argument is invalid, missing or inapplicable to the method, both `log` and `testbed`
        are given, or the effect is too small for the formula to give a size.

    Notes
    -----
    In the formula, a curve is a quantity that changes over time. It is one of:

    - ``{"mean": 0.1, "initial": 0}``, which is linear in the day;
    - ``{"mean": 0.1, "initial": 0, "turning_day": 28}``, which is quadratic;
    - a sequence with one value per day or per decision;
    - any of these as text, such as ``"mean=0.1,initial=0"`` or ``"0.1,0.2,0.3"``.

    For `base_rate` and `ratio` the logarithm follows the curve, so "mean" is a geometric mean.

    A formula result of 10 or fewer participants is unreliable. A simulated size is sufficient only
    if the lower limit of its power's 95% confidence interval reaches `power`. That interval ignores
    differences between the pilot and the planned trial, so treat a size from a small pilot as a
    lower bound.

    Examples
    --------
    For a continuous outcome, with an effect of 0.1 standard deviations:

    >>> import jitaikit
    >>> design = {"days": 42, "slots": 5, "probability": 0.4, "availability": 0.7}
    >>> jitaikit.trial_size(effect=0.1, **design).participants
    25

    For a binary outcome, with a risk ratio of 1.1:

    >>> jitaikit.trial_size(base_rate=0.3, ratio=1.1, **design).participants
    55
    """
    options = select_arguments(locals(), locals().keys() - {"log", "study", "testbed"})
    if log is not None and testbed is not None:
        raise InputError(
            "Give either `log` or `testbed` as the source of simulated participants, not both."
        )
    if log is None and testbed is None:
        if study is not None or "algorithm" in options:
            raise InputError(
                "`study` and `algorithm` apply only to simulation. To simulate, give a log or "
                "--testbed too."
            )
        return _compute_size_by_formula(**options)

    sizes = estimate_size_by_simulation(log, study, testbed, **options)
    text = describe_simulated_sizes(sizes)
    return SizeResult(
        sizes.sample_size, sizes.power, sizes.powers, sizes.rates, *text, sizes.record
    )


def _compute_size_by_formula(participants: Any = (), **options: Any) -> SizeResult:
    # The command line passes these as lists, because simulation accepts several values.
    for name in options.keys() & {"days", "controls"}:
        if np.size(options[name]) == 1:
            options[name] = np.ravel(options[name]).item()
    plan = validate_settings(options, PlannedTrial, "The formula for a size")
    formula = PowerFormula(plan)
    requested_sizes, size = np.ravel(participants).tolist(), formula.required_sample_size
    powers = tabulate_power(formula, requested_sizes)
    record = {"settings": plan.model_dump(mode="json", exclude_none=True), "power": plan.power}
    text = describe_formula(formula, requested_sizes)
    return SizeResult(size, formula.compute_power(size), powers, None, *text, record)

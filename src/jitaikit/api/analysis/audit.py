"""The public functions `audit` and `load_audit`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from jitaikit.analysis.audit.options import NullFit, StatisticName, plan_audit
from jitaikit.analysis.audit.preconditions import NoVerdict
from jitaikit.analysis.audit.runner import run_audit
from jitaikit.analysis.audit.scores import ScoreFunction
from jitaikit.analysis.audit.storage import read_audit_record
from jitaikit.api.analysis.audit_result import AuditResult
from jitaikit.api.arguments import coerce_arguments
from jitaikit.api.results import record_inputs
from jitaikit.io.tables import TableSource
from jitaikit.parallel.execution import Execution
from jitaikit.reports.replay_text import describe_missing_outcomes
from jitaikit.study.study import StudySource
from jitaikit.trial.log_checks import summarise_log


@coerce_arguments
@record_inputs
def audit(
    log: TableSource,
    study: StudySource,
    *,
    resamples: int = 500,
    seed: int = 0,
    questions: Sequence[str] | None = None,
    score: str | ScoreFunction | None = None,
    delta: float | None = None,
    gamma: float | None = None,
    as_intended: bool = False,
    null_fit: NullFit = "pooled",
    verdict: StatisticName = "forecast",
    drift: bool = False,
    block: int | None = None,
    bootstrap: bool = False,
    testbed: str | Path | None = None,
    algorithm: Any = None,
    jobs: int | None = None,
    cluster: str | None = None,
    execution: Execution | None = None,
) -> AuditResult:
    """Test whether an algorithm personalised treatment more than chance can explain.

    If the study's algorithm reproduces the logged probabilities, the audit is a resampling test
    [1]_: it re-runs the algorithm in null worlds, which are models of the trial without the tested
    effect, and compares the trial's advantage forecasts with those of the re-runs. If the log does
    not replay, or no algorithm is declared, the audit tests the logged probabilities instead; that
    test uses no resampling. ``docs/methods.md`` defines both tests.

    Parameters
    ----------
    log : str, Path or DataFrame
        Trial log, with one row per decision.
    study : str, Path, mapping or Study
        Study that describes the log: a TOML file, a preset name or the equivalent settings.
    resamples : int, default 500
        Number of re-runs per question, from 1 to 100,000. An adjusted p-value can reach 0.05 only
        if this is at least about 20 times the number of questions.
    seed : int, default 0
        Random seed. The result does not depend on `jobs` or on the order of the log's rows.
    questions : str or sequence of str, optional
        Hypotheses to test, at most 64. Each is "overall", for any advantage of treatment;
        "participant", for differences between participants; a binary feature; a threshold on a
        scaled feature, such as "dosage > 0.4"; or two features or thresholds joined by "*". With
        several arms, each is tested for every active arm, unless it names one, as in
        "overall @ tip". The default is the study's ``[audit]`` setting, or else "overall".
    score : {"smoothed", "plain"}, callable or str, optional
        Score of a participant's forecasts. "smoothed" makes one comparison per day with enough
        data, and "plain" one per decision. A custom score is a function from a `Trajectory` to a
        number, or a reference to one as "module:name"; it should be in [0, 1], with 0.5 for no
        pattern. The default is the study's setting, or else "smoothed".
    delta : float, optional
        A participant is interesting if their score is at least `delta` from 0.5. In (0, 0.5]. The
        default is the study's setting, or else 0.4.
    gamma : float, optional
        A participant is eligible if at least the fraction ``1 - gamma`` of their days have enough
        data to be scored. In [0, 1]. The default is the study's setting, or else 0.75.
    as_intended : bool, default False
        If the log does not replay, also re-run the declared algorithm and report its scores
        descriptively, without p-values.
    null_fit : {"pooled", "flat", "paper", "sharp"}, default "pooled"
        Method of fitting each participant's outcome model under the null hypothesis:

        - "flat" fits it without the tested terms, under a very weak prior.
        - "pooled" also shrinks the remaining effects towards their mean over participants.
        - "paper" fits all terms under the algorithm's prior, then sets the tested ones to 0. It
          can inflate the type I error, so use it only to reproduce [1]_.
        - "sharp" keeps the logged outcomes, which gives an exact randomisation test of no effect.
          It applies only to "overall"; other questions use "pooled".

        "paper" and "sharp" require two arms.
    verdict : {"forecast", "count"}, default "forecast"
        Test statistic of the trial. "forecast" is the standardised departure of participants' mean
        forecasts from those of the re-runs. "count" is based on the numbers of interesting
        participants, and usually has less power.
    drift : bool, default False
        Add a cubic in time to the null model's baseline, and a linear trend to each remaining
        effect. Incompatible with ``null_fit="paper"``.
    block : int, optional
        Length, in decisions, of the circular blocks in which each participant's residuals are
        resampled. By default, residuals keep their logged order.
    bootstrap : bool, default False
        Sample each null trial's participants with replacement.
    testbed : str or Path, optional
        Directory of a saved testbed from which to simulate the null worlds, including their
        features. It requires two arms, and the defaults of `null_fit`, `drift` and `block`. The
        default is the study's setting, or else none.
    algorithm : str, Path, mapping, class or object, optional
        Algorithm that replaces the study's, in any form that `jitaikit.algorithm` accepts.
    jobs : int, optional
        Maximum number of local processes. The default is the number of available cores.
    cluster : str, optional
        Address of a Dask scheduler, or the path of its scheduler file. Requires
        ``jitaikit[cluster]``. By default, the audit runs on this machine.
    execution : Execution, optional
        Execution settings, which can add checkpoints and progress reports. If it is given, `jobs`
        and `cluster` are ignored.

    Returns
    -------
    AuditResult
        The tables, figures and null draws. The verdict for a question is `p_adjusted` in the row of
        `AuditResult.trial` whose `side` is "any".

    Raises
    ------
    NoVerdict
        If neither test applies: for example, the log has no probabilities, they never adapted, the
        actions do not follow them, or no participant is eligible.
    InputError
        If the log, the study or an option is invalid, or options conflict.

    See Also
    --------
    replay : Check that the algorithm reproduces the logged probabilities.
    calibrate : Estimate the audit's type I error rate and power on a log.

    Notes
    -----
    With `block` or `testbed`, the null world with the logged residuals is also run, which doubles
    the cost, and each question takes the larger p-value.

    A large p-value means that chance can explain the forecasts, not that there was no
    personalisation. A small one does not show that participants benefited.

    References
    ----------
    .. [1] Ghosh et al. (2024). Did we personalize? Assessing personalization by an online
       reinforcement learning algorithm using resampling. Machine Learning 113:3961-3997.

    Examples
    --------
    Audit a small synthetic trial. A real audit needs many more resamples.

    >>> import jitaikit
    >>> trial = jitaikit.simulate(algorithm="thompson", days=20)
    >>> result = jitaikit.audit(trial.log, trial.study, questions="overall", resamples=19, jobs=1)
    >>> verdict = result.trial.set_index("side").loc["any"]
    >>> verdict["test"]
    'resampling'
    >>> bool(0 < verdict["p_adjusted"] <= 1)
    True
    """
    plan = plan_audit(**locals())
    try:
        # Idle BLAS threads would busy-wait between calls, on cores that the workers need.
        with threadpool_limits(1):
            record = run_audit(
                plan.trial, plan.options, plan.execution, plan.custom_score, plan.testbed
            )
    except NoVerdict as error:
        missingness_note = describe_missing_outcomes(summarise_log(plan.trial))
        raise NoVerdict(f"{error}\n{missingness_note}") from None
    finally:
        # A notebook retains the last traceback, which would keep this call's workers alive.
        if execution is None:
            plan.execution.pool.close()
    return AuditResult(record)


@record_inputs
def load_audit(folder: str | Path) -> AuditResult:
    """Load a saved audit with its null draws, to change thresholds or figures without resampling.

    Parameters
    ----------
    folder : str or Path
        Directory that `AuditResult.save` or the ``audit`` command wrote.

    Returns
    -------
    AuditResult
        The saved result.

    Raises
    ------
    InputError
        If the directory does not contain a valid audit, or a later version of jitaikit saved it.
    """
    return AuditResult(read_audit_record(Path(folder)))

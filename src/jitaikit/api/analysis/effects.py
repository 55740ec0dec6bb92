"""The public function `effects` and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
lazy from matplotlib.figure import Figure

from jitaikit.analysis.effects.analysis import Analysis
from jitaikit.analysis.effects.runner import (
    analyse_log,
    build_effects_record,
    estimate_benefit_if_adaptive,
)
from jitaikit.api.arguments import coerce_arguments
from jitaikit.api.results import Result, record_inputs
from jitaikit.core.trial_log import TrialLog
from jitaikit.io.outputs import write_run_record
from jitaikit.io.tables import TableSource
from jitaikit.reports.effects.methods import describe_methods
from jitaikit.reports.effects.text import EffectsView, format_summary
from jitaikit.reports.references import format_with_references
from jitaikit.study.algorithm import drop_algorithm
from jitaikit.study.study import Study, StudySource, build_analysed_study, read_study
lazy from jitaikit.reports.effects.figures import plot_effects
lazy from jitaikit.reports.effects.page import build_effects_page


@dataclass(frozen=True)
class EffectsResult(Result):
    """The result of `effects`: estimates of causal excursion effects.

    Tables are computed on first access. `save` writes `effects`, `tests`, `subgroups` and `benefit`
    as CSV files of the same names, with ``report.html`` and ``run.json``.

    Attributes
    ----------
    effects : DataFrame
        Estimates, 95% confidence intervals and p-values, by active arm and term.
    covariance : DataFrame
        Covariance matrix of the estimates.
    tests : DataFrame
        Joint tests of no effect and of no moderation.
    subgroups : DataFrame
        Marginal effects by time and by level of each moderator.
    benefit : DataFrame or None
        The estimated benefit of adapting.
    scale : {"difference", "ratio"}
        Scale of the effect.
    analysis : Analysis
        The included decisions and the estimator.
    study : Study
        The study, with the settings of this analysis.
    log : TrialLog
        The parsed log.
    base_study : Study
        The study without this analysis's terms, so that `benefit` is the same as in the audit.
    warnings : list of str
        Warnings about the log's randomisation.
    """

    analysis: Analysis
    study: Study
    log: TrialLog
    base_study: Study
    warnings: list[str]

    @property
    def scale(self) -> str:
        """The scale of the effect: "difference", or "ratio", whose estimates are logarithms."""
        return self.analysis.scale

    @cached_property
    def effects(self) -> pd.DataFrame:
        """The estimates, with one row per active `arm` and `term`, the intercept first.

        The other columns are `estimate`, `se`, `df`, the 95% confidence limits `low` and `high`,
        and `p_value`. On the ratio scale, these describe the log ratio, and `ratio`, `ratio_low`
        and `ratio_high` are added. With several arms, `arm_label` and `p_adjusted` (Holm's
        adjustment across arms) are added.
        """
        return self.analysis.tabulate_by_arm(self.analysis.estimate, self.analysis.terms)

    @property
    def covariance(self) -> pd.DataFrame:
        """The sandwich covariance matrix of the estimates, with terms as its index and columns."""
        terms = self.analysis.coefficient_names
        return pd.DataFrame(self.analysis.estimate.covariance, terms, terms)

    @cached_property
    def tests(self) -> pd.DataFrame:
        """The F tests that all coefficients are 0, and that all moderators' coefficients are 0.

        The columns are `hypothesis`, `wald`, `f`, `df1`, `df2` and `p_value`. The second test is
        omitted if there are no moderators.
        """
        return self.analysis.tabulate_joint_tests()

    @cached_property
    def subgroups(self) -> pd.DataFrame:
        """The marginal effect by interval of days, slot, and level or quartile of each moderator.

        The columns are `by`, `level`, the counts `participants` and `decisions`, and the estimates
        as in `effects`, which are NaN where a subgroup's effect is not estimable.
        """
        return self.analysis.tabulate_subgroups()

    @property
    def benefit(self) -> pd.DataFrame | None:
        """The gain per decision over treating equally often at random, in the outcome's units.

        `part` is "total", "who" (the part from treating some participants more than others) or
        "when" (the remainder). The other columns are `estimate`, `se`, and the 95% confidence
        limits `low` and `high`. It is None if the probabilities are constant or the log has too
        little data.
        """
        return self._view.benefit and self._view.benefit.to_frame()

    def combination(self, weights: Mapping[str, float]) -> pd.Series:
        """Estimate a linear combination of the effect's coefficients.

        Parameters
        ----------
        weights : mapping of str to float
            Weight of each term; omitted terms have weight 0. For example,
            ``{"intercept": 1, "home": 1}`` gives the effect where ``home`` is 1. With several arms,
            a term includes its arm, as in "home @ tip".

        Returns
        -------
        Series
            `estimate`, `se`, `df`, `low`, `high` and `p_value`, and any ratios, as in `effects`.

        Raises
        ------
        InputError
            If a term is unknown, a weight is not finite, or all weights are 0.
        """
        return self.analysis.tabulate_contrasts(
            self.analysis.estimate, self.analysis.build_contrast_matrix([weights])
        ).iloc[0]

    def joint_test(self, *combinations: str | Mapping[str, float]) -> pd.Series:
        """Test that several coefficients, or linear combinations of them, are all 0.

        Parameters
        ----------
        *combinations : str or mapping of str to float
            One or more terms, or weights by term as for `combination`.

        Returns
        -------
        Series
            The Wald statistic `wald`, the F statistic `f`, its degrees of freedom `df1` and `df2`,
            and `p_value`.

        Raises
        ------
        InputError
            If a term is unknown, a weight is not finite, or `combinations` is empty or linearly
            dependent.
        """
        weights = self.analysis.build_contrast_matrix(
            [{contrast: 1} if isinstance(contrast, str) else contrast for contrast in combinations]
        )
        return pd.Series(self.analysis.estimate.compute_joint_test(weights)._asdict())

    @cached_property
    def _view(self) -> EffectsView:
        benefit = estimate_benefit_if_adaptive(self.log, self.base_study)
        return EffectsView(
            self.analysis, self.study, self.log, self.effects, benefit, self.warnings
        )

    def summary(self) -> str:
        """Return the findings as plain text."""
        return format_summary(self._view)

    def methods(self) -> str:
        """Return the report's methods section and references, as text for a manuscript."""
        return format_with_references(describe_methods(self._view))

    def figures(self) -> dict[str, Figure]:
        """Create those of the figures "time", "moderators" and "probabilities" that apply."""
        return plot_effects(self._view, self.subgroups)

    def write(self, directory: Path) -> None:
        """Write the tables, report and run record to the staging `directory`."""
        self._write_tables(
            directory, "effects", "tests", "subgroups", "benefit", origin=self.study.origin
        )
        build_effects_page(self._view, self.figures()).write(directory / "report.html")
        record = build_effects_record(self.analysis, self.log, self.study)
        write_run_record(directory, "effects", record)


@coerce_arguments
@record_inputs
def effects(
    log: TableSource,
    study: StudySource,
    *,
    moderators: Sequence[str] | None = None,
    controls: Sequence[str] | None = None,
    scale: str | None = None,
    numerator: float | str | Sequence[float] | None = None,
    lag: int | None = None,
    distal: str | None = None,
) -> EffectsResult:
    """Estimate causal excursion effects of treatment, their moderation, and the adaptation benefit.

    Differences are estimated by weighted and centred least squares (WCLS; Boruvka et al. 2018), log
    ratios by the estimator of marginal excursion effects (EMEE; Qian et al. 2021), and distal
    effects by the method of Qian (2025). Standard errors are from a sandwich estimator clustered by
    participant. ``docs/methods.md`` gives the equations.

    Each optional argument replaces the setting of the same name in the study's ``[effects]``
    section. The defaults below apply if neither is given.

    Parameters
    ----------
    log : str, Path or DataFrame
        Trial log, with one row per decision, including its probability of treatment.
    study : str, Path, mapping or Study
        Study that describes the log: a TOML file, a preset name or the equivalent settings. It need
        not declare an algorithm.
    moderators : str or sequence of str, optional
        Terms in which the effect is linear: features, columns, "day", "slot", or products such as
        "home * day". They must be observed before the action. The default is none, which gives the
        marginal effect.
    controls : str or sequence of str, optional
        Terms of the working model of the outcome, in the same form. They only reduce variance, so
        that model may be misspecified. The default is none.
    scale : {"difference", "ratio"}, optional
        Contrast of the mean outcomes. The default is "ratio" for a binary or count proximal
        outcome, and otherwise "difference".
    numerator : float, str or sequence of float, optional
        Numerator probability of the inverse-probability weights, at which the action is centred: a
        number from 0.001 to 0.999, or "probability" or another column's name, provided that it
        depends only on the moderators. With several arms, it is one probability per arm. The
        default is equal probabilities, or 0.5 for two arms.
    lag : int, optional
        Number of decisions, or of days for a daily outcome, by which the analysed outcome follows
        the decision's own. The default is 0.
    distal : str, optional
        Column of an end-of-trial outcome, which is analysed instead of the proximal outcome.

    Returns
    -------
    EffectsResult
        The estimates, tests and figures.

    Raises
    ------
    InputError
        If the log, the study or an argument is invalid, the log has no probabilities or its actions
        do not follow them, or the effect is not estimable, as with too few participants.

    Notes
    -----
    A proximal analysis excludes decisions that are unavailable, have a probability of 0 or 1, or
    lack the outcome or a moderator. Excluding missing outcomes is valid only if missingness is
    unrelated to the action and the outcome.

    Examples
    --------
    Estimate how the context ``C`` moderates the effect in a synthetic trial.

    >>> import jitaikit
    >>> trial = jitaikit.simulate(algorithm="thompson", days=10)
    >>> result = jitaikit.effects(trial.log, trial.study, moderators="C")
    >>> result.effects["term"].tolist()
    ['intercept', 'C']
    >>> result.tests["hypothesis"].tolist()
    ['no effect', 'no moderation']

    Estimate the effect where ``C`` is 1, and get its confidence interval.

    >>> effect = result.combination({"intercept": 1, "C": 1})
    >>> bool(effect["low"] < effect["estimate"] < effect["high"])
    True
    """
    base_study = drop_algorithm(read_study(study))
    analysed_study = build_analysed_study(
        base_study,
        moderators=moderators,
        controls=controls,
        scale=scale,
        numerator=numerator,
        lag=lag,
        distal=distal,
    )
    analysis, trial_log, warnings = analyse_log(log, analysed_study)
    result = EffectsResult(analysis, analysed_study, trial_log, base_study, warnings)
    # Raise estimation errors from this call, not from the first access to a table.
    _ = result.effects, analysis.marginal_estimate
    return result

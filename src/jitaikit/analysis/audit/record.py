"""The results of an audit, before the thresholds delta and gamma are applied."""

from dataclasses import dataclass, field, replace

from jitaikit.analysis.audit.logged_probabilities import LoggedTestResult
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.scores import Scores
from jitaikit.analysis.effects.benefit import Benefit
from jitaikit.core.model.arms import select_active_arms
from jitaikit.errors import InputError
from jitaikit.study.questions import parse_arm_index
from jitaikit.study.sections import AuditSettings
from jitaikit.study.study import Study
from jitaikit.trial.log_checks import LogSummary
from jitaikit.trial.replay import ReplayCheck
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import drop_none_values, validate_settings

RESAMPLING, LOGGED_PROBABILITIES = "resampling", "logged probabilities"


@dataclass(frozen=True)
class QuestionDraws:
    """One question's scores in the observed trial and in each resample.

    Attributes
    ----------
    observed, null : Scores
        Arrays of shape (participants,) and (participants, resamples), respectively.
    example_forecast : ndarray, shape (days, slots, participants, examples)
        Forecasts of the first few resamples.
    group_mask, example_group_mask : ndarray of bool, or None
        Where the question's indicator z is 1 in the observed trial, shape (days, slots,
        participants), and in the examples. None unless the question is about a feature.
    bootstrap_indices : ndarray of shape (participants, resamples), or None
        With a participant bootstrap, the participant in each row of each null trial.
    bootstrapped : Scores or None
        Scores of `bootstrap_indices`.
    is_between_participants : bool
        Whether the forecasts were centred across participants, so that the shift is undefined.
    is_log_based_null : bool
        Whether blocks or a testbed were requested, and the log-based null gave the larger p-value.
    """

    observed: Scores
    null: Scores
    example_forecast: Array
    group_mask: Array | None = None
    example_group_mask: Array | None = None
    bootstrap_indices: Array | None = None
    bootstrapped: Scores | None = None
    is_between_participants: bool = False
    is_log_based_null: bool = False


@dataclass(frozen=True)
class ProbeDraws:
    """A pooled algorithm's forecast in fixed states, at the first slot of each clock day.

    Attributes
    ----------
    states : ndarray, shape (probes, features)
        Feature values, in the order of the study's `audit.probes`.
    path : ndarray, shape (probes, days)
        Observed forecasts.
    null_band : ndarray, shape (probes, 3, days)
        The 2.5%, 50% and 97.5% quantiles over resamples.
    null_means : ndarray, shape (probes, resamples)
        Each resample's mean over days.
    """

    states: Array
    path: Array
    null_band: Array
    null_means: Array


@dataclass(frozen=True)
class AuditRecord:
    """The settings and results of an audit, from which all its tables and figures are built.

    Attributes
    ----------
    study : Study
        The study, with the thresholds delta and gamma that are in force.
    options : AuditOptions
        The audit's other options.
    replay_check : ReplayCheck
        How closely the declared algorithm reproduces the logged probabilities.
    log_hash : str
        Hash of the log's content.
    participants : tuple of str
        Participant ids, in the order of every participant axis.
    day_counts : ndarray, shape (participants,)
        Each participant's number of days in the study.
    forecast : ndarray, shape ([arms,] days, slots, participants)
        Observed advantage forecasts; NaN at unavailable decisions.
    questions : dict of str to QuestionDraws
        Draws by question name, in the study's order. Empty if nothing was resampled.
    probes : ProbeDraws or None
        Draws for the study's `audit.probes`.
    excluded_row_counts : dict of str to int
        Numbers of rows that the study file excluded, by reason.
    first_date : str or None
        The calendar's first day as YYYY-MM-DD, if the log has dates.
    testbed : str or None
        The testbed's description, if the null environments came from one.
    graph_equations : tuple of str
        Variables that followed the graph's equations in any null environment.
    questions_without_effect_term : tuple of str
        Questions whose null models have no term to remove.
    original_thresholds : tuple of float, or None
        The (delta, gamma) of the original run, if they differ from the study's.
    versions : dict of str to str, or None
        Software versions that produced a saved result; None means the running versions.
    log_summary : LogSummary or None
        Counts and checks of the log. None in results saved by release 0.1.
    logged_test_results : dict of str to LoggedTestResult, or None
        Set if the verdicts are from the logged probabilities. Any resamples are then descriptive.
    probability : ndarray or None
        With `logged_test_results`, the logged probabilities, shaped like `forecast`.
    groups : dict of str to ndarray
        With `logged_test_results`, each feature question's indicator z.
    no_verdict_reason : str or None
        Why there is no verdict, if the resamples are descriptive and no other test applies.
    benefit : Benefit or None
        Estimated benefit of adapting.
    """

    study: Study
    options: AuditOptions
    replay_check: ReplayCheck
    log_hash: str
    participants: tuple[str, ...]
    day_counts: Array
    forecast: Array
    questions: dict[str, QuestionDraws]
    probes: ProbeDraws | None = None
    excluded_row_counts: dict[str, int] = field(default_factory=dict)
    first_date: str | None = None
    testbed: str | None = None
    graph_equations: tuple[str, ...] = ()
    questions_without_effect_term: tuple[str, ...] = ()
    original_thresholds: tuple[float, float] | None = None
    versions: dict[str, str] | None = None
    log_summary: LogSummary | None = None
    logged_test_results: dict[str, LoggedTestResult] | None = None
    probability: Array | None = None
    groups: dict[str, Array] = field(default_factory=dict)
    no_verdict_reason: str | None = None
    benefit: Benefit | None = None

    @property
    def test_name(self) -> str:
        if self.no_verdict_reason:
            return "none"
        return RESAMPLING if self.logged_test_results is None else LOGGED_PROBABILITIES

    @property
    def is_resampling_test(self) -> bool:
        return self.test_name == RESAMPLING

    def with_thresholds(self, delta: float | None, gamma: float | None) -> AuditRecord:
        """Return a copy with new thresholds. None keeps the current value."""
        requested = {"delta": delta, "gamma": gamma}
        overrides = drop_none_values(requested)
        if overrides and not self.questions:
            raise InputError(
                "The test from the logged probabilities has no thresholds to change: `delta` and "
                "`gamma` apply only to resampling."
            )
        settings = validate_settings(
            {**self.study.audit.model_dump(), **overrides}, AuditSettings, "The audit"
        )
        study = self.study.model_copy(update={"audit": settings})
        original = self.original_thresholds or (self.study.audit.delta, self.study.audit.gamma)
        is_original = original == (settings.delta, settings.gamma)
        return replace(self, study=study, original_thresholds=None if is_original else original)

    def select_arm(self, values: Array, question: str) -> Array:
        """Select the arm of `question` from `values`, which is shaped like `forecast`."""
        arms = self.study.columns.arms
        return select_active_arms(values, len(arms))[parse_arm_index(question, arms) - 1]

    @property
    def question_names(self) -> list[str]:
        return list(self.logged_test_results or self.questions)

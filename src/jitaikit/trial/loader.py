"""Construction of a trial from a log, a study and an algorithm reference."""

from typing import Any

from jitaikit.io.tables import TableSource
from jitaikit.study.algorithm import build_placeholder_algorithm, resolve_algorithm
from jitaikit.study.study import Study
from jitaikit.trial.algorithm_checker import check_custom_algorithm
from jitaikit.trial.replay import should_use_logged_forecasts
from jitaikit.trial.trial import Trial, read_study_log


def read_trial(
    log: TableSource, study: Study, algorithm: Any = None, is_algorithm_required: bool = True
) -> Trial:
    """Read a log as the algorithm observed it, and check the algorithm if it is custom.

    `algorithm` overrides the study's. If there is neither and `is_algorithm_required` is false,
    the trial gets the placeholder algorithm.
    """
    if not is_algorithm_required and algorithm is None and not study.algorithm:
        trial_log = read_study_log(log, study, should_read_as_known=True)
        return Trial(trial_log, build_placeholder_algorithm(study))
    resolved = resolve_algorithm(algorithm, study)
    has_forecasts = should_use_logged_forecasts(resolved)
    trial_log = read_study_log(log, resolved.study, has_forecasts, should_read_as_known=True)
    trial = check_custom_algorithm(Trial(trial_log, resolved))
    # If the checker detected random draws, the forecast columns must be read too.
    if should_use_logged_forecasts(trial.algorithm) and not has_forecasts:
        trial_log = read_study_log(
            log, resolved.study, should_read_forecasts=True, should_read_as_known=True
        )
        return Trial(trial_log, trial.algorithm)
    return trial

"""Audit results of any shape, with random values, for testing reports without resampling."""

import numpy as np
from support.small_trials import make_study

from jitaikit import AuditResult
from jitaikit.analysis.audit.options import AuditOptions
from jitaikit.analysis.audit.record import AuditRecord, QuestionDraws
from jitaikit.analysis.audit.scores import Scores
from jitaikit.study.study import read_study
from jitaikit.trial.replay import ReplayCheck


def make_audit_result(
    participants, questions=("overall", "home"), day_count=12, slot_count=3, resamples=99, **options
):
    """Build an `AuditResult` with random forecasts and scores. `options` go to `AuditOptions`."""
    rng, participant_count = np.random.default_rng(0), len(participants)
    shape, example_count = (day_count, slot_count, participant_count), min(2, resamples)
    available_mask = rng.random(shape) < 0.8

    def sample_forecasts(run_count):
        drift = rng.normal(0, 0.2, (day_count, 1, participant_count, run_count)).cumsum(axis=0)
        forecasts = drift + rng.normal(0, 0.5, (*shape, run_count))
        return np.where(available_mask[..., None], forecasts, np.nan).astype(np.float32)

    def sample_scores(size):
        return Scores(
            rng.integers(day_count + 1, size=size) / day_count,
            rng.normal(size=size),
            np.full(size, day_count),
        )

    def sample_question_draws(question):
        high_mask = None if question == "overall" else rng.random(shape) < 0.4
        return QuestionDraws(
            sample_scores(participant_count),
            sample_scores((participant_count, resamples)),
            sample_forecasts(example_count),
            high_mask,
            None if high_mask is None else np.stack([high_mask] * example_count, axis=-1),
        )

    record = AuditRecord(
        read_study(
            make_study(slots=slot_count, synthetic=True, audit={"questions": list(questions)})
        ),
        AuditOptions(resamples=resamples, **options),
        ReplayCheck("matches", checked=int(available_mask.sum())),
        "0" * 64,
        tuple(participants),
        np.full(participant_count, day_count),
        sample_forecasts(1)[..., 0].astype(float),
        {question: sample_question_draws(question) for question in questions},
    )
    return AuditResult(record)

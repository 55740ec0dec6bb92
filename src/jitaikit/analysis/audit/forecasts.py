"""Simulation of an algorithm's advantage forecasts for one audit question."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jitaikit.core.contracts import Batch, Decision, Environment, Values
from jitaikit.core.loop import simulate_days
from jitaikit.core.model.arms import compute_arm_contrast, select_active_arms
from jitaikit.environments.resampled import RESIDUAL
from jitaikit.study.questions import Question
from jitaikit.trial.trial import Trial
from jitaikit.utils.arrays import Array, Mask


class Forecasts(NamedTuple):
    """Forecasts and related values, indexed by participant day.

    Each array has the shape (days, slots, participants, runs or 1).
    """

    advantage: Array
    available: Mask
    # The question's group indicator z; None unless the question is about a feature.
    group: Array | None = None
    # For the plain score: the forecast at z = 1 minus the forecast at z = 0.
    contrast: Array | None = None
    # If requested: the action times the outcome's residual.
    signed_residuals: Array | None = None

    def centre_across_participants(self) -> Forecasts:
        """Subtract the mean forecast of all participants on the same participant day and run.

        Days on which fewer than two participants have a forecast become unavailable.
        """
        mask = self.available & ~np.isnan(self.advantage)
        total = np.where(mask, self.advantage, 0).sum(axis=(1, 2), keepdims=True)
        mean = total / np.maximum(mask.sum(axis=(1, 2), keepdims=True), 1)
        day_mask = mask.any(axis=1, keepdims=True).sum(axis=2, keepdims=True) > 1
        return self._replace(advantage=self.advantage - mean, available=self.available & day_mask)


@dataclass(frozen=True)
class Contrast:
    """Counterfactual values of a question's features, and the sign of the forecast at each."""

    changes: Sequence[Values]
    signs: Sequence[int]

    @classmethod
    def from_question(cls, question: Question, logged_values: Values) -> Contrast:
        """Build the contrast for one feature, or the interaction contrast for two.

        A 0/1 feature is set to 0 and 1, and one with a cut to its logged mean on each side.
        """
        factors = []
        for name, cut in question.factors:
            values = logged_values[name]
            low, high = 0.0, 1.0
            if cut is not None:
                low = _compute_mean(values[values <= cut], default=cut)
                high = _compute_mean(values[values > cut], default=cut)
            factors.append([(name, np.full((1, 1), low), -1), (name, np.full((1, 1), high), 1)])
        cells = list(itertools.product(*factors))
        return cls(
            [{name: level for name, level, _ in cell} for cell in cells],
            [int(np.prod([sign for _, _, sign in cell])) for cell in cells],
        )


def _compute_mean(values: Array, default: float) -> float:
    return float(values.mean()) if values.size else default


# For one clock day: the destination's day and participant indices, and the source's batch rows.
_DayIndices = tuple[int | Array, slice | Array, slice | Array]


def _compute_day_indices(batch: Batch, clock_day: int, day_count: int) -> _DayIndices:
    if not any(batch.entry):
        return clock_day - 1, slice(None), slice(None)
    day_indices = batch.get_participant_day(clock_day)[:, 0] - 1
    rows = np.flatnonzero((day_indices >= 0) & (day_indices < day_count))
    participant_indices = np.arange(len(batch.entry))[batch.get_participant_indices(clock_day)]
    return day_indices[rows], participant_indices[rows], rows


class _StepBuffer:
    """A (days, slots, participants, runs or 1) array that is filled one step at a time.

    To save memory, the run axis has length 1 until a value with a longer run axis is written.
    """

    def __init__(self, shape: tuple[int, int, int], dtype: type = float) -> None:
        self.values: Array = np.zeros((*shape, 1), dtype)

    def write(self, indices: _DayIndices, slot_index: int, value: Array) -> None:
        day_indices, participant_indices, rows = indices
        if value.shape[-1] > self.values.shape[-1]:
            previous, written_days = self.values, np.flatnonzero(self.values.any(axis=(1, 2, 3)))
            self.values = np.zeros((*previous.shape[:-1], value.shape[-1]), previous.dtype)
            self.values[written_days] = previous[written_days]
        self.values[day_indices, slot_index, participant_indices] = (
            value[rows] if len(value) > 1 else value
        )


def simulate_forecasts(
    environment: Environment,
    trial: Trial,
    batch: Batch,
    labels: Sequence[str | int],
    question: Question,
    contrast: Contrast | None,
    should_record_residuals: bool = False,
) -> Forecasts:
    """Run the trial's algorithm in `environment`, and record its forecasts for `question`.

    `labels` seed the random streams. The result has a `contrast` only if one is given, and
    `signed_residuals` only if `should_record_residuals`.
    """
    get_counterfactuals = (lambda situation: contrast.changes) if contrast else None
    days = simulate_days(environment, trial.algorithm, batch, labels, get_counterfactuals)
    arm_count, day_count = len(trial.log.arms), trial.log.day_count
    shape = day_count, batch.slots, len(batch.participants)
    advantage, available = _StepBuffer(shape), _StepBuffer(shape, bool)
    group = _StepBuffer(shape) if question.factors else None
    signed_residuals = _StepBuffer(shape, np.float32) if should_record_residuals else None
    difference = _StepBuffer(shape) if contrast else None

    def get_forecast(decision: Decision) -> Array:
        return select_active_arms(decision.advantage, arm_count)[question.arm - 1]

    for day in days:
        indices = _compute_day_indices(batch, day.number, day_count)
        for slot_index, step in enumerate(day.steps):
            advantage.write(indices, slot_index, get_forecast(step.decision))
            available.write(indices, slot_index, step.available)
            if group:
                group.write(indices, slot_index, question.compute_group(step.values))
            if signed_residuals:
                residual = (day.night if RESIDUAL in day.night else step.values)[RESIDUAL]
                arm_contrast = compute_arm_contrast(step.action, question.arm, arm_count)
                signed_residuals.write(
                    indices, slot_index, arm_contrast * np.where(np.isnan(residual), 0, residual)
                )
            if difference and contrast:
                forecasts = list(map(get_forecast, step.counterfactual_decisions))
                difference.write(
                    indices, slot_index, np.tensordot(contrast.signs, forecasts, axes=1)
                )
    optional = group, difference, signed_residuals
    return Forecasts(
        advantage.values,
        available.values,
        *(buffer.values if buffer else None for buffer in optional),
    )

"""A wrapper that protects the inputs and validates the outputs of a custom learner."""

from types import MappingProxyType

import numpy as np

from jitaikit.algorithms.custom.per_run import PerRunAlgorithm
from jitaikit.algorithms.custom.user_errors import wrap_user_errors
from jitaikit.core.contracts import Algorithm, Batch, Day, Decision, Situation, Step, Values
from jitaikit.core.model.arms import add_reference_arm
from jitaikit.core.model.variables import Variables
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array

ERROR_SUBJECT = "Your algorithm"


def _freeze_array(array: Array) -> Array:
    """Return a read-only view of `array`, which itself stays writeable."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _freeze_values(values: Values) -> Values:
    return MappingProxyType({name: _freeze_array(array) for name, array in values.items()})


def _freeze_step(step: Step) -> Step:
    return Step(
        step.day,
        step.slot,
        _freeze_values(step.values),
        _freeze_array(step.available),
        _freeze_array(step.present),
        Decision(*map(_freeze_array, step.decision)),
        _freeze_array(step.action),
        _freeze_array(step.probability),
    )


class GuardedLearner:
    """A custom learner that receives read-only inputs, and whose outputs are checked and copied."""

    def __init__(
        self, algorithm: Algorithm, variables: Variables, batch: Batch, stream: Stream
    ) -> None:
        self.shape, self.follows_schedule = batch.shape, algorithm.follows_schedule
        self.arm_count = batch.arms
        self.required_variables = (
            {variables.outcome} if isinstance(algorithm, PerRunAlgorithm) else set()
        )
        # Today's steps and their read-only views, by `id(step)`. The reference to the step
        # prevents its id from being reused.
        self._step_cache: dict[int, tuple[Step, Step]] = {}
        with wrap_user_errors(ERROR_SUBJECT, " in `start`"):
            self.learner = algorithm.start(batch, stream)

    def decide(self, situation: Situation) -> Decision:
        """Return the learner's decision, validated where it is available and no input is NaN."""
        frozen_situation = situation._replace(
            values=_freeze_values(situation.values),
            available=_freeze_array(situation.available),
            present=_freeze_array(situation.present),
            earlier=tuple(map(self._get_frozen_step, situation.earlier)),
        )
        with wrap_user_errors(
            ERROR_SUBJECT, " in `decide` (which must return (probability, advantage))"
        ):
            probability, advantage = self.learner.decide(frozen_situation)
            if self.arm_count > 2:
                probability, advantage = add_reference_arm(probability, advantage, self.arm_count)
            probability, advantage = map(self._broadcast_to_batch, (probability, advantage))
        invalid_mask = ~((probability >= 0) & (probability <= 1) & np.isfinite(advantage))
        if self.arm_count > 2:
            invalid_mask |= np.abs(probability.sum(axis=0) - 1) > 1e-6
        invalid_mask &= situation.available
        if invalid_mask.any():
            for values in situation.values.values():
                invalid_mask &= ~np.isnan(values)
        if invalid_mask.any():
            sum_hint = " The arms' probabilities must add up to 1." if self.arm_count > 2 else ""
            raise InputError(
                f"{ERROR_SUBJECT} gives a probability of {probability[invalid_mask][0]:g} and an "
                f"advantage of {advantage[invalid_mask][0]:g} on day {situation.day}, slot "
                f"{situation.slot}. A probability must be in the range 0 to 1, and an advantage "
                f"finite.{sum_hint}"
            )
        return Decision(probability, advantage)

    def _broadcast_to_batch(self, values: Array) -> Array:
        """Copy `values` to shape (participant_count, run_count), after any leading arm axis."""
        if self.arm_count == 2:
            return np.array(np.broadcast_to(values, self.shape), dtype=float)
        return np.array([np.broadcast_to(arm_values, self.shape) for arm_values in values])

    def end_day(self, day: Day) -> None:
        delays = (step.values.get(REWARD_DELAY, np.zeros(1)) for step in day.steps)
        if not self.follows_schedule and any((delay > 0).any() for delay in delays):
            raise InputError(
                "Some rewards arrive late, and your algorithm would never learn from them. Have it "
                "learn from `day.arrived`, and set `follows_schedule = True`."
            )
        steps = list(map(self._get_frozen_step, day.steps))
        arrived = list(map(self._get_frozen_step, day.arrived))
        self._step_cache = {}
        with wrap_user_errors(ERROR_SUBJECT, " in its update"):
            night = _freeze_values(day.night)
            self.learner.end_day(Day(day.number, steps, night, arrived, day.updates))

    def _get_frozen_step(self, step: Step) -> Step:
        if id(step) not in self._step_cache:
            self._step_cache[id(step)] = step, _freeze_step(step)
        return self._step_cache[id(step)][1]

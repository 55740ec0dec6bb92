"""Policies with constant action probabilities."""

import numpy as np

from jitaikit.algorithms.base import AlgorithmSettings, Design, configure_bandit
from jitaikit.core.contracts import Algorithm, Batch, Day, Decision, Situation
from jitaikit.core.model.arms import build_arm_probabilities
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError
from jitaikit.utils.settings import ArmProbabilities, Probability


class FixedPolicy(AlgorithmSettings):
    """A policy that does not learn.

    Its forecast advantage is a probability contrast: an arm's probability minus the reference's.
    """

    # The probability of treating, or of each arm. By default all arms are equally likely.
    probability: Probability | ArmProbabilities | None = None

    def configure(self, algorithm: Algorithm) -> None:
        configure_bandit(algorithm)

    def start(self, design: Design, batch: Batch, stream: Stream) -> _ConstantLearner:
        arm_count = len(design.variables.arms)
        if isinstance(self.probability, tuple) and len(self.probability) != arm_count:
            raise InputError(f"`probability` needs a value for each of the {arm_count} arms.")
        probability = build_arm_probabilities(self.probability, arm_count)
        reference_probability = probability[0] if arm_count > 2 else 1 - probability
        return _ConstantLearner(Decision(probability, probability - reference_probability))

    @property
    def is_randomised(self) -> bool:
        """Whether every probability is strictly between 0 and 1."""
        return not np.isin(0.5 if self.probability is None else self.probability, (0, 1)).any()


class _ConstantLearner:
    def __init__(self, decision: Decision) -> None:
        self.decision = decision

    def decide(self, situation: Situation) -> Decision:
        return self.decision

    def end_day(self, day: Day) -> None:
        pass

"""A constant-probability policy that needs no study, for tests of environments."""

from dataclasses import dataclass

import numpy as np

from jitaikit import Algorithm, Decision


@dataclass
class FixedPolicy(Algorithm):
    probability: float

    def start(self, batch, stream):
        return self

    def decide(self, situation):
        return Decision(np.full((1, 1), float(self.probability)), np.zeros((1, 1)))

    def end_day(self, day):
        pass

"""The base class of algorithm settings, and the records from which learners are built."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from jitaikit.algorithms.warm_up import WarmUp
from jitaikit.causal.graph import Graph
from jitaikit.causal.testbed import Testbed
from jitaikit.core.contracts import Algorithm, Batch, Learner
from jitaikit.core.derivations import Derivation
from jitaikit.core.model.variables import Variables
from jitaikit.core.schedule import Schedule
from jitaikit.core.streams import Stream
from jitaikit.core.trial_log import TrialLog
from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import Scales, Settings


class Design(NamedTuple):
    """The parts of a study, other than the algorithm's settings, that a learner depends on."""

    variables: Variables
    graph: Graph | None
    schedule: Schedule
    # The true model, in simulations only. Only the planner may read it.
    testbed: Testbed | None = None

    def get_validated_graph(self) -> Graph:
        """Return the graph, or raise `InputError` if there is none or its reward is unobserved."""
        if self.graph is None:
            raise InputError('It needs a causal graph. Name one in the study, as graph = "FILE".')
        if self.variables.outcome is None:
            raise InputError(
                f"It must see the reward, and {self.graph.reward} is unobserved. "
                "Make an observed variable the graph's reward."
            )
        return self.graph


class Pilot(NamedTuple):
    """A completed trial, from which the priors of the next trial are estimated."""

    design: Design
    # Includes the derived variables.
    log: TrialLog
    # Maps algorithm settings to their learner after it has been trained on the entire log.
    train_learner: Callable[[Any], Any]

    def compute_scales(self) -> Scales:
        """Compute the mean and standard deviation of each unlagged variable.

        Constant variables and 0/1 variables are omitted.
        """
        scales = {}
        for name in self.design.variables.by_name:
            values = self.log.values.get(name, np.zeros(1))
            values = values[~np.isnan(values)]
            is_today = not self.design.variables.resolve_node(name).lag
            if is_today and len(values) and np.ptp(values) and not np.isin(values, (0, 1)).all():
                scales[name] = round_scale(values.mean(), values.std())
        return scales

    def compute_inverse_probability_weights(self) -> Array:
        """Compute each decision's weight, which is 1 without randomisation probabilities."""
        if self.log.has_randomisation_probabilities:
            return 1 / self.log.taken_action_probability.clip(1e-3)
        return np.ones(self.log.action.shape)


class PilotFit(NamedTuple):
    """Priors estimated from a pilot, as algorithm settings and as a table."""

    settings: dict[str, Any]
    # One row per coefficient, with the columns `part`, `term`, `mean` and `sd`.
    table: pd.DataFrame
    noise_variance: float | None = None


def configure_bandit(algorithm: Algorithm, pooled: bool = False) -> None:
    """Set the capabilities of a contextual bandit, which supports any number of arms."""
    algorithm.arms, algorithm.pooled = None, pooled
    algorithm.is_bandit, algorithm.reads_earlier_slots = True, False


def round_significant_digits(number: float, digit_count: int = 5) -> float:
    """Round `number` to `digit_count` significant decimal digits."""
    return float(f"{number:.{digit_count}g}")


def round_scale(centre: float, sd: float) -> tuple[float, float]:
    """Round an entry of `Scales` for a study file."""
    return round_significant_digits(centre, 8), round_significant_digits(sd)


class AlgorithmSettings(Settings):
    """The `[algorithm]` table of a study file. Each algorithm family has a subclass."""

    name: str

    def configure(self, algorithm: Algorithm) -> None:
        """Set those capabilities of `algorithm` in which this family differs from the defaults."""

    @abstractmethod
    def start(self, design: Design, batch: Batch, stream: Stream) -> Learner:
        """Create the learner, or raise `InputError` if the settings do not suit `design`.

        The learner's optional attribute `required_variables` names the variables that it reads.
        """

    @property
    def probability_bounds(self) -> tuple[float, float]:
        """The bounds on the treatment probability. With multiple arms, the lower is per arm."""
        return getattr(self, "clip", None) or (0.0, 1.0)

    def get_warm_up(self) -> WarmUp:
        return WarmUp.from_day_count(0)

    def get_terms(self) -> Sequence[str]:
        """Return the terms that the settings name, whose variables are implicitly declared."""
        return ()

    def resolve_outcome(self, study_outcome: str | None, graph: Graph | None) -> str | None:
        """Return the variable to learn from, given the variable of the study's `[outcome]`."""
        return study_outcome or (graph.reward if graph else None)

    def build_derivations(self, design: Design) -> Mapping[str, Derivation]:
        """Build additional variables for the loop to derive. Internal names begin with `*`."""
        return {}

    def with_scales(self, scales: Scales) -> Self:
        """Adopt a testbed's `scales`, if the family's defaults assume standardised variables."""
        return self

    def estimate_priors(self, pilot: Pilot) -> PilotFit:
        raise InputError(f"{self.name} has no priors that a pilot could set.")


class GraphRewardSettings(AlgorithmSettings):
    """Base settings of the families that maximise the graph's reward instead of `[outcome]`."""

    def resolve_outcome(self, study_outcome: str | None, graph: Graph | None) -> str | None:
        return graph.reward if graph else study_outcome


class Standardiser:
    """The transform (value - centre) / scale, which is the identity for a name without a scale.

    For a lagged value, pass the name of the unlagged variable.
    """

    def __init__(self, scales: Scales, variables: Variables) -> None:
        self.scales = {variables.resolve(name): pair for name, pair in scales.items()}
        if unknown_names := self.scales.keys() - variables.by_name.keys():
            raise InputError(
                f"`scales` has {min(unknown_names)}, which is not one of the variables."
            )

    def __call__(self, name: str | None, value: Array) -> Array:
        if name not in self.scales:
            return value
        centre, scale = self.scales[name or ""]
        return (value - centre) / scale

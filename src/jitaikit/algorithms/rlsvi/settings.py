"""Settings and prior estimation that all RLSVI variants share."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

import numpy as np
import pandas as pd
from pydantic import Field

from jitaikit.algorithms.base import (
    Design,
    GraphRewardSettings,
    Pilot,
    PilotFit,
    round_significant_digits,
)
from jitaikit.algorithms.warm_up import WarmUp
from jitaikit.causal.state_check import parse_state_proposal
from jitaikit.causal.states import NoFiniteStateError, States, find_minimal_states
from jitaikit.core.contracts import Algorithm, Day, Decision
from jitaikit.core.derivations import Derivation, Lag
from jitaikit.core.model.terms import Node, Term
from jitaikit.errors import InputError
from jitaikit.kernels.normal_cdf import compute_normal_cdf
from jitaikit.stats.regression import Prior
from jitaikit.utils.arrays import Array
from jitaikit.utils.settings import ProbabilityBounds, Scales

StateSpecification = str | list[str] | dict[str, list[str]]
_BoundedPositiveFloat = Annotated[float, Field(ge=1e-9, le=1e12)]
_MAX_SWEEPS, _TOLERANCE, _DIVERGENCE_THRESHOLD = 20_000, 1e-5, 1e6


class Rlsvi(GraphRewardSettings):
    """Base settings of RLSVI. Each coefficient's prior is normal, with variance noise / ridge."""

    noise_variance: _BoundedPositiveFloat
    ridge: _BoundedPositiveFloat
    # Multiply the ridge by the row count, so that shrinkage does not vanish as data accumulate.
    ridge_grows: bool = False
    # From one day to the next. With 0, each day is a separate episode: finite-horizon RLSVI.
    discount: float = Field(0.99, ge=0, lt=1)
    # Days of treating with probability 0.5 before the first fit.
    warm_up_days: int = Field(7, ge=1)
    # With None, the probability is 0 or 1 by the sign of the sampled advantage, which is also the
    # forecast.
    clip: ProbabilityBounds | None = None
    state: StateSpecification | None = None
    scales: Scales = Field(default_factory=dict)
    # By coefficient name; 0 for a coefficient that is not listed.
    prior_means: dict[str, float] = Field(default_factory=dict)

    def get_warm_up(self) -> WarmUp:
        return WarmUp.from_day_count(self.warm_up_days)

    def configure(self, algorithm: Algorithm) -> None:
        algorithm.draws_own = True

    def with_scales(self, scales: Scales) -> Self:
        return self if self.scales else self.model_copy(update={"scales": scales})

    def build_derivations(self, design: Design) -> Mapping[str, Derivation]:
        """Derive the lags in `state` and `moderators`, which may be longer than the graph's."""
        proposals = [
            parse_state_proposal(design.get_validated_graph(), specification)
            for specification in (self.state, getattr(self, "moderators", None))
            if specification and specification != "state"
        ]
        nodes = {node for states in proposals for state in states for node in state}
        lags = {node._replace(lag=lag) for node in nodes for lag in range(1, node.lag + 1)}
        return {node.label: Lag(node=node) for node in sorted(lags)}

    def resolve_states(self, design: Design) -> States:
        """Return each slot's state: that in `state`, or else the graph's minimal state."""
        graph = design.get_validated_graph()
        if design.schedule.is_calendar_based:
            raise InputError(
                "It counts each participant's own days, so [updates] can have only `every` and "
                "`delay`."
            )
        if self.state is not None:
            return parse_state_proposal(graph, self.state)
        try:
            return find_minimal_states(graph)
        except NoFiniteStateError as error:
            raise InputError(f"{error} Give the algorithm a `state` of your choice.") from error

    def should_fit_after(self, day: Day) -> bool:
        """Return whether an update is scheduled after `day`, and the next day is not in warm-up."""
        return day.updates and not self.get_warm_up().is_active(day.number + 1)

    def compute_prior_precision(self, row_count: int) -> float:
        return self.ridge * (row_count if self.ridge_grows else 1) / self.noise_variance

    def build_prior(self, coefficient_count: int, row_count: int) -> Prior:
        """Build the prior with mean 0. Callers add the prior mean to the moments X'y."""
        variance = 1 / self.compute_prior_precision(row_count)
        return Prior.from_variances(
            np.zeros(coefficient_count), np.full(coefficient_count, variance)
        )

    def get_prior_mean(self, names: Sequence[str]) -> Array:
        """Return the prior means of the named coefficients, shaped (coefficients, 1)."""
        return np.array([[self.prior_means.get(name, 0.0)] for name in names])

    def check_prior_means(self, names: Sequence[str]) -> None:
        if unknown_names := self.prior_means.keys() - set(names):
            raise InputError(
                f"`prior_means` has {min(unknown_names)!r}, which is not one of its coefficients, "
                f"such as {names[0]!r}. After a change of state, run `priors` again."
            )

    def build_clipped_decision(self, mean: Array, sd: Array) -> Decision:
        """Treat with probability Phi(z) clipped to `clip`, for the advantage's z = mean / sd."""
        z = mean / np.maximum(sd, 1e-100)
        return Decision(compute_normal_cdf(z).clip(*self.probability_bounds), z)

    def estimate_priors(self, pilot: Pilot) -> PilotFit:
        """Estimate `prior_means` by least-squares value iteration on the pooled pilot data."""
        scales = pilot.compute_scales()
        learner = pilot.train_learner(self.model_copy(update={"scales": scales, "warm_up_days": 1}))
        means = learner.run_pooled_sweep()
        for _ in range(_MAX_SWEEPS):
            previous_means, means = means, learner.run_pooled_sweep()
            change = max(abs(means[name] - previous_means[name]) for name in means)
            if not _TOLERANCE < change < _DIVERGENCE_THRESHOLD:
                break
        if not change <= _TOLERANCE:
            raise InputError(
                "Value iteration does not converge on this log. Give a smaller `state` or "
                f"`discount` (currently {self.discount:g})."
            )
        means = {name: round_significant_digits(mean, 7) for name, mean in means.items()}
        sd = self.compute_prior_precision(1) ** -0.5
        rows = [(*name.split(": ", 1), mean, sd) for name, mean in means.items()]
        table = pd.DataFrame(rows, columns=["part", "term", "mean", "sd"])
        return PilotFit({"scales": scales, "prior_means": means}, table)


def build_terms_with_intercept(nodes: Sequence[Node]) -> tuple[Term, ...]:
    """Build the intercept and one main-effect term per node."""
    return (), *((node,) for node in nodes)

"""The Thompson sampling algorithm, which binds its settings to its learner and prior estimator."""

from collections.abc import Mapping

from jitaikit.algorithms.base import Design, Pilot, PilotFit, configure_bandit
from jitaikit.algorithms.thompson.allocation import check_probability_floors
from jitaikit.algorithms.thompson.learner import ThompsonLearner, format_last_known_name
from jitaikit.algorithms.thompson.priors import estimate_thompson_priors
from jitaikit.algorithms.thompson.settings import ThompsonSettings
from jitaikit.core.contracts import Algorithm, Batch
from jitaikit.core.derivations import Derivation, LastObserved
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError


class Thompson(ThompsonSettings):
    """Thompson sampling with a linear or logistic reward model."""

    def configure(self, algorithm: Algorithm) -> None:
        configure_bandit(algorithm, self.pooled)
        algorithm.is_fully_pooled = self.pooled and not self.has_mixed_effects
        algorithm.requires_binary_rewards = self.link == "logit"

    def build_derivations(self, design: Design) -> Mapping[str, Derivation]:
        """Derive each feature's last observed value, if `missing_features` imputes with it."""
        if self.missing_features == "fallback":
            return {}
        baseline, advantage = self.build_model(design)
        keys = {node.key for coefficient in baseline + advantage for node in coefficient.term}
        return {
            format_last_known_name(key): LastObserved(variable_name=key) for key in sorted(keys)
        }

    def start(self, design: Design, batch: Batch, stream: Stream) -> ThompsonLearner:
        if (arm_count := len(design.variables.arms)) > 2:
            if self.threshold or self.allocation.kind in ("heartsteps", "smooth-logistic"):
                raise InputError(
                    "`threshold` and the heartsteps and smooth-logistic allocations are for two "
                    f"arms, and the study has {arm_count}. Give a `floor` for each arm instead."
                )
            check_probability_floors(*self.probability_bounds, arm_count)
        return ThompsonLearner(self, design, batch)

    def estimate_priors(self, pilot: Pilot) -> PilotFit:
        return estimate_thompson_priors(self.with_scales(pilot.compute_scales()), pilot)

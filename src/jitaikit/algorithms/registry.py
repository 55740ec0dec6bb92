"""The catalogue of algorithms that a study file or the command line can name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jitaikit.algorithms.base import AlgorithmSettings
from jitaikit.algorithms.custom.settings import CustomAlgorithm, is_code_reference
from jitaikit.algorithms.fixed import FixedPolicy
from jitaikit.algorithms.planning.learner import GraphLearner
from jitaikit.algorithms.planning.planner import Planner
from jitaikit.algorithms.rlsvi.bagged import BaggedRlsvi
from jitaikit.algorithms.rlsvi.plans import PlanRlsvi
from jitaikit.algorithms.thompson.algorithm import Thompson
from jitaikit.algorithms.thompson.beta_bernoulli import BetaBernoulli
from jitaikit.errors import InputError
from jitaikit.utils.input_tracking import strip_absolute_directory
from jitaikit.utils.settings import validate_settings

# The RLSVI defaults assume standardised variables. Gao, Lai, Klasnja and Murphy (AISTATS 2025)
# tuned them on their testbed, except those of "brlsvi", which come from an 18-point grid search on
# that testbed's even-numbered participants.
_SHARED_DEFAULTS = {"shared": True, "noise_variance": 0.005, "ridge": 5, "ridge_grows": True}

_GAO_CITATION = "(Gao et al., 2025)"
_THOMPSON_TEXT = "Thompson sampling (Russo et al., 2018)"
_BAGGED_TEXT = "which learns for each person the long-run value of treating"


class CatalogueEntry(NamedTuple):
    """A named algorithm: its family's settings class, and the defaults that it overrides."""

    settings_type: type[AlgorithmSettings]
    defaults: Mapping[str, Any]
    # A noun phrase for reports.
    description: str


CATALOGUE: Mapping[str, CatalogueEntry] = frozendict(
    {
        "brlsvi": CatalogueEntry(
            BaggedRlsvi,
            {"noise_variance": 0.5, "ridge": 10},
            f"bagged RLSVI {_GAO_CITATION}, {_BAGGED_TEXT}, with a regression for each slot",
        ),
        "brlsvi-shared": CatalogueEntry(
            BaggedRlsvi,
            _SHARED_DEFAULTS,
            f"bagged RLSVI {_GAO_CITATION}, {_BAGGED_TEXT}, with one regression for all slots",
        ),
        "brlsvi-published": CatalogueEntry(
            BaggedRlsvi,
            {**_SHARED_DEFAULTS, "decimals": 6},
            f"bagged RLSVI exactly as its authors' code has it {_GAO_CITATION}, {_BAGGED_TEXT}",
        ),
        "srlsvi": CatalogueEntry(
            PlanRlsvi,
            {"noise_variance": 1, "ridge": 10},
            f"RLSVI that chooses a whole day's plan each morning {_GAO_CITATION}",
        ),
        "rlsvi": CatalogueEntry(
            BaggedRlsvi,
            {"discount": 0, "noise_variance": 0.01, "ridge": 2, "ridge_grows": True},
            f"RLSVI that values today's reward only {_GAO_CITATION}",
        ),
        "thompson": CatalogueEntry(
            Thompson,
            {},
            f"{_THOMPSON_TEXT}, which treats more often where a Bayesian regression expects that "
            "to improve the outcome",
        ),
        "epsilon-greedy": CatalogueEntry(
            Thompson,
            {"allocation": {"kind": "epsilon-greedy", "epsilon": 0.1}},
            "a Bayesian regression whose choice is now and then left to a coin",
        ),
        "boltzmann": CatalogueEntry(
            Thompson,
            {"allocation": {"kind": "boltzmann", "temperature": 0.1}},
            "a Bayesian regression whose expected rewards set the odds of treating",
        ),
        "logistic": CatalogueEntry(
            Thompson, {"link": "logit"}, f"{_THOMPSON_TEXT} with a Bayesian logistic regression"
        ),
        "beta-bernoulli": CatalogueEntry(
            BetaBernoulli,
            {},
            f"{_THOMPSON_TEXT} with a Beta posterior for each arm's rate in each stratum",
        ),
        "graph": CatalogueEntry(
            GraphLearner,
            {},
            "jitaikit's graph learner, which fits the causal graph's equations each night and "
            "plans through them",
        ),
        "planner": CatalogueEntry(
            Planner, {}, "a planner that is given the testbed's true equations"
        ),
        "random": CatalogueEntry(FixedPolicy, {}, "randomisation with fixed probabilities"),
        "always": CatalogueEntry(
            FixedPolicy,
            {"probability": 1},
            "treatment at every available decision, by any active arm alike",
        ),
        "never": CatalogueEntry(FixedPolicy, {"probability": 0}, "no treatment"),
    }
)


def parse_algorithm_settings(table: Mapping[str, Any]) -> AlgorithmSettings:
    """Validate an `[algorithm]` table, without loading any custom code.

    Settings may also be in a subtable `settings`. Top-level keys override that subtable, which
    overrides the catalogue's defaults.
    """
    table = dict(table)
    name, subtable = table.pop("name", "thompson"), table.pop("settings", {})
    if not isinstance(subtable, Mapping) or not isinstance(name, str):
        raise InputError(
            "An algorithm's `name` must be text, and its `settings` a table; got "
            f"{type(name).__name__} and {type(subtable).__name__}."
        )
    if is_code_reference(name):
        return CustomAlgorithm(name=strip_absolute_directory(name), settings={**subtable, **table})
    if name not in CATALOGUE:
        raise InputError(
            f"There is no algorithm {name!r}. Use {', '.join(CATALOGUE)}, a study file or preset, "
            "or your own as file.py:name."
        )
    settings_type, defaults, _ = CATALOGUE[name]
    return validate_settings({**defaults, **subtable, **table, "name": name}, settings_type, name)

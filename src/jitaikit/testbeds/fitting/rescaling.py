"""Affine changes of the units of a testbed's variables."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from math import prod

import numpy as np

from jitaikit.causal.testbed import Testbed
from jitaikit.core.model.equations import LinearPredictor, VariableModel
from jitaikit.core.model.terms import Term
from jitaikit.stats.families import NORMAL
from jitaikit.utils.arrays import Array


def rescale_testbed(testbed: Testbed, scales: Mapping[str, tuple[float, float]]) -> Testbed:
    """Express a testbed in terms of (value - centre) / scale.

    `scales` maps variable names to (centre, scale). A variable whose units change gets the normal
    family, because its values are no longer integers.
    """
    ones = np.ones(len(testbed.participants))

    def rescale_model(model: VariableModel, centre: float, scale: float) -> VariableModel:
        def rescale_predictor(predictor: LinearPredictor, is_effect: bool) -> LinearPredictor:
            rows: list[tuple[Term, Array]] = (
                [((), -centre * ones)] if centre and not is_effect else []
            )
            for term, row in predictor.list_terms():
                # Substitute centre + scale * new_value for each factor, and expand the product.
                substitutions = [
                    zip(((), (node,)), scales[node.name], strict=True)
                    if node.name in scales
                    else [((node,), 1.0)]
                    for node in term
                ]
                for monomial in product(*substitutions):
                    factors = tuple(node for nodes, _ in monomial for node in nodes)
                    rows.append((factors, row * prod(weight for _, weight in monomial)))
            return LinearPredictor().add_terms([(term, row / scale) for term, row in rows])

        model = model.map_predictors(rescale_predictor)
        if (centre, scale) == (0, 1):
            return model
        low, high = model.bounds
        initial_values = 0 * ones if model.initial_values is None else model.initial_values
        return replace(
            model.map_arrays(lambda residuals: residuals / scale, "residuals"),
            limits=((low - centre) / scale, (high - centre) / scale),
            initial_values=(initial_values - centre) / scale,
            family=NORMAL,
            fitted_means=None,
        )

    models = {
        name: rescale_model(model, *scales.get(name, (0, 1)))
        for name, model in testbed.models.items()
    }
    return replace(testbed, models=models)

"""Divide the gap between the graph learner and the planner on the HeartSteps testbed.

    python benchmarks/graph_gap.py FOLDER [--repeats 12] [--jobs 1] [--rows TEXT ...]

The planner gets ablations of the true equations, and the learner gets some true equations instead
of its fitted ones. The environment is always the unmodified testbed. FOLDER is the `experiments`
directory of the testbed's authors; only the even ids are run. Prints a table of
docs/graph-learner.md.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from jitaikit.algorithms.planning.learner import GraphLearner
from jitaikit.algorithms.planning.model import PlanningModel
from jitaikit.algorithms.planning.planner import Planner
from jitaikit.core.model.equations import Equation, LinearPredictor
from jitaikit.core.model.terms import Node
from jitaikit.design.candidates import build_candidate
from jitaikit.design.rollouts import Rollout, run_rollouts
from jitaikit.parallel.execution import Execution
from jitaikit.testbeds.heartsteps import load_heartsteps_testbed

DAY_COUNT, LONG_RUN_DAYS = 252, slice(1000, 2000)
MAIN_VARIANTS = "vanilla", "pos", "neg", "both", "RE", "AR"
LONG_RUN_VARIANTS = "neg", "AR", "MA"
LEARNER_HORIZON_DAYS = GraphLearner(name="graph").horizon_days


def remove_limits(testbed):
    """Make every variable unbounded."""
    return testbed.map_models(lambda model: replace(model, limits=(-np.inf, np.inf)))


def map_equations(testbed, transform):
    """Replace each variable's equations by ``transform(name, equations)``."""
    models = {
        name: replace(model, equations=tuple(transform(name, model.equations)))
        for name, model in testbed.models.items()
    }
    return replace(testbed, models=models)


def average_over_slots(testbed):
    """Replace each coefficient by the mean over the terms of its regressor in the graph."""

    def average_coefficients(name, equations):
        regressor_indices = {
            (node_index, term): regressor_index
            for regressor_index, regressor in enumerate(testbed.graph.build_regressors(name))
            for node_index, terms in enumerate(regressor)
            for term in terms
        }
        components = list(map(testbed.get_equation_components, testbed.graph.get_nodes(name)))
        coefficients = defaultdict(list)
        for node_index, node_components in enumerate(components):
            for predictor, action in node_components:
                for term, row in predictor.list_terms():
                    coefficients[regressor_indices[node_index, action + term]].append(row)
        means = {index: np.mean(rows, axis=0) for index, rows in coefficients.items()}
        for node_index, equation in enumerate(equations):
            base, effect = (
                LinearPredictor.from_terms(
                    {
                        term: means[regressor_indices[node_index, action + term]]
                        for term in predictor.terms
                    }
                )
                for predictor, action in components[node_index]
            )
            yield Equation(base, effect, equation.should_clip_effect)

    return map_equations(testbed, average_coefficients)


def remove_earlier_slot_moderators(testbed):
    """Remove the moderation of each variable's treatment effect by its own earlier values."""

    def filter_terms(name, equations):
        for equation in equations:
            coefficients = {
                term: row
                for term, row in equation.effect.list_terms()
                if all(node.name != name for node in term)
            }
            yield replace(equation, effect=LinearPredictor.from_terms(coefficients))

    return map_equations(testbed, filter_terms)


def clip_negative_effects(testbed):
    """Clip the treatment effect in every equation at 0."""

    def enable_clipping(name, equations):
        return (replace(equation, should_clip_effect=True) for equation in equations)

    return map_equations(testbed, enable_clipping)


def remove_direct_effect(testbed):
    """Set the action's direct effect on the reward to 0."""
    graph = testbed.graph
    if not any(map(graph.is_action, graph.get_parents(Node(graph.reward)))):
        return testbed
    return testbed.transform_coefficients(graph.reward, f"{graph.action}[*]", np.zeros_like)


def apply_combined_ablations(testbed):
    """Apply ablations (b) to (d) of the table."""
    return remove_limits(clip_negative_effects(average_over_slots(testbed)))


class PartialOracleModel(PlanningModel):
    """The true equations of the variables in `oracle_variables`, and fitted ones for the rest."""

    def __init__(self, fitted_model, true_model, oracle_variables):
        self.fitted_model, self.true_model = fitted_model, true_model
        self.oracle_variables = oracle_variables
        self.graph, self.parents = fitted_model.graph, fitted_model.parents

    def _select_model(self, node):
        return self.true_model if node.name in self.oracle_variables else self.fitted_model

    def get_initial_value(self, node):
        return self.true_model.get_initial_value(node)

    def forecast(self, node, get_value):
        return self._select_model(node).forecast(node, get_value)

    def compute_effect(self, action, child, get_value):
        return self._select_model(child).compute_effect(action, child, get_value)

    def compute_slopes(self, get_average):
        fitted_slopes = self.fitted_model.compute_slopes(get_average)
        true_slopes = self.true_model.compute_slopes(get_average)
        return {
            node: true_slopes[node] if node.name in self.oracle_variables else slopes
            for node, slopes in fitted_slopes.items()
        }

    def update(self, day, get_recorded, get_imputed):
        self.fitted_model.update(day, get_recorded, get_imputed)
        self.true_model.update(day, get_recorded, get_imputed)


class PartialOracleLearner(GraphLearner):
    """The graph learner with a `PartialOracleModel`."""

    oracle_variables: tuple[str, ...]

    def build_model(self, design, batch):
        true_model = Planner(name="planner").build_model(design, batch)
        fitted_model = super().build_model(design, batch)
        return PartialOracleModel(fitted_model, true_model, self.oracle_variables)


def build_planner(testbed, ablation=None, **settings):
    """Build a candidate that runs on `testbed` but plans with ``ablation(testbed)``."""
    candidate = build_candidate(testbed, "planner", settings)
    planning_testbed = ablation(testbed) if ablation else testbed
    return replace(candidate, algorithm=replace(candidate.algorithm, testbed=planning_testbed))


def build_learner(testbed, oracle_variables=()):
    """Build a graph learner candidate that has the true equations of `oracle_variables`."""
    if not oracle_variables:
        return build_candidate(testbed, "graph")
    # Only the planner's candidate passes the testbed to its algorithm.
    candidate = build_candidate(testbed, "planner")
    settings = PartialOracleLearner(name="graph", oracle_variables=oracle_variables)
    return replace(candidate, algorithm=replace(candidate.algorithm, settings=settings))


CANDIDATE_FACTORIES = {
    "Planner": build_planner,
    "(a) with the learner's horizon": partial(build_planner, horizon_days=LEARNER_HORIZON_DAYS),
    "(b) without limits": partial(build_planner, ablation=remove_limits),
    "(c) with A's effect on M never negative": partial(
        build_planner, ablation=clip_negative_effects
    ),
    "(d) with coefficients shared by slots": partial(build_planner, ablation=average_over_slots),
    "(a) to (d) together": partial(
        build_planner, ablation=apply_combined_ablations, horizon_days=LEARNER_HORIZON_DAYS
    ),
    "without moderation by earlier slots": partial(
        build_planner, ablation=remove_earlier_slot_moderators
    ),
    "without A's direct effect on R": partial(build_planner, ablation=remove_direct_effect),
    "Learner": build_learner,
    "told M's equation": partial(build_learner, oracle_variables=("M",)),
    "told E's": partial(build_learner, oracle_variables=("E",)),
    "told R's": partial(build_learner, oracle_variables=("R",)),
    "told all three": partial(build_learner, oracle_variables=("M", "E", "R")),
}


def compute_daily_gains(labels, testbed, day_count, repeat_count, execution):
    """Map each row label to its mean gain over never treating, shape (days,)."""
    candidates = {"never": build_candidate(testbed, "never")}
    candidates |= {label: CANDIDATE_FACTORIES[label](testbed) for label in labels}
    rollouts = {
        label: Rollout(candidate, day_count, repeat_count, (0,))
        for label, candidate in candidates.items()
    }
    totals = run_rollouts(rollouts, execution, "Dividing")
    baseline = totals["never"].daily_reward
    return {label: (totals[label].daily_reward - baseline).mean(axis=1) for label in labels}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", metavar="folder", type=Path)
    parser.add_argument("--repeats", type=int, default=12)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--rows", nargs="+", default=[""], help="only those with one of these texts"
    )
    arguments = parser.parse_args()
    patterns = "Planner", *arguments.rows
    labels = [label for label in CANDIDATE_FACTORIES if any(text in label for text in patterns)]

    def run_variant(variant, noise, day_count, repeat_count):
        testbed = replace(load_heartsteps_testbed(arguments.directory, variant), noise=noise)
        even_testbed = testbed.select_participants(testbed.participants[::2])
        execution = Execution(jobs=arguments.jobs)
        return compute_daily_gains(labels, even_testbed, day_count, repeat_count, execution)

    short_run_gains = {
        variant: run_variant(variant, "sequential", DAY_COUNT, arguments.repeats)
        for variant in (*MAIN_VARIANTS, "MA")
    }
    long_run_gains = [
        run_variant(variant, "random", LONG_RUN_DAYS.stop, max(arguments.repeats // 6, 1))
        for variant in LONG_RUN_VARIANTS
    ]
    header = ["", "Six variants", "MA", *(f"{variant}, long run" for variant in LONG_RUN_VARIANTS)]
    print("|", " | ".join(header), "|\n" + "| --- " * len(header) + "|")
    for label in labels:
        mean_gain = np.mean([short_run_gains[variant][label].sum() for variant in MAIN_VARIANTS])
        cells = [label, f"{mean_gain:.1f}", f"{short_run_gains['MA'][label].sum():.1f}"]
        for gains in long_run_gains:
            fraction = gains[label][LONG_RUN_DAYS].sum() / gains["Planner"][LONG_RUN_DAYS].sum()
            cells.append(f"{fraction:.0%}")
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()

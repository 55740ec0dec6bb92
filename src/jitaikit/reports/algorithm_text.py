"""Descriptions of algorithms: one line for a comparison, and a paragraph for a manuscript."""

from typing import Any

import numpy as np

from jitaikit.algorithms.base import AlgorithmSettings
from jitaikit.algorithms.registry import CATALOGUE
from jitaikit.algorithms.thompson.algorithm import Thompson
from jitaikit.algorithms.thompson.model import Priors, TermPrior
from jitaikit.core.schedule import Schedule
from jitaikit.reports.formatting import format_count, join_names

_ALLOCATION_CITATIONS = frozendict(
    {"heartsteps": "Liao et al. (2020)", "smooth-logistic": "Trella et al. (2025)"}
)


def get_algorithm_description(name: str) -> str:
    """Return the one-line description of a built-in or custom algorithm."""
    if name in CATALOGUE:
        return CATALOGUE[name].description
    return f"your own code, {name.removeprefix('python:')}"


def describe_algorithm(algorithm: AlgorithmSettings, schedule: Schedule) -> str:
    """Describe an algorithm and its update schedule, in text that follows "The algorithm was"."""
    if isinstance(algorithm, Thompson):
        return _describe_thompson(algorithm, schedule)
    settings = algorithm.model_dump(exclude={"name"}, exclude_none=True)
    flat_settings = {name: value for name, value in settings.items() if not isinstance(value, dict)}
    table_names = [name for name, value in settings.items() if value and name not in flat_settings]
    text = (
        f"{algorithm.name}, {get_algorithm_description(algorithm.name)}"
        f"{_format_settings(flat_settings)}. It was updated {_describe_schedule(schedule)}."
    )
    return f"{text} Its {join_names(table_names)} are in run.json." if table_names else text


def _describe_schedule(schedule: Schedule) -> str:
    text = "nightly" if schedule.every == 1 else f"every {schedule.every} days"
    if schedule.weekday:
        text = f"weekly, on the night before each {schedule.weekday}"
    if schedule.wait_for_participants:
        text += f" once {format_count(schedule.wait_for_participants, 'participant')} had entered"
    if schedule.delay:
        text += f", with each reward known {format_count(schedule.delay, 'decision')} late"
    return text


def _format_settings(settings: dict[str, Any]) -> str:
    """Format `settings` as " (name value, ...)", or as "" if there are none."""
    text = ", ".join(f"{name} {value}" for name, value in settings.items())
    return f" ({text})" if text else ""


def _describe_thompson(algorithm: Thompson, schedule: Schedule) -> str:
    allocation, warm_up = algorithm.allocation, algorithm.warm_up
    citation = _ALLOCATION_CITATIONS.get(allocation.kind)
    source = f" of {citation}" if citation else ""
    settings = _format_settings(allocation.model_dump(exclude={"kind"}))
    components = [f"the {allocation.kind} allocation rule{source}{settings}"]
    if algorithm.action_centring:
        components.append("action centring")
    if warm_up.days:
        probability = warm_up.probability
        randomisation = "even odds" if probability is None else f"probability {probability:g}"
        components.append(f"a {warm_up.days}-day warm-up at {randomisation}")
    if algorithm.threshold:
        components.append(f"a delayed-effect threshold (discount {algorithm.threshold.discount:g})")
    pooling = "pooled across participants" if algorithm.pooled else "one for each participant"
    if algorithm.has_mixed_effects:
        interval_days = algorithm.estimate_variances_every
        pooling = "with random effects for participants whose variances were " + (
            f"re-estimated every {format_count(interval_days, 'day')} by marginal likelihood"
            if interval_days
            else "fixed"
        )
    model = (
        "logistic bandit with a Laplace approximation"
        if algorithm.link == "logit"
        else "linear bandit"
    )
    threshold_clause = ", less the threshold," if algorithm.threshold else ""
    return (
        f"a Bayesian {model} (Russo et al., 2018), {pooling}, with {join_names(components)}. "
        f"{_describe_priors(algorithm)} It was updated {_describe_schedule(schedule)}. Its "
        f"forecast at a decision is the posterior mean advantage of treating{threshold_clause} "
        "divided by its posterior standard deviation."
    )


def _format_prior(prior: TermPrior) -> str:
    """Format a prior as "mean (sd)", with slashes between the values of different arms."""

    def format_by_arm(values: Any) -> str:
        return "/".join(f"{value:.3g}" for value in np.ravel(values))

    between_clause = ""
    if prior.between_sd is not None:
        between_clause = f"; {format_by_arm(prior.between_sd)} between participants"
    sd = prior.sd or np.sqrt(prior.variance or 0)
    return f"{format_by_arm(prior.mean)} ({format_by_arm(sd)}{between_clause})"


def _describe_priors(algorithm: Thompson) -> str:
    def format_priors(priors: Priors) -> str:
        return ", ".join(f"{term} {_format_prior(prior)}" for term, prior in priors.items())

    if algorithm.baseline and algorithm.advantage:
        text = (
            "Priors were independent normals, with these means (and standard deviations). "
            f"Baseline: {format_priors(algorithm.baseline)}. "
            f"Advantage: {format_priors(algorithm.advantage)}."
        )
    else:
        sd = (algorithm.effective_noise_variance / (algorithm.ridge or 1)) ** 0.5
        text = f"Every coefficient's prior was normal, with mean 0 and SD {sd:.3g}."
    if algorithm.between_sd:
        text += (
            " Unless stated, a coefficient's standard deviation between participants was "
            f"{algorithm.between_sd:.3g}."
        )
    if algorithm.link != "logit":
        noise_sd = algorithm.effective_noise_variance**0.5
        text += f" The noise's standard deviation was {noise_sd:.3g}."
    return text

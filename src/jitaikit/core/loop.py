"""The loop over days and slots that runs an algorithm in an environment."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np

from jitaikit.core.contracts import (
    Algorithm,
    Batch,
    Day,
    Decision,
    Environment,
    Observation,
    Situation,
    Step,
    Values,
)
from jitaikit.core.delayed_outcomes import DelayedOutcomeBuffer
from jitaikit.core.derivations import fill_missing
from jitaikit.core.model.arms import (
    build_arm_probabilities,
    compute_treatment_indicator,
    sample_action,
)
from jitaikit.core.model.variables import NET_REWARD, Variables
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.core.streams import Stream
from jitaikit.core.switching_learner import start_logged_policy_learner
from jitaikit.errors import InputError
from jitaikit.utils.arrays import Mask

# Returns one mapping of overridden values for each counterfactual decision to compute.
CounterfactualGenerator = Callable[[Situation], Sequence[Values]]


class _NoOpLearner:
    def end_day(self, day: Day) -> None:
        pass


class Agent:
    """A learner with the state that derives its features, samples actions and records the day.

    Call `observe`, `decide` and `record` at each slot, and then `end_day`. `labels`, with the seed
    first, key the random streams.
    """

    def __init__(self, algorithm: Algorithm, batch: Batch, labels: Sequence[str | int]) -> None:
        stream = Stream.from_labels(labels, batch.participants, batch.runs)
        self.stream = stream = replace(stream, row_to_participant=batch.row_to_participant)
        self.variables = variables = algorithm.variables or Variables.from_slot_count(batch.slots)
        self.algorithm, self.batch = algorithm, (batch := replace(batch, arms=len(variables.arms)))
        self.fallback_probability = build_arm_probabilities(
            algorithm.fallback_probability, batch.arms
        )
        start_learner = partial(algorithm.start, batch, stream.child("algorithm"))
        self.learner = (
            start_learner()
            if batch.policy_nights is None
            else start_logged_policy_learner(start_learner, batch.policy_nights, batch.is_lag_only)
        )
        self.trackers = {
            name: derivation.start(batch, variables)
            for name, derivation in variables.derivations.items()
        }
        self.outcome_buffer = DelayedOutcomeBuffer(variables, algorithm.schedule)
        self.action_stream = stream.child("actions")
        self.day = 1
        # Today's steps, and the same steps with late outcomes masked for the learner.
        self.steps: list[Step] = []
        self.masked_steps: list[Step] = []

    def observe(self, observation: Observation) -> Situation:
        """Build the next slot's situation, deriving the features that `observation` lacks."""
        values, slot = dict(observation.values), len(self.steps) + 1
        for name, tracker in self.trackers.items():
            values[name] = fill_missing(
                values.get(name), tracker.compute_value(self.day, slot, values)
            )
        earlier = tuple(self.masked_steps)
        situation = Situation(
            self.day, slot, values, observation.available, observation.present, earlier
        )
        if observation.compute_dependent_values:
            values.update(observation.compute_dependent_values(situation))
        return situation._replace(values=self.variables.with_aliases(values))

    def decide(
        self, observation: Observation, situation: Situation, overrides: Sequence[Values] = ()
    ) -> Step:
        """Query the learner and sample the action, giving a step for `record` to complete.

        Each mapping in `overrides` replaces some values to define one counterfactual decision.
        """
        day, slot, values, available, present, _ = situation
        counterfactuals = [
            self.learner.decide(situation._replace(values=self.variables.with_aliases(changed)))
            for changed in ({**values, **override} for override in overrides)
        ]
        decision = self._query_learner(situation, observation.fallback_mask)
        probability = fill_missing(observation.probability, decision.probability)
        if np.count_nonzero(np.isnan(probability)):
            fallback = fill_missing(observation.fallback_probability, self.fallback_probability)
            probability = fill_missing(probability, fallback)
        uniform = self.action_stream.draw_uniform(day, slot)
        arm = sample_action(probability, uniform, self.batch.arms)
        action = fill_missing(observation.action, (available * arm).astype(float))
        return Step(
            day, slot, values, available, present, decision, action, probability, counterfactuals
        )

    def _query_learner(self, situation: Situation, fallback_mask: Mask | None) -> Decision:
        """Call the learner. On `InputError`, retry without the decisions in `fallback_mask`.

        The trial may have used a fallback there because of the same error.
        """
        try:
            return self.learner.decide(situation)
        except InputError:
            if fallback_mask is None or not fallback_mask.any():
                raise
        if (retry_mask := situation.available & ~fallback_mask).any():
            return self.learner.decide(situation._replace(available=retry_mask))
        missing = np.full((*self.fallback_probability.shape[:-2], *self.batch.shape), np.nan)
        return Decision(missing, missing)

    def copy_for_participant(self, participant_index: int) -> Agent:
        """Return a copy that derives one participant's features and has no learner.

        Call it only between days. The copy does not receive earlier days' late outcomes.
        """
        agent = copy(self)
        agent.trackers = {
            name: tracker.copy_for_participant(participant_index)
            for name, tracker in self.trackers.items()
        }
        agent.outcome_buffer = DelayedOutcomeBuffer(self.variables, self.algorithm.schedule)
        agent.learner = _NoOpLearner()  # type: ignore[assignment]
        agent.steps, agent.masked_steps = [], []
        return agent

    def record(self, step: Step, response: Values) -> None:
        """Complete `step` with the environment's `response`, and add it to today's steps."""
        values = {**step.values, **response, self.variables.action: step.action}
        step = step._replace(values=self._with_reward(values, [step]))
        self.steps.append(step)
        self.masked_steps.append(self._mask_step(step))
        for tracker in self.trackers.values():
            tracker.record(self.masked_steps[-1])

    def feed_step(
        self, observation: Observation, response: Values, decision: Decision | None = None
    ) -> None:
        """Record a decision that was already made, without querying the learner.

        `observation` must hold its action and probability. `decision` is the learner's output at
        the time; it defaults to that probability with an advantage of 0.
        """
        action, probability = observation.action, observation.probability
        assert action is not None and probability is not None
        day, slot, values, available, present, _ = self.observe(observation)
        decision = decision or Decision(probability, 0 * probability)
        step = Step(day, slot, values, available, present, decision, action, probability)
        self.record(step, response)

    def end_day(self, night: Values) -> Day:
        """Pass the day to the learner with late outcomes masked, and return it unmasked."""
        steps, masked_steps = self.steps, self.masked_steps
        night = self._with_reward(night, steps)
        if self.variables.has_daily_outcome:
            steps = [self._with_daily_reward(step, night) for step in steps]
            masked_steps = [self._mask_step(step) for step in steps]
        late_steps, due_steps = self.outcome_buffer.end_day(self.day, steps)
        if (learned_mask := self.batch.learned_from) is not None:
            due_steps = [
                step.with_mask(learned_mask[step.day - 1, step.slot - 1, :, None])
                for step in due_steps
            ]
        should_update = self.batch.should_update_after(self.day, self.algorithm.schedule)
        masked_night = self.outcome_buffer.mask_delayed_outcomes(night)
        day = Day(self.day, masked_steps, masked_night, due_steps, should_update)
        for tracker in self.trackers.values():
            tracker.end_day(day, late_steps)
        self._reset_reassigned_rows()
        self.learner.end_day(day)
        self.day, self.steps, self.masked_steps = self.day + 1, [], []
        return day._replace(steps=steps, night=night)

    def _reset_reassigned_rows(self) -> None:
        if (indices := self.batch.row_to_participant) is None or self.day == len(indices):
            return
        if (row_mask := indices[self.day] != indices[self.day - 1]).any():
            for tracker in self.trackers.values():
                tracker.reset_rows(row_mask)

    def _mask_step(self, step: Step) -> Step:
        values = self.outcome_buffer.mask_delayed_outcomes(step.values)
        return step if values is step.values else step._replace(values=values)

    def _with_reward(self, values: Values, steps: Sequence[Step]) -> Values:
        """Add aliases and, if `values` has the outcome, reward = outcome - the costs of `steps`."""
        variables = self.variables
        if variables.outcome in values:
            reward = values[variables.outcome or ""]
            for step in steps if variables.costs else ():
                cost = variables.compute_cost(step.values)
                reward = reward - compute_treatment_indicator(step.action) * cost
            values = {**values, NET_REWARD: reward}
        return variables.with_aliases(values)

    def _with_daily_reward(self, step: Step, night: Values) -> Step:
        names = night.keys() & {self.variables.outcome, NET_REWARD, REWARD_DELAY}
        values = {**step.values, **{name: night[name] for name in names if name}}
        return step._replace(values=self.variables.with_aliases(values))


def simulate_days(
    environment: Environment,
    algorithm: Algorithm,
    batch: Batch,
    labels: Sequence[str | int],
    generate_overrides: CounterfactualGenerator | None = None,
) -> Iterator[Day]:
    """Run `algorithm` in `environment`, and yield each completed day.

    `labels`, with the seed first, key the random streams. The environment's noise does not depend
    on the algorithm, so algorithms that are run with equal labels have common random numbers.
    """
    return run_agent(environment, Agent(algorithm, batch, labels), generate_overrides)


def run_agent(
    environment: Environment,
    agent: Agent,
    generate_overrides: CounterfactualGenerator | None = None,
) -> Iterator[Day]:
    """Run a new `agent` in `environment`, and yield each completed day."""
    # Stream labels are hashed into the keys, so respelling one changes the draws.
    episode = environment.start(agent.batch, agent.stream.child("world"))
    for day in range(1, agent.batch.days + 1):
        for slot in range(1, agent.batch.slots + 1):
            observation = episode.observe(day, slot)
            situation = agent.observe(observation)
            overrides = generate_overrides(situation) if generate_overrides else ()
            step = agent.decide(observation, situation, overrides)
            agent.record(step, episode.respond(situation, step.action))
        yield agent.end_day(episode.end_day(day))

"""An environment for a finite periodic MDP, to compare a learner with the exact optimum."""

from dataclasses import dataclass

import numpy as np

from jitaikit.causal.mdp import PeriodicMDP
from jitaikit.core.contracts import Batch, Episode, Observation, Situation, Values
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError
from jitaikit.utils.arrays import Array


@dataclass(frozen=True)
class PeriodicWorld:
    """An environment that simulates a finite periodic Markov decision process (MDP).

    Before each decision it gives the state's index as `state`, and as the 0/1 indicators `state0`,
    `state1` and so on. After each action it gives `reward`: the expected reward plus normal noise.
    At night it gives `R`: the sum of the day's rewards, each multiplied by the discounts of the
    earlier slots. Participants are always available.

    Parameters
    ----------
    mdp : PeriodicMDP
        The process, which must have two actions at every slot.
    reward_sd : float, default 0.0
        Standard deviation of the noise in each reward.

    Raises
    ------
    InputError
        If a slot of `mdp` does not have exactly two actions.
    """

    mdp: PeriodicMDP
    reward_sd: float = 0.0

    def __post_init__(self) -> None:
        action_counts = [rewards.shape[1] for rewards in self.mdp.rewards]
        if any(count != 2 for count in action_counts):
            raise InputError(
                "`mdp` must have two actions, 0 and 1, at every slot; "
                f"its slots have {action_counts} actions."
            )

    def start(self, batch: Batch, stream: Stream) -> Episode:
        """Start an episode, with each initial state sampled from `mdp.start`.

        Parameters
        ----------
        batch : Batch
            The participants and runs to simulate.
        stream : Stream
            Source of the state transitions and the reward noise.

        Returns
        -------
        Episode
            An object with ``observe(day, slot)``, ``respond(situation, action)`` and
            ``end_day(day)``.

        Raises
        ------
        InputError
            If `batch.slots` differs from `mdp.slots`.
        """
        if batch.slots != self.mdp.slots:
            raise InputError(f"This MDP has {self.mdp.slots} slots a day, not {batch.slots}.")
        return _Episode(self, batch, stream)


class _Episode:
    def __init__(self, environment: PeriodicWorld, batch: Batch, stream: Stream) -> None:
        self.mdp, self.reward_sd = environment.mdp, environment.reward_sd
        self.state_stream, self.reward_stream = stream.child("moves"), stream.child("rewards")
        self.present = np.ones((len(batch.participants), 1), bool)
        self.state = _sample_state(self.mdp.start, self.state_stream.draw_uniform(0))
        self.rewards: list[Array] = []

    def observe(self, day: int, slot: int) -> Observation:
        states = range(len(self.mdp.rewards[slot - 1]))
        indicators = {f"state{state}": (self.state == state).astype(float) for state in states}
        values = {"state": self.state.astype(float), **indicators}
        return Observation(values, self.present, self.present)

    def respond(self, situation: Situation, action: Array) -> Values:
        day, slot = situation.day, situation.slot
        state_action = self.state, action.astype(int)
        noise = self.reward_sd * self.reward_stream.normals(1, day, slot)[0]
        self.rewards.append(self.mdp.rewards[slot - 1][state_action] + noise)
        self.state = _sample_state(
            self.mdp.transitions[slot - 1][state_action], self.state_stream.draw_uniform(day, slot)
        )
        return {"reward": self.rewards[-1]}

    def end_day(self, day: int) -> Values:
        weights = np.cumprod([1, *self.mdp.discounts[:-1]])
        rewards, self.rewards = self.rewards, []
        return {"R": np.tensordot(weights, rewards, axes=1)}


def _sample_state(probabilities: Array, uniform: Array) -> Array:
    """Sample indices of the last axis of `probabilities` by inverse CDF, shaped as `uniform`."""
    return (uniform[..., None] > probabilities.cumsum(axis=-1)[..., :-1]).sum(axis=-1)

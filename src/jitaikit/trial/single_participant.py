"""A step-by-step interface to any algorithm, for one participant."""

import datetime
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jitaikit.core.contracts import Batch, Observation, Values
from jitaikit.core.loop import Agent
from jitaikit.core.model.variables import NET_REWARD, Phase
from jitaikit.core.schedule import REWARD_DELAY
from jitaikit.errors import InputError
from jitaikit.io.cells import CellParser, as_text, parse_cell
from jitaikit.io.formats.sheets import normalise_column_name
from jitaikit.study.algorithm import is_study_source, resolve_algorithm
from jitaikit.study.study import StudySource, read_study
from jitaikit.utils import limits

_Event = Callable[[Agent], object]


class Choice(NamedTuple):
    """The result of `Person.decide`.

    Attributes
    ----------
    action : int
        Index of the sampled arm; 0 is the reference.
    probability : float or list of float
        Probability of treatment if available. With more than two arms, a list with one entry per
        arm, the reference first.
    advantage : float or list of float
        Forecast advantage of treatment, in the same form as `probability`. It is NaN if an input
        was missing, in which case the fallback probability was used.
    """

    action: int
    probability: float | list[float]
    advantage: float | list[float]


class Person:
    """One participant's learner, driven step by step.

    At each slot call `observe`, `decide` and `record`, and after the last slot call `end_day`.
    Values are keyword arguments named after the log's columns, in the log's units, with None for a
    missing value. A call that raises an error changes nothing, so it can be repeated.

    Parameters
    ----------
    algorithm : str, Path, dict, class or object
        Any algorithm that a command accepts, or the result of `jitaikit.algorithm`. A catalogue
        name requires `study`, and a custom class requires `study` or `slots`.
    study : str, Path or dict, optional
        Study file, preset name or settings, which supply the variables and the update schedule.
    slots : int, optional
        Number of decisions per day. With a study, it must equal the study's. Without one, the
        outcome is named `outcome`.
    days : int, optional
        Maximum number of days. Defaults to the longest trial that jitaikit supports.
    participant : str, default "1"
        Participant id, which determines the random draws together with `seed`.
    seed : int, default 0
        Seed of the actions and of the algorithm's own random draws.
    start : datetime.date, optional
        Date of the first day. Required if the study updates on a weekday or changes its settings
        on a date.

    Raises
    ------
    InputError
        If the algorithm is pooled, waits for other participants or does not suit the study, if
        `slots` or `days` is invalid, or if `start` is required but missing.
    """

    def __init__(
        self,
        algorithm: Any,
        *,
        study: StudySource | None = None,
        slots: int | None = None,
        days: int | None = None,
        participant: str = "1",
        seed: int = 0,
        start: datetime.date | None = None,
    ) -> None:
        if study is None and slots and not is_study_source(algorithm):
            study = {"slots": slots, "outcome": {"column": "outcome"}}
        self._algorithm = resolved = resolve_algorithm(
            algorithm, None if study is None else read_study(study)
        )
        if resolved.pooled or resolved.schedule.wait_for_participants > 1:
            raise InputError(
                "This algorithm learns from all participants, but a Person has only one, so it "
                "would not be the algorithm that you compared. Set pooled = false, and remove "
                "`wait_for_participants` from [updates]."
            )
        if slots not in (None, resolved.study.slots):
            raise InputError(f"This algorithm has {resolved.study.slots} slots a day, not {slots}.")
        if resolved.schedule.weekday and start is None:
            raise InputError("Updates on a weekday need the person's first date, as `start`.")
        days = limits.MAX_DAYS if days is None else days
        limits.check_count("The number of days", days, limits.MAX_DAYS)
        self._batch = Batch(
            (str(participant),),
            range(1),
            days,
            resolved.study.slots,
            first_weekday=start.weekday() if start else None,
            start_dates=(start,) if start else (),
        )
        self._seed, self._next_call = seed, "observe"
        # The event history, from which the learner is rebuilt after a failure.
        self._events: list[_Event] = []
        self._agent = Agent(resolved, self._batch, [seed])
        self._day_start_index, self._has_update_failed = 0, False

    def observe(self, *, available: bool = True, **values: Any) -> None:
        """Supply the values that are observed before this slot's decision.

        Until `decide` is called, another call replaces them.

        Parameters
        ----------
        available : bool, default True
            Whether the participant may be treated at this slot.
        **values
            The features, by log column. Morning variables carry over from the day's first slot.
            Derived features and lags are computed; give a lag only for a day before the first.

        Raises
        ------
        InputError
            If the call is out of order, all `days` are over, or a required value is omitted or
            invalid.
        """
        if self._has_update_failed:
            self._rebuild_agent(self._events[: self._day_start_index])
            self._next_call, self._has_update_failed = "observe", False
        self._check_call_order("decide" if self._next_call == "decide" else "observe")
        if self._agent.day > self._batch.days:
            raise InputError(f"All {self._batch.days} days are over; start with a larger `days`.")
        if available not in (True, False):
            raise InputError(f"`available` must be True or False, not {available!r}.")
        first_slot = self._agent.steps[0].values if self._agent.steps else {}
        morning_names = self._agent.variables.get_names_in_phases(Phase.MORNING)
        morning_values = {name: first_slot[name] for name in morning_names if name in first_slot}
        state = self._parse_values(values, morning_values, Phase.MORNING, Phase.BEFORE)
        self._observation = Observation(
            state, np.full((1, 1), bool(available)), np.ones((1, 1), bool)
        )
        self._next_call = "decide"

    def decide(self) -> Choice:
        """Sample this slot's action.

        Returns
        -------
        Choice
            The `action`, its `probability` and the forecast `advantage`. If the participant is
            unavailable, the action is 0 whatever the probability.

        Raises
        ------
        InputError
            If the call does not follow `observe`.
        """
        self._check_call_order("decide")
        situation = self._agent.observe(self._observation)
        self._step = step = self._agent.decide(self._observation, situation)
        self._next_call = "record"
        probability, advantage = step.probability[..., 0, 0], step.decision.advantage[..., 0, 0]
        return Choice(int(step.action.item()), probability.tolist(), advantage.tolist())

    def record(self, *, action: int | None = None, **outcomes: Any) -> None:
        """Supply the values that are observed after this slot's decision.

        Parameters
        ----------
        action : int, optional
            Index of the arm that was taken, if it differs from the sampled one.
        **outcomes
            The outcome and any mediators, by log column.

        Raises
        ------
        InputError
            If the call does not follow `decide`, `action` is not an arm index or treats an
            unavailable participant, or a required value is omitted or invalid.
        """
        self._check_call_order("record")
        step = self._step
        if action is not None:
            if action not in range(arm_count := self._agent.batch.arms):
                valid = "0 or 1" if arm_count == 2 else f"an arm index from 0 to {arm_count - 1}"
                raise InputError(f"`action` must be {valid}, not {action!r}.")
            if action and not step.available.item():
                raise InputError(
                    f"The person was unavailable, so `action` must be 0, not {action!r}."
                )
            step = step._replace(action=np.full((1, 1), float(action)))
        response = self._parse_values(outcomes, {}, Phase.AFTER)
        observation = self._observation._replace(action=step.action, probability=step.probability)
        self._apply_event(lambda agent: agent.feed_step(observation, response, step.decision))
        self._next_call = "end_day" if len(self._agent.steps) == self._batch.slots else "observe"

    def end_day(self, **night: Any) -> None:
        """Supply the values that are observed at night, and let the algorithm learn from the day.

        If the update fails, either call this again or repeat the day from its first `observe`.

        Parameters
        ----------
        **night
            The night variables, such as a daily outcome, by log column.

        Raises
        ------
        InputError
            If the call does not follow the last slot's `record`, or a required value is omitted
            or invalid.
        """
        self._check_call_order("end_day")
        values = self._parse_values(night, {}, Phase.NIGHT)
        self._has_update_failed = True  # Remains set if the update raises.
        self._apply_event(partial(Agent.end_day, night=values))
        self._has_update_failed = False
        self._next_call, self._day_start_index = "observe", len(self._events)

    def _apply_event(self, event: _Event) -> None:
        """Apply `event` to the agent, rolling back to the event history if it fails."""
        try:
            event(self._agent)
        except BaseException:
            self._rebuild_agent(self._events)
            raise
        self._events.append(event)

    def _rebuild_agent(self, events: list[_Event]) -> None:
        self._agent, self._events = Agent(self._algorithm, self._batch, [self._seed]), events
        for event in events:
            event(self._agent)

    def _find_required_names(self, phases: tuple[Phase, ...]) -> set[str]:
        """Find the non-derived variables that the learner or the study's features depend on."""
        variables = self._agent.variables
        supplied = {} if Phase.BEFORE in phases else self._observation.values
        names = [
            *getattr(self._agent.learner, "required_variables", ()),
            *self._algorithm.study.features,
        ]
        if variables.costs:
            names.append(NET_REWARD)
        required = set()
        for name in filter(None, names):
            required.add(variables.resolve(name))
            if name not in supplied:
                required |= variables.find_dependencies(name)
        return required - variables.derivations.keys()

    def _check_call_order(self, call: str) -> None:
        if call != self._next_call:
            raise InputError(f"`{call}` was called out of order; `{self._next_call}` comes next.")

    def _parse_values(self, cells: dict[str, Any], defaults: Values, *phases: Phase) -> Values:
        """Convert cells to arrays of shape (1, 1) by variable, and check that none is omitted."""
        variables, values = self._agent.variables, dict(defaults)
        columns = self._algorithm.study.columns
        parser = CellParser(columns.missing)
        for key, cell in cells.items():
            cell = None if parser.is_missing_code(as_text(cell)) else cell
            transforms = {
                name: transform
                for name, variable in variables.by_name.items()
                if (transform := variable.column_transform)
                and normalise_column_name(transform.column) == normalise_column_name(key)
            }
            name = REWARD_DELAY if key == columns.reward_arrives else variables.resolve(key)
            if name == NET_REWARD and not variables.costs:
                name = variables.outcome or name
            variable = variables.by_name.get(name)
            transform = variable.column_transform if variable else None
            if transform and transform.transform_settings and not transforms:
                raise InputError(
                    f"Give {key} as {transform.column}, as logged: the study transforms it."
                )
            parsed = {target: parse_cell(key, cell, transforms[target]) for target in transforms}
            values |= parsed or {name: parse_cell(key, cell)}
        required = self._find_required_names(phases)
        for name in variables.get_names_in_phases(*phases):
            if name in required and name not in values:
                column = getattr(variables[name].column_transform, "column", name)
                raise InputError(f"The algorithm needs {column}. If it is unknown, give None.")
        return values

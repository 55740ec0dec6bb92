"""Settings of a custom algorithm. Naming one in a study file never causes its code to be loaded."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from pydantic import Field, PrivateAttr

from jitaikit.algorithms.base import AlgorithmSettings, Design
from jitaikit.algorithms.custom.guard import ERROR_SUBJECT, GuardedLearner
from jitaikit.algorithms.custom.per_run import PerRunAlgorithm
from jitaikit.algorithms.custom.user_errors import wrap_user_errors
from jitaikit.core.contracts import Algorithm, Batch
from jitaikit.core.model.variables import REWARD
from jitaikit.core.schedule import Schedule
from jitaikit.core.streams import Stream
from jitaikit.errors import InputError


def get_code_name(reference: str) -> str:
    """Return `reference` without its `module:` or `file.py:` prefix."""
    return reference.rpartition(":")[2]


def is_code_reference(name: str) -> bool:
    """Return whether `name` has the form `module:name` or `file.py:name`."""
    return ":" in name and get_code_name(name).isidentifier()


class CustomAlgorithm(AlgorithmSettings):
    """A user-defined algorithm, which can be started only after `with_code`."""

    # Keyword arguments of the algorithm's constructor.
    settings: dict[str, Any] = Field(default_factory=dict)
    _code: Any = PrivateAttr(None)
    _algorithm: Algorithm | None = PrivateAttr(None)

    def with_code(self, code: Any) -> Self:
        """Attach `code`: an `Algorithm` instance or subclass, or a `SingleRunLearner` class."""
        result = self.model_copy()
        result._code = code
        if inspect.isclass(code) and issubclass(code, Algorithm):
            with wrap_user_errors(ERROR_SUBJECT, " in its constructor"):
                code = code(**self.settings)
        elif isinstance(code, Algorithm):
            if self.settings:
                raise InputError(
                    f"{self.name} is an instance, so the settings {list(self.settings)} cannot be "
                    "applied. To set or tune it, give its class."
                )
        elif callable(code):
            is_pooled, arm_count = getattr(code, "pooled", False), getattr(code, "arms", 2)
            code = PerRunAlgorithm(partial(code, **self.settings), is_pooled, arm_count)
        else:
            raise InputError(
                "`algorithm` must be a jitaikit.Algorithm, or a class with `decide(state)` and "
                f"`update(rows)`; got an object of type {type(code).__name__}. Give the class, not "
                "an instance: each run needs a separate instance."
            )
        result._algorithm = code
        return result

    def with_settings(self, changes: Mapping[str, Any]) -> Self:
        """Update the constructor's arguments, and rebuild the algorithm if its code is attached."""
        result = self.model_copy(update={"settings": {**self.settings, **changes}})
        return result if self._code is None else result.with_code(self._code)

    @property
    def algorithm(self) -> Algorithm:
        if self._algorithm is None:
            raise InputError(f"Code is run only when you name it: pass --algorithm {self.name}.")
        return self._algorithm

    def configure(self, algorithm: Algorithm) -> None:
        # `start` checks the arm count, and rejects code that has not been loaded.
        algorithm.arms = None
        if (custom := self._algorithm) is None:
            return
        algorithm.pooled, algorithm.follows_schedule = bool(custom.pooled), custom.follows_schedule
        algorithm.reads_earlier_slots = not isinstance(custom, PerRunAlgorithm)
        if custom.schedule and algorithm.schedule == Schedule():
            algorithm.schedule = custom.schedule

    def start(self, design: Design, batch: Batch, stream: Stream) -> GuardedLearner:
        algorithm, arm_count = self.algorithm, len(design.variables.arms)
        if algorithm.arms not in (None, arm_count):
            raise InputError(
                f"The study has {arm_count} arms, and your algorithm takes {algorithm.arms}. If it "
                "gives a probability and an advantage for each, set its attribute "
                f"arms = {arm_count}."
            )
        has_different_schedule = design.schedule not in (Schedule(), algorithm.schedule)
        if has_different_schedule and not algorithm.follows_schedule:
            raise InputError(
                "The study has [updates]. A batched algorithm must then learn from `day.arrived` "
                "and set `follows_schedule = True`, or implement that schedule itself and declare "
                f"it with `schedule = jitaikit.{design.schedule!r}`."
            )
        has_logged_updates = batch.policy_nights is not None or batch.learned_from is not None
        if has_logged_updates and not algorithm.follows_schedule:
            raise InputError(
                "The study has a `policy` or `learned_from` column. A batched algorithm must then "
                "learn from `day.arrived`, change its policy only if `day.updates`, and set "
                "`follows_schedule = True`."
            )
        if design.variables.costs and REWARD in design.variables.by_name:
            raise InputError(
                "The study has costs, so the name `reward` is reserved for the outcome less its "
                "costs. Rename the graph's variable `reward`."
            )
        return GuardedLearner(algorithm, design.variables, replace(batch, arms=arm_count), stream)

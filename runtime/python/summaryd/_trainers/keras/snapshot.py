"""Keeps the values that variables had before a step, where a step changes them in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import keras

from summaryd._trainers.keras import variables
from summaryd._watch.backend import FINDING, STOPPING, NotSeen, Snapshot
from summaryd._watch.watch import Watch

# By default, the values from before each step are kept for a replay if they are no larger.
KEPT_BYTES = 1 << 30
NOT_KEPT = (
    "the model is too large to keep its old weights by default. With ops=True, or with "
    'on_nonfinite="skip" or "raise", the op is named'
)


class Variables(Snapshot):
    """`step.old` has each variable with its old value, by the variable's id."""

    def __init__(self, watch: Watch, trained: variables.Trained, replays: bool) -> None:
        self._watch, self._trained, self._replays = watch, trained, replays
        self._chosen: tuple[list[Any], Callable[[], list[Any]]] | None = None
        trained.on_death.append(self._forget)

    def reader_of(self, chosen: list[Any]) -> Callable[[], list[Any]]:
        """Returns a function that gives a copy of the variables' values at each call."""
        raise NotImplementedError

    def assign(self, variable: Any, value: Any) -> None:
        variable.assign(value)

    def model_variables(self) -> list[Any]:
        return self._trained.model_variables()

    def _forget(self) -> None:
        self._chosen = None
        if not self._trained.models:
            self._watch.step.old = None

    def _choose(self) -> list[Any]:
        own, slots = self.model_variables(), self._trained.optimizer_variables()
        if self._watch.options.stops_damage:
            return variables.unique(own + slots)
        if self._replays and (self._watch.options.ops or variables.size_of(own) <= KEPT_BYTES):
            return variables.unique(own + [x for x in slots if not x.shape])
        return []

    def keep(self, step: Any, has_new_variables: bool = False) -> None:
        """Keeps the values that the step has not kept yet."""
        if step.old is None or has_new_variables:
            part = STOPPING if self._watch.options.stops_damage else FINDING
            self._watch.guard.run(part, self._keep, step, has_new_variables)

    def _keep(self, step: Any, has_new_variables: bool) -> None:
        known = self._chosen
        if known is None or has_new_variables:
            chosen = self._choose()
            if known is None or list(map(id, chosen)) != list(map(id, known[0])):
                known = self._chosen = chosen, self.reader_of(chosen) if chosen else list
        chosen, read = known
        if values := read():
            kept = dict(zip(map(id, chosen), zip(chosen, values, strict=True), strict=True))
            step.old = kept | step.old if step.old else kept

    def put_back(self, step: Any, spared: Iterable[Any] = ()) -> bool:
        left = self._trained.moving_on() | set(map(id, spared))
        for key, (variable, value) in (step.old or {}).items():
            if key not in left:
                self.assign(variable, value)
        return bool(step.old)

    def for_replay(self, step: Any) -> list[tuple[Any, Any]]:
        """The variables that a replay must start with other values, and those values.

        Optimizer state that was not kept has 0 for each bad value. An op that divides by 0 or
        overflows does so with that too.
        """
        if not step.updates:
            return []
        if not step.old:
            raise NotSeen(NOT_KEPT)
        slots = filter(variables.is_float, self._trained.optimizer_variables())
        cleaned = [(x, keras.ops.nan_to_num(x, 0, 0, 0)) for x in slots if id(x) not in step.old]
        return [*cleaned, *step.old.values()]

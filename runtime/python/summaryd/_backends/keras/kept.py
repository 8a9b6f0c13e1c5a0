"""Keeps the values that variables had before a step, where a step changes them in place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from summaryd._backends.keras.watch import (
    KEPT_BYTES,
    NOT_KEPT,
    KerasWatch,
    is_float,
    layers_of,
    size_of,
)
from summaryd._watch.replays import Unavailable

# Takes variables, and returns a function that gives a copy of their values at each call.
Reader = Callable[[list[Any]], Callable[[], list[Any]]]


def _unique(variables: Iterable[Any]) -> list[Any]:
    return list({id(x): x for x in variables}.values())


class Kept:
    def __init__(self, watch: KerasWatch, reader: Reader, guards_optimizer: bool) -> None:
        """With `guards_optimizer`, bad gradients never reach the optimizer's state."""
        self._watch, self._reader, self._guards_optimizer = watch, reader, guards_optimizer
        self._variables: list[Any] = []
        self._values: list[Any] = []
        self.choose()

    def _find(self) -> tuple[list[Any], list[Any]]:
        """The variables of the models with their metrics, and those of the optimizers."""
        models = [x for model in self._watch.models for x in (model, *layers_of(model))]
        own = [
            x for one in models for x in (*one.variables, *getattr(one, "metrics_variables", ()))
        ]
        return _unique(own), _unique(x for one in self._watch.optimizers for x in one.variables)

    def choose(self) -> None:
        """Call it again when there are new variables."""
        watch, (own, slots) = self._watch, self._find()
        fits = size_of(own + slots) <= KEPT_BYTES
        if not watch.guards or (self._guards_optimizer and not fits):
            slots = [x for x in slots if not x.shape]
        if not watch.guards and not (
            watch.options.replay and (watch.options.ops or size_of(own) <= KEPT_BYTES)
        ):
            own = slots = []
        self._chosen = own + slots
        self._read = self._reader(self._chosen) if self._chosen else list

    def take(self) -> None:
        self.drop()
        if values := self._read():
            self._variables, self._values = self._chosen, values

    def drop(self) -> None:
        self._variables, self._values = [], []

    @property
    def is_taken(self) -> bool:
        return bool(self._variables)

    def put_back(self, only_buffers: bool = False) -> None:
        """Seeds move on, so that the next step draws other numbers."""
        slots = {id(x) for x in self._find()[1]}
        for variable, value in zip(self._variables, self._values, strict=True):
            is_buffer = not variable.trainable and id(variable) not in slots
            is_exempt = variable.name in ("seed_generator_state", "learning_rate")
            if not is_exempt and (is_buffer or not only_buffers):
                variable.assign(value)

    @contextlib.contextmanager
    def rewound(self, others: Iterable[Any] = (), needs_old: bool = True) -> Iterator[None]:
        """Whatever the block does to the variables, and to `others`, is undone.

        Optimizer state that was not kept has 0 for each bad value. An op that divides by 0 or
        overflows does so with that too.
        """
        if needs_old and not self._variables:
            raise Unavailable(NOT_KEPT)
        own, slots = self._find()
        everything = _unique([*own, *slots, *others])
        now = self._reader(everything)()
        try:
            for slot in filter(is_float, slots if needs_old else ()):
                slot.assign(keras.ops.nan_to_num(slot, 0, 0, 0))
            for variable, value in (
                zip(self._variables, self._values, strict=True) if needs_old else ()
            ):
                variable.assign(value)
            yield
        finally:
            for variable, value in zip(everything, now, strict=True):
                variable.assign(value)

"""Checks what goes into a Keras model, each layer's output, and the gradient that each gives."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from summaryd._backends.keras import calls
from summaryd._backends.tensorflow import graphs, internals, readback
from summaryd._backends.tensorflow.checks import Checker
from summaryd._watch import activations as _activations
from summaryd._watch.checks import Check, Phase, Subject

# These layers only rearrange or mask a value and its gradient, so they need no checks.
_IDLE = (keras.layers.ReLU, keras.layers.Flatten, keras.layers.Reshape, keras.layers.Identity)


class _Thread(threading.local):
    def __init__(self) -> None:
        # By id: each checked tensor, which is kept so that its id stays its own, and its check.
        self.seen: dict[int, tuple[Any, Check | None]] = {}
        self.is_on = False


class Layers(calls.Listener):
    def __init__(
        self,
        roots: Sequence[Any],
        checker: Checker,
        in_fit: bool,
        on_training: Callable[[], object],
    ) -> None:
        super().__init__(roots)
        self._checker, self._in_fit, self._on_training = checker, in_fit, on_training
        self._local = _Thread()
        self.calls = 0

    def forget(self) -> None:
        self._local.seen = {}

    def check(self, name: str, subject: Subject, phase: Phase, x: Any, **more: Any) -> Check | None:
        """Checks a tensor, unless it has been checked already."""
        seen = self._local.seen
        if id(x) not in seen and graphs.is_float(x):
            seen[id(x)] = x, self._checker.check(name, subject, phase, x, **more)
        return seen.get(id(x), (x, None))[1]

    def around(self, name: str, layer: Any, call: calls.Call, args: Any, kwargs: Any) -> Any:
        is_outermost = len(self.running) == 1
        if is_outermost:
            trains = internals.is_recording() or kwargs.get("training") is True
            self._local.is_on = readback.traced_step() is not None if self._in_fit else trains
        if not self._local.is_on or graphs.is_scratch():
            return call(args, kwargs)
        self.calls += 1
        if not is_outermost:
            return self._watched(name, self.running[-2][0], layer, call, args, kwargs)
        self._on_training()
        try:
            with self._checker.together(), graphs.as_root():
                names = [*inspect.signature(layer.call).parameters, *[""] * len(args)]
                for path, x in _activations.leaves(
                    {**dict(zip(names, args, strict=False)), **kwargs}, ""
                ):
                    self.check(path or "inputs", Subject.INPUT, Phase.INPUT, x)
                output = self._watched(name, name, layer, call, args, kwargs)
                return self._stand_ins(output, "loss") if id(layer) in self._prefixes else output
        finally:
            if not self._in_fit:
                self.forget()

    def _watched(
        self, name: str, parent: str, layer: Any, call: calls.Call, args: Any, kwargs: Any
    ) -> Any:
        inputs = keras.tree.flatten((args, kwargs))
        given = [
            check for x in inputs if (check := self.check(parent, Subject.INNER, Phase.FORWARD, x))
        ]
        if type(layer) in _IDLE and len(given) == 1:
            output = call(args, kwargs)
            self._local.seen.setdefault(id(output), (output, given[0]))
            return output
        output = call(*self._stand_ins((args, kwargs), name))
        for x in keras.tree.flatten(output):
            self.check(name, Subject.OUTPUT, Phase.FORWARD, x, given=given)
        return output

    def _stand_ins(self, value: Any, user: str) -> Any:
        """Gives each layer its own identity of a tensor, so that their gradients stay apart."""
        made: dict[int, Any] = {}

        def replace(x: Any) -> Any:
            if not isinstance(x, tf.Tensor):
                return x
            if id(x) not in made:
                made[id(x)] = graphs.on_gradient(
                    x, lambda g: self._checker.check(user, Subject.FLOW, Phase.BACKWARD, g)
                )
                if id(x) in self._local.seen:
                    self._local.seen[id(made[id(x)])] = made[id(x)], self._local.seen[id(x)][1]
            return made[id(x)]

        return _map(replace, value)


def _map(function: Any, value: Any) -> Any:
    """A container with nothing to replace stays itself, since a layer may fill it."""
    if type(value) not in (tuple, list, dict):
        return function(value)
    items = list(value.values() if isinstance(value, dict) else value)
    mapped = [_map(function, item) for item in items]
    if all(new is old for new, old in zip(mapped, items, strict=True)):
        return value
    return dict(zip(value, mapped, strict=True)) if isinstance(value, dict) else type(value)(mapped)

"""Checks what goes into a Keras model, each layer's output, and the gradient that each gives."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from summaryd._backends.tensorflow import graphs, internals, readback
from summaryd._backends.tensorflow.checker import TensorChecker
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._trainers.keras import calls
from summaryd._trainers.keras.internals import Variable
from summaryd._watch import nested
from summaryd._watch.backend import FLOWS, LAYERS, Finder
from summaryd._watch.checks import Check, Phase, Subject

# These layers only rearrange or mask a value and its gradient, so they need no checks.
_IDLE = (keras.layers.ReLU, keras.layers.Flatten, keras.layers.Reshape, keras.layers.Identity)
_TENSORS = (tf.Tensor, tf.RaggedTensor, tf.SparseTensor, tf.Variable, Variable)


class _Thread(threading.local):
    def __init__(self) -> None:
        # By id: each checked tensor, which is kept so that its id stays its own, and its check.
        self.seen: dict[int, tuple[Any, Check | None]] = {}
        self.is_on = False


class Layers(calls.Listener, Finder):
    """The finder that names a layer, and no op. Its checks are made under any finder."""

    def __init__(self, roots: Sequence[Any], checker: TensorChecker, in_fit: bool) -> None:
        super().__init__(roots)
        self._checker, self.guard, self._in_fit = checker, checker.guard, in_fit
        self._thread = _Thread()
        # Runs before each layer that is called in a training step.
        self.on_training: Callable[[calls.Call], object] = lambda call: None
        self.has_run = False

    def forget(self) -> None:
        self._thread.seen = {}

    def _check(self, name: str, subject: Subject, x: Any, **more: Any) -> Check | None:
        """Checks a tensor, unless it has been checked already."""
        seen = self._thread.seen
        if id(x) not in seen and graphs.is_float(x):
            phase = Phase.INPUT if subject is Subject.INPUT else Phase.FORWARD
            seen[id(x)] = x, self._checker.check(name, subject, phase, x, **more)
        return seen.get(id(x), (x, None))[1]

    @guarded(LAYERS)
    def check_batch(self, named: Sequence[tuple[str, Any]]) -> None:
        for name, x in named:
            is_array = hasattr(x, "__array__") and not tf.is_tensor(x)
            is_numpy_float = is_array and getattr(getattr(x, "dtype", None), "kind", "") == "f"
            x = tf.convert_to_tensor(x) if is_numpy_float else x
            self._check(name, Subject.INPUT, x, is_data=True)

    @guarded(EVERYTHING)
    def before(self, call: calls.Call) -> None:
        if call.outer is None:
            trains = internals.is_recording() or call.kwargs.get("training") is True
            self._thread.is_on = readback.traced_step() is not None if self._in_fit else trains
        if self._thread.is_on and not graphs.is_scratch():
            self.has_run = True
            self.on_training(call)
            self._check_inputs(call)

    @guarded(LAYERS)
    def _check_inputs(self, call: calls.Call) -> None:
        """Leaves the inputs' checks in `call.note`."""
        if call.outer is None:
            if not self._in_fit:
                call.exits.callback(self.forget)
            call.exits.enter_context(self._checker.together())
            call.exits.enter_context(graphs.as_root())
            names = [*inspect.signature(call.layer.call).parameters, *[""] * len(call.args)]
            named = {**dict(zip(names, call.args, strict=False)), **call.kwargs}
            for path, x in nested.leaves(named, "", object):
                self._check(path or "inputs", Subject.INPUT, x)
        parent, inputs = (call.outer or call).name, nested.find((call.args, call.kwargs), _TENSORS)
        call.note = [check for x in inputs if (check := self._check(parent, Subject.INNER, x))]
        if not _is_idle(call):
            call.args, call.kwargs = self._stand_ins((call.args, call.kwargs), call.name)

    @guarded(LAYERS)
    def after(self, call: calls.Call) -> None:
        if call.note is None:
            return
        if _is_idle(call):
            self._thread.seen.setdefault(id(call.output), (call.output, call.note[0]))
        else:
            for x in nested.find(call.output, _TENSORS):
                self._check(call.name, Subject.OUTPUT, x, given=call.note)
        if call.outer is None and id(call.layer) in self.root_ids:
            call.output = self._stand_ins(call.output, "loss")

    def _stand_ins(self, value: Any, user: str) -> Any:
        """Gives each layer its own identity of a tensor, so that their gradients stay apart."""
        tensors = nested.find(value, tf.Tensor)
        # Keras copies lists and dicts itself. Any other container must stay the caller's own.
        if len(tensors) != sum(isinstance(x, tf.Tensor) for x in keras.tree.flatten(value)):
            return value
        own, seen, made = weakref.ref(self), self._thread.seen, {}

        def check_gradient(gradient: Any) -> None:  # TensorFlow keeps a traced hook for ever.
            if (layers := own()) is not None:
                layers._check_gradient(user, gradient)

        for key, x in {id(x): x for x in tensors}.items():
            stand_in = made[key] = graphs.on_gradient(x, check_gradient)
            if key in seen:
                seen[id(stand_in)] = stand_in, seen[key][1]
        return nested.replace(lambda x: made[id(x)], value, tf.Tensor)

    @guarded(FLOWS)
    def _check_gradient(self, user: str, gradient: Any) -> None:
        if self._checker.watch.is_open:
            self._checker.check(user, Subject.FLOW, Phase.BACKWARD, gradient)


def _is_idle(call: calls.Call) -> bool:
    return type(call.layer) in _IDLE and len(call.note) == 1

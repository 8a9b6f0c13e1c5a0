"""`summaryd.capture` for Keras."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from summaryd._trainers.keras import calls, functions, variables
from summaryd._watch import activations as _activations
from summaryd._watch import nested


class _Capture(calls.Listener):
    def __init__(self, model: Any, names: str | Sequence[str] | None, types: Any) -> None:
        super().__init__([model])
        self.activations = _activations.Activations()
        self._filter = _activations.Filter(names, types, keras.Layer)
        named = [
            x for x in calls.named_layers(model) if not isinstance(x[1], keras.layers.InputLayer)
        ]
        self._root = model if named else None
        # A model that is not built may yet make its layers.
        if model.built and not any(self._wants(*entry) for entry in named or [(model.name, model)]):
            self._filter.refuse([name for name, _ in named], "layer")

    def _wants(self, name: str, layer: Any) -> bool:
        return layer is not self._root and self._filter.wants(name, layer)

    def after(self, call: calls.Call) -> None:
        if self._wants(call.name, call.layer) and not any(
            map(functions.is_traced, nested.find(call.output, object))
        ):
            self.activations._add(call.name, nested.replace(_copy, call.output, object))


def _copy(value: Any) -> Any:
    return variables.numpy_of(value) if keras.ops.is_tensor(value) else value


@contextlib.contextmanager
def capture_layers(
    model: Any, names: str | Sequence[str] | None, types: Any
) -> Iterator[_activations.Activations]:
    listener = _Capture(model, names, types)
    with functions.eagerly(), listener:
        yield listener.activations

"""`summaryd.capture` for Keras."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from summaryd._backends.keras import calls, functions
from summaryd._watch import activations as _activations


class _Capture(calls.Listener):
    def __init__(self, model: Any, names: str | Sequence[str] | None, types: Any) -> None:
        super().__init__([model])
        self.activations = _activations.Activations()
        self._matches = _activations.matcher(names)
        self._kinds = (
            keras.Layer if types is None else types if isinstance(types, type) else tuple(types)
        )
        named = [
            x for x in calls.named_layers(model) if not isinstance(x[1], keras.layers.InputLayer)
        ]
        self._root = model if named else None
        # A model that is not built may yet make its layers.
        if model.built and not any(self._wants(*entry) for entry in named or [(model.name, model)]):
            some = ", ".join(name for name, _ in named[:5])
            raise ValueError(
                f"no layer matches those names and types; the model's begin with {some}"
            )

    def _wants(self, name: str, layer: Any) -> bool:
        return (
            layer is not self._root and bool(self._matches(name)) and isinstance(layer, self._kinds)
        )

    def around(self, name: str, layer: Any, call: calls.Call, args: Any, kwargs: Any) -> Any:
        output = call(args, kwargs)
        if self._wants(name, layer) and not any(
            map(functions.is_traced, keras.tree.flatten(output))
        ):
            self.activations._add(name, keras.tree.map_structure(_copy, output))
        return output


def _copy(value: Any) -> Any:
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value


@contextlib.contextmanager
def capture_layers(
    model: Any, names: str | Sequence[str] | None, types: Any
) -> Iterator[_activations.Activations]:
    listener = _Capture(model, names, types)
    with functions.eagerly(), listener:
        yield listener.activations

"""Tells listeners of each layer's call.

It patches the Layer class, not the instances. So layers that are made later are seen too, and
saving a model is not disturbed.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from summaryd._backends.keras import internals

Call = Callable[[tuple[Any, ...], dict[str, Any]], Any]
_listeners: list[Listener] = []
_original: Any = None


class Listener:
    """Is told of each call of `roots` and of the layers that they call, named by their paths."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._prefixes = {id(root): f"{root.name}/" if len(roots) > 1 else "" for root in roots}
        self._inner = {
            id(layer): name
            for root in roots
            for name, layer in named_layers(root, self._prefixes[id(root)])
        }
        self._thread = threading.local()

    @property
    def running(self) -> list[tuple[str, str]]:
        """The names of this thread's running layers, each with the prefix for its own."""
        return self._thread.__dict__.setdefault("running", [])  # type: ignore[no-any-return]

    def around(self, name: str, layer: Any, call: Call, args: Any, kwargs: Any) -> Any:
        return call(args, kwargs)

    def __enter__(self) -> None:
        global _original
        if _original is None:
            _original = keras.Layer.__call__
            keras.Layer.__call__ = functools.wraps(_original)(_call)
        _listeners.append(self)

    def __exit__(self, *exc_info: object) -> None:
        global _original
        _listeners.remove(self)
        if not _listeners and keras.Layer.__call__ is _call:
            keras.Layer.__call__, _original = _original, None

    def _hear(self, layer: Any, call: Call, args: Any, kwargs: Any) -> Any:
        running = self.running
        if running:
            name = running[-1][1] + layer.name
        elif id(layer) in self._prefixes or id(layer) in self._inner:
            name = self._inner.get(id(layer), layer.name)
        else:
            return call(args, kwargs)
        running.append((name, f"{name}/" if running else self._prefixes.get(id(layer), f"{name}/")))
        try:
            return self.around(name, layer, call, args, kwargs)
        finally:
            running.pop()


def _call(layer: Any, *args: Any, **kwargs: Any) -> Any:
    def call(args: Any, kwargs: Any, original: Any = _original) -> Any:
        return original(layer, *args, **kwargs)

    outer: Call = call
    if not any(map(keras.backend.is_keras_tensor, keras.tree.flatten((args, kwargs)))):
        for listener in _listeners:
            outer = functools.partial(listener._hear, layer, outer)
    return outer(args, kwargs)


_call.autograph_info__ = None  # type: ignore[attr-defined]


def named_layers(
    layer: Any, prefix: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yields each layer below `layer` once, with its path."""
    seen = set() if seen is None else seen
    for child in layer.layers if isinstance(layer, keras.Model) else internals.sublayers(layer):
        if id(child) not in seen:
            seen.add(id(child))
            yield prefix + child.name, child
            yield from named_layers(child, f"{prefix}{child.name}/", seen)


def named_weights(layer: Any, prefix: str = "") -> list[tuple[str, Any]]:
    names = {id(weight): prefix + weight.name for weight in layer.weights}
    for path, child in named_layers(layer, prefix):  # The innermost layer names a weight.
        names.update({id(weight): f"{path}/{weight.name}" for weight in child.weights})
    return [(names[id(weight)], weight) for weight in layer.weights]

"""Tells listeners of each layer's call.

It patches the Layer class, not the instances. So layers that are made later are seen too, and
saving a model is not disturbed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from summaryd._process import patches
from summaryd._trainers.keras import internals
from summaryd._watch import nested


@dataclasses.dataclass
class Call:
    """One call of a layer. A listener may replace the arguments and the output."""

    layer: Any
    name: str  # The layer's path.
    prefix: str  # For the paths of the layers that it calls.
    outer: Call | None  # The call that made this one.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    exits: contextlib.ExitStack  # Closes when the call ends, even by an exception.
    output: Any = None
    note: Any = None  # For the listener's own use.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: dict[Listener, Call] = {}  # The innermost call that each is following.


_thread = _Thread()
_listeners: dict[int, tuple[Listener, ...]] = {}  # By the id of a layer that they know.


class Listener:
    """Is told of each call of `roots`, of their layers, and of the layers that those call.

    It holds the layers weakly, and costs other models' layers nothing.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        # By id: each layer, its name, and the prefix for the names of the layers that it calls.
        self._known: dict[int, tuple[weakref.ref[Any], str, str]] = {}
        prefixes = [f"{root.name}/" if len(roots) > 1 else "" for root in roots]
        for root, prefix in zip(roots, prefixes, strict=True):
            for name, layer in named_layers(root, prefix):
                self._known[id(layer)] = weakref.ref(layer), name, f"{name}/"
        for root, prefix in zip(roots, prefixes, strict=True):
            self._known[id(root)] = weakref.ref(root), root.name, prefix
        self.root_ids = set(map(id, roots))

    def before(self, call: Call) -> None:
        pass

    def after(self, call: Call) -> None:
        """Is not called if the layer raises."""

    def running_layer(self) -> str | None:
        """The name of the innermost layer that is running on this thread."""
        call = _thread.running.get(self)
        return None if call is None else call.name

    def __enter__(self) -> None:
        _patched.__enter__()
        for key in self._known:
            _listeners[key] = (*_listeners.get(key, ()), self)

    def __exit__(self, *exc_info: object) -> None:
        for key in self._known:
            if others := tuple(x for x in _listeners.pop(key) if x is not self):
                _listeners[key] = others
        _patched.__exit__()

    def _begin(self, layer: Any, args: Any, kwargs: Any, exits: Any) -> Call | None:
        running = _thread.running
        if (outer := running.get(self)) is not None:
            name = outer.prefix + layer.name
            prefix = f"{name}/"
            exits.callback(running.__setitem__, self, outer)
        else:
            known, name, prefix = self._known[id(layer)]
            if known() is not layer:  # The layer has the id of one that is gone.
                return None
            exits.callback(running.pop, self, None)
        call = running[self] = Call(layer, name, prefix, outer, args, kwargs, exits)
        return call


def _call(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    listeners = dict.fromkeys((*_thread.running, *_listeners.get(id(layer), ())))
    if not listeners or nested.find((args, kwargs), keras.KerasTensor):
        return original(layer, *args, **kwargs)
    with contextlib.ExitStack() as exits:
        calls = []
        for listener in listeners:
            if (call := listener._begin(layer, args, kwargs, exits)) is not None:
                listener.before(call)
                args, kwargs = call.args, call.kwargs
                calls.append((listener, call))
        output = original(layer, *args, **kwargs)
        for listener, call in reversed(calls):
            call.output = output
            listener.after(call)
            output = call.output
        return output


_patched = patches.Shared(lambda: [patches.wrap(keras.Layer, "__call__", _call)])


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

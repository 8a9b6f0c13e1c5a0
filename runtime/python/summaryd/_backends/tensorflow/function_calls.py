"""Notes the calls of the tf.functions that train, so that a loop's step can be replayed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from summaryd._watch.replays import Unavailable

_FUNCTION = type(tf.function(lambda: None))
_ORIGINAL = _FUNCTION.__call__
_MAX_CALLS = 256
_listeners: list[FunctionCalls] = []


class FunctionCall(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    def variables(self) -> list[Any]:
        """Those that a second call may change."""
        traced = self.function.get_concrete_function(*self.args, **self.kwargs)
        graph = traced.graph.as_graph_def()
        nodes = [*graph.node, *(x for inner in graph.library.function for x in inner.node_def)]
        if any("IteratorGetNext" in node.op for node in nodes):
            raise Unavailable(
                "the tf.function takes its batch from an iterator, so the batch is gone. Pass the "
                "batch as an argument, or use ops=True"
            )
        given = tf.nest.flatten((self.args, self.kwargs))
        return [*traced.variables, *(x for x in given if isinstance(x, tf.Variable))]


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if tf.config.functions_run_eagerly() or not tf.executing_eagerly():
        return _ORIGINAL(function, *args, **kwargs)
    for listener in _listeners:
        listener.is_tracing_training = False
        if function in listener.training:
            listener.before()
    result = _ORIGINAL(function, *args, **kwargs)
    for listener in _listeners:
        if listener.is_tracing_training:
            listener.training.add(function)
        if function in listener.training and len(listener.calls) < _MAX_CALLS:
            listener.calls.append(FunctionCall(function, args, kwargs, result))
    return result


_call.autograph_info__ = None  # type: ignore[attr-defined]


class FunctionCalls:
    def __init__(self, before: Callable[[], object]) -> None:
        self.before = before
        self.calls: list[FunctionCall] = []
        self.training: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_tracing_training = False  # The watch sets it.

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        _FUNCTION.__call__ = _call
        _listeners.append(self)
        try:
            yield
        finally:
            _listeners.remove(self)
            if not _listeners and _FUNCTION.__call__ is _call:
                _FUNCTION.__call__ = _ORIGINAL

"""Stands in front of every tf.function: to run it as Python, or to tell a listener of its calls."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import tensorflow as tf

from summaryd._process import patches


class Listener(Protocol):
    def before_call(self) -> object: ...
    def after_call(self, function: Any, args: Any, kwargs: Any, result: Any, /) -> object: ...


class _Thread(threading.local):
    function: Any = None  # The outermost tf.function that is running, or is being traced.


_thread = _Thread()
_listeners: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Listener]] = weakref.WeakKeyDictionary()
_eager_threads: collections.Counter[int] = collections.Counter()


def _call(original: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tf.executing_eagerly() or tf.config.functions_run_eagerly():
        return original(function, *args, **kwargs)
    if _eager_threads.get(threading.get_ident()):
        return function.python_function(*args, **kwargs)
    for listener in _listeners.get(function, ()):
        listener.before_call()
    outer, _thread.function = _thread.function, function
    try:
        result = original(function, *args, **kwargs)
    finally:
        _thread.function = outer
    for listener in _listeners.get(function, ()):
        listener.after_call(function, args, kwargs, result)
    return result


patched = patches.Shared(lambda: [patches.wrap(type(tf.function(lambda: None)), "__call__", _call)])


def follow_traced_function(listener: Listener) -> None:
    """Tells the listener of each call of the function that this thread is tracing."""
    if (function := _thread.function) is not None:
        # A new set, since another thread may be going through the old one.
        _listeners[function] = weakref.WeakSet([*_listeners.get(function, ()), listener])


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """On this thread alone, tf.functions run as Python, even those that were traced before."""
    thread = threading.get_ident()
    with patched:
        _eager_threads[thread] += 1
        try:
            yield
        finally:
            _eager_threads[thread] -= 1

"""Tells a callback that `fit`, `evaluate` or `predict` has raised. Keras tells it nothing."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from summaryd._process import patches
from summaryd._trainers.keras import internals


class _Thread(threading.local):
    on_error: contextlib.ExitStack | None = None  # Of the innermost call that is running.


_thread = _Thread()


def _call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = _thread.on_error
    with contextlib.ExitStack() as on_error:
        try:
            _thread.on_error = on_error
            result = original(*args, **kwargs)
        finally:
            _thread.on_error = outer
        on_error.pop_all()
        return result


@functools.cache
def listen() -> None:
    """Patches the three methods, for the life of the process.

    In `model.fit(callbacks=[Callback()])` Python has looked the method up before it makes the
    callback. So the patch goes inside Keras's decorator, where that call still meets it.
    """
    trainer = internals.trainer()
    for name in ("fit", "evaluate", "predict"):
        body = internals.body_of(getattr(trainer, name))
        if body is None:
            patches.wrap(trainer, name, _call)
        else:
            patches.wrap(body, "cell_contents", _call)


def on_error(function: Callable[[], object]) -> None:
    """Has `function` called if the innermost of those calls on this thread raises."""
    if _thread.on_error is not None:
        _thread.on_error.callback(function)

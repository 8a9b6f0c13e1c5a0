"""`summaryd run --watch` for Keras: gives `fit` a callback that only watches."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from typing import Any

import keras

from summaryd._process.errors import warn_once
from summaryd._run import settings
from summaryd._trainers.keras.callback import WatchCallback, require_floors
from summaryd._watch.options import Options
from summaryd._writer import port

_OPTIONS = ("ops", "on_nonfinite", "evidence_mb", "replay", "log_every")
_LOST = "Keras's fit is no longer watched"
_guard = port.guard_for()
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def with_callback(
    fit: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], undo: contextlib.ExitStack
) -> Arguments:
    """Returns the arguments for `fit`. `undo` takes the callback out of a list of the job's."""
    changed = _guard.run(_LOST, _add_callback, fit, model, args, kwargs, undo)
    return changed or (args, kwargs)


def _add_callback(
    fit: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], undo: contextlib.ExitStack
) -> Arguments | None:
    try:
        call = inspect.signature(fit).bind(model, *args, **kwargs)
    except TypeError:  # `fit` will raise its own.
        return None
    given = call.arguments.get("callbacks")
    is_list = isinstance(given, keras.callbacks.CallbackList)
    others = given.callbacks if is_list else keras.tree.flatten(given) if given else []  # type: ignore[union-attr]
    settings.note_found()
    if any(isinstance(callback, WatchCallback) for callback in others):
        return None
    try:
        require_floors()
    except RuntimeError as error:
        warn_once(f"--watch cannot watch this script: {error}")
        return None
    for name in settings.OPTIONS.keys() - _OPTIONS:
        warn_once(f"--{name.replace('_', '-')} is for PyTorch, and has no effect on Keras's fit")
    callback = _Callback(
        Options(by_flags=True, **{k: v for k, v in settings.OPTIONS.items() if k in _OPTIONS})
    )
    if is_list:
        callback.set_model(model)
        others.append(callback)
        undo.callback(others.remove, callback)
        return None
    call.arguments["callbacks"] = [*others, callback]
    return call.args[1:], call.kwargs


class _Callback(WatchCallback):
    def on_train_begin(self, logs: Any = None) -> None:
        if _guard.run(_LOST, self._choose_writer):
            super().on_train_begin(logs)

    def _choose_writer(self) -> bool:
        """This is the last callback, so a TensorBoard callback has made its writer by now."""
        writer = settings.writer()
        self._options = dataclasses.replace(self._options, writer=writer)
        settings.announce(f"the Keras model {self.model.name}", str(writer.log_dir))
        return True

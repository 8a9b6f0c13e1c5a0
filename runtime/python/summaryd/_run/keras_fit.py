"""`summaryd run --watch` for Keras: gives `fit` a callback that only watches."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import keras

from summaryd._process.errors import warn_once
from summaryd._run import settings
from summaryd._trainers.keras.callback import WatchCallback, require_floors
from summaryd._watch.options import Options

_OPTIONS = ("ops", "on_nonfinite", "evidence_mb", "replay")


def with_callback(fit: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = inspect.signature(fit).bind(model, *args, **kwargs)
    given = call.arguments.get("callbacks")
    is_list = isinstance(given, keras.callbacks.CallbackList)
    others = given.callbacks if is_list else keras.tree.flatten(given) if given else []  # type: ignore[union-attr]
    settings.note_found()
    if any(isinstance(callback, WatchCallback) for callback in others):
        return fit(model, *args, **kwargs)
    try:
        require_floors()
    except RuntimeError as error:
        warn_once(f"--watch cannot watch this script: {error}")
        return fit(model, *args, **kwargs)
    for name in settings.OPTIONS.keys() - _OPTIONS:
        warn_once(f"--{name.replace('_', '-')} is for PyTorch, and has no effect on Keras's fit")
    callback = _Callback(Options(**{k: v for k, v in settings.OPTIONS.items() if k in _OPTIONS}))
    if is_list:
        callback.set_model(model)
        others.append(callback)
    else:
        call.arguments["callbacks"] = [*others, callback]
    try:
        return fit(*call.args, **call.kwargs)
    finally:
        if is_list:
            others.remove(callback)


class _Callback(WatchCallback):
    def on_train_begin(self, logs: Any = None) -> None:
        """It is the last callback, so a TensorBoard callback has made its writer by now."""
        writer = settings.writer()
        self._options = dataclasses.replace(self._options, writer=writer)
        super().on_train_begin(logs)
        settings.announce(f"the Keras model {self.model.name}", str(writer.log_dir))

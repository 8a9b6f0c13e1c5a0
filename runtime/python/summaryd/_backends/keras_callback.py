"""The part of the Keras callback that watches, on whichever backend Keras has."""

from __future__ import annotations

from typing import Any

import keras

from summaryd._backends.floors import require
from summaryd._backends.keras.watch import KerasWatch
from summaryd._watch.engine import Options


def require_floors() -> None:
    require("keras")
    if keras.backend.backend() == "jax":
        require("jax")


def _open_watch(model: Any, options: Options) -> KerasWatch:
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from summaryd._backends.tensorflow.fit import FitWatch

        return FitWatch(model, options)
    if backend == "jax":
        from summaryd._backends.keras.on_jax import JaxFitWatch

        return JaxFitWatch(model, options)
    from summaryd._backends.keras.on_torch import TorchFitWatch

    return TorchFitWatch(model, options)


class WatchCallback(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self._watch: KerasWatch | None = None
        self._is_fitting = False
        self._reader: Any = None

    def _finish(self) -> None:
        """At the end of `fit`, and of an `evaluate` or a `predict` outside one."""
        if self._watch is not None:
            self._watch.close()
        self._watch, self._is_fitting = None, False

    def on_train_begin(self, logs: Any = None) -> None:
        self._watch, self._is_fitting = _open_watch(self.model, self._options), True

    def on_train_end(self, logs: Any = None) -> None:
        self._finish()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        try:
            if self._watch is not None:
                self._watch.after_batch()
        except BaseException:
            # On JAX, `fit` holds the weights apart, and Keras 3.4 does not put them back.
            if hasattr(self.model, "jax_state_sync"):
                self.model.jax_state_sync()
            raise

    def on_test_begin(self, logs: Any = None) -> None:
        if self._watch is None or not self._watch.is_open:
            self._watch, self._is_fitting = _open_watch(self.model, self._options), False
        self._watch.has_bad_evaluation = False
        self.on_predict_begin()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self.on_predict_batch_end(batch)

    def on_test_end(self, logs: Any = None) -> None:
        self.on_predict_end()

    def on_predict_begin(self, logs: Any = None) -> None:
        if keras.backend.backend() == "tensorflow" and self._reader is None:
            from summaryd._backends.tensorflow.readback import TapReader

            self._reader = TapReader()

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._reader is not None:
            self._reader.read()

    def on_predict_end(self, logs: Any = None) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader = None
        if not (self._is_fitting and self._watch and self._watch.is_open):
            self._finish()

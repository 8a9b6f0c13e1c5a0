"""The part of the Keras callback that watches. `summaryd run --watch` uses it too."""

from __future__ import annotations

from typing import Any

import keras

from summaryd._backends.floors import require
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._trainers.keras import endings
from summaryd._trainers.keras.fit import Fit
from summaryd._watch.options import Options
from summaryd._writer import port

_TAPS = "taps under XLA are no longer read at each batch of an evaluation or a prediction"


def require_floors() -> None:
    require("keras")
    if keras.backend.backend() == "jax":
        require("jax")


def _class_of_fit() -> type[Fit]:
    backend = keras.backend.backend()
    if backend == "tensorflow":
        from summaryd._trainers.keras.on_tensorflow.fit import TensorFlowFit

        return TensorFlowFit
    if backend == "jax":
        from summaryd._trainers.keras.on_jax import JaxFit

        return JaxFit
    from summaryd._trainers.keras.on_torch import TorchFit

    return TorchFit


class WatchCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Opens a watch for each `fit`, and for each `evaluate` outside one."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options
        self._fit: Fit | None = None
        self._reader: Any = None
        self.guard = port.guard_for(port.key_of(options.writer))
        self._listen()

    @guarded(EVERYTHING)
    def _listen(self) -> None:
        endings.listen()

    @guarded(EVERYTHING)
    def _open(self, trains: bool) -> None:
        self._close()
        self._fit = _class_of_fit()(self.model, self._options, trains)

    def _close(self) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.watch.close()

    def _finish(self) -> None:
        """At the end of `fit`, and of an `evaluate` or a `predict` outside one, however it ends."""
        self._stop_reading_taps()
        self._close()

    @property
    def _is_fitting(self) -> bool:
        return self._fit is not None and self._fit.trains and self._fit.watch.is_open

    def on_train_begin(self, logs: Any = None) -> None:
        endings.on_error(self._finish)
        self._open(trains=True)

    def on_train_end(self, logs: Any = None) -> None:
        self._finish()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._fit is not None and self._is_fitting and self._fit.is_cut_out:
            self._open(trains=True)
        if batch == 0 and self._fit is not None and self._fit.guard.is_on(EVERYTHING):
            self._fit.trained.read_learning_rates()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (fit := self._fit) is None:
            return
        try:
            fit.after_batch()
        except BaseException:
            # On JAX, `fit` holds the weights apart, and Keras 3.4 does not put them back.
            if hasattr(fit.model, "jax_state_sync"):
                fit.model.jax_state_sync()
            raise

    def on_test_begin(self, logs: Any = None) -> None:
        self.on_predict_begin()
        if self._fit is not None and self._is_fitting:
            self._fit.has_bad_evaluation = False
        else:
            self._open(trains=False)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._read_taps()

    def on_test_end(self, logs: Any = None) -> None:
        self.on_predict_end()

    def on_predict_begin(self, logs: Any = None) -> None:
        endings.on_error(self.on_predict_end)
        self._read_taps()

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self._read_taps()

    def on_predict_end(self, logs: Any = None) -> None:
        if self._is_fitting:
            self._stop_reading_taps()
        else:
            self._finish()

    @guarded(_TAPS)
    def _read_taps(self) -> None:
        if self._reader is not None:
            self._reader.read()
        elif keras.backend.backend() == "tensorflow":
            from summaryd._backends.tensorflow.readback import TapReader

            self._reader = TapReader()

    def _stop_reading_taps(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            self.guard.attempt(_TAPS, reader.close)

"""What the watches of every backend share."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from summaryd import _activations
from summaryd._errors import NonFiniteError, Stopped
from summaryd._keras import calls
from summaryd._places import Phase, Subject
from summaryd._steps import Judge, Probe, Step
from summaryd._watch import Options

# A larger weight that is not trained is a frozen model's, and is read only at the start.
_SMALL = 1 << 16
State = tuple[str, Subject, Phase, Any]


def optimizers_of(model: Any) -> list[Any]:
    """A model with a training step of its own may have several. The first counts the steps."""
    own = [v for k, v in vars(model).items() if isinstance(v, keras.Optimizer) and k != "optimizer"]
    return own + [model.optimizer] * (model.optimizer is not None and model.optimizer not in own)


def layers_of(model: Any) -> list[Any]:
    """Itself, or the Keras layers that a tf.Module holds."""
    if isinstance(model, keras.Layer):
        return [model]
    return [x for x in keras.tree.flatten(list(vars(model).values())) if isinstance(x, keras.Layer)]


def named_batch(data: Any) -> list[tuple[str, Any]]:
    parts = (
        keras.utils.unpack_x_y_sample_weight(data)
        if not isinstance(data, (list, tuple)) or len(data) <= 3
        else [data]
    )
    return list(
        _activations.leaves(dict(zip(("x", "y", "sample_weight"), parts, strict=False)), "")
    )


def is_float(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", ""))


class BaseWatch:
    def __init__(self, models: Sequence[Any], optimizers: Sequence[Any], options: Options) -> None:
        self.next_step = 0
        self.models, self.optimizers, self.options = models, optimizers, options
        self.writer: Any = options.open_writer()
        self.judge = Judge(self.writer, options.evidence_bytes)
        self.current = Step()
        self.began = time.time()
        self.scaler = next(
            (
                one
                for one in optimizers
                if hasattr(one, "inner_optimizer") and hasattr(one, "initial_scale")
            ),
            None,
        )
        self.undo = contextlib.ExitStack()
        self.failure: NonFiniteError | None = None
        self._pid = os.getpid()
        for name, subject, phase, variable in self.state(frozen=True):
            self.check(name, subject, phase, keras.ops.convert_to_numpy(variable))
        self.judge.note_start(self.current)
        if self.scaler is not None:
            self.writer._watch_scaler(True)
            self.undo.callback(self.writer._watch_scaler, False)
        self.writer._watches.append(self)
        self.writer._open_watch()
        self.undo.callback(self.writer._close_watch)

    def weights(self) -> Iterator[tuple[str, Any]]:
        for model in self.models:
            prefix = f"{model.name}/" if len(self.models) > 1 else ""
            if isinstance(model, keras.Layer):
                yield from calls.named_weights(model, prefix)
                continue
            for layer in layers_of(model):  # The module does not know their weights.
                yield from calls.named_weights(layer, f"{prefix}{layer.name}/")
            for variable in model.variables:
                yield prefix + variable.name.removesuffix(":0"), variable

    def state(self, frozen: bool = False) -> list[State]:
        """What a step leaves behind, in the order in which it is written."""
        weights = [(name, weight) for name, weight in self.weights() if is_float(weight)]
        buffers = [
            (n, w) for n, w in weights if not w.trainable and (frozen or np.prod(w.shape) <= _SMALL)
        ]
        inner = [getattr(one, "inner_optimizer", one) for one in self.optimizers]
        slots = [v for one in inner for v in one.variables if is_float(v)]
        return [
            *((name, Subject.BUFFER, Phase.FORWARD, weight) for name, weight in buffers),
            *((slot.name, Subject.STATE, Phase.UPDATE, slot) for slot in slots),
            *((name, Subject.WEIGHT, Phase.UPDATE, w) for name, w in weights if w.trainable),
        ]

    def check(self, name: str, subject: Subject, phase: Phase, array: Any, **more: Any) -> Probe:
        probe = self.judge.probe(name, subject, phase, array, time=time.time(), **more)
        self.current.check(probe, array)
        return probe

    def finish(self, step: Step, number: int, began: float, scale: float | None) -> None:
        cause = self.judge.judge(step, number, began, time.time(), scale)
        self.next_step = number + 1
        if cause and self.options.on_nonfinite == "raise":
            self.writer.flush(10)
            raise NonFiniteError(cause)

    def take(self) -> Step:
        step, self.current = self.current, Step()
        return step

    def close(self) -> None:
        if self not in self.writer._watches:
            return
        self.writer._watches.remove(self)
        with self.undo:
            if self._pid == os.getpid():
                self.wind_up()
                self.judge.settle(self.next_step - 1)

    def wind_up(self) -> None:
        """Reports a step that was cut short."""

    def _before_flush(self) -> None:
        """For the writer. A step's findings are out by its end."""

    def after_batch(self) -> None:
        """Raises what has to wait until `fit` has taken the step's results."""
        try:
            if self.failure is not None:
                raise self.failure
            self.writer._check_stop()
        except (NonFiniteError, Stopped):
            self.close()
            raise

    def replace_train_function(self, model: Any, function: Any) -> None:
        """`fit` calls no callback when it fails, so the watch closes itself."""

        def guarded(*args: Any) -> Any:
            try:
                return function(*args)
            except BaseException as error:
                if (
                    not isinstance(error, StopIteration)
                    and type(error).__name__ != "OutOfRangeError"
                ):
                    self.close()
                raise

        model.train_function = guarded
        self.undo.callback(setattr, model, "train_function", None)

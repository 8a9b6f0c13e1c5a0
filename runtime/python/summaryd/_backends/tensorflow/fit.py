"""The watch for Keras's `fit` on TensorFlow."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from summaryd import _native
from summaryd._backends.keras import functions
from summaryd._backends.keras.watch import named_batch, optimizers_of
from summaryd._backends.tensorflow import graphs, internals, readback
from summaryd._backends.tensorflow.watch import TensorFlowWatch
from summaryd._watch.engine import Options
from summaryd._watch.step_log import ORDERS_PER_STEP


def _untraced(step: Any) -> Any:
    """Makes a step that is a tf.function anew, because its old trace has no checks."""
    if not hasattr(step, "python_function"):
        return step
    return tf.function(step.python_function, jit_compile=internals.jit_compile_of(step))


class FitWatch(TensorFlowWatch):
    def __init__(self, model: Any, options: Options) -> None:
        super().__init__([model], optimizers_of(model), options, in_fit=True)
        self._slots = model.steps_per_execution
        self._first_order = 0  # Of the traced checks of the steps that are running.
        self._saw_loss = False
        self._counter = tf.Variable(np.int32(0), trainable=False) if self._slots > 1 else None
        self.next_step = int(self._iterations())
        self._train_step, self._compute_loss = _untraced(model.train_step), model.compute_loss
        self.undo.enter_context(functions.patched(model, "train_step", self._watched_step))
        self.undo.enter_context(functions.patched(model, "compute_loss", self._watched_loss))
        model.make_train_function(force=True)
        self._train = model.train_function
        self.replace_train_function(model, self._train_and_read)

    def _iterations(self) -> Any:
        return (
            tf.convert_to_tensor(self.optimizers[0].iterations)
            if self.optimizers
            else tf.constant(self.next_step)
        )

    def _next_order(self) -> Callable[[int], int]:
        position = next(self.positions)
        return lambda slot: self._first_order + slot * ORDERS_PER_STEP + position

    @graphs.plain
    def _watched_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss = self._compute_loss(*args, **kwargs)
        if readback.traced_step() is not None:
            self._saw_loss = True
            self.check_losses(loss, guards=True)
        return loss

    @graphs.plain
    def _watched_step(self, data: Any) -> Any:
        is_eager = tf.executing_eagerly()
        number = self._iterations()
        slot = 0 if self._counter is None or is_eager else self._counter.assign_add(1) - 1
        if is_eager:
            self.next_step, self._first_order = int(number), self.log.first_order
        self.positions, self._saw_loss, self.guarding = itertools.count(1), False, []
        extras = [number]
        with contextlib.ExitStack() as stack:
            stack.callback(self.layers.forget)
            stack.enter_context(graphs.as_root())
            stack.enter_context(
                readback.during(
                    readback.TracedStep(
                        1 if is_eager else self._slots, slot, number, self._next_order
                    )
                )
            )
            stack.enter_context(self.checker.together(extras))
            self.check_batch(named_batch(data))
            logs = self._train_step(data)
            if not self._saw_loss:  # A model's own train_step reports its loss in the logs.
                self.check_losses(
                    {name: value for name, value in logs.items() if "loss" in name}
                    if "loss" not in logs
                    else logs["loss"]
                )
            self.check_state()
            if (scale := self.scale()) is not None:
                extras.append(scale)
        if is_eager:
            if self.tracer is not None:
                self.tracer.start_step()
            self.reader.read()
            self.finish(self.checker.take_log(), None if scale is None else float(scale))
        return logs

    def _train_and_read(self, iterator: Any) -> Any:
        self._first_order = _native.next_order(self._slots * ORDERS_PER_STEP)
        with self.tracer.tracing() if self.tracer else contextlib.nullcontext():
            logs = self._train(iterator)
        if self._counter is not None:
            self._counter.assign(0, read_value=False)
        self.reader.read()
        for slot, log, extras in self.checker.read():
            number, scale = [*extras, None][:2] if extras else (self.next_step, None)
            log.first_order = self._first_order + slot * ORDERS_PER_STEP
            log.last_order = log.first_order + ORDERS_PER_STEP - 1
            self.finish(log, scale, int(number or 0))
        return logs

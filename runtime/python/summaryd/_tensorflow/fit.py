"""The watch for Keras's `fit` on TensorFlow."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from summaryd._keras import functions
from summaryd._keras.watch import named_batch, optimizers_of
from summaryd._tensorflow import graphs, mail
from summaryd._tensorflow.watch import TensorFlowWatch
from summaryd._watch import Options


def _untraced(step: Any) -> Any:
    """A step that is a tf.function would go on with a trace that has no checks."""
    if not hasattr(step, "python_function"):
        return step
    return tf.function(step.python_function, jit_compile=getattr(step, "_jit_compile", None))


class FitWatch(TensorFlowWatch):
    def __init__(self, model: Any, options: Options) -> None:
        super().__init__([model], optimizers_of(model), options, in_fit=True)
        self._slots = model.steps_per_execution
        self._span = 0.0  # The made-up duration of a step.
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

    def _time_of(self) -> Callable[[int], float]:
        order = next(self.judge.orders)
        return lambda slot: self.judge.time_of(self._start_of(slot), order)

    def _start_of(self, slot: int) -> float:
        return self.began + slot * self._span

    @graphs.plain
    def _watched_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss = self._compute_loss(*args, **kwargs)
        if mail.turn() is not None:
            self._saw_loss = True
            self.check_losses(loss, guards=True)
        return loss

    @graphs.plain
    def _watched_step(self, data: Any) -> Any:
        is_eager = tf.executing_eagerly()
        number = self._iterations()
        slot = 0 if self._counter is None or is_eager else self._counter.assign_add(1) - 1
        if is_eager:
            self.next_step, self.began = int(number), time.time()
        self.judge.orders, self._saw_loss, self.guarding = itertools.count(1), False, []
        extras = [number]
        with contextlib.ExitStack() as stack:
            stack.callback(self.layers.forget)
            stack.enter_context(graphs.as_root())
            stack.enter_context(
                mail.during(mail.Turn(1 if is_eager else self._slots, slot, number, self._time_of))
            )
            stack.enter_context(self.probes.together(extras))
            self.check_batch(named_batch(data))
            logs = self._train_step(data)
            if not self._saw_loss:  # A training step of the model's own tells of it in its logs.
                self.check_losses(
                    {name: value for name, value in logs.items() if "loss" in name}
                    if "loss" not in logs
                    else logs["loss"]
                )
            self.check_state()
            if (scale := self.scale()) is not None:
                extras.append(scale)
        self._span = self.judge.time_of(0, next(self.judge.orders))
        if is_eager:
            if self.tracer is not None:
                self.tracer.start_step()
            self.reader.read()
            step = next((step for _, step, _ in self.probes.read()), None) or self.take()
            self.finish(step, int(number), self.began, None if scale is None else float(scale))
        return logs

    def _train_and_read(self, iterator: Any) -> Any:
        self.began = time.time()
        with self.tracer.tracing() if self.tracer else contextlib.nullcontext():
            logs = self._train(iterator)
        if self._counter is not None:
            self._counter.assign(0, read_value=False)
        self.reader.read()
        for slot, step, extras in self.probes.read():
            number, scale = [*extras, None][:2] if extras else (self.next_step, None)
            self.finish(step, int(number or 0), self._start_of(slot), scale)
        return logs

"""The watch for Keras's `fit` on TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from summaryd import _native
from summaryd._backends.keras import functions
from summaryd._backends.keras.watch import losses_in, named_batch, optimizers_of
from summaryd._backends.tensorflow import graphs, internals, readback
from summaryd._backends.tensorflow.watch import TensorFlowWatch
from summaryd._watch.checks import Check
from summaryd._watch.engine import Options
from summaryd._watch.origins import Origin
from summaryd._watch.replays import Unavailable
from summaryd._watch.step_log import ORDERS_PER_STEP

_BATCH = "summaryd batch"  # The key under which a step's logs bring its batch out.
_IN_ONE_CALL = (
    "with steps_per_execution the step's batch and old weights are gone. With ops=True, or with "
    'on_nonfinite="skip" or "raise", the op is named'
)


def _untraced(step: Any) -> Any:
    """Makes a step that is a tf.function anew, because its old trace has no checks."""
    if not hasattr(step, "python_function"):
        return step
    return tf.function(step.python_function, jit_compile=internals.jit_compile_of(step))


class FitWatch(TensorFlowWatch):
    def __init__(self, model: Any, options: Options) -> None:
        super().__init__([model], optimizers_of(model), options, in_fit=True)
        self._model = model
        is_eager = options.ops or model.run_eagerly or tf.config.functions_run_eagerly()
        # How many steps run in one call of a traced function.
        self._slots = 1 if is_eager or self.guards else model.steps_per_execution
        self._first_order = 0  # Of the traced checks of the steps that are running.
        self._saw_loss = False
        self._counter = tf.Variable(np.int32(0), trainable=False) if self._slots > 1 else None
        self.next_step = int(self._iterations())
        self._train_step, self._compute_loss = _untraced(model.train_step), model.compute_loss
        self._test_step = model.test_step
        self.undo.enter_context(functions.patched(model, "train_step", self._watched_step))
        self.undo.enter_context(functions.patched(model, "compute_loss", self._watched_loss))
        self._replace("train", self._train, self._slots)
        if not self.is_distributed:
            with_batch = graphs.plain(lambda data: {**self._test_step(data), _BATCH: data})
            self.undo.enter_context(functions.patched(model, "test_step", with_batch))
            self._replace("test", self._test, 1)

    def _replace(self, kind: str, step: Callable[[Any, Any], Any], slots: int) -> None:
        """Has Python loop over an execution's steps, unless they all run in one call."""
        model, count = self._model, self._model.steps_per_execution
        with functions.set_for_a_while(model, "steps_per_execution", slots):
            function = functions.made_anew(model, kind)

        def one_by_one(iterator: Any) -> Any:
            with functions.set_for_a_while(model, "steps_per_execution", 1):
                logs = step(function, iterator)
                with contextlib.suppress(StopIteration, tf.errors.OutOfRangeError):
                    for _ in range(count - 1):
                        logs = step(function, iterator)
            return logs

        self.replace_function(
            model, kind, functools.partial(step, function) if slots == count else one_by_one
        )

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
        slot = 0 if self._counter is None else self._counter.assign_add(1) - 1
        if is_eager and not self.is_replaying:
            self.next_step = int(number)
        self.positions, self._saw_loss, self.guarding = itertools.count(1), False, []
        extras = [number]
        with contextlib.ExitStack() as stack:
            stack.callback(self.layers.forget)
            stack.enter_context(graphs.as_root())
            stack.enter_context(
                readback.during(readback.TracedStep(self._slots, slot, number, self._next_order))
            )
            stack.enter_context(self.checker.together(extras))
            self.check_batch(named_batch(data))
            logs = self._train_step(data)
            if not self._saw_loss:
                self.check_losses(logs.get("loss", {k: x for k, x in logs.items() if "loss" in k}))
            self.check_state()
            if (scale := self.scale()) is not None:
                extras.append(scale)
        return logs if self._slots > 1 or self.is_distributed else {**logs, _BATCH: data}

    def _train(self, function: Any, iterator: Any) -> Any:
        self._first_order = self.log.first_order = _native.next_order(self._slots * ORDERS_PER_STEP)
        if self._slots == 1:
            self.kept.take()
        with contextlib.ExitStack() as stack:
            if self.options.ops:
                stack.enter_context(functions.eagerly())
                stack.callback(self.stop_recording)
                self.record(at_once=True)
            logs, recorder = dict(function(iterator)), self.checker.recorder
        if self._counter is not None:
            self._counter.assign(0, read_value=False)
        self.reader.read()
        data, traced = logs.pop(_BATCH, None), self.checker.read()

        def find(cause: Check, damaged: bool) -> Origin | None:
            if self._slots > 1:
                raise Unavailable(_IN_ONE_CALL)
            return self.replay(lambda: self._watched_step(data), cause, damaged)

        for slot, log, extras in traced or [(0, self.log, [])]:
            self.next_step, scale = (
                int([*extras, self.next_step][0]),
                self.scale() if not extras else [*extras, None][1],
            )
            self.log = log
            if traced:
                log.first_order = self._first_order + slot * ORDERS_PER_STEP
                log.last_order = log.first_order + ORDERS_PER_STEP - 1
            self.keep_batch(named_batch(data))
            self.finish(
                None if scale is None else float(scale),
                recorder.find if recorder else find,
                self.kept.put_back,
                is_live=recorder is not None,
            )
        if not traced and self.steps == 1:  # The step may have made variables.
            self.kept.choose()
        return logs

    def _test(self, function: Any, iterator: Any) -> Any:
        logs = dict(function(iterator))
        data = logs.pop(_BATCH)

        def run() -> None:
            self._saw_loss = False
            with readback.during(readback.TracedStep(1, 0, self.next_step, self._next_order)):
                self.check_batch(named_batch(data))
                again = self._test_step(data)
            if not self._saw_loss:
                self.check_losses(losses_in(again))

        self.finish_evaluation(logs, data, functools.partial(self.replay, run, needs_old=False))
        return logs

"""The watch for Keras's `fit` on TensorFlow."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from summaryd import _native
from summaryd._backends.tensorflow import graphs, internals, readback
from summaryd._process import patches
from summaryd._process.errors import Refused
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._trainers.keras import functions
from summaryd._trainers.keras.fit import Fit, losses_in, named_batch
from summaryd._trainers.keras.on_tensorflow.backend import Checker
from summaryd._watch.backend import FINDING, Backend, NotSeen, Question
from summaryd._watch.origins import Origin
from summaryd._watch.watch import Watch

_BATCH = "summaryd batch"  # The key under which a step's logs bring its batch out.
_OTHER = "summaryd logs"  # The key for logs that are not a dict.
_IN_ONE_CALL = (
    "with steps_per_execution the step's batch and old weights are gone. With ops=True, or with "
    'on_nonfinite="skip" or "raise", the op is named'
)


def _untraced(step: Any) -> Any:
    """Makes a step that is a tf.function anew, because its old trace has no checks."""
    if not hasattr(step, "python_function"):
        return step
    return tf.function(step.python_function, jit_compile=internals.jit_compile_of(step))


class _Execution:
    """One call of the train function. Traced taps hold this object, and so not the model."""

    first_order = 0

    def order(self) -> int:
        return self.first_order


class TensorFlowFit(Fit):
    def hook(self, watch: Watch) -> Backend:
        model, options = self.model, watch.options
        if self.trains and options.stops_damage and not self.optimizers:
            raise Refused(f"on_nonfinite={options.on_nonfinite!r} needs a Keras optimizer")
        checker = self._checker = Checker(watch, self.trained, in_fit=True)
        is_eager = options.ops or model.run_eagerly or tf.config.functions_run_eagerly()
        # How many steps run in one call of a traced function.
        self._slots = 1 if is_eager or options.stops_damage else model.steps_per_execution
        self._counter = tf.Variable(np.int32(0), trainable=False) if self._slots > 1 else None
        self._execution = _Execution()
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # In which a step was traced.
        self._losses_seen = 0
        self._train_step, self._test_step = _untraced(model.train_step), model.test_step
        self._patch("compute_loss", self._compute_loss)
        if self.trains:
            self._patch("train_step", self._watched_train_step)
            self._replace("train", self._train, self._slots)
        if not checker.is_distributed:
            self._patch("test_step", self._watched_test_step)
            self._replace("test", self._test, 1)
        return checker.backend()

    def _patch(self, name: str, around: Callable[..., Any]) -> None:
        self.watch.undo.enter_context(patches.wrap(self.model, name, around))

    def _replace(self, kind: str, step: Callable[[Any, Any], Any], slots: int) -> None:
        """Has Python loop over an execution's steps, unless they all run in one call."""
        model, count = self.model, self.model.steps_per_execution
        with functions.set_for_a_while(model, "steps_per_execution", slots):
            function = functions.made_anew(model, kind)

        def one_by_one(iterator: Any) -> Any:
            with functions.set_for_a_while(model, "steps_per_execution", 1):
                logs = step(function, iterator)
                with contextlib.suppress(StopIteration, tf.errors.OutOfRangeError):
                    for _ in range(count - 1):
                        logs = step(function, iterator)
            return logs

        self.take_over(kind, functools.partial(step, function) if slots == count else one_by_one)

    # Inside the step, which is usually being traced.

    def _watched_train_step(self, original: Any, /, data: Any) -> Any:
        # A strategy runs each replica on a thread of its own.
        if not (self.is_stepping or self._checker.is_distributed):
            return original(data)
        logs = self._checked(self._train_step, data, trains=True)
        return logs if self._slots > 1 or self._checker.is_distributed else _with(logs, data)

    def _watched_test_step(self, original: Any, /, data: Any) -> Any:
        if not self.is_stepping:
            return original(data)
        if (graph := graphs.current()) is not None:
            self._graphs.add(graph)
        return _with(original(data), data)

    @patches.unseen
    def _checked(self, run: Callable[[Any], Any], data: Any, trains: bool) -> Any:
        extras: list[Any] = []  # The step's number, and then the loss scale.
        with contextlib.ExitStack() as exits:
            losses_seen = self._losses_seen
            self._enter_step(data, extras, exits)
            logs = run(data)
            self._leave_step(logs if losses_seen == self._losses_seen else {}, extras, trains)
        return logs

    @guarded(EVERYTHING)
    def _enter_step(self, data: Any, extras: list[Any], exits: contextlib.ExitStack) -> None:
        checker = self._checker
        if (graph := graphs.current()) is not None:
            self._graphs.add(graph)
        elif not _native.is_replaying():
            self.follow_optimizer()
        # With no optimizer the watch counts the steps itself.
        number = tf.convert_to_tensor(self.optimizers[0].iterations) if self.optimizers else None
        extras.append(-1 if number is None else number)
        slot = 0 if self._counter is None or graph is None else self._counter.assign_add(1) - 1
        positions, first_order = itertools.count(1), self._execution.order
        traced = readback.TracedStep(self._slots, slot, number, positions, first_order)
        exits.callback(checker.layers.forget)
        exits.callback(checker.step.losses.clear)
        exits.enter_context(graphs.as_root())
        exits.enter_context(readback.during(traced))
        exits.enter_context(checker.together(extras))
        checker.layers.check_batch(named_batch(data))

    def _compute_loss(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if readback.traced_step() is not None:
            self._check_loss(loss)
        return loss

    @guarded(EVERYTHING)
    def _check_loss(self, loss: Any) -> None:
        self._losses_seen += 1
        self._checker.check_losses(self._checker.step, loss)

    @guarded(EVERYTHING)
    def _leave_step(self, logs: Any, extras: list[Any], trains: bool) -> None:
        checker, losses = self._checker, losses_in(logs)
        losses = {name.removeprefix("loss."): loss for name, loss in losses.items()}
        checker.check_losses(checker.step, losses.get("loss", losses))
        if trains:
            checker.check_variables()
            if (scale := checker.scale()) is not None:
                extras.append(scale)

    # Around the step.

    @patches.unseen
    def _train(self, function: Any, iterator: Any) -> Any:
        step = self.watch.step
        self._before_train(step)
        try:
            logs, data = _apart(function(iterator))
        finally:
            if self.watch.options.ops and self.watch.is_open:
                step.stop_recording()
        self._after_train(data)
        return logs

    @guarded(EVERYTHING)
    def _before_train(self, step: Any) -> None:
        orders = self._slots * _native.ORDERS_PER_STEP
        self._execution.first_order = step.first_order = _native.next_order(orders)
        if self._slots == 1:  # The first step may have made variables.
            self._checker.snapshot.keep(step, has_new_variables=self.watch.numbers.count == 1)
        if self.watch.options.ops:
            self.guard.run(FINDING, self._checker.record, step, at_once=True)

    @guarded(EVERYTHING)
    def _after_train(self, data: Any) -> None:
        watch, checker, count = self.watch, self._checker, self.watch.numbers.count
        if not watch.is_open:  # A signal handler or another thread has closed the writer.
            return
        if self._counter is not None:
            self._counter.assign(0, read_value=False)
        checker.taps.read()
        for slot, extras in checker.read():
            step = watch.step
            step.first_order = self._execution.first_order + slot * _native.ORDERS_PER_STEP
            step.last_order = step.first_order + _native.ORDERS_PER_STEP - 1
            if extras and self.optimizers:
                watch.numbers.next = int(extras[0])
            self._end(data, [*extras, None][1] if extras else checker.scale())
        if watch.numbers.count == count:  # The step was eager.
            self._end(data, checker.scale())

    def _end(self, data: Any, scale: Any) -> None:
        step = self.watch.step
        step.scale = None if scale is None else float(scale)
        step.keep_batch(named_batch(data))
        if step.recorder is None:
            step.again = functools.partial(self._run_again, self._train_step, data)
        self.end_step()

    @patches.unseen
    def _test(self, function: Any, iterator: Any) -> Any:
        logs, data = _apart(function(iterator))
        again = functools.partial(self._run_again, self._test_step, data)
        self.end_evaluation_batch(logs, data, again)
        return logs

    def _run_again(self, run: Any, data: Any, step: Any, question: Question) -> Origin | None:
        if step.updates and self._slots > 1:
            raise NotSeen(_IN_ONE_CALL)
        used = [x for graph in self._graphs for x in getattr(graph, "variables", ())]
        again = functools.partial(self._checked, run, data, step.updates)
        return self._checker.run_again(again, used, step, question)


def _with(logs: Any, data: Any) -> Any:
    return {**logs, _BATCH: data} if isinstance(logs, dict) else {_BATCH: data, _OTHER: logs}


def _apart(logs: Any) -> tuple[Any, Any]:
    """Returns the step's own logs, and its batch if the logs have brought it."""
    if not isinstance(logs, dict):
        return logs, None
    logs = dict(logs)
    data = logs.pop(_BATCH, None)
    return logs.get(_OTHER, logs), data

"""`summaryd.watch` for a GradientTape loop."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from summaryd import _native
from summaryd._backends.keras import functions
from summaryd._backends.keras.watch import layers_of
from summaryd._backends.tensorflow import graphs
from summaryd._backends.tensorflow.function_calls import FunctionCall, FunctionCalls
from summaryd._backends.tensorflow.recorder import Recorder
from summaryd._backends.tensorflow.watch import TensorFlowWatch
from summaryd._watch import activations as _activations
from summaryd._watch.checks import Check, Subject
from summaryd._watch.engine import Options
from summaryd._watch.origins import Origin
from summaryd._watch.replays import Unavailable
from summaryd._writer import arrays

T = TypeVar("T")


class LoopWatch(TensorFlowWatch):
    """What `summaryd.watch` returns for a GradientTape loop."""

    def __init__(self, models: Sequence[Any], optimizers: Sequence[Any], options: Options) -> None:
        for one in optimizers:
            if not isinstance(one, keras.Optimizer):
                raise TypeError(f"the optimizer must be one of Keras 3, not {type(one).__name__}")
        if options.scaler is not None or options.group is not None:
            raise TypeError(
                "scaler= and group= are for PyTorch. A LossScaleOptimizer needs neither"
            )
        super().__init__(models, optimizers, options, in_fit=False)
        self._traced_state: Any = None
        self._state_size = -1
        self._functions = FunctionCalls(self._keep_old_values)
        self.undo.enter_context(self._functions.listening())
        if options.ops:
            self.undo.enter_context(functions.eagerly())
            self.record(at_once=True)

    def _keep_old_values(self) -> None:
        if not self.kept.is_taken:
            self.kept.take()

    def on_training(self) -> None:
        if not tf.executing_eagerly():
            self._functions.is_tracing_training = True
        elif not self.is_replaying:
            if self.guards:
                self._keep_old_values()
            if self.options.replay and self.checker.recorder is None:
                self.record(at_once=False)

    def on_traced_update(self) -> None:
        self._functions.is_tracing_training = True
        if not self._functions.calls:
            super().on_traced_update()

    @graphs.plain
    def inputs(self, batch: T) -> T:
        named = list(_activations.leaves(batch, "batch"))
        if tf.executing_eagerly():
            self.on_training()
            self.keep_batch(named)
        with self.checker.together():
            self.check_batch(named)
        self.layers.forget()
        return batch

    @graphs.plain
    def loss(self, loss: T) -> T:
        self.check_losses(loss, guards=True)
        return loss

    @graphs.plain
    def step(self, loss: Any = None, step: Any = None) -> None:
        if not tf.executing_eagerly():
            raise TypeError(
                "call watch.step() outside the tf.function, with the loss that it returns"
            )
        if not self.is_open:
            return
        if step is not None:
            self.next_step = arrays.to_step("watch", step)
        self.check_losses(loss)
        recorder, calls, self._functions.calls = self.stop_recording(), self._functions.calls, []
        self._check_state()
        if self.steps == 0 and self.has_layers and self.layers.calls == 0:
            _native.warn(
                "the watch saw no layer run, and so checks only the loss, the weights and the "
                "optimizer's state. A tf.function that was traced before the watch has no checks, "
                "and skips no update"
            )
        if self.is_due_to_log():
            self.log.histograms["weight"] = {
                n: _native.count(n, w.numpy()) for n, w in self.weights() if w.trainable
            }
        self.guarding = []
        self.reader.read()
        self.log, scale = self.checker.take_log(), self.scale()
        if calls and not self.log.evidence.batches:
            self.keep_batch(list(_activations.leaves([*calls[-1].args, calls[-1].kwargs], "batch")))
        # The guard of the update has held, and the loop may have loaded other weights since.
        held = any(x.site.subject in (Subject.LOSS, Subject.GRADIENT) for x in self.log.bad)
        spoiled = any(x.site.subject is Subject.WEIGHT and not x.at_start for x in self.log.bad)
        try:
            self.finish(
                None if scale is None else float(scale),
                functools.partial(self._find, recorder, calls, loss),
                functools.partial(self.kept.put_back, only_buffers=held and not spoiled),
                is_live=recorder is not None and not calls,
            )
        finally:
            self.kept.drop()
            if self.options.ops:
                self.record(at_once=True)
        self.port.raise_stop()

    def _find(
        self,
        recorder: Recorder | None,
        calls: list[FunctionCall],
        loss: Any,
        cause: Check,
        damaged: bool,
    ) -> Origin | None:
        if not (calls or recorder):
            raise Unavailable("the watch saw no call of the model, nor a trace of one")
        losses = {id(x) for x in tf.nest.flatten(loss)}

        def run() -> None:
            fresh: dict[int, Any] = {}  # One function may take what another gave.
            for call in calls:
                args, kwargs = tf.nest.map_structure(
                    lambda x: fresh.get(id(x), x), (call.args, call.kwargs)
                )
                result = tf.nest.flatten(call.function(*args, **kwargs))
                fresh.update(zip(map(id, tf.nest.flatten(call.result)), result, strict=False))
            self.check_losses([x for key, x in fresh.items() if key in losses])

        others = [x for call in calls for x in call.variables()]
        origin = self.replay(run, cause, damaged, others) if calls else None
        return origin or (recorder.find(cause, damaged) if recorder else None)

    def _check_state(self) -> None:
        """Checks in traced code, so that a device sends back only three numbers for each tensor."""
        models = {id(x): x for model in self.models for x in (model, *layers_of(model))}.values()
        size = sum(len(owner.variables) for owner in (*models, *self.optimizers)) + sum(
            len(model.trainable_variables) for model in models
        )
        if size != self._state_size:
            self._traced_state, self._state_size = (
                tf.function(self.check_state, autograph=False),
                size,
            )
            self.kept.choose()
        self._traced_state()

"""`summaryd.watch` for a GradientTape loop, and what it shares with the Keras callback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from summaryd import _native
from summaryd._backends.keras import functions, internals
from summaryd._backends.keras.watch import KerasWatch, layers_of
from summaryd._backends.tensorflow import graphs, readback
from summaryd._backends.tensorflow.checks import Checker
from summaryd._backends.tensorflow.layers import Layers
from summaryd._backends.tensorflow.ops import OpTracer, can_trace
from summaryd._watch import activations as _activations
from summaryd._watch.checks import Phase, Subject
from summaryd._watch.engine import Options
from summaryd._watch.evidence import Batch
from summaryd._watch.step_log import StepLog
from summaryd._writer import arrays

T = TypeVar("T")


class TensorFlowWatch(KerasWatch):
    def __init__(
        self, models: Sequence[Any], optimizers: Sequence[Any], options: Options, in_fit: bool
    ) -> None:
        if options.on_nonfinite != "alert" and (
            tf.distribute.has_strategy()
            or any(
                hasattr(internals.step_counter(one).value, "distribute_strategy")
                for one in optimizers
            )
        ):
            raise ValueError('under tf.distribute, on_nonfinite can only be "alert"')
        super().__init__(models, optimizers, options)
        self.guarding: list[Any] = []  # The losses that the next update depends on.
        # In a user's loop, a traced function may later be compiled by XLA as part of another.
        self.checker = Checker(self, may_be_xla=not in_fit)
        roots = [layer for model in models for layer in layers_of(model)]
        ops = options.ops and can_trace()
        self.layers = Layers(roots, self.checker, gradients=not ops, in_fit=in_fit)
        self.has_layers = bool(roots)
        self.note = "" if options.ops else "ops=True names the op and your line of code."
        self.layers.listen()
        self.undo.callback(self.layers.stop_listening)
        self.reader = readback.TapReader()
        self.undo.callback(self.reader.close)
        self.tracer = OpTracer(self, self.layers) if ops else None
        for optimizer in optimizers:
            self.undo.enter_context(
                functions.patched(optimizer, "apply", self._watched_apply(optimizer))
            )

    def check_batch(self, named: Sequence[tuple[str, Any]]) -> None:
        kept = {}
        for name, x in named:
            x = (
                tf.convert_to_tensor(x)
                if hasattr(x, "__array__") and not tf.is_tensor(x) and x.dtype.kind == "f"
                else x
            )
            self.layers.check(name, Subject.INPUT, Phase.INPUT, x)
            if tf.executing_eagerly() and isinstance(x, tf.Tensor):
                kept[name] = x
        if kept:
            self.log.evidence.batches = [Batch(kept, {}, 0, 0, False, 0)]

    def unfinished_log(self) -> StepLog:
        return self.checker.take_log()

    def check_losses(self, losses: Any, guards: bool = False) -> None:
        for name, loss in _activations.leaves(losses, "loss"):
            if isinstance(loss, tf.distribute.DistributedValues):
                loss = tf.stack(loss.values)
            if loss is not None:
                x = loss if tf.is_tensor(loss) else tf.constant(arrays.to_floats(name, loss))
                self.checker.check(
                    name if isinstance(losses, dict) else "loss", Subject.LOSS, Phase.LOSS, x
                )
                if guards and self.options.on_nonfinite != "alert" and graphs.is_float(x):
                    self.guarding.append(tf.stop_gradient(x))

    def check_state(self) -> None:
        with self.checker.together():
            for name, subject, phase, variable in self.state():
                self.checker.check(
                    name, subject, phase, tf.convert_to_tensor(variable), is_last=True
                )

    def scale(self) -> Any:
        scaler = self.scaler
        return tf.convert_to_tensor(scaler.dynamic_scale) if scaler and scaler.built else None

    def _watched_apply(self, optimizer: Any) -> Any:
        apply = optimizer.apply

        def watched(grads: Any, trainable_variables: Any = None) -> Any:
            variables = list(
                internals.trained_variables(optimizer)
                if trainable_variables is None
                else trainable_variables
            )
            names = {id(weight): name for name, weight in self.weights()}
            with self.checker.together():
                for gradient, variable in reversed(list(zip(grads, variables, strict=False))):
                    self.checker.check(
                        names.get(id(variable), variable.name),
                        Subject.GRADIENT,
                        Phase.BACKWARD,
                        gradient,
                    )
            if self.tracer is not None:
                self.tracer.phase = Phase.UPDATE
            given = None if trainable_variables is None else variables
            with self.checker.after_forward():
                return update(grads, given, variables)

        def update(grads: Any, given: Any, variables: list[Any]) -> Any:
            floats = [graphs.dense(gradient) for gradient in grads if graphs.is_float(gradient)]
            losses, self.guarding = self.guarding, []
            here = None if tf.executing_eagerly() else graphs.current()
            floats += [x for x in losses if (x.graph if tf.is_symbolic_tensor(x) else None) is here]
            if self.options.on_nonfinite == "alert" or optimizer is self.scaler or not floats:
                return apply(grads, given)
            if not optimizer.built:
                with keras.name_scope(optimizer.name):
                    optimizer.build(variables)
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in floats])
            return tf.cond(
                finite, graphs.plain(lambda: apply(grads, given)), graphs.plain(lambda: None)
            )

        return graphs.plain(watched)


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
        if self.tracer is not None:
            self.undo.enter_context(self.tracer.tracing())

    @graphs.plain
    def inputs(self, batch: T) -> T:
        with self.checker.together():
            self.check_batch(list(_activations.leaves(batch, "batch")))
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
        if self.tracer is not None:
            self.tracer.start_step()
        scale = self.scale()
        self.finish(self.checker.take_log(), None if scale is None else float(scale))
        self.port.raise_stop()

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
        self._traced_state()

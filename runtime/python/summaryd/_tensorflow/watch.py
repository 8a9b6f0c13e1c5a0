"""`summaryd.watch` for a GradientTape loop, and what it shares with the Keras callback."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from summaryd import _activations, _arrays, _native, _steps
from summaryd._keras import functions
from summaryd._keras.watch import BaseWatch, layers_of
from summaryd._places import Phase, Subject
from summaryd._tensorflow import graphs, mail
from summaryd._tensorflow.layers import Layers
from summaryd._tensorflow.ops import OpTracer, can_trace
from summaryd._tensorflow.probes import Probes
from summaryd._watch import Options

T = TypeVar("T")


class TensorFlowWatch(BaseWatch):
    def __init__(
        self, models: Sequence[Any], optimizers: Sequence[Any], options: Options, in_fit: bool
    ) -> None:
        if options.on_nonfinite != "alert" and (
            tf.distribute.has_strategy()
            or any(hasattr(one._iterations.value, "distribute_strategy") for one in optimizers)
        ):
            raise ValueError('under tf.distribute, on_nonfinite can only be "alert"')
        super().__init__(models, optimizers, options)
        self.guarding: list[Any] = []  # The losses that the next update depends on.
        # A function that a loop traces for itself may later be compiled as part of another.
        self.probes = Probes(self, may_be_xla=not in_fit)
        roots = [layer for model in models for layer in layers_of(model)]
        ops = options.ops and can_trace()
        self.layers = Layers(roots, self.probes, gradients=not ops, in_fit=in_fit)
        self.has_layers = bool(roots)
        self.layers.listen()
        self.undo.callback(self.layers.stop_listening)
        self.reader = mail.Reader()
        self.undo.callback(self.reader.close)
        self.tracer = OpTracer(self, self.layers) if ops else None
        for optimizer in optimizers:
            self.undo.enter_context(
                functions.patched(optimizer, "apply", self._watched_apply(optimizer))
            )

    def check_batch(self, named: Sequence[tuple[str, Any]]) -> None:
        for name, x in named:
            x = (
                tf.convert_to_tensor(x)
                if hasattr(x, "__array__") and not tf.is_tensor(x) and x.dtype.kind == "f"
                else x
            )
            self.layers.check(name, Subject.INPUT, Phase.INPUT, x)
            if tf.executing_eagerly() and isinstance(x, tf.Tensor):
                self.current.batch[name] = x

    def check_losses(self, losses: Any, guards: bool = False) -> None:
        for name, loss in _activations.leaves(losses, "loss"):
            if isinstance(loss, tf.distribute.DistributedValues):
                loss = tf.stack(loss.values)
            if loss is not None:
                x = loss if tf.is_tensor(loss) else tf.constant(_arrays.to_floats(name, loss))
                self.probes.check(
                    name if isinstance(losses, dict) else "loss", Subject.LOSS, Phase.LOSS, x
                )
                if guards and self.options.on_nonfinite != "alert" and graphs.is_float(x):
                    self.guarding.append(tf.stop_gradient(x))

    def check_state(self) -> None:
        with self.probes.together():
            for name, subject, phase, variable in self.state():
                self.probes.check(
                    name, subject, phase, tf.convert_to_tensor(variable), is_last=True
                )

    def scale(self) -> Any:
        scaler = self.scaler
        return tf.convert_to_tensor(scaler.dynamic_scale) if scaler and scaler.built else None

    def _watched_apply(self, optimizer: Any) -> Any:
        apply = optimizer.apply

        def watched(grads: Any, trainable_variables: Any = None) -> Any:
            variables = list(
                optimizer._trainable_variables
                if trainable_variables is None
                else trainable_variables
            )
            names = {id(weight): name for name, weight in self.weights()}
            with self.probes.together():
                for gradient, variable in reversed(list(zip(grads, variables, strict=False))):
                    self.probes.check(
                        names.get(id(variable), variable.name),
                        Subject.GRADIENT,
                        Phase.BACKWARD,
                        gradient,
                    )
            if self.tracer is not None:
                self.tracer.phase = Phase.UPDATE
            given = None if trainable_variables is None else variables
            with self.probes.after_forward():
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


class Watch(TensorFlowWatch):
    """What `watch` returns. Use it from the thread that trains.

    Attributes:
        next_step: The number of the step that is under way. Set it when you resume a run.
    """

    def __init__(self, models: Sequence[Any], optimizers: Sequence[Any], options: Options) -> None:
        super().__init__(models, optimizers, options, in_fit=False)
        self._steps = 0
        self._traced_state: Any = None
        self._state_size = -1
        if self.tracer is not None:
            self.undo.enter_context(self.tracer.tracing())

    @graphs.plain
    def inputs(self, batch: T) -> T:
        """Checks data that does not pass through the model, such as targets, and returns it."""
        with self.probes.together():
            self.check_batch(list(_activations.leaves(batch, "batch")))
        self.layers.forget()
        return batch

    @graphs.plain
    def loss(self, loss: T) -> T:
        """Checks a loss before its backward pass, and returns it. For each micro-batch."""
        self.check_losses(loss, guards=True)
        return loss

    @graphs.plain
    def step(self, loss: Any = None, step: Any = None) -> None:
        """Ends a training step. Call it outside any `tf.function`.

        Args:
            loss: A tensor or a number, or a list or dict of them.
            step: Default: one more than the last, from 0.
        """
        if not tf.executing_eagerly():
            raise TypeError(
                "call watch.step() outside the tf.function, with the loss that it returns"
            )
        if self not in self.writer._watches:
            return
        if step is not None:
            self.next_step = _arrays.to_step("watch", step)
        self.check_losses(loss)
        self._check_state()
        if self._steps == 0 and self.has_layers and self.layers.calls == 0:
            _native.warn(
                "the watch saw no layer run, and so checks only the loss, the weights and the "
                "optimizer's state. A tf.function that was traced before the watch has no checks, "
                "and skips no update"
            )
        if self.options.log_every and self._steps % self.options.log_every == 0:
            counted = {n: _native.count(n, w.numpy()) for n, w in self.weights() if w.trainable}
            _steps.log_distributions(self.writer, "weight", counted, self.next_step)
        self._steps, self.guarding = self._steps + 1, []
        self._finish()
        self.writer._check_stop()

    def _check_state(self) -> None:
        """Traced, so that a device sends back three numbers for each and no more."""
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

    def _finish(self) -> None:
        self.reader.read()
        steps, scale = self.probes.read(), self.scale()
        began, self.began = self.began, time.time()
        if self.tracer is not None:
            self.tracer.start_step()
        self.finish(
            steps[0][1] if steps else self.take(),
            self.next_step,
            began,
            None if scale is None else float(scale),
        )

    def wind_up(self) -> None:
        step = next((step for _, step, _ in self.probes.read()), None) or self.take()
        if step.bad:
            self.judge.judge(
                step, self.next_step, self.began, time.time(), None if self.scaler is None else 1
            )

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def start(model: Any, optimizers: list[Any], options: Options) -> Watch:
    for optimizer in optimizers:
        if not isinstance(optimizer, keras.Optimizer):
            raise TypeError(f"the optimizer must be one of Keras 3, not {type(optimizer).__name__}")
    if options.scaler is not None or options.group is not None:
        raise TypeError("scaler= and group= are for PyTorch. A LossScaleOptimizer needs neither")
    return Watch(model if isinstance(model, (list, tuple)) else [model], optimizers, options)

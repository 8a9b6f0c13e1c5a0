"""What the watch of a GradientTape loop shares with that of Keras's `fit`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from summaryd._backends.keras import functions, internals
from summaryd._backends.keras.kept import Kept
from summaryd._backends.keras.watch import KerasWatch, layers_of
from summaryd._backends.tensorflow import graphs, ops, readback
from summaryd._backends.tensorflow.checks import Checker
from summaryd._backends.tensorflow.layers import Layers
from summaryd._backends.tensorflow.recorder import Recorder
from summaryd._watch import activations as _activations
from summaryd._watch.checks import Check, Phase, Subject
from summaryd._watch.engine import Options
from summaryd._watch.origins import Origin
from summaryd._watch.replays import Deadline, Unavailable
from summaryd._watch.step_log import StepLog
from summaryd._writer import arrays


def _reader(variables: list[Any]) -> Any:
    """A read shares the variable's memory, until the next write makes the copy."""
    own = [x if isinstance(x, tf.Variable) else x.value for x in variables]
    return tf.function(
        lambda: [x.read_value() for x in own], autograph=False
    ).get_concrete_function()


class TensorFlowWatch(KerasWatch):
    def __init__(
        self, models: Sequence[Any], optimizers: Sequence[Any], options: Options, in_fit: bool
    ) -> None:
        self.is_distributed = tf.distribute.has_strategy() or any(
            hasattr(internals.step_counter(one).value, "distribute_strategy") for one in optimizers
        )
        if options.on_nonfinite != "alert" and self.is_distributed:
            raise ValueError('under tf.distribute, on_nonfinite can only be "alert"')
        super().__init__(models, optimizers, options)
        self.guarding: list[Any] = []  # The losses that the next update depends on.
        # In a user's loop, a traced function may later be compiled by XLA as part of another.
        self.checker = Checker(self, may_be_xla=not in_fit)
        roots = [layer for model in models for layer in layers_of(model)]
        self.layers = Layers(roots, self.checker, in_fit, self.on_training)
        self.has_layers = bool(roots)
        self.undo.enter_context(self.layers)
        self.reader = readback.TapReader()
        self.undo.callback(self.reader.close)
        # Mirrored variables are not kept, and ops=True needs no old values of its own.
        is_kept = not self.is_distributed and (self.guards or not options.ops)
        self.kept = Kept(self, _reader if is_kept else lambda _: list, guards_optimizer=True)
        self.is_replaying = False
        self._recording = self.undo.enter_context(contextlib.ExitStack())
        for optimizer in optimizers:
            self.undo.enter_context(
                functions.patched(optimizer, "apply", self._watched_apply(optimizer))
            )

    def on_training(self) -> None:
        """The model is about to run in a training step, or to be traced in one."""

    def on_traced_update(self) -> None:
        """The trace may have made variables, which have not been written yet."""
        with tf.init_scope(), contextlib.suppress(tf.errors.OpError):  # It will be traced again.
            self.kept.choose()
            self.kept.take()

    def record(self, at_once: bool) -> None:
        """Starts to record eager ops, in place of any that were recorded."""
        self.stop_recording()
        recorder = self.checker.recorder = Recorder(self, self.layers, at_once)
        self._recording.enter_context(ops.recording(recorder.add))

    def stop_recording(self) -> Recorder | None:
        self._recording.close()
        recorder, self.checker.recorder = self.checker.recorder, None
        return recorder

    def replay(
        self,
        run: Callable[[], object],
        cause: Check,
        damaged: bool,
        others: Iterable[Any] = (),
        needs_old: bool = True,
    ) -> Origin | None:
        """`run` makes the step again. `others` are more variables that it may change."""
        if self.is_distributed:
            raise Unavailable("under tf.distribute a step is not replayed. ops=True names the op")
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.kept.rewound(others, needs_old))
            stack.enter_context(functions.eagerly())
            stack.enter_context(tf.summary.record_if(False))
            stack.enter_context(functions.set_for_a_while(self, "is_replaying", True))
            stack.enter_context(functions.set_for_a_while(self, "log", StepLog()))
            stack.callback(self.layers.forget)
            stack.callback(self.stop_recording)
            self.record(at_once=True)
            recorder: Any = self.checker.recorder
            recorder.deadline = Deadline()
            run()
        return recorder.find(cause, damaged)  # type: ignore[no-any-return]

    def check_batch(self, named: Sequence[tuple[str, Any]]) -> None:
        for name, x in named:
            is_array = hasattr(x, "__array__") and not tf.is_tensor(x) and x.dtype.kind == "f"
            self.layers.check(
                name, Subject.INPUT, Phase.INPUT, tf.convert_to_tensor(x) if is_array else x
            )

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
                if guards and self.guards and graphs.is_float(x):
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
            if self.checker.recorder is not None:
                self.checker.recorder.phase = Phase.UPDATE
            given = None if trainable_variables is None else variables
            with self.checker.after_forward():
                result = update(grads, given, variables)
            if not tf.executing_eagerly():
                self.on_traced_update()
            return result

        def update(grads: Any, given: Any, variables: list[Any]) -> Any:
            floats = [graphs.dense(gradient) for gradient in grads if graphs.is_float(gradient)]
            losses, self.guarding = self.guarding, []
            here = None if tf.executing_eagerly() else graphs.current()
            floats += [x for x in losses if (x.graph if tf.is_symbolic_tensor(x) else None) is here]
            if not self.guards or optimizer is self.scaler or not floats:
                return apply(grads, given)
            if not optimizer.built:
                with keras.name_scope(optimizer.name):
                    optimizer.build(variables)
            finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in floats])
            return tf.cond(
                finite, graphs.plain(lambda: apply(grads, given)), graphs.plain(lambda: None)
            )

        return graphs.plain(watched)

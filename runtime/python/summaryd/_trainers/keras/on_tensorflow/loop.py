"""`summaryd.watch` for a GradientTape loop."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from summaryd import _native
from summaryd._backends.tensorflow import functions, graphs
from summaryd._backends.tensorflow.internals import is_recording
from summaryd._backends.tensorflow.replay import FunctionCalls
from summaryd._process import patches
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._trainers.keras import calls, internals, variables
from summaryd._trainers.keras.on_tensorflow import backend
from summaryd._trainers.plain import Loop
from summaryd._watch import nested
from summaryd._watch.backend import FINDING, STOPPING, Backend, NotSeen, Question
from summaryd._watch.checks import Subject
from summaryd._watch.options import Options
from summaryd._watch.origins import Origin
from summaryd._watch.watch import Watch

T = TypeVar("T")

_HELD_WEAKLY = (tf.Module, keras.Layer, keras.Optimizer)


class TapeLoop(Loop):
    """What `summaryd.watch` returns for a GradientTape loop."""

    def __init__(self, models: Sequence[Any], optimizers: Sequence[Any], options: Options) -> None:
        for one in optimizers:
            if not isinstance(one, keras.Optimizer):
                raise TypeError(f"the optimizer must be one of Keras 3, not {type(one).__name__}")
        if options.scaler is not None or options.group is not None:
            raise TypeError(
                "scaler= and group= are for PyTorch. A LossScaleOptimizer needs neither"
            )
        super().__init__(Watch(models, options, functools.partial(_hook, optimizers)))
        self.watch.ends_with(models)

    @graphs.plain
    def inputs(self, batch: T) -> T:
        return super().inputs(batch)

    @graphs.plain
    def loss(self, loss: T) -> T:
        return super().loss(loss)

    @graphs.plain
    def step(self, loss: Any = None, step: Any = None) -> None:
        if not tf.executing_eagerly():
            raise TypeError(
                "call watch.step() outside the tf.function, with the loss that it returns"
            )
        super().step(loss, step)

    def _checked(self, losses: Any) -> Any:
        per_replica = tf.distribute.DistributedValues
        return super()._checked(nested.replace(lambda x: tf.stack(x.values), losses, per_replica))


def _hook(optimizers: Sequence[Any], watch: Watch) -> Backend:
    checker = _Checker(watch, variables.Trained(watch, optimizers))
    step = watch.step = _Step()
    checker.trained.check_at_start(step)
    return checker.backend()


class _Step(backend.Step):
    def __init__(self) -> None:
        super().__init__()
        self.calls = FunctionCalls()

    def let_go(self) -> None:
        super().let_go()
        self.calls = FunctionCalls()


class _Snapshot(backend.Snapshot):
    def put_back(self, step: Any, spared: Iterable[Any] = ()) -> bool:
        """A loop that has seen the bad loss may have loaded a checkpoint, which must then stay."""
        old = step.old or {}
        counters = map(internals.step_counter, self._trained.optimizers)
        moves = [int(x.numpy()) - int(old[id(x)][1]) for x in counters if id(x) in old]
        if min(moves, default=0) < 0:
            return True
        bad = {check.site.subject for check in step.bad_checks() if not check.at_start}
        was_held_back = moves and not any(moves) and Subject.WEIGHT not in bad
        if was_held_back:
            spared = [weight for _, weight in self._trained.weights() if weight.trainable]
        return super().put_back(step, spared)


class _Checker(backend.Checker):
    snapshot_class = _Snapshot

    def __init__(self, watch: Watch, trained: variables.Trained) -> None:
        super().__init__(watch, trained, in_fit=False)
        self.layers.on_training, self.updates.on_training = self._before_layer, self._on_training
        # A description of the variables, and the function that checks them.
        self._traced_checks: tuple[object, Any] = None, None
        self._has_new_variables = False
        trained.on_death.append(functools.partial(setattr, self, "_traced_checks", (None, None)))
        watch.undo.enter_context(functions.patched)

    def new_step(self) -> _Step:
        return _Step()

    def _before_layer(self, call: calls.Call) -> None:
        if call.outer is None:
            self._on_training()
        if not call.layer.built and self.watch.options.stops_damage:
            # Its statistics are about to be made, and the same call then writes to them.
            def keep_and_call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
                self._keep_new_buffers(call.layer)
                return original(*args, **kwargs)

            call.exits.enter_context(patches.wrap(call.layer, "call", keep_and_call))

    @guarded(STOPPING)
    def _keep_new_buffers(self, layer: Any) -> None:
        if tf.executing_eagerly():  # In traced code they are kept with the optimizer's variables.
            step = self.watch.step
            new = {id(x): (x, tf.identity(x.value)) for x in layer.non_trainable_weights}
            step.old = new | (step.old or {})

    @guarded(EVERYTHING)
    def _on_training(self) -> None:
        """The model is about to run in a training step, or to be traced in one."""
        options, step = self.watch.options, self.watch.step
        if not tf.executing_eagerly():
            functions.follow_traced_function(self)
        elif not _native.is_replaying():
            if options.stops_damage:
                self.before_call()
            recorder = step.recorder
            # Another thread may call the model too. The thread with a tape is the one that trains.
            is_elsewhere = recorder and recorder.thread != threading.get_ident() and is_recording()
            if (recorder is None or is_elsewhere) and (options.replay or options.ops):
                self.guard.run(FINDING, self.record, step, at_once=options.ops)

    @guarded(EVERYTHING)
    def before_call(self) -> None:
        if self.watch.is_open:
            has_new_variables, self._has_new_variables = self._has_new_variables, False
            self.snapshot.keep(self.watch.step, has_new_variables)

    @guarded(FINDING)
    def after_call(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        if self.watch.is_open:
            self.watch.step.calls.add(function, args, kwargs, result, _HELD_WEAKLY)

    def check_inputs(self, step: Any, batch: Any) -> None:
        named = nested.leaves(batch, "batch", object)
        if tf.executing_eagerly():
            self._on_training()
            self.step.keep_batch(named)
        with self.together():
            self.layers.check_batch(named)
        self.layers.forget()

    def check_losses(self, step: Any, losses: Any) -> None:
        super().check_losses(self.step, losses)  # In a replay, the job's loop hands them over too.

    def check_state(self, step: Any) -> None:
        step.stop_recording()
        self._check_variables_in_graph()
        if self.watch.numbers.count == 0 and self.layers.root_ids and not self.layers.has_run:
            _native.warn(
                "the watch saw no layer run, and so checks only the loss, the weights and the "
                "optimizer's state. A tf.function that was traced before the watch has no checks, "
                "and skips no update"
            )
        self.trained.note_learning_rates(step)
        self.taps.read()
        for _ in self.read():
            pass
        if step.calls.count and not step.evidence.batches:
            arguments = nested.leaves(step.calls.last_arguments(), "batch", object)
            step.keep_batch(arguments, is_data=False)
        if step.calls.count or step.recorder is None:
            step.again = self._call_again

    def _check_variables_in_graph(self) -> None:
        """In traced code, a device sends back only three numbers for each tensor."""
        owners, optimizers = [*self.trained.models, *self.trained.layers], self.trained.optimizers
        description = (
            [(len(x.variables), len(x.trainable_variables)) for x in variables.unique(owners)],
            [(id(x), len(x.variables)) for x in optimizers],
        )
        known, function = self._traced_checks
        if description != known:
            # TensorFlow warns of frequent tracing, but does not count a concrete function.
            function = tf.function(self.check_variables, autograph=False).get_concrete_function()
            self._traced_checks, self._has_new_variables = (description, function), True
        function()

    def count_histograms(self, step: Any) -> None:
        weights = ((name, x) for name, x in self.trained.weights() if x.trainable)
        step.histograms["weight"] = {name: _native.count(name, x.numpy()) for name, x in weights}

    def read_scale(self, step: Any) -> None:
        if self.watch.is_scaled and (scale := self.scale()) is not None:
            step.scale = float(scale)

    def _call_again(self, step: Any, question: Question) -> Origin | None:
        made, losses = step.calls, list(step.losses)
        if not made.count:
            raise NotSeen("the watch saw no call of the model, nor a trace of one")
        return self.run_again(
            lambda: self.check_losses(None, made.run_again(losses)),
            made.variables(),
            step,
            question,
        )

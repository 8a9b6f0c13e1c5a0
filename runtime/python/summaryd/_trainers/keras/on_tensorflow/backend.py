"""Assembles the parts that `fit` and a GradientTape loop share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from summaryd._backends.tensorflow import internals as of_tensorflow
from summaryd._backends.tensorflow import readback, replay, snapshot
from summaryd._backends.tensorflow.checker import TensorChecker
from summaryd._backends.tensorflow.recorder import Names, Recorder
from summaryd._backends.tensorflow.step import TensorFlowStep
from summaryd._process.errors import Refused
from summaryd._trainers.keras import internals
from summaryd._trainers.keras.on_tensorflow.layers import Layers
from summaryd._trainers.keras.on_tensorflow.updates import Updates
from summaryd._trainers.keras.replay import Replay, restoring
from summaryd._trainers.keras.snapshot import Variables
from summaryd._trainers.keras.step import KerasStep
from summaryd._trainers.keras.variables import Trained, unique, value_of
from summaryd._watch.backend import Backend, Finder, NotSeen, Question
from summaryd._watch.origins import Origin
from summaryd._watch.quiet import quietly
from summaryd._watch.watch import Watch


class Step(KerasStep, TensorFlowStep):
    pass


class Ops(Replay):
    """Asks the step's recorder, if its ops ran eagerly. Otherwise it runs the step again."""

    def __init__(self, checker: Checker) -> None:
        self._checker, self._watch = checker, checker.watch

    def begin(self, step: Any) -> bool:
        if self._watch.options.ops and not self._checker.in_fit:  # `fit` says where a step begins.
            self._checker.record(step, at_once=True)
        return True

    @property
    def is_live(self) -> bool:  # type: ignore[override]
        step = self._watch.step
        return step.recorder is not None and step.again is None

    def find(self, step: Any, question: Question) -> Origin | None:
        recorder = step.recorder
        origin = None if self.is_live else super().find(step, question)
        return origin or (recorder and recorder.find(step, question))


class Snapshot(Variables):
    def reader_of(self, chosen: list[Any]) -> Callable[[], list[Any]]:
        return snapshot.reader_of(list(map(value_of, chosen)))

    @contextlib.contextmanager
    def rewound(self, step: Any, others: Iterable[Any]) -> Iterator[None]:
        """In the block the variables have their old values. Then they and `others` are restored."""
        old, trained = self.for_replay(step), self._trained
        own = [*trained.model_variables(), *trained.optimizer_variables(), *(x for x, _ in old)]
        everything = unique([*own, *internals.global_seeds(), *others])
        now = list(zip(everything, self.reader_of(everything)(), strict=True))
        try:
            for variable, value in old:
                variable.assign(value)
            yield
        finally:
            for variable, value in now:
                variable.assign(value)


class Checker(TensorChecker):
    """Also hooks the models' layers and optimizers, and holds the other parts."""

    snapshot_class = Snapshot

    def __init__(self, watch: Watch, trained: Trained, in_fit: bool) -> None:
        # In a user's loop, a traced function may later be compiled by XLA as part of another.
        super().__init__(watch, may_be_xla=not in_fit)
        options, self.trained, self.in_fit = watch.options, trained, in_fit
        counters = map(internals.step_counter, trained.optimizers)
        self.is_distributed = tf.distribute.has_strategy() or any(
            hasattr(value_of(counter), "distribute_strategy") for counter in counters
        )
        if options.stops_damage and self.is_distributed:
            raise Refused('under tf.distribute, on_nonfinite can only be "alert"')
        # Mirrored variables are not kept, and ops=True needs no old values of its own.
        replays = options.replay and not (self.is_distributed or options.ops)
        self.snapshot = self.snapshot_class(watch, trained, replays)
        self.layers = Layers(trained.layers, self, in_fit)
        self.updates = Updates(trained, self, self.snapshot)
        self._names = Names(self.layers.running_layer, self._named_variables)
        self.taps = readback.TapReader()
        watch.undo.callback(self.taps.close)
        watch.undo.enter_context(self.layers)
        watch.undo.enter_context(self.updates)

    def backend(self) -> Backend:
        finders: list[Finder] = [self.layers]
        if self.watch.options.ops or self.watch.options.replay:
            finders.insert(0, Ops(self))
        return Backend(
            self, finders, self.snapshot, framework="keras" if self.in_fit else "tensorflow"
        )

    def new_step(self) -> Step:
        return Step()

    def check_variables(self) -> None:
        with self.together():
            for site, phase, variable in self.trained.state():
                value = tf.convert_to_tensor(variable)
                self.check(site.name, site.subject, phase, value, is_last=True)

    def scale(self) -> Any:
        scaler = self.trained.scaler
        return tf.convert_to_tensor(scaler.dynamic_scale) if scaler and scaler.built else None

    def _named_variables(self) -> Iterable[tuple[Any, Any]]:
        return ((site, value_of(x)) for site, _, x in self.trained.state(frozen=True))

    def record(self, step: Any, at_once: bool) -> None:
        """Starts to record this thread's eager ops, in place of any that were recorded."""
        step.stop_recording()
        step.recorder = Recorder(self.guard, self._names, at_once)

    def run_again(
        self, run: Callable[[], object], others: Iterable[Any], step: Any, question: Question
    ) -> Origin | None:
        """`run` makes the step again. `others` are more variables that it may change."""
        if self.is_distributed:
            raise NotSeen("under tf.distribute a step is not replayed. ops=True names the op")
        kinds = (internals.Variable, tf.Variable, tf.random.Generator)
        owners = [*self.trained.models, *of_tensorflow.global_generators()]
        with restoring(owners, kinds, (tf.Module,)) as held, quietly((tf, "print")):
            held = [x.state if isinstance(x, tf.random.Generator) else x for x in held]
            with self.snapshot.rewound(step, [*held, *others]):
                try:
                    return replay.run_again(run, self, self._names, step, question)
                finally:
                    self.layers.forget()

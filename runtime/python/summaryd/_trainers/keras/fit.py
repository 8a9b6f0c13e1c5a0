"""What the watch of one `fit` or `evaluate` does on every Keras backend."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from summaryd._process import patches
from summaryd._process.errors import NonFiniteError
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._trainers.keras import functions, variables
from summaryd._watch import nested
from summaryd._watch.backend import Backend, Question
from summaryd._watch.checks import Phase, Subject
from summaryd._watch.options import Options
from summaryd._watch.origins import Origin
from summaryd._watch.watch import Watch


def optimizers_of(model: Any) -> list[Any]:
    """A model with a training step of its own may have several. The first counts the steps."""
    own = [value for name, value in vars(model).items() if name != "optimizer"]
    found = (nested.find(x, keras.Optimizer) for x in (*own, getattr(model, "optimizer", None)))
    return variables.unique(optimizer for optimizers in found for optimizer in optimizers)


def named_batch(data: Any) -> list[tuple[str, Any]]:
    is_packed = not isinstance(data, (list, tuple)) or len(data) <= 3
    parts = keras.utils.unpack_x_y_sample_weight(data) if is_packed else [data]
    return nested.leaves(dict(zip(("x", "y", "sample_weight"), parts, strict=False)), "", object)


@contextlib.contextmanager
def hearing_loss(model: Any, receive: Callable[[Any], object]) -> Iterator[None]:
    """The logs have only the mean loss of the epoch so far. This hears that of each batch."""

    def update(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            receive(args[0])
        return original(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for tracker in (metric for metric in model.metrics if metric.name == "loss"):
            stack.enter_context(patches.wrap(tracker, "update_state", update))
        yield


def losses_in(logs: Any, heard: Sequence[Any] = ()) -> dict[str, Any]:
    """A model's own train_step may report its losses only in the logs."""
    logs = logs if isinstance(logs, dict) else {}
    if heard or "loss" in logs:
        return {"loss": heard[-1] if heard else logs["loss"]}
    return {f"loss.{name}": value for name, value in logs.items() if "loss" in name}


class Fit:
    """Stands in for the model's train and test functions, and ends a step after each batch.

    A subclass for each Keras backend hooks the model. The watch does not refer to this object.
    """

    def __init__(self, model: Any, options: Options, trains: bool) -> None:
        self.model, self.trains, self.optimizers = model, trains, optimizers_of(model)
        self.has_bad_evaluation = False  # The callback resets it for each evaluation.
        self.failure: NonFiniteError | None = None  # Its step could not raise it.
        self._has_damaged_weights = False
        self._thread = threading.get_ident()
        self._is_in_function = False
        self._train_function: Any = None
        watch = Watch([model], options, self._open)
        watch.ends_with([model])
        self.watch, self.guard = watch, watch.guard

    def _open(self, watch: Watch) -> Backend:
        self.watch, self.guard = watch, watch.guard
        self.trained = variables.Trained(watch, self.optimizers)
        self.follow_optimizer()
        # The model's own functions are made before its steps are patched, and only for this watch.
        for kind in ("train", "test")[not self.trains :]:
            if getattr(self.model, name := f"{kind}_function") is None:
                own = functools.partial(functions.made_anew(self.model, kind))
                watch.undo.enter_context(patches.Patch(self.model, name, own))
        backend = self.hook(watch)
        watch.step = backend.checker.new_step()
        self.trained.check_at_start(watch.step)
        return backend

    def hook(self, watch: Watch) -> Backend:
        raise NotImplementedError

    def follow_optimizer(self) -> None:
        """A step's number is the optimizer's count of updates before it."""
        if self.optimizers:
            self.watch.numbers.next = int(variables.numpy_of(self.optimizers[0].iterations))

    def take_over(self, kind: str, function: Callable[..., Any]) -> None:
        """Replaces the model's "train" or "test" function, for this thread's calls."""
        patches.unseen(getattr(function, "func", function))

        def around(original: Callable[..., Any], /, *args: Any) -> Any:
            if threading.get_ident() != self._thread or not self.guard.is_on(EVERYTHING):
                return original(*args)
            try:
                self._is_in_function = True
                return function(*args)
            finally:
                self._is_in_function = False

        self.watch.undo.enter_context(patches.wrap(self.model, f"{kind}_function", around))
        if kind == "train":
            self._train_function = self.model.train_function

    @property
    def is_stepping(self) -> bool:
        """Whether this thread is inside a function that the watch has taken over."""
        return self._is_in_function and threading.get_ident() == self._thread

    @property
    def is_cut_out(self) -> bool:
        """Whether a callback has given the model a new train function, as after `compile`."""
        function = self.model.train_function
        while function is not self._train_function and hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        return function is not self._train_function and self.guard.is_on(EVERYTHING)

    def end_step(self) -> None:
        """May raise `NonFiniteError`."""
        watch = self.watch
        self.trained.note_learning_rates(watch.step)
        self._has_damaged_weights = not watch.options.stops_damage and watch.is_damaged(watch.step)
        watch.end()

    @guarded(EVERYTHING)
    def end_evaluation_batch(
        self, logs: Any, data: Any, again: Callable[[Any, Question], Origin | None]
    ) -> None:
        """The first batch of an evaluation whose loss is not finite is replayed, and reported."""
        if self._has_damaged_weights or self.has_bad_evaluation or not self.watch.is_open:
            return
        watch, step = self.watch, self.watch.step
        for name, value in losses_in(logs).items():
            if not np.isfinite(loss := np.asarray(variables.numpy_of(value), "f")).all():
                self.has_bad_evaluation = True
                site = watch.sites.get(f"val_{name}", Subject.LOSS)
                step.check_array(site, Phase.LOSS, loss, is_late=True)
        if self.has_bad_evaluation:
            step.keep_batch(self.batch_for_evidence(data))
            step.updates, step.again = False, again
            with contextlib.suppress(NonFiniteError):  # An evaluation has no update to stop.
                watch.end()
            watch.numbers.shift(-1)

    def batch_for_evidence(self, data: Any) -> list[tuple[str, Any]]:
        return named_batch(data)

    def after_batch(self) -> None:
        """Raises the errors that had to wait until `fit` had taken the step's results."""
        if self.failure is not None:
            raise self.failure
        self.watch.port.raise_stop()

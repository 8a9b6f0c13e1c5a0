"""What the watches of a Keras model share, on every Keras backend."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from summaryd import _native
from summaryd._backends.keras import calls, functions
from summaryd._process.errors import NonFiniteError, Stopped
from summaryd._watch import activations, replays
from summaryd._watch.checks import SMALL, Check, Phase, Subject
from summaryd._watch.engine import Engine, Options
from summaryd._watch.evidence import Batch
from summaryd._watch.step_log import StepLog

# The name, subject and phase of a check, and the variable or tensor to check.
State = tuple[str, Subject, Phase, Any]
# By default, the values from before each step are kept for a replay if they are no larger.
KEPT_BYTES = 1 << 30
NOT_KEPT = (
    "the model is too large to keep its old weights by default. With ops=True, or with "
    'on_nonfinite="skip" or "raise", the op is named'
)


def optimizers_of(model: Any) -> list[Any]:
    """A model with a training step of its own may have several. The first counts the steps."""
    own = [v for k, v in vars(model).items() if isinstance(v, keras.Optimizer) and k != "optimizer"]
    return own + [model.optimizer] * (model.optimizer is not None and model.optimizer not in own)


def layers_of(model: Any) -> list[Any]:
    """The model itself, or the Keras layers that a tf.Module holds."""
    if isinstance(model, keras.Layer):
        return [model]
    return [x for x in keras.tree.flatten(list(vars(model).values())) if isinstance(x, keras.Layer)]


def named_batch(data: Any) -> list[tuple[str, Any]]:
    parts = (
        keras.utils.unpack_x_y_sample_weight(data)
        if not isinstance(data, (list, tuple)) or len(data) <= 3
        else [data]
    )
    return list(activations.leaves(dict(zip(("x", "y", "sample_weight"), parts, strict=False)), ""))


def size_of(variables: Sequence[Any]) -> int:
    bits = (re.search(r"\d+", str(x.dtype)) for x in variables)
    return (
        sum(
            math.prod(x.shape) * int(n[0] if n else 8) for x, n in zip(variables, bits, strict=True)
        )
        // 8
    )


def is_float(value: Any) -> bool:
    return "float" in str(getattr(value, "dtype", ""))


@contextlib.contextmanager
def hearing_loss(model: Any, receive: Callable[[Any], object]) -> Iterator[None]:
    """The logs have only the mean loss of the epoch so far. This hears that of each batch."""
    with contextlib.ExitStack() as stack:
        for tracker in (metric for metric in model.metrics if metric.name == "loss"):

            def update(
                loss: Any, *args: Any, _update: Any = tracker.update_state, **kwargs: Any
            ) -> Any:
                receive(loss)
                return _update(loss, *args, **kwargs)

            stack.enter_context(functions.patched(tracker, "update_state", update))
        yield


def losses_in(logs: Any, heard: Sequence[Any] = ()) -> dict[str, Any]:
    """A model's own train_step may report its losses only in the logs."""
    if heard or "loss" in logs:
        return {"loss": heard[-1] if heard else logs["loss"]}
    return {f"loss.{name}": value for name, value in logs.items() if "loss" in name}


class KerasWatch(Engine):
    def __init__(self, models: Sequence[Any], optimizers: Sequence[Any], options: Options) -> None:
        super().__init__(models, options, StepLog())
        self.optimizers = optimizers
        self.positions = itertools.count(1)  # Of the checks in traced code.
        scalers = (
            one
            for one in optimizers
            if hasattr(one, "inner_optimizer") and hasattr(one, "initial_scale")
        )
        self.scaler = next(scalers, None)
        self.failure: NonFiniteError | None = None
        self.guards = options.on_nonfinite != "alert"
        self.is_damaged = self.has_bad_evaluation = False
        for name, subject, phase, variable in self.state(frozen=True):
            self.check(name, subject, phase, keras.ops.convert_to_numpy(variable), at_start=True)
        if self.scaler is not None:
            self.use_scaler()
        self.open()

    def weights(self) -> Iterator[tuple[str, Any]]:
        for model in self.models:
            prefix = f"{model.name}/" if len(self.models) > 1 else ""
            if isinstance(model, keras.Layer):
                yield from calls.named_weights(model, prefix)
                continue
            for layer in layers_of(model):  # The module does not know their weights.
                yield from calls.named_weights(layer, f"{prefix}{layer.name}/")
            for variable in model.variables:
                yield prefix + variable.name.removesuffix(":0"), variable

    def state(self, frozen: bool = False) -> list[State]:
        """What a step leaves behind, in the order in which it is written.

        Large weights that are not trained are included only with `frozen`.
        """
        weights = [(name, weight) for name, weight in self.weights() if is_float(weight)]
        buffers = [
            (n, w) for n, w in weights if not w.trainable and (frozen or np.prod(w.shape) <= SMALL)
        ]
        inner = [getattr(one, "inner_optimizer", one) for one in self.optimizers]
        slots = [v for one in inner for v in one.variables if is_float(v)]
        return [
            *((name, Subject.BUFFER, Phase.FORWARD, weight) for name, weight in buffers),
            *((slot.name, Subject.STATE, Phase.UPDATE, slot) for slot in slots),
            *((name, Subject.WEIGHT, Phase.UPDATE, w) for name, w in weights if w.trainable),
        ]

    def traced_check(
        self, name: str, subject: Subject, phase: Phase, like: Any, **more: Any
    ) -> Check:
        """Describes a check of a tensor such as `like`. The caller adds its result to a log."""
        dtype = getattr(like.dtype, "name", None) or str(like.dtype).removeprefix("torch.")
        try:
            shape = tuple(like.shape)
        except ValueError:  # Not even its rank is known.
            shape = (None,)
        position = self.log.count if "order" in more else next(self.positions)
        return Check(
            self.sites.get(name, subject),
            phase,
            dtype,
            shape,
            position,
            is_late=subject is Subject.LOSS,
            **more,
        )

    def check(self, name: str, subject: Subject, phase: Phase, array: Any, **more: Any) -> Check:
        """Checks an array in main memory now."""
        self.log.count += 1
        check = self.traced_check(name, subject, phase, array, order=_native.next_order(), **more)
        self.log.add(check, _native.check_array(name, array))
        return check

    def take_log(self) -> StepLog:
        log, self.log = self.log, StepLog()
        return log

    def keep_batch(self, named: Sequence[tuple[str, Any]]) -> None:
        if batch := {name: x for name, x in named if hasattr(x, "shape")}:
            self.log.evidence.batches = [Batch(batch, {})]

    def finish(
        self,
        scale: float | None,
        find: replays.Find,
        put_back: Callable[[], object],
        is_live: bool = False,
    ) -> None:
        """Ends the step in `log`. `put_back` undoes it."""
        self.is_damaged = replays.examine(self, find, is_live)
        if self.is_damaged and self.guards:
            put_back()
            self.count_skip(self.log)
            self.is_damaged = False
        self.log.scale = scale
        if (cause := self.end_step(self.take_log())) and self.options.on_nonfinite == "raise":
            self.raise_error(cause)

    def finish_evaluation(self, logs: Any, data: Any, find: replays.Find) -> None:
        """Takes each batch. The first of an evaluation whose loss is not finite is replayed."""
        if self.is_damaged or self.has_bad_evaluation:
            return
        for name, value in losses_in(logs).items():
            if not np.isfinite(loss := np.asarray(keras.ops.convert_to_numpy(value), "f")).all():
                self.has_bad_evaluation = True
                self.check(f"val_{name}", Subject.LOSS, Phase.LOSS, loss)
        if self.has_bad_evaluation:
            self.keep_batch(named_batch(data))
            replays.examine(self, find)
            self.log.updated = False
            self.end_step(self.take_log())
            self.shift_step(-1)

    def after_batch(self) -> None:
        """Raises the errors that had to wait until `fit` had taken the step's results."""
        try:
            if self.failure is not None:
                raise self.failure
            self.port.raise_stop()
        except (NonFiniteError, Stopped):
            self.close()
            raise

    def replace_function(self, model: Any, kind: str, function: Any) -> None:
        """`kind` is "train" or "test". Keras calls no callback if it fails, so the watch closes."""

        def guarded(*args: Any) -> Any:
            try:
                return function(*args)
            except BaseException as error:
                if (
                    not isinstance(error, StopIteration)
                    and type(error).__name__ != "OutOfRangeError"
                ):
                    self.close()
                raise

        setattr(model, f"{kind}_function", guarded)
        self.undo.callback(setattr, model, f"{kind}_function", None)

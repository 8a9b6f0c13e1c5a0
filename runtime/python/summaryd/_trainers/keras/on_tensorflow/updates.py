"""Checks the gradients that an optimizer is given, and holds back an update with bad ones.

It patches the optimizers' classes, so it meets any optimizer that trains a watched weight.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from summaryd import _native
from summaryd._backends.tensorflow import graphs
from summaryd._backends.tensorflow.checker import TensorChecker
from summaryd._process import patches
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._trainers.keras import internals
from summaryd._trainers.keras.snapshot import Variables
from summaryd._trainers.keras.variables import Trained
from summaryd._watch.backend import STOPPING
from summaryd._watch.checks import Phase, Subject


class _Thread(threading.local):
    is_applying = False  # A loss scaler calls the optimizer that it wraps.


_thread = _Thread()
_open: list[Updates] = []
# The watch of each optimizer that has been met since a watch last opened or closed.
_owners: weakref.WeakKeyDictionary[Any, Updates | None] = weakref.WeakKeyDictionary()


def _apply(
    original: Callable[..., Any], optimizer: Any, /, grads: Any, trainable_variables: Any = None
) -> Any:
    if _thread.is_applying:
        return original(optimizer, grads, trainable_variables)
    given = None if trainable_variables is None else list(trainable_variables)
    weights = internals.trained_variables(optimizer) if given is None else given
    if optimizer not in _owners:
        _owners[optimizer] = next((x for x in _open[::-1] if x.owns(optimizer, weights)), None)
    owner = _owners.get(optimizer)
    update: Callable[[], Any] = graphs.plain(
        patches.unseen(lambda: original(optimizer, grads, given))
    )
    with contextlib.ExitStack() as exits:
        exits.callback(setattr, _thread, "is_applying", False)
        _thread.is_applying = True
        is_finite = owner and owner.before_update(optimizer, grads, weights, exits)
        if is_finite is None:
            return update()
        if tf.executing_eagerly():
            return update() if is_finite else None
        return tf.cond(is_finite, update, graphs.plain(lambda: None))


def _patch() -> Iterator[patches.Patch]:
    kinds = [keras.Optimizer]
    for kind in kinds:
        kinds += [x for x in kind.__subclasses__() if x.__module__.startswith("keras.")]
    for kind in dict.fromkeys(kinds):
        if kind is keras.Optimizer or "apply" in vars(kind):
            yield patches.wrap(kind, "apply", _apply)


_patched = patches.Shared(_patch)


class Updates:
    def __init__(self, trained: Trained, checker: TensorChecker, snapshot: Variables) -> None:
        self._trained, self._checker, self._snapshot = trained, checker, snapshot
        self._watch, self.guard = checker.watch, checker.guard
        self.on_training: Callable[[], object] = lambda: None

    def __enter__(self) -> None:
        _patched.__enter__()
        _open.append(self)
        _owners.clear()

    def __exit__(self, *exc_info: object) -> None:
        _open.remove(self)
        _owners.clear()
        _patched.__exit__()

    @guarded(EVERYTHING)
    def owns(self, optimizer: Any, weights: list[Any]) -> bool:
        if any(one is optimizer for one in self._trained.optimizers):
            return True
        return not set(map(id, weights)).isdisjoint(map(id, self._trained.model_variables()))

    @guarded(EVERYTHING)
    def before_update(
        self, optimizer: Any, gradients: Any, weights: list[Any], exits: contextlib.ExitStack
    ) -> Any:
        """Returns a tensor that says whether the update may run, or None if it may in any case."""
        checker, step = self._checker, self._checker.step
        names = {id(weight): name for name, weight in self._trained.weights()}
        with checker.together():
            for gradient, weight in reversed(list(zip(gradients, weights, strict=False))):
                name = names.get(id(weight)) or getattr(weight, "name", "")
                checker.check(name, Subject.GRADIENT, Phase.BACKWARD, gradient)
        if step.recorder is not None:
            step.recorder.phase = Phase.UPDATE
        exits.enter_context(checker.after_forward())
        losses = list(step.losses)
        step.losses.clear()
        has_new_variables = self._trained.add(optimizer, weights) or not optimizer.built
        is_finite = None
        if self._watch.options.stops_damage:
            is_finite = self._is_finite(optimizer, [*gradients, *losses], weights)
        if not tf.executing_eagerly():
            self.on_training()
            exits.callback(self._keep_traced_variables)
        elif not _native.is_replaying() and self._watch.options.stops_damage:
            self._snapshot.keep(step, has_new_variables)
        return is_finite

    @guarded(STOPPING)
    def _is_finite(self, optimizer: Any, tensors: list[Any], weights: list[Any]) -> Any:
        if not optimizer.built:  # Its variables cannot be made inside a condition.
            # First values that waited for the forward pass could not be kept before the step.
            with tf.control_dependencies(None), keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(weights)
            optimizer.built = True
        floats = [graphs.dense(x) for x in tensors if graphs.is_float(x)]
        here = graphs.current()
        floats = [x for x in floats if (x.graph if tf.is_symbolic_tensor(x) else None) is here]
        if optimizer is self._trained.scaler or not floats:  # A scaler must see an overflow.
            return None
        return tf.reduce_all([tf.reduce_all(tf.math.is_finite(x)) for x in floats])

    def _keep_traced_variables(self) -> None:
        """The trace may have made variables, which nothing has written yet."""
        with tf.init_scope():
            self._snapshot.keep(self._checker.step, has_new_variables=True)

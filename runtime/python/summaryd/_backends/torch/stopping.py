"""Stops one call of an optimizer's `step`, so that it changes neither weights nor state.

Those of torch.optim pass over a weight with no gradient, which is enough. Any other may fail on
such a weight, or count the step all the same. So its `step` is not run, or is left from inside
its closure.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from summaryd._backends.torch import evidence, internals
from summaryd._backends.torch.model import Weights, parameters_in
from summaryd._process.errors import NonFiniteError
from summaryd._process.guard import Guard, guarded
from summaryd._process.weak import WeakMap
from summaryd._watch import keeping, nested
from summaryd._watch.backend import STOPPING


def is_plain(optimizer: Any) -> bool:
    """Whether its step is known to change only the weights that have gradients, and their state."""
    kind = type(optimizer)
    return kind.__module__.startswith("torch.optim") and kind is not torch.optim.LBFGS


class Update:
    """One call of `optimizer.step`."""

    def __init__(
        self, optimizer: Any, slot: int, weights: Weights, source: tuple[str, int] | None
    ) -> None:
        self.optimizer, self.slot, self.weights, self.source = optimizer, slot, weights, source
        self.is_dropped = False
        self.versions: list[int | None] | None = None  # Of the weights, if `step` can be left.
        self.has_moved_weights = False  # Before a run of its closure, as L-BFGS and SAM do.

    @property
    def can_leave(self) -> bool:
        return self.versions is not None

    def note_closure(self, is_again: bool) -> None:
        if self.can_leave:
            self.has_moved_weights |= is_again or self.versions != _versions_in(self.optimizer)


class Dropped(BaseException):
    """Leaves an optimizer's `step` from inside its closure."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.loss = loss


class _Before:
    """An optimizer as it was when its `step` began. Only with `deep` are tensors copied."""

    def __init__(self, optimizer: Any, deep: bool) -> None:
        self._optimizer, self.is_deep = optimizer, deep
        self._groups = [(group, dict(group)) for group in optimizer.param_groups]
        self._weights = [(x, x.detach().clone()) for x in parameters_in(optimizer) * deep]
        self._states = {
            key: {name: _copy_of(x, deep) for name, x in state.items()}
            if isinstance(state, dict)
            else state
            for key, state in optimizer.state.items()
        }

    def put_back(self) -> None:
        for weight, old in self._weights:
            weight.data.copy_(old)
        for own, old_items in (*self._groups, (self._optimizer.state, self._states)):
            own.clear()
            own.update(old_items)


def _copy_of(value: Any, deep: bool) -> Any:
    if isinstance(value, Tensor):
        return value.clone() if deep else value
    return copy.copy(value) if type(value) is list else value


def _versions_in(optimizer: Any) -> list[int | None]:
    return list(map(internals.version_of, parameters_in(optimizer)))


class Stopper:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        # The optimizers that have been seen to run their closure before they change anything.
        self._patient: WeakMap[bool] = WeakMap()

    def prepare(self, update: Update) -> None:
        """For a hook before `step`. The patch takes itself off when that call reaches it."""

        def step(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if optimizer is not update.optimizer:
                return original(optimizer, *args, **kwargs)
            patch.undo()
            if update.is_dropped:
                return None
            before = self._keep(update)
            try:
                result = original(optimizer, *args, **kwargs)
            except Dropped as dropped:
                self._put_back(update, before)
                return dropped.loss
            except NonFiniteError:
                self._put_back(update, before)
                raise
            self._note_habit(update)
            return result

        patch = internals.wrap(internals.cell_of_step(update.optimizer), "cell_contents", step)

    @internals.outside_compiler
    @guarded(STOPPING)
    def _keep(self, update: Update) -> _Before:
        optimizer = update.optimizer
        deep = not self._patient.get(optimizer, False)
        if deep:
            held = [*parameters_in(optimizer), *nested.find(optimizer.state, Tensor)]
            deep = sum(map(evidence.size_of, held)) <= keeping.FOR_TRAINING.limit
        before = _Before(optimizer, deep)
        update.versions = _versions_in(optimizer)
        return before

    @internals.outside_compiler
    @guarded(STOPPING)
    def _put_back(self, update: Update, before: _Before) -> None:
        before.put_back()
        if update.has_moved_weights and not before.is_deep:
            raise RuntimeError(f"{type(update.optimizer).__name__} had moved the weights already")

    @internals.outside_compiler
    @guarded(STOPPING)
    def _note_habit(self, update: Update) -> None:
        may_move = update.has_moved_weights or isinstance(update.optimizer, torch.optim.LBFGS)
        self._patient[update.optimizer] = self._patient.get(update.optimizer, True) and not may_move

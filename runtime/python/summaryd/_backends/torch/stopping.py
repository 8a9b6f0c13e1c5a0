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

from summaryd._backends.torch import evidence, internals, tensors
from summaryd._backends.torch.model import Weights, parameters_in
from summaryd._process import patches
from summaryd._process.errors import NonFiniteError
from summaryd._process.frames import Frame
from summaryd._process.guard import Guard, guarded
from summaryd._process.weak import WeakMap
from summaryd._watch import keeping, nested
from summaryd._watch.backend import STOPPING

_SAMPLES = 8


def is_plain(optimizer: Any) -> bool:
    """Whether its step is known to change only the weights that have gradients, and their state."""
    kind = type(optimizer)
    return kind.__module__.startswith("torch.optim") and kind is not torch.optim.LBFGS


class Update:
    """One call of `optimizer.step`."""

    def __init__(
        self, optimizer: Any, slot: int, weights: Weights, frames: tuple[Frame, ...]
    ) -> None:
        self.optimizer, self.slot, self.weights, self.frames = optimizer, slot, weights, frames
        self.is_dropped = self.has_closure = False
        self.before: _Before | None = None  # Set if `step` can be left from inside its closure.
        self.has_moved_weights = False  # Before a run of its closure, as L-BFGS and SAM do.

    @property
    def can_leave(self) -> bool:
        """If not, the step goes on with no gradients, and moves its weights back by itself."""
        return self.before is not None and (self.before.is_deep or not self.has_moved_weights)

    def note_closure(self, is_again: bool) -> None:
        if self.before is not None:
            self.has_moved_weights |= is_again or self.before.have_weights_moved()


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
        self._sample = sample_of(parameters_in(optimizer))
        self._states = {
            key: {name: _copy_of(x, deep) for name, x in state.items()}
            if isinstance(state, dict)
            else state
            for key, state in optimizer.state.items()
        }

    def have_weights_moved(self) -> bool:
        return not all(map(torch.equal, self._sample, sample_of(parameters_in(self._optimizer))))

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


def sample_of(weights: list[Tensor]) -> list[Tensor]:
    """A few values of a few weights. A write through `.data` would not show in their versions."""
    trained = [x for x in weights if x.requires_grad and tensors.has_memory(x)]
    some = trained[:: len(trained) // _SAMPLES + 1]
    return [internals.local_part(x.detach()).flatten()[:_SAMPLES].clone() for x in some]


class Stopper:
    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        # The optimizers that have been seen to run their closure before they change anything.
        self._patient: WeakMap[bool] = WeakMap()
        self._results: WeakMap[Any] = WeakMap()  # What each one's last step returned.
        self._patches: WeakMap[patches.Patch] = WeakMap()

    def withdraw(self, optimizer: Any) -> None:
        """Takes off the patch of an earlier call, which an error may have kept from reaching it."""
        if (patch := self._patches.pop(optimizer, None)) is not None:
            patch.undo()

    def prepare(self, update: Update, has_closure: bool) -> None:
        """For a hook before `step`. The patch takes itself off when that call reaches it."""
        own = update.optimizer
        self.withdraw(own)
        returns_nothing = own in self._results and self._results[own] is None
        if returns_nothing and not (has_closure or update.is_dropped):
            return

        def step(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            if optimizer is not own:
                return original(optimizer, *args, **kwargs)
            patch.undo()
            if update.is_dropped:  # The job may unpack the result.
                return self._results.get(own)
            if has_closure:
                self._keep(update)
            try:
                result = original(optimizer, *args, **kwargs)
            except Dropped as dropped:
                self._put_back(update)
                return dropped.loss
            except NonFiniteError:
                self._put_back(update)
                raise
            self._note_habit(update, None if has_closure else result)
            return result

        cell = internals.cell_of_step(own)
        patch = self._patches[own] = internals.wrap(cell, "cell_contents", step)

    @internals.outside_compiler
    @guarded(STOPPING)
    def _keep(self, update: Update) -> None:
        optimizer = update.optimizer
        deep = not self._patient.get(optimizer, False)
        if deep:
            held = [*parameters_in(optimizer), *nested.find(optimizer.state, Tensor)]
            deep = sum(map(evidence.size_of, held)) <= keeping.FOR_TRAINING.limit
        update.before = _Before(optimizer, deep)

    @internals.outside_compiler
    @guarded(STOPPING)
    def _put_back(self, update: Update) -> None:
        if update.before is not None:
            update.before.put_back()

    @internals.outside_compiler
    @guarded(STOPPING)
    def _note_habit(self, update: Update, result: Any) -> None:
        optimizer = update.optimizer
        self._results[optimizer] = nested.replace(Tensor.detach, result, Tensor)
        if update.before is not None:
            may_move = update.has_moved_weights or isinstance(optimizer, torch.optim.LBFGS)
            self._patient[optimizer] = self._patient.get(optimizer, True) and not may_move

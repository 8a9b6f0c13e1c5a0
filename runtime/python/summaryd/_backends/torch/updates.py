"""Gives a watch its turn before and after each update of its model, by whichever optimizer."""

from __future__ import annotations

import contextlib
import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer

from summaryd import _native
from summaryd._backends.torch import compiled, internals, ops, scalers
from summaryd._backends.torch.model import Model, parameters_in
from summaryd._process import patches
from summaryd._process.errors import NonFiniteError, warn_once
from summaryd._process.guard import EVERYTHING, Guard, guarded
from summaryd._watch.backend import STOPPING
from summaryd._watch.checks import Phase
from summaryd._watch.watch import Watch, tell_newest_writer

_ADOPTING = "new optimizers are no longer found, so their updates are neither checked nor stopped"
_UPDATES = "updates are no longer seen, so they are checked only afterwards and none is stopped"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Update:
    """One call of `optimizer.step`."""

    def __init__(self, optimizer: Any, slot: int, source: tuple[str, int] | None) -> None:
        self.optimizer, self.slot, self.source = optimizer, slot, source
        self.is_dropped = False


class Turns(Protocol):
    """For a trainer that finds the ends of steps by the updates. Its methods are guarded."""

    def before_update(self, slot: int, scaler: Any = None) -> None: ...
    def after_update(self) -> None: ...


class _Dropped(BaseException):
    """Leaves an optimizer's `step` from inside its closure."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.loss = loss


class Updates:
    def __init__(self, watch: Watch, model: Model, checker: Any) -> None:
        self._watch, self.guard, self.model, self._checker = watch, watch.guard, model, checker
        self.turns: Turns | None = None
        self._handles: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._slots: dict[int, int] = {}  # By the site of an optimizer's first weight.
        self._hooks = compiled.optimizer_hook(self._before), compiled.optimizer_hook(self._after)

    def has(self, optimizer: Any) -> bool:
        return optimizer in self._handles

    @property
    def has_run_model(self) -> bool:
        return bool(self._watch.step.forward_ends)

    def add(self, optimizer: Any) -> None:
        """The hooks are the optimizer's own, so that ours follow those that it has already."""
        if not self.has(optimizer):
            self._checker.has_optimizer = True
            self._handles[optimizer] = [
                optimizer.register_step_pre_hook(self._hooks[0]),
                optimizer.register_step_post_hook(self._hooks[1]),
            ]
            self.model.add_optimizer(optimizer)

    def slot_of(self, optimizer: Any) -> int:
        first = next(
            (group["params"][0] for group in optimizer.param_groups if group["params"]), None
        )
        if first is not None and self.model.weight_of(first) is None:
            self.model.survey()
        weight = None if first is None else self.model.weight_of(first)
        return self._slots.setdefault(weight.site.number if weight else -1, len(self._slots))

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        try:
            with adopter.serving(self):
                yield
        finally:
            for handles in list(self._handles.values()):
                for handle in handles:
                    handle.remove()
            self._handles.clear()

    @guarded(_UPDATES)
    def on_scaler(self, scaler: Any, optimizer: Any, steps: bool) -> None:
        self._watch.step.pause_tape()
        self.use_scaler(self._checker.scaler or scaler)
        if steps and self.turns is not None:
            self.turns.before_update(self.slot_of(optimizer), scaler)

    def use_scaler(self, scaler: Any) -> None:
        self._checker.scaler = scaler
        self._watch.use_scaler()

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> Arguments | None:
        update = self._start(optimizer, sys._getframe(1))
        if update is None:
            if not self.guard.is_on(_UPDATES):
                self._watch.answer_peers()
            return None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._take_turn(update)
            if update.is_dropped:
                self._skip_step_of(update)
            return None
        if self._watch.options.stops_updates:
            self._skip_step_of(update)
        watched = self._watched_closure(update, closure)
        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    @guarded(_UPDATES)
    def _start(self, optimizer: Any, frame: FrameType) -> Update | None:
        watch = self._watch
        if not watch.is_open or _native.is_replaying():
            return None
        watch.step.pause_tape()
        if self.model.in_capture():
            if watch.options.stops_updates:
                warn_once("a watch cannot stop an update in a CUDA graph")
            return None
        if internals.is_in_outer_step(frame, optimizer):  # A subclass has called its base's step().
            return None
        update = Update(optimizer, self.slot_of(optimizer), ops.source_of(frame))
        if self.turns is not None:
            self.turns.before_update(update.slot)
        return update

    def _take_turn(self, update: Update) -> None:
        self._watch.before_update(update)
        self._note_start(update)

    @guarded(_UPDATES)
    def _note_start(self, update: Update) -> None:
        if self._watch.is_open:
            self._checker.note_risk(self._watch.step, update)
            self._watch.step.phase = Phase.UPDATE

    def _watched_closure(self, update: Update, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The gradients do not exist until the closure has run."""
        runs = 0

        @patches.unseen
        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal runs
            runs += 1
            self._before_closure(is_again=runs > 1)
            loss = closure(*args, **kwargs)
            self._after_closure(update, loss)
            if update.is_dropped and not is_plain(update.optimizer):
                raise _Dropped(loss)
            return loss

        internals.never_compile(watched)
        return watched

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @guarded(_UPDATES)
    def _before_closure(self, is_again: bool) -> None:
        if self._watch.is_open:
            step = self._watch.step
            step.phase = Phase.INPUT
            if is_again and step.tape is not None:  # L-BFGS has moved the weights since.
                step.tape.forget()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_closure(self, update: Update, loss: Any) -> None:
        if self._watch.is_open:
            self.guard.run(_UPDATES, self._pause_tape)
            if isinstance(loss, Tensor):  # L-BFGS returns only the first of its losses.
                self._watch.check_losses(loss)
            self._take_turn(update)

    def _pause_tape(self) -> None:
        self._watch.step.pause_tape()

    @guarded(STOPPING)
    def _skip_step_of(self, update: Update) -> None:
        """Lets this one call of the optimizer's step end as soon as its update is dropped.

        Those of torch.optim pass over a weight with no gradient. Another may fail on one, or count
        the step all the same.
        """
        optimizer = update.optimizer
        if is_plain(optimizer):
            return

        def step(original: Any, one: Any, /, *args: Any, **kwargs: Any) -> Any:
            if one is not optimizer:
                return original(one, *args, **kwargs)
            patch.undo()
            if update.is_dropped:
                return None
            put_back = _keep_for_several_closures(optimizer)
            try:
                return original(one, *args, **kwargs)
            except _Dropped as dropped:
                put_back()
                return dropped.loss
            except NonFiniteError:
                put_back()
                raise

        patch = internals.wrap(internals.cell_of_step(optimizer), "cell_contents", step)

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._note_end(optimizer, sys._getframe(1)) and self.turns is not None:
            self.turns.after_update()

    @guarded(_UPDATES)
    def _note_end(self, optimizer: Any, frame: FrameType) -> bool:
        watch = self._watch
        if not watch.is_open or _native.is_replaying() or self.model.in_capture():
            return False
        if internals.is_in_outer_step(frame, optimizer):
            return False
        watch.after_update()
        watch.step.phase = Phase.INPUT
        if watch.step.tape is not None:
            watch.step.tape.note_update()
        return True


def is_plain(optimizer: Any) -> bool:
    """Whether its step is known to change only the weights that have gradients, and their state."""
    kind = type(optimizer)
    return kind.__module__.startswith("torch.optim") and kind is not torch.optim.LBFGS


def _keep_for_several_closures(optimizer: Any) -> Callable[[], None]:
    """L-BFGS changes the weights and its state between the runs of its closure."""
    if not isinstance(optimizer, torch.optim.LBFGS):
        return lambda: None
    weights = [(x, x.detach().clone()) for x in parameters_in(optimizer)]
    # It changes lists in place, and of its tensors only the last gradient.
    states = {
        key: {k: x.clone() if isinstance(x, Tensor) else copy.copy(x) for k, x in state.items()}
        for key, state in optimizer.state.items()
    }

    def put_back() -> None:
        for weight, old in weights:
            weight.data.copy_(old)
        optimizer.state.clear()
        optimizer.state.update(states)

    return put_back


class _Adopter:
    """Gives an optimizer that no watch has to the watch whose weights it trains."""

    def __init__(self) -> None:
        self.guard = Guard(tell_newest_writer)
        self.everyone: list[Updates] = []
        # `run --watch` takes each optimizer first, and may open a watch for it.
        self.first: Callable[[Any], object] | None = None
        self._owners: weakref.WeakKeyDictionary[Any, list[Updates]] = weakref.WeakKeyDictionary()
        self._hooks: contextlib.ExitStack | None = None

    def update_hooks(self) -> None:
        self._owners.clear()
        if (self.everyone or self.first) and self._hooks is None:
            self._hooks = contextlib.ExitStack()
            hook = compiled.optimizer_hook(lambda optimizer, *_: self.on_step(optimizer))
            self._hooks.enter_context(torch_optimizer.register_optimizer_step_pre_hook(hook))
            self._hooks.enter_context(scalers.hearing_steps(self._on_scaler))
        elif not (self.everyone or self.first) and self._hooks is not None:
            self._hooks.close()
            self._hooks = None

    @contextlib.contextmanager
    def serving(self, updates: Updates) -> Iterator[None]:
        try:
            self.everyone = [*self.everyone, updates]
            self.update_hooks()
            yield
        finally:
            self.everyone = [other for other in self.everyone if other is not updates]
            self.update_hooks()

    @guarded(_ADOPTING)
    def on_step(self, optimizer: Any) -> None:
        self.owners_of(optimizer)

    @guarded(_ADOPTING)
    def _on_scaler(self, scaler: Any, optimizer: Any, steps: bool) -> None:
        optimizer = scalers.layers_of(optimizer)[-1]
        if isinstance(optimizer, torch.optim.Optimizer):
            for owner in self.owners_of(optimizer):
                owner.on_scaler(scaler, optimizer, steps)

    def owners_of(self, optimizer: Any) -> list[Updates]:
        if _native.is_replaying():
            return []
        if self.first is not None:
            self.first(optimizer)
        owners = self._owners.get(optimizer)
        if owners is None:
            owners = [updates for updates in self.everyone if updates.has(optimizer)]
            if not owners and (best := self.best_for(optimizer)) is not None:
                best.guard.run(_ADOPTING, best.add, optimizer)
                owners = [best]
            self._owners[optimizer] = owners
        return owners

    def best_for(self, optimizer: Any) -> Updates | None:
        """The watch that has most of the optimizer's trained weights. Of equals, the newest."""
        trained = [x for x in parameters_in(optimizer) if x.requires_grad]

        def share_of(updates: Updates) -> int:
            share = updates.model.count_of(trained)
            if share < len(trained) and updates.has_run_model:  # It may have new parameters.
                updates.guard.run(EVERYTHING, updates.model.survey)
                share = updates.model.count_of(trained)
            return share

        best, most = None, 0
        for updates in reversed(self.everyone):
            if most < len(trained) and (share := share_of(updates)) > most:
                best, most = updates, share
        return best


adopter = _Adopter()

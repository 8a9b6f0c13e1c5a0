"""Gives a watch its turn before and after each update of its model, by whichever optimizer."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import calls, compiled, internals, recorder
from summaryd._backends.torch.model import Model
from summaryd._backends.torch.stopping import Dropped, Stopper, Update, is_plain
from summaryd._process import frames, patches
from summaryd._process.errors import warn_once
from summaryd._process.guard import guarded
from summaryd._process.weak import WeakMap
from summaryd._watch.backend import STOPPING
from summaryd._watch.checks import Phase
from summaryd._watch.watch import Watch

_UPDATES = "updates are no longer seen, so they are checked only afterwards and none is stopped"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Turns(Protocol):
    """For a trainer that finds the ends of steps by the updates. Its methods are guarded."""

    def before_update(self, slot: int, scaler: Any = None) -> None: ...
    def after_update(self) -> None: ...


class Updates:
    def __init__(self, watch: Watch, model: Model, checker: Any) -> None:
        self.watch, self.guard, self.model, self._checker = watch, watch.guard, model, checker
        self.turns: Turns | None = None
        self.has_stepped = False  # An optimizer or its scaler has.
        self._stopper = Stopper(watch.guard)
        self._handles: WeakMap[list[Any]] = WeakMap()
        self._slots: dict[frozenset[int], int] = {}  # By the sites of an optimizer's weights.
        self._slot_of: WeakMap[int] = WeakMap()
        self._hooks = compiled.optimizer_hook(self._before), compiled.optimizer_hook(self._after)
        watch.undo.callback(self.remove_hooks)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._checker.has_optimizer)

    def pass_over_optimizers(self) -> None:
        """For a job that has an optimizer, and updates by hand all the same."""
        self._checker.has_optimizer = False

    def add(self, optimizer: Any) -> None:
        """The hooks are the optimizer's own, so that ours follow those that it has already."""
        self._checker.has_optimizer = True
        hooks, handles = internals.hooks_before_step(optimizer), self._handles.get(optimizer)
        # One with no hooks only wraps another, which is found at its first step.
        if hooks is not None and not (handles and handles[0].id in hooks):
            self._handles[optimizer] = [
                optimizer.register_step_pre_hook(self._hooks[0]),
                optimizer.register_step_post_hook(self._hooks[1]),
            ]
            self.model.add_optimizer(optimizer)

    def slot_of(self, optimizer: Any) -> int:
        """A number for the optimizer's part in a step, which it keeps.

        It takes over from one with the same weights, or in mid-training from one with some of them.
        """
        if (slot := self._slot_of.get(optimizer)) is None:
            own = frozenset(weight.site.number for weight, _ in self.model.weights_of(optimizer))
            slots = self._slots
            if own not in slots and self.watch.numbers.count:
                earlier = next((other for other in slots if not other.isdisjoint(own)), None)
                if earlier is not None:
                    slots[own] = slots.pop(earlier)
            slot = self._slot_of[optimizer] = slots.setdefault(own, len(slots))
        return slot

    def remove_hooks(self) -> None:
        """A running step would fail if its hooks changed, so ours stay there, and do nothing."""
        running = set(map(id, internals.stepping_optimizers(sys._getframe())))
        for optimizer, handles in list(self._handles.items()):
            self._stopper.withdraw(optimizer)
            for handle in handles if id(optimizer) not in running else ():
                handle.remove()
        self._handles.clear()

    @guarded(_UPDATES)
    def on_scaler(self, scaler: Any, optimizer: Any, steps: bool) -> None:
        self.has_stepped = True
        self._checker.use_scaler(scaler)
        if steps and self.turns is not None:
            self.turns.before_update(self.slot_of(optimizer), scaler)

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> Arguments | None:
        update = self._start(optimizer, sys._getframe(1))
        if update is None:
            if not self.guard.is_on(_UPDATES):
                self.watch.answer_peers()
            return None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._check_given_loss(args[1:], kwargs)
            self._take_turn(update)
            self._prepare_to_stop(update, has_closure=False)
            return None
        update.has_closure = True
        self._prepare_to_stop(update, has_closure=True)
        watched = self._watched_closure(update, closure)
        if len(args) > 1:
            return (args[0], watched, *args[2:]), kwargs
        return args, {**kwargs, "closure": watched}

    @guarded(_UPDATES)
    def _start(self, optimizer: Any, frame: FrameType) -> Update | None:
        watch = self.watch
        if not watch.is_open or _native.is_replaying():
            return None
        if self.model.in_capture():
            if watch.options.stops_updates:
                warn_once("a watch cannot stop an update in a CUDA graph")
            return None
        outer = internals.stepping_optimizers(frame)[1:]
        if any(x is optimizer for x in outer):  # A subclass has called its base's step().
            return None
        weights, self.has_stepped = self.model.weights_of(optimizer), True
        update = Update(optimizer, self.slot_of(optimizer), weights, tuple(frames.frames_of(frame)))
        if watch.step.tape is not None:
            watch.step.tape.follow_this_thread()
        if self.turns is not None and self._takes_turns(outer):
            self.turns.before_update(update.slot)
        return update

    def _takes_turns(self, outer: list[Any]) -> bool:
        """An update inside another's step is checked, but it is a part of that one's turn."""
        return not any(x in self._handles for x in outer)

    @guarded(_UPDATES)
    def _check_given_loss(self, args: Any, kwargs: Any) -> None:
        """An optimizer that is given the loss may compute the gradients itself."""
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor) and value.grad_fn is not None and value.numel() == 1:
                self.watch.check_losses(value)

    def _take_turn(self, update: Update) -> None:
        self.watch.before_update(update)
        self._note_start(update)

    @guarded(_UPDATES)
    def _note_start(self, update: Update) -> None:
        if self.watch.is_open:
            self._checker.note_risk(self.watch.step, update)
            self.watch.step.phase = Phase.UPDATE

    def _watched_closure(self, update: Update, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The gradients do not exist until the closure has run."""
        runs = 0

        @patches.unseen
        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal runs
            runs += 1
            self._before_closure(update, is_again=runs > 1)
            loss = closure(*args, **kwargs)
            self._after_closure(update, loss)
            if update.is_dropped and update.can_leave:
                raise Dropped(loss)
            return loss

        internals.never_compile(watched)
        return watched

    @internals.outside_compiler
    @guarded(_UPDATES)
    def _before_closure(self, update: Update, is_again: bool) -> None:
        if self.watch.is_open:
            step = self.watch.step
            step.phase = Phase.INPUT
            update.note_closure(is_again)
            recorder.thread.recorder.leave_update(running=math.inf)
            if is_again and step.tape is not None:  # L-BFGS has moved the weights since.
                step.tape.forget()
                step.tape.begin(step)
                step.tape.recorder.cut(step.tape)

    @internals.outside_compiler
    def _after_closure(self, update: Update, loss: Any) -> None:
        recorder.thread.recorder.enter_update()
        if self.watch.is_open:
            if isinstance(loss, Tensor):  # L-BFGS returns only the first of its losses.
                self.watch.check_losses(loss)
            self._take_turn(update)

    @guarded(STOPPING)
    def _prepare_to_stop(self, update: Update, has_closure: bool) -> None:
        if self.watch.options.stops_updates and not is_plain(update.optimizer):
            self._stopper.prepare(update, has_closure)

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._note_end(optimizer, sys._getframe(1)) and self.turns is not None:
            self.turns.after_update()

    @guarded(_UPDATES)
    def _note_end(self, optimizer: Any, frame: FrameType) -> bool:
        watch = self.watch
        if not watch.is_open or _native.is_replaying() or self.model.in_capture():
            return False
        outer = internals.stepping_optimizers(frame)[1:]
        if any(x is optimizer for x in outer):
            return False
        watch.after_update()
        watch.step.return_gradients()
        calls.thread.trained = {}
        watch.step.phase = Phase.INPUT
        if watch.step.tape is not None:
            watch.step.tape.note_update()
        return self._takes_turns(outer)

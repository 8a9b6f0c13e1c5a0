"""Gives each optimizer to the watch whose weights it trains, whenever the job makes it."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import optimizer as torch_optimizer

from summaryd import _native
from summaryd._backends.torch import calls, compiled, recorder, scalers
from summaryd._backends.torch.model import parameters_in
from summaryd._backends.torch.updates import Updates
from summaryd._process.guard import guarded
from summaryd._process.weak import WeakMap
from summaryd._writer import port

_ADOPTING = "new optimizers are no longer found, so their updates are neither checked nor stopped"


class _Adopter:
    """Its cost for each optimizer does not grow with the number of watches."""

    def __init__(self) -> None:
        self.guard, self._lock = port.guard_for(), threading.RLock()
        self._by_watch: dict[int, Updates] = {}  # By the id of the watch.
        self._by_parameter: dict[int, Updates] = {}  # A shared parameter goes to the newest.
        self._owners: WeakMap[list[Updates]] = WeakMap()
        self._strangers: WeakMap[int] = WeakMap()  # No watch has any of their so many weights.
        self._latest = 0  # The id of the watch that last opened, or last had an update.
        self._first: Callable[[Any], object] | None = None
        self._hooks: contextlib.ExitStack | None = None

    def tell_first(self, listener: Callable[[Any], object]) -> None:
        """The listener hears of each update before any watch, and so may open a watch for it."""
        self._first = listener
        self._update_hooks()

    def _update_hooks(self) -> None:
        with self._lock:
            if (self._by_watch or self._first) and self._hooks is None:
                self._hooks = contextlib.ExitStack()
                hook = compiled.optimizer_hook(lambda optimizer, *_: self._on_step(optimizer))
                self._hooks.enter_context(torch_optimizer.register_optimizer_step_pre_hook(hook))
                hook = compiled.optimizer_hook(lambda *_: self._after_step())
                self._hooks.enter_context(torch_optimizer.register_optimizer_step_post_hook(hook))
                self._hooks.enter_context(scalers.hearing_steps(self._on_scaler))
            elif not (self._by_watch or self._first) and self._hooks is not None:
                self._hooks.close()
                self._hooks = None

    @contextlib.contextmanager
    def serving(self, updates: Updates) -> Iterator[None]:
        self.guard.off.clear()  # The new watch's writer may not have heard of an earlier failure.
        keys: set[int] = set()
        updates.model.on_change.append(functools.partial(self._index, updates, keys))
        try:
            self._latest = id(updates.watch)
            self._by_watch[self._latest] = updates
            self._index(updates, keys)
            self._update_hooks()
            yield
        finally:
            del self._by_watch[id(updates.watch)]
            self._index(updates, keys)
            self._update_hooks()

    def _index(self, updates: Updates, keys: set[int]) -> None:
        """`keys` has the ids that the index holds for the watch. This brings both up to date."""
        new = updates.model.parameter_ids() if id(updates.watch) in self._by_watch else set()
        with self._lock:
            if new - keys:
                self._strangers.clear()
            for key in keys - new:
                if self._by_parameter.get(key) is updates:
                    del self._by_parameter[key]
            self._by_parameter.update(dict.fromkeys(new, updates))
        keys.clear()
        keys |= new

    def give(self, optimizer: Any, updates: Updates) -> None:
        updates.add(optimizer)
        self._owners[optimizer] = [*self._open_owners(optimizer, but=updates), updates]

    def _open_owners(self, optimizer: Any, but: Updates | None = None) -> list[Updates]:
        return [x for x in self._owners.get(optimizer, ()) if x.watch.is_open and x is not but]

    def in_training(self) -> list[Updates]:
        """Those whose models this thread has called with gradients since its last update."""
        return list(filter(None, map(self._by_watch.get, calls.thread.trained)))

    def best_for(self, optimizer: Any) -> Updates | None:
        """The watch that has most of the optimizer's trained weights."""
        trained = [x for x in parameters_in(optimizer) if x.requires_grad]
        shares = self._shares_of(trained)
        if shares.total() < len(trained):  # A model that is in use may have new parameters.
            for updates in {*self.in_training(), self._by_watch.get(self._latest)}:
                if updates is not None:
                    updates.model.survey()
            shares = self._shares_of(trained)
        return shares.most_common(1)[0][0] if shares else None

    def owner_of(self, weights: list[Any]) -> Updates | None:
        return next(iter(self._shares_of(weights)), None)

    def _shares_of(self, parameters: list[Any]) -> collections.Counter[Updates]:
        found = ((self._by_parameter.get(id(x)), x) for x in parameters)
        return collections.Counter(one for one, x in found if one and one.model.weight_of(x))

    @guarded(_ADOPTING)
    def _on_step(self, optimizer: Any) -> None:
        if calls.thread.replay is not None:
            calls.thread.replay.before_update()
        self._owners_of(optimizer)
        recorder.thread.recorder.enter_update()

    @guarded(_ADOPTING)
    def _after_step(self) -> None:
        recorder.thread.recorder.leave_update(running=1)

    @guarded(_ADOPTING)
    def _on_scaler(self, scaler: Any, optimizer: Any, steps: bool) -> None:
        optimizer = scalers.layers_of(optimizer)[-1]
        if isinstance(optimizer, torch.optim.Optimizer):
            for owner in self._owners_of(optimizer):
                owner.on_scaler(scaler, optimizer, steps)

    def _owners_of(self, optimizer: Any) -> list[Updates]:
        if _native.is_replaying():
            return []
        if self._first is not None:
            self._first(optimizer)
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        if not self._open_owners(optimizer) and self._strangers.get(optimizer) != count:
            if (best := self.best_for(optimizer)) is None:
                self._strangers[optimizer] = count
            else:
                self.give(optimizer, best)
        for owner in (owners := self._open_owners(optimizer)):
            owner.add(optimizer)  # A second call of `__init__` takes its hooks off.
            self._latest = id(owner.watch)
        return owners


adopter = _Adopter()

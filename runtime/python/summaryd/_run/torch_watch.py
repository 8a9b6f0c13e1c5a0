"""`summaryd run --watch` for PyTorch: places a watch, and finds its losses and its steps."""

from __future__ import annotations

import functools
import os
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import optimizer as torch_optimizer

from summaryd import _dispatch as dispatch
from summaryd._backends.torch import calls, compiled, internals, ranks, tensors
from summaryd._process.errors import warn_once
from summaryd._run import settings, torch_models
from summaryd._watch import engine
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter

# A script may make an optimizer in each step. After this many starts, a start waits until the
# script has run for 20 times as long as the last one took.
_FREE_STARTS = 10
_FOLDER_KEY = "summaryd/run/folder"


class _Steps:
    """Numbers and ends the steps. One step holds at most one update of each optimizer."""

    def __init__(self, watch: Any, optimizers: list[Any]) -> None:
        self._watch, self._counter = watch, torch_models.find_step_counter()
        self._expected, self._updated = set(map(id, optimizers)), set[int]()
        self._has_ended = True
        if self._counter is not None:
            watch.next_step = self._counter()

    def before_update(self, optimizer: Any) -> None:
        is_repeat = id(optimizer) in self._updated
        if is_repeat:
            self._expected, self._updated = self._updated, set()
        if self._counter is not None:
            if self._has_ended or is_repeat:
                self._watch.next_step = self._counter()
        elif is_repeat and not self._has_ended:  # An optimizer has sat the last step out.
            self._watch.shift_step(1)
        elif self._updated and self._has_ended:  # It was ended before this optimizer's turn.
            self._watch.shift_step(-1)
        self._updated.add(id(optimizer))
        self._has_ended = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after_update(self) -> None:
        if not self._has_ended and (self._expected <= self._updated or self._watch.is_troubled):
            self._has_ended = True
            self._watch.step()


class _AutoWatch:
    def __init__(self) -> None:
        # Each optimizer, and whether the next watch is to have it.
        self._optimizers: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._watch: Any = None
        self._steps: _Steps | None = None
        self._watched: set[int] = set()  # The ids of the optimizers.
        self._trained: set[int] = set()  # The ids of the parameters of new optimizers.
        self._models: list[nn.Module] = []
        self._next_steps: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._is_listening = self._is_in_scaler = self._is_in_backward = False
        self._updating: Any = None
        self._scaled: weakref.ref[Tensor] | None = None
        self._starts, self._next_start, self._watches_opened = 0, 0.0, 0
        torch_optimizer.register_optimizer_step_pre_hook(
            compiled.optimizer_hook(self._before_update)
        )
        torch_optimizer.register_optimizer_step_post_hook(
            compiled.optimizer_hook(self._after_update)
        )
        _wrap(torch.autograd, "backward", self._backward)
        _wrap(GradScaler, "scale", self._scale)
        _wrap(GradScaler, "step", self._scaler_step)
        _wrap(GradScaler, "update", self._scaler_update)

    def add(self, optimizer: Any) -> None:
        """The watch starts at the model's next call, when the script has placed and wrapped it."""
        for old in self._optimizers:  # It may be of a sweep's last trial. If not, it comes back.
            self._optimizers[old] &= id(old) not in self._watched
        self._optimizers[optimizer] = True
        self._trained |= torch_models.trained_by([optimizer])
        if not self._is_listening:
            self._is_listening = True
            calls.listen(self, first=True)

    def enter(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        if self._trained and not self._trained.isdisjoint(map(id, module.parameters())):
            self._start()

    def leave(self, module: nn.Module, args: Any, frame: FrameType, output: Any) -> None:
        pass

    def _start(self) -> None:
        started = time.monotonic()
        if started < self._next_start or internals.in_backward():
            return
        self._trained = set()
        try:
            self._replace_watch()
        except Exception as error:
            self._optimizers.clear()
            warn_once(f"--watch cannot watch this script: {error}")
        self._watches_opened, self._starts = engine.opened, self._starts + 1
        if self._starts >= _FREE_STARTS:
            self._next_start = time.monotonic() + 20 * (time.monotonic() - started)

    def _replace_watch(self) -> None:
        if self._watch is not None:
            self._next_steps.update(dict.fromkeys(self._models, self._watch.next_step))
            self._watch.close()
            self._watch, self._steps, self._watched, self._models = None, None, set(), []
        self._leave_own_watches_alone()
        if not (optimizers := [one for one, is_wanted in self._optimizers.items() if is_wanted]):
            return
        trained = torch_models.trained_by(optimizers)
        models = torch_models.find_models(trained)
        model, writer = torch_models.as_one_model(models), _writer()
        self._watch = dispatch.watch(model, optimizers, writer=writer, **settings.OPTIONS)
        self._watch.shift_step(max((self._next_steps.get(one, 0) for one in models), default=0))
        self._steps, self._watched = _Steps(self._watch, optimizers), set(map(id, optimizers))
        self._models = models
        if not (ranks.is_distributed() and dist.get_rank()):
            names = (
                [type(model).__name__] if len(models) == 1 else list(dict(model.named_children()))
            )
            if strays := len(trained.difference(map(id, model.parameters()))):
                names.append(f"{strays} parameter{'s' * (strays > 1)} of no module")
            by = " and ".join(dict.fromkeys(type(one).__name__ for one in optimizers))
            settings.announce(f"{' and '.join(names)}, trained by {by}", str(writer.log_dir))

    def _leave_own_watches_alone(self) -> None:
        for watch in engine.open_watches():
            models = [model for model in watch.models if isinstance(model, nn.Module)]
            held = {id(x) for model in models for x in model.parameters()}
            for optimizer in list(self._optimizers):
                if not held.isdisjoint(torch_models.trained_by([optimizer])):
                    del self._optimizers[optimizer]
                    settings.note_found()

    def _catch_up(self, optimizer: Any = None) -> None:
        """For a model whose calls were missed, a new watch of the script's, or a closed writer."""
        is_missed = optimizer is not None and optimizer in self._optimizers
        if is_missed and id(optimizer) in self._watched:
            is_missed = not self._watch.is_open
        if is_missed:
            self._optimizers[optimizer] = True
        if self._trained or is_missed or engine.opened != self._watches_opened:
            self._start()
        if self._is_listening and not self._trained and optimizer is not None:
            self._is_listening = False
            calls.forget(self)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_loss(self, value: Any) -> None:
        self._catch_up()
        for loss in tensors.tensors_in(value) if self._watch is not None else ():
            if loss.numel() == 1 and not (self._scaled and self._scaled() is loss):
                self._watch.loss(loss)

    def _backward(
        self, backward: Callable[..., Any], losses: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_in_backward or calls.replaying or internals.in_backward():
            return backward(losses, *args, **kwargs)
        self._note_loss(losses)
        self._is_in_backward = True
        try:
            return backward(losses, *args, **kwargs)
        finally:
            self._is_in_backward = False

    def _scale(self, scale: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        """A scaled loss may overflow with no harm, so the loss is checked before that."""
        if scaler.is_enabled():
            self._note_loss(outputs)
        scaled = scale(scaler, outputs)
        if scaler.is_enabled() and isinstance(scaled, Tensor):
            self._scaled = weakref.ref(scaled)
        return scaled

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if calls.replaying or self._is_in_scaler:
            return
        self._catch_up(optimizer)
        # A subclass's step() may call that of its base, with the hooks again.
        if self._steps and id(optimizer) in self._watched and self._updating != id(optimizer):
            self._updating = id(optimizer)
            self._steps.before_update(optimizer)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if calls.replaying or self._is_in_scaler:
            return
        self._updating = None
        if self._steps and id(optimizer) in self._watched:
            self._steps.after_update()

    def _scaler_step(
        self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A scaler may not call the optimizer at all. Its step ends when it has a new scale."""
        if scaler.is_enabled():
            self._before_update(getattr(optimizer, "optimizer", optimizer))
        self._is_in_scaler = scaler.is_enabled()
        try:
            return step(scaler, optimizer, *args, **kwargs)
        finally:
            self._is_in_scaler, self._updating = False, None

    def _scaler_update(
        self, update: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any
    ) -> None:
        update(scaler, *args, **kwargs)
        if self._steps and scaler.is_enabled():
            self._steps.after_update()


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (not args and name == "backward"):
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    setattr(owner, name, torch.compiler.disable(wrapper, recursive=False))  # type: ignore[no-untyped-call]


def _writer() -> SummaryWriter:
    """Often only rank 0 has a writer. The other ranks then join its run."""
    if not ranks.is_distributed():
        return settings.writer()
    store, rank = internals.store_of(dist.group.WORLD), dist.get_rank()
    if rank == 0:
        writer = settings.writer(rank=0)
        store.set(_FOLDER_KEY, os.fsencode(port.Port(writer).folder))
        return writer
    is_known = port.find() is None and ranks.wait_for_key(store, _FOLDER_KEY)
    return settings.writer(os.fsdecode(store.get(_FOLDER_KEY)) if is_known else None, rank)


_instance = functools.cache(_AutoWatch)


def add(optimizer: Any) -> None:
    """Takes each optimizer that the script makes."""
    _instance().add(optimizer)

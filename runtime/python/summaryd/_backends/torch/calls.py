"""Tells each watch of the calls of its modules, through one patch of `Module.__call__`.

Hooks on the modules would be copied by deepcopy, break torch.save, and turn off the Transformer's
fast path. Global hooks would send each call another way through PyTorch, which moves its warnings.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from summaryd import _native
from summaryd._backends.torch import internals, recorder, tensors
from summaryd._process import patches
from summaryd._process.guard import guarded
from summaryd._watch import watch
from summaryd._writer import port

_ROUTING = "the calls of modules are no longer seen, so no layer is checked and no step is replayed"

DEEP = 50  # Modules inside one another.


class Call(Protocol):
    """A running call of a watched module."""

    @property
    def listener(self) -> Listener: ...


class Listener(Protocol):
    """Its methods are guarded. Those that return None have no interest in the call."""

    def module_ids(self) -> list[int]: ...
    def enter(
        self, module: nn.Module, args: Any, kwargs: Any, recorded: recorder.Call | None
    ) -> Call | None:
        """`recorded` is set if the call is an entry of the tape, or may become one."""

    def enter_inner(self, outer: Any, module: nn.Module) -> Call | None:
        """For a call inside `outer`. Returns `outer` to pass over one of its own modules."""

    def leave(self, call: Any, args: Any, kwargs: Any, output: Any) -> None: ...


class Replay(Protocol):
    def call_module(self, original: Any, module: nn.Module, args: Any, kwargs: Any) -> Any: ...
    def before_update(self) -> None: ...


class _Thread(threading.local):
    call: Any = None  # The innermost running call of a watched module.
    replay: Replay | None = None

    def __init__(self) -> None:
        # The ids of the watches whose models it has called with gradients since its last update.
        self.trained: dict[int, None] = {}


thread = _Thread()
recorder.Recorder.running_layer = staticmethod(lambda: thread.call and thread.call.layer.name)


class _Router:
    def __init__(self) -> None:
        self.guard = port.guard_for()
        self.listeners: dict[Listener, set[int]] = {}  # Each with its keys in `by_module`.
        self.by_module: dict[int, tuple[Listener, ...]] = {}  # The newest gets the call.
        self.observers: list[Callable[[nn.Module], object]] = []
        self.is_recording = False
        self._patch: patches.Patch | None = None
        self.lock = threading.RLock()

    def update_patch(self) -> None:
        with self.lock:
            is_needed = bool(self.listeners or self.observers or self.is_recording)
            if is_needed and self._patch is None:
                self._patch = _patch_calls()
            elif not is_needed and self._patch is not None:
                self._patch.undo()
                self._patch = None

    @guarded(_ROUTING)
    def listener_for(self, module: nn.Module) -> Listener | None:
        if watch.dropped:
            watch.close_dropped()
        for observer in tuple(self.observers):
            observer(module)
        if not (listeners := self.by_module.get(id(module))):
            keys = id(unwrapped(module)), internals.original_of(module)
            listeners = next(filter(None, map(self.by_module.get, keys)), None)
        if listeners and self.is_recording and torch.is_grad_enabled():
            recorder.thread.recorder.start()  # Any thread may train.
        return listeners[-1] if listeners else None


_router = _Router()


def _patch_calls() -> patches.Patch:
    original: Any = nn.Module.__call__
    patch: patches.Patch | None = None  # Another thread may call the wrapper before this is set.

    # It does not use `patches.wrap`, whose second frame would count against the recursion limit.
    @functools.wraps(original)
    @patches.unseen
    def wrapper(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # torch.compile traces up to here, finds nothing to do, and so leaves no guard or break.
        if (
            internals.is_being_compiled()
            or not (patch and patch.is_on)
            or internals.is_in_traced_code()
        ):
            return original(module, *args, **kwargs)
        if thread.replay is not None:
            return thread.replay.call_module(original, module, args, kwargs)
        outer = thread.call
        # Most calls are of a plain layer inside another, and cost no more than its check in C++.
        layer = outer and outer.quick.get(id(module))
        if layer and layer.module() is module and not internals.buffers_of(module):
            order, inside = _native.next_order(), outer.inside
            try:
                inside.append(layer)
                if len(inside) == DEEP:
                    make_room_for_our_frames()
                output = original(module, *args, **kwargs)
            finally:
                inside.pop()
            outer.shared.quick_calls += 1
            if not tensors.READER.passes_output(output, outer.trace, layer.output.number):
                outer.listener.leave_quick(outer, module, order, (args, kwargs), output)
            return output
        recorded, output, has_failed = None, None, True
        call = outer and outer.listener.enter_inner(outer, module)
        try:
            if call is None:
                listener = _router.listener_for(module)
                recorded = recorder.thread.recorder.enter(module, args, kwargs)
                call = listener and listener.enter(module, args, kwargs, recorded)
            thread.call = call or outer
            output, has_failed = original(module, *args, **kwargs), False
            return output
        finally:
            thread.call = outer
            if recorded is not None:
                _leave_recorded(recorded, call, output, has_failed)
            elif call is not None and call is not outer:
                call.listener.leave(call, args, kwargs, output)

    internals.never_compile(wrapper)
    patch = patches.Patch(nn.Module, "__call__", wrapper)
    return patch


def make_room_for_our_frames() -> None:
    """The patch makes each module's call half as deep again, which a recursive model would feel."""
    global _raised_limit
    if sys.getrecursionlimit() != _raised_limit:
        _raised_limit = sys.getrecursionlimit() * 3 // 2 + 100
        sys.setrecursionlimit(_raised_limit)


_raised_limit = 0


def _leave_recorded(recorded: recorder.Call, call: Any, output: Any, has_failed: bool) -> None:
    own, module, args, kwargs = recorded.recorder, recorded.function, recorded.args, recorded.kwargs
    try:
        own.note_output(recorded, output, has_failed)
        if call is None and own.scout is not None and not has_failed:
            own.scout.after_call(module, output)
            # The scout may have opened a watch, which then hears of the whole call at once.
            listener = _router.by_module.get(id(unwrapped(module)))
            call = listener and listener[-1].enter(module, args, kwargs, recorded)
        if call:
            call.listener.leave(call, args, kwargs, output)
        elif recorded.entry is not None and own.followers and not recorded.entry.grad_enabled:
            own.followers[-1].after_bad_call(module, (args, kwargs), output)
    finally:
        own.leave(recorded)


def record(on: bool) -> None:
    """Has the recorders told of each outermost call of any module."""
    _router.is_recording = on
    _router.update_patch()


def note_modules(listener: Listener, keys: Iterable[int] | None = None) -> None:
    """Call it again when the listener's modules have changed."""
    with _router.lock:
        by_module, old = _router.by_module, _router.listeners.get(listener)
        if old is None:
            return
        new = _router.listeners[listener] = set(listener.module_ids() if keys is None else keys)
        for key in new - old:
            by_module[key] = (*by_module.get(key, ()), listener)
        for key in old - new:
            if others := tuple(other for other in by_module.pop(key) if other is not listener):
                by_module[key] = others


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _router.guard.off.clear()  # The new watch's writer may not have heard of an earlier failure.
    _router.listeners[listener] = set()
    try:
        note_modules(listener)
        _router.update_patch()
        yield
    finally:
        note_modules(listener, ())
        del _router.listeners[listener]
        _router.update_patch()


def observe(observer: Callable[[nn.Module], object], on: bool) -> None:
    """An observer hears of a call before any watch does, and so may open a watch for it."""
    others = [other for other in _router.observers if other != observer]
    _router.observers = others + [observer] * on
    _router.update_patch()


def named_modules(model: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """The modules, named as they would be with nothing compiled."""
    return [
        (internals.without_wrappers(name), module)
        for name, module in model.named_modules(prefix=prefix)
        if internals.uncompiled(module) is module
    ]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module that torch.compile's wrapper or nn.DataParallel runs."""
    module = internals.uncompiled(module)
    return internals.uncompiled(module.module) if isinstance(module, nn.DataParallel) else module

"""One pair of global module hooks, which tells each watch of the calls of modules.

Hooks on the modules themselves would be copied by deepcopy, break torch.save, and turn off the
Transformer's fast path.
"""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from summaryd._backends.torch import internals

_COMPILE_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"


class Listener(Protocol):
    def enter(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        """`frame` is that of the call. It has the `kwargs`, which no global hook is given."""

    def leave(self, module: nn.Module, args: Any, frame: FrameType, output: Any) -> None: ...


_listeners: list[Listener] = []
_handles: list[Any] = []
_filters: list[Any] = []
# While a step is replayed, this listener is the only one that is told, and taps do nothing.
replaying: Listener | None = None


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules, named as they would be with nothing compiled."""
    return [
        (internals.without_wrappers(name), module)
        for name, module in model.named_modules()
        if internals.uncompiled(module) is module
    ]


def unwrapped(module: nn.Module) -> nn.Module:
    """The module that torch.compile's wrapper or nn.DataParallel runs."""
    module = internals.uncompiled(module)
    return internals.uncompiled(module.module) if isinstance(module, nn.DataParallel) else module


# Under torch.compile each hook is traced, finds nothing to do, and so leaves no guard or break.
def _before(module: nn.Module, args: tuple[Any, ...]) -> None:
    if torch.compiler.is_compiling() or internals.is_jit_tracing():
        return
    for listener in (replaying,) if replaying else _listeners:
        listener.enter(module, args, sys._getframe(1))


def _after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if torch.compiler.is_compiling() or internals.is_jit_tracing():
        return
    for listener in (replaying,) if replaying else _listeners:
        listener.leave(module, args, sys._getframe(1), output)


def listen(listener: Listener, first: bool = False) -> None:
    """A listener that is `first` may add and remove the others while it is told of a call."""
    _listeners.insert(0 if first else len(_listeners), listener)
    if not _handles:
        _handles.append(torch_module.register_module_forward_pre_hook(_before))
        _handles.append(torch_module.register_module_forward_hook(_after, always_call=True))
        # It warns of hooks that fire twice, which ours expect.
        warnings.filterwarnings("ignore", _COMPILE_WARNING)
        _filters.append(warnings.filters[0])


def forget(listener: Listener) -> None:
    _listeners.remove(listener)
    while _handles and not _listeners:
        _handles.pop().remove()
    while _filters and not _listeners:
        if (ours := _filters.pop()) in warnings.filters:
            warnings.filters.remove(ours)  # type: ignore[attr-defined]

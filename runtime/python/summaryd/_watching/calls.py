"""One pair of global module hooks, which tells each watch of its own modules' calls.

Hooks on the modules themselves would be copied by deepcopy, break torch.save, and turn off the
Transformer's fast path.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules import module as torch_module

_COMPILE_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"


class Listener(Protocol):
    def enter(self, module: nn.Module, args: tuple[Any, ...], frame: Any) -> None:
        """`frame` is that of the call, whose `kwargs` no global hook is given."""

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None: ...


_listeners: dict[int, tuple[Listener, ...]] = {}  # By the id of a module.
_handles: list[Any] = []
_filters: list[Any] = []


def unwrapped(module: nn.Module) -> nn.Module:
    """The module behind torch.compile's wrapper."""
    children = module._modules  # A script module's is no dict, and has no get().
    inner = children["_orig_mod"] if "_orig_mod" in children else None  # noqa: SIM401
    return module if inner is None else inner


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """As they would be named with nothing compiled."""
    return [
        (".".join(part for part in name.split(".") if part != "_orig_mod"), module)
        for name, module in model.named_modules()
        if unwrapped(module) is module
    ]


def _of(module: nn.Module) -> tuple[Listener, ...]:
    found = _listeners.get(id(module))
    if found is None:
        found = _listeners.get(id(unwrapped(module)), ())
    return () if found and torch._C._get_tracing_state() else found


# Under torch.compile each hook is traced, finds nothing to do, and so leaves no guard or break.
def _before(module: nn.Module, args: tuple[Any, ...]) -> None:
    if torch.compiler.is_compiling():
        return
    for listener in _of(module):
        listener.enter(module, args, sys._getframe(1))


def _after(module: nn.Module, args: tuple[Any, ...], *rest: Any) -> None:
    if torch.compiler.is_compiling():
        return
    # After an exception, PyTorch leaves out the kwargs.
    kwargs, output = rest if len(rest) == 2 else ({}, None)
    for listener in _of(module):
        listener.leave(module, args, kwargs, output)


def listen(listener: Listener, modules: list[nn.Module]) -> None:
    for module in modules:
        _listeners[id(module)] = (*_listeners.get(id(module), ()), listener)
    if not _handles:
        _handles.append(torch_module.register_module_forward_pre_hook(_before))
        _handles.append(
            torch_module.register_module_forward_hook(_after, with_kwargs=True, always_call=True)
        )
        # It warns of hooks that fire twice, which ours expect.
        warnings.filterwarnings("ignore", _COMPILE_WARNING)
        _filters.append(warnings.filters[0])


def forget(listener: Listener) -> None:
    for key, listeners in list(_listeners.items()):
        if rest := tuple(other for other in listeners if other is not listener):
            _listeners[key] = rest
        else:
            del _listeners[key]
    while _handles and not _listeners:
        handle = _handles.pop()
        handle.remove()
        torch_module._global_forward_hooks_with_kwargs.pop(handle.id, None)  # remove() leaves it.
    while _filters and not _listeners:
        if (ours := _filters.pop()) in warnings.filters:
            warnings.filters.remove(ours)  # type: ignore[attr-defined]

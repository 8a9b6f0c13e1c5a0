"""PyTorch's modes, set up so that they leave the job's warnings where they were.

A mode's callback is in relay.cc. It calls the mode's `before`, and then runs the op. This file
also has each thread's function mode, which shows the torch functions to that thread's tapes.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import internals
from summaryd._process import guard
from summaryd._writer import port

# Takes an op's result and its exception, one of which is None. Returns the result.
After = Callable[[Any, BaseException | None], Any]
# What the relay is to call, with which args and kwargs, and what it calls afterwards.
Plan = tuple[Any, tuple[Any, ...], dict[str, Any], After | None]

_MAX_TAPES = 4  # For one thread. Each tape adds to the cost of every function.
_RECORDING = "the calls that compute a loss are no longer recorded for a replay"
_PROPERTIES = """
    _base _version device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta is_nested is_sparse
    layout ndim requires_grad shape
""".split()  # noqa: SIM905
_QUESTIONS = """
    __bool__ __float__ __int__ data_ptr dim element_size is_contiguous is_floating_point
    is_inference item numel size storage_offset stride tolist
""".split()  # noqa: SIM905


def _pass_on(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return function(*args, **(kwargs or {}))


# The compiler cannot trace C++, so it gets a function of Python.
_CALLBACK = _native.relay_method(lambda descriptor, mode, kind=None: _pass_on)


class DispatchMode(internals.DispatchMode):  # type: ignore[misc]
    """A subclass defines `before`, which takes an op with its args and kwargs, and gives a Plan."""

    __torch_dispatch__ = _CALLBACK
    ignored: set[Any] = set()  # noqa: RUF012

    def __init__(self) -> None:
        super().__init__()
        internals.let_higher_order_ops_pass(type(self))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch would wrap the callback in Python. Nothing is compiled under these modes."""
        return False


class Tape(Protocol):
    """Its methods are guarded."""

    @property
    def is_listening(self) -> bool: ...
    def record(self, function: Any, args: Any, kwargs: Any, frame: FrameType) -> After | None: ...
    def enter_other(self, module: nn.Module, args: Any, kwargs: Any) -> bool | None: ...
    def leave_other(self, output: Any) -> None: ...
    def give_way(self) -> None: ...


class _FunctionMode(torch.overrides.TorchFunctionMode):
    __torch_function__: Any = _CALLBACK
    # These compute nothing that a loss could depend on, so the relay runs them with no Python.
    ignored = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {
        getattr(Tensor, name) for name in _QUESTIONS
    }

    def __init__(self) -> None:
        super().__init__()
        self.guard = port.guard_for()
        self.tapes: list[Tape] = []
        self.is_on = False
        self._thread = threading.get_ident()

    def before(self, function: Any, args: Any, kwargs: Any) -> Plan:
        plan = None if guard.thread.depth else self._plan(function, args, kwargs, sys._getframe(1))
        return plan or (function, args, kwargs, None)

    @guard.guarded(_RECORDING)
    def _plan(self, function: Any, args: Any, kwargs: Any, frame: FrameType) -> Plan:
        afters = []
        if threading.get_ident() == self._thread:
            for tape in self.tapes:
                if tape.is_listening and (after := tape.record(function, args, kwargs, frame)):
                    afters.append(after)
        after = functools.partial(_after_each, afters) if afters else None
        if frame.f_code is _HANDLER and (caller := frame.f_back and frame.f_back.f_back):
            return _in_frame_like(caller), (function, args, kwargs), {}, after
        return function, args, kwargs, after

    @property
    def is_in_function(self) -> bool:
        """PyTorch takes a mode off the stack while the mode's callback runs."""
        return self.is_on and not internals.has_function_mode(self)

    def turn_as_needed(self) -> None:
        is_needed = False
        for tape in self.tapes:
            is_needed |= tape.is_listening
        is_needed = is_needed and self.guard.is_on(_RECORDING)
        if is_needed != self.is_on and not self.is_in_function:
            self.is_on = is_needed
            internals.set_function_mode(self, is_needed)


def _after_each(afters: list[After], result: Any, error: BaseException | None) -> Any:
    for after in afters:
        after(result, error)
    return result


_HANDLER = torch.overrides.handle_torch_function.__code__
_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


def _in_frame_like(caller: FrameType) -> Any:
    """Returns a function that makes a call as if from the caller's file and line.

    A function of PyTorch that is written in Python hands itself to a mode, and is then called a
    second time. Its warnings name its caller, which would be PyTorch's own handler.
    """
    code = caller.f_code
    return FunctionType(_code_at(code.co_filename, caller.f_lineno, code.co_name), caller.f_globals)


@functools.lru_cache(4096)
def _code_at(path: str, line: int | None, name: str) -> CodeType:
    code = _CALL.replace(co_filename=path, co_firstlineno=line or 0, co_name=name)
    internals.never_compile(code)
    return code


internals.never_compile(_FunctionMode.before, or_its_callees=True)
internals.never_compile(_after_each, or_its_callees=True)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode = _FunctionMode()


_thread = _Thread()


def is_in_function() -> bool:
    """Whether a recorded function is running on this thread, as `backward` may be."""
    mode = _thread.mode
    if mode.is_in_function and not _native.is_in_relay():  # A Ctrl-C has left it off the stack.
        mode.is_on = False
    return mode.is_in_function


def add(tape: Tape) -> None:
    mode = _thread.mode
    mode.tapes = [*mode.tapes, tape]
    if len(mode.tapes) > _MAX_TAPES:
        mode.tapes.pop(0).give_way()


def remove(tape: Tape) -> None:
    """From another thread than the tape's it does nothing, and the tape just stops listening."""
    mode = _thread.mode
    mode.tapes = [other for other in mode.tapes if other is not tape]
    mode.turn_as_needed()


def turn_as_needed() -> None:
    _thread.mode.turn_as_needed()


def enter_module(module: nn.Module, args: Any, kwargs: Any) -> list[Tape]:
    """Returns the tapes for which the call is one entry, or none, so that they stop listening."""
    mode = _thread.mode
    if not mode.is_on or mode.is_in_function:
        return []
    tapes = [x for x in mode.tapes if x.is_listening and x.enter_other(module, args, kwargs)]
    mode.turn_as_needed()
    return tapes


def leave_module(tapes: list[Tape], output: Any) -> None:
    for tape in tapes:
        tape.leave_other(output)
    _thread.mode.turn_as_needed()


def _after_fork() -> None:
    """A DataLoader's worker may be forked in the middle of a step."""
    _thread.mode.tapes = []
    _thread.mode.turn_as_needed()


os.register_at_fork(after_in_child=_after_fork)

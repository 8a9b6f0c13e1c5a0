"""PyTorch's modes, set up so that they leave the job's warnings where they were.

A mode's callback is in C++, so no frame of ours lies between the job and its op.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from summaryd import _native
from summaryd._backends.torch import internals

# Takes an op's result and its exception, one of which is None. Returns the result.
After = Callable[[Any, BaseException | None], Any]
# What the relay is to call, with which args and kwargs, and what it calls afterwards.
Plan = tuple[Any, tuple[Any, ...], dict[str, Any], After | None]


def _pass_on(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    return function(*args, **(kwargs or {}))


def method_of(callback: Any) -> Any:
    """The compiler cannot trace C++, so it gets a function of Python."""
    return _native.mode_method(callback, lambda descriptor, mode, kind=None: _pass_on)


class DispatchMode(internals.DispatchMode):  # type: ignore[misc]
    """A subclass defines `before`, which takes an op with its args and kwargs, and gives a Plan."""

    __torch_dispatch__ = method_of(_native.relay)

    def __init__(self) -> None:
        super().__init__()
        internals.let_higher_order_ops_pass(type(self))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch would wrap the callback in Python. Nothing is compiled under these modes."""
        return False


_HANDLER = torch.overrides.handle_torch_function.__code__
_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


def caller_for(frame: FrameType) -> Any:
    """Returns a function that takes a function, its args and its kwargs, and makes the call.

    `frame` is the one that has handed the call to a mode. A function of PyTorch that is written in
    Python hands itself over, and is then called a second time. Its warnings name its caller, which
    would be PyTorch's own handler. So the call is made as if from the first caller's line.
    """
    if frame.f_code is _HANDLER and frame.f_back and frame.f_back.f_back:
        frame = frame.f_back.f_back
    code = frame.f_code
    return FunctionType(_code_at(code.co_filename, frame.f_lineno, code.co_name), frame.f_globals)


@functools.lru_cache(4096)
def _code_at(path: str, line: int | None, name: str) -> CodeType:
    code = _CALL.replace(co_filename=path, co_firstlineno=line or 0, co_name=name)
    internals.never_compile(code)
    return code


def autocast_dtypes() -> dict[str, torch.dtype]:
    kinds = (kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
    return {kind: torch.get_autocast_dtype(kind) for kind in kinds}


@contextlib.contextmanager
def autocast(recorded: dict[str, torch.dtype] | None) -> Iterator[None]:
    dtypes = recorded or {}
    with contextlib.ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            if kind in dtypes or torch.is_autocast_enabled(kind):
                stack.enter_context(
                    torch.autocast(kind, dtypes.get(kind), kind in dtypes, cache_enabled=False)
                )
        yield

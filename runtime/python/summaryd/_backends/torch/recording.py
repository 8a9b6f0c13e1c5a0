"""The patches that a recorder needs, for calls that its mode cannot follow or must not enter.

A module's call is the most common of these, and is in calls.py.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import calls, internals, recorder, transforms
from summaryd._backends.torch.recorder import RECORDING, Call, thread
from summaryd._process import patches
from summaryd._watch import nested


def _as_one_entry(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if internals.is_being_compiled():
        return original(*args, **kwargs)
    call = _enter(original, args, kwargs, id(sys._getframe()))
    if call is None:
        return original(*args, **kwargs)
    output, has_failed = None, True
    try:
        output, has_failed = original(*args, **kwargs), False
        return output
    finally:
        _leave(call, output, has_failed)


@internals.uncompiled_throughout
def _enter(function: Any, args: Any, kwargs: Any, frame: int) -> Call | None:
    own = thread.recorder
    if (call := own.enter(function, args, kwargs)) is not None:
        call.frame = frame
    own.note_transform(function, args)
    return call


@internals.uncompiled_throughout
def _leave(call: Call, output: Any, has_failed: bool) -> None:
    own = call.recorder
    try:
        own.note_output(call, output, has_failed)
        if call.weights and not has_failed:
            own.note_gradients(
                call.weights[0], *transforms.gradients_in(call.function, call.args, output)
            )
    finally:
        own.leave(call)


def _vjp(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if internals.is_being_compiled() or _native.is_replaying():
        return original(*args, **kwargs)
    pullback = _guarded(transforms.Pullback, _as_one_entry, original, args, kwargs)
    value, function, *rest = _as_one_entry(original, *args, **kwargs)
    return value, (pullback and _guarded(pullback.finish, value, function)) or function, *rest


@internals.uncompiled_throughout
def _guarded(function: Any, *args: Any) -> Any:
    return thread.recorder.guard.run(RECORDING, function, *args)


def _unrecorded(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if internals.is_being_compiled():
        return original(*args, **kwargs)
    was_listening = (own := thread.recorder).pause()
    try:
        return original(*args, **kwargs)
    finally:
        own.resume(was_listening)


def _apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _as_one_entry(internals.apply_of(kind), *args, **kwargs)


@functools.cache
def _keep_fast_path(kind: type[nn.Module]) -> None:
    """It takes its fast path only with no mode on, and the job may call its `forward` directly.

    The patch stays, since any change of `forward` makes the compiler begin again.
    """
    original, is_being_compiled = kind.forward, internals.is_being_compiled
    own, as_one_entry = thread, _as_one_entry

    def forward(*args: Any, **kwargs: Any) -> Any:
        if is_being_compiled() or not own.recorder.tape.is_listening:
            return original(*args, **kwargs)
        return as_one_entry(original, *args, **kwargs)

    # The compiler goes by a function's file, and torch.jit looks names up in its globals.
    like = original.__code__
    code = forward.__code__.replace(
        co_filename=like.co_filename, co_firstlineno=like.co_firstlineno
    )
    made = patches.unseen(FunctionType(code, original.__globals__, closure=forward.__closure__))
    patches.Patch(kind, "forward", functools.wraps(original)(made))


def _backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if not internals.is_being_compiled():
        _after_backward(args[0] if args else kwargs.get("tensors"))
    return result


@internals.uncompiled_throughout
def _after_backward(loss: Any) -> None:
    if thread.recorder.running and not (_native.is_replaying() or internals.in_backward()):
        thread.recorder.note_backward_inside(loss)


def _turn_compiler(original: Any, callback: Any) -> Any:
    """A compiled function calls this on its way in and out, whenever that function was made."""
    try:
        _note_turn(sys._getframe(2), bool(callback))
    finally:
        previous = original(callback)
    return previous


@internals.uncompiled_throughout
def _note_turn(frame: FrameType, is_on: bool) -> None:
    own = thread.recorder
    if own.running is not None and own.running.frame == id(frame):
        _leave_compiled(own.running, frame.f_locals)
    elif is_on:
        found = internals.compiled_call_in(frame) if own.tape.is_listening else None
        if found and (call := own.enter(*found)):
            call.frame = id(frame)
        own.note_compiled()


def _leave_compiled(call: Call, variables: Any) -> None:
    """An older PyTorch keeps the result in no variable. The entry then waits for it to turn up."""
    if "call_succeeded" not in variables:
        call.recorder.unclaimed.append(call.entry)
    _leave(call, variables.get("result"), not variables.get("call_succeeded", True))


def _next_batch(original: Any, /, *args: Any) -> Any:
    started, own = time.perf_counter(), thread.recorder
    try:
        batch = original(*args)
    finally:
        own.data_seconds = (own.data_seconds or 0) + time.perf_counter() - started
    own.guard.run(RECORDING, _note_batch, batch)
    return batch


@internals.uncompiled_throughout
def _note_batch(batch: Any) -> None:
    for name, tensor in nested.leaves(batch, "batch", Tensor, objects=True):
        if isinstance(tensor, Tensor):
            thread.recorder.stand_ins.note_loaded(tensor, name)


def _in_worker(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    thread.recorder.stop()
    return original(*args, **kwargs)


def _swap(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It refuses a tensor to which there is a weak reference."""
    for one in recorder.every():
        one.guard.run(RECORDING, one.forget)
    return _unrecorded(original, *args, **kwargs)


internals.never_compile(_apply)


def _stop_all() -> None:
    for one in recorder.every():
        one.stop()


def _make_patches() -> Iterator[contextlib.AbstractContextManager[Any]]:
    thread.recorder.guard.off.clear()  # A new watch's writer may not have heard of a failure.
    undo = contextlib.ExitStack()
    undo.callback(_stop_all)
    undo.callback(calls.record, False)
    yield undo
    calls.record(True)
    for owner, name in internals.WHOLE_CALLS:
        yield internals.wrap(owner, name, _as_one_entry)
    for kind in (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention):
        if not internals.has_compiled():
            _keep_fast_path(kind)
    yield internals.wrap(*internals.VJP, _vjp)
    yield internals.wrap(torch.optim.Optimizer, "zero_grad", _unrecorded)
    yield patches.Patch(internals.FUNCTION_BASE, "apply", classmethod(patches.unseen(_apply)))  # type: ignore[arg-type]
    yield internals.wrap(torch.autograd, "backward", _backward)
    yield internals.wrap(torch.utils, "swap_tensors", _swap)
    yield internals.wrap(*internals.NEXT_BATCH, _next_batch)
    yield internals.wrap(*internals.WORKER_LOOP, _in_worker)


# Threads may record for as long as a `with` block of the first is open. The second lets them see
# compiled functions, and imports the compiler.
possible = patches.Shared(_make_patches)
with_compiler = patches.Shared(
    lambda: [internals.wrap(*internals.compiler_switch(), _turn_compiler)]
)

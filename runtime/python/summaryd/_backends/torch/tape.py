"""Records a training step as a list of calls, so that it can be run again.

A call of the model is one entry. Between its return and the update, a torch function mode adds the
calls that compute the loss, and `backward`. An entry refers to the results of earlier entries by
number, so the tape keeps no activation alive: it holds only tensors such as inputs and targets.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import evidence, internals, ops, tensors
from summaryd._backends.torch.session import Session
from summaryd._watch.checks import SMALL, Phase

# Past either limit, the tape starts again from the next call of the model.
_MAX_ENTRIES = 20_000
_MAX_BYTES = 512 << 20
ORDERS_PER_ENTRY = 1 << 16  # For the checks that a replay makes inside it.
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_UNRECORDED_CODE = "a part of the step ran in compiled code or a custom Function outside the model"


class Result(NamedTuple):
    """Stands for a tensor that an earlier entry returned."""

    number: int


class Given(NamedTuple):
    """A tensor that no entry returned."""

    tensor: Tensor
    version: int | None
    has_history: bool  # Code that is not on the tape computed it from something that is trained.


@dataclasses.dataclass(slots=True)
class Entry:
    function: Any  # A module, a function, or None for a tensor that the user has called the loss.
    arguments: Any  # The args and the kwargs, with a Result or a Given for each tensor.
    source: tuple[str, int] | None
    order: int
    batch: int  # The number of its micro-batch.
    grad_enabled: bool
    autocast: dict[str, torch.dtype]
    rng: dict[str, Tensor]
    results: range = range(0)

    @property
    def is_backward(self) -> bool:
        return self.function in _BACKWARD


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Copies nested tuples, lists and dicts, and applies `function` to what they hold."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item) for item in value])
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(kind, "_make") and kind not in (Result, Given):
        return kind._make(map_leaves(function, item) for item in value)
    return function(value)


class _Function(NamedTuple):
    is_in_place: bool
    is_random: bool
    is_collective: bool


@functools.lru_cache(4096)
def _describe(function: Any) -> _Function:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", "") or ""
    return _Function(
        is_in_place=bool(
            re.fullmatch(r".*[^_]_|__(i(add|sub|mul|truediv|div|pow)|setitem)__", name)
        ),
        is_random=bool(
            re.search(
                "rand|dropout|bernoulli|normal(?!ize)|nomial|gumbel|uniform|exponential|poisson|gamma|attention",
                name,
            )
        ),
        is_collective=module.startswith("torch.distributed"),
    )


class _Mode(torch.overrides.TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._tape.call(func, args, kwargs or {})


internals.never_compile_alone(_Mode.__torch_function__)


class Tape:
    """It records the thread that made it."""

    def __init__(self, session: Session, after_backward: Callable[[Any], None]) -> None:
        self._session, self._after_backward = session, after_backward
        self._mode = _Mode(self)
        self._thread = threading.get_ident()
        self._is_on = self._in_function = False
        self._first_module = 0
        self.clear()

    def clear(self) -> None:
        self.entries: list[Entry] = []
        self.gap = ""  # Why the entries may not be the whole step.
        self.has_backward = False
        # The backward passes before this entry belong to an update that is done.
        self.first_current = self._updated_through = 0
        self._calls = self._bytes = self._count = 0
        self._first_node = 0
        # By id: each result, its number, and whether it needed a gradient.
        self._results: dict[int, tuple[weakref.ref[Tensor], int, bool]] = {}
        self._running: tuple[nn.Module, Entry | None] | None = None
        self._after_backward_pass = False
        self._last_without_gradients: Entry | None = None

    def pause(self) -> None:
        """Takes the function mode off the stack."""
        if self._is_on and not self._in_function and threading.get_ident() == self._thread:
            self._is_on = False
            internals.set_function_mode(self._mode, False)

    def _resume(self) -> None:
        self._is_on = True
        internals.set_function_mode(self._mode, True)

    def enter(self, module: nn.Module, args: Any, kwargs: Any, frame: FrameType) -> None:
        """A module of the model is called from outside it. The tape has been paused."""
        if self._in_function or internals.in_backward():
            return
        if not self.entries:
            self._thread, self._first_node = threading.get_ident(), internals.next_node_number()
        if threading.get_ident() != self._thread:
            return
        entry = None
        if torch.is_grad_enabled():
            if len(self.entries) >= _MAX_ENTRIES or self._bytes > _MAX_BYTES:
                calls = self._calls
                self.clear()
                self._calls, self.gap = (
                    calls,
                    "the step's first micro-batches were too large to keep",
                )
            # The parts of a model may be called one by one, so only the first begins a micro-batch.
            self._first_module = self._first_module if self._calls else id(module)
            self._calls += self._first_module == id(module) or self._after_backward_pass
            self._after_backward_pass = False
            self.first_current = self._updated_through
            entry = self._add(module, args, kwargs, frame, is_random=True)
        else:
            size, gap = self._bytes, self.gap
            self._add(module, args, kwargs, frame, is_random=True)
            self._last_without_gradients, self._bytes, self.gap = self.entries.pop(), size, gap
        self._running = module, entry

    def add_last_call(self) -> None:
        """For a job that has crashed, perhaps in a call that trains nothing, as an agent's does."""
        last = self._last_without_gradients
        if last is not None and all(entry.order < last.order for entry in self.entries[-1:]):
            last.batch = max(last.batch, 0)
            self.entries.append(last)

    def enter_other(self, module: nn.Module, args: Any, kwargs: Any, frame: FrameType) -> None:
        """A module that is no part of the model is called, such as a criterion or a teacher."""
        if not self._is_on or self._in_function or threading.get_ident() != self._thread:
            return
        with internals.without_function_mode(self._mode):
            is_trained = torch.is_grad_enabled() and any(
                x.requires_grad for x in tensors.tensors_in((args, kwargs))
            )
        # The mode would turn off a Transformer's fast path, and cannot see inside compiled code.
        if not is_trained or internals.uncompiled(module) is not module:
            self.pause()
            self._running = (
                module,
                self._add(module, args, kwargs, frame, True) if is_trained else None,
            )

    def leave(self, module: nn.Module, output: Any) -> None:
        if (
            self._running is None
            or self._running[0] is not module
            or threading.get_ident() != self._thread
        ):
            return
        entry, self._running = self._running[1], None
        if entry is not None:
            self._number_results(entry, output)
        if self.entries and self._session.phase is not Phase.UPDATE:
            self._resume()

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs a torch function for the job, and records it if the loss may depend on it."""
        session = self._session
        if session.own_work.depth or not session.is_open or not self.entries:
            return function(*args, **kwargs)
        about = _describe(function)
        is_backward = function in _BACKWARD
        entry = None
        with session.own_work:
            is_wanted = len(self.entries) < _MAX_ENTRIES and not about.is_collective
            if is_wanted and self._after_backward_pass and not is_backward:
                is_wanted = any(map(self._is_result, tensors.tensors_in((args, kwargs))))
            if is_wanted and (is_backward or about.is_in_place or about.is_random):
                given = (
                    (self._copy_if_given(args[0]), *args[1:])
                    if about.is_in_place and args
                    else args
                )
                entry = self._add(function, given, kwargs, sys._getframe(1), about.is_random)
        self._in_function = True
        try:
            result = function(*args, **kwargs)
        except Exception:
            if is_wanted and entry is None:
                self._add(function, args, kwargs, sys._getframe(1), False)
            raise
        finally:
            self._in_function = False
        with session.own_work:
            if is_backward:
                self.has_backward = self._after_backward_pass = True
                self._after_backward(args[0] if args else kwargs.get("tensors"))
            elif is_wanted and (entry is not None or tensors.tensors_in(result)):
                entry = entry or self._add(function, args, kwargs, sys._getframe(1), False)
                self._number_results(entry, args[0] if result is None and args else result)
        return result

    def note_update(self) -> None:
        """If the step goes on, as a GAN's does, the entries so far are those of another loss."""
        self._updated_through = len(self.entries)

    def add_loss(self, loss: Tensor) -> None:
        if self._is_result(loss) and len(self.entries) < _MAX_ENTRIES:
            self._add(None, (loss,), {}, None, False)

    def _is_result(self, tensor: Tensor) -> bool:
        known = self._results.get(id(tensor))
        return known is not None and known[0]() is tensor

    def _copy_if_given(self, value: Any) -> Any:
        """A replay needs the old values of a tensor that is changed in place, as by `loss += x`."""
        is_given = isinstance(value, Tensor) and not self._is_result(value)
        return (
            value.clone()
            if is_given and not value.requires_grad and value.numel() <= SMALL
            else value
        )

    def _refer_to(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        known = self._results.get(id(value))
        if known is not None and known[0]() is value:
            if value.requires_grad and not known[2]:
                self.gap = _UNRECORDED_CODE
            return Result(known[1])
        if (node := value.grad_fn) is not None:
            if internals.number_of(node) >= self._first_node:
                self.gap = _UNRECORDED_CODE
            value = value.detach().requires_grad_()
        if not isinstance(value, nn.Parameter):
            self._bytes += evidence.size_of(value)
        return Given(value, internals.version_of(value), node is not None)

    def _add(
        self, function: Any, args: Any, kwargs: Any, frame: FrameType | None, is_random: bool
    ) -> Entry:
        autocast = {}
        if internals.is_any_autocast_enabled():
            kinds = (kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
            autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        rng = {}
        if is_random:
            rng = evidence.rng_states(self._session.devices, tensors.tensors_in((args, kwargs)))
        arguments = map_leaves(self._refer_to, (tuple(args), dict(kwargs)))
        entry = Entry(
            function,
            arguments,
            ops.source_of(frame),
            _native.next_order(ORDERS_PER_ENTRY),
            self._calls - 1,
            torch.is_grad_enabled(),
            autocast,
            rng,
        )
        self.entries.append(entry)
        return entry

    def _number_results(self, entry: Entry, output: Any) -> None:
        results = tensors.tensors_in(output)
        entry.results = range(self._count, self._count + len(results))
        self._count += len(results)
        for number, tensor in zip(entry.results, results, strict=True):
            self._results[id(tensor)] = weakref.ref(tensor), number, tensor.requires_grad

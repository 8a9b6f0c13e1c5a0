"""Records a training step as a graph of calls, so that it can be run again.

A call of the model is one entry. Between its return and the update, a function mode adds the calls
that compute the loss, and `backward`. An entry refers to the entries whose results it took, and
keeps only tensors that no entry returned, such as inputs and targets. It lives for as long as one
of its results does, or an entry that took one. So what the job has dropped leaves the tape too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import evidence, internals, modes, ops, tensors
from summaryd._backends.torch.keeping import Keeper
from summaryd._backends.torch.model import Model
from summaryd._process.guard import Guard, guarded
from summaryd._watch import nested
from summaryd._watch.backend import FINDING
from summaryd._watch.checks import SMALL
from summaryd._watch.keeping import Kept, Shelf

_MAX_ENTRIES = 20_000  # Past it, the tape starts again from the next call of the model.
ORDERS_PER_ENTRY = 1 << 16  # For the checks that a replay makes inside it.
TOO_LARGE = "the step's first micro-batches were too large to keep"
_UNRECORDED_CODE = "a part of the step ran in compiled code or a custom Function outside the model"
_KEPT_KINDS = (Tensor, nn.Module, np.ndarray)


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    # A function, a module or a Given for one, or None for a tensor that is called the loss.
    function: Any
    arguments: Any  # The args and the kwargs, with a Result or a Given for each tensor.
    parents: list[Entry]
    source: tuple[str, int] | None
    order: int
    batch: int  # The number of its micro-batch.
    grad_enabled: bool
    autocast: dict[str, torch.dtype]
    rng: dict[str, bytes]
    is_module: bool = False
    is_backward: bool = False


class Result(NamedTuple):
    """Stands for a tensor that an earlier entry returned."""

    entry: Entry
    number: int  # Among its `results_in`.


class Given(NamedTuple):
    """Stands for a tensor that no entry returned, a NumPy array or a module."""

    kept: Kept
    version: int | None = None
    needs_gradient: bool = False
    has_history: bool = False  # Code that is not on the tape computed it from what is trained.


class _Function(NamedTuple):
    is_in_place: bool
    is_random: bool
    is_collective: bool
    is_backward: bool


@functools.lru_cache(4096)
def _describe(function: Any) -> _Function:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", "") or ""
    in_place = r".*[^_]_|__(i(add|sub|mul|truediv|div|pow)|setitem)__"
    random = "rand|dropout|bernoulli|normal(?!ize)|nomial|gumbel|uniform|exponential|poisson|gamma"
    return _Function(
        is_in_place=bool(re.fullmatch(in_place, name)),
        is_random=bool(re.search(f"{random}|attention", name)),
        is_collective=module.startswith("torch.distributed"),
        is_backward=name == "backward" and module in ("torch._tensor", "torch.autograd"),
    )


def results_in(output: Any, args: Any) -> list[Tensor]:
    """The tensors that an entry gave. An op in place, such as `x[0] = y`, may return nothing."""
    output = args[0] if output is None and args else output
    found = [output] if type(output) is Tensor else nested.find(output, _KEPT_KINDS, objects=True)
    return [x for x in found if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)]


class Tape:
    """The tape of one step. It records the thread that first calls the model with gradients."""

    def __init__(
        self, guard: Guard, model: Model, shelf: Shelf, after_backward: Callable[[Any], bool]
    ) -> None:
        """`shelf` is for what calls with no gradient were given."""
        self.guard, self._model, self._shelf = guard, model, shelf
        self._after_backward: Callable[[Any], bool] | None = after_backward
        self.gap = ""  # Why the entries may not be the whole step.
        self.has_backward = False
        self.first_current = 0  # A loss before this order belongs to an update that is done.
        # By id: each result, what stands for it, and whether it needed a gradient.
        self._results: dict[int, tuple[weakref.ref[Tensor], Result, bool]] = {}
        self._roots: list[Entry] = []  # These stay even if their results do not.
        # The last call that raised, or that gave a bad value with no gradient. It explains a crash.
        self._last_failed: Entry | None = None
        self._thread: int | None = None
        self._wants_functions = self._was_listening = self._follows_backward = False
        self._other: tuple[Entry | None, Any] = None, ()
        self._first_node = self._first_module = self._micro_batches = 0
        self._made = self._updated_at = 0

    @property
    def is_listening(self) -> bool:
        return self._wants_functions and bool(self._results) and self.guard.is_on(FINDING)

    def pause(self) -> None:
        """Stops recording functions until the model's next call has returned."""
        if self._wants_functions:
            self._wants_functions = False
            modes.turn_as_needed()

    def forget(self) -> None:
        """Any thread may call it, at any time."""
        self._results.clear()
        self._roots, self._last_failed = [], None

    def close(self) -> None:
        """Its roots hold the step's batches, which may become evidence, until `forget`."""
        self._results.clear()
        self._wants_functions, self._after_backward = False, None
        modes.remove(self)

    def give_way(self) -> None:
        self.forget()
        self._thread, self.gap = None, "too many watches were recording at once"

    def entries(self, crashed: bool = False) -> list[Entry]:
        """Those that a replay needs, in the order of their calls."""
        unvisited = [*self._roots, *(known[1].entry for known in self._results.copy().values())]
        unvisited += [self._last_failed] if crashed and self._last_failed else []
        found: set[Entry] = set()
        while unvisited:
            if (entry := unvisited.pop()) not in found:
                found.add(entry)
                unvisited += entry.parents
        return sorted(found, key=lambda entry: entry.order)

    def note_update(self) -> None:
        """If the step goes on, as a GAN's does, the entries so far are those of another loss."""
        if self.has_backward:
            self._updated_at = _native.next_order()

    # The calls of the model.

    @guarded(FINDING)
    def enter(self, module: nn.Module) -> bool:
        """Returns whether it has taken the call, and so has stopped listening until `leave`."""
        thread = threading.get_ident()
        if self._after_backward is None or self._thread not in (None, thread):
            return False
        if modes.is_in_function():
            return False
        self._was_listening = self._wants_functions
        self.pause()
        if torch.is_grad_enabled():
            if self._thread is None:
                self._thread, self._first_node = thread, internals.next_node_number()
                modes.add(self)
            # The parts of a model may be called one by one, so only the first begins a micro-batch.
            self._first_module = self._first_module if self._micro_batches else id(module)
            self._micro_batches += self._first_module == id(module) or self._follows_backward
            self._follows_backward, self._was_listening = False, True
        return True

    @guarded(FINDING)
    def add_call(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        keeper: Keeper,
        rng: dict[str, bytes],
        is_troubled: bool,
    ) -> Entry:
        """A troubled step keeps the batches of its earlier updates."""
        trains, gap = torch.is_grad_enabled(), self.gap
        if trains and self._updated_at > self.first_current:
            self.first_current = self._updated_at
            self._roots = self._roots if is_troubled else []
        # A criterion is often made for one call, and holds nothing large.
        is_light = _is_builtin_layer(module) and not internals.parameters_of(module)
        function = module if is_light else Given(keeper.keep(module))
        entry = self._add(function, args, kwargs, sys._getframe(), keeper)
        entry.is_module, entry.rng, self.gap = True, rng, self.gap if trains else gap
        return entry

    @guarded(FINDING)
    def leave(
        self, entry: Entry | None, args: Any, output: Any, is_clean: bool, listens: bool
    ) -> None:
        if self._after_backward is None:  # The step has ended inside the call.
            return
        if entry is not None and entry.grad_enabled:
            self._note_results(entry, output, args)
            if not is_clean:
                self._roots.append(entry)
        else:  # An agent crashes if it samples an action from a NaN.
            self._last_failed = entry
        self._wants_functions = listens and self._was_listening

    @guarded(FINDING)
    def enter_other(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """For a module that is no part of the model, such as a criterion or a teacher.

        Returns whether the tape has stopped listening until `leave_other`. The mode would turn off
        a Transformer's fast path, move the warnings of PyTorch's own layers, and see nothing of
        compiled code. Any other module may call the model, so its functions are recorded.
        """
        is_trained = torch.is_grad_enabled() and any(
            x.requires_grad for x in tensors.tensors_in((args, kwargs))
        )
        is_one_entry = internals.uncompiled(module) is not module or _is_builtin_layer(module)
        if is_trained and not is_one_entry:
            return False
        if is_trained:
            rng = evidence.rng_states(self._model.devices, tensors.tensors_in((args, kwargs)))
            keeper = Keeper(self._shelf, trains=True)
            self._other = self.add_call(module, args, kwargs, keeper, rng, True), args
        self._wants_functions = False
        return True

    @guarded(FINDING)
    def leave_other(self, output: Any) -> None:
        (entry, args), self._other = self._other, (None, ())
        if self._after_backward is not None:
            if entry is not None and output is None:
                self._last_failed = entry
            elif entry is not None:
                self._note_results(entry, output, args)
            self._wants_functions = True

    # The calls of functions.

    @guarded(FINDING)
    def record(self, function: Any, args: Any, kwargs: Any, frame: FrameType) -> modes.After | None:
        """Records a function that is about to run, if the loss may depend on it."""
        about = _describe(function)
        if about.is_collective:
            return None
        if self._follows_backward and not (about.is_backward or self._takes_result(args, kwargs)):
            return None  # Such as the clipping of gradients.
        entry = None
        if about.is_in_place and args and isinstance(target := args[0], Tensor):
            given = args
            if not self._is_result(target) and not target.requires_grad:
                if target.numel() <= SMALL:  # A replay needs its old values, as for `loss += x`.
                    given = (target.clone(), *args[1:])
                elif not self._takes_result(args, kwargs):
                    return None  # A later call is given the tensor as this one leaves it.
            entry = self._add(function, given, kwargs, frame, None, about.is_random)
        elif about.is_backward or about.is_random:
            entry = self._add(function, args, kwargs, frame, None, about.is_random)
            if about.is_backward:  # A hook may update, and so end the step, before it returns.
                entry.is_backward = True
                self._roots.append(entry)
        return functools.partial(self._finish, function, args, kwargs, frame, about, entry)

    @guarded(FINDING)
    def _finish(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        frame: FrameType,
        about: _Function,
        entry: Entry | None,
        result: Any,
        error: BaseException | None,
    ) -> None:
        if self._after_backward is None:
            return
        if error is not None:
            self._last_failed = entry or self._add(function, args, kwargs, frame)
        elif entry is not None and about.is_backward:
            self._follows_backward = True
            if self._after_backward(args[0] if args else kwargs.get("tensors")):
                self.has_backward = True
            elif entry in self._roots[-1:]:
                self._roots.pop()
        elif entry is not None or tensors.tensors_in(result):
            entry = entry or self._add(function, args, kwargs, frame)
            self._note_results(entry, result, args, about.is_in_place)
            if about.is_in_place and any(map(_is_view, results_in(result, args))):
                self._roots.append(entry)  # It has changed the view's base too.

    @guarded(FINDING)
    def add_loss(self, loss: Tensor) -> None:
        if self._is_result(loss):
            self._roots.append(self._add(None, (loss,), {}, None))

    def is_in_own_code(self) -> bool:
        """Whether this is the recorded thread, and between two of its calls."""
        return self._thread == threading.get_ident() and not modes.is_in_function()

    @contextlib.contextmanager
    def with_bad_loss(self) -> Iterator[Tensor | None]:
        """Takes the latest result that is one bad number with a gradient for the step's loss."""
        was_listening, roots = self._wants_functions, self._roots
        self.pause()
        try:
            known = sorted(self._results.copy().values(), key=lambda one: -one[1].entry.order)
            loss = next(filter(_is_bad_loss, (reference() for reference, _, _ in known)), None)
            if loss is not None:
                self._roots = [*roots, self._add(None, (loss,), {}, None)]
            yield loss
        finally:
            self._roots, self._wants_functions = roots, was_listening
            modes.turn_as_needed()

    def _takes_result(self, args: Any, kwargs: Any) -> bool:
        return any(map(self._is_result, tensors.tensors_in((args, kwargs))))

    def _is_result(self, tensor: Tensor) -> bool:
        return id(tensor) in self._results

    def _add(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        frame: FrameType | None,
        keeper: Keeper | None = None,
        is_random: bool = False,
    ) -> Entry:
        self._made += 1
        if self._made % (_MAX_ENTRIES // 4) == 0 and len(self.entries()) > _MAX_ENTRIES:
            self.forget()
            self.gap = TOO_LARGE
        trains = torch.is_grad_enabled()
        autocast, rng = {}, {}
        if internals.is_any_autocast_enabled():
            kinds = (kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
            autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
        if is_random:
            rng = evidence.rng_states(self._model.devices, tensors.tensors_in((args, kwargs)))
        parents: list[Entry] = []
        refer = functools.partial(self._refer_to, parents, keeper or Keeper(self._shelf, trains))
        arguments = nested.replace(refer, (args, kwargs.copy()), _KEPT_KINDS, objects=True)
        order, batch = _native.next_order(ORDERS_PER_ENTRY), max(self._micro_batches - 1, 0)
        source = ops.source_of(frame)
        return Entry(function, arguments, parents, source, order, batch, trains, autocast, rng)

    def _refer_to(self, parents: list[Entry], keeper: Keeper, value: Any) -> Result | Given:
        if known := self._results.get(id(value)):
            if value.requires_grad and not known[2]:
                self.gap = _UNRECORDED_CODE
            parents.append(known[1].entry)
            return known[1]
        kept = keeper.keep(value)
        if not isinstance(value, Tensor):
            return Given(kept)
        node, held = value.grad_fn, kept.get()
        if node is not None and internals.number_of(node) >= self._first_node:
            self.gap = _UNRECORDED_CODE
        version = None if held is None else internals.version_of(held)
        return Given(kept, version, value.requires_grad, has_history=node is not None)

    def _note_results(self, entry: Entry, output: Any, args: Any, in_place: bool = False) -> None:
        results = self._results
        for number, tensor in enumerate(results_in(output, args)):
            key = id(tensor)
            # An entry that returns what it was given would otherwise keep itself alive.
            if in_place or key in results or not _was_given(entry, tensor):
                reference = weakref.ref(tensor, functools.partial(results.pop, key))
                results[key] = reference, Result(entry, number), tensor.requires_grad


def _is_bad_loss(result: Tensor | None) -> bool:
    if result is None or result.numel() != 1 or not result.requires_grad:
        return False
    parts = filter(tensors.is_readable, tensors.float_parts(result))
    return not all(math.isfinite(part.item()) for part in parts)


def _was_given(entry: Entry, tensor: Tensor) -> bool:
    if tensor.grad_fn is not None:
        return False
    return any(x.kept.get() is tensor for x in stand_ins_of(entry) if type(x) is Given)


def stand_ins_of(entry: Entry) -> list[Result | Given]:
    return nested.find(entry.arguments, (Result, Given), objects=True)


def _is_view(tensor: Tensor) -> bool:
    return internals.base_of(tensor) is not None


def _is_builtin_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.") and not internals.has_children(module)

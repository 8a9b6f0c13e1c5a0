"""Chooses what stands for a tensor in an entry of the tape."""

from __future__ import annotations

import collections
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import internals, keeping, tensors
from summaryd._backends.torch.seals import Seal
from summaryd._backends.torch.tape import (
    Entry,
    Given,
    Grade,
    Hidden,
    Layout,
    Result,
    Target,
    View,
    Whole,
    base_of,
    version_of,
)
from summaryd._process.weak import WeakMap
from summaryd._watch import defaults
from summaryd._watch.checks import SMALL
from summaryd._watch.keeping import FOR_TRAINING, Kept, Shelf

UNRECORDED = "a part of the step ran in code that the watch cannot record, or on another thread"
_MAX_WHOLES = 64
_MAX_OPEN_NODES = 300
_Known = Result | View | None


class StandIns:
    """For one thread's tape."""

    def __init__(self, tape: _native.Tape) -> None:
        self._tape = tape
        self.shelf = Shelf(defaults.EVIDENCE_MB << 20)  # For the calls with no gradient.
        self._fields: WeakMap[str] = WeakMap()  # The tensors that loaders have given.
        self.sources: WeakMap[int] = WeakMap()  # By storage, the first that was added to it.
        self.open_modules: WeakMap[None] = WeakMap()  # A call of these is no single entry.
        self._seals: dict[int, Seal] = {}  # By storage, for bad values that NumPy can reach.
        # The last whole calls with gradients. The references are to the entry and to its module.
        self._wholes: collections.deque[tuple[Whole, Any, Any]] = collections.deque(
            maxlen=_MAX_WHOLES
        )
        self.begin()

    def begin(self) -> None:
        self.gap = ""  # Why the entries since then may not be all that has run.
        self._first_node = internals.next_node_number()
        self._seals = {at: seal for at, seal in self._seals.copy().items() if not seal.is_freed}
        self.exchanged: set[int] = set()  # The storages that collectives have had.
        # By storage, the last entry that may have left a bad value there.
        self._writes: WeakMap[tuple[Result, Layout, torch.dtype]] = WeakMap()

    def note_exchanged(self, tensor: Tensor) -> None:
        if tensors.is_strided(tensor):
            self.exchanged.add(tensors.storage_of(tensor))

    def note_whole(self, entry: Entry, function: Any) -> None:
        module = weakref.ref(function) if isinstance(function, nn.Module) else None
        self._wholes.append((entry.call, weakref.ref(entry), module))

    def note_loaded(self, tensor: Tensor, field: str) -> None:
        self._fields[tensor] = field
        if (result := self._tape.result_of(base_of(tensor))) is not None:
            result.field = field

    def note_write(self, entry: Entry, number: int, target: Tensor, grade: int) -> None:
        """The entry's result of that number is the target's base."""
        tape, base = self._tape, base_of(target)
        tape.note(entry, number, base, grade)
        self.note_memory(base)
        if isinstance(base, nn.Parameter) or (base.is_leaf and base.requires_grad):
            tape.forget(base)  # A weight is given to each step anew.

    def note_memory(self, tensor: Tensor) -> None:
        """For a result with no gradient. The job may wrap its memory in another tensor."""
        result = self._tape.result_of(tensor)
        if result and tensors.is_strided(tensor) and not internals.has_history(tensor):
            self._writes[tensor.untyped_storage()] = result, Layout.of(tensor), tensor.dtype

    def seal(self, tensor: Tensor) -> None:
        """For a bad tensor whose memory NumPy shares, or is about to."""
        seal = self._seals.get(storage := tensors.storage_of(tensor))
        if tensors.is_strided(tensor) and (seal is None or seal.is_freed):
            self._seals[storage] = Seal(tensor)

    def reseal(self, tensor: Tensor, is_bad: bool) -> None:
        """For a tensor that PyTorch has just written."""
        if self._is_overwritten(tensor):
            del self._seals[tensors.storage_of(tensor)]
        if is_bad and tensors.is_lent(tensor):
            self.seal(tensor)

    def _is_overwritten(self, tensor: Tensor) -> bool:
        may_have = self._seals and tensors.is_lent(tensor)
        seal = self._seals.get(tensors.storage_of(tensor)) if may_have else None
        return seal is not None and not seal.is_freed and seal.is_broken(tensor)

    def forget_if_overwritten(self, tensor: Tensor) -> None:
        """Memory that NumPy has written over is given to the entries that take it from now on."""
        if not self._is_overwritten(tensor):
            return
        del self._seals[storage := tensors.storage_of(tensor)]
        for written in [x for x in self._writes if x.data_ptr() == storage]:
            del self._writes[written]
        for result in self._tape.results():
            alias = internals.tensor_at(result.tensor) if result.grade == Grade.BAD else None
            if alias is not None and tensors.storage_of(alias) == storage:
                self._tape.forget(alias)

    def last_write_to(self, storage: int) -> Result | None:
        return next((self._writes[x][0] for x in self._writes if x.data_ptr() == storage), None)

    def known(self, tensor: Tensor) -> _Known:
        """None if no entry has made the tensor or has written to it."""
        tape, base = self._tape, base_of(tensor)
        result = tape.result_of(tensor)
        if result is not None and (base is tensor or result.version == version_of(tensor)):
            return result
        if base is not tensor and (whole := tape.result_of(base)) is not None:
            return _view(whole, Layout.of(base), tensor)
        if (
            result is None
            and len(self._writes)
            and not internals.has_history(tensor)
            and tensors.is_strided(tensor)
        ):
            write = self._writes.get(tensor.untyped_storage())
            if write is not None and write[2] is tensor.dtype:
                return _view(write[0], write[1], tensor)
        return result

    def of(self, value: Any, copies: bool = False) -> Any:
        """Takes a tensor, a NumPy array or a module. With `copies`, a small tensor is copied."""
        if isinstance(value, (nn.Parameter, nn.Module)):
            if isinstance(value, nn.Module):
                return Given(Kept(weakref.ref(value)))
            return Given(Kept(weakref.ref(value)), version_of(value), value.requires_grad)
        if isinstance(value, np.ndarray):
            return Given(keeping.keep(value, self._shelf_now()), is_data=True)
        self.forget_if_overwritten(value)
        is_weight = value.requires_grad and not internals.has_history(value)
        known = self._tape.result_of(value) if is_weight else self.known(value)
        is_as_made = isinstance(known, Result) and known.version == version_of(value)
        if known and not (is_as_made or value.requires_grad) and tensors.are_finite_on_host(value):
            known = None  # It is a good part of a bad tensor, or has been written over.
        return (
            known
            or (internals.has_history(value) and self._hidden(value))
            or self._given(value, copies)
        )

    def of_target(
        self, known: dict[int, _Known], old: Tensor | None, is_lost: bool, target: Tensor
    ) -> Target:
        """For a tensor that has just been written to. `known` is from before that."""
        place: Any = known[id(target)]
        if place is None:
            base = base_of(target)
            place = self._given(base)._replace(is_target=True, needs_gradient=False)
            if base is not target:
                place = _view(place, Layout.of(base), target)
        return Target(
            place, None if old is None else self._given(old), is_lost and not known[id(target)]
        )

    def is_data(self, tensor: Tensor) -> bool:
        return tensor in self._fields or tensors.is_lent(tensor)

    def note_source(self, target: Tensor, source: Any) -> None:
        """For a write that may be a step of an average."""
        if (
            isinstance(source, Tensor)
            and tensors.is_strided(target)
            and source.shape == target.shape
        ):
            self.sources.setdefault(target.untyped_storage(), tensors.storage_of(source))

    def _shelf_now(self) -> Shelf:
        return FOR_TRAINING if torch.is_grad_enabled() else self.shelf

    def _given(self, tensor: Tensor, copies: bool = False) -> Given:
        needs_gradient, has_history = tensor.requires_grad, internals.has_history(tensor)
        field, held = self._fields.get(tensor), tensor
        is_data = self.is_data(tensor)
        # It may be a row of a buffer that is still being filled, or a number that is counted up.
        is_copied = tensor.numel() <= (SMALL if copies else tensor.is_cpu)
        if is_copied and not needs_gradient and tensors.is_strided(tensor):
            held = tensor.clone()
        kept = keeping.keep(held, self.shelf if copies else self._shelf_now())
        version = None if (alive := kept.get()) is None else version_of(alive)
        return Given(
            kept, version, needs_gradient, has_history, is_data, field, False, weakref.ref(tensor)
        )

    def _open_from_now_on(self, call: Whole, module: nn.Module | None) -> None:
        """A module that hands out tensors on the side may depend on its surroundings too.

        A call of it would then differ in a replay. So its ops are recorded, if they are few.
        """
        is_small = call.end_node - call.first_node <= _MAX_OPEN_NODES
        if module is not None and is_small and not call.is_compiled:
            self.open_modules.update((one, None) for one in module.modules())
            self._tape.enters_modules = True

    def _hidden(self, tensor: Tensor) -> Hidden | None:
        node = internals.number_of(tensor.grad_fn)
        for call, entry, module in reversed(self._wholes):
            if call.first_node <= node < call.end_node:
                self._open_from_now_on(call, module and module())
                if entry() is not None:
                    place = node - call.first_node, tensor.output_nr
                    return Hidden(entry(), *place, tensors.shape_of(tensor), weakref.ref(tensor))
        if node >= self._first_node:
            self.gap = UNRECORDED
        return None


def _view(base: Result | Given, base_layout: Layout, tensor: Tensor) -> View:
    return View(
        base, base_layout, Layout.of(tensor), internals.has_history(tensor), weakref.ref(tensor)
    )

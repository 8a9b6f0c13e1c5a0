"""Turns the stand-ins in a tape's entries back into tensors, for one replay."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import internals, isolation, tensors
from summaryd._backends.torch import tape as taping
from summaryd._backends.torch.tape import Entry, Given, Hidden, Result, Target, View
from summaryd._watch import nested

_CHANGED = "an input of the step has been changed in place since the step read it"
_UNRECORDED = "the value came from code that the watch did not record, or from an earlier step"
_NOT_AS_BEFORE = "a call gave other results when it ran again"


class Gone(Exception):
    """An entry cannot run, since something that it took is missing. The message says why."""


class Taken(NamedTuple):
    """A tensor that an entry takes."""

    values: Tensor
    jobs_own: Tensor | None
    field: str | None
    is_data: bool


class _Copier(isolation.Copier):
    def __init__(self, playback: Playback, old_values: Iterable[tuple[Tensor, Tensor]]) -> None:
        super().__init__(old_values)
        self._playback = playback

    def copy_special(self, value: Any) -> Any:
        if type(value) in taping.STAND_INS:
            return value
        made = super().copy_special(value)
        if isinstance(value, Tensor):
            self._playback.note_copy(value, made)
        return made


class Playback:
    def __init__(self, tape: _native.Tape, old_values: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._tape, self.copier = tape, _Copier(self, old_values)
        self._results: dict[Entry, list[Tensor]] = {}
        self.failures: dict[Entry, str] = {}
        self._given: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}  # Each with its stand-in.
        self._own: dict[int, Tensor] = {}  # By id, the leaves that are no tensors of the job's.
        self._targets: list[Tensor] = []  # The bases that the running entry writes to.
        # By entry and node, what the ops of those nodes have made.
        self._hidden: dict[tuple[Entry, int], list[Tensor]] = {}
        self._entry: Entry | None = None
        self._first_node = 0
        self._waiting: dict[int, Tensor] = {}  # By the id of a result, its copy in an attribute.
        self.taken: list[Taken] = []  # By the entry that is about to run.
        self.unknown: dict[int, str] = {}  # By storage: why its values did not simply come in.

    def play(self, entries: list[Entry]) -> Iterator[tuple[Entry, Any]]:
        """Gives each entry with its function, its args and its kwargs, or else with a `Gone`."""
        last_use = {parent: entry for entry in entries for parent in taping.parents_of(entry)}
        for one in (x for entry in entries for x in taping.stand_ins_of(entry)):
            if isinstance(one, Hidden):
                self._hidden[one.entry, one.node] = []
        for entry in entries:
            self.taken, self._targets = [], []
            try:
                copy = self.copier.copy((entry.function, *entry.arguments))
                played = nested.replace(self._value_of, copy, taping.STAND_INS, objects=True)
            except Gone as gone:
                self.fail(entry, str(gone))
                played = gone
            self._entry, self._first_node = entry, internals.next_node_number()
            yield entry, played
            for done in (entry, *taping.parents_of(entry)):
                if last_use.get(done, done) is entry:
                    self._results.pop(done, None)

    def finish(self, entry: Entry, output: Any) -> None:
        results = self._results[entry] = self._targets or taping.results_in(output)
        if entry.call and entry.call.was_finite and tensors.kinds_in(output):
            del self._results[entry]  # It has changed its own state, as a counter does.
            self.fail(entry, _NOT_AS_BEFORE)
            return
        # A module that holds one of these in an attribute was copied before it existed.
        for result in self._tape.results() if self._waiting else ():
            copy = self._waiting.get(id(result))
            if copy is not None and result.entry is entry and result.number < len(results):
                made = results[result.number]
                if made.dtype is copy.dtype and not (made.is_nested or made.is_sparse):
                    copy.data = made.data

    def fail(self, entry: Entry, why: str) -> None:
        self.failures[entry] = why

    def note_made(self, results: list[Tensor]) -> None:
        """Takes the results of each op. Autograd has made that op's node just before."""
        if self._hidden and self._entry is not None:
            node = internals.next_node_number() - 1 - self._first_node
            self._hidden.get((self._entry, node), []).extend(results)

    def note_copy(self, tensor: Tensor, copy: Tensor) -> None:
        self._own[id(copy)] = copy
        if (result := self._tape.result_of(tensor)) is not None:
            self._waiting[id(result)] = copy
        if result is not None or internals.has_history(tensor):
            self.unknown[tensors.storage_of(copy)] = _UNRECORDED

    def is_own(self, leaf: Tensor) -> bool:
        return id(leaf) in self._own

    def stand_in_of(self, weight: Tensor) -> Tensor | None:
        copy: Tensor = self.copier.copy_if_known(weight)
        return None if copy is weight else copy

    def _value_of(self, one: Any) -> Any:
        if isinstance(one, Target):
            return self._target(one)
        if isinstance(one, Hidden):
            made = self._hidden[one.entry, one.node]
            if one.entry.call.is_compiled:  # Its nodes differ, so only its results can be told.
                made = self._attribute_like(one) or self._results.get(one.entry, [])
            for tensor in made[one.output : one.output + 1] + made:
                if tensor.grad_fn is not None and tensors.shape_of(tensor) == one.shape:
                    return tensor
            raise Gone(self.failures.get(one.entry, _UNRECORDED))
        if isinstance(one, View):
            return self._view(one, self._value_of(one.base))
        value = self._result(one) if isinstance(one, Result) else self._of_given(one)
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            is_result = isinstance(one, Result)
            reference = one.tensor if is_result else one.original
            jobs_own = reference and internals.tensor_at(reference)
            self.taken.append(Taken(value, jobs_own, one.field, not is_result and one.is_data))
        return value

    def _attribute_like(self, hidden: Hidden) -> list[Tensor]:
        """What the call has left in a module's copy, where the job's module holds the tensor."""
        function, tensor = hidden.entry.function, hidden.original()
        called = function.kept.get() if isinstance(function, Given) else None
        for module in called.modules() if isinstance(called, nn.Module) else ():
            for name, value in vars(module).items():
                held = tensors.tensors_in(value)[::-1]  # The copy of a list may have grown.
                if places := [index for index, x in enumerate(held) if x is tensor]:
                    made = tensors.tensors_in(vars(self.copier.copy(module)).get(name))[::-1]
                    return made[places[0] : places[0] + 1]
        return []

    def _result(self, result: Result) -> Tensor:
        results = self._results.get(result.entry, ())
        if result.number < len(results):
            made = results[result.number]
            if not internals.has_history(made):
                self._own[id(made)] = made
            return made
        # The job's own tensor will do, unless the bad value turns out to be in it.
        why = self.failures.get(result.entry, _NOT_AS_BEFORE)
        tensor = internals.tensor_at(result.tensor)
        if tensor is None or result.version != taping.version_of(tensor):
            raise Gone(why)
        copy: Tensor = self.copier.copy(tensor)
        self.unknown[tensors.storage_of(copy)] = why
        return copy

    def _view(self, view: View, base: Tensor) -> Tensor:
        if (base.shape, base.stride()) != view.base_layout[:2]:
            raise Gone(_NOT_AS_BEFORE)
        shape, stride, offset = view.layout
        offset += int(base.storage_offset()) - view.base_layout.offset
        if offset < 0:
            raise Gone(_NOT_AS_BEFORE)
        # A write may yet give a gradient to a base that has none.
        is_tracked = view.needs_gradient or not base.requires_grad
        with torch.set_grad_enabled(is_tracked):
            made = (base if is_tracked else base.detach()).as_strided(shape, stride, offset)
        jobs_own = internals.tensor_at(view.original)
        self.taken.append(Taken(made, jobs_own, None, False))
        return made

    def _target(self, target: Target) -> Tensor:
        place = target.place
        base = self._value_of(place.base if isinstance(place, View) else place)
        # The entry's result is the target's base, also where the target is another entry's view.
        self._targets.append(taping.base_of(base) if isinstance(place, Result) else base)
        made = self._view(place, base) if isinstance(place, View) else base
        if target.old is not None and (old := target.old.kept.get()) is not None:
            made.data.copy_(old)
        elif target.is_lost:  # Run on its own results, the op could fail where it had not.
            made.data.fill_(0.5)
        return made

    def _of_given(self, given: Given) -> Any:
        value = internals.tensor_at(given.kept.get)
        if value is None:
            raise Gone(taping.TOO_LARGE)
        if not isinstance(value, Tensor):
            return self.copier.copy(value)
        if given.is_target:
            made = isolation.cleaned(value)
            self.copier.cloned[tensors.storage_of(made)] = value
            return made
        if given.version != taping.version_of(value):
            raise Gone(_CHANGED)
        key = id(value), given.needs_gradient
        if key not in self._given:
            if value.requires_grad == given.needs_gradient:
                made = self.copier.copy(value)
            else:
                made = self.copier.stand_in(value, given.needs_gradient)
            self._given[key], self._own[id(made)] = (value, made), made
        made = self._given[key][1]
        if given.has_history:
            self.unknown[tensors.storage_of(made)] = _UNRECORDED
        return made

"""Records a function that writes in place. It gets an entry if a replay may need one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import device, functions, internals, tensors
from summaryd._backends.torch import tape as taping
from summaryd._backends.torch.stand_ins import StandIns
from summaryd._backends.torch.tape import Grade
from summaryd._watch import nested
from summaryd._watch.checks import SMALL

_LARGEST_COPY = 1 << 24  # Of data, and of the argument of a function such as `log_`.


class Write:
    """One call. It is made before the function runs."""

    def __init__(self, tape: _native.Tape, stand_ins: StandIns, call: Any) -> None:
        self._tape, self._stand_ins = tape, stand_ins
        function, self._args, self._kwargs = call
        self._about, self._has_out = functions.describe(function), call[2].get("out") is not None
        self.targets = taping.targets_in(self._args, self._kwargs)
        self.is_of_floats = any(x.is_floating_point() or x.is_complex() for x in self.targets)
        self._overwrites = self._about.overwrites or self._has_out
        self._known, self._old = {}, None
        if self.is_of_floats:
            for target in self.targets:
                stand_ins.forget_if_overwritten(target)
            self._known = {id(x): stand_ins.known(x) for x in self.targets}
            self._old = self.targets[0].clone() if self._needs_copy() else None

    def _needs_copy(self) -> bool:
        """A replay needs the old values, as for `total += x`. Those of a result it computes."""
        target = self.targets[0]
        if self._overwrites or len(self.targets) > 1 or type(target) is not Tensor:
            return False
        if self._known[id(target)] or target.requires_grad:
            return False
        if torch.is_grad_enabled() and self._tape.takes(self._args[1:]):
            return target.is_cpu or not device.in_capture(target.device)
        if not target.is_cpu or self._about.is_partial:
            return False
        size = target.numel()
        may_be_guilty = size > SMALL and (self._about.has_domain or self._stand_ins.is_data(target))
        return size <= (_LARGEST_COPY if may_be_guilty else SMALL)

    def grades(self, grade_of: Callable[[Tensor], int]) -> list[int] | None:
        """For after the call: one for each target, or None if the call needs no entry."""
        args, kwargs, targets = self._args, self._kwargs, self.targets
        takes_result = any(self._known.values()) or self._tape.takes((args, kwargs))
        first = targets[0]
        # A buffer that is filled row by row is not read each time.
        if self._about.is_partial and first.is_cpu and not internals.has_history(first):
            sources = (x for _, x in nested.leaves((args[1:], kwargs), "", object))
            return [Grade.BAD] if any(_is_bad(x, grade_of) for x in sources) else None
        grades = list(map(grade_of, targets))
        if Grade.BAD in grades or (takes_result and any(grades)):
            return grades
        for target in targets:
            if taping.base_of(target) is target:
                self._tape.forget(target)
        return None

    def arguments(self) -> tuple[Any, Any]:
        """The args and the kwargs, with a stand-in for each target."""
        args, kwargs = self._args, self._kwargs
        is_lost = self._old is None and not (self._overwrites or self._about.is_partial)
        refer = functools.partial(self._stand_ins.of_target, self._known, self._old, is_lost)
        if args and not self._has_out:
            return (nested.replace(refer, args[0], Tensor), *args[1:]), kwargs
        key = "out" if self._has_out else next(iter(kwargs))
        return args, kwargs | {key: nested.replace(refer, kwargs[key], Tensor)}

    def note(self, entry: _native.Entry, grades: list[int]) -> None:
        for number, (target, grade) in enumerate(zip(self.targets, grades, strict=True)):
            if grade or self._known[id(target)]:
                self._stand_ins.note_write(entry, number, target, grade or Grade.BAD)


def _is_bad(value: Any, grade_of: Callable[[Tensor], int]) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu and grade_of(value) != Grade.FINITE and bool(tensors.kinds_in(value))
    return isinstance(value, float) and not math.isfinite(value)

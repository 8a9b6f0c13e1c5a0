"""Judges a write that leaves a bad value in a weight, or in a copy of one such as its average.

The job may make such a write after its step has ended, or in its last step.
"""

from __future__ import annotations

import collections
import linecache
import re
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import functions, internals, tensors
from summaryd._backends.torch.model import Model, Weight
from summaryd._backends.torch.step import TorchStep
from summaryd._process import frames
from summaryd._watch import variables
from summaryd._watch.checks import NEG_INF, Phase, Site, Subject
from summaryd._watch.watch import Watch

_AVERAGE = re.compile(r"(?<![a-z])(ema|shadow|polyak)(?![a-z])", re.IGNORECASE)


class BadWrites:
    def __init__(self, watch: Watch, model: Model, pin: Callable[[Tensor], Any]) -> None:
        self._watch, self._model, self._pin = watch, model, pin
        # The job's next op may mend it. So it waits for the model's next call, or the step's end.
        self._first: tuple[Tensor, Site, int, int] | None = None
        self._has_told = False
        self._averages: collections.deque[weakref.ref[Tensor]] = collections.deque(maxlen=64)

    @property
    def has_one(self) -> bool:
        """It tells only of the first."""
        return self._first is not None or self._has_told

    def note(
        self, function: Any, target: Tensor, operands: list[Tensor], source: int | None
    ) -> None:
        """`source` is the storage that was first added to the target."""
        watch, step = self._watch, self._watch.step
        step.gradients = _native.SeenGradients()  # A write through `.data` changes no version.
        about = functions.describe(function)
        masks = NEG_INF * (about.is_partial or about.overwrites)
        if self.has_one or not tensors.kinds_in(target) & ~masks:
            return
        frame = sys._getframe() if functions.may_average(function) else None
        site = self._model.site_of(target)
        if not site and (weight := _weight_copied_to(self._model, target, operands, source, frame)):
            site = watch.sites.get(f"copy of {weight.name}", Subject.WEIGHT)
        if site and site.subject is Subject.WEIGHT:
            self.hold(target, site)

    def note_made(self, tensor: Tensor) -> None:
        """An average that is made anew at each step is known only by the code that makes it."""
        if not (tensors.is_strided(tensor) and tensor.ndim > 1):
            return
        if _AVERAGE.search(_running_code(sys._getframe())) and tensors.kinds_in(tensor) & ~NEG_INF:
            shapes = (x.shape for _, x in self._model.all_weights() if tensors.has_memory(x))
            if tensor.shape in shapes:
                self._averages.append(weakref.ref(tensor))

    def hold(self, target: Tensor, site: Site) -> None:
        watch, step = self._watch, self._watch.step
        verdict = watch.verdict_on(step)
        if not (self.has_one or verdict.skipped or verdict.damaged):
            has_begun = step.count or step.updated_at or step.has_backward
            # Where the job does not say when a step ends, what follows its update is a part of it.
            is_late = watch.options.by_flags and bool(watch.numbers.count) and not has_begun
            order = step.first_order - 1 if is_late else _native.next_order()
            self._first = target, site, watch.next_step - is_late, order

    def judge(self, sees_weights: bool = False) -> None:
        """With `sees_weights`, the step's own checks of the weights are about to follow."""
        while self._averages:  # The job has dropped those that were only terms of a sum.
            kept = internals.tensor_at(self._averages.pop())
            if kept is not None and not self.has_one:
                name = variables.names_of([kept]).get(id(kept), "average")
                self.hold(kept, self._watch.sites.get(name, Subject.WEIGHT))
        if self._first is None:
            return
        (target, site, number, order), self._first = self._first, None
        is_seen = sees_weights and number == self._watch.next_step and self._model.site_of(target)
        own = TorchStep(reads_at_once=True)
        if not is_seen and (check := own.check(target, site, Phase.UPDATE)):
            self._has_told, check.order, own.first_order = True, order, order
            self._watch.report_write(own, check, self._pin(target), number)


def _weight_copied_to(
    model: Model,
    target: Tensor,
    operands: list[Tensor],
    source: int | None,
    frame: FrameType | None,
) -> Weight | None:
    """It has that weight's shape, and the weight has been added to it, or is at hand for that.

    `source` is the storage that was first added to it. `frame` is set if the op could be a step of
    an average.
    """
    every = [(weight, x) for weight, x in model.all_weights() if tensors.has_memory(x)]
    own = [x for _, weight in every for x in (weight, weight.grad if weight.is_leaf else None)]
    storage = tensors.storage_of(target)
    if any(x is not None and tensors.storage_of(x) == storage for x in own):
        return None
    alike: dict[int | None, Weight] = {
        tensors.storage_of(x): weight for weight, x in every if x.shape == target.shape
    }
    if not alike:
        return None
    is_paired = len(operands) > 2 and len(operands) % 2 == 0  # As in `_foreach_lerp_`.
    index = next(i for i, x in enumerate(operands) if x is target) if is_paired else 0
    partner = operands[(index + len(operands) // 2) % len(operands) :][:1]
    at_hand = [] if frame is None else [*partner, *operands]
    if frame is not None and target.ndim > 1:  # Many a vector has the shape of some bias.
        at_hand += _tensors_at_hand(frame)
    return next(filter(None, map(alike.get, (source, *map(tensors.storage_of, at_hand)))), None)


def _jobs_frame(frame: FrameType) -> FrameType:
    while frame.f_back is not None and frame.f_code.co_filename.startswith(frames.OURS):
        frame = frame.f_back
    return frame


def _line_of(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def _running_code(frame: FrameType) -> str:
    """The name of the job's innermost function, and its line."""
    frame = _jobs_frame(frame)
    return f"{frame.f_code.co_name} {_line_of(frame)}"


def _tensors_at_hand(frame: FrameType) -> list[Tensor]:
    """A function's variables. At the top of a script, only those that the line names."""
    held = variables.variables_of(frame := _jobs_frame(frame))
    if frame.f_code.co_name == "<module>":
        held = {name: held.get(name) for name in re.findall(r"\w+", _line_of(frame))}
    return [x for x in held.values() if issubclass(type(x), Tensor)]

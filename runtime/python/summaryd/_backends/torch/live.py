"""For `ops=True`: checks the job's own ops as they run."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import internals, modes, ops, tensors
from summaryd._backends.torch.layers import Layers
from summaryd._backends.torch.model import Model
from summaryd._backends.torch.step import TorchStep
from summaryd._watch.backend import FINDING, Finder, Question
from summaryd._watch.checks import STATE, Check, Phase, Site, Subject
from summaryd._watch.origins import Origin, Place
from summaryd._watch.watch import Watch

_MAX_FLAGGED = 1_000_000
# Under `summaryd run --ops`, this knows what other threads and earlier steps have made.
origin_in_job: Callable[[Tensor], Origin | None] | None = None


def is_collective(op: Any) -> bool:
    return "c10d" in getattr(op, "namespace", "")


def place_at(
    frame: FrameType, module: str | None, phase: Phase, op: str, batch: int | None = None
) -> Place:
    source, stack = ops.locate(frame)
    return Place(module, phase, op, source, batch, _native.next_order(), stack)


class LiveFinder(ops.GuardedTracer, Finder):
    is_live = needs_old_weights = True

    def __init__(self, watch: Watch, model: Model, layers: Layers) -> None:
        super().__init__(self._site_of, watch.guard, FINDING)
        self._watch, self._model, self._layers = watch, model, layers
        # For each check that may be bad: its tensor's origin, and its storage.
        self._flagged: dict[Check, tuple[Origin | None, int]] = {}
        self._exchanged: set[int] = set()  # The storages that collectives took in this step.
        self._collectives: set[str] = set()
        internals.import_compiler()  # The job may compile later.
        # Left to skip a frame by itself, the compiler would raise under fullgraph=True.
        watch.undo.enter_context(internals.eagerly)
        self.__enter__()
        watch.undo.callback(internals.remove_dispatch_mode, self)

    def _site_of(self, tensor: Tensor) -> Site | None:
        inputs = self._watch.step.input_sites
        return self._model.site_of(tensor) or inputs.get(tensors.storage_of(tensor))

    def begin(self, step: TorchStep) -> bool:
        self.reset()
        self._exchanged = set()
        self._flagged, step.on_flagged = {}, self._note_check
        return True

    def is_paused(self) -> bool:
        return super().is_paused() or not self._watch.is_open

    def plan(self, func: Any, args: Any, kwargs: Any) -> modes.Plan:
        if is_collective(func):
            self._collectives.add(ops.describe(func).name)
            self._exchanged.update(map(tensors.storage_of, tensors.tensors_in(args)))
        return super().plan(func, args, kwargs)

    def here(self, op: str) -> Place:
        module, step = self._layers.running(), self._watch.step
        phase = Phase.FORWARD if module else step.phase
        batch = max(len(step.forward_ends) - (module is None), 0)
        return place_at(sys._getframe(1), module, phase, op, batch)

    def _note_check(self, check: Check, tensor: Tensor) -> None:
        if check.site.subject is not Subject.INPUT and len(self._flagged) < _MAX_FLAGGED:
            place = Place(None, check.phase, order=check.order)
            origin = self.origins.of(tensor, place)
            if origin_in_job is not None and origin is not None and not origin.place.op:
                origin = origin_in_job(tensor) or origin
            self._flagged[check] = origin, tensors.storage_of(tensor)

    def find(self, step: TorchStep, question: Question) -> Origin | None:
        """The origin of the step's damage, or else that of the NaN in the cause."""
        cause = question.cause
        checks = sorted((x for x in list(self._flagged) if x in step.bad), key=step.order_of)
        # A buffer may be a mask, so it counts only if the checks blame it.
        checks = [x for x in checks if x is cause or x.site.subject is not Subject.BUFFER]

        def origins_of(group: tuple[Subject, ...]) -> list[Origin]:
            found = (self._origin_of(check) for check in checks if check.site.subject in group)
            return [origin] if (origin := next(filter(None, found), None)) else []

        origin = question.first_origin(origins_of) if question.damaged else None
        return origin or (None if cause is None else self._origin_of(cause))

    def _origin_of(self, check: Check) -> Origin | None:
        origin, storage = self._flagged.get(check, (None, 0))
        if origin is None or not (origin.place.op or origin.storage != storage):
            return None
        op = origin.place.op
        if op in self._collectives or (not op and origin.storage in self._exchanged):
            return None  # Another rank made it.
        # What an op made and a loss holds was no mask, although it looked like one.
        if origin.intended and not (origin.facts and check.site.subject is Subject.LOSS):
            return None
        is_written = origin.storage == storage or origin.place.phase is Phase.UPDATE
        if check.site.subject in STATE and is_written:
            origin.site = check.site
        return origin

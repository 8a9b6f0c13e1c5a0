"""One step's marks: the tensors that were not finite, or that a device has yet to answer for."""

from __future__ import annotations

import math
import time
from typing import Any

import torch
from torch import Tensor

from summaryd import _device, _native
from summaryd._places import NEG_INF, POS_INF, Phase, Subject, kinds_of
from summaryd._watching import tensors

# A loop that never calls step() must not grow without bound.
_MAX_MARKS = 4000
_MAX_EVALUATION_MARKS = 200
_ROWS_A_COPY = 2048
# The keys of a batch may be new at every step.
_MAX_INPUTS = 1000
_OTHER_INPUTS = "other inputs"


class Site:
    """A place in the model."""

    __slots__ = ("from_start", "name", "number", "sentinels", "subject")

    def __init__(self, name: str, subject: Subject, number: int) -> None:
        self.name, self.subject, self.number = name, subject, number
        self.from_start: Mark | None = None  # What it held when the watch began.
        # A quantization observer marks an empty range with infinities.
        is_range = subject is Subject.BUFFER and name.endswith(("min_val", "max_val"))
        self.sentinels = POS_INF | NEG_INF if is_range else 0


class Sites:
    def __init__(self) -> None:
        self.watcher = _native.Watcher()
        self._sites: dict[tuple[str, Subject], Site] = {}
        self._inputs = 0

    def get(self, name: str, subject: Subject) -> Site:
        site = self._sites.get((name, subject))
        if site is None:
            if subject is Subject.INPUT and name != _OTHER_INPUTS:
                self._inputs += 1
                if self._inputs > _MAX_INPUTS:
                    return self.get(_OTHER_INPUTS, subject)
            number = self.watcher.site(name.encode(errors="replace"), subject)
            site = self._sites[name, subject] = Site(name, subject, number)
        return site


class Mark:
    def __init__(self, site: Site, phase: Phase, tensor: Tensor, stats: list[float] | None) -> None:
        self.site, self.phase, self.time = site, phase, time.time()
        self.stats = stats
        self.pending = self.uncounted = stats is None
        self.dtype = str(tensor.dtype).removeprefix("torch.")
        self.shape = () if tensor.is_nested else tuple(tensor.shape)
        self.size = tensor.numel()
        self.given: list[Mark] = []
        self.given_kinds = 0
        self.is_masked = type(tensor.grad_fn).__name__.startswith("MaskedFill")
        self.op = self.source = ""
        self.evaluating = self.exchanged = False
        self.order = 0

    @property
    def kinds(self) -> int:
        return kinds_of(self.stats)


class Record:
    """It is also the copy that a writer's queue waits for."""

    def __init__(self) -> None:
        self.trace = _native.Trace()
        self.marks: list[Mark] = []
        self.updated = False
        self.looks = 0
        # The index in `marks` and the time at which each outermost call returned.
        self.forward_ends: list[tuple[int, float]] = [(0, time.time())]
        self.batches: list[Any] = []
        self.copies: list[_device.Copy] = []  # Others that the step's report needs.
        self._rows: dict[tuple[torch.device, torch.dtype], list[tuple[Mark, Tensor, Tensor]]] = {}
        self._sent: list[tuple[_device.Copy, list[Mark]]] = []

    def look(self, tensor: Tensor, site: Site, phase: Phase) -> Mark | None:
        """None if it is known to be finite. The caller puts the mark in its place."""
        # One rank may evaluate while the others do not.
        self.looks += phase > Phase.FORWARD or torch.is_grad_enabled()
        mark = self._look(tensor, site, phase)
        if mark is not None:
            mark.order = self.looks
        return mark

    def _look(self, tensor: Tensor, site: Site, phase: Phase) -> Mark | None:
        floats = tensors.floats_of(tensor)
        if floats is None:
            return None
        if floats.is_cpu:
            stats = tensors.check(floats, self.trace, site.number)
            return None if stats is None else Mark(site, phase, tensor, stats)
        if floats.is_meta or floats.numel() == 0 or tensors.is_transformed(floats):
            return None
        if floats.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        # A sum would overflow on finite data. This does not, and runs at the speed of memory.
        low, high = torch.aminmax(floats.detach())
        mark = Mark(site, phase, tensor, None)
        self._rows.setdefault((floats.device, floats.dtype), []).append((mark, low, high))
        return mark

    def add(self, tensor: Tensor, site: Site, phase: Phase) -> Mark | None:
        mark = self.look(tensor, site, phase)
        if mark is not None:
            self.marks.append(mark)
        return mark

    def send(self) -> None:
        """Starts the copies of what the devices have reduced."""
        rows, self._rows = self._rows, {}
        for group in rows.values():
            ends = torch.stack([end for _, *pair in group for end in pair])
            self._sent.append((_device.Copy(ends), [mark for mark, _, _ in group]))

    def tidy(self) -> None:
        """Between outermost calls: lets go of what is no longer needed."""
        if len(self.marks) < _MAX_EVALUATION_MARKS:
            return
        if sum(map(len, self._rows.values())) >= _ROWS_A_COPY:
            self.send()
        self._receive(wait=False)
        kept: list[Mark] = []
        for mark in self.marks:
            limit = _MAX_EVALUATION_MARKS if mark.evaluating else _MAX_MARKS
            if mark.pending or (mark.stats is not None and len(kept) < limit):
                kept.append(mark)
        if len(kept) < len(self.marks):
            self.marks[:] = kept
            self.forward_ends = [(len(kept), time.time())]

    def ready(self) -> bool:
        return all(copy.ready() for copy in (*self.copies, *(copy for copy, _ in self._sent)))

    def result(self) -> Record:
        """Waits for the devices, and brings the trace up to date."""
        self.send()
        self._receive(wait=True)
        self.trace.forget_sightings()
        for mark in self.marks:
            if mark.stats is None:
                continue
            given = mark.given_kinds
            for other in mark.given:
                given |= other.kinds
            site = mark.site
            from_start = site.from_start.kinds if site.from_start else 0
            from_start |= site.sentinels | (NEG_INF if mark.is_masked else 0)
            source = mark.source.encode(errors="replace")
            details = (mark.phase, site.subject, mark.dtype, mark.shape, mark.op, source)
            self.trace.add(
                site.number,
                mark.time,
                mark.stats,
                mark.uncounted,
                given,
                from_start,
                mark.evaluating,
                (*details, mark.order, mark.exchanged),
            )
        return self

    def _receive(self, wait: bool) -> None:
        while self._sent and (wait or self._sent[0][0].ready()):
            copy, marks = self._sent.pop(0)
            ends = copy.result()[0].tolist()
            for mark, low, high in zip(marks, ends[::2], ends[1::2], strict=True):
                mark.pending = False
                if math.isfinite(low) and math.isfinite(high):
                    self.trace.note(mark.site.number, max(-low, high))
                else:
                    kinds = [math.isnan(high), high == math.inf, low == -math.inf]
                    mark.stats = [
                        *map(float, kinds),
                        mark.size,
                        *[abs(high) if math.isfinite(high) else 1.0] * 2,
                        0,
                        0,
                    ]

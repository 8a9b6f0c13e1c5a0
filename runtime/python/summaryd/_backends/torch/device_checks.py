"""Checks tensors on a device: it reduces them there, and reads the results when they arrive."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import device, internals, tensors
from summaryd._backends.torch.device_copy import describe_failure
from summaryd._watch.checks import Check, Site
from summaryd._watch.step import Step

_GROUPS_PER_COPY = 256


class _Group(NamedTuple):
    """Numbers of one device and type, and what takes them when they have arrived."""

    numbers: list[Tensor]
    take: Callable[[list[float]], object]
    order: int


class Probe:
    """The kinds of non-finite value in tensors that belong to no site, once they have arrived."""

    def __init__(self) -> None:
        self.stats = _native.Stats()


class DeviceChecks:
    def __init__(self, step: Step) -> None:
        self._step = weakref.proxy(step)
        self._unsent: collections.deque[_Group] = collections.deque()
        self._awaited: set[int] = set()  # The orders of the groups that have not arrived.
        # For each bad check that is not counted: its tensor, and that tensor's version then.
        self.uncounted: dict[Check, tuple[weakref.ref[Tensor], int | None]] = {}

    def is_idle(self) -> bool:
        return not self._awaited

    def known_through(self) -> float:
        return min(self._awaited.copy(), default=math.inf)

    def add(self, check: Check, part: Tensor, whole: Tensor) -> None:
        """Checks one of the `float_parts` of `whole`."""
        seen = weakref.ref(whole), internals.version_of(whole)
        self._add_one(
            self._step.trace, check.site.number, part, lambda _, x: self._note(check, x, seen)
        )

    def probe(self, probe: Probe, part: Tensor) -> None:
        def note(_: int, stats: _native.Stats) -> None:
            probe.stats = stats

        self._add_one(_native.Trace(), 0, part, note)

    def _add_one(
        self,
        trace: _native.Trace,
        site: int,
        part: Tensor,
        on_bad: Callable[[int, _native.Stats], None],
    ) -> None:
        def take(numbers: list[float]) -> None:
            high, low = numbers
            for index, stats in trace.note_min_max([site], [size], [high, -low, math.isnan(low)]):
                on_bad(index, stats)

        size = part.numel()
        self.read(list(tensors.extremes(part)), take)

    def add_many(self, like: Check, members: Sequence[Member], measures: bool) -> None:
        """Checks contiguous tensors of one device and type, in two ops, or three with `measures`.

        A bad one gets a copy of `like` as that is when the results arrive.
        """
        parts = [member.part for member in members]
        with torch.no_grad():
            results = internals.largest_values(parts) + internals.norms(parts, math.inf)
            results += internals.norms(parts, 2) if measures else []
        sizes, dtype = [part.numel() for part in parts], tensors.dtype_of(parts[0])
        about = [
            (m.site, m.position, m.whole.shape, weakref.ref(m.whole), internals.version_of(m.whole))
            for m in members
        ]

        sites, trace = [member.site.number for member in members], self._step.trace

        def take(numbers: list[float]) -> None:
            count = len(sites)
            highs, largest = numbers[:count], numbers[count : 2 * count]
            # Beside +Inf, a -Inf cannot be seen.
            lows = [m if m > high else 0.0 for high, m in zip(highs, largest, strict=True)]
            values = [*highs, *lows, *map(float, map(math.isnan, largest))]
            for index, stats in trace.note_min_max(sites, sizes, values):
                site, position, shape, reference, version = about[index]
                check = dataclasses.replace(
                    like, site=site, position=position, dtype=dtype, shape=tuple(shape)
                )
                self._note(check, stats, (reference, version))
            if measures:
                trace.note_squares(sites, [norm * norm for norm in numbers[2 * count :]])

        self.read(results, take)

    def _note(
        self, check: Check, stats: _native.Stats, seen: tuple[weakref.ref[Tensor], int | None]
    ) -> None:
        check.uncounted = stats.size != 1
        self._step.add(check, stats)
        if check.uncounted and check in self._step.bad:
            self.uncounted[check] = seen

    def read(self, numbers: list[Tensor], take: Callable[[list[float]], object]) -> None:
        group = _Group(numbers, take, _native.next_order())
        self._awaited.add(group.order)
        self._unsent.append(group)
        if len(self._unsent) >= _GROUPS_PER_COPY:
            self.send()

    def send(self) -> None:
        """Starts to copy the results that the devices hold: one copy for each device."""
        if not self._unsent or device.in_capture(self._unsent[0].numbers[0].device):
            return
        by_device: dict[torch.device, dict[torch.dtype, list[_Group]]] = {}
        for _ in range(len(self._unsent)):  # The threads of nn.DataParallel may add more.
            group = self._unsent.popleft()
            first = group.numbers[0]
            by_device.setdefault(first.device, {}).setdefault(first.dtype, []).append(group)
        for by_type in by_device.values():
            rows = list(by_type.values())
            try:
                stacks = [torch.stack([x for g in row for x in g.numbers]) for row in rows]
                copy = device.Copy(*stacks)
            except RuntimeError as error:  # The job's own next op will raise it too.
                self._step.lost = describe_failure(error)
                continue
            takers = [[(len(g.numbers), g.take, g.order) for g in row] for row in rows]
            self._step.expect(copy, functools.partial(self._receive, takers))

    def _receive(self, takers: list[list[tuple[int, Any, int]]], host: list[Tensor]) -> None:
        for row, stack in zip(takers, host, strict=True):
            numbers, start = stack.tolist(), 0
            for count, take, order in row:
                take(numbers[start : start + count])
                start += count
                self._awaited.discard(order)


class Member(NamedTuple):
    part: Tensor
    whole: Tensor
    site: Site
    position: int

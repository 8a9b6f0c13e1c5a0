"""Gathers what was seen of a step, and has it judged, where no framework's hooks do that."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from summaryd import _activations, _native
from summaryd._places import Phase, Subject, kinds_of

_TICK = 1e-6  # Seconds between the made-up times of neighbouring checks.


@dataclasses.dataclass(eq=False)
class Probe:
    """One check of one tensor. In a traced step, it is the same object each time."""

    name: str
    subject: Subject
    phase: Phase
    site: int
    order: int
    dtype: str
    shape: tuple[int | None, ...]
    given: Sequence[Probe] = ()  # Of what its layer took in.
    given_kinds: int = 0
    op: str = ""
    source: str = ""
    op_inputs: Sequence[Any] = ()
    time: float | None = None  # Traced code has none.
    is_last: bool = False  # It looks at what the step has left, whenever it was traced.

    @property
    def is_aside(self) -> bool:
        """It matters only if a layer that took it in gave something bad."""
        return self.subject is Subject.INNER and not self.op


class Step:
    def __init__(self) -> None:
        self.trace = _native.Trace()
        self.bad: dict[Probe, tuple[list[float], bool]] = {}  # The stats, and if only of kinds.
        self.batch: dict[str, Any] = {}

    def check(self, probe: Probe, array: Any) -> None:
        stats = _native.check_array(probe.name, array)
        if kinds_of(stats):
            self.bad[probe] = stats, False
        else:
            self.trace.note(probe.site, max(-stats[4], stats[5], 0))

    def add_ends(self, probes: Sequence[Probe], sites: list[int], ends: list[float]) -> None:
        """`ends` are as for Trace.note_ends()."""
        for index in self.trace.note_ends(sites, ends):
            high, low, nan = ends[index :: len(sites)]
            size = math.prod(3 if size is None else size for size in probes[index].shape)
            kinds = [float(nan != 0), float(high == math.inf), float(low == math.inf)]
            # A mask of zeros and -Inf is told by its largest value.
            finite = abs(high) if math.isfinite(high) else 1.0
            stats = [*kinds, max(size, sum(kinds)), finite, finite, 0, 0]
            self.bad[probes[index]] = stats, size > 1


class Judge:
    def __init__(self, writer: Any, evidence_bytes: int) -> None:
        self._writer, self._evidence_bytes = writer, evidence_bytes
        self._watcher = _native.Watcher()
        self._sites: dict[tuple[str, Subject], int] = {}
        self._from_start: dict[int, int] = {}
        self.orders = itertools.count(1)

    def probe(self, name: str, subject: Subject, phase: Phase, like: Any, **more: Any) -> Probe:
        site = self._sites.get((name, subject))
        if site is None:
            site = self._sites[name, subject] = self._watcher.site(
                name.encode(errors="replace"), subject
            )
        dtype = getattr(like.dtype, "name", None) or str(like.dtype).removeprefix("torch.")
        try:
            shape = tuple(like.shape)
        except ValueError:  # Not even its rank is known.
            shape = (None,)
        return Probe(name, subject, phase, site, next(self.orders), dtype, shape, **more)

    def note_start(self, step: Step) -> None:
        """What is not finite from the start is a mask or a sentinel, and no damage."""
        self._from_start = {probe.site: kinds_of(stats) for probe, (stats, _) in step.bad.items()}

    def time_of(self, began: float, order: int) -> float:
        """Traced code has no clock, so its order is passed off as time."""
        return began + order % 100_000 * _TICK

    def judge(
        self, step: Step, number: int, began: float, ended: float, scale: float | None
    ) -> str:
        """Returns the cause of the step's damage, if it did any."""
        needed = {given for probe in step.bad for given in probe.given}
        probes = sorted(
            (p for p in step.bad if p in needed or not p.is_aside),
            key=lambda p: (p.is_last, p.order),
        )
        _put_losses_in_place(probes)
        time = began
        for probe in probes:
            stats, uncounted = step.bad[probe]
            given = probe.given_kinds
            for other in probe.given:
                given |= kinds_of(step.bad[other][0]) if other in step.bad else 0
            shape = [-1 if size is None else size for size in probe.shape]
            source = probe.source.encode(errors="replace")
            about = (
                probe.phase,
                probe.subject,
                probe.dtype,
                shape,
                probe.op,
                source,
                probe.order,
                False,
            )
            follows = probe.subject is Subject.LOSS and time > began
            own = time + _TICK / 2 if follows else probe.time or self.time_of(began, probe.order)
            time = max(time, own)
            from_start = self._from_start.get(probe.site, 0)
            step.trace.add(probe.site, time, stats, uncounted, given, from_start, False, about)

        def save() -> bytes:
            cause = self._watcher.foresee(step.trace, scale is not None)[2]
            inputs = () if cause is None else probes[cause].op_inputs
            return os.fsencode(
                self._save(
                    {**{f"op_input_{i}": x for i, x in enumerate(inputs)}, **step.batch}, number
                )
            )

        damaged, cause = self._watcher.judge(
            self._writer, step.trace, number, ended, scale, True, save
        )
        return cause if damaged else ""

    def settle(self, number: int) -> None:
        self._watcher.settle(self._writer, number)

    def _save(self, tensors: Mapping[str, Any], number: int) -> str:
        import numpy as np

        arrays, room = {}, self._evidence_bytes
        for name, tensor in tensors.items():
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                if (array := np.asarray(tensor)).nbytes <= room:
                    arrays[name], room = array, room - array.nbytes
        if not arrays:
            return ""
        return save_evidence(
            self._writer._folder,
            number,
            ".npz",
            lambda file: _activations.save_arrays(file, arrays),
        )


def _put_losses_in_place(probes: list[Probe]) -> None:
    """A loss that was handed over at the end of its step came before the backward pass."""
    later = next(
        (i for i, probe in enumerate(probes) if probe.phase > Phase.LOSS or probe.is_last),
        len(probes),
    )
    probes[later:] = sorted(probes[later:], key=lambda probe: probe.subject is not Subject.LOSS)


def save_evidence(folder: str, step: int, suffix: str, write: Callable[[Any], None]) -> str:
    """Gives the file's path, or nothing."""
    path = ""
    try:
        os.makedirs(folder, exist_ok=True)
        descriptor, path = tempfile.mkstemp(suffix, f"summaryd-evidence-step{step}-", folder)
        with os.fdopen(descriptor, "wb") as file:
            write(file)
    except (OSError, RuntimeError) as error:
        _native.warn(f"the batch of step {step} was not saved: {error}")
        with contextlib.suppress(OSError):
            os.unlink(path)
        return ""
    return path


def log_distributions(writer: Any, kind: str, counted: Mapping[str, Any], step: int) -> None:
    """Takes results of _native.count(). They raise no alert: the watch has judged them."""
    norms = {}
    for name, (stats, edges, counts) in counted.items():
        writer._add_counted_histogram(
            f"watch.{kind}s/{name}", stats, edges, counts, 0, step, None, False
        )
        norms[name] = (
            math.nan if stats[0] else math.inf if stats[1] or stats[2] else math.sqrt(stats[7])
        )
    if norms:
        scalars = [(f"watch.{kind}_norms/{name}", norm) for name, norm in norms.items()]
        writer._add_unchecked_scalars(
            [(f"watch/{kind}_norm", math.hypot(*norms.values())), *scalars], step
        )

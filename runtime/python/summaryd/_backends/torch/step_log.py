"""Checks PyTorch tensors for a step's log: in place in main memory, and later on a device."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import internals, tensors
from summaryd._watch.checks import Check, Phase, Site
from summaryd._watch.step_log import CheckGroup, StepLog
from summaryd._writer import device
from summaryd._writer.port import Counted

_CHECKS_PER_COPY = 2048


class TorchLog(StepLog):
    def __init__(self) -> None:
        super().__init__()
        self.flagged = 0  # Counts the checks that were bad, or whose result is on a device.
        # For each outermost call of a training step, the order at which it returned.
        self.forward_ends: list[int] = []
        self.input_sites: dict[int, Site] = {}  # For the flagged inputs, by their storage.
        self._unsent: dict[
            tuple[torch.device, torch.dtype], list[tuple[Check, Tensor, Tensor]]
        ] = {}

    def check(
        self, tensor: Tensor, site: Site, phase: Phase, evaluating: bool = False
    ) -> Check | None:
        """Returns None if the tensor is known to be finite."""
        self.count += not evaluating  # One rank may evaluate while the others do not.
        if tensors.READER.is_plain_and_finite(tensor, self.trace, site.number):
            return None
        floats = tensors.floats_of(tensor)
        if floats is None:
            return None
        if floats.is_cpu:
            stats = tensors.READER.stats_of(floats)
            if stats is None:
                return None
            if not stats.kinds:
                self.trace.note_finite(site.number, stats.magnitude)
                return None
            check = self._describe(tensor, site, phase, evaluating)
            self.add(check, stats)
            return check
        if floats.is_meta or floats.numel() == 0 or internals.is_transformed(floats):
            return None
        if not tensors.has_memory(floats):
            return None
        if floats.is_cuda and torch.cuda.is_current_stream_capturing():
            return None
        check = self._describe(tensor, site, phase, evaluating)
        unsent = self._unsent.setdefault((floats.device, floats.dtype), [])
        # A sum would overflow on finite data. This does not, and runs at the speed of memory.
        unsent.append((check, *torch.aminmax(floats.detach())))
        if len(unsent) >= _CHECKS_PER_COPY:
            self.send()
            self.receive(wait=False)
        return check

    def _describe(self, tensor: Tensor, site: Site, phase: Phase, evaluating: bool) -> Check:
        self.flagged += 1
        check = Check(site, phase, tensors.dtype_of(tensor), tensors.shape_of(tensor), self.count)
        check.order, check.evaluating = _native.next_order(), evaluating
        check.masked = type(tensor.grad_fn).__name__.startswith("MaskedFill")
        return check

    def send(self) -> None:
        """Starts to copy the results that the devices hold."""
        unsent, self._unsent = self._unsent, {}
        for rows in unsent.values():
            checks, lows, highs = zip(*rows, strict=True)
            copy = device.Copy(torch.stack([*highs, *lows]))
            self.expect(copy, functools.partial(self._receive, CheckGroup(checks)))

    def _receive(self, group: CheckGroup, host: list[Tensor]) -> None:
        highs, lows = host[0].view(2, -1).tolist()
        self.add_min_max(
            group, [*highs, *(-low for low in lows), *map(float, map(math.isnan, highs))]
        )

    def ready(self) -> bool:
        self.send()
        return super().ready()

    def result(self) -> StepLog:
        self.send()
        return super().result()

    def add_histograms(self, kind: str, named: Iterable[tuple[str, Tensor | None]]) -> None:
        """Counts the values now. They are logged once the step's number is known."""
        counted = self.histograms[kind]
        for name, tensor in named:
            if tensor is None or not tensor.numel():
                continue
            floats = tensors.floats_of(tensor.coalesce() if tensor.is_sparse else tensor)
            if floats is None or floats.is_meta or not floats.numel():
                continue
            if floats.is_cpu:
                counted[name] = _native.count(name, floats)
            else:
                keep = functools.partial(_keep_histogram, counted, name)
                self.expect(device.histogram(floats.detach(), [], 0), keep)


def _keep_histogram(counted: dict[str, Counted], name: str, host: list[Tensor]) -> None:
    counted[name] = device.to_counted(host)

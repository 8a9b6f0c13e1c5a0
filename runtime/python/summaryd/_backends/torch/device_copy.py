"""Copies PyTorch tensors to main memory without a wait, and has them logged when they arrive.

A copy ends by setting a flag in main memory, so its arrival is seen with no call into the driver.
Such a call fails after a device-side assert, and from any thread it would spoil a graph capture.
"""

from __future__ import annotations

import collections
import math
import os
import time
from typing import Any

import torch
from torch import Tensor

from summaryd._writer import deferred

_ALIGNMENT = 16
_LARGEST_KEPT = 1 << 20


def in_capture(device: torch.device) -> bool:
    """Whether this thread's work on the device is being recorded in a graph, and does not run."""
    is_capturing = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return is_capturing is not None and bool(is_capturing())


def describe_failure(error: RuntimeError) -> str:
    first_line = str(error).partition("\n")[0]
    return f"the device failed: {first_line}"


class _Buffer:
    """Pinned memory, whose first byte is the flag."""

    def __init__(self, size: int) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.bytes = self.tensor.numpy()


# By size. Small buffers are never freed, since freeing one after a device-side assert aborts.
_spare: dict[int, list[_Buffer]] = collections.defaultdict(list)


class Copy:
    """Copies tensors of one device, in the order of its stream."""

    def __init__(self, *tensors: Tensor) -> None:
        self._device = device = tensors[0].device
        self._buffer: _Buffer | None = None
        self._loss = ""  # Why it will never arrive.
        module: Any = getattr(torch, device.type, None)
        if not hasattr(module, "current_stream"):
            self._host = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
            return
        sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
        size = 1 << (sum(sizes) + _ALIGNMENT * (len(sizes) + 1)).bit_length()
        try:
            self._buffer = buffer = _spare[size].pop()
        except IndexError:
            self._buffer = buffer = _Buffer(size)
        buffer.bytes[0], self._host, start = 0, [], _ALIGNMENT
        for tensor, length in zip(tensors, sizes, strict=True):
            place = buffer.tensor[start : start + length].view(tensor.dtype).view(tensor.shape)
            self._host.append(place)
            place.copy_(tensor.detach(), non_blocking=True)
            start += math.ceil(length / _ALIGNMENT) * _ALIGNMENT
        buffer.tensor[:1].copy_(torch.ones(1, dtype=torch.uint8, device=device), non_blocking=True)
        self._event = module.Event()
        self._event.record(module.current_stream(device))
        deferred.arrives_unasked = True

    def _has_arrived(self) -> bool:
        buffer = self._buffer
        return buffer is None or bool(buffer.bytes[0])

    def ready(self) -> bool:
        return bool(self._loss) or self._has_arrived()

    def wait(self, seconds: float) -> bool:
        started = time.monotonic()
        while not self.ready():
            try:
                if not in_capture(self._device):
                    self._event.query()  # It raises if the device has failed.
            except RuntimeError as error:
                self._loss = describe_failure(error)
            waited = time.monotonic() - started
            if self.ready() or waited >= seconds:
                break
            time.sleep(min(waited / 500, 0.01))  # The device is idle until the job goes on.
        return self.ready()

    def give_up(self) -> None:
        self._loss = self._loss or "the device did not answer"

    def result(self) -> list[Tensor]:
        if not self._has_arrived():
            raise deferred.Lost(self._loss)
        if (buffer := self._buffer) is not None:
            self._host, self._buffer = [tensor.clone() for tensor in self._host], None
            if len(buffer.bytes) <= _LARGEST_KEPT:
                _spare[len(buffer.bytes)].append(buffer)
        return self._host


def _after_fork() -> None:
    _unusable.extend(_spare.values())
    _spare.clear()


_unusable: list[Any] = []  # A forked child can neither use nor free its parent's pinned memory.
os.register_at_fork(after_in_child=_after_fork)

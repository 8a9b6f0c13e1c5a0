"""Measures the loss and the gradient norm of each update, which tell a spike."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from summaryd._backends.torch.step_log import TorchLog

_UNKNOWN = math.nan, math.nan


class Sizes:
    """Fills in one log's `sizes`, as the numbers arrive."""

    def __init__(self, log: TorchLog) -> None:
        self._log = log
        # Since the last update: the losses that were given to the watch, and to `backward`.
        self._handed: list[float] = []
        self._differentiated: list[float] = []
        self._scales = [1.0]  # The last is by how much the latter and the gradients are too large.
        self._last = 0

    def add_loss(self, loss: Any, was_handed: bool) -> None:
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self._log.read(loss, (self._handed if was_handed else self._differentiated).append)

    def end_update(self, index: int, gradients: list[int], scale: Tensor | float | None) -> None:
        """`gradients` are the sites of those that optimizer number `index` takes."""
        log, self._last = self._log, index
        if isinstance(scale, Tensor):
            log.read(scale, self._scales.append)
        elif scale is not None:
            self._scales.append(scale)

        def note() -> None:
            scale = self._scales[-1] or math.nan
            scaled = sum(self._differentiated) if self._differentiated else math.nan
            log.sizes += [_UNKNOWN] * (index + 1 - len(log.sizes))
            loss = sum(self._handed) if self._handed else scaled / scale
            log.sizes[index] = loss, log.trace.take_norm(gradients) / scale
            self._handed.clear()
            self._differentiated.clear()

        log.then(note)

    def end_step(self) -> None:
        """A loss that is handed over after its update counts if no other is known."""
        log, index = self._log, self._last

        def note() -> None:
            if self._handed and index < len(log.sizes) and math.isnan(log.sizes[index][0]):
                log.sizes[index] = sum(self._handed), log.sizes[index][1]

        log.then(note)

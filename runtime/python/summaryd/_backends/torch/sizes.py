"""Measures the loss and the gradient norm of each update, which tell a spike."""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from summaryd._backends.torch.step import TorchStep

_UNKNOWN = math.nan, math.nan


class Sizes:
    """Fills in one step's `sizes`, as the numbers arrive."""

    def __init__(self, step: TorchStep) -> None:
        self._step = weakref.proxy(step)
        # Since the last update: the losses that were given to the watch, and to `backward`.
        self._handed: list[float] = []
        self._differentiated: list[float] = []
        # The last one is the loss scale that the gradients and `_differentiated` carry.
        self._scales = [1.0]
        self._last = 0

    def add_loss(self, loss: Any, was_handed: bool) -> None:
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self._step.read(loss, (self._handed if was_handed else self._differentiated).append)

    def end_update(self, index: int, gradients: list[int], scale: Tensor | float | None) -> None:
        """`gradients` are the sites of those that optimizer number `index` takes."""
        step, self._last = self._step, index
        if isinstance(scale, Tensor):
            step.read(scale, self._scales.append)
        elif scale is not None:
            self._scales.append(scale)

        def note() -> None:
            scale = self._scales[-1] or math.nan
            scaled = sum(self._differentiated) if self._differentiated else math.nan
            step.sizes += [_UNKNOWN] * (index + 1 - len(step.sizes))
            loss = sum(self._handed) if self._handed else scaled / scale
            step.sizes[index] = loss, step.trace.take_norm(gradients) / scale
            self._handed.clear()
            self._differentiated.clear()

        step.then(note)

    def end_step(self) -> None:
        """A loss that is handed over after its update counts if no other is known."""
        step, index = self._step, self._last

        def note() -> None:
            if self._handed and index < len(step.sizes) and math.isnan(step.sizes[index][0]):
                step.sizes[index] = sum(self._handed), step.sizes[index][1]

        step.then(note)

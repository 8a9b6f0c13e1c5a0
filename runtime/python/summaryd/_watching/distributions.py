"""Histograms and norms that are computed now, and logged once their step is known."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from summaryd import _device, _native
from summaryd._watching import tensors
from summaryd._watching.record import Record


class Distributions:
    """Of the weights, or of the gradients. They raise no alert: the watch has judged them."""

    def __init__(
        self, kind: str, named: Iterable[tuple[str, Tensor | None]], record: Record
    ) -> None:
        self._kind = kind
        self._counted: dict[str, Any] = {}
        for name, tensor in named:
            if tensor is None or not tensor.numel():
                continue
            floats = tensors.floats_of(tensor.coalesce() if tensor.is_sparse else tensor)
            if floats is None or floats.is_meta or not floats.numel():
                continue
            if floats.is_cpu:
                self._counted[name] = _native.count(name, floats)
            else:
                self._counted[name] = _device.histogram(floats.detach(), [], 0)
                record.copies.append(self._counted[name])

    def log(self, writer: Any, step: int) -> None:
        norms = {}
        for name, counted in self._counted.items():
            if isinstance(counted, _device.Copy):
                counted = [part.tolist() for part in counted.result()]
            stats = counted[0]
            writer._add_counted_histogram(
                f"watch.{self._kind}s/{name}", *counted, 0, step, None, False
            )
            norms[name] = (
                math.nan if stats[0] else math.inf if stats[1] or stats[2] else math.sqrt(stats[7])
            )
        if norms:
            scalars = [(f"watch.{self._kind}_norms/{name}", norm) for name, norm in norms.items()]
            writer._add_unchecked_scalars(
                [(f"watch/{self._kind}_norm", math.hypot(*norms.values())), *scalars], step
            )

"""Histograms and norms that are computed now, and logged once their step is known."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from summaryd import _device, _native, _steps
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
        counted = {
            name: [part.tolist() for part in one.result()] if isinstance(one, _device.Copy) else one
            for name, one in self._counted.items()
        }
        _steps.log_distributions(writer, self._kind, counted, step)

"""Reads PyTorch's tensors for the search for a value's origin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import device, tensors
from summaryd._backends.torch.seals import Seal
from summaryd._watch.checks import NAN, NEG_INF, POS_INF, Site
from summaryd._watch.origins import Origin, Origins

_TESTS = {NAN: torch.isnan, POS_INF: torch.isposinf, NEG_INF: torch.isneginf}


class TorchOrigins(Origins):
    """An op that copies has an operand on another device than its result."""

    def __init__(self, site_of: Callable[[Tensor], Site | None]) -> None:
        super().__init__()
        self._site_of = site_of
        self._seals: dict[int, Seal] = {}  # By address.

    def forget(self, array: Tensor | None = None) -> None:
        super().forget(array)
        if array is None:
            self._seals.clear()
        elif self._seals:
            self._seals.pop(self.storage_of(array), None)

    def note(self, result: Tensor, *args: Any) -> list[Origin]:
        self._forget_if_stale(result)
        if tensors.is_strided(result):
            self._seals[self.storage_of(result)] = Seal(result)
        return super().note(result, *args)

    def known(self, operand: Any, original: Any, kind: int) -> Origin | None:
        if isinstance(original, Tensor):
            self._forget_if_stale(original)
        return super().known(operand, original, kind)

    def before_op(self, arguments: Any) -> None:
        for tensor in tensors.tensors_in(arguments) if self._seals else ():
            self._forget_if_stale(tensor)

    def _forget_if_stale(self, tensor: Tensor) -> None:
        """NumPy may have written to it. Or no op has made it, and it has a freed one's address."""
        seal = self._seal_of(tensor)
        if seal and seal.is_freed:
            self.forget(tensor)
        elif seal and seal.is_broken(tensor):
            self.forget(tensor)
            self.after_overwrite(tensor)

    def after_overwrite(self, tensor: Tensor) -> None:
        """NumPy has written to a tensor in which an op had left a bad value."""

    def note_write(self, tensor: Tensor) -> None:
        if seal := self._seal_of(tensor):
            seal.renew(tensor)

    def _seal_of(self, tensor: Tensor) -> Seal | None:
        may_have = self._seals and tensors.is_strided(tensor)
        return self._seals.get(self.storage_of(tensor)) if may_have else None

    def storage_of(self, array: Tensor) -> int:
        return tensors.storage_of(array)

    def site_of(self, array: Tensor) -> Site | None:
        return self._site_of(array)

    def type_of(self, array: Tensor) -> tuple[str, tuple[int, ...]]:
        return tensors.dtype_of(array), tensors.shape_of(array)

    def stats_of(self, array: Tensor) -> _native.Stats:
        values = tensors.floats_of(array)
        values = array.float() if values is None else values
        if values.is_cpu or values.numel() == 0:
            return _native.stats("operand", values)
        return device.to_stats(device.stats(values.detach()))

    def bad_stats(self, array: Tensor) -> _native.Stats | None:
        return tensors.bad_stats(array)

    def broadcasts(self, operand: Tensor, result: Tensor) -> bool:
        return super().broadcasts(operand, result) and not any(
            x.layout is not torch.strided or x.is_nested or x.is_complex()
            for x in (operand, result)
        )

    def places_of(self, array: Tensor, kind: int) -> Tensor:
        return _TESTS[kind](tensors.widened(array))

    def at(self, array: Tensor, mask: Tensor) -> Tensor:
        return tensors.widened(array).expand(mask.shape)[mask.to(array.device)]

    def where_finite(self, array: Tensor, mask: Tensor) -> Tensor:
        return mask & tensors.widened(array).isfinite().to(mask.device)

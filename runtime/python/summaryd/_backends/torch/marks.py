"""Follows a NaN that leaves PyTorch during a replay, and comes back.

No op shows the copy that NumPy, a list, a Python number, `pickle` or `deepcopy` makes. But a NaN
has spare bits, which copies and most arithmetic keep. So a replay writes into each NaN a mark of
the op that made it, and knows that NaN again by the mark.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from summaryd._backends.torch import internals, tensors
from summaryd._backends.torch.origins import TorchOrigins
from summaryd._watch.checks import NAN, Site
from summaryd._watch.origins import Origin, is_made, likeliest

# A mark is the 16 bits below a double's quiet bit. A cast to float32 and back keeps them.
_QUIET_NAN, _SHIFT = 0x7FF8 << 48, 35
_MARKS = range(0x5A00, 0xA500)  # Far from the all-0 and all-1 bits that other NaNs have.


class MarkingOrigins(TorchOrigins):
    """It writes to results, so it is only for ops whose results the job never sees."""

    def __init__(self, site_of: Callable[[Tensor], Site | None]) -> None:
        super().__init__(site_of)
        self._nans: dict[Origin, float] = {}
        self._by_mark: dict[int, Origin] = {}

    def note(self, result: Tensor, *args: Any) -> list[Origin]:
        found = super().note(result, *args)
        if _has_spare_bits(result) and 0 not in result.stride():
            origin = super().known(result, result, NAN)
            if origin and is_made(origin):
                result.detach().nan_to_num_(self._nan_of(origin), math.inf, -math.inf)
                self.note_write(result)
        return found

    def _nan_of(self, origin: Origin) -> float:
        if origin not in self._nans and len(self._nans) < len(_MARKS):
            mark = _MARKS[len(self._nans)]
            (self._nans[origin],) = struct.unpack(
                "d", struct.pack("Q", _QUIET_NAN | mark << _SHIFT)
            )
            self._by_mark[mark] = origin
        return self._nans.get(origin, math.nan)

    def known(self, operand: Any, original: Any, kind: int) -> Origin | None:
        by_address = super().known(operand, original, kind)
        if by_address or kind != NAN or not self._nans:
            return by_address
        if not isinstance(operand, Tensor):
            return self._read_marks(torch.tensor(operand, dtype=torch.float64, device="cpu"))
        return self._read_marks(operand) if _has_spare_bits(original) else None

    def _read_marks(self, values: Tensor) -> Origin | None:
        marks = values.detach()[values.isnan()].double().view(torch.int64) >> _SHIFT & 0xFFFF
        return likeliest(map(self._by_mark.get, marks.bincount().nonzero().flatten().tolist()))


def _has_spare_bits(tensor: Tensor) -> bool:
    is_plain = type(tensor) in tensors.PLAIN and not internals.is_transformed(tensor)
    is_wide = tensor.dtype in (torch.float32, torch.float64)
    return is_plain and is_wide and tensors.is_strided(tensor) and tensor.is_cpu

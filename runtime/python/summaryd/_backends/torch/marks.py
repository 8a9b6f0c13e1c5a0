"""Follows a NaN that leaves PyTorch during a replay, and comes back.

No op shows the copy that NumPy, a list, a Python number, `pickle` or `deepcopy` makes. But a NaN
has spare bits, which copies and most arithmetic keep. So a replay writes into each NaN a mark of
the op that made it, and knows that NaN again by the mark.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from summaryd._backends.torch import internals, tensors
from summaryd._backends.torch.origins import TorchOrigins
from summaryd._watch.checks import NAN, Site
from summaryd._watch.origins import Origin, is_made, likeliest

# A mark is the 16 bits below the quiet bit, which a cast between these types keeps. For each type:
# the integer of its size, a quiet NaN's bits, and the number of bits below the mark.
_LAYOUTS = {
    torch.float32: (torch.int32, 0x7FC0_0000, 6),
    torch.float64: (torch.int64, 0x7FF8_0000_0000_0000, 35),
}
_MARKS = range(0x5A00, 0xA500)  # Far from the all-0 and all-1 bits that other NaNs have.


class MarkingOrigins(TorchOrigins):
    """It writes to results, so it is only for ops whose results the job never sees."""

    def __init__(self, site_of: Callable[[Tensor], Site | None]) -> None:
        super().__init__(site_of)
        self._marks: dict[Origin, int] = {}
        self._by_mark: dict[int, Origin] = {}
        self._marked: set[int] = set()  # The storages whose last bad result was marked.

    def note(self, result: Tensor, *args: Any) -> list[Origin]:
        found = super().note(result, *args)
        origin, storage = super().known(result, result, NAN), self.storage_of(result)
        self._marked.discard(storage)
        if origin and is_made(origin) and self._mark(result, origin):
            self._marked.add(storage)
        return found

    def _mark(self, result: Tensor, origin: Origin) -> bool:
        has_room = origin in self._marks or len(self._marks) < len(_MARKS)
        if not (has_room and _has_spare_bits(result)) or 0 in result.stride():
            return False
        if origin not in self._marks:
            self._marks[origin] = _MARKS[len(self._marks)]
            self._by_mark[self._marks[origin]] = origin
        integer, quiet, shift = _LAYOUTS[result.dtype]
        values = result.detach()
        values.view(integer).masked_fill_(values.isnan(), quiet | self._marks[origin] << shift)
        return True

    def known(self, operand: Any, original: Any, kind: int) -> Origin | None:
        """Marks go before addresses, since a new array may have been given a bad one's memory."""
        by_address = super().known(operand, original, kind)
        if kind != NAN or not self._marks:
            return by_address
        if not isinstance(operand, Tensor):
            return self._read_marks(torch.tensor(operand, dtype=torch.float64, device="cpu"))
        has_unmarked_record = by_address and self.storage_of(original) not in self._marked
        if has_unmarked_record or not _has_spare_bits(operand):
            return by_address
        return self._read_marks(operand.detach())

    def _read_marks(self, values: Tensor) -> Origin | None:
        integer, _, shift = _LAYOUTS[values.dtype]
        marks = values[values.isnan()].view(integer) >> shift & 0xFFFF
        return likeliest(map(self._by_mark.get, marks.bincount().nonzero().flatten().tolist()))


def _has_spare_bits(tensor: Tensor) -> bool:
    is_plain = type(tensor) in tensors.PLAIN and not internals.is_transformed(tensor)
    return is_plain and tensors.is_strided(tensor) and tensor.is_cpu and tensor.dtype in _LAYOUTS

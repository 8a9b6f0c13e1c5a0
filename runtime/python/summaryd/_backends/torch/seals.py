"""Tells when NumPy has written over a tensor's bad values, which no op and no version shows."""

from __future__ import annotations

import ctypes
import weakref

from torch import Tensor

from summaryd._backends.torch import internals, tensors


class Seal:
    """The first and the last bad value of a strided tensor, or its ends if it is finite.

    So a check costs the same for any size. Each method takes a tensor at the same address that is
    in use, and reads only through that: the sealed one may be of a mapped file that is now closed.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._storage = weakref.ref(tensor.untyped_storage())
        self._size, self._offsets = tensor.element_size(), _offsets_of_ends(tensor)
        self.renew(tensor)

    @property
    def is_freed(self) -> bool:
        return self._storage() is None

    def renew(self, tensor: Tensor) -> None:
        """For after an op's write."""
        self._values = self._read(tensor)

    def is_broken(self, tensor: Tensor) -> bool:
        """While either value is there, the op still answers for the memory."""
        if not (self._values and tensors.is_lent(tensor)):
            return False
        now = self._read(tensor)
        return all(now.get(offset, old) != old for offset, old in self._values.items())

    def _read(self, tensor: Tensor) -> dict[int, bytes]:
        storage = tensor.untyped_storage()
        last = storage.nbytes() - self._size if storage.device.type == "cpu" else -1
        inside = (offset for offset in self._offsets if offset <= last)
        return {x: ctypes.string_at(storage.data_ptr() + x, self._size) for x in inside}


def _offsets_of_ends(tensor: Tensor) -> list[int]:
    """In bytes. NumPy cannot reach a device."""
    if not (tensor.is_cpu and type(tensor) in tensors.PLAIN and tensors.float_parts(tensor)):
        return []
    is_bad = internals.bytes_of(tensors.widened(tensor.detach()).mul(0).isnan())
    ends = is_bad.find(1), is_bad.rfind(1)
    return [_offset_of(index, tensor) for index in (ends if ends[0] >= 0 else (0, len(is_bad) - 1))]


def _offset_of(index: int, tensor: Tensor) -> int:
    offset = int(tensor.storage_offset())
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        index, own = divmod(index, size)
        offset += own * stride
    return offset * tensor.element_size()

"""Keeps the job's tensors alive for a replay or for evidence, within a budget of whole storages.

No Python code runs here when a tensor dies, for the reason that `_process/weak.py` gives.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple


class _Storage:
    """The kept views of one storage. It lives for as long as a `Kept` refers to it."""

    __slots__ = ("__weakref__", "descriptors", "size", "views")

    def __init__(self, size: int, descriptors: int) -> None:
        self.size, self.descriptors = size, descriptors
        self.views: dict[int, Any] = {}


class Kept(NamedTuple):
    """A tensor that lives as long as this does, until its shelf needs the room for newer ones."""

    get: weakref.ref[Any]  # Returns None if the tensor is gone.
    storage: _Storage | None = None

    def weakly(self) -> Kept:
        return Kept(self.get)


class Shelf:
    """Any thread may use it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._storages: dict[int, weakref.ref[_Storage]] = {}  # By key, oldest first.
        # Upper bounds, which are made exact only when a limit seems near.
        self._size = self._descriptors = 0

    def has(self, key: int) -> bool:
        return key in self._storages

    def fits(self, size: int, descriptors: int = 0, max_descriptors: int = 0) -> bool:
        """Whether a new storage can be kept without dropping another."""

        def is_within_limits() -> bool:
            too_many = descriptors and self._descriptors + descriptors > max_descriptors
            return self._size + size <= self.limit and not too_many

        if size <= self.limit and not is_within_limits():
            alive = self._alive().values()
            self._size = sum(storage.size for storage in alive)
            self._descriptors = sum(storage.descriptors for storage in alive)
        return is_within_limits()

    def keep(self, tensor: Any, key: int, size: int, descriptors: int = 0) -> Kept:
        """`key` and `size` are those of the tensor's storage, which may hold a descriptor open."""
        known = self._storages.get(key)
        storage = None if known is None else known()
        if storage is None:
            if size > self.limit:
                return Kept(weakref.ref(tensor))
            if not self.fits(size):
                self._drop_oldest(min(self.limit - size, self.limit * 7 // 8))
            storage = _Storage(size, descriptors)
            self._storages[key] = weakref.ref(storage, functools.partial(self._storages.pop, key))
            self._size, self._descriptors = self._size + size, self._descriptors + descriptors
        storage.views[id(tensor)] = tensor
        return Kept(weakref.ref(tensor), storage)

    def _alive(self) -> dict[int, _Storage]:
        found = ((key, reference()) for key, reference in self._storages.copy().items())
        return {key: storage for key, storage in found if storage is not None}

    def _drop_oldest(self, until_size: int) -> None:
        for key, storage in self._alive().items():
            if self._size <= until_size:
                return
            self._storages.pop(key, None)
            self._size -= storage.size
            storage.views.clear()


# For the calls with gradients of all watches together. Each watch has a shelf for its other calls.
FOR_TRAINING = Shelf(512 << 20)

"""Chooses how a tensor of the job is kept: by reference, as a copy, or only weakly."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from summaryd._backends.torch import evidence, internals, tensors
from summaryd._watch.keeping import Kept, Shelf

# A batch from a DataLoader's worker is in shared memory, and each such tensor holds a descriptor.
_MAX_DESCRIPTORS = 8


def keep(value: Any, shelf: Shelf) -> Kept:
    """Takes a tensor or a NumPy array."""
    if isinstance(value, nn.Parameter):
        return Kept(weakref.ref(value))
    if isinstance(value, np.ndarray):
        whole = value.base if isinstance(value.base, np.ndarray) else value
        if not shelf.has(id(whole)) and not shelf.fits(whole.nbytes):
            whole = value = value.copy() if 2 * value.nbytes <= whole.nbytes else value
        return shelf.keep(value, id(whole), whole.nbytes)

    if internals.has_history(value):
        value = value.detach()
    key, size, is_shared = _storage_of(value)
    if shelf.has(key) or shelf.fits(size, is_shared, _MAX_DESCRIPTORS):
        return shelf.keep(value, key, size, is_shared)
    own_size = evidence.size_of(value)
    if own_size <= shelf.limit and (is_shared or 2 * own_size <= size):
        value = value.detach().clone()
        key, size, is_shared = _storage_of(value)
    return shelf.keep(value, key, size, is_shared)


def _storage_of(tensor: Tensor) -> tuple[int, int, bool]:
    """Its key, its size, and whether it holds a descriptor."""
    if tensor.layout is torch.strided:
        try:
            storage = tensor.untyped_storage()
            if storage.device.type != "meta" and (key := storage.data_ptr()):
                return key, storage.nbytes(), tensor.is_cpu and storage.is_shared()
        except RuntimeError:  # It wraps other tensors.
            pass
    return id(tensor), sum(map(evidence.size_of, tensors.float_parts(tensor))), False

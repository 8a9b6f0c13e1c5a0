"""Finds the tensors in a value, and reads one in main memory without a copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import internals
from summaryd._writer import device

# In the order of kFloatTypes in torch_tensors.cc.
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
READER = _native.TorchReader([Tensor, torch.nn.Parameter], _TYPES)
_MAX_DEPTH = 5
_MAX_ITEMS = 1000


def leaves(value: Any, name: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    """What tuples, lists, mappings, namespaces and dataclasses hold, each with its path."""
    if isinstance(value, Tensor) or depth == 0:
        yield name, value
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value[:_MAX_ITEMS]):
            yield from leaves(item, f"{name}[{index}]", depth - 1)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{name}.{key}" if name else str(key), depth - 1)
    elif isinstance(value, SimpleNamespace):
        yield from leaves(vars(value), name, depth)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from leaves(
            {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}, name, depth
        )
    else:
        yield name, value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, Tensor)]


def floats_of(tensor: Tensor) -> Tensor | None:
    """A plain tensor of this process's share of the values, or None if none can be non-finite."""
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        tensor = internals.local_part(tensor)
        if torch.nn.parameter.is_lazy(tensor) or type(tensor).__name__ == "FakeTensor":
            return None
    if tensor.layout is not torch.strided or tensor.is_nested:
        if tensor.is_mkldnn:
            tensor = tensor.to_dense()
        else:
            tensor = (
                internals.sparse_values(tensor) if tensor.is_sparse else tensor.detach().values()
            )
    if tensor.dtype in _TYPES:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach().resolve_conj())
    if not tensor.is_floating_point() or tensor.dtype is internals.FLOAT4:
        return None
    return tensor.detach().float()


def bad_stats(tensor: Tensor) -> _native.Stats | None:
    """Returns the stats of any tensor, or None if it is finite. Waits for a device."""
    floats = floats_of(tensor)
    if floats is None or floats.is_meta or floats.numel() == 0:
        return None
    stats = (
        READER.stats_of(floats) if floats.is_cpu else device.to_stats(device.stats(floats.detach()))
    )
    return stats if stats and stats.kinds else None


def kinds_in(values: Any) -> int:
    """The kinds of non-finite value in any of the tensors. Waits for a device."""
    kinds = 0
    for stats in map(bad_stats, tensors_in(values)):
        kinds |= stats.kinds if stats else 0
    return kinds


def dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)


def storage_of(tensor: Tensor) -> int:
    """The same number for all views of a tensor."""
    try:
        return tensor.untyped_storage().data_ptr() or id(tensor)
    except (RuntimeError, NotImplementedError):
        return id(tensor)


def has_memory(tensor: Tensor) -> bool:
    """A sharded model frees its parameters' storage between uses, and leaves their shapes."""
    try:
        return tensor.layout is not torch.strided or tensor.untyped_storage().nbytes() > 0
    except (RuntimeError, ValueError):
        return not torch.nn.parameter.is_lazy(tensor)

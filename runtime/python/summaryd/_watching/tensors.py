"""Finds the tensors in a value, and reads one in main memory without a copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from summaryd import _device, _native
from summaryd._places import NAN, kinds_of

# In the order of kFloatTypes in watching.cc.
_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}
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
        tensor = getattr(tensor, "_local_tensor", tensor)
        if torch.nn.parameter.is_lazy(tensor) or type(tensor).__name__ == "FakeTensor":
            return None
    if tensor.layout is not torch.strided or tensor.is_nested:
        if tensor.is_mkldnn:
            tensor = tensor.to_dense()
        else:
            tensor = tensor._values() if tensor.is_sparse else tensor.detach().values()
    if tensor.dtype in _TYPES:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach().resolve_conj())
    if not tensor.is_floating_point() or tensor.dtype is torch.float4_e2m1fn_x2:
        return None
    return tensor.detach().float()


def check(tensor: Tensor, trace: _native.Trace | None = None, site: int = 0) -> list[float] | None:
    """The stats of a result of floats_of() in main memory, or None if it is finite."""
    try:
        address = tensor.data_ptr()
    except RuntimeError:  # Under torch.func, a tensor has no memory of its own.
        return None
    if address == tensor.storage_offset() * tensor.element_size():  # Its storage was freed.
        return None
    kind = _TYPES[tensor.dtype]
    if tensor.is_contiguous():
        return _native.check(trace, site, address, kind, (tensor.numel(),), None)
    return _native.check(trace, site, address, kind, tuple(tensor.shape), tensor.stride())


def stats_now(tensor: Tensor) -> list[float] | None:
    """The same for any tensor. Waits for a device."""
    floats = floats_of(tensor)
    if floats is None or floats.is_meta or floats.numel() == 0:
        return None
    if floats.is_cpu:
        return check(floats)
    stats: list[float] = _device.stats(floats.detach()).tolist()
    return stats if kinds_of(stats) else None


def kinds_in(values: Sequence[Any]) -> int:
    """Waits for a device."""
    kinds = 0
    for value in values:
        if isinstance(value, Tensor):
            kinds |= kinds_of(stats_now(value))
    return kinds


def kinds_saved_by(node: Any) -> int:
    """In what an autograd node kept from the forward pass. NAN if that cannot be told."""
    if node is None or hasattr(node, "_forward_cls"):  # The user's own may keep anything.
        return NAN
    names = [name.removeprefix("_raw") for name in dir(node) if name.startswith("_raw_saved_")]
    raw = [getattr(node, f"_raw{name}") for name in names]
    # A checkpoint hands out each saved tensor once.
    if any(saved.unpack_hook for _, saved in leaves(raw) if saved is not None):
        return NAN
    return kinds_in(tensors_in([getattr(node, name) for name in names]))


def version_of(tensor: Tensor) -> int | None:
    """Counts the changes in place, except those of a tensor from inference mode."""
    return None if tensor.is_inference() else tensor._version


def is_transformed(tensor: Tensor) -> bool:
    """Under vmap and its like, a tensor has no values of its own."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def has_memory(tensor: Tensor) -> bool:
    """A sharded model frees its parameters' storage between uses, and leaves their shapes."""
    try:
        return tensor.layout is not torch.strided or tensor.untyped_storage().nbytes() > 0
    except (RuntimeError, ValueError):
        return not torch.nn.parameter.is_lazy(tensor)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1

"""Finds the tensors in a value, and reads one in main memory without a copy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import device, internals
from summaryd._process.errors import warn_once
from summaryd._watch import nested

# In the order of kFloatTypes in torch_tensors.cc.
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
PLAIN = (Tensor, torch.nn.Parameter)
READER = _native.TorchReader(PLAIN, _TYPES)
_SCRATCH = _native.Trace()


def tensors_in(value: Any) -> list[Tensor]:
    return [value] if type(value) is Tensor else nested.find(value, Tensor)


def float_parts(tensor: Tensor) -> list[Tensor]:
    """Plain views of all that this process holds of a tensor, and that could be non-finite."""
    if type(tensor) not in PLAIN and not tensor.is_nested:
        if torch.nn.parameter.is_lazy(tensor) or type(tensor).__name__ == "FakeTensor":
            return []
        if (inner := internals.inner_tensors(tensor)) is None:
            warn_once(f"a {type(tensor).__name__} does not show its values, so it is not checked")
        return [part for x in inner or () for part in float_parts(x)]
    if tensor.layout is not torch.strided or tensor.is_nested:
        if tensor.is_mkldnn:
            tensor = tensor.to_dense()
        else:
            tensor = (
                internals.sparse_values(tensor) if tensor.is_sparse else tensor.detach().values()
            )
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    is_float = tensor.is_floating_point() and tensor.dtype is not internals.FLOAT4
    return [tensor] if is_float and not tensor.is_meta else []


def is_readable(part: Tensor) -> bool:
    return part.numel() > 0 and not internals.is_transformed(part) and has_memory(part)


def floats_of(tensor: Tensor) -> Tensor | None:
    """A plain tensor of this process's share of the values, unless they are stored encoded."""
    tensor = internals.local_part(tensor)
    parts = float_parts(tensor)
    is_encoded = (
        type(tensor) not in PLAIN
        and tensor.layout is torch.strided
        and not (
            len(parts) == 1 and (parts[0].shape, parts[0].dtype) == (tensor.shape, tensor.dtype)
        )
    )
    return None if not parts or is_encoded else widened(parts[0])


def widened(part: Tensor) -> Tensor:
    """Few ops take 8-bit floats."""
    return part if part.dtype in _TYPES or not part.is_floating_point() else part.detach().float()


def quick_stats(part: Tensor) -> _native.Stats | None:
    """The magnitude of one of `float_parts`, and its counts if it is bad. Waits for a device."""
    if part.is_cpu and part.dtype in _TYPES:
        return READER.stats_of(part)
    if not is_readable(part):
        return None
    ends = _native.stats("ends", torch.stack(extremes(part)).cpu())
    if not ends.kinds:
        return ends
    if part.is_cpu:
        return READER.stats_of(widened(part))
    return device.to_stats(device.stats(part.detach()))


def extremes(part: Tensor) -> tuple[Tensor, Tensor]:
    """The largest and the least value, with no copy of the tensor. NaN wins both.

    A sum would overflow on finite data. This does not, and runs at the speed of memory.
    """
    part = device.in_memory_order(part.detach())
    if part.dtype not in _TYPES:
        # No op reduces 8-bit floats. But as integers they sort by size within each sign.
        codes = [*_extremes(part.view(torch.int8)), part.view(torch.uint8).amax().view(torch.int8)]
        part = torch.stack(codes).view(part.dtype).float()
    return _extremes(part)


def _extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    if not x.is_contiguous():  # aminmax would copy it.
        return x.amax(), x.amin()
    low, high = torch.aminmax(x)
    return high, low


def bad_stats(tensor: Tensor) -> _native.Stats | None:
    """Returns the stats of any tensor, or None if it is finite. Waits for a device."""
    return next((s for s in map(quick_stats, float_parts(tensor)) if s and s.kinds), None)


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
    except (RuntimeError, NotImplementedError, ValueError):
        return id(tensor)


def has_memory(tensor: Tensor) -> bool:
    """A sharded model frees its parameters' storage between uses, and leaves their shapes."""
    try:
        return tensor.layout is not torch.strided or tensor.untyped_storage().nbytes() > 0
    except (RuntimeError, ValueError):
        return not torch.nn.parameter.is_lazy(tensor)


def is_strided(tensor: Tensor) -> bool:
    """Whether it has a storage and strides of its own."""
    is_own = type(tensor) in PLAIN or not (
        internals.is_wrapper(tensor) or torch.nn.parameter.is_lazy(tensor)
    )
    return (
        is_own
        and not internals.is_transformed(tensor)
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def is_lent(tensor: Tensor) -> bool:
    """PyTorch cannot resize memory that NumPy or a file has lent it."""
    return is_strided(tensor) and tensor.is_cpu and not tensor.untyped_storage().resizable()


def are_finite_on_host(output: Any) -> bool:
    """False for a tensor on a device, since that is not waited for."""
    if READER.passes_output(output, _SCRATCH, 0):
        return True
    return all(x.is_cpu and bad_stats(x) is None for x in tensors_in(output))

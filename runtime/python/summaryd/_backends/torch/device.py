"""Reduces PyTorch tensors on the device that holds them, and never waits for it.

No operation here has a result whose shape depends on the data, since that would wait.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch.device_copy import Copy as Copy
from summaryd._backends.torch.device_copy import in_capture as in_capture
from summaryd._process.errors import warn_once

# Bounds the scratch memory that a reduction takes on the device.
_CHUNK = 1 << 22


def is_only_captured(tensor: Tensor) -> bool:
    """During a graph capture nothing runs, so a tensor has no values to log."""
    if is_captured := in_capture(tensor.device):
        warn_once(
            "a tensor that is logged or tapped during a CUDA graph capture is passed over. Do that "
            "after the graph has been replayed"
        )
    return is_captured


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def dense(tag: str, tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        raise TypeError(f'tag "{tag}": cannot read a tensor of {tensor.dtype} as real numbers')
    tensor = tensor.detach()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def scalars(tags: Sequence[str], tensors: Sequence[Tensor]) -> Copy:
    """Copies one-element tensors of one device, as a single vector."""
    for tag, tensor in zip(tags, tensors, strict=True):
        if tensor.numel() != 1:
            raise ValueError(
                f'tag "{tag}": the value must be one number, not shape {tuple(tensor.shape)}'
            )
    flat = [dense(tag, tensor).reshape(1) for tag, tensor in zip(tags, tensors, strict=True)]
    if len({tensor.dtype for tensor in flat}) > 1:
        flat = [tensor.to(widest(tensor.device)) for tensor in flat]
    return Copy(flat[0] if len(flat) == 1 else torch.cat(flat))


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view that is contiguous if the tensor has no gaps, as with `channels_last`."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """The values as vectors, in any order. Only those of a tensor with gaps are copies."""
    tensor = in_memory_order(tensor)
    if tensor.is_contiguous() or tensor.numel() <= _CHUNK:
        yield from torch.split(tensor.reshape(-1), _CHUNK)
    elif len(tensor) == 1:
        yield from chunks(tensor[0])
    else:
        for part in tensor.chunk(2):
            yield from chunks(part)


def _widened(tensor: Tensor) -> Iterator[Tensor]:
    return (chunk.to(widest(tensor.device)) for chunk in chunks(tensor))


def stats(tensor: Tensor) -> Tensor:
    """Computes the fields of a `_native.Stats` on the device. The tensor must not be empty."""
    rows = []
    for x in _widened(tensor):
        finite = x.isfinite()
        kept = x.where(finite, 0)
        counts = [x.isnan().sum(), x.isposinf().sum(), x.isneginf().sum(), x.new_full((), len(x))]
        ends = [x.where(finite, math.inf).amin(), x.where(finite, -math.inf).amax()]
        rows.append(
            torch.stack([*(c.to(x.dtype) for c in counts), *ends, kept.sum(), kept.square().sum()])
        )
    table = torch.stack(rows)
    return torch.cat(
        [table[:, :4].sum(0), table[:, 4:5].amin(0), table[:, 5:6].amax(0), table[:, 6:].sum(0)]
    )


def to_stats(numbers: Tensor) -> _native.Stats:
    """Takes a result of stats(), which has the fields in the order of the constructor."""
    return _native.Stats(*numbers.tolist())


def to_counted(host: Sequence[Tensor]) -> tuple[_native.Stats, list[float], list[int]]:
    """Converts a result of histogram() to the form that `_native.count` returns."""
    return to_stats(host[0]), host[1].tolist(), host[2].tolist()


def _upload(numbers: Sequence[float], device: torch.device) -> Tensor:
    return torch.tensor(numbers, dtype=widest(device), device="cpu").to(device, non_blocking=True)


def _equal_edges(totals: Tensor, count: int) -> Tensor:
    """The edges that NumPy would choose."""
    low, high = totals[4].nan_to_num(posinf=0.5), totals[5].nan_to_num(neginf=0.5)
    margin = (low >= high) * 0.5
    low, high = low - margin, high + margin
    steps = torch.arange(count, dtype=totals.dtype, device=totals.device)
    inner = 2 * (low / 2 + steps * ((high / 2 - low / 2) / count))
    return torch.cat([inner.clamp(low, high), high.reshape(1)])


def histogram(tensor: Tensor, edges: Sequence[float], equal_count: int) -> Copy:
    """Gives the stats, the edges, and the counts below, between and above those."""
    totals = stats(tensor)
    if equal_count:
        limits = _equal_edges(totals, equal_count)
    else:
        limits = _upload(edges or _native.default_edges(), tensor.device)
    counts = torch.zeros(len(limits) + 1, dtype=torch.int64, device=tensor.device)
    for x in _widened(tensor):
        buckets = torch.bucketize(x, limits, right=True) - (x == limits[-1]).long()
        counts.index_add_(0, buckets, x.isfinite().long())
    return Copy(totals, limits, counts)


def image(tensor: Tensor) -> Copy:
    """Gives the pixels as bytes, and the stats of the values."""
    pixels = tensor
    if tensor.dtype is not torch.uint8:
        pixels = (tensor.float() * 255).nan_to_num(0).clamp(0, 255).to(torch.uint8)
    return Copy(pixels, stats(tensor))

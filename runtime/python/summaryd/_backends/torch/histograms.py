"""The watch's histograms of tensors on a device, in five ops for each and one copy for all."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from summaryd import _native
from summaryd._backends.torch import device, tensors
from summaryd._writer.port import Counted


@functools.cache
def _limits(dtype: torch.dtype) -> Tensor:
    """The default edges in `dtype`, such that a value's bucket is the number of limits below it.

    -Inf gets a bucket before all others, and +Inf and NaN the last two.
    """
    edges = torch.tensor(_native.default_edges(), dtype=torch.float64, device="cpu")
    near, largest = edges.to(dtype), torch.finfo(dtype).max
    # A bucket includes its left edge, and the last one its right edge too.
    is_too_high = near >= edges
    is_too_high[-1] = near[-1] > edges[-1]
    near = torch.where(is_too_high, near.nextafter(torch.full_like(near, -math.inf)), near)
    ends = near.new_tensor([-math.inf, largest, math.inf])
    return torch.cat([ends[:1], near.clamp(max=largest), ends[1:]])


def start(values: Sequence[Tensor], scale: Tensor | None) -> device.Copy:
    """Takes tensors of one device and type, which are `scale` times too large."""
    where, dtype = values[0].device, values[0].dtype
    limits = _limits(dtype).to(where, non_blocking=True)
    wide = torch.promote_types(dtype, torch.float32)
    factor = torch.ones((), dtype=wide, device=where)
    if scale is not None:
        factor = scale.to(where, wide, non_blocking=True).reshape(())
        scaled = (limits[1:-2] * factor).clamp(max=torch.finfo(dtype).max)
        limits = torch.cat([limits[:1], scaled, limits[-2:]])
    counts = torch.zeros(len(values), len(limits) + 1, dtype=torch.int64, device=where)
    one = counts.new_ones(())
    ends: list[Tensor] = []
    sums = [factor]
    for row, tensor in zip(counts, values, strict=True):
        for chunk in device.chunks(tensor):
            row.index_add_(
                0, torch.bucketize(chunk, limits, out_int32=True), one.expand(len(chunk))
            )
        ends += tensors.extremes(tensor)
        sums += [tensor.sum(dtype=wide), torch.linalg.vector_norm(tensor, dtype=wide)]
    return device.Copy(counts, torch.stack(ends), torch.stack(sums))


def finish(host: list[Tensor]) -> list[Counted]:
    edges, factor = _native.default_edges(), float(host[2][0]) or 1
    totals = torch.cat([host[1].view(-1, 2).double(), host[2][1:].view(-1, 2).double()], 1) / factor
    counted = []
    for row, (high, low, total, norm) in zip(host[0].tolist(), totals.tolist(), strict=True):
        neg_inf, *counts, pos_inf, nan = row
        squares = norm * norm
        if not math.isfinite(high + low + total + norm):
            # These four cover all values, so for the finite ones they are taken from the buckets.
            ends = [min(low, edges[0]) if low > -math.inf else edges[0], *edges]
            ends.append(max(high, edges[-1]) if high < math.inf else edges[-1])
            used = [(ends[i], ends[i + 1], count) for i, count in enumerate(counts) if count]
            low = low if math.isfinite(low) or not used else used[0][0]
            high = high if math.isfinite(high) or not used else used[-1][1]
            middles = [(max(a, low) / 2 + min(b, high) / 2, count) for a, b, count in used]
            total = sum(middle * count for middle, count in middles)
            squares = sum(middle * middle * count for middle, count in middles)
            squares = max(squares, sum(x * x for x in {low, high} if math.isfinite(x)))
        stats = _native.Stats(nan, pos_inf, neg_inf, sum(row), low, high, total, squares)
        counted.append((stats, edges, counts))
    return counted

"""Asks the frameworks that the job uses for their devices' peak memory, with no wait."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator


def peak_bytes() -> float:
    """The peak of the device that has had the most, or 0. It never starts a device."""
    # Not every kind of device counts its memory.
    with contextlib.suppress(AttributeError, KeyError, ValueError):
        return float(max(_peaks(), default=0))
    return 0


def _peaks() -> Iterator[int]:
    if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
        yield from map(cuda.max_memory_allocated, range(cuda.device_count()))
    if (bridge := sys.modules.get("jax._src.xla_bridge")) and bridge.backends_are_initialized():
        for device in bridge.local_devices():
            yield (device.memory_stats() or {}).get("peak_bytes_in_use", 0)
    eager = sys.modules.get("tensorflow.python.eager.context")
    if eager and (context := eager.context_safe()) and context._initialized:
        for device in context.list_logical_devices("GPU"):
            yield context.get_memory_info(device.name)["peak"]

"""PyTorch's form of evidence: a file for `torch.load(path, weights_only=True)`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from summaryd._backends.torch import internals, tensors
from summaryd._watch.evidence import Format


def rng_states(values: Any) -> dict[str, Tensor]:
    """The states of the CPU's generator, and of those of the devices that hold the tensors."""
    states = {"cpu": torch.get_rng_state()}
    for device in {x.device for x in values if isinstance(x, Tensor) and x.is_cuda}:
        if not torch.cuda.is_current_stream_capturing():
            states[str(device)] = torch.cuda.get_rng_state(device)
    return states


def set_rng_states(states: dict[str, Tensor]) -> None:
    for device, state in states.items():
        if device == "cpu":
            torch.set_rng_state(state)
        else:
            torch.cuda.set_rng_state(state, device)


def plain(value: Any) -> Any:
    """A copy in main memory, of a built-in type, and without the rest of a view's storage."""
    if isinstance(value, Tensor):
        copy = internals.local_part(value).detach().to("cpu", copy=True)
        return copy if type(copy) is Tensor else copy.as_subclass(Tensor)
    return next(kind(value) for kind in (bool, int, float, str) if isinstance(value, kind))


def _copy_of(value: Any) -> Any:
    """A value that cannot be read any more must not fail the job, or lose the alert."""
    if isinstance(value, Tensor) and not tensors.has_memory(value):
        return None
    try:
        return plain(value)
    except (RuntimeError, TypeError, ValueError):
        return None


def size_of(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return len(value) if isinstance(value, str) else 0


FORMAT = Format(".pt", _copy_of, size_of, torch.save)

"""Keeps a step's batches and RNG states, and saves them if the step goes wrong."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from summaryd import _steps
from summaryd._watching import tensors
from summaryd._watching.record import Record

_MAX_BATCHES = 256


class Batch(NamedTuple):
    inputs: dict[str, Any]
    rng: dict[str, Tensor]
    marks_before: int
    evaluating: bool
    size: int


def keep(record: Record, named: list[tuple[str, Any]], cap: int, evaluating: bool) -> None:
    """Holds on to the tensors themselves, and copies nothing."""
    if cap <= 0:
        return
    inputs = {name: value for name, value in named if isinstance(value, (Tensor, int, float, str))}
    held = [value for value in inputs.values() if isinstance(value, Tensor)]
    inputs.update({n: v.detach() for n, v in inputs.items() if isinstance(v, Tensor) and v.grad_fn})
    rng = {"cpu": torch.get_rng_state()}
    for device in {tensor.device for tensor in held if tensor.is_cuda}:
        if not torch.cuda.is_current_stream_capturing():
            rng[str(device)] = torch.cuda.get_rng_state(device)
    batches: list[Batch] = record.batches
    batches.append(Batch(inputs, rng, len(record.marks), evaluating, sum(map(_size, held))))
    if len(batches) == 1:
        return
    # First to go are those after which nothing was marked.
    spent = batches[-2].evaluating and batches[-2].marks_before == len(record.marks)
    if spent:
        del batches[-2]
    while len(batches) > 1 and (len(batches) > _MAX_BATCHES or sum(b.size for b in batches) > cap):
        quiet = (
            i for i, b in enumerate(batches[:-1]) if b.marks_before == batches[i + 1].marks_before
        )
        del batches[next(quiet, -2)]


def save(record: Record, folder: str, step: int, cap: int) -> str:
    """Gives the file's path, or nothing. Only tensors and plain values go in, and no code."""
    if not record.batches:
        return ""
    batches, left_out = [], []
    for batch in record.batches:
        inputs = {}
        for name, value in sorted(batch.inputs.items(), key=lambda item: _size(item[1])):
            if _size(value) <= cap and (copy := _copy_of(value)) is not None:
                cap -= _size(value)
                inputs[name] = copy
            else:
                left_out.append(name)
        batches.append(
            {"inputs": {n: inputs[n] for n in batch.inputs if n in inputs}, "rng": batch.rng}
        )
    saved = {"step": step, "batches": batches, "left_out": left_out}
    return _steps.save_evidence(folder, step, ".pt", lambda file: torch.save(saved, file))


def plain(value: Any) -> Any:
    """In main memory, of a built-in type, and without the rest of a view's storage."""
    if isinstance(value, Tensor):
        copy = getattr(value, "_local_tensor", value).detach().to("cpu", copy=True)
        return copy if type(copy) is Tensor else copy.as_subclass(Tensor)
    return next(kind(value) for kind in (bool, int, float, str) if isinstance(value, kind))


def _copy_of(value: Any) -> Any:
    """None if it cannot be read any more. That must not cost the job, or the alert."""
    if isinstance(value, Tensor) and not tensors.has_memory(value):
        return None
    try:
        return plain(value)
    except (RuntimeError, TypeError, ValueError):
        return None


def _size(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return len(value) if isinstance(value, str) else 0

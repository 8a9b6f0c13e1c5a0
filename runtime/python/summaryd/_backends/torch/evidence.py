"""PyTorch's form of evidence: a file for `torch.load(path, weights_only=True)`."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import IO, Any

import torch
from torch import Tensor

from summaryd._backends.torch import device, internals, tensors
from summaryd._process.guard import is_from_signal_handler
from summaryd._watch.evidence import Format
from summaryd._writer import deferred


def generator_states(devices: Iterable[torch.device] = ()) -> dict[str, Tensor]:
    """Those of the CPU, the devices, and the current GPU if one is in use."""
    states = {"cpu": torch.default_generator.get_state()}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        for one in {*devices, torch.device("cuda", torch.cuda.current_device())}:
            if one.type == "cuda" and not device.in_capture(one):
                states[str(one)] = torch.cuda.get_rng_state(one)
    return states


def as_bytes(states: dict[str, Tensor]) -> dict[str, bytes]:
    """For states that are kept, so that the job finds no tensor of ours among its own."""
    return {name: internals.bytes_of(state) for name, state in states.items()}


def rng_states(devices: Iterable[torch.device]) -> dict[str, bytes]:
    return as_bytes(generator_states(devices))


def _as_tensor(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def set_rng_states(states: dict[str, bytes]) -> None:
    for name, state in states.items():
        if name == "cpu":
            torch.set_rng_state(_as_tensor(state))
        else:
            torch.cuda.set_rng_state(_as_tensor(state), name)


def plain(value: Any) -> Any:
    """A copy in main memory, of a built-in type, and without the rest of a view's storage."""
    if isinstance(value, Tensor):
        copy = internals.local_part(value).detach().to("cpu", copy=True)
        return copy if type(copy) is Tensor else copy.as_subclass(Tensor)
    return next(kind(value) for kind in (bool, int, float, str) if isinstance(value, kind))


def is_plain_on_device(tensor: Tensor) -> bool:
    is_plain = type(tensor) in tensors.PLAIN and tensor.layout is torch.strided
    return is_plain and not (tensor.is_cpu or tensor.is_meta or tensor.is_nested)


def _copy_of(value: Any) -> Any:
    """A value that cannot be read any more must not fail the job, or lose the alert."""
    if isinstance(value, Tensor) and not tensors.has_memory(value):
        return None
    try:
        if isinstance(value, Tensor) and is_plain_on_device(value):
            copy = device.Copy(value)  # A device may hang.
            return copy.result()[0] if deferred.wait_for(copy) else None
        return plain(value)
    except (RuntimeError, TypeError, ValueError) as error:
        if is_from_signal_handler(error):
            raise
        return None


def size_of(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return len(value) if isinstance(value, str) else 0


def _write(manifest: dict[str, Any], file: IO[bytes]) -> None:
    for batch in manifest["batches"]:
        batch["rng"] = {name: _as_tensor(state) for name, state in batch["rng"].items()}
    # If it is interrupted, PyTorch's writer finishes in its destructor, where an error aborts the
    # process. So it gets a buffer that is never closed and never fails.
    buffer = io.BytesIO()
    torch.save(manifest, buffer)
    file.write(buffer.getbuffer())


FORMAT = Format(".pt", _copy_of, size_of, _write)

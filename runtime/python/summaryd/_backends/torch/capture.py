"""`summaryd.capture` for PyTorch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import calls, evidence, internals, tensors
from summaryd._watch import activations as _activations
from summaryd._watch import nested


class Activations(_activations.Activations):
    def tensors(self) -> dict[str, Tensor]:
        flat = (leaf for name, value in self.items() for leaf in nested.leaves(value, name, Tensor))
        return {name: value for name, value in flat if isinstance(value, Tensor)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves `tensors()`, for `torch.load(path, weights_only=True)`."""
        torch.save({name: evidence.plain(tensor) for name, tensor in self.tensors().items()}, path)

    def _numbers_of(self, tensor: Tensor) -> Tensor:
        values = tensors.floats_of(tensor)
        return tensor if values is None else values


@contextlib.contextmanager
def capture_modules(
    model: nn.Module, names: str | Sequence[str] | None, types: Any
) -> Iterator[Activations]:
    named = calls.named_modules(model)
    named = named[1:] or [(type(named[0][1]).__name__, named[0][1])]
    asked = _activations.Filter(names, types, nn.Module)
    chosen = [(name, module) for name, module in named if asked.wants(name, module)]
    if not chosen:
        asked.refuse([name for name, _ in named])

    activations = Activations()

    def keep(name: str, output: Any) -> None:
        # A checkpoint and a replay run the modules again.
        if not internals.in_backward() and not _native.is_replaying():
            copy = nested.replace(lambda tensor: tensor.detach().clone(), output, Tensor)
            activations._add(name, copy)

    with contextlib.ExitStack() as stack:
        # Hooks of their own also turn off the Transformer's fast path, which calls no submodule.
        for name, module in chosen:
            stack.enter_context(
                module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
            )
        stack.enter_context(internals.eagerly)
        yield activations

"""`summaryd.capture` for PyTorch."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from summaryd import _activations
from summaryd._watching import calls, evidence, tensors


class Activations(_activations.Activations):
    def tensors(self) -> dict[str, Tensor]:
        flat = (leaf for name, value in self.items() for leaf in tensors.leaves(value, name))
        return {name: value for name, value in flat if isinstance(value, Tensor)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves `tensors()`, for `torch.load(path, weights_only=True)`."""
        torch.save({name: evidence.plain(tensor) for name, tensor in self.tensors().items()}, path)

    def _numbers_of(self, tensor: Tensor) -> Tensor:
        values = tensors.floats_of(tensor)
        return tensor if values is None else values


@contextlib.contextmanager
def capture(
    model: nn.Module, names: str | Sequence[str] | None, types: Any
) -> Iterator[Activations]:
    named = calls.named_modules(model)
    named = named[1:] or [(type(named[0][1]).__name__, named[0][1])]
    matches = _activations.matcher(names)
    kinds = nn.Module if types is None else types if isinstance(types, type) else tuple(types)
    chosen = [
        (name, module) for name, module in named if matches(name) and isinstance(module, kinds)
    ]
    if not chosen:
        some = ", ".join(name for name, _ in named[:5])
        raise ValueError(f"no module matches those names and types; the model's begin with {some}")

    activations = Activations()

    def keep(name: str, output: Any) -> None:
        if not tensors.in_backward():  # A checkpoint runs its modules again.
            copy = _pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), output)
            activations._add(name, copy)

    with contextlib.ExitStack() as stack:
        # Hooks of their own also turn off the Transformer's fast path, which calls no submodule.
        for name, module in chosen:
            stack.enter_context(
                module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
            )
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield activations

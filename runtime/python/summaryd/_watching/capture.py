"""`summaryd.capture`."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from summaryd import _writer
from summaryd._watching import calls, evidence, tensors


class Activations(dict[str, Any]):
    """Each module's output by the module's name, in the order in which they returned.

    A module's later calls are `name#2`, `name#3` and so on.
    """

    def tensors(self) -> dict[str, Tensor]:
        """The same with tuples and dicts taken apart, as `name[0]` and `name.key`."""
        flat = (leaf for name, value in self.items() for leaf in tensors.leaves(value, name))
        return {name: value for name, value in flat if isinstance(value, Tensor)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves `tensors()`, for `torch.load(path, weights_only=True)`."""
        torch.save({name: evidence.plain(tensor) for name, tensor in self.tensors().items()}, path)

    def log(
        self,
        writer: _writer.SummaryWriter | None = None,
        step: Any = None,
        prefix: str = "activations/",
    ) -> None:
        """Logs a histogram of each. Default: the newest open writer, at its latest step."""
        writer = writer or _writer.newest_open()
        if writer is None:
            raise ValueError("there is no open writer to log the activations to")
        for name, tensor in self.tensors().items():
            values = tensors.floats_of(tensor)
            writer.add_histogram(
                prefix + name,
                tensor if values is None else values,
                writer._current_step() if step is None else step,
            )


@contextlib.contextmanager
def capture(
    model: nn.Module,
    names: str | Sequence[str] | None = None,
    types: type[nn.Module] | Sequence[type[nn.Module]] | None = None,
) -> Iterator[Activations]:
    """Collects a copy of every submodule's output while the `with` block runs.

    Compiled code runs eagerly meanwhile, so that its modules can be seen.

    Args:
        names: Only modules whose name matches one of these globs, in which * and ? are special.
        types: Only instances of these.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    named = calls.named_modules(model)
    named = named[1:] or [(type(named[0][1]).__name__, named[0][1])]
    globs = [names] if isinstance(names, str) else ["*"] if names is None else names
    pattern = "|".join(re.escape(glob).replace(r"\*", ".*").replace(r"\?", ".") for glob in globs)
    kinds = nn.Module if types is None else types if isinstance(types, type) else tuple(types)
    chosen = [
        (name, module)
        for name, module in named
        if re.fullmatch(pattern, name) and isinstance(module, kinds)
    ]
    if not chosen:
        some = ", ".join(name for name, _ in named[:5])
        raise ValueError(f"no module matches those names and types; the model's begin with {some}")

    activations = Activations()
    counts: collections.Counter[str] = collections.Counter()

    def keep(name: str, output: Any) -> None:
        if not tensors.in_backward():  # A checkpoint runs its modules again.
            counts[name] += 1
            copy = _pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), output)
            activations[name if counts[name] == 1 else f"{name}#{counts[name]}"] = copy

    with contextlib.ExitStack() as stack:
        # Hooks of their own also turn off the Transformer's fast path, which calls no submodule.
        for name, module in chosen:
            stack.enter_context(
                module.register_forward_hook(lambda _, __, output, name=name: keep(name, output))
            )
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield activations

"""Finds the models that optimizers train, and what the script calls them."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn

from summaryd._backends.torch import calls
from summaryd._process import frames


def trained_by(optimizers: list[Any]) -> set[int]:
    return {id(x) for one in optimizers for group in one.param_groups for x in group["params"]}


def find_models(trained: set[int]) -> list[nn.Module]:
    """The outermost modules that hold those parameters, without their wrappers."""
    held = []
    for module in gc.get_objects():
        if issubclass(type(module), nn.Module):
            with contextlib.suppress(AttributeError, ReferenceError):  # It is still being made.
                if own := trained.intersection(map(id, module.parameters())):
                    held.append((module, own, sum(1 for _ in module.modules())))
    models, left = [], set(trained)
    for module, own, _ in sorted(held, key=lambda entry: (-len(entry[1]), -entry[2])):
        if own & left:
            left -= own
            models.append(_unwrapped(module))
    return models


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = calls.unwrapped(module)
    if isinstance(inner, nn.parallel.DistributedDataParallel):
        inner = inner.module
    return module if inner is module else _unwrapped(inner)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def as_one_model(models: list[nn.Module]) -> nn.Module:
    """Several become a ModuleDict, under the names of the script's variables."""
    if len(models) == 1:
        return models[0]
    names: dict[int, str] = {}
    for frame in _callers():
        if not frames.is_library(frame.f_code.co_filename):
            attributes = getattr(frame.f_locals.get("self"), "__dict__", {})
            for name, value in [
                *attributes.items(),
                *frame.f_locals.items(),
                *frame.f_globals.items(),
            ]:
                if issubclass(type(value), nn.Module) and name != "self":
                    names.setdefault(id(_unwrapped(value)), name)
    together = nn.ModuleDict()
    for model in sorted(models, key=lambda model: names.get(id(model), "")):
        name = names.get(id(model), type(model).__name__)
        while hasattr(together, name):
            name += "_"
        together[name] = model
    return together


def find_step_counter() -> Callable[[], int] | None:
    """The `global_step` of a calling Trainer, of Transformers or of Lightning."""
    for frame in _callers():
        owner: Any = frame.f_locals.get("self")
        for kind in type(owner).__mro__:
            package = kind.__module__.partition(".")[0]
            if kind.__name__ == "Trainer" and package == "transformers":
                return lambda trainer=owner: int(trainer.state.global_step)  # type: ignore[misc]
            if kind.__name__ == "Trainer" and package.endswith("lightning"):
                return lambda trainer=owner: int(trainer.global_step)  # type: ignore[misc]
    return None

"""Finds the models that optimizers train, and what the script calls them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from summaryd._backends.torch import calls, internals
from summaryd._backends.torch.model import parameters_in
from summaryd._process import frames
from summaryd._process.weak import WeakMap
from summaryd._watch import nested
from summaryd._watch.variables import callers, variables_of

_MAX_IN_DICT = 8  # More models than that in one dict are a sweep.


class Modules:
    """The script's modules. A search of the whole heap for each new model would be slow."""

    def __init__(self) -> None:
        self._unwatched: WeakMap[None] = WeakMap()

    def add(self, module: nn.Module) -> None:
        self._unwatched[module] = None

    def remove(self, watched: nn.Module) -> None:
        for module in watched.modules():
            self._unwatched.pop(module, None)

    def _alive(self) -> list[nn.Module]:
        return list(filter(internals.is_made, self._unwatched))

    def _outermost(self, others: Iterable[nn.Module]) -> list[nn.Module]:
        alive = [*others, *self._alive()]
        inner = {id(child) for module in alive for child in internals.children_of(module)}
        return list({id(x): x for x in alive if id(x) not in inner}.values())

    def holding(self, trained: set[int], others: Iterable[nn.Module] = ()) -> list[nn.Module]:
        """The outermost modules that hold those parameters, without their wrappers.

        Of two that hold the same, as a script module and its source do, one of `others` is chosen.
        """
        held = []
        for module in self._outermost(others):
            if own := trained.intersection(internals.parameter_ids(module)):
                held.append((module, own, sum(1 for _ in module.modules())))
        models, left = [], set(trained)
        for module, own, _ in sorted(held, key=lambda entry: (-len(entry[1]), -entry[2])):
            if own & left:
                left -= own
                models.append(unwrapped(module))
        return models

    def ids_with_gradients(self) -> set[int]:
        own = (x for module in self._alive() for x in internals.parameters_of(module).values())
        return {id(x) for x in own if x is not None and x.is_leaf and x.grad is not None}


def trained_by(optimizers: Iterable[Any]) -> set[int]:
    return {id(x) for optimizer in optimizers for x in parameters_in(optimizer)}


def owners_in(model: nn.Module, optimizers: Iterable[Any]) -> list[nn.Module]:
    """The modules whose own parameters the optimizers train, or with none, need a gradient."""
    trained = trained_by(optimizers) or {id(x) for x in model.parameters() if x.requires_grad}
    own = ((module, internals.parameters_of(module).values()) for module in model.modules())
    return [module for module, held in own if not trained.isdisjoint(map(id, held))]


def unwrapped(module: nn.Module) -> nn.Module:
    inner = calls.unwrapped(module)
    if isinstance(inner, nn.parallel.DistributedDataParallel):
        inner = inner.module
    return module if inner is module else unwrapped(inner)


def names_of_models() -> dict[int, str | None]:
    """By id, the modules that the callers have in variables, attributes of `self` or small dicts.

    Each has the script's name for it. One that only a library names has None.
    """
    names: dict[int, str | None] = {}
    for frame in callers():
        path = frame.f_code.co_filename
        if path.startswith(frames.OURS):
            continue
        variables, is_script = variables_of(frame), not frames.is_library(path)
        attributes = nested.fields_of(variables.get("self"))
        outer = frame.f_globals.copy() if is_script else {}
        named = [*attributes.items(), *variables.items(), *outer.items()]
        small = [x for _, x in named if type(x) is dict and len(x) <= _MAX_IN_DICT]
        named += [item for x in small for item in x.copy().items() if type(item[0]) is str]
        for name, value in named:
            if issubclass(type(value), nn.Module) and name != "self" and internals.is_made(value):
                key = id(unwrapped(value))
                names[key] = names.get(key) or (name if is_script else None)
    return names


def as_one_model(models: Sequence[nn.Module], names: dict[int, str | None]) -> nn.Module:
    """Several become a ModuleDict, under the names of the script's variables."""
    if len(models) == 1:
        return models[0]
    together = nn.ModuleDict()
    for model in sorted(models, key=lambda model: names.get(id(model)) or ""):
        name = (names.get(id(model)) or type(model).__name__).replace(".", "_")
        while hasattr(together, name):
            name += "_"
        together[name] = model
    return together

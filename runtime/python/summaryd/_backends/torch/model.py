"""The modules and the weights of a watched model, each with its name. All are held weakly."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import calls, device, internals, tensors
from summaryd._process.weak import WeakMap
from summaryd._watch import variables
from summaryd._watch.checks import Site, Sites, Subject

_MAY_BE_IDLE = (nn.Dropout, nn.Identity)


class Layer:
    def __init__(self, sites: Sites, path: str, module: nn.Module) -> None:
        self.module, self.path, self.prefix = weakref.ref(module), path, f"{path}." if path else ""
        self.name = path or type(module).__name__
        self.output = sites.get(self.name, Subject.OUTPUT)
        self.inner = sites.get(self.name, Subject.INNER)
        self.flow = sites.get(self.name, Subject.FLOW)
        self.may_be_idle = type(module) in _MAY_BE_IDLE and not getattr(module, "inplace", False)
        self.hooks_id = internals.original_of(module)


class Weight:
    """Its tensor is looked up each time, since training may replace it.

    A weak reference to a parameter would also make `torch.utils.swap_tensors` fail.
    """

    def __init__(
        self, sites: Sites, name: str, owner: Any, place: str | Callable[[Any], Any]
    ) -> None:
        """`place` is the key of a module's parameter, or finds the tensor in any other owner."""
        self.name, self.owner = name, weakref.ref(owner)  # C++ reads `owner` and `key` by name.
        self.key = place if isinstance(place, str) else None
        self._find = _parameter_finder(place) if isinstance(place, str) else place
        self.site = sites.get(name, Subject.WEIGHT)
        self.gradient = sites.get(name, Subject.GRADIENT)

    def look_up(self) -> Tensor | None:
        """The tensor may be lazy, or have no memory. A check allows for both."""
        owner = self.owner()
        try:
            return None if owner is None else self._find(owner)
        except (LookupError, RuntimeError):
            return None

    def get(self) -> Tensor | None:
        tensor = self.look_up()
        return tensor if tensor is not None and tensors.has_memory(tensor) else None


Weights = list[tuple[Weight, Tensor]]


class Model:
    def __init__(self, sites: Sites, root: nn.Module) -> None:
        self._sites = sites
        root = internals.uncompiled(root)
        self.root = Layer(sites, "", root)
        self.is_container = type(root) is nn.ModuleDict  # It only holds models.
        self.layers = {id(root): self.root}  # By the id of the module.
        self.weights: list[Weight] = []
        self._weights_by_id: dict[int, Weight] = {}
        self._bare: list[Weight] = []  # Trained tensors that no module or optimizer holds.
        self._bare_shapes: list[torch.Size] = []
        self._stray_names: dict[tuple[int, int], str] = {}
        self._optimizers: WeakMap[None] = WeakMap()
        self.on_change: list[Callable[[], object]] = []  # Each is called after a survey.
        self.devices: list[torch.device] = []  # Those that hold weights, apart from the CPU.
        self.has_graphs = False  # A CUDA graph's replay changes tensors, and not their versions.
        self.survey()

    def survey(self) -> None:
        """Takes up the modules and the parameters that the job has added or replaced."""
        layers: dict[int, Layer] = {}
        for known, top in self.modules():
            if id(top) not in layers:
                for path, module in calls.named_modules(top, known.path):
                    if id(module) not in layers:
                        layers[id(module)] = self.layer_of(module) or Layer(
                            self._sites, path, module
                        )
        self.layers = layers

        weights: dict[int, Weight] = {}
        for layer, module in self.modules():
            for key, tensor in internals.parameters_of(module).items():
                if tensor is not None and id(tensor) not in weights:
                    weights[id(tensor)] = Weight(self._sites, layer.prefix + key, module, key)
        for weight in self._bare:
            if (bare := weight.look_up()) is not None:
                weights.setdefault(id(bare), weight)
        # Some parameters only an optimizer has, such as a learned temperature.
        groups = [(one, n) for one in self.optimizers() for n in range(len(one.param_groups))]
        for number, (optimizer, own_number) in enumerate(groups):
            group = optimizer.param_groups[own_number]
            strays = {i: x for i, x in enumerate(group["params"]) if id(x) not in weights}
            if any((number, index) not in self._stray_names for index in strays):
                self._stray_names = _names_in_group(group, number, strays) | self._stray_names
            for index, tensor in strays.items():
                name, find = self._stray_names[number, index], _stray_finder(own_number, index)
                weights[id(tensor)] = Weight(self._sites, name, optimizer, find)
        self._weights_by_id, self.weights = weights, list(weights.values())
        self.find_devices()
        for tell in self.on_change:
            tell()

    @property
    def is_bare(self) -> bool:
        """Whether all of its weights are tensors that the job trains by hand."""
        return all(weight in self._bare for weight in self.weights)

    def take_bare(self, named: list[tuple[str | None, Tensor]]) -> None:
        """Replaces the bare weights. A job may make new tensors for them at each step."""
        old = [weight.name for weight in self._bare]
        if len(old) != len(named):
            found = variables.names_of(x for _, x in named)
            old = [found.get(id(x)) or name or f"weight {i}" for i, (name, x) in enumerate(named)]
        pairs = zip(old, named, strict=True)
        self._bare = [Weight(self._sites, name, x, lambda same: same) for name, (_, x) in pairs]
        self._bare_shapes = [x.shape for _, x in named]
        self.survey()

    def replace_dropped(self, made: list[Tensor]) -> Weights:
        """An update may make new tensors. One of `made` succeeds a dropped weight of its shape."""
        new = []
        for tensor in made:
            for index, weight in enumerate(self._bare):
                if weight.look_up() is None and self._bare_shapes[index] == tensor.shape:
                    self._bare[index] = Weight(self._sites, weight.name, tensor, lambda same: same)
                    new.append((self._bare[index], tensor))
                    self.survey()
                    break
        return new

    def find_devices(self) -> None:
        found = (weight.look_up() for weight in self.weights)
        self.devices = list(
            {x.device for x in found if x is not None and not (x.is_cpu or x.is_meta)}
        )

    def in_capture(self) -> bool:
        """Whether the job is recording a CUDA graph, so that nothing runs."""
        is_capturing = bool(self.devices) and device.in_capture(self.devices[0])
        self.has_graphs |= is_capturing
        return is_capturing

    def layer_of(self, module: nn.Module) -> Layer | None:
        layer = self.layers.get(id(module))
        return layer if layer is not None and layer.module() is module else None

    def modules(self) -> list[tuple[Layer, nn.Module]]:
        found = ((layer, layer.module()) for layer in self.layers.values())
        return [(layer, module) for layer, module in found if module is not None]

    def add_optimizer(self, optimizer: Any) -> None:
        self._optimizers[optimizer] = None
        self.weights_of(optimizer)

    def optimizers(self) -> list[Any]:
        return list(self._optimizers)

    def parameter_ids(self) -> set[int]:
        """As of the last survey."""
        return set(self._weights_by_id)

    def weight_of(self, tensor: Tensor) -> Weight | None:
        weight = self._weights_by_id.get(id(tensor))
        return weight if weight is not None and weight.look_up() is tensor else None

    def weights_of(self, optimizer: Any) -> Weights:
        """For one of `optimizers()`."""
        own = parameters_in(optimizer)
        found = {id(pair[1]): pair for pair in self.all_weights()}
        if all(pairs := [found.get(id(x)) for x in own]):
            return pairs  # type: ignore[return-value]
        self.survey()
        return [(weight, x) for x in own if (weight := self.weight_of(x)) is not None]

    def all_weights(self) -> Weights:
        return _native.look_up_weights(self.weights)

    def trainable(self) -> Iterator[tuple[str, Tensor]]:
        for weight in self.weights:
            if (tensor := weight.get()) is not None and tensor.requires_grad:
                yield weight.name, tensor

    def buffers(self) -> list[tuple[str, Tensor]]:
        return [
            (layer.prefix + key, buffer)
            for layer in self.layers.values()
            if (module := layer.module()) is not None and (own := internals.buffers_of(module))
            for key, buffer in own.items()
            if buffer is not None and tensors.has_memory(buffer)
        ]

    def site_of(self, tensor: Tensor) -> Site | None:
        """The site of the weight or the buffer whose memory the tensor views."""
        storage = tensors.storage_of(tensor)
        for weight in self.weights:
            if (x := weight.get()) is not None and tensors.storage_of(x) == storage:
                return weight.site
        names = (name for name, x in self.buffers() if tensors.storage_of(x) == storage)
        name = next(names, None)
        return self._sites.get(name, Subject.BUFFER) if name else None

    def has_collectives(self) -> bool:
        modules = (module for _, module in self.modules())
        return any(isinstance(x, nn.SyncBatchNorm) or internals.is_sharded(x) for x in modules)


def parameters_in(optimizer: Any) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _names_in_group(
    group: dict[str, Any], number: int, strays: dict[int, Tensor]
) -> dict[tuple[int, int], str]:
    """By the group's own names, or else by the job's variables."""
    found, own, names = variables.names_of(strays.values()), group.get("name"), {}
    for index, tensor in strays.items():
        by_group = isinstance(own, str) and own + f"[{index}]" * (len(group["params"]) > 1)
        given = next(iter(group.get("param_names", ())[index:]), None) or by_group
        name = given or found.get(id(tensor)) or f"param_groups[{number}][{index}]"
        names[number, index] = name
    return names


def _parameter_finder(key: str) -> Callable[[Any], Any]:
    return lambda module: internals.parameters_of(module)[key]


def _stray_finder(group: int, index: int) -> Callable[[Any], Any]:
    return lambda optimizer: optimizer.param_groups[group]["params"][index]

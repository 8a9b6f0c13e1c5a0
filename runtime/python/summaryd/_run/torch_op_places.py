"""`summaryd run --ops` for PyTorch: the layer in which an op runs, and the run of its rank."""

from __future__ import annotations

import os
import weakref
from types import FrameType

import torch.distributed as dist
from torch import Tensor, nn

from summaryd._backends.torch import calls, internals, ranks
from summaryd._process.weak import WeakMap
from summaryd._trainers.torch_models import unwrapped
from summaryd._writer import port

_CALL = nn.Module._call_impl.__code__
_FOLDER_KEY = "summaryd/ops/folder"


class Layers:
    """Names modules as a watch does, by their path from the outermost module that holds them."""

    def __init__(self) -> None:
        self._parents: WeakMap[weakref.ref[nn.Module]] = WeakMap()
        self._names: WeakMap[str] = WeakMap()

    def note_child(self, parent: nn.Module, child: nn.Module | None) -> None:
        # A slice of a Sequential is a second parent, which soon dies.
        if child is not None and self._parent_of(child) is None:
            self._parents[child] = weakref.ref(parent)
            self._names = WeakMap()

    def _parent_of(self, module: nn.Module) -> nn.Module | None:
        return self._parents[module]() if module in self._parents else None

    def running(self, frame: FrameType | None) -> str | None:
        names, callers = self._names, []
        while frame is not None:
            if frame.f_code is _CALL:
                callers.append(frame.f_locals["self"])
                if len(callers) == 1 and callers[0] in names:
                    break
            frame = frame.f_back
        if not callers:
            return None
        if callers[0] not in names:
            self._name_all(callers[-1], names)
        # A module that no other holds, as one that `forward` makes, goes by its caller's name.
        return next(names[module] for module in callers if module in names)

    def _name_all(self, called: nn.Module, names: WeakMap[str]) -> None:
        if called in names:
            return
        root, seen = called, {id(called)}
        while (parent := self._parent_of(root)) is not None and id(parent) not in seen:
            root = parent
            seen.add(id(root))
        for path, module in calls.named_modules(unwrapped(root)):
            names.setdefault(module, path or type(module).__name__)
        names.setdefault(called, type(unwrapped(called)).__name__)

    def state(self) -> list[Tensor]:
        """The weights and the buffers of the models that have run."""
        owns = (internals.parameters_of, internals.buffers_of)
        held = (x for module in self._names for own in owns for x in own(module).values())
        return [x for x in held if x is not None]


class Run:
    """Often only rank 0 has a writer. It leaves its folder in the job's store for the others."""

    def __init__(self) -> None:
        self._left: tuple[int, str] | None = None
        self._has_waited = False

    def publish(self) -> None:
        if ranks.is_distributed() and dist.get_rank() == 0:
            writer = port.find()
            folder = "" if writer is None else port.Port(writer).folder
            if self._left != (id(dist.group.WORLD), folder):
                self._left = id(dist.group.WORLD), folder
                internals.store_of(dist.group.WORLD).set(_FOLDER_KEY, os.fsencode(folder))

    def find(self) -> tuple[str | None, int | None]:
        if not ranks.is_distributed():
            return None, None
        if dist.get_rank() == 0 or port.find():
            return None, dist.get_rank()
        store = internals.store_of(dist.group.WORLD)
        try:
            if not self._has_waited:
                self._has_waited = True
                ranks.wait_for_key(store, _FOLDER_KEY)
            folder = store.get(_FOLDER_KEY) if store.check([_FOLDER_KEY]) else b""
        except RuntimeError:  # The store has ended with rank 0.
            folder = b""
        return os.fsdecode(folder) or None, dist.get_rank()

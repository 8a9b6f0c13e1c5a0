"""Runs a recorded step again, eagerly and with every op checked, and leaves no trace of that."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import calls, evidence, internals, tensors
from summaryd._backends.torch.forward import Forward
from summaryd._backends.torch.ops import OpTracer, source_of
from summaryd._backends.torch.recount import LayerRecount
from summaryd._backends.torch.state import State
from summaryd._backends.torch.tape import Entry, Given, Result, Tape, map_leaves
from summaryd._watch.checks import Phase
from summaryd._watch.origins import Origin, Place, likeliest
from summaryd._watch.replays import Deadline, Unavailable

# A crash is put down to a bad value only if one of the step's last few calls took or gave it.
_ENTRIES_BEFORE_A_CRASH = 10


def holds_collectives(model: nn.Module) -> bool:
    return any(isinstance(m, nn.SyncBatchNorm) or internals.is_sharded(m) for m in model.modules())


class Replay(OpTracer):
    def __init__(self, state: State, forward: Forward, layers: LayerRecount | None) -> None:
        super().__init__(state.site_of)
        self._state, self._name_of, self._layers = state, forward.name_of, layers
        self._deadline = Deadline()
        self._place = Place(None, Phase.LOSS)
        self._modules: list[str] = []  # The names of those that are running.
        self._is_tracing = False
        self._undo = contextlib.ExitStack()
        self._own_storages: set[int] = set()
        self._restored: set[tuple[Any, ...]] = set()
        # By the id of a tensor that needs a gradient, the leaf that takes its place.
        self._stand_ins: dict[int, Tensor] = {}
        self._unknown: set[int] = set()  # Storages that unrecorded code computed.
        self._values: dict[int, Tensor] = {}
        self._latest: Origin | None = None
        self.gap = ""  # Why a replay that stays finite proves nothing.
        self.wrote_buffer = False  # Whether the op that made the value wrote it to the buffer.

    def enter(self, module: nn.Module, args: tuple[Any, ...], frame: FrameType) -> None:
        if name := self._name_of(module):
            self._modules.append(name)
            if self._layers is not None and not internals.in_backward():
                with self._untraced():
                    self._layers.enter(module, args, frame, self._place.order)

    def leave(self, module: nn.Module, args: Any, frame: FrameType, output: Any) -> None:
        if self._modules and self._modules[-1] == self._name_of(module):
            self._modules.pop()
            if self._layers is not None and not internals.in_backward():
                with self._untraced():
                    self._layers.leave(module, args, frame, output)

    @contextlib.contextmanager
    def _untraced(self) -> Iterator[None]:
        was_tracing, self._is_tracing = self._is_tracing, False
        try:
            yield
        finally:
            self._is_tracing = was_tracing

    def is_paused(self) -> bool:
        return not self._is_tracing

    def here(self, op: str) -> Place:
        source = source_of(sys._getframe(1), stop=Replay._traced.__code__) or self._place.source
        place = self._place._replace(op=op, source=source)
        return (
            place._replace(module=self._modules[-1], phase=Phase.FORWARD)
            if self._modules
            else place
        )

    def before(self, func: Any, written: list[Tensor], arguments: dict[str, Any]) -> None:
        if "c10d" in func.namespace:
            raise Unavailable("the step has a collective, which one rank cannot run alone")
        self._deadline.check()
        if isinstance(generator := arguments.get("generator"), torch.Generator):
            self._undo.callback(generator.set_state, generator.get_state())
        for tensor in written:
            key = (
                (
                    tensors.storage_of(tensor),
                    tensor.storage_offset(),
                    *tensor.shape,
                    *tensor.stride(),
                )
                if tensor.layout is torch.strided
                else (id(tensor),)
            )
            if key[0] not in self._own_storages and key not in self._restored:
                self._restored.add(key)
                self._undo.callback(tensor.data.copy_, tensor.detach().clone())

    def after(self, results: list[Tensor], origins: list[Origin], place: Place) -> None:
        self._own_storages.update(map(tensors.storage_of, results))
        self._latest = (
            likeliest(origin for origin in origins if not origin.intended) or self._latest
        )

    @contextlib.contextmanager
    def _without_a_trace(self, modules: list[nn.Module]) -> Iterator[None]:
        """Gives the modules stand-ins for their state, and afterwards undoes every change."""
        with self._undo as undo:
            undo.callback(
                evidence.set_rng_states,
                evidence.rng_states((), (x for m in modules for x in m.parameters(recurse=False))),
            )
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            undo.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")  # The job has had them already.
            old_buffers = {id(buffer): old for buffer, old in self._state.saved_buffers.values()}
            for module in modules:
                parameters, buffers = internals.parameters_of(module), internals.buffers_of(module)
                if isinstance(parameters, dict):
                    undo.callback(_set_attributes, module, dict(vars(module)))
                    internals.set_state_dicts(
                        module,
                        {key: self._stand_in(x) for key, x in parameters.items()},
                        {
                            key: old_buffers[id(x)].clone() if id(x) in old_buffers else x
                            for key, x in buffers.items()
                        },
                    )
            undo.enter_context(internals.eagerly())
            undo.callback(setattr, calls, "replaying", None)
            calls.replaying = self
            undo.enter_context(self)
            yield

    def _stand_in(self, tensor: Any) -> Any:
        """A new leaf with the same memory, so that the job's gradients and hooks are untouched."""
        if tensor is None or not tensor.requires_grad or nn.parameter.is_lazy(tensor):
            return tensor
        if id(tensor) not in self._stand_ins:
            is_parameter = isinstance(tensor, nn.Parameter)
            leaf = (
                nn.Parameter(tensor.detach()) if is_parameter else tensor.detach().requires_grad_()
            )
            vars(leaf).update(vars(tensor))
            self._stand_ins[id(tensor)] = leaf
        return self._stand_ins[id(tensor)]

    def find_origin(
        self, model: nn.Module, tape: Tape, gradients_count: bool, buffer: str | None, crashed: bool
    ) -> Origin | None:
        """Returns the origin of the first loss or gradient that is not finite.

        With `buffer`, that buffer counts too. With `crashed`, so does a value that the job's last
        calls met. Returns None if all stays finite.
        """
        self.gap = tape.gap
        last_use = _last_uses(tape.entries)
        others = [e.function for e in tape.entries if isinstance(e.function, nn.Module)]
        modules = list(dict.fromkeys(m for root in (model, *others) for m in root.modules()))
        suspect = None
        with self._without_a_trace(modules):
            for index, entry in enumerate(tape.entries):
                is_current = index >= tape.first_current
                is_near_end = crashed and index >= len(tape.entries) - _ENTRIES_BEFORE_A_CRASH
                try:
                    args, kwargs = map_leaves(self._resolve, entry.arguments)
                except KeyError:  # An entry that it depends on has failed.
                    continue
                self._place = Place(None, Phase.LOSS, "", entry.source, entry.batch, entry.order)
                origin = None
                if entry.function is None or entry.is_backward:
                    origin = self._origin_of(args[0]) if is_current else None
                    if origin is None and entry.is_backward and is_current and gradients_count:
                        origin = self._backward(entry, args, kwargs)
                else:
                    output, failed = self._call(entry, args, kwargs)
                    if buffer is not None:
                        values = dict(self._state.buffers())[buffer]
                        origin = self._origin_of(values)
                        self.wrote_buffer = (
                            origin is not None and origin.storage == tensors.storage_of(values)
                        )
                    # Where the loss cannot be followed, a NaN that the model gave is the best lead.
                    if self.gap and is_current and isinstance(entry.function, nn.Module):
                        made = self._origin_of(output) if suspect is None else None
                        suspect = made if made and made.place.op and made.stats.nan else suspect
                    if is_near_end:
                        met = self._origin_of((args, kwargs, output)) or (
                            self._latest if failed else None
                        )
                        suspect = met if met and not met.intended else suspect
                if origin is not None:
                    if self._if_known(origin):
                        return origin
                    break
                self._values = {n: x for n, x in self._values.items() if last_use.get(n, 0) > index}
        return suspect and self._if_known(suspect)

    def _if_known(self, origin: Origin) -> Origin | None:
        if not origin.place.op and origin.storage in self._unknown:
            self.gap = self.gap or "the value came from code that ran before the model was called"
            return None
        return origin

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, Result):
            return self._values[value.number]
        if not isinstance(value, Given):
            return value
        if (
            value.version != internals.version_of(value.tensor)
            and value.tensor.numel() > 1
            and not isinstance(value.tensor, nn.Parameter)
        ):
            self.gap = self.gap or "an input of the step has been changed in place"
        if value.has_history:
            self._unknown.add(tensors.storage_of(value.tensor))
        return self._stand_in(value.tensor)

    def _origin_of(self, values: Any) -> Origin | None:
        return likeliest(self.origins.of(x, self._place) for x in tensors.tensors_in(values))

    def _traced(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_tracing = True
        try:
            return function(*args, **kwargs)
        finally:
            self._is_tracing = False
            self._modules.clear()

    def _call(self, entry: Entry, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """Returns the entry's output, and whether it raised."""
        function = _unwrapped(entry.function)
        evidence.set_rng_states(entry.rng)
        try:
            with torch.set_grad_enabled(entry.grad_enabled), _autocast(entry.autocast):
                output = self._traced(function, *args, **kwargs)
        except torch.OutOfMemoryError:
            raise Unavailable("there was not enough memory to replay the step") from None
        except Exception as error:
            self.gap = self.gap or f"the replay raised {type(error).__name__}: {str(error)[:200]}"
            return None, True
        results = tensors.tensors_in(args[0] if output is None and args else output)
        self._values.update(zip(entry.results, results, strict=False))
        return output, False

    def _backward(self, entry: Entry, args: Any, kwargs: Any) -> Origin | None:
        losses = [loss for loss in tensors.tensors_in(args[0]) if loss.requires_grad]
        leaves = list(self._stand_ins.values())
        if not losses or not leaves:
            return None
        # `inputs` keeps the gradients from any other leaf, but a reentrant checkpoint refuses it.
        inputs = None if _has_reentrant_checkpoint(losses) else leaves
        given = kwargs.get("gradient", kwargs.get("grad_tensors"))
        with _autocast(entry.autocast):
            self._traced(
                torch.autograd.backward, losses, given, kwargs.get("retain_graph"), inputs=inputs
            )
        origin = likeliest(self._origin_of(leaf.grad) for leaf in leaves)
        for leaf in leaves:
            leaf.grad = None
        return origin

    def find_update_origin(
        self, optimizer: Any, weight: Tensor, gradient: Tensor, source: tuple[str, int] | None
    ) -> Origin | None:
        """Runs the update of one weight again, on copies in which each bad value is 0.

        The old values are gone. But the op that divides by 0 or overflows does so with these too.
        """

        def cleaned(x: Tensor) -> Tensor:
            return x.detach().nan_to_num(0, 0, 0) if x.is_floating_point() else x.clone()

        copy, stand_in = internals.unhooked_copy(optimizer), cleaned(weight)
        stand_in.grad = gradient.clone()
        groups = [g for g in optimizer.param_groups if any(x is weight for x in g["params"])]
        copy.param_groups = [{**groups[0], "params": [stand_in]}]
        copy.state = {
            stand_in: internals.map_tensors(cleaned, dict(optimizer.state.get(weight, {})))
        }
        self._place = Place(None, Phase.UPDATE, "", source, None, _native.next_order())
        with self._without_a_trace([]):
            self._traced(copy.step)
            return self._origin_of([copy.state[stand_in], stand_in])


def _unwrapped(function: Any) -> Any:
    """What runs a module's own code, eagerly and in this thread."""
    if not isinstance(function, nn.Module):
        return function
    module = internals.uncompiled(function)
    if isinstance(module, nn.DataParallel) and module.device_ids:
        return functools.partial(_share_by_share, module)
    is_wrapper = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    return _unwrapped(module.module) if is_wrapper else module


def _share_by_share(parallel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs each device's share of the batch on the first device."""
    first, run = parallel.device_ids[0], _unwrapped(parallel.module)
    shares = zip(*parallel.scatter(args, kwargs, [first] * len(parallel.device_ids)), strict=True)
    outputs = [run(*own_args, **own_kwargs) for own_args, own_kwargs in shares]
    return (
        parallel.gather(outputs, parallel.output_device) if parallel.device_ids[1:] else outputs[0]
    )


def _last_uses(entries: list[Entry]) -> dict[int, int]:
    """For each result, the index of the last entry that takes it. After that it can be freed."""
    uses: dict[int, int] = {}
    for index, entry in enumerate(entries):
        taken: list[Any] = []
        map_leaves(taken.append, entry.arguments)
        uses.update({x.number: index for x in taken if isinstance(x, Result)})
    return uses


def _set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


@contextlib.contextmanager
def _autocast(dtypes: dict[str, torch.dtype]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in ("cpu", "cuda"):
            if kind in dtypes or torch.is_autocast_enabled(kind):
                stack.enter_context(
                    torch.autocast(kind, dtypes.get(kind), kind in dtypes, cache_enabled=False)
                )
        yield


def _has_reentrant_checkpoint(losses: list[Tensor]) -> bool:
    unvisited: list[Any] = [loss.grad_fn for loss in losses]
    seen = {None}
    while unvisited:
        if (node := unvisited.pop()) not in seen:
            if "Checkpoint" in node.name():
                return True
            seen.add(node)
            unvisited += [target for target, _ in node.next_functions]
    return False

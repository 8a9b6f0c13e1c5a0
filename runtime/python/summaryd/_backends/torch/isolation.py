"""What keeps a replay from changing the job: copies of its modules, and of what an op writes to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from summaryd._backends.torch import evidence, internals, modes, ops, tensors, transforms
from summaryd._backends.torch.marks import MarkingOrigins
from summaryd._backends.torch.seals import Seal
from summaryd._watch import copies, nested, quiet
from summaryd._watch.backend import NotSeen
from summaryd._watch.checks import SMALL, Site
from summaryd._watch.examine import Deadline


class Copier(copies.Copier):
    """A tensor's stand-in shares its memory, but not its gradient, its hooks or its version."""

    def __init__(self, old_values: Iterable[tuple[Tensor, Tensor]] = ()) -> None:
        """`old_values` pairs tensors with the values that their stand-ins are to have."""
        super().__init__()
        self._old = {id(tensor): old for tensor, old in old_values}
        self.cloned: dict[int, Tensor] = {}  # The job's tensors, by the storage of their clones.

    def is_essential(self, value: Any) -> bool:
        return isinstance(value, (nn.Module, Tensor))

    def copy_special(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self.stand_in(value, value.requires_grad)
        if issubclass(kind, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if kind is transforms.Pullback:
            return value.for_replay(self.copy)
        if internals.is_script(kind):
            return internals.copy_script(value, self.copy)
        if issubclass(kind, nn.Module):
            if nested.base_of(kind) is None:
                raise NotSeen(f"a {kind.__name__} cannot be copied, so it is not run again")
            return None
        return value if str(kind.__module__).startswith("torch._dynamo") else None

    def stand_in(self, tensor: Tensor, needs_gradient: bool) -> Tensor:
        if nn.parameter.is_lazy(tensor):
            return tensor
        values = self._old.get(id(tensor), tensor).data
        # NumPy can write to a tensor with no op, and an op can resize one.
        is_small = not tensor.is_nested and tensor.numel() <= SMALL and tensors.has_memory(tensor)
        if is_small and not needs_gradient:
            values = values.clone()
            self.cloned[tensors.storage_of(values)] = tensor
        return internals.like(tensor, values, needs_gradient)


def cleaned(tensor: Tensor, value: float = 0.01) -> Tensor:
    """A copy with the same strides, and with that value in place of each one that is not finite."""
    tensor = tensor.detach()
    if not tensor.is_floating_point() or tensor.layout is not torch.strided:
        return tensor.clone()
    return tensor.nan_to_num(value, value, value)


class Isolated(ops.OpTracer):
    """Checks each op. Before the first write to memory of the job's, it copies that memory.

    Later ops get the copy in its place.
    """

    origins_class = MarkingOrigins

    def __init__(self, site_of: Callable[[Tensor], Site | None], copier: Copier) -> None:
        super().__init__(lambda tensor: site_of(self._jobs_own(tensor)))
        self.copier, self._deadline = copier, Deadline()
        self._made: set[int] = set()  # The storages that the replay's ops have made.
        # By the job's storage: a tensor that keeps it alive, and the copy of it.
        self._private: dict[int, tuple[Tensor, Tensor]] = {}
        self._seals: dict[int, Seal] = {}  # For those of them that NumPy has lent.
        self._undo = contextlib.ExitStack()

    def _jobs_own(self, tensor: Tensor) -> Tensor:
        return self.copier.cloned.get(tensors.storage_of(tensor), tensor)

    def current(self, tensor: Tensor) -> Tensor:
        """The tensor as the replay's writes have left it."""
        if not self._private or (known := self._private.get(tensors.storage_of(tensor))) is None:
            return tensor
        whole = known[1].view(tensor.dtype)
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def start_from(self, tensor: Tensor, values: Tensor) -> None:
        """Before the mode is on: has the ops read `values` in place of a tensor of the job's."""
        if tensor.numel():
            if self._is_the_jobs(tensor):
                self._make_private(tensor)
            self.current(tensor).copy_(values.detach())

    def before(self, func: Any, args: Any, kwargs: Any) -> modes.Plan:
        if self.is_paused() or internals.schema_of(func) is None:
            return super().before(func, args, kwargs)
        if "c10d" in func.namespace:
            raise NotSeen("the step has a collective, which one rank cannot run alone")
        self._deadline.check()
        op = ops.describe(func)
        if op.is_view:
            return super().before(func, args, kwargs)
        bound = op.bind(args, kwargs)
        if any(x.numel() and not tensors.has_memory(x) for x in tensors.tensors_in(bound)):
            raise NotSeen("the job has freed the memory of a tensor that the step used")
        if self._seals and any(map(self._is_out_of_date, tensors.tensors_in(bound))):
            raise NotSeen("both PyTorch and NumPy write to one array in the step")
        if isinstance(generator := bound.get("generator"), torch.Generator):
            self._undo.callback(generator.set_state, generator.get_state())
        if op.changes_shape:  # It must run on the very tensor, which is a stand-in or a result.
            if op.name.startswith("resize") and self._is_the_jobs(args[0]) and args[0].numel():
                raise NotSeen("the step resizes one of the job's tensors")
            return super().before(func, args, kwargs)
        for tensor in filter(self._is_the_jobs, op.written_in(bound)):
            self._make_private(tensor)
        if self._private:
            args, kwargs = nested.replace(self.current, (args, kwargs), Tensor)
        return super().before(func, args, kwargs)

    def after(self, results: list[Tensor], origins: list[Any], place: Any) -> None:
        self._made.update(map(tensors.storage_of, results))

    def _is_the_jobs(self, tensor: Tensor) -> bool:
        storage = tensors.storage_of(tensor)
        return not any(storage in own for own in (self._made, self.copier.cloned, self._private))

    def _is_out_of_date(self, tensor: Tensor) -> bool:
        """NumPy's writes miss the copy, which may so keep a bad value that the job has not."""
        seal = self._seals.get(tensors.storage_of(tensor))
        return bool(seal and seal.is_broken(tensor) and tensors.bad_stats(self.current(tensor)))

    def _make_private(self, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        if tensor.layout is not torch.strided or internals.is_wrapper(tensor):
            raise NotSeen(f"the step writes to a {type(tensor).__name__} of the job's")
        length = tensor.untyped_storage().nbytes() // tensor.element_size()
        copy = tensor.detach().as_strided((length,), (1,), 0).clone()
        self._private[tensors.storage_of(tensor)] = tensor, copy
        self.copier.cloned[tensors.storage_of(copy)] = tensor
        # Another process may write to shared memory, and that is no part of the step.
        if tensors.is_lent(tensor) and not tensor.untyped_storage().is_shared():
            self._seals[tensors.storage_of(tensor)] = Seal(tensor)

    @contextlib.contextmanager
    def running(self, devices: Iterable[torch.device] = ()) -> Iterator[None]:
        """Turns the mode on. Afterwards the process's random generators are as they were."""
        with self._undo as undo:
            undo.callback(evidence.set_rng_states, evidence.rng_states(devices))
            undo.enter_context(quiet.quietly())
            undo.enter_context(internals.eagerly)
            undo.enter_context(internals.without_dispatch_modes())  # One may count the job's ops.
            # The backward pass then runs on this thread, which is the one that is muted.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            undo.enter_context(self)
            yield

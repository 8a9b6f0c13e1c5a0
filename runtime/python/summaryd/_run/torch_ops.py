"""`summaryd run --ops` for PyTorch."""

from __future__ import annotations

import collections
import functools
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import optimizer as torch_optimizer

from summaryd import _native
from summaryd._backends.torch import internals, live, modes, ops, tensors
from summaryd._backends.torch.origins import TorchOrigins
from summaryd._process import guard, patches
from summaryd._run import settings
from summaryd._run.op_fates import Bad, Fates, Work
from summaryd._run.op_reports import Reports, named
from summaryd._run.torch_op_places import Layers, Run
from summaryd._watch.checks import Phase
from summaryd._watch.origins import Origin, Place, likeliest
from summaryd._writer import port

_OPS = "the ops of PyTorch are no longer checked"
# After its first result, such an op returns logarithms for its backward pass, which may be -Inf.
_HAS_WORKSPACE = re.compile("ctc_loss|scaled_dot_product")
# These hand a tensor's values to the script with no op. The last is for torch.save and pickle.
_READS = ("__repr__", "tolist", "numpy", "__reduce_ex__")


class _Job:
    """What the threads' tracers share."""

    def __init__(self) -> None:
        self.guard, self.layers, self.run = port.guard_for(), Layers(), Run()
        self._updates: collections.Counter[int] = collections.Counter()  # By the optimizer's id.
        self.reports = Reports(lambda: min(self._updates.values(), default=None), self.run.find)
        self.fates = Fates(self.reports)
        self.is_scaled = False  # A scaler has scaled a loss, and has not been updated since.
        self.is_scaling = False

    def tell(self, listener: Callable[..., object], *args: Any) -> None:
        if not (guard.thread.depth or _native.is_replaying()):
            self.guard.run(_OPS, listener, *args)

    def read(self, tensor: Tensor) -> None:
        if self.fates and self.fates.carries(holder := _holder_of(tensor)):
            self.fates.read(holder, tensors.bad_stats(tensor) is not None)

    def train_on(self, losses: Any) -> None:
        if self.fates and not internals.in_backward():
            for loss in tensors.tensors_in(losses):
                if loss.numel() == 1 and tensors.bad_stats(loss):
                    self.fates.train_on(_holder_of(loss))

    def after_update(self, optimizer: Any) -> None:
        if self.fates:
            weights = [x for group in optimizer.param_groups for x in group["params"]]
            moments = [x for own in optimizer.state.values() for x in tensors.tensors_in(own)]
            state = [*weights, *moments, *self.layers.state()]
            held = (x for x in state if self.fates.carries(_holder_of(x)))
            self.fates.update([_holder_of(x) for x in held if tensors.bad_stats(x)])
        self._updates[id(optimizer)] += 1

    def before_scaling(self, scaler: Any) -> None:
        # No overflow is due to a scale below 1. A scaler gets there by skipping step after step.
        self.is_scaled = self.is_scaling = scaler.is_enabled() and scaler.get_scale() >= 1

    def origin_of(self, tensor: Tensor) -> Origin | None:
        origin = likeliest(self.fates.origins_in(_holder_of(tensor)))
        return origin and named(origin)


class _Origins(TorchOrigins):
    """Keeps the bad results of the running op."""

    def __init__(self, fates: Fates) -> None:
        super().__init__(lambda tensor: None)
        self._fates = fates
        self.results: list[tuple[Tensor, _native.Stats, list[Origin]]] = []

    def note(self, result: Any, stats: _native.Stats, *args: Any) -> list[Origin]:
        found = super().note(result, stats, *args)
        self.results.append((result, stats, found))
        return found

    def after_overwrite(self, tensor: Tensor) -> None:
        self._fates.overwrite(_holder_of(tensor))


class _Tracer(ops.GuardedTracer):
    def __init__(self, job: _Job) -> None:
        super().__init__(lambda tensor: None, job.guard, _OPS)
        self._job = job
        self.origins = self._origins = _Origins(job.fates)

    def is_paused(self) -> bool:
        return super().is_paused() or _native.is_replaying()

    def here(self, op: str) -> Place:
        frame = sys._getframe(1)
        return live.place_at(frame, self._job.layers.running(frame), Phase.FORWARD, op)

    def plan(self, func: Any, args: Any, kwargs: Any) -> modes.Plan:
        settings.note_found()
        self._job.run.publish()
        self._job.reports.catch_up()
        if live.is_collective(func):  # What another rank sends is not made here.
            return internals.kernel_of(func), args, kwargs, functools.partial(self._share, args)
        kernel, args, kwargs, check = super().plan(func, args, kwargs)
        if check is None:
            return kernel, args, kwargs, None
        return kernel, args, kwargs, functools.partial(self._follow, check, func, args, kwargs)

    def _share(self, args: Any, result: Any, error: BaseException | None) -> None:
        if self._job.fates:
            self._job.fates.share([_holder_of(x) for x in tensors.tensors_in([args, result])])

    def _follow(
        self, check: Any, func: Any, args: Any, kwargs: Any, result: Any, error: Any
    ) -> None:
        check(result, error)
        job, fates = self._job, self._job.fates
        bad, self._origins.results = self._origins.results, []
        if not (bad or fates):
            return
        op = ops.describe(func)
        bound = op.bind(args, kwargs)
        read = tensors.tensors_in([x for name, x in bound.items() if name not in op.unread])
        if error is not None or op.name == "_local_scalar_dense":  # The latter is `item()`.
            for tensor in read:
                job.read(tensor)
            return

        written = op.written_in(bound)
        floats = [x for x in (*written, *tensors.tensors_in(result)) if tensors.float_parts(x)]
        # A carrier that the op has written may hold its bad values outside of the written view.
        spoiled = {id(x) for x, _, _ in bad}
        finite = [x for x in written if id(x) not in spoiled and fates.carries(_holder_of(x))]
        cleaned = [_holder_of(x) for x in finite if not tensors.bad_stats(_whole(x))]
        passed_by = {id(_holder_of(x)) for x in finite}
        operands = [x for x in map(_holder_of, read) if id(x) not in passed_by]

        results = []
        for tensor, stats, origins in bad:
            is_by_product = not (op.is_multi_tensor or (floats and tensor is floats[0]))
            if not (is_by_product and _HAS_WORKSPACE.search(op.name) and "backward" not in op.name):
                results.append(Bad(_holder_of(tensor), stats, origins, is_by_product))
        in_backward = self.running_node() is not None
        is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in read)
        work = Work(
            is_trained=in_backward or is_differentiated,
            is_backward=in_backward,
            is_scaled=job.is_scaled and (in_backward or job.is_scaling),
        )
        fates.follow(op.name, [*operands, *cleaned], results, work, bool(floats), cleaned)
        fates.update(_holder_of(x) for x, _, _ in bad if _is_handed_on(x))


def _is_handed_on(tensor: Tensor) -> bool:
    """Whether it is a weight, or is for another process, as the batch of a loader's worker is."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
    is_shared = is_plain and tensor.is_cpu and tensor.is_shared()  # type: ignore[no-untyped-call]
    return is_shared or (tensor.requires_grad and tensor.is_leaf)


def _holder_of(tensor: Tensor) -> Any:
    """PyTorch keeps a storage's Python object for as long as any view needs the storage."""
    try:
        return internals.local_part(tensor).untyped_storage()
    except (RuntimeError, NotImplementedError, ValueError):
        return tensor


def _whole(view: Tensor) -> Tensor:
    """All the values in the view's storage."""
    if type(view) not in tensors.PLAIN or (storage := _holder_of(view)) is view or view.is_nested:
        return view
    return view.detach().as_strided([storage.nbytes() // view.element_size()], [1], 0)


def _hear(owner: Any, name: str, job: _Job, listener: Callable[[Any], object]) -> None:
    """The listener takes the first argument of each call."""

    def around(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        job.tell(listener, args[0] if args else next(iter(kwargs.values()), None))
        return original(*args, **kwargs)

    internals.wrap(owner, name, around)


def install() -> None:
    internals.import_compiler()
    internals.eagerly.__enter__()
    job = _Job()
    live.origin_in_job = job.origin_of
    torch_optimizer.register_optimizer_step_post_hook(lambda x, *_: job.tell(job.after_update, x))
    nn.modules.module.register_module_module_registration_hook(
        lambda parent, _, child: job.tell(job.layers.note_child, parent, child)
    )
    for name in _READS:
        _hear(Tensor, name, job, job.read)
    for name in ("backward", "grad"):
        _hear(torch.autograd, name, job, job.train_on)
    job.fates.end_with_process(job.guard, _OPS)

    def scale(original: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        job.tell(job.before_scaling, scaler)
        try:
            return original(scaler, *args, **kwargs)
        finally:
            job.is_scaling = False

    internals.wrap(GradScaler, "scale", scale)
    _hear(GradScaler, "update", job, lambda _: setattr(job, "is_scaled", False))

    # Each thread has its own stack of modes.
    def start(original: Any, thread: Any) -> None:
        def run(original_run: Any) -> None:
            patch.undo()
            with _Tracer(job):
                original_run()

        patch = patches.wrap(thread, "run", run)
        original(thread)

    patches.wrap(threading.Thread, "start", start)
    _Tracer(job).__enter__()

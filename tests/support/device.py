"""A simulated GPU, which is strict where a real one is.

Its devices are `cpu:0` and `cpu:1`. Their tensors are in main memory, but say that they are not.
Ops run at once, but a copy to the host lands only when the device catches up: at `catch_up()`, or
when the host waits for it. It counts launches, waits and copies.
"""

import collections
import concurrent.futures
import contextlib
import contextvars
import threading
from unittest import mock

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)
from torch.utils._pytree import tree_leaves

_ASSERT = "CUDA error: device-side assert triggered"
# The host needs these ops' results, or their shapes.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "_unique2"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "set_", "lift_fresh"}
_COPYING = {"clone", "_to_copy", "copy_", "_foreach_copy_", "_foreach_mul", "div", "cat"}
# These make their input contiguous first.
_CONTIGUOUS = {"aminmax", "max", "_foreach_max", "bucketize"}
_base = torch._C.TensorBase
_moving = contextvars.ContextVar("moving", default=False)


def _is_wrapper(kind):
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _storages(tensor):
    with torch._C.DisableTorchFunction():
        if _is_wrapper(type(tensor)):
            return [s for x in vars(tensor).values() if torch.is_tensor(x) for s in _storages(x)]
        if tensor.layout is not torch.strided or torch._C._functorch.is_batchedtensor(tensor):
            return []
        return [tensor.untyped_storage()]


def _index_of(tensor):
    """The number of the device that holds the tensor, or None for the host."""
    return next((getattr(storage, "gpu", None) for storage in _storages(tensor)), None)


def _place(tensor, index):
    for storage in _storages(tensor):
        storage.gpu = index


class _Event:
    def __init__(self, gpu):
        self._gpu = gpu

    def record(self, stream=None):
        self._gpu.refuse_in_capture("recording an event for the host")
        self._after = self._gpu.started

    def query(self):
        """summaryd asks only while it waits, so this is a wait."""
        gpu = self._gpu
        gpu.refuse_in_capture("a query of an event, from any thread,")
        gpu.fail_if_dead()
        if gpu.landed < self._after and not gpu.is_hung:
            gpu.waits += 1
            gpu.catch_up()
        return gpu.landed >= self._after


class _DataParallel(torch.nn.DataParallel):
    """PyTorch's own forward(), with the parts that need CUDA done by hand."""

    def __init__(self, module):
        super().__init__(module)
        self.device_ids, self.output_device, self.src_device_obj = [0, 1], 0, torch.device("cpu", 0)

    def scatter(self, inputs, kwargs, device_ids):
        shares = zip(inputs[0].chunk(len(device_ids)), device_ids, strict=True)
        return [(x.to(f"cpu:{index}"),) for x, index in shares], [kwargs] * len(device_ids)

    def replicate(self, module, device_ids):
        def replica_of(original, index):
            replica = original._replicate_for_data_parallel()
            replica._modules = {k: replica_of(x, index) for k, x in original._modules.items()}
            for key, x in original._parameters.items():
                setattr(replica, key, None if x is None else x.to(f"cpu:{index}").view_as(x))
            return replica

        return [replica_of(module, index) for index in device_ids]

    def parallel_apply(self, replicas, inputs, kwargs):
        (gpu,) = _get_current_dispatch_mode_stack()

        def run(replica, args):
            _push_mode(gpu)
            try:
                return replica(*args)
            finally:
                _pop_mode()

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return list(pool.map(run, replicas, inputs))

    def gather(self, outputs, output_device):
        return torch.cat([x.to(f"cpu:{output_device}") for x in outputs])


class SimulatedGpu(TorchDispatchMode):
    device, second = torch.device("cpu", 0), torch.device("cpu", 1)
    is_real = False

    def __init__(self):
        super().__init__()
        self.launches, self.waits = collections.Counter(), 0
        self.bytes_to_host = self.bytes_copied = 0  # The second is of copies on the device.
        self.started = self.landed = 0  # Count the copies to the host.
        self.is_hung = self.is_dead = self.is_capturing = False
        self._copies, self._lock = collections.deque(), threading.Lock()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def catch_up(self):
        with self._lock:
            while self._copies and not (self.is_hung or self.is_dead):
                target, values, storage = self._copies.popleft()
                target[...] = values
                storage.unfinished -= 1
                self.landed += 1

    def hang(self):
        self.catch_up()
        self.is_hung = True

    def die(self):
        """What was launched before the assert has run."""
        self.catch_up()
        self.is_dead = True

    @contextlib.contextmanager
    def capture(self):
        self.catch_up()
        self.is_capturing = True
        try:
            yield
        finally:
            self.is_capturing = False

    def data_parallel(self, module):
        return _DataParallel(module)

    def refuse_in_capture(self, what):
        assert not self.is_capturing, f"{what} is not permitted during a graph capture"

    def fail_if_dead(self):
        if self.is_dead:
            raise RuntimeError(_ASSERT)

    def _wait(self):
        self.refuse_in_capture("a wait")
        self.fail_if_dead()
        assert not self.is_hung, "this would wait for ever"
        self.waits += 1
        self.catch_up()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = func.overloadpacket.__name__ if hasattr(func, "overloadpacket") else ""
        given = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        if any(map(_is_wrapper, types)):  # It comes back here with its inner tensors.
            return NotImplemented
        if name == "to":  # From inside another mode, it comes whole.
            with self:
                return func.decompose(*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            self.refuse_in_capture("pinning memory")
            return func(*args, **kwargs).fill_(0xEE)
        if getattr(func, "is_view", False) or (name in _FREE and not kwargs.get("device")):
            return self._run(func, args, kwargs, _index_of(given[0]), is_launch=False)
        indexes = {_index_of(x) for x in given} - {None}
        target = kwargs.get("device")
        if name == "copy_" and indexes and _index_of(args[0]) is None:
            return self._copy_to_host(*args, **kwargs)
        is_move = name == "_to_copy" and _moving.get()  # Autograd names the real device too.
        if is_move and indexes and target is not None and target.index is None:
            self._wait()
            self.bytes_to_host += args[0].nbytes
            return func(*args, **kwargs)
        for tensor in given:
            early = any(getattr(storage, "unfinished", 0) for storage in _storages(tensor))
            assert not early, f"{name} read a result before it had arrived"
        # Autograd makes tensors of its own, which a real device would hold.
        on_host = any(x.ndim and _storages(x) and _index_of(x) is None for x in given)
        on_host &= torch._C._current_graph_task_id() == -1 and not name.startswith("index")
        if len(indexes) + on_host > 1 and name != "copy_":
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        index = target.index if target is not None else None
        index = min(indexes, default=None) if index is None else index
        if index is None:
            return func(*args, **kwargs)
        if name in _WAITING or (name == "index" and any(x.dtype is torch.bool for x in given)):
            self._wait()
        if name == "binary_cross_entropy" and not bool(args[0].isfinite().all()):
            self.die()
        if name in _COPYING or (name in _CONTIGUOUS and not all(x.is_contiguous() for x in given)):
            self.bytes_copied += sum(x.nbytes for x in given if x.layout is torch.strided)
        return self._run(func, args, kwargs, index, is_launch=name not in _FREE)

    def _run(self, func, args, kwargs, index, is_launch):
        if is_launch:
            self.fail_if_dead()
            self.launches[getattr(func, "overloadpacket", func).__name__] += 1
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        result = func(*args, **kwargs)
        old = {
            id(s) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) for s in _storages(x)
        }
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if index is not None and not old & set(map(id, _storages(tensor))):
                _place(tensor, index)
        return result

    def _copy_to_host(self, target, source, non_blocking=False):
        self.refuse_in_capture("a copy to the host")
        self.fail_if_dead()
        self.launches["copy to the host"] += 1
        self.bytes_to_host += source.nbytes
        values = torch.empty_like(target).copy_(source).reshape(-1).view(torch.uint8)
        storage = target.untyped_storage()
        with self._lock:
            storage.unfinished = getattr(storage, "unfinished", 0) + 1
            place = _base.numpy(target.detach().reshape(-1).view(torch.uint8))
            self._copies.append((place, _base.numpy(values), storage))
            self.started += 1
        if not non_blocking:
            self._wait()
        return target

    @contextlib.contextmanager
    def installed(self):
        def device(tensor):
            own, index = _base.device.__get__(tensor), _index_of(tensor)
            return own if index is None or own.type != "cpu" else torch.device("cpu", index)

        def to(tensor, *args, copy=False, **kwargs):
            if _is_wrapper(type(tensor)) or torch.nn.parameter.is_lazy(tensor):
                with mock.patch("torch.Tensor.to", _base.to):  # They know it by its identity.
                    return _base.to(tensor, *args, **kwargs, **({"copy": True} if copy else {}))
            where = torch._C._nn._parse_to(*args, **kwargs)[0]
            if where is not None and where.type == "cpu" and where == device(tensor):
                _, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
                args, kwargs = (dtype or tensor.dtype,), {"memory_format": layout}
            elif where is not None and where.type == "cpu":
                return move(tensor, *args, **kwargs)
            return _base.to(tensor, *args, copy=copy, **kwargs)

        def move(tensor, *args, **kwargs):
            token, home = _moving.set(True), _index_of(tensor)
            try:
                moved = _base.to(tensor, *args, copy=True, **kwargs)
            finally:
                _moving.reset(token)

            def back(gradients, _):
                copy = gradients[0].clone()
                _place(copy, home)
                return (copy,)

            if moved.grad_fn is not None:
                moved.grad_fn.register_hook(back)
            return moved

        def waiting(method):
            def read(tensor, *args, **kwargs):
                if _index_of(tensor) is not None:
                    self._wait()
                    self.bytes_to_host += tensor.nbytes
                return method(tensor, *args, **kwargs)

            return read

        def made(data, *args, device=None, make=torch.tensor, **kwargs):
            tensor = make(data, *args, **kwargs)
            return tensor if device is None else tensor.to(device)

        patches = {
            "torch.Tensor.device": property(device),
            "torch.Tensor.is_cpu": property(lambda x: device(x) == torch.device("cpu")),
            "torch.Tensor.to": to,
            "torch.Tensor.cpu": lambda tensor: to(tensor, "cpu"),
            "torch.Tensor.tolist": waiting(_base.tolist),
            "torch.Tensor.numpy": waiting(_base.numpy),
            "torch.tensor": made,
            "torch.cpu.Event": lambda: _Event(self),
            "torch.cpu.is_current_stream_capturing": lambda: self.is_capturing,
        }
        with contextlib.ExitStack() as stack, self:
            for name, value in patches.items():
                stack.enter_context(mock.patch(name, value, create=True))
            try:
                yield self
            finally:
                self.is_hung = self.is_dead = False
                self.catch_up()

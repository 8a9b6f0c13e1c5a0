"""How a program marks its phases and results. Import it first, so that it sees every warning.

Each mark is a line of JSON in the file that ZOO_MARKS names, or else on stdout. This module imports
no framework, and looks only at those that the program has imported.
"""

import atexit
import contextlib
import gc
import hashlib
import json
import os
import sys
import warnings
from collections.abc import Mapping

# Whether this is the eager run of a compiled program. TensorFlow has no variable of its own for it.
EAGER = "ZOO_EAGER" in os.environ


def result(name, value):
    """Records a digest of every bit of `value`: arrays and plain values, in lists and mappings."""
    digest = hashlib.sha256()
    with _unobserved():
        for part in _bytes_of(value):
            digest.update(part)
    shown = f"{value!r} " if isinstance(value, (int, float, str)) else ""
    _write("result", name=name, value=shown + digest.hexdigest()[:16])


def phase(name):
    """Ends a phase, and records the descriptors that are open and the tensors that are alive."""
    assert warnings.showwarning is _show_warning, "a library hides the warnings from the zoo"
    for _ in range(5):  # A finalizer may make more garbage.
        if not gc.collect():
            break
    with _unobserved():
        tensors = [*_torch_storages(), *_jax_arrays(), *_tensorflow_tensors()]
    _write("phase", name=name, descriptors=_descriptors(), tensors=tensors)


def updated(weights):
    """Marks the end of an update that no optimizer made. Only a planted fault listens to it."""


def _write(kind, **fields):
    line = json.dumps({"kind": kind, **fields})
    if "ZOO_MARKS" not in os.environ:
        print(line)
        return
    with open(os.environ["ZOO_MARKS"], "a") as file:
        file.write(line + "\n")


@contextlib.contextmanager
def _unobserved():
    """Hides our own calls from PyTorch's modes, which could keep the tensors that we look at."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _bytes_of(value):
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        # A copy, because numpy() makes a storage unresizable.
        flat = value.detach().flatten().clone(memory_format=torch.contiguous_format)
        yield f"{value.dtype}{value.shape}".encode() + flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, Mapping):
        yield from _bytes_of(list(value.items()))
    elif isinstance(value, (list, tuple)):
        yield f"[{len(value)}".encode()
        for item in value:
            yield from _bytes_of(item)
    elif hasattr(value, "__array__"):
        array = sys.modules["numpy"].asarray(value)
        yield f"{array.dtype}{array.shape}".encode() + array.tobytes()
    elif value is None or isinstance(value, (int, float, str)):
        yield f"{value!r},".encode()
    else:
        raise TypeError(f"a {type(value).__name__} cannot be a result")


def _descriptors():
    targets = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # That of the listing itself is closed.
            targets.append(os.readlink(f"/proc/self/fd/{number}"))
    return targets


def _instances(kind):
    # isinstance() would read __class__, which makes a lazy module load.
    return [one for one in gc.get_objects() if issubclass(type(one), kind)]


def _torch_storages():
    """Returns [label, bytes, a tensor that uses it] for each storage that is alive.

    A storage keeps its Python object for life. So one that was seen in an earlier phase is still
    found when only C++ holds it.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    tensors = _instances(torch.Tensor)
    # A gradient has no Python object until someone reads it.
    tensors += [x.grad for x in tensors if x.is_leaf and x.grad is not None]
    users = {}
    for tensor in tensors:
        parts = [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]
        for part in parts:
            with contextlib.suppress(RuntimeError):  # Some layouts and wrappers have no storage.
                users[part.untyped_storage()._cdata] = f"{part.dtype} {list(part.shape)}"
    return [
        ["torch storage", storage.nbytes(), users.get(storage._cdata, "with no tensor")]
        for storage in _instances(torch.UntypedStorage)
        if storage.device.type != "meta"
    ]


def _jax_arrays():
    bridge = sys.modules.get("jax._src.xla_bridge")
    if bridge is None or not bridge.backends_are_initialized():
        return []
    arrays = sys.modules["jax"].live_arrays()
    return [["JAX array", x.nbytes, f"{x.dtype} {list(x.shape)}"] for x in arrays]


def _tensorflow_tensors():
    tf = sys.modules.get("tensorflow")
    if tf is None:
        return []
    return [
        [
            "TensorFlow tensor",
            (x.shape.num_elements() or 0) * x.dtype.size,
            f"{x.dtype.name} {x.shape}",
        ]
        for x in _instances((tf.Variable, tf.__internal__.EagerTensor))
        if x.dtype.is_numeric
    ]


def _show_warning(message, category, filename, lineno, file=None, line=None):
    _write("warning", text=f"{filename}:{lineno}: {category.__name__}: {message}")
    _show_on_stderr(message, category, filename, lineno, file, line)


@atexit.register
def _write_costs():
    # getrusage() would give the peak of the process that started this one, if that is higher.
    with open("/proc/self/status") as status:
        peak_kib = next(int(line.split()[1]) for line in status if line.startswith("VmHWM:"))
    _write("costs", peak_bytes=peak_kib * 1024, cpu_seconds=sum(os.times()[:4]))


_show_on_stderr, warnings.showwarning = warnings.showwarning, _show_warning

"""From the frameworks' values to plain numbers and NumPy arrays, without copying where possible.

No framework is imported here: one that the user has not imported cannot have made the value.
Any other import that a call makes needs the lock in import_lock.py.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAX = sys.float_info.max


def to_array(tag: str, values: Any) -> tuple[NDArray[Any], bool]:
    """An array of a type that C++ reads, and whether its 16-bit integers are bfloat16 bits."""
    try:
        torch = sys.modules.get("torch")
        if torch is not None and isinstance(values, torch.Tensor):
            return _from_torch(torch, values)
        return _from_numpy(_as_numpy(values))
    except (TypeError, ValueError, RuntimeError, NotImplementedError, BufferError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        name = type(values).__name__
        raise kind(f'tag "{tag}": cannot read a {name} as real numbers: {error}') from None


def without_masked(values: Any) -> Any:
    return values.compressed() if _is_masked(values) else values


def to_floats(tag: str, values: Any) -> NDArray[np.float64]:
    """The values as a flat float64 array."""
    array, is_bfloat16 = to_array(tag, values)
    if is_bfloat16:
        array = (array.astype(np.uint32).ravel() << 16).view(np.float32)
    with np.errstate(invalid="ignore"):
        return array.astype(np.float64).ravel()


def to_scalar(tag: str, value: Any, what: str) -> float:
    return _to_float(_to_number(tag, value, what))


def to_step(tag: str, step: Any) -> int:
    number = _to_number(tag, step, "step")
    if not -(2**63) <= number < 2**63:
        raise ValueError(f'tag "{tag}": step {_to_float(number)} is not a 64-bit integer')
    return int(number)


def to_bins(tag: str, values: Any, bins: Any) -> tuple[list[float], int]:
    """Bucket edges, or else a number of equal buckets, from what `numpy.histogram` takes."""
    if isinstance(bins, str):
        floats = to_floats(tag, values)
        try:
            np.histogram_bin_edges([0.0], bins)
        except ValueError as error:
            raise ValueError(f'tag "{tag}": {error}') from None
        try:
            with np.errstate(all="ignore"):
                edges = np.histogram_bin_edges(floats[np.isfinite(floats)], bins)
        except (ValueError, OverflowError, MemoryError):
            return [], 30  # NumPy's rules break down on extreme data, which must not raise.
        return [], min(len(edges) - 1, 10_000)
    if getattr(bins, "shape", None) == ():
        bins = _to_number(tag, bins, "bins")
    if isinstance(bins, numbers.Integral):
        return [], to_count(tag, bins, "bins")
    edges = to_floats(tag, bins)
    if len(edges) < 2:
        raise ValueError(f'tag "{tag}": bins must be a rule\'s name, a count, or two or more edges')
    return np.clip(edges, -_MAX, _MAX).tolist(), 0


def to_count(tag: str, count: Any, what: str) -> int:
    if not isinstance(count, numbers.Integral) or not 0 < operator.index(count) < 2**63:
        raise ValueError(f'tag "{tag}": {what} must be a positive integer, not {count!r}')
    return operator.index(count)


def _to_number(tag: str, value: Any, what: str) -> Any:
    if isinstance(value, (int, float)):
        return value
    array, is_bfloat16 = to_array(tag, value)
    if array.size != 1:
        raise ValueError(f'tag "{tag}": the {what} must be one number, not shape {array.shape}')
    return (to_floats(tag, value) if is_bfloat16 else array).item()


def _to_float(number: Any) -> float:
    """A finite number that is too large for a float becomes the largest float, not Inf."""
    try:
        narrow = float(number)
    except OverflowError:
        return _MAX if number > 0 else -_MAX
    return math.copysign(_MAX, narrow) if math.isinf(narrow) and number != narrow else narrow


def _from_torch(torch: Any, tensor: Any) -> tuple[NDArray[Any], bool]:
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.dtype is torch.bfloat16:
        return _numpy_of(torch, tensor.resolve_neg().view(torch.int16)), True
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()
    return _from_numpy(_numpy_of(torch, tensor))


def _numpy_of(torch: Any, tensor: Any) -> Any:
    """`Tensor.numpy` would make the storage unresizable for good, which breaks offloading."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.is_complex():
        return tensor.numpy(force=True)
    if tensor.dtype is torch.bool:  # NumPy before 1.25 takes none through DLPack.
        return np.from_dlpack(tensor.view(torch.uint8)).view(bool)
    return np.from_dlpack(tensor.resolve_neg())


def _as_numpy(values: Any) -> NDArray[Any]:
    if _is_masked(values):
        # As float() has it, a masked number is NaN. A masked pixel is black.
        return np.asarray(math.nan if values.ndim == 0 and values.mask else values.filled(0))
    if getattr(values, "shape", None) == () and hasattr(values, "numpy"):
        # TensorFlow's own __array__ fails on a bfloat16 scalar.
        return np.asarray(values.numpy())
    if hasattr(values, "__dlpack__") and not hasattr(values, "__array__"):
        return np.from_dlpack(values)
    if isinstance(values, (list, tuple)):
        torch = sys.modules.get("torch")
        if torch is not None and values and isinstance(values[0], torch.Tensor):
            values = torch.stack([torch.as_tensor(value).detach().cpu() for value in values])
            return np.asarray(
                (values.float() if values.dtype is torch.bfloat16 else values).numpy()
            )
    return np.asarray(values)


def _from_numpy(array: NDArray[Any]) -> tuple[NDArray[Any], bool]:
    dtype = array.dtype
    if dtype.isbuiltin == 1 and dtype.kind in "biuf" and dtype.char != "g":
        return array, False
    if dtype.name == "bfloat16":
        return array.view(np.uint16), True
    if dtype.type.__module__.startswith("ml_dtypes") and "complex" not in dtype.name:
        return array.astype(np.float32), False
    if dtype.char == "g":
        clipped = np.where(np.isfinite(array), np.clip(array, -_MAX, _MAX), array)
        return clipped.astype(np.float64), False
    if dtype.kind in "biuf":
        return array.astype(dtype.newbyteorder("="), copy=False), False
    if dtype.kind == "O" and all(_is_real(item) for item in array.flat):
        return np.array([_to_float(item) for item in array.flat]).reshape(array.shape), False
    if dtype.kind in "US":
        raise TypeError("it holds text")
    raise TypeError(f"its elements are of type {dtype}")


def _is_masked(values: object) -> bool:
    # Naming np.ma would import it.
    return isinstance(values, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


def _is_real(value: object) -> bool:
    # Decimal is a Number that is neither Real nor Complex.
    is_complex = isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real)
    return isinstance(value, numbers.Number) and not is_complex

"""What is known of an argument that was not finite when a step took it."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from summaryd._backends.jax import sums
from summaryd._backends.jax.calls import Call

_OF_A_MODEL = re.compile(r"param|variables|model|teacher|frozen|kernel|state")


def is_data(array: Any, name: str) -> bool:
    """An array of JAX may have been computed by the job, so only one of NumPy is surely data."""
    return isinstance(array, np.ndarray) and _may_be_batch(array, name)


def _may_be_batch(array: Any, name: str) -> bool:
    return bool(array.ndim) and not _OF_A_MODEL.search(name.partition("/")[0])


def describe(call: Call, name: str) -> tuple[bool, int | None]:
    """Returns whether it is data, and the index of its first bad sample if that is known."""
    arrays = {call.plan.input_names[i]: call.old[i] for i in call.plan.batch}
    array = arrays.get(name)
    if array is None or not _may_be_batch(array, name):
        return False, None
    rivals = (x for own, x in arrays.items() if x.ndim > array.ndim and _may_be_batch(x, own))
    has_batch_axis = call.plan.has_one_batch and all(array.shape[0] in x.shape[:1] for x in rivals)
    if not has_batch_axis or sums.is_deleted(array) or not sums.is_local(array):
        return is_data(array, name), None
    values = np.asarray(array)
    # A NaN is likelier to be the cause than an infinity, which may be a mask's.
    is_bad = np.isnan(values) if np.isnan(values).any() else ~np.isfinite(values)
    return is_data(array, name), int(np.nonzero(is_bad)[0][0]) if is_bad.any() else None

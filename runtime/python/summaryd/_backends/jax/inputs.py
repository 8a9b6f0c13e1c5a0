"""What is known of an argument that was not finite when a step took it."""

from __future__ import annotations

import re

import numpy as np

from summaryd._backends.jax import sums
from summaryd._backends.jax.calls import Call

_OF_A_MODEL = re.compile(r"param|variables|model|teacher|frozen|kernel|state")


def describe(call: Call, name: str) -> tuple[bool, int | None]:
    """Returns whether it is data, and the index of its first bad sample if that is known.

    An array of JAX may have been computed by the job, so only one of NumPy is surely data.
    """
    arrays = {call.plan.input_names[i]: call.given[i] for i in call.plan.batch}
    given = arrays.get(name)
    if given is None or not given.ndim or _OF_A_MODEL.search(name.partition("/")[0]):
        return False, None
    array, is_data = call.old[call.plan.input_names.index(name)], isinstance(given, np.ndarray)
    rivals = (x for x in arrays.values() if x.ndim > array.ndim)
    has_batch_axis = call.plan.has_one_batch and all(array.shape[0] in x.shape[:1] for x in rivals)
    if not has_batch_axis or sums.is_deleted(array) or not sums.is_local(array):
        return is_data, None
    values = np.asarray(array)
    # A NaN is likelier to be the cause than an infinity, which may be a mask's.
    is_bad = np.isnan(values) if np.isnan(values).any() else ~np.isfinite(values)
    return is_data, int(np.nonzero(is_bad)[0][0]) if is_bad.any() else None

"""Finds the number of a step among its arguments, for a run that is resumed or counts from 1."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from summaryd._backends.jax import sums
from summaryd._backends.jax.calls import Call
from summaryd._backends.jax.plans import OF_OPTIMIZER

_OF_A_STEP = ("step", "global_step", "train_step", "step_idx", "iteration", "itr", "it")


def count_in(call: Call) -> int:
    """Returns 0 if there is none."""
    for count in _candidates(call):
        if type(count) is int:
            return count
        is_readable = sums.is_array(count) and not sums.is_deleted(count) and sums.is_local(count)
        if is_readable and count.ndim <= 1 and getattr(count.dtype, "kind", "") in ("i", "u"):
            values = np.unique(count)  # Under pmap, each replica has the count.
            if len(values) == 1:
                return int(values[0])
    return 0


def _candidates(call: Call) -> Iterator[Any]:
    """The likeliest first. A script that places its own watch can set `next_step` instead."""
    if not call.function.is_found:
        steps: Iterator[Any] = (getattr(state, "step", None) for state in call.arguments)
        yield from (step for step in steps if sums.is_array(step) and not step.ndim)
        return
    leaves = dict(zip(call.input_names(), call.old, strict=True))
    yield from (leaves[name] for name in _OF_A_STEP if name in leaves)
    for field in ("step", "count"):
        for name, leaf in leaves.items():
            if name.endswith(f"/{field}"):
                # The state of an environment or a sampler may have such a field too.
                siblings = tuple(name.removesuffix(field) + x for x in ("params", "opt", "mu/"))
                if OF_OPTIMIZER.search(name) or any(x.startswith(siblings) for x in leaves):
                    yield leaf

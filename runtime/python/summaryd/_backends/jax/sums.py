"""Checks arrays inside a compiled step, which returns one number for each."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from summaryd import _native
from summaryd._backends.jax import tap
from summaryd._watch.checks import STATE, Check, Phase, Site, Subject
from summaryd._watch.step import Step

_IN_ORDER = (Subject.OUTPUT, Subject.LOSS, Subject.FLOW, Subject.GRADIENT, *STATE)
_count = jax.jit(tap.stats_of)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, (jax.Array, np.ndarray, np.generic))


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_float(leaf: Any) -> bool:
    return is_array(leaf) and _is_inexact(leaf.dtype)


def is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()


def is_local(array: Any) -> bool:
    return bool(getattr(array, "is_fully_addressable", True) or array.is_fully_replicated)


def sums_of(arrays: Sequence[Any]) -> Any:
    """The sum of squares of each array, and the value of each scalar."""

    def reduce(x: Any) -> Any:
        x = (jnp.abs(x) if jnp.iscomplexobj(x) else x).astype(jnp.float32)
        return jnp.sum(x * x) if x.ndim else x

    return jnp.stack([reduce(x) for x in arrays]) if arrays else jnp.zeros(0)


def with_sums(result: Any) -> tuple[Any, Any]:
    """The barrier keeps XLA from fusing the step's own ops in another way."""
    leaves, structure = jax.tree.flatten(result)
    leaves = jax.lax.optimization_barrier(leaves)
    return structure.unflatten(leaves), sums_of([x for x in leaves if is_float(x)])


compiled_sums_of = jax.jit(sums_of)


def add_exact(step: Step, site: Site, phase: Phase, array: Any, order: int = 0) -> Check:
    """Counts on the array's own devices."""
    counts, rest = jax.device_get(_count(array))
    check = Check(site, phase, array.dtype.name, array.shape, site.number)
    check.order = order or _native.next_order()
    step.add(check, tap.to_stats(counts, rest, array.size * (1 + jnp.iscomplexobj(array))))
    return check


def add_bad(step: Step, entries: Iterable[tuple[Site, Phase, Any]], order: int) -> list[Check]:
    """For arrays that the step was given."""
    floats = [entry for entry in entries if is_float(entry[2])]
    sums = np.asarray(compiled_sums_of([entry[2] for entry in floats]))
    return [add_exact(step, *floats[i], order) for i in np.flatnonzero(~np.isfinite(sums))]


class Sums:
    """Puts the results of `sums_of` into a step. A root mean square stands for a magnitude."""

    def __init__(self, places: Sequence[tuple[Site, Phase]], arrays: Sequence[Any]) -> None:
        self._places = places
        self._sites = [site.number for site, _ in places]
        self._sizes = [x.size for x in arrays]
        self._divisors = np.maximum(self._sizes, 1)
        self._is_scalar = np.array([not x.ndim for x in arrays], bool)
        self._rest = [-math.inf] * len(places) + [0.0] * len(places)

    def add(self, step: Step, sums: Any, arrays: Sequence[Any]) -> list[int]:
        """Returns the indexes of the bad arrays."""
        sizes = np.abs(sums)
        magnitudes = np.where(self._is_scalar, sizes, np.sqrt(sizes / self._divisors))
        suspects = np.flatnonzero(~np.isfinite(magnitudes)).tolist()  # A sum may overflow.
        magnitudes[suspects] = -math.inf
        step.trace.note_min_max(self._sites, self._sizes, magnitudes.tolist() + self._rest)
        first = _native.next_order(len(_IN_ORDER))  # Leaves of one kind share an order.
        bad = []
        for index in suspects:
            site, phase = self._places[index]
            order = first + _IN_ORDER.index(site.subject)
            bad += [index] * (add_exact(step, site, phase, arrays[index], order) in step.bad)
        return bad

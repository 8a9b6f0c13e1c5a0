"""The latest calls of the script's other jitted functions, which may have made a step's inputs."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

_MAX_CALLS = 16
_MAX_LEAVES = 2000


class Earlier(NamedTuple):
    """A call. The arrays that it donated are deleted."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: int  # The index among its result's leaves of the array that was asked for.


class _Entry(NamedTuple):
    function: weakref.ref[Any]
    structure: Any
    leaves: list[Any]  # Of the arguments. Some are weak references.
    size: int  # Of the arrays that it keeps alive.
    outputs: list[Any]  # A weak reference to each leaf of the result that is an array, or None.


class Tape:
    def __init__(self, cap: float) -> None:
        """It keeps `cap` bytes of arrays alive, the newest first, and nothing else of the job's."""
        self._cap = cap
        self._entries: collections.deque[_Entry] = collections.deque(maxlen=_MAX_CALLS)

    def recorder(self, function: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """For before the call, which may change its arguments. It then takes the result."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        if not self._cap or len(leaves) > _MAX_LEAVES:
            return None
        size = sum([x.nbytes for x in leaves if isinstance(x, np.ndarray)])
        if size > self._cap:
            return None
        on_devices = sum([x.nbytes for x in leaves if isinstance(x, jax.Array)])
        holds_all = size + on_devices <= self._cap
        size += on_devices * holds_all
        kept = [_keep(x, holds_all) for x in leaves]

        def record(result: Any) -> None:
            outputs = [
                weakref.ref(x) if isinstance(x, jax.Array) else None
                for x in jax.tree.leaves(result)
            ]
            self._entries.append(_Entry(weakref.ref(function), structure, kept, size, outputs))
            while sum([entry.size for entry in self._entries.copy()]) > self._cap:
                self._entries.popleft()

        return record

    def maker_of(self, array: Any) -> Earlier | None:
        """None if no recent call returned this very array, or if its arguments are gone."""
        for entry in self._entries.copy():
            for index, output in enumerate(entry.outputs):
                if output and output() is array:
                    function = entry.function()
                    leaves = [x() if type(x) is weakref.ref else x for x in entry.leaves]
                    if function is None or any(x is None for x in leaves):
                        return None
                    args, kwargs = entry.structure.unflatten(leaves)
                    return Earlier(function, args, kwargs, index)
        return None


def _keep(leaf: Any, holds_arrays: bool) -> Any:
    if isinstance(leaf, np.ndarray):
        return np.array(leaf)  # The job may fill its buffer with the next batch.
    if holds_arrays and isinstance(leaf, jax.Array):
        return leaf
    return weakref.ref(leaf) if type(leaf).__weakrefoffset__ else leaf

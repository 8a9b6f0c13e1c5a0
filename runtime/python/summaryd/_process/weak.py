"""Holds the job's objects weakly, without losing a Ctrl-C when one of them dies.

Python drops an exception that is raised in a weak reference's callback. Freeing a model takes long
enough for a signal to arrive, and its handler would run in the first callback that is in Python.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

from summaryd import _native

_Value = TypeVar("_Value")


class WeakMap(MutableMapping[Any, _Value]):
    """Like `weakref.WeakKeyDictionary`, but by identity. Any thread may use it."""

    def __init__(self) -> None:
        self._items: dict[int, tuple[weakref.ref[Any], _Value]] = {}

    def __getitem__(self, key: Any) -> _Value:
        return self._items[id(key)][1]

    def __setitem__(self, key: Any, value: _Value) -> None:
        forget = functools.partial(self._items.pop, id(key))
        self._items[id(key)] = weakref.ref(key, forget), value

    def __delitem__(self, key: Any) -> None:
        del self._items[id(key)]

    def __contains__(self, key: Any) -> bool:
        return id(key) in self._items

    def __iter__(self) -> Iterator[Any]:
        keys = [reference() for reference, _ in self._items.copy().values()]
        return (key for key in keys if key is not None)

    def __len__(self) -> int:
        return len(self._items)


def callback(function: Callable[[Any], object]) -> Callable[[Any], object]:
    """For a weak reference. What a waiting signal's handler raises reaches the job afterwards."""
    return functools.partial(_native.call_past_signals, function)

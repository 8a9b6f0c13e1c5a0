"""Runs a step again, and then restores what the model's Python code has changed.

A Keras model cannot be copied without running its constructors, so a replay uses the model itself.
"""

from __future__ import annotations

import collections
import contextlib
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from summaryd._process import frames
from summaryd._watch import nested
from summaryd._watch.backend import Finder, NotSeen, Question
from summaryd._watch.checks import SMALL
from summaryd._watch.origins import Origin

_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, tuple)
_MAX_ITEMS = 1000  # Of one container, in which to look for more that may change.
_MAX_OBJECTS = 100_000


class Replay(Finder):
    def find(self, step: Any, question: Question) -> Origin | None:
        if step.again is None:
            raise NotSeen("the step did not reach its end, so its batch is gone")
        return step.again(step, question)  # type: ignore[no-any-return]


@contextlib.contextmanager
def restoring(
    owners: Iterable[Any], wanted: Any = (), modules: tuple[type, ...] = ()
) -> Iterator[list[Any]]:
    """Undoes what the block does to the owners' attributes, and to the containers in those.

    Yields the instances of `wanted` that the owners hold, which the caller must restore. Of other
    libraries' objects it enters only Keras's own and `modules`: a queue or a logger is left alone.
    """
    entered = (keras.Layer, keras.Metric, keras.Loss, types.SimpleNamespace, *modules)
    found = []
    seen: dict[int, Any] = {}
    waiting = collections.deque([*owners])
    with contextlib.ExitStack() as undo:
        while waiting and len(seen) < _MAX_OBJECTS:
            value = waiting.popleft()
            kind = type(value)
            if id(value) in seen or kind in (int, float, str, bool, type(None)):
                continue
            seen[id(value)] = value
            base = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
            if issubclass(kind, wanted):
                found.append(value)
            elif (restore := _saved_numbers(value)) is not None:
                undo.callback(restore)
            elif base or issubclass(kind, entered) or _is_users(kind):
                fields = nested.fields_of(value)
                undo.callback(_restore_fields, value, fields)
                waiting += fields.values()
                if base:
                    items = _items_of(value, base)
                    undo.callback(_restore_items, value, base, items)
                    waiting += items[: 2 * _MAX_ITEMS]
        yield found


def _is_users(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return not issubclass(kind, type)
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return path is not None and not frames.is_library(path) and not issubclass(kind, type)


def _saved_numbers(value: Any) -> Callable[[], object] | None:
    """For a random generator or a small array, returns a function that restores it."""
    kind = type(value)
    if kind is np.ndarray and value.flags.writeable and value.size <= SMALL:
        copy = value.copy()
        return lambda: np.copyto(value, copy)
    if kind is np.random.Generator:
        state = value.bit_generator.state
        return lambda: setattr(value.bit_generator, "state", state)
    if kind is np.random.RandomState:
        state = value.get_state(legacy=False)
        return lambda: value.set_state(state)
    if kind is random.Random:
        state = value.getstate()
        return lambda: value.setstate(state)
    return None


def _items_of(container: Any, base: Any) -> list[Any]:
    """Of a dict, the keys and the values in turn."""
    if issubclass(base, dict):
        return [x for pair in list(base.items(container)) for x in pair]
    return list(base.__iter__(container))


def _restore_items(container: Any, base: Any, items: list[Any]) -> None:
    if list(map(id, _items_of(container, base))) == list(map(id, items)):
        return
    base.clear(container)
    if issubclass(base, dict):
        nested.set_items(container, base, dict(zip(items[::2], items[1::2], strict=True)))
    else:
        (base.update if base is set else base.extend)(container, items)


def _restore_fields(value: Any, fields: dict[str, Any]) -> None:
    now = nested.fields_of(value)
    for name in now.keys() - fields.keys():
        object.__delattr__(value, name)
    nested.set_fields(value, {k: x for k, x in fields.items() if now.get(k, now) is not x})

"""Copies what a replay runs on, so that whatever the job's code changes there is a copy.

`copy.deepcopy` would run the job's own methods, fail at the first lock, and copy a whole data set
that a model can reach. This copies the nearest objects first, up to a limit, and shares the rest.
"""

from __future__ import annotations

import array
import collections
import copy
import functools
import itertools
import random
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from summaryd._watch import nested

_MAX_ITEMS = 2_000_000
_MAX_ARRAY_BYTES = 256 << 20
_MAX_NESTING = 100  # Of what cannot be filled in later, such as tuples.
_ATOMS = (type(None), bool, int, float, complex, str, bytes, type, types.ModuleType)
_COUNTERS = (itertools.count, type(iter([0])), type(iter((0,))), type(iter(range(0))))
_LIBRARY_STATE = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
# The job may hold a lock while it updates, and take that lock in `forward` too.
_NEW_LOCKS: dict[type, Callable[[], object]] = {
    type(threading.Lock()): threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.Condition: threading.Condition,
}
# The objects of these packages stand for something outside, which a copy would wait for in vain.
_SHARED = (
    *("asyncio", "concurrent", "logging", "multiprocessing", "queue", "summaryd", "threading"),
    *("weakref", "_weakrefset"),
)


class Copier:
    """Each object is copied once, so the copies refer to each other as the originals do."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # By id: the original, and its copy.
        self._unfilled: collections.deque[Callable[[], object]] = collections.deque()
        self._items_left, self._bytes_left = _MAX_ITEMS, _MAX_ARRAY_BYTES

    def copy_special(self, value: Any) -> Any:
        """A backend returns what stands in for a tensor and the like, and None for the rest."""

    def is_essential(self, value: Any) -> bool:
        """Whether it is copied even past the limit."""
        return False

    def copy(self, value: Any) -> Any:
        result = self._of(value)
        while self._unfilled:
            self._unfilled.popleft()()
        return result

    def copy_if_known(self, value: Any) -> Any:
        """Its copy if it has one, and else the value itself."""
        return self._copies.get(id(value), (value, value))[1]

    def _of(self, value: Any, nesting: int = 0) -> Any:
        if issubclass(type(value), _ATOMS) or nesting > _MAX_NESTING:
            return value
        if id(value) not in self._copies:
            made = self.copy_special(value)
            made = self._make(value, nesting + 1) if made is None else made
            self._copies[id(value)] = value, made
            self._copies.setdefault(id(made), (made, made))
        return self._copies[id(value)][1]

    def _takes(self, items: int) -> bool:
        is_within_limit = items < self._items_left
        self._items_left -= (items + 1) * is_within_limit
        return is_within_limit

    def _make(self, value: Any, nesting: int) -> Any:
        """Returns the value itself if it is shared."""
        kind, of = type(value), functools.partial(self._of, nesting=nesting)
        if kind is types.MethodType:
            return types.MethodType(of(value.__func__), of(value.__self__))
        if kind is types.BuiltinMethodType:  # Such as a list's append.
            owner = of(value.__self__)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if kind is functools.partial:
            made = functools.partial(of(value.func), *of(value.args))
            self._unfilled.append(lambda: made.keywords.update(self._mapped(value.keywords)))
            vars(made).update(vars(value))
            return made
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.CellType:
            return self._cell(value)
        if kind is weakref.ref and (target := value()) is not None:
            return value if of(target) is target else weakref.ref(of(target))
        if kind in _NEW_LOCKS:
            return _NEW_LOCKS[kind]()
        if kind is np.ndarray:
            return self._array(value)
        if kind in (set, bytearray, array.array, *_COUNTERS):
            return copy.copy(value)
        if issubclass(kind, _LIBRARY_STATE) and kind is not random.SystemRandom:
            return copy.deepcopy(value)
        if kind is collections.deque and self._takes(len(value)):
            queue: collections.deque[Any] = collections.deque(maxlen=value.maxlen)
            self._unfilled.append(lambda: queue.extend(map(self._of, tuple(value))))
            return queue
        return self._object(value, nesting)

    def _object(self, value: Any, nesting: int) -> Any:
        base = nested.base_of(type(value))
        if base is None or str(type(value).__module__).partition(".")[0] in _SHARED:
            return value
        size = base.__len__(value) if issubclass(base, (dict, list, tuple)) else 0
        fields = nested.fields_of(value)
        is_sentinel = base is object and not fields  # The job may compare it by identity.
        if not self.is_essential(value) and (is_sentinel or not self._takes(size + len(fields))):
            return value
        items = nested.items_of(value, base)
        if base is tuple:
            made = nested.new_like(value, base, {k: self._of(x, nesting) for k, x in items.items()})
        else:
            made = nested.new_like(value, base, {})
            self._unfilled.append(lambda: nested.set_items(made, base, self._mapped(items)))
        self._unfilled.append(lambda: nested.set_fields(made, self._mapped(fields)))
        return made

    def _mapped(self, items: dict[Any, Any]) -> dict[Any, Any]:
        """A key is copied if it is found by its identity, as a module or a tensor is."""
        return {
            self._of(key) if self._is_known_by_identity(key) else key: self._of(item)
            for key, item in items.items()
        }

    def _is_known_by_identity(self, key: Any) -> bool:
        hash_of: Any = type(key).__hash__
        return hash_of is object.__hash__ or self.is_essential(key)

    def _function(self, function: types.FunctionType) -> Any:
        """What its closure holds is copied. Its globals are shared."""
        is_ours = function.__globals__.get("__name__", "").startswith("summaryd.")
        if not function.__closure__ or is_ours or not self._takes(len(function.__closure__)):
            return function
        cells = tuple(map(self._of, function.__closure__))
        made = types.FunctionType(function.__code__, function.__globals__, None, None, cells)
        made.__defaults__, made.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        vars(made).update(vars(function))
        return made

    def _cell(self, cell: types.CellType) -> types.CellType:
        made = types.CellType()
        if cell != made:  # Two empty cells are equal.
            contents = cell.cell_contents
            self._unfilled.append(lambda: setattr(made, "cell_contents", self._of(contents)))
        return made

    def _array(self, values: Any) -> Any:
        if values.nbytes <= self._bytes_left:
            self._bytes_left -= values.nbytes
            return values.copy("K")
        view = values.view()
        view.flags.writeable = False
        return view

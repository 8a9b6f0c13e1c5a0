"""Copies what a replay runs on, so that whatever the job's code changes there is a copy.

`copy.deepcopy` would run the job's own methods, fail at the first lock, and copy a whole data set
that a model can reach. This copies the nearest objects first, up to a limit, and shares the rest.
"""

from __future__ import annotations

import array
import collections
import copy
import functools
import io
import itertools
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from summaryd._process import frames
from summaryd._watch import nested
from summaryd._watch.backend import NotSeen

_MAX_ITEMS = 2_000_000
_MAX_LENGTH = 4096  # The copy of a longer container, such as a replay buffer, shares its items.
_MAX_ARRAY_BYTES = 256 << 20
_MAX_NESTING = 100  # Of what cannot be filled in later, such as tuples.
_ATOMS = (type(None), bool, int, float, complex, str, bytes, type, types.ModuleType)
_COUNTERS = (itertools.count, type(iter([0])), type(iter((0,))), type(iter(range(0))))
_LIBRARY_STATE = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_LOCK: Any = type(threading.Lock())
# The job may hold a lock while it updates, and take that lock in `forward` too.
_NEW_LOCKS: dict[type, Callable[[], object]] = {
    _LOCK: threading.Lock,
    type(threading.RLock()): threading.RLock,
    threading.Condition: threading.Condition,
}
# The objects of these packages stand for something outside, so a copy would be of no use.
_SHARED = ("logging", "summaryd", "threading", "weakref", "_weakrefset")
# A use of these would take something from the job, give it something twice, or wait for ever.
_CHANNELS = ("asyncio", "concurrent", "multiprocessing", "queue", "_queue")


class _Unusable:
    """Stands in for a queue, a generator or the like. A use of it ends the replay."""

    def __init__(self, kind: type) -> None:
        self.__kind = kind

    def __getattr__(self, name: str) -> _Unusable:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotSeen(f"the step uses a {self.__kind.__name__}, which cannot be copied")

    __iter__ = __next__ = __enter__ = __exit__ = __call__


class Copier:
    """Each object is copied once, so the copies refer to each other as the originals do."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # By id: the original, and its copy.
        self._unfilled: collections.deque[Callable[[], object]] = collections.deque()
        self._classes: set[type] = set()  # Those whose global locks have been tried.
        self._globals: dict[int, dict[str, Any]] = {}  # By the id of the original.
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
            items = tuple(value)
            copied = map(self._of, items) if len(items) <= _MAX_LENGTH else items
            self._unfilled.append(lambda: queue.extend(copied))
            return queue
        package = str(kind.__module__).partition(".")[0]
        if package in _CHANNELS:
            return _Unusable(kind)
        made = value if package in _SHARED else self._object(value, nesting)
        is_spent_by_use = issubclass(kind, Iterator) and not issubclass(kind, io.IOBase)
        return _Unusable(kind) if made is value and is_spent_by_use else made

    def _object(self, value: Any, nesting: int) -> Any:
        base = nested.base_of(type(value))
        if base is None:
            return value
        size = base.__len__(value) if issubclass(base, (dict, list, tuple)) else 0
        fields = nested.fields_of(value)
        if self.is_essential(value):
            self._refuse_held_locks(type(value))
        is_sentinel = base is object and not fields  # The job may compare it by identity.
        if not self.is_essential(value) and (is_sentinel or not self._takes(size + len(fields))):
            return value
        items = nested.items_of(value, base)
        if base is tuple:
            made = nested.new_like(value, base, {k: self._of(x, nesting) for k, x in items.items()})
        else:
            made = nested.new_like(value, base, {})
            mapped = self._mapped if size <= _MAX_LENGTH else dict
            self._unfilled.append(lambda: nested.set_items(made, base, mapped(items)))
        self._unfilled.append(lambda: nested.set_fields(made, self._mapped(fields)))
        return made

    def _refuse_held_locks(self, kind: type) -> None:
        """A lock of the class or of its file is shared. If this thread holds it, it stays held."""
        if kind not in self._classes:
            self._classes.add(kind)
            outer = getattr(sys.modules.get(kind.__module__), "__dict__", {})
            for name, lock in (*vars(kind).items(), *outer.copy().items()):
                if type(lock) is _LOCK:
                    if not lock.acquire(timeout=1):
                        raise NotSeen(f"the job holds the global lock {name}")
                    lock.release()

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
        """What its closure and its defaults hold is copied, and so are a user's globals."""
        is_ours = function.__globals__.get("__name__", "").startswith("summaryd.")
        closure, defaults = function.__closure__ or (), function.__defaults__ or ()
        by_name, code, outer = (
            function.__kwdefaults__ or {},
            function.__code__,
            function.__globals__,
        )
        names = [] if frames.is_library(code.co_filename) else list(outer.keys() & _names_in(code))
        held = (*closure, *defaults, *by_name.values(), *map(outer.get, names))
        count = sum(not issubclass(type(x), _ATOMS) for x in held) + bool(names)
        if not count or is_ours or not self._takes(count):
            return function
        own = self._globals.setdefault(id(outer), outer.copy()) if names else outer
        self._unfilled.append(lambda: own.update({x: self._of(outer.get(x)) for x in names}))
        made = types.FunctionType(code, own, None, None, tuple(map(self._of, closure)))
        self._unfilled.append(lambda: setattr(made, "__defaults__", self._of(defaults)))
        self._unfilled.append(lambda: setattr(made, "__kwdefaults__", self._of(by_name)))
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


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)

"""The only code that changes an attribute of another library, and that undoes the change.

docs/architecture.md lists what is patched. Undoing a patch never removes another library's: if that
library has since put its own wrapper around ours, ours stays inside it and only passes calls on.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import CellType, ModuleType, WrapperDescriptorType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_ABSENT = object()
_UNSEEN = " (importlib._bootstrap)"
# Held from reading an attribute to replacing it. A fork waits for it, so no child inherits it held.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def unseen(function: F) -> F:
    """Keeps the function's frames from counting in the `stacklevel` of a warning or a log line.

    Python passes over the frames of its import system, which it knows by their file's name.
    """
    code = getattr(function, "__func__", function).__code__
    if not code.co_filename.endswith(_UNSEEN):
        renamed = code.replace(co_filename=code.co_filename + _UNSEEN)
        getattr(function, "__func__", function).__code__ = renamed
    return function


def _own_value(owner: Any, name: str) -> Any:
    return owner.cell_contents if type(owner) is CellType else vars(owner).get(name, _ABSENT)


def _set_own_value(owner: Any, name: str, value: Any) -> None:
    """Passes by any `__setattr__` of the owner's, with which Keras and Equinox track attributes."""
    if isinstance(owner, (type, ModuleType, CellType)):
        is_in_c = isinstance(type(owner).__setattr__, WrapperDescriptorType)
        base: Any = type if isinstance(owner, type) and not is_in_c else type(owner)
        if value is _ABSENT:
            base.__delattr__(owner, name)
        else:
            base.__setattr__(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value


class _Layer:
    """What a patch has covered. The patch's function holds this, so it dies with the owner."""

    def __init__(self, function: Any, covered: Any) -> None:
        self.function_id, self.covered, self.is_on = id(function), covered, True


def _layer_of(value: Any) -> _Layer | None:
    layer: _Layer | None = getattr(value, "__dict__", {}).get("_summaryd_layer")
    # functools.wraps copies the attribute to another library's wrapper.
    return layer if layer is not None and layer.function_id == id(value) else None


class Patch:
    """Puts a function in place of an attribute of a class, a module, an object or a closure's cell.

    It does not keep the owner alive. Leaving a `with` block undoes it.
    """

    def __init__(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        layer = vars(function)["_summaryd_layer"] = _Layer(function, _own_value(owner, name))
        self._owner = (lambda: owner) if type(owner) is CellType else weakref.ref(owner)
        self._name, self._layer = name, weakref.ref(layer)
        self.is_on = True
        _set_own_value(owner, name, function)

    def undo(self) -> None:
        self.is_on = False
        owner, layer = self._owner(), self._layer()
        if owner is None or layer is None:
            return
        layer.is_on = False
        with _lock:
            while (top := _layer_of(_own_value(owner, self._name))) is not None and not top.is_on:
                _set_own_value(owner, self._name, top.covered)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.undo()


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> Patch:
    """Sends each call to `around`, which takes the original function and then the arguments.

    `around` is a plain function or method. It runs the job's code, so it is not guarded itself, and
    does its own work through guarded methods.
    """
    patch: Patch | None = None  # Another thread may call the wrapper before this is set.
    unseen(around)

    @unseen
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if patch is None or not patch.is_on:
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    with _lock:
        original = getattr(owner, name)
        patch = Patch(owner, name, functools.wraps(original)(wrapper))
    return patch


def replace(module: ModuleType, name: str, value: Any) -> None:
    """Puts a class or an object of ours in a library's module, for the life of the process."""
    setattr(module, name, value)


class Shared:
    """Patches that stay in place for as long as any `with` block of this object is open.

    However many watches need them, a call passes through one wrapper.
    """

    def __init__(self, make: Callable[[], Iterable[AbstractContextManager[Any]]]) -> None:
        self._make, self._users = make, 0
        self._undo, self._lock = contextlib.ExitStack(), threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                with contextlib.ExitStack() as made:
                    for patch in self._make():
                        made.enter_context(patch)
                    self._undo = made.pop_all()
            self._users += 1

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

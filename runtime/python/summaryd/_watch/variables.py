"""Reads the variables of the calling functions, to learn what the job calls its objects."""

from __future__ import annotations

import collections
import dis
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from summaryd._process import frames
from summaryd._watch import loops, nested

_OPTIMIZED = 1  # As in `inspect.CO_OPTIMIZED`.
_UNSHARED = 3  # The references of the frame, of a variable, and of `getrefcount`'s argument.
_MAX_ITEMS = 256  # A longer container is not searched.
_COUNTER = re.compile(
    r"\.?_?((global|train|cur|curr|current)_)?(step|it|itr|iter|iteration|epoch)(_num|_idx|_count)?"
)
_HOLDERS = ("self", "state")  # A counter may be a field of these.


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A function's local variables, or a module's global ones. Empty if to read them is harmful.

    Before Python 3.13, `f_locals` writes them into the very dict that `locals()` returns. If only
    the frame has that dict, it is emptied, or it would keep alive what the function drops later.
    """
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & _OPTIMIZED:
        return dict(frame.f_locals)
    if _asks_for_its_variables(code):
        return {}
    variables = frame.f_locals
    copy = dict(variables)
    if sys.getrefcount(variables) == _UNSHARED and frame.f_trace is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return copy


def _asks_for_its_variables(code: CodeType) -> bool:
    """`vars()` does, but the far more common `vars(args)` does not."""
    if not {"locals", "f_locals", "getargvalues"}.isdisjoint(code.co_names):
        return True
    return "vars" in code.co_names and any(
        load.argval == "vars" and "CALL" in following.opname
        for load, following in itertools.pairwise(dis.get_instructions(code))
    )


def _users_frames() -> list[FrameType]:
    return [frame for frame in callers() if not frames.is_library(frame.f_code.co_filename)]


def _of_the_user() -> Iterator[dict[str, Any]]:
    """The variables of each calling function that is no library's, outermost first."""
    return (frame.f_globals | variables_of(frame) for frame in reversed(_users_frames()))


def step_counters() -> set[tuple[str, int]]:
    """The user's variables that are named like a count of steps, with their values."""
    return {
        (key, number)
        for held in _of_the_user()
        for name, value in held.items()
        for key, number in ((name, value), *(_parts_of(value) if name in _HOLDERS else ()))
        if _is_counter(key, number)
    }


def loop_counters() -> set[int]:
    """The values of the step counters that the running loops advance. Epochs are left out."""
    found = set()
    for frame in _users_frames():
        held = frame.f_globals | variables_of(frame)
        for counter in loops.counters_at(frame.f_code.co_filename, frame.f_lineno or 0):
            name, *fields = counter.split(".")
            number: Any = held.get(name)
            for name in fields:
                number = dict(_parts_of(number)).get(f".{name}")
            if _is_counter(name, number) and "epoch" not in name:
                found.add(number)
    return found


def _is_counter(name: str, value: Any) -> bool:
    return type(value) is int and value < 2**63 and bool(_COUNTER.fullmatch(name))


def names_of(values: Iterable[Any]) -> dict[int, str]:
    """By id, the name of each value that the user's code has in a variable, or in what one holds.

    The outermost function and its earliest variable win, since `p` in a loop says little.
    """
    wanted = {id(value) for value in values}
    names: dict[int, str] = {}

    def search(name: str, value: Any, depth: int) -> None:
        if id(value) in wanted:
            names.setdefault(id(value), name)
        elif depth and len(names) < len(wanted):
            for key, item in _parts_of(value):
                search(name + key, item, depth - 1)

    for held in _of_the_user():
        for name, value in held.items():
            if not name.startswith("__"):
                search(name, value, 2)
    return {key: name.removeprefix("self.") for key, name in names.items()}


def _parts_of(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind in (list, tuple) and len(value) <= _MAX_ITEMS:
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    is_own_object = not frames.is_library(
        getattr(sys.modules.get(kind.__module__), "__file__", None) or frames.OURS
    )
    is_dict = kind in (dict, collections.OrderedDict)
    fields = value if is_dict else nested.fields_of(value) if is_own_object else {}
    items = fields.copy().items() if len(fields) <= _MAX_ITEMS else ()
    return [(f".{key}", item) for key, item in items if type(key) is str]

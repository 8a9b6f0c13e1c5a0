"""Finds and replaces what nested values hold. The walk is in nested.cc, which states its bounds.

This file reads and copies the job's own classes for it, and runs none of their code.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import gc
import itertools
import struct
import types
from collections.abc import Mapping
from typing import Any

from summaryd import _native

_RECORD, _MAPPING, _OBJECT = range(3)  # As in nested.cc.
_MAX_OF_DEQUE = 4096
_IS_HEAP_TYPE = 1 << 9
_POINTER_BYTES = struct.calcsize("P")
# The built-in classes whose subclasses can be copied. A subclass comes before its base.
_BASES = (
    *(collections.OrderedDict, collections.defaultdict, dict, list, tuple),
    *(types.SimpleNamespace, object),
)


def _slots_of(kind: type) -> dict[str, Any]:
    """The descriptors of the slots that Python classes have declared."""
    return {
        name: slot
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    }


def _dict_of(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def fields_of(value: Any) -> dict[str, Any]:
    fields = dict(_dict_of(value))
    for name, slot in _slots_of(type(value)).items():
        with contextlib.suppress(AttributeError):  # The slot is empty.
            fields[name] = slot.__get__(value)
    return fields


def set_fields(value: Any, fields: Mapping[str, Any]) -> None:
    slots, own = _slots_of(type(value)), _dict_of(value)
    for name, field in fields.items():
        if name in slots:
            slots[name].__set__(value, field)
        else:
            own[name] = field


def base_of(kind: type) -> Any:
    """The built-in class that holds all of an instance's state apart from its fields.

    Returns None if an extension holds some, or if dropping a copy would run the job's code.
    """
    base = next(base for base in _BASES if issubclass(kind, base))
    if kind is base:
        return None if base is object else base
    if (
        not kind.__flags__ & _IS_HEAP_TYPE
        or hasattr(kind, "__del__")
        or issubclass(kind, enum.Enum)
    ):
        return None
    # A dict and a list of weak references may each take a pointer too.
    pointers = len(_slots_of(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    pointers += base is tuple
    is_plain = kind.__basicsize__ <= base.__basicsize__ + pointers * _POINTER_BYTES
    return base if is_plain else None


def items_of(container: Any, base: Any) -> dict[Any, Any]:
    """What a tuple, list or dict holds, by index or key. Any other base has no items."""
    if issubclass(base, dict):
        return dict(base.items(container))
    return dict(enumerate(base.__iter__(container))) if base in (list, tuple) else {}


def new_like(value: Any, base: Any, items: dict[Any, Any]) -> Any:
    """An instance of the same class, with those items and no fields yet."""
    if base is tuple:
        is_struct = hasattr(type(value), "n_sequence_fields")  # Such as the result of max(dim).
        return (
            type(value)(items.values()) if is_struct else base.__new__(type(value), items.values())
        )
    copy = base.__new__(type(value))
    if base is collections.defaultdict:
        factory = vars(base)["default_factory"]
        factory.__set__(copy, factory.__get__(value))
    set_items(copy, base, items)
    return copy


def set_items(container: Any, base: Any, items: dict[Any, Any]) -> None:
    """For an empty list or dict."""
    if base is list:
        list.extend(container, items.values())
    else:
        for key, item in items.items():
            base.__setitem__(container, key, item)


def _open(value: Any, enters_objects: bool) -> tuple[int, Any] | None:
    kind = type(value)
    if kind is types.SimpleNamespace or hasattr(kind, "__dataclass_fields__"):
        return _RECORD, fields_of(value)
    if kind is collections.deque:
        return _RECORD, list(itertools.islice(value, _MAX_OF_DEQUE))
    if kind is types.MappingProxyType:
        return _MAPPING, {"": gc.get_referents(value)[0]}
    if issubclass(kind, Mapping):
        return _MAPPING, fields_of(value)
    return (_OBJECT, fields_of(value)) if enters_objects and base_of(kind) else None


def _rebuild(container: Any, changes: dict[Any, Any]) -> Any:
    kind = type(container)
    if kind is collections.deque:
        return collections.deque(_rebuild(list(container), changes), container.maxlen)
    if kind is dict:
        return container | changes
    if kind is tuple or kind is list:
        return kind(map(changes.get, range(len(container)), container))
    base = tuple if issubclass(kind, tuple) else base_of(kind)
    if base is None:
        return container
    items, fields = items_of(container, base), fields_of(container)
    if items:  # Some dicts keep each item as an attribute too.
        replaced = {id(items[key]): item for key, item in changes.items()}
        items, changes = items | changes, {k: replaced.get(id(x), x) for k, x in fields.items()}
    copy = new_like(container, base, items)
    set_fields(copy, fields | changes)
    return copy


_walker = _native.Walker(_open, _rebuild)
# find(value, kind): the instances of `kind` in tuples, lists, mappings, namespaces and dataclasses.
# With `objects=True` it also looks inside instances of other classes.
find = _walker.find
# leaves(value, name, kind): the same with their paths, and with the first few numbers and strings.
# The kind `object` gives every leaf.
leaves = _walker.leaves
# replace(function, value, kind): a copy with `function` applied to what `find` would return. A
# container with nothing to replace stays itself.
replace = _walker.replace

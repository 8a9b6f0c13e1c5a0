"""What a tape holds: entries, and stand-ins for the tensors that each took. tape.cc makes entries.

An entry refers to the entries whose results it took, and keeps only tensors that no entry returned,
such as inputs and targets. It lives for as long as one of its results does, or an entry that took
one. So what the job has dropped leaves the tape too.
"""

from __future__ import annotations

import dataclasses
import enum
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from torch import Tensor, nn

from summaryd import _native
from summaryd._backends.torch import internals, tensors
from summaryd._watch import nested
from summaryd._watch.keeping import Kept

Entry: TypeAlias = _native.Entry
Result: TypeAlias = _native.Result
KEPT_KINDS = (Tensor, nn.Module, np.ndarray)
TOO_LARGE = "the step's first calls were too large to keep"


class Grade(enum.IntEnum):
    """What is known of a tensor's values. As in tape.cc."""

    FINITE = 0
    UNREAD = 1
    HAS_GRADIENT = 2
    BAD = 3


class Way(enum.IntEnum):
    """How a tensor's values may leave the tape, and later come back."""

    NUMPY = 1
    PYTHON = 2  # As a number or a list.
    HOOK = 3  # A hook may have kept an inner value of the call that returned the tensor.
    RANKS = 4


@dataclasses.dataclass(eq=False, slots=True)
class Whole:
    """More about an entry that is a whole call, as of a module, a Function or compiled code."""

    first_node: int  # The autograd nodes that it made have the numbers from this one on.
    end_node: float = float("inf")
    is_compiled: bool = False
    was_finite: bool = False  # Its output is known to have been.
    has_backward: bool = False  # A backward pass ran inside it.


class Given(NamedTuple):
    """Stands for a tensor that no entry returned, a NumPy array or a module."""

    kept: Kept
    version: int | None = None
    needs_gradient: bool = False
    has_history: bool = False  # Code that is not on the tape computed it from what is trained.
    is_data: bool = False  # It came from a loader, a file or NumPy.
    field: str | None = None  # Its name in a loader's batch.
    is_target: bool = False  # The entry writes to it, so its values are newer than the entry.
    original: weakref.ref[Tensor] | None = None  # It tells the name of the job's variable.


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class View(NamedTuple):
    """Stands for a part of another stand-in's memory."""

    base: Result | Given
    base_layout: Layout
    layout: Layout
    needs_gradient: bool
    original: weakref.ref[Tensor]


class Hidden(NamedTuple):
    """Stands for a tensor that a call made but did not return, such as one that a hook kept."""

    entry: Entry
    node: int  # Counted from the call's first.
    output: int
    shape: tuple[int, ...]
    original: weakref.ref[Tensor]


class Target(NamedTuple):
    """Stands for a tensor that the entry writes to."""

    place: Result | Given | View
    old: Given | None  # A copy from before the write.
    is_lost: bool  # The write has read values of which there is no copy.


STAND_INS = (Result, Given, View, Hidden, Target)


def results_in(output: Any) -> list[Tensor]:
    """The tensors that an entry gave."""
    found = [output] if type(output) is Tensor else nested.find(output, KEPT_KINDS, objects=True)
    return [x for x in found if isinstance(x, Tensor)]


def targets_in(args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that a function in place writes to."""
    written = kwargs.get("out")
    return tensors.tensors_in(next(iter(args or kwargs.values())) if written is None else written)


def version_of(tensor: Tensor) -> int:
    """As in tape.cc."""
    return (type(tensor) in tensors.PLAIN and internals.version_of(tensor)) or 0


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a plain view of, or else the tensor itself."""
    base = internals.base_of(tensor)
    if base is None or not (tensors.is_strided(tensor) and tensors.is_strided(base)):
        return tensor
    return base if base.dtype is tensor.dtype else tensor


def stand_ins_of(entry: Entry) -> list[Result | Given | Hidden]:
    found: list[Any] = []
    for one in nested.find(entry.arguments, STAND_INS, objects=True):
        place = one.place if type(one) is Target else one
        found.append(place.base if type(place) is View else place)
    return found


def parents_of(entry: Entry) -> list[Entry]:
    return [one.entry for one in stand_ins_of(entry) if not isinstance(one, Given)]


def place_of(entry: Entry) -> int:
    """The same number for all calls from one place in the program."""
    return hash(tuple((id(code), offset) for code, offset in entry.frames))


def needed_by(roots: Iterable[Entry]) -> list[Entry]:
    """With the roots themselves, in the order of their calls."""
    unvisited = list(roots)
    found: set[Entry] = set()
    while unvisited:
        if (entry := unvisited.pop()) not in found:
            found.add(entry)
            unvisited += parents_of(entry)
    return sorted(found, key=lambda entry: entry.order)

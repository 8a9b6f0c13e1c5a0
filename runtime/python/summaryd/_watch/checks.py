"""A check is one look at one tensor. A site is the place in the model where it is made."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

from summaryd import _native

NAN, POS_INF, NEG_INF = 1, 2, 4  # The bits of Stats.kinds.
# A buffer or a frozen weight with more elements than this is checked less often, and never copied.
SMALL = 1 << 16
# The keys of a batch may be new at every step, so inputs beyond this many share one site.
_MAX_INPUTS = 1000
_OTHER_INPUTS = "other inputs"


class Phase(enum.IntEnum):
    """As in records.proto."""

    INPUT = 1
    FORWARD = 2
    LOSS = 3
    BACKWARD = 4
    UPDATE = 5


class Subject(enum.IntEnum):
    """As in records.proto."""

    INPUT = 0
    INNER = 1
    OUTPUT = 2
    BUFFER = 3
    LOSS = 4
    FLOW = 5
    GRADIENT = 6
    WEIGHT = 7
    STATE = 8


STATE = (Subject.BUFFER, Subject.STATE, Subject.WEIGHT)  # What a step leaves behind.


class Replay(enum.IntEnum):
    """As in records.proto."""

    NONE = 0
    REPRODUCED = 1
    NOT_REPRODUCED = 2
    UNAVAILABLE = 3
    RECEIVED = 4


# The names of the code that runs outside every module.
OUTSIDE_NAMES = {
    Phase.INPUT: "data",
    Phase.LOSS: "loss",
    Phase.BACKWARD: "gradients",
    Phase.UPDATE: "optimizer",
}


class Site(NamedTuple):
    name: str
    subject: Subject
    number: int


class Sites:
    def __init__(self, watcher: _native.Watcher) -> None:
        self._watcher = watcher
        self._sites: dict[tuple[str, Subject], Site] = {}
        self._inputs = 0

    def get(self, name: str, subject: Subject) -> Site:
        site = self._sites.get((name, subject))
        if site is None:
            if subject is Subject.INPUT and name != _OTHER_INPUTS:
                self._inputs += 1
                if self._inputs > _MAX_INPUTS:
                    return self.get(_OTHER_INPUTS, subject)
            site = self._sites[name, subject] = Site(
                name, subject, self._watcher.add_site(name, subject)
            )
        return site


@dataclasses.dataclass(eq=False, slots=True)
class Check:
    """What is known of a checked tensor, apart from its values. C++ reads these fields by name.

    A check in traced code is the same object at every step.
    """

    site: Site
    phase: Phase
    dtype: str
    shape: Sequence[int | None]  # None for a size that traced code does not know.
    position: int  # How many checks came before it in the step, which is the same on every rank.
    order: int = 0  # From `_native.next_order`. In traced code it is 0, and the position counts.
    call_order: int = 0  # For a module's output, the order at which the module was called.
    given: Sequence[Check] = ()  # The checks of the module's inputs.
    given_kinds: int = 0  # The kinds of non-finite value that its op was given.
    uncounted: bool = False  # Only the kinds of its values are known, not their numbers.
    at_start: bool = False  # It was made when the watch began.
    masked: bool = False  # The tensor came from masked_fill.
    evaluating: bool = False
    exchanged: bool = False  # It is of a gradient that the ranks have averaged.
    is_last: bool = False  # It is of what the step leaves behind, wherever it was traced.
    is_late: bool = False  # It is of a loss that may have been handed over after the update.
    is_data: bool = False  # The value came in from a loader, a file or NumPy.
    sample: int | None = None  # The index in the batch of the first bad sample.

    # The rest is for a value whose origin is known. One that came in has no op and the phase INPUT,
    # and its line is the one that first read it.
    op: str = ""
    source: str = ""
    code: str = ""
    stack: Sequence[tuple[str, int, str]] = ()  # Paths, lines and functions, innermost last.
    facts: _native.Facts | None = None
    batch: int | None = None
    op_inputs: Sequence[Any] = ()
    blamed: bool = False  # Following the step's ops has shown that this is the cause.
    fatal: bool = False  # The job crashed on it.

"""Gets numbers out of traced code, XLA included: it leaves them in a variable, to be read later."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from summaryd import _later
from summaryd._tensorflow import graphs


class Turn(NamedTuple):
    """A training step that is being traced."""

    slots: int  # The most steps that run between two reads.
    slot: Any  # These two are tensors.
    step: Any
    time_of: Callable[[], Callable[[int], float]]  # From a slot to the time of this place in it.


_thread = threading.local()


def turn() -> Turn | None:
    return getattr(_thread, "turn", None)


@contextlib.contextmanager
def during(step: Turn) -> Iterator[None]:
    _thread.turn = step
    try:
        yield
    finally:
        _thread.turn = None


Merge = Callable[[Any, Any], Any]
Receive = Callable[[int, Any], None]


class _Box:
    """A row of float64 for each step since the last read. Its first number tells if it is new."""

    def __init__(
        self, row: Any, receive: Receive, merge: Merge | None, reads: Any, owner: object
    ) -> None:
        now = turn()
        slots = 1 if now is None else now.slots
        self._receive = receive
        self._stamps = [0.0] * slots
        self._rows = graphs.variable(np.zeros((slots, 1 + row.shape[0])), owner or self)
        old = self._rows[now.slot] if now and slots > 1 else tf.reshape(self._rows, [-1])
        stamp = old[0] + 1 if merge is None else reads.read_value()
        if merge is not None:
            row = tf.where(tf.equal(old[0], stamp), merge(old[1:], row), row)
        rows = [tf.concat([[stamp], row], 0)]
        if now and slots > 1:
            self._rows.scatter_nd_update([[now.slot]], rows)
        else:
            self._rows.assign(rows, read_value=False)

    def read(self) -> None:
        for slot, row in enumerate(self._rows.value().numpy()):
            if row[0] != self._stamps[slot]:
                self._stamps[slot] = row[0]
                self._receive(slot, row[1:])


class _Life:
    """Ends with a traced function."""


class Post:
    """Boxes that are read together."""

    def __init__(self, outlives: bool = False) -> None:
        """With `outlives`, a box is read once more after its function is gone."""
        self._outlives = outlives
        self._held: dict[_Box, weakref.ref[_Life]] = {}
        self._boxes: list[weakref.ref[_Box]] = []
        self._reads: Any = None  # A variable that counts them.

    def send(self, row: Any, receive: Receive, merge: Merge | None) -> None:
        """`merge` takes the old row and the new, for code that may run twice between two reads."""
        if merge is not None and self._reads is None:
            self._reads = graphs.variable(np.float64(1))
        self._boxes = [box for box in self._boxes if box() is not None]
        life = _Life() if self._outlives and turn() is None else None
        made = _Box(row, receive, merge, self._reads, life)
        self._boxes.append(weakref.ref(made))
        if life is not None:
            self._held[made] = weakref.ref(life)

    def read(self) -> None:
        if not self._boxes or not tf.executing_eagerly():
            return
        if self._reads is not None:
            self._reads.assign_add(1, read_value=False)
        for reference in self._boxes:
            if (box := reference()) is not None:
                box.read()
        self._held = {box: life for box, life in self._held.items() if life() is not None}


taps = Post(outlives=True)
# So that a tap which nothing reads is late, and not dead.
_later.collectors.append((os.getpid(), taps.read))


class Reader:
    """While there is one, the taps under XLA are being read."""

    count = 0

    def __init__(self) -> None:
        Reader.count += 1

    def read(self) -> None:
        taps.read()

    def close(self) -> None:
        taps.read()
        Reader.count -= 1

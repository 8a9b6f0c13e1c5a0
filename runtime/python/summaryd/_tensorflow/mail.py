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


class Box:
    """A row of float64 for each step since the last read."""

    def __init__(self, width: int, receive: Callable[[int, Any], None]) -> None:
        now = turn()
        self._slot = 0 if now is None else now.slot
        self._receive = receive
        self._slots = 1 if now is None else now.slots
        # A row starts with the number of reads that came before it, which tells when it is stale.
        self._rows = graphs.variable(np.full((self._slots, 1 + width), -1.0), self)

    def put(self, epoch: Any, row: Any, merge: Callable[[Any, Any], Any]) -> None:
        """`merge` takes the step's old row and the new, for code that runs more than once in it."""
        old = self._rows[self._slot] if self._slots > 1 else tf.reshape(self._rows, [-1])
        row = tf.concat([[epoch], tf.where(tf.equal(old[0], epoch), merge(old[1:], row), row)], 0)
        if self._slots > 1:
            self._rows.scatter_nd_update([[self._slot]], [row])
        else:
            self._rows.assign([row], read_value=False)

    def read(self, epoch: float) -> None:
        for slot, row in enumerate(self._rows.numpy()):
            if row[0] == epoch:
                self._receive(slot, row[1:])


class Post:
    """Boxes that are read together."""

    def __init__(self) -> None:
        self._boxes: list[weakref.ref[Box]] = []
        self._reads = 0.0
        self._epoch: Any = None

    def send(
        self, row: Any, merge: Callable[[Any, Any], Any], receive: Callable[[int, Any], None]
    ) -> None:
        if self._epoch is None:
            self._epoch = graphs.variable(np.float64(self._reads))
        box = Box(row.shape[0], receive)
        box.put(self._epoch.read_value(), row, merge)
        self._boxes.append(weakref.ref(box))

    def read(self) -> None:
        if not self._boxes or not tf.executing_eagerly():
            return
        epoch, self._reads = self._reads, self._reads + 1
        self._epoch.assign(self._reads, read_value=False)
        boxes = [box for reference in self._boxes if (box := reference()) is not None]
        if len(boxes) < len(self._boxes):
            self._boxes = [weakref.ref(box) for box in boxes]
        for box in boxes:
            box.read(epoch)


taps = Post()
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

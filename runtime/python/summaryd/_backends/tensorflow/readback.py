"""Gets numbers out of traced code, XLA included: the code stores them in a variable for Python."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from summaryd import _native
from summaryd._backends.tensorflow import graphs
from summaryd._writer import deferred


class TracedStep(NamedTuple):
    """A training step that is being traced."""

    slots: int  # The most steps that run between two reads.
    slot: Any  # A tensor: which of those steps this is.
    step: Any  # A tensor: the step's number. None if no optimizer counts the steps.
    positions: Iterator[int]  # Numbers the checks and taps in the order in which they are traced.
    first_order: Callable[[], int]  # Gives the order at which the running execution began.

    def next_order(self) -> Callable[[int], int]:
        """Takes the next position in the trace. Returns a function from a slot to its order."""
        position, first_order = next(self.positions), self.first_order
        return lambda slot: first_order() + slot * _native.ORDERS_PER_STEP + position


_thread = threading.local()


def traced_step() -> TracedStep | None:
    return getattr(_thread, "traced", None)


@contextlib.contextmanager
def during(step: TracedStep) -> Iterator[None]:
    outer, _thread.traced = traced_step(), step
    try:
        yield
    finally:
        _thread.traced = outer


Merge = Callable[[Any, Any], Any]
Receive = Callable[[int, Any], object]


class _ReadbackBuffer:
    """Holds a row of float64 for each step. A row's first number changes when it is written."""

    def __init__(
        self, row: Any, receive: Receive, merge: Merge | None, reads: Any, owner: object
    ) -> None:
        now = traced_step()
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
    """An object that only a traced function holds, so it is freed when that function is."""


class ReadbackGroup:
    """Readback buffers that are read together."""

    def __init__(self, outlives: bool = False) -> None:
        """With `outlives`, a buffer is read once more after its function is gone."""
        self._outlives = outlives
        self._held: dict[_ReadbackBuffer, weakref.ref[_Life]] = {}
        self._buffers: list[weakref.ref[_ReadbackBuffer]] = []
        self._reads: Any = None  # A variable that counts the reads.

    def send(self, row: Any, receive: Receive, merge: Merge | None) -> None:
        """`merge` takes the old row and the new, for code that may run twice between two reads."""
        if merge is not None and self._reads is None:
            self._reads = graphs.variable(np.float64(1))
        self._buffers = [buffer for buffer in self._buffers if buffer() is not None]
        life = _Life() if self._outlives and traced_step() is None else None
        made = _ReadbackBuffer(row, receive, merge, self._reads, life)
        self._buffers.append(weakref.ref(made))
        if life is not None:
            self._held[made] = weakref.ref(life)

    def read(self) -> None:
        if not self._buffers or not tf.executing_eagerly():
            return
        if self._reads is not None:
            self._reads.assign_add(1, read_value=False)
        for reference in self._buffers:
            if (buffer := reference()) is not None:
                buffer.read()
        self._held = {buffer: life for buffer, life in self._held.items() if life() is not None}


taps = ReadbackGroup(outlives=True)
# A flush and the exit read the taps too, in case no watch or callback does.
deferred.collectors.append((os.getpid(), taps.read))


class TapReader:
    """Reads the taps under XLA. They warn if they run while no reader exists."""

    count = 0

    def __init__(self) -> None:
        TapReader.count += 1

    def read(self) -> None:
        taps.read()

    def close(self) -> None:
        taps.read()
        TapReader.count -= 1

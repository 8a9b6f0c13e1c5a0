"""Values that are on their way from a device, and are logged once they have arrived."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from summaryd import _native
from summaryd._process import endings, thread
from summaryd._process.errors import Stopped, warn_once

# A device that is this far behind is waited for, so that memory stays bounded.
_MAX_WAITING = 10_000
PATIENCE_SECONDS = 10.0
# While an exception is on its way out. It is enough for an idle device to hand over what it has.
_HURRIED_SECONDS = 0.2
arrives_unasked = False  # Set by the first copy that lands with no call of the job's.


class Lost(RuntimeError):
    """A result will never arrive."""


class Copy(Protocol):
    """A copy to main memory that was started."""

    def ready(self) -> bool:
        """Whether it has arrived or is lost. Any thread may ask, and no device is asked."""

    def wait(self, seconds: float) -> bool:
        """Returns `ready()`."""

    def give_up(self) -> None:
        """What has not arrived counts as lost from now on."""

    def result(self) -> Any:
        """Call it once, when the copy is ready. May raise `Lost`."""


# The last copy for which a wait ran out, and the length of that wait.
_overdue: tuple[Copy, float] | None = None


def wait_for(copy: Copy, seconds: float | None = None) -> bool:
    """Once a wait has run out, those of no greater length end at once, until the device moves."""
    global _overdue
    if seconds is None:
        is_hurried = endings.is_failing or sys.exc_info()[1] is not None
        seconds = _HURRIED_SECONDS if is_hurried else PATIENCE_SECONDS
    if _overdue is not None and _overdue[0].ready():
        _overdue = None
    if _overdue is not None and _overdue[1] >= seconds:
        return copy.wait(0)
    if not (has_arrived := copy.wait(seconds)):
        _overdue = copy, seconds
    return has_arrived


class _Entry(NamedTuple):
    tags: tuple[str, ...]
    copy: Copy
    log: Callable[[Any], object]


class Queue:
    """One writer's waiting values, in the order of their calls. Thread-safe."""

    def __init__(self) -> None:
        self._entries: collections.deque[_Entry] = collections.deque()
        self._tags: collections.Counter[str] = collections.Counter()
        self._lock = threading.RLock()
        self._stop: Stopped | None = None
        self._pid = os.getpid()
        # A step counts as logged at its call, and not when its value arrives.
        self._logged_step: int | None = None
        self.waiting_step: int | None = None  # That of the last call whose value is on its way.

    def put(
        self,
        writer: _native.Writer,
        tags: tuple[str, ...],
        copy: Copy,
        log: Callable[[Any], object],
        step: int | None = None,
    ) -> None:
        """Calls `log` with the copy's result once it has arrived, after all earlier entries."""
        if _native.is_replaying():  # The job has logged this value already.
            return
        with self._own_lock():
            self._entries.append(_Entry(tags, copy, log))
            self._tags.update(tags)
            writer._awaits_device = True
            _waiting[id(self)] = (self, writer)
            if step is not None:
                _native.take_logged_step(writer)
                self._logged_step = self.waiting_step = step
        if arrives_unasked:
            thread.poll(catch_up)
        self._wait_while(writer, lambda: len(self._entries) > _MAX_WAITING)

    @contextlib.contextmanager
    def in_order(self, writer: _native.Writer, *tags: str) -> Iterator[None]:
        """For a call that logs at once: first logs the earlier values of its tags."""
        if writer._awaits_device:
            self._wait_while(
                writer, lambda: any(isinstance(t, str) and self._tags[t] for t in tags)
            )
        yield
        self.raise_stop()

    def wait(self, writer: _native.Writer, seconds: float | None = None) -> bool:
        """Returns whether all is logged. With no `seconds`, it waits while there is progress."""
        return self._wait_while(writer, lambda: True, seconds)

    def _wait_while(
        self, writer: _native.Writer, is_needed: Callable[[], bool], seconds: float | None = None
    ) -> bool:
        started = time.monotonic()
        while (copy := self.catch_up(writer)) is not None and is_needed():
            if not (
                wait_for(copy)
                if seconds is None
                else copy.wait(started + seconds - time.monotonic())
            ):
                return False
        return True

    def catch_up(self, writer: _native.Writer) -> Copy | None:
        """Logs what has arrived. Returns the first copy that has not."""
        if _native.is_replaying():  # What this thread logs now would be dropped.
            return None
        with self._own_lock():
            while self._entries:
                if not self._entries[0].copy.ready():
                    return self._entries[0].copy
                entry = self._entries.popleft()
                self._tags.subtract(entry.tags)
                logged = self.take_logged_step(writer)
                try:
                    entry.log(entry.copy.result())
                except Stopped as stop:
                    self._stop = stop
                except Lost as lost:
                    warn_once(f"logged values were lost, since {lost}")
                finally:
                    _native.take_logged_step(writer)
                    self._logged_step = logged
            writer._awaits_device, self.waiting_step = self._stop is not None, None
            _waiting.pop(id(self), None)
            return None

    def give_up(self, writer: _native.Writer) -> None:
        with self._own_lock():
            for entry in self._entries:
                entry.copy.give_up()
            self.catch_up(writer)

    def take_logged_step(self, writer: _native.Writer) -> int | None:
        with self._own_lock():
            step, own, self._logged_step = _native.take_logged_step(writer), self._logged_step, None
            return own if step is None else step

    def raise_stop(self) -> None:
        """Raises a stop that came up while an earlier call's value was logged."""
        stop, self._stop = self._stop, None
        if stop is not None:
            raise stop

    def _own_lock(self) -> threading.RLock:
        if self._pid != os.getpid():  # After a fork, the parent logs the waiting values.
            Queue.__init__(self)
        return self._lock


# Keeps a writer alive for as long as it has values to log.
_waiting: dict[int, tuple[Queue, _native.Writer]] = {}
# Functions that fetch the tap values which a framework still holds, each with the process's id.
collectors: list[tuple[int, Callable[[], object]]] = []


def collect() -> None:
    for pid, collector in collectors:
        if pid == os.getpid():  # In a forked child, the framework would hang.
            collector()


def catch_up() -> bool:
    """Logs what has arrived, for every writer. Returns whether more is on its way."""
    for queue, writer in list(_waiting.values()):
        queue.catch_up(writer)
    return bool(_waiting)


def finish(is_final: bool) -> None:
    """For the end of the process. A device that has failed has nothing more to give."""
    try:
        collect()
    except Exception as error:
        warn_once(f"the last values of the taps were not read: {error}")
    for queue, writer in list(_waiting.values()):
        if not queue.wait(writer) and is_final:
            queue.give_up(writer)

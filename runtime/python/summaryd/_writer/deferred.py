"""Values that are on their way from a device, and are logged once they have arrived."""

from __future__ import annotations

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from summaryd import _native
from summaryd._writer.errors import Stopped

# A device that is this far behind is waited for, so that memory stays bounded.
_MAX_WAITING = 10_000


class Copy(Protocol):
    """A copy to main memory that was started."""

    def ready(self) -> bool: ...
    def result(self) -> Any:
        """Waits until the copy has arrived."""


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

    def put(
        self,
        writer: _native.Writer,
        tags: tuple[str, ...],
        copy: Copy,
        log: Callable[[Any], object],
    ) -> None:
        """Calls `log` with the copy's result once it has arrived, after all earlier entries."""
        with self._own_lock():
            self._entries.append(_Entry(tags, copy, log))
            self._tags.update(tags)
            writer._awaits_device = True
            _waiting[id(self)] = (self, writer)
            self.catch_up(writer)

    @contextlib.contextmanager
    def in_order(self, writer: _native.Writer, *tags: str) -> Iterator[None]:
        """For a call that logs at once: first logs the earlier values of its tags."""
        if writer._awaits_device:
            self.catch_up(writer, tags)
        yield
        self.raise_stop()

    def catch_up(
        self, writer: _native.Writer, tags: tuple[str, ...] = (), wait: bool = False
    ) -> None:
        """Logs what has arrived. Waits for `tags`, whose order matters, or with `wait` for all."""
        with self._own_lock():
            while self._entries and (
                wait
                or len(self._entries) > _MAX_WAITING
                or any(isinstance(tag, str) and self._tags[tag] for tag in tags)
                or self._entries[0].copy.ready()
            ):
                entry = self._entries.popleft()
                self._tags.subtract(entry.tags)
                try:
                    entry.log(entry.copy.result())
                except Stopped as stop:
                    self._stop = stop
            if not self._entries:
                writer._awaits_device = self._stop is not None
                _waiting.pop(id(self), None)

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


def finish() -> None:
    """For the end of the process. A device that has failed has nothing more to give."""
    with contextlib.suppress(Exception):
        collect()
    for queue, writer in list(_waiting.values()):
        try:
            queue.catch_up(writer, wait=True)
        except RuntimeError:
            continue

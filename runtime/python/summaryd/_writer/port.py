"""The part of a SummaryWriter that watches, taps and callbacks use, and how they find one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from summaryd import _native
from summaryd._process.guard import Guard
from summaryd._writer.deferred import Copy
from summaryd._writer.writer import OpenWatch, SummaryWriter, writers

# A histogram's stats, the edges of its buckets, and their counts.
Counted = tuple[_native.Stats, list[float], list[int]]


class Port:
    """Nothing that is logged through a port raises an alert, except by `tap`."""

    def __init__(self, writer: SummaryWriter) -> None:
        self.writer = writer
        self.folder: str = writer._folder
        self.watches: list[OpenWatch] = writer._watches
        self.taps: dict[str, Any] = writer._taps  # What each tap remembers, by its name.

    def knows_its_rank(self) -> bool:
        return self.writer._options["rank"] is not None or _native.rank(self.writer) > 0

    def current_step(self) -> int:
        """Of several open watches, the one that stepped last gives taps their step."""
        if watches := self.watches.copy():
            return max(watches, key=lambda watch: watch.stepped_at).next_step
        waiting = self.writer._queue.waiting_step
        return (_native.latest_step(self.writer) or 0) if waiting is None else waiting

    def take_logged_step(self) -> int | None:
        """The step of what the job has logged since the last call, if it has logged anything."""
        return self.writer._queue.take_logged_step(self.writer)

    def defer(self, tags: tuple[str, ...], copy: Copy, log: Callable[[Any], object]) -> None:
        """Calls `log` with the copy's result once it, and all earlier values, have arrived."""
        if self.writer._awaits_device or not copy.ready():
            self.writer._queue.put(self.writer, tags, copy, log)
        else:
            log(copy.result())

    def catch_up(self) -> None:
        """Logs the values that have arrived."""
        if self.writer._awaits_device:
            self.writer._queue.catch_up(self.writer)

    def wait_for_devices(self) -> None:
        self.writer._queue.wait(self.writer)

    def raise_stop(self) -> None:
        """Raises `Stopped` if a rule asks the job to end."""
        self.writer._queue.raise_stop()
        _native.check_stop(self.writer)

    def add_histogram(self, tag: str, counted: Counted, step: int) -> None:
        _native.add_counted_histogram(self.writer, tag, *counted, 0, step, None, False)

    def add_scalars(self, values: Sequence[tuple[str, float]], step: int) -> None:
        _native.add_unchecked_scalars(self.writer, values, step)

    def add_image(self, tag: str, pixels: Any, layout: str, step: int) -> None:
        _native.add_unchecked_image(self.writer, tag, pixels, layout, step)


def sub_run(parent: SummaryWriter, name: str) -> SummaryWriter:
    """Opens a writer for a folder below that of `parent`. Its incidents are those of the parent."""
    writer = SummaryWriter.__new__(SummaryWriter)
    writer._subrun = name
    SummaryWriter.__init__(
        writer, parent._folder, filename_suffix=parent.filename_suffix, **parent._options
    )
    return writer


def open_for_folder(log_dir: str, suffix: str = "") -> SummaryWriter:
    """Opens a writer, as a sub-run if `log_dir` is below the folder of an open one."""
    folder = os.path.abspath(log_dir)
    for parent in _open_writers():
        if folder.startswith(parent._folder + os.sep):
            return sub_run(parent, os.path.relpath(folder, parent._folder))
    return SummaryWriter(log_dir, filename_suffix=suffix)


def _open_writers() -> Iterator[SummaryWriter]:
    for reference in reversed(writers.valuerefs()):
        writer = reference()
        if writer is not None and not writer._subrun and _native.latest_step(writer) is not None:
            yield writer


def key_of(writer: SummaryWriter | None) -> str:
    """A name for the writer that compiled code can hold. It is never used for another writer."""
    return getattr(writer, "_key", "")


def find(key: str = "") -> SummaryWriter | None:
    """The writer with that key, or with no key the newest open one."""
    return writers.get(key) if key else next(_open_writers(), None)


def given_or_newest(writer: SummaryWriter | None) -> SummaryWriter:
    """Opens a writer if none is given and none is open."""
    return writer or find() or SummaryWriter()


def check_type(writer: object, tag: str | None = None) -> None:
    if writer is not None and not isinstance(writer, SummaryWriter):
        kind = f"{type(writer).__module__}.{type(writer).__name__}"
        where = "" if tag is None else f'tag "{tag}": '
        raise TypeError(f"{where}the writer must be a summaryd.SummaryWriter, not {kind}")


def guard_for(writer_key: str = "") -> Guard:
    """A guard for work that belongs to no watch. It reports to that writer, or else the newest."""

    def report(part: str, why: str) -> None:
        if (writer := find(writer_key)) is None:
            _native.warn(f"{part}: {why}")
        else:
            _native.report_unchecked(writer, part, why, Port(writer).current_step())

    return Guard(report)

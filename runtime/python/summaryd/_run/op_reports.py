"""`summaryd run --ops`: raises an incident for an op, unless a watch does."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from summaryd._run import settings
from summaryd._watch import examine
from summaryd._watch.backend import Backend
from summaryd._watch.checks import STATE, Subject
from summaryd._watch.options import Options
from summaryd._watch.origins import Origin
from summaryd._watch.step import Step
from summaryd._watch.watch import Watch, open_watches
from summaryd._writer import port

_MAX_REPORTS = 20
_LONGEST_WAIT_SECONDS = 30
_DAMAGED = (Subject.LOSS, Subject.GRADIENT, *STATE)
Line = tuple[str, tuple[str, int] | None]  # An op, and its file and line.


def line_of(origin: Origin) -> Line:
    return origin.place.op, origin.place.source


def named(origin: Origin) -> Origin:
    """A value that was made outside every layer goes by its line."""
    place = origin.place
    line = place.source and f"{os.path.basename(place.source[0])}:{place.source[1]}"
    return dataclasses.replace(
        origin, place=place._replace(module=place.module or line or place.op)
    )


class When(NamedTuple):
    """The job at one moment. Its writer and its ranks may be gone by the time of a report."""

    step: int
    folder: str | None
    rank: int | None


class Reports:
    """Tells of each line once."""

    def __init__(
        self,
        count_updates: Callable[[], int | None] = lambda: None,
        find_run: Callable[[], tuple[str | None, int | None]] = lambda: (None, None),
    ) -> None:
        """`find_run` gives the folder of rank 0's run and this process's rank, if it knows them."""
        self._count_updates, self._find_run = count_updates, find_run
        self._told: set[Line] = set()
        self._blamed: set[str] = set()  # The lines that watches have reported.
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        self._steps: list[Step] = []  # Of the open watches.
        self._waiting: list[tuple[Origin, When, float]] = []  # Each with its deadline.
        self._lock = threading.RLock()

    def now(self) -> When:
        (folder, rank), step = self._find_run(), self._count_updates()
        if writer := port.find():
            own = port.Port(writer)
            folder = own.folder
            step = own.current_step() if own.watches or step is None else step
        return When(step or 0, folder, rank)

    def report(self, origin: Origin, when: When, may_be_damage: bool) -> None:
        """A watch says more about damage, so such a report waits for the end of its step."""
        with self._lock:
            if line_of(origin) not in self._told and len(self._told) < _MAX_REPORTS:
                self._told.add(line_of(origin))
                self.catch_up()
                deadline = time.monotonic() + _LONGEST_WAIT_SECONDS * may_be_damage
                self._waiting.append((origin, when, deadline))
                self._tell_due(has_step_ended=not self._steps)

    def catch_up(self, is_last: bool = False) -> None:
        """Call it at each op."""
        with self._lock:
            before, self._steps = self._steps, [watch.step for watch in open_watches()]
            ended = [step for step in before if step not in self._steps]
            for step in ended:
                self._blamed.update(_lines_blamed_in(step))
            if self._waiting:
                self._tell_due(has_step_ended=bool(ended) or is_last)

    def _tell_due(self, has_step_ended: bool) -> None:
        waiting, self._waiting = self._waiting, []
        for origin, when, deadline in waiting:
            path, number = origin.place.source or ("", 0)
            if not has_step_ended and time.monotonic() < deadline:
                self._waiting.append((origin, when, deadline))
            elif not any(map(f"{path}:{number}".endswith, self._blamed)):
                self._tell(origin, when)

    def _tell(self, origin: Origin, when: When) -> None:
        now = self.now()
        writer = settings.writer(now.folder or when.folder, now.rank or when.rank)
        options = Options(writer=writer, by_flags=True, log_every=0)
        backend = Backend(framework="torch" if "torch" in sys.modules else "tensorflow")
        with contextlib.closing(Watch([], options, lambda _: backend)) as watch:
            watch.numbers.next, watch.step.is_examined = when.step, True
            examine.blame(watch.step, watch.sites, named(origin), None)


def _lines_blamed_in(step: Step) -> list[str]:
    """Those to which a watch has put down the step's damage."""
    checks = step.bad_checks()
    is_damaged = any(check.fatal or check.site.subject in _DAMAGED for check in checks)
    return [x.source for x in checks if is_damaged and x.blamed and x.op and x.source]

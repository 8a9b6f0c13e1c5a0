"""The package's one thread. It sleeps until there is work that needs no later call of the job's."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable

from summaryd._process.errors import warn_once

_POLL_SECONDS = 0.05


class _Thread:
    def __init__(self) -> None:
        self._has_work = threading.Event()
        self._work: Callable[[], bool] | None = None

    def poll(self, work: Callable[[], bool]) -> None:
        """Has `work` called again and again, until it returns False."""
        is_started, self._work = self._work is not None, work
        if not self._has_work.is_set():
            self._has_work.set()
        if not is_started:
            with contextlib.suppress(RuntimeError):  # The interpreter is ending, and waits itself.
                threading.Thread(target=self._run, name="summaryd", daemon=True).start()

    def _run(self) -> None:
        while self._has_work.wait() and self._work is not None:
            self._has_work.clear()
            time.sleep(_POLL_SECONDS)
            try:
                if self._work():
                    self._has_work.set()
            except Exception as error:
                warn_once(f"a value from a device was not logged: {error!r}")
                self._has_work.set()


_thread = _Thread()
poll = _thread.poll
os.register_at_fork(after_in_child=lambda: _Thread.__init__(_thread))

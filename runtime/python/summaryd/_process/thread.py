"""The package's one thread, for work that must not wait for the job's next call.

While it sleeps in `await_bell`, it prints the helper's notices.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable

from summaryd import _native
from summaryd._process.errors import warn_once

_POLL_SECONDS = 0.05
_is_started = _is_forked = False
_work: Callable[[], bool] | None = None
_is_work_due = False


def start() -> None:
    global _is_started
    if _is_started:
        return
    _is_started = True
    # A cell shows what goes to `sys.stderr`, and not always what goes to the descriptor.
    _native.tell_in_cells(type(sys.stderr).__module__.startswith("ipykernel") and not _is_forked)
    # The thread inherits this mask, and so takes no signal that the job blocks or waits for.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        # `threading` does not list it, so a job that joins all its threads does not hang.
        with contextlib.suppress(RuntimeError):  # The interpreter is ending, and waits itself.
            _thread.start_new_thread(_run, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def poll(work: Callable[[], bool]) -> None:
    """Has `work` called again and again, until it returns False."""
    global _work, _is_work_due
    _work = work
    if not _is_work_due:
        _is_work_due = True
        start()
        _native.ring_bell()


def _run() -> None:
    global _is_work_due
    rings = 0
    while True:
        rings = _native.await_bell(rings)
        if not _is_work_due or _work is None:
            continue
        time.sleep(_POLL_SECONDS)
        _is_work_due = False
        try:
            has_more = _work()
        except Exception as error:
            warn_once(f"a value from a device was not logged: {error!r}")
            has_more = True
        if has_more:
            poll(_work)


def _after_fork() -> None:
    global _is_started, _is_forked, _is_work_due
    _is_started, _is_forked, _is_work_due = False, True, False
    _native.tell_in_cells(False)


os.register_at_fork(after_in_child=_after_fork)

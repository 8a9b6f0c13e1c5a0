"""Tells the runtime how the interpreter ends, and waits for delivery when it does."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

from summaryd import _native
from summaryd._process import frames, patches
from summaryd._process.errors import Stopped

# Logs what the writers still hold. Its argument is whether this is the last chance to.
_wind_up: Callable[[bool], None] | None = None
failure: BaseException | None = None  # The exception that is ending the process.
is_failing = False  # That exception is being reported right now.


def install(wind_up: Callable[[bool], None]) -> None:
    """Called for each new writer, so that merely importing summaryd changes nothing."""
    global _wind_up
    if "ipykernel" in sys.modules and hasattr(sys, "ps1"):
        _native.excuse_ending()
    if _wind_up is not None:
        return
    _wind_up = wind_up

    # Reports at once: a stuck thread can keep the interpreter from ever reaching its exit handlers.
    def hook(
        previous: Any, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        # The interpreter sets last_value first. A program that calls the hook and goes on does not.
        is_last = error is getattr(sys, "last_value", None)
        # Python's own hook only prints. Another may never return, as a debugger's.
        if prints_first := previous is sys.__excepthook__:
            previous(kind, error, trace)
        if is_last:
            _report_if_fatal(error, trace)
        if not prints_first:
            previous(kind, error, trace)

    patches.wrap(sys, "excepthook", hook)
    atexit.register(_at_exit)
    _observe_stop_signals()
    if _is_child_process():
        _watch_child_process()


@contextlib.contextmanager
def closing() -> Iterator[None]:
    """A writer that closes while an error is on its way out has not finished its run."""
    error = sys.exc_info()[1]
    is_error = error is not None
    if isinstance(error, SystemExit):
        # The program may catch it. The runtime learns the true status, except in a forked child.
        is_error = bool(error.code) and _is_child_process()
    _native.set_cut_short(is_error)
    try:
        yield
    finally:
        _native.set_cut_short(False)


def _is_child_process() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return bool(multiprocessing and multiprocessing.parent_process())


def _observe_stop_signals() -> None:
    """The runtime notices Ctrl-C, SIGTERM and a scheduler's notice from in front of their handlers.

    `signal.signal` removes the runtime's handler, so it has to be put back after each call.
    """

    def set_handler_and_observe(set_handler: Any, number: int, handler: Any, /) -> Any:
        previous = set_handler(number, handler)
        _native.observe_stop_signals()
        return previous

    patches.wrap(_signal, "signal", set_handler_and_observe)


def _watch_child_process() -> None:
    """multiprocessing catches its children's exceptions, and kills its daemons at every exit.

    The one sign of such an exception is that its catcher formats the traceback.
    """
    import multiprocessing
    import traceback

    if multiprocessing.current_process().daemon:
        _native.excuse_ending()
        return
    pid = os.getpid()
    for frame, _ in traceback.walk_stack(None):
        is_spawn = frame.f_globals.get("__name__") == "torch.multiprocessing.spawn"
        if is_spawn and frame.f_code.co_name == "_wrap" and frame.f_locals.get("i") == 0:
            _native.note_first_spawned_rank()

    def observe(name: str, catcher: str) -> None:
        def report_and_format(original: Any, *args: Any, **kwargs: Any) -> Any:
            error, caller = sys.exc_info()[1], sys._getframe(2).f_globals.get("__name__")
            if error is not None and caller == catcher and os.getpid() == pid:
                _report(error, error.__traceback__)
            return original(*args, **kwargs)

        patches.wrap(traceback, name, report_and_format)

    observe("print_exc", "multiprocessing.process")
    observe("format_exc", "torch.multiprocessing.spawn")


def _at_exit() -> None:
    # Another library may have replaced our exception hook.
    error = getattr(sys, "last_value", None)
    if error is not None:
        _report_if_fatal(error, getattr(sys, "last_traceback", None))
    if _wind_up is not None:
        _wind_up(True)
    _native.set_cut_short(failure is not None)
    _native.finish()
    if isinstance(failure, KeyboardInterrupt):
        # Python ends with SIGINT if the last source text that it ran raised this. An import above
        # may have run other text, as `namedtuple` does, and the status would then be 1.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _report_if_fatal(error: BaseException, trace: TracebackType | None) -> None:
    interactive = hasattr(sys, "ps1") or sys.flags.inspect
    # Test runners and GUI toolkits also set last_value for exceptions that they catch. Only one
    # that ends the program has unwound the outermost frame.
    if not interactive and trace is not None and trace.tb_frame.f_back is None:
        _report(error, trace)


def _report(error: BaseException, trace: TracebackType | None) -> None:
    global failure, is_failing
    if trace is None or isinstance(error, SystemExit):
        return
    failure, lines = error, []
    if isinstance(error, KeyboardInterrupt):
        _native.end_by_interrupt()
        return
    while trace is not None:
        lines.append((trace.tb_frame.f_code, trace.tb_lineno))
        trace = trace.tb_next
    own = [line for line in lines if not frames.is_library(line[0].co_filename)]
    code, number = (own or lines)[-1]
    source = f"{code.co_filename[-300:]}:{number} in {code.co_name}"
    try:
        message = str(error)
    except Exception:
        message = ""
    kind = "summaryd.Stopped" if isinstance(error, Stopped) else type(error).__qualname__
    parts = (kind, message, source)
    is_failing = True
    try:
        if _wind_up is not None:
            _wind_up(False)
    finally:
        is_failing = False
    _native.fail(*(part.encode(errors="replace") for part in parts))

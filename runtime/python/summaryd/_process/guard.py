"""Keeps the watch's own errors out of the job. Every hook, mode, patch and callback passes here."""

from __future__ import annotations

import functools
import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from summaryd._process import frames
from summaryd._process.errors import NonFiniteError, Refused, Stopped

P = ParamSpec("P")
T = TypeVar("T")

# Our tests set this, so that the guard hides no fault from them.
is_strict = bool(os.environ.get("_SUMMARYD_STRICT"))
# A part is named by what is lost when it is off. With this one off, all are.
EVERYTHING = "nothing is checked any more, and no update is stopped"


class _Thread(threading.local):
    depth = 0  # How many guarded calls are running. What they do to tensors is not the job's work.


thread = _Thread()


class Guard:
    """Knows which parts of one watch have failed."""

    def __init__(self, report: Callable[[str, str], object]) -> None:
        """`report` takes a part that has just been turned off, and a description of the error."""
        self._report = report
        self.off: set[str] = set()

    def is_on(self, part: str) -> bool:
        return not self.off or self.off.isdisjoint((part, EVERYTHING))

    def run(
        self, part: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """Returns None if the part is off, or if it fails now."""
        if self.off and not self.is_on(part):
            return None
        return self.attempt(part, function, *args, **kwargs)

    def attempt(
        self, part: str, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """Like `run`, but for work that is due even if the part is off, such as removing hooks."""
        depth = thread.depth
        try:
            thread.depth = depth + 1
            return function(*args, **kwargs)
        except Exception as error:
            if not self.contains(part, error):
                raise
            return None
        finally:
            thread.depth = depth

    def contains(self, part: str, error: Exception) -> bool:
        """Turns the part off, unless the error is one that must reach the job."""
        is_for_job = isinstance(error, (NonFiniteError, Stopped, Refused))
        if is_strict or is_for_job or is_from_signal_handler(error):
            return False
        if self.is_on(part):
            self.off.add(part)
            self._report(part, _describe(error))
        return True


class Guarded(Protocol):
    @property
    def guard(self) -> Guard: ...


G = TypeVar("G", bound=Guarded)


def guarded(
    part: str,
) -> Callable[[Callable[Concatenate[G, P], T]], Callable[Concatenate[G, P], T | None]]:
    """Marks a method as a way into the watch. A test makes each such method fail in turn."""

    def decorate(method: Callable[Concatenate[G, P], T]) -> Callable[Concatenate[G, P], T | None]:
        @functools.wraps(method)
        def entry(self: G, /, *args: P.args, **kwargs: P.kwargs) -> T | None:
            # This is `Guard.run` again, since two more calls for each layer would slow a step.
            if self.guard.off and not self.guard.is_on(part):
                return None
            depth = thread.depth
            try:
                thread.depth = depth + 1
                return method(self, *args, **kwargs)
            except Exception as error:
                if not self.guard.contains(part, error):
                    raise
                return None
            finally:
                thread.depth = depth

        vars(entry)["guarded_part"] = part
        return entry

    return decorate


def is_from_signal_handler(error: BaseException) -> bool:
    """Python runs a handler inside whatever code it interrupts, and that may be ours."""
    installed = map(signal.getsignal, signal.valid_signals())
    handlers = {_code_of(handler) for handler in installed if callable(handler)}
    return any(
        frame.f_code in handlers or _was_given_its_caller(frame)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def _code_of(handler: Any) -> Any:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler that has uninstalled itself is known by its argument, the interrupted frame."""
    if frame.f_back is None or frame.f_code.co_filename.startswith(frames.OURS):
        return False
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value[:3]]
    return any(value is frame.f_back for value in values)


def _describe(error: Exception) -> str:
    lines = [(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__)]
    path, number = [line for line in lines if line[0].startswith(frames.OURS)][-1]
    text = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
    text = f"{text}, at {path.removeprefix(frames.OURS).partition(' ')[0]}:{number}"
    return text.encode(errors="replace").decode()

"""Tells the user's own source files from those of libraries."""

import functools
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SHOWN_OF_EACH = 4  # Of the user's frames, and of the libraries' frames inside them.
Frame = tuple[str, int, str]  # A path, a line and a function.


@functools.cache
def is_library(path: str) -> bool:
    return (
        path.startswith((OURS, _STANDARD_LIBRARY, "<frozen"))
        or not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
        or os.path.dirname(path) == os.path.dirname(sys.executable)  # A package's entry script.
    )


def folders_of(*packages: Any) -> tuple[str, ...]:
    """With our own, for `source_in`."""
    return OURS, *(os.path.dirname(package.__file__) + os.sep for package in packages)


def source_in(outwards: Iterable[Frame], never: tuple[str, ...]) -> tuple[str, int] | None:
    """The first line of the user's own code, or else of any library outside the folders `never`."""
    in_library = None
    for path, line, _ in outwards:
        if not path.startswith(never):
            if not is_library(path):
                return path, line
            if in_library is None and "-packages" in path:
                in_library = path, line
    return in_library


def frames_of(frame: FrameType | None, stop: Any = None) -> Iterator[Frame]:
    """From the frame outwards, up to one that runs the code object `stop`."""
    while frame is not None and frame.f_code is not stop:
        yield frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        frame = frame.f_back


def frame_at(code: CodeType, offset: int) -> Frame:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return code.co_filename, line or code.co_firstlineno, code.co_name


def short_stack(outwards: Iterable[Frame], never: tuple[str, ...] = (OURS,)) -> tuple[Frame, ...]:
    """The user's innermost frames, and those of the libraries that they called. Innermost last."""
    own: list[Frame] = []
    called: list[Frame] = []
    for frame in outwards:
        path = frame[0]
        if path.startswith(never) or [frame] in (own[-1:], called[-1:]):
            continue
        if not is_library(path):
            own.append(frame)
        elif not own and "-packages" in path:
            called.append(frame)
    return tuple(reversed(called[:_SHOWN_OF_EACH] + own[:_SHOWN_OF_EACH]))

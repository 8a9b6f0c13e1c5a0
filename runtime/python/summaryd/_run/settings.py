"""What `summaryd run --watch` and `--ops` were asked to do, and where they report."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
from typing import Any

from summaryd import _native
from summaryd._writer import port
from summaryd._writer.writer import SummaryWriter

_given = json.loads(os.environ.get("_SUMMARYD_WATCH", "{}"))
WATCHES: bool = _given.get("watch", False)
OPTIONS: dict[str, Any] = _given.get("options", {})  # Keyword arguments of `summaryd.watch`.
_own_writer: SummaryWriter | None = None


@functools.cache
def note_found() -> None:
    """Keeps `summaryd run` from warning that it found nothing."""
    with contextlib.suppress(OSError), open(_given.get("found_file", ""), "w"):
        pass


@functools.cache
def announce(what: str, folder: str) -> None:
    note_found()
    _native.tell(f"watching {what}; the run is in {folder}".encode(errors="replace").decode())


def writer(folder: str | None = None, rank: int | None = None) -> SummaryWriter:
    """The script's writer, or else one of our own: in `folder`, or in the command's."""
    global _own_writer
    if found := port.find():
        return found
    if _own_writer is None:
        default = os.environ.get("SUMMARYD_RUN") or _given["folder_prefix"] + socket.gethostname()
        _own_writer = SummaryWriter(folder or default, rank=rank)
    return _own_writer


def is_own(one: SummaryWriter) -> bool:
    """Whether it is the writer that stands in for one of the script's."""
    return one is _own_writer

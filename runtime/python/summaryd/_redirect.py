"""Under `summaryd run`: puts summaryd behind other libraries' writers, as each is imported."""

from __future__ import annotations

import os
from typing import Any

from summaryd import _lazy, _native, _writer


def is_remote(log_dir: Any) -> bool:
    """Whether it is a URL, which is left to the library's own writer."""
    if log_dir is None or "://" not in str(log_dir):
        return False
    _native.warn(f"{log_dir} is no folder on this host, so what goes there raises no alert")
    return True


def pytorch(module: Any) -> None:
    original = module.SummaryWriter

    class SummaryWriter(_writer.SummaryWriter):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is SummaryWriter and is_remote(args[0] if args else kwargs.get("log_dir")):
                return original(*args, **kwargs)
            return super().__new__(cls)

    module.SummaryWriter = SummaryWriter


def tensorboardx(module: Any) -> None:
    """Its methods differ from PyTorch's in many small ways, so only its file is replaced."""
    original = module.EventFileWriter

    def open_file(logdir: Any, max_queue: int, flush_secs: int, suffix: str = "") -> Any:
        if is_remote(logdir):
            return original(logdir, max_queue, flush_secs, suffix)
        return _EventFileWriter(logdir, suffix)

    module.EventFileWriter = open_file


def tensorflow(module: Any) -> None:
    _lazy.load("tensorflow.summaries").redirect(module)


class _EventFileWriter:
    def __init__(self, logdir: Any, suffix: str) -> None:
        self._logdir = logdir
        os.makedirs(logdir, exist_ok=True)
        self._writer = _writer.below_an_open_one(logdir, suffix)
        self.add_event = self._writer.file_writer.add_event
        self.flush, self.close = self._writer.flush, self._writer.close

    def get_logdir(self) -> Any:
        return self._logdir

    def reopen(self) -> None:
        """Logging does that."""

"""Under `summaryd run`: puts summaryd behind other libraries' writers, as each is imported."""

from __future__ import annotations

import os
from typing import Any

from summaryd import _native
from summaryd._process import patches
from summaryd._process.errors import warn_once
from summaryd._writer import options, port, writer

# The attributes of a writer that mean nothing in another process.
_OURS = {
    *("_assigned_log_dir", "_default_bins", "_folder", "_options"),
    *("_queue", "_taps", "_key", "_watches"),
}


def is_remote(log_dir: Any) -> bool:
    """Whether it is a URL, which is left to the library's own writer."""
    if log_dir is None or options.local_folder(log_dir) is not None:
        return False
    _native.warn(f"{log_dir} is no folder on this host, so what goes there raises no alert")
    return True


def pytorch(module: Any) -> None:
    original = module.SummaryWriter

    class SummaryWriter(writer.SummaryWriter):
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is SummaryWriter and is_remote(args[0] if args else kwargs.get("log_dir")):
                return original(*args, **kwargs)
            return super().__new__(cls)

        def __getstate__(self) -> dict[str, Any]:
            """The state of a closed PyTorch writer, so that a pickle loads without summaryd."""
            added = {name: value for name, value in vars(self).items() if name not in _OURS}
            return added | {
                "log_dir": self.log_dir,
                "default_bins": self.default_bins,
                "purge_step": None,  # It has been done.
                "file_writer": None,
                "all_writers": None,
            }

        def __setstate__(self, state: dict[str, Any]) -> None:
            state = {k: v for k, v in state.items() if k not in ("file_writer", "all_writers")}
            writer.SummaryWriter.__init__(
                self, state.pop("log_dir"), filename_suffix=state["filename_suffix"]
            )
            if (bins := state.pop("default_bins")) != self.default_bins:
                self.default_bins = bins
            vars(self).update(state)

    SummaryWriter.__module__, SummaryWriter.__qualname__ = module.__name__, "SummaryWriter"
    patches.replace(module, "SummaryWriter", SummaryWriter)
    replace_event_files(module)  # For its FileWriter.


def replace_event_files(module: Any) -> None:
    """For tensorboardX and TensorFlow 1, whose methods differ from PyTorch's in many small ways."""
    original = module.EventFileWriter

    class EventFileWriter(_EventFileWriter):
        def __new__(cls, logdir: Any, *args: Any, **kwargs: Any) -> Any:
            return original(logdir, *args, **kwargs) if is_remote(logdir) else super().__new__(cls)

    patches.replace(module, "EventFileWriter", EventFileWriter)


class _EventFileWriter:
    def __init__(
        self,
        logdir: Any,
        max_queue_size: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        self._logdir = logdir
        folder = options.local_folder(logdir) or "."
        os.makedirs(folder, exist_ok=True)
        self._writer = port.open_for_folder(folder, filename_suffix or "")
        self._file = self._writer.file_writer

    def add_event(self, event: Any) -> None:
        """Only warns of a bad event, because the library's own writer would not have raised."""
        try:
            if event.WhichOneof("what") not in ("meta_graph_def", "log_message"):
                self._file.add_event(event)
        except (TypeError, ValueError) as error:
            warn_once(f"a summary was left out: {error}")

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def get_logdir(self) -> Any:
        return self._logdir

    def reopen(self) -> None:
        """Does nothing, since logging reopens the writer."""

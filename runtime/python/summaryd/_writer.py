"""The Python face of the Writer: its life. The `add_*` methods are inherited."""

from __future__ import annotations

import contextlib
import operator
import os
import re
import weakref
from collections.abc import Iterator
from typing import Any

from summaryd import _endings, _later, _lazy, _native, _program
from summaryd._media import MediaWriter

# By id, oldest first.
_writers: weakref.WeakValueDictionary[int, SummaryWriter] = weakref.WeakValueDictionary()


class SummaryWriter(MediaWriter):
    """Logs summaries to one run, and raises an alert when one of them is not finite.

    The arguments are those of PyTorch's writer, and three more. `max_queue` and `flush_secs` have
    no effect: when an `add_*` call returns, its summary already outlives this process. The
    exception is a PyTorch tensor on a GPU, which is logged by a later call, once it has arrived.

    Values are Python numbers and lists, or NumPy, PyTorch, TensorFlow or JAX arrays. A wrong type
    or shape raises at the call and names the tag. The values themselves, the daemon, the disk and
    the network never make a call raise, unless a rule asks for `Stopped`. A call waits only if the
    job is far ahead of a working daemon. Any thread or forked child may use the writer.

    Args:
        log_dir: Where the event files go when there is no address. Default: runs/<date>_<host>.
        comment: Ends the default `log_dir`.
        purge_step: For a resume: TensorBoard forgets what the run holds at this step and above.
        filename_suffix: Ends the names of the event files.
        address: A `summaryd serve`, as HOST:PORT. Default: SUMMARYD_ADDRESS, else no server.
        run: The run's name. Default: SUMMARYD_RUN, else `log_dir` from the working directory.
        rank: Rank N above 0 logs to <run>/rank_N. Default: the launcher's.
    """

    _assigned_log_dir: Any = None
    _subrun = ""

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        *,
        address: str | None = None,
        run: str | None = None,
        rank: int | None = None,
    ) -> None:
        self.purge_step, self.filename_suffix = purge_step, filename_suffix
        self.max_queue, self.flush_secs = max_queue, flush_secs
        self._queue = _later.Queue()
        self._watches: list[Any] = []
        self._options: dict[str, Any] = {"address": address, "run": run, "rank": rank}
        self._taps: dict[str, Any] = {}
        super().__init__(
            _option_bytes("log_dir", _restore_url(log_dir)),
            _option_bytes("comment", comment),
            _option_bytes("address", address),
            _option_bytes("run", run),
            _option_int("rank", rank),
            _option_int("purge_step", purge_step),
            _option_bytes("filename_suffix", filename_suffix),
            os.fsencode(_program.PATH),
            os.fsencode(self._subrun),
        )
        self._folder = os.path.abspath(os.fsdecode(self._log_dir()))
        _endings.install(_close_watches)
        _writers[id(self)] = self

    @property
    def log_dir(self) -> str:
        """The local folder. It is made even with an address, since scripts save files there."""
        if self._has_address():
            with contextlib.suppress(OSError):
                os.makedirs(self._folder, exist_ok=True)
        return self._assigned_log_dir or os.fsdecode(self._log_dir())

    @log_dir.setter
    def log_dir(self, path: Any) -> None:
        self._assigned_log_dir = path
        # A subclass may note its folder before it opens the writer.
        if hasattr(self, "_folder") and os.path.abspath(path) != self._folder:
            _native.warn(f"this writer stays in {self._folder!r}; open another one for {path!r}")

    def get_logdir(self) -> str:
        return self.log_dir

    @property
    def default_bins(self) -> list[float]:
        """The edges of the default buckets."""
        return _native.default_edges() if self._default_bins is None else list(self._default_bins)

    @default_bins.setter
    def default_bins(self, edges: Any) -> None:
        self._default_bins = edges

    @property
    def file_writer(self) -> Any:
        """Has `add_summary()`, for ready-made summaries. None while the writer is closed."""
        return None if self._latest_step() is None else self._get_file_writer()

    @property
    def all_writers(self) -> dict[str, Any] | None:
        """Scripts go through these to flush them. The one here covers the sub-runs too."""
        return None if self._latest_step() is None else {self.log_dir: self._get_file_writer()}

    def _get_file_writer(self) -> Any:
        """Lightning and others call this on PyTorch's writer, although it is private."""
        return _lazy.load("file_writer").FileWriter(self)

    def flush(self, timeout: float | None = 2) -> bool:
        """Waits until the event files and `summaryd alerts` show all that was logged.

        That includes what forked children logged. Returns False after `timeout` seconds, and at
        once while the daemon is known to be away.
        """
        _later.collect()
        self._queue.catch_up(self, wait=True)
        for watch in self._watches:
            watch._before_flush()
        return self._flush(float("inf") if timeout is None else timeout)

    def close(self) -> None:
        """Closes the watches, and waits until all is on stable storage and alerts have been tried.

        The wait ends after 10 s without progress, and at once if the daemon is away. A normal exit
        does the same. Logging again reopens the writer.
        """
        try:
            for watch in self._watches[::-1]:
                watch.close()
            _later.collect()
            self._queue.catch_up(self, wait=True)
        finally:
            self._close()

    def _current_step(self) -> int:
        return self._watches[-1].next_step if self._watches else self._latest_step() or 0

    def __enter__(self) -> SummaryWriter:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class SubRun(SummaryWriter):
    """Logs to a folder below that of `parent`, whose run answers for its incidents."""

    def __init__(self, parent: SummaryWriter, name: str) -> None:
        self._subrun = name
        super().__init__(parent._folder, filename_suffix=parent.filename_suffix, **parent._options)


def local_folder(log_dir: Any) -> str | None:
    """The folder that `log_dir` means, with "~" and "file://" resolved. None for another URL."""
    path = _native.local_path(os.fsencode(_restore_url(log_dir)))
    return None if path is None else os.fsdecode(path)


def _restore_url(log_dir: Any) -> Any:
    """`Path("s3://bucket")` has lost one of its slashes."""
    if isinstance(log_dir, os.PathLike):
        return re.sub(r"^(?!file:)([a-z][a-z0-9+]+:/)(?!/)", r"\1/", os.fsdecode(log_dir))
    return log_dir


def below_an_open_one(log_dir: Any, suffix: str = "") -> SummaryWriter:
    """A writer for a library that makes one for each line of a chart."""
    folder = os.path.abspath(log_dir)
    for parent in _open_ones():
        if folder.startswith(parent._folder + os.sep):
            return SubRun(parent, os.path.relpath(folder, parent._folder))
    return SummaryWriter(log_dir, filename_suffix=suffix)


def _open_ones() -> Iterator[SummaryWriter]:
    for reference in reversed(_writers.valuerefs()):
        writer = reference()
        if writer is not None and not writer._subrun and writer._latest_step() is not None:
            yield writer


def newest_open() -> SummaryWriter | None:
    return next(_open_ones(), None)


def given_or_newest(writer: SummaryWriter | None) -> SummaryWriter:
    """Opens one if there is neither."""
    return writer or newest_open() or SummaryWriter()


def check_type(writer: object, tag: str | None = None) -> None:
    if writer is not None and not isinstance(writer, SummaryWriter):
        kind = f"{type(writer).__module__}.{type(writer).__name__}"
        where = "" if tag is None else f'tag "{tag}": '
        raise TypeError(f"{where}the writer must be a summaryd.SummaryWriter, not {kind}")


def with_id(number: int) -> SummaryWriter | None:
    return _writers.get(number)


def _close_watches() -> None:
    """For the end of the process: a step that was cut short may hold the cause."""
    for writer in list(_writers.values()):
        for watch in writer._watches[::-1]:
            with contextlib.suppress(RuntimeError):  # A device that has failed has no more to give.
                watch.close()
    # A `__del__` may log after this, when nothing can be imported any more.
    if _writers:
        for name in ("arrays", "plugins", "file_writer"):
            _lazy.load(name)


def _option_bytes(name: str, value: str | os.PathLike[str] | None) -> bytes:
    try:
        return b"" if value is None else os.fsencode(value)
    except TypeError:
        raise TypeError(f"{name} must be a str, not {type(value).__name__}") from None


def _option_int(name: str, value: int | None) -> int | None:
    if value is None:
        return None
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} is not a 64-bit integer")
    return number

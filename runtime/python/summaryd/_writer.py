"""The Python face of the Writer. `add_scalar` is inherited from C++, for speed."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
from typing import Any

from summaryd import _endings, _lazy, _native, _program


class SummaryWriter(_native.Writer):
    """Logs summaries to one run, and raises an alert when one of them is not finite.

    The arguments are those of PyTorch's writer, and three more. `max_queue` and `flush_secs` have
    no effect: when an `add_*` call returns, its summary already outlives this process.

    Values are Python numbers and lists, or NumPy, PyTorch, TensorFlow or JAX arrays. A wrong type
    or shape raises at the call and names the tag. The values themselves, the daemon, the disk and
    the network never make a call raise or wait, unless a rule asks for `Stopped`. Any thread or
    forked child may use the writer.

    Args:
        log_dir: Where the event files go when there is no address. Default: runs/<date>_<host>.
        comment: Ends the default `log_dir`.
        purge_step: For a resume: TensorBoard forgets what the run holds at this step and above.
        filename_suffix: Ends the names of the event files.
        address: A `summaryd serve`, as HOST:PORT. Default: SUMMARYD_ADDRESS, else no server.
        run: The run's name. Default: SUMMARYD_RUN, else `log_dir` from the working directory.
        rank: Rank N above 0 logs to <run>/rank_N. Default: the launcher's.
    """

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
        del max_queue, flush_secs
        super().__init__(
            _option_bytes("log_dir", log_dir),
            _option_bytes("comment", comment),
            _option_bytes("address", address),
            _option_bytes("run", run),
            _option_int("rank", rank),
            _option_int("purge_step", purge_step),
            _option_bytes("filename_suffix", filename_suffix),
            os.fsencode(_program.PATH),
        )
        _endings.install()

    @functools.cached_property
    def log_dir(self) -> str:
        """As given. It is made even with an address, since scripts save their own files there."""
        path = os.fsdecode(self._log_dir())
        with contextlib.suppress(OSError):
            os.makedirs(path, exist_ok=True)
        return path

    def get_logdir(self) -> str:
        return self.log_dir

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Logs the distribution of the finite values.

        `bins` is "tensorflow" for PyTorch's default buckets, or what `numpy.histogram` takes.
        """
        arrays = _lazy.arrays()
        values = arrays.without_masked(values)
        edges, count = [], 0
        if not (isinstance(bins, str) and bins == "tensorflow"):
            with _lazy.importing:  # NumPy's rules for bins import more of it.
                edges, count = arrays.to_bins(tag, values, bins)
        most = 0 if max_bins is None else arrays.to_count(tag, max_bins, "max_bins")
        self._add_histogram(tag, values, global_step, walltime, edges, count, most)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Logs an image. uint8 runs from 0 to 255, and every other type from 0 to 1.

        `dataformats` names the dimensions, in any order: "CHW", "HWC", "HW" and so on.
        """
        _check_str(tag, "dataformats", dataformats)
        self._add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Logs a batch of images as one grid, 8 wide."""
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Logs Markdown, under `tag`/text_summary."""
        _check_str(tag, "the text", text_string)
        self._add_text(tag, text_string.encode(errors="replace"), global_step, walltime)

    def flush(self, timeout: float | None = 2) -> bool:
        """Waits until the event files and `summaryd alerts` show all that was logged.

        That includes what forked children logged. Returns False after `timeout` seconds, and at
        once while the daemon is known to be away.
        """
        return self._flush(float("inf") if timeout is None else timeout)

    def close(self) -> None:
        """Waits, 10 s at most, until all is on stable storage and its alerts have been tried.

        A normal exit does the same. Logging again reopens the writer.
        """
        self._close()

    def __enter__(self) -> SummaryWriter:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _check_str(tag: str, what: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f'tag "{tag}": {what} must be a str, not {type(value).__name__}')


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

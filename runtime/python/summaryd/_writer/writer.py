"""SummaryWriter. It inherits `add_scalar` from C++, since a Python frame would double its cost."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from summaryd import _native
from summaryd._process import endings, thread
from summaryd._process.errors import Stopped
from summaryd._process.import_lock import importing
from summaryd._writer import deferred, lazy, media, options, program, summaries
from summaryd._writer.summaries import check_str

_native.set_up(lazy, Stopped)

# By key, oldest first.
writers: weakref.WeakValueDictionary[str, SummaryWriter] = weakref.WeakValueDictionary()
_keys = itertools.count()


class OpenWatch(Protocol):
    """What a writer needs of a watch that reports to it."""

    stepped_at: int  # The order at which it last ended a step, or else opened.

    @property
    def next_step(self) -> int: ...
    def before_flush(self, seconds: float | None) -> None: ...
    def tell_early(self, logged_step: int, loss: float | None) -> bool | None: ...
    def close(self) -> None: ...


class SummaryWriter(_native.Writer):
    """Logs summaries to one run, and raises an alert when one of them is not finite.

    The arguments are those of PyTorch's writer, and three more. `max_queue` and `flush_secs` have
    no effect: when an `add_*` call returns, its summary already outlives this process. The
    exception is a PyTorch tensor on a GPU, which is logged a moment after the GPU has made it.

    Values are Python numbers and lists, or NumPy, PyTorch, TensorFlow or JAX arrays. A wrong type
    or shape raises at the call and names the tag. The values themselves, the daemon, the disk and
    the network never make a call raise, unless a rule asks for `Stopped`. A call waits only if the
    job is far ahead of a working daemon, or until a new alert is out: 2 s in a minute at most. Any
    thread or forked child may use the writer.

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
    _default_bins: Any = None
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
        self._queue = deferred.Queue()
        self._watches: list[OpenWatch] = []
        self._options: dict[str, Any] = {"address": address, "run": run, "rank": rank}
        self._taps: dict[str, Any] = {}
        super().__init__(
            options.to_bytes("log_dir", options.restore_url(log_dir)),
            options.to_bytes("comment", comment),
            options.to_bytes("address", address),
            options.to_bytes("run", run),
            options.to_int("rank", options.jax_rank() if rank is None else rank),
            options.to_int("purge_step", purge_step),
            options.to_bytes("filename_suffix", filename_suffix),
            os.fsencode(program.PATH),
            os.fsencode(self._subrun),
        )
        self._folder = os.path.abspath(os.fsdecode(_native.log_dir(self)))
        self._key = str(next(_keys))
        _native.ask_watches_through(self, functools.partial(_ask_watches, self._key))
        endings.install(_wind_up)
        thread.start()
        writers[self._key] = self

    def add_scalar_dict(
        self,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs each number under its own tag, in this run. With one wrong entry, none is logged."""
        summaries.scalars(self, self._queue, None, tag_scalar_dict, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs several lines of one chart: each number goes to the sub-run `main_tag`_`key`."""
        check_str(main_tag, "the tag", main_tag)
        summaries.scalars(self, self._queue, main_tag, tag_scalar_dict, global_step, walltime)

    def _add_scalar_slowly(
        self, tag: str, value: Any, step: Any, time: Any, new_style: Any
    ) -> None:
        """`add_scalar` calls this for a new-style scalar, and while a device is involved."""
        summaries.scalar(self, self._queue, tag, value, step, time, bool(new_style))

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
        if self._default_bins is not None and isinstance(bins, str) and bins == "tensorflow":
            bins = self._default_bins
        summaries.histogram(self, self._queue, tag, values, bins, max_bins, global_step, walltime)

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs buckets that you counted. Each of `bucket_limits` is a bucket's right edge."""
        totals = {"num": num, "min": min, "max": max, "sum": sum, "sum_squares": sum_squares}
        parts = lazy.plugins.raw_histogram(tag, totals, bucket_limits, bucket_counts)
        self._log(_native.add_raw_histogram, tag, *parts, global_step, walltime)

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
        summaries.image(self, self._queue, tag, img_tensor, dataformats, global_step, walltime)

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
        check_str(tag, "the text", text_string)
        self._log(
            _native.add_text, tag, text_string.encode(errors="replace"), global_step, walltime
        )

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Sequence[str] | None = None,
    ) -> None:
        """Logs an image with boxes drawn on it, each as (x1, y1, x2, y2). Needs Pillow."""
        check_str(tag, "dataformats", dataformats)
        pixels, stats = lazy.drawing.render(tag, img_tensor, dataformats)
        texts = [labels] if isinstance(labels, str) else labels
        pixels = lazy.drawing.with_boxes(tag, pixels, box_tensor, texts, rescale)
        self._log(_native.add_image, tag, pixels, global_step, walltime, "HWC", stats)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Any = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Logs a Matplotlib figure, or a list of them as a grid."""
        figures = figure if isinstance(figure, (list, tuple)) else [figure]
        self.add_image(
            tag, lazy.drawing.of_figures(tag, figures, close), global_step, walltime, "NHWC"
        )

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
    ) -> None:
        """Logs a batch of videos, (N, T, C, H, W), as one animated grid. Needs Pillow."""
        if gif := lazy.drawing.gif(tag, vid_tensor, fps):
            self._log(_native.add_image_file, tag, *gif, global_step, walltime)
        else:
            self.add_image(tag, [[]], global_step, walltime, "HW")  # Reports that it has no pixels.

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: float = 44100,
        walltime: float | None = None,
    ) -> None:
        """Logs one channel of sound. Samples are clipped to -1 to 1."""
        rate = lazy.plugins.mono(tag, snd_tensor, sample_rate)
        self._log(_native.add_audio, tag, snd_tensor, rate, global_step, walltime)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Stores a whole tensor, for scripts to read. No dashboard shows it."""
        parts = lazy.plugins.tensor(tag, tensor)
        self._log(_native.add_tensor, tag, ("tensor", b"", "", 0), *parts, global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs precision against recall, for labels of 0 or 1 and predictions from 0 to 1."""
        weights = lazy.plugins.pr_weights(tag, weights, predictions)
        count = lazy.plugins.thresholds(tag, num_thresholds)
        self._log(
            _native.add_pr_curve, tag, labels, predictions, weights, count, global_step, walltime
        )

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs a curve that you computed. As in PyTorch, `weights` has no effect."""
        positives = (true_positive_counts, false_positive_counts)
        negatives = (true_negative_counts, false_negative_counts)
        rows = lazy.plugins.pr_rows(tag, *positives, *negatives, precision, recall)
        count = lazy.plugins.thresholds(tag, num_thresholds)
        self._log(_native.add_raw_pr_curve, tag, rows, count, global_step, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Mapping[str, Any] | None = None,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs a batch of meshes or point clouds. Each array is (B, N, 3)."""
        with importing:
            import json
        config = json.dumps(config_dict or {}, sort_keys=True)
        self._log(_native.add_mesh, tag, (vertices, faces, colors), config, global_step, walltime)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Mapping[str, Sequence[Any]] | None = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        """Logs hyperparameters and their results, in the sub-run `run_name`.

        The default name is the present time, and "." is this run itself.
        """
        parts = media.hparams(hparam_dict, metric_dict, hparam_domain_discrete, global_step)
        own = self._folder
        path = os.path.abspath(os.path.join(own, run_name or str(time.time())))
        if os.path.commonpath([own, path]) == own:
            with self._queue.in_order(self, *metric_dict):
                _native.add_hparams(self, "" if path == own else os.path.relpath(path, own), *parts)
        else:
            with SummaryWriter(path) as other:
                _native.add_hparams(other, "", *parts)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        """Lays out the Custom Scalars tab: {category: {title: ["Multiline" or "Margin", tags]}}."""
        _native.add_layout(self, lazy.plugins.layout(layout))

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Lays out one chart, with a line for each tag."""
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """Lays out one chart, from the tags of a value and of its lower and upper margins."""
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def add_graph(
        self,
        model: Any,
        input_to_model: Any = None,
        verbose: bool = False,
        use_strict_trace: bool = True,
    ) -> None:
        """Logs the graph that PyTorch traces of a model. Needs PyTorch and TensorBoard."""
        media.graph(self, model, input_to_model, verbose, use_strict_trace)

    def add_onnx_graph(self, prototxt: Any) -> None:
        """Logs the graph of an ONNX file. Needs PyTorch, TensorBoard and ONNX."""
        media.onnx_graph(self, prototxt)

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """Writes points for the projector, one for each row of `mat`.

        They are files in `log_dir` on this host, and never reach a daemon that has an address.
        """
        if not _native.is_replaying():
            media.embedding(
                self, self._folder, tag, global_step, mat, metadata, metadata_header, label_img
            )

    def _log(self, add: Any, tag: str, *arguments: Any) -> None:
        with self._queue.in_order(self, tag):
            add(self, tag, *arguments)

    @property
    def log_dir(self) -> str:
        """The local folder. It is made even with an address, since scripts save files there."""
        if _native.has_address(self):
            with contextlib.suppress(OSError):
                os.makedirs(self._folder, exist_ok=True)
        return self._assigned_log_dir or os.fsdecode(_native.log_dir(self))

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
        return None if _native.latest_step(self) is None else self._get_file_writer()

    @property
    def all_writers(self) -> dict[str, Any] | None:
        """Scripts loop over these to flush them. The single entry covers the sub-runs too."""
        return (
            None if _native.latest_step(self) is None else {self.log_dir: self._get_file_writer()}
        )

    def _get_file_writer(self) -> Any:
        """Lightning and others call this on PyTorch's writer, although it is private."""
        return lazy.file_writer.FileWriter(self)

    def alert(self, text: str, severity: str = "warning") -> None:
        """Raises an incident of your own, at the latest step.

        `severity` is "info", "warning" or "critical". Calls with one text are one incident.
        """
        for name, value in ("text", text), ("severity", severity):
            if not isinstance(value, str):
                raise TypeError(f"the alert's {name} must be a str, not {type(value).__name__}")
        _native.alert(self, text.encode(errors="replace"), severity.encode(errors="replace"))

    def flush(self, timeout: float | None = 2) -> bool:
        """Waits until the event files and `summaryd alerts` show all that was logged.

        That includes what forked children logged. Returns False after `timeout` seconds, and at
        once while the daemon is known to be away.
        """
        deadline = None if timeout is None else time.monotonic() + timeout

        def left() -> float | None:
            return None if deadline is None else max(deadline - time.monotonic(), 0)

        deferred.collect()
        has_arrived = self._queue.wait(self, left())
        for watch in self._watches.copy():
            watch.before_flush(left())
        seconds = left()
        return _native.flush(self, float("inf") if seconds is None else seconds) and has_arrived

    def close(self) -> None:
        """Closes the watches, and waits until all is on stable storage and alerts have been tried.

        The wait ends after 10 s without progress, and at once if the daemon is away. A normal exit
        does the same. Logging again reopens the writer.
        """
        try:
            for watch in self._watches[::-1]:
                watch.close()
            deferred.collect()
            self._queue.wait(self)
        finally:
            with endings.closing():
                _native.close(self)

    def __enter__(self) -> SummaryWriter:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _ask_watches(key: str, logged_step: int, loss: float | None) -> bool:
    """Returns whether a bad value that was just logged need not wait for the end of a step."""
    watches = writer._watches.copy() if (writer := writers.get(key)) else []
    answers = [watch.tell_early(logged_step, loss) for watch in watches]
    return any(answers) or None not in answers


def _wind_up(is_final: bool) -> None:
    """For the end of the process: a step that was cut short may hold the cause of a failure."""
    for writer in list(writers.values()):
        for watch in writer._watches[::-1]:
            with contextlib.suppress(RuntimeError):  # The other watches must still close.
                watch.close()
    # A `__del__` may log after this, when nothing can be imported any more.
    if writers:
        _ = lazy.arrays, lazy.plugins, lazy.file_writer
    deferred.finish(is_final)

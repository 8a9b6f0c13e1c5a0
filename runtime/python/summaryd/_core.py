"""The summaries that are cheap enough for every step. `add_scalar` is inherited from C++."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from summaryd import _later, _lazy, _native


class CoreWriter(_native.Writer):
    """Scalars, histograms, images and text, from main memory or from a device."""

    _queue: _later.Queue
    _folder: str  # The absolute path of `log_dir`, as it was when the writer opened.
    _default_bins: Any = None

    def add_scalar_dict(
        self,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs each number under its own tag, in this run. With one wrong entry, none is logged."""
        self._add_mapping(None, tag_scalar_dict, global_step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs several lines of one chart: each number goes to the sub-run `main_tag`_`key`."""
        check_str(main_tag, "the tag", main_tag)
        self._add_mapping(main_tag, tag_scalar_dict, global_step, walltime)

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
        arrays = _lazy.load("arrays")
        if self._default_bins is not None and isinstance(bins, str) and bins == "tensorflow":
            bins = self._default_bins
        most = 0 if max_bins is None else arrays.to_count(tag, max_bins, "max_bins")

        def to_bins(values: Any) -> tuple[list[float], int]:
            if isinstance(bins, str) and bins == "tensorflow":
                return [], 0
            with _lazy.importing:  # NumPy's rules for bins import more of it.
                return arrays.to_bins(tag, values, bins)  # type: ignore[no-any-return]

        def log(values: Any, step: Any, time: Any) -> None:
            self._add_histogram(tag, values, step, time, *to_bins(values), most)

        def log_counted(parts: Any, step: Any, time: Any) -> None:
            totals, edges, counts = (part.tolist() for part in parts)
            self._add_counted_histogram(tag, totals, edges, counts, most, step, time, True)

        if not is_on_device(values):
            with self._in_order(tag):
                log(arrays.without_masked(values), global_step, walltime)
            return
        device = _lazy.load("device")
        values = device.dense(tag, values)
        edges, count = to_bins([0.0])
        _native.check_bins(tag, edges, count)
        if (isinstance(bins, str) and count) or values.numel() == 0:
            # NumPy's rules need the values themselves.
            copy = device.Copy(values)
            self._defer(
                (tag,), copy, global_step, walltime, lambda host, *when: log(host[0], *when)
            )
        else:
            self._defer(
                (tag,), device.histogram(values, edges, count), global_step, walltime, log_counted
            )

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
        arrays = _lazy.load("arrays")
        limits, counts = (arrays.to_floats(tag, x).tolist() for x in (bucket_limits, bucket_counts))
        if len(limits) != len(counts):
            raise ValueError(
                f'tag "{tag}": there are {len(limits)} bucket_limits, {len(counts)} bucket_counts'
            )
        given = {"num": num, "min": min, "max": max, "sum": sum, "sum_squares": sum_squares}
        given = {name: 0 if value is None else value for name, value in given.items()}
        totals = [0, 0, 0, *(arrays.to_scalar(tag, value, name) for name, value in given.items())]
        with self._in_order(tag):
            self._add_raw_histogram(tag, totals, limits, counts, global_step, walltime)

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
        check_str(tag, "dataformats", dataformats)
        if not is_on_device(img_tensor) or img_tensor.numel() == 0:
            with self._in_order(tag):
                self._add_image(tag, img_tensor, global_step, walltime, dataformats, None)
            return

        def log(parts: Any, step: Any, time: Any) -> None:
            self._add_image(tag, parts[0], step, time, dataformats, parts[1].tolist())

        device = _lazy.load("device")
        _native.check_image(tag, tuple(img_tensor.shape), dataformats)
        self._defer((tag,), device.image(device.dense(tag, img_tensor)), global_step, walltime, log)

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
        with self._in_order(tag):
            self._add_text(tag, text_string.encode(errors="replace"), global_step, walltime)

    def _add_scalar_slowly(
        self, tag: str, value: Any, step: Any, walltime: Any, new_style: Any
    ) -> None:
        """What `add_scalar` leaves to Python."""

        def log(value: Any, step: Any, time: Any) -> None:
            self._add_scalar(tag, value, step, time, bool(new_style))

        if is_on_device(value):
            copy = _lazy.load("device").scalars([tag], [value])
            self._defer((tag,), copy, step, walltime, lambda host, *when: log(host[0], *when))
        else:
            with self._in_order(tag):
                log(value, step, walltime)

    def _add_mapping(self, main_tag: str | None, mapping: Any, step: Any, walltime: Any) -> None:
        if not isinstance(mapping, dict):
            if not hasattr(mapping, "items"):
                raise TypeError(f"the scalars must be in a dict, not a {type(mapping).__name__}")
            mapping = dict(mapping.items())
        if not self._awaits_device and self._add_scalars(mapping, step, walltime, main_tag):
            return
        arrays = _lazy.load("arrays")
        values = dict(mapping)
        tags = tuple(values) if main_tag is None else (main_tag,)
        remote = [key for key, value in values.items() if is_on_device(value)]
        # Those on a second device are simply read, which waits for it.
        remote = [key for key in remote if values[key].device == values[remote[0]].device]
        for key in values.keys() - remote:
            values[key] = arrays.to_scalar(key, values[key], "value")
        if not remote:
            with self._in_order(*tags):
                self._add_scalars(values, step, walltime, main_tag)
            return
        copy = _lazy.load("device").scalars(remote, [values[key] for key in remote])
        values.update(dict.fromkeys(remote))
        for key in values:
            check_str(key, "the key", key)

        def log(host: Any, step: Any, time: Any) -> None:
            values.update(zip(remote, host[0].tolist(), strict=True))
            self._add_scalars(values, step, time, main_tag)

        self._defer(tags, copy, step, walltime, log)

    def _defer(
        self,
        tags: tuple[str, ...],
        copy: _later.Copy,
        step: Any,
        walltime: Any,
        log: Callable[..., object],
    ) -> None:
        """Has `log` called with the copy's result, the step and the time, once it has arrived."""
        for tag in tags:
            step, walltime = _native.check_call(tag, step, walltime)
        self._queue.put(self, tags, copy, lambda result: log(result, step, walltime))
        self._queue.catch_up(self)
        self._queue.raise_stop()

    @contextmanager
    def _in_order(self, *tags: str) -> Iterator[None]:
        """For a call that logs at once: earlier values from a device go first."""
        if self._awaits_device:
            self._queue.catch_up(self, tags)
        yield
        self._queue.raise_stop()


def is_on_device(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    return not value.is_cpu and not value.is_meta


def check_str(tag: str, what: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f'tag "{tag}": {what} must be a str, not {type(value).__name__}')

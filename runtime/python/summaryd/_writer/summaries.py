"""Logs scalars, histograms and images, from main memory or later from a device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from summaryd import _native
from summaryd._process.import_lock import importing
from summaryd._writer import lazy
from summaryd._writer.deferred import Copy, Queue


def scalar(
    writer: _native.Writer,
    queue: Queue,
    tag: str,
    value: Any,
    step: Any,
    walltime: Any,
    new_style: bool,
) -> None:
    def log(value: Any, step: Any, time: Any) -> None:
        _native.add_scalar(writer, tag, value, step, time, new_style)

    if is_on_device(value):
        if lazy.device.is_only_captured(value):
            return
        copy = lazy.device.scalars([tag], [value])
        _defer(writer, queue, (tag,), copy, step, walltime, lambda host, *when: log(host[0], *when))
    else:
        with queue.in_order(writer, tag):
            log(value, step, walltime)


def scalars(
    writer: _native.Writer,
    queue: Queue,
    main_tag: str | None,
    mapping: Any,
    step: Any,
    walltime: Any,
) -> None:
    """With `main_tag`, each value goes to a sub-run."""
    if not isinstance(mapping, dict):
        if not hasattr(mapping, "items"):
            raise TypeError(f"the scalars must be in a dict, not a {type(mapping).__name__}")
        mapping = dict(mapping.items())
    if not writer._awaits_device and _native.add_scalars(writer, mapping, step, walltime, main_tag):
        return
    values = dict(mapping)
    tags = tuple(values) if main_tag is None else (main_tag,)
    remote = [key for key, value in values.items() if is_on_device(value)]
    if remote and lazy.device.is_only_captured(values[remote[0]]):
        return
    # Values on a second device are read at once, which waits for that device.
    remote = [key for key in remote if values[key].device == values[remote[0]].device]
    for key in values.keys() - remote:
        values[key] = lazy.arrays.to_scalar(key, values[key], "value")
    if not remote:
        with queue.in_order(writer, *tags):
            _native.add_scalars(writer, values, step, walltime, main_tag)
        return
    copy = lazy.device.scalars(remote, [values[key] for key in remote])
    values.update(dict.fromkeys(remote))
    for key in values:
        check_str(key, "the key", key)

    def log(host: Any, step: Any, time: Any) -> None:
        values.update(zip(remote, host[0].tolist(), strict=True))
        _native.add_scalars(writer, values, step, time, main_tag)

    _defer(writer, queue, tags, copy, step, walltime, log)


def histogram(
    writer: _native.Writer,
    queue: Queue,
    tag: str,
    values: Any,
    bins: Any,
    max_bins: Any,
    step: Any,
    walltime: Any,
) -> None:
    most = 0 if max_bins is None else lazy.arrays.to_count(tag, max_bins, "max_bins")

    def to_bins(values: Any) -> tuple[list[float], int]:
        if isinstance(bins, str) and bins == "tensorflow":
            return [], 0
        with importing:  # NumPy's rules for bins import more of NumPy.
            return lazy.arrays.to_bins(tag, values, bins)

    def log(values: Any, step: Any, time: Any) -> None:
        _native.add_histogram(writer, tag, values, step, time, *to_bins(values), most)

    def log_counted(host: Any, step: Any, time: Any) -> None:
        _native.add_counted_histogram(
            writer, tag, *lazy.device.to_counted(host), most, step, time, True
        )

    if not is_on_device(values):
        with queue.in_order(writer, tag):
            log(lazy.arrays.without_masked(values), step, walltime)
        return
    if lazy.device.is_only_captured(values):
        return
    values = lazy.device.dense(tag, values)
    edges, count = to_bins([0.0])
    _native.check_bins(tag, edges, count)
    if (isinstance(bins, str) and count) or values.numel() == 0:
        # NumPy's rules need the values themselves.
        copy = lazy.device.Copy(values)
        _defer(writer, queue, (tag,), copy, step, walltime, lambda host, *when: log(host[0], *when))
    else:
        copy = lazy.device.histogram(values, edges, count)
        _defer(writer, queue, (tag,), copy, step, walltime, log_counted)


def image(
    writer: _native.Writer,
    queue: Queue,
    tag: str,
    pixels: Any,
    dataformats: str,
    step: Any,
    walltime: Any,
) -> None:
    check_str(tag, "dataformats", dataformats)
    if not is_on_device(pixels) or pixels.numel() == 0:
        with queue.in_order(writer, tag):
            _native.add_image(writer, tag, pixels, step, walltime, dataformats, None)
        return

    def log(host: Any, step: Any, time: Any) -> None:
        _native.add_image(
            writer, tag, host[0], step, time, dataformats, lazy.device.to_stats(host[1])
        )

    _native.check_image(tag, tuple(pixels.shape), dataformats)
    if lazy.device.is_only_captured(pixels):
        return
    copy = lazy.device.image(lazy.device.dense(tag, pixels))
    _defer(writer, queue, (tag,), copy, step, walltime, log)


def _defer(
    writer: _native.Writer,
    queue: Queue,
    tags: tuple[str, ...],
    copy: Copy,
    step: Any,
    walltime: Any,
    log: Callable[..., object],
) -> None:
    """Calls `log` with the copy's result, the step and the time, once the copy has arrived."""
    for tag in tags:
        step, walltime = _native.check_call(tag, step, walltime)
    queue.put(writer, tags, copy, lambda result: log(result, step, walltime), step)
    queue.raise_stop()


def is_on_device(value: Any) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return False
    return not value.is_cpu and not value.is_meta


def check_str(tag: str, what: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f'tag "{tag}": {what} must be a str, not {type(value).__name__}')

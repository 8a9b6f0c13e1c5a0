"""Taps on TensorFlow's tensors."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from summaryd import _native
from summaryd._backends.tensorflow import graphs, internals, readback
from summaryd._process.errors import warn_once
from summaryd._watch.tap import Call, Tap

# Under XLA the values go to a variable, whose size has to be fixed before theirs is known.
_PRINTED, _SHOWN = 1000, 1 << 16
_MAX_RANK = 8


def values_of(x: Any, asked: Tap) -> Any:
    values = graphs.dense(x)
    if not values.dtype.is_numeric and not values.dtype.is_bool:
        raise TypeError(f'tag "{asked.name}": cannot read {values.dtype.name} as real numbers')
    return values


def tap_tensor(x: Any, asked: Tap, step: Any) -> Any:
    values = values_of(x, asked)
    if not tf.executing_eagerly() and (
        graphs.is_exporting() or (graphs.is_scratch() and not graphs.outlives_scratch())
    ):
        return x
    if tf.executing_eagerly():
        _report(values, asked, step)
    else:
        refuse_wrong_step(asked, step)
        asked.guarded(_report, values, asked, step)
    if not internals.is_recording():
        return x
    of_gradient = asked.of_gradient()
    stand_in = asked.guarded(
        graphs.on_gradient, x, lambda y: of_gradient.guarded(_report, y, of_gradient, step)
    )
    return x if stand_in is None else stand_in


def refuse_wrong_step(asked: Tap, step: Any) -> None:
    if step is not None and not tf.is_tensor(step):
        _native.check_call(asked.name, step, None)


def real(x: Any) -> Any:
    x = tf.stop_gradient(x)
    return tf.stack([tf.math.real(x), tf.math.imag(x)]) if x.dtype.is_complex else x


def stats_of(x: Any) -> Any:
    """Computes the fields of a `_native.Stats`, in the order of its constructor."""
    wide = x if x.dtype in (tf.float32, tf.float64) else tf.cast(x, tf.float32)
    finite = tf.math.is_finite(wide)
    zeroed = tf.cast(tf.where(finite, wide, 0), tf.float64)
    kinds = (tf.math.is_nan(wide), tf.equal(wide, math.inf), tf.equal(wide, -math.inf))
    parts = (
        *(tf.math.count_nonzero(kind) for kind in kinds),
        tf.size(wide, tf.int64),
        tf.reduce_min(tf.where(finite, wide, math.inf)),
        tf.reduce_max(tf.where(finite, wide, -math.inf)),
        tf.reduce_sum(zeroed),
        tf.reduce_sum(zeroed * zeroed),
    )
    return tf.stack([tf.cast(part, tf.float64) for part in parts])


def call_back(x: Any, asked: Tap, step: Any) -> Any:
    """An op that reports `x` from within the graph."""
    traced = readback.traced_step()
    order_of = traced and traced.next_order()
    step = traced.step if step is None and traced else step

    def receive(slot: Any, number: Any, stats: Any, values: Any = None) -> None:
        order = order_of(int(slot)) if order_of else 0
        if call := Call.start(asked, None if step is None else number, order):
            call.report(values, _native.Stats(*stats.tolist()))

    given = [traced.slot if traced else 0, 0 if step is None else step, stats_of(x)]
    guarded = graphs.plain(lambda *values: asked.guarded(receive, *values))
    return tf.numpy_function(guarded, given + [x] * asked.wants_values, [])


def _report(x: Any, asked: Tap, step: Any) -> None:
    if tf.executing_eagerly():
        if call := Call.start(asked, step):
            call.report(real(x).numpy())
    elif graphs.is_xla() or graphs.is_scratch():
        _send(real(x), asked, step)
    else:
        call_back(real(x), asked, step)


def _send(x: Any, asked: Tap, step: Any) -> None:
    traced = readback.traced_step()
    order_of = traced and traced.next_order()
    step = traced.step if step is None and traced else step
    room = asked.wants_values and (_SHOWN if asked.histogram or asked.image else _PRINTED)
    if room and x.shape.is_fully_defined():
        room = min(x.shape.num_elements(), 16 * room)
    parts = [stats_of(x), [tf.cast(0 if step is None else step, tf.float64)]]
    if room:
        flat = tf.cast(tf.reshape(x, [-1])[:room], tf.float64)
        shape = tf.cast(tf.shape(x)[:_MAX_RANK], tf.float64)
        for part, size in ((shape, _MAX_RANK), (flat, room)):
            padded = tf.pad(part, [[0, size - tf.size(part)]], constant_values=-1)
            parts.append(tf.reshape(padded, [size]))
    dtype, has_step = x.dtype.as_numpy_dtype, step is not None

    def receive(slot: int, row: Any) -> None:
        if readback.TapReader.count == 0:
            _warn_of_no_reader(asked)
        stats, shape, values = (
            _native.Stats(*row[:8].tolist()),
            row[9 : 9 + _MAX_RANK],
            row[9 + _MAX_RANK :],
        )
        values = _whole_rows(values[: stats.size].astype(dtype), [int(n) for n in shape if n >= 0])
        order = order_of(slot) if order_of else 0
        fits = values.ndim > 1 or not asked.image
        if call := Call.start(
            asked if fits else asked._replace(image=False), row[8] if has_step else None, order
        ):
            call.report(values, stats)

    if readback.TapReader.count == 0 and not graphs.is_scratch():
        _warn_of_no_reader(asked)
    # If the tap runs several times between two reads, keep the first value with NaN or +Inf.
    keep = lambda old, new: tf.where(old[0] + old[1] > 0, old, new)  # noqa: E731
    readback.taps.send(tf.concat(parts, 0), functools.partial(asked.guarded, receive), keep)


def _whole_rows(values: Any, shape: list[int]) -> Any:
    """As much of the tensor as `values` hold, in its own shape if one row fits."""
    row = math.prod(shape[1:])
    if values.size == math.prod(shape):
        return np.reshape(values, shape)
    return (
        values[: values.size // row * row].reshape(-1, *shape[1:])
        if 0 < row <= values.size
        else values
    )


def _warn_of_no_reader(asked: Tap) -> None:
    warn_once(
        f"the tap {asked.name.removesuffix('/grad')!r} may be compiled by XLA, and so is read only "
        "when the writer is flushed. To read it at every step, add summaryd.keras.Callback or "
        "summaryd.watch"
    )

"""Reduces each checked tensor of a graph to the three numbers that Step.add_min_max() takes.

There are three methods, and each is used where it reads the fewest bytes:

- Under XLA, one fused pass finds the largest magnitude, or else the worst kind of value.
- Without XLA, one pass finds the maximum and another the minimum.
- On a CPU a branch is cheap, so a pass first takes the sum of squares. If that is finite, the root
  mean square stands for the largest magnitude. Only otherwise does one of the other methods run.
  Under XLA this is used for weights and their gradients alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from summaryd import _native
from summaryd._backends.tensorflow import graphs, readback
from summaryd._watch.checks import Check, Phase, Subject

# Tensors that share a branch stay in memory until the last of them is made.
_A_BRANCH = 12
# While every gradient's sum of squares is below this, no optimizer's state can overflow soon.
_TAME = 1e30
_STORED = (Subject.GRADIENT, Subject.WEIGHT, Subject.STATE, Subject.BUFFER)


@functools.cache
def _is_on_cpu() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def _is_forward(check: Check) -> bool:
    return check.phase is Phase.FORWARD and not check.is_last


def forward_checks() -> list[Any]:
    """The results of this graph's forward checks that no update depends on yet."""
    return graphs.kept(graphs.current(), "_summaryd_forward", list)  # type: ignore[no-any-return]


class Group:
    def __init__(self, may_be_xla: bool) -> None:
        self.graph, self._may_be_xla = graphs.current(), may_be_xla
        self._checks: list[Check] = []
        self._parts: list[Any] = []  # Each has three rows, and a column for each of its checks.
        self._waiting: list[tuple[Check, Any]] = []
        self._state: list[tuple[Check, Any]] = []
        self._squares: list[Any] = []
        self._has_gradients = self._is_narrow = False

    def add(self, check: Check, x: Any) -> None:
        x = tf.stop_gradient(x)
        # Sixteen bits have no room for a sum of squares, and a branch would make XLA copy an
        # activation that it could have fused away.
        fuses = self._may_be_xla and check.site.subject not in _STORED
        if not _is_on_cpu() or x.dtype.size < 4 or fuses:
            self._keep([check], self._exactly([x]))
            self._is_narrow |= check.site.subject is Subject.GRADIENT
        elif (
            check.site.subject is Subject.STATE
            and self._has_gradients
            and getattr(readback.traced_step(), "step", None) is not None
        ):
            self._state.append((check, x))
        else:
            self._has_gradients |= check.site.subject is Subject.GRADIENT
            if self._waiting and self._waiting[0][1].dtype != x.dtype:
                self._branch()
            self._waiting.append((check, x))
            if len(self._waiting) == _A_BRANCH:
                self._branch()

    def finish_forward(self) -> None:
        if any(_is_forward(check) for check, _ in self._waiting):
            self._branch()

    def finish(self) -> tuple[list[Check], Any]:
        self._branch()
        if self._state:
            self._check_state()
        return self._checks, tf.reshape(tf.concat(self._parts, 1), [-1]) if self._parts else None

    def _keep(self, checks: Sequence[Check], part: Any) -> None:
        self._checks += checks
        self._parts.append(part)
        if any(map(_is_forward, checks)):
            forward_checks().append(part)

    def _exactly(self, tensors: Sequence[Any]) -> Any:
        def stacked(reduce: Any) -> Any:
            return tf.stack([tf.cast(reduce(x), tf.float64) for x in tensors])

        nothing = tf.constant(-math.inf, tf.float64)
        if not self._may_be_xla:
            high, low = stacked(tf.reduce_max), -stacked(tf.reduce_min)
            nan = tf.math.is_nan(high)
            return tf.stack(
                [
                    tf.where(nan, nothing, high),
                    tf.where(nan, nothing, low),
                    tf.cast(nan, tf.float64),
                ]
            )
        worst = stacked(_worst)
        top = tf.constant([_wide(x.dtype).max for x in tensors], tf.float64)
        nan = worst > top
        high = tf.where(worst > top / 4, tf.where(tf.equal(worst, top), -nothing, 0), worst)
        low = tf.where(tf.equal(worst, top / 2), -nothing, nothing)
        return tf.stack([high, low, tf.cast(nan, tf.float64)])

    def _branch(self) -> None:
        if not self._waiting:
            return
        checks, tensors = zip(*self._waiting, strict=True)
        self._waiting = []
        halves = tf.stack([tf.nn.l2_loss(x) for x in tensors])
        squares = 2 * tf.cast(halves, tf.float64)
        sizes = tf.stack([tf.size(x, tf.int64) for x in tensors])
        usual = tf.sqrt(squares / tf.maximum(tf.cast(sizes, tf.float64), 1)) * [[1], [1], [0]]
        finite = tf.math.is_finite(squares)
        exact = graphs.plain(lambda: tf.where(finite, usual, self._exactly(tensors)))
        self._keep(checks, tf.cond(tf.reduce_all(finite), graphs.plain(lambda: usual), exact))
        self._squares.append(squares)

    def _check_state(self) -> None:
        """Optimizer state is half of the data, so it is read seldom, or if a sum is huge."""
        checks, tensors = zip(*self._state, strict=True)
        traced: Any = readback.traced_step()
        is_tame = tf.reduce_all(tf.concat(self._squares, 0) < _TAME) & (not self._is_narrow)
        unseen = tf.constant([[-math.inf], [-math.inf], [0]], tf.float64) * tf.ones(
            len(checks), tf.float64
        )
        self._keep(
            checks,
            tf.cond(
                is_tame & (traced.step % _native.STATE_EVERY != 0),
                graphs.plain(lambda: unseen),
                graphs.plain(lambda: self._exactly(tensors)),
            ),
        )


def _wide(dtype: Any) -> Any:
    return tf.float64 if dtype == tf.float64 else tf.float32


def _worst(x: Any) -> Any:
    """The largest magnitude, or a still larger code for -Inf, +Inf or NaN.

    XLA's own maximum would ignore NaN.
    """
    x = tf.cast(x, _wide(x.dtype))
    top = float(x.dtype.max)  # In NumPy 1, a float32 scalar divides to a float64.
    coded = tf.where(x < -top, top / 2, tf.where(x > top, top, tf.minimum(tf.abs(x), top / 4)))
    return tf.reduce_max(tf.where(tf.math.is_nan(x), math.inf, coded))

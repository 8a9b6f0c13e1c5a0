"""Reduces the tensors of one graph to three numbers each, as Step.add_ends() takes them.

Each way is the one that reads the fewest bytes where it is used. XLA fuses it all into one pass,
which tells only the worst kind of value. Without XLA there are two, so on a CPU, where a branch is
cheap, the sum of squares comes first. The two run only if that is not finite, and otherwise the
root mean square stands in for the largest magnitude. For weights and their gradients, that is the
faster way under XLA too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from summaryd._places import Phase, Subject
from summaryd._steps import Probe
from summaryd._tensorflow import graphs, mail

# Tensors that share a branch stay in memory until the last of them is made.
_A_BRANCH = 12
# While every gradient's sum of squares is below this, no optimizer's state can overflow soon.
_TAME = 1e30
_STATE_EVERY = 50
_STORED = (Subject.GRADIENT, Subject.WEIGHT, Subject.STATE, Subject.BUFFER)


@functools.cache
def _is_on_cpu() -> bool:
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def _is_forward(probe: Probe) -> bool:
    return probe.phase is Phase.FORWARD and not probe.is_last


def forward_checks() -> list[Any]:
    """The results of those in this graph that no update waits for yet."""
    return graphs.kept(graphs.current(), "_summaryd_forward", list)  # type: ignore[no-any-return]


class Group:
    def __init__(self, may_be_xla: bool) -> None:
        self.graph, self._may_be_xla = graphs.current(), may_be_xla
        self._probes: list[Probe] = []
        self._parts: list[Any] = []  # Each has three rows, and a column for each of its probes.
        self._waiting: list[tuple[Probe, Any]] = []
        self._state: list[tuple[Probe, Any]] = []
        self._squares: list[Any] = []
        self._has_gradients = self._is_narrow = False

    def add(self, probe: Probe, x: Any) -> None:
        x = tf.stop_gradient(x)
        # Sixteen bits have no room for a sum of squares, and a branch would make XLA copy an
        # activation that it could have fused away.
        fuses = self._may_be_xla and probe.subject not in _STORED
        if not _is_on_cpu() or x.dtype.size < 4 or fuses:
            self._keep([probe], self._exactly([x]))
            self._is_narrow |= probe.subject is Subject.GRADIENT
        elif probe.subject is Subject.STATE and self._has_gradients and mail.turn() is not None:
            self._state.append((probe, x))
        else:
            self._has_gradients |= probe.subject is Subject.GRADIENT
            if self._waiting and self._waiting[0][1].dtype != x.dtype:
                self._branch()
            self._waiting.append((probe, x))
            if len(self._waiting) == _A_BRANCH:
                self._branch()

    def finish_forward(self) -> None:
        if any(_is_forward(probe) for probe, _ in self._waiting):
            self._branch()

    def finish(self) -> tuple[list[Probe], Any]:
        self._branch()
        if self._state:
            self._check_state()
        return self._probes, tf.reshape(tf.concat(self._parts, 1), [-1]) if self._parts else None

    def _keep(self, probes: Sequence[Probe], part: Any) -> None:
        self._probes += probes
        self._parts.append(part)
        if any(map(_is_forward, probes)):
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
        probes, tensors = zip(*self._waiting, strict=True)
        self._waiting = []
        halves = tf.stack([tf.nn.l2_loss(x) for x in tensors])
        squares = 2 * tf.cast(halves, tf.float64)
        sizes = tf.stack([tf.size(x, tf.int64) for x in tensors])
        usual = tf.sqrt(squares / tf.maximum(tf.cast(sizes, tf.float64), 1)) * [[1], [1], [0]]
        finite = tf.math.is_finite(squares)
        exact = graphs.plain(lambda: tf.where(finite, usual, self._exactly(tensors)))
        self._keep(probes, tf.cond(tf.reduce_all(finite), graphs.plain(lambda: usual), exact))
        self._squares.append(squares)

    def _check_state(self) -> None:
        """It is half of all the bytes. What spoils it comes by a gradient, or reaches a weight."""
        probes, tensors = zip(*self._state, strict=True)
        turn: Any = mail.turn()
        is_tame = tf.reduce_all(tf.concat(self._squares, 0) < _TAME) & (not self._is_narrow)
        unseen = tf.constant([[-math.inf], [-math.inf], [0]], tf.float64) * tf.ones(
            len(probes), tf.float64
        )
        self._keep(
            probes,
            tf.cond(
                is_tame & (turn.step % _STATE_EVERY != 0),
                graphs.plain(lambda: unseen),
                graphs.plain(lambda: self._exactly(tensors)),
            ),
        )


def _wide(dtype: Any) -> Any:
    return tf.float64 if dtype == tf.float64 else tf.float32


def _worst(x: Any) -> Any:
    """The largest magnitude, or above any of those a code: XLA's maximum would pass over NaN."""
    x = tf.cast(x, _wide(x.dtype))
    top = x.dtype.max
    coded = tf.where(x < -top, top / 2, tf.where(x > top, top, tf.minimum(tf.abs(x), top / 4)))
    return tf.reduce_max(tf.where(tf.math.is_nan(x), math.inf, coded))

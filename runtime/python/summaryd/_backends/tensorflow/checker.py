"""Checks tensors: at once in eager code, and through a readback buffer in traced code."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from summaryd._backends.tensorflow import graphs, readback
from summaryd._backends.tensorflow.min_max import Group, forward_checks
from summaryd._backends.tensorflow.step import TensorFlowStep
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._watch import nested
from summaryd._watch.backend import Checker
from summaryd._watch.checks import Check, Phase, Subject
from summaryd._watch.step import CheckGroup
from summaryd._watch.watch import Watch
from summaryd._writer import arrays

_INF = np.float64(math.inf)


def is_on_device(x: Any) -> bool:
    return "CPU" not in x.device


def _magnitude(x: Any) -> Any:
    return tf.cast(tf.maximum(tf.reduce_max(x), -tf.reduce_min(x)), tf.float64)


def _on_host(x: Any) -> Any:
    """Only a bad tensor leaves its device. Of a finite one, the largest magnitude does."""
    if is_on_device(x) and x.shape.num_elements():
        # The maximum may pass over a NaN.
        largest = tf.where(tf.reduce_any(tf.math.is_nan(x)), _INF, _magnitude(x)).numpy()
        if math.isfinite(largest):
            return largest
    return x.numpy()


class _Thread(threading.local):
    group: Group | None = None  # Gathers the checks that are being traced.
    step: TensorFlowStep | None = None  # Takes the checks of a replay.


class TensorChecker(Checker):
    def __init__(self, watch: Watch, may_be_xla: bool) -> None:
        self.watch, self.guard, self._may_be_xla = watch, watch.guard, may_be_xla
        self._thread = _Thread()
        self._positions = itertools.count(1)  # Of the checks that are traced outside a whole step.
        self._buffers = readback.ReadbackGroup()
        # The rows that have just been read, by slot.
        self._rows: dict[int, list[tuple[CheckGroup, list[float]]]] = collections.defaultdict(list)

    def new_step(self) -> TensorFlowStep:
        return TensorFlowStep()

    @property
    def step(self) -> Any:
        """The step that this thread's checks belong to."""
        return self._thread.step or self.watch.step

    @contextlib.contextmanager
    def apart(self) -> Iterator[TensorFlowStep]:
        """Gives this thread's checks a step of their own, which is never judged."""
        try:
            self._thread.step = self.new_step()
            yield self._thread.step
        finally:
            self._thread.step = None

    def check(self, name: str, subject: Subject, phase: Phase, x: Any, **more: Any) -> Check | None:
        """`more` are fields of the check. Returns None if `x` is not a tensor of floats."""
        if not graphs.is_float(x):
            return None
        x, site = graphs.dense(x), self.watch.sites.get(name, subject)
        if tf.executing_eagerly():
            step = self.step
            array = x.numpy() if subject is Subject.LOSS else _on_host(x)
            check: Check = step.check_array(site, phase, array, **more)
            if subject is Subject.LOSS and array.size and check not in step.bad:
                step.note_loss(name, float(np.mean(array, dtype=np.float64)))
            if check in step.bad and (recorder := step.recorder) is not None:
                recorder.mark(site, x)
            return check
        traced = readback.traced_step()
        position = next(traced.positions if traced else self._positions)
        shape = (None,) if x.shape.rank is None else tuple(x.shape)
        check = Check(site, phase, x.dtype.name, shape, position, **more)
        with self.together() as group:
            group.add(check, x)
        return check

    def check_losses(self, step: Any, losses: Any) -> None:
        for name, loss in nested.leaves(losses, "loss", object):
            if loss is not None:
                x = loss if tf.is_tensor(loss) else tf.constant(arrays.to_floats(name, loss))
                name = name if isinstance(losses, dict) else "loss"
                if self.check(name, Subject.LOSS, Phase.LOSS, x, is_late=True):
                    step.losses.append(x)

    def check_unfinished(self, step: Any, crashed: bool) -> None:
        step.stop_recording()
        for _ in self.read():
            pass

    @contextlib.contextmanager
    def together(self, extras: list[Any] | None = None) -> Iterator[Any]:
        """Sends the results of the block's traced checks as one row.

        A block that is a whole step passes `extras`, which are scalars to send in the same row.
        """
        outer = self._thread.group
        if tf.executing_eagerly() or (outer is not None and outer.graph is graphs.current()):
            yield outer
            return
        group = self._thread.group = Group(self._may_be_xla or graphs.is_xla())
        try:
            yield group
        finally:
            self._thread.group = outer
        self._send(group, extras)

    @guarded(EVERYTHING)
    def _send(self, group: Group, extras: list[Any] | None) -> None:
        checks, results = group.finish()
        if checks:
            sent, rows = CheckGroup(checks), self._rows
            self._buffers.send(
                tf.concat([results, *([tf.cast(x, tf.float64)] for x in extras or ())], 0),
                lambda slot, row: rows[slot].append((sent, row.tolist())),
                tf.maximum if extras is None else None,
            )

    def after_forward(self) -> contextlib.AbstractContextManager[None]:
        """Holds the block's ops back until the forward pass so far has been checked.

        Where a weight's gradient does not need its layer's output, Grappler can drop the edge from
        the weight's read to its update. The layer would then be blamed for what the update did.
        """
        if tf.executing_eagerly() or graphs.is_xla():
            return contextlib.nullcontext()
        group = self._thread.group
        if group is not None and group.graph is graphs.current():
            group.finish_forward()
        checks = forward_checks()
        done = [tf.group(*checks)] if checks else []
        checks.clear()
        return tf.control_dependencies(done)  # type: ignore[no-any-return]

    def read(self) -> Iterator[tuple[int, list[float]]]:
        """Takes each traced step that has run since the last call, in turn.

        Adds its results to the watch's step, and yields its slot and its extras.
        """
        self._buffers.read()
        slots = sorted(self._rows.items())
        self._rows.clear()
        for slot, rows in slots:
            extras = []
            for group, numbers in rows:
                size = 3 * len(group.checks)
                self.watch.step.add_min_max(group, numbers[:size])
                extras += numbers[size:]
            yield slot, extras

"""Checks tensors: at once in eager code, and through a readback buffer in traced code."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from summaryd._backends.keras.watch import KerasWatch
from summaryd._backends.tensorflow import graphs, readback
from summaryd._backends.tensorflow.min_max import Group, forward_checks
from summaryd._backends.tensorflow.recorder import Recorder
from summaryd._watch.checks import Check, Phase, Subject
from summaryd._watch.step_log import CheckGroup, StepLog

_INF = np.float64(math.inf)


def is_on_device(x: Any) -> bool:
    return "CPU" not in x.device


def _magnitude(x: Any) -> Any:
    return tf.cast(tf.maximum(tf.reduce_max(x), -tf.reduce_min(x)), tf.float64)


class Checker:
    def __init__(self, watch: KerasWatch, may_be_xla: bool) -> None:
        self._watch, self._may_be_xla = watch, may_be_xla
        self._thread = threading.local()
        self._buffers = readback.ReadbackGroup()
        self._logs: dict[int, StepLog] = {}  # By slot.
        self._extras: dict[int, list[float]] = {}
        self.recorder: Recorder | None = None  # It is told of each bad eager tensor.

    def check(self, name: str, subject: Subject, phase: Phase, x: Any, **more: Any) -> Check | None:
        if not graphs.is_float(x):
            return None
        x = graphs.dense(x)
        if tf.executing_eagerly():
            return self._check_now(name, subject, phase, x, **more)
        check = self._watch.traced_check(name, subject, phase, x, **more)
        with self.together():
            self._thread.group.add(check, x)
        return check

    def _check_now(self, name: str, subject: Subject, phase: Phase, x: Any, **more: Any) -> Check:
        """Only a bad tensor leaves its device. Of a finite one, the largest magnitude does."""
        if is_on_device(x) and x.shape.num_elements():
            # The maximum may pass over a NaN.
            largest = tf.where(tf.reduce_any(tf.math.is_nan(x)), _INF, _magnitude(x)).numpy()
            if math.isfinite(largest):
                return self._watch.check(name, subject, phase, largest, **more)
        check = self._watch.check(name, subject, phase, x.numpy(), **more)
        if self.recorder is not None and check in self._watch.log.bad:
            self.recorder.mark(check.site, x)
        return check

    @contextlib.contextmanager
    def together(self, extras: list[Any] | None = None) -> Iterator[None]:
        """Sends the results of the block's checks as one row.

        A block that is a whole step passes `extras`, which are scalars to send in the same row.
        """
        outer = getattr(self._thread, "group", None)
        if tf.executing_eagerly() or (outer is not None and outer.graph is graphs.current()):
            yield
            return
        group = self._thread.group = Group(self._may_be_xla or graphs.is_xla())
        try:
            yield
        finally:
            self._thread.group = outer
        checks, results = group.finish()
        if not checks:
            return
        sent, size = CheckGroup(checks), 3 * len(checks)

        def receive(slot: int, row: Any) -> None:
            numbers = row.tolist()
            if slot not in self._logs:
                self._logs[slot] = self._watch.take_log()
            self._logs[slot].add_min_max(sent, numbers[:size])
            if numbers[size:]:
                self._extras[slot] = numbers[size:]

        row = tf.concat([results, *([tf.cast(x, tf.float64)] for x in extras or ())], 0)
        self._buffers.send(row, receive, tf.maximum if extras is None else None)

    def after_forward(self) -> contextlib.AbstractContextManager[None]:
        """Holds the block's ops back until the forward pass so far has been checked.

        Where a weight's gradient does not need its layer's output, Grappler can drop the edge from
        the weight's read to its update. The layer would then be blamed for what the update did.
        """
        if tf.executing_eagerly() or graphs.is_xla():
            return contextlib.nullcontext()
        group = getattr(self._thread, "group", None)
        if group is not None and group.graph is graphs.current():
            group.finish_forward()
        checks = forward_checks()
        done = [tf.group(*checks)] if checks else []
        checks.clear()
        return tf.control_dependencies(done)  # type: ignore[no-any-return]

    def read(self) -> list[tuple[int, StepLog, list[float]]]:
        """Returns the slot, log and extras of each traced step that has run since the last call."""
        self._buffers.read()
        logs, extras, self._logs, self._extras = self._logs, self._extras, {}, {}
        return [(slot, logs[slot], extras.get(slot, [])) for slot in sorted(logs)]

    def take_log(self) -> StepLog:
        """Returns the log of the one step under way, with the results of its traced checks."""
        steps = self.read()
        return steps[0][1] if steps else self._watch.take_log()

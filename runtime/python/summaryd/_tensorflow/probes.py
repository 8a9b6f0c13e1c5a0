"""Checks tensors, at once in eager code and by way of a mailbox in traced code."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from summaryd._keras.watch import BaseWatch
from summaryd._places import Phase, Subject
from summaryd._steps import Probe, Step
from summaryd._tensorflow import graphs, mail
from summaryd._tensorflow.ends import Group, forward_checks


class Probes:
    def __init__(self, watch: BaseWatch, may_be_xla: bool) -> None:
        self._watch, self._may_be_xla = watch, may_be_xla
        self._thread = threading.local()
        self._post = mail.Post()
        self._steps: dict[int, Step] = {}
        self._extras: dict[int, list[float]] = {}

    def check(self, name: str, subject: Subject, phase: Phase, x: Any, **more: Any) -> Probe | None:
        if not graphs.is_float(x):
            return None
        x = graphs.dense(x)
        if tf.executing_eagerly():
            return self._watch.check(name, subject, phase, x.numpy(), **more)
        probe = self._watch.judge.probe(name, subject, phase, x, **more)
        with self.together():
            self._thread.group.add(probe, x)
        return probe

    @contextlib.contextmanager
    def together(self, extras: list[Any] | None = None) -> Iterator[None]:
        """What the block checks in this graph is sent at its end. `extras` are a whole step's."""
        outer = getattr(self._thread, "group", None)
        if tf.executing_eagerly() or (outer is not None and outer.graph is graphs.current()):
            yield
            return
        group = self._thread.group = Group(self._may_be_xla or graphs.is_xla())
        try:
            yield
        finally:
            self._thread.group = outer
        probes, ends = group.finish()
        if not probes:
            return
        sites, size = [probe.site for probe in probes], 3 * len(probes)

        def receive(slot: int, row: Any) -> None:
            numbers = row.tolist()
            if slot not in self._steps:
                self._steps[slot] = Step() if self._steps else self._watch.take()
            self._steps[slot].add_ends(probes, sites, numbers[:size])
            if numbers[size:]:
                self._extras[slot] = numbers[size:]

        row = tf.concat([ends, *([tf.cast(x, tf.float64)] for x in extras or ())], 0)
        self._post.send(row, receive, tf.maximum if extras is None else None)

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

    def read(self) -> list[tuple[int, Step, list[float]]]:
        """Each step that traced code has run since the last time: its slot, and its extras too."""
        self._post.read()
        steps, extras, self._steps, self._extras = self._steps, self._extras, {}, {}
        return [(slot, steps[slot], extras.get(slot, [])) for slot in sorted(steps)]

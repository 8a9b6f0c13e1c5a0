"""Records the ops of one eager step, in which to find the origin of its damage."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from summaryd._backends.keras import calls
from summaryd._backends.keras.watch import KEPT_BYTES, KerasWatch
from summaryd._backends.tensorflow import internals, ops
from summaryd._watch.checks import Check, Phase, Site, Subject
from summaryd._watch.origins import Origin, Place, likeliest
from summaryd._watch.replays import STATE, Deadline, Unavailable


def handle_of(variable: Any) -> int:
    own = variable if isinstance(variable, tf.Variable) else variable.value
    return internals.tensor_id(own.handle)


class Recorder:
    """Unless it follows the ops `at_once`, it holds their tensors until the step is over."""

    def __init__(self, watch: KerasWatch, layers: calls.Listener, at_once: bool) -> None:
        self._watch, self._layers, self._at_once = watch, layers, at_once
        self._ops: list[ops.Op] = []
        self._bytes = 0
        self._marks: list[tuple[Site, Any]] = []
        self._follower = ops.OpFollower()
        self._is_following = False
        self.deadline: Deadline | None = None
        self.phase = Phase.INPUT  # Of what runs outside the layers.
        if at_once:
            self._name_state()

    def _name_state(self) -> None:
        for name, subject, _, variable in self._watch.state(frozen=True):
            with contextlib.suppress(AttributeError, ValueError):  # It is mirrored.
                self._follower.sites[handle_of(variable)] = self._watch.sites.get(name, subject)

    @contextlib.contextmanager
    def _following(self) -> Iterator[None]:
        """To read a variable is an op too."""
        self._is_following = True
        try:
            yield
        finally:
            self._is_following = False

    def add(self, op: ops.Op) -> None:
        if self._is_following or self._bytes > KEPT_BYTES:
            return
        running = self._layers.running
        if running and self.phase is Phase.INPUT:
            self.phase = Phase.LOSS
        module, phase = (running[-1][0], Phase.FORWARD) if running else (None, self.phase)
        op = op._replace(place=op.place._replace(module=module, phase=phase))
        if self._at_once:
            if self.deadline is not None:
                self.deadline.check()
            with self._following():
                self._follower.follow(op)
            return
        self._ops.append(op)
        self._bytes += sum((x.shape.num_elements() or 0) * 4 for x in op.outputs)
        if self._bytes > KEPT_BYTES:
            self._ops = []

    def mark(self, site: Site, tensor: Any) -> None:
        """Takes each tensor whose check was bad."""
        self._marks.append((site, tensor))
        if site.subject is Subject.INPUT:
            self._follower.origins.name(tensor, site)

    def find(self, cause: Check, damaged: bool) -> Origin | None:
        if not (internals.op_callbacks("add") and internals.op_callbacks("remove")):
            raise Unavailable("this TensorFlow has no op callbacks")
        if self._bytes > KEPT_BYTES:
            raise Unavailable("the step's tensors are too large to keep. ops=True names the op")
        follower, place, watch = self._follower, Place(None, Phase.LOSS), self._watch
        with self._following():
            self._name_state()
            for op in self._ops:
                follower.follow(op)
        # Beside damage, a gradient that a scaler discards is not the cause.
        kinds = [Subject.LOSS, *[Subject.GRADIENT] * (not (watch.is_scaled and damaged))]
        groups = [[x for site, x in self._marks if site.subject is kind] for kind in kinds]
        if not damaged:
            groups.append([x for site, x in self._marks if site == cause.site])
        for group in groups:
            if origin := likeliest(follower.origins.of(x, place) for x in group):
                return origin
        bad = {check.site for check in watch.log.bad if check.site.subject in STATE}
        return likeliest(x for key, x in follower.written.items() if follower.sites.get(key) in bad)

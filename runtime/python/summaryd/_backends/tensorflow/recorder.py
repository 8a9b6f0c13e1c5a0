"""Records the ops of one eager step, in which to find the origin of its damage."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from summaryd._backends.tensorflow import functions, internals, ops
from summaryd._process.guard import Guard
from summaryd._watch import keeping
from summaryd._watch.backend import FINDING, NotSeen, Question
from summaryd._watch.checks import STATE, Phase, Site, Subject
from summaryd._watch.examine import Deadline
from summaryd._watch.origins import Origin, Place, likeliest
from summaryd._watch.step import Step

_BYTES_OF_AN_OP = 1024  # What is kept of an op, apart from its tensors.


class Names(NamedTuple):
    """What only the model's library knows."""

    running_layer: Callable[[], str | None]  # The innermost one on this thread.
    variables: Callable[[], Iterable[tuple[Site, tf.Variable]]]


class Recorder:
    """Records this thread's ops until `stop`.

    With `at_once`, it follows each op as it runs, and tf.functions run as Python. Otherwise it
    holds the ops' tensors, within a budget, and follows the ops only if it is asked to `find`.
    """

    def __init__(
        self, guard: Guard, names: Names, at_once: bool, deadline: Deadline | None = None
    ) -> None:
        self._guard, self._names, self._at_once, self._deadline = guard, names, at_once, deadline
        self.thread = threading.get_ident()
        self.phase = Phase.INPUT  # Of what runs outside the layers.
        self._ops: list[ops.Op] = []
        self._held: set[int] = set()  # The ids of their tensors.
        self._room = keeping.FOR_TRAINING.limit
        self._marks: list[tuple[Site, Any]] = []
        self._follower = ops.OpFollower()
        with contextlib.ExitStack() as stack:
            if at_once:
                self._name_variables()
                stack.enter_context(functions.eagerly())
            stack.enter_context(ops.Recording(self._add, guard, FINDING))
            self.stop = stack.pop_all().close

    def _name_variables(self) -> None:
        for site, variable in self._names.variables():
            with contextlib.suppress(AttributeError, ValueError):  # It is mirrored.
                self._follower.sites[internals.tensor_id(variable.handle)] = site

    def _add(self, op: ops.Op) -> None:
        if self._room < 0:
            return
        layer = self._names.running_layer()
        if layer is not None and self.phase is Phase.INPUT:
            self.phase = Phase.LOSS
        phase = self.phase if layer is None else Phase.FORWARD
        op = op._replace(place=op.place._replace(module=layer, phase=phase))
        if not self._at_once:
            self._hold(op)
            return
        if self._deadline is not None:
            self._deadline.check()
        self._follower.follow(op)

    def _hold(self, op: ops.Op) -> None:
        self._ops.append(op)
        self._room -= _BYTES_OF_AN_OP
        for x in (*op.inputs, *op.outputs):
            if id(x) not in self._held:
                self._held.add(id(x))
                self._room -= internals.bytes_of(x)
        if self._room < 0:
            self._ops, self._held, self._marks = [], set(), []

    def mark(self, site: Site, tensor: Any) -> None:
        """Takes each tensor whose check was bad."""
        if self._room >= 0:
            self._marks.append((site, tensor))
        if site.subject is Subject.INPUT:
            self._follower.origins.name(tensor, site)

    def find(self, step: Step, question: Question) -> Origin | None:
        self.stop()
        if not (internals.op_callbacks("add") and internals.op_callbacks("remove")):
            raise NotSeen("this TensorFlow has no op callbacks")
        if not self._guard.is_on(FINDING):
            raise NotSeen("the watch failed while it followed the ops")
        if self._room < 0:
            raise NotSeen("the step's tensors are too large to keep. ops=True names the op")
        follower, place = self._follower, Place(None, Phase.LOSS)
        self._name_variables()
        for op in self._ops:
            follower.follow(op)
        bad = {check.site for check in step.bad_checks()}

        def origins_of(group: tuple[Subject, ...]) -> Iterable[Origin | None]:
            if group == STATE:
                return (x for key, x in follower.written.items() if follower.sites.get(key) in bad)
            return (follower.origins.of(x, place) for at, x in self._marks if at.subject in group)

        origin, cause = question.first_origin(origins_of), question.cause
        if origin is not None or question.damaged or cause is None:
            return origin
        return likeliest(follower.origins.of(x, place) for at, x in self._marks if at == cause.site)

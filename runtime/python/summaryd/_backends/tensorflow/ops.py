"""Finds the op that makes a bad value, in eager code."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from summaryd import _native
from summaryd._backends.keras import functions
from summaryd._backends.keras.watch import KerasWatch
from summaryd._backends.tensorflow import graphs, internals
from summaryd._backends.tensorflow.layers import Layers
from summaryd._watch.checks import NAN, OUTSIDE_NAMES, Phase, Subject
from summaryd._writer import frames

_PACKAGES = (os.path.dirname(package.__file__) + os.sep for package in (tf, keras))
_LIBRARIES = (*_PACKAGES, frames.OURS, contextlib.__file__)
# These make no value: they fetch one, or hand out memory that is yet to be filled.
_IDLE = (
    "ReadVariableOp",
    "ResourceGather",
    "Iterator",
    "Optional",
    "Empty",
    "TensorList",
    "_EagerConst",
    "Identity",
    "Fill",
)
_MAX_KNOWN = 200_000


def can_trace() -> bool:
    return bool(internals.op_callbacks("add") and internals.op_callbacks("remove"))


class OpTracer:
    def __init__(self, watch: KerasWatch, layers: Layers) -> None:
        self._watch, self._layers = watch, layers
        self.phase = Phase.INPUT  # Of what runs outside the layers.
        # The layer and the line of each forward op, by its type and a tensor that it took or gave.
        self._origins: dict[tuple[str, int], tuple[str, str]] = {}

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with functions.eagerly():
            internals.op_callbacks("add")(self._after_op)
            try:
                yield
            finally:
                internals.op_callbacks("remove")(self._after_op)

    def start_step(self) -> None:
        self.phase = Phase.INPUT
        self._origins.clear()

    def _after_op(
        self, op: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        op = op.decode() if isinstance(op, bytes) else op
        if graph is not None or op.startswith(_IDLE):
            return
        inputs = [x for x in tf.nest.flatten(inputs) if graphs.is_float(x)]
        outputs = [x for x in outputs if graphs.is_float(x)]
        running = self._layers.running
        if running and self.phase is Phase.INPUT:
            self.phase = Phase.LOSS
        source, differentiated = _caller()
        phase = Phase.FORWARD if running else self.phase
        name = running[-1][0] if running else OUTSIDE_NAMES[phase]
        if differentiated is None and len(self._origins) < _MAX_KNOWN:
            for x in (*inputs, *outputs):
                self._origins[op, internals.tensor_id(x)] = name, source
        bad = next((x for x in outputs if _kinds_in([x])), None)
        if bad is None:
            return
        given = _kinds_in(inputs)
        if given & NAN or (given and not _kinds_in([bad]) & NAN):
            return
        subject = Subject.INPUT if phase is Phase.INPUT else Subject.INNER
        if differentiated is not None:
            op, kept = differentiated
            origins = (self._origins.get((op, internals.tensor_id(x))) for x in kept)
            name, source = next(filter(None, origins), ("gradients", source))
            subject, phase, inputs = Subject.FLOW, Phase.BACKWARD, [*kept, *inputs]
        self._watch.check(
            name,
            subject,
            phase,
            bad.numpy(),
            op=op,
            source=source,
            given_kinds=given,
            op_inputs=inputs,
        )


def _kinds_in(tensors: list[Any]) -> int:
    kinds = 0
    for x in tensors:
        kinds |= _native.check_array("op", graphs.dense(x).numpy()).kinds
    return kinds


def _caller() -> tuple[str, tuple[str, list[Any]] | None]:
    """The user's innermost line, and any op that is being differentiated, with its tensors."""
    frame: Any = sys._getframe(2)
    differentiated = None
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_name == "_gradient_function":
            known = frame.f_locals
            kept = [*(known.get("inputs") or ()), *(known.get("outputs") or ())]
            differentiated = known.get("op_name", ""), [x for x in kept if graphs.is_float(x)]
        frame = frame.f_back
    return f"{frame.f_code.co_filename[-500:]}:{frame.f_lineno}", differentiated

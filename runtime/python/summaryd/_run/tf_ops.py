"""`summaryd run --ops` for eager TensorFlow."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from summaryd import _native
from summaryd._backends.tensorflow.ops import Op, OpFollower, Recording
from summaryd._process import guard, patches
from summaryd._run import settings
from summaryd._run.op_fates import Bad, Fates, Work
from summaryd._run.op_reports import Reports
from summaryd._watch import nested
from summaryd._watch.array_origins import is_inexact

_OPS = "TensorFlow's ops are no longer checked"
_WRITES = ("Assign", "ResourceScatter", "ResourceApply")
_SHOWS = ("StringFormat", "Write", "Save")  # Those of tf.print, tf.summary and checkpoints.
_READS = ("numpy", "__array__", "__float__", "__format__", "__repr__", "__str__")
_guard = guard.Guard(lambda part, why: _native.report_unchecked(settings.writer(), part, why, 0))
_follower, _reports = OpFollower(), Reports()
_fates = Fates(_reports)


def _examine(op: Op) -> None:
    settings.note_found()
    if _native.is_replaying():
        return
    _reports.catch_up()
    origins, name = _follower.origins, op.place.op
    _, found = _follower.follow(op)
    if not (found or _fates):
        return
    operands, floats = nested.find(op.inputs, tf.Tensor), list(filter(is_inexact, op.outputs))
    if name.startswith(_WRITES):
        _fates.update(operands)
    elif name.startswith(_SHOWS):
        for operand in operands:
            _read(operand)
    results = [
        Bad(result, stats, origins.made_by_an_op(result), result is not floats[0])
        for result in floats
        if (stats := origins.bad_stats(result))
    ]
    makes_floats = bool(floats) and not name.endswith("Like")
    in_backward = op.of is not None
    _fates.follow(name, operands, results, Work(in_backward, in_backward), makes_floats)


def _read(tensor: Any) -> None:
    if _fates.carries(tensor):
        _fates.read(tensor, is_bad=True)


def install() -> None:
    tf.config.run_functions_eagerly(True)

    def read(original: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _fates and not guard.thread.depth:
            _guard.run(_OPS, _read, tensor)
        return original(tensor, *args, **kwargs)

    for name in _READS:
        patches.wrap(tf.__internal__.EagerTensor, name, read)
    _fates.end_with_process(_guard, _OPS)
    Recording(_examine, _guard, _OPS).__enter__()

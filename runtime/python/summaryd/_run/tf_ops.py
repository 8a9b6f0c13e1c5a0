"""`summaryd run --ops` for eager TensorFlow."""

from __future__ import annotations

import tensorflow as tf

from summaryd import _native
from summaryd._backends.tensorflow.ops import Op, OpFollower, Recording
from summaryd._process.guard import Guard
from summaryd._run import op_reports, settings

_follower = OpFollower()


def _examine(op: Op) -> None:
    settings.note_found()
    place, found = _follower.follow(op)
    op_reports.report(found, place)


def install() -> None:
    tf.config.run_functions_eagerly(True)
    guard = Guard(lambda part, why: _native.report_unchecked(settings.writer(), part, why, 0))
    Recording(_examine, guard, "TensorFlow's ops are no longer checked").__enter__()

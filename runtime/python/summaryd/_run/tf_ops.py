"""`summaryd run --ops` for eager TensorFlow."""

from __future__ import annotations

import tensorflow as tf

from summaryd._backends.tensorflow.ops import Op, OpFollower, recording
from summaryd._run import op_reports, settings

_follower = OpFollower()


def _examine(op: Op) -> None:
    settings.note_found()
    place, found = _follower.follow(op)
    op_reports.report(found, place)


_recording = recording(_examine)


def install() -> None:
    tf.config.run_functions_eagerly(True)
    _recording.__enter__()

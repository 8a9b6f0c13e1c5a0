"""What is kept of a step in TensorFlow."""

from __future__ import annotations

import collections
from typing import Any

from summaryd._backends.tensorflow.recorder import Recorder
from summaryd._watch.step import Step

_MAX_LOSSES = 256


class TensorFlowStep(Step):
    def __init__(self) -> None:
        super().__init__()
        self.recorder: Recorder | None = None  # Of its eager ops.
        # The losses that have been checked since the last update.
        self.losses: collections.deque[Any] = collections.deque(maxlen=_MAX_LOSSES)

    def stop_recording(self) -> None:
        if (recorder := self.recorder) is not None:
            recorder.stop()

    def let_go(self) -> None:
        super().let_go()
        self.stop_recording()
        self.recorder = None
        self.losses.clear()

"""What is kept of a step in TensorFlow."""

from __future__ import annotations

import collections
import math
from typing import Any

from summaryd._backends.tensorflow.recorder import Recorder
from summaryd._watch.checks import Phase
from summaryd._watch.step import CheckGroup, Step

_MAX_LOSSES = 256


class TensorFlowStep(Step):
    def __init__(self) -> None:
        super().__init__()
        self.recorder: Recorder | None = None  # Of its eager ops.
        # The losses that have been checked since the last update.
        self.losses: collections.deque[Any] = collections.deque(maxlen=_MAX_LOSSES)
        self._loss_values: dict[str, list[float]] = {}

    def note_loss(self, name: str, value: float) -> None:
        """The step has one size for each of its losses, which is the mean of their values."""
        self._loss_values.setdefault(name, []).append(value)
        del self._loss_values[name][:-_MAX_LOSSES]
        self.sizes = [(sum(all_) / len(all_), math.nan) for all_ in self._loss_values.values()]

    def add_min_max(self, group: CheckGroup, values: list[float]) -> None:
        super().add_min_max(group, values)
        for check, size, largest in zip(group.checks, group.sizes, values, strict=False):
            if size == 1 and check.phase is Phase.LOSS:
                self.note_loss(check.site.name, largest)

    def stop_recording(self) -> None:
        if (recorder := self.recorder) is not None:
            recorder.stop()

    def let_go(self) -> None:
        super().let_go()
        self.stop_recording()
        self.recorder = None
        self.losses.clear()

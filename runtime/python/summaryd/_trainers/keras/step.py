"""What is kept of a Keras model's step, on every backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from summaryd import _native
from summaryd._watch.backend import Question
from summaryd._watch.checks import Check, Subject
from summaryd._watch.evidence import NPZ, Batch
from summaryd._watch.origins import Origin
from summaryd._watch.step import Step


class KerasStep(Step):
    """It has no constructor, so that it can be mixed with a backend's class of steps."""

    old: Any = None  # The values from before the step, in the form that its snapshot uses.
    # Takes this step and the question, runs the step again, and returns the answer.
    again: Callable[[Any, Question], Origin | None] | None = None
    _has_data = False  # The batch that is kept came from a loader.

    def keep_batch(self, named: Sequence[tuple[str, Any]], is_data: bool = True) -> None:
        if batch := {name: x for name, x in named if hasattr(type(x), "shape")}:
            self.evidence.batches, self._has_data = [Batch(batch, {})], is_data
            for check in self.bad_checks():
                self._find_sample(check)

    def add(self, check: Check, stats: _native.Stats) -> None:
        super().add(check, stats)
        if stats.kinds:
            self._find_sample(check)

    def _find_sample(self, check: Check) -> None:
        """Marks the check as of data, if the batch's field of that name is bad."""
        if check.site.subject is not Subject.INPUT or check.op:
            return
        check.sample = None  # A traced check may have one from an earlier step.
        batches = self.evidence.batches if self._has_data else []
        field = batches[0].inputs.get(check.site.name) if batches else None
        array = None if field is None else NPZ.copy_of(field)
        if array is not None and "float" in array.dtype.name and array.ndim:
            is_bad = ~np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
            if is_bad.any():
                check.is_data, check.sample = True, int(is_bad.argmax())

    def let_go(self) -> None:
        """The old values stay, since a step that is not replayed may still have to be undone."""
        super().let_go()
        self.again = None

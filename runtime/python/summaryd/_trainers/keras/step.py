"""What is kept of a Keras model's step, on every backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from summaryd._watch.backend import Question
from summaryd._watch.evidence import Batch
from summaryd._watch.origins import Origin
from summaryd._watch.step import Step


class KerasStep(Step):
    """It has no constructor, so that it can be mixed with a backend's class of steps."""

    old: Any = None  # The values from before the step, in the form that its snapshot uses.
    # Takes this step and the question, runs the step again, and returns the answer.
    again: Callable[[Any, Question], Origin | None] | None = None

    def keep_batch(self, named: Sequence[tuple[str, Any]]) -> None:
        if batch := {name: x for name, x in named if hasattr(type(x), "shape")}:
            self.evidence.batches = [Batch(batch, {})]

    def let_go(self) -> None:
        """The old values stay, since a step that is not replayed may still have to be undone."""
        super().let_go()
        self.again = None

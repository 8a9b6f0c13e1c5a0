"""A loop of the user's own, which says where its steps end. `summaryd.watch` returns this."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from summaryd._process.guard import EVERYTHING
from summaryd._watch import nested
from summaryd._watch.watch import Watch
from summaryd._writer import arrays

T = TypeVar("T")


class Loop:
    """Has the methods of `_dispatch.Watch`. It refuses a wrong call before the guard is passed."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch

    @property
    def next_step(self) -> int:
        return self.watch.numbers.next

    @next_step.setter
    def next_step(self, step: Any) -> None:
        self.watch.numbers.next = arrays.to_step("watch", step)

    @property
    def skipped(self) -> int:
        return self.watch.skipped

    def inputs(self, batch: T) -> T:
        self.watch.check_inputs(batch)
        return batch

    def loss(self, loss: T) -> T:
        self.watch.check_losses(self._checked(loss))
        return loss

    def step(self, loss: Any = None, step: Any = None) -> None:
        if not self.watch.is_open:
            return
        losses = self._checked(loss)
        if step is not None:
            self.next_step = step
        self.watch.follow_writer(steps_back=0)
        self.watch.end(losses)
        self.watch.port.raise_stop()

    def _checked(self, losses: Any) -> Any:
        """Raises if a loss is neither an array of numbers nor a number."""
        for name, leaf in self.watch.guard.run(EVERYTHING, _other_than_tensors, losses) or ():
            arrays.to_floats(name, leaf)
        return losses

    def close(self) -> None:
        self.watch.close()

    def __enter__(self) -> Loop:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
        if exc_info[0] is None:
            self.watch.raise_late_error()


def _other_than_tensors(losses: Any) -> list[tuple[str, Any]]:
    return [
        (name, leaf)
        for name, leaf in nested.leaves(losses, "loss", object)
        if leaf is not None and (isinstance(leaf, np.ndarray) or not hasattr(leaf, "device"))
    ]

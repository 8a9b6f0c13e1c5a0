"""Finds the steps of a loop that updates its weights with no `torch.optim` optimizer.

Every update reads the gradients, and accumulation does not. So a step is over when the job has read
a gradient, and then goes on to compute something that has one.
"""

from __future__ import annotations

from summaryd import _native
from summaryd._backends.torch import recorder
from summaryd._backends.torch.updates import Updates
from summaryd._process.guard import EVERYTHING, guarded
from summaryd._watch.backend import STOPPING

_CANNOT_STOP = "the script updates its weights with no torch.optim optimizer"


class HandTurns:
    def __init__(self, updates: Updates) -> None:
        self._updates, self.watch, self.guard = updates, updates.watch, updates.guard
        self._has_gradients = self._has_warned = False

    @property
    def is_active(self) -> bool:
        """An optimizer may yet turn up, since some are made only after the first backward pass."""
        return self.watch.is_open and not self._updates.has_optimizer

    def has_gradients(self) -> bool:
        """Whether the last backward pass may have been for this watch's weights."""
        trained = (x for _, x in self._updates.model.all_weights() if x.is_leaf)
        return self.is_active and any(x.grad is not None for x in trained) and self._is_called()

    def _is_called(self) -> bool:
        return self._updates.model.is_bare or bool(self.watch.step.forward_ends)

    def after_gradients(self) -> None:
        self._has_gradients = recorder.thread.recorder.tape.tells_of_gradients = True

    def before_gradient(self) -> None:
        if self._is_over():
            self.watch.follow_writer(steps_back=0)
            self.watch.end()
            self.watch.port.raise_stop()

    @guarded(EVERYTHING)
    def _is_over(self) -> bool:
        tape, options = recorder.thread.recorder.tape, self.watch.options
        if not (self.is_active and self._has_gradients and tape.has_read_gradient):
            return False
        self._has_gradients = False
        if options.stops_updates and not self._has_warned:
            self._has_warned, writer = True, self.watch.port.writer
            _native.report_unchecked(writer, STOPPING, _CANNOT_STOP, self.watch.next_step)
        return True

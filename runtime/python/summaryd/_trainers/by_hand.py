"""Finds the steps of a loop that updates its weights with no `torch.optim` optimizer.

Every update reads the gradients, and accumulation does not. So a step is over when the job has read
a gradient, and then goes on to compute something that has one.
"""

from __future__ import annotations

import torch
from torch import Tensor

from summaryd._backends.torch import recorder
from summaryd._backends.torch.stopping import sample_of
from summaryd._backends.torch.updates import Updates
from summaryd._process.errors import warn_once
from summaryd._process.guard import EVERYTHING, guarded


class HandTurns:
    def __init__(self, updates: Updates) -> None:
        self._updates, self.watch, self.guard = updates, updates.watch, updates.guard
        self._has_gradients = self._has_moved = False
        self._sample: list[Tensor] = []  # Of the weights, while an optimizer may yet step.

    @property
    def is_active(self) -> bool:
        """An optimizer may yet turn up, since some are made only after the first backward pass."""
        return self.watch.is_open and not self._updates.has_stepped

    def has_gradients(self) -> bool:
        """Whether the last backward pass may have been for this watch's weights."""
        trained = (x for _, x in self._updates.model.all_weights() if x.is_leaf)
        return self.is_active and any(x.grad is not None for x in trained) and self._is_called()

    def _is_called(self) -> bool:
        return self._updates.model.is_bare or bool(self.watch.step.forward_ends)

    def after_gradients(self) -> None:
        self._has_gradients = recorder.thread.recorder.tape.tells_of_gradients = True
        if self._updates.has_optimizer and not self._sample:
            self._sample = self._take_sample()

    def _take_sample(self) -> list[Tensor]:
        return sample_of([x for _, x in self._updates.model.trainable()])

    def before_gradient(self) -> None:
        if self._is_over():
            self.watch.follow_writer(steps_back=0)
            self.watch.end()
            self.watch.port.raise_stop()

    @guarded(EVERYTHING)
    def _is_over(self) -> bool:
        has_read = recorder.thread.recorder.tape.has_read_gradient
        is_over = self.is_active and self._has_gradients and has_read
        if is_over and self._updates.has_optimizer:
            has_moved = not all(map(torch.equal, self._sample, self._take_sample()))
            # SAM moves the weights once before its optimizer's first step.
            is_over, self._has_moved = has_moved and self._has_moved, has_moved or self._has_moved
            self.watch.numbers.shift(is_over)
            if has_moved:
                self._sample, self._has_gradients = [], False
        if is_over or not self.is_active:
            self._sample = []
        if is_over:
            self._updates.pass_over_optimizers()
            self._has_gradients = False
            if self.watch.options.stops_updates:
                warn_once("a watch cannot stop an update that no torch.optim optimizer makes")
        return is_over

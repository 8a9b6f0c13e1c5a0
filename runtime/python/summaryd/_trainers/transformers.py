"""The Trainer of Transformers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from summaryd._process import patches
from summaryd._trainers.libraries import Adapter


class Transformers(Adapter):
    packages = ("transformers",)

    @staticmethod
    def step_in(state: Any) -> int:
        """A callback is given the trainer's state, even where the trainer cannot be found."""
        return int(state.global_step)

    def _step_of(self, trainer: Any) -> Any:
        return self.step_in(trainer.state)

    def _holder_of_scaler(self, trainer: Any) -> Any:
        return trainer.accelerator

    def hear_losses(self, receive: Callable[[Any], object]) -> patches.Patch:
        """No event of the trainer carries the loss, but every way of computing it ends here."""

        def backward(original: Any, loss: Any, **options: Any) -> Any:
            receive(loss)
            return original(loss, **options)

        return patches.wrap(self._holder_of_scaler(self._trainer()), "backward", backward)

"""Lightning's trainer."""

from __future__ import annotations

from typing import Any

from summaryd._trainers.libraries import Adapter


class Lightning(Adapter):
    packages = ("lightning", "pytorch_lightning")

    def _step_of(self, trainer: Any) -> Any:
        return trainer.global_step

    def _holder_of_scaler(self, trainer: Any) -> Any:
        return trainer.precision_plugin

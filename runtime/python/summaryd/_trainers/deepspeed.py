"""In float16, DeepSpeed's wrapper around an optimizer scales the loss and skips overflows."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any


class Scaler:
    """Has the method of a `GradScaler` that a watch uses."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.ref(wrapper)  # It holds the weights.
        self._scale = float(wrapper.loss_scale)

    def get_scale(self) -> float:
        self._scale = float(getattr(self._wrapper(), "loss_scale", self._scale))
        return self._scale


def scaler_in(wrappers: Iterable[Any]) -> Scaler | None:
    return next((Scaler(one) for one in wrappers if getattr(one, "dynamic_loss_scale", 0)), None)

"""Finds the loss scaler that steps an optimizer, so that the user need not name it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.amp.grad_scaler import GradScaler

# Takes an enabled scaler and the optimizer that it is about to unscale or step.
Listener = Callable[[Any, Any], None]

_listeners: list[Listener] = []
_originals: dict[str, Any] = {}


class DeepSpeedScaler:
    """In float16, DeepSpeed's wrapper around an optimizer scales the loss and skips overflows."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper

    def get_scale(self) -> float:
        return float(self._wrapper.loss_scale)


def layers_of(optimizer: Any) -> list[Any]:
    """Libraries wrap an optimizer in ones of their own, which have no hooks. Outermost first."""
    return [optimizer, *(layers_of(optimizer.optimizer) if hasattr(optimizer, "optimizer") else ())]


def built_into(optimizers: list[Any]) -> DeepSpeedScaler | None:
    wrappers = (layer for optimizer in optimizers for layer in layers_of(optimizer))
    return next((DeepSpeedScaler(w) for w in wrappers if getattr(w, "dynamic_loss_scale", 0)), None)


def _telling(method: Any) -> Any:
    @functools.wraps(method)
    def tell(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            for listener in _listeners:
                listener(scaler, optimizer)
        return method(scaler, optimizer, *args, **kwargs)

    return tell


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    if not _listeners:
        for name in ("unscale_", "step"):
            _originals[name] = getattr(GradScaler, name)
            setattr(GradScaler, name, _telling(_originals[name]))
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        while _originals and not _listeners:
            setattr(GradScaler, *_originals.popitem())

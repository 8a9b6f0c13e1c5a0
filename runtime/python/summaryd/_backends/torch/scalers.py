"""Finds the GradScaler that steps an optimizer, so that the user need not name it."""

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
